"""The experiment of Singh and Tali (ICMLA 2023): its set-up and results, running it again, and where ours differs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from medianrl.core.errors import AgentFailure
from medianrl.core.files import claim_folder, write_png, write_whole
from medianrl.experiments.design import read_design
from medianrl.experiments.results import DONE, Outcome
from medianrl.experiments.statistics import interquartile_mean
from medianrl.experiments.tables import markdown
from medianrl.experiments.trials import CheckedCell, Trial, check_cell, run_trials
from medianrl.options.commands import EVALUATION_EPISODES, Reproduction, Sweeping
from medianrl.options.schema import Options
from medianrl.transport.portable import FileCache

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEDERATION = {"agents": 10, "byzantine": 3, "attackers": "redrawn"}
TASKS = {"CartPole-v1": {"env": "CartPole-v1"}, "CartPoleSwingUp-v0": {"preset": "swingup"}}
AGGREGATORS = ("geometric-median", "mean")
ATTACKS = ("none", "gaussian", "sign-flip")

# Read by eye from the paper's figures, in the order of ATTACKS.
FINAL_RETURNS = {
    ("CartPole-v1", "geometric-median"): ("500", "500", "500"),
    ("CartPole-v1", "mean"): ("500", "35", "22"),
    ("CartPoleSwingUp-v0", "geometric-median"): ("45", "-30", "0"),
    ("CartPoleSwingUp-v0", "mean"): ("50 to 100", "-320", "-390"),
}

# Colours that stay apart for colour-blind readers, and dashes for print.
_STYLES = dict(zip(ATTACKS, [("#0072B2", "-"), ("#E69F00", "--"), ("#CC3311", "-.")], strict=True))


@dataclass(frozen=True)
class Reproduced:
    """The results of `reproduce`."""

    cases: dict[tuple[str, str, str], list[Outcome]] = field(repr=False)
    """The seeds' outcomes, by task, aggregator and attack."""
    tasks: dict[str, Options] = field(repr=False)
    """One run's options for each task."""

    def results(self) -> list[dict[str, Any]]:
        rows = []
        for (env, aggregator, attack), outcomes in self.cases.items():
            finals = [outcome.final_return for outcome in outcomes]
            rows.append(
                {
                    "env": env,
                    "aggregator": aggregator,
                    "attack": attack,
                    "return": float(interquartile_mean(finals)),
                    "worst": min(finals),
                    "best": max(finals),
                    "published": FINAL_RETURNS[env, aggregator][ATTACKS.index(attack)],
                }
            )
        return rows

    def departures(self) -> list[dict[str, str]]:
        header = ("departure", "published", *self.tasks)
        return [dict(zip(header, row, strict=True)) for row in _departures(list(self.tasks.values()))]

    def tables(self) -> str:
        """The results and the departures, as Markdown."""
        seeds = len(next(iter(self.cases.values())))
        caption = f"Final return: the interquartile mean, the worst and the best of {seeds} seeds."
        return f"{caption}\n\n{_markdown(self.results())}\n{_markdown(self.departures())}"

    def plot(self) -> Figure:
        """The published figure: a panel per task and aggregator, with a curve per attack."""
        return _draw_panels(self.cases, next(iter(self.tasks.values())))


def reproduce(**options: Any) -> Reproduced:
    """Run the published experiment. The options are `env`, `seeds`, `seed`, `workers` and `out`."""
    asked = Reproduction.check(options)
    return run_reproduction(asked, plan_reproduction(asked), open_results(asked))


def plan_reproduction(asked: Reproduction) -> list[CheckedCell]:
    grid = {"aggregator": AGGREGATORS, "attack": ATTACKS}
    tasks = (task for env, task in TASKS.items() if asked.env in ("both", env))
    designs = (read_design(None, {**FEDERATION, **task, "grid": grid}) for task in tasks)
    return [check_cell(design.options(cell), FileCache()) for design in designs for cell in design.cells()]


def open_results(asked: Reproduction) -> Path | None:
    return claim_folder(asked.out, "results.csv", "env,aggregator,attack,seed,return\n") if asked.out else None


