"""Rejax's PPO on Pendulum, compiled whole by JAX. It needs requirements-rejax.txt, and not medianrl.

It prints the median seconds of a training without compiling, and the median return of the sampled policy. The settings
are the quickest of five that were tried. With `--once` it trains one seed, for timing the whole process.
"""

import json
import sys
import time

import jax
import numpy as np
from rejax import PPO

BATCHES = {"num_envs": 16, "num_steps": 64, "num_epochs": 5, "num_minibatches": 4}
LEARNING = {"learning_rate": 3e-3, "gamma": 0.95, "ent_coef": 0.0}
SCALING = {"normalize_observations": True, "normalize_rewards": True}
BUDGET = {"total_timesteps": 102_400, "eval_freq": 102_400, "skip_initial_evaluation": True}

network = {"hidden_layer_sizes": (64, 64), "activation": "tanh"}
learner = PPO.create(env="Pendulum-v1", agent_kwargs=network, **BATCHES, **LEARNING, **SCALING, **BUDGET)
keys = [jax.random.PRNGKey(seed) for seed in range(1 if "--once" in sys.argv else 5)]
compiled, rows = jax.jit(learner.train).lower(keys[0]).compile(), []
for key in keys:
    start = time.perf_counter()
    returns = jax.block_until_ready(compiled(key))[1][1]
    rows.append((time.perf_counter() - start, float(returns[-1].mean())))
print(json.dumps(dict(zip(("seconds", "return"), np.median(rows, axis=0).tolist(), strict=True))))
