import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from evidence import guarantees
from scipy import stats

import medianrl
from medianrl import InputError
from medianrl.theory.held_out import Panel, lower_bounds


def with_params(run, params):
    return replace(run, policy=medianrl.Policy(run.policy.model, np.array(params, float)))


@pytest.fixture(scope="module")
def bandit():
    """Three arms that pay 0.2, 0.5 and 1, pulled evenly."""
    return with_params(medianrl.train(env="bandit", rounds=1, workers=1), [0, 0, 0])


@pytest.mark.parametrize(("rank", "failure"), [(4, 0.0073), (5, 0.053), (6, 0.129), (7, 0.225)])
def test_each_rank_allows_its_failure_rate(rank, failure):
    assert Panel.of_rank(10, 3, 0.05, rank).failure == pytest.approx(failure, rel=0.01)


@pytest.mark.parametrize(("agents", "faulty"), [(1, 0), (2, 0), (10, 0), (10, 3), (10, 4), (11, 5), (10_001, 2000)])
@pytest.mark.parametrize("delta", [0.5, 0.05, 1e-100])
def test_the_chosen_rank_spends_delta_exactly(agents, faulty, delta):
    panel = Panel.choose(agents, faulty, delta)
    assert faulty < panel.rank <= agents - faulty
    assert stats.binom.sf(panel.rank - faulty - 1, agents - faulty, panel.failure) / delta == pytest.approx(1)


def test_the_verdict_fails_at_delta_when_every_report_is_as_bold_as_allowed():
    panel, rng = Panel.choose(10, 3, 0.05), np.random.default_rng(0)
    honest = rng.random((10_000, 7)) - (1 - panel.failure)  # the truth is 0
    verdicts = np.array([panel.verdict(np.r_[row, [np.inf] * 3]) for row in honest])
    assert (verdicts > 0).mean() == pytest.approx(0.05, abs=0.007)
    for lie in (-np.inf, np.nan):
        assert panel.verdict(np.r_[honest[0], [lie] * 3]) in honest[0]


def test_each_evaluators_bound():
    samples, log = np.array([[0.0, 1, 2, 5]]), math.log(2 / 0.1)
    assert lower_bounds(samples, 6, 0.1, "hoeffding") == pytest.approx(2 - 6 * math.sqrt(math.log(10) / 8))
    expected = 2 - math.sqrt(2 * 14 / 3 * log / 4) - 7 * 6 * log / 9
    assert lower_bounds(samples, 6, 0.1, "maurer-pontil") == pytest.approx(expected)


@pytest.mark.parametrize("inequality", ["hoeffding", "maurer-pontil"])
@pytest.mark.parametrize("chance", [0.5, 0.99])
def test_a_bound_fails_no_more_often_than_it_may(inequality, chance):
    wins = np.arange(201)
    bounds = lower_bounds((np.arange(200) < wins[:, None]).astype(float), 1, 0.1, inequality)
    assert stats.binom.pmf(wins[bounds > chance], 200, chance).sum() <= 0.1


@pytest.mark.parametrize("lie", ["up", "down", "silent"])
def test_certificates_cover_the_truth_closely(lie):
    truth, bounds = guarantees.check_certificates("certify", lie, trials=100)
    assert (bounds <= truth).mean() >= 0.95
    assert bounds.min() > truth - 0.25
    assert len(set(bounds)) > 90


@pytest.mark.parametrize("variant", ["no margin", "mean of reports"])
def test_the_same_check_catches_a_broken_certificate(variant):
    truth, bounds = guarantees.check_certificates(variant, "up", trials=20)
    assert (bounds <= truth).mean() < 0.5


@pytest.mark.slow
def test_trained_cartpole_from_python_and_the_command_line(cli, trained):
    certificate, folder = trained.certify(), trained.options.out
    assert 475 <= certificate.bound < 500
    assert medianrl.certify(folder) == medianrl.certify(trained) == certificate
    assert cli("certify", folder)[:2] == (
        0,
        f"with 95% confidence the mean return is at least {int(certificate.bound)}, even if 4 of the 10 evaluators lie"
        "\nThis assumes that the honest evaluators share one task.\n",
    )
    result = json.loads(cli("certify", folder, "--byzantine", 4, "--lie", "down", "--workers", 1, "--json")[1])
    assert 450 < result["bound"] <= certificate.bound
    assert result["return_range"] == [1, 500]


