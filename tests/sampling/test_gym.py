import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gym_envs import TINY, Counting, Recording, Traced, reports, traces, wait_until
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from playing import outputs
from processes import children
from scipy import special, stats

import medianrl
from medianrl.core.errors import NotApplicable

VECTOR = spaces.Box(-3, 3, (2,))
NESTED = spaces.Dict(
    dice=spaces.MultiDiscrete([2, 3], start=[5, 0]),
    place=spaces.Box(-30, 90, (2, 2), np.float64),
    rest=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Dict(flags=spaces.MultiBinary(2)))),
)
PLAIN = {"estimator": "gpomdp", "baseline": False, "gamma": 0.9}


def random_policy(observations, actions, **options):
    """With the scaling that a few rounds learn."""
    run = medianrl.train(env=lambda: Recording(observations, actions, []), **TINY, hidden=(5,), **options)
    params = np.random.default_rng(0).normal(0, 0.4, len(run.params))
    return medianrl.Policy(run.policy.model, params, run.policy.scaling)


def log_probability(policy, params, inputs, actions, space):
    out = outputs(policy.model, params, inputs)
    if isinstance(space, spaces.Box):
        centre, unit = (space.high + space.low) / 2, (space.high - space.low) / 2
        deviation = unit * np.exp(policy.model.tensors(params)["log_std"])
        return stats.norm.logpdf(actions, centre + unit * out, deviation).sum(axis=1)
    counts = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
    choices, heads = (actions - space.start).reshape(len(out), -1), np.split(out, counts.cumsum()[:-1], axis=1)
    return sum(special.log_softmax(head, axis=1)[np.arange(len(out)), choices[:, k]] for k, head in enumerate(heads))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=4),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [7, 0]]),
        spaces.Box(np.float32([-50, 2]), np.float32([70, 3])),
    ],
    ids=str,
)
def test_the_gradient_matches_finite_differences(space):
    log, policy = [], random_policy(NESTED, space, observation_clip=1.2)
    if isinstance(space, spaces.Box):  # narrow enough that no action is clipped
        params = policy.params.copy()
        tensors = policy.model.tensors(params)
        tensors["log_std"][:], tensors["layer1.weight"][:], tensors["layer1.bias"][:] = (-2, -2.5), 0.1, 0.05
        policy = medianrl.Policy(policy.model, params, policy.scaling)
    rows, _ = reports(env=lambda: Recording(NESTED, space, log), init=policy, agents=1, episodes=37, **PLAIN)

    steps = [step for episode in log for step in episode]
    inputs = np.array([spaces.flatten(NESTED, observation) for observation, _, _ in steps])
    real_inputs, real_numbers = [5, 6, 7, 8, 12, 13], [2, 3, 4, 5, 7, 8]
    shift, deviation = policy.scaling[:, real_numbers]
    scaled = (inputs[:, real_inputs] - shift) / deviation
    inputs[:, real_inputs] = scaled.clip(-1.2, 1.2)
    assert (len(log), abs(scaled).max() > 1.3, shift[:4].min() > 5) == (37, True, True)
    discounted = [[0.9**time * step[2] for time, step in enumerate(episode)] for episode in log]
    weights = np.concatenate([np.cumsum(rewards[::-1])[::-1] for rewards in discounted])
    actions = np.array([action for _, action, _ in steps])

    def objective(params):
        return weights @ log_probability(policy, params, inputs, actions, space) / 37

    nudges = 1e-6 * np.eye(len(policy.params))
    expected = [(objective(policy.params + nudge) - objective(policy.params - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(rows[0], expected, atol=2e-5 * np.abs(expected).max())


def test_the_environment_gets_the_clipped_action_and_the_score_uses_the_raw_one():
    def play(bound):
        log, init = [], [(np.full((2, 1), 0.1), [0.0])]
        rows, _ = reports(
            env=lambda: Recording(VECTOR, spaces.Box(-bound, bound), log), init=init, exploration=3, max_kl=0, **PLAIN
        )
        return rows, np.array([action for episode in log for _, action, _ in episode])

    (narrow, clipped), (wide, raw) = play(0.5), play(1000)
    assert abs(raw).max() > 2
    np.testing.assert_array_equal(clipped, raw.clip(-0.5, 0.5))
    np.testing.assert_array_equal(narrow, wide)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(1),
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([[2, 3], [1, 5]], np.int8, start=[[1, -2], [0, 100]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.Box(0.1, 0.7, (2, 2), np.float64),
        spaces.Box(0.1, 0.7, (2,), np.float16),
        spaces.Box(-1, 1, ()),
        spaces.Box(2, 2),
        spaces.Box(-2, 3, (2,), np.int64),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(0, 1, (2,), np.bool_),
        spaces.Box(0, np.inf, (2,), np.int32),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(np.array([0.3, -np.inf]), np.array([np.inf, -7.1]), dtype=np.float64),
        spaces.Box(np.finfo("f").min, np.finfo("f").max),
    ],
    ids=str,
)
def test_every_action_is_in_its_space(space, tmp_path):
    log = []
    run = medianrl.train(env=lambda: Recording(VECTOR, space, log), **TINY | {"episodes": 8})
    (tmp_path / "policy").write_bytes(run.policy.encode())
    policy = medianrl.load_policy(tmp_path / "policy")
    actions = [action for episode in log for _, action, _ in episode]
    actions += [policy.act([1, 2]), policy.act([1, 2], greedy=True), *policy.act(np.ones((3, 2)))]
    assert all(space.contains(np.asarray(action) if space.shape == () else action) for action in actions)
    assert (run.dropped, np.isfinite(run.params).all(), run.metrics["step_size"].all()) == ({}, True, True)


@pytest.mark.parametrize("env", ["Blackjack-v1", "FrozenLake-v1", lambda: Recording(NESTED, spaces.Discrete(2), [])])
def test_structured_observations_train(env):
    run = medianrl.train(env=env, **TINY | {"episodes": 200 if isinstance(env, str) else 8, "agents": 1})
    instance = gymnasium.make(env) if isinstance(env, str) else env()
    assert run.metrics["gradient_norm"].all()
    assert instance.action_space.contains(run.policy.act(instance.reset(seed=0)[0]))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_three_steps_in_each_autoreset_mode(mode):
    def env():
        return SyncVectorEnv([Counting] * 4, autoreset_mode=mode) if mode else Counting()

    # At a uniform policy a step's score is +-1/2, and `reinforce` multiplies their sum by the return of 3.
    rows, run = reports(env=env, agents=40, episodes=1, hidden=(), estimator="reinforce", baseline=False, gamma=1)
    assert set(rows[:, -1].round(5)) == {-4.5, -1.5, 1.5, 4.5}
    assert run.metrics["steps"].tolist() == [120]
    assert run.evaluate(10).tolist() == [3] * 10


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_of_a_vector_count_no_more_than_long_ones(mode):
    def env():
        return SyncVectorEnv([lambda: Counting(1), lambda: Counting(9)], autoreset_mode=mode)

    run = medianrl.train(env=env, **TINY | {"episodes": 6})
    assert (run.metrics["return"].tolist(), run.evaluate(5).tolist()) == ([5, 5], [1, 9, 1, 9, 1])


@pytest.mark.parametrize(
    ("length", "limit", "horizon", "played", "stated"),
    [
        (3, 5, None, 3, 5),
        (5, 5, None, 5, 5),
        (None, 5, None, 5, 5),
        (None, 5, 2, 2, 2),
        (None, 5, 8, 5, 8),
        (None, None, 7, 7, 7),
        (1001, None, None, 1001, 10_000),
    ],
)
def test_time_limits(length, limit, horizon, played, stated):
    def env():
        return gymnasium.wrappers.TimeLimit(Counting(length), limit) if limit else Counting(length)

    run = medianrl.train(env=env, horizon=horizon, agents=1, episodes=2, rounds=1, workers=1)
    assert (run.metrics["return"][0], run.metrics["steps"][0], run.options.horizon) == (played, 2 * played, stated)


def test_the_horizon_replaces_a_registered_limit():
    run = medianrl.train(env="gymnasium:MountainCar-v0", horizon=230, agents=1, episodes=1, rounds=1, workers=1)
    assert run.metrics["return"].tolist() == [-230]


def test_an_environments_own_vector_version_is_used_and_agrees(monkeypatch):
    def mean_length(env):
        return medianrl.train(env=env, agents=1, episodes=1000, rounds=1, workers=1).metrics["return"][0]

    single = mean_length(lambda: gymnasium.make("CartPole-v1"))
    monkeypatch.delattr("gymnasium.envs.classic_control.CartPoleEnv.step")
    assert mean_length("gymnasium:CartPole-v1") == pytest.approx(single, abs=2)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: ([np.nan], 1, False, False, {}), "an observation holds a NaN"),
        (lambda: (np.array([1e39]), 1, True, False, {}), "an observation holds a NaN or an infinity"),
        (lambda: ([0], np.inf, True, False, {}), "a reward is a NaN or an infinity"),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (test_gym.py, line "),
        (lambda: ([0], 1, True, {}), "TypeError: step must return"),
        (lambda: sys.exit(0), "RuntimeError: it called sys.exit(0) (test_gym.py, line "),
    ],
)
def test_a_failure_costs_one_agent_one_round(result, message, caplog):
    rounds = []

    class Failing(Counting):
        def step(self, action):
            return result() if self.reward == 2 and len(rounds) == 1 else super().step(action)

    own = [{}, {"reward": 2}, {}]
    run = medianrl.train(env=Failing, agent_env_args=own, callback=rounds.append, **TINY | {"agents": 3, "rounds": 3})
    assert (run.metrics["reports"].tolist(), run.dropped) == ([3, 2, 3], {"failed": 1})
    assert run.agents.dropped[1, 1].startswith(f"failed: {message}")
    assert f"agent 1 failed in round 2: {message}" in caplog.text


@pytest.mark.parametrize(("rounds", "played"), [(100, 3), (1, 1)])
def test_when_every_agent_fails_the_run_is_saved_and_ends(cli, rounds, played):
    words = ("--env", "gym_envs:Counting", "--env-args", "reward=inf", "--rounds", rounds, "--workers", 2)
    status, _, err = cli("train", *words, "--agents", 2, "--out", "run")
    run = medianrl.load_run("run")
    assert (status, run.stopped, len(run.metrics["round"])) == (1, "error", played)
    assert "medianrl: every agent failed" in err
    assert not children()


SHARED = Counting()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": lambda: Recording(spaces.Text(5), VECTOR, [])}, "observation space Text.* is not supported"),
        ({"env": lambda: Recording(spaces.Sequence(VECTOR), VECTOR, [])}, "observation space Sequence"),
        ({"env": lambda: Recording(VECTOR, spaces.Dict(a=spaces.Box(0, np.eye(9, dtype="f"))), [])}, "action space"),
        ({"env": lambda: Recording(spaces.Discrete(10**7), VECTOR, [])}, "needs 10,000,000 units"),
        ({"env": SHARED}, "give a function that makes it"),
        ({"env": lambda: SHARED}, "a new environment on each call"),
        ({"env": lambda: gymnasium.Wrapper(SHARED), "one_instance": True}, "a new environment on each call"),
        ({"env": dict}, "must make a Gymnasium environment, not dict"),
        ({"env": "Acrobat-v1"}, "did you mean 'Acrobot-v1'"),
        ({"env": "gym_envs:Missing"}, "gym_envs has nothing named 'Missing' .*gym_envs.py"),
        ({"env": "nowhere:make"}, "cannot import nowhere"),
        ({"env": Counting, "env_args": {"lenght": 1}}, "cannot be made: TypeError.*lenght"),
        ({"env": Counting, "agent_env_args": [{}]}, "has 1 entries for 2 agents"),
        ({"env": "FrozenLake-v1", "agent_env_args": ["", "map_name=8x8"]}, "agent 1 has other spaces"),
        ({"env_args": {"gravety": 1}}, "did you mean 'gravity'"),
    ],
)
def test_refusals(options, message, tmp_path):
    with pytest.raises(medianrl.InputError, match=message) as refusal:
        medianrl.train(**TINY | options, out=tmp_path / "run")
    assert "\n" not in str(refusal.value)
    assert not any(tmp_path.iterdir())


