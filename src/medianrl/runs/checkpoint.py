"""checkpoint.safetensors: a run's whole state between two rounds, with a checksum."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from medianrl.arrays import join_states, state_of
from medianrl.errors import InputError
from medianrl.policies.architecture import Architecture
from medianrl.policies.policy import Policy
from medianrl.progress import Progress, Tally
from medianrl.runs.files import reading
from medianrl.runs.layout import CHECKPOINT
from medianrl.runs.policy_file import checkpoint_policy, encode_tensors, read_tensors
from medianrl.server.algorithm import ServerState


def encode_checkpoint(architecture: Architecture, progress: Progress) -> bytes:
    server = progress.server
    states = {"policy": {"params": server.params, "scaling": server.scaling}, "memory": server.memory}
    states |= {"rule": server.rule, "moments": server.moments, "agents": progress.agents, "attack": progress.attack}
    tensors = {name: np.asarray(array, order="C") for name, array in join_states(states).items()}
    # The file sorts its tensors, and a user's code may depend on the order of its state.
    facts = {"architecture": asdict(architecture), "round": server.round, "tally": progress.tally._asdict()}
    facts["order"] = list(tensors)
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
        progress = Progress(server, state("agents"), state("attack"), Tally(**facts["tally"]))
        return checkpoint_policy(tensors, facts), progress
