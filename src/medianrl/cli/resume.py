"""medianrl resume"""

from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.cli.train import watch
from medianrl.options.commands import Resumption
from medianrl.options.fleet import Listening
from medianrl.options.schema import Options


def declare(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    for name, field in Resumption.model_fields.items():  # each is written as for train
        parser.add_option(Options, name, field.description)
    for name in Listening.model_fields:
        parser.add_option(Listening, name, f"for a served run: in place of its {name}")
    parser.add_trust()


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from medianrl.training.loop import resume

    return watch(lambda callback: resume(arguments.pop("run"), callback=callback, **arguments))
