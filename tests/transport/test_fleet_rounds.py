"""Deadlines, quorum, and agents that misbehave."""

import gc
import itertools
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
from fleet_rig import BENCHMARKS, local, tools
from fleet_rig import rig as rig
from gym_envs import Counting

import medianrl
from medianrl import AgentFailure, NoQuorum
from medianrl.core import signals
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.attendance import Attendance
from medianrl.transport.grpc.server import Server


def play(puppet, answer=tools.constant_report):
    """Answer every call until the run ends."""
    with puppet:
        for call_id, call in puppet.calls():
            puppet.send(wire.frame(call_id, answer(call) if call.startswith(wire.TRAINING) else b""))


@pytest.mark.slow
def test_a_late_report_is_never_used_and_its_agent_counts_again(rig, caplog):
    over, sent = threading.Event(), threading.Event()

    def on_round(result):
        over.set()
        tools.wait_until(lambda: "dropped as late" in caplog.text)

    def sleeper(call):
        if not sent.is_set():
            rig.join_all(2)
            over.wait(60)
            sent.set()
            return tools.constant_report(call, 1e6, mean_return=1e6)
        return tools.constant_report(call)

    puppet = rig.puppet(2)
    server = rig.serving(deadline=1.5, rounds=2, callback=on_round, aggregator="mean")
    play(puppet, sleeper)
    run = server.result(60)
    assert (run.metrics["reports"].tolist(), run.dropped) == ([2, 3], {"missing": 1, "late": 1})
    assert run.metrics["gradient_norm"].max() < 1e3
    assert "agent 2 missed a deadline: round 1" in caplog.text


@pytest.mark.slow
def test_a_stalled_agent_costs_one_deadline(rig, caplog):
    server = rig.serving(
        deadline=0.5, rounds=12, hidden=(128, 128), horizon=20
    )  # a tenth missed deadline would be told too
    with rig.puppet(2) as stalled:
        unread = stalled.calls()  # noqa: F841  (a call this long fills the connection's buffers)
        rig.join_all(2)
        run = server.result(60)
    assert caplog.text.count("agent 2 missed a deadline") == 1
    np.testing.assert_array_equal(
        run.params, local(rounds=12, hidden=(128, 128), horizon=20, byzantine=1, attack="silent").params
    )


@pytest.mark.slow
def test_episodes_that_outlast_many_heartbeats_count(rig, monkeypatch, caplog):
    class Slow(Counting):
        def step(self, action):
            time.sleep(0.5)
            return super().step(action)

    monkeypatch.setattr(wire, "timeout_for", lambda deadline: wire.SHORTEST_TIMEOUT)
    rig.join_all(2, env=Counting)
    rig.join(2, env=Slow)
    run = rig.serve(env=Counting, episodes=1, rounds=1)
    assert (run.metrics["reports"].tolist(), run.dropped, "left" in caplog.text) == ([3], {}, False)


def test_an_agent_that_loses_its_connection_keeps_its_episodes(rig, monkeypatch):
    attendances, expect, rounds = [], Attendance.expect, []
    monkeypatch.setattr(
        Attendance, "expect", lambda attendance, agent: (attendances.append(attendance), expect(attendance, agent))
    )

    def cut(latest):  # its episodes are played, and its report is not yet sent
        rounds.append(latest.round)
        stream = attendances[0].present[2]
        stream.task.get_loop().call_soon_threadsafe(stream.end, grpc.StatusCode.UNAVAILABLE)
        tools.wait_until(lambda: 2 not in attendances[0].present)

    rig.join_all(2)
    rig.join(2, callback=cut)
    np.testing.assert_array_equal(rig.serve().params, local().params)
    assert rounds == [1, 2, 3, 4]


def test_an_agent_that_is_put_out_as_it_joins_hears_why(rig, monkeypatch):
    expect = Attendance.expect

    def expect_and_end(attendance, agent):
        expect(attendance, agent)
        monkeypatch.setattr(Attendance, "expect", expect)
        stream = attendance.present[agent]
        stream.task.get_loop().call_soon(stream.end, grpc.StatusCode.PERMISSION_DENIED, "not today")

    monkeypatch.setattr(Attendance, "expect", expect_and_end)
    server = rig.serving(agents=1, rounds=1, patience=20)
    with rig.puppet(0) as puppet, pytest.raises(grpc.RpcError, match="not today"):
        list(puppet.calls())
    rig.join(0)
    server.result(30)


