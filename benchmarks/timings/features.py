"""Each kind of training from Python, on one core."""

import tempfile
from pathlib import Path

import numpy as np
from timings.measuring import cores, row, table

import medianrl
from medianrl.aggregators.rules import RULES, STEPS
from medianrl.attacks.adversary import ATTACKS

PPO = {"env": "Pendulum-v1", "steps_per_agent": 25_000, "rounds": 20}
PPO_CASES = {
    "": {},
    ", 100 agents": {"agents": 100},
    ", long segments": {"segment": 1024, "rounds": 5},
    ", gru": {"policy": "gru", "rounds": 5},
    ", participation": {"agents": 30, "participation": 1 / 3},
    ", local_steps 4": {"local_steps": 4},
    ", top-k": {"outgoing": "top-k"},
    ", fltrust": {"aggregator": "fltrust"},
    ", observation-noise": {"attack": "observation-noise", "byzantine": 3},
    ", Gymnasium": {"env": "gymnasium:Pendulum-v1"},
    ", EnvPool": {"env": "envpool:Pendulum-v1"},
}
CASES = {
    "default": {},
    "one episode a round": {"episodes": 1},
    "one agent, one episode": {"agents": 1, "episodes": 1},
    "1,000 episodes a round": {"episodes": 1000, "rounds": 10},
    "1,000 agents": {"agents": 1000, "episodes": 3, "rounds": 20},
    "horizon 5": {"horizon": 5},
    **{f"hidden {hidden}": {"hidden": hidden} for hidden in [(), (3,), (17, 9), (50, 30, 7)]},
    "hidden (200, 200)": {"hidden": (200, 200), "rounds": 10},
    "swing-up": {"preset": "swingup", "rounds": 60},
    "agents that differ": {"agent_env_args": [{"gravity": 9 + index / 5} for index in range(10)]},
    "two-state": {"env": "two-state"},
    "two-state, certified": {"preset": "two-state", "rounds": 10},
    "CartPole, certified": {"algorithm": "certified", "budget": 100_000},
    "gymnasium:CartPole-v1": {"env": "gymnasium:CartPole-v1", "rounds": 8},
    "FrozenLake-v1": {"env": "FrozenLake-v1", "rounds": 20},
    **{f"estimator {name}": {"estimator": name} for name in ("reinforce", "gpomdp", "per-episode")},
    **{f"optimizer {name}": {"optimizer": name} for name in ("adam", "shampoo")},
    "critic 64": {"critic": 64},
    **{name: {"algorithm": name, "step_size": 0.003} for name in ("fedpg-br", "byzpg", "ensemble")},
    **{name: {"algorithm": name, "rounds": 60} for name in ("res-nharpg", "decbyzpg")},
    "evaluate_every 5": {"evaluate_every": 5},
    "participation, 10 of 30": {"agents": 30, "participation": 1 / 3},
    "participation, 10 of 1,000": {"agents": 1000, "participation": 0.01, "rounds": 200},
    "local_steps 4": {"local_steps": 4, "episodes": 8},
    **{f"outgoing {name}": {"outgoing": name} for name in ("top-k", "sign")},
    **{f"ppo{name}": PPO | options for name, options in PPO_CASES.items()},
    **{f"rule {name}": {"aggregator": name} for name in RULES},
    **{f"step {name}": {"pre_aggregation": name} for name in STEPS},
    **{f"attack {name}": {"attack": name, "byzantine": 3, "rounds": 30} for name in ATTACKS},
}


def show(name, **options):
    metrics = medianrl.train(workers=1, **options).metrics
    steps, spent = metrics["steps"], metrics["seconds"]
    if len(steps) > 1:  # the first round may compile
        steps, spent = steps[1:] - steps[0], spent[1:] - spent[0]
    row(
        name,
        float(1e3 * spent[-1] / len(spent)),
        float(np.round(steps[-1] / len(steps))),
        float(steps[-1] / spent[-1] / 1e6),
    )


@cores(1)
def run(arguments):
    table("Training from Python", "case", "ms a round", "steps a round", "M steps a second")
    for name, options in CASES.items():
        show(name, **options)
    with tempfile.TemporaryDirectory() as folder:
        show("with a run folder", out=Path(folder) / "small")
        show("1,000 agents, with a run folder", out=Path(folder) / "large", **CASES["1,000 agents"])
