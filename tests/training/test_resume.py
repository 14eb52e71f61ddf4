import errno
import fcntl
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from gym_envs import TINY, Counting
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import medianrl
from medianrl.core import files
from medianrl.storage import writer
from medianrl.training import loop

JOB = {"agents": 4, "episodes": 4, "rounds": 10, "momentum": 0.8, "optimizer": "adam", "byzantine": 1, "workers": 1}


@pytest.fixture
def half(cli):
    medianrl.train(**JOB, out="run", callback=lambda result: result.round == 5)
    return Path("run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same(run, other):
    assert run.params.tobytes() == other.params.tobytes()
    np.testing.assert_equal(run.metrics | {"seconds": 0}, other.metrics | {"seconds": 0})
    assert list(run.agents.rows()) == list(other.agents.rows())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"env": "gymnasium:Pendulum-v1", "horizon": 5, "attack": "mimic", "aggregator": "centred-clipping"},
        {"env": medianrl.TabularMDP([1], [[[1], [1]]], [[0, 1]], gamma=1, horizon=1), "attackers": "redrawn"},
        {"env": "two-state", "algorithm": "certified", "momentum": None, "optimizer": None},
    ],
)
def test_five_rounds_a_kill_and_five_more(options, cli, monkeypatch):
    def kill(result):
        if result.round == 4:
            monkeypatch.setattr(writer, "_INTERVAL", 1e9)
        if result.round == 7:  # the logs are ahead of the checkpoint
            shutil.copytree("unbroken", "killed")

    monkeypatch.setattr(writer, "_INTERVAL", 0)
    monkeypatch.setattr(writer, "_TIME_SHARE", np.inf)
    unbroken = medianrl.train(**JOB | options, out="unbroken", callback=kill)
    for name in ("metrics.csv", "agents.csv"):
        with Path("killed", name).open("a") as stream:
            stream.write("8,1")
    played = []
    assert medianrl.load_run("killed").stopped is None
    assert_same(medianrl.resume("killed", workers=1, callback=lambda result: played.append(result.round)), unbroken)
    assert_same(medianrl.load_run("killed"), unbroken)
    assert played == [6, 7, 8, 9, 10]


@pytest.mark.slow
def test_real_kills(tmp_path):
    measure = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "kills.py")["measure"]
    moments, same = measure(tmp_path, kills=2, rounds=8)
    assert (moments.total(), same) == (2, moments)


def test_a_finished_run_stays_as_it_is_until_it_gets_more_rounds(cli):
    medianrl.train(**JOB, step_size=0.1, schedule="linear", out="run")
    before = contents(Path("run"))
    assert "in round 10" in cli("resume", "run")[1]
    assert "the run has done 10 already" in cli("resume", "run", "--rounds", 9)[2]
    assert contents(Path("run")) == before
    assert cli("resume", "run", "--rounds", 20)[0] == 0
    steps = medianrl.load_run("run").metrics["step_size"]
    np.testing.assert_allclose(steps, 0.1 * np.r_[1 - np.arange(10) / 10, 1 - np.arange(10, 20) / 20])


def test_the_target_return(cli):
    returns = medianrl.train(**JOB).metrics["return"]
    best = returns[:-2].argmax()
    run = medianrl.train(**JOB, target_return=returns[best], out="run")
    assert (run.stopped, run.metrics["round"][-1]) == ("target", best + 1)
    assert_same(medianrl.resume("run"), run)
    np.testing.assert_array_equal(medianrl.resume("run", target_return=1e9).metrics["return"], returns)


def test_the_callback():
    results = []
    run = medianrl.train(**JOB, callback=lambda result: results.append(result) or result.round == 4 or "not True")
    assert (run.stopped, [result.metrics["return"] for result in results]) == ("callback", list(run.metrics["return"]))
    assert [np.array_equal(result.policy.params, run.params) for result in results] == [False, False, False, True]
    with pytest.raises(medianrl.InputError, match="callback: must be a function"):
        medianrl.train(callback="print")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_saves_the_run(number, status, cli, monkeypatch, request):
    def signalling(plan, federation, progress, began, play=loop.play_round):
        if progress.rounds_done == 3:
            signal.raise_signal(number)
        return play(plan, federation, progress, began)

    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(number, usual)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    Path("job.toml").write_text("\n".join(f"{name} = {value!r}" for name, value in JOB.items()))
    with monkeypatch.context() as patch:
        patch.setattr(loop, "play_round", signalling)
        with pytest.raises(SystemExit, match=str(status)):
            sys.exit(cli("train", "job.toml", "--out", "run")[0])
    run = medianrl.load_run("run")
    assert (run.stopped, len(run.metrics["round"]), signal.getsignal(number)) == ("interrupted", 3, usual)
    assert_same(medianrl.resume("run"), medianrl.train(**JOB))


