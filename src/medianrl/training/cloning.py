"""`clone`: fitting a policy to a controller, or to logged observations and actions."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from medianrl.algorithms.base import SCALED_CLIP
from medianrl.algorithms.optimizers import choose_optimizer
from medianrl.algorithms.scaling import scaling_from
from medianrl.core.errors import AgentFailure, InputError, refuse_unknown
from medianrl.core.signals import exit_on_sigterm
from medianrl.core.spaces import Box, in_words, numbers
from medianrl.core.streams import generator, stream_key
from medianrl.envs.catalogue import open_task
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.learners.base import observed_moments
from medianrl.learners.cloning import Demonstrations, cloning_gradient, mismatch
from medianrl.models.controller import Controller
from medianrl.models.likelihood import log_softmax
from medianrl.models.mlp import MLP
from medianrl.models.model import GREEDY, SAMPLED, Batch, Policy, fitting
from medianrl.models.module import Module
from medianrl.models.start import new_network, with_exploration
from medianrl.options.commands import CLONING_OPTIONS, Cloning
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import check_fit, open_sampler
from medianrl.sampling.sampler import Job, Sampler
from medianrl.storage.spaces_file import read_spaces

_HIDDEN, _STEP_SIZE = (64, 64), 3e-3
# The controller plays the first stage, and the clone the others. Each is followed by so many updates.
_UPDATES = (400, 400, 400, 400, 1500)
# Noise to try, from the most: a deviation in half ranges, or the chance of another choice than the greedy one.
_NOISES, _USUAL_NOISE = (0.2, 0.1, 0.05, 0.02, 0.01), 0.1
# The noise may cost this share of the return.
_COST_OF_NOISE = 0.1
# Logged actions are clipped to their bounds, unless this share of them is this many half ranges beyond.
_OVERSHOOT = 0.25
_FEWEST_SCORED, _MOST_SCORED, _HELD_OUT = 5, 100, 0.1


class Closeness(NamedTuple):
    """How close a clone came, on steps that it was not fitted to."""

    error: float
    """The share of its greedy choices that differ, or its real actions' root mean square error over their range."""
    is_continuous: bool
    controller_return: float = math.nan
    greedy_return: float = math.nan
    sampled_return: float = math.nan
    """Means over the same episodes. They are NaN for a clone of logs, which plays none."""

    def __str__(self) -> str:
        words = (
            f"are {self.error:.1%} of their range off" if self.is_continuous else f"differ in {self.error:.1%} of steps"
        )
        if not math.isnan(self.controller_return):
            words += (
                f"; its return is {self.greedy_return:.5g}, or {self.sampled_return:.5g} with its noise,"
                f" and the controller's {self.controller_return:.5g}"
            )
        return f"the clone's actions {words}"


class Clone(Policy):
    def __init__(self, policy: Policy, closeness: Closeness) -> None:
        super().__init__(policy.model, policy.params, policy.scaling)
        self.closeness = closeness
        logging.getLogger("medianrl").info("%s", closeness)

    def __repr__(self) -> str:
        return f"<Policy: {self.closeness}>"


@exit_on_sigterm()
def clone(controller: Callable[..., Any] | Policy | None = None, /, **options: Any) -> Clone:
    """A policy that acts like `controller(observation)`, or like the logged `observations` and `actions`.

    Its `closeness` says how well. docs/reference/warm-starts.md has the options.
    """
    refuse_unknown("option", options, [*CLONING_OPTIONS, *Cloning.model_fields])
    own = Options.check({name: options.pop(name, None) for name in CLONING_OPTIONS})
    own, asked = own.with_defaults(agents=len(own.agent_env_args) or 1, workers=1), Cloning.check(options)
    has_logs = any(getattr(asked, name) is not None for name in ("observations", "actions", "starts", "masks"))
    if has_logs == (controller is not None) or (has_logs and (asked.observations is None or asked.actions is None)):
        raise InputError("clone: give either a controller, or both observations and actions")
    if own.given("env") is None and not asked.spaces:
        raise InputError("env: name the environment, or for logs give a spaces file")
    if not (has_logs or callable(controller) or isinstance(controller, Policy)):
        raise InputError(f"controller: must be a function or a policy, not {type(controller).__name__}")
    with closing(read_spaces(asked.spaces, own) if asked.spaces else open_task(own)) as task:
        return (
            _from_logs(asked, own, task) if controller is None else from_controller(controller, own, task, asked.steps)
        )


