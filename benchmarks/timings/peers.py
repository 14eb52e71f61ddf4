"""The time to a trained policy on Pendulum, beside Rejax and Stable-Baselines3, on one core."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timings.measuring import cores, row, table

import medianrl

HERE = Path(__file__).parents[1]


def process(*words):
    """The seconds that it took, and the JSON that it printed."""
    began = time.perf_counter()
    printed = subprocess.check_output(list(map(str, words)), stderr=subprocess.DEVNULL)
    return time.perf_counter() - began, json.loads(printed.splitlines()[-1])


@cores(1)
def run(arguments):
    table("Pendulum, in seconds", "learner", "return", "training", "times Rejax's", "whole process")
    rejax = [arguments.rejax_python, HERE / "rejax_pendulum.py"]
    peer = process(*rejax)[1]
    for attack in ("sign-flip", "camouflage", "adaptive"):
        options = {"preset": "pendulum", "byzantine": 3, "attack": attack, "workers": 1}
        runs = [medianrl.train(**options, seed=seed) for seed in (0, *range(10))][1:]  # the first loads the kernels
        seconds = float(np.median([each.metrics["seconds"][-1] for each in runs]))
        score = np.median([each.evaluate(200, greedy=True).mean() for each in runs])
        with tempfile.TemporaryDirectory() as out:
            flags = [f"--{name}={value}" for name, value in options.items()]
            whole = process(sys.executable, "-m", "medianrl", "train", *flags, "--json", "--out", out)[0]
        row(f"medianrl, 3 of 10 `{attack}`", round(score), seconds, seconds / peer["seconds"], whole)
    row("Rejax, alone", round(peer["return"]), peer["seconds"], 1.0, process(*rejax, "--once")[0])
    whole, sb3 = process(sys.executable, HERE / "sb3_pendulum.py")
    ratio = sb3["seconds"] / peer["seconds"]
    row("Stable-Baselines3, alone", round(sb3["return"]), sb3["seconds"], ratio, whole - sb3["checking"])
