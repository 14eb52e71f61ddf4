"""Keys, who is let in, and what a server can do to an agent."""

import json
import os
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from cryptography import x509
from fleet_rig import local, tools
from fleet_rig import rig as rig
from hypothesis import given
from hypothesis import strategies as st

import medianrl
from medianrl import InputError
from medianrl.options.commands import Serving
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.certificates import Authority, Identity, load_identity
from medianrl.transport.grpc.client import open_channel
from medianrl.transport.grpc.enrolment import read_roster, write_roster


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_credentials_are_private_and_signed(cli):
    umask = os.umask(0)
    try:
        assert json.loads(cli("credentials", "keys", "--json")[1])["agents"] == 10
    finally:
        os.umask(umask)
    folders = [path for path in Path("keys").iterdir() if path.is_dir()]
    assert {path.name for path in folders} == {"authority", "server", *(f"agent-{agent}" for agent in range(10))}
    authority = x509.load_pem_x509_certificate(Path("keys/authority/certificate.pem").read_bytes())
    for folder in folders:
        x509.load_pem_x509_certificate((folder / "certificate.pem").read_bytes()).verify_directly_issued_by(authority)
        assert sys.platform == "win32" or (folder / "key.pem").stat().st_mode & 0o777 == 0o600
    assert len({(folder / "key.pem").read_bytes() for folder in folders}) == 12


def test_adding_agents_keeps_the_others(rig):
    before = contents(rig.keys)
    assert medianrl.credentials(rig.keys).written == ()
    assert medianrl.credentials(rig.keys, agents=5, shut_out=1).written == ("agent-3", "agent-4")
    assert [path.name for path in before if path.read_bytes() != before[path]] == ["agents.json"]
    assert medianrl.credentials(rig.keys, agents=6).shut_out == (1,)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("keys --agents 2", "there are 3 already"),
        ("keys --shut-out 3", "there is no agent 3"),
        ("keys --shut-out 1 --renew 1", "cannot also be shut out"),
        ("keys/server", "is not empty"),
        ("keys/server/key.pem", "cannot write"),
        ("new --agents 10001", "less than or equal to 10000"),
        ("typo --shut-out 1", "there is no agent 1"),
    ],
)
def test_bad_requests_for_keys_change_nothing(rig, cli, words, message):
    before = contents(".")
    status, _, err = cli("credentials", *words.split())
    assert (status, message in err, contents(".")) == (2, True, before)


def test_the_server_listens_on_loopback_unless_told_otherwise():
    assert [Serving.check({"listen": given}).listen for given in (None, 81, ":81", "[::1]:81", "0.0.0.0:81")] == [
        *("127.0.0.1:7450", "127.0.0.1:81", "127.0.0.1:81", "[::1]:81", "0.0.0.0:81")
    ]


def unchecked(rig, folder):
    """The keys in `folder`, which trust this rig's server, past the checks that `join` makes."""
    keys = ((folder / name).read_bytes() for name in ("key.pem", "certificate.pem"))
    return Identity(folder, "agent-0", *keys, (rig.keys / "server/authority.pem").read_bytes())


def first_message(channel):
    with channel:
        return next(channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter([tools.CARTPOLE]), timeout=60))


