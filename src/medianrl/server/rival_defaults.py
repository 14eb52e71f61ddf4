"""The rivals' default options."""

# The rivals run as their authors' code sets them up for CartPole.
_PLAIN = {"momentum": 0.0, "scale_observations": False, "optimizer": "adam", "schedule": "constant"}
_RIVAL = _PLAIN | {"estimator": "per-episode", "baseline": False, "gamma": 0.999}
PUBLISHED: dict[str, dict[str, object]] = {
    "fedpg-br": _RIVAL
    | {"episodes": 16, "step_size": 1e-3, "aggregator": "fedpg-filter", "importance": "step", "ratio_limit": 0.005},
    "byzpg": _RIVAL | {"episodes": 50, "step_size": 5e-4, "estimator": "gpomdp"},
    "ensemble": _RIVAL | {"episodes": 16, "step_size": 1e-3},
}
