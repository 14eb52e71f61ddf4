"""What users wait for with the recipes that they really run: a critic, a searching attack, and a large policy."""

import time
import tracemalloc

import numpy as np
from timings.measuring import cores, row, table

import medianrl
from medianrl.algorithms.catalogue import ALGORITHMS
from medianrl.training import rounds

RECIPES = {
    "default": {"rounds": 40},
    "linear": {"hidden": (), "rounds": 60},
    "`cartpole-few-episodes`": {"preset": "cartpole-few-episodes", "rounds": 100},
    "`ppo` on Pendulum": {"env": "Pendulum-v1", "steps_per_agent": 25_000, "rounds": 30},
    "30 agents, 64-64": {"agents": 30, "hidden": (64, 64), "episodes": 4, "rounds": 30},
}
SEARCHING = ("adaptive", "alie", "normalized")


def timed(**options):
    """Seconds and steps, without the first two rounds, in the quicker of two runs."""
    runs = [medianrl.train(workers=1, **options).metrics for _ in range(2)]
    return min(tuple(float(each[name][-1] - each[name][1]) for name in ("seconds", "steps")) for each in runs)


def servers_part(algorithm, traced, **options):
    """Seconds in all, seconds in admission and the update, and the most that those allocate beyond what was there."""
    kind, spent, peaks, base = ALGORITHMS[algorithm], [], [0], 0

    def watched(function, starts):
        def call(*arguments):
            nonlocal base
            if starts and traced:
                tracemalloc.reset_peak()
                base = tracemalloc.get_traced_memory()[0]
            began, result = time.perf_counter(), function(*arguments)
            spent.append(time.perf_counter() - began)
            peaks.append(tracemalloc.get_traced_memory()[1] - base)
            return result

        return call

    def after_round(result):
        if result.round == 2:
            spent.clear()
            if traced:
                tracemalloc.start()
        return result.round == 4

    admit, update = rounds.admit, kind.update
    rounds.admit, kind.update = watched(admit, True), watched(update, False)
    try:
        run = medianrl.train(algorithm=algorithm, workers=1, callback=after_round, **options)
    finally:
        rounds.admit, kind.update = admit, update
        tracemalloc.stop()
    return run.metrics["seconds"][-1] - run.metrics["seconds"][1], sum(spent), max(peaks) / (8 * run.params.size * 30)


@cores(1)
def run(arguments):
    table("A critic, in ns a step", "recipe", "without", "64 features", "ratio", "128 features", "ratio")
    for name, options in {"default": {}, "swing-up": {"preset": "swingup"}, "2 episodes": {"episodes": 2}}.items():
        plain, *others = (1e9 * np.divide(*timed(rounds=60, critic=size, **options)) for size in (0, 64, 128))
        row(name, plain, *(value for each in others for value in (each, each / plain)))

    table("A searching attack: times as long as sign-flip", "recipe", "sign-flip, in s", *SEARCHING)
    for name, options in RECIPES.items():
        flip, *others = (timed(byzantine=3, attack=each, **options)[0] for each in ("sign-flip", *SEARCHING))
        row(name, flip, *(each / flip for each in others))

    table("A million parameters, 30 agents", "algorithm", "s a round", "the server's share", "copies of the reports")
    large = {"env": "Pendulum-v1", "agents": 30, "hidden": (1000, 1000)}
    for algorithm, options in {"gm-fedreinforce": {"episodes": 8}, "ppo": {"steps_per_agent": 250_000}}.items():
        whole, server, _ = servers_part(algorithm, False, **large, **options)
        small = {"episodes": 1, "horizon": 5} if "episodes" in options else {"segment": 2, "epochs": 1}
        row(algorithm, whole / 2, f"{server / whole:.0%}", servers_part(algorithm, True, **large, **small)[2])
