import numpy as np
import pytest

import medianrl


def one_round(attack, **options):
    """The rows that reach the rule, beside those of the same round without an attack."""
    seen = []

    def rule(rows):
        seen.append(rows)
        return rows[0]

    for given in (attack, "none"):
        medianrl.train(**{"rounds": 1, "byzantine": 3, "attack": given, "aggregator": rule} | options)
    return seen


@pytest.mark.parametrize(
    ("attack", "scale"), [("sign-flip", 2.5), ("sign-flip(scale=4)", 4), ({"name": "sign-flip", "scale": 1}, 1)]
)
def test_sign_flip(attack, scale):
    attacked, clean = one_round(attack)
    np.testing.assert_array_equal(attacked, np.r_[clean[:7], -scale * clean[7:]])


def test_gaussian():
    attacked, clean = one_round("gaussian", hidden=(32, 32))
    noise = attacked[7:] / np.linalg.norm(clean[:7].mean(axis=0))
    assert noise.std() == pytest.approx(10, rel=0.05)
    assert abs(noise.mean()) < 0.6
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.12


@pytest.mark.slow
@pytest.mark.parametrize(("attack", "dropped"), [("silent", {"missing": 300}), ("non-finite", {"not finite": 225})])
def test_the_median_learns_through_failures(attack, dropped):
    run = medianrl.train(byzantine=3, attack=attack)
    assert run.dropped == dropped
    assert run.metrics["converged"].all()
    assert run.evaluate().mean() >= 490


def test_a_user_attack_sees_everything_and_alters_only_its_own_rows():
    views = []

    def attack(view):
        views.append((view.round, view.honest.copy(), view.own.copy(), view.aggregate(-view.own), view.rng.random()))
        view.honest[:] = view.params[:] = np.nan
        return np.ones_like(view.own).tolist()

    _, attacked, clean = one_round(attack)
    ((round, honest, own, aggregate, _),) = views
    np.testing.assert_array_equal(np.r_[honest, own], clean)
    np.testing.assert_array_equal(attacked, np.r_[honest, np.ones_like(own)])
    np.testing.assert_array_equal(aggregate, -own[0])
    assert round == 1


def test_malformed_rows_meet_admission():
    run = medianrl.train(rounds=2, byzantine=4, attack=lambda view: [view.own[0][:-1], "text", None, view.own[3]])
    assert run.dropped == {"wrong length": 2, "wrong type": 2, "missing": 2}


@pytest.mark.parametrize("attack", [lambda view: view.honest, lambda view: 0.0, lambda view: np.array(1.0)])
def test_the_wrong_number_of_rows_is_an_error(attack):
    with pytest.raises(ValueError, match=r"one row per attacker, shape \(3, 386\)"):
        medianrl.train(rounds=1, byzantine=3, attack=attack)


@pytest.mark.parametrize(("attackers", "ever"), [("fixed", 3), ("redrawn", 10)])
def test_who_attacks(attackers, ever):
    marked = []

    def rule(rows):
        marked.append(rows[:, 0] == 123)
        return rows.mean(axis=0)

    medianrl.train(rounds=30, byzantine=3, attackers=attackers, attack=lambda view: view.own * 0 + 123, aggregator=rule)
    assert (np.sum(marked, axis=1) == 3).all()
    assert np.any(marked, axis=0).sum() == ever


@pytest.mark.parametrize("attack", ["sign-flip", "non-finite", "silent"])
@pytest.mark.parametrize("byzantine", [7, 10])
def test_a_majority_breaks_the_median_but_not_the_program(attack, byzantine):
    run = medianrl.train(rounds=20, byzantine=byzantine, attack=attack)
    assert np.isfinite(run.params).all()
    assert run.evaluate().mean() < 100
