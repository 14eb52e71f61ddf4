from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
from gym_envs import TINY, Recording
from gymnasium import spaces
from playing import outputs
from scipy import special

import medianrl
from medianrl.compiled import Box, CompiledEnv, uniform

RNG = np.random.default_rng(0)
LAYERS = [(RNG.normal(size=(3, 5)), RNG.normal(size=5)), (RNG.normal(size=(5, 2)), RNG.normal(size=2))]
SEEN, BOX = spaces.Box(-20, 20, (3,)), spaces.Box(-30, 50, (2,))


def given(observations):
    return np.tanh(observations @ LAYERS[0][0] + LAYERS[0][1]) @ LAYERS[1][0] + LAYERS[1][1]


def first_round(actions=BOX, **options):
    """What the environment saw and got, and the policy that played."""
    log, still = [], {"agents": 1, "rounds": 1, "episodes": 128, "aggregator": lambda rows: 0 * rows[0]}
    run = medianrl.train(env=lambda: Recording(SEEN, actions, log), **TINY | still | options)
    observations, actions, _ = map(np.array, zip(*(step for episode in log for step in episode), strict=True))
    return observations, actions, run.policy


@pytest.mark.parametrize("form", ["pairs", "tensors", "file"])
def test_given_layers_act_as_given(form, tmp_path):
    tensors = {
        f"layer{k}.{kind}": pair[j] for k, pair in enumerate(LAYERS) for j, kind in enumerate(("weight", "bias"))
    }
    safetensors.numpy.save_file(tensors, tmp_path / "mine.safetensors")
    init = {"pairs": LAYERS, "tensors": tensors, "file": tmp_path / "mine.safetensors"}[form]
    observations, actions, policy = first_round(init=init, exploration=1e-6, episodes=8)
    np.testing.assert_allclose(actions, given(observations), atol=1e-4)
    np.testing.assert_allclose(policy.act(observations, greedy=True), given(observations), atol=1e-4)


@pytest.mark.parametrize(("exploration", "deviation"), [(0.3, 0.3), (None, 10)])
def test_exploration_is_in_the_environments_units(exploration, deviation):
    observations, actions, _ = first_round(init=LAYERS, exploration=exploration)
    assert (actions - given(observations)).std() == pytest.approx(deviation, rel=0.1)


def test_exploration_of_a_new_policy():
    _, actions, _ = first_round(exploration=2)
    assert (actions.mean(), actions.std()) == pytest.approx((10, 2), rel=0.1)


@pytest.mark.parametrize("temperature", [None, 4])
def test_a_softmaxs_exploration_is_its_temperature(temperature):
    *_, policy = first_round(spaces.Discrete(2), init=LAYERS, exploration=temperature, episodes=1)
    observation, policy.rng = np.array([1.0, 2, 3]), np.random.default_rng(0)
    expected = special.softmax(given(observation) / (temperature or 1))[1]
    assert policy.act(np.tile(observation, (20_000, 1))).mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_an_earlier_run_goes_on_acting_as_it_did(cli):
    def env():
        return Recording(SEEN, BOX, [])

    earlier = medianrl.train(env=env, hidden=(4,), observation_clip=1, step_size=0.2, **TINY, out="earlier")
    for init in ("earlier", "earlier/policy.safetensors", earlier, earlier.policy):
        np.testing.assert_array_equal(first_round(init=init, episodes=1)[2].params, earlier.params)
    observations, actions, policy = first_round(init="earlier", exploration=1e-6, episodes=8)
    np.testing.assert_allclose(actions, earlier.policy.act(observations, greedy=True), atol=1e-4)
    np.testing.assert_array_equal(policy.scaling, earlier.policy.scaling)


@pytest.mark.slow
def test_resume_needs_no_init_and_sets_the_exploration_once(tmp_path):
    options = TINY | {"env": lambda: Recording(SEEN, BOX, []), "init": LAYERS, "exploration": 0.5, "rounds": 4}
    medianrl.train(**options, out=tmp_path, callback=lambda result: result.round == 2)
    resumed, unbroken = medianrl.resume(tmp_path, env=options["env"], workers=1), medianrl.train(**options)
    assert resumed.policy.model == unbroken.policy.model
    assert resumed.params.tobytes() == unbroken.params.tobytes()


