"""The defaults that depend on the task, the algorithm or the starting policy."""

from collections.abc import Iterable, Mapping

from medianrl.config import Options, foreign_options
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.errors import InputError, NotApplicable
from medianrl.policies.policy import Policy
from medianrl.server.rival_defaults import PUBLISHED
from medianrl.spaces import Box

_SCALED_CLIP, _CERTIFIED_CLIP = 10.0, 1.0
# A certified run's default budget allows about this many steps: some minutes' worth at most.
_COMPILED_STEPS, _PYTHON_STEPS = 5_000_000_000, 20_000_000

_WITH_CRITIC = ("gm-fedreinforce", "ensemble")


def idle_options(options: Options, task: Task) -> dict[str, str]:
    """The options that can have no effect on this run, each with the reason."""
    idle = {
        name: f"is an option of the algorithm {owner}, not of {options.algorithm}"
        for name, owner in foreign_options(options.algorithm).items()
    }
    no_reals, unscaled = "the observations hold no real numbers", options.scale_observations is False
    new_softmax = options.init is None and not isinstance(task.actions, Box)
    for name, is_idle, reason in [
        ("trace", options.trace != 1 and not options.critic, "there is no critic; give critic too"),
        ("scale_observations", options.scale_observations and not task.observations.reals, no_reals),
        ("observation_clip", not task.observations.reals, no_reals),
        ("scaling", options.scaling != "total" and unscaled, "scale_observations is off"),
        ("exploration", new_softmax, "a new softmax policy is uniform at any temperature"),
        ("attackers", options.attackers != "fixed" and options.given("byzantine") is None, "byzantine is not given"),
        ("one_instance", options.one_instance and isinstance(task, CompiledTask), "a compiled task has no instances"),
    ]:
        if is_idle:
            idle[name] = f"has no effect, since {reason}"
    return idle


def refuse_idle(idle: Mapping[str, str], given: Iterable[str]) -> None:
    for name in sorted(idle.keys() & given):
        raise InputError(f"{name}: {idle[name]}")


def resolve(options: Options, task: Task, given: Policy | None) -> Options:
    options = options.without(foreign_options(options.algorithm))
    if options.algorithm == "ensemble" and options.groups > options.agents:
        raise NotApplicable(f"groups: {options.groups} is more than the {options.agents} agents")
    if isinstance(task, TabularTask):
        options = options.with_defaults(gamma=task.mdp.gamma)
    options = options.with_defaults(**PUBLISHED.get(options.algorithm, {}))
    if options.algorithm == "gm-fedreinforce":
        # A quorum below a majority asks for steps on fewer reports than stand-ins would ever allow.
        guarded = options.aggregator == "geometric-median" and 2 * (options.quorum or options.agents) > options.agents
        options = options.with_defaults(stand_ins=guarded, max_kl=_max_kl(options))
    if options.critic and (options.estimator != "standardised" or options.algorithm not in _WITH_CRITIC):
        raise InputError(f"critic: needs the estimator standardised, and the algorithm {' or '.join(_WITH_CRITIC)}")
    if options.critic:
        options = options.with_defaults(baseline=False)
    options = options.with_defaults(horizon=task.horizon)
    has_reals = task.observations.reals > 0
    if given:
        shape = given.architecture
        options = options.with_defaults(hidden=shape.hidden, observation_clip=shape.clip)
        # A new scaling can be undone in the first layer, unless the inputs are clipped in between.
        rescalable = has_reals and bool(options.max_kl) and not options.observation_clip
        options = options.with_defaults(scale_observations=rescalable)
    if task.has_states:
        options = options.with_defaults(hidden=())
    if isinstance(task, TabularTask):
        if options.algorithm == "ensemble":
            raise NotApplicable("algorithm: an ensemble does not run on a tabular MDP")
        if options.hidden:
            raise InputError("hidden: a tabular MDP's policy is a table, without hidden layers")

    if options.algorithm == "certified":
        steps = _COMPILED_STEPS if isinstance(task, CompiledTask) else _PYTHON_STEPS
        options = options.with_defaults(
            hidden=(),
            estimator="gpomdp",
            baseline=False,
            momentum=0.0,
            scale_observations=False,
            observation_clip=_CERTIFIED_CLIP if has_reals else None,
            tolerate=(options.agents - 1) // 2,
            budget=max(steps // (options.agents * task.horizon), options.episodes),
        )
        if (options.budget or 0) < options.episodes:
            raise InputError(f"budget: {options.budget} is less than the first batch of {options.episodes} episodes")
        return options

    options = options.with_defaults(scale_observations=has_reals, step_size=_step_size(options))
    return options.with_defaults(observation_clip=_SCALED_CLIP if options.scale_observations and not given else None)


def _max_kl(options: Options) -> float:
    """A step size above any preset's asks for large steps."""
    return 0.0 if options.init is None else 0.5 if (options.step_size or 0) > 0.02 else 0.002


def _step_size(options: Options) -> float:
    """Every weight moves about this far, so a wider layer's output moves farther. The others move it less."""
    size = min(0.16 / max(options.hidden), 0.01) if options.hidden else 0.05
    return size if options.optimizer == "rmsprop" else 2 * size