@pytest.mark.slow
def test_both_ends_notice_a_connection_that_falls_silent(rig, caplog):
    """Neither would within the patience, if it kept the timeout of a long deadline."""
    with tools.Relay(rig.address) as relay:
        options = {"credentials": rig.keys / "agent-0", "seed": 0, "workers": 1, "stop": rig.stop}
        rig.pool.submit(medianrl.join, relay.address, **options)

        def cut(result):
            if result.round == 2:
                relay.refusing = True
                relay.fall_silent()
                tools.wait_until(lambda: "agent 0 left" in caplog.text, 30)
                relay.refusing = False

        run = rig.serve(agents=1, deadline=2, patience=30, callback=cut)
    np.testing.assert_array_equal(run.params, local(agents=1).params)


@pytest.mark.parametrize("deadline", [2, 60, 1e9])
def test_the_heartbeats_fit_in_the_deadline(deadline):
    options = dict(wire.transport_options(1, wire.timeout_for(deadline)))
    assert options["grpc.keepalive_time_ms"] + options["grpc.http2.ping_timeout_ms"] < 1000 * min(deadline, 90)


@pytest.mark.slow
def test_a_long_report_needs_no_word_from_its_receiver(rig):
    """So it crosses in one trip, however long that takes."""
    server = rig.serving(agents=2, rounds=1, hidden=(512, 512))
    with tools.Relay(rig.address) as relay, tools.Puppet(relay.address, rig.keys / "agent-0") as puppet:
        tools.wait_until(lambda: tools.is_listening(rig.address))
        calls = puppet.calls()
        call_id, call = next(calls)
        relay.fall_silent(towards_target=False)
        puppet.send(wire.frame(call_id, tools.constant_report(call)))
        rig.pool.submit(play, rig.puppet(1))
        assert server.result(30).metrics["reports"].tolist() == [2]


@pytest.mark.slow
def test_below_quorum_the_server_waits_and_says_so(rig, caplog):
    rig.join(0)
    server = rig.serving(deadline=0.2, agents=2)
    tools.wait_until(lambda: "1 valid reports of the 2 needed" in caplog.text or server.done())
    assert "round 1 waits for a quorum" in caplog.text
    rig.join(1)
    np.testing.assert_array_equal(server.result(60).params, local(agents=2).params)


@pytest.mark.slow
def test_when_every_agent_exits_the_server_saves_and_fails(rig, cli):
    rig.join_all(callback=lambda latest: latest.round == 2)
    children = set(psutil.Process().children(recursive=True))
    rig.serve(out="run", callback=lambda result: _interrupt())
    status, _, err = cli("resume", "run", "--patience", 2)
    assert (status, "no quorum for 2 s, in round 3" in err, "medianrl resume run" in err) == (1, True, True)
    assert (medianrl.load_run("run").stopped, len(medianrl.load_run("run").metrics["round"])) == ("error", 2)
    assert set(psutil.Process().children(recursive=True)) <= children

    rig.join_all()
    assert medianrl.resume("run", patience=120).metrics["reports"].tolist() == [3] * 4


def _interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_invalid_reports_make_no_quorum(rig):
    rig.pool.submit(play, rig.puppet(0), lambda call: tools.constant_report(call, np.nan))
    rounds = []
    with pytest.raises(NoQuorum, match="0 valid reports"):
        rig.serve(
            agents=1, rounds=1000, deadline=0.5, patience=2, callback=lambda result: rounds.append(result.metrics)
        )
    assert len(rounds) <= 4
    assert not any(row["step_size"] for row in rounds)


def test_an_agent_gives_up_without_a_server(rig, cli):
    status, _, err = cli("join", rig.address, "--credentials", "keys/agent-0", "--patience", 0.1)
    assert (status, f"no server at {rig.address} for 0.1 s" in err) == (1, True)


