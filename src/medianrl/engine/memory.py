"""Moving lanes to and from contiguous float32 arrays. Offsets count elements and are not checked."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from medianrl.core.arrays import Singles
from medianrl.engine.compiling import compiled_as, inlined
from medianrl.engine.lanes import REALS, REGISTER, WIDTH, WORDS, LaneType, filled, spread


def lane_buffer(size: int, written: int = 0) -> Singles:
    """Zeros that start on a cache line, with room to read one whole vector at the last element.

    The first `written` are left as they come, for a caller that will overwrite those that it reads.
    """
    raw = (np.empty if written else np.zeros)(size + 2 * WIDTH, np.float32)
    if written:
        raw[written:] = 0
    return raw[-raw.ctypes.data // 4 % WIDTH :]


@inlined
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def _address(context: Any, builder: Any, signature: Any, values: Any, row: int = 0) -> Any:
    """Emit the address of `array[offset + row * stride]`, from the arguments (array, offset[, stride])."""
    offset = values[1] if row == 0 else builder.add(values[1], builder.mul(values[2], values[2].type(row)))
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [offset])


def _read(builder: Any, address: Any, kind: Any = REALS) -> Any:
    return builder.load(builder.bitcast(address, kind.vector.as_pointer()), align=4)


def _write(builder: Any, address: Any, lanes: Any) -> None:
    builder.store(lanes, builder.bitcast(address, REALS.vector.as_pointer()), align=4)


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _read(builder, _address(context, builder, signature, values))

    return REALS(array, types.intp), emit


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start fetching `array[offset]` into the second-level cache. An offset past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        operands = [address, *map(cgutils.int32_t, (0, 2, 1))]  # for reading, moderately local, data
        shape = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0"), operands)

    return types.void(array, types.intp), emit


@intrinsic
def broadcast(typing_context: Any, array: Any, offset: Any) -> Any:
    """`array[offset]` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return spread(context, builder, builder.load(_address(context, builder, signature, values)), array.dtype)

    return REALS(array, types.intp), emit


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = spread(context, builder, values[2], signature.args[2])
        _write(builder, _address(context, builder, signature, values), lanes)

    return types.void(array, types.intp, value), emit


def _row_reader(kind: LaneType, repeated: bool = False) -> Any:
    """Make an intrinsic that loads rows of `kind`. If `repeated`, each row is one element in every lane."""

    def read_rows(typing_context: Any, array: Any, offset: Any, stride: Any, count: Any) -> Any:
        """A tuple of `count` rows, `stride` apart. `count` must be a constant."""
        if not isinstance(count, types.IntegerLiteral):
            return None

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            addresses = (_address(context, builder, signature, values, row) for row in range(count.literal_value))
            rows = [
                spread(context, builder, builder.load(at), array.dtype) if repeated else _read(builder, at, kind)
                for at in addresses
            ]
            return context.make_tuple(builder, signature.return_type, rows)

        return types.UniTuple(kind, count.literal_value)(array, types.intp, types.intp, count), emit

    return intrinsic(prefer_literal=True)(read_rows)


load_rows, load_registers, broadcast_rows = _row_reader(REALS), _row_reader(REGISTER), _row_reader(REALS, True)


@intrinsic
def store_rows(typing_context: Any, array: Any, offset: Any, stride: Any, rows: Any) -> Any:
    """Store a tuple of lanes or scalars, `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for row, given in enumerate(signature.args[3]):
            lanes = spread(context, builder, builder.extract_value(values[3], row), given)
            _write(builder, _address(context, builder, signature, values, row), lanes)

    return types.void(array, types.intp, types.intp, rows), emit


@intrinsic
def add_totals(typing_context: Any, array: Any, offset: Any, stride: Any, sums: Any) -> Any:
    """Add the total of each vector in `sums` to a float64 array, as four rows `stride` apart.

    There must be as many vectors as each has lanes. Neighbours are folded together in a fixed order, which takes a
    quarter of the work of one total after another.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pick(first: Any, second: Any, lanes: range) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes)))

        vectors, count = cgutils.unpack_tuple(builder, values[3]), len(sums)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [builder.fadd(*(pick(*pair, range(odd, 2 * count, 2)) for odd in (0, 1))) for pair in pairs]
        doubles = ir.VectorType(ir.DoubleType(), count // 4)
        for row in range(4):
            totals = pick(vectors[0], vectors[0], range(row * doubles.count, (row + 1) * doubles.count))
            address = builder.bitcast(_address(context, builder, signature, values, row), doubles.as_pointer())
            builder.store(
                builder.fadd(builder.load(address, align=8), builder.fpext(totals, doubles)), address, align=8
            )

    return types.void(array, types.intp, types.intp, sums), emit


def lookup(table: Any, index: Any) -> Any:
    """`table[index]` in each lane, for a vector of numbers. An index outside it counts as its nearest end."""
    if np.ndim(table) != 1:
        raise TypeError("lookup takes a vector: ravel a matrix, and look up row * columns + column")
    places = np.fmin(np.fmax(index, 0), len(table) - 1).astype(np.intp)
    return np.asarray(table)[places].astype(np.float64)


@intrinsic
def _gather(typing_context: Any, table: Any, index: Any) -> Any:
    if not isinstance(table, types.Array) or (table.ndim, table.layout) != (1, "C"):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, lanes = context.make_array(table)(context, builder, values[0]).data, REALS.vector(ir.Undefined)
        places = builder.fptosi(values[1], WORDS.vector)
        for lane in map(cgutils.int32_t, range(WIDTH)):
            address = builder.gep(data, [builder.extract_element(places, lane)])
            entry = context.unpack_value(builder, table.dtype, address)
            lanes = builder.insert_element(lanes, context.cast(builder, entry, table.dtype, types.float32), lane)
        return lanes

    return REALS(table, REALS), emit


# Above 2**24, float32 would round the last index up. A NaN fails the test, and becomes 0.
compiled_as(
    lookup,
    lambda table, index: _gather(
        table, np.where(filled(0.0) < index, np.minimum(index, min(len(table), 2**24) - 1), 0)
    ),
)
