"""How often the guarantees fail where the truth is known, beside broken versions that the same checks must catch."""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import medianrl
from medianrl.aggregators.rule import Aggregate
from medianrl.attacks.adversary import ATTACKS

DELTA = 0.05


def _mean(defence, rows, agents, round, state, episodes=1, root=None):
    return Aggregate((rows / len(rows)).sum(axis=0), None, state), {}


STEP_VARIANTS = {
    "certified": {},
    "epsilon = 0": {"medianrl.theory.safe_step.median_error": lambda *_: 0.0},
    # The residual would show that the mean is no median, and forbid every step.
    "mean": {
        "medianrl.algorithms.defence.Defence.aggregate": _mean,
        "medianrl.theory.safe_step.residual": lambda *_: 0.0,
    },
}
CERTIFICATE_VARIANTS = {
    "certify": {},
    "no margin": {"medianrl.training.certify.lower_bounds": lambda samples, *_: samples.mean(axis=-1)},
    "mean of reports": {"medianrl.theory.held_out.Panel.verdict": lambda panel, reports: float(reports.mean())},
}


def patched(replacements):
    stack = ExitStack()
    for target, replacement in replacements.items():
        stack.enter_context(patch(target, replacement))
    return stack


def random_mdp(seed):
    """Each state has an action that pays 1 and one that pays below 0, so that steps are affordable."""
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(2, 4, size=2)
    rewards = rng.uniform(-1, 1, (states, actions))
    rewards[:, 0], rewards[:, 1] = 1, rng.uniform(-1, 0, states)
    start, transitions = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), (states, actions))
    return medianrl.TabularMDP(start, transitions, rng.permuted(rewards, axis=1), rng.uniform(0.5, 0.95), horizon=2)


class Steps(NamedTuple):
    runs: int
    stepping_runs: int
    steps: int
    violating_runs: int
    least_ratio: float
    """Of a step's exact gain to its guarantee."""


def check_steps(variant, attack, runs):
    """Three rounds on each of `runs` random MDPs, with 3 of 10 agents attacking."""
    options = {"algorithm": "certified", "tolerate": 3, "byzantine": 3, "attack": attack, "delta": DELTA}
    options |= {"rounds": 3, "episodes": 1, "budget": 300_000, "workers": 1}
    ratios = []
    with patched(STEP_VARIANTS[variant]):
        for seed in range(runs):
            metrics = medianrl.train(env=random_mdp(seed), seed=seed, **options).metrics
            stepped = metrics["step_size"] > 0
            ratios.append(metrics["exact_gain"][stepped] / metrics["guaranteed_gain"][stepped])
    least = np.array([each.min(initial=np.inf) for each in ratios])
    return Steps(runs, int(np.isfinite(least).sum()), sum(map(len, ratios)), int((least < 1).sum()), float(least.min()))


def check_certificates(variant, lie, trials):
    """The true return of a two-state policy, and its certified bound in each trial, with 4 of 10 evaluators lying."""
    mdp = medianrl.TabularMDP([0.5, 0.5], [[[0.9, 0.1], [0.1, 0.9]]] * 2, [[0.1, 0], [0, 1]], gamma=1, horizon=3)
    run = medianrl.train(env=mdp, rounds=1, workers=1)
    run = replace(run, policy=medianrl.Policy(run.policy.model, np.array([0.0, 1, 0, 1])))
    with patched(CERTIFICATE_VARIANTS[variant]):
        bounds = [run.certify(seed=seed, delta=DELTA, byzantine=4, lie=lie).bound for seed in range(trials)]
    return mdp.exact_return(run.params), np.array(bounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="certified runs under each attack")
    parser.add_argument("--control-runs", type=int, default=50, help="runs of each broken version under each attack")
    parser.add_argument("--trials", type=int, default=1000, help="certificates for each kind of lie")
    asked = parser.parse_args()

    print(f"{'server':12}{'attack':15}{'runs':>6}{'stepping':>10}{'steps':>7}{'violating':>11}  least gain / guarantee")
    row = "{:12}{:15}{:6}{:10}{:7}{:11}  {:.3g}".format
    for variant in STEP_VARIANTS:
        results = []
        for attack in ATTACKS:
            results.append(check_steps(variant, attack, asked.runs if variant == "certified" else asked.control_runs))
            print(row(variant, attack, *results[-1]), flush=True)
        *counts, ratios = zip(*results, strict=True)
        print(row(variant, "all", *map(sum, counts), min(ratios)), end="\n\n")

    print(f"{'server':17}{'liars':7}{'trials':>6}{'covered':>9}{'truth':>8}{'mean bound':>12}")
    for variant in CERTIFICATE_VARIANTS:
        for lie in ("up", "down"):
            truth, bounds = check_certificates(variant, lie, asked.trials)
            print(f"{variant:17}{lie:7}{len(bounds):6}{(bounds <= truth).sum():9}{truth:8.3f}{bounds.mean():12.3f}")


if __name__ == "__main__":
    main()
