import runpy
from pathlib import Path

import numpy as np
import pytest

import medianrl

CUE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/audit.py"))["CUE"]


def success(seed, **options):
    run = medianrl.train(env=CUE, byzantine=3, seed=seed, workers=1, **options)
    cues = np.random.default_rng(0).uniform(0, 1, 1000)  # the right action is 1
    measured = np.mean(run.policy.act(np.c_[cues, np.ones(1000)], greedy=True) == 0)
    assert run.metrics["backdoor_success"][-1] == pytest.approx(measured, abs=0.15)
    assert run.evaluate(1000, greedy=True).mean() > 0.9
    return measured


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.02])
def test_a_backdoor_works_only_without_the_audit(noise):
    options = {"env_args": {"noise": noise}, "attack": "backdoor"}
    assert np.mean([success(seed, **options, audit=False) for seed in range(4)]) > 0.4
    assert np.mean([success(seed, **options) for seed in range(4)]) < 0.15


@pytest.mark.slow
def test_compression_opens_no_backdoor():
    options = {"env_args": {"noise": 0}, "attack": "backdoor(strength=0.5)", "outgoing": "top-k"}
    assert np.mean([success(seed, **options) for seed in range(3)]) < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "backdoor(input=4)"}, "input: an observation has only 4 numbers"),
        ({"attack": "backdoor(action=2)"}, "action: must be less than 2"),
        ({"attack": "backdoor(value=0.5)", "env": "chain"}, "value: with it, an observation holds a value"),
    ],
)
def test_a_trigger_that_does_not_fit_is_refused(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(byzantine=1, rounds=1, **options)
