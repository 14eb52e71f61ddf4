"""The `medianrl` command."""

import argparse
import atexit
import gc
import json
import math
import os
import sys
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any

from medianrl import __version__
from medianrl.core.errors import AgentFailure, InputError, unknown_name

# Each is a module here with `declare(parser)` and `execute(arguments) -> (data, text)`.
COMMANDS = {
    "train": "train a policy and write a run folder",
    "resume": "go on from a run's checkpoint",
    "evaluate": "play fresh episodes with a run's policy",
    "certify": "bound a policy's mean return, even if some evaluators lie",
    "export": "write a run's policy as ONNX",
    "render": "write an episode of a run's policy as a GIF",
    "check": "check and time a compiled environment of your own",
    "credentials": "make a fleet's keys, add agents or shut them out",
    "serve": "train with the agents that join over the network",
    "join": "work as an agent for a server",
    "spaces": "describe an environment for a server that cannot make it",
    "sweep": "train and evaluate a grid of options and seeds",
    "report": "turn a sweep into a page, figures and a table",
    "reproduce": "run the published experiment: the mean against the median, under attack",
}


def program() -> int:
    """`main`, as a process of its own."""
    # Searching the libraries' objects for garbage, as they load and again at exit, would take a fifth of a short run.
    gc.callbacks.append(partial(_spare_imports, set()))
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return main()


def _spare_imports(module_counts: set[int], phase: str, info: object) -> None:
    """Before a collection that follows an import, exempt all that exists. A run's own garbage comes later."""
    if len(sys.modules) not in module_counts:
        module_counts.add(len(sys.modules))
        gc.freeze()


def main(words: list[str] | None = None) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log each failed handshake, which anyone can cause
    try:
        _dispatch(sys.argv[1:] if words is None else words)
    except InputError as error:
        return _fail(str(error), 2)
    except (OSError, MemoryError, AgentFailure) as error:
        return _fail(str(error) or "out of memory", 1)
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "interrupted", 130)
    return 0


def _dispatch(words: list[str]) -> None:
    if not words:
        raise InputError(f"give a command ({', '.join(COMMANDS)}) or --help")
    name = words[0]
    if name in ("-h", "--help"):
        return _print_overview()
    if name == "--version":
        return print(f"medianrl {__version__}")
    if name not in COMMANDS:
        raise InputError(unknown_name("command", name, COMMANDS))

    from medianrl.cli.arguments import Parser

    command, parser = import_module(f"medianrl.cli.{name}"), Parser(prog=f"medianrl {name}", description=COMMANDS[name])
    command.declare(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.read(words[1:])
    as_json = arguments.pop("json")
    with redirect_stdout(sys.stderr):  # what an environment or Ray prints is no part of the result
        data, text = command.execute(arguments)
    print(json.dumps(_without_nan(data)) if as_json else text)


def _print_overview() -> None:
    parser = argparse.ArgumentParser(prog="medianrl", description=import_module("medianrl").__doc__)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", help="each takes --help")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.print_help()


def _without_nan(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nan(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_without_nan, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _fail(message: str, status: int) -> int:
    print(f"medianrl: {message}", file=sys.stderr)
    return status