def test_only_a_current_certificate_of_this_authority_is_let_in(rig):
    medianrl.credentials(rig.keys, agents=4, shut_out=2)
    foreign, roster = medianrl.credentials(rig.root / "foreign", agents=1).folder, read_roster(rig.keys / "server")
    roster[1] = Authority.load(rig.keys / "authority").issue(rig.keys / "agent-1", days=-0.5)
    roster[3] = read_roster(foreign / "server")[0]  # listed, so that TLS alone must refuse these two
    write_roster(rig.keys / "server", roster)
    server = rig.serving(quorum=1, deadline=0.1)
    tools.wait_until(lambda: tools.is_listening(rig.address))

    good = unchecked(rig, rig.keys / "agent-0")
    assert b"shapes" in first_message(open_channel(rig.address, good, 10**6))
    for identity, code in [
        (good._replace(key=None, certificate=None), "UNAVAILABLE"),
        (unchecked(rig, foreign / "agent-0"), "UNAVAILABLE"),
        (unchecked(rig, rig.keys / "agent-1"), "UNAVAILABLE"),
        (unchecked(rig, rig.keys / "server"), "UNAVAILABLE"),
        (unchecked(rig, rig.keys / "agent-2"), "PERMISSION_DENIED"),
    ]:
        with pytest.raises(grpc.RpcError, match=code):
            first_message(open_channel(rig.address, identity, 10**6))
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        first_message(grpc.insecure_channel(rig.address, [("grpc.enable_http_proxy", 0)]))

    for folder, reason in [
        (foreign / "agent-0", "from another authority"),
        (rig.keys / "agent-1", "expired on"),
        (rig.keys / "agent-2", "is shut out"),
    ]:
        with pytest.raises(InputError, match=reason):
            rig.join(0, credentials=folder).result(60)
    rig.join(0)
    assert server.result(60).metrics["reports"].tolist() == [1] * 4


def test_mixed_up_files_are_named(rig):
    other = medianrl.credentials(rig.root / "other", agents=1).folder / "agent-0"
    for agent, (name, reason) in enumerate([("key.pem", "is not the key"), ("authority.pem", "another authority")]):
        (rig.keys / f"agent-{agent}" / name).write_bytes((other / name).read_bytes())
        with pytest.raises(InputError, match=reason):
            load_identity(rig.keys / f"agent-{agent}", "agent")
    (other / "certificate.pem").write_text("hello")
    with pytest.raises(InputError, match=r"certificate\.pem: cannot be read"):
        load_identity(other, "agent")


def test_agents_are_added_and_shut_out_while_it_runs(rig, caplog):
    caplog.set_level("INFO", "medianrl")
    agents = rig.join_all()

    def change(result):
        if result.round == 1:
            medianrl.credentials(rig.keys, agents=4)
            rig.join(3)
            tools.wait_until(lambda: "agent 3 joined" in caplog.text)
        if result.round == 2:
            medianrl.credentials(rig.keys, shut_out=0, renew=1)
        if result.round == 3:
            (rig.keys / "server/agents.json").write_text('{"agents": [')

    run = rig.serve(agents=4, quorum=2, callback=change)
    assert (run.agents.dropped == "").tolist() == [[1, 1, 1, 0], [1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]]
    assert ["is shut out" in str(agent.exception(60)) for agent in agents] == [True, True, False]
    assert "keeping the agents that it listed before" in caplog.text


def test_one_certificate_is_one_vote(rig):
    server = rig.serving(agents=2, rounds=1)
    with ExitStack() as stack:
        earlier = stack.enter_context(rig.puppet(0))
        call_id, call = next(calls := earlier.calls())
        for claimed in (10.0, 20.0, 30.0):
            earlier.send(wire.frame(call_id, tools.constant_report(call, mean_return=claimed)))
            later = stack.enter_context(rig.puppet(0))
            later_calls = later.calls()
            with pytest.raises(grpc.RpcError, match="same certificate"):
                list(calls)
            earlier, calls = later, later_calls
    assert not server.done()  # four connections are no quorum of two
    rig.join_all(2)
    assert server.result(60).metrics["reports"].tolist() == [2]


def test_every_takeover_is_logged_and_a_flood_of_them_is_refused(rig, caplog):
    server = rig.serving(agents=1)
    with ExitStack() as stack:
        held = [stack.enter_context(rig.puppet(0)).calls() for _ in range(11)]
        with pytest.raises(grpc.RpcError, match="taken over too often"):
            stack.enter_context(rig.puppet(0)).calls()
    assert caplog.text.count("took over from that of 127.0.0.1:") == len(held) - 1
    rig.join(0)
    assert server.result(60).stopped == "rounds"


