"""Training and certifying over the wire."""

import json
import re
import runpy
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from fleet_rig import local, tools
from fleet_rig import rig as rig
from gym_envs import Counting

import medianrl
from medianrl import InputError, NoQuorum
from medianrl.transport.grpc.attendance import Attendance


def assert_same(served, simulated):
    np.testing.assert_array_equal(served.params, simulated.params)
    np.testing.assert_array_equal(served.policy.scaling, simulated.policy.scaling)
    for name in simulated.metrics.keys() - {"seconds"}:
        np.testing.assert_array_equal(served.metrics[name], simulated.metrics[name], name)


@pytest.mark.parametrize(
    ("own", "options"),
    [
        ({}, {"episodes": 32, "rounds": 12}),
        ({}, {"episodes": 150, "horizon": 40, "hidden": (), "aggregator": "centred-clipping", "optimizer": "adam"}),
        ({"env": "Blackjack-v1"}, {"baseline": False}),
    ],
)
def test_the_agents_end_with_the_policy_of_a_local_run(rig, own, options):
    agents = rig.join_all(seed=7, **own)  # they start first
    run = rig.serve(seed=7, **own, **options)
    assert_same(run, local(seed=7, **own, **options))
    assert run.params.any()
    assert (run.metrics["withstands"] == 1).all()
    for number, agent in enumerate(agents):
        result = agent.result(60)
        assert (result.agent, result.finished, result.round) == (number, True, len(run.metrics["round"]))
        np.testing.assert_array_equal(result.policy.params, run.params)


def test_an_agent_has_a_seed_of_its_own(rig):
    rig.join(0, seed=None, stay=True)
    first, second = (rig.serve(agents=1, rounds=1).params for _ in range(2))
    assert len({params.tobytes() for params in (first, second, local(agents=1, rounds=1).params)}) == 3


@pytest.mark.parametrize("attack", ["sign-flip(scale=4)", "reward-flip", "non-finite", "silent"])
def test_a_drill_is_the_simulated_attack(rig, attack):
    rig.join_all(2)
    rig.join(2, attack=attack)
    run, simulated = rig.serve(), local(byzantine=1, attack=attack)
    np.testing.assert_array_equal(run.params, simulated.params)
    assert run.dropped == simulated.dropped
    np.testing.assert_array_equal(run.metrics["withstands"], 1)  # with a stand-in, if the liar sent nothing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "dropped"),
    [
        *((name, {}) for name in ("gaussian", "ipm", "adaptive", "steer", "random-action")),
        (lambda view: [{"episodes": 10**18}], {"malformed": 2, "missing": 2}),
        (lambda view: view.own[:, 1:], {"wrong length": 2}),
    ],
)
def test_a_lone_drill_does_lie(rig, attack, dropped):
    rig.join_all(2)
    rig.join(2, attack=attack)
    run = rig.serve(rounds=2)
    assert (run.dropped, np.array_equal(run.params, local(rounds=2).params)) == (dropped, False)


def test_only_gradients_and_figures_leave_an_agent(rig, monkeypatch):
    sizes, receive = set(), Attendance.receive
    monkeypatch.setattr(Attendance, "receive", lambda *given: (sizes.add(len(given[-1])), receive(*given)))
    rig.join(0, stay=True)
    for episodes in (1, 200):
        run = rig.serve(agents=1, episodes=episodes)
    assert sizes == {1, 17 + 8 * (len(run.params) + 1 + 2 * 4)}


class Unreachable(gymnasium.Env):
    observation_space, action_space = Counting.observation_space, Counting.action_space

    def reset(self, **_):
        raise OSError("there is no hardware here")


def test_the_server_never_plays_its_environment(rig):
    rig.join_all(env=Counting)
    assert rig.serve(env=Unreachable, horizon=9).metrics["return"].tolist() == [3] * 4


@pytest.mark.slow
@pytest.mark.parametrize("env", ["gymnasium:Pendulum-v1", "Blackjack-v1"])
def test_a_spaces_file_stands_in_for_the_environment(rig, cli, monkeypatch, env):
    assert cli("spaces", "machine.json", "--env", env, "--horizon", 8)[0] == 0
    Path("job").mkdir()
    Path("job/serve.toml").write_text('spaces = "../machine.json"\ndeadline = 90\nschedule = "constant"')
    expected = local(env=env, horizon=8, schedule="constant")
    monkeypatch.setattr("medianrl.training.plan.open_task", None)
    rig.join_all(env=env)
    rig.serve("job/serve.toml", out="run", callback=lambda result: result.round == 2 and _interrupt())
    Path("machine.json").unlink()
    assert_same(medianrl.resume("run"), expected)
    assert "deadline = 90" in Path("run/fleet.toml").read_text()


def _interrupt():
    raise KeyboardInterrupt


