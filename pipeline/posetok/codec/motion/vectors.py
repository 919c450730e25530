"""The kernels' arithmetic: eight frames as one number, and vectors and quaternions as tuples.

`Lanes` holds a float32 for each frame, and mixes with plain numbers. Comparing gives a mask, which
is false wherever a NaN takes part. Every CPU rounds these operations alike, whatever its vectors'
width. A field of frames has a row of ROW for each part of its value.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core.typeconv import Conversion
from numba.core.types import Boolean, Number, Type, UniTuple, boolean, float32, float64, intp, none

from posetok.codec.jit import inlined, kernel
from posetok.codec.motion import constants
from posetok.codec.motion.job import LANES, ROW
from posetok.codec.triples import Vector, dot, plus, scaled
from posetok.codec.triples import minus as minus  # so that kernels find all of them here

Lanes = Any
Turn = tuple[Lanes, Lanes, Lanes, Lanes]  # xyzw

_INDEX = ir.IntType(32)
# Such a function takes its arguments' types, and gives a signature and what writes the code.
_primitive: Callable[[Any], Any] = extending.intrinsic


class _Type(Type):
    def __init__(self, element: Any, plain: Any) -> None:
        self.llvm, self.plain = ir.VectorType(element, LANES), plain
        super().__init__(str(self.llvm))

    def can_convert_from(self, context: Any, other: Any) -> Any:
        plain = Number if self == _FLOATS else Boolean
        return Conversion.safe if isinstance(other, plain) else None


_FLOATS, _MASK = _Type(ir.FloatType(), float32), _Type(ir.IntType(1), boolean)
extending.register_model(_Type)(lambda at, own: extending.models.PrimitiveModel(at, own, own.llvm))


def _shuffled(builder: Any, pair: Any, order: Any) -> Any:
    return builder.shuffle_vector(*pair, ir.VectorType(_INDEX, LANES)(list(order)))


@extending.lower_cast(Boolean, _Type)
@extending.lower_cast(Number, _Type)
def _spread(context: Any, builder: Any, own: Any, wanted: Any, value: Any) -> Any:
    value = context.cast(builder, value, own, wanted.plain)
    first = builder.insert_element(wanted.llvm(None), value, _INDEX(0))
    return _shuffled(builder, (first, first), [0] * LANES)


def _add_operator(function: Any, result: _Type, instruction: str, *leading: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wanted = next(own for own in signature.args if isinstance(own, _Type))
        pairs = zip(values, signature.args, strict=True)
        values = [context.cast(builder, value, own, wanted) for value, own in pairs]
        return getattr(builder, instruction)(*leading, *values)

    extending.type_callable(function)(
        lambda _: lambda a, b: result if isinstance(a, _Type) or isinstance(b, _Type) else None
    )
    for pair in (_Type, _Type), (_Type, Number), (Number, _Type):
        extending.lower_builtin(function, *pair)(lower)


for _name in "add", "sub", "mul":
    _add_operator(getattr(operator, _name), _FLOATS, f"f{_name}")
    _add_operator(getattr(operator, f"i{_name}"), _FLOATS, f"f{_name}")
_add_operator(operator.truediv, _FLOATS, "fdiv")
_add_operator(operator.and_, _MASK, "and_")
_add_operator(operator.or_, _MASK, "or_")
for _name, _sign in ("lt", "<"), ("gt", ">"), ("eq", "=="):
    _add_operator(getattr(operator, _name), _MASK, "fcmp_ordered", _sign)


def _row(context: Any, builder: Any, signature: Any, values: Any, part: int) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    first = builder.gep(data, [builder.add(values[1], values[1].type(part * ROW))])
    return builder.bitcast(first, _FLOATS.llvm.as_pointer())


def _reader(parts: int) -> Callable[..., Any]:
    @_primitive
    def read(_: Any, rows: Any, at: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointers = (_row(context, builder, signature, values, part) for part in range(parts))
            loaded = [builder.load(pointer, align=4) for pointer in pointers]
            return context.make_tuple(builder, result, loaded) if parts > 1 else loaded[0]

        result = UniTuple(_FLOATS, parts) if parts > 1 else _FLOATS
        return result(rows, intp), lower

    return read


# Each takes a field and a frame, and gives the frames from there on.
read, read_vector, read_turn = map(_reader, (1, 3, 4))


@_primitive
def write(_: Any, rows: Any, at: Any, parts: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for part in range(len(parts)):
            pointer = _row(context, builder, signature, values, part)
            builder.store(builder.extract_value(values[2], part), pointer, align=4)

    return none(rows, intp, UniTuple(_FLOATS, len(parts))), lower


@_primitive
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Also for plain numbers, as `sqrt` is."""
    own = _FLOATS if _FLOATS in (chosen, other) or mask == _MASK else float64
    return own(mask, own, own), lambda _, builder, __, values: builder.select(*values)


