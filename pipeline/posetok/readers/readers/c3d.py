"""C3D: the labelled markers of an optical capture."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping.rules import people
from posetok.errors import DataError
from posetok.pose.track import Units
from posetok.readers.clip import Clip
from posetok.readers.mocap.c3d_file import C3dFile, open_c3d
from posetok.readers.settings import SourceSettings, parse_rate

# What the header may say, to a unit of ours and the factor that leads there.
_UNITS: dict[str, tuple[Units, float]] = {
    **dict.fromkeys(("mm", "millimeter", "millimetre"), ("mm", 1)),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), ("cm", 1)),
    **dict.fromkeys(("m", "meter", "metre"), ("m", 1)),
    **dict.fromkeys(("in", "inch", "inche"), ("mm", 25.4)),
}
# Vicon saves a model's results as points, and lists them in these parameters.
_RESULTS = ("ANGLES", "FORCES", "MOMENTS", "POWERS", "SCALARS", "REACTIONS")
_CUT_LABEL = 4  # letters, in the format's first version


@dataclass(frozen=True)
class _Markers:
    """Blocks that can be gone through twice, without being held."""

    file: C3dFile
    points: list[int]
    factor: float

    def __iter__(self) -> Iterator[NDArray]:
        for block in self.file.blocks(self.points):
            with np.errstate(over="ignore", invalid="ignore"):
                block *= self.factor
            yield block


def read_clips(path: Path, settings: SourceSettings) -> Iterator[Clip]:
    file = open_c3d(path)
    units, factor = _UNITS.get(_unit_text(file).lower().removesuffix("s"), (None, 1))
    try:
        fps = parse_rate(file.fps) if file.fps else None
    except ValueError as error:
        raise DataError(f"the header's frame rate: {error}") from error
    labels = _labels(file)
    subjects = [] if settings.joints else people(labels)
    if len(subjects) < 2 or "" in subjects:
        subjects = [""]
    for subject in subjects:
        points = [index for index, label in enumerate(labels) if label.startswith(subject)]
        yield Clip(
            (file.frames, len(points), 3),
            _Markers(file, points, factor),
            suffix="_" + re.sub(r"[^\w-]+", "_", subject).strip("_") if subject else "",
            names=tuple(labels[index] for index in points),
            frames=np.arange(file.frames) + max(0, file.first_frame - 1),
            units=units,
            fps=fps,
        )


def contents(path: Path) -> list[str]:
    file = open_c3d(path)
    return [
        f"C3D: {file.frames:,} frames at {file.fps:g} fps from frame {file.first_frame}, "
        f"in {_unit_text(file) or 'no stated unit'}",
        f"{file.points} points: {', '.join(_labels(file))}",
    ]


def _unit_text(file: C3dFile) -> str:
    return next(iter(file.strings("POINT:UNITS")), "")


def _labels(file: C3dFile) -> list[str]:
    """A name for each point. One that is no marker gets a name that no rule takes."""
    labels, descriptions = (
        (file.strings(f"POINT:{name}") + [""] * file.points)[: file.points]
        for name in ("LABELS", "DESCRIPTIONS")
    )
    # Motion Analysis cuts its labels to four letters, and keeps the whole ones as descriptions.
    are_cut = max(map(len, labels)) <= _CUT_LABEL
    if are_cut and people(descriptions):
        labels = descriptions
    results = {label for kind in _RESULTS for label in file.strings(f"POINT:{kind}")}
    capitals = {label for label in labels if label.isupper()}
    names: list[str] = []
    for index, label in enumerate(labels):
        # Once cut, RKneeAngles differs from the marker RKNE only in its case, or in coming later.
        is_marker = label not in results or (labels.count(label) > 1 and label not in names)
        if not is_marker or (are_cut and label.upper() in capitals - {label}):
            label = f"{label} (no marker)"
        names.append(label or f"*{index}")
    return names
