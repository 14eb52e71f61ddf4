"""All that a run carries from one round to the next, and checkpoint.safetensors, which holds it."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medianrl.algorithms.base import ServerState
from medianrl.core.arrays import State, join_states, state_of
from medianrl.core.errors import InputError
from medianrl.core.files import reading
from medianrl.core.tensor_file import encode_tensors
from medianrl.models.model import Model, Policy
from medianrl.storage.layout import CHECKPOINT
from medianrl.storage.policy_file import checkpoint_policy, read_tensors


class Tally(NamedTuple):
    episodes: int
    """Per agent."""
    steps: int
    seconds: float
    dropped: dict[str, int]
    """Reports, by reason."""
    at_target: bool = False
    bytes_sent: int = 0


class Progress(NamedTuple):
    """Never changed in place, so an interrupt always finds a whole one."""

    server: ServerState
    agents: State
    attack: State
    tally: Tally

    @staticmethod
    def start(server: ServerState) -> Progress:
        return Progress(server, {}, {}, Tally(0, 0, 0.0, {}))

    @property
    def rounds_done(self) -> int:
        return self.server.round - 1


def encode_checkpoint(model: Model, progress: Progress) -> bytes:
    server = progress.server
    states = {"policy": {"params": server.params, "scaling": server.scaling}, "memory": server.memory}
    states |= {"rule": server.rule, "moments": server.moments, "agents": progress.agents, "attack": progress.attack}
    states |= {"constants": model.constants, "guard": server.guard}
    states |= {"root": server.root, "last reports": server.last_reports, "own": server.own}
    tensors = {name: np.asarray(array, order="C") for name, array in join_states(states).items()}
    # The file sorts its tensors, and a user's code may depend on the order of its state.
    facts = {"architecture": model.describe(), "round": server.round, "tally": progress.tally._asdict()}
    facts |= {"order": list(tensors), "steps": server.steps}
    return encode_tensors(tensors, facts)


def read_checkpoint(folder: Path) -> tuple[Policy, Progress]:
    try:
        return _read(folder)
    except InputError as error:
        raise InputError(f"{error}; a new run can still start from its policy, with init") from None


def _read(folder: Path) -> tuple[Policy, Progress]:
    tensors, facts = read_tensors(folder / CHECKPOINT)
    with reading(folder / CHECKPOINT):
        state = partial(state_of, {name: tensors[name] for name in facts["order"]})
        params, scaling = state("policy").values()
        server = ServerState(facts["round"], params, scaling, state("memory"), state("rule"), state("moments"))
        server = server._replace(steps=facts.get("steps", 0.0), guard=state("guard"))
        server = server._replace(root=state("root"), last_reports=state("last reports"), own=state("own"))
        progress = Progress(server, state("agents"), state("attack"), Tally(**facts["tally"]))
        return checkpoint_policy(tensors, facts), progress
