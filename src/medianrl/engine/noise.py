"""Counter-based random numbers: a draw is a hash of the episode's key, the step and a slot."""

import math
from typing import Any

import numpy as np

import medianrl.engine.functions  # noqa: F401  (gives lanes np.log and np.cos)
from medianrl.engine.compiling import compiled_as, inlined, kernel
from medianrl.engine.lanes import Lanes, from_bits, to_bits
from medianrl.engine.memory import load

type Noise = Any
"""The randomness of one step. Draws with different slots are independent; the same slot repeats its draw."""

_GOLDEN = 0x9E3779B9


@inlined
def _scramble64(word: Any) -> Any:
    """SplitMix64's output function."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def _scramble32(words: Lanes) -> Lanes:
    """MurmurHash3's finaliser."""
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@kernel
def write_keys(keys: Any, stream: int, groups: Any) -> int:
    """Fill uint32 `keys[2, lane]` for consecutive `groups` of (agent, first episode, count), and count the lanes."""
    lane = 0
    for group in range(len(groups)):
        agent_key = _scramble64(np.uint64(stream) ^ _scramble64(np.uint64(groups[group, 0])))
        for episode in range(groups[group, 1], groups[group, 1] + groups[group, 2]):
            key = _scramble64(agent_key + np.uint64(episode) * np.uint64(0x9E3779B97F4A7C15))
            keys[0, lane], keys[1, lane] = np.uint32(key), np.uint32(key >> np.uint64(32))
            lane += 1
    return lane


@inlined
def noise_at(keys: Any, lane: int, counter: int) -> Noise:
    """The noise of the lanes from `lane` on. `keys` is the array of `write_keys`, viewed as float32."""
    return _scramble32(to_bits(load(keys, lane)) + counter * _GOLDEN), to_bits(load(keys, keys.shape[1] + lane))


def episode_keys(stream: int, agent: int, first: int, count: int) -> Any:
    """The keys of `count` episodes of one agent, from episode `first` on."""
    keys = np.empty((2, count), np.uint32)
    write_keys(keys, stream, np.array([[agent, first, count]]))
    return keys


def advanced(keys: Any, counters: Any) -> Any:
    """Keys whose noise at counter 0 is that of `keys` at `counters`."""
    return np.array([keys[0] + (np.int64(counters) * _GOLDEN).astype(np.uint32), keys[1]])


def plain_noise(keys: Any, counter: int) -> Noise:
    """`noise_at` outside kernels, where `uniform` and `normal` then give float64 arrays."""
    first, second = advanced(keys, counter)
    return _scramble32(first), second


def _as_reals(words: Any) -> Lanes:
    return words.view(np.float32).astype(np.float64)


compiled_as(_as_reals, lambda words: from_bits(words))


@inlined
def uniform(noise: Noise, slot: int) -> Lanes:
    """Uniform strictly between 0 and 1, on a grid of 2**-23."""
    words = _scramble32(noise[0] ^ (noise[1] + (slot * _GOLDEN & 0xFFFFFFFF)))
    return _as_reals((words >> 9) | 0x3F800000) - (1 - 2.0**-24)


@inlined
def normal(noise: Noise, slot: int) -> Lanes:
    """Standard normal, by Box and Muller. Its two draws use negative slots, to stay apart from `uniform`'s."""
    radius = np.sqrt(-2.0 * np.log(uniform(noise, -1 - 2 * slot)))
    return radius * np.cos(math.pi * uniform(noise, -2 - 2 * slot))
