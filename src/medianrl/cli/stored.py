"""The arguments of the commands that play a stored run's policy."""

from typing import TYPE_CHECKING, Any, TypeVar

from medianrl.cli.arguments import Parser
from medianrl.options.parsing import Checked
from medianrl.options.schema import Options

if TYPE_CHECKING:
    from medianrl.storage.policy_file import Saved
    from medianrl.training.run import Run

Asked = TypeVar("Asked", bound=Checked)
_CHANGES = ("env", "env_args", "agent_env_args", "horizon", "workers")


def declare_run(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    for name in _CHANGES:
        parser.add_option(Options, name, f"in place of the run's {name}" if name != "workers" else None)
    parser.add_trust()


def take_run(arguments: dict[str, Any], model: type[Asked]) -> tuple["Run", "Saved", Asked]:
    """The run, when its policy was saved, and the command's own options."""
    folder, changes = arguments.pop("run"), {name: arguments.pop(name) for name in _CHANGES if name in arguments}
    trust, asked = arguments.pop("trust"), model.check(arguments)

    from medianrl.training.run import read_run

    return *read_run(folder, changes, trust), asked


def dated(saved: "Saved", data: dict[str, Any], text: str) -> tuple[dict[str, Any], str]:
    """A command's result. If the run has not finished, it says which round the policy is from."""
    if not saved.unfinished:
        return data, text
    return data | {"policy_round": saved.round, "unfinished": True}, f"{text}\n{saved.notice}"