def test_a_failure_is_shown_as_plain_text(rig, caplog):
    class Broken(Counting):
        def step(self, action):
            raise ValueError("the pump is stuck")

    rig.join(0, env=Broken)
    with pytest.raises(AgentFailure, match=r"every agent failed .* the pump is stuck"):
        rig.serve(env=Counting, agents=1, rounds=1, deadline=0.1)

    rig.stop.set()
    rig.address = tools.free_address()
    rig.pool.submit(play, rig.puppet(0))
    rig.pool.submit(play, rig.puppet(1), lambda call: wire.FAILURE + b"=cmd()\x1b[2J\nround 9\xff")
    assert rig.serve(agents=2, quorum=1).agents.dropped[0, 1] == "failed: =cmd()[2J round 9\ufffd"
    assert "\x1b" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda call: tools.constant_report(call, gradient=np.zeros(5)), "wrong length"),
        (lambda call: tools.constant_report(call, round=99), "wrong round"),
        (lambda call: tools.constant_report(call, mean_return=np.inf), "not finite"),
        (lambda call: tools.constant_report(call, observation_variance=-np.ones(4)), "negative variance"),
        (lambda call: tools.constant_report(call)[:-64], "wrong length"),
        (lambda call: tools.constant_report(call)[:-1], "malformed"),
        (lambda call: tools.constant_report(call)[:9], "malformed"),
        (lambda call: b"", "malformed"),
        (lambda call: tools.constant_report(call) + bytes(8000), "oversized"),
    ],
)
def test_a_bad_report_alone_is_dropped_and_logged(rig, caplog, answer, reason):
    rig.join_all(2)
    rig.pool.submit(play, rig.puppet(2), answer)
    run = rig.serve()
    assert (run.dropped[reason], f"agent 2 had a message dropped as {reason}" in caplog.text) == (4, True)
    np.testing.assert_array_equal(run.params, local(byzantine=1, attack="silent").params)


@pytest.mark.parametrize(("claim", "counted"), [(0, 4), (-1, 4), (10**18, 4 * 500)])
def test_a_claim_of_steps_is_held_to_what_is_possible(rig, claim, counted):
    rig.pool.submit(play, rig.puppet(0), lambda call: tools.constant_report(call, steps=claim))
    assert rig.serve(agents=1, rounds=1).metrics["steps"].tolist() == [counted]


def test_whatever_a_minority_claims_the_run_ends_and_is_saved(rig):
    rng = np.random.default_rng(0)
    extreme = {"mean_return": 1e308, "steps": 2**63 - 1}
    extreme |= {"observation_mean": np.full(4, -1e308), "observation_variance": np.full(4, 1e308)}
    answers = itertools.cycle(
        [
            lambda call: wire.FAILURE + b'",\r\n\0%s{0}$\\x$' + rng.bytes(300),
            lambda call: tools.constant_report(call, 1e308, **extreme),
            lambda call: tools.constant_report(call, 5e-324, steps=-(2**63), mean_return=-1e308),
            lambda call: wire.FAILURE,
        ]
    )
    rig.join_all(2, stay=True)
    rig.pool.submit(play, rig.puppet(2), lambda call: next(answers)(call))
    run = rig.serve(rounds=24, out=rig.root / "run")
    assert (run.stopped, run.metrics["step_size"].all(), list(run.agents.suspects())) == ("rounds", True, [2])
    np.testing.assert_array_equal(medianrl.load_run(rig.root / "run").agents.dropped, run.agents.dropped)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_idle_connections_leave_the_server_files_to_save_with(rig):
    code = "import resource as r, runpy; r.setrlimit(r.RLIMIT_NOFILE, (128, 128)); runpy.run_module('medianrl')"
    words = ["--listen", rig.address, "--credentials", rig.keys / "server", "--agents", 1, "--rounds", 1]
    with tools.python("-c", code, "serve", *words, "--out", rig.root / "run") as server, ExitStack() as stack:
        calls = (puppet := stack.enter_context(rig.puppet(0))).calls()
        call_id, call = next(calls)
        for _ in range(128):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", rig.address.partition(":")[2]), 30))
        assert last.recv(1) == b""
        puppet.send(wire.frame(call_id, tools.constant_report(call)))
        puppet.send(wire.frame(next(calls)[0], b""))
        assert server.wait(60) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM kills there")
