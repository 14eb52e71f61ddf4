"""Running the published experiment again."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medianrl.core import machine
from medianrl.core.errors import AgentFailure
from medianrl.core.files import claim_folder, write_png, write_whole
from medianrl.experiments import published
from medianrl.experiments.design import read_design
from medianrl.experiments.executors import in_processes
from medianrl.experiments.grid import CheckedCell, Trial, check_cell
from medianrl.experiments.options import EVALUATION_EPISODES
from medianrl.experiments.results import DONE, Outcome
from medianrl.experiments.statistics import interquartile_mean
from medianrl.options.commands import Reproduction
from medianrl.options.schema import Options
from medianrl.transport.parcel import Packer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Reproduced:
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
                    "published": published.FINAL_RETURNS[env, aggregator][published.ATTACKS.index(attack)],
                }
            )
        return rows

    def departures(self) -> list[dict[str, str]]:
        header = ("departure", "published", *self.tasks)
        return [dict(zip(header, row, strict=True)) for row in published.departures(list(self.tasks.values()))]

    def tables(self) -> str:
        """The results and the departures, as Markdown."""
        seeds = len(next(iter(self.cases.values())))
        caption = f"Final return: the interquartile mean, the worst and the best of {seeds} seeds."
        return f"{caption}\n\n{_markdown(self.results())}\n{_markdown(self.departures())}"

    def plot(self) -> "Figure":
        from medianrl.experiments.panels import draw_panels  # Matplotlib is slow to import

        return draw_panels(self.cases, next(iter(self.tasks.values())))


def reproduce(**options: Any) -> Reproduced:
    """Run the published experiment. The options are `env`, `seeds`, `seed`, `workers` and `out`."""
    asked = Reproduction.check(options)
    return run_reproduction(asked, plan_reproduction(asked), open_results(asked))


def plan_reproduction(asked: Reproduction) -> list[CheckedCell]:
    grid = {"aggregator": published.AGGREGATORS, "attack": published.ATTACKS}
    tasks = (task for env, task in published.TASKS.items() if asked.env in ("both", env))
    designs = (read_design(None, {**published.FEDERATION, **task, "grid": grid}) for task in tasks)
    return [check_cell(design.options(cell), Packer()) for design in designs for cell in design.cells()]


def open_results(asked: Reproduction) -> Path | None:
    return claim_folder(asked.out, "results.csv", "env,aggregator,attack,seed,return\n") if asked.out else None


def run_reproduction(
    asked: Reproduction,
    cells: list[CheckedCell],
    folder: Path | None,
    on_run: Callable[[Options], object] = lambda options: None,
) -> Reproduced:
    seeds = range(asked.seed, asked.seed + asked.seeds)
    trials, outcomes = [Trial.of(cell, seed, EVALUATION_EPISODES) for cell in cells for seed in seeds], {}
    with closing(in_processes(trials, asked.workers or machine.cores())) as finished:
        for index, outcome in finished:
            options, outcomes[index] = trials[index].parcel.options, outcome
            if outcome.status != DONE:
                raise AgentFailure(f"{', '.join(_case(options))}, seed {options.seed}: {outcome.cause}")
            if folder:
                with (folder / "results.csv").open("a", encoding="utf-8") as stream:
                    print(*_case(options), options.seed, outcome.final_return, sep=",", file=stream)
            on_run(options)

    reproduced = Reproduced({}, {cell.resolved.env: cell.resolved for cell in cells})
    for index, trial in enumerate(trials):
        reproduced.cases.setdefault(_case(trial.parcel.options), []).append(outcomes[index])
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
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)
