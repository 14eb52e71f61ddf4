import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import numba
import numpy as np
import pytest

import medianrl
from medianrl.compiled import Box, CompiledEnv, Discrete, check_env, lookup, normal, uniform
from medianrl.engine.snapshots import fingerprint
from medianrl.envs.compiled import compiled_task
from medianrl.envs.stepping import OnLanes


class Constants(NamedTuple):
    repeats: int = 2
    prizes: list = [1, 2, 3]  # noqa: RUF012
    weights: np.ndarray = np.array([0.5, 0.25])


def reset(c, noise):
    return (uniform(noise, 0),)


def env_with(step, **changes):
    return replace(CompiledEnv(reset, step, Discrete(3), 5, Constants()), **changes)


def paying(reward):
    return lambda state, action, c, noise: (state, reward(state[0], action, c), False)


def first_reward(env):
    task = compiled_task(env, [{}], None)
    return OnLanes(task.env, task.settings[0]).step(np.ones((1, 1)), np.ones((1, 1)), 0, 0)[-2, 0]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (paying(lambda x, a, c: 1 if x > 0 else 0), r"test_compiled.py:\d+, `.*1 if x > 0.*np.where for if"),
        (paying(lambda x, a, c: x > 0 and x < 1), "&, | and ~ for and"),
        (paying(lambda x, a, c: min(x, 1)), "np.minimum and np.maximum for min"),
        (paying(lambda x, a, c: math.sin(x)), "np.sin for math.sin"),
        (paying(lambda x, a, c: c.weights[a[0]]), "lookup"),
        (paying(lambda x, a, c: lookup(np.eye(2), x)), "ravel a matrix"),
        (paying(lambda x, a, c: x * a), r"action\[0\]"),
        (paying(lambda x, a, c: x + np.random.default_rng().random()), "draw with uniform"),
        (paying(lambda x, a, c: np.sinh(x)), r"test_compiled.py:\d+, `.*sinh\(values\) is not supported"),
        (lambda state, action, c, noise: ([state[0]], 0, False), "state a tuple of 1"),
        (lambda state, action, c, noise: (state * 2, 0, False), "state a tuple of 1"),
        (lambda state, action, c, noise: (state, 0, False, False, {}), r"\(state, reward, terminated\)"),
        (lambda state, action, c, noise: (state, None, False), "one number per episode"),
        (lambda state, action, c, noise: [state, 0, False], "must return a tuple"),
        (lambda state, action: (state, 0, False), r"step\(state, action, constants, noise\)"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(tmp_path, step, message):
    with pytest.raises(medianrl.InputError, match=message) as refusal:
        medianrl.train(env=env_with(step), out=tmp_path / "run")
    assert ("\n" in str(refusal.value), (tmp_path / "run").exists()) == (False, False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": 2}, "Discrete"),
        ({"actions": Discrete(0)}, "count"),
        ({"actions": Box([0, 0], 1)}, "as many lows"),
        ({"actions": Box(1, 0)}, "no low above"),
        ({"horizon": 2.5}, "horizon"),
        ({"constants": {"gravity": 9.8}}, "NamedTuple"),
        ({"constants": Constants}, "instance"),
        ({"constants": Constants("two")}, "a number or an array"),
        ({"rewards": 1}, "least, greatest"),
        ({"observe": np.sin}, "plain function"),
        ({"observe": lambda state, c: state[0]}, r"\(x,\)"),
        ({"observe": lambda state, c: state * 2, "states": 3}, "one value"),
    ],
)
def test_wrong_declarations_are_refused(changes, message):
    with pytest.raises(medianrl.InputError, match=message):
        check_env(env_with(paying(lambda x, a, c: x), **changes))