@pytest.mark.slow
@pytest.mark.parametrize("connected", [True, False])
def test_a_certificate_that_expires_is_put_out_and_logged_each_time(rig, monkeypatch, caplog, connected):
    server, clock = rig.serving(agents=1), SimpleNamespace(time=time.time)
    monkeypatch.setattr("medianrl.transport.grpc.server.time", clock)
    for count in (1, 2):
        with rig.puppet(0) as puppet:
            calls = puppet.calls()
            if connected:
                clock.time = lambda: time.time() + 731 * 86_400
                with pytest.raises(grpc.RpcError, match="has expired"):
                    list(calls)
        clock.time = lambda: time.time() + 731 * 86_400
        tools.wait_until(lambda count=count: caplog.text.count("put out: its certificate has expired") == count)
        tools.wait_until(lambda: "the server's certificate has expired" in caplog.text)
        clock.time = time.time
    rig.join(0)
    assert (server.result(60).stopped, caplog.text.count("the server's certificate")) == ("rounds", 1)


def test_an_agent_whose_certificate_expires_while_it_dials_says_so(rig, monkeypatch, caplog):
    caplog.set_level("INFO", "medianrl")
    agent = rig.join(0)
    tools.wait_until(lambda: "waiting for the server" in caplog.text)
    later = SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(731))
    monkeypatch.setattr("medianrl.transport.grpc.certificates.datetime", later)
    with pytest.raises(InputError, match="agent-0 expired on"):
        agent.result(60)


def test_one_certificate_holds_only_a_few_streams(rig):
    server, release = rig.serving(agents=1), threading.Event()
    tools.wait_until(lambda: tools.is_listening(rig.address))
    with ExitStack() as stack:
        stack.callback(release.set)
        streams = []
        for _ in range(9):  # none of them states its spaces
            channel = stack.enter_context(open_channel(rig.address, unchecked(rig, rig.keys / "agent-0"), 10**6))
            streams.append(channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter(release.wait, True)))
        (refused,) = tools.wait_until(lambda: [stream for stream in streams if stream.done()])
        assert refused.details() == "it has too many connections"
    rig.join(0)
    assert server.result(60).stopped == "rounds"


def test_an_agent_beyond_the_runs_size_is_refused(rig):
    server = rig.serving(agents=1)
    with pytest.raises(InputError, match="the run has only 1 agents"):
        rig.join(2).result(60)
    rig.join(0)
    np.testing.assert_array_equal(server.result(60).params, local(agents=1).params)


@contextmanager
def scripted_server(rig, messages, keys="server"):
    """It sends the messages, whatever the agent says."""
    identity = unchecked(rig, rig.keys / keys)
    method = {wire.METHOD: grpc.stream_stream_rpc_method_handler(lambda requests, context: iter(messages))}
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(wire.SERVICE, method)])
        server.add_secure_port(rig.address, grpc.ssl_server_credentials([(identity.key, identity.certificate)]))
        server.start()
        try:
            yield
        finally:
            server.stop(0).wait()


def settings(shape=None, **changes):
    linear = {"hidden": [], "biased": True, "scaled": False, "clip": None, "action_units": None}
    return json.dumps({"shapes": [linear | (shape or {})], "horizon": 500} | changes).encode()


def call(params=(0.0,) * 10, deviation=1.0, episodes=range(1)):
    return wire.frame(1, wire.encode_request(1, episodes, [params, [0] * 4, [deviation] * 4]))


def ppo_call(steps=8, look=0, value=1.0, critic=4545):
    arrays = [np.zeros(14), np.ones(4), np.zeros(critic), [0, value]]
    return wire.frame(1, wire.encode_request(1, range(0), arrays, steps=steps, look=look))


def poll(steps=8, params=(0.0,) * 14):
    return wire.frame(1, wire.encode_poll(wire.Poll(0, 0, steps), [params, np.ones(4)]))


