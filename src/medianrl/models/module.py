"""A PyTorch module as a model. This file needs no PyTorch, so such a policy can be loaded and stored without it."""

import secrets
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Ints, Singles, State
from medianrl.core.errors import AgentFailure, InputError, printable, require, unknown_name
from medianrl.core.spaces import ActionSpace, Box, Layout
from medianrl.engine.compiling import kernel
from medianrl.models.distributions import Chooser, heads_of
from medianrl.models.likelihood import allowed_only, log_likelihood
from medianrl.models.mlp import MLP
from medianrl.models.model import Actor, Batch, Forward, History, Model, Policy
from medianrl.options.plugins import import_named, parameters_in
from medianrl.options.schema import Activation

if TYPE_CHECKING:
    from medianrl.models.pytorch.runner import Runner

BUILT_IN = ("cnn", "gru")
Factory = Callable[[Any, int], Any]
Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_LARGEST_SINGLE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Architecture:
    """All that files and the wire say of a module. None of it is code."""

    name: Literal["cnn", "gru"] | None
    """None for a user's own."""
    activation: Activation
    learnt: Shapes
    constant: Shapes
    memory_size: int

    def refuse_other(self, stated: Architecture) -> None:
        """Name the first tensor in which this module differs from the one that a file or a server has."""
        for kind, word in (("learnt", "parameter"), ("constant", "buffer or frozen parameter")):
            own, theirs = dict(getattr(self, kind)), dict(getattr(stated, kind))
            for name in own | theirs:
                if own.get(name) != theirs.get(name):
                    here, there = (
                        f"the shape {list(each[name])}" if name in each else "none" for each in (own, theirs)
                    )
                    what = f"{word} {printable(name.removeprefix('module.'))}"
                    raise InputError(f"policy: for the {what}, this module has {here}, and the run's has {there:.80}")
        if self.learnt != stated.learnt:
            raise InputError("policy: this module has the run's parameters, but in another order")
        if self.memory_size != stated.memory_size:
            raise InputError(f"policy: this module's state has {self.memory_size} numbers, not {stated.memory_size}")


class Code(NamedTuple):
    """The means to run a module, which stay out of files."""

    factory: Factory | None = None
    device: str = "cpu"
    key: Hashable = None
    """Copies of a model with the same key share one module in each process."""


