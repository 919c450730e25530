"""BVH: a hierarchy of joints, and a line of their rotations for each frame."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from posetok.body.body import Body
from posetok.body.hierarchy import rig_people, rig_units, rig_up
from posetok.body.rig import METRES_PER_UNIT, Rig
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import WITH_ROTATION, Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.text import is_missing, parse_numbers, text_lines
from posetok.store.blocks import damaged

_CHANNEL = re.compile(r"[xyz](?:position|rotation|scale)")
_KEYWORDS = re.compile(
    r"[{}]|(?<!\S)(?:(?:ROOT|JOINT)\s+[^{}\n]*?(?=\s*(?:[{\n]|$))|End\s+Site\b[^{}\n]*"
    r"|(?:OFFSET|CHANNELS)(?:\s+(?:[-+.\d][^\s{}]*|[xyz][a-z]+))*)|[^\s{}]+",
    re.IGNORECASE,
)
_NTSC_RATES = (24, 30, 60, 120, 240)
_USUAL_RATES = (*_NTSC_RATES, 15, 20, 25, 50, 90, 100)
_SAMPLE_FRAMES = 64
_CACHED_VALUES = 1 << 14  # that are worked on at once, to stay in the CPU's cache
_SINE_SERIES = [(-1) ** (power // 2) / math.factorial(power) for power in range(14)]

Lines = Iterator[tuple[int, str]]
Values = dict[int, NDArray]  # by column, each (frames,)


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


def read_clips(path: Path, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
    header, frames, sample = _survey(path)
    if frames < header.frames - 1:  # some writers count one too many
        raise damaged(f"its header states {header.frames:,} frames, but it holds {frames:,}")
    if not (header.fps or settings.fps or settings.fps_json):
        raise DataError("its Frame Time is 0. Give --fps")
    is_added = _positions_are_added(header.joints, sample)
    extra = f"its header states {header.frames:,} frames; all {frames:,} that it holds are read"

    figures = [range(len(header.joints))]
    if sum(joint.parent < 0 for joint in header.joints) > 1:
        figures = rig_people(_rig(header.joints, sample))
    for index, span in enumerate(figures):
        own = header.joints[span.start : span.stop]
        joints = [replace(joint, parent=max(-1, joint.parent - span.start)) for joint in own]
        joints = _with_tips(joints) if body and body.is_built_in else joints
        rig = _rig(joints, sample)
        poses = _forward_kinematics(joints, range(len(joints)), sample, is_added, False)
        notes = []
        if skips_first := frames > 2 and _begins_with_rest_pose(poses[:3]):
            notes.append("frame 0 is a rest pose and not part of the motion, so it is left out")
        units, up = rig_units(rig), rig_up(rig, poses)
        if body and (source := body.source):  # the table knows what the file does not state
            units = next((u for u, m in METRES_PER_UNIT.items() if m == source.metres), "relative")
            up = source.up
        if settings.units is None:
            taken = "the body's own" if units == "relative" else f"being in {units}"
            notes.append(f"BVH states no unit. The skeleton's size is taken as {taken}")
        yield Clip(
            (frames, len(joints), WITH_ROTATION),
            partial(_blocks, path, replace(header, joints=joints), is_added, skips_first),
            suffix=f"_{index}" if len(figures) > 1 else "",
            rig=rig,
            units=settings.units or units,
            up=up,
            fps=header.fps,
            facts={"smooth": True, "animation": True},
            notes=tuple(notes),
            warnings=(extra,) if frames > header.frames + 1 else (),
        )


def contents(path: Path) -> list[str]:
    header, frames, _ = _survey(path)
    names = [joint.name for joint in header.joints if not joint.is_end]
    rate = f" at {header.fps:g} fps" if header.fps else ""
    return [f"BVH: {frames:,} frames{rate}", f"{len(names)} joints: {', '.join(names)}"]


def _lines(path: Path) -> Lines:
    return ((n, line) for n, line in enumerate(text_lines(path), 1) if not line.isspace())


def _survey(path: Path) -> tuple[Header, int, Values]:
    """The header, how many frames really follow it, and the first few of them."""
    lines = _lines(path)
    header = _header(lines)
    limits.check_frames(header.frames)
    first = list(islice(lines, _SAMPLE_FRAMES))
    frames = len(first) + sum(1 for _ in islice(lines, limits.MAX_FRAMES))
    limits.check_frames(frames)
    rows = first or [(0, "0 " * header.columns)]
    return header, frames, _values(rows, header.columns, range(header.columns))


def _header(lines: Lines) -> Header:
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
                name = f"{joints[parent].name}_end" if keyword == "END" else " ".join(rest)
                joints.append(Joint(name, parent, keyword == "END"))
                named = True
            elif keyword == "OFFSET" and inside:
                joints[parent].offset = _offset(rest, number, joints[parent].is_end)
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


def _offset(words: list[str], line: int, is_end: bool) -> tuple[float, ...]:
    if is_end and any(map(is_missing, words)):
        return 0, 0, 0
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


def _blocks(
    path: Path,
    header: Header,
    is_added: bool,
    skips_first: bool,
    points: Collection[int],
    turn: bool,
) -> Iterator[NDArray]:
    """Fingers and the like are most of a rig, so only what is asked for is worked out."""
    joints, wanted = header.joints, set(points)
    for index in reversed(range(len(joints))):
        wanted |= {joints[index].parent} if index in wanted else set()
    order = sorted(wanted - {-1})
    columns = [column for index in order for column in joints[index].channels.values()] or [0]
    lines = (line for line in _lines(path) if line[0] > header.lines)
    while batch := list(islice(lines, max(3, 4 * limits.BLOCK_VALUES // header.columns))):
        values = _values(batch, header.columns, columns)
        block = _forward_kinematics(joints, order, values, is_added, turn)
        if skips_first:
            block[0], skips_first = np.nan, False  # not removed, so the frames keep their times
        yield block


def _values(batch: list[tuple[int, str]], width: int, columns: Sequence[int]) -> Values:
    """Arrow is the fastest parser, but wants one separator between numbers, and plain ones."""
    line, last = batch[-1]
    decimals = [len(word.partition(".")[2]) for word in last.split()]
    if not last.endswith("\n") and len(set(decimals[:-1])) == 1 and decimals[-1] < decimals[0]:
        raise damaged(f"line {line} ends inside a number")
    first = batch[0][1].strip()
    separator = "\t" if "\t" in first else " "
    if len(first.split(separator)) == width:
        text = "\n".join([line.strip() for _, line in batch])
    else:
        text = "\n".join([separator.join(line.split()) for _, line in batch])
    types = dict.fromkeys(map(str, columns), pa.float64())
    try:
        table = csv.read_csv(
            pa.BufferReader(f"{text}\n".encode()),
            csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False),
            csv.ParseOptions(delimiter=separator, quote_char=False),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )
        return {column: np.from_dlpack(table[str(column)].combine_chunks()) for column in columns}
    except pa.ArrowInvalid:
        cells = []
    for number, text in batch:
        if len(row := text.split()) != width:
            raise damaged(f"line {number} has {len(row)} values for the joints' {width} channels")
        cells += row
    values = parse_numbers(cells, lambda index: f"line {batch[index // width][0]}")
    return {column: values[column::width] for column in columns}


def _translation(joint: Joint, values: Values, is_added: bool) -> NDArray:
    """(3, frames or 1) from the parent. Position channels replace the offset, or add to it."""
    if not any(name.endswith("position") for name in joint.channels):
        return np.array(joint.offset, np.float32)[:, None]
    shift = np.repeat(np.array(joint.offset, float)[:, None], len(next(iter(values.values()))), 1)
    for axis, letter in enumerate("xyz"):
        if (column := joint.channels.get(f"{letter}position")) is not None:
            shift[axis] = values[column] + (shift[axis] if is_added and joint.parent >= 0 else 0)
    return shift


@np.errstate(over="ignore", invalid="ignore")
def _forward_kinematics(
    joints: list[Joint], wanted: Sequence[int], values: Values, is_added: bool, with_rotations: bool
) -> NDArray:
    """(frames, joints, 3 or 7). `wanted` rises, and holds the parent of each of its joints."""
    frames = len(next(iter(values.values())))
    block = np.zeros((len(joints), WITH_ROTATION if with_rotations else 3, frames))
    # A joint's own x, y and z axes in the world, and the parts of its quaternion.
    axes = {-1: list(np.eye(3, dtype=np.float32)[..., None])}
    turns = {-1: list(np.array([0, 0, 0, 1], np.float32)[:, None])}
    channels = (channel for index in wanted for channel in joints[index].channels.items())
    sines = _sines([values[column] for name, column in channels if "rotation" in name])
    for index in wanted:
        joint = joints[index]
        own, q = list(axes[joint.parent]), list(turns[joint.parent])
        x, y, z = _translation(joint, values, is_added)
        above = block[joint.parent, :3] if joint.parent >= 0 else 0
        block[index, :3] = above + (own[0] * x + own[1] * y + own[2] * z)
        for name in joint.channels:
            if "rotation" in name:
                k, a, b = {"x": (0, 1, 2), "y": (1, 2, 0), "z": (2, 0, 1)}[name[0]]
                s, c, sin, cos = next(sines)
                own[a], own[b] = cos * own[a] + sin * own[b], cos * own[b] - sin * own[a]
                if with_rotations:
                    q[a], q[b] = c * q[a] + s * q[b], c * q[b] - s * q[a]
                    q[k], q[3] = c * q[k] + s * q[3], c * q[3] - s * q[k]
        for axis, letter in enumerate("xyz"):
            if (scale := joint.channels.get(f"{letter}scale")) is not None:
                own[axis] = own[axis] * values[scale]
        axes[index], turns[index] = own, q
        if with_rotations:
            block[index, 3:] = q
    return block.transpose(2, 0, 1)


def _sines(angles: list[NDArray]) -> Iterator[tuple[NDArray, ...]]:
    """For each column of degrees, the sine and cosine of its half, and then of the whole.

    To float32's precision, from sums and products alone: numpy's own differ between CPUs.
    """
    step = _CACHED_VALUES // len(angles[0]) + 1 if angles else 1
    for start in range(0, len(angles), step):
        degrees = np.array(angles[start : start + step])
        half = (degrees - 360 * np.rint(degrees / 360)).astype(np.float32) * (math.pi / 360)
        square, s, c = half * half, np.zeros_like(half), np.zeros_like(half)
        for total, terms in ((s, _SINE_SERIES[1::2]), (c, _SINE_SERIES[::2])):
            for term in reversed(terms):
                total *= square
                total += term
        s *= half
        yield from zip(s, c, 2 * s * c, c * c - s * s, strict=True)


def _length(vectors: NDArray | tuple[float, ...]) -> float:
    """Of a vector, or the usual one of (3, n) vectors."""
    lengths = np.sqrt(np.square(np.array(vectors, np.float64)).sum(axis=0)).ravel()
    return float(np.nan_to_num(np.sort(lengths)[len(lengths) // 2], posinf=0))


def _positions_are_added(joints: list[Joint], sample: Values) -> bool:
    """Most writers put the whole offset into position channels, but some only its change."""
    are_shorter = [
        _length(_translation(joint, sample, False)) < _length(joint.offset) / 4
        for joint in joints
        if joint.parent >= 0 and "yposition" in joint.channels and any(joint.offset)
    ]
    return len(are_shorter) > 2 and sum(are_shorter) > len(are_shorter) / 2


def _rig(joints: list[Joint], sample: Values) -> Rig:
    offsets = np.array([joint.offset for joint in joints])
    ends = frozenset(index for index, joint in enumerate(joints) if joint.is_end)
    if np.count_nonzero(offsets.any(axis=1)) - len(ends) < len(joints) / 4:
        # The writer left the bones to the position channels.
        for index, joint in enumerate(joints):
            if joint.parent >= 0:
                offsets[index] = np.nan_to_num(np.median(_translation(joint, sample, False), 1))
    return Rig.from_offsets([j.name for j in joints], [j.parent for j in joints], offsets, ends)


def _with_tips(joints: list[Joint]) -> list[Joint]:
    """An End Site of no length is given its joint's offset, so that it turns with that joint."""
    return [
        replace(joint, offset=joints[joint.parent].offset)
        if joint.is_end and _length(joint.offset) <= 0.01 * _length(joints[joint.parent].offset)
        else joint
        for joint in joints
    ]


def _begins_with_rest_pose(poses: NDArray) -> bool:
    """Whether the first of three poses is a leap away from the other two."""
    with np.errstate(over="ignore", invalid="ignore"):
        leap, step = np.linalg.norm(np.diff(poses, axis=0), axis=2).max(axis=1)
        return bool(leap > 8 * step and leap > np.ptp(poses[1], axis=0).max() / 10)
