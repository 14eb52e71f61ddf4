import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.image import imread

import medianrl


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_a_folder_holds_the_whole_run(trained):
    folder = trained.options.out
    assert set(contents(folder)) == {
        "run.json",
        "options.toml",
        "metrics.csv",
        "agents.csv",
        "policy.safetensors",
        "checkpoint.safetensors",
        "curve.png",
        "agents.png",
    }
    loaded = medianrl.load_run(folder)
    assert loaded.options == trained.options
    np.testing.assert_array_equal(loaded.params, trained.params)
    np.testing.assert_equal(loaded.metrics, trained.metrics)
    np.testing.assert_array_equal(medianrl.load_policy(folder / "policy.safetensors").params, trained.params)
    assert safetensors.numpy.load_file(folder / "policy.safetensors")["layer0.weight"].shape == (4, 16)
    assert imread(folder / "curve.png").std() > 0
    np.testing.assert_array_equal(trained.plot().axes[0].lines[0].get_ydata(), trained.metrics["return"])


def test_the_stored_options_repeat_the_run(tmp_path):
    run = medianrl.train(preset="swingup", rounds=3, byzantine=2, attack={"name": "gaussian", "scale": 2}, out=tmp_path)
    np.testing.assert_array_equal(medianrl.train(tmp_path / "options.toml").params, run.params)
    assert medianrl.load_policy(tmp_path).architecture == run.policy.architecture


def test_nothing_is_overwritten(trained, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder in (trained.options.out, tmp_path):
        before = contents(folder)
        with pytest.raises(ValueError, match=r"out: .* already exists"):
            medianrl.train(rounds=1, out=folder)
        assert contents(folder) == before
    for out, message in [(tmp_path / "notes.txt", "is a file"), (tmp_path / "notes.txt" / "run", "cannot write to")]:
        with pytest.raises(ValueError, match=f"out: .*{message}"):
            medianrl.train(rounds=1, out=out)


def test_metrics_grow_and_an_interrupt_keeps_the_policy(tmp_path):
    seen = []

    def attack(view):
        seen.append((view.params, (tmp_path / "metrics.csv").read_text().count("\n")))
        if view.round == 4:
            raise KeyboardInterrupt
        return view.own

    run = medianrl.train(byzantine=1, attack=attack, out=tmp_path)
    assert (run.stopped, len(run.metrics["round"])) == ("interrupted", 3)
    assert [lines for _, lines in seen] == [0, 2, 3, 4]
    np.testing.assert_array_equal(medianrl.load_run(tmp_path).params, seen[-1][0])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, "not a run folder"),
        ("run.json", b'{"format": 99}', "format 99 .* upgrade medianrl"),
        ("run.json", b"[", "run.json: cannot be read"),
        ("policy.safetensors", None, "policy.safetensors: missing"),
        ("policy.safetensors", b"\x10\0\0\0\0\0\0\0{", "policy.safetensors: cannot be read"),
        ("options.toml", b"env = 'CartPoleSwingUp-v0'\n", "options.toml: .* cut short"),
        ("metrics.csv", b"round,return\n1,x\n", "metrics.csv: cannot be read"),
    ],
)
def test_damaged_folders(trained, tmp_path, name, content, message):
    folder = shutil.copytree(trained.options.out, tmp_path / "copy")
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        medianrl.load_run(folder).evaluate()


@pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parent / "stored").glob("*/run-*/")), ids=lambda path: path.name
)
def test_stored_formats_still_open(folder, tmp_path):
    """These folders were written by releases and must never be regenerated."""
    run, expected = medianrl.load_run(folder), json.loads(folder.with_suffix(".json").read_text())
    assert run.metrics["return"].tolist() == expected["return"]
    np.testing.assert_allclose(run.policy.act(expected["observations"], greedy=True), expected["actions"], atol=1e-5)
    assert run.evaluate(2000).mean() == pytest.approx(expected["mean_return"], rel=0.1)
    resumed = medianrl.resume(shutil.copytree(folder, tmp_path / "copy"))
    assert resumed.metrics["return"].tolist()[:-2] == expected["return"]


@pytest.mark.parametrize("folder", sorted((Path(__file__).parent / "stored").glob("*/sweep/")))
def test_stored_sweeps_still_open(folder):
    expected = json.loads(folder.with_suffix(".json").read_text())
    assert [row["return"] for row in medianrl.load_sweep(folder).results()] == expected
