"""Reads a window's `states` from JSON straight into an array, and gives up on anything unusual."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.jit import entry, kernel

Text = NDArray[np.uint8]

GAVE_UP = 0  # in place of a position, so the text must begin with a spare zero byte
PADDING = 8  # bytes that may be read past the end of the last line

_SPACE, _TAB, _COLON, _COMMA, _OPEN, _CLOSE, _POINT, _MINUS, _PLUS, _ZERO, _E = b" \t:,[].-+0e"
_MOST_POWER = 64
_POWERS_OF_TEN = np.array([float(f"1e{n}") for n in range(-_MOST_POWER, _MOST_POWER + 1)])
# More than the relative error of a value here: three roundings, and the digits past the 18th.
_DOUBT = 2.0**-50
_EACH_BYTE = 0x0101010101010101


@entry
def scan_states(text: Text, places: NDArray[np.int64], poses: NDArray[np.float32]) -> None:
    """Fill (N, W, J, 3) poses from the `: [[[…]]]` at each place, and move the place to its end."""
    for row in range(len(places)):
        places[row] = _window(text, places[row], poses[row])


@kernel
def _window(text: Text, at: int, pose: NDArray[np.float32]) -> int:
    at = _after(text, at, _COLON)
    for frame in range(pose.shape[0]):
        at = _after(text, at, _COMMA if frame else _OPEN)
        for joint in range(pose.shape[1]):
            at = _after(text, at, _COMMA if joint else _OPEN)
            for axis in range(3):
                at = _after(text, at, _COMMA if axis else _OPEN)
                if at == GAVE_UP:
                    return GAVE_UP
                at, pose[frame, joint, axis] = _number(text, _past_spaces(text, at))
            at = _after(text, at, _CLOSE)
        at = _after(text, at, _CLOSE)
    return _after(text, at, _CLOSE)


@kernel
def _number(text: Text, at: int) -> tuple[int, np.float32]:
    """The float32 nearest to the float64 nearest to a JSON number, as the general parser gives."""
    is_negative = _byte(text, at) == _MINUS
    start = at + is_negative
    at, digits, kept = _digits(text, start, 0)
    is_valid = kept == at - start and (kept == 1 or (kept > 1 and _byte(text, start) != _ZERO))
    whole_end, power = at, 0
    if _byte(text, at) == _POINT:
        at += 1
        while digits < 10**10:
            eight = _eight_digits(text, at)
            if eight < 0:
                break
            digits, power, at = 10**8 * digits + eight, power - 8, at + 8
        at, digits, kept = _digits(text, at, digits)
        power -= kept
        is_valid &= at > whole_end + 1
    if _byte(text, at) | 0x20 == _E:  # in either case
        sign = _byte(text, at + 1)
        at, exponent, kept = _digits(text, at + 1 + (sign in (_MINUS, _PLUS)), 0)
        power += -exponent if sign == _MINUS else exponent
        is_valid &= 0 < kept < 18
    if not is_valid or abs(power) > _MOST_POWER:
        return GAVE_UP, np.float32(0)
    # A whole number has no negative zero.
    is_negative &= (digits != 0) | (at != whole_end)
    value = digits * _POWERS_OF_TEN[np.uint64(power + _MOST_POWER)] * (1 - 2 * is_negative)
    # Only a value almost halfway between two float32s needs its exact float64.
    low, high = np.float32(value * (1 - _DOUBT)), np.float32(value * (1 + _DOUBT))
    return (at if low == high else GAVE_UP), low


@kernel
def _digits(text: Text, at: int, value: int) -> tuple[int, int, int]:
    """Where a run of digits ends, the value with those appended that fit, and how many did."""
    kept = 0
    while _ZERO <= _byte(text, at) <= _ZERO + 9:
        if value < 10**17:
            value, kept = 10 * value + _byte(text, at) - _ZERO, kept + 1
        at += 1
    return at, value, kept


@kernel
def _eight_digits(text: Text, at: int) -> int:
    """Their value, from one 64-bit word; -1 if any of the next eight bytes is no digit."""
    word = 0
    for index in range(8):
        word |= _byte(text, at + index) << 8 * index
    word ^= _ZERO * _EACH_BYTE
    if word & ~(0x0F * _EACH_BYTE) or (word + 6 * _EACH_BYTE) & (0x10 * _EACH_BYTE):
        return -1
    pairs = (10 * word + (word >> 8)) & 0x00FF00FF00FF00FF
    fours = (100 * pairs + (pairs >> 16)) & 0x0000FFFF0000FFFF
    return (10_000 * fours + (fours >> 32)) & 0xFFFFFFFF


@kernel
def _after(text: Text, at: int, mark: int) -> int:
    """Past a mark that must come next. Having given up, it stays so: the first byte is no mark."""
    if _byte(text, at) == mark:
        return at + 1
    at = _past_spaces(text, at)
    return at + 1 if _byte(text, at) == mark else GAVE_UP


@kernel
def _past_spaces(text: Text, at: int) -> int:
    while _byte(text, at) == _SPACE or _byte(text, at) == _TAB:
        at += 1
    return at


@kernel
def _byte(text: Text, at: int) -> int:
    # An unsigned index spares numba the test for a negative one.
    return np.int64(text[np.uint64(at)])  # type: ignore[return-value]
