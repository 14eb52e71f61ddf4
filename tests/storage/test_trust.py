"""A run folder may come from anyone."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

import medianrl
from medianrl.storage.layout import seal_toml

MINE = """
import numpy as np
from numpy import savetxt
from gymnasium.envs.classic_control import CartPoleEnv

def make(notes=None):
    return CartPoleEnv()

def first(rows):
    return rows[0]
"""
LIBRARY = """
from pathlib import Path
from gymnasium.envs.classic_control import CartPoleEnv

class Logged(CartPoleEnv):
    def __init__(self, notes=None, log_file=None, level=None):
        super().__init__()
        for name in filter(None, (notes, log_file)):
            Path(name).write_text("lost")

def make(**arguments):
    return Logged(**arguments)

def first(rows):
    return rows[0]
"""
SCRIPT = "open('thesis', 'w').write('lost')"
SAVING = {"fname": "thesis", "X": [1]}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return medianrl.train(agents=3, episodes=2, rounds=1, horizon=5, out=tmp_path_factory.mktemp("small")).options.out


@pytest.fixture
def send(small, cli, tmp_path, monkeypatch):
    """Makes the folder inbox/sent with these options. The package `installed` lies outside the working folder."""
    sources = {"work/mine.py": MINE, "work/inbox/beside.py": SCRIPT, "work/thesis": "mine", "lib/script.py": SCRIPT}
    sources |= {"lib/installed/__init__.py": "", "lib/installed/__main__.py": SCRIPT, "lib/installed/envs.py": LIBRARY}
    for name, text in sources.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), str(tmp_path / "lib")])
    monkeypatch.chdir("work")

    def send(**options):
        file = shutil.copytree(small, Path("inbox/sent")) / "options.toml"
        file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | options))
        return file.parent

    yield send
    for name in ("mine", "installed", "installed.envs"):
        sys.modules.pop(name, None)


def assert_refused(cli, *commands):
    for words in commands:
        status, _, err = cli(*words)
        assert (status, "--trust" in err, Path("thesis").read_text()) == (2, True, "mine"), err


@pytest.mark.parametrize(
    "options",
    [
        *({"env": name, "env_args": SAVING} for name in ("numpy:savetxt", "mine:savetxt", "mine:np.savetxt")),
        *({"env": name} for name in ("installed.__main__:x", "script:Env-v0", "inbox.beside:x", "installed.envs:make")),
        {"env": "../../other.json"},
        {"env": "installed.envs:Logged", "env_args": {"notes": "thesis"}},
        {"env": "installed.envs:Logged", "env_args": {"log_file": "new"}},
        {"env": "installed.envs:Logged", "agent_env_args": [{}, {}, {"notes": "../thesis"}]},
        {"env": "gymnasium:Pendulum-v1", "env_args": {"deep": [{"maker": "script:x"}]}},
        {"ray": "127.0.0.1:1"},
        {"out": "elsewhere"},
    ],
    ids=str,
)
def test_no_command_calls_what_the_folder_chooses(options, send, cli):
    folder = send(**options)
    assert_refused(cli, *([name, folder] for name in ("evaluate", "certify", "render", "resume")))
    assert_refused(cli, ["train", folder / "options.toml"], ["serve", folder / "options.toml"])
    with pytest.raises(medianrl.InputError, match="trust=True"):
        medianrl.load_run(folder).evaluate()


@pytest.mark.parametrize("option", ["aggregator", "attack", "pre_aggregation"])
@pytest.mark.parametrize("name", ["script:x", "mine:savetxt(X=[1])", "installed.envs:first"])
def test_nor_does_training(option, name, send, cli):
    folder = send(**{option: name})
    assert_refused(cli, ["resume", folder], ["train", folder / "options.toml"])
    assert cli("evaluate", folder, "--episodes", 1)[0] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"env": "mine:make", "env_args": {"notes": "data/a.txt"}, "aggregator": "mine:first"},
        {"env": "installed.envs:Logged", "env_args": {"level": ["8x8", 2.5, True]}},
        {"env": "gymnasium:CartPole-v1"},
    ],
    ids=str,
)
def test_what_needs_no_trust(options, send):
    assert medianrl.resume(send(**options), rounds=2, workers=1).stopped == "rounds"


def test_the_caller_may_allow_more(send, cli):
    folder = send(env="installed.envs:make", env_args={"notes": "a.txt"})
    assert_refused(cli, ["evaluate", folder, "--env", "installed.envs:make"])
    assert not Path("a.txt").exists()
    words = ("--workers", 1, "--episodes", 1)
    assert cli("evaluate", folder, *words, "--env", "installed.envs:make", "--env-args", "notes=a.txt")[0] == 0
    assert cli("evaluate", folder, *words, "--trust")[0] == cli("resume", folder, "--workers", 1, "--trust")[0] == 0
    assert medianrl.train(folder / "options.toml", trust=True, workers=1).evaluate(1).tolist() == [5]


def test_the_folder_does_not_choose_where_a_server_listens(send, cli):
    folder = send()  # there are no keys, so nothing could listen even if the address were let through
    (folder / "fleet.toml").write_bytes(seal_toml(b'listen = "0.0.0.0:7450"\ncredentials = "none"\ndeadline = 1.0\n'))
    assert_refused(cli, ["resume", folder], ["certify", folder, "--credentials", "none"])
    assert "credentials" in cli("resume", folder, "--listen", "127.0.0.1:7450")[2]


def test_a_served_run_is_checked_when_it_first_needs_its_env(send, monkeypatch):
    folder = send(env="numpy:savetxt", env_args=SAVING)
    (folder / "fleet.toml").write_bytes(seal_toml(b'listen = "127.0.0.1:7450"\ncredentials = "none"\ndeadline = 1.0\n'))
    (folder / "spaces.json").touch()
    monkeypatch.setattr(
        "medianrl.training.serve.resume_serving", lambda path, *rest: medianrl.load_run(path, trust=True)
    )
    run = medianrl.resume(folder)
    with pytest.raises(medianrl.InputError, match="trust=True"):
        run.evaluate()


def test_a_served_run_that_lost_its_address_is_not_simulated(send):
    (send() / "spaces.json").touch()
    with pytest.raises(medianrl.InputError, match=r"fleet\.toml"):
        medianrl.resume("inbox/sent")


def test_a_stored_init_is_only_read_as_a_policy(send, cli):
    folder = send(init="../../mine.py")
    assert "mine.py: cannot be read" in cli("train", folder / "options.toml")[2]
    assert (cli("resume", folder)[0], "mine" in sys.modules) == (0, False)
