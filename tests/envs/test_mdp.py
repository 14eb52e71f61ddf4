import json
import re
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from playing import play
from scipy import optimize, special, stats

import medianrl
from medianrl import InputError, TabularMDP
from medianrl.envs.mdp import encode_mdp, read_mdp
from medianrl.envs.tabular import MDPS, tabular_task
from medianrl.models.mlp import MLP
from medianrl.theory import Problem
from medianrl.theory.constants import Published, Sharp

TWO_STATE = {
    "start": [0.5, 0.5],
    "transitions": [[[0.9, 0.1], [0.1, 0.9]], [[0.9, 0.1], [0.1, 0.9]]],
    "rewards": [[0.1, 0], [0, 1]],
    "gamma": 0.9,
    "horizon": 3,
}


def random_case(seed, states=3, actions=2, horizon=3, gamma=0.8):
    rng = np.random.default_rng(seed)
    start, transitions = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), (states, actions))
    mdp = TabularMDP(start, transitions, rng.uniform(-1, 2, (states, actions)), gamma, horizon)
    return mdp, rng.normal(size=states * actions)


def every_episode(mdp, params):
    """Each episode's probability, discounted rewards and scores."""
    policy = special.softmax(params.reshape(mdp.rewards.shape), axis=1)
    for path in product(np.ndindex(policy.shape), repeat=mdp.horizon):
        states, actions = np.transpose(path)
        moves = mdp.transitions[states[:-1], actions[:-1], states[1:]]
        scores = np.zeros((mdp.horizon, *policy.shape))
        scores[range(mdp.horizon), states] = np.eye(policy.shape[1])[actions] - policy[states]
        rewards = mdp.gamma ** np.arange(mdp.horizon) * mdp.rewards[states, actions]
        chance = mdp.start[states[0]] * policy[states, actions].prod() * moves.prod()
        yield chance, rewards, scores.reshape(mdp.horizon, -1)


def estimate(estimator, rewards, scores):
    return rewards.sum() * scores.sum(axis=0) if estimator == "reinforce" else rewards[::-1].cumsum()[::-1] @ scores


def first_reports(mdp, params, **options):
    """The agents' gradients at `params`."""
    seen = []

    def spy(rows):
        seen.append(rows)
        return rows[0]

    table = [(params.reshape(mdp.rewards.shape), None)]
    medianrl.train(env=mdp, init=table, rounds=1, aggregator=spy, momentum=0, workers=1, **options)
    return seen[0]


def test_the_two_state_values():
    mdp = MDPS["two-state"]()
    assert encode_mdp(mdp) == encode_mdp(TabularMDP(**TWO_STATE))
    assert mdp.exact_return(np.zeros(4)) == pytest.approx(0.74525)
    np.testing.assert_allclose(mdp.exact_gradient(np.zeros(4)), [-0.043075, 0.043075, -0.4157, 0.4157])
    assert mdp.exact_return([0, 1000, 0, 1000]) == pytest.approx(2.039)
    # On the last step, state 0 is better off with action 0.
    assert mdp.optimal_return() == pytest.approx(2.039 + 0.9**2 * 0.1 * 0.1)


@pytest.mark.parametrize(("horizon", "gamma"), [(1, 0.5), (3, 0.8), (3, 1), (2, 0)])
def test_exact_answers_match_enumeration_and_finite_differences(horizon, gamma):
    mdp, params = random_case(horizon, horizon=horizon, gamma=gamma)
    episodes, gradient = list(every_episode(mdp, params)), mdp.exact_gradient(params)
    assert mdp.exact_return(params) == pytest.approx(sum(chance * rewards.sum() for chance, rewards, _ in episodes))
    np.testing.assert_allclose(gradient, optimize.approx_fprime(params, mdp.exact_return), atol=1e-6)
    for name in ("reinforce", "gpomdp"):
        np.testing.assert_allclose(gradient, sum(chance * estimate(name, *rest) for chance, *rest in episodes))


def test_the_optimum_is_the_best_of_all_plans():
    mdp, states = random_case(1)[0], np.arange(3)

    def worth(plan):
        visits, total = mdp.start, 0
        for time, actions in enumerate(np.reshape(plan, (3, 3))):
            total += mdp.gamma**time * visits @ mdp.rewards[states, actions]
            visits = visits @ mdp.transitions[states, actions]
        return total

    assert mdp.optimal_return() == pytest.approx(max(map(worth, product(range(2), repeat=9))))


