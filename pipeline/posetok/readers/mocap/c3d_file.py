"""The layout of a C3D file: a header, a section of named parameters, then the frames."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.arrays.stored import damaged

_BLOCK = 512
_INTEL, _DEC, _MIPS = 84, 85, 86  # processors, which differ in how they store numbers
_MOST_IN_A_WORD = 65535


@dataclass(frozen=True)
class Numbers:
    processor: int

    @property
    def order(self) -> str:
        return ">" if self.processor == _MIPS else "<"

    def floats(self, data: bytes) -> NDArray[np.float32]:
        if self.processor != _DEC:
            return np.frombuffer(data, f"{self.order}f4")
        # DEC's floats have their two words swapped, and an exponent that is higher by 2.
        swapped = np.frombuffer(data, "<u2").reshape(-1, 2)[:, ::-1].copy()
        with np.errstate(invalid="ignore"):
            return swapped.view("<f4").ravel() / 4


@dataclass(frozen=True)
class C3dFile:
    path: Path
    numbers: Numbers
    texts: dict[str, list[str]]  # parameters, by GROUP:NAME
    points: int
    first_frame: int  # the capture's first is 1
    frames: int
    fps: float
    scale: float  # of whole numbers; negative if the file holds floats
    start: int  # of the frames, in bytes
    frame_bytes: int  # with the analog samples that follow the points

    def strings(self, name: str) -> list[str]:
        """A list of over 255 goes on in NAME2, NAME3 and so on."""
        strings = list(self.texts.get(name, ()))
        for number in count(2):
            if f"{name}{number}" not in self.texts:
                break
            strings += self.texts[f"{name}{number}"]
        return strings

    def blocks(self, points: list[int]) -> Iterator[NDArray[np.float32]]:
        """(frames, points, 3), with NaN where a marker was not seen."""
        step = max(1, 16 * limits.BLOCK_VALUES // self.frame_bytes)
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.frames, step):
                frames = min(step, self.frames - done)
                if len(data := file.read(frames * self.frame_bytes)) < frames * self.frame_bytes:
                    raise damaged("it shrank while it was read")
                words = (
                    self.numbers.floats(data)
                    if self.scale < 0
                    else np.frombuffer(data, f"{self.numbers.order}i2")
                )
                rows = words.reshape(frames, -1)[:, : 4 * self.points].reshape(frames, -1, 4)
                with np.errstate(over="ignore", invalid="ignore"):
                    values = rows[:, points].astype(np.float32)
                    block = values[..., :3] * np.float32(1 if self.scale < 0 else self.scale)
                    block[(values[..., 3] < 0) | ~block.any(axis=2)] = np.nan
                yield block


def open_c3d(path: Path) -> C3dFile:
    with path.open("rb") as file:
        header = file.read(_BLOCK)
        if len(header) < 2 or header[1] != 0x50 or header[0] < 2:
            raise DataError("expected a C3D file, but its first bytes are not those of one")
        file.seek((header[0] - 1) * _BLOCK)
        section = file.read(255 * _BLOCK)
    if len(section) < 4:
        raise damaged("it ends before its parameters")
    if section[3] not in (_INTEL, _DEC, _MIPS):
        raise damaged(f"its processor type is {section[3]}, and not 84, 85 or 86")
    numbers = Numbers(section[3])
    points, analog, first, last, _, scale_bytes, block, _, rate_bytes = struct.unpack_from(
        f"{numbers.order}5H4s2H4s", header, 2
    )
    scale, fps = numbers.floats(scale_bytes + rate_bytes).tolist()
    if block <= header[0] or not (scale and math.isfinite(scale)):
        raise damaged("its header does not say where the frames are, or at what scale")
    if not points:
        raise DataError("it holds no markers. Export it with their trajectories")
    limits.check_limit(points, limits.MAX_POINTS, "points")
    start, frame_bytes = (block - 1) * _BLOCK, (4 * points + analog) * (4 if scale < 0 else 2)
    if (held := (path.stat().st_size - start) // frame_bytes) < 0:
        raise damaged("it ends before its frames")
    texts, values = _parameters(section[: (block - header[0]) * _BLOCK], numbers)
    first, frames = _span(first, last, values, held)
    limits.check_limit(frames, limits.MAX_FRAMES, "frames in one video")
    if held < frames:
        raise damaged(f"its header states {frames:,} frames, but it holds {held:,}")
    fps = float(f"{fps or next(iter(values.get('POINT:RATE', [0]))):.7g}")
    return C3dFile(path, numbers, texts, points, first, frames, fps, scale, start, frame_bytes)


def _span(first: int, last: int, values: dict[str, list[float]], held: int) -> tuple[int, int]:
    """The first frame and the number of frames. The header's words cannot count past 65,535."""
    ends = [values.get(f"TRIAL:ACTUAL_{end}_FIELD", []) for end in ("START", "END")]
    if all(len(words) == 2 for words in ends):
        start, end = (int(low) + (int(high) << 16) for low, high in ends)
        if end > _MOST_IN_A_WORD and end >= start:
            return start, end - start + 1
    frames = last - first + 1
    longer = max(values.get("POINT:LONG_FRAMES", []) + values.get("POINT:FRAMES", []), default=0)
    if first + longer - 1 > _MOST_IN_A_WORD and longer != _MOST_IN_A_WORD:
        return first, int(longer)
    if last == _MOST_IN_A_WORD or held - frames > _MOST_IN_A_WORD:
        return first, max(frames, held)
    if frames < 0:
        raise damaged(f"its last frame, {last}, comes before its first, {first}")
    return first, frames


def _parameters(
    section: bytes, numbers: Numbers
) -> tuple[dict[str, list[str]], dict[str, list[float]]]:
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
        (step,) = struct.unpack_from(f"{numbers.order}H", section, link)
        at = link + step if step else len(section)
        if group < 0:
            groups[-group] = name
        else:
            records.append((group, name, section[link + 2 : at]))
    texts, values = {}, {}
    for group, name, record in records:
        if groups.get(group) not in ("POINT", "TRIAL", "SUBJECTS") or len(record) < 2:
            continue
        key, (size, rank) = f"{groups[group]}:{name}", struct.unpack_from("bB", record)
        shape = list(record[2 : 2 + rank])
        data = record[2 + rank :][: abs(size) * math.prod(shape)]
        if len(data) < abs(size) * math.prod(shape):
            raise damaged(f"its parameter {key} is cut short")
        if size == -1:
            width = max(shape[:1] or [1]) or 1
            cells = (data[i : i + width] for i in range(0, len(data), width))
            texts[key] = [cell.decode(errors="replace").strip(" \0") for cell in cells]
        elif size in (2, 4):
            array = numbers.floats(data) if size == 4 else np.frombuffer(data, f"{numbers.order}u2")
            values[key] = [value for value in array.tolist() if math.isfinite(value)]
    return texts, values
