import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from playing import outputs

import medianrl


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 30, "byzantine": 3, "attack": "gaussian", "attackers": "redrawn"},
        {"rounds": 30, "hidden": (), "agents": 7, "episodes": 3},
        {"rounds": 3, "preset": "swingup", "agents": 3, "episodes": 300},
    ],
)
def test_workers_change_no_bit(options):
    one, *others = (medianrl.train(**options, workers=workers) for workers in (1, 2, 5))
    for run in others:
        assert run.params.tobytes() == one.params.tobytes()
        assert run.metrics["return"].tobytes() == one.metrics["return"].tobytes()
        assert run.evaluate(300).tobytes() == one.evaluate(300).tobytes()
    assert not np.array_equal(medianrl.train(**options, seed=1).params, one.params)


@pytest.mark.slow
def test_two_threads_can_train_at_once():
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: medianrl.train(rounds=20).params, range(2))
    np.testing.assert_array_equal(first, second)


def test_metrics_count_real_steps():
    metrics = medianrl.train(rounds=4, agents=3, episodes=200, horizon=3, step_bonus=5).metrics
    assert metrics["round"].tolist() == [1, 2, 3, 4]
    assert metrics["episodes"].tolist() == [200, 400, 600, 800]
    assert metrics["steps"].tolist() == [1800, 3600, 5400, 7200]
    assert metrics["return"].tolist() == [3, 3, 3, 3]
    alone = medianrl.train(rounds=5, agents=1).metrics
    np.testing.assert_allclose(alone["steps"], 32 * alone["return"].cumsum())


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules(schedule, shares):
    run = medianrl.train(
        rounds=3, optimizer="sgd", step_size=0.5, schedule=schedule, hidden=(), aggregator=lambda rows: np.ones(10)
    )
    np.testing.assert_allclose(run.metrics["step_size"], 0.5 * np.array(shares))
    np.testing.assert_allclose(run.params, 0.5 * sum(shares))


@pytest.mark.slow
def test_algorithm_1_steps_along_the_median_and_learns():
    medians = []

    def rule(rows):
        medians.append(medianrl.geometric_median(rows))
        return medians[-1]

    run = medianrl.train(preset="algorithm-1", byzantine=3)
    medianrl.train(preset="algorithm-1", byzantine=3, aggregator=rule)
    np.testing.assert_allclose(run.params, run.options.step_size * np.sum(medians, axis=0))
    assert run.evaluate().mean() > 300


def test_momentum_is_each_agents_weighted_mean_of_its_own_gradients():
    """With the parameters held still, the same gradients can be seen with momentum and without."""

    def reports(**options):
        seen = []
        options |= {"aggregator": lambda rows: seen.append(rows) or 0 * rows[0], "scale_observations": False}
        medianrl.train(rounds=6, **options)
        return np.array(seen)

    fresh, smoothed = reports(momentum=0), reports(momentum=0.8)
    for count in range(1, 7):
        expected = np.average(fresh[:count], 0, 0.8 ** np.arange(count)[::-1])
        np.testing.assert_allclose(smoothed[count - 1], expected, atol=1e-12)
    # An agent that lied in one round reports in the next as if it never had.
    attacked = reports(momentum=0.8, byzantine=3, attackers="redrawn", attack="gaussian")
    assert ((attacked == smoothed).all(axis=2).sum(axis=1) == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["adaptive", "undertow", "erode"])
def test_the_default_withstands_ten_careful_attackers_of_21(attack):
    assert medianrl.train(agents=21, byzantine=10, attack=attack).evaluate().mean() >= 475


def test_a_user_rule_must_return_a_vector():
    with pytest.raises(ValueError, match="must return 386 real numbers"):
        medianrl.train(rounds=1, aggregator=np.mean)


@pytest.mark.slow
def test_swingup_preset_swings_up_under_attack():
    assert medianrl.train(preset="swingup", byzantine=3).evaluate().mean() >= 200


def test_the_policy_balances_gymnasiums_cartpole(trained):
    env = gymnasium.make("CartPole-v1")
    trained.policy.rng = np.random.default_rng(0)
    for greedy in (False, True):
        observation, _ = env.reset(seed=0)
        for _ in range(500):
            observation, _, fallen, _, _ = env.step(trained.policy.act(observation, greedy=greedy))
            assert not fallen


def test_act_matches_numpy(trained):
    observations = np.random.default_rng(0).normal(size=(2500, 5))
    shift, deviation = trained.policy.scaling
    scaled = ((observations[:, :4] - shift) / deviation).clip(-3, 3)
    logits = outputs(trained.policy.model, trained.params, scaled)
    np.testing.assert_array_equal(trained.policy.act(observations[:, :4], greedy=True), logits.argmax(axis=1))

    policy = medianrl.train(preset="swingup", rounds=10, scale_observations=False).policy
    means = outputs(policy.model, policy.params, observations)
    np.testing.assert_allclose(policy.act(observations, greedy=True), means.clip(-1, 1), atol=1e-5)
    space = gymnasium.spaces.Box(-1, 1, (1,))
    assert all(space.contains(policy.act(observation)) for observation in observations[:50])


@pytest.mark.parametrize("observation", [[1, 2, 3], 0.5, [0, 0, 0, np.nan], "text"])
def test_act_refuses_bad_observations(trained, observation):
    with pytest.raises(ValueError, match=r"^observation: "):
        trained.policy.act(observation)


def test_evaluation_is_fresh_and_repeatable():
    run = medianrl.train(rounds=2)
    returns = run.evaluate(200)
    assert returns.shape == (200,)
    np.testing.assert_array_equal(returns[:50], run.evaluate(50))
    assert not np.array_equal(returns, run.evaluate(200, seed=1))
    assert run.evaluate(greedy=True).mean() > returns.mean()


@pytest.mark.slow
def test_memory_and_threads_stay_flat(tmp_path, monkeypatch):
    def peak(**options):
        tracemalloc.start()
        medianrl.train(**{"rounds": 1, "agents": 2, "episodes": 2, "horizon": 5, "workers": 1} | options)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    monkeypatch.chdir(tmp_path)
    threads = threading.active_count()
    for _ in range(20):
        medianrl.train(rounds=1, workers=2)
    assert threading.active_count() == threads
    assert not any(tmp_path.iterdir())

    held = []

    def measure(result):
        if result.round % 500 == 0:
            gc.collect()
            sys._clear_internal_caches()
            held.append(tracemalloc.get_traced_memory()[0])

    peak(rounds=1500, callback=measure)
    assert held[-1] - held[0] < 1000 * 130  # nine metrics of 8 bytes, and 16 bytes for each agent
    assert peak(episodes=300_000) < peak(episodes=30_000) + 1_000_000
