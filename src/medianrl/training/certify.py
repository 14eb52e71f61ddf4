"""Certifying a trained policy on fresh episodes."""

import math
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from medianrl.core import machine
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.streams import stream_key
from medianrl.envs.catalogue import open_task
from medianrl.models.model import Policy
from medianrl.models.module import Code, with_code
from medianrl.options.commands import Certification
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import check_fit, sample_returns
from medianrl.storage.policy_file import load_policy
from medianrl.theory.held_out import Panel, lower_bounds
from medianrl.training.summary import confidence, rounded_down

_LIES = {"up": math.inf, "down": -math.inf, "silent": math.nan}
_MOST_EPISODES = 50_000_000  # every return is kept, and copied a few times
_LARGEST_RETURN = 1e50


@dataclass(frozen=True)
class Certificate:
    """`str` gives it as a sentence."""

    bound: float
    """On the mean undiscounted return, or on the gain in it."""
    delta: float
    agents: int
    tolerate: int
    episodes: int
    return_range: tuple[float, float]
    is_gain: bool
    greedy: bool
    per_agent: tuple[float, ...] | None
    """If the agents' tasks differ: a bound for each on its own task, which rests on that agent's word."""

    def __str__(self) -> str:
        sure = confidence(self.delta)
        subject = "greedy " * self.greedy + ("mean gain over the other policy" if self.is_gain else "mean return")
        liars = f", even if {self.tolerate} of the {self.agents} evaluators lie" if self.tolerate else ""
        claim = f"{sure} the {subject} is at least {rounded_down(self.bound)}"
        if self.per_agent is None:
            return f"{claim}{liars}\nThis assumes that the honest evaluators share one task."
        lines = [f"  agent {agent}: at least {rounded_down(bound)}" for agent, bound in enumerate(self.per_agent)]
        heading = f"The tasks differ. Separately, {sure}, each honest agent's own bound holds on its own task:"
        return "\n".join([f"{claim} on the best honest agent's task{liars}", heading, *lines])


@dataclass(frozen=True)
class Claim:
    """What is to be certified, and by how many. It is fixed before any episode is played."""

    policies: tuple[Policy, ...]
    """The one in question, and for a gain its rival."""
    agents: int
    tolerate: int
    asked: Certification

    @staticmethod
    def of(policy: Policy, options: Options, asked: Certification) -> Claim:
        agents, tolerate = _evaluators(options, asked)
        return Claim(
            (policy,) if asked.against is None else (policy, _rival(asked.against, policy)), agents, tolerate, asked
        )

    def certificate(self, low: float, high: float, bounds: Callable[[float, float], Floats], each: bool) -> Certificate:
        """`bounds(width, failure)` are the evaluators' reports, with NaN for none. `each` asks for `per_agent`."""
        asked, is_gain = self.asked, len(self.policies) > 1
        least, greatest = (low - high, high - low) if is_gain else (low, high)

        def reports(failure: float) -> Floats:
            return np.clip(bounds(greatest - least, failure), least, greatest)

        panel = Panel.choose(self.agents, self.tolerate, asked.delta)
        bound = max(panel.verdict(reports(panel.failure)), least)
        own = tuple(np.fmax(reports(asked.delta / self.agents), least).tolist()) if each else None
        return Certificate(
            bound, asked.delta, self.agents, self.tolerate, asked.episodes, (low, high), is_gain, asked.greedy, own
        )


def certify_policy(policy: Policy, options: Options, asked: Certification) -> Certificate:
    claim = Claim.of(policy, options, asked)
    stream = stream_key(options.seed if asked.seed is None else asked.seed, "certificate")
    with closing(open_task(options.model_copy(update={"agents": claim.agents}))) as task:
        low, high = checked_range(asked.return_range or task.returns)
        for rival in claim.policies[1:]:
            check_fit(rival, task, "against: the policy")
        workers, agents = options.workers or machine.cores(), range(claim.agents)
        samples = sample_returns(task, workers, claim.policies, stream, agents, asked.episodes, asked.greedy, low, high)

    def reports(width: float, failure: float) -> Floats:
        bounds: Floats = lower_bounds(samples, width, failure, asked.inequality)
        bounds[claim.agents - asked.byzantine :] = _LIES[asked.lie]
        return bounds

    return claim.certificate(low, high, reports, task.agents_differ)


def _evaluators(options: Options, asked: Certification) -> tuple[int, int]:
    agents = asked.agents or options.agents
    most = (agents - 1) // 2
    inherited = options.tolerate if options.tolerate and agents == options.agents else most
    tolerate = inherited if asked.tolerate is None else asked.tolerate
    if tolerate > most:
        raise InputError(f"tolerate: at most {most} of {agents} evaluators may lie, not {tolerate}")
    if asked.byzantine > tolerate:
        raise InputError(f"byzantine: {asked.byzantine} liars are more than the {tolerate} that the certificate allows")
    if agents * asked.episodes > _MOST_EPISODES:
        raise InputError(f"episodes: agents x episodes must be at most {_MOST_EPISODES:,}")
    return agents, tolerate


def _rival(given: Any, own: Policy) -> Policy:
    """One from a file runs on the same module as `own`."""
    try:
        policy = getattr(given, "policy", given)
        if isinstance(given, str | os.PathLike):
            code = getattr(own.model, "code", Code())
            policy = with_code(load_policy(given), code.factory, code.device)
    except InputError as error:
        raise InputError(f"against: {error}") from None
    if not isinstance(policy, Policy):
        raise InputError(f"against: must be a run, a run folder or a policy, not {type(given).__name__}")
    return policy


def checked_range(known: tuple[float, float] | None) -> tuple[float, float]:
    if not known:
        raise InputError("return_range: this environment's is not known; state its least and greatest return")
    low, high = known
    if low > high:
        raise InputError(f"return_range: give the least return first, not {low:g} and then {high:g}")
    if not max(-low, high) <= _LARGEST_RETURN:
        raise InputError(f"return_range: must lie within {-_LARGEST_RETURN:g} to {_LARGEST_RETURN:g}")
    return float(low), float(high)
