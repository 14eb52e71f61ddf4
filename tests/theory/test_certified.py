import json
import math
import re
import tracemalloc
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from evidence import guarantees
from scipy import optimize, stats

import medianrl
from medianrl import InputError
from medianrl.attacks.adversary import ATTACKS
from medianrl.envs.cartpole import CARTPOLE
from medianrl.options.schema import Options
from medianrl.theory import Problem, published, safe_step
from medianrl.theory.constants import Sharp
from medianrl.training.plan import make_plan
from medianrl.transport.base import LocalTransport

TWO_STATE = Problem(reward_bound=1, gamma=0.9, horizon=3, dimension=4)
RISING_SUM = 1 + 2 * 0.9 + 3 * 0.9**2


class Coin(gymnasium.Env):
    """One step, on which action 1 pays `prize`."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, seed=None):
        return 0, {}

    def step(self, action):
        return 0, self.prize * (2 * action - 1), True, False, {}


class TwoCoins(Coin):
    action_space = gymnasium.spaces.MultiDiscrete([2, 2])


def certified(**options):
    return medianrl.train(**{"algorithm": "certified", "workers": 1} | options)


def two_state(**options):
    return certified(preset="two-state", **options)


def textbook_epsilon(radius, agents, faulty, delta):
    def with_unlucky(count):
        failure = optimize.brentq(lambda p: stats.binom.sf(count, agents, p) - delta, 0, 1, xtol=1e-18)
        alpha = (faulty + count) / agents
        return (1 - alpha) / math.sqrt(1 - 2 * alpha) * radius(failure)

    return min(with_unlucky(count) for count in range(agents) if faulty + count < agents / 2)


@pytest.fixture(scope="module")
def preset_run():
    return two_state(byzantine=3)


@pytest.mark.slow
def test_the_preset_reaches_its_target_and_keeps_every_promise(preset_run):
    metrics = preset_run.metrics
    assert (len(metrics["round"]), preset_run.options.constants) == (30, "sharp")
    assert metrics["exact_return"][-1] >= 1.6
    assert (metrics["exact_gain"] >= metrics["guaranteed_gain"]).all()
    assert (metrics["gradient_norm"] >= 2 * metrics["epsilon"]).all()
    assert metrics["guaranteed_gain"].min() > 0


def test_the_figure_sets_the_guarantee_under_the_truth(preset_run):
    curves = {line.get_label(): line.get_ydata() for line in preset_run.plot().axes[1].lines}
    assert curves["guaranteed"][0] == curves["exact"][0] == pytest.approx(0.74525)
    assert (curves["guaranteed"][1:] < curves["exact"][1:]).all()
    assert curves["guaranteed"][-1] == pytest.approx(0.74525 + preset_run.metrics["guaranteed_gain"].sum())


@pytest.mark.parametrize(
    ("options", "radius", "smoothness"),
    [
        ({}, lambda p: 2**0.5 * RISING_SUM * (1 + math.sqrt(2 * math.log(1 / p))), RISING_SUM),
        ({"attack": "silent"}, lambda p: 2**0.5 * RISING_SUM * (1 + math.sqrt(2 * math.log(1 / p))), RISING_SUM),
        ({"estimator": "reinforce"}, lambda p: 2**0.5 * 3 * 2.71 * (1 + math.sqrt(2 * math.log(1 / p))), RISING_SUM),
        ({"constants": "published", "horizon": 1}, lambda p: 4 * math.sqrt(8 * math.log(6 / p)), 100 * (72 + 6)),
    ],
)
def test_each_round_follows_the_formulas(options, radius, smoothness):
    points = [np.zeros(4)]
    run = two_state(byzantine=3, rounds=3, callback=lambda result: points.append(result.policy.params), **options)
    metrics, first_batch, spent = run.metrics, 32, 0
    for index, batch in enumerate(metrics["batch"]):
        round, look = index + 1, math.log2(batch / first_batch) + 1
        first_batch, spent = batch, spent + 2 * batch - first_batch
        epsilon = textbook_epsilon(radius, 10, 3, 0.05 / (round * (round + 1) * look * (look + 1))) / math.sqrt(batch)
        norm = metrics["gradient_norm"][index]
        expected = {
            "episodes": spent,
            "epsilon": epsilon,
            "step_size": (1 - epsilon / norm) / smoothness,
            "guaranteed_gain": (norm - epsilon) ** 2 / (2 * smoothness),
            "gradient_bound": norm + epsilon,
        }
        assert {name: metrics[name][index] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert math.dist(points[index], points[round]) == pytest.approx(metrics["step_size"][index] * norm)


def test_the_looks_share_out_delta():
    rounds, looks = np.mgrid[1:1000, 1:1000]
    assert 0.0498 < safe_step.look_share(0.05, rounds, looks).sum() < 0.05


def test_each_look_plays_fresh_episodes(monkeypatch):
    asked, ask = [], LocalTransport.ask

    def spy(transport, request, *rest):
        asked.append((request.round, request.episodes))
        return ask(transport, request, *rest)

    monkeypatch.setattr(LocalTransport, "ask", spy)
    two_state(episodes=1, budget=15)
    assert asked == [(1, range(1)), (1, range(1, 3)), (1, range(3, 7)), (1, range(7, 15))]


@pytest.mark.parametrize("seed", range(5))
def test_epsilon_holds_at_any_point_given_its_residual(seed):
    rng, finite = np.random.default_rng(seed), 0
    for _ in range(200):
        bad, absent = np.sort(rng.integers(0, 5, 2))[::-1]
        good = stats.uniform_direction(2).rvs(10 - bad, random_state=rng)  # within 1 of the truth, which is 0
        good[:, 0] = abs(good[:, 0])
        rows = np.vstack([good, np.tile([rng.choice([1.2, 3, 1e300]), 0], (bad - absent, 1))])
        point, near = medianrl.geometric_median(rows) + rng.choice([0, 0.1, 1]) * rng.normal(size=2), rng.choice([0, 1])
        epsilon = near + safe_step.widening(bad, 10, safe_step.residual(rows, point, near))
        assert np.linalg.norm(point) <= epsilon * (1 + 1e-9)
        finite += epsilon < math.inf
    assert finite > 100


def test_liars_can_attain_the_widening():
    lean = 4 / 6
    rows = np.array([[math.sqrt(1 - lean**2), side * lean] for side in (1, -1)] * 3 + [[1e6, 0]] * 4)
    assert np.linalg.norm(medianrl.geometric_median(rows)) == pytest.approx(safe_step.widening(4, 10))


def test_the_residual_is_the_least_subgradient():
    rows = np.array([[0.0, 0], [3, 0], [0, 1e308], [5, 0]])
    assert safe_step.residual(rows, np.zeros(2)) == pytest.approx(math.hypot(2, 1) - 1)
    assert safe_step.residual(rows, medianrl.geometric_median(rows)) < 1e-6
    assert safe_step.median_error(Sharp(TWO_STATE), 10, 4, 0.05, 100, residual=2) == math.inf


@pytest.mark.slow
def test_liars_huddled_on_the_median_do_not_inflate_epsilon():
    def huddle(view):
        return medianrl.geometric_median(view.honest) * (1 + 2e-16 * view.rng.normal(size=view.own.shape))

    huddled, calm = (two_state(tolerate=4, byzantine=4, attack=attack, rounds=8) for attack in (huddle, "none"))
    np.testing.assert_allclose(huddled.metrics["epsilon"], calm.metrics["epsilon"], rtol=1e-4)


def test_the_published_functions():
    problem = replace(TWO_STATE, estimator="reinforce")
    weight_bound, smoothness = 3 * (1 - 0.9**3) / 0.1, 1 / 0.1**2 * (2 * 0.9 * 2**2 / 0.1 + 4 + 2)
    epsilon = 0.6 / math.sqrt(0.2) * 2 * 2 * weight_bound * math.sqrt(2 * 4 * math.log(6 / 0.01)) / math.sqrt(1e6)
    assert published.epsilon(0.4, 0.01, 1e6, problem) == pytest.approx(epsilon)
    assert published.step_size(0.4, 0.01, 1e6, 0.6, problem) == pytest.approx((1 - epsilon / 0.6) / smoothness)
    assert published.gain(0.4, 0.01, 1e6, 0.6, problem) == pytest.approx((0.6 - epsilon) ** 2 / (2 * smoothness))

    least = published.least_episodes(0.4, 0.01, 0.6, problem)
    assert published.epsilon(0.4, 0.01, least, problem) <= 0.6 < published.epsilon(0.4, 0.01, least - 1, problem)
    assert published.step_size(0.4, 0.01, least - 1, 0.6, problem) == 0
    assert published.gain(0.4, 0.01, least - 1, 0.6, problem) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: published.epsilon(0.5, 0.05, 10, TWO_STATE), "alpha must be"),
        (lambda: published.epsilon(0.4, 1, 10, TWO_STATE), "delta between"),
        (lambda: published.least_episodes(0.4, 0.05, 0, TWO_STATE), "norm:"),
        (lambda: published.gain(0.4, 0.05, 10, 1, replace(TWO_STATE, gamma=1)), "gamma: the published"),
        (lambda: replace(TWO_STATE, gamma=1.1), "gamma: must be"),
        (lambda: replace(TWO_STATE, reward_bound=math.nan), "reward_bound:"),
        (lambda: replace(TWO_STATE, estimator="standardised"), "estimator:"),
    ],
)
def test_the_published_functions_refuse_nonsense(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("attack", ATTACKS)
def test_no_step_gains_less_than_its_guarantee(attack):
    result = guarantees.check_steps("certified", attack, runs=2)
    assert (result.steps, result.violating_runs) == (6, 0)


@pytest.mark.parametrize("variant", ["epsilon = 0", "mean"])
def test_the_same_check_catches_a_broken_server(variant):
    assert guarantees.check_steps(variant, "gaussian", runs=10).violating_runs >= 3
    # This attack calls the broken rule too, and keeps the mean from stepping.
    assert guarantees.check_steps(variant, "adaptive", runs=1).steps == (0 if variant == "mean" else 3)


@pytest.mark.parametrize(("byzantine", "attack"), [(4, "silent"), (10, "sign-flip(scale=1e300)")])
def test_no_step_when_too_many_are_plainly_faulty(byzantine, attack):
    run = two_state(rounds=2, byzantine=byzantine, attack=attack)
    assert not run.params.any()
    assert run.metrics["guaranteed_gain"].tolist() == [0, 0]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_batch():
    def peak(episodes):
        tracemalloc.start()
        try:
            assert certified(env="bandit", rounds=1, episodes=episodes).metrics["batch"][0] == episodes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2_000_000) < 1.2 * peak(200_000)


@pytest.mark.slow
def test_a_run_stops_at_its_budget_and_goes_on_with_a_larger_one(cli, preset_run):
    status, out, _ = cli("train", "--preset", "two-state", "--byzantine", 3, "--budget", 140_000, "--out", "run")
    run = medianrl.load_run("run")
    assert (status, run.stopped, run.metrics["episodes"][-1]) == (0, "budget", 131_040)
    assert "3.3e+04" in out
    assert "with 95% confidence, if at most 3 agents are faulty" in out
    gain, bound = (float(re.search(rf"{words} ([\d.]+)", out)[1]) for words in ("by at least", "was at most"))
    assert 0.99 <= gain / run.metrics["guaranteed_gain"].sum() <= 1 <= bound / run.metrics["gradient_bound"][-1] <= 1.01
    assert medianrl.resume("run").stopped == "budget"

    resumed = medianrl.resume("run", budget=10**7, rounds=6)
    for name in ("epsilon", "exact_return", "episodes"):  # delta is not spent twice
        np.testing.assert_array_equal(resumed.metrics[name], preset_run.metrics[name][:6])


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--budget 100", "--rounds 1 --byzantine 10 --attack silent --budget 32"])
def test_a_run_without_a_step_says_so_and_shows_why(cli, words):
    out = cli("train", "--preset", "two-state", "--out", "run", *words.split())[1]
    assert "no step could be certified" in out
    assert not re.search(r"\b(nan|inf|at least)\b", out)
    run = medianrl.load_run("run")
    norm, needed = run.plot().axes[1].lines
    np.testing.assert_array_equal(norm.get_ydata(), run.metrics["gradient_norm"])
    np.testing.assert_array_equal(needed.get_ydata(), 2 * run.metrics["epsilon"])


def test_the_allowance_holds_when_the_absent_are_picked_by_their_luck():
    """A deadline may remove 3 lucky reports of 10, so all 10 count towards the unlucky ones."""
    bad, failure = safe_step._allowance(Sharp(TWO_STATE), 10, 3, 0.05)
    unlucky = np.random.default_rng(0).binomial(10, failure, 200_000)
    assert (3 + unlucky > bad).mean() == pytest.approx(0.05, abs=0.002)


@pytest.mark.slow
def test_a_round_that_the_budget_cut_short_keeps_its_share_of_delta(tmp_path):
    stopped = two_state(budget=20_000, out=tmp_path)
    assert (stopped.stopped, stopped.metrics["batch"].tolist(), stopped.params.any()) == ("budget", [8192], False)
    assert 16_384 < stopped.metrics["episodes_needed"][0] < 32_768

    metrics = medianrl.resume(tmp_path, budget=10**6, rounds=2).metrics
    share = safe_step.look_share(0.05, round=2, look=int(math.log2(metrics["batch"][1] / 8192)))
    epsilon = safe_step.median_error(Sharp(TWO_STATE), 10, 3, share, metrics["batch"][1])
    assert metrics["epsilon"][1] == pytest.approx(epsilon, rel=1e-4)
    assert metrics["guaranteed_gain"][1] > 0


def test_cartpole_runs_and_says_what_a_step_would_cost(cli):
    status, out, _ = cli("train", "--algorithm", "certified", "--budget", 1000, "--out", "run", "--json")
    result = json.loads(out)
    assert (status, result["stopped"], result["step_size"]) == (0, "budget", 0)
    assert 1e8 < result["episodes_needed"] < 1e10
    assert result["gradient_bound"] == result["gradient_norm"] + result["epsilon"]
    assert medianrl.load_policy("run").model.clip == 1


@pytest.mark.parametrize(
    ("options", "square"),
    [({}, 4 + 1), ({"observation_clip": 3}, 4 * 9 + 1), ({"env": "Blackjack-v1", "reward_bound": 2}, 3 + 1)],
)
def test_the_feature_bound_counts_numbers_categories_and_the_bias(options, square):
    with make_plan(Options(algorithm="certified", **options)) as plan:
        assert plan.algorithm.constants.problem.feature_bound**2 == pytest.approx(square)


def test_gradients_see_the_clipped_observations():
    seen = []

    def spy(view):
        seen.append(view.honest)
        return view.own

    certified(observation_clip=1e-6, horizon=1, episodes=1, budget=1, byzantine=1, attack=spy)
    np.testing.assert_allclose(abs(seen[0]), [[0.5e-6] * 8 + [0.5] * 2] * 9, rtol=1e-5)


def test_a_gymnasium_task_with_a_reward_bound_takes_steps():
    run = certified(env=Coin, reward_bound=1, horizon=1, agents=3, byzantine=1, episodes=1024, rounds=1)
    logits = run.params
    assert math.tanh((logits[1] - logits[0]) / 2) >= run.metrics["guaranteed_gain"][0] > 0
    with pytest.raises(InputError, match="reward_bound: is 1, but a reward of size 2"):
        certified(env=Coin, env_args={"prize": 2}, reward_bound=1)


@pytest.mark.parametrize(
    ("options", "assumption"),
    [
        ({"hidden": (8,)}, "without hidden layers"),
        ({"env": "CartPoleSwingUp-v0"}, "Gaussian"),
        ({"env": Coin}, "known reward bounds"),
        ({"env": replace(CARTPOLE, rewards=None)}, "known reward bounds"),
        ({"env": TwoCoins, "reward_bound": 1}, "a single choice"),
        ({"agents": 2, "agent_env_args": [{"gravity": 9}, {"gravity": 10}]}, "share one task"),
        ({"estimator": "standardised"}, "unbiased"),
        ({"baseline": True}, "no baseline"),
        ({"momentum": 0.5}, "no momentum"),
        ({"step_bonus": 1}, "no step_bonus"),
        ({"scale_observations": True}, "fixed scaling"),
        ({"aggregator": "mean", "tolerate": 0}, "geometric median"),
        ({"aggregator": "coordinate-median"}, "geometric median"),
        ({"pre_aggregation": ["nearest-neighbour-mixing"]}, "geometric median"),
        ({"constants": "published", "gamma": 1}, "gamma below 1"),
    ],
)
def test_a_failed_assumption_is_named(tmp_path, options, assumption):
    with pytest.raises(InputError, match=f"{assumption}.*medianrl certify"):
        certified(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerate": 5}, "tolerate:"),
        ({"quorum": 6}, "quorum:"),
        ({"budget": 31}, "budget: 31 is less than the first batch"),
        ({"delta": 0}, "delta:"),
        ({"step_size": 0.1}, "step_size: is an option of"),
        ({"algorithm": "gm-fedreinforce", "delta": 0.1}, "delta: is an option of"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        two_state(**options)
