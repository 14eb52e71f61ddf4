"""The attacks that a run can name, and the adversary that runs one on the reports before the server sees them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from medianrl.algorithms.defence import Admitted, Defence
from medianrl.algorithms.root import Root
from medianrl.attacks import backdoor, basic, experience, searching, stealthy
from medianrl.attacks.attack import Attack, View
from medianrl.core.arrays import Floats, Ints, State, join_states, state_of
from medianrl.core.errors import InputError, unknown_name
from medianrl.core.messages import Replies, Report, Request, Tampering
from medianrl.core.streams import generator, stream_key
from medianrl.envs.task import Task
from medianrl.learners.base import merge, split
from medianrl.models.model import Model, Policy
from medianrl.options.plugins import build_named, copy_state, is_long_form, label, with_state
from medianrl.options.schema import EXPERIENCE_HOOKS, Options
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
    "backdoor": backdoor.Backdoor,
    "sleepernets": backdoor.SleeperNets,
    "boundary-split": backdoor.BoundarySplit,
    "two-faced": basic.TwoFaced,
    "mimic": basic.Mimic,
    "avg-zero": basic.AverageZero,
    "random-action": experience.RandomAction,
    "action-flip": experience.ActionFlip,
    "observation-noise": experience.ObservationNoise,
    "reward-flip": experience.RewardFlip,
    "reward-noise": experience.RewardNoise,
    "non-finite": basic.NonFinite,
    "silent": basic.Silent,
    "none": Attack,
}
_POISONED, _OBSERVED = "(poisoned)", 256


def find_attack(given: Any, agents: int = sys.maxsize, model: Model | None = None) -> Any:
    attack = build_named("attack", given, ATTACKS, EXPERIENCE_HOOKS)
    try:
        if isinstance(attack, Attack):
            attack.check_fit(agents, len(model.output_bias) if model else sys.maxsize)
            if model:
                attack.check_model(model)
    except InputError as error:
        raise type(error)(f"attack {label(given).partition('(')[0].strip()}: {error}") from None
    return attack


def on_reports(attack: Any) -> Callable[[View, State], Any]:
    """A user's is `function(view) -> rows`, or `function(view, state) -> (rows, state)`."""
    if not callable(attack):
        return Attack()
    takes_state = is_long_form(f"attack {label(attack)}", attack, "view", "view, state")
    return attack if takes_state else lambda view, state: (attack(view), state)


def on_experience(attack: Any) -> Tampering | None:
    for name in dir(attack):
        if name in EXPERIENCE_HOOKS:
            is_long_form(
                f"attack {label(attack)}: {name}", getattr(attack, name), f"{name.removeprefix('alter_')}, play"
            )
        elif name.startswith("alter_"):
            raise InputError(f"attack {label(attack)}: {unknown_name('method', name, EXPERIENCE_HOOKS)}")
    observe, act, reward = (getattr(attack, hook, None) for hook in EXPERIENCE_HOOKS)
    tampering = Tampering(observe, act, reward, getattr(attack, "takes_random_actions", False))
    return tampering if any(tampering) else None


class Target(NamedTuple):
    """The server, as attackers know it in one look."""

    defence: Defence
    rule_state: State
    root: Root | None = None
    recalled: Admitted | None = None

    def of_row(self, row: int) -> Target:
        return self._replace(rule_state=state_of(self.rule_state, row), root=self.root and self.root.of_row(row))


class Corrupted(NamedTuple):
    messages: Mapping[int, Any]
    state: State
    figures: dict[str, float]
    received: Sequence[Mapping[int, Any]] = ()
    """Without a server: the messages that each agent gets."""


Ask = Callable[[Request, Ints, State], tuple[Replies, State]]
"""A transport's `ask`."""
Poisoned = Callable[..., Floats]


