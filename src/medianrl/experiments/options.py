"""The options of `sweep` and `report`, beside those of a run."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from medianrl.options.parsing import Checked, Real, plain_value
from medianrl.options.schema import Episodes, Folder, Seed, Workers

MOST_CELLS, MOST_SEEDS, MOST_RUNS = 10_000, 10_000, 100_000
EVALUATION_EPISODES = 100


class Sweeping(Checked):
    seeds: Any = Field(10, description="runs per cell: a count, or a list such as 3,5,8")
    seed: Seed = Field(0, le=2**62, description="the first seed, if seeds is a count")
    evaluation_episodes: Episodes = Field(EVALUATION_EPISODES, description="fresh episodes that judge each run")
    greedy: bool = Field(False, description="judge the policy's likeliest actions instead of sampled ones")
    workers: Workers | None = Field(None, description="runs at a time (default: all cores)")
    ray: str | None = Field(None, description="the address of a Ray cluster to share the runs out on")
    out: Folder | None = Field(None, description="the sweep's folder (default: runs/ and the file's name)")

    @field_validator("seeds")
    @classmethod
    def _count_or_list(cls, given: Any) -> int | list[int]:
        given = plain_value(given) if isinstance(given, str) else given
        if _is_seed(given) and 1 <= given <= MOST_SEEDS:
            return int(given)
        listed = isinstance(given, Sequence | np.ndarray) and 1 <= len(given) <= MOST_SEEDS
        if listed and all(map(_is_seed, given)) and len(set(given)) == len(given):
            return list(map(int, given))
        raise ValueError(f"must be a count from 1 to {MOST_SEEDS:,}, or a list of at most that many different seeds")

    def seed_list(self) -> list[int]:
        return list(range(self.seed, self.seed + self.seeds) if isinstance(self.seeds, int) else self.seeds)


def _is_seed(given: Any) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool) and 0 <= int(given) < 2**63


class Reporting(Checked):
    failed_below: Real | None = Field(
        None, description="a seed that ends below this failed (default: halfway from the start to the best cell)"
    )
    x_axis: Literal["episodes", "round", "steps"] = Field("episodes", description="of the learning curves")
    out: Folder | None = Field(None, description="the report's folder (default: report/ in the sweep's)")
