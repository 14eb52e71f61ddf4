"""A server without end: serving again, bounded logs, changing members, status and rollback."""

import json
import threading

import gymnasium
import numpy as np
import pytest
from fleet_rig import local, tools
from fleet_rig import rig as rig

import medianrl
from medianrl import InputError
from medianrl.storage.versions import _is_kept, stored_versions
from medianrl.transport.grpc import wire

FOREVER = {"forever": True, "rounds": None, "hidden": (), "out": "run"}


@pytest.fixture(autouse=True)
def in_rig(rig, monkeypatch):
    monkeypatch.chdir(rig.root)
    monkeypatch.setattr("medianrl.training.oversight._STATUS_SECONDS", 0.05)


def until(round):
    return lambda result: result.round >= round


def test_the_same_command_goes_on_with_bounded_logs(rig, monkeypatch):
    monkeypatch.setattr("medianrl.storage.history._KEPT_ROUNDS", 5)
    rig.join_all(stay=True)
    options = FOREVER | {"tensorboard": True, "guard": False}
    rig.serve(**options, callback=until(13))
    run = rig.serve(**options, callback=until(67))
    whole = local(hidden=(), rounds=67, schedule="constant", step_size=run.options.step_size)
    np.testing.assert_array_equal(run.params, whole.params)
    for each in (run, medianrl.load_run("run")):
        assert each.metrics["round"].tolist() == list(range(61, 68))
        np.testing.assert_allclose(each.agents.returns, whole.agents.returns[60:], rtol=1e-4)
    assert len(list((rig.root / "run" / "tensorboard").iterdir())) <= 11
    assert stored_versions(rig.root / "run") == [version for version in range(68) if _is_kept(version, 67)]

    # As after a kill between shortening the two logs.
    lines = (file := rig.root / "run" / "metrics.csv").read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:1] + lines[3:]))
    assert len(rig.serve(**options, callback=until(68)).agents) == 6

    for changes, message in [
        ({"hidden": (3,)}, r"hidden: run holds a run with hidden = \[\]"),
        ({"forever": False}, "forever: run holds a run with forever = true"),
        ({"agents": 2}, "has all 3 that are enrolled"),
    ]:
        with pytest.raises(InputError, match=message):
            rig.serve(**options | changes)
    with pytest.raises(InputError, match="rounds: this run has no end"):
        medianrl.resume("run", rounds=100)


def test_an_option_of_ppo_cannot_change_unnoticed(rig):
    rig.join_all()
    rig.serve(**(options := FOREVER | {"episodes": None, "segment": 8}), callback=until(1))
    with pytest.raises(InputError, match="epochs: run holds a run with epochs = 4"):
        rig.serve(**options, epochs=2)


def test_few_versions_are_kept_and_none_comes_back():
    kept = [[version for version in range(newest + 1) if _is_kept(version, newest)] for newest in (99_999, 100_000)]
    assert set(kept[1]) - set(kept[0]) == {100_000}
    assert (kept[1][0], kept[1][-20:], len(kept[1]) < 150) == (0, list(range(99_981, 100_001)), True)


def test_step_size_and_exploration_change_once(rig):
    rig.join_all(stay=True, env="Pendulum-v1")
    options = FOREVER | {"env": "Pendulum-v1", "horizon": 9, "exploration": 1.0, "step_size": 0.01}
    rig.serve(**options, callback=until(2))
    changed = options | {"exploration": 0.2, "step_size": 0.001}
    first = rig.serve(**changed, callback=until(4))
    assert first.metrics["step_size"].tolist() == [0.01, 0.01, 0.001, 0.001]
    assert 2 * np.exp(first.params[-1]) == pytest.approx(0.2, rel=0.01)
    assert medianrl.load_run("run").options.exploration == 0.2


def test_members_come_and_go_without_a_restart(rig, cli):
    seen, stop = [], threading.Event()
    agents = [*rig.join_all(2), rig.join(2, attack="non-finite")]
    server = rig.serving(**FOREVER, callback=lambda result: seen.append(result.metrics) or stop.is_set())
    tools.wait_until(lambda: len(seen) > 3)
    medianrl.credentials(rig.keys, agents=5)
    agents += [rig.join(3), rig.join(4)]
    tools.wait_until(lambda: seen[-1]["reports"] == 4)
    assert medianrl.load_run("run").agents.dropped[0].tolist() == ["", "", "not finite", *["not enrolled"] * 2]

    # Three are the quorum of five. Once two are shut out, it is two.
    medianrl.credentials(rig.keys, shut_out=[2, 3, 4])
    with pytest.raises(InputError, match="shut out"):
        agents[3].result(30)
    done = len(seen)
    tools.wait_until(lambda: len(seen) > done + 3 and medianrl.status("run").server.quorum == 2)
    code, text, _ = cli("status", "run", "--json")
    status = json.loads(text)
    assert (code, status["state"], [own["shut_out"] for own in status["agents"]]) == (0, "serving", [0, 0, 1, 1, 1])
    assert status["agents"][2]["dropped"] > 3
    assert "last dropped as not finite" in cli("status", "run")[1]
    stop.set()
    run = server.result(30)
    assert (run.metrics["step_size"][-1] > 0, "stand_ins" in seen[-1], run.options.agents) == (True, False, 5)


