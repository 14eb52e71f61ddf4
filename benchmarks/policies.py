"""Policies with memory, pictures and masks, and starts from a controller. 3 of 10 agents attack.

    python benchmarks/policies.py returns blind-cartpole blind-pendulum taxi breakout --seeds 0 1 2
    python benchmarks/policies.py memory --set preset=few-episodes rounds=2
    python benchmarks/policies.py clones
    python benchmarks/policies.py speed

`returns` gives the final greedy return, `memory` the peak of a run on CarRacing, `clones` a controller's return beside
its clone's during training, and `speed` steps a second beside Stable-Baselines3's PPO. They need `minatar` and
`gymnasium[box2d]`.
"""

import argparse
import resource
import runpy
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation

import medianrl
from medianrl.options.parsing import as_keywords

ATTACKED = {"byzantine": 3, "workers": 1}


def without_velocities(name):
    env, kept = gymnasium.make(name), {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[name]
    space = gymnasium.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return TransformObservation(env, lambda seen: seen[kept], space)


def breakout():
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


TASKS = {
    "blind-cartpole": {"env": partial(without_velocities, "CartPole-v1"), "policy": "gru", "steps_per_agent": 50_000},
    "blind-pendulum": {"env": partial(without_velocities, "Pendulum-v1"), "policy": "gru", "steps_per_agent": 50_000},
    "breakout": {"env": breakout, "policy": "cnn", "steps_per_agent": 200_000},
    "taxi": {"env": "Taxi-v4", "steps_per_agent": 100_000},
}


def returns(asked, options):
    for name in asked.tasks or TASKS:
        values = [
            medianrl.train(**TASKS[name] | options, seed=seed).evaluate(100, greedy=True).mean() for seed in asked.seeds
        ]
        print(name, *asked.set, f"median {np.median(values):.1f}", np.round(values, 1), flush=True)


def memory(asked, options):
    budget = {} if "preset" in options else {"steps_per_agent": 768, "segment": 256}
    medianrl.train(**{"env": "CarRacing-v3", "policy": "cnn"} | budget | options)
    print(*asked.set, f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def swing_up(observation):
    """It pumps energy into a pendulum, and then holds it."""
    cos, sin, rate = observation
    if cos > 0.85:
        return np.clip([-8 * sin - 1.5 * rate], -2, 2)
    return np.clip([0.3 * rate * (15 - rate**2 / 2 - 15 * cos)], -1.5, 1.5)


def clones(asked, options):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "better_controller.py"))
    for name, controller, task in [
        ("heat pumps", example["thermostat"], example["FLEET"]),
        ("Pendulum", swing_up, {"env": "Pendulum-v1"}),
        ("CartPole", lambda observation: int(observation[2] + 0.1 * observation[3] > 0), {"env": "CartPole-v1"}),
    ]:
        for seed in asked.seeds:
            clone = medianrl.clone(controller, **task, seed=seed)
            run = medianrl.train(**task | {"steps_per_agent": 20_000} | options, init=clone, seed=seed)
            # A round's return rests on one episode of each agent, so it is as noisy as the task.
            rounds = run.metrics["return"][~np.isnan(run.metrics["return"])]
            smooth = np.convolve(rounds, np.ones(20) / 20, "valid")
            print(
                f"{name}, seed {seed}: {clone.closeness}; the worst round {rounds.min():.5g},"
                f" the worst 20 in a row {smooth.min():.5g}, at the end {run.evaluate(100, greedy=True).mean():.5g}",
                flush=True,
            )


def speed(asked, options):
    """Ten environments, segments of 128 steps, 4 epochs of 2 minibatches, and the same policy and critic."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from torch import nn

    class Opaque(nn.Sequential):
        """A class of the user's own always runs in PyTorch, where a plain `Sequential` is compiled."""

    def module(observation_space, outputs):
        inputs, kind = observation_space.shape[0], Opaque if asked.opaque else nn.Sequential
        return kind(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    def ours(env, rounds):
        medianrl.train(env=f"gymnasium:{env}", policy=module, segment=128, rounds=rounds, **options)

    def theirs(env, rounds):
        PPO("MlpPolicy", make_vec_env(env, 10), n_steps=128, batch_size=640, n_epochs=4).learn(1280 * rounds)

    torch.set_num_threads(1)
    for env in asked.tasks or ("CartPole-v1", "LunarLander-v3", "HalfCheetah-v5"):
        seconds = {ours: [], theirs: []}
        for rounds in (2, 40, 40, 40):
            for train, times in seconds.items():
                start = time.perf_counter()
                train(env, rounds)
                times.append(time.perf_counter() - start)
        own, other = (40 * 1280 / min(times[1:]) for times in seconds.values())
        print(f"{env}: {own:,.0f} steps a second against {other:,.0f}, {own / other:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["returns", "memory", "clones", "speed"])
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--set", nargs="+", default=[], help="further options, as key=value")
    parser.add_argument("--opaque", action="store_true", help="speed: keep the module in PyTorch")
    asked = parser.parse_args()
    globals()[asked.measure](asked, ATTACKED | as_keywords(asked.set))


if __name__ == "__main__":
    main()
