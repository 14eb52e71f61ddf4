"""A policy as an ONNX model, from the environment's observations to the actions that it accepts."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from medianrl.core import __version__
from medianrl.core.errors import InputError, require
from medianrl.core.spaces import Box, Discrete, MultiDiscrete, Part
from medianrl.models.ensemble import single_network
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy

# Those of ONNX 1.8. Left alone, the library would stamp its own, which runtimes older than itself refuse.
OPSET, IR_VERSION = 13, 7
_MOST_BYTES = 2_000_000_000  # protobuf's limit
# In deviations. Beyond this, float32 rounds a reading by over a tenth of its deviation.
_FAR_FROM_ZERO = 1e6


class _Graph:
    """Values are known by their names. Every input and output has a leading batch dimension."""

    def __init__(self) -> None:
        self._onnx = require("onnx", "onnx")
        self._parts: dict[str, list[Any]] = {"nodes": [], "inputs": [], "outputs": [], "initializer": []}
        self._bytes, self._opset, self._ir_version = 0, OPSET, IR_VERSION

    def input(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> str:
        while any(name == taken.name for taken in self._parts["inputs"]):  # the key "a.b" beside "b" within "a"
            name += "_"
        self._declare("inputs", name, shape, dtype)
        return name

    def output(self, name: str, value: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
        self._declare("outputs", name, shape, dtype)
        self._parts["nodes"].append(
            self._onnx.helper.make_node("Identity", [self.cast(self.reshape(value, shape), dtype)], [name])
        )

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        with np.errstate(over="ignore"):
            array, name = np.asarray(values, dtype), f"constant{len(self._parts['initializer'])}"
        self._bytes += array.nbytes
        if self._bytes > _MOST_BYTES:
            raise InputError("onnx: the policy is too large for an ONNX file, which holds 2 GB")
        self._parts["initializer"].append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def apply(self, operator: str, *operands: str, **attributes: Any) -> str:
        name = f"{operator}{len(self._parts['nodes'])}"
        self._parts["nodes"].append(self._onnx.helper.make_node(operator, operands, [name], **attributes))
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.apply("Cast", value, to=self._type(dtype))

    def reshape(self, value: str, shape: tuple[int, ...]) -> str:
        return self.apply("Reshape", value, self.constant([-1, *shape], np.int64))

    def clip(self, value: str, low: ArrayLike, high: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        """ONNX's own Clip takes only one pair of bounds."""
        return self.apply("Min", self.apply("Max", value, self.constant(low, dtype)), self.constant(high, dtype))

    def embed(self, model: Any, *operands: str) -> list[str]:
        """Apply another ONNX model, and give its outputs."""
        inner = self._onnx.compose.add_prefix(model, "module/").graph
        for operand, own in zip(operands, inner.input, strict=False):
            self._parts["nodes"].append(self._onnx.helper.make_node("Identity", [operand], [own.name]))
        self._parts["nodes"] += inner.node
        self._parts["initializer"] += inner.initializer
        self._opset = next(each.version for each in model.opset_import if not each.domain)
        self._ir_version = model.ir_version
        return [output.name for output in inner.output]

    def encode(self) -> bytes:
        helper = self._onnx.helper
        model = helper.make_model(
            helper.make_graph(name="policy", **self._parts),
            opset_imports=[helper.make_opsetid("", self._opset)],
            ir_version=self._ir_version,
            producer_name="medianrl",
            producer_version=__version__,
        )
        return bytes(model.SerializeToString())

    def _declare(self, side: str, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._parts[side].append(self._onnx.helper.make_tensor_value_info(name, self._type(dtype), ["batch", *shape]))

    def _type(self, dtype: DTypeLike) -> Any:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def encode_onnx(policy: Policy) -> bytes:
    graph, model = _Graph(), single_network(policy, "export")
    layout, space, tensors = model.observations, model.actions, model.tensors(policy.params)
    parts = zip(layout.parts, layout.places, strict=True)
    encoded = [
        _encode(graph, part, policy.scaling[:, place], model.clip, isinstance(model, MLP)) for part, place in parts
    ]
    x, memory = graph.apply("Concat", *encoded, axis=1), None
    if isinstance(model, MLP):
        for layer, activation in enumerate((*model.activations, "")):
            x = graph.apply("MatMul", x, graph.constant(tensors[f"layer{layer}.weight"]))
            if model.biased:
                x = graph.apply("Add", x, graph.constant(tensors[f"layer{layer}.bias"]))
            x = graph.apply(activation.title(), x) if activation else x
    else:
        inputs = [graph.input("memory", (model.memory_size,), np.float32)] if model.memory_size else []
        x, *rest = graph.embed(model.runner.to_onnx(policy.packed.weights), x, *inputs)
        x, memory = graph.apply("Div", x, graph.constant(model.temperature)), rest[0] if rest else None
    if isinstance(space, Box):
        centre, unit = np.array(model.action_units)
        mean = graph.apply("Add", graph.apply("Mul", x, graph.constant(unit)), graph.constant(centre))
        _gaussian(graph, space, mean, unit * np.exp(tensors["log_std"]))
    else:
        if model.masked:
            x = graph.apply("Where", graph.input("action_mask", (space.width,), np.bool_), x, graph.constant(-np.inf))
        _softmax(graph, space, x)
    if memory:
        graph.output("next_memory", memory, (model.memory_size,))
    return graph.encode()


def _encode(graph: _Graph, part: Part, scaling: Any, clip: float | None, one_hot: bool) -> str:
    """A new input, as the network takes it: categories, or numbers that are scaled and clipped."""
    name = ".".join(map(str, ("observation", *part.path)))
    real = np.float64 if (abs(scaling[0]) > _FAR_FROM_ZERO * scaling[1]).any() else np.float32
    x = graph.reshape(graph.input(name, part.shape, np.int64 if part.counts else real), (part.size,))
    if part.counts:
        if one_hot:
            entries = np.repeat(np.arange(part.size), part.counts)
            values = np.concatenate([start + np.arange(n) for start, n in zip(part.starts, part.counts, strict=True)])
            x = graph.apply("Gather", x, graph.constant(entries, np.int64), axis=1)
            x = graph.apply("Equal", x, graph.constant(values, np.int64))
        return graph.cast(x, np.float32)
    x = graph.cast(graph.apply("Sub", x, graph.constant(scaling[0], real)), np.float32)
    x = graph.apply("Mul", x, graph.constant(1 / scaling[1]))
    return x if clip is None else graph.clip(x, -clip, clip)


def _gaussian(graph: _Graph, box: Box, mean: str, deviation: ArrayLike) -> None:
    action = graph.clip(mean, box.low, box.high)
    if box.dtype != "float32":  # as in Box.to_env
        action = graph.cast(action if box.dtype.startswith("float") else graph.apply("Round", action), np.float64)
        action = graph.clip(action, box.low, box.high, np.float64)
    graph.output("action", action, box.dimensions, box.dtype)
    graph.output("mean", mean, box.dimensions)
    graph.output(
        "deviation", graph.apply("Expand", graph.constant(deviation), graph.apply("Shape", mean)), box.dimensions
    )


def _softmax(graph: _Graph, space: Discrete | MultiDiscrete, logits: str) -> None:
    if isinstance(space, Discrete):
        space = MultiDiscrete(space.counts, (space.start,), (), "int64")
    # Each component gets a row as long as the longest, padded with choices that have no chance.
    counts, choices = np.array(space.counts)[:, None], np.arange(max(space.counts))
    places = counts.cumsum(axis=0) - counts + np.minimum(choices, counts - 1)
    logits = graph.apply("Gather", logits, graph.constant(places, np.int64), axis=1)
    logits = graph.apply("Add", logits, graph.constant(np.where(choices < counts, 0, -np.inf)))
    action = graph.apply(
        "Add", graph.apply("ArgMax", logits, axis=2, keepdims=0), graph.constant(space.starts, np.int64)
    )
    graph.output("action", action, space.shape, space.dtype)
    graph.output("probabilities", graph.apply("Softmax", logits, axis=2), (*space.shape, len(choices)))