def test_a_table_starts_from_given_logits():
    logits = np.array([[-30.0, 30], [-30, 30]])
    run = medianrl.train(env="two-state", init=[(logits, None)], rounds=1, optimizer="sgd", step_size=1e-9)
    np.testing.assert_allclose(run.params.reshape(2, 2), logits, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": [(weight.T, bias) for weight, bias in LAYERS]}, "transpose PyTorch's"),
        ({"init": [(np.full((3, 2), np.nan), None)]}, "holds a NaN"),
        ({"init": {"0.weight": np.ones((2, 3))}}, "has a tensor '0.weight'; expected layer0.weight"),
        ({"init": np.ones(8)}, "must be a run, a policy, a controller, a model or a list"),
        ({"init": "nowhere"}, "init: nowhere: no such folder"),
        ({"init": LAYERS, "scale_observations": True, "observation_clip": 3}, "keeps the scaling"),
        ({"exploration": 1e-300}, "exploration: must be from"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        first_round(**options)


@pytest.mark.slow
def test_a_policy_of_another_task_is_refused(trained):
    with pytest.raises(medianrl.InputError, match=r"init: the policy does not fit .* observations: it has 4 numbers"):
        first_round(init=trained)


class Sensors(NamedTuple):
    gain: float = 1.0
    offset: float = 0.0
    valve: float = 1.0


def fill(c, noise):
    return 0.2 * uniform(noise, 0) - 0.1, 0.2 + 0.4 * uniform(noise, 1)


def read(state, c):
    return c.gain * state[0] + c.offset, c.gain * state[1] + c.offset


def pump(state, action, c, noise):
    error = state[0] + action[0] / c.valve - state[1]
    return (error, state[1]), -abs(error), False


TANK = CompiledEnv(fill, pump, Box(-np.inf, np.inf), 20, Sensors(), read)


def tank(gain=1.0, offset=0.0, valve=1.0, **options):
    """From the controller: pump = 0.8 x drain - 0.5 x error."""
    weight = valve * np.array([[-0.5], [0.8]]) / gain
    start = {"init": [(weight, -offset * weight.sum(axis=0))], "exploration": 0.05 * valve}
    sensors = {"gain": gain, "offset": offset, "valve": valve}
    return medianrl.train(env=TANK, env_args=sensors, workers=1, **start | options)


@pytest.mark.parametrize(
    "units", [{"gain": 1e4, "offset": 3e5}, {"gain": 1e-5}, {"valve": 1e5}, {"valve": 1e-4}], ids=str
)
def test_a_warm_start_learns_alike_in_any_units(units):
    plain, returns = tank(rounds=40).metrics["return"], tank(rounds=40, **units).metrics["return"]
    np.testing.assert_allclose(returns, plain, rtol=0.02)
    assert returns.min() > 1.1 * returns[0]
    assert returns[-1] > 0.6 * returns[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"step_size": 10, "max_kl": 0.002}, {"optimizer": "shampoo"}, {"scale_observations": False}],
    ids=str,
)
def test_each_step_of_a_warm_start_changes_the_actions_little(options):
    seen = 100 * np.random.default_rng(0).uniform([-0.3, 0.2], [0, 0.6], (500, 2)) + 300
    means = [(seen - 300) @ [[-0.005], [0.008]]]
    tank(100.0, 300.0, rounds=10, callback=lambda result: means.append(result.policy.act(seen, True)), **options)
    shifts = np.sqrt(np.square(np.diff(means, axis=0)).mean(axis=(1, 2))) / 0.05
    assert 0 < shifts.max() < 1.5 * np.sqrt(2 * 0.002)  # a Gaussian's divergence is half its squared shift


def test_a_softmaxs_step_stays_within_max_kl():
    rng, chances = np.random.default_rng(0), []
    seen = rng.uniform(-20, 20, (2000, 3))

    def note(result):
        shift, deviation = result.policy.scaling
        logits = outputs(result.policy.model, result.policy.params, (seen - shift) / deviation)
        chances.append(special.softmax(logits, axis=1))

    options = TINY | {"rounds": 4, "episodes": 50, "schedule": "constant", "step_size": 1, "max_kl": 0.01}
    medianrl.train(env=lambda: Recording(SEEN, spaces.Discrete(2), []), init=LAYERS, callback=note, **options)
    divergences = special.rel_entr(chances[:-1], chances[1:]).sum(axis=2).mean(axis=1)
    assert ((divergences > 0.002) & (divergences < 0.02)).all()
