"""medianrl serve"""

import argparse
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.cli.train import watch
from medianrl.core.signals import exit_on_sigterm
from medianrl.options.fleet import ALGORITHMS, SIMULATION_OPTIONS, Serving
from medianrl.options.schema import Options

_DESCRIPTIONS = {
    **dict.fromkeys(SIMULATION_OPTIONS, argparse.SUPPRESS),  # still read, to be refused with the reason
    "env": "as for train, but only its spaces are used (default: CartPole-v1)",
    "agents": "size of the fleet (default: all that have keys)",
    "algorithm": " or ".join(ALGORITHMS),
    "seed": "decides the first policy; the agents have their own seeds (default: 0)",
}


def declare(parser: Parser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE.toml", help="options; flags override them")
    parser.add_options(Serving)
    parser.add_trust()
    for name in Options.model_fields:
        parser.add_option(Options, name, _DESCRIPTIONS.get(name))


@exit_on_sigterm()
def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from medianrl.core.files import new_folder_name
    from medianrl.training.serve import serve_run

    file = arguments.pop("file", None)
    return watch(lambda callback: serve_run(file, arguments, callback, new_folder_name("serve")))
