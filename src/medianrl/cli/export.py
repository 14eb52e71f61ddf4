"""medianrl export"""

from typing import Any

from pydantic import Field

from medianrl.cli.arguments import Parser
from medianrl.cli.stored import dated
from medianrl.core.errors import InputError
from medianrl.options.parsing import Checked
from medianrl.options.schema import Folder


class Export(Checked):
    onnx: Folder | None = Field(None, description="the file to write")
    overwrite: bool = Field(False, description="replace the file if it exists")


def declare(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or its policy.safetensors")
    parser.add_options(Export)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    folder, asked = arguments.pop("run"), Export.check(arguments)
    if asked.onnx is None:
        raise InputError("onnx: name the file to write, as in --onnx policy.onnx")

    from medianrl.storage.onnx_file import export_onnx
    from medianrl.storage.policy_file import read_policy

    policy, saved = read_policy(folder)
    file = export_onnx(policy, asked.onnx, asked.overwrite)
    return dated(saved, {"onnx": str(file)}, f"wrote {file}")