def test_an_agent_with_other_spaces_is_refused_with_the_reason(rig, caplog):
    server = rig.serving(agents=1)
    with pytest.raises(InputError, match=r"agent-0: its observations are 3 numbers .* the run's are 4 numbers"):
        rig.join(0, env="gymnasium:Pendulum-v1").result(60)
    assert "agent 0 was refused: its observations" in caplog.text
    rig.join(0, env="gymnasium:CartPole-v1")
    assert server.result(60).metrics["reports"].tolist() == [1] * 4


def test_a_program_can_leave(rig):
    seen, stop = [], threading.Event()
    by_callback = rig.join(0, callback=lambda latest: seen.append(latest.round) or latest.round == 2)
    by_event = rig.join(1, stop=stop, callback=lambda latest: stop.set())
    server = rig.serving(agents=2)
    assert (by_event.result(60).finished, by_event.result().reports) == (False, 1)
    rig.join(1)
    assert (by_callback.result(60).finished, seen) == (False, [1, 2])
    rig.join(0)
    assert server.result(60).metrics["reports"].tolist() == [2] * 4


@pytest.mark.slow
def test_a_killed_server_resumes_and_its_agents_find_it(rig):
    """The agents answer the lost rounds from memory, so nothing changes."""
    folder, played, gate = rig.root / "run", [], threading.Event()

    def pause(latest):
        played.append(latest.round)
        if latest.round == 6:
            gate.wait(120)

    agents = rig.join_all(callback=pause)
    words = ["--listen", rig.address, "--credentials", rig.keys / "server", "--episodes", 4, "--rounds", 9]
    with tools.command("serve", *words, "--out", folder) as server:
        tools.wait_until(lambda: played.count(6) == 3)
        server.kill()
    gate.set()
    assert_same(medianrl.resume(folder), local(rounds=9))
    assert [agent.result(60).reports for agent in agents] == [9] * 3


@pytest.mark.slow
def test_the_five_commands(rig, cli):
    assert "2 agents" in cli("credentials", "two", "--agents", 2)[1]
    rig.join(1, credentials="two/agent-1")
    with tools.command("join", rig.address, "--credentials", "two/agent-0", "--env", "CartPole-v1") as agent:
        words = ["--listen", rig.address, "--credentials", "two/server", "--deadline", 100, "--rounds", 3]
        status, out, err = cli("serve", *words, "--json")
        assert (status, agent.wait(60), json.loads(out)["reports"]) == (0, 0, 2)
    assert "(this machine only)" in err
    assert "reports 2  withstands 0" in err
    assert cli("evaluate", json.loads(out)["out"])[0] == 0


