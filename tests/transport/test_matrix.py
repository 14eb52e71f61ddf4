"""Every learner on every transport gives the bits of a run in one thread."""

import numpy as np
import pytest
from fleet_rig import SMALL, local
from fleet_rig import rig as rig
from modules import Remembering, small, wider

import medianrl
from medianrl.algorithms.catalogue import ALGORITHMS
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.core.pool import Pool
from medianrl.learners.reinforce import Reinforce

PENDULUM = {"env": "gymnasium:Pendulum-v1", "horizon": 12}
LEARNERS = {
    "momentum and scaling": {"episodes": 150, "horizon": 40},  # two groups for each agent
    "plain": PENDULUM | {"estimator": "gpomdp", "gamma": 0.9, "step_bonus": 1, "momentum": 0},
    "critic": {"critic": 16, "trace": 0.9, "optimizer": "shampoo"},
    "several looks": {"algorithm": "certified", "env": "bandit", "rounds": 2},
    "a policy for each agent": PENDULUM
    | {"algorithm": "ensemble", "groups": 2, "critic": 4, "estimator": "standardised"},
    "segments": {"algorithm": "ppo", "episodes": None, "segment": 20, "epochs": 2, "hidden": (8,)},
    "segments on Gymnasium": PENDULUM | {"algorithm": "ppo", "episodes": None, "segment": 7, "epochs": 1},
    "memory": {"algorithm": "ppo", "episodes": None, "segment": 9, "epochs": 1, "policy": "gru", "hidden": 4},
    "a user's module": PENDULUM | {"policy": Remembering},
    "masks": {"env": "Taxi-v4", "horizon": 9, "algorithm": "ppo", "episodes": None, "segment": 7, "epochs": 1},
    "a budget of steps": {"algorithm": "gm-fedreinforce", "steps_per_agent": 200},
    "anchored corrections": {"algorithm": "fedpg-br"},
    "recursive corrections": PENDULUM | {"algorithm": "byzpg"},
    "Hessian-vector products": {"algorithm": "res-nharpg", "eta": 0},
    "no server": {"algorithm": "decbyzpg", "episodes": 5},
    "savings": {"local_steps": 2, "outgoing": "top-k", "participation": 0.67, "rounds": 6},
    "savings on segments": {"algorithm": "ppo", "episodes": None, "segment": 20, "epochs": 2, "hidden": (8,)}
    | {"local_steps": 2, "outgoing": "sign(feedback=true)", "participation": 0.67, "rounds": 6},
    "a root gradient": {"aggregator": "fltrust", "evaluate_every": 2},
}
# Its actors take seconds to start, and these ship nothing that the other rows do not.
NOTHING_NEW_FOR_RAY = ("plain", "segments", "masks", "a budget of steps", "memory", "anchored corrections")
NOTHING_NEW_FOR_RAY += ("recursive corrections", "Hessian-vector products", "savings on segments", "a root gradient")
NOTHING_NEW_FOR_RAY += ("several looks", "no server")
RAY = [
    pytest.mark.slow,
    pytest.mark.xdist_group("ray"),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:Tip:FutureWarning"),
]


@pytest.fixture
def workers(monkeypatch):
    """Threads or processes, which get the work however little it is."""
    work_locally = Pool._work_locally
    monkeypatch.setattr(Pool, "_work_locally", lambda pool, finished: pool.workers or work_locally(pool, finished))
    monkeypatch.setattr("medianrl.sampling.compiled._WORTH_SHARING", 0)
    return lambda **options: local(**options, workers=2)


@pytest.fixture
def ray(cluster):
    return lambda **options: local(**options, workers=2, ray=cluster.address)


@pytest.fixture
def grpc(rig):
    def serve(**options):
        rig.join_all(seed=options["seed"], env=options.get("env"), policy=options.get("policy"))
        return rig.serve(**options)

    return serve


def algorithm_of(options):
    return ALGORITHMS[options.get("algorithm", "gm-fedreinforce")]


def test_every_algorithm_is_in_the_matrix():
    assert set(map(algorithm_of, LEARNERS.values())) == set(ALGORITHMS.values())


