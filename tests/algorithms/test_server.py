import numpy as np
import pytest

from medianrl.algorithms.defence import admit
from medianrl.core.messages import Request
from medianrl.options.schema import Options
from medianrl.training.plan import make_plan

REQUEST = Request(4, np.zeros(3), np.ones((2, 1)), range(32), {"gradient": (3,), "mean_return": ()})


def report(gradient=(1, 2, 3), **fields):
    return {"round": 4, "gradient": np.array(gradient, float), "mean_return": 10.0} | fields


def new_server(**options):
    server = make_plan(Options(scale_observations=False, **options)).algorithm
    server.fields = REQUEST.fields
    return server


def step(messages, **options):
    server = new_server(**{"optimizer": "sgd", "step_size": 1.0} | options)
    state, figures, *_ = server.update(server.start(np.zeros(3), REQUEST.scaling), admit(messages, REQUEST, 10))
    return state.params, figures


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (None, "missing"),
        ("hello", "wrong fields"),
        ({"round": 4}, "wrong fields"),
        *((report(episodes=claim), "wrong fields") for claim in (0, -1, 10**18)),
        (report(round=3), "wrong round"),
        (report(round=np.array([4, 4])), "wrong round"),
        (report((1, 2)), "wrong length"),
        (report([(1, 2, 3)]), "wrong length"),
        (report() | {"gradient": [1.0, 2.0, 3.0]}, "wrong type"),
        (report() | {"gradient": np.array(["a", "b", "c"])}, "wrong type"),
        (report() | {"gradient": np.ones(3, complex)}, "wrong type"),
        (report(mean_return="500"), "wrong type"),
        (report((1, np.nan, 3)), "not finite"),
        (report(mean_return=np.inf), "not finite"),
    ],
)
def test_only_the_bad_report_is_dropped(message, reason):
    admitted = admit({0: report(), 1: message, 2: report((4, 5, 6)), 99: report()}, REQUEST, 3)
    assert admitted.dropped == {1: reason}
    np.testing.assert_array_equal(admitted.values["gradient"], [[1, 2, 3], [4, 5, 6]])


def test_arrival_order_changes_no_bit():
    rng = np.random.default_rng(0)
    messages = {agent: report(rng.normal(size=3)) for agent in range(10)}
    shuffled = {int(agent): messages[agent] for agent in rng.permutation(10)}
    assert step(messages)[0].tobytes() == step(shuffled)[0].tobytes()


def test_two_liars_and_three_absent():
    rng = np.random.default_rng(0)
    messages = {agent: report(rng.normal(1, 0.01, 3), mean_return=10.0 + agent) for agent in range(5)}
    messages |= {agent: report([-1e308] * 3, mean_return=1.7e308) for agent in (8, 9)}
    np.testing.assert_allclose(step(messages)[0], 1, atol=0.05)
    assert 10 <= admit(messages, REQUEST, 10).median_return() <= 14


@pytest.mark.parametrize(
    ("options", "quorum"),
    [({}, 6), ({"tolerate": 1}, 6), ({"tolerate": 4}, 6), ({"tolerate": 4, "stand_ins": False}, 9), ({"quorum": 2}, 2)],
)
def test_no_step_below_quorum(options, quorum):
    assert step({agent: report() for agent in range(quorum)}, **options)[0].all()
    params, figures = step({agent: report() for agent in range(quorum - 1)}, **options)
    assert not params.any()
    assert figures["step_size"] == 0


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_an_overflowing_step_is_not_taken(optimizer):
    params, figures = step({agent: report([1e308] * 3) for agent in range(10)}, aggregator="mean", optimizer=optimizer)
    assert not params.any()
    assert figures["step_size"] == 0


@pytest.mark.parametrize(("optimizer", "momentum"), [("adam", 0.9), ("rmsprop", 0.0)])
def test_optimizers_match_their_closed_form(optimizer, momentum):
    gradients = np.random.default_rng(0).normal(size=(6, 3))
    server = new_server(agents=1, step_size=0.1, schedule="constant", optimizer=optimizer)
    state, expected = server.start(np.zeros(3), REQUEST.scaling), np.zeros(3)
    for count, gradient in enumerate(gradients, 1):
        state, *_ = server.update(state, admit({0: report(gradient)}, REQUEST, 1))
        ages = np.arange(count)[::-1]
        mean, square = (
            np.average(gradients[:count], 0, momentum**ages),
            np.average(gradients[:count] ** 2, 0, 0.999**ages),
        )
        expected += 0.1 * mean / (np.sqrt(square) + 1e-8)
    np.testing.assert_allclose(state.params, expected)
