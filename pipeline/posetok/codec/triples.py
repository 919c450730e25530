"""The kernels' vectors, as tuples. A part is a number, or motion's lanes of several frames."""

from typing import Any

from posetok.codec.jit import inlined

Vector = tuple[Any, Any, Any]


@inlined
def plus(a: Vector, b: Vector, share: Any) -> Vector:
    return a[0] + share * b[0], a[1] + share * b[1], a[2] + share * b[2]


@inlined
def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def scaled(a: Vector, factor: Any) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inlined
def dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