def test_an_interrupt_in_the_first_round(cli):
    class Interrupted(Counting):
        def step(self, action):
            raise KeyboardInterrupt

    run = medianrl.train(env=Interrupted, **TINY, out="run")
    assert (run.stopped, run.metrics, run.agents.suspects()) == ("interrupted", {}, {})
    assert_same(medianrl.resume("run", env=Counting, workers=1), medianrl.train(env=Counting, **TINY))


def test_a_second_writer_is_refused(cli):
    refusals = []

    def intrude(result):
        before = contents(Path("run"))
        refusals.extend([cli("resume", "run"), cli("train", "--out", "run")])
        assert contents(Path("run")) == before

    medianrl.train(rounds=1, out="run", callback=intrude)
    assert [status for status, _, _ in refusals] == [2, 2]
    assert "another process is writing this run" in refusals[0][2]


def flip(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint.safetensors", lambda content: content[:-9], "cannot be read.* start from its policy, with init"),
        ("checkpoint.safetensors", lambda content: flip(content, len(content) - 99), "its checksum is wrong"),
        ("checkpoint.safetensors", lambda content: content.replace(b'round\\": 6', b'round\\": 4'), "checksum"),
        ("checkpoint.safetensors", lambda content: content.replace(b'format\\": 2', b'format\\": 9'), "upgrade"),
        ("run.json", lambda content: json.dumps({"format": 9}).encode(), "has format 9 .* upgrade medianrl"),
        ("metrics.csv", lambda content: content[:-9], "it has 4 rounds, and the checkpoint 5"),
        ("agents.csv", lambda content: b"", "agents.csv: cannot be read: it has 0 rounds"),
        ("options.toml", lambda content: content.replace(b"agents = 4", b"agents = 3"), "does not have 3 agents"),
    ],
)
def test_a_damaged_run_is_refused_and_left_alone(half, name, damage, message):
    (half / name).write_bytes(damage((half / name).read_bytes()))
    before = contents(half)
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.resume(half)
    assert contents(half) == before


@pytest.mark.slow
@pytest.mark.parametrize("good_writes", [0, 2, 5, 8, 10, 11])
def test_a_full_disk_harms_nothing(half, good_writes, cli, monkeypatch):
    def fsync(descriptor):
        if not next(allowed, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    allowed = iter([True] * good_writes)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, _, err = cli("resume", half)
    assert (status, list(half.glob("*.part"))) == (1, [])
    assert f"No space left on device in {half.absolute()}; its last checkpoint is intact" in err
    assert_same(medianrl.resume(half), medianrl.train(**JOB))


def test_an_unfinished_run_says_which_round_its_policy_is_from(cli, monkeypatch, caplog):
    def fill_disk(result):
        if result.round == 2:
            monkeypatch.setattr(writer, "_INTERVAL", 1e9)
        if result.round == 6:
            patch.setattr(os, "fsync", lambda descriptor: os.close(-1))

    monkeypatch.setattr(writer, "_INTERVAL", 0)
    monkeypatch.setattr(writer, "_TIME_SHARE", np.inf)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="checkpoint is intact"):
        medianrl.train(**JOB, out="run", callback=fill_disk)
    for words in (["evaluate"], ["certify"], ["render", "--overwrite"], ["export", "--onnx", "a", "--overwrite"]):
        assert "its policy is from round 3" in cli(words[0], "run", *words[1:])[1]
    result = json.loads(cli("evaluate", "run", "--json")[1])
    assert (result["policy_round"], result["unfinished"]) == (3, True)
    medianrl.load_run("run")
    assert "run: the run has not finished; its policy is from round 3" in caplog.text
    medianrl.resume("run")
    assert "round" not in cli("evaluate", "run")[1]


@pytest.fixture
def held(monkeypatch):
    """The names of files that a reader has open, as on Windows."""

    def replace(draft, target, replace=os.replace):
        if Path(target).name in names:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(draft, target)

    names = set()
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(files, "_REPLACE_PAUSE", 0)
    for name, value in {"_INTERVAL": 0, "_HELD_PAUSE": 0, "_TIME_SHARE": np.inf}.items():
        monkeypatch.setattr(writer, name, value)
    return names


