"""The rivals' default options."""

# The rivals run as their papers set them up for CartPole.
_PLAIN = {"momentum": 0.0, "scale_observations": False, "optimizer": "adam", "schedule": "constant"}
_RIVAL = _PLAIN | {"estimator": "per-episode", "baseline": False, "gamma": 0.999}
PUBLISHED: dict[str, dict[str, object]] = {
    "fedpg-br": _RIVAL | {"episodes": 16, "step_size": 1e-3, "aggregator": "fedpg-filter"},
    "byzpg": _RIVAL | {"episodes": 50, "step_size": 5e-4},
    "ensemble": _RIVAL | {"episodes": 16, "step_size": 1e-3},
}