def evaluation(episodes):
    return wire.frame(
        1, wire.encode_evaluation_request(wire.EvaluationRequest(episodes, False, 0, 500), [np.zeros(14), np.ones(4)])
    )


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([settings(env="planted:make")], "bad message"),
        ([settings(learning={"env": "planted:make"})], "not the server's to set"),
        ([settings(learning={"attack": "planted:make"})], "not the server's to set"),
        ([settings(learning={"estimator": "planted:make"})], "estimator: unknown name"),
        ([settings(learning={"seed": 1})], "not the server's to set"),
        ([settings(learner="planted:make")], "which this agent lacks"),
        ([b"\x80\x04cplanted\nmake\n)R."], "bad message"),
        ([b"[" * 8000], "bad message"),
        ([settings({"action_units": [[0] * 9, [1] * 9]})], "do not fit"),
        ([settings({"hidden": [65_536] * 100})], "would take about"),
        ([settings(learning={"critic": 1024})], "would take about"),
        ([settings(horizon=10_000_000)], "would take about"),
        ([settings(), bytes(5_000_000)], "too long"),
        ([settings(), b"junk"], "no frame"),
        ([settings(), call([0.0] * 11)], "19 numbers, not 18"),
        ([settings(), call([np.nan] * 10)], "holds a NaN"),
        ([settings(), call(deviation=0)], "out of range"),
        ([settings(), call(episodes=range(2**62))], "out of range"),
        ([settings(), call(episodes=range(0))], "out of range"),
        ([settings(learner="ppo"), ppo_call(critic=3)], "numbers, not 18"),
        ([settings(learner="ppo"), ppo_call(value=np.nan)], "critic holds a NaN"),
        ([settings(learner="ppo"), ppo_call(steps=2**60)], "out of range"),
        ([settings(learner="ppo"), ppo_call(steps=0)], "out of range"),
        ([settings(learner="ppo"), ppo_call(look=1)], "out of range"),
        ([settings(learner="ppo"), ppo_call(steps=1_000_000)], "would take about"),
        ([settings(), poll()], "out of range"),
        ([settings(learner="ppo"), poll(0)], "out of range"),
        ([settings(learner="ppo"), poll(2**60)], "out of range"),
        ([settings(learner="ppo"), poll(1_000_000)], "would take about"),
        ([settings(learner="ppo"), poll(params=[np.inf] * 14)], "holds a NaN"),
        ([settings(learner="ppo"), poll(params=[0] * 3)], "7 numbers, not 18"),
        ([settings(learner="ppo"), poll()[:-3]], "its kind or its length"),
        ([settings(learner="ppo", learning={"log_info": ["a b"]})], "log_info: must be"),
        ([settings(learner="ppo", learning={"log_info": ["a"] * 99})], "log_info"),
        ([settings(agent=2**40)], "bad message"),
        ([settings(), evaluation(2**60)], "out of range"),
        ([settings(), evaluation(10_000_000)], "would take about"),
        ([settings(reward_bound=0.5)], "rewards of at most 0.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_server_cannot_make_an_agent_run_code_or_allocate(rig, monkeypatch, messages, reason):
    (rig.root / "planted.py").write_text("def make(): pass")
    monkeypatch.syspath_prepend(rig.root)
    with scripted_server(rig, [settings(), call()]):  # loads everything before memory is traced
        rig.join(0).result(60)
    tracemalloc.start()
    try:
        with scripted_server(rig, messages), pytest.raises(InputError, match=reason):
            rig.join(0, memory=0.1).result(60)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert "planted" not in sys.modules


def test_the_scripted_server_is_otherwise_accepted(rig):
    with scripted_server(rig, [settings(learning={"critic": 8, "horizon": 1}), call(), evaluation(2)]):
        assert rig.join(0, memory=0.1).result(60).reports == 1


def test_an_agent_that_joins_in_the_middle_of_a_round_waits_for_the_next(rig):
    with scripted_server(rig, [settings(learner="ppo"), ppo_call(0, 3), ppo_call(), ppo_call(0, 1)]):
        assert rig.join(0, memory=0.1).result(60).reports == 1


def test_an_agent_cannot_pose_as_the_server(rig):
    with scripted_server(rig, [settings(), call()], keys="agent-1"), pytest.raises(InputError, match="credentials"):
        rig.join(0, patience=5).result(60)


@given(st.sampled_from([b"", b"A", b"E", b"P", b"mRL1"]), st.binary(max_size=90))
def test_any_bytes_decode_or_are_malformed(start, rest):
    report = partial(wire.decode_report, fields={"mean": ()})
    for decode in (wire.unframe, report, wire.decode_evaluation_request, wire.decode_poll):
        try:
            assert decode(start + rest) is not None
        except wire.Malformed:
            continue
