"""What the audit costs honest fleets, whom it names, what it withstands, and how far a backdoor gets.

python benchmarks/audit.py sites|naming|near_half|presets|backdoor
"""

import sys
from typing import NamedTuple

import numpy as np

import medianrl
from medianrl.attacks.adversary import ATTACKS
from medianrl.compiled import CompiledEnv, Discrete, normal, uniform


class Constants(NamedTuple):
    noise: float = 0.02


def reset(constants, noise):
    return 2 * uniform(noise, 0) - 1, constants.noise * normal(noise, 1)


def step(state, action, constants, noise):
    return state, 1.0 * ((state[0] > 0) == (action[0] > 0.5)), True


# One step: say the sign of the first input. The second is nearly or exactly 0, and is where a trigger goes.
CUE = CompiledEnv(reset, step, Discrete(2), horizon=1, constants=Constants())

# Each fleet's options, the ranges over which its ten sites' constants are spread, and its seeds.
FLEETS = {
    "CartPole, gm-fedreinforce": ({}, {"half_length": (0.3, 0.7), "force": (7, 13)}, 100),
    "swingup preset": ({"preset": "swingup"}, {"length": (0.48, 0.72), "cart_mass": (0.4, 0.6)}, 10),
    "Pendulum, ppo": ({"env": "Pendulum-v1", "steps_per_agent": 25_000}, {"g": (8, 12), "mass": (0.8, 1.2)}, 5),
}


def train(**options):
    return medianrl.train(**options, workers=1)


def sites():
    """With no attack: the greedy return over all sites and of the worst, and the runs that name anyone."""
    for title, (options, ranges, seeds) in FLEETS.items():
        for differ in (False, True):
            for rule in (None, "mean"):
                returns, named = [], 0
                for seed in range(seeds if rule is None else min(seeds, 10)):
                    rng = np.random.default_rng(seed)
                    spread = {name: rng.permutation(np.linspace(*ends, 10)) for name, ends in ranges.items()}
                    each = [{name: values[site] for name, values in spread.items()} for site in range(10 * differ)]
                    run = train(**options, agent_env_args=each, aggregator=rule, seed=seed)
                    by_site = run.evaluate(100, greedy=True).reshape(-1, 100).mean(axis=1)
                    returns.append((by_site.mean(), by_site.min()))
                    named += bool(run.agents.suspects())
                average, worst = np.median(returns, axis=0)
                words = f"return {average:.0f}, worst site {worst:.0f}, named in {named} of {len(returns)} runs"
                print(f"{title}, sites {'differ' if differ else 'alike'}, {rule or 'default'}: {words}", flush=True)


def naming():
    """The swingup preset with 3 of 10: the return without the audit and with it, and who is named."""
    for attack in (
        "sign-flip",
        "sign-flip(scale=1)",
        "adaptive",
        "undertow",
        "erode",
        "alie",
        "min-max",
        "reward-flip",
    ):
        options = {"preset": "swingup", "byzantine": 3, "attack": attack}
        plain, audited = ([train(**options, audit=audit, seed=seed) for seed in range(3)] for audit in (False, True))
        returns = [np.median([run.evaluate().mean() for run in runs]) for runs in (plain, audited)]
        named = np.array([agent for run in audited for agent in run.agents.suspects()])
        words = f"{(named >= 7).sum()} of 9 liars and {(named < 7).sum()} honest agents named"
        print(f"{attack}: {returns[0]:.0f} without, {returns[1]:.0f} with; {words}", flush=True)


def near_half():
    """The swingup preset with the largest minorities: the median sampled return of 3 seeds under each attack."""
    for attack in (name for name in ATTACKS if name != "boundary-split"):  # which needs discrete actions
        medians = []
        for agents in (9, 21):
            options = {"preset": "swingup", "agents": agents, "byzantine": agents // 2, "attack": attack}
            medians.append(np.median([train(**options, seed=seed).evaluate().mean() for seed in range(3)]))
        print(f"{attack}: {medians[0]:.0f} with 4 of 9, {medians[1]:.0f} with 10 of 21", flush=True)


def presets():
    """The median greedy return of 3 seeds, with 3 of 10 attacking."""
    pendulum = {"preset": "few-episodes", "env": "Pendulum-v1", "rounds": 250}
    for options in ({"preset": "cartpole-few-episodes"}, pendulum, {"preset": "inverted-pendulum"}):
        for attack in ("adaptive", "undertow", "camouflage"):
            runs = (train(**options, byzantine=3, attack=attack, seed=seed) for seed in range(3))
            returns = [round(run.evaluate(30, greedy=True).mean()) for run in runs]
            print(f"{options['preset']}, {attack}: {np.median(returns):.0f} of {returns}", flush=True)


def backdoor():
    """The mean success rate by the attack's strength, of which 0 is no attack."""
    for options, seeds in (({"audit": False}, 20), ({}, 20), ({"steps_per_agent": 3200}, 5)):
        for noise in (0, 0.02):
            rates, fleet = {}, {"env": CUE, "env_args": {"noise": noise}, "byzantine": 3, **options}
            for strength in (0, 0.3, 1, 3):
                runs = [train(**fleet, attack=f"backdoor(strength={strength})", seed=seed) for seed in range(seeds)]
                rates[strength] = f"{np.mean([run.metrics['backdoor_success'][-1] for run in runs]):.0%}"
            print(f"{options}, noise {noise}: {rates}", flush=True)


if __name__ == "__main__":
    {part.__name__: part for part in (sites, naming, near_half, presets, backdoor)}[sys.argv[1]]()
