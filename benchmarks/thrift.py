"""The default recipe on a budget of steps, under attack by 3 of 10 agents.

    python benchmarks/thrift.py returns Pendulum-v1 Acrobot-v1 --seeds 0 1 2 --attacks adaptive
    python benchmarks/thrift.py returns Pendulum-v1 --set aggregator=mean
    python benchmarks/thrift.py steps CartPole-v1 --attacks all

`returns` gives the final greedy return. `steps` gives the steps per agent until that holds the task's level, beside
those that the seven honest agents need alone with the mean.
"""

import argparse

import numpy as np

import medianrl
from medianrl.attacks.adversary import ATTACKS
from medianrl.core.streams import stream_key
from medianrl.envs.catalogue import BUILT_IN, open_task
from medianrl.options.parsing import as_keywords
from medianrl.sampling.evaluation import play_returns

# Each task's steps per agent, and the return to reach.
TASKS = {
    "CartPole-v1": (10_000, 490),
    "Pendulum-v1": (25_000, -200),
    "Acrobot-v1": (25_000, -90),
    "LunarLander-v3": (150_000, 240),
    "HalfCheetah-v5": (250_000, 4_800),
    "Hopper-v5": (250_000, 2_600),
    "Walker2d-v5": (250_000, 3_500),
}
# The level is checked in every few rounds, and must hold so many times in a row.
EVERY, HELD = 4, 3


def final_return(options):
    run = medianrl.train(**options)
    value = run.evaluate(100 if options["env"] in BUILT_IN else 30, greedy=True).mean()
    return value, sorted(run.agents.suspects())


def steps_to_level(options):
    streak, stream = [], stream_key(options["seed"], "evaluation")

    def check(result):
        if result.round % EVERY == 0:
            value = play_returns(open_task(result.options), 1, result.policy, stream, [0], 100, True).mean()
            streak[:] = [*streak, result.round * result.options.segment] if value >= TASKS[options["env"]][1] else []
        return len(streak) == HELD

    run = medianrl.train(**options, callback=check)
    return streak[0] if run.stopped == "callback" else np.inf, sorted(run.agents.suspects())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["returns", "steps"])
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--attacks", nargs="+", default=["sign-flip", "adaptive", "camouflage"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--set", nargs="+", default=[], help="further options, as key=value")
    asked = parser.parse_args()
    measure = final_return if asked.measure == "returns" else steps_to_level
    attacks = ["alone", *ATTACKS] if asked.attacks == ["all"] else asked.attacks
    for env in asked.envs:
        for attack in attacks:
            fleet = {"agents": 7, "aggregator": "mean"} if attack == "alone" else {"byzantine": 3, "attack": attack}
            options = {"env": env, "steps_per_agent": TASKS.get(env, [None])[0], "workers": 1, **fleet}
            values, named = zip(
                *(measure(options | as_keywords(asked.set) | {"seed": seed}) for seed in asked.seeds), strict=True
            )
            each = ", ".join(
                f"{seed}: {value:.0f} {who}" for seed, value, who in zip(asked.seeds, values, named, strict=True)
            )
            print(f"{env} {attack} {' '.join(asked.set)} median {np.median(values):.0f} ({each})", flush=True)


if __name__ == "__main__":
    main()
