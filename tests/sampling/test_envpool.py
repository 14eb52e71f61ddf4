import numpy as np
import pytest
from scipy import stats

import medianrl

SEGMENTS = {"env": "envpool:CartPole-v1", "segment": 50, "rounds": 4, "hidden": (8,), "agents": 4}
EPISODES = {"env": "envpool:Pendulum-v1", "episodes": 20, "rounds": 2, "agents": 3, "horizon": 30}


@pytest.mark.parametrize("horizon", [None, 15])
def test_lengths_and_returns_are_those_of_gymnasium(horizon):
    """CartPole pays 1 a step, so a step that EnvPool adds to reset would show."""
    options = {"rounds": 1, "episodes": 1, "step_size": 1e-9, "horizon": horizon, "workers": 1}
    ours, theirs = (
        medianrl.train(env=f"{kind}:CartPole-v1", **options).evaluate(2000) for kind in ("envpool", "gymnasium")
    )
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 0.01
    assert (ours.min(), horizon or ours.max()) == (theirs.min(), ours.max())


def test_segments_go_on_across_rounds_and_count_every_step():
    options = SEGMENTS | {"env": "envpool:MountainCar-v0", "horizon": 70, "log_info": "elapsed_step"}
    metrics = medianrl.train(**options).metrics
    np.testing.assert_array_equal(metrics["return"], [np.nan, -70, -70, -70])
    assert (metrics["steps"][-1], metrics["episodes"][-1], metrics["info_elapsed_step"][0]) == (800, 2, 25.5)


@pytest.mark.parametrize(
    "options", [SEGMENTS, EPISODES, SEGMENTS | {"participation": 0.5, "byzantine": 1, "attack": "action-flip"}]
)
def test_a_seed_repeats_with_any_number_of_workers(options):
    one, two, other = (medianrl.train(**options, workers=count, seed=seed) for count, seed in [(1, 0), (2, 0), (1, 1)])
    assert one.params.tobytes() == two.params.tobytes() != other.params.tobytes()


def test_a_stored_run_goes_on_and_plays_without_trust(cli):
    assert cli("train", "--env", "envpool:CartPole-v1", "--segment", 20, "--rounds", 2, "--out", "run")[0] == 0
    assert [cli(*words)[0] for words in (["resume", "run", "--rounds", 3], ["evaluate", "run"])] == [0, 0]
    assert "did you mean 'CartPole-v1'" in cli("train", "--env", "envpool:Cartpol-v1")[2]
