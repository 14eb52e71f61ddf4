"""Each command as a whole process, beside its Python function in a process that is warm."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

from timings.measuring import cores, row, seconds, table

import medianrl

LARGE = {"agents": 300, "episodes": 4, "hidden": (48, 48), "rounds": 30}
_names = (f"out{index}" for index in itertools.count())


def command(line, **environment):
    words = [sys.executable, "-m", "medianrl", *line.format(new=next(_names)).split()]
    subprocess.run(words, check=True, capture_output=True, env=os.environ | environment)


def show(line, function=None):
    whole = seconds(partial(command, line), 0, 3)
    row(f"`{line.replace('{new}', 'NEW')}`", whole, seconds(function, 0, 3) if function else "")


@cores(1)
def run(arguments):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        table("Commands, in seconds", "command", "whole process", "from Python")
        began = time.perf_counter()
        command("train", NUMBA_CACHE_DIR=str(Path(folder) / "cache"))
        row("`train`, the first time", time.perf_counter() - began, "")
        show("--help")
        show("train --help")
        show("train", lambda: medianrl.train(out=next(_names)))
        show("train --hidden 13 7 --seed 5", medianrl.train)
        thrifty = {"env": "Pendulum-v1", "steps_per_agent": 5000, "evaluate_every": 20, "outgoing": "sign"}
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in thrifty.items())
        show(f"train {flags}", lambda: medianrl.train(out=next(_names), **thrifty))
        large = "train --agents 300 --episodes 4 --hidden 48 48 --rounds 30"
        show(large, lambda: medianrl.train(out=next(_names), **LARGE))
        for name, options in {"small": {}, "large": LARGE}.items():
            trained = medianrl.train(out=name, **options)
            show(f"resume {name}", partial(medianrl.resume, name))
            show(f"evaluate {name}", trained.evaluate)
            show(f"certify {name} --agents 10", partial(trained.certify, agents=10))
            show(f"export {name} --onnx {{new}}.onnx", lambda run=trained: run.export_onnx(f"{next(_names)}.onnx"))
        show("evaluate large --episodes 50000", partial(trained.evaluate, 50_000))
        for name, grid in {
            "few": "gamma = [0.99]",
            "many": "byzantine = [0, 1, 2, 3]\nattack = ['trim', 'mimic']",
        }.items():
            Path(f"{name}.toml").write_text(f"seeds = 5\nhidden = []\n[grid]\n{grid}\naggregator = ['mean', 'krum']\n")
            show(f"sweep {name}.toml --out {{new}}", lambda name=name: medianrl.sweep(f"{name}.toml", out=next(_names)))
            medianrl.sweep(f"{name}.toml", out=name)
            show(f"report {name}", partial(medianrl.report, name))
