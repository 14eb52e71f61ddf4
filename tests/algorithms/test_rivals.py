"""FedPG-BR, ByzPG and the ensemble, against their definitions."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from playing import outputs
from scipy import special, stats

import medianrl
from medianrl.aggregators.rule import Context
from medianrl.aggregators.rules import build_rule
from medianrl.algorithms.defence import admit
from medianrl.core.errors import InputError
from medianrl.core.messages import Request
from medianrl.models.ensemble import Ensemble
from medianrl.models.model import Policy
from medianrl.options.schema import Options
from medianrl.training.plan import make_plan

RIVALS = ["fedpg-br", "byzpg", "ensemble"]


class Recorder(gymnasium.Env):
    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space, episodes):
        self.action_space, self.episodes = action_space, episodes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append(steps := [])
        self.steps, self.seen = steps, self.np_random.normal(size=3).astype("f")
        return self.seen, {}

    def step(self, action):
        self.steps.append((self.seen, np.array(action, float), reward := self.np_random.normal()))
        self.seen = self.np_random.normal(size=3).astype("f")
        return self.seen, reward, self.np_random.random() < 0.2, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("actions", [spaces.MultiDiscrete([3, 2]), spaces.Box(-np.inf, np.inf, (2,))])
@pytest.mark.parametrize("per_step", [False, True])
def test_the_servers_correction_matches_finite_differences(actions, per_step):
    episodes, rng = [], np.random.default_rng(0)
    options = {"algorithm": "byzpg", "hidden": (5,), "horizon": 12, "estimator": "reinforce", "gamma": 1}
    options["importance"] = "step" if per_step else "episode"
    with make_plan(Options(env=lambda: Recorder(actions, episodes), **options)) as plan:
        shape = plan.policy.model
        earlier = rng.normal(0, 0.3, shape.size)
        now = earlier + rng.normal(0, 0.05, shape.size)
        request = Request(1, now, plan.policy.scaling, range(130), {})  # two groups
        correction, mean_weight, steps = plan.algorithm.correction(request, earlier)
    episodes = [list(map(np.array, zip(*episode, strict=True))) for episode in episodes[-130:]]

    def log_chance(params, seen, taken):
        out = outputs(shape, params, seen)
        if isinstance(actions, spaces.Box):
            return stats.norm.logpdf(taken, out, np.exp(params[-2:])).sum(axis=1)
        heads = zip(np.hsplit(out, [3]), taken.T.astype(int), strict=True)
        return sum(special.log_softmax(head, 1)[np.arange(len(own)), own] for head, own in heads)

    def score(params, *episode):
        nudges = 1e-6 * np.eye(len(params))
        return np.array([log_chance(params + h, *episode) - log_chance(params - h, *episode) for h in nudges]) / 2e-6

    *whole, _ = map(np.concatenate, zip(*episodes, strict=True))
    scores_now, scores_earlier = score(now, *whole), score(earlier, *whole)
    terms, weights, end = [], [], 0
    for *episode, rewards in episodes:
        own = slice(end, end := end + len(rewards))
        log_ratios = log_chance(earlier, *episode) - log_chance(now, *episode)
        weights.append(np.exp(log_ratios if per_step else [log_ratios.sum()]))
        terms.append(rewards.sum() * (scores_now[:, own] - weights[-1] * scores_earlier[:, own]).sum(axis=1))
    assert mean_weight == pytest.approx(np.concatenate(weights).mean(), abs=1e-5)
    assert steps == sum(len(rewards) for *_, rewards in episodes)
    assert_allclose(correction, np.mean(terms, axis=0), atol=2e-4)


def test_the_correction_estimates_the_exact_change_of_gradient():
    options = Options(env="two-state", algorithm="fedpg-br", estimator="gpomdp", gamma=0.9, importance="episode")
    earlier, now = np.array([0.3, -0.2, 0.1, 0.4]), np.array([0.0, 0.3, -0.6, 0.9])
    with make_plan(options) as plan:
        correction, *_ = plan.algorithm.correction(Request(1, now, plan.policy.scaling, range(400_000), {}), earlier)
        change = plan.task.mdp.exact_gradient(now) - plan.task.mdp.exact_gradient(earlier)
    assert abs(change).max() > 0.05
    assert_allclose(correction, change, atol=0.005)


@pytest.mark.parametrize(("algorithm", "mean_steps"), [("fedpg-br", 5), ("byzpg", 5)])
def test_the_servers_steps_follow_the_published_recursion(algorithm, mean_steps):
    """With g(x) = -x sampled exactly, either correction makes every step an exact gradient step."""
    options = Options(algorithm=algorithm, hidden=(), optimizer="sgd", step_size=0.1, agents=3)
    with make_plan(options) as plan:
        server = plan.algorithm
        server.correction = lambda request, earlier: (earlier - request.params, 1.0, 7)
        counts = []
        for round in range(1, 301):
            state = server.start(np.ones(10), plan.policy.scaling)._replace(round=round)
            report = {"round": round, "gradient": -state.params, "mean_return": 0.0}
            update = server.update(state, admit(dict.fromkeys(range(3), report), server.request(state), 3))
            counts.append(update.figures["server_episodes"] // 4 + 1)
            assert_allclose(update.state.params, 0.9 ** counts[-1])
            assert update.figures["server_steps"] == 7 * (counts[-1] - 1)
    assert np.mean(counts) == pytest.approx(mean_steps, rel=0.15)


@pytest.mark.parametrize(
    ("options", "weight", "per_step", "played", "taken"),
    [
        ({}, 1.006, True, 2, 2),
        ({}, 0.994, True, 2, 2),
        ({}, 1.004, True, 5, 6),
        ({"importance": "episode", "ratio_limit": 0}, 9.0, False, 5, 6),
    ],
)
def test_fedpg_br_ends_a_round_when_the_mean_weight_strays(options, weight, per_step, played, taken):
    """The batch that strays is counted, and no step follows from it. This seed draws six steps."""
    asked = []

    def sample(request, earlier, per_step):
        asked.append(per_step)
        return earlier - request.params, weight if len(asked) > 1 else 1.0, 7

    options = Options(algorithm="fedpg-br", hidden=(), optimizer="sgd", step_size=0.1, agents=3, seed=3, **options)
    with make_plan(options) as plan:
        server = plan.algorithm
        server.learner.correction = lambda request, earlier, per_step, sampler: sample(request, earlier, per_step)
        state = server.start(np.ones(10), plan.policy.scaling)
        report = {"round": 1, "gradient": -state.params, "mean_return": 0.0}
        update = server.update(state, admit(dict.fromkeys(range(3), report), server.request(state), 3))
    assert asked == [per_step] * played
    assert update.figures["server_episodes"] == 4 * played
    assert_allclose(update.state.params, 0.9**taken)


def test_the_filter_follows_its_definition():
    def filtered(values, tolerate, episodes):
        context = Context(np.arange(len(values)), 1, tolerate, episodes=episodes)
        return build_rule("fedpg-filter(sigma=1, delta=0.5)")(np.array(values, float)[:, None], context, {})

    values = [0, 0.1, 0.3, 0.9, 1.9, 30, -1e308]
    # h = 2 sqrt(2 log(28) / 40) = 0.82: 0.1 and 0.3 have a majority near them, and four rows are near either.
    assert filtered(values, 3, 40).vector == pytest.approx([1.3 / 4])
    # Four are too few if only two may lie, so h = 2.
    assert filtered(values, 2, 40).vector == pytest.approx([3.2 / 5])
    scattered = filtered([0, 10, 20], 1, 40)
    assert not scattered.weights.any()
    assert scattered.vector == [0]


def test_a_rivals_server_episodes_are_counted():
    metrics = medianrl.train(algorithm="byzpg", rounds=6, episodes=5).metrics
    assert metrics["server_episodes"][-1] > 0
    assert_array_equal(metrics["episodes"], 5 * metrics["round"] + np.ceil(metrics["server_episodes"] / 10))


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "step_size"), [("fedpg-br", 0.003), ("byzpg", 0.001), ("ensemble", 0.003)])
def test_a_rival_learns_under_attack(algorithm, step_size):
    options = {"agents": 30, "byzantine": 3, "episodes": 8, "rounds": 120, "step_size": step_size, "gamma": 0.99}
    assert medianrl.train(algorithm=algorithm, target_return=400, **options).evaluate(30).mean() > 300


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", RIVALS)
def test_a_rival_resumes_to_the_same_bits(algorithm, tmp_path):
    options = {"algorithm": algorithm, "rounds": 6, "episodes": 4, "byzantine": 2, "attack": "alie", "agents": 15}
    medianrl.train(out=tmp_path / "run", callback=lambda result: result.round == 3, **options)
    whole = medianrl.train(**options, workers=1)
    assert_array_equal(medianrl.resume(tmp_path / "run").params, whole.params)
    assert_array_equal(medianrl.load_policy(tmp_path / "run").params, whole.params)


def test_attackers_reach_only_their_own_groups():
    options = {"algorithm": "ensemble", "agents": 10, "rounds": 3, "aggregator": "mean"}
    clean, attacked = (medianrl.train(**options, byzantine=count).params.reshape(5, -1) for count in (0, 1))
    spoilt = make_plan(Options(**options)).algorithm.members[-1]
    assert [member for member in range(5) if (clean[member] != attacked[member]).any()] == [spoilt]


@pytest.mark.parametrize("env", ["CartPole-v1", "CartPoleSwingUp-v0", "gymnasium:CartPole-v1"])
def test_an_ensemble_votes(env):
    run = medianrl.train(env=env, algorithm="ensemble", rounds=2, episodes=2, horizon=30, step_size=0.1)
    member = run.policy.model.member
    seen = np.random.default_rng(0).normal(size=(50, member.observations.size))
    votes = np.array([Policy(member, params).act(seen, greedy=True) for params in run.params.reshape(5, -1)])
    assert (votes != votes[0]).any()
    # For two choices, and for one real number, the vote is the median.
    assert_allclose(run.policy.act(seen, greedy=True), np.median(votes, axis=0), atol=1e-6)
    assert run.evaluate(5).shape == (5,)


def test_an_ensemble_of_copies_plays_like_one_policy():
    run = medianrl.train(rounds=5)
    copies = Policy(Ensemble.of(run.policy.model, 3), np.tile(run.params, 3), run.policy.scaling)
    assert_array_equal(replace(run, policy=copies).evaluate(200, greedy=True), run.evaluate(200, greedy=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "ensemble", "agents": 4}, "groups: 5 is more than the 4 agents"),
        ({"algorithm": "ensemble", "aggregator": "krum"}, "krum cannot run on 2 agents"),
        ({"algorithm": "ensemble", "quorum": 3}, "quorum: 3 is more than the 2 agents of a group"),
        ({"refresh": 0.5}, "refresh: is an option of byzpg"),
        ({"algorithm": "byzpg", "critic": 8}, "critic: needs the estimator standardised"),
        ({"algorithm": "certified", "estimator": "per-episode"}, "an unbiased estimator"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        medianrl.train(**options)
