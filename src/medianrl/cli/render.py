"""medianrl render"""

from pathlib import Path
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.cli.stored import dated, declare_run, take_run
from medianrl.options.commands import Rendering


def declare(parser: Parser) -> None:
    declare_run(parser)
    parser.add_argument("--gif", metavar="FILE", help="the file to write (default: episode.gif in the run folder)")
    parser.add_options(Rendering)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    file = arguments.pop("gif", Path(arguments["run"]) / "episode.gif")
    run, saved, asked = take_run(arguments, Rendering)
    earned = run.render(file, **dict(asked))
    return dated(saved, {"gif": str(file), "return": earned}, f"wrote {file}, an episode with return {earned:.5g}")
