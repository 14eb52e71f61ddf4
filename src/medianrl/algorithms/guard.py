"""The guard: when most agents' returns fall clearly, go back to the last good policy.

Each agent is compared with its own past, and agents are only ever counted. So sites may differ, and whatever a minority
claims, a rollback needs an honest agent that fell, and all honest agents falling is enough for one.
"""

import logging
import math
from typing import Any

import numpy as np

from medianrl.algorithms.base import ServerState
from medianrl.algorithms.defence import Admitted, middle
from medianrl.core.arrays import Floats, State, join_states, state_of

# A clear fall is this many deviations of an agent's returns, and at least this share of its return.
_DEVIATIONS, _LEAST_FALL, _DOUBT, _WIDENING = 3.5, 0.1, 15, 0.8
# An agent that lacks less than this share of a clear fall is doing well.
_WELL = 0.6
# Where liars need only one honest agent beside them, its fall must be this deep. Chance would too often oblige them.
_DEEP = 1.5
# How fast the running figures follow a new return.
_LEVEL_RATE, _NOISE_RATE, _BEST_RATE = 0.2, 0.05, 0.002
# The returns that each agent gives before a policy is held to be good, and before a rollback is held to be no help.
_PROOF, _TRIAL = 2, 3
_SLOWING, _QUICKENING, _LEAST_PACE = 0.5, 1.02, 1e-3
_COUNTS, _FIGURES = (
    ("age", "seen", "proof", "changes"),
    ("episodes", "last", "recent", "level", "best", "noise", "change"),
)
_log = logging.getLogger("medianrl")


def version_of(state: ServerState) -> int:
    """The round after which its policy was first made."""
    version, round = state.guard.get("restored", (0, 0))
    return int(version) if round == state.round else state.round - 1


def rollbacks_of(state: ServerState) -> int:
    return int(state.guard.get("rollbacks", 0))


