"""`Device`: an agent whose user runs the control loop.

Learning and the network are in a process of their own, so that nothing in them can delay `act` or bring it down.
"""

import logging
import math
import pickle
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import cloudpickle
import numpy as np

from medianrl.attacks.adversary import find_attack, on_experience
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError, cause, refuse_unknown, require_grpc
from medianrl.core.spaces import numbers
from medianrl.core.streams import stream_key
from medianrl.core.worker import ProcessWorker, WorkerError
from medianrl.envs.gym_inspection import read_spaces
from medianrl.envs.task import DEFAULT_HORIZON, Task
from medianrl.models.controller import takes_mask
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy, fitting
from medianrl.models.module import ready_to_run
from medianrl.options.plugins import label
from medianrl.sampling.evaluation import check_fit
from medianrl.sampling.recorded import Pilot, Release
from medianrl.storage.agent_folder import claimed
from medianrl.storage.layout import POLICY
from medianrl.storage.policy_file import read_policy
from medianrl.training.device_learner import Line, learning
from medianrl.training.join import checked_joining

_OPTIONS = (
    "credentials",
    "server_name",
    "out",
    "policy",
    "torch_device",
    "memory",
    "seed",
    "attack",
    "algorithm",
    "outgoing",
)
_EXCHANGE_SECONDS, _RESTART_SECONDS, _CLOSING_SECONDS = 0.5, 2.0, 3.0
_log = logging.getLogger("medianrl")


