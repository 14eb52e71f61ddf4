"""Random streams, named by what they are for, so that no draw depends on the order of work."""

import hashlib

import numpy as np


def stream_key(seed: int, purpose: str, round: int = 0) -> int:
    """The 63-bit key of one stream."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{round}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(seed: int, purpose: str, round: int = 0) -> np.random.Generator:
    return np.random.default_rng(stream_key(seed, purpose, round))