@dataclass(frozen=True)
class Module(Model):
    observations: Layout
    hidden: tuple[int, ...]
    """For a user's module, only its widest layer."""
    actions: ActionSpace
    module: Architecture
    scaled: bool = False
    clip: float | None = None
    action_units: tuple[Sequence[float], Sequence[float]] | None = None
    masked: bool | None = None
    temperature: float = 1.0
    """What logits are divided by."""
    code: Any = field(default=Code(), compare=False, repr=False)
    held: Any = field(default_factory=dict, compare=False, repr=False)
    """The values of the constant tensors."""

    @staticmethod
    def of(
        policy: Any,
        observations: Layout,
        actions: ActionSpace,
        device: str,
        hidden: tuple[int, ...] = (),
        activation: Activation = "tanh",
    ) -> Module:
        """From the option `policy`."""
        require("torch", "torch")
        from medianrl.models.pytorch import runner

        if is_built_in(policy):
            architecture = runner.outline(policy, observations, actions.width, hidden, activation)
            return Module(observations, hidden, actions, architecture, code=Code(device=runner.checked_device(device)))
        code = Code(find_factory(policy), runner.checked_device(device), secrets.token_hex(8))
        assert code.factory
        architecture, constants = runner.inspect(code.factory, observations, actions.width)
        widest = max((shape[0] for _, shape in architecture.learnt[:-2] if len(shape) > 1), default=0)
        hidden = (min(widest, 65_536),) * bool(widest)
        return Module(observations, hidden, actions, architecture, code=code, held=constants)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "memory_size", self.module.memory_size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "runner"}

    @cached_property
    def runner(self) -> Runner:
        if not (self.module.name or self.code.factory):
            raise InputError(
                "policy: files hold no code, and this policy is a PyTorch module of your own;"
                " give its factory, as policy=... in Python or as --policy module:factory"
            )
        require("torch", "torch")
        from medianrl.models.pytorch.runner import runner_for

        return runner_for(self)

    @cached_property
    def _twin(self) -> tuple[MLP, Ints, Ints] | None:
        """The compiled network that computes the same, if there is one, and each one's parameters' places in the other.

        On small batches, PyTorch spends most of its time outside the arithmetic.
        """
        if self.code.device != "cpu" or self.temperature != 1 or not (plain := self.runner.network.plain_layers()):
            return None
        common = {name: getattr(self, name) for name in ("scaled", "clip", "action_units", "masked")}
        places = self.tensors(np.arange(self.size, dtype=float)).values()
        order = np.concatenate([each.T.ravel() for each in places]).astype(np.int64)
        return MLP(self.observations, plain[0], self.actions, activations=plain[1], **common), order, order.argsort()

    def describe(self) -> dict[str, Any]:
        described = asdict(replace(self, code=None, held=None))
        return {name: value for name, value in described.items() if name not in ("code", "held")} | {"members": 1}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self.module.learnt) | ({"log_std": (self.actions.size,)} if isinstance(self.actions, Box) else {})

    @property
    def constants(self) -> State:
        return dict(self.held)

    def initial_params(self, rng: np.random.Generator) -> Floats:
        weights = self.runner.new_weights(int(rng.integers(2**62)))
        return np.concatenate([weights, np.zeros(self.size - len(weights))])

    def fitted_scaling(self, scaling: Floats) -> Floats:
        """A picture has one scale, since a convolution treats all places alike."""
        scaling = scaling.copy()
        for part, place in zip(self.observations.parts, self.observations.places, strict=True):
            if part.is_picture:
                means, deviations = scaling[:, place]
                scaling[:, place] = [[means.mean()], [np.sqrt(means.var() + np.square(deviations).mean())]]
        return scaling

    def pack(self, params: Floats, scaling: Floats) -> _Packed:
        real, count = self.observations.is_real, self.size - self.actions.size * isinstance(self.actions, Box)
        encoding = np.where(
            real, [scaling[0], 1 / scaling[1], real * (self.clip or _LARGEST_SINGLE)], [[0], [1], [2**25]]
        )
        twin = Policy(self._twin[0], params[self._twin[1]], scaling) if self._twin else None
        weights, log_std = np.split(params.astype(np.float32), [count])
        return _Packed(weights, log_std, encoding, heads_of(self), twin)

    def actor(self, policy: Policy, keys: NDArray[np.uint32], mode: int) -> Actor:
        if twin := policy.packed.twin:
            return cast(Actor, twin.model.actor(twin, keys, mode))
        return _Actor(self, policy.packed, keys, mode)

    def forward(self, policy: Policy, rows: Floats, history: History | None = None) -> Forward:
        """Agent by agent, so that none's bits depend on the others. The way back goes forward again, to save memory."""
        packed, width, (agents, count, _) = policy.packed, self.actions.width, rows.shape
        if self._twin:
            compiled, places = self._twin[0].forward(packed.twin, rows), self._twin[2]
            return Forward(compiled.outputs, lambda derivatives: compiled.pull_back(derivatives).take(places, axis=1))
        follows, memory = history if history and self.memory_size else (np.zeros((agents, count), bool), None)
        work = [
            (packed.weights, packed.encode, rows[agent], follows[agent], None if memory is None else memory[agent])
            for agent in range(agents)
        ]
        outputs = np.empty((agents, count, width + len(packed.log_std)))
        for agent, own in enumerate(work):
            outputs[agent] = self.with_deviations(packed, self.runner.outputs(*own))

        def pull_back(derivatives: Floats) -> Floats:
            gradients, slopes = np.empty((agents, self.size)), derivatives[..., :width] / self.temperature
            for agent, own in enumerate(work):
                gradients[agent, : len(packed.weights)] = self.runner.gradient(*own, slopes[agent])
            gradients[:, len(packed.weights) :] = derivatives[..., width:].sum(axis=1)
            return gradients

        return Forward(outputs, pull_back)

    def with_deviations(self, packed: _Packed, outputs: Singles) -> Singles:
        """From what the module gives to the model's outputs."""
        whole = np.empty((len(outputs), outputs.shape[1] + len(packed.log_std)), np.float32)
        whole[:, : outputs.shape[1]], whole[:, outputs.shape[1] :] = outputs / self.temperature, packed.log_std
        return whole

    def trace(self, policy: Policy, batch: Batch, mode: int) -> _Trace:
        return _Trace(policy, batch)


def is_built_in(policy: Any) -> bool:
    return isinstance(policy, str) and policy in BUILT_IN


def with_code(policy: Policy, factory: Factory | None, device: str | None) -> Policy:
    """A policy from a file, with the means to run it if it is a module. They are first used when it runs."""
    if not isinstance(model := policy.model, Module):
        return policy
    code = model.code._replace(device=device or model.code.device)
    if factory and not model.module.name:
        code = code._replace(factory=factory, key=secrets.token_hex(8))
    return Policy(replace(model, code=code), policy.params, policy.scaling)


