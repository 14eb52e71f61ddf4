"""Training on Gymnasium's environments, beside a bare loop of random steps and Stable-Baselines3."""

import time
import warnings

import gymnasium
import mujoco
import numpy as np
from timings.measuring import cores, own_two_core_ratio, row, table

import medianrl

ROUNDS = 16


def bare_speed(name, steps=30_000):
    """The actions are drawn beforehand, so only the environment is timed."""
    env = gymnasium.make(name)
    actions = [env.action_space.sample() for _ in range(steps)]
    env.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - began)


def our_speed(workers, **options):
    """With 3 of 10 flipping signs. The later rounds count, when any workers are up."""
    with cores(workers):
        run = medianrl.train(workers=workers, byzantine=3, callback=lambda result: result.round == ROUNDS, **options)
    return np.median((np.diff(run.metrics["steps"]) / np.diff(run.metrics["seconds"]))[ROUNDS // 2 :])


def sb3_speed(name, segment, minibatches):
    """Ten environments, and our network and batch shapes."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    shapes = {"n_steps": segment, "batch_size": -(-10 * segment // minibatches), "n_epochs": 4}
    with warnings.catch_warnings(action="ignore"):  # of a last minibatch that is a few steps short
        model = PPO("MlpPolicy", make_vec_env(name, 10), **shapes).learn(10 * segment)
    began = time.perf_counter()
    model.learn(40 * segment, reset_num_timesteps=False)
    return 40 * segment / (time.perf_counter() - began)


def turn(name, steps):
    options = medianrl.train(env=name, steps_per_agent=steps, workers=1, callback=lambda result: True).options
    with cores(1):
        peers = bare_speed(name), sb3_speed(name, options.segment, options.minibatches)
    cases = [(name, 1), (name, 2), (f"envpool:{name}", 1)]
    return *peers, *(our_speed(count, env=env, steps_per_agent=steps) for env, count in cases)


def run(arguments):
    mujoco.set_mju_user_warning(lambda message: None)  # one for each instance, about Gymnasium's own model
    columns = "one core", "of a bare loop", "times Stable-Baselines3", "two cores", "the machine's own", "EnvPool"
    table("The default on Gymnasium: steps a second, and ratios", "environment", *columns)
    for name, steps in {"HalfCheetah-v5": 250_000, "LunarLander-v3": 150_000}.items():
        bare, sb3, one, two, pooled = np.median([turn(name, steps) for _ in range(3)], axis=0)
        row(name, one, f"{one / bare:.0%}", one / sb3, two / one, own_two_core_ratio(), pooled / one)
