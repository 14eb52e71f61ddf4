"""medianrl spaces"""

import shlex
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.options.fleet import SPACES_OPTIONS
from medianrl.options.schema import Options


def declare(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE.json", help="the file to write")
    for name in SPACES_OPTIONS:
        parser.add_option(Options, name)
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from medianrl.storage.spaces_file import write_spaces

    path = str(write_spaces(**arguments))
    return {"file": path}, f"wrote {path}; on the server: medianrl serve --spaces {shlex.quote(path)}"
