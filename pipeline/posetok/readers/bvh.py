"""BVH: a hierarchy of joints, and a line of their rotations for each frame."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from posetok.body.body import METRES_PER_UNIT, Body, Rig
from posetok.body.names import rig_people, rig_units, rig_up
from posetok.body.rotations import sine_cosine
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import WITH_ROTATION, Clip
from posetok.readers.settings import SourceSettings
from posetok.readers.text import Lines, is_missing, parse_numbers, text_lines
from posetok.store.blocks import damaged

# A joint up to its children, or the brace that closes one.
_JOINT = re.compile(
    r"\s*(?:(?P<kind>ROOT|JOINT|End Site)\b\s?(?P<name>[^{}\n]*?)\s?\{(?:"
    r"\s?OFFSET(?P<offset>(?:\s[^\s{}]+){3})|"
    r"\s?CHANNELS\s(?P<count>\d{1,2})(?P<channels>(?:\s[xyz](?:position|rotation|scale))*)"
    r"){1,2}|\})",
    re.IGNORECASE | re.ASCII,
)
_MOTION = re.compile(
    r"\s*MOTION\sframes ?:? ?(\d{1,18})\s"
    r"frame ?time ?:? ?(\d{0,9}[.,]?\d{1,40}(?:e[-+]?\d{1,3})?)$",
    re.IGNORECASE | re.ASCII,
)
_NTSC_RATES = (24, 30, 60, 120, 240)
_USUAL_RATES = (*_NTSC_RATES, 15, 20, 25, 50, 90, 100)
_SAMPLE_FRAMES = 64
_CACHED_VALUES = 1 << 14  # that are worked on at once, to stay in the CPU's cache
_SINE_POWERS = 14

Values = dict[int, NDArray]  # by column, each (frames,)


@dataclass(frozen=True)
class Joint:
    name: str
    parent: int  # -1 for a root
    is_end: bool  # an End Site: the tip of a last bone
    offset: tuple[float, ...]
    channels: dict[str, int]  # such as "zrotation", to its column


def read_clips(path: Path, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
    every, stated, fps = _header(lines := _lines(path))
    first = list(islice(lines, _SAMPLE_FRAMES))
    frames = len(first) + sum(1 for _ in islice(lines, limits.MAX_FRAMES))
    limits.check_frames(max(frames, stated))
    width = sum(len(joint.channels) for joint in every)
    sample = _values(first or [(0, "0 " * width)], width, range(width))
    if frames < stated - 1:  # some writers count one too many
        raise damaged(f"its header states {stated:,} frames, but it holds {frames:,}")
    if not (fps or settings.fps or settings.fps_json):
        raise DataError("its Frame Time is 0. Give --fps")
    is_added = _positions_are_added(every, sample)
    extra = f"its header states {stated:,} frames; all {frames:,} that it holds are read"

    def blocks(
        joints: list[Joint], skips_first: bool, points: Collection[int]
    ) -> Iterator[NDArray]:
        """Fingers and the like are most of a rig, so only what is asked for is worked out."""
        wanted = set(points)
        for index in reversed(range(len(joints))):
            wanted |= {joints[index].parent} if index in wanted else set()
        order = sorted(wanted - {-1})
        columns = [column for index in order for column in joints[index].channels.values()] or [0]
        rows = (line for line in _lines(path) if first and line[0] >= first[0][0])
        while batch := list(islice(rows, max(3, 4 * limits.BLOCK_VALUES // width))):
            block = _forward_kinematics(joints, order, _values(batch, width, columns), is_added)
            if skips_first:
                block[0], skips_first = np.nan, False  # not removed, so the frames keep their times
            yield block

    has_several = sum(joint.parent < 0 for joint in every) > 1
    figures = rig_people(_rig(every, sample)) if has_several else [range(len(every))]
    for index, span in enumerate(figures):
        joints = [replace(every[j], parent=max(-1, every[j].parent - span.start)) for j in span]
        joints = _with_tips(joints) if body and body.is_built_in else joints
        rig, notes = _rig(joints, sample), []
        poses = _forward_kinematics(joints, range(len(joints)), sample, is_added)[..., :3]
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
            partial(blocks, joints, skips_first),
            suffix=f"_{index}" if len(figures) > 1 else "",
            rig=rig,
            units=settings.units or units,
            up=up,
            fps=fps,
            facts={"smooth": True, "animation": True},
            notes=tuple(notes),
            warnings=(extra,) if frames > stated + 1 else (),
        )


def _lines(path: Path) -> Lines:
    return ((n, line) for n, line in enumerate(text_lines(path), 1) if not line.isspace())


def _header(lines: Lines) -> tuple[list[Joint], int, float | None]:
    """The joints, parents first, and the stated number of frames and rate."""
    if not next(lines, (0, ""))[1].strip().upper().startswith("HIERARCHY"):
        raise DataError("expected a BVH file, which begins with HIERARCHY")
    head: dict[int, str] = {}
    for number, line in lines:
        limits.check_limit(len(head), 10 * limits.MAX_POINTS, "lines before its frames")
        head[number] = " ".join(line.split())
        if re.match(r"(?i)frame ?time", head[number]):
            break
    else:
        raise damaged("it ends before MOTION, Frames: and Frame Time:")
    text, at, columns = "\n".join(head.values()), 0, 0
    joints, inside = list[Joint](), [-1]  # the joints whose braces are open
    while (match := _JOINT.match(text, at)) and (inside[1:] or match["kind"]):
        if not match["kind"]:
            inside.pop()
        elif joint := _joint(match, joints, inside[-1], columns):
            inside.append(len(joints))
            joints.append(joint)
            columns += len(joint.channels)
            limits.check_limit(len(joints), limits.MAX_POINTS, "joints")
        else:
            break
        at = match.end()
    rest = text[at:].lstrip()
    if inside[1:] or not columns or not (motion := _MOTION.match(rest)):
        raise DataError(
            f"line {[*head][-1 - rest.count(chr(10))]}: expected a joint with three numbers after "
            "OFFSET and as many CHANNELS as it states, or after the last brace MOTION, Frames: and "
            f"Frame Time:. Got {rest[:60]!r}. Export the file again"
        )
    return joints, int(motion[1]), _rate(motion[2].replace(",", "."))


def _joint(match: re.Match, before: list[Joint], parent: int, column: int) -> Joint | None:
    """None if it is malformed."""
    words, names = (match["offset"] or "").split(), (match["channels"] or "").lower().split()
    channels, kind = {name: at for at, name in enumerate(names, column)}, match["kind"].upper()
    if (is_end := kind == "END SITE") and any(map(is_missing, words)):
        words = ["0"] * 3
    offset = tuple(parse_numbers(words, lambda _: f"the OFFSET of {match['name']}").tolist())
    is_whole = offset and math.hypot(*offset) < 1e15 and len(channels) == int(match["count"] or 0)
    if not is_whole or (parent < 0 and kind != "ROOT"):
        return None
    name = f"{before[parent].name}_end" if is_end else match["name"]
    return Joint(name, parent, is_end, offset, channels)


def _rate(frame_time: str) -> float | None:
    """The rate whose frame time was cut to these digits: 0.0333 means 30, and not 30.03."""
    seconds = float(frame_time)
    if not 1e-9 < seconds < 1e9:
        return None
    last_digit = 10.0 ** int(Decimal(frame_time).as_tuple().exponent)
    slack = min(max(last_digit, seconds * 1e-6), seconds * 0.025)
    rates = (*_USUAL_RATES, *(rate / 1.001 for rate in _NTSC_RATES), max(1, round(1 / seconds)))
    return next((rate for rate in rates if abs(1 / rate - seconds) < slack), 1 / seconds)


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
    joints: list[Joint], wanted: Sequence[int], values: Values, is_added: bool
) -> NDArray:
    """(frames, joints, 7). `wanted` rises, and holds the parent of each of its joints."""
    frames = len(next(iter(values.values())))
    block = np.zeros((len(joints), WITH_ROTATION, frames))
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
                q[a], q[b] = c * q[a] + s * q[b], c * q[b] - s * q[a]
                q[k], q[3] = c * q[k] + s * q[3], c * q[3] - s * q[k]
        for axis, letter in enumerate("xyz"):
            if (scale := joint.channels.get(f"{letter}scale")) is not None:
                own[axis] = own[axis] * values[scale]
        axes[index], turns[index], block[index, 3:] = own, q, q
    return block.transpose(2, 0, 1)


def _sines(angles: list[NDArray]) -> Iterator[tuple[NDArray, ...]]:
    """For each column of degrees, the sine and cosine of its half, and then of the whole.

    To float32's precision, from sums and products alone: numpy's own differ between CPUs.
    """
    step = _CACHED_VALUES // len(angles[0]) + 1 if angles else 1
    for start in range(0, len(angles), step):
        degrees = np.array(angles[start : start + step])
        half = (degrees - 360 * np.rint(degrees / 360)).astype(np.float32) * (math.pi / 360)
        s, c = sine_cosine(half, _SINE_POWERS)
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


@np.errstate(over="ignore", invalid="ignore")
def _begins_with_rest_pose(poses: NDArray) -> bool:
    """Whether the first of three poses is a leap away from the other two."""
    leap, step = np.linalg.norm(np.diff(poses, axis=0), axis=2).max(axis=1)
    return bool(leap > 8 * step and leap > np.ptp(poses[1], axis=0).max() / 10)
