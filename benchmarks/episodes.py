"""Episodes per agent until the greedy and the sampled policy each hold a level for three rounds.

python benchmarks/episodes.py [PRESET] --level 475 --seeds 20 [OPTION=VALUE ...]

Unless the options say otherwise, 3 of 10 agents flip signs. The level is judged on fresh episodes of each round's
policy. The episodes that a rival's server plays are shared out among the agents.
"""

import argparse
import math
from contextlib import ExitStack, closing

import numpy as np

import medianrl
from medianrl.core.streams import stream_key
from medianrl.envs.catalogue import open_task
from medianrl.options.parsing import as_keywords
from medianrl.sampling.evaluation import play_returns

POLICIES = ("greedy", "sampled")


def measure(level, evaluations=100, most=math.inf, policies=POLICIES, to_the_end=False, **options):
    """Each policy's count, and the run. A count is infinite if the run ends, or passes `most` episodes, before it."""
    streaks, counts, task = dict.fromkeys(policies, 0), dict.fromkeys(policies, math.inf), None

    def holds(result, policy):
        def mean(episodes):
            stream = stream_key(result.options.seed, "level", result.round)
            return play_returns(task, 1, result.policy, stream, [0], episodes, policy == "greedy").mean()

        # A cheap look first. Skipping a round can only delay the count.
        if not streaks[policy]:
            glance = mean(math.ceil(evaluations / 10)) if policy == "greedy" else result.metrics["return"]
            if glance < 0.9 * level:
                return False
        return mean(evaluations) >= level

    def watch(result):
        nonlocal task
        task = task or stack.enter_context(closing(open_task(result.options)))
        for policy in policies:
            if streaks[policy] < 3:
                streaks[policy] = streaks[policy] + 1 if holds(result, policy) else 0
                counts[policy] = int(result.metrics["episodes"]) if streaks[policy] == 3 else math.inf
        return result.metrics["episodes"] >= most or (min(streaks.values()) == 3 and not to_the_end)

    with ExitStack() as stack:
        return counts, medianrl.train(callback=watch, **{"byzantine": 3, **options})


def episodes_needed(level, **options):
    """The sampled policy's count."""
    return measure(level, policies=["sampled"], **options)[0]["sampled"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="+")
    parser.add_argument("--level", type=float, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--evaluations", type=int, default=100)
    parser.add_argument("--most", type=int, default=math.inf, help="stop after this many episodes per agent")
    parser.add_argument("--to-the-end", action="store_true", help="train on past the level, and give the final return")
    asked = parser.parse_intermixed_args()
    given = {}
    for text in asked.options:
        given |= as_keywords(text) if "=" in text else {"preset": text}
    rows = []
    for seed in range(asked.first_seed, asked.first_seed + asked.seeds):
        counts, run = measure(
            asked.level, asked.evaluations, asked.most, POLICIES, asked.to_the_end, seed=seed, **given
        )
        rows.append({f"{policy} episodes": count for policy, count in counts.items()})
        for policy in POLICIES if asked.to_the_end else ():
            rows[-1][f"{policy} return"] = round(run.evaluate(asked.evaluations, greedy=policy == "greedy").mean())
        print(f"seed {seed}: {rows[-1]}", flush=True)
    for name in rows[0]:
        values = sorted(row[name] for row in rows)
        print(f"{name}: median {np.median(values):g}; all: {values}")
