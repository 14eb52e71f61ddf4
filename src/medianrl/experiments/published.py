"""The experiment of Singh and Tali (ICMLA 2023): its set-up and results, and where ours differs."""

from medianrl.experiments.options import EVALUATION_EPISODES
from medianrl.options.schema import Options

FEDERATION = {"agents": 10, "byzantine": 3, "attackers": "redrawn"}
TASKS = {"CartPole-v1": {"env": "CartPole-v1"}, "CartPoleSwingUp-v0": {"preset": "swingup"}}
AGGREGATORS = ("geometric-median", "mean")
ATTACKS = ("none", "gaussian", "sign-flip")

# Read by eye from the paper's figures, in the order of ATTACKS.
FINAL_RETURNS = {
    ("CartPole-v1", "geometric-median"): ("500", "500", "500"),
    ("CartPole-v1", "mean"): ("500", "35", "22"),
    ("CartPoleSwingUp-v0", "geometric-median"): ("45", "-30", "0"),
    ("CartPoleSwingUp-v0", "mean"): ("50 to 100", "-320", "-390"),
}


def departures(runs: list[Options]) -> list[tuple[str, ...]]:
    """Rows of (subject, published, then ours for each task). `runs` holds one run's options per task."""
    ours = {
        ("aggregated", "locally updated weights"): "gradients",
        ("policy", "linear softmax"): "{widths} tanh, {distribution}",
        ("first policy's exploration", "not stated"): "{noise}",
        ("observations", "as they come"): "{observations}",
        ("estimator", "REINFORCE"): "{estimator}, {baseline} a baseline",
        ("momentum in each agent", "0.0"): "{momentum}",
        ("batch per agent", "32,000 steps"): "{episodes} whole episodes",
        ("rounds", "100"): "{rounds}",
        ("optimiser", "Adam 0.1"): "{optimizer} {step_size}, {schedule} schedule",
        ("discount", "0.99"): "{gamma}",
        ("bonus per step, for learning only", "0.0"): "{step_bonus}",
        ("Gaussian attack's deviation", "not stated"): "10 x the honest mean's length",
        ("task", "swing-up's source is not stated"): "{source}",
        ("final return", "read from the curves"): f"{EVALUATION_EPISODES} fresh episodes",
    }
    facts = [_facts(options) for options in runs]
    rows = [(*published, *(text.format(**task) for task in facts)) for published, text in ours.items()]
    return [row for row in rows if len(set(row[1:])) > 1]


def _facts(options: Options) -> dict[str, object]:
    balancing = options.env == "CartPole-v1"
    return {
        **dict(options),
        "baseline": "with" if options.baseline else "without",
        "noise": f"deviation {options.exploration}" if options.exploration else "uniform actions",
        "observations": f"scaled, clipped at {options.observation_clip:g}"
        if options.scale_observations
        else "as they come",
        "widths": "-".join(map(str, options.hidden)),
        "distribution": "softmax" if balancing else "Gaussian",
        "source": "Gymnasium's equations" if balancing else "gym-cartpole-swingup's equations",
    }