def test_the_gain_over_another_policy(bandit):
    better, gain = with_params(bandit, [0, 0, 100]), 1 - 1.7 / 3
    assert gain - 0.06 < better.certify(against=bandit).bound <= gain
    assert -gain - 0.06 < bandit.certify(against=better.policy).bound <= -gain
    # Paired episodes of one policy do not differ, which leaves the term for a range of twice the width.
    expected = -7 * 1.6 * math.log(2 / Panel.choose(10, 4, 0.05).failure) / (3 * 999)
    assert bandit.certify(against=bandit).bound == pytest.approx(expected)


@pytest.mark.slow
def test_against_a_folder_of_another_architecture(cli, trained):
    medianrl.train(algorithm="certified", budget=32, out="untrained")
    status, out, _ = cli("certify", trained.options.out, "--against", "untrained", "--episodes", 500)
    assert status == 0
    assert 400 < int(re.search(r"mean gain over the other policy is at least (\d+)", out)[1]) < 480
    medianrl.train(env="chain", rounds=1, out="chain")
    assert "against: the policy does not fit" in cli("certify", "untrained", "--against", "chain")[2]


def test_the_greedy_policy(bandit):
    leaning = with_params(bandit, [0, 0, 0.1])
    assert leaning.certify().bound < 0.6 < 0.99 < leaning.certify(greedy=True).bound < 1
    assert "greedy mean return" in str(leaning.certify(greedy=True))


def test_agents_with_different_tasks_get_a_bound_each():
    run = medianrl.train(agents=3, agent_env_args=[{"force": force} for force in (1, 10, 100)], horizon=60, rounds=1)
    certificate, truths = run.certify(), run.evaluate(20_000).mean(axis=1)
    assert (truths - 4 < certificate.per_agent).all()
    assert (certificate.per_agent <= truths).all()
    assert truths.min() < certificate.bound <= truths.max()
    assert re.search("best honest agent's task.*agent 2: at least", str(certificate), re.DOTALL)


def test_a_gymnasium_task_needs_a_true_range(cli):
    medianrl.train(env="Blackjack-v1", agents=3, episodes=4, rounds=1, workers=1, out="run")
    status, _, errors = cli("certify", "run")
    assert (status, "return_range: this environment's is not known" in errors) == (2, True)
    status, _, errors = cli("certify", "run", "--episodes", 50, "--return-range", 0, 1)
    assert (status, "an honest evaluator saw a return of -1, outside 0 to 1" in errors) == (2, True)
    words = ("--episodes", 200, "--return-range", -1, 1, "--inequality", "hoeffding", "--workers", 1, "--json")
    assert -0.8 < json.loads(cli("certify", "run", *words)[1])["bound"] < -0.4  # random play earns about -0.4


def test_a_bound_is_never_below_the_range_and_a_wider_range_costs(bandit):
    assert bandit.certify(episodes=2).bound == 0.2
    assert bandit.certify(return_range=(-10, 10)).bound < bandit.certify().bound


def test_the_evaluators_follow_the_run(bandit):
    def panel(run, **options):
        certificate = run.certify(**options)
        return certificate.agents, certificate.tolerate

    wary = replace(bandit, options=bandit.options.model_copy(update={"tolerate": 3}))
    assert [panel(bandit), panel(wary), panel(wary, agents=5)] == [(10, 4), (10, 3), (5, 2)]
    assert "lie" not in str(wary.certify(tolerate=0))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bound": 0.99999}, "at least 0.999,"),
        ({"bound": -12.31}, "at least -12.4,"),
        ({"bound": 12345.9}, "at least 12345,"),
        ({"delta": 0.9}, "with 10% confidence"),
        ({"delta": 1e-40}, f"with 99.{'9' * 38}% confidence"),
    ],
)
def test_the_sentence_never_claims_more(bandit, changes, words):
    assert words in str(replace(bandit.certify(), **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerate": 5}, "tolerate: at most 4 of 10"),
        ({"tolerate": 2, "byzantine": 3}, "byzantine: 3 liars"),
        ({"episodes": 1}, "episodes:"),
        ({"episodes": 10_000_000}, "episodes: agents x episodes"),
        ({"delta": 1}, "delta:"),
        ({"return_range": (1, 0)}, "return_range: give the least return first"),
        ({"return_range": (0, 0.9)}, "return_range: an honest evaluator saw a return of 1,"),
        ({"return_range": (-1e308, 1e308)}, "return_range: must lie within"),
        ({"against": 3}, "against: must be a run"),
        ({"against": "nowhere"}, "against: nowhere"),
        ({"episode": 5}, "did you mean 'episodes'"),
    ],
)
def test_bad_options_are_refused(bandit, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        bandit.certify(**options)


def test_a_bare_policy_is_refused(bandit):
    with pytest.raises(InputError, match="must be a run or its folder"):
        medianrl.certify(bandit.policy)
