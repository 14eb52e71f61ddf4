"""The attacks that a run can name, and the adversary that runs one on the reports before the server sees them."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from medianrl.algorithms.defence import Defence
from medianrl.attacks import basic, searching, stealthy
from medianrl.attacks.attack import Attack, View
from medianrl.attacks.backdoor import Backdoor
from medianrl.core.arrays import Floats, Ints, State, join_states, state_of
from medianrl.core.errors import InputError
from medianrl.core.messages import Replies, Report, Request, Tampering
from medianrl.core.streams import generator, stream_key
from medianrl.envs.task import Task
from medianrl.models.model import Model, Policy
from medianrl.options.plugins import build_named, copy_state, label, required_arguments
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_sampler
from medianrl.sampling.sampler import Sampler, SegmentJob

ATTACKS: dict[str, type[Attack]] = {
    "gaussian": basic.Gaussian,
    "sign-flip": basic.SignFlip,
    "ipm": searching.InnerProduct,
    "alie": searching.LittleIsEnough,
    "min-max": basic.MinMax,
    "min-sum": basic.MinSum,
    "normalized": searching.Normalized,
    "trim": basic.Trim,
    "adaptive": searching.Adaptive,
    "steer": searching.Steer,
    "undertow": searching.Undertow,
    "erode": searching.Erode,
    "camouflage": stealthy.Camouflage,
    "drift": stealthy.Drift,
    "nudge": stealthy.Nudge,
    "betray": stealthy.Betray,
    "take-turns": stealthy.TakeTurns,
    "frame": stealthy.Frame,
    "backdoor": Backdoor,
    "mimic": basic.Mimic,
    "avg-zero": basic.AverageZero,
    "random-action": basic.RandomAction,
    "reward-flip": basic.RewardFlip,
    "non-finite": basic.NonFinite,
    "silent": basic.Silent,
    "none": basic.NoAttack,
}
_POISONED, _OBSERVED = "(poisoned)", 256


def build_attack(given: Any, agents: int = sys.maxsize, actions: int = sys.maxsize) -> Callable[[View, State], Any]:
    """A user's attack is `function(view) -> rows`, or `function(view, state) -> (rows, state)`."""
    attack: Callable[..., Any] = build_named("attack", given, ATTACKS)
    if isinstance(attack, Attack):
        attack.check_fit(agents, actions)
    return attack if required_arguments(attack) > 1 else lambda view, state: (attack(view), state)


class Corrupted(NamedTuple):
    messages: Mapping[int, Any]
    state: State
    figures: dict[str, float]


Ask = Callable[[Request, Ints, State], tuple[Replies, State]]
"""A transport's `ask`."""


