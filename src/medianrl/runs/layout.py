"""The names in a run folder, and its format's version. docs/runs.md describes them."""

import json
from pathlib import Path
from typing import Any

from medianrl import __version__
from medianrl.errors import InputError
from medianrl.runs.files import LOCK as LOCK
from medianrl.runs.files import reading

FORMAT = 2
MANIFEST, OPTIONS, MDP = "run.json", "options.toml", "mdp.json"
POLICY, CHECKPOINT = "policy.safetensors", "checkpoint.safetensors"
METRICS, AGENTS, CURVE, AGENTS_PICTURE = "metrics.csv", "agents.csv", "curve.png", "agents.png"
BOARD, FLEET, SPACES = "tensorboard", "fleet.toml", "spaces.json"


def encode_manifest(dropped: dict[str, int], stopped: str | None) -> bytes:
    fields = {"format": FORMAT, "medianrl": __version__, "stopped": stopped, "dropped": dropped}
    return (json.dumps(fields, indent=2) + "\n").encode()


def seal_toml(content: bytes) -> bytes:
    """With a first line and a last, a file that was cut anywhere can be told from a whole one."""
    return b"format = %d\n%b\n[end]\n" % (FORMAT, content)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: " + (f"not a run folder (no {MANIFEST})" if folder.exists() else "no such folder"))
    with reading(folder / MANIFEST):
        manifest = dict(json.loads((folder / MANIFEST).read_text("utf-8-sig")))
        version = int(manifest["format"])
    check_format(folder, version)
    return manifest


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path}: has format {version} and this medianrl reads up to {FORMAT}; upgrade medianrl")