def test_a_missing_simulator_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    status, _, err = cli("train", "--env", "LunarLander-v3")
    assert (status, "pip install" in err) == (2, True)


def test_agents_that_differ(cli):
    words = ("--env", "gym_envs:Counting", "--env-args", "length=4", "--agent-env-args", "", "reward=2,length=5")
    cli("train", *words, "--agents", 2, "--rounds", 1, "--workers", 1, "--out", "run")
    run = medianrl.load_run("run")
    assert (run.agents.returns.tolist(), run.evaluate(2).tolist()) == ([[4, 10]], [[4, 4], [10, 10]])
    assert "agent 1: mean return 10 over" in cli("evaluate", "run", "--workers", 1)[1]

    compiled = medianrl.train(agent_env_args=[{}, {"gravity": 500}], **TINY)
    light, heavy = compiled.evaluate(200)
    assert light.mean() > 1.3 * heavy.mean()
    np.testing.assert_array_equal(compiled.evaluate(200, agent=1), heavy)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, SystemExit, ZeroDivisionError, "refusal", "close"])
def test_one_instance(workers, ending):
    made = []

    class Robot(Counting):
        def __init__(self):
            super().__init__()
            self.calls = []
            made.append(self)

        def reset(self, **settings):
            self.calls.append("reset")
            return super().reset(**settings)

        def step(self, action):
            self.calls.append("step")
            return super().step(action)

        def close(self):
            self.calls.append("close")
            assert ending != "close"

    def callback(result):
        if isinstance(ending, type) and result.round == 2:
            raise ending

    options = TINY | {"agents": 3, "workers": workers, "tolerate": 2 if ending == "refusal" else None}
    try:
        medianrl.train(env=Robot, one_instance=True, callback=callback, **options)
        raised = None
    except (SystemExit, ZeroDivisionError, medianrl.InputError) as error:
        raised = type(error)
    assert raised is {KeyboardInterrupt: None, "close": None, "refusal": NotApplicable}.get(ending, ending)
    episodes = 0 if ending == "refusal" else 6
    assert [robot.calls for robot in made] == [["reset", "step", "step", "step"] * episodes + ["close"]] * 3


