"""The scanner gives what the general parser gives, bit for bit, or leaves the line to it."""

import json
import random
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posetok.errors import DataError
from posetok.store.jsonl import parse_record, scanned_records

SHAPE = (2, 2, 3)
LINE = '{"window_id": 8, "states": [[[%s, 1, 2], [3, 4, 5]], [[0.5, -7e-3, 8], [9, 10, %s]]]}\n'


def outcome(parse):
    try:
        record = parse()
        with np.errstate(over="ignore"):
            states = np.asarray(record.pop("states", None), np.float32)
        return repr(record), states.shape, states.tobytes()
    except (DataError, ValueError, TypeError) as error:
        return str(error)


def check(line):
    """Whether the scanner took the line."""
    line, taken = line.encode() if isinstance(line, str) else line, []

    def scan():
        [record] = scanned_records({1: line}, SHAPE)
        taken.append(isinstance(record.get("states"), np.ndarray))
        return record

    assert outcome(scan) == outcome(lambda: parse_record(line, 1, "window_id", "states")), line
    return taken == [True]


@given(
    st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,4})?", fullmatch=True)
)
def test_any_json_number(number):
    check(LINE % (number, number))


def test_numbers_as_programs_write_them_are_taken():
    rng = np.random.default_rng(0)
    for value in (rng.normal(size=500) * 10.0 ** rng.integers(-9, 4, 500)).tolist():
        for number in (repr(value), float(np.float32(value)), np.float32(value), f"{value:.3E}"):
            assert check(LINE % (number, f"{value:.4f}"))
    assert all(check(LINE % (zero, zero)) for zero in ("0", "-0", "0.0", "-0.0", "-0e0"))
    assert check(json.dumps(json.loads(LINE % (1, 2)), separators=(",", ":"), sort_keys=True))


def test_numbers_next_to_halfway_between_two_float32s():
    bits = np.random.default_rng(0).integers(0, 0x7F7FFFFF, 300).astype(np.uint32)
    bits[:3] = 0, 0x007FFFFF, 0x7F7FFFFE
    for low, high in zip(bits.view(np.float32), (bits + 1).view(np.float32), strict=True):
        with localcontext(prec=200):
            half = (Decimal(float(low)) + Decimal(float(high))) / 2
            for off in ("0", "1e-25", "1e-17", "1.2e-16", "5e-16", "1e-15", "3e-15"):
                for number in (half * (1 + Decimal(off)), half * (1 - Decimal(off))):
                    check(LINE % (f"{number:.16e}", 0))
                    check(LINE % (0, f"-{number:.40e}"))


@pytest.mark.parametrize(
    "number", ["01", "1.", ".5", "+1", "-", "1e", "1e+", "NaN", "null", '"1"', "1 2", "[1]", "1,2"]
)
def test_what_is_no_plain_number_is_left_to_the_parser(number):
    assert not check(LINE % (number, 0))
    assert not check(LINE % (0, number))


@pytest.mark.parametrize(
    "form",
    [
        '{"window_id": 0, "old": {"states": %s}, "states": null}',
        '{"window_id": 0, "states": %s, "states": [1]}',
        '{"window_id": 0, "a\\"states": %s}',
        '{"window_id": 0, "states": %s} {}',
        '{"window_id": 0, "states": %s',
        '{"states": %s}',
    ],
)
def test_only_the_records_own_states_are_taken(form):
    assert not check(form % json.loads(LINE % (1, 2))["states"])


def test_changed_bytes():
    chance, whole = random.Random(0), (LINE % ("-0.09918040037155151", "1.25e-05")).encode()
    taken = 0
    for _ in range(4000):
        line, at = bytearray(whole), chance.randrange(len(whole))
        line[at : at + chance.randrange(2)] = [chance.choice([*whole, *b"\t\0\xff:/E+"])]
        taken += check(bytes(line)) + check(whole[:at])
    assert 200 < taken < 2000


def test_a_line_that_is_given_up_does_not_disturb_its_neighbours():
    lines = [LINE % (1, 2), LINE % ("null", 4), '{"window_id": 0, "states": 0}', LINE % (5, 6)]
    records = list(scanned_records({n: line.encode() for n, line in enumerate(lines)}, SHAPE))
    assert [r["states"][1][1][2] if np.ndim(r["states"]) else None for r in records] == [
        2,
        4,
        None,
        6,
    ]