def run_reproduction(
    asked: Reproduction,
    cells: list[CheckedCell],
    folder: Path | None,
    on_run: Callable[[Options], object] = lambda options: None,
) -> Reproduced:
    seeds = range(asked.seed, asked.seed + asked.seeds)
    trials, outcomes = [Trial.of(cell, seed, Sweeping()) for cell in cells for seed in seeds], {}
    with closing(run_trials(trials, asked.workers)) as finished:
        for index, outcome in finished:
            options, outcomes[index] = trials[index].portable.options, outcome
            if outcome.status != DONE:
                raise AgentFailure(f"{', '.join(_case(options))}, seed {options.seed}: {outcome.cause}")
            if folder:
                with (folder / "results.csv").open("a", encoding="utf-8") as stream:
                    print(*_case(options), options.seed, outcome.final_return, sep=",", file=stream)
            on_run(options)

    reproduced = Reproduced({}, {cell.resolved.env: cell.resolved for cell in cells})
    for index, trial in enumerate(trials):
        reproduced.cases.setdefault(_case(trial.portable.options), []).append(outcomes[index])
    if folder:
        write_whole(folder / "tables.md", reproduced.tables().encode())
        write_png(folder / "figure.png", reproduced.plot())
    return reproduced


def _case(options: Options) -> tuple[str, str, str]:
    return options.env, options.aggregator, options.attack


def _markdown(rows: Sequence[dict[str, Any]]) -> str:
    cells = [
        list(rows[0]),
        *([f"{value:.0f}" if isinstance(value, float) else value for value in row.values()] for row in rows),
    ]
    return "".join(f"{line}\n" for line in markdown(cells))


def _departures(runs: list[Options]) -> list[tuple[str, ...]]:
    """Rows of (subject, published, then ours for each task). `runs` holds one run's options per task."""
    ours = {
        ("aggregated", "locally updated weights"): "gradients",
        ("policy", "linear softmax"): "{widths} tanh, {distribution}",
        ("first policy's exploration", "not stated"): "{noise}",
        ("observations", "as they come"): "{observations}",
        ("estimator", "REINFORCE"): "{estimator}, {baseline} a baseline",
        ("momentum in each agent", "0.0"): "{momentum}",
        ("batch per agent", "32,000 steps"): "{episodes} whole episodes",
        ("rounds", "100"): "{rounds}",
        ("optimiser", "Adam 0.1"): "{optimizer} {step_size}, {schedule} schedule",
        ("discount", "0.99"): "{gamma}",
        ("bonus per step, for learning only", "0.0"): "{step_bonus}",
        ("Gaussian attack's deviation", "not stated"): "10 x the honest mean's length",
        ("task", "swing-up's source is not stated"): "{source}",
        ("final return", "read from the curves"): f"{EVALUATION_EPISODES} fresh episodes",
    }
    facts = [_facts(options) for options in runs]
    rows = [(*published, *(text.format(**task) for task in facts)) for published, text in ours.items()]
    return [row for row in rows if len(set(row[1:])) > 1]


def _facts(options: Options) -> dict[str, object]:
    balancing = options.env == "CartPole-v1"
    return {
        **dict(options),
        "baseline": "with" if options.baseline else "without",
        "noise": f"deviation {options.exploration}" if options.exploration else "uniform actions",
        "observations": f"scaled, clipped at {options.observation_clip:g}"
        if options.scale_observations
        else "as they come",
        "widths": "-".join(map(str, options.hidden)),
        "distribution": "softmax" if balancing else "Gaussian",
        "source": "Gymnasium's equations" if balancing else "gym-cartpole-swingup's equations",
    }


def _draw_panels(cases: Mapping[tuple[str, str, str], list[Outcome]], options: Options) -> Figure:
    from medianrl.training.figures import Figure  # Matplotlib is slow to import

    envs = list(dict.fromkeys(env for env, _, _ in cases))
    figure = Figure(figsize=(10, 0.5 + 3.2 * len(envs)), dpi=110, layout="constrained")
    panels = figure.subplots(len(envs), len(AGGREGATORS), sharey="row", squeeze=False)
    for (env, aggregator, attack), outcomes in cases.items():
        axes = panels[envs.index(env), AGGREGATORS.index(aggregator)]
        rounds, curves = outcomes[0].curve["round"], np.array([outcome.curve["return"] for outcome in outcomes])
        colour, dashes = _STYLES[attack]
        axes.plot(
            rounds, interquartile_mean(curves), dashes, color=colour, label="no attack" if attack == "none" else attack
        )
        axes.fill_between(rounds, *np.percentile(curves, [25, 75], axis=0), color=colour, alpha=0.2, linewidth=0)
        axes.set(title=f"{env}, {aggregator}", xlabel="round")
        axes.grid(alpha=0.3)
    for row in panels:
        row[0].set_ylabel("return")
    figure.suptitle(
        f"{options.byzantine} of {options.agents} agents attack; interquartile mean and range of {len(outcomes)} seeds",
        fontsize=10,
    )
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(ATTACKS), frameon=False
    )
    return figure
