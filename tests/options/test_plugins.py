import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from gym_envs import TINY
from hypothesis import given
from hypothesis import strategies as st

import medianrl
from medianrl.algorithms.catalogue import foreign_options
from medianrl.storage.options_file import encode_options, gather_options, load_options

MINE = """
import numpy as np
from gym_envs import Counting

class Smooth:
    made = 0

    def __init__(self, keep=0.5):
        self.keep = keep
        Smooth.made += 1

    def __call__(self, rows, context, state):
        vector = self.keep * state.get("z/last", 0) + np.median(rows, axis=0) + 1e-3 * context.rng.random()
        context.log("calls", calls := state.get("calls", 0) + 1)
        if context.round in (4, 6):
            context.log("late", context.round)
        return vector, None, {"z/last": vector, "calls": calls, "flag": True, "none": np.zeros((0, 2), np.float32)}

def stale(view, state, scale=1):
    first = state.get("first", view.mean)
    view.log("drift", abs(view.mean - first).max())
    return [scale * first], {"first": first}

class Inert: ...

def make(length=3):
    return Counting(length)
"""
STATEFUL = {"aggregator": "mine:Smooth(keep=0.3)", "attack": "mine:stale(scale=2)", "byzantine": 1, "momentum": 0.8}


@pytest.fixture(autouse=True)
def mine(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("mine.py").write_text(MINE)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.slow
def test_state_is_fresh_for_each_run_and_survives_a_resume():
    options = TINY | STATEFUL | {"agents": 4, "rounds": 7}
    unbroken = medianrl.train(**options)
    medianrl.train(**options, out="run", callback=lambda result: result.round == 3)
    medianrl.resume("run", callback=lambda result: result.round == 5)
    resumed = medianrl.resume("run")
    assert sys.modules["mine"].Smooth.made == 4
    assert resumed.params.tobytes() == unbroken.params.tobytes()
    assert unbroken.metrics["calls"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    np.testing.assert_array_equal(unbroken.metrics["late"], [np.nan, np.nan, np.nan, 4, np.nan, 6, np.nan])
    for run in (resumed, medianrl.load_run("run")):
        np.testing.assert_equal(run.metrics | {"seconds": 0}, unbroken.metrics | {"seconds": 0})


@pytest.mark.parametrize("name", ["mine:make", "mine.py:make", "mine:Counting"])
def test_an_environment_from_the_working_folder(name):
    assert medianrl.train(env=name, env_args="length=4", **TINY).evaluate(1).tolist() == [4]


def logging_rule(name, value):
    return lambda rows, context, state: (context.log(name, value) or rows[0], None, state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": "mine:Missing"}, "aggregator: mine has nothing named 'Missing'"),
        ({"aggregator": "mine:Smooth(kep=1)"}, "unexpected keyword argument 'kep'"),
        ({"aggregator": "mine:Inert"}, "needs a method named __call__"),
        ({"aggregator": "random:choice"}, "a module of Python's own"),
        ({"aggregator": "../mine:Smooth"}, "is no module's name"),
        ({"aggregator": lambda rows, context, state: (rows[0], None, {"a": object()})}, "its state must be a dict"),
        ({"aggregator": logging_rule("return", 1)}, "already has a column named return"),
        ({"aggregator": logging_rule("=1+1", 1)}, "a column's name"),
        ({"aggregator": logging_rule("many", [1, 2])}, "must be one number"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(**TINY | options)


@pytest.mark.slow
def test_python_objects_must_be_given_again(cli):
    run = medianrl.train(env="mine:make", env_args={"length": np.array(2)}, aggregator=lambda rows: rows[0], **TINY)
    medianrl.train(**dict(run.options) | {"out": "run"} | dict.fromkeys(foreign_options("gm-fedreinforce")))
    assert medianrl.load_policy("run").act([0]) in (0, 1)
    assert "aggregator: the run was given a Python object" in cli("resume", "run")[2]
    assert "env_args: the run was given a Python object" in cli("evaluate", "run")[2]
    assert "mean return 5 " in cli("evaluate", "run", "--env-args", "length=5", "--workers", 1)[1]
    again = ("--aggregator", "mean", "--env", "mine:Counting", "--env-args", "length=2", "reward=3")
    assert "return 6 in round 3" in cli("resume", "run", "--rounds", 3, "--workers", 1, *again)[1]


@pytest.mark.slow
def test_no_code_runs_from_a_run_folder(trained, cli, monkeypatch):
    folder = shutil.copytree(trained.options.out, Path("theirs").absolute())
    stored = (folder / "options.toml").read_text()
    (folder / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    for where, module in [(folder.parent, "planted"), (folder.parent, "theirs.planted"), (folder, "planted")]:
        monkeypatch.chdir(where)
        (folder / "options.toml").write_text(stored.replace("CartPole-v1", f"{module}:make"))
        np.testing.assert_array_equal(medianrl.load_run(folder).params, medianrl.load_policy(folder).params)
        assert cli("evaluate", folder)[0] == 2
    assert not list(folder.glob("*.ran"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=4,
)


def test_plain_arguments_are_stored_exactly():
    @given(st.dictionaries(st.sampled_from("abc"), VALUES), st.integers(1, 2))
    def check(arguments, agents):
        options = gather_options(None, {"env_args": arguments, "agent_env_args": [arguments] * agents})
        Path("options.toml").write_bytes(encode_options(options))
        stored = load_options(Path(), {})
        assert (stored.env_args, stored.agent_env_args) == (arguments, (arguments,) * agents)

    check()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("map_name=8x8,is_slippery=false", {"map_name": "8x8", "is_slippery": False}),
        (["file=data/a-1.xml", "size=(1, 2.5)"], {"file": "data/a-1.xml", "size": (1, 2.5)}),
        ('{"desc": ["SF", "FG"], "limit": null}', {"desc": ["SF", "FG"], "limit": None}),
        ("code=__import__('os')", {"code": "__import__('os')"}),
    ],
)
def test_ways_to_write_arguments(text, expected):
    assert gather_options(None, {"env_args": text}).env_args == expected
