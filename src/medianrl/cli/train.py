"""medianrl train"""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from medianrl.cli.arguments import Parser
from medianrl.core.signals import exit_on_sigterm
from medianrl.options.schema import Options
from medianrl.storage.options_file import gather_options

if TYPE_CHECKING:
    from medianrl.training.loop import Callback, RoundResult
    from medianrl.training.run import Run


def declare(parser: Parser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE.toml", help="options; flags override them")
    parser.add_options(Options)
    parser.add_trust()


@exit_on_sigterm()
def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    file, trust = arguments.pop("file", None), arguments.pop("trust")
    options = gather_options(file, arguments, trust)

    from medianrl.core.files import new_folder_name
    from medianrl.training.loop import start_plan
    from medianrl.training.plan import make_plan

    with make_plan(options.with_defaults(out=new_folder_name("train"))) as plan:
        return watch(lambda callback: start_plan(plan, callback))


def watch(train: Callable[["Callback"], "Run"]) -> tuple[dict[str, Any], str]:
    """Train with progress on standard error."""
    from medianrl.cli.progress import compile_notice, notices, progress
    from medianrl.training.summary import summarise

    show = None

    def on_round(result: "RoundResult") -> None:
        nonlocal show
        show = show or display.enter_context(progress("round", result.options.rounds))
        fleet = "  reports {reports}  withstands {withstands}" * ("withstands" in result.metrics)
        show(result.round, ("return {return:.4g}" + fleet).format_map(result.metrics))

    with compile_notice(), notices(), ExitStack() as display:
        run = train(on_round)
    if run.stopped == "interrupted":
        raise KeyboardInterrupt(f"go on with: medianrl resume {shlex.quote(str(run.options.out))}")
    return summarise(run)
