"""The `medianrl` command."""

import argparse
import atexit
import gc
import os
import sys
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module

from medianrl.core import __version__
from medianrl.core.errors import AgentFailure, InputError, unknown_name

# Each command's module and summary. The module has a function of the command's name, from a Parser to a Result.
COMMANDS = {
    "train": ("runs", "train a policy and write a run folder"),
    "resume": ("runs", "go on from a run's checkpoint"),
    "evaluate": ("runs", "play fresh episodes with a run's policy"),
    "certify": ("runs", "bound a policy's mean return, even if some evaluators lie"),
    "export": ("runs", "write a run's policy as ONNX"),
    "render": ("runs", "write an episode of a run's policy as a GIF"),
    "check": ("runs", "check and time a compiled environment of your own"),
    "credentials": ("fleet", "make a fleet's keys, add agents or shut them out"),
    "serve": ("fleet", "train with the agents that join over the network"),
    "join": ("fleet", "work as an agent for a server"),
    "status": ("fleet", "show how a served run and its agents are; exit with 1 unless it is healthy"),
    "rollback": ("fleet", "go back to the policy of an earlier round, also while serving"),
    "spaces": ("fleet", "describe an environment for a server that cannot make it"),
    "sweep": ("experiments", "train and evaluate a grid of options and seeds"),
    "report": ("experiments", "turn a sweep into a page, figures and a table"),
    "benchmark": ("experiments", "rank your own rules beside the built-in ones, on the standard benchmark"),
    "reproduce": ("experiments", "run the published experiment: the mean against the median, under attack"),
}


def program() -> int:
    """The entry point of the installed command: `main`, with settings that affect the whole process."""
    # Searching the libraries' objects for garbage, as they load and again at exit, would take a fifth of a short run.
    gc.callbacks.append(partial(_freeze_after_imports, set()))
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return main()


def _freeze_after_imports(module_counts: set[int], phase: str, info: object) -> None:
    """A garbage collector's callback: if modules have been imported, exempt all existing objects from collection."""
    if len(sys.modules) not in module_counts:
        module_counts.add(len(sys.modules))
        gc.freeze()


def main(words: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log each failed handshake, which anyone can cause
    try:
        return _dispatch(sys.argv[1:] if words is None else words)
    except InputError as error:
        return _fail(str(error), 2)
    except (OSError, MemoryError, AgentFailure) as error:
        return _fail(str(error) or "out of memory", 1)
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "interrupted", 130)


def _dispatch(words: list[str]) -> int:
    if not words:
        raise InputError(f"give a command ({', '.join(COMMANDS)}) or --help")
    name = words[0]
    if name in ("-h", "--help"):
        _print_overview()
        return 0
    if name == "--version":
        print(f"medianrl {__version__}")
        return 0
    if name not in COMMANDS:
        raise InputError(unknown_name("command", name, COMMANDS))

    from medianrl.cli.arguments import Parser
    from medianrl.core.signals import exit_on_sigterm

    module, summary = COMMANDS[name]
    command = getattr(import_module(f"medianrl.cli.{module}"), name)
    parser = Parser(words[1:], prog=f"medianrl {name}", description=summary)
    with exit_on_sigterm(), redirect_stdout(sys.stderr):  # what an environment or Ray prints is no part of the result
        data, text = command(parser)
    parser.show(data, text)
    return parser.exit_status


def _print_overview() -> None:
    parser = argparse.ArgumentParser(prog="medianrl", description=import_module("medianrl").__doc__)
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", help="each takes --help")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.print_help()


def _fail(message: str, status: int) -> int:
    print(f"medianrl: {message}", file=sys.stderr)
    return status