class _Student:
    def __init__(self, options: Options, task: Task, first: Demonstrations, masked: bool | None) -> None:
        options = options.with_defaults(hidden=() if task.has_states and options.policy is None else _HIDDEN)
        network, scaled = new_network(options, task), task.observations.reals > 0
        units = None
        if isinstance(space := task.actions, Box):  # the actions that were shown give a missing range
            shown = first.actions.mean(axis=0, dtype=float), 2 * first.actions.std(axis=0, dtype=float)
            units = np.where(space.bounded() | (shown[1] == 0), space.units(), shown).tolist()
        clip = SCALED_CLIP if scaled else None
        self._model: MLP | Module = replace(network, scaled=scaled, clip=clip, masked=masked, action_units=units)
        pooled = observed_moments(first.observations[None])[:, 0]
        self._scaling = self._model.fitted_scaling(scaling_from({"pooled": pooled})) if scaled else None
        self._rng, self._optimizer = generator(options.seed, "cloning"), choose_optimizer("soap", self._model)
        self._params, self._memory = self._model.initial_params(self._rng), self._optimizer.start(self._model.size)
        self._step_size = _STEP_SIZE * min(64 / max(network.hidden), 1) if network.hidden else 10 * _STEP_SIZE

    @property
    def policy(self) -> Policy:
        return Policy(self._model, self._params, self._scaling)

    def learn(self, shown: Demonstrations, updates: int) -> None:
        for update in range(updates):
            move, self._memory = self._optimizer.direction(
                cloning_gradient(self.policy, shown, self._rng), self._memory
            )
            self._params += self._step_size * (1 - update / updates) * move

    def with_noise(self, noise: float, shown: Demonstrations) -> Policy:
        params, space = self._params.copy(), self._model.actions
        if isinstance(space, Box):
            exploration = noise * np.array(self._model.action_units)[1]
        else:
            sample = shown.part(slice(None, None, 1) if self._model.memory_size else slice(None, None, 10))
            (logits,), temperatures = sample.part(slice(2000)).forward(self.policy).outputs, np.geomspace(0.01, 100, 81)
            firsts = np.cumsum((0, *space.counts[:-1]))
            kept = [
                np.exp(np.maximum.reduceat(log_softmax(space, logits / each), firsts, 1)).mean()
                for each in temperatures
            ]
            exploration = temperatures[abs(1 - np.array(kept) - noise).argmin()]
        return Policy(with_exploration(self._model, params, exploration), params, self._scaling)