@pytest.mark.parametrize(
    ("transport", "learner"),
    [
        pytest.param(transport, learner, marks=marks)
        for transport, marks in {"workers": pytest.mark.slow, "ray": RAY, "grpc": ()}.items()
        for learner in LEARNERS
        if transport != "ray" or learner not in NOTHING_NEW_FOR_RAY
    ],
)
def test_the_same_seed_gives_the_same_bits(request, transport, learner):
    train, options = request.getfixturevalue(transport), SMALL | LEARNERS[learner] | {"seed": 7}
    if transport == "grpc" and not algorithm_of(options).can_serve:
        with pytest.raises(medianrl.InputError, match="algorithm"):
            train(**options)
        return
    run, expected = train(**options), local(**options)
    assert run.params.any()
    assert run.params.tobytes() == expected.params.tobytes()
    assert run.policy.scaling.tobytes() == expected.policy.scaling.tobytes()
    for name in expected.metrics.keys() - {"seconds"}:
        np.testing.assert_array_equal(run.metrics[name], expected.metrics[name], name)


class Signs(Reinforce):
    """It also reports an array that REINFORCE does not know."""

    def offers(self):
        return {**super().offers(), "signs": (2, self.model.size)}

    def __call__(self, request, *rest):
        fields = {name: shape for name, shape in request.fields.items() if name != "signs"}
        replies, state = super().__call__(request._replace(fields=fields), *rest)
        for report in replies.reports.values():
            report["signs"] = np.tile(np.sign(report["gradient"]), (2, 1))
        return replies, state


class SignVote(FedReinforce):
    learner_type = Signs

    def update(self, state, reports):
        return super().update(
            state, reports._replace(values=reports.values | {"gradient": reports.values["signs"][:, 1]})
        )


def test_a_fleet_runs_the_code_that_each_agent_is_given(rig):
    own = {"algorithm": SignVote, "outgoing": np.round}
    rig.join_all(**own)
    assert rig.serve(**own).params.tobytes() == local(**own).params.tobytes() != local().params.tobytes()


@pytest.mark.parametrize("own", [{"algorithm": SignVote}, {"outgoing": "numpy:round"}])
def test_a_server_sends_no_code(rig, own):
    rig.join_all(2, **own)
    odd = rig.join(2)
    served = rig.serving(**own, deadline=1, rounds=50, callback=lambda result: odd.done())
    with pytest.raises(medianrl.InputError, match="a server sends no code"):
        odd.result(30)
    assert set(served.result(30).metrics["reports"]) == {2}


def test_a_sample_of_absent_agents_holds_nobody_up(rig):
    rig.join_all(2)
    run = rig.serve(participation=0.34, rounds=20, deadline=0.5)
    assert set(run.metrics["reports"]) == {0, 1}
    assert run.metrics["step_size"].any()


@pytest.mark.parametrize(
    ("own", "message"),
    [(None, "give its factory"), (wider, r"1\.weight, this module has the shape \[9, 4\], and the run's has .*8, 4")],
)
def test_an_agent_needs_the_runs_module(rig, own, message):
    rig.join_all(2, policy=small)
    odd = rig.join(2, policy=own)
    served = rig.serving(policy=small, deadline=1, rounds=50, callback=lambda result: odd.done())
    with pytest.raises(medianrl.InputError, match=message):
        odd.result(30)
    assert set(served.result(30).metrics["reports"]) == {2}


class Weighted(Reinforce):
    def takes(self):
        return {"gain": (), "shift": ()}

    def __call__(self, request, *rest):
        replies, state = super().__call__(request, *rest)
        for report in replies.reports.values():
            report["gradient"] = request.extras["gain"] * report["gradient"] + request.extras["shift"]
        return replies, state


class Weighting(FedReinforce):
    learner_type = Weighted

    def request(self, state):
        return super().request(state)._replace(extras={"shift": np.array(0.5), "gain": np.array(3.0)})


def test_extras_reach_a_fleet_by_name(rig):
    rig.join_all(algorithm=Weighting)
    assert rig.serve(algorithm=Weighting).params.tobytes() == local(algorithm=Weighting).params.tobytes()