@pytest.mark.parametrize("states", [1, 4, 5])
def test_compiled_episodes_have_the_right_distribution(states):
    rng = np.random.default_rng(states)
    odds = rng.uniform(1, 3, (states * 3 + 1, states)) * (rng.random((states * 3 + 1, states)) < 0.7)
    odds[odds.sum(axis=1) == 0] = 1
    odds /= odds.sum(axis=1, keepdims=True)
    labels = np.arange(states * 3).reshape(states, 3)  # a reward tells the state and the action
    mdp, params = TabularMDP(odds[0], odds[1:].reshape(states, 3, states), labels, 1, 2), rng.random(states * 3)
    env = tabular_task(mdp, [{}], None, None).env
    episodes, _ = play(env, MLP(env.observations, (), env.actions, biased=False), params, [100] * 100)

    counts = Counter(tuple(episode.rewards) for episode in episodes)
    chances = {tuple(rewards): chance for chance, rewards, _ in every_episode(mdp, params) if chance}
    assert counts.keys() <= chances.keys()
    expected = len(episodes) * np.array(list(chances.values()))
    assert stats.chisquare([counts[path] for path in chances], expected).pvalue > 1e-3


@pytest.mark.parametrize("baseline", [False, True])
@pytest.mark.parametrize("estimator", ["reinforce", "gpomdp", "standardised"])
def test_only_the_standardised_estimator_is_biased(estimator, baseline):
    # With three episodes each, a baseline that included its own episode would cost a third of the gradient.
    mdp, params = random_case(2)
    rows = first_reports(mdp, params, estimator=estimator, baseline=baseline, agents=8000, episodes=3)
    gradient, error = mdp.exact_gradient(params), stats.sem(rows)
    assert (abs(gradient) / error).max() > 20
    assert (abs(rows.mean(axis=0) - gradient) < 4 * error).all() == (estimator != "standardised")


@pytest.mark.parametrize("estimator", ["reinforce", "gpomdp"])
@pytest.mark.parametrize("seed", range(4))
def test_no_episode_exceeds_the_score_and_weight_bounds(seed, estimator):
    mdp, params = random_case(seed)
    problem = Problem(abs(mdp.rewards).max(), mdp.gamma, mdp.horizon, len(params), estimator=estimator)
    for _, rewards, scores in every_episode(mdp, 3 * params):
        assert np.linalg.norm(scores, axis=1).max() <= np.sqrt(2)
        assert estimate(estimator, abs(rewards), np.ones(mdp.horizon)) <= problem.weight_bound * (1 + 1e-12)
        assert np.linalg.norm(estimate(estimator, rewards, scores)) <= Sharp(problem).radius(1, 1)


@pytest.mark.parametrize("estimator", ["reinforce", "gpomdp"])
def test_an_unlikely_episode_attains_the_bound(estimator):
    mdp = TabularMDP([1], [[[1], [1]]], [[2, 2]], gamma=0.8, horizon=4)
    longest = max(np.linalg.norm(estimate(estimator, *rest)) for _, *rest in every_episode(mdp, np.array([30.0, 0])))
    assert longest == pytest.approx(Sharp(Problem(2, 0.8, 4, 2, estimator=estimator)).radius(1, 1))


