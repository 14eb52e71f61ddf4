"""Users' algorithms, optimisers and steps, and what a rule may ask of the server."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import medianrl
from medianrl import plugins
from medianrl.aggregators.fltrust import FLTrust
from medianrl.aggregators.rule import Context
from medianrl.envs.tabular import MDPS
from medianrl.plugins import FedReinforce, Reinforce

SMALL = {"episodes": 4, "rounds": 5, "workers": 1}
PPO = {"algorithm": "ppo", "segment": 16, "epochs": 2, "hidden": (8,), "rounds": 5, "workers": 1}


class Louder(Reinforce):
    gain: float = 1.0

    def weigh(self, episodes):
        return self.gain * episodes.weights


class Scaled(FedReinforce):
    learner_type = Louder
    factor: float = 1.0

    def follow(self, state, aggregate):
        return self.step(state, self.factor * aggregate.vector)


def test_an_algorithm_and_its_learner_take_their_own_options():
    options = SMALL | {"optimizer": "sgd", "aggregator": "mean", "episodes": 130, "horizon": 30}
    run = medianrl.train(algorithm=partial(Scaled, gain=2, factor=4), step_size=2**-10, **options)
    assert_array_equal(run.params, medianrl.train(step_size=2**-7, **options).params)


def following(base, follow):
    return type("Mine", (base,), {"follow": follow})


def test_a_subclass_of_ppo_is_followed():
    backwards = following(plugins.PPO, lambda self, state, aggregate: self.step(state, -aggregate.vector))
    options = PPO | {"optimizer": "sgd", "aggregator": "mean"}
    run, expected = (
        medianrl.train(**options | {"algorithm": backwards}),
        medianrl.train(**options | {"optimizer": np.negative}),
    )
    assert_array_equal(run.params, expected.params)


@pytest.mark.parametrize(("base", "options"), [(FedReinforce, SMALL), (plugins.PPO, PPO)])
@pytest.mark.parametrize(
    ("follow", "message"),
    [
        (lambda self, state, aggregate: None, r"must return \(state, step size\)"),
        (lambda self, state, aggregate: state, "must return"),
        (lambda self, state, aggregate: (state.params, 0.1), "must return"),
        (lambda self, state, aggregate: (state._replace(params=state.params[1:]), 0.1), "numbers in state.params"),
        (lambda self, state, aggregate: self.step(state, aggregate.vector[1:]), "step needs a gradient of shape"),
        (lambda self, state, aggregate: self.step(state, 1.0), "step needs a gradient of shape"),
    ],
)
def test_a_wrong_follow_is_named(base, options, follow, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(**options | {"algorithm": following(base, follow)})


def averaging(self, state, aggregate):
    """Adam has a `mean` and `steps` too."""
    mean, steps = 0.5 * state.own.get("mean", 0) + aggregate.vector, state.own.get("steps", 0) + 1
    return self.step(state._replace(own={"mean": mean, "steps": steps}), mean)


def test_a_subclass_keeps_its_own_state_across_a_resume(tmp_path):
    def halving(rows, context, state):
        mean = 0.5 * state.get("mean", 0) + np.median(rows, axis=0)
        return mean, None, {"mean": mean}

    options, own = SMALL | {"optimizer": "adam"}, {"algorithm": following(FedReinforce, averaging)}
    medianrl.train(**options | own, aggregator="coordinate-median", out=tmp_path, callback=lambda done: done.round == 3)
    assert_allclose(
        medianrl.resume(tmp_path, **own).params, medianrl.train(**options, aggregator=halving).params, atol=1e-6
    )


@pytest.mark.parametrize(
    ("base", "parts", "message"),
    [
        (FedReinforce, {"folow": averaging}, "nothing calls folow; did you mean 'follow'"),
        (FedReinforce, {"learner_type": type("Own", (Reinforce,), {"weight": id})}, "did you mean 'weigh'"),
        (FedReinforce, {"learner": Louder}, "as learner_type"),
        (FedReinforce, {"learner_type": dict}, "must be a subclass of a learner"),
        (plugins.PPO, {"learner_type": Louder}, "needs a learner like PPOLearner"),
        (FedReinforce, {"with_defaults": lambda options, task: None}, "must return the options"),
        (FedReinforce, {"with_defaults": lambda options, task: options.with_defaults(stepsize=1)}, "'step_size'"),
        (FedReinforce, {"follow": lambda _, state, __: (state._replace(own={"w": None}), 0)}, "'w' holds NoneType"),
    ],
)
def test_a_wrong_part_is_named(base, parts, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(algorithm=type("Mine", (base,), parts), rounds=1, workers=1)


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "decbyzpg", "refresh": 0.01, "scale_observations": False},
        {"algorithm": "ensemble", "groups": 2, "scale_observations": True, "target_return": 500},
        {"stand_ins": True},
        PPO | {"stand_ins": True, "episodes": None},
    ],
)
def test_fltrust_goes_with_other_methods(options):
    run = medianrl.train(**SMALL | options, aggregator="fltrust")
    assert run.metrics["step_size"][1:].all()
    assert run.policy.scaling[0].all() == options.get("scale_observations", True)


def test_a_stored_run_imports_its_algorithm_only_to_go_on(cli, tmp_path):
    (tmp_path / "stored_algorithm.py").write_text(
        "from medianrl.plugins import FedReinforce\nclass Mine(FedReinforce):\n    size: int = 1\n"
    )
    assert cli("train", "--algorithm", "stored_algorithm:Mine(size=2)", "--rounds", 2, "--out", "run")[0] == 0
    assert cli("resume", "run", "--rounds", 3)[0] == 0
    options = tmp_path / "run" / "options.toml"
    options.write_text(options.read_text().replace("stored_algorithm:Mine(size=2)", "antigravity:fly"))
    assert medianrl.load_run("run").plot().axes
    assert "--trust" in cli("resume", "run", "--rounds", 4)[2]


def heavy_ball(gradient, state, kept=0.5):
    move = kept * state.get("move", 0) + gradient
    return move, {"move": move}


def smoothed(rows, context, state):
    rows = (state.get("rows", rows) + rows) / 2
    return rows, {"rows": rows}


def test_an_optimiser_is_a_function():
    run = medianrl.train(optimizer=partial(heavy_ball, kept=0), **SMALL)
    assert_array_equal(run.params, medianrl.train(optimizer="sgd", **SMALL).params)


def test_a_step_may_leave_out_rows():
    counts = []

    def rule(rows, context, state):
        counts.append((len(rows), context.tolerate))
        return rows[0], np.eye(len(rows))[0], state

    medianrl.train(pre_aggregation=[np.negative, lambda rows: rows[:4]], aggregator=rule, **SMALL)
    assert set(counts) == {(4, 1)}


@pytest.mark.parametrize("base", [SMALL, PPO])
def test_their_states_are_resumed(tmp_path, base):
    own = {"optimizer": heavy_ball, "pre_aggregation": [smoothed, smoothed]}
    options = base | own | {"aggregator": "fltrust", "byzantine": 2, "attack": "alie", "secret_coins": True}
    medianrl.train(**options, out=tmp_path, callback=lambda result: result.round == 3)
    resumed, whole = medianrl.resume(tmp_path, **own), medianrl.train(**options)
    assert resumed.params.tobytes() == whole.params.tobytes()
    assert_array_equal(resumed.metrics["steps"], whole.metrics["steps"])


def test_the_root_gradient_is_the_policys_and_is_played_once_a_look():
    mdp, errors = MDPS["two-state"](), []

    def rule(rows, context, state):
        errors.append(abs(context.gradient(40_000) - mdp.exact_gradient(context.policy.params)).max())
        return np.array([1.0, -1, 0, 2]), None, state

    options = SMALL | {"env": "two-state", "estimator": "gpomdp", "momentum": 0, "rounds": 2, "step_size": 0.5}
    run = medianrl.train(aggregator=rule, byzantine=3, attack="adaptive", **options)
    assert (len(errors) > 50, max(errors) < 0.02) == (True, True)
    assert run.metrics["server_episodes"].tolist() == [40_000, 80_000]
    assert run.metrics["episodes"].tolist() == [4004, 8008]


@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize("coin", [lambda context: context.rng.random(386), lambda context: context.gradient()])
def test_secret_coins(secret, coin):
    tossed = []

    def rule(rows, context, state):
        tossed.append(coin(context))
        return rows[0], None, state

    def attack(view):
        view.outcome(view.own)
        return view.own

    run = medianrl.train(aggregator=rule, byzantine=1, attack=attack, secret_coins=secret, **SMALL | {"rounds": 1})
    assert np.array_equal(*tossed) != secret
    assert run.metrics.get("server_episodes", [4]) == [4]


def test_fltrust_follows_its_formula():
    class Root:
        def gradient(self, episodes):
            return np.array([2.0, 0])

    rows = np.array([[5.0, 0], [3e300, 4e300], [-1, 1], [0, 0]])
    result = FLTrust()(rows, Context(np.arange(4), 1, 3, root=Root()), {})
    assert_allclose(result.weights, np.array([1, 0.6, 0, 0]) / 1.6)
    assert_allclose(result.vector, 2 * (np.array([1, 0]) + 0.6 * np.array([0.6, 0.8])) / 1.6)


def test_a_majority_can_neither_bend_the_scaling_nor_stop_the_run():
    def liar(view):
        return [{"gradient": -row, "observation_mean": np.full(4, 1e9), "mean_return": 1e9} for row in view.own]

    run = medianrl.train(aggregator="fltrust", byzantine=6, attack=liar, target_return=190, horizon=200, episodes=16)
    assert run.evaluate().mean() > 150
    assert medianrl.train(aggregator="fltrust", byzantine=9, attack="silent", **SMALL).metrics["step_size"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": partial(Scaled, factr=1)}, "did you mean 'factor'"),
        ({"algorithm": partial(Scaled, gain="loud")}, "gain: must be a valid number"),
        ({"algorithm": Louder}, "must be a subclass"),
        ({"algorithm": partial(type("Mine", (FedReinforce,), {"size": 1}), size=2)}, "size needs a type"),
        ({"optimizer": lambda gradient: (gradient, {})}, "386 real numbers, not a tuple"),
        ({"optimizer": lambda gradient, state: gradient}, r"must return \(move, state\)"),
        ({"pre_aggregation": lambda rows: rows[0]}, "must return 10 x 386 real numbers"),
        ({"aggregator": lambda rows, context, state: context.gradient(0)}, "episodes must be from 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(**SMALL | options)


def test_a_rule_gets_new_coins_in_each_look():
    coins = []

    def rule(rows, context, state):
        coins.append(context.rng.random())
        return rows.mean(axis=0), None, state

    medianrl.train(**PPO, aggregator=rule)
    assert len(set(coins)) == len(coins) > 10


class Misspelt:
    def alter_rewards(self, rewards, play):
        return rewards

    def alter_observation(self, observations, play):
        return observations


class Short:
    def alter_rewards(self, rewards):
        return rewards


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": lambda rows, f: rows[0]}, r"must take \(rows\) or \(rows, context, state\)"),
        ({"pre_aggregation": lambda rows, f: rows}, r"must take \(rows\) or"),
        ({"outgoing": lambda gradient, state: gradient}, r"\(gradient, sender, state\)"),
        ({"optimizer": lambda gradient, context, state: gradient}, r"\(gradient, state\)"),
        ({"attack": lambda honest, own, f: own}, r"must take \(view\)"),
        ({"attack": Short}, r"must take \(rewards, play\)"),
        ({"attack": Misspelt}, "did you mean 'alter_observations'"),
        ({"aggregator": lambda rows: None}, "not None"),
        ({"aggregator": "ideas.middle"}, "with a colon"),
        ({"aggregator": "decbyzpg"}, "is an algorithm"),
        ({"algorithm": "fltrust"}, "is an aggregator"),
    ],
)
def test_usual_mistakes_are_named(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(**SMALL, byzantine=1, **options)


@pytest.mark.slow
def test_a_sweep_does_not_score_a_piece_that_only_gives_nan():
    pieces = {"aggregator": lambda rows: rows[0] * np.nan} | dict.fromkeys(
        ["optimizer", "outgoing"], lambda own: own * np.nan
    )
    methods = [{"label": "sound"}, *({"label": name, name: piece} for name, piece in pieces.items())]
    sound, *broken = medianrl.sweep(seeds=1, **SMALL, grid={"method": methods}).results()
    assert [row["status"] for row in (sound, *broken)] == ["done", "failed", "failed", "failed"]
    assert all("returned a NaN" in row["cause"] for row in broken)
