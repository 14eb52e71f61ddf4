"""The names in a run folder, and its format's version. docs/reference/runs.md describes them."""

import json
from pathlib import Path

from medianrl.core import FORMAT, __version__
from medianrl.core.errors import InputError
from medianrl.core.files import reading
from medianrl.options.parsing import Checked

MANIFEST, OPTIONS, MDP = "run.json", "options.toml", "mdp.json"
POLICY, CHECKPOINT = "policy.safetensors", "checkpoint.safetensors"
METRICS, AGENTS, CURVE, AGENTS_PICTURE = "metrics.csv", "agents.csv", "curve.png", "agents.png"
BOARD, FLEET, SPACES = "tensorboard", "fleet.toml", "spaces.json"
STARTING, VERSIONS, STATUS, ROLLBACK = ".starting", "versions", "status.json", "rollback.json"


class Manifest(Checked):
    """The content of run.json."""

    format: int
    medianrl: str
    stopped: str | None = None
    dropped: dict[str, int]


def encode_manifest(dropped: dict[str, int], stopped: str | None) -> bytes:
    fields = {"format": FORMAT, "medianrl": __version__, "stopped": stopped, "dropped": dropped}
    return (json.dumps(fields, indent=2) + "\n").encode()


def seal_toml(content: bytes) -> bytes:
    """Add a first line and a last, so that a truncated file can be told from a whole one."""
    return b"format = %d\n%b\n[end]\n" % (FORMAT, content)


def in_run_folder(file: Path) -> bool:
    """Whether an options, fleet or policy file belongs to a run folder, rather than standing alone."""
    return file.name in (OPTIONS, FLEET, POLICY) and (file.parent / MANIFEST).exists()


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        if (folder / STARTING).exists():
            raise InputError(f"{folder}: the run ended before its first checkpoint; start it again, in the same folder")
        raise InputError(f"{folder}: " + (f"not a run folder (no {MANIFEST})" if folder.exists() else "no such folder"))
    with reading(folder / MANIFEST):
        fields = dict(json.loads((folder / MANIFEST).read_text("utf-8-sig")))
        version = int(fields["format"])
    check_format(folder, version)
    with reading(folder / MANIFEST):
        for name in Manifest.model_fields.keys() - fields.keys():
            raise ValueError(f"{name} is missing")
        return Manifest.check(fields, "key")


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path}: has format {version} and this medianrl reads up to {FORMAT}; upgrade medianrl")
