"""Every option, declared once for Python, TOML files and the command line."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from medianrl.core.errors import InputError, refuse_unknown, unknown_name
from medianrl.options.parsing import Checked, Real, Whole, as_keyword_list, as_keywords, as_list, as_numbers, as_path

MOST_EPISODES = MOST_ROUNDS = 10_000_000
MOST_SEGMENT, MOST_INFO = 1_000_000, 16
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
Workers = Annotated[Whole, Field(ge=1, le=1024)]
Agents = Annotated[Whole, Field(ge=1, le=1_000_000)]
Episodes = Annotated[Whole, Field(ge=1, le=MOST_EPISODES)]
Discount = Annotated[Real, Field(ge=0, le=1)]
Horizon = Annotated[Whole, Field(ge=1, le=10_000_000)]
Chance = Annotated[Real, Field(ge=1e-100, lt=1)]
Positive = Annotated[Real, Field(gt=0, le=1e30)]
Folder = Annotated[Path, BeforeValidator(as_path)]
ALGORITHM_NAMES = ("gm-fedreinforce", "ppo", "certified", "fedpg-br", "byzpg", "res-nharpg", "decbyzpg", "ensemble")
OPTIMIZER_NAMES = ("rmsprop", "soap", "shampoo", "adam", "normalized", "sgd")
PLUG_INS = ("aggregator", "attack", "algorithm", "optimizer", "outgoing")
"""The options that take a built-in piece's name, or the user's code. So does each entry of `pre_aggregation`."""
EXPERIENCE_HOOKS = ("alter_observations", "alter_actions", "alter_rewards")
"""The methods with which an attack alters experience."""
Activation = Literal["tanh", "relu"]
Keywords = Annotated[dict[str, Any], BeforeValidator(as_keywords)]


def _name_or_callable(given: Any) -> Any:
    if isinstance(given, Mapping) and isinstance(given.get("name"), str):
        parameters = ", ".join(f"{key}={value!r}" for key, value in given.items() if key != "name")
        return f"{given['name']}({parameters})" if parameters else given["name"]
    if isinstance(given, str) or callable(given) or any(hasattr(given, hook) for hook in EXPERIENCE_HOOKS):
        return given
    raise ValueError("must be a name, a table with a name and parameters, or a callable")


class Options(Checked):
    env: Any = Field(
        "CartPole-v1", description="a built-in task, a Gymnasium id, module:factory, or a tabular MDP's .json file"
    )
    env_args: Keywords = Field({}, description="the environment's keyword arguments, or a compiled task's constants")
    agent_env_args: Annotated[tuple[Keywords, ...], BeforeValidator(as_keyword_list)] = Field(
        (), description="further env_args for each agent in turn, such as 'gravity=9,force=12' gravity=11"
    )
    one_instance: bool = Field(False, description="give each agent exactly one instance of a Gymnasium environment")
    reward_bound: Positive | None = Field(
        None, description="for certificates: no reward of the Gymnasium environment is larger in size"
    )
    preset: str | None = Field(None, description="a named set of options; anything given overrides it")
    agents: Agents = Field(10, description="size of the federation")
    steps_per_agent: Whole | None = Field(
        None, ge=1, le=10**15, description="each agent's budget of environment steps; it makes ppo the default"
    )
    episodes: Episodes = Field(32, description="whole episodes per agent per round")
    rounds: Whole = Field(100, ge=1, le=MOST_ROUNDS, description="rounds of training; a budget of steps sets its own")
    forever: bool = Field(False, description="for serve: no last round, and bounded logs; it makes ppo the default")
    target_return: Real | None = Field(None, description="stop after the first round whose return reaches this")
    evaluate_every: Real | None = Field(
        None, gt=0, le=MOST_ROUNDS, description="rounds between clean evaluations; below 1, a share of the run"
    )
    curve_episodes: Episodes = Field(20, description="the episodes of each such evaluation")
    greedy: bool = Field(False, description="evaluate the likeliest actions instead of sampled ones")
    gamma: Discount = Field(0.99, description="discount")
    horizon: Horizon | None = Field(
        None, description="cap on an episode's steps (default: the environment's, or 10,000)"
    )

    hidden: Annotated[tuple[Annotated[Whole, Field(ge=1, le=65_536)], ...], BeforeValidator(as_numbers)] = Field(
        (16, 16), max_length=100, description="widths of the hidden layers; none is a linear policy"
    )
    activation: Activation = Field("tanh", description="of the hidden layers")
    policy: Any = Field(
        None, description="a PyTorch network: cnn, gru or your own module:factory (default: the compiled network)"
    )
    torch_device: str = Field("cpu", description="where a PyTorch network runs, such as cuda")
    action_masks: bool | None = Field(
        None, description="never take what info['action_mask'] forbids (default: on, if the environment gives one)"
    )
    init: Any = Field(
        None, description="start from this run folder, .safetensors file, or controller as module:function"
    )
    exploration: Positive | None = Field(
        None, description="the first policy's noise: a Gaussian's deviation, or a softmax's temperature"
    )
    scale_observations: bool | None = Field(
        None, description="learn each observation's mean and deviation (default: on)"
    )
    scaling: Literal["total", "within"] = Field(
        "total", description="whether an observation's deviation counts the differences between agents too"
    )
    observation_clip: Positive | None = Field(
        None, description="bound on observations, after scaling (default: 10 if scaled, 1 if certified, else none)"
    )

    algorithm: Any = Field(
        "gm-fedreinforce",
        description=f"{', '.join(ALGORITHM_NAMES)}, or your own module:Name; ppo is the default for Gymnasium",
    )
    estimator: Literal["standardised", "reinforce", "gpomdp", "per-episode"] = Field(
        "standardised", description="how agents weigh their steps"
    )
    baseline: bool = Field(True, description="subtract the mean of the agent's other episodes")
    momentum: Real = Field(0.9, ge=0, lt=1, description="the share of its last report that an agent keeps in the next")
    critic: Whole = Field(
        0, ge=0, le=1024, description="features of a learnt baseline that each agent keeps, such as 128"
    )
    critic_steps: Whole = Field(
        1024, ge=0, le=10**9, description="about the most steps of a batch that a critic is fitted to; 0 is all"
    )
    trace: Discount = Field(1.0, description="with a critic: 1 trusts the rewards seen, less trusts the critic more")
    step_bonus: Real = Field(0.0, description="added to every step's reward for learning, never to reported returns")
    optimizer: Any = Field(
        "rmsprop", description=f"how the server steps: {', '.join(OPTIMIZER_NAMES)}, or your own module:name"
    )
    step_size: Real | None = Field(
        None, gt=0, description="the first round's step size (default: by the policy's width; 0.01 for 16)"
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "linear", description="how the step size falls towards zero"
    )
    max_kl: Real | None = Field(
        None, ge=0, description="how far a step may change the actions; 0 is no bound (default: 0, or 0.002 after init)"
    )
    guard: bool | None = Field(
        None, description="undo steps after which the return falls clearly (default: on for serve, and after init)"
    )
    participation: Real = Field(1.0, gt=0, le=1, description="the share of the agents that is asked in a round")
    local_steps: Whole = Field(1, ge=1, le=1000, description="an agent's own steps before it reports")
    outgoing: Any = Field(
        None, description="what an agent does to its gradient before sending: top-k, sign, or your own module:name"
    )

    segment: Whole | None = Field(
        None, ge=1, le=MOST_SEGMENT, description="ppo: steps per agent per round (default: by the budget)"
    )
    epochs: Whole = Field(4, ge=1, le=1000, description="ppo: passes over each segment")
    minibatches: Whole = Field(2, ge=1, le=1000, description="ppo: looks in each pass; long segments get more")
    unroll: Whole = Field(16, ge=1, le=MOST_SEGMENT, description="ppo: steps that a gradient goes back through memory")
    clip_range: Positive = Field(0.2, description="ppo: how far from 1 a probability ratio still earns anything")
    entropy_bonus: Real = Field(0.0, ge=0, le=1e6, description="ppo: the weight of the policy's entropy")
    log_info: Annotated[tuple[str, ...], BeforeValidator(as_list)] = Field(
        (), max_length=MOST_INFO, description="ppo: keys of numbers in each step's info, whose means are logged"
    )
    constants: Literal["sharp", "published"] = Field("sharp", description="certified: the theorem's constants")
    delta: Chance = Field(0.05, description="certified: the chance that any guarantee of the run fails")
    budget: Whole | None = Field(
        None, ge=1, le=10**15, description="certified: most episodes per agent (default: by agents and horizon)"
    )
    server_episodes: Episodes = Field(4, description="fedpg-br, byzpg, decbyzpg: the episodes of each correction")
    importance: Literal["episode", "step"] = Field(
        "episode", description="fedpg-br, byzpg, decbyzpg: one importance weight per episode, or per step"
    )
    ratio_limit: Real = Field(
        0.0, ge=0, description="fedpg-br: end a round's steps once the mean weight is this far from 1; 0 never does"
    )
    refresh: Real = Field(0.2, ge=0.001, le=1, description="byzpg, decbyzpg: the chance that a step takes a full batch")
    agreements: Whole = Field(2, ge=1, le=100, description="decbyzpg: exchanges of parameters after each step")
    eta: Real = Field(
        0.99, ge=0, le=1, description="res-nharpg: the newest gradient's weight; 0 is the paper's 2 / (round + 2)"
    )
    groups: Whole = Field(5, ge=1, le=1000, description="ensemble: the groups of agents, which train a policy each")

    aggregator: Any = Field(
        "geometric-median", description="a rule such as mean, krum or 'multi-krum(keep=5)', or your own module:name"
    )
    audit: bool | None = Field(
        None, description="remember each agent, and leave out those that lie (default: on, unless aggregator is given)"
    )
    pre_aggregation: Annotated[tuple[Any, ...], BeforeValidator(as_list)] = Field(
        (),
        max_length=10,
        description="steps before the rule: nearest-neighbour-mixing, bucketing, adaptive-clipping, or your own",
    )
    tolerate: Whole | None = Field(
        None, ge=0, description="liars that the server prepares for (default: the most that the aggregator allows)"
    )
    quorum: Whole | None = Field(
        None,
        ge=1,
        description="fewest valid reports for a step (default: a majority; without stand_ins, also 2 x tolerate + 1)",
    )
    stand_ins: bool | None = Field(
        None, description="count the absent as votes for no step (default: on for the geometric median)"
    )

    byzantine: Whole = Field(0, ge=0, description="simulation: how many agents attack")
    attack: Any = Field(
        "sign-flip", description="an attack such as gaussian, alie or 'sign-flip(scale=5)', or your own module:name"
    )
    attackers: Literal["fixed", "redrawn"] = Field(
        "fixed", description="simulation: the last agents attack, or a new draw each round"
    )
    secret_coins: bool = Field(
        False, description="simulation: attackers do not know the rule's random draws, nor the server's episodes"
    )

    seed: Seed = Field(0, description="decides every random draw")
    workers: Workers | None = Field(None, description="cores to use; they never change the result (default: all)")
    ray: str | None = Field(None, description="the address of a Ray cluster to run the agents on")
    out: Folder | None = Field(None, description="the run folder, new or empty (default: a new one under runs/)")
    tensorboard: bool = Field(False, description="also log to the run folder's tensorboard/")

    _direct: frozenset[str] = frozenset()
    """The options that the user gave directly: not through a preset, a stored run or a sweep."""

    @field_validator(*PLUG_INS)
    @classmethod
    def _plug_in(cls, given: Any, info: ValidationInfo) -> Any:
        piece = _name_or_callable(given)
        known = {"algorithm": ALGORITHM_NAMES, "optimizer": OPTIMIZER_NAMES}.get(info.field_name or "")
        if known and isinstance(piece, str) and piece not in known and ":" not in piece:
            raise InputError(unknown_name("name", piece, known) + "; fltrust is an aggregator" * (piece == "fltrust"))
        if info.field_name == "aggregator" and isinstance(piece, str) and piece in ALGORITHM_NAMES:
            raise InputError(f"{piece} is an algorithm, so give it as that option")
        return piece

    @field_validator("pre_aggregation")
    @classmethod
    def _steps(cls, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(_name_or_callable, given))

    @field_validator("evaluate_every")
    @classmethod
    def _rounds_or_share(cls, given: float) -> float:
        if given > 1 and given % 1:
            raise ValueError("must be a whole number of rounds, or a share of the run below 1")
        return int(given) if given >= 1 else given

    @property
    def asked(self) -> int:
        """How many agents a round asks."""
        return max(round(self.participation * self.agents), 1)

    @field_validator("log_info")
    @classmethod
    def _column_names(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        if not all(name.isidentifier() and len(name) <= 60 for name in given) or len(set(given)) < len(given):
            raise ValueError("must be different names of up to 60 letters, digits and underscores")
        return given

    def direct(self) -> frozenset[str]:
        return self._direct

    def with_direct(self, names: Iterable[str]) -> Self:
        marked = self.model_copy()
        marked._direct = frozenset(names)
        return marked

    def without(self, names: Iterable[str]) -> Options:
        """As if those options had not been given."""
        return self.model_construct(**{name: getattr(self, name) for name in self.model_fields_set.difference(names)})

    def given(self, name: str) -> Any:
        """The option's value, or None if it was left to its default."""
        return getattr(self, name) if name in self.model_fields_set else None

    def with_defaults(self, **values: Any) -> Self:
        """Fill in those of `values` that were not given."""
        refuse_unknown("option", values, type(self).model_fields)
        return self.model_copy(update={name: value for name, value in values.items() if self.given(name) is None})