def test_instances_are_closed_if_a_later_one_cannot_be_made(tmp_path):
    with pytest.raises(ValueError, match="cannot be made"):
        medianrl.train(env=Traced, one_instance=True, agent_env_args=[{"folder": tmp_path}, {}], **TINY)
    assert traces(tmp_path, "made") == traces(tmp_path, "closed") == {os.getpid(): 1}


@pytest.mark.slow
def test_worker_processes_take_part_and_change_no_bit(tmp_path):
    options = {"agents": 3, "episodes": 20, "rounds": 3, "byzantine": 1, "attack": "random-action", "horizon": 30}
    parent, threads = os.getpid(), threading.active_count()
    two = medianrl.train(env=lambda: Traced(tmp_path, parent), workers=2, **options)
    one = medianrl.train(env=lambda: gymnasium.make("CartPole-v1"), workers=1, **options)
    assert len(traces(tmp_path, "stepped").keys() - {parent}) in (1, 2)  # the second may be ready too late
    assert (two.params.tobytes(), two.policy.scaling.tobytes()) == (one.params.tobytes(), one.policy.scaling.tobytes())
    np.testing.assert_equal(two.metrics | {"seconds": 0}, one.metrics | {"seconds": 0})
    assert traces(tmp_path, "made") == traces(tmp_path, "closed")
    assert (children(), threading.active_count()) == ([], threads)