class Adversary:
    """Replaces the attackers' reports on their way to the server."""

    def __init__(self, options: Options, defence: Defence, model: Model, task: Task) -> None:
        self._options, self._defence, self._model, self._task = options, defence, model, task
        self._attack = build_attack(options.attack, options.agents, len(model.output_bias))
        self._name = f"attack {label(options.attack)}"
        self._seen: tuple[int, Floats] | None = None

    @cached_property
    def _sampler(self) -> Sampler:
        return open_sampler(self._task, 1)

    def _observe(self, policy: Policy, round: int) -> Floats:
        """Played once in a round, in the last agent's environment."""
        if not self._seen or self._seen[0] != round:
            stream, last = stream_key(self._options.seed, "attackers' play", round), self._options.agents - 1
            played = self._sampler.play_segments(SegmentJob(policy, stream, np.array([last]), _OBSERVED), {})
            self._seen = round, np.nan_to_num(played.segments.observations[0])
        return self._seen[1]

    def close(self) -> None:
        if "_sampler" in vars(self):
            self._sampler.close()

    def attackers(self, round: int) -> list[int]:
        agents, count = self._options.agents, self._options.byzantine
        if self._options.attackers == "fixed":
            return list(range(agents - count, agents))
        return sorted(generator(self._options.seed, "attackers", round).choice(agents, count, replace=False).tolist())

    def corrupt(
        self, request: Request, reports: Mapping[int, Report], state: State, rule_state: State, agents: State, ask: Ask
    ) -> Corrupted:
        """What the server gets in place of `reports`. `agents` is the agents' state before the request.

        Tampering that is asked for round after round builds up in momentum and critics, like real experience. So each
        kind has a learner's state of its own, for all who may attack. It is dropped after a round without it.
        """
        options, kept = self._options, {}
        if not options.byzantine:
            return Corrupted(reports, state, {})
        candidates = np.arange(
            options.agents - options.byzantine if options.attackers == "fixed" else 0, options.agents
        )

        @cache
        def play(tampering: Tampering) -> Mapping[int, Report]:
            name = f"{_POISONED} {tampering.random_actions} {tampering.reward_scale}"
            before = state_of(state, name) or {key: rows[-len(candidates) :] for key, rows in agents.items()}
            replies, kept[name] = ask(request._replace(tampering=tampering), candidates, before)
            return replies.reports

        def poisoned(attackers: Ints, random_actions: bool = False, reward_scale: float = 1.0) -> Floats:
            played = play(Tampering(bool(random_actions), float(reward_scale)))
            failed = {"gradient": np.zeros(request.fields["gradient"])}
            return np.array([played.get(agent, failed)["gradient"] for agent in attackers])

        own = {name: array for name, array in state.items() if not name.startswith(_POISONED)}
        attack = self._corrupt if request.rows is None else self._corrupt_each_row
        result = attack(request, reports, own, rule_state, poisoned)
        return result._replace(state=result.state | join_states(kept))

    def _corrupt_each_row(
        self,
        request: Request,
        reports: Mapping[int, Report],
        state: State,
        rule_state: State,
        poisoned: Callable[..., Floats],
    ) -> Corrupted:
        """The agents that play one row of the parameters are attacked on their own."""
        assert request.rows is not None
        parts = {}
        for row, params in enumerate(request.params):
            group = {agent: report for agent, report in reports.items() if request.rows[agent] == row}
            states = state_of(state, row), state_of(rule_state, row)
            parts[row] = self._corrupt(request._replace(params=params), group, *states, poisoned)
        messages = {agent: message for part in parts.values() for agent, message in part.messages.items()}
        return Corrupted(messages, join_states({row: part.state for row, part in parts.items()}), {})

    def _corrupt(
        self,
        request: Request,
        reports: Mapping[int, Report],
        state: State,
        rule_state: State,
        poisoned: Callable[..., Floats],
    ) -> Corrupted:
        """Rows go out as the attack made them: judging them is the server's job. A failed agent stays silent."""
        attackers = [agent for agent in self.attackers(request.round) if agent in reports]
        if not attackers:
            return Corrupted(reports, state, {})
        messages: dict[int, Any] = dict(reports)
        own = np.array([messages.pop(agent)["gradient"] for agent in attackers])
        honest = np.array([report["gradient"] for report in messages.values()]).reshape(-1, own.shape[1])

        def trying(aggregate: Callable[..., Any], rows: Floats, agents: Ints) -> Any:
            return aggregate(rows, agents, request.round, rule_state, len(request.episodes) or 1)[0].vector

        view = View(
            honest,
            own,
            request.learnt,
            request.round,
            np.array([*messages, *attackers]),
            policy := Policy(self._model, request.params, request.scaling),
            partial(self._observe, policy, request.round),
            partial(poisoned, np.array(attackers)),
            partial(trying, self._defence.apply_rule),
            partial(trying, self._defence.aggregate),
            (self._options.seed, f"attack from episode {request.episodes.start + request.look}"),
            self._defence.rule.ignores_axes(),
        )
        result = self._attack(view, copy_state(self._name, state))
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"{self._name}: takes a state, so it must return (rows, state)")
        rows = [None] * len(attackers) if result[0] is None else result[0]
        if not np.iterable(rows) or len(rows := list(rows)) != len(attackers):
            raise InputError(f"{self._name}: must return one row per attacker, shape {own.shape}")
        for agent, row in zip(attackers, rows, strict=True):
            if row is not None:
                fields = row if isinstance(row, dict) else {"gradient": row}
                messages[agent] = {**reports[agent], **{name: _as_sent(name, value) for name, value in fields.items()}}
        return Corrupted(messages, copy_state(self._name, result[1]), view.figures)


def _as_sent(field: str, value: Any) -> Any:
    """Lists and whole numbers stand for floats."""
    try:
        return value if field == "round" else np.asarray(value).astype(np.float64, casting="same_kind", copy=False)[()]
    except TypeError, ValueError:
        return value
