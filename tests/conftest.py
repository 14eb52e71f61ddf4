import os

import pytest
from hypothesis import settings

import medianrl
from medianrl.cli.main import main
from medianrl.core.signals import keeping_handlers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Ray and Flower call outside addresses unless these are set, and read some of them on import.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",  # or a head node still reports that reports are off
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
)


@pytest.fixture(scope="module")
def offline_home(tmp_path_factory):
    """For whatever starts Ray: without this file in HOME, it asks cloud metadata addresses about the machine."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch, keeping_handlers():  # Ray takes over SIGTERM
        for name, value in {"HOME": home, "USERPROFILE": home, "FLWR_HOME": home / ".flwr"}.items():
            patch.setenv(name, str(value))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield home


@pytest.fixture(autouse=True)
def blank_pictures(monkeypatch):
    """Rendering them takes longer than most runs. The `trained` run's are real."""
    monkeypatch.setattr("medianrl.storage.writer.write_png", lambda path, figure: path.touch())


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The default run under attack, with its folder."""
    return medianrl.train(byzantine=3, attack="sign-flip", out=tmp_path_factory.mktemp("trained"))