@pytest.mark.parametrize("name", ["policy.safetensors", "checkpoint.safetensors", "agents.csv"])
def test_a_reader_that_holds_a_file_does_not_end_the_run(name, held, cli, caplog):
    def attack(view):
        held.add(name)
        if view.round > 6:
            held.clear()
        assert len(medianrl.load_run("run").agents) < view.round
        return view.own

    run = medianrl.train(**JOB, attack=attack, out="run")
    assert (run.stopped, f"holding {name} open" in caplog.text) == ("rounds", True)
    assert_same(medianrl.load_run("run"), run)


def test_a_final_save_that_a_reader_prevents_is_not_lost(held, cli):
    with pytest.raises(OSError, match=r"holding checkpoint.safetensors open; .* kept as policy-10.safetensors"):
        medianrl.train(**JOB, out="run", callback=lambda result: held.add("checkpoint.safetensors"))
    held.clear()
    np.testing.assert_array_equal(
        medianrl.load_policy("run/policy-10.safetensors").params, medianrl.resume("run").params
    )


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(code, cli, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(code, os.strerror(code))

    def intrude(result):
        refusals.append(cli("resume", "run")[2])

    refusals = []
    monkeypatch.setattr(fcntl, "flock", flock)
    medianrl.train(**JOB | {"rounds": 1}, out="run", callback=intrude)
    assert f"another process is writing this run; if none is, delete {Path('run/.lock').absolute()}" in refusals[0]
    assert medianrl.resume("run", rounds=2).stopped == "rounds"


@pytest.mark.parametrize(("owner", "name"), [(writer, "write_png"), (fcntl, "flock")])
def test_a_signal_waits_for_the_last_save_and_the_lock(owner, name, cli, monkeypatch, request):
    def signalling(*arguments):
        usual(*arguments)
        signal.raise_signal(signal.SIGINT)

    usual, inherited = getattr(owner, name), signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        medianrl.train(**JOB, out="run", callback=lambda result: patch.setattr(owner, name, signalling))
    assert Path("run/agents.png").exists()
    assert medianrl.load_run("run").stopped == medianrl.resume("run").stopped == "rounds"


def test_nothing_is_written_through_a_link(half, cli):
    (outside := Path("outside").absolute()).mkdir()
    (outside / "thesis").write_text("mine")
    for name in ("options.toml.part", "metrics.csv.part", "episode.gif.part", "episode.gif", "run.json.part"):
        (half / name).symlink_to(outside / "thesis")
    assert (cli("resume", half)[0], cli("render", half, "--overwrite")[0]) == (0, 0)
    for name, target in [(".lock", outside / "thesis"), ("tensorboard", outside)]:
        (half / name).unlink(missing_ok=True)
        (half / name).symlink_to(target)
        assert f"{name}: is a symbolic link" in cli("resume", half)[2]
    assert contents(outside) == {"thesis": b"mine"}


def test_a_start_that_failed_can_be_repeated(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(medianrl.Policy, "encode", lambda *saved: sys.exit())
        with pytest.raises(SystemExit):
            medianrl.train(**JOB, out="run")
    assert "ended before its first checkpoint" in cli("resume", "run")[2]
    assert medianrl.train(**JOB, out="run").stopped == "rounds"


def test_tensorboard_shows_each_round_once(cli):
    medianrl.train(**JOB, tensorboard=True, out="run", callback=lambda result: result.round == 3)
    early = Path("run/checkpoint.safetensors").read_bytes()
    medianrl.resume("run", callback=lambda result: result.round == 6)
    Path("run/checkpoint.safetensors").write_bytes(early)  # as after a kill
    run = medianrl.resume("run")
    events = EventAccumulator("run/tensorboard").Reload()
    assert set(events.Tags()["scalars"]) == run.metrics.keys() - {"round"}
    assert [(event.step, event.value) for event in events.Scalars("return")] == [*enumerate(run.metrics["return"], 1)]


def test_a_missing_extra_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    status, _, err = cli("train", "--tensorboard")
    assert (status, "pip install 'tensorboardX'" in err, list(Path().iterdir())) == (2, True, [])


def test_an_option_that_resume_cannot_change_is_refused_with_the_reason(cli, trained):
    status, _, errors = cli("resume", trained.options.out, "--gamma", 0.1)
    assert (status, "gamma: a run resumes with the recipe that it began with" in errors) == (2, True)
