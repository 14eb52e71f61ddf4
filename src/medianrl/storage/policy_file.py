"""policy.safetensors: float64 tensors by layer, with the architecture, the round and a checksum in the metadata."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter
from safetensors import safe_open

from medianrl.core.arrays import State, state_of
from medianrl.core.errors import InputError
from medianrl.core.files import reading
from medianrl.core.tensor_file import KEY, checksum
from medianrl.models.ensemble import Ensemble
from medianrl.models.mlp import MLP
from medianrl.models.model import SCALING_TENSORS, Model, Policy
from medianrl.models.module import Code, Module, ready_to_run
from medianrl.storage.format_1 import upgrade_architecture
from medianrl.storage.layout import CHECKPOINT, POLICY, check_format, in_run_folder, read_manifest


def read_tensors(path: Path) -> tuple[State, dict[str, Any]]:
    """The facts are as today's format has them, and empty for a file from elsewhere."""
    with reading(path), path.open("rb") as file:
        head = file.read(9)
    if head.startswith((b"PK\3\4", b"\x80")) and not head.endswith(b"{"):  # an archive of pickles, or one
        raise InputError(
            f"{path}: is a pickle, which runs code when it is opened;"
            " if you trust it, load it yourself in Python, and give the loaded model"
        )
    with reading(path), safe_open(path, "np") as stored:
        tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118  (not a dict)
        if KEY not in (metadata := stored.metadata() or {}):
            return tensors, {}
        facts = dict(json.loads(metadata[KEY]))
        version = int(facts["format"])
    check_format(path, version)
    with reading(path):
        if version == 1:  # its checksum left this out, and only its checkpoints have one
            del facts["format"]
        if (version != 1 or "round" in facts) and facts.pop("sha256", None) != checksum(tensors, facts):
            raise ValueError("it is damaged (its checksum is wrong)")
        if version == 1:
            facts["architecture"] = upgrade_architecture(facts["architecture"])
    return tensors, facts


@cache
def _adapter(kind: type[MLP | Module]) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def decode_architecture(facts: dict[str, Any], tensors: State) -> Model:
    """`tensors` holds any constants."""
    stored = facts["architecture"]
    if "module" not in stored:
        return Ensemble.of(_adapter(MLP).validate_python(stored), int(stored["members"]))
    model: Module = _adapter(Module).validate_python(stored | {"code": Code(), "held": {}})
    return replace(model, held={name: tensors[name] for name, _ in model.module.constant})


class Saved(NamedTuple):
    """When a policy was stored."""

    round: int | None
    """The rounds done by then. A file of format 1 does not say."""
    unfinished: bool = False

    @property
    def notice(self) -> str:
        when = "its last checkpoint" if self.round is None else f"round {self.round}"
        return f"the run has not finished; its policy is from {when}"

    def log(self, folder: str | os.PathLike[str]) -> None:
        if self.unfinished:
            logging.getLogger("medianrl").warning("%s: %s", folder, self.notice)


def load_policy(folder: str | os.PathLike[str], *, policy: Any = None, torch_device: str | None = None) -> Policy:
    """The policy of a run folder, or of a .safetensors file. It runs no code from there.

    If that is a PyTorch module of your own, `policy` is its factory.
    """
    loaded, saved = read_policy(folder)
    saved.log(folder)
    return ready_to_run(loaded, policy, torch_device)


def read_layers(folder: str | os.PathLike[str]) -> Policy | State:
    """Like `load_policy`, but a file from elsewhere gives its bare tensors, and a module is not yet built."""
    if (path := Path(folder).expanduser()).is_file() and not in_run_folder(path):
        tensors, facts = read_tensors(path)
        if not facts:
            return tensors
    policy, saved = read_policy(folder)
    saved.log(folder)
    return policy


def read_policy(folder: str | os.PathLike[str]) -> tuple[Policy, Saved]:
    path = Path(folder).expanduser()
    if path.is_file() and not in_run_folder(path):
        policy, round = _decode_policy(path)
        return policy, Saved(round)
    file = path if path.is_file() else path / POLICY
    stopped = read_manifest(file.parent).stopped
    policy, round = _decode_policy(file)
    if round is None:  # format 1 has no checksum either, but its checkpoint has both
        twin = policy
        with suppress(InputError, KeyError):
            tensors, facts = read_tensors(file.with_name(CHECKPOINT))
            twin, round = checkpoint_policy(tensors, facts), facts["round"] - 1  # it holds the next one
        if stopped and twin.encode() != policy.encode():  # a kill may come between writing the two
            raise InputError(f"{file}: cannot be read: it is damaged (it differs from the checkpoint's policy)")
        policy = twin
    return policy, Saved(round, stopped in (None, "error", "interrupted"))


def checkpoint_policy(tensors: State, facts: dict[str, Any]) -> Policy:
    return Policy(
        decode_architecture(facts, state_of(tensors, "constants")), tensors["policy/params"], tensors["policy/scaling"]
    )


def _decode_policy(path: Path) -> tuple[Policy, int | None]:
    tensors, facts = read_tensors(path)
    if not facts:
        raise InputError(f"{path}: holds tensors, but no medianrl policy")
    with reading(path):
        model = decode_architecture(facts, tensors)
        scaling = dict.fromkeys(SCALING_TENSORS, (model.observations.size,)) if model.scaled else {}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in model.constants}
        if {name: tensor.shape for name, tensor in tensors.items()} != model.shapes | scaling:
            raise ValueError("its tensors do not match its architecture")
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise ValueError("it holds a NaN or an infinity")
        params = np.concatenate([tensors[name].ravel() for name in model.shapes])
        policy = Policy(model, params, np.array([tensors[name] for name in scaling]) if scaling else None)
        return policy, facts.get("round")
