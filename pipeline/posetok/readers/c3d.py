"""C3D: a header, a section of named parameters, then the markers of an optical capture."""

import math
import re
import struct
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping import people
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError, parsing
from posetok.readers.settings import SourceSettings, stated_rate
from posetok.readers.text import length_unit
from posetok.store.blocks import damaged

_BLOCK = 512
_INTEL, _DEC, _MIPS = 84, 85, 86  # processors, which differ in how they store numbers
_ORDERS = {_INTEL: "<", _DEC: "<", _MIPS: ">"}
_MOST_IN_A_WORD = 65535
# Vicon saves a model's results as points, and lists them in these parameters.
_RESULTS = ("ANGLES", "FORCES", "MOMENTS", "POWERS", "SCALARS", "REACTIONS")
_CUT_LABEL = 4  # letters, in the format's first version
_NUMBERED = re.compile(r"(.+?)[\W_]+(\d+)")  # LASI_2, or LASI-1

Parameters = dict[str, list]  # text or numbers, by GROUP:NAME


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    with path.open("rb") as file:
        header = file.read(_BLOCK)
        if len(header) < 2 or header[1] != 0x50 or header[0] < 2:
            raise DataError("expected a C3D file, but its first bytes are not those of one")
        file.seek((header[0] - 1) * _BLOCK)
        section = file.read(255 * _BLOCK)
    if len(section) < 4 or (processor := section[3]) not in _ORDERS:
        raise damaged("it ends before its parameters, or they name no known processor")
    points, analog, first, last, _, scale_bytes, block, samples, rate_bytes = struct.unpack_from(
        f"{_ORDERS[processor]}5H4s2H4s", header, 2
    )
    # The scale is that of whole numbers, and negative if the file holds floats.
    scale, fps = _numbers(scale_bytes + rate_bytes, "f4", processor).tolist()
    if block <= header[0] or not (scale and math.isfinite(scale)):
        raise damaged("its header does not say where the frames are, or at what scale")
    if (data_bytes := path.stat().st_size - (block - 1) * _BLOCK) < 0:
        raise damaged("it ends before its frames")
    texts, values = _parameters(section[: (block - header[0]) * _BLOCK], processor)
    if not points:
        raise NoMotionError("it holds no markers. Export it with their trajectories")
    limits.check_limit(points, limits.MAX_POINTS, "points")
    fps = float(f"{fps or _value(values, 'POINT:RATE'):.7g}")

    # Analog samples follow a frame's points. Writers get the header's count wrong, or the others.
    channels, rate = _value(values, "ANALOG:USED"), _value(values, "ANALOG:RATE")
    counts = [analog, channels * samples, channels * round(rate / fps) if fps > 0 else 0]
    counts = [analog, *(int(n) for n in counts if n > 0 or values.get("ANALOG:USED") == [0])]
    sizes = list(dict.fromkeys((4 * points + n) * (4 if scale < 0 else 2) for n in counts))
    size, first, frames = _layout(sizes, first, last, values, data_bytes)
    limits.check_frames(frames)
    unit = next(iter(texts.get("POINT:UNITS", ())), "")
    in_inches = re.match("in(ch|$)", unit.lower())
    kind, factor = ("f4", 1) if scale < 0 else ("i2", scale)
    factor *= 25.4 if in_inches else 1

    def blocks(chosen: list[int], _: object) -> Iterator[NDArray]:
        """(frames, points, 3), with NaN where a marker was not seen."""
        for done in range(0, frames, step := max(1, 16 * limits.BLOCK_VALUES // size)):
            rows, start = min(step, frames - done), (block - 1) * _BLOCK + done * size
            with parsing(), np.errstate(over="ignore", invalid="ignore"):
                words = _numbers(
                    np.fromfile(path, "u1", rows * size, offset=start), kind, processor
                )
                words = words.reshape(rows, size // words.itemsize)[:, : 4 * points]
                markers = words.reshape(rows, -1, 4)[:, chosen].astype(np.float32)
                places = markers[..., :3] * np.float32(factor)
                places[(markers[..., 3] < 0) | ~places.any(axis=2)] = np.nan
            yield places

    labels = _labels(texts, points)
    subjects = {"": dict(enumerate(labels))} if settings.joints else _subjects(tuple(labels))
    is_unusual = size != sizes[0] or ("" in subjects and len(subjects) > 1)
    for subject, own in subjects.items():
        yield Clip(
            (frames, len(own), 3),
            partial(blocks, list(own)),
            suffix="_" + re.sub(r"[^\w-]+", "_", subject).strip("_") if subject else "",
            names=tuple(own.values()),
            frames=np.arange(frames) + max(0, first - 1),
            units="mm" if in_inches else length_unit(unit),
            fps=stated_rate(fps or None, "the header's frame rate", settings),
            facts={"smooth": True} | ({"form": "unusual_c3d"} if is_unusual else {}),
        )


def _numbers(data: bytes | NDArray, kind: str, processor: int) -> NDArray:
    if (kind, processor) != ("f4", _DEC):
        return np.frombuffer(data, _ORDERS[processor] + kind)
    # DEC's floats have their two words swapped, and an exponent that is higher by 2.
    with np.errstate(invalid="ignore"):
        return np.frombuffer(data, "<u2").reshape(-1, 2)[:, ::-1].copy().view("<f4").ravel() / 4


@lru_cache(maxsize=8)
def _subjects(labels: tuple[str, ...]) -> dict[str, dict[int, str]]:
    """Each person's labels by index, under the prefix, number or repeat that sets them apart."""
    prefixes = sorted(people(labels), key=len, reverse=True)
    groups: dict[str, dict[str, int]] = {}
    for index, label in enumerate(labels):
        subject = next(filter(label.startswith, prefixes), "")
        if not subject and (numbered := _NUMBERED.fullmatch(label)):
            label, subject = numbered.groups()
        copies = (f"{subject}_{n}" if n else subject for n in count())
        subject = next(copy for copy in copies if label not in groups.get(copy, ()))
        groups.setdefault(subject, {})[label] = index
    whole = {
        subject: {index: label for label, index in group.items()}
        for subject, group in groups.items()
        if len(groups) > 1 and people(list(group))
    }
    return whole if len(whole) > 1 else {"": dict(enumerate(labels))}


def _labels(texts: Parameters, points: int) -> list[str]:
    """A name for each point. One that is no marker gets a name that no rule takes."""
    labels, descriptions = (
        (texts.get(f"POINT:{name}", []) + [""] * points)[:points]
        for name in ("LABELS", "DESCRIPTIONS")
    )
    # Motion Analysis cuts its labels to four letters, and keeps the whole ones as descriptions.
    are_cut = max(map(len, labels)) <= _CUT_LABEL
    if are_cut and people(descriptions):
        labels = descriptions
    results = {label for kind in _RESULTS for label in texts.get(f"POINT:{kind}", ())}
    capitals = {label for label in labels if label.isupper()}
    names: list[str] = []
    for index, label in enumerate(labels):
        # Once cut, RKneeAngles differs from the marker RKNE only in its case, or in coming later.
        is_marker = label not in results or (labels.count(label) > 1 and label not in names)
        if not is_marker or (are_cut and label.upper() in capitals - {label}):
            label = f"{label} (no marker)"
        names.append(label or f"*{index}")
    return names


def _value(values: Parameters, name: str) -> float:
    return next(iter(values.get(name, ())), 0)


def _layout(
    sizes: list[int], first: int, last: int, values: Parameters, data_bytes: int
) -> tuple[int, int, int]:
    """Of the frame sizes, first frames and counts that the file states, those that fill it."""
    for start, frames in (spans := _spans(first, last, values)):
        if fits := [size for size in sizes if 0 <= data_bytes - frames * size < _BLOCK]:
            return max(fits), start, frames
    if len(sizes) > 1:
        raise damaged(
            f"frames of {' or '.join(map(str, sizes))} bytes, as it states, do not fill it"
        )
    (start, frames), held = spans[0], data_bytes // sizes[0]
    if first == _MOST_IN_A_WORD < frames and start == first:  # what it counts is its last frame
        return sizes[0], max(first, frames - held + 1), held
    if spans[0] == spans[-1] and (last == _MOST_IN_A_WORD or held - frames > _MOST_IN_A_WORD):
        frames = max(frames, held)
    if held < frames:
        raise damaged(f"its header states {frames:,} frames, but it holds {held:,}")
    return sizes[0], start, frames


def _spans(first: int, last: int, values: Parameters) -> list[tuple[int, int]]:
    """First frames and counts, the likeliest first. The header's words stop at 65,535, or wrap."""
    spans, start = [], first
    ends = [values.get(f"TRIAL:ACTUAL_{end}_FIELD", []) for end in ("START", "END")]
    if all(len(words) == 2 for words in ends):
        begin, end = (int(low) + (int(high) << 16) for low, high in ends)
        start = begin if begin > _MOST_IN_A_WORD else first
        if end > _MOST_IN_A_WORD and end >= begin:
            spans.append((begin, end - begin + 1))
    stated = int(max(_value(values, "POINT:LONG_FRAMES"), _value(values, "POINT:FRAMES")))
    if start + stated - 1 > _MOST_IN_A_WORD and stated not in (0, _MOST_IN_A_WORD):
        spans += [(start, stated), (start, max(1, stated - start + 1))]
    return [*spans, (start, (last - first + 1) % (_MOST_IN_A_WORD + 1))]


def _parameters(section: bytes, processor: int) -> tuple[Parameters, Parameters]:
    """Those that hold text, and those that hold numbers."""
    groups: dict[int, str] = {}
    records: list[tuple[int, str, bytes]] = []
    at = 4
    while at + 2 <= len(section):
        letters, group = struct.unpack_from("bb", section, at)
        link = at + 2 + abs(letters)  # a negative length marks a locked parameter
        if not letters or not group or link + 2 > len(section):
            break
        name = section[at + 2 : link].decode("latin-1").upper()
        (step,) = struct.unpack_from(f"{_ORDERS[processor]}H", section, link)
        at = link + step if step else len(section)
        if group < 0:
            groups[-group] = name
        else:
            records.append((group, name, section[link + 2 : at]))
    texts, values = dict[str, list](), {}
    # A list of over 255 goes on in NAME2, NAME3 and so on.
    for group, name, record in sorted(records, key=lambda each: (len(each[1]), each[1])):
        is_count = groups.get(group) == "ANALOG" and name in ("USED", "RATE")
        if not (is_count or groups.get(group) in ("POINT", "TRIAL")) or len(record) < 2:
            continue
        key, (size, rank) = f"{groups[group]}:{name}", struct.unpack_from("bB", record)
        shape = list(record[2 : 2 + rank])
        data = record[2 + rank :][: abs(size) * math.prod(shape)]
        if len(data) < abs(size) * math.prod(shape):
            raise damaged(f"its parameter {key} is cut short")
        if size == -1:
            width = max(shape[:1] or [1]) or 1
            cells = (data[i : i + width] for i in range(0, len(data), width))
            listed = texts.setdefault(key.rstrip("0123456789"), [])
            listed += [cell.decode(errors="replace").strip(" \0") for cell in cells]
        elif size in (2, 4):
            array = _numbers(data, "f4" if size == 4 else "u2", processor)
            values[key] = [value for value in array.tolist() if math.isfinite(value)]
    return texts, values
