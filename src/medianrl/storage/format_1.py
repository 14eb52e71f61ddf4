"""What the files of format 1 left unsaid. Each file states its own format, so a folder may hold both."""

from typing import Any

from medianrl.core.spaces import Box

# Options that came later, with the values under which a stored run keeps the recipe that it began with.
IMPLIED_OPTIONS: dict[str, Any] = {
    "importance": "episode",
    "ratio_limit": 0.0,
    "scaling": "within",
    "stand_ins": False,
    "max_kl": 0.0,
    "audit": False,
    "action_masks": False,
    "guard": False,
    "critic_steps": 0,
}
# An action's bounds that were farther apart counted as none.
_WIDEST_RANGE = 2e6

# These names meant Gymnasium's environments, and now mean compiled ones.
_SINCE_COMPILED = ("Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0")


def upgrade_options(stored: dict[str, Any]) -> dict[str, Any]:
    """From an options.toml to today's."""
    env = {"env": f"gymnasium:{stored['env']}"} if stored.get("env") in _SINCE_COMPILED else {}
    return IMPLIED_OPTIONS | stored | env


def upgrade_architecture(stored: dict[str, Any]) -> dict[str, Any]:
    """From the `architecture` of a policy or a checkpoint to today's."""
    upgraded, actions = stored | {"masked": False}, stored["actions"]
    in_units = upgraded.pop("unit_actions")
    if "low" in actions:
        upgraded["action_units"] = (
            [each.tolist() for each in Box(**actions).units(_WIDEST_RANGE)] if in_units else [[0], [1]]
        )
    return upgraded
