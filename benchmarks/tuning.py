"""The search behind the CartPole presets: random settings of each method, on the same seeds.

python benchmarks/tuning.py gm-fedreinforce|fltrust|res-nharpg|decbyzpg|fedpg-br|byzpg

The score is the mean log of the greedy and the sampled policy's counts, from `episodes.py`. Each stage runs the best
settings so far on new seeds. The winner then races again, against every setting that differs from it in one option.
FedPG-BR and ByzPG get the larger of the two searches.
"""

import random
import sys

import numpy as np
from episodes import measure

BUDGET = 1000
# Settings, seeds, and the episodes after which a run is stopped. A count that is missing then is taken as twice that.
STAGES = [(150, range(100, 105), 150), (10, range(105, 125), 500)]
LARGER = [
    (500, range(100, 102), 100),
    (80, range(102, 106), 150),
    (30, range(106, 116), 200),
    (5, range(116, 146), 500),
]
SHARED = {
    "step_size": [0.005, 0.01, 0.015, 0.02, 0.03, 0.05],
    "gamma": [0.98, 0.99, 0.999],
    "scale_observations": [True, False],
    "schedule": ["constant", "linear"],
    "episodes": [1, 2, 4],
}
RIVALS = SHARED | {
    "server_episodes": [1, 2, 4, 8, 16],
    "estimator": ["per-episode", "standardised", "gpomdp"],
    "baseline": [False, True],
    "importance": ["episode", "step"],
}
SPACES = {
    "gm-fedreinforce": SHARED | {"momentum": [0, 0.5, 0.8], "critic": [0, 32, 64], "optimizer": ["rmsprop", "shampoo"]},
    "fedpg-br": RIVALS | {"ratio_limit": [0, 0.005, 0.05], "sigma": [0.03, 0.06, 0.09, 0.12, 0.25]},
    "byzpg": RIVALS | {"refresh": [0.2, 0.5, 0.8, 0.95], "pre_aggregation": [[], ["nearest-neighbour-mixing"]]},
    "res-nharpg": SHARED | {name: RIVALS[name] for name in ("estimator", "baseline")} | {"eta": [0, 0.2, 0.5, 0.99]},
}
SPACES["fltrust"] = SPACES["gm-fedreinforce"] | {"aggregator": [f"fltrust(episodes={count})" for count in (1, 4, 16)]}
SPACES["res-nharpg"] |= {"optimizer": ["adam", "normalized"], "pre_aggregation": SPACES["byzpg"]["pre_aggregation"]}
SPACES["decbyzpg"] = SPACES["byzpg"] | {"scale_observations": [False], "agents": [13], "agreements": [1]}
# The filter's sigma must suit the gradients, which the other estimators make about this many times as long.
LENGTHS = {"per-episode": 1, "standardised": 100, "gpomdp": 2000}


def options(algorithm, setting):
    algorithm = algorithm.replace("fltrust", "gm-fedreinforce")
    chosen = {"algorithm": algorithm, "rounds": BUDGET // setting["episodes"]} | setting
    if sigma := chosen.pop("sigma", None):
        chosen["aggregator"] = f"fedpg-filter(sigma={sigma * LENGTHS[setting['estimator']]:g})"
    return chosen


def score(chosen, seeds, most):
    counts = [list(measure(475, most=most, seed=seed, workers=1, **chosen)[0].values()) for seed in seeds]
    return np.log(np.minimum(counts, 2 * most)).mean()


def race(algorithm, settings, stages):
    for count, seeds, most in stages:
        scores = [score(options(algorithm, setting), seeds, most) for setting in settings[:count]]
        settings = [settings[index] for index in np.argsort(scores, kind="stable")]
        print(f"The best of {len(scores)}, on seeds {seeds[0]} to {seeds[-1]}:")
        for mean, setting in zip(sorted(scores)[:5], settings, strict=False):
            print(f"{np.exp(mean):.0f} episodes: {options(algorithm, setting)}", flush=True)
    return settings[0]


if __name__ == "__main__":
    algorithm, rng = sys.argv[1], random.Random(0)
    space, stages = SPACES[algorithm].items(), LARGER if algorithm in ("fedpg-br", "byzpg") else STAGES
    best = race(algorithm, [{name: rng.choice(values) for name, values in space} for _ in range(stages[0][0])], stages)
    near = [best | {name: value} for name, values in space for value in values if value != best[name]]
    race(algorithm, [best, *near], stages[2:] or [(len(near) + 1, range(125, 135), 200)])