def stray(state, action, c, noise):
    """Each value of `repeats` has its own fault."""
    (x,), fault = state, c.repeats
    reward = np.log(x - 0.5 * (fault == 0)) + (fault == 1) * ((x > 0.2) + (x > 0.5))
    return state, reward, 2 * (fault == 2)


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        (0, {}, r"reward is a NaN or an infinity at step 0, from state \(0.[0-4]"),
        (1, {}, "reward differs between compiled code and NumPy"),
        (2, {}, "terminated must be true or false, but is 2"),
        (3, {"rewards": (-1, 0)}, r"within rewards=\(-1, 0\), but is -[1-9]"),
        (3, {"states": 4}, "a whole number below states=4"),
        (3, {"draw": lambda canvas: None}, r"draw\(canvas, state, constants\) fails"),
    ],
)
def test_the_checker_finds_faults(fault, changes, message):
    with pytest.raises(medianrl.InputError, match=message):
        check_env(env_with(stray, **changes), env_args={"repeats": fault})


def root(x):
    return x**0.5


@numba.njit
def double(x):
    return 2 * x


def casual(state, action, c, noise):
    (x,) = (before,) = state
    x += 1
    print(x)
    reward = 0
    for _ in range(c.repeats):
        reward += lookup(c.prizes, action[0]) * c.weights[0]
    return (x,), reward + root(double(x - before) + 2) + 0 * normal(noise, 0), False


def test_casual_code_works_and_the_checker_reports_it(capsys):
    findings = check_env(env_with(casual, actions=Discrete(1)), env_args={"repeats": 4})
    assert findings.returns == pytest.approx(dict.fromkeys(["mean", "min", "max"], 5 * (4 * 0.5 + 2)))
    assert (findings.lengths["mean"], findings.compared, findings.differing) == (5, 5 * 256, 0)
    assert capsys.readouterr().err == ""
    with pytest.raises(medianrl.InputError, match=r"range\(c.repeats\)"):
        check_env(env_with(casual), env_args={"repeats": 2.5})


def test_the_command_compares_the_episodes_that_a_rollout_plays(cli):
    found = json.loads(cli("check", "CartPole-v1", "--json", "--episodes", 100)[1])
    assert found["compared"] == pytest.approx(100 * found["lengths"]["mean"])
    assert found["lengths"] == found["returns"]
    assert 18 < found["lengths"]["mean"] < 27  # Gymnasium's lasts 22 steps under random actions
    status, _, errors = cli("check", "gymnasium:Acrobot-v1")
    assert (status, "must be a CompiledEnv" in errors) == (2, True)


def test_a_later_cell_of_a_notebook_takes_effect():
    cells = {"__name__": "__main__"}
    exec("PRIZE = 1\ndef pay(x): return PRIZE * x\ndef step(s, a, c, n): return s, pay(s[0]), False", cells)
    env, rewards = env_with(cells["step"]), []
    for cell in ("", "PRIZE = 2", "def pay(x): return PRIZE + x"):
        exec(cell, cells)
        rewards.append(first_reward(env))
    assert rewards == [1, 2, 3]


def test_fingerprints_follow_modules_that_import_each_other():
    package, module = type(sys)("maths"), type(sys)("maths.rates")
    package.rates, module.maths, module.RATE = module, package, 1
    rate = eval("lambda: maths.rates.RATE", vars(module))
    before, module.RATE = fingerprint(rate), 2
    assert fingerprint(rate) != before


SCRIPT = """
from typing import NamedTuple
import numpy as np
import mathematics
from medianrl.compiled import CompiledEnv, Discrete
from medianrl.envs.compiled import compiled_task
from medianrl.envs.stepping import OnLanes

class Constants(NamedTuple):
    prize: float = 3.0

def step(state, action, c, noise):
    return state, mathematics.taxed(c.prize), False

task = compiled_task(CompiledEnv(lambda c, noise: (0,), step, Discrete(2), 1, Constants()), [{}], None)
lanes = OnLanes(task.env, task.settings[0])
print(lanes.step(np.ones((1, 1)), np.ones((1, 1)), 0, 0)[1, 0], len(lanes._run.stats.cache_hits))
"""


@pytest.mark.slow
def test_a_script_is_cached_until_a_file_that_it_uses_is_edited(tmp_path):
    def run(tax):
        (tmp_path / "mathematics.py").write_text(f"def taxed(prize): return prize - {tax}")
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", tmp_path / "script.py"], env=variables, text=True)

    (tmp_path / "script.py").write_text(SCRIPT)
    assert [run(1), run(1), run(2)] == ["2.0 0\n", "2.0 1\n", "1.0 0\n"]