def test_status_is_a_health_check_and_rollback_works_at_any_time(rig, cli):
    leave, stop = threading.Event(), threading.Event()
    rig.join_all(2, stop=leave)
    server = rig.serving(
        **FOREVER, deadline=0.2, callback=lambda result: (result.round == 5 and leave.set()) or stop.is_set()
    )
    tools.wait_until(lambda: leave.is_set() and medianrl.status("run").state == "waiting for a quorum")
    assert cli("status", "run")[0] == 1
    tools.wait_until(lambda: 5 in stored_versions(rig.root / "run"))
    assert cli("rollback", "run", "--to", 2)[:2] == (0, "back to the policy of round 2\n")
    second = medianrl.load_policy("run/versions/2.safetensors")
    assert (medianrl.load_policy("run").encode(), medianrl.status("run").server.version) == (second.encode(), 2)
    assert "the nearest are" in cli("rollback", "run", "--to", 900)[2]
    assert "to: must be a valid integer" in cli("rollback", "run", "--to", "last")[2]
    stop.set()
    rig.join_all(2)
    assert server.result(30).metrics["version"][-1] == 2

    medianrl.rollback("run", to=0)
    assert not medianrl.load_policy("run").params.any()
    assert medianrl.status("run").server.version == 0
    status = json.loads((file := rig.root / "run" / "status.json").read_text())
    manifest = rig.root / "run" / "run.json"
    manifest.write_text(manifest.read_text().replace('"callback"', "null"))
    for process in (None, {"host": "elsewhere", "pid": 1, "started": 0}):
        file.write_text(json.dumps(status | {"process": process, "updated": 0}))
        assert cli("status", "run")[:1] == (1,)
    file.write_text("{")
    assert "status.json: cannot be read" in cli("status", "run")[2]


def test_join_keeps_its_policy_and_its_momentum_across_a_restart(rig):
    rig.join_all(2)
    first = rig.join(2, out="own", callback=lambda latest: latest.round == 2)

    def restart(result):
        if result.round == 2:
            first.result(30)
            joined.append(rig.join(2, out="own"))

    joined = []
    run = rig.serve(callback=restart, quorum=3, stand_ins=True)
    np.testing.assert_array_equal(run.params, local(quorum=3).params)
    assert joined[0].result(30).agent == 2
    np.testing.assert_array_equal(medianrl.load_policy("own/policy.safetensors").params, run.params)


class Noting(gymnasium.Wrapper):
    def step(self, action):
        *rest, _ = self.env.step(action)
        return *rest, {"two": np.float32(2), "text": "2"}


def test_numbers_from_info_are_logged(caplog):
    options = {"env": lambda: Noting(gymnasium.make("CartPole-v1")), "log_info": ["two", "text"], "episodes": None}
    local(**options, segment=9, out="run")
    run = medianrl.load_run("run")
    assert (set(run.metrics["info_two"]), set(run.agents.info["two"].ravel())) == ({2}, {2})
    assert np.isnan(run.metrics["info_text"]).all()
    assert "no number named text" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forever": True, "rounds": None}, "forever: is for serve"),
        ({"forever": True}, "rounds: has no effect, since the run has no end"),
        ({"log_info": "=1+1"}, "log_info: must be different names"),
        ({"log_info": "a", "episodes": None}, "a compiled task gives no info"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        local(**options)


@pytest.mark.parametrize("answer", [np.nan, np.inf, 2.0, -2.0, [1.0, 1.0], b"", b"A", b"\xff" * 99])
def test_a_bad_answer_to_a_poll_is_dropped(rig, answer):
    rig.join_all(2)
    hello = json.dumps(json.loads(tools.CARTPOLE) | {"always_on": True}).encode()
    server = rig.serving(episodes=None, segment=4, epochs=1, rounds=3)
    with rig.puppet(2, hello=hello) as puppet:
        for call_id, call in puppet.calls():
            bad = answer if isinstance(answer, bytes) else wire.encode_report({"round": 0, "x": answer}, {"x": ()})
            puppet.send(wire.frame(call_id, bad if call.startswith(wire.POLL) else wire.encode_failure("")))
    run = server.result(30)
    assert (run.dropped, set(run.agents.dropped[:, 2])) == ({"malformed": 3}, {"no batch"})
