import csv
import json
from pathlib import Path

import numpy as np
import pytest
from gym_envs import TINY, Recording, reports
from gymnasium import spaces
from scipy import stats

import medianrl
from medianrl.storage.agent_log import AgentLog, AgentRows

# The evidence depends on the recipe, so all of it is given.
RECIPE = {"rounds": 30, "episodes": 16, "hidden": (8,), "step_size": 0.005, "horizon": 100, "workers": 1}


def test_distances_weights_and_reasons(tmp_path):
    seen = []

    def attack(view):
        seen.append(np.vstack([view.honest, 5 * view.own[:1]]))
        return [seen[-1][-1], None, view.own[2, :-1]]

    run = medianrl.train(agents=7, byzantine=3, attack=attack, rounds=2, audit=False, out=tmp_path)
    distance = np.array([np.linalg.norm(rows - medianrl.geometric_median(rows), axis=1) for rows in seen])
    for log in (run.agents, medianrl.load_run(tmp_path).agents):
        np.testing.assert_allclose(log.distance, np.c_[distance, np.full((2, 2), np.nan)], rtol=1e-4)
        np.testing.assert_allclose(log.weight[:, :5], 1 / distance / (1 / distance).sum(axis=1)[:, None], rtol=1e-4)
        np.testing.assert_allclose(np.median(log.returns[:, :5], axis=1), run.metrics["return"], rtol=1e-4)
        assert (log.weight[:, 5:].any(), log.dropped.tolist()) == (False, [[""] * 5 + ["missing", "wrong length"]] * 2)
    last = list(csv.DictReader((tmp_path / "agents.csv").read_text().splitlines()))[-1]
    assert list(last.values()) == ["2", "6", "nan", "nan", "0", "wrong length", ""]


@pytest.mark.slow
@pytest.mark.parametrize("momentum", [0, 0.8, 0.95])
@pytest.mark.parametrize(
    "options", [{}, {"agents": 3}, {"agents": 1}, {"env": "bandit", "hidden": ()}, {"aggregator": "krum"}], ids=str
)
def test_honest_runs_have_no_suspects(options, momentum):
    for seed in range(3):
        solved = {"step_size": 0.03, "rounds": 60} if seed else {}
        assert not medianrl.train(**RECIPE | solved | options, momentum=momentum, seed=seed).agents.suspects()


@pytest.mark.parametrize("momentum", [0, 0.8])
@pytest.mark.parametrize("attack", ["sign-flip", "gaussian", "silent", "non-finite"])
@pytest.mark.parametrize("audit", [False, True])
def test_crude_attackers_are_the_suspects(attack, momentum, audit):
    run = medianrl.train(**RECIPE, audit=audit, byzantine=3, attack=attack, momentum=momentum)
    assert list(run.agents.suspects()) == [7, 8, 9]


@pytest.mark.parametrize("extreme", [0, np.nan, np.inf])
def test_degenerate_rounds_hide_no_suspect(extreme):
    log = AgentLog(5)
    for round in range(40):
        distances = np.float32([1, 0.8, 0.9, 0.01, 30]) if round % 3 else np.full(5, extreme, np.float32)
        log.append(AgentRows(np.column_stack([distances] * 3), {}))
    assert log.suspects() == {4: "30 times the usual distance from the aggregate"}


def beyond_agent_0(view):
    """Puts the median on an honest agent, from a distance."""
    return [2 * view.honest[0] - view.mean] * len(view.own)


def between_two(view):
    return [view.honest[:2].mean(axis=0)] * len(view.own)


def with_absences(view):
    return [None] * 3 + [view.honest[0] * (1 + 1e-3)] * (len(view.own) - 3)


@pytest.mark.parametrize(
    ("agents", "byzantine", "attack"),
    [(10, 4, "mimic"), (11, 5, "mimic"), (10, 4, beyond_agent_0), (10, 4, between_two), (10, 7, with_absences)],
)
@pytest.mark.parametrize("audit", [False, True])
def test_liars_get_no_honest_agent_named(agents, byzantine, attack, audit):
    for seed in range(3):
        run = medianrl.train(**RECIPE, agents=agents, byzantine=byzantine, attack=attack, audit=audit, seed=seed)
        assert min(run.agents.suspects(), default=agents) >= agents - byzantine


@pytest.mark.parametrize("options", [{}, {"critic": 8}, {"attackers": "redrawn"}, {"algorithm": "ensemble"}], ids=str)
def test_unaltered_experience_gives_the_attackers_own_reports(options):
    def attack(view):
        if view.round != 3:
            np.testing.assert_array_equal(view.poisoned(), view.own)
        return view.own

    medianrl.train(**RECIPE | {"rounds": 5}, byzantine=3, attack=attack, **options)


@pytest.mark.parametrize("attackers", ["fixed", "redrawn"])
def test_flipped_rewards_build_up_in_momentum(attackers):
    def attack(view):
        np.testing.assert_allclose(view.poisoned(reward_scale=-1), -view.own, atol=1e-6)
        return view.own

    medianrl.train(**RECIPE | {"rounds": 5}, byzantine=3, attack=attack, attackers=attackers)


def test_the_summary_and_the_picture_name_them(cli):
    _, out, _ = cli("train", "--rounds", 12, "--byzantine", 2, "--attack", "silent", "--out", "run")
    assert "agent 9 looks faulty: dropped in 12 of 12 rounds (missing)" in out
    axes = medianrl.load_run("run").plot_agents().axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()][7:] == ["7", "suspect  8", "suspect  9"]
    assert json.loads(Path("run/run.json").read_text())["dropped"] == {"missing": 24}


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_reward_flip_negates_the_gradient(env):
    honest, _ = reports(env=env)
    flipped, _ = reports(env=env, byzantine=1, attack="reward-flip")
    assert honest[1].any()
    np.testing.assert_allclose(flipped, [honest[0], -honest[1]])


def test_random_action_ignores_the_policy():
    log, eager = [], [(np.zeros((1, 3)), [0, 9, 0])]
    options = TINY | {"agents": 1, "rounds": 1, "episodes": 100, "byzantine": 1, "attack": "random-action"}
    medianrl.train(env=lambda: Recording(spaces.Box(0, 1), spaces.Discrete(3), log), init=eager, **options)
    assert len(log) == 100
    random = [step[1] for episode in log for step in episode]
    assert stats.chisquare(np.bincount(random, minlength=3)).pvalue > 0.01
