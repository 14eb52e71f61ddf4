"""The result of training."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medianrl.core import machine
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.signals import exit_on_sigterm
from medianrl.core.streams import stream_key
from medianrl.envs.catalogue import open_task
from medianrl.models.model import Policy
from medianrl.models.module import ready_to_run, with_code
from medianrl.options.commands import Certification, Evaluation, FleetCertification
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import play_returns
from medianrl.storage.agent_log import AgentLog
from medianrl.storage.history import Columns, read_agent_log, read_metrics
from medianrl.storage.layout import OPTIONS, read_manifest
from medianrl.storage.options_file import load_options
from medianrl.storage.policy_file import Saved, read_policy
from medianrl.storage.trust import Untrusted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from medianrl.training.certify import Certificate


@dataclass(frozen=True, eq=False)
class Run:
    """Its methods import Matplotlib, SciPy and the like when they are called, since those are slow to import."""

    options: Options
    policy: Policy = field(repr=False)
    metrics: Columns = field(repr=False)
    """One array per column of metrics.csv."""
    dropped: dict[str, int]
    """How many reports the server dropped, by reason."""
    stopped: str | None
    """Why: "rounds", "target", "budget", "callback", "interrupted" or "error". None if it runs still, or was killed."""
    _agent_log: Callable[[], AgentLog] = field(repr=False)
    _untrusted: Untrusted = field(default=Untrusted(), repr=False)
    peers: Sequence[Policy] = field(default=(), repr=False)
    """Each agent's own policy, after training without a server."""

    @property
    def params(self) -> Floats:
        return self.policy.params

    @cached_property
    def agents(self) -> AgentLog:
        """What the server saw of each agent in each round."""
        log = self._agent_log()
        log.momentum = 0.0 if self.options.segment else self.options.momentum
        log.audited = bool(self.options.audit)
        return log

    @exit_on_sigterm()
    def evaluate(
        self, episodes: int = 100, greedy: bool = False, seed: int | None = None, agent: int | None = None
    ) -> Floats:
        """The undiscounted returns of episodes that training never saw. The same seed plays the same episodes.

        If the agents' environments differ and no `agent` is chosen, there is a row for each.
        """
        asked = Evaluation.check({"episodes": episodes, "greedy": greedy, "seed": seed, "agent": agent})
        self._untrusted.check_playing(self.options)
        each = asked.agent is None and len(self.options.agent_env_args) > 1
        options = self.options if each else self.options_of(asked.agent or 0)
        stream = stream_key(options.seed if asked.seed is None else asked.seed, "evaluation")
        with closing(open_task(options)) as task:
            workers, agents = options.workers or machine.cores(), range(options.agents) if each else [asked.agent or 0]
            returns = play_returns(task, workers, self.policy, stream, agents, asked.episodes, asked.greedy)
        return returns if each else returns[0]

    def options_of(self, agent: int) -> Options:
        """The options with that agent alone."""
        if agent >= self.options.agents:
            raise InputError(f"agent: must be below the run's {self.options.agents} agents, not {agent}")
        own = self.options.agent_env_args[agent : agent + 1]
        return self.options.model_copy(update={"agents": 1, "agent_env_args": own})

    @exit_on_sigterm()
    def certify(self, **options: Any) -> Certificate:
        """A lower bound on the mean return that lying evaluators cannot raise. See docs/reference/guarantees.md.

        With `credentials` or another of a server's options, the evaluators are the agents that join.
        """
        fleet = {name: options.pop(name, None) for name in FleetCertification.model_fields}
        on_fleet = any(value is not None for value in fleet.values())
        self._untrusted.check_playing(self.options, fleet if on_fleet else None)
        if on_fleet:
            from medianrl.training.serve import certify_on_fleet

            return certify_on_fleet(self.policy, self.options, Certification.check(options), fleet)

        from medianrl.training.certify import certify_policy

        return certify_policy(self.policy, self.options, Certification.check(options))

    def export_onnx(self, file: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the greedy policy, with its scaling and clipping."""
        return self.policy.export_onnx(file, overwrite)

    @exit_on_sigterm()
    def render(self, file: str | os.PathLike[str], **options: Any) -> float:
        """Write one episode as a GIF, and give its return. The options are `greedy`, `seed`, `agent`, `overwrite`."""
        from medianrl.training.render import render_episode

        self._untrusted.check_playing(self.options)
        return render_episode(self, file, options)

    def plot(self) -> Figure:
        """The learning curve. For a certified run, also the guarantee."""
        from medianrl.training.figures import learning_curve

        return learning_curve(self.options, self.metrics)

    def plot_agents(self) -> Figure:
        """Each agent's distance from the aggregate, round by round."""
        from medianrl.training.figures import agent_picture

        return agent_picture(self.options, self.agents)


def load_run(folder: str | os.PathLike[str], *, trust: bool = False, **changes: Any) -> Run:
    """`changes` replace stored options, such as an `env` that was a Python object. Loading runs no code.

    With `trust`, playing the run's policy may call whatever the folder's options name.
    """
    run, saved = read_run(folder, changes, trust)
    saved.log(folder)
    return run


def read_run(folder: str | os.PathLike[str], changes: Mapping[str, Any], trust: bool) -> tuple[Run, Saved]:
    path = Path(folder).expanduser()
    manifest, options = read_manifest(path), load_options(path, changes)
    policy, saved = read_policy(path)  # before the logs, which a writer keeps ahead of it
    metrics = read_metrics(path, options, saved.round or 0)
    log = partial(read_agent_log, path.absolute(), load_options(path, {}), saved.round or 0)
    untrusted = Untrusted.of(path / OPTIONS, changes, trust)
    if changes.get("policy") is not None:
        policy = ready_to_run(policy, options.policy, options.torch_device)
    else:
        policy = with_code(policy, options.policy and partial(untrusted.make_module, options), options.torch_device)
    return Run(options, policy, metrics.columns(), manifest.dropped, manifest.stopped, log, untrusted), saved


def certify(run: Run | str | os.PathLike[str], *, trust: bool = False, **options: Any) -> Certificate:
    """`Run.certify`, for a run or its folder."""
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"run: must be a run or its folder, which name the environment, not {type(run).__name__}")
    return (run if isinstance(run, Run) else load_run(run, trust=trust)).certify(**options)