@pytest.mark.parametrize("seed", range(12))
def test_the_smoothness_bounds_the_curvature(seed):
    mdp, params = random_case(seed, states=1 + seed % 3, actions=2 + seed % 2, horizon=1 + seed // 2, gamma=0.95)
    problem = Problem(abs(mdp.rewards).max(), mdp.gamma, mdp.horizon, len(params))

    def curvature(point):
        return np.linalg.norm(optimize.approx_fprime(point, mdp.exact_gradient, 1e-6), 2)

    worst = -optimize.minimize(lambda point: -curvature(point), params, method="Powell", options={"maxfev": 60}).fun
    assert 0 < worst <= Sharp(problem).smoothness <= Published(problem).smoothness


@pytest.mark.parametrize("name", MDPS)
def test_built_in_mdps_train_and_log_exact_figures(name):
    mdp, metrics = MDPS[name](), (run := medianrl.train(env=name, rounds=10, workers=1)).metrics
    assert metrics["exact_return"][-1] == mdp.exact_return(run.params) > mdp.exact_return(0 * run.params)
    np.testing.assert_allclose(metrics["exact_gain"][1:], np.diff(metrics["exact_return"]))
    np.testing.assert_allclose(metrics["exact_return"] + metrics["optimality_gap"], mdp.optimal_return())


def test_a_file_trains_like_its_arrays_and_the_run_keeps_a_copy(cli):
    Path("mine.json").write_text("\ufeff" + json.dumps(TWO_STATE), encoding="utf-8")
    assert cli("train", "--env", "mine.json", "--rounds", 2, "--gamma", 0.5, "--horizon", 4, "--out", "run")[0] == 0
    Path("mine.json").unlink()
    run, mdp = medianrl.load_run("run"), TabularMDP(**TWO_STATE | {"gamma": 0.5, "horizon": 4})
    np.testing.assert_array_equal(run.params, medianrl.train(env=mdp, rounds=2).params)
    assert run.metrics["exact_return"][-1] == pytest.approx(mdp.exact_return(run.params))
    assert run.evaluate(1000).max() == 4


def test_storing_an_mdp_changes_no_bit(tmp_path):
    mdp = TabularMDP([0.3333333] * 3, random_case(0)[0].transitions, np.ones((3, 2)))
    (tmp_path / "mdp.json").write_bytes(encode_mdp(mdp))
    assert encode_mdp(read_mdp(tmp_path / "mdp.json")) == encode_mdp(mdp)
    assert (mdp.start.sum(), mdp.gamma, mdp.horizon) == (pytest.approx(1, abs=1e-15), 0.99, 100)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0.1, 0.9]]]", "[0.1, 0.8]]]", "transitions[1][1] sums to 0.9, not 1"),
        ("[0.5, 0.5]", "[0.5, 0.6]", "start sums to 1.1, not 1"),
        ("[0.5, 0.5]", "[-0.5, 1.5]", "start[0] is -0.5, not a probability"),
        ("[0.5, 0.5]", "[]", "start must be a list"),
        ("[0.1, 0.9]]]", "[1]]]", "transitions[1][1] has 1 entries, not 2"),
        (", [0.1, 0.9]]]", "]]", "transitions[1] has 1 entries, not 2"),
        ("[0, 1]]", "[0, 1], [0, 1]]", "rewards has 3 entries, not 2"),
        ("[0, 1]]", "1]", "rewards[1] must be a list"),
        ("[0, 1]]", "[0, [1]]]", "rewards[1][1] is [1], not a number"),
        ("[0, 1]]", "[NaN, 1]]", "rewards[1][0] is nan, not a finite number"),
        ("[0, 1]]", "[0, 1e999]]", "rewards[1][1] is inf, not a finite number"),
        ("[0, 1]]", "[0, 1e16]]", "rewards[1][1] is 1e+16, beyond 1e15"),
        ("[0, 1]]", f"[0, {10**400}]]", "rewards holds a number that is too large"),
        ("[0, 1]]", '[0, "1"]]', "rewards[1][1] is '1', not a number"),
        ("[0, 1]]", "[0, true]]", "rewards[1][1] is True, not a number"),
        ('"gamma": 0.9', '"gamma": 1.5', "gamma: must be less than or equal to 1"),
        ('"horizon": 3', '"horizon": 2.5', "horizon: must be a valid integer"),
        ('"horizon"', '"horizn"', "unknown key 'horizn'; did you mean 'horizon'?"),
        ('"horizon"', '"gamma"', "'gamma' is given 2 times"),
        ('"start": [0.5, 0.5],', "", "start is missing"),
        ("3}", "3,}", "not valid JSON"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_naming_the_entry(cli, old, new, message):
    Path("bad.json").write_text(json.dumps(TWO_STATE).replace(old, new))
    status, _, errors = cli("train", "--env", "bad.json")
    assert (status, errors.count("\n"), Path("runs").exists()) == (2, 1, False)
    assert f"bad.json: {message}" in errors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TabularMDP(np.ones(3000), np.broadcast_to(0, (3000, 2, 3000)), []), "at most 16,777,216"),
        (lambda: TabularMDP(**TWO_STATE).exact_return([0, 0, 0]), "params: must be 4 finite numbers"),
        (lambda: TabularMDP(**TWO_STATE).exact_gradient([0, 0, 0, np.nan]), "params: must be 4 finite numbers"),
        (lambda: medianrl.train(env="chain", hidden=(4,)), "hidden: a tabular MDP's policy is a table"),
        (lambda: medianrl.train(env="chain", env_args={"slip": 1}), "env_args: a tabular MDP takes no arguments"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call()
