"""The audit on made-up reports: a weak signal in much noise, where the median alone can be moved."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm

import medianrl
from medianrl.aggregators.audit import Audited, Look
from medianrl.aggregators.median import GeometricMedian
from medianrl.aggregators.rule import Context

SIZE = 60
SIGNAL = np.full(SIZE, 0.3)
PUSH = np.resize([1.0, -1.0], SIZE)


def audit_of(agents, momentum=0.0):
    return Audited(rule=GeometricMedian(), agents=agents, tolerate=(agents - 1) // 2, momentum=momentum, seed=0)


def watch(
    lie, agents=10, liars=3, rounds=80, seed=0, momentum=0.0, returns=None, present=None, whiten=None, shaping=None
):
    """The aggregates, the agents that are named at the end, and the state. `lie` takes the honest and the own rows."""
    audit, rng, state, aggregates, kept = audit_of(agents, momentum), np.random.default_rng(seed), {}, [], 0
    for round in range(1, rounds + 1):
        share = (1 - momentum) / (1 - momentum**round)
        kept = (1 - share) * kept + share * (SIGNAL + rng.normal(size=(agents, SIZE)))
        rows = kept.copy() if shaping is None else kept @ shaping
        if liars:
            rows[-liars:] = lie(rows[:-liars], rows[-liars:])
        senders = np.arange(agents) if present is None else present(rng)
        claimed = np.zeros(agents) if returns is None else returns(round, rng)
        aggregate = audit(rows[senders], Context(senders, round, audit.tolerate), state)
        aggregate = audit.record(aggregate, rows[senders], senders, claimed[senders], Look(True, whiten))
        aggregates.append(aggregate)
        state = aggregate.state
    return aggregates, audit.verdicts(state), state


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("agents", [3, 4, 10, 21])
def test_honest_agents_are_believed(agents, momentum):
    for seed in range(3):
        aggregates, named, _ = watch(None, agents, 0, seed=seed, momentum=momentum)
        assert not named
        assert np.mean([aggregate.weights == 0 for aggregate in aggregates]) < 0.02


LIES = {
    "oppose": lambda honest, own: -own,
    "too long": lambda honest, own: 3 * own,
    "too short": lambda honest, own: 0.3 * own,
    "own way": lambda honest, own: own + 0.5 * PUSH,
    "a few weights": lambda honest, own: own + 2 * np.eye(SIZE)[0],
    "echo": lambda honest, own: 1.4 * honest.mean(axis=0) + 0.7 * (own - SIGNAL),
}


@pytest.mark.parametrize("reason", LIES)
def test_each_test_names_its_liars_and_leaves_them_out(reason):
    aggregates, named, _ = watch(LIES[reason], rounds=150)
    assert sorted(named) == [7, 8, 9]
    assert not aggregates[-1].weights[7:].any()
    if reason in ("too long", "too short", "a few weights"):  # the others fail more than one test
        assert reason in named[9]


def test_momentum_does_not_hide_a_liar():
    assert sorted(watch(LIES["oppose"], momentum=0.9)[1]) == [7, 8, 9]


def test_a_push_in_directions_that_the_optimiser_magnifies_is_seen():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE))).Q
    shaping = axes * np.repeat([1, 0.01], SIZE // 2) @ axes.T

    def lie(honest, own):
        return own + 0.01 * axes[:, SIZE // 2 :].sum(axis=1)

    assert not watch(lie, shaping=shaping)[1]
    named = watch(lie, shaping=shaping, whiten=lambda rows: np.float32(rows @ np.linalg.inv(shaping)))[1]
    assert sorted(named) == [7, 8, 9]


def test_the_fresh_reports_of_the_believed_decide_without_lag():
    seen = []

    def lie(honest, own):
        seen.append(honest.copy())
        return -3 * own

    aggregates, _, _ = watch(lie, rounds=20)
    np.testing.assert_allclose(aggregates[-1].vector, medianrl.geometric_median(seen[-1]), atol=1e-8)


def test_copies_share_one_vote_at_once():
    (first,), _, _ = watch(lambda honest, own: -honest.mean(axis=0), rounds=1)
    assert (first.weights[:7] > 0).all()
    assert (first.weights[7:] > 0).sum() == 1


@pytest.mark.parametrize(("agents", "liars"), [(10, 3), (10, 4), (9, 4), (21, 10)])
@pytest.mark.parametrize(
    "lie",
    [
        lambda honest, own: honest[0],
        lambda honest, own: honest[0] + 0.3 * (own - SIGNAL),
        lambda honest, own: 2 * SIGNAL - honest[0] + 0.5 * (own - SIGNAL),
        lambda honest, own: honest.mean(axis=0),
    ],
)
def test_no_minority_gets_an_honest_agent_named(agents, liars, lie):
    assert all(agent >= agents - liars for agent in watch(lie, agents, liars)[1])


def test_liars_who_are_most_of_those_present_name_nobody():
    assert not watch(LIES["too long"], liars=4, present=lambda rng: np.arange(4, 10))[1].keys() & {4, 5}


def test_liars_are_found_among_agents_that_come_and_go():
    named = watch(LIES["oppose"], rounds=150, present=lambda rng: np.sort(rng.permutation(10)[:8]))[1]
    assert sorted(named) == [7, 8, 9]


def test_returns_that_lag_name_an_agent_and_keep_its_say():
    def returns(round, rng):
        return np.r_[20, np.full(9, min(20 + 20 * round, 500))] + rng.normal(0, 5, 10)

    aggregates, named, _ = watch(None, liars=0, returns=returns)
    assert named == {0: "its returns lag far behind"}
    assert aggregates[-1].weights[0] > 0
    assert not watch(None, liars=0, returns=lambda round, rng: np.linspace(0.5, 1, 10) * returns(round, rng)[1])[1]


@given(st.integers(3, 12), st.integers(0, 2**32), st.sampled_from([1, 3, 1e3, 1e150, 1e307]))
def test_whoever_is_in_doubt_the_result_is_bounded_like_the_median(agents, seed, reach):
    """Here the liars have won: the most honest agents that can be are in doubt."""
    rng, liars = np.random.default_rng(seed), (agents - 1) // 2
    honest = rng.normal(size=(agents - liars, 5))
    rows = np.vstack([honest, reach * (1 + 0.3 * rng.random((liars, 5)))])
    state = {"doubts": np.r_[np.full(len(honest), 1e300), np.zeros(liars)]}
    vector = audit_of(agents)(rows, Context(np.arange(agents), 1, liars), state).vector
    centre = honest.mean(axis=0)
    bound = 2 * norm(medianrl.geometric_median(rows) - centre) + norm(honest - centre, axis=1).max()
    assert norm(vector - centre) <= bound * (1 + 1e-9)


@pytest.mark.parametrize("value", [1e308, -1e308, 1e-320, 0.0])
def test_extreme_reports_leave_the_doubts_of_the_others_alone(value):
    aggregates, named, state = watch(lambda honest, own: value, momentum=0.9, rounds=30)
    assert np.isfinite([aggregate.vector for aggregate in aggregates]).all()
    assert named.keys() <= {7, 8, 9}
    assert (state["doubts"][:7] <= 1).all()


def test_a_weight_that_only_a_minority_touches_stays_still():
    def first_vector(rows):
        audit, senders = audit_of(10), np.arange(10)
        return audit.record(audit(rows, Context(senders, 1, 4), {}), rows, senders, np.zeros(10), Look()).vector

    shared = np.random.default_rng(0).normal(size=(10, 20))
    assert first_vector(np.c_[shared, np.arange(10) >= 7])[-1] == 0
    assert first_vector(np.c_[shared, np.eye(10)]).all()  # each site has an input of its own


def test_a_large_fleet_is_audited_in_linear_memory():
    _, named, state = watch(LIES["oppose"], agents=330, liars=66, rounds=60)
    assert min(named) >= 264
    assert len(named) > 0.9 * 66
    small = watch(None, agents=33, liars=0, rounds=1)[2]
    assert sum(array.nbytes for array in state.values()) <= 10 * sum(array.nbytes for array in small.values())


@pytest.mark.parametrize(
    ("options", "audited"),
    [
        ({}, True),
        ({"algorithm": "ppo"}, True),
        ({"aggregator": "geometric-median"}, False),
        ({"aggregator": "trimmed-mean", "audit": True}, True),
        ({"aggregator": "mean", "audit": True}, True),
        ({"agents": 2}, False),
        ({"preset": "plain"}, False),
        ({"preset": "algorithm-1"}, False),
        ({"algorithm": "byzpg"}, False),
        ({"algorithm": "certified", "env": "bandit"}, False),
    ],
)
def test_when_it_is_on(options, audited):
    run = medianrl.train(rounds=1, workers=1, **options)
    assert run.options.audit is audited
    assert ("excluded" in run.metrics) == audited


def test_the_verdict_is_stored_and_survives_a_resume(tmp_path, cli):
    options = {"byzantine": 3, "episodes": 4, "step_size": 0.002, "schedule": "constant", "workers": 1}
    whole = medianrl.train(rounds=40, **options)
    medianrl.train(rounds=15, out=tmp_path / "run", **options)
    _, output, errors = cli("resume", "run", "--rounds", 40)
    assert "audit on" in errors
    assert "agent 9 looks faulty: its reports" in output
    stored = medianrl.load_run(tmp_path / "run")
    assert stored.params.tobytes() == whole.params.tobytes()
    assert stored.agents.suspects() == whole.agents.suspects()
    assert sorted(whole.agents.suspects()) == [7, 8, 9]


def test_a_liar_cannot_escape_by_missing_rounds_or_last_looks():
    state = watch(LIES["own way"], rounds=200, present=lambda rng: np.arange(rng.choice([7, 10])))[2]
    assert np.flatnonzero(state["doubts"] > 1).tolist() == [7, 8, 9]
    audit, rng, state = audit_of(10), np.random.default_rng(0), {}
    for round in range(1, 41):
        for look, senders in ((Look(False), np.arange(10)), (Look(True), np.arange(7))):
            rows = (SIGNAL + rng.normal(size=(10, SIZE)) + np.outer(np.arange(10) >= 7, PUSH))[senders]
            aggregate = audit(rows, Context(senders, round, 4), state)
            state = audit.record(aggregate, rows, senders, np.zeros(len(senders)), look).state
    assert sorted(audit.verdicts(state)) == [7, 8, 9]


def test_a_newcomer_is_believed():
    rounds = iter(range(200))
    assert not watch(None, liars=0, rounds=200, present=lambda rng: np.arange(9 + (next(rounds) > 150)))[1]
