"""PPO's server, its optimiser, and budgets of steps."""

import gymnasium
import numpy as np
import pytest
from gym_envs import Counting

import medianrl
from medianrl.algorithms.optimizers import Soap
from medianrl.options.schema import Options
from medianrl.training.loop import start_plan
from medianrl.training.plan import make_plan

SMALL = {"algorithm": "ppo", "agents": 3, "segment": 9, "epochs": 1, "hidden": (8,), "workers": 1}


@pytest.mark.slow
def test_the_default_learns_from_few_steps_among_liars():
    run = medianrl.train(steps_per_agent=10_000, byzantine=3, workers=1, callback=lambda result: result.round == 150)
    assert run.evaluate(greedy=True).mean() >= 490
    assert sorted(run.agents.suspects()) == [7, 8, 9]


@pytest.mark.parametrize(
    ("options", "algorithm"),
    [
        ({}, "gm-fedreinforce"),
        ({"env": "Pendulum-v1"}, "gm-fedreinforce"),
        ({"steps_per_agent": 64}, "ppo"),
        ({"segment": 16, "rounds": 2}, "ppo"),
        ({"env": Counting, "aggregator": "mean", "agents": 2}, "ppo"),
        ({"env": Counting, "episodes": 2}, "gm-fedreinforce"),
        ({"env": Counting, "rounds": 2}, "gm-fedreinforce"),
        ({"env": Counting, "gamma": 0.9}, "gm-fedreinforce"),
        ({"env": Counting, "gamma": 0.9, "steps_per_agent": 64}, "ppo"),
        ({"env": Counting, "preset": "few-episodes", "steps_per_agent": 64}, "gm-fedreinforce"),
    ],
)
def test_which_recipe_is_the_default(options, algorithm):
    assert medianrl.train(**options, workers=1, callback=lambda result: True).options.algorithm == algorithm


