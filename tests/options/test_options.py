import re

import numpy as np
import pytest

import medianrl
from medianrl.options.schema import Options
from medianrl.storage.options_file import gather_options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": 3}, "unknown option 'agent'; did you mean 'agents'?"),
        ({"env": "cartpole"}, "env: unknown environment 'cartpole'; did you mean 'CartPole-v1'?"),
        ({"aggregator": "median"}, "did you mean"),
        (
            {"aggregator": "geometric_median"},
            "aggregator: unknown name 'geometric_median'; did you mean 'geometric-median'?",
        ),
        ({"aggregator": 3}, "aggregator: must be a name"),
        ({"attack": "signflip", "byzantine": 1}, "did you mean 'sign-flip'?"),
        (
            {"attack": "sign-flip(scal=2)", "byzantine": 1},
            "attack sign-flip: unknown parameter 'scal'; did you mean 'scale'?",
        ),
        ({"attack": "sign-flip(scale=-2)", "byzantine": 1}, "attack sign-flip: scale: must be greater than 0"),
        ({"attack": "sign-flip(2)", "byzantine": 1}, "write parameters as (key=value, ...)"),
        ({"attack": "sign-flip(scale=open('x'))", "byzantine": 1}, "plain values"),
        ({"attack": "gaussian"}, "attack: nobody would use it"),
        ({"estimator": "gpomd"}, "estimator: unknown name 'gpomd'; did you mean 'gpomdp'?"),
        ({"preset": "swing-up"}, "preset: unknown name 'swing-up'; did you mean 'swingup'?"),
        ({"rounds": -1}, "rounds: must be greater than or equal to 1 (got -1)"),
        ({"episodes": 2.5}, "episodes: must be a valid integer"),
        ({"agents": True}, "agents: must be a number"),
        ({"gamma": float("nan")}, "gamma: must be a finite number"),
        ({"hidden": (16, 0)}, "hidden: must be greater than or equal to 1"),
        ({"byzantine": 11}, "byzantine: 11 is more than the 10 agents"),
        ({"quorum": 11}, "quorum: 11 is more than the 10 agents"),
        ({"tolerate": 5}, "tolerate: geometric-median withstands at most 4 liars among 10 agents, not 5"),
        ({"tolerate": 1, "aggregator": "mean"}, "tolerate: mean withstands at most 0"),
        ({"agents": 10**12}, "agents: must be less than or equal to"),
        ({"agents": 10**6, "episodes": 10**6}, "episodes: agents x episodes must be at most"),
        ({"agents": 1000, "hidden": (60_000, 60_000)}, "agents, hidden: 1,000 reports"),
        ({"horizon": 10**7, "hidden": (1000,)}, "horizon, hidden: recording episodes"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)) as refusal:
        medianrl.train(**options, out=tmp_path / "run")
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_keywords_override_the_file_which_overrides_the_preset(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text('preset = "swingup"\nrounds = 7\nepisodes = 5\n')
    options = gather_options(file, {"episodes": 2, "rounds": None})
    assert (options.env, options.rounds, options.episodes) == ("CartPoleSwingUp-v0", 7, 2)


@pytest.mark.parametrize("given", [(8, 4), [8, 4], "8,4", ["8", "4"], ["8,", "4"], "[8, 4]", np.array([8, 4])])
def test_ways_to_write_widths(given):
    assert Options.check({"hidden": given, "seed": np.int64(3)}).hidden == (8, 4)


def test_a_file_saved_on_windows(tmp_path):
    file = tmp_path / "job.toml"
    file.write_bytes(b'\xef\xbb\xbfbyzantine = 2 # caf\xc3\xa9\r\n\r\n[attack]\r\nname = "gaussian"\r\nscale = 3\r\n')
    assert dict(gather_options(file, {})) == dict(Options(byzantine=2, attack="gaussian(scale=3)"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rounds = 3\nenv = CartPole-v1\n", "not valid TOML: .*line 2"),
        ("rounds = 3".encode("utf-16"), "save it as UTF-8"),
        (b"#" * 2_000_000, "longer than"),
        (b"a = " + b"[" * 100_000, "not valid TOML"),
        (None, "cannot be read"),
    ],
    ids=["syntax", "utf-16", "long", "deep", "missing"],
)
def test_bad_files(content, message, tmp_path):
    if content:
        (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"job.toml: .*{message}"):
        medianrl.train(tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"trace": 0.9}, "trace: .* no critic"),
        ({"exploration": 2}, "exploration: .* uniform"),
        ({"env": "chain", "observation_clip": 2}, "observation_clip: .* no real numbers"),
        ({"attackers": "redrawn"}, "attackers: .* byzantine"),
        ({"one_instance": True}, "one_instance: .* compiled"),
        ({"algorithm": "byzpg", "max_kl": 0.1}, "max_kl: is an option of gm-fedreinforce"),
    ],
)
def test_an_option_without_effect_is_refused(options, reason):
    with pytest.raises(medianrl.InputError, match=reason):
        medianrl.train(**options)
    with pytest.raises(medianrl.InputError, match=reason):
        medianrl.sweep(**options, grid={"gamma": [0.5, 0.9]})


@pytest.mark.slow
def test_an_idle_option_may_come_from_a_preset_a_stored_run_or_a_grid(tmp_path):
    medianrl.train(preset="few-episodes", critic=0, rounds=1, out=tmp_path)
    assert medianrl.resume(tmp_path, rounds=2).options.trace == 0.95
    assert not medianrl.train(tmp_path / "options.toml", algorithm="byzpg").options.stand_ins
    assert medianrl.train(preset="plain", algorithm="certified", budget=32).options.algorithm == "certified"
    grid = {"algorithm": ["byzpg", "fedpg-br"], "trace": [0.5]}
    assert medianrl.sweep(refresh=0.5, rounds=1, seeds=1, workers=1, grid=grid).counts()["done"] == 2


@pytest.mark.parametrize("algorithm", ["fedpg-br", "byzpg"])
def test_every_algorithm_takes_the_gamma_of_an_mdp(algorithm):
    assert medianrl.train(env="chain", algorithm=algorithm, rounds=1).options.gamma == 0.95
