"""policy.safetensors: float64 tensors by layer, with the architecture, the round and a checksum in the metadata."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import safe_open

from medianrl.core.arrays import State
from medianrl.core.errors import InputError
from medianrl.core.files import reading
from medianrl.models.ensemble import Ensemble
from medianrl.models.mlp import MLP
from medianrl.models.model import Model, Policy
from medianrl.storage.format_1 import upgrade_architecture
from medianrl.storage.layout import CHECKPOINT, FORMAT, POLICY, check_format, in_run_folder, read_manifest

_KEY = "medianrl"
_SCALING = ("observation.shift", "observation.deviation")


def encode_tensors(tensors: State, facts: dict[str, Any]) -> bytes:
    facts = {"format": FORMAT, **facts}
    return safetensors.numpy.save(tensors, {_KEY: json.dumps({**facts, "sha256": _checksum(tensors, facts)})})


def read_tensors(path: Path) -> tuple[State, dict[str, Any]]:
    """The facts are as today's format has them, and empty for a file from elsewhere."""
    with reading(path), safe_open(path, "np") as stored:
        tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118  (not a dict)
        if _KEY not in (metadata := stored.metadata() or {}):
            return tensors, {}
        facts = dict(json.loads(metadata[_KEY]))
        version = int(facts["format"])
    check_format(path, version)
    with reading(path):
        if version == 1:  # its checksum left this out, and only its checkpoints have one
            del facts["format"]
        if (version != 1 or "round" in facts) and facts.pop("sha256", None) != _checksum(tensors, facts):
            raise ValueError("it is damaged (its checksum is wrong)")
        if version == 1:
            facts["architecture"] = upgrade_architecture(facts["architecture"])
    return tensors, facts


def _checksum(tensors: State, facts: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


@cache
def _adapter() -> TypeAdapter[MLP]:
    return TypeAdapter(MLP)


def decode_architecture(facts: dict[str, Any]) -> Model:
    stored = facts["architecture"]
    return Ensemble.of(_adapter().validate_python(stored), int(stored["members"]))


def encode_policy(policy: Policy, round: int | None = None) -> bytes:
    tensors = policy.model.tensors(policy.params)
    if policy.model.scaled:
        tensors.update(zip(_SCALING, policy.scaling, strict=True))
    return encode_tensors(tensors, {"architecture": policy.model.describe(), "round": round})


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


def load_policy(folder: str | os.PathLike[str]) -> Policy:
    """The policy of a run folder, or of a policy.safetensors file that was copied out of one. It runs no code."""
    policy, saved = read_policy(folder)
    saved.log(folder)
    return policy


def read_layers(folder: str | os.PathLike[str]) -> Policy | State:
    """Like `load_policy`, but a file from elsewhere gives its bare tensors."""
    if (path := Path(folder).expanduser()).is_file() and not in_run_folder(path):
        tensors, facts = read_tensors(path)
        if not facts:
            return tensors
    return load_policy(folder)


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
        if stopped and encode_policy(twin) != encode_policy(policy):  # a kill may come between writing the two
            raise InputError(f"{file}: cannot be read: it is damaged (it differs from the checkpoint's policy)")
        policy = twin
    return policy, Saved(round, stopped in (None, "error", "interrupted"))


def checkpoint_policy(tensors: State, facts: dict[str, Any]) -> Policy:
    return Policy(decode_architecture(facts), tensors["policy/params"], tensors["policy/scaling"])


def _decode_policy(path: Path) -> tuple[Policy, int | None]:
    tensors, facts = read_tensors(path)
    if not facts:
        raise InputError(f"{path}: holds tensors, but no medianrl policy")
    with reading(path):
        model = decode_architecture(facts)
        scaling = dict.fromkeys(_SCALING, (model.observations.size,)) if model.scaled else {}
        if {name: tensor.shape for name, tensor in tensors.items()} != model.shapes | scaling:
            raise ValueError("its tensors do not match its architecture")
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise ValueError("it holds a NaN or an infinity")
        params = np.concatenate([tensors[name].ravel() for name in model.shapes])
        policy = Policy(model, params, np.array([tensors[name] for name in scaling]) if scaling else None)
        return policy, facts.get("round")
