"""spaces.json: all that a server needs to know of an environment."""

import json
import math
import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Discriminator, Tag, ValidationError

from medianrl.core.errors import printable, refuse_unknown
from medianrl.core.files import free_name, read_text, reading, write_new
from medianrl.core.spaces import MOST_UNITS, Box, Discrete, Layout, MultiDiscrete
from medianrl.envs.catalogue import open_task
from medianrl.envs.task import Task
from medianrl.options.commands import SPACES_OPTIONS
from medianrl.options.parsing import Checked, explain
from medianrl.options.schema import Horizon, Options

_LARGEST_FILE = 64_000_000


def _kind_of(actions: Any) -> str:
    """Tell the kind of action space by its keys, so that a mistake is reported for the kind that was meant."""
    keys = actions.keys() if isinstance(actions, dict) else set[str]()
    return "<box>" if keys & {"low", "high"} else "<many>" if keys & {"counts", "starts"} else "<one>"


_Actions = Annotated[Box, Tag("<box>")] | Annotated[MultiDiscrete, Tag("<many>")] | Annotated[Discrete, Tag("<one>")]
_CAUSES = {
    **dict.fromkeys(("model_type", "dataclass_type"), "must be an object in { }"),
    **dict.fromkeys(("extra_forbidden", "unexpected_keyword_argument"), "is no key of a spaces file"),
    **dict.fromkeys(("float_parsing", "float_type"), "must be a number, Infinity or -Infinity"),
    "tuple_type": "must be a list in [ ]",
}


class _SpacesFile(Checked, allow_inf_nan=True):
    observations: Layout
    actions: Annotated[_Actions, Discriminator(_kind_of)]
    horizon: Horizon
    rewards: tuple[float, float] | None = None


def encode_spaces(task: Task) -> bytes:
    stated = {"observations": asdict(task.observations), "actions": asdict(task.actions)}
    stated |= {name: getattr(task, name) for name in ("horizon", "rewards")}
    lines = (f"  {json.dumps(name)}: {json.dumps(value, default=float)}" for name, value in stated.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def write_spaces(file: str | os.PathLike[str], overwrite: bool = False, **options: Any) -> Path:
    """Describe an environment for a server that cannot make it. The options are `env`, `env_args` and `horizon`."""
    refuse_unknown("option", options, SPACES_OPTIONS)
    free_name("file", file, overwrite)
    with closing(open_task(Options.check(options | {"agents": 1, "one_instance": True}))) as task:
        return write_new("file", file, encode_spaces(task), overwrite)


def read_spaces(path: Path, options: Options) -> Task:
    """A task with spaces but no environment. The options' `horizon` and `reward_bound` override the file's."""
    text = read_text(path.expanduser(), _LARGEST_FILE)
    with reading(path):
        try:
            stated = _SpacesFile.model_validate(json.loads(text))
        except ValidationError as failure:
            raise ValueError(printable(_first_mistake(failure))) from None
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        _check(stated)
    rewards = (-options.reward_bound, options.reward_bound) if options.reward_bound else stated.rewards
    return Task(stated.observations, stated.actions, options.horizon or stated.horizon, rewards, ({},))


def _first_mistake(failure: ValidationError) -> str:
    error = failure.errors()[0]
    steps = (step for step in error["loc"] if step not in ("<box>", "<many>", "<one>", "str", "int"))
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    cause = "is missing" if error["type"] == "missing" else explain(error, _CAUSES.get(error["type"]))
    return f"{place or 'the file'}: {cause}"


def _check(stated: _SpacesFile) -> None:
    observations, actions = stated.observations, stated.actions
    for part in observations.parts:
        if min((1, *part.shape, *part.counts)) < 1 or {len(part.counts), len(part.starts)} not in ({0}, {part.size}):
            raise ValueError(
                "observations: a part needs a positive shape, and counts and starts for all entries or none"
            )
    if isinstance(actions, Box):
        outputs = actions.size
        if not actions.has_ordered_bounds:
            raise ValueError("actions: needs as many lows as highs, no NaN, and no low above its high")
    else:
        outputs = sum(actions.counts) if min(actions.counts, default=0) > 0 else 0
    if isinstance(actions, MultiDiscrete) and len(actions.starts) != actions.size:
        raise ValueError("actions: needs as many starts as counts")
    if not isinstance(actions, Discrete):
        if np.dtype(actions.dtype).kind not in "biuf":
            raise ValueError(f"actions.dtype: must be a type of number, such as float32 (got {actions.dtype!r:.50})")
        if math.prod(actions.shape or ()) != actions.size or min(actions.shape or (1,)) < 1:
            raise ValueError(f"actions.shape: must hold its {actions.size} entries (got {actions.shape!r:.50})")
    if not (0 < observations.width <= MOST_UNITS and 0 < outputs <= MOST_UNITS):
        raise ValueError(f"observations and actions each need from 1 to {MOST_UNITS:,} units")
    if stated.rewards and not -1e30 <= stated.rewards[0] <= stated.rewards[1] <= 1e30:
        raise ValueError("rewards: must be the least and then the greatest, within 1e30")
