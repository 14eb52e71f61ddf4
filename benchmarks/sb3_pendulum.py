"""Stable-Baselines3's PPO on Pendulum, with the RL Zoo's settings, until its greedy return reaches -200.

It prints the seconds of training, without those of the checks, and the last return.
"""

import json
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)
ZOO = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
model, spent, checking = PPO("MlpPolicy", make_vec_env("Pendulum-v1", 4), seed=0, **ZOO), 0.0, 0.0
for _ in range(25):
    start = time.perf_counter()
    model.learn(4096, reset_num_timesteps=False)
    spent, start = spent + time.perf_counter() - start, time.perf_counter()
    score, _ = evaluate_policy(model, make_vec_env("Pendulum-v1", 30, seed=0), 30)
    checking += time.perf_counter() - start
    if score >= -200:
        break
print(json.dumps({"seconds": spent, "checking": checking, "return": float(score)}))
