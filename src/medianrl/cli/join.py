"""medianrl join"""

import time
from typing import TYPE_CHECKING, Any

from medianrl.cli.arguments import Parser
from medianrl.options.fleet import AGENT_OPTIONS, Joining
from medianrl.options.schema import Options

if TYPE_CHECKING:
    from medianrl.training.join import Membership

_SECONDS_BETWEEN_LINES = 5.0


def declare(parser: Parser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", help="the server")
    for name in AGENT_OPTIONS:
        parser.add_option(Options, name)
    for name in Joining.model_fields:
        if name != "address":
            parser.add_option(Joining, name)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from medianrl.cli.progress import compile_notice, notices, say
    from medianrl.training.join import join

    next_line = 0.0

    def on_report(latest: "Membership") -> None:
        nonlocal next_line
        if time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            say(f"round {latest.round}  return {latest.mean_return:.4g}")

    with compile_notice(), notices():
        result = join(callback=on_report, **arguments)
    data = {"agent": result.agent, "reports": result.reports, "round": result.round, "return": result.mean_return}
    work = "; {reports:,} reports sent, the last with return {return:.4g} in round {round}".format_map(data)
    return data, f"agent {result.agent}: the server is done" + work * bool(result.reports)
