"""medianrl evaluate"""

from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.cli.stored import dated, declare_run, take_run
from medianrl.options.commands import Evaluation

_LINE = "mean return {mean:.5g} over {episodes:,} {kind} episodes (deviation {std:.3g}, {min:.5g} to {max:.5g})"


def declare(parser: Parser) -> None:
    declare_run(parser)
    parser.add_options(Evaluation)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    run, saved, asked = take_run(arguments, Evaluation)
    returns, kind = run.evaluate(**dict(asked)), "greedy" if asked.greedy else "sampled"

    def figures(values: Any) -> dict[str, Any]:
        return {"episodes": values.size} | {
            name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")
        }

    data, lines = {"greedy": asked.greedy, **figures(returns)}, []
    if returns.ndim == 2:
        data["agents"] = list(map(figures, returns))
        lines = [f"agent {agent}: {_LINE.format(**own, kind=kind)}" for agent, own in enumerate(data["agents"])]
    return dated(saved, data, "\n".join([*lines, _LINE.format(**data, kind=kind)]))