def reviewed(before: ServerState, after: ServerState, reports: Admitted, agents: int, tolerate: int) -> ServerState:
    """`after`, or the last good policy in its place. The `reports` are from the policy of `before`."""
    own = {"good": _snapshot(before), "next": _snapshot(before)} if "good/params" not in after.guard else {}
    guard, present = after.guard | join_states(own), reports.agents
    past, is_holding = _records(state_of(guard, "agents"), agents), bool(guard.get("holding", False))
    shortfall = _add_returns(past, reports)[present]
    minority = max(tolerate, (len(present) - 1) // 2)

    def most(flags: Any) -> bool:
        return int(flags.sum()) > minority

    if is_holding:
        is_back = (shortfall <= _WELL).sum() >= max(len(present) - minority, minority + 1)
        is_holding = not (is_back or most(past["seen"][present] >= _TRIAL))
        if not is_holding and not is_back and most(shortfall > _WELL):
            _log.warning("the earlier policy does no better, so the world has changed; learning goes on from it")
            guard["pace"], past["age"][:], past["best"][:] = (
                np.array(min(guard["pace"] / _SLOWING, 1)),
                1,
                past["recent"],
            )
    elif most(shortfall > _DEEP) or (shortfall > 1).sum() > minority + 1:
        guard["pace"] = np.array(max(after.pace * _SLOWING, _LEAST_PACE))
        guard["rollbacks"], is_holding = np.array(rollbacks_of(after) + 1), True
        now, had = (middle(past[name][present[~np.isnan(shortfall)]]) for name in ("recent", "best"))
        words = "round %d: the return fell from %.4g to %.4g; back to version %d, at %.3g of the step size"
        _log.warning(words, before.round, had, now, guard["good/version"], guard["pace"])
        guard |= join_states({"next": state_of(guard, "good")})
        past["seen"][:], past["recent"][:] = 0, math.nan
    elif not most(shortfall > _WELL):
        guard["pace"] = np.array(min(after.pace * _QUICKENING, 1))
        if most(past["proof"][present] >= _PROOF):
            others = {name: array for name, array in guard.items() if not name.startswith(("good/", "next/"))}
            guard = others | join_states({"good": state_of(guard, "next"), "next": _snapshot(before)})
            past["proof"][:] = 0
    after = after._replace(guard=guard | join_states({"agents": past}) | {"holding": np.array(is_holding)})
    if not is_holding:
        return after
    good = state_of(guard, "good")
    after = after._replace(
        memory=state_of(good, "memory"), moments=state_of(good, "moments"), own=state_of(good, "own")
    )
    return _with_policy(after, good["params"], good["scaling"], int(good["version"]))


def is_holding(state: ServerState) -> bool:
    """Whether learning pauses, to see if a rollback has helped."""
    return bool(state.guard.get("holding", False))


def rolled_back(state: ServerState, params: Floats, scaling: Floats, version: int) -> ServerState:
    """By hand. The critic and the optimiser stay as they are."""
    if not version:
        state = state._replace(moments={})
    elif not np.array_equal(scaling, state.scaling):  # or the next round would bring today's scaling back
        state = state._replace(moments={"rounds": np.array(version), "pooled": scaling ** [[1], [2]]})
    state = afresh(state)
    state = state._replace(guard=state.guard | {"rollbacks": np.array(rollbacks_of(state) + 1)})
    return _with_policy(state, params, scaling, version)


def afresh(state: ServerState) -> ServerState:
    """For a policy that the user chose: the guard forgets the returns and the policies before it."""
    return state._replace(guard={name: state.guard[name] for name in state.guard.keys() & {"pace", "rollbacks"}})


def _with_policy(state: ServerState, params: Floats, scaling: Floats, version: int) -> ServerState:
    guard = state.guard | {"restored": np.array([version, state.round])}
    return state._replace(params=params, scaling=scaling, guard=guard)


def _snapshot(state: ServerState) -> State:
    own = {"params": state.params, "scaling": state.scaling, "version": np.array(version_of(state))}
    return own | join_states({"memory": state.memory, "moments": state.moments, "own": state.own})


def _records(stored: State, agents: int) -> State:
    """A copy, with room for any new agents."""
    records = {name: np.full(agents, 0.0 if name in _COUNTS else math.nan) for name in (*_COUNTS, *_FIGURES)}
    for name, column in stored.items():
        records[name][: len(column)] = column
    return records


@np.errstate(invalid="ignore", divide="ignore")
def _add_returns(past: State, reports: Admitted) -> Floats:
    """Gives how far each agent's last two returns lie below its best level, in clear falls. NaN if that is unknown."""
    is_new = ~np.isnan(reports.returns)
    if "episodes" in reports.values:  # an agent repeats its last return until another episode ends
        is_new &= reports.values["episodes"] != past["episodes"][reports.agents]
        past["episodes"][reports.agents] = reports.values["episodes"]
    agents, returns = reports.agents[is_new], reports.returns[is_new].clip(-1e100, 1e100)
    own = {name: column[agents] for name, column in past.items()}
    past["recent"][agents] = np.where(own["seen"], (returns + own["last"]) / 2, returns)
    margin, doubt = _margins(past)
    shortfall = (past["best"] - past["recent"]) / margin

    # A change counts as noise only one return later, so that the first half of a fall cannot excuse the second.
    past["changes"][agents] = changes = own["changes"] + ~np.isnan(own["change"])
    past["noise"][agents] = _blend(own["noise"], own["change"], np.maximum(1 / changes, _NOISE_RATE))
    # A jump of most agents widens the margin by a fixed factor. So the guard learns to bear a weekly dip, but slowly.
    change, jump = (returns - own["last"]) ** 2 / 2, margin[agents] ** 2
    bounded = jump / (_DEVIATIONS * doubt) ** 2 * (1 + _WIDENING * np.minimum(changes + 1, 1 / _NOISE_RATE))
    is_jump = (change > jump) & (jump > 0)
    is_shared = max((is_jump & (sign * (returns - own["last"]) > 0)).sum() for sign in (1, -1)) > len(agents) / 2
    past["change"][agents] = np.where(is_jump & is_shared, bounded, change)

    for name in ("age", "seen", "proof"):
        own[name] = past[name][agents] = own[name] + 1
    past["last"][agents] = returns
    past["level"][agents] = level = _blend(own["level"], returns, np.maximum(1 / own["seen"], _LEVEL_RATE))
    best = _blend(own["best"], level, np.where(own["age"] <= _PROOF, 1 / own["age"], _BEST_RATE))
    past["best"][agents] = np.where(own["seen"] > _PROOF, np.maximum(best, level), best)
    return np.asarray(shortfall)


def _margins(past: State) -> tuple[Any, float]:
    """Each agent's clear fall, and the factor by which it is wider because the noise rests on few returns.

    Before any noise is known, the differences between agents stand in for it.
    """
    noise = np.where(np.isnan(past["noise"]), past["change"], past["noise"])
    if len(known := noise[~np.isnan(noise)]):
        usual, samples = middle(known), past["changes"].sum() + len(known)
    else:
        known = past["last"][~np.isnan(past["last"])]
        usual = 2 * middle((known - middle(known)) ** 2) if len(known) > 2 else math.inf
        samples = max(len(known) - 1, 1)
    doubt = 1 + _DOUBT / samples
    return doubt * np.maximum(_DEVIATIONS * np.sqrt(np.fmax(noise, usual)), _LEAST_FALL * abs(past["best"])), doubt


def _blend(old: Floats, new: Floats, rate: Any) -> Floats:
    """Either may be unknown."""
    return np.where(np.isnan(old), new, np.where(np.isnan(new), old, old + rate * (new - old)))