def _from_logs(asked: Cloning, options: Options, task: Task) -> Clone:
    """The environment is never played. The last steps are held out."""
    with fitting("observations"):
        steps = (len(task.observations.parts[0].within(asked.observations)),)
        rows = task.flatten(asked.observations, steps)
    if fault := task.observations.fault(rows):
        row = next(row for row in range(len(rows)) if task.observations.fault(rows[row]))
        raise InputError(f"observations: row {row} {fault}")
    with fitting("actions"):
        actions = task.actions.from_env(asked.actions, steps)
    if isinstance(box := task.actions, Box):
        beyond = abs(np.reshape(asked.actions, actions.shape) - actions) > _OVERSHOOT * box.units()[1]
        if (share := beyond.any(axis=1).mean()) > _OVERSHOOT:
            raise InputError(f"actions: {share:.0%} of them lie far outside {in_words(box)}; are they in other units?")
    starts, masks = np.arange(len(rows)) == 0, np.ones((len(rows), 0), bool)
    if asked.starts is not None:
        with fitting("starts"):
            starts |= numbers("starts", asked.starts, steps) != 0
    if asked.masks is not None:
        if isinstance(task.actions, Box):
            raise InputError("masks: are for discrete actions")
        with fitting("masks"):
            masks = task.actions.read_mask(asked.masks, steps)
        if not task.actions.allows(masks, actions):
            raise InputError("masks: forbid some of the actions that were taken")
    if not (held := int(_HELD_OUT * len(rows))):
        raise InputError(f"observations: {len(rows)} steps are too few to fit a policy and to check it")
    shown = Demonstrations(rows.astype(task.row_type), actions, masks, starts)
    student = _Student(options, task, shown, True if masks.size else options.action_masks)
    student.learn(shown.part(slice(-held)), sum(_UPDATES) // 2)
    error = mismatch(student.policy, shown.part(slice(-held, None)))
    student.learn(shown, sum(_UPDATES) // 2)
    return Clone(student.with_noise(_USUAL_NOISE, shown), Closeness(error, isinstance(task.actions, Box)))


def from_controller(
    controller: Callable[..., Any] | Policy, options: Options, task: Task, steps: int | None = None
) -> Clone:
    """DAgger (Ross, Gordon and Bagnell, 2011): the controller also says what it would do where the clone ends up."""
    if type(task) is Task:
        raise InputError("spaces: cloning a controller plays the environment; without one, clone its logs")
    masked = True if options.action_masks is None and task.gives_masks() else options.action_masks
    teacher = controller
    if not isinstance(teacher, Policy):
        teacher = Policy(Controller(teacher, task.observations, task.actions, task.row_type, masked), np.zeros(0))
    check_fit(teacher, task)
    per_stage = (steps or min(max(50 * task.horizon, 10_000), 50_000)) // len(_UPDATES)
    with closing(open_sampler(task, 1)) as sampler:
        playing = _Playing(sampler, task, options.seed, teacher)
        shown = playing.demonstrations(teacher, 0, per_stage)
        student, episodes = _Student(options, task, shown, masked), int(shown.starts.sum())
        for stage, updates in enumerate(_UPDATES):
            if stage:
                more = playing.demonstrations(student.with_noise(_USUAL_NOISE, shown), stage, per_stage)
                shown = Demonstrations.joined([shown, more])
            student.learn(shown, updates)

        scored = max(min(max(2 * episodes, _FEWEST_SCORED), _MOST_SCORED), len(task.settings))
        theirs, greedy = (playing.mean_return(policy, GREEDY, scored) for policy in (teacher, student.policy))
        for noise in _NOISES:
            sampled = playing.mean_return(policy := student.with_noise(noise, shown), SAMPLED, scored)
            if sampled >= greedy - _COST_OF_NOISE * abs(greedy):
                break
        error = mismatch(policy, playing.demonstrations(policy, len(_UPDATES), per_stage // 2))
    return Clone(policy, Closeness(error, isinstance(task.actions, Box), theirs, greedy, sampled))


class _Playing(NamedTuple):
    """One episode at a time, in each agent's environment in turn."""

    sampler: Sampler
    task: Task
    seed: int
    teacher: Policy

    def _episodes(self, policy: Policy, mode: int, stage: int, recording: bool) -> Iterator[Batch]:
        stream, sites = stream_key(self.seed, "cloning", stage), len(self.task.settings)
        for episode in count():
            agents = np.array([(episode + stage) % sites])
            job = Job(policy, stream, agents, range(episode, episode + 1), mode, recording, observing=recording)
            (batch,) = self.sampler.collect(job, lambda batch: batch)
            if batch.failure and "InputError: the controller" in batch.failure:
                raise InputError(batch.failure.removeprefix("InputError: "))
            if batch.failure or not np.isfinite(batch.returns).all():
                raise AgentFailure(f"the environment failed: {batch.failure or 'a reward is a NaN or an infinity'}")
            yield batch

    def mean_return(self, policy: Policy, mode: int, episodes: int) -> float:
        batches = islice(self._episodes(policy, mode, len(_UPDATES) + 1, False), episodes)
        return float(np.mean([batch.returns for batch in batches]))

    def demonstrations(self, policy: Policy, stage: int, steps: int) -> Demonstrations:
        """At least so many steps of `policy`, and an episode of each site, with what the teacher would have done."""
        episodes, mask_size = [], self.teacher.model.mask_size * (not isinstance(self.task, CompiledTask))
        for batch in self._episodes(policy, GREEDY if policy is self.teacher else SAMPLED, stage, True):
            assert batch.observations is not None
            rows = batch.observations[: batch.lengths[0], 0]
            masks = np.ones((len(rows), mask_size), bool) if batch.masks is None else batch.masks[:, 0]
            actor = self.teacher.model.actor(self.teacher, np.zeros((2, 1), np.uint32), GREEDY)
            actions = np.empty((len(rows), self.task.actions.size), np.float32)
            for time in range(len(rows)):
                actor.act(rows[time : time + 1], 0, masks[time : time + 1] if mask_size else None)
                actions[time] = actor.actions[0]
            episodes.append(Demonstrations(rows, actions, masks, np.arange(len(rows)) == 0))
            if (steps := steps - len(rows)) <= 0 and len(episodes) >= len(self.task.settings):
                break
        return Demonstrations.joined(episodes)