@pytest.mark.slow
def test_a_crashing_worker_costs_one_report(tmp_path):
    arguments = {"folder": tmp_path, "parent": os.getpid(), "elsewhere": "crash"}
    run = medianrl.train(env=Traced, env_args=arguments, agents=3, episodes=2, rounds=2, workers=2)
    assert run.metrics["reports"].tolist() == [2, 3]
    assert "failed: its process ended with status 7" in run.agents.dropped[0]
    assert not children()


def test_an_environment_that_cannot_be_pickled_stays_in_this_process(caplog):
    lock = threading.Lock()
    run = medianrl.train(env=lambda: lock and Counting(), **TINY | {"workers": 4})
    assert run.metrics["return"].tolist() == [3, 3]
    assert caplog.text.count("runs in this process only: TypeError") == 1


def test_twenty_runs_leave_nothing_behind():
    threads, files = threading.active_count(), psutil.Process().num_fds()
    for _ in range(20):
        run = medianrl.train(env=Counting, **TINY | {"workers": 2})
    process = psutil.Process()
    assert (threading.active_count(), process.num_fds(), children()) == (threads, files, [])
    assert pickle.loads(pickle.dumps(run)).evaluate(2).tolist() == [3, 3]


UNGUARDED = """
import os, signal, gymnasium, gym_envs, medianrl

class Mine(gym_envs.Traced):
    def __init__(self, parent):
        super().__init__(".", parent, {elsewhere!r})

print("began", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
gymnasium.register("Mine-v0", "__main__:Mine", kwargs={{"parent": os.getpid()}})
run = medianrl.train(env={env}, agents=3, episodes=2, rounds=10**6, workers=2, out="run")
print(run.stopped)
"""