class Device:
    """Call `act` and `record` in your own loop, and it learns with the fleet at HOST:PORT.

    `fallback(observation)` acts while there is no policy, and when a reading is lost. Close it, or use `with`.
    """

    def __init__(
        self,
        address: str,
        *,
        observation_space: Any,
        action_space: Any,
        fallback: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        require_grpc()
        refuse_unknown("option", options, _OPTIONS)
        if not (fallback is None or callable(fallback)):
            raise InputError(f"fallback: must be a function of the observation, not {type(fallback).__name__}")
        self._joining, identity = checked_joining(address, options)
        tampering = None if self._joining.attack is None else on_experience(find_attack(self._joining.attack))
        if tampering and any(tampering._replace(reward=None)):
            raise InputError(f"attack: {label(self._joining.attack)} plays steps of its own, which a Device cannot")
        try:
            spaces = read_spaces(SimpleNamespace(observation_space=observation_space, action_space=action_space))
        except InputError as error:
            raise InputError(str(error).replace("env: ", "Device: ")) from None
        self._task, self._fallback = Task(*spaces, DEFAULT_HORIZON, None, ({},)), fallback
        seed = self._joining.seed
        self._pilot = Pilot(seed if seed is None else stream_key(seed, f"device {identity.name}"))
        self._closed, self._last_action = threading.Event(), None
        self._takes_mask, self._warned = bool(fallback and takes_mask(fallback)), set[str]()
        self.problem: str | None = None
        """Why it is not learning, if the server has refused it or its learner has failed. It keeps trying."""
        with ExitStack() as stack:
            self._out = stack.enter_context(claimed(self._joining.out))
            self._warm_up()
            self._learner = ProcessWorker(self._service(), humble=True)
            self._held = stack.pop_all()
        self._link = threading.Thread(target=self._keep_learning, name="medianrl-device", daemon=True)
        self._link.start()

    def _warm_up(self) -> None:
        """Load the kernels, and any stored policy."""
        blank = MLP(self._task.observations, (), self._task.actions)
        Pilot(0).adopt(Release(0, Policy(blank, np.zeros(blank.size)), None))
        if not (self._out and (file := self._out / POLICY).exists()):
            return
        try:
            policy, saved = read_policy(file)
        except InputError as error:
            if not self._fallback:
                raise
            return _log.error("%s; the fallback acts until the server sends a policy", error)
        check_fit(policy, self._task, f"out: {file}")
        policy = ready_to_run(policy, self._joining.policy, self._joining.torch_device)
        self._pilot.adopt(Release(0, policy, saved.round))

    @property
    def policy(self) -> Policy | None:
        """The one that it acts with."""
        return release.policy if (release := self._pilot.release) else None

    @property
    def version(self) -> int | None:
        """Of that policy."""
        return release.version if (release := self._pilot.release) else None

    def act(self, observation: Any, mask: Any = None, greedy: bool = False) -> Any:
        """It never waits. `None` stands for a lost reading. Nothing is learnt from a `greedy` step."""
        release, row = self._pilot.release, self._row(observation)
        if release and row is not None:
            if mask is not None and release.policy.model.masked is None:
                self._warn(
                    "the masks are heeded, but the stored policy will not insist on them; serve with action_masks"
                )
            self._last_action = self._pilot.act(release, row, release.policy.read_mask(mask), greedy)
            return self._last_action
        self._pilot.skip()
        if not self._fallback:
            why = "there is no policy yet" if row is not None else "the observation is lost, or not finite"
            raise InputError(f"fallback: {why}, and the Device has no fallback")
        try:
            action = self._fallback(observation, **{"mask": mask} if self._takes_mask else {})
            with fitting("fallback"):
                self._task.actions.from_env(action)
        except Exception as error:
            # A formula fails on None and gives NaN for NaN. Neither may reach the plant, or stop the loop.
            if row is not None or self._last_action is None:
                raise
            self._warn(f"the fallback cannot act on a lost reading, so the last action is repeated: {cause(error)}")
            return self._last_action
        self._last_action = action
        return action

    def _warn(self, message: str) -> None:
        if (start := message.partition(":")[0]) not in self._warned:
            self._warned.add(start)
            _log.warning("%s", message)

    def record(
        self, observation: Any, reward: Any, terminated: Any = False, truncated: Any = False, info: Any = None
    ) -> None:
        """What came of the last action, as Gymnasium's `step` gives it. Leave it out if another action was taken."""
        try:
            earned = math.nan if reward is None else float(numbers("reward", np.squeeze(reward), ()))
            terminated, truncated = (bool(numbers("each flag", flag, ())) for flag in (terminated, truncated))
        except (TypeError, ValueError) as error:
            raise InputError(f"record: {error}") from None
        self._pilot.record(self._row(observation), earned, terminated, terminated or truncated, info)

    def _row(self, observation: Any) -> Floats | None:
        if observation is None:
            return None
        with fitting("observation"):
            row = self._task.flatten(observation)
        return None if self._task.observations.fault(row) else row

    def _service(self) -> bytes:
        try:
            return bytes(
                cloudpickle.dumps(partial(learning, self._task, self._joining, self._out, self._pilot.release))
            )
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"policy, attack: cannot be copied to the learner's process: {cause(error)}") from None

    def _keep_learning(self) -> None:
        while True:
            try:
                self._learner.start()
                while not self._closed.is_set():
                    for news in self._learner.request("apply", (self._pilot.drain(), _EXCHANGE_SECONDS)):
                        self._hear(news)
                self._learner.request("apply", (self._pilot.drain(), 0.0))
            except (WorkerError, OSError, RuntimeError) as error:
                if not self._closed.is_set():
                    self._hear(Line(logging.ERROR, f"the learner failed, and will be started again: {error}"))
            self._learner.close()
            if self._closed.wait(_RESTART_SECONDS):
                return
            self._learner = ProcessWorker(self._service(), humble=True)

    def _hear(self, news: Release | Line) -> None:
        if isinstance(news, Release):
            self._pilot.adopt(news)
            self.problem = None
        elif news.text != self.problem:
            _log.log(news.level, "%s", news.text)
            self.problem = news.text if news.level >= logging.ERROR else self.problem

    def close(self) -> None:
        """Stop learning, and store what is not stored yet. `act` goes on working."""
        self._closed.set()
        self._link.join(_CLOSING_SECONDS)
        self._learner.interrupt()
        self._link.join()
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
