import json
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats

import medianrl


def test_train_then_evaluate(cli):
    Path("job.toml").write_text("rounds = 50\nagents = 5\nbyzantine = 1\n")
    status, out, err = cli(
        "train", "job.toml", "--rounds", 20, "--hidden", 8, 4, "--step-size", 0.05, "--no-baseline", "--json"
    )
    result = json.loads(out)
    same = medianrl.train(rounds=20, agents=5, byzantine=1, hidden=(8, 4), step_size=0.05, baseline=False)
    assert (status, Path(result["out"]).parent) == (0, Path("runs"))
    np.testing.assert_array_equal(medianrl.load_policy(result["out"]).params, same.params)
    assert result["return"] == same.metrics["return"][-1]
    assert sum(line.startswith("round ") for line in err.splitlines()) == 10
    assert "\x1b" not in err

    _, out, _ = cli("evaluate", result["out"], "--episodes", 30, "--greedy", "--json")
    assert json.loads(out)["mean"] == same.evaluate(30, greedy=True).mean()
    assert f"mean return {same.evaluate().mean():.5g} over 100 sampled episodes" in cli("evaluate", result["out"])[1]


@pytest.mark.slow
def test_a_terminal_gets_a_bar(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    _, _, err = cli("train", "--rounds", 3, "--hidden")
    assert "━" in err
    assert "3/3" in err


@pytest.mark.slow
def test_rounds_without_a_step_are_told(cli):
    words = ("train", "--rounds", 2, "--byzantine", 10, "--attack", "silent")
    assert (
        "20 missing\nno step in 2 rounds, because of absences: fewer valid reports than the quorum of 6"
        in cli(*words)[1]
    )
    assert json.loads(cli(*words, "--json")[1])["return"] is None
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give a command"),
        ("trian", "unknown command 'trian'; did you mean 'train'?"),
        ("train --step_size 1", "did you mean '--step-size'?"),
        ("train --rounds", "--rounds: expected one argument"),
        ("train --agents -1", "agents: must be greater than or equal to 1"),
        ("train --agents ten", "agents: must be a valid integer"),
        ("train --byzantine 11", "byzantine: 11 is more than the 10 agents"),
        ("train missing.toml", "missing.toml: cannot be read"),
        ("evaluate", "required: RUN"),
        ("evaluate nowhere", "nowhere: no such folder"),
        ("evaluate nowhere --episodes 0", "episodes: must be greater"),
        ("reproduce --seeds 0", "seeds: must be greater"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, words, message):
    status, out, err = cli(*words.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not any(Path().iterdir())


def test_help(cli, capsys):
    assert "reproduce" in cli("--help")[1]
    with pytest.raises(SystemExit, match="0"):
        cli("train", "--help")
    assert "--step-bonus" in capsys.readouterr().out


@pytest.mark.slow
def test_the_median_holds_where_the_mean_collapses(cli):
    status, out, _ = cli("reproduce", "--env", "CartPole-v1", "--seeds", 4, "--out", "results", "--json")
    result, finals = (
        json.loads(out),
        np.genfromtxt("results/results.csv", None, delimiter=",", names=True, encoding="utf-8"),
    )
    assert (status, len(result["results"]), len(finals)) == (0, 6, 24)
    for row in result["results"]:
        own = finals[(finals["aggregator"] == row["aggregator"]) & (finals["attack"] == row["attack"])]
        assert row["return"] == pytest.approx(stats.trim_mean(own["return_"], 0.25))
        assert row["return"] < 100 if row["aggregator"] == "mean" and row["attack"] != "none" else row["return"] >= 490
    assert {"departure": "policy", "published": "linear softmax", "CartPole-v1": "16-16 tanh, softmax"} in result[
        "departures"
    ]
    assert "| 35 " in Path("results/tables.md").read_text()
    assert imread("results/figure.png").std() > 0
