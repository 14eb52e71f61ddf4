"""The commands for training over a network."""

import argparse
import shlex
import time
from contextlib import suppress
from dataclasses import asdict

from medianrl.cli.arguments import Parser, Result
from medianrl.options.commands import (
    AGENT_OPTIONS,
    SERVED_ALGORITHMS,
    SIMULATION_OPTIONS,
    SPACES_OPTIONS,
    Enrolment,
    Joining,
    Rollback,
    Serving,
)
from medianrl.options.schema import Options

_SERVE_HELP = {
    **dict.fromkeys(SIMULATION_OPTIONS, argparse.SUPPRESS),  # still read, to be refused with the reason
    "env": "as for train, but only its spaces are used (default: CartPole-v1)",
    "agents": "size of the fleet (default: all that have keys)",
    "algorithm": " or ".join(SERVED_ALGORITHMS),
    "seed": "decides the first policy; the agents have their own seeds (default: 0)",
}
_SECONDS_BETWEEN_LINES = 5.0


def credentials(parser: Parser) -> Result:
    parser.add_argument(
        "folder", metavar="FOLDER", help="a new folder, one that this command made, or one with server/"
    )
    parser.add_options(Enrolment)
    arguments = parser.read()

    from medianrl.transport.grpc.enrolment import credentials

    made = credentials(**arguments)
    return asdict(made) | {"folder": str(made.folder)}, str(made)


def serve(parser: Parser) -> Result:
    parser.add_argument("file", nargs="?", metavar="FILE.toml", help="options; flags override them")
    parser.add_options(Serving)
    parser.add_trust()
    for name in Options.model_fields:
        parser.add_option(Options, name, _SERVE_HELP.get(name))
    arguments = parser.read()

    from medianrl.cli.progress import train_with_progress
    from medianrl.core.files import new_folder_name
    from medianrl.training.serve import serve_run

    file = arguments.pop("file", None)
    return train_with_progress(lambda callback: serve_run(file, arguments, callback, new_folder_name("serve")))


def join(parser: Parser) -> Result:
    parser.add_argument("address", metavar="HOST:PORT", help="the server")
    parser.add_options(Options, only=AGENT_OPTIONS)
    parser.add_options(Joining, without=["address"])
    arguments = parser.read()

    from medianrl.cli.progress import compile_notice, say, showing_log
    from medianrl.training.join import Membership, join

    next_line = 0.0

    def on_report(latest: Membership) -> None:
        nonlocal next_line
        if time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            say(f"round {latest.round}  return {latest.mean_return:.4g}")

    with compile_notice(), showing_log():
        result = join(callback=on_report, **arguments)
    data = {"agent": result.agent, "reports": result.reports, "round": result.round, "return": result.mean_return}
    work = "; {reports:,} reports sent, the last with return {return:.4g} in round {round}".format_map(data)
    return data, f"agent {result.agent}: the server is done" + work * bool(result.reports)


def status(parser: Parser) -> Result:
    parser.add_argument("run", metavar="RUN", help="a served run's folder")
    parser.add_argument("--watch", action="store_true", help="show it again every two seconds, until Ctrl-C")
    arguments = parser.read()

    from medianrl.training.operations import status

    found = status(arguments["run"])
    with suppress(KeyboardInterrupt):
        while arguments["watch"]:
            parser.show(found.as_dict(), f"{found}\n", clearing=True)
            time.sleep(2)
            found = status(arguments["run"])
    parser.exit_status = int(not found.healthy)
    return found.as_dict(), str(found)


def rollback(parser: Parser) -> Result:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--to", metavar="ROUND", help=Rollback.model_fields["to"].description)
    arguments = parser.read()

    from medianrl.training.operations import rollback

    rollback(arguments["run"], to := arguments.get("to"))
    return {"version": Rollback.check({"to": to}).to}, f"back to the policy of round {to}"


def spaces(parser: Parser) -> Result:
    parser.add_argument("file", metavar="FILE.json", help="the file to write")
    parser.add_options(Options, only=SPACES_OPTIONS)
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    arguments = parser.read()

    from medianrl.storage.spaces_file import write_spaces

    path = str(write_spaces(**arguments))
    return {"file": path}, f"wrote {path}; on the server: medianrl serve --spaces {shlex.quote(path)}"