def test_the_header_names_the_recipe(cli):
    status, _, errors = cli("train", "--steps-per-agent", 40, "--agents", 3)
    assert status == 0
    assert "CartPole-v1, ppo with geometric-median, audit on, 3 agents; 40 steps per agent" in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 4}, "episodes: is an option of gm-fedreinforce or .*, not of ppo"),
        ({"segment": 101}, "segment: 101 is more than the 100 steps_per_agent"),
        ({"minibatches": 33}, "minibatches: 33 is more than"),
        ({"agents": 2, "audit": True}, "audit: needs at least 3 agents"),
        ({"algorithm": "certified"}, "steps_per_agent: is an option of"),
        ({"algorithm": "ensemble", "audit": True}, "audit: needs the algorithm"),
        ({"segment": 10**6, "steps_per_agent": 10**7, "agents": 10**5}, "GB of memory"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(**{"steps_per_agent": 100} | options)


def test_the_budget_is_spent_exactly_unless_the_rounds_end_first():
    run = medianrl.train(**SMALL, steps_per_agent=40, env=Counting)
    assert (run.stopped, run.metrics["steps"].tolist()) == ("budget", [27, 54, 81, 108, 120])
    assert run.metrics["episodes"].tolist() == [3, 6, 9, 12, 13]
    assert medianrl.train(**SMALL, steps_per_agent=40, rounds=2).stopped == "rounds"


@pytest.mark.parametrize("algorithm", ["gm-fedreinforce", "byzpg", "ensemble"])
def test_whole_episodes_stop_at_the_budget_whatever_liars_claim(algorithm):
    def boast(view):
        return [{"steps": 1e9}] * len(view.own)

    options = {"env": Counting, "episodes": 2, "byzantine": 3, "attack": boast, "schedule": "linear", "workers": 1}
    run = medianrl.train(algorithm=algorithm, steps_per_agent=60, **options)
    assert run.stopped == "budget"
    assert run.metrics["steps"][-2] < 600 <= run.metrics["steps"][-1]
    assert run.metrics["step_size"][-1] < 0.3 * run.metrics["step_size"][0]


def test_no_return_is_claimed_before_an_episode_has_ended():
    run = medianrl.train(**SMALL, env="Pendulum-v1", horizon=20, rounds=3, target_return=-1000)
    assert np.isnan(run.metrics["return"]).tolist() == [True, True, False]
    assert run.stopped == "target"


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
@pytest.mark.parametrize("attack", ["reward-flip", "backdoor"])
def test_a_resumed_run_has_the_same_bits(tmp_path, env, attack):
    options = SMALL | {"env": env, "horizon": 25, "steps_per_agent": 60, "byzantine": 1, "attack": attack}
    medianrl.train(**options, out=tmp_path, callback=lambda result: result.round == 4)
    resumed = medianrl.resume(tmp_path, workers=1)
    assert resumed.params.tobytes() == medianrl.train(**options).params.tobytes()
    assert medianrl.resume(tmp_path, steps_per_agent=90, workers=1).metrics["steps"][-1] == 3 * 90
    assert len(medianrl.resume(tmp_path, rounds=14, workers=1).metrics["round"]) == 14
    with pytest.raises(medianrl.InputError, match="steps_per_agent: the run has taken"):
        medianrl.resume(tmp_path, steps_per_agent=10)


def test_a_failed_segment_counts_once():
    def broken(fails=False):
        return gymnasium.wrappers.TransformReward(Counting(), lambda reward: np.nan if fails else reward)

    run = medianrl.train(**SMALL, env=broken, agent_env_args=[{}, {"fails": True}, {}], rounds=3)
    assert run.dropped == {"failed": 3}
    assert run.agents.dropped[-1, 1] == "failed: a reward is a NaN or an infinity"


@pytest.mark.slow
def test_liars_cannot_spoil_the_critic():
    """Each step pays 1 for ever, though episodes are cut after five. So every state is worth 1 / (1 - gamma)."""
    values, claim = [], -1e300

    def spoil(view):
        values.append(view.params[view.policy.model.size :])
        lies = {"value_mean": claim, "value_variance": abs(claim), "episodes": abs(claim), "divergence": claim}
        return [lies | {"gradient": -100 * row} for row in view.own]

    def honest_targets(request, reports, *rest):
        targets.append(reports[0]["value_mean"])
        return corrupt(request, reports, *rest)

    options = SMALL | {
        "env": lambda: Counting(None),
        "horizon": 5,
        "agents": 5,
        "gamma": 0.8,
        "rounds": 80,
        "schedule": "constant",
        "epochs": 4,
    }
    with make_plan(Options.check(options | {"byzantine": 2, "attack": spoil})) as plan:
        corrupt, targets = plan.adversary.corrupt, []
        plan.adversary.corrupt = honest_targets
        start_plan(plan)
    assert targets[-1] == pytest.approx(5, rel=0.05)
    assert np.isfinite(values[-1]).all()


@pytest.mark.slow
def test_it_finds_the_optimum_of_a_tabular_task():
    run = medianrl.train(env="two-state", steps_per_agent=4000, agents=3, workers=1)
    assert run.metrics["optimality_gap"][-1] < 0.05 * run.metrics["optimality_gap"][0]


def test_soap_is_adam_along_the_gradients_own_axes():
    """Gradients that are diagonal between two rotations must move as Adam's of that diagonal, rotated."""
    rng, soap = np.random.default_rng(0), Soap(((4, 4),))
    (left, _), (right, _) = np.linalg.qr(rng.normal(size=(4, 4))), np.linalg.qr(rng.normal(size=(4, 4)))
    state, mean, square = soap.start(16), 0, 0
    for step in range(1, 45):
        diagonal = np.array([8, 4, 2, 1]) * rng.choice([-1, 1], 4) * rng.uniform(0.9, 1.1, 4)
        move, state = soap.direction((left * diagonal @ right).ravel(), state)
        mean, square = 0.9 * mean + 0.1 * diagonal, 0.99 * square + 0.01 * diagonal**2
        expected = mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.99**step))
        np.testing.assert_allclose(move.reshape(4, 4), left * expected @ right, atol=2e-3)
    whitened = soap.whiten(state, np.float32(left * np.sqrt(square) @ right).reshape(1, 16))
    np.testing.assert_allclose(whitened.reshape(4, 4), left @ right, atol=2e-3)


def test_soap_takes_a_layer_too_wide_to_turn():
    soap = Soap(((5000, 2),))
    move, state = soap.direction(np.ones(10_000), soap.start(10_000))
    assert (move > 0).all()
    assert state["matrices"].size < 3 * 10_000


def test_noise_shrinks_once_however_often_a_run_is_stretched(tmp_path):
    options = SMALL | {"env": "Pendulum-v1", "step_size": 1e-9, "steps_per_agent": 45}
    runs = [medianrl.train(**options, out=tmp_path)]
    runs += [medianrl.resume(tmp_path, steps_per_agent=steps, workers=1) for steps in (90, 180)]
    runs.append(medianrl.train(**options, init=runs[-1]))
    assert [np.exp(run.params[-1]) for run in runs] == pytest.approx([0.85 * 0.3] * 4, rel=0.02)


def test_it_says_when_no_episode_ends(caplog):
    medianrl.train(**SMALL, env=lambda: Counting(None), rounds=8)
    assert "a smaller horizon ends them" in caplog.text


def test_after_a_warm_start_the_critic_learns_first():
    start, seen = medianrl.train(rounds=3).policy, []
    medianrl.train(
        init=start, segment=8, rounds=30, epochs=1, callback=lambda result: seen.append(result.policy.params)
    )
    assert [np.array_equal(params, start.params) for params in seen[:5]] == [True] * 3 + [False] * 2


def test_the_critics_thread_changes_no_bit():
    options = {"env": "Pendulum-v1", "steps_per_agent": 1200, "segment": 400, "byzantine": 3}
    alone, beside = (medianrl.train(**options, workers=workers).params for workers in (1, 2))
    assert alone.tobytes() == beside.tobytes()