@_primitive
def sqrt(_: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, own = f"llvm.sqrt.{f'v{LANES}f32' if value == _FLOATS else 'f64'}", values[0].type
        function = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(own, [own]))
        return builder.call(function, values)

    return value(value), lower


@_primitive
def total(_: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        [sums] = values
        for half in 4, 2, 1:
            others = _shuffled(builder, (sums, sums), (lane ^ half for lane in range(LANES)))
            sums = builder.fadd(sums, others)
        return builder.fpext(builder.extract_element(sums, _INDEX(0)), ir.DoubleType())

    return float64(_FLOATS), lower


@_primitive
def delayed(_: Any, earlier: Any, lanes: Any) -> Any:
    """The value of the frame before each, given the frames before these."""
    order = range(LANES - 1, 2 * LANES - 1)
    return _FLOATS(_FLOATS, _FLOATS), lambda _, builder, __, pair: _shuffled(builder, pair, order)


sin_cos = kernel(constants.sin_cos)


@inlined
def most(value: Lanes, otherwise: Lanes) -> Lanes:
    """This and `least` pass over a first value that is NaN."""
    return where(value > otherwise, value, otherwise)


@inlined
def least(value: Lanes, otherwise: Lanes) -> Lanes:
    return where(value < otherwise, value, otherwise)


@inlined
def size(value: Lanes) -> Lanes:
    return most(0.0 - value, value)


@inlined
def is_any(mask: Lanes) -> bool:
    return bool(total(where(mask, 1.0, 0.0)) > 0)


@inlined
def of(array: Any) -> Vector:
    return array[0], array[1], array[2]


@inlined
def store(array: Any, vector: Vector) -> None:
    array[0], array[1], array[2] = vector


@inlined
def choose(mask: Lanes, a: Vector, b: Vector) -> Vector:
    return where(mask, a[0], b[0]), where(mask, a[1], b[1]), where(mask, a[2], b[2])


@inlined
def square(a: Vector) -> Lanes:
    return dot(a, a)


@inlined
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def turned(vector: Vector, sin: Lanes, cos: Lanes) -> Vector:
    """About +y."""
    return vector[0] * cos + vector[2] * sin, vector[1], vector[2] * cos - vector[0] * sin


@kernel
def multiply(a: Turn, b: Turn) -> Turn:
    x, y, z = plus(plus(cross(a[:3], b[:3]), a[:3], b[3]), b[:3], a[3])
    return x, y, z, a[3] * b[3] - dot(a[:3], b[:3])


@inlined
def inverse(a: Turn) -> Turn:
    return a[0], a[1], a[2], 0.0 - a[3]


@kernel
def rotate(turn: Turn, vector: Vector) -> Vector:
    twice = scaled(cross(turn[:3], vector), 2.0)
    return plus(plus(vector, twice, turn[3]), cross(turn[:3], twice), 1.0)


@kernel
def _unit_turn(axis: Vector, cos: Lanes) -> Turn:
    shrink = 1 / sqrt(square(axis) + cos * cos)
    return axis[0] * shrink, axis[1] * shrink, axis[2] * shrink, cos * shrink


@kernel
def about(axis: Vector, sin: Lanes, cos: Lanes) -> Turn:
    """The turn whose whole angle has this sine and cosine."""
    return _unit_turn(scaled(axis, where(cos > 0, sin, 1 - cos)), where(cos > 0, 1 + cos, sin))


@kernel
def by(axis: Vector, angle: Lanes) -> Turn:
    sin, cos = sin_cos(angle / 2)
    return axis[0] * sin, axis[1] * sin, axis[2] * sin, cos


@kernel
def swing(start: Vector, end: Vector) -> Turn:
    """As `swing_between`, from a unit vector that is the same in all frames."""
    x, y, z = abs(start[0]), abs(start[1]), abs(start[2])
    smallest = 0 if x <= min(y, z) else 1 if y <= z else 2
    other = 1.0 * (smallest == 0), 1.0 * (smallest == 1), 1.0 * (smallest == 2)
    end = scaled(end, 1 / sqrt(square(end)))
    axis, twice_cos = cross(start, end), square(plus(start, end, 1.0))
    return _unit_turn(choose(twice_cos < 2e-12, cross(start, other), axis), twice_cos / 2)


@inlined
def angle_of(y: Lanes, x: Lanes) -> Lanes:
    """atan2, to within 0.0002."""
    ratio = least(size(x), size(y)) / most(most(size(x), size(y)), 1e-30)
    power = ratio * ratio
    angle = ratio * (0.999214 + power * (-0.321175 + power * (0.146264 - power * 0.038986)))
    angle = where(size(y) > size(x), math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, 0.0 - angle, angle)


@inlined
def wrapped(angle: Lanes) -> Lanes:
    """Adding so large a number rounds a float32 to a whole one."""
    return angle - 2 * math.pi * (angle / (2 * math.pi) + 3 * 2**22 - 3 * 2**22)
