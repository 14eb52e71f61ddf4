import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.image import imread

import medianrl
from medianrl.storage import format_1, writer
from medianrl.storage.layout import seal_toml
from medianrl.storage.options_file import read_toml

OLD = Path(__file__).parents[1] / "stored" / "format-1"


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
    assert medianrl.load_policy(tmp_path).model == run.policy.model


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
        ("run.json", b'{"format": 2}', "run.json: .* is missing"),
        ("run.json", b'{"format": 2, "medianrl": "1", "stopped": null, "dropped": 3}', "run.json: .* dropped"),
        ("metrics.csv", b"round,return\n1,20\n", "metrics.csv: .* it has 1 rounds, and the checkpoint 100"),
        ("metrics.csv", b"round,return\n1,20\n3,20\n", "round 2 is missing"),
        ("metrics.csv", b"round, return\n1, 20\n", "first line is not the run's column names"),
        ("metrics.csv", b"round,return\n1\n", "line 2 is damaged"),
        ("metrics.csv", b"round,return\n1,20,5\n", "line 2 is damaged"),
        ("agents.csv", b"round,agent,return,distance,weight,dropped\n1,0,9,1,1,\0\0\n", "line 2 is damaged"),
        ("agents.csv", b"round,agent,return,distance,weight,dropped\n", "agents.csv: .* it has 0 rounds"),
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
        medianrl.load_run(folder).plot_agents()


def test_stored_toml_that_is_cut_at_any_byte_is_refused(tmp_path):
    (tmp_path / "run.json").touch()
    old = (OLD / "run-default/options.toml").read_bytes()
    fleet = b'listen = "127.0.0.1:7450"\ncredentials = "keys"\ndeadline = 60.0\n'
    for name, whole in [
        ("options.toml", old),
        ("options.toml", seal_toml(old + b"gravity = 12.5\nforce = 20\n")),
        ("fleet.toml", fleet),
        ("fleet.toml", seal_toml(fleet + b"patience = 900.0\n")),
    ]:
        (tmp_path / name).write_bytes(whole)
        assert read_toml(tmp_path / name)
        for size in range(len(whole.rstrip())):
            (tmp_path / name).write_bytes(whole[:size])
            with pytest.raises(medianrl.InputError, match=name):
                read_toml(tmp_path / name)


def test_a_folder_that_windows_saved_again_opens(trained, tmp_path):
    folder = shutil.copytree(trained.options.out, tmp_path / "copy")
    for name in ("run.json", "options.toml", "metrics.csv", "agents.csv"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    run = medianrl.load_run(folder)
    assert run.options == trained.options.model_copy(update={"out": folder})
    np.testing.assert_equal(run.metrics, trained.metrics)
    assert list(run.agents.rows()) == list(trained.agents.rows())


@pytest.mark.parametrize("old", [False, True])
def test_a_changed_weight_is_noticed(old, trained, tmp_path):
    folder = shutil.copytree(OLD / "run-default" if old else trained.options.out, tmp_path / "copy")
    file = folder / "policy.safetensors"
    file.write_bytes(file.read_bytes()[:-8] + struct.pack("d", 0.25))
    for read in (medianrl.load_run, medianrl.load_policy, lambda path: medianrl.train(init=path / file.name)):
        with pytest.raises(medianrl.InputError, match=r"policy\.safetensors: .* damaged"):
            read(folder)


def test_an_old_run_keeps_its_recipe_wherever_its_upgrade_is_cut_off(tmp_path, monkeypatch):
    def write(path, content, write=writer.write_whole):
        write(path, content)
        stages.append(shutil.copytree(folder, tmp_path / str(len(stages))))

    monkeypatch.setitem(format_1.IMPLIED_OPTIONS, "exploration", 0.25)  # as if its default had changed since
    folder, stages = shutil.copytree(OLD / "run-byzpg", tmp_path / "run"), []
    assert medianrl.train(folder / "options.toml", rounds=1).options.exploration == 0.25
    before = medianrl.load_run(folder)
    monkeypatch.setattr(writer, "write_whole", write)
    medianrl.resume(folder)
    assert [json.loads((stage / "run.json").read_text())["format"] for stage in stages[:4]] == [1, 1, 1, 2]
    for run in map(medianrl.load_run, stages[:4]):
        assert (run.options.importance, run.options.exploration) == ("episode", 0.25)
        np.testing.assert_array_equal(run.params, before.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parents[1] / "stored").glob("*/run-*/")), ids=lambda path: path.name
)
def test_stored_formats_still_open(folder, tmp_path):
    """These folders were written by releases and must never be regenerated."""
    run, expected = medianrl.load_run(folder), json.loads(folder.with_suffix(".json").read_text())
    assert run.metrics["return"].tolist() == expected["return"]
    np.testing.assert_allclose(run.policy.act(expected["observations"], greedy=True), expected["actions"], atol=1e-5)
    assert run.evaluate(2000).mean() == pytest.approx(expected["mean_return"], rel=0.1)
    resumed = medianrl.resume(shutil.copytree(folder, tmp_path / "copy"))
    assert resumed.metrics["return"].tolist()[:-2] == expected["return"]


@pytest.mark.parametrize("folder", sorted((Path(__file__).parents[1] / "stored").glob("*/sweep/")))
def test_stored_sweeps_still_open(folder):
    expected = json.loads(folder.with_suffix(".json").read_text())
    assert [row["return"] for row in medianrl.load_sweep(folder).results()] == expected
