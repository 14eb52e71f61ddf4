"""Behaviour that needs a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import medianrl

EDITED_ENV = """
from medianrl.envs.compiled import CompiledEnv
from medianrl.core.spaces import Discrete
import elsewhere

def reset(constants, noise):
    return (0.0,)

def step(state, action, constants, noise):
    return (state[0] + 1,), elsewhere.REWARD, state[0] >= 2

ENV = CompiledEnv(reset, step, Discrete(2), 10)
"""
PLAY_EDITED_ENV = """
import edited, numpy as np
from medianrl.sampling.compiled import rollout_kernel
from playing import model_for, play
episodes, _ = play(edited.ENV, model_for(edited.ENV), np.zeros(4), [1])
print(episodes[0].rewards.tolist(), len(rollout_kernel(edited.ENV).stats.cache_hits))
"""


def python(code, folder, **variables):
    paths = os.pathsep.join(map(str, [folder, Path(__file__).parent / "support", Path(medianrl.__file__).parents[1]]))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    return subprocess.run(
        [sys.executable, "-B", "-c", code], env=environment, cwd=folder, text=True, stdout=subprocess.PIPE, check=True
    ).stdout.strip()


@pytest.mark.slow
def test_kernels_are_cached_until_their_environment_is_edited(tmp_path):
    def play(reward):
        (tmp_path / "edited.py").write_text(EDITED_ENV)
        (tmp_path / "elsewhere.py").write_text(f"REWARD = {reward}")
        return python(PLAY_EDITED_ENV, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))

    assert play("1.0") == "[1.0, 1.0, 1.0] 0"
    assert play("1.0") == "[1.0, 1.0, 1.0] 1"
    assert play("2.0") == "[2.0, 2.0, 2.0] 0"


@pytest.mark.slow
def test_runs_with_nowhere_to_cache(tmp_path):
    # Permissions do not bind root, so refuse the probe by which Numba tests a folder.
    code = """
import tempfile
def refuse(**settings):
    raise PermissionError
tempfile.TemporaryFile = refuse
from medianrl.aggregators import median, weiszfeld
print(median.geometric_median([[1], [2], [9]]), weiszfeld._iterate.stats.cache_path)
"""
    assert python(code, tmp_path) == "[2.] None"


def test_help_does_not_import_the_engine(tmp_path):
    modules = "medianrl.cli.main, medianrl.cli.runs, medianrl.cli.fleet, medianrl.cli.experiments"
    code = f"import sys, {modules}; print({{'numba', 'numpy', 'matplotlib'}} & set(sys.modules))"
    assert python(code, tmp_path) == "set()"