@pytest.mark.slow
def test_agents_that_stay_keep_their_state_for_a_resume_only(rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rig.join_all(stay=True)
    first = rig.serve(out="run")
    local(out="local")
    rounds = first.options.rounds + 2
    np.testing.assert_array_equal(
        medianrl.resume("run", rounds=rounds).params, medianrl.resume("local", rounds=rounds).params
    )
    np.testing.assert_array_equal(rig.serve().params, first.params)


def test_certify_over_the_fleet_is_the_local_certificate(rig, cli):
    rig.join_all(stay=True)
    run, rival = rig.serve(out="run"), local(hidden=(), rounds=1)
    for options in ({}, {"against": rival, "greedy": True, "inequality": "hoeffding"}):
        assert run.certify(episodes=200, **rig.listening, **options) == run.certify(episodes=200, **options)
    result = json.loads(cli("certify", "run", "--deadline", 100, "--tasks-differ", "--episodes", 200, "--json")[1])
    assert (result["bound"], len(result["per_agent"])) == (run.certify(episodes=200).bound, 3)


@pytest.mark.parametrize(("attack", "lie"), [("sign-flip", "up"), ("silent", "silent"), (None, "silent")])
def test_liars_and_absentees_cannot_raise_a_certificate(rig, attack, lie):
    run = local(env="bandit")
    rig.join_all(2, env="bandit")
    if attack:
        rig.join(2, env="bandit", attack=attack)
    certificate = run.certify(**rig.listening, deadline=100 if attack else 0.2)
    assert certificate == run.certify(byzantine=1, lie=lie)
    assert 0.2 < certificate.bound < run.metrics["exact_return"][-1]


def test_a_false_range_is_found_by_the_fleet(rig):
    rig.join_all()
    with pytest.raises(NoQuorum, match="an honest evaluator saw a return of"):
        local().certify(**rig.listening, return_range=(0, 5))


def test_agents_hold_certified_steps_to_their_reward_bound(rig):
    server = rig.serving(env=Counting, agents=1, horizon=3, algorithm="certified", reward_bound=1, budget=4)
    with pytest.raises(InputError, match="a reward of size 2 was seen"):
        rig.join(0, env=Counting, env_args={"reward": 2.0}).result(60)
    rig.join(0, env=Counting)
    assert server.result(60).stopped == "budget"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve", "credentials: give a folder such as keys/server"),
        ("serve --credentials keys", "keys holds no certificate.pem"),
        ("serve --credentials keys/agent-0", "is for agent-0"),
        ("serve --credentials keys/server --listen unix:5", "listen: must be HOST:PORT"),
        ("serve --credentials keys/server --listen localhost:70000", "listen: must be HOST:PORT"),
        ("serve --credentials keys/server --deadline 0", "deadline: must be greater"),
        ("serve --credentials keys/server --dedline 1", "did you mean '--deadline'"),
        ("serve --credentials keys/server --byzantine 1", "join --attack"),
        ("serve --credentials keys/server --attack alie", "join --attack"),
        ("serve --credentials keys/server --ray auto", "ray: is not for a server"),
        ("serve --credentials keys/server --algorithm byzpg", "algorithm: byzpg is for simulation"),
        ("serve --credentials keys/server --quorum 4", "more than the 3 agents"),
        ("serve --credentials keys/server --spaces none.json", "none.json: cannot be read"),
        ("serve --credentials keys/server --spaces keys/server/agents.json", "agents.json: cannot be read"),
        ("join 127.0.0.1 --credentials keys/agent-0", "address: must be HOST:PORT"),
        ("join 1 --credentials keys/server", "is for server"),
        ("join 1 --credentials keys/agent-0 --env Nothing-v0", "unknown environment"),
        ("join 1 --credentials keys/agent-0 --attack alie", "needs the honest agents' reports"),
        ("join 1 --credentials keys/agent-0 --attack sing-flip", "did you mean 'sign-flip'"),
        ("join 1 --credentials keys/agent-0 --memory 0", "memory: must be greater"),
        ("resume nowhere --deadline 3", "is for runs that `serve` began"),
        ("spaces keys", "exists already"),
    ],
)
def test_bad_input_gets_one_line(rig, cli, words, message):
    status, out, err = cli(*words.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert [path.name for path in Path().iterdir()] == ["keys"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"horizon": 0}, "horizon: must be greater"),
        ({"rewards": [1, 0]}, "rewards: must be the least"),
        ({"rewards": ["none", 1]}, "rewards[0]: must be a number"),
        ({"actions": {"count": 0}}, "each need from 1"),
        ({"actions": {"count": "two"}}, "actions.count: must be a valid integer"),
        ({"actions": {"low": [1], "high": [0]}}, "no low above its high"),
        ({"actions": {"low": [0, "1,5"], "high": [2, 2]}}, "actions.low[1]: must be a number, Infinity or -Infinity"),
        ({"actions": {"low": 0, "high": 1}}, "actions.low: must be a list in [ ] (got 0)"),
        ({"actions": {"low": [0]}}, "actions.high: is missing"),
        ({"actions": {"low": [0], "high": [1], "type": "int8"}}, "actions.type: is no key"),
        ({"actions": {"low": [0], "high": [1], "dtype": "nonsense"}}, "'nonsense' not understood"),
        ({"actions": {"low": [0], "high": [1], "shape": [-1, -1]}}, "actions.shape: must hold its 1 entries"),
        ({"actions": {"counts": ["x"], "starts": [0], "shape": [1], "dtype": "int8"}}, "actions.counts[0]: must be"),
        ({"actions": {"counts": [2], "starts": [], "shape": [1], "dtype": "int8"}}, "as many starts as counts"),
        ({"actions": 2}, "actions: must be an object"),
        ({"observations": {"parts": []}}, "each need from 1"),
        ({"observations": {"parts": [{"shape": ["four"]}]}}, "observations.parts[0].shape[0]: must be"),
        ({"observations": {"parts": [{"shape": [10**12]}]}}, "each need from 1"),
        ({"observations": {"parts": [{"shape": [2], "counts": [3]}]}}, "counts and starts for all entries"),
    ],
)
def test_a_bad_spaces_file_is_refused_with_the_cause(rig, change, cause):
    path = medianrl.write_spaces(rig.root / "spaces.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=rf"spaces\.json: cannot be read: .*{re.escape(cause)}"):
        rig.serve(spaces=path, patience=0.01)


def test_a_port_in_use_is_refused_before_a_folder_is_made(rig):
    first = rig.serving(agents=1)
    tools.wait_until(lambda: tools.is_listening(rig.address))
    with pytest.raises(InputError, match="is in use"):
        rig.serve(out=rig.root / "run")
    assert not (rig.root / "run").exists()
    rig.join(0)
    assert first.result(60).stopped == "rounds"


def test_a_missing_extra_is_named(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(InputError, match="extra 'grpc'"):
        rig.serve()


@pytest.mark.slow
def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "serve_and_join.py"))
    assert float(capsys.readouterr().out.partition("at least ")[2].partition(",")[0]) > 450