def python(folder, *words):
    paths = os.pathsep.join([str(Path(__file__).parents[1] / "support"), str(Path(medianrl.__file__).parents[1])])
    return psutil.Popen(
        [sys.executable, *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "env", "elsewhere", "status", "printed"),
    [
        (signal.SIGINT, "'Mine-v0'", None, 0, "began\ninterrupted\n"),
        (signal.SIGTERM, "lambda: gymnasium.make('Mine-v0')", None, 143, "began\n"),
        (signal.SIGKILL, "'Mine-v0'", "hang", -9, "began\n"),
    ],
)
def test_a_script_without_a_guard_leaves_no_child(ending, env, elsewhere, status, printed, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED.format(env=env, elsewhere=elsewhere))
    with python(tmp_path, "script.py") as process:
        try:
            wait_until(lambda: traces(tmp_path, "stepped") or process.poll() is not None)
            workers = process.children()
        finally:
            process.send_signal(ending)
        out, err = process.communicate(timeout=60)  # the worker shares standard error, so this waits for it too
    assert (process.returncode, out, "Traceback" in err) == (status, printed, False)
    assert len(workers) == 2
    wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers))
    if ending != signal.SIGKILL:
        assert traces(tmp_path, "made") == traces(tmp_path, "closed")
        assert medianrl.load_run(tmp_path / "run").stopped == "interrupted"


@pytest.mark.slow
def test_a_module_that_trains_when_imported_does_not_train_again_in_a_worker(tmp_path, monkeypatch, caplog):
    (tmp_path / "eager.py").write_text(
        "import gym_envs, medianrl\n"
        "class Mine(gym_envs.Counting): pass\n"
        "medianrl.train(env=Mine, agents=2, episodes=1, rounds=1, workers=2)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    medianrl.train(env="eager:Mine", **TINY | {"workers": 2}, callback=lambda _: wait_until(lambda: caplog.text))
    assert "importing its module starts a run" in caplog.text
