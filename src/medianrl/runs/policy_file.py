"""policy.safetensors: float64 tensors by layer, with the architecture, the round and a checksum in the metadata."""

import hashlib
import json
import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import safe_open

from medianrl.arrays import State
from medianrl.errors import InputError
from medianrl.policies.architecture import Architecture
from medianrl.policies.policy import Policy
from medianrl.runs.files import reading
from medianrl.runs.format_1 import upgrade_architecture
from medianrl.runs.layout import FORMAT, POLICY, check_format, read_manifest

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
def _adapter() -> TypeAdapter[Architecture]:
    return TypeAdapter(Architecture)


def decode_architecture(facts: dict[str, Any]) -> Architecture:
    return _adapter().validate_python(facts["architecture"])


def encode_policy(policy: Policy, round: int | None = None) -> bytes:
    tensors = policy.architecture.tensors(policy.params)
    if policy.architecture.scaled:
        tensors.update(zip(_SCALING, policy.scaling, strict=True))
    return encode_tensors(tensors, {"architecture": asdict(policy.architecture), "round": round})


def load_policy(folder: str | os.PathLike[str]) -> Policy:
    """The policy of a run folder, or of a policy.safetensors file that was copied out of one. It runs no code."""
    policy = read_layers(folder)
    if not isinstance(policy, Policy):
        raise InputError(f"{folder}: holds tensors, but no medianrl policy")
    return policy


def read_layers(folder: str | os.PathLike[str]) -> Policy | State:
    """Like `load_policy`, but a file from elsewhere gives its bare tensors."""
    path = Path(folder).expanduser()
    if not path.is_file():
        read_manifest(path)
        path /= POLICY
    tensors, facts = read_tensors(path)
    if not facts:
        return tensors
    with reading(path):
        architecture = decode_architecture(facts)
        scaling = dict.fromkeys(_SCALING, (architecture.observations.size,)) if architecture.scaled else {}
        if {name: tensor.shape for name, tensor in tensors.items()} != architecture.shapes | scaling:
            raise ValueError("its tensors do not match its architecture")
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise ValueError("it holds a NaN or an infinity")
        params = np.concatenate([tensors[name].ravel() for name in architecture.shapes])
        return Policy(architecture, params, np.array([tensors[name] for name in scaling]) if scaling else None)
