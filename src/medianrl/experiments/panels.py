"""The published figure: a panel per task and aggregator, with a curve per attack."""

from collections.abc import Mapping

import numpy as np

from medianrl.experiments.published import AGGREGATORS, ATTACKS
from medianrl.experiments.results import Outcome
from medianrl.experiments.statistics import interquartile_mean
from medianrl.options.schema import Options
from medianrl.training.figures import Figure

# Colours that stay apart for colour-blind readers, and dashes for print.
_STYLES = dict(zip(ATTACKS, [("#0072B2", "-"), ("#E69F00", "--"), ("#CC3311", "-.")], strict=True))


def draw_panels(cases: Mapping[tuple[str, str, str], list[Outcome]], options: Options) -> Figure:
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