@pytest.mark.parametrize("second", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_second_signal_does_not_cut_the_clean_up_short(rig, monkeypatch, second):
    def close(server, close=Server.close):
        signal.raise_signal(signal.Signals[second])
        close(server)

    monkeypatch.setattr(Server, "close", close)
    rig.join(0)
    with pytest.raises(SystemExit, match="143"):
        rig.serve(agents=1, out=rig.root / "run", callback=lambda result: signal.raise_signal(signal.SIGTERM))
    assert (medianrl.load_run(rig.root / "run").stopped, tools.is_listening(rig.address)) == ("interrupted", False)


def test_a_later_signal_ends_a_clean_up_that_hangs(monkeypatch):
    monkeypatch.setattr(signals, "_CLEAN_UP_SECONDS", 0)
    with signals.exit_on_sigterm():
        for _ in range(2):
            with pytest.raises(SystemExit):
                signal.raise_signal(signal.SIGTERM)


def test_a_repeated_answer_counts_once(rig):
    server = rig.serving(agents=1, rounds=3)
    with rig.puppet(0) as puppet:
        for call_id, call in puppet.calls():
            for claimed in (1.0, 2.0):
                puppet.send(wire.frame(call_id, tools.constant_report(wire.TRAINING + call[1:], mean_return=claimed)))
    run = server.result(60)
    assert (run.metrics["return"].tolist(), run.dropped) == ([1, 1, 1], {"repeated": 2})


def test_a_huge_message_ends_its_stream_unread(rig):
    server = rig.serving(agents=1)
    with rig.puppet(0) as puppet:
        calls = puppet.calls()
        puppet.send(wire.frame(next(calls)[0], bytes(5_000_000)))
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            next(calls)
    rig.join(0)
    np.testing.assert_array_equal(server.result(60).params, local(agents=1).params)


def test_the_order_of_arrival_changes_nothing(rig):
    turn = threading.Condition()
    orders, arrivals = list(itertools.permutations(range(3))), []

    def in_turn(latest):
        with turn:
            turn.wait_for(lambda: orders[latest.round - 1][len(arrivals) % 3] == latest.agent, 60)
            time.sleep(0.01)
            arrivals.append(latest.agent)
            turn.notify_all()

    rig.join_all(callback=in_turn)
    np.testing.assert_array_equal(rig.serve(rounds=6).params, local(rounds=6).params)


@pytest.mark.slow
@pytest.mark.parametrize("aggregator", ["geometric-median", "trimmed-mean", "krum"])
def test_two_liars_among_the_seven_who_are_in_time(rig, aggregator):
    medianrl.credentials(rig.keys, agents=10)
    for agent in range(7):
        value = -1e9 if agent < 2 else 1 + agent / 100
        rig.pool.submit(play, rig.puppet(agent), lambda call, value=value: tools.constant_report(call, value))
    options = {"optimizer": "sgd", "step_size": 1, "hidden": (), "rounds": 1, "quorum": 7, "deadline": 0.1}
    run = rig.serve(aggregator=aggregator, **options)
    withstands = {"geometric-median": 4, "trimmed-mean": 3, "krum": 2}[aggregator]  # only the first has stand-ins
    assert (run.metrics["withstands"].tolist(), run.dropped) == ([withstands], {"missing": 3})
    assert 1 < run.params.min() <= run.params.max() < 1.1


def test_certified_steps_count_the_absent_as_faulty(rig):
    rig.join_all(2, env="bandit")
    metrics = rig.serve(env="bandit", algorithm="certified", rounds=1, quorum=2, deadline=0.2).metrics
    assert (metrics["reports"][0], metrics["withstands"][0]) == (2, 0)
    assert metrics["exact_gain"][0] >= metrics["guaranteed_gain"][0] > 0


@pytest.mark.slow
def test_agents_on_coroutines_all_report():
    """The benchmark builds its agents by hand, so it breaks unnoticed when their parts change."""
    words = [sys.executable, BENCHMARKS / "fleet_scale.py", "--agents", "2", "--rounds", "2", "--processes", "1"]
    assert "2 rounds with 2 to 2 reports" in subprocess.check_output(words, text=True)


@pytest.mark.slow
def test_ten_thousand_malformed_messages(rig, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    (root := rig.root / "flood").mkdir()
    run, intact, sent, memory = runpy.run_path(str(BENCHMARKS / "fleet_flood.py"))["flood"](root, 10_000, 10)
    assert (intact, run.dropped["malformed"] + run.dropped["wrong round"]) == (True, 10_000)
    assert memory[-1] - memory[2] < sent / 8


@pytest.mark.slow
def test_many_rounds_and_many_runs_leave_nothing_behind(rig):
    rig.join(0, stay=True)
    counts = []
    for _ in range(20):
        rig.serve(agents=1, rounds=1, callback=lambda result: counts.append(threading.active_count()))
    assert min(counts[-5:]) <= max(counts[:5])

    rig.stop.set()
    rig.address, sizes = tools.free_address(), []

    def measure(result):
        if result.round == 100:
            tracemalloc.start()
        if result.round in (200, 1000):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])

    rig.pool.submit(play, rig.puppet(0))
    try:
        rig.serve(agents=1, rounds=1000, callback=measure)
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 800 * 400  # a round's row of figures, and nothing like its 3 kB call
