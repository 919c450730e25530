"""What a BVH file says before its frames: the joints, their channels, and the frame time."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.stored import damaged

_CHANNEL = re.compile(r"[xyz](?:position|rotation|scale)")
_KEYWORDS = re.compile(
    r"[{}]|(?<!\S)(?:(?:ROOT|JOINT)\s+[^{}\n]*?(?=\s*(?:[{\n]|$))|End\s+Site\b[^{}\n]*"
    r"|(?:OFFSET|CHANNELS)(?:\s+(?:[-+.\d][^\s{}]*|[xyz][a-z]+))*)|[^\s{}]+",
    re.IGNORECASE,
)
_NTSC_RATES = (24, 30, 60, 120, 240)
_USUAL_RATES = (*_NTSC_RATES, 15, 20, 25, 50, 90, 100)

Lines = Iterator[tuple[int, str]]


@dataclass
class Joint:
    name: str
    parent: int  # -1 for a root
    is_end: bool = False  # an End Site: the tip of a last bone
    offset: tuple[float, ...] = ()
    channels: dict[str, int] = field(default_factory=dict)  # such as "zrotation", to its column


@dataclass(frozen=True)
class Header:
    joints: list[Joint]  # parents first
    columns: int
    frames: int
    fps: float | None
    lines: int  # that it takes up


def read_header(lines: Lines) -> Header:
    if not next(lines, (0, ""))[1].strip().upper().startswith("HIERARCHY"):
        raise DataError("expected a BVH file, which begins with HIERARCHY")
    joints = _hierarchy(lines)
    _, frames = _field(lines, r"frames\s*:?\s*(\d{1,18})", "Frames: and their number")
    number = r"\d{0,9}[.,]?\d{1,40}(?:e[-+]?\d{1,3})?"
    last, seconds = _field(lines, rf"frame\s*time\s*:?\s*({number})", "Frame Time: and seconds")
    columns = sum(len(joint.channels) for joint in joints)
    if not columns:
        raise DataError("its joints have no CHANNELS, so it holds no motion")
    return Header(joints, columns, int(frames), _rate(seconds.replace(",", ".")), last)


def _hierarchy(lines: Lines) -> list[Joint]:
    joints: list[Joint] = []
    inside: list[int] = []  # the joints whose braces are open
    named = False  # the last joint still waits for its brace
    columns = 0
    for number, line in lines:
        for match in _KEYWORDS.finditer(line):
            keyword, *rest = match[0].split()
            keyword, parent = keyword.upper(), inside[-1] if inside else -1
            if named:
                if keyword != "{":
                    raise DataError(f"line {number}: expected {{ after {joints[-1].name}")
                inside.append(len(joints) - 1)
                named = False
            elif keyword == "MOTION" and joints and not inside:
                return joints
            elif keyword == "ROOT" or (keyword in ("JOINT", "END") and inside):
                limits.check_limit(len(joints) + 1, limits.MAX_POINTS, "joints")
                name = f"{joints[parent].name} end" if keyword == "END" else " ".join(rest)
                joints.append(Joint(name, parent, keyword == "END"))
                named = True
            elif keyword == "OFFSET" and inside:
                joints[parent].offset = _offset(rest, number)
            elif keyword == "CHANNELS" and inside and not joints[parent].channels:
                joints[parent].channels = _channels(rest, columns, number)
                columns += len(joints[parent].channels)
            elif keyword == "}" and inside:
                if not joints[inside.pop()].offset:
                    raise DataError(f"line {number}: {joints[parent].name} has no OFFSET")
            else:
                raise DataError(
                    f"line {number}: {match[0][:40]!r} has no place in a BVH hierarchy here. "
                    "Check the braces, or export the file again"
                )
    raise damaged("it ends before MOTION")


def _offset(words: list[str], line: int) -> tuple[float, ...]:
    try:
        x, y, z = (float(word.replace(",", ".")) for word in words)
    except ValueError:
        x = y = z = math.nan
    if not math.hypot(x, y, z) < 1e15:
        raise DataError(f"line {line}: expected three numbers after OFFSET")
    return x, y, z


def _channels(words: list[str], first_column: int, line: int) -> dict[str, int]:
    channels = {name.lower(): column for column, name in enumerate(words[1:], first_column)}
    counted = words[:1] == [str(len(channels))] and len(words) == len(channels) + 1
    if not counted or not all(map(_CHANNEL.fullmatch, channels)):
        raise DataError(
            f"line {line}: expected CHANNELS, their number, and that many different names such "
            f"as Xposition or Zrotation; got {' '.join(words)[:100]!r}"
        )
    return channels


def _field(lines: Lines, pattern: str, expected: str) -> tuple[int, str]:
    number, line = next(lines, (0, ""))
    if not line:
        raise damaged("it ends before its frames")
    if not (match := re.fullmatch(pattern, line.strip(), re.IGNORECASE | re.ASCII)):
        raise DataError(f"line {number}: expected {expected}, got {line.strip()[:40]!r}")
    return number, match[1]


def _rate(frame_time: str) -> float | None:
    """The rate whose frame time was cut to these digits: 0.0333 means 30, and not 30.03."""
    seconds = float(frame_time)
    if not 1e-9 < seconds < 1e9:
        return None
    last_digit = 10.0 ** int(Decimal(frame_time).as_tuple().exponent)
    slack = min(max(last_digit, seconds * 1e-6), seconds * 0.025)
    rates = (*_USUAL_RATES, *(rate / 1.001 for rate in _NTSC_RATES), max(1, round(1 / seconds)))
    return next((rate for rate in rates if abs(1 / rate - seconds) < slack), 1 / seconds)
