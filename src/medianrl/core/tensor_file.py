"""Writing named arrays as safetensors, with facts and a checksum in the metadata."""

import hashlib
import json
from typing import Any

import safetensors.numpy

from medianrl.core import FORMAT
from medianrl.core.arrays import State

KEY = "medianrl"


def encode_tensors(tensors: State, facts: dict[str, Any]) -> bytes:
    facts = {"format": FORMAT, **facts}
    return safetensors.numpy.save(tensors, {KEY: json.dumps({**facts, "sha256": checksum(tensors, facts)})})


def checksum(tensors: State, facts: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
