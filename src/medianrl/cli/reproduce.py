"""medianrl reproduce"""

from itertools import count
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.cli.sweep import COMPILING
from medianrl.core.files import new_folder_name
from medianrl.options.commands import Reproduction


def declare(parser: Parser) -> None:
    parser.add_options(Reproduction)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    asked = Reproduction.check({"out": new_folder_name("reproduce"), **arguments})

    from medianrl.cli.progress import progress, say
    from medianrl.experiments.reproduce import open_results, plan_reproduction, run_reproduction

    cells, done = plan_reproduction(asked), count(1)
    folder = open_results(asked)
    say(COMPILING)
    with progress("run", len(cells) * asked.seeds) as show:
        reproduced = run_reproduction(asked, cells, folder, lambda options: show(next(done), options.env))
    data = {"out": str(asked.out), "results": reproduced.results(), "departures": reproduced.departures()}
    return data, f"{reproduced.tables()}\nfigure.png, tables.md and results.csv are in {asked.out}"
