"""A Numba type for sixteen numbers, one per episode, with NumPy's operators.

Each operation is one LLVM vector instruction, so code on lanes never depends on the auto-vectoriser,
and a lane's result never depends on its neighbours. A scalar operand takes the lanes' type: `0.02 * x` stays
float32. Comparisons give 1.0 or 0.0, which `&`, `|`, `~` and `np.where` accept.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable

WIDTH = 16
type Lanes = Any
"""Sixteen values inside a kernel; a number or a NumPy array when the same function runs as Python."""


class LaneType(types.Type):
    def __init__(self, scalar: Any, element: Any, width: int = WIDTH) -> None:
        self.scalar = scalar
        self.vector = ir.VectorType(element, width)
        super().__init__(name=f"Lanes[{width} x {scalar}]")

    def unify(self, typing_context: Any, other: Any) -> LaneType | None:
        """Lets a variable start as a scalar, as a sum does before its loop."""
        return self if self == REALS and isinstance(other, types.Number | types.Boolean) else None


@register_model(LaneType)
class _LaneModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lane_type: LaneType) -> None:
        super().__init__(manager, lane_type, lane_type.vector)


REALS = LaneType(types.float32, ir.FloatType())
WORDS = LaneType(types.uint32, ir.IntType(32))
# Sums of products are fastest with eight vector registers in flight, so their shape follows the registers' width.
REGISTER_WIDTH = WIDTH if binding.get_host_cpu_features().get("avx512f") else WIDTH // 2
REGISTER = LaneType(types.float32, ir.FloatType(), REGISTER_WIDTH)
_INDEX = ir.IntType(32)


def spread(context: Any, builder: Any, value: Any, given: Any, wanted: LaneType = REALS) -> Any:
    """Emit `value` as lanes: a scalar is cast and repeated."""
    if isinstance(given, LaneType):
        return value
    blank = ir.Constant(wanted.vector, ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, wanted.scalar), _INDEX(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_INDEX, wanted.vector.count), None))


@lower_cast(types.Number, LaneType)
@lower_cast(types.Boolean, LaneType)
def _widen(context: Any, builder: Any, given: Any, wanted: LaneType, value: Any) -> Any:
    return spread(context, builder, value, given, wanted)


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        shape = ir.FunctionType(REALS.vector, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, f"llvm.{name}.v{WIDTH}f32"), operands)

    return emit


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, *operands: getattr(builder, name)(*operands, flags=("contract",))


def _integer(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b)


def _logical(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.uitofp(
        getattr(builder, name)(_truth(builder, a), _truth(builder, b)), REALS.vector
    )


def _comparison(symbol: str) -> Callable[..., Any]:
    compare = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, a, b: builder.uitofp(getattr(builder, compare)(symbol, a, b), REALS.vector)


def _truth(builder: Any, value: Any) -> Any:
    return builder.fcmp_unordered("!=", value, ir.Constant(REALS.vector, None))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)  # a NaN in `a` survives


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


def _sign(builder: Any, x: Any) -> Any:
    sign = builder.fsub(*(_comparison(symbol)(builder, x, x.type(None)) for symbol in "><"))
    return builder.select(builder.fcmp_ordered("ord", x, x), sign, x)


def _quotient(builder: Any, a: Any, b: Any) -> Any:
    return _llvm("floor")(builder, builder.fdiv(a, b))


def _remainder(builder: Any, a: Any, b: Any) -> Any:
    return builder.fsub(a, builder.fmul(b, _quotient(builder, a, b)))


def _define(functions: tuple[Any, ...], arity: int, emitters: dict[LaneType, Callable[..., Any]]) -> None:
    """Teach Numba `functions` for any mix of scalars and at least one operand of a type in `emitters`."""

    def result(*operands: Any) -> LaneType | None:
        kinds = {operand for operand in operands if not isinstance(operand, types.Number | types.Boolean)}
        return kinds.pop() if len(kinds) == 1 and kinds <= emitters.keys() else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = signature.return_type
        operands = (spread(context, builder, *pair, kind) for pair in zip(values, signature.args, strict=True))
        return emitters[kind](builder, *operands)

    # Numba reads the number of operands from the typer's signature.
    typer = (lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c))[arity - 1]
    for function in functions:
        type_callable(function)(lambda context: typer)
        for scalars in range(arity):
            for leading in product((types.Number, types.Boolean), repeat=scalars):
                lower_builtin(function, *leading, LaneType, *[types.Any] * (arity - scalars - 1))(lower)


_define((operator.add, operator.iadd), 2, {REALS: _arithmetic("fadd"), WORDS: _integer("add")})
_define((operator.sub, operator.isub), 2, {REALS: _arithmetic("fsub"), WORDS: _integer("sub")})
_define((operator.mul, operator.imul), 2, {REALS: _arithmetic("fmul"), WORDS: _integer("mul")})
_define((operator.truediv, operator.itruediv), 2, {REALS: _arithmetic("fdiv")})
_define((operator.and_, operator.iand), 2, {REALS: _logical("and_"), WORDS: _integer("and_")})
_define((operator.or_, operator.ior), 2, {REALS: _logical("or_"), WORDS: _integer("or_")})
_define((operator.xor, operator.ixor), 2, {REALS: _logical("xor"), WORDS: _integer("xor")})
_define((np.logical_and,), 2, {REALS: _logical("and_")})
_define((np.logical_or,), 2, {REALS: _logical("or_")})
_define((operator.lshift,), 2, {WORDS: _integer("shl")})
_define((operator.rshift,), 2, {WORDS: _integer("lshr")})
_define((operator.neg,), 1, {REALS: _arithmetic("fneg")})
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define((getattr(operator, _name),), 2, {REALS: _comparison(_symbol)})
_define((abs, np.abs), 1, {REALS: _llvm("fabs")})
_define((operator.invert, np.logical_not), 1, {REALS: lambda builder, x: _comparison("==")(builder, x, x.type(None))})
_define((np.square,), 1, {REALS: lambda builder, x: _arithmetic("fmul")(builder, x, x)})
_define((np.sign,), 1, {REALS: _sign})
_define((operator.mod, operator.imod, np.mod), 2, {REALS: _remainder})
_define((operator.floordiv, operator.ifloordiv), 2, {REALS: _quotient})
_define((np.sqrt,), 1, {REALS: _llvm("sqrt")})
_define((np.floor,), 1, {REALS: _llvm("floor")})
_define((np.ceil,), 1, {REALS: _llvm("ceil")})
_define((np.round, np.rint), 1, {REALS: _llvm("rint")})
_define((np.copysign,), 2, {REALS: _llvm("copysign")})
_define((operator.pos,), 1, {REALS: lambda builder, x: x})
_define((np.zeros_like,), 1, {REALS: lambda builder, x: x.type(None)})
_define((np.maximum,), 2, {REALS: _larger})
_define((np.minimum,), 2, {REALS: _smaller})
_define((np.clip,), 3, {REALS: lambda builder, x, low, high: _smaller(builder, _larger(builder, x, low), high)})
_define((np.where,), 3, {REALS: lambda builder, test, a, b: builder.select(_truth(builder, test), a, b)})


@intrinsic
def filled(typing_context: Any, value: Any) -> Any:
    """`value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return spread(context, builder, values[0], signature.args[0])

    return REALS(value), emit


@intrinsic
def to_bits(typing_context: Any, reals: Any) -> Any:
    return WORDS(REALS), lambda context, builder, signature, values: builder.bitcast(values[0], WORDS.vector)


@intrinsic
def from_bits(typing_context: Any, words: Any) -> Any:
    return REALS(WORDS), lambda context, builder, signature, values: builder.bitcast(values[0], REALS.vector)


@intrinsic
def total(typing_context: Any, reals: Any) -> Any:
    """The sum of the lanes, added pairwise in a fixed order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (partial,) = values
        while (half := partial.type.count // 2) > 0:
            picks = (ir.Constant(ir.VectorType(_INDEX, half), list(range(start, start + half))) for start in (0, half))
            partial = builder.fadd(*(builder.shuffle_vector(partial, partial, pick) for pick in picks))
        return builder.extract_element(partial, _INDEX(0))

    return types.float32(reals), emit


@intrinsic
def add_outer(typing_context: Any, sums: Any, xs: Any, ys: Any) -> Any:
    """The tuple of `sums[i * len(ys) + j] + xs[i] * ys[j]`. With `sums` None, of the products alone."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = product(*(cgutils.unpack_tuple(builder, factors) for factors in values[1:]))
        terms = [_arithmetic("fmul")(builder, *pair) for pair in pairs]
        if sums != types.none:
            pairs = zip(cgutils.unpack_tuple(builder, values[0]), terms, strict=True)  # type: ignore[assignment]
            terms = [_arithmetic("fadd")(builder, *pair) for pair in pairs]
        return context.make_tuple(builder, signature.return_type, terms)

    return types.UniTuple(xs.dtype, len(xs) * len(ys))(sums, xs, ys), emit