class Adversary:
    """Alters the attackers' experience, and replaces their reports on the way to the server."""

    def __init__(self, options: Options, model: Model, task: Task) -> None:
        self._options, self._model, self._task = options, model, task
        self._piece = find_attack(options.attack, options.agents, model if options.byzantine else None)
        self._attack, self._tampering = on_reports(self._piece), on_experience(self._piece)
        self._name = f"attack {label(options.attack)}"
        self._seen: tuple[int, Floats] | None = None

    @cached_property
    def _sampler(self) -> Sampler:
        return open_sampler(self._task, 1)

    def _observe(self, policy: Policy, round: int) -> Floats:
        """Played once in a round."""
        if not self._seen or self._seen[0] != round:
            self._seen = round, self._play(policy, round, "attackers' play")
        return self._seen[1]

    def _play(self, policy: Policy, round: int, purpose: str) -> Floats:
        """Some observations, from the last agent's environment."""
        stream, last = stream_key(self._options.seed, purpose, round), self._options.agents - 1
        played = self._sampler.play_segments(SegmentJob(policy, stream, np.array([last]), _OBSERVED), {})
        return np.asarray(np.nan_to_num(played.segments.observations[0]))

    def close(self) -> None:
        if "_sampler" in vars(self):
            self._sampler.close()

    def attackers(self, round: int) -> list[int]:
        agents, count = self._options.agents, self._options.byzantine
        if self._options.attackers == "fixed":
            return list(range(agents - count, agents))
        return sorted(generator(self._options.seed, "attackers", round).choice(agents, count, replace=False).tolist())

    def measure(self, policy: Policy, round: int) -> dict[str, float]:
        """How well the attack has worked on the policy after that round, if it can tell."""
        if not (self._options.byzantine and isinstance(self._piece, Attack) and hasattr(self._piece, "measure")):
            return {}
        return dict(self._piece.measure(policy, partial(self._play, policy, round, "attackers' measure")))

    def ask(self, ask: Ask, request: Request, agents: Ints, state: State) -> tuple[Replies, State]:
        """`ask`, while the attackers among the agents tamper with their experience."""
        if not (self._tampering and self._options.byzantine):
            return ask(request, agents, state)
        is_attacker, tampered = (
            np.isin(agents, self.attackers(request.round)),
            request._replace(tampering=self._tampering),
        )
        calls = [
            (own, np.flatnonzero(who)) for own, who in [(request, ~is_attacker), (tampered, is_attacker)] if who.any()
        ]
        return merge([ask(own, *split(agents, state, [part])[0]) for own, part in calls], [part for _, part in calls])

    def corrupt(
        self, request: Request, reports: Mapping[int, Report], state: State, target: Target, agents: State, ask: Ask
    ) -> Corrupted:
        """What the server gets in place of `reports`. `agents` is the agents' state before the request.

        What `view.poisoned` asks for round after round builds up in momentum and critics, like real experience.
        So each kind has a learner's state of its own, for all who may attack. It is dropped after a round without it.
        """
        options, kept = self._options, {}
        if not options.byzantine:
            return Corrupted(reports, state, {}, [reports] * options.agents * request.serverless)
        first = options.agents - options.byzantine if options.attackers == "fixed" else 0
        candidates = np.arange(first, options.agents)

        @cache
        def play(random_actions: bool, reward_scale: float) -> Mapping[int, Report]:
            name = f"{_POISONED} {random_actions} {reward_scale}"
            tampering = Tampering(None, None, lambda rewards, _: reward_scale * rewards, random_actions, name)
            before = state_of(state, name) or {key: rows[-len(candidates) :] for key, rows in agents.items()}
            replies, kept[name] = ask(request._replace(tampering=tampering), candidates, before)
            return replies.reports

        def poisoned(attackers: Ints, random_actions: bool = False, reward_scale: float = 1.0) -> Floats:
            played = play(bool(random_actions), float(reward_scale))
            failed = {"gradient": np.zeros(request.fields["gradient"])}
            return np.array([played.get(agent, failed)["gradient"] for agent in attackers])

        if options.secret_coins:
            defence = replace(target.defence, seed=stream_key(options.seed, "attackers' guess"))
            target = target._replace(defence=defence, root=target.root and target.root.guessed())
        own = {name: array for name, array in state.items() if not name.startswith(_POISONED)}
        attack = self._corrupt_each_row if request.rows is not None else self._corrupt
        result = (self._tell_each if request.serverless else attack)(request, reports, own, target, poisoned)
        return result._replace(state=result.state | join_states(kept))

    def _tell_each(
        self, request: Request, reports: Mapping[int, Report], state: State, target: Target, poisoned: Poisoned
    ) -> Corrupted:
        """Each honest agent is attacked on its own. The attackers tell each other the truth."""
        attackers, parts = self.attackers(request.round), {}
        for agent in range(self._options.agents):
            own = state_of(state, name := f"{agent} {request.look}")
            parts[name] = Corrupted(reports, own, {})
            if agent not in attackers:
                parts[name] = self._corrupt(request.of_row(agent), reports, own, target.of_row(agent), poisoned, agent)
        received = [part.messages for part in parts.values()]
        state = state | join_states({name: part.state for name, part in parts.items()})
        return Corrupted(received[0], state, next(iter(parts.values())).figures, received)

    def _corrupt_each_row(
        self, request: Request, reports: Mapping[int, Report], state: State, target: Target, poisoned: Poisoned
    ) -> Corrupted:
        """The agents that play one row of the parameters are attacked on their own."""
        assert request.rows is not None
        parts = {}
        for row in range(len(request.params)):
            group = {agent: report for agent, report in reports.items() if request.rows[agent] == row}
            parts[row] = self._corrupt(request.of_row(row), group, state_of(state, row), target.of_row(row), poisoned)
        messages = {agent: message for part in parts.values() for agent, message in part.messages.items()}
        return Corrupted(messages, join_states({row: part.state for row, part in parts.items()}), {})

    def _corrupt(
        self,
        request: Request,
        reports: Mapping[int, Report],
        state: State,
        target: Target,
        poisoned: Poisoned,
        recipient: int = -1,
    ) -> Corrupted:
        """Rows go out as the attack made them: judging them is the server's job. A failed agent stays silent."""
        attackers = [agent for agent in self.attackers(request.round) if agent in reports]
        if not attackers:
            return Corrupted(reports, state, {})
        messages: dict[int, Any] = dict(reports)
        own = np.array([messages.pop(agent)["gradient"] for agent in attackers])
        honest = np.array([report["gradient"] for report in messages.values()]).reshape(-1, own.shape[1])

        def trying(aggregate: Callable[..., Any], rows: Floats, agents: Ints) -> Any:
            episodes = len(request.episodes) or 1
            return aggregate(rows, agents, request.round, target.rule_state, episodes, target.root)[0].vector

        defence, recalled, place = target.defence, target.recalled, request.episodes.start + request.look

        view = View(
            honest,
            own,
            request.learnt,
            request.round,
            np.array([*messages, *attackers]),
            policy := Policy(self._model, request.params, request.scaling),
            partial(self._observe, policy, request.round),
            partial(poisoned, np.array(attackers)),
            partial(trying, defence.apply_rule),
            partial(trying, defence.aggregate),
            (self._options.seed, f"attack from episode {place}" + f" on {recipient}" * (recipient >= 0)),
            defence.rule.ignores_axes(),
            recipient,
            (recalled.values["gradient"], recalled.agents) if recalled and len(recalled.agents) else None,
        )
        rows, state = with_state(self._name, self._attack(view, copy_state(self._name, state)), "rows")
        rows = [None] * len(attackers) if rows is None else rows
        if not np.iterable(rows) or len(rows := list(rows)) != len(attackers):
            raise InputError(f"{self._name}: must return one row per attacker, shape {own.shape}")
        for agent, row in zip(attackers, rows, strict=True):
            if row is not None:
                fields = row if isinstance(row, dict) else {"gradient": row}
                messages[agent] = {**reports[agent], **{name: _as_sent(name, value) for name, value in fields.items()}}
        return Corrupted(messages, state, view.figures)


def _as_sent(field: str, value: Any) -> Any:
    """Lists and whole numbers stand for floats."""
    try:
        return value if field == "round" else np.asarray(value).astype(np.float64, casting="same_kind", copy=False)[()]
    except TypeError, ValueError:
        return value
