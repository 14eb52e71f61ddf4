"""Asking only some agents in a round.

A sample may hold mostly liars, though the fleet does not. So under the default defence, each agent that was not asked
votes with its last report. Every median is then over the whole fleet, of which the liars are still a minority.
"""

import numpy as np

from medianrl.algorithms.defence import Admitted
from medianrl.core.arrays import Ints, State, with_rows
from medianrl.core.streams import generator
from medianrl.options.schema import Options


def asked_in(options: Options, round: int) -> Ints:
    if options.asked == options.agents:
        return np.arange(options.agents)
    return np.sort(generator(options.seed, "participation", round).choice(options.agents, options.asked, replace=False))


def recalls(options: Options) -> bool:
    return options.asked < options.agents and bool(options.stand_ins)


def recalled(last: State, asked: Ints) -> Admitted:
    """The last reports of the agents that are not asked. One that failed to answer when it last was has none."""
    agents = np.setdiff1d(np.flatnonzero(last.get("(known)", ())), asked)
    return Admitted(agents, {name: rows[agents] for name, rows in last.items() if name != "(known)"}, {})


def remembered(last: State, asked: Ints, reports: Admitted, agents: int) -> tuple[Admitted, State]:
    """The fresh reports together with the recalled ones, and what to recall next."""
    last = with_rows(last, asked, {"(known)": np.isin(asked, reports.agents)}, agents)
    last = with_rows(last, reports.agents, reports.values, agents)
    known = recalled(last, asked[:0])
    return reports._replace(agents=known.agents, values=known.values, fresh=np.isin(known.agents, asked)), last
