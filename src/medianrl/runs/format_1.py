"""What the files of format 1 left unsaid. Each file states its own format, so a folder may hold both."""

from typing import Any

from medianrl.config import foreign_options

# Options that came later, with the values under which a stored run keeps the recipe that it began with.
IMPLIED_OPTIONS: dict[str, Any] = {"importance": "episode", "ratio_limit": 0.0}


def upgrade_options(stored: dict[str, Any]) -> dict[str, Any]:
    unread = foreign_options(stored["algorithm"])
    return {name: value for name, value in IMPLIED_OPTIONS.items() if name not in unread} | stored


def upgrade_architecture(stored: dict[str, Any]) -> dict[str, Any]:
    """From the `architecture` of a policy or a checkpoint to today's."""
    return stored