def ready_to_run(policy: Policy, given: Any, device: str | None) -> Policy:
    """`with_code` from the option `policy`. A module that is missing, or that does not fit, is refused now."""
    is_own = isinstance(policy.model, Module) and not policy.model.module.name
    factory = None if given is None or is_built_in(given) else find_factory(given)
    if factory and not is_own:
        raise InputError("policy: the stored policy is a built-in network, and takes no module of yours")
    if isinstance((policy := with_code(policy, factory, device)).model, Module):
        policy.model.runner  # noqa: B018
    return policy


def find_factory(policy: Any) -> Factory:
    """From a user's `policy`: a function or a class, or its `module:name`, with any `(key=value)` after it."""
    if isinstance(policy, str):
        name, bracket, rest = policy.partition("(")
        if ":" not in name:
            raise InputError(f"policy: {unknown_name('name', name, [*BUILT_IN, 'module:factory'])}")
        factory = import_named("policy", name.strip())
        return partial(find_factory(factory), **parameters_in("policy", name, bracket + rest))
    if hasattr(policy, "state_dict") and not isinstance(policy, type):
        raise InputError(
            "policy: must be a function (observation_space, outputs) that makes a module;"
            " to start from this module's weights, give it as init"
        )
    if not callable(policy):
        raise InputError(f"policy: must be cnn, gru, or a function that makes a module, not {type(policy).__name__}")
    return policy  # type: ignore[no-any-return]


class _Packed(NamedTuple):
    weights: Singles
    log_std: Singles
    encoding: Floats
    """For each number of an observation: a shift, a factor and a bound. They leave a category as it is."""
    heads: Singles
    twin: Policy | None

    def encode(self, rows: Floats) -> Singles:
        """NaN stays NaN, and an infinity becomes one."""
        encoded = np.empty(rows.shape, np.float32)
        _encode(np.ascontiguousarray(rows), self.encoding, encoded)
        return encoded


@kernel
def _encode(rows: Floats, encoding: Floats, encoded: Singles) -> None:
    shifts, factors, bounds = encoding[0], encoding[1], encoding[2]
    for row in range(len(rows)):
        for k in range(rows.shape[1]):
            value = min(max((rows[row, k] - shifts[k]) * factors[k], -bounds[k]), bounds[k])
            encoded[row, k] = value if abs(rows[row, k]) <= _LARGEST_SINGLE else np.nan


class _Actor(Chooser):
    def __init__(self, model: Module, packed: _Packed, keys: NDArray[np.uint32], mode: int) -> None:
        super().__init__(packed.heads, model.actions.width + len(packed.log_std), keys, mode, model.memory_size)
        self._model, self._packed = model, packed

    def act(self, rows: Floats, counter: int = 0, masks: Flags | None = None) -> bool:
        if np.isnan(encoded := self._packed.encode(rows)).any():
            return False
        outputs = self._model.runner.step(self._packed.weights, encoded, self.memory)
        if np.isnan(outputs).any():
            raise AgentFailure("the policy's module gave a NaN")
        self.with_outputs(self._model.with_deviations(self._packed, outputs), counter, masks)
        return True


class _Trace:
    """Of one group. Its steps are laid end to end, episode after episode."""

    def __init__(self, policy: Policy, batch: Batch) -> None:
        self._policy, self._batch = policy, batch
        self._episodes, self._times = (np.arange(batch.lengths.max()) < batch.lengths[:, None]).nonzero()

    def gradients(self, weights: Floats) -> Floats:
        model, batch, steps = self._policy.model, self._batch, (self._times, self._episodes)
        assert batch.observations is not None
        assert batch.drawn is not None
        outputs, pull_back = model.forward(
            self._policy, batch.observations[steps][None], History(self._times[None] > 0)
        )
        outputs = allowed_only(outputs, None if batch.masks is None else batch.masks[steps])
        return pull_back(weights[steps][:, None] * log_likelihood(model.actions, outputs, batch.drawn[steps])[1])

    def inputs(self) -> Singles:
        assert self._batch.observations is not None
        rows, layout = self._batch.observations[:-1], self._policy.model.observations
        encoded = self._policy.packed.encode(rows.reshape(-1, layout.size)).reshape(rows.shape)
        if layout.reals == layout.size:
            return np.asarray(encoded)
        places, categories = layout.inputs.T
        spread = encoded[..., places.astype(np.intp)]
        return np.ascontiguousarray(np.where(np.isnan(categories), spread, spread == categories), np.float32)
