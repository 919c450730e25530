"""What the arrays beside the poses say about them: lengths, frame numbers, times and scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from posetok.errors import DataError
from posetok.readers.clip import Clip
from posetok.readers.containers import Arrays
from posetok.readers.settings import SourceSettings, stated_rate
from posetok.readers.tables.columns import column_choices, settle_marks, ticks_per_second

Beside = dict[str, tuple[str, NDArray]]  # by role: the name, and the values for each batch entry


def entry_lengths(near: Arrays, counts: Sequence[int], frames: int) -> NDArray | None:
    """How many frames of each batch entry are real."""
    if not counts or "lengths" not in near:
        return None
    if near["lengths"].shape == (counts[0],):
        lengths = near["lengths"].read()
        if ((lengths >= 0) & (lengths <= frames) & (lengths == np.floor(lengths))).all():
            return lengths
    raise DataError(
        f"expected lengths to hold {counts[0]} numbers from 0 to {frames}, got {near['lengths']}"
    )


def values_beside(
    near: Arrays, counts: list[int], shape: list[int], settings: SourceSettings
) -> Beside:
    found: Beside = {}
    per_frame = dict.fromkeys(("frame", "time", "presence", "video", "person"), shape[:1])
    for role, own in (per_frame | {"confidence": shape[:2], "fps": shape[:0]}).items():
        # A key for ids is meant for the tables of a mixed corpus.
        if not near or (role in ("video", "person") and getattr(settings, f"{role}_key")):
            continue
        for name in column_choices(near, role, settings):
            fits = (s for s in (own, counts + own) if _squeezed(s) == _squeezed(near[name].shape))
            if (fit := next(fits, None)) is not None and near[name].dtype.kind not in "SU":
                values = near[name].read("f4" if role == "confidence" else "f8").reshape(fit)
                if role == "frame":
                    values = values - settings.first_frame
                elif role == "time":
                    values = values / ticks_per_second(name, settings)
                found[role] = name, np.broadcast_to(values, counts + own)
                break
            if getattr(settings, f"{role}_key", None):
                raise DataError(f"expected {name} of shape {(*counts, *own)}, got {near[name]}")
    return found


def marked(clip: Clip, beside: Beside, index: tuple[int, ...], settings: SourceSettings) -> Clip:
    """The clip of one batch entry, with what is said of it."""
    own = {role: values[index] for role, (_, values) in beside.items()}
    names = {role: name for role, (name, _) in beside.items()}
    try:
        fps = stated_rate(own.pop("fps", None), "its own fps", settings)
    except DataError as error:
        return replace(clip, error=error)
    own = {role: values[: clip.shape[0]] for role, values in own.items()}
    for role in ("video", "person"):
        if role in own and len(np.unique(own[role])) > 1:
            cause = (
                f"the {role} id changes from frame to frame. Save an array for each {role}, "
                f"or ignore the ids with --set source.{role}_key="
            )
            return Clip.failed(cause, suffix=clip.suffix)
    clip = replace(
        clip,
        frames=own.get("frame"),
        times=own.get("time"),
        confidence=own.get("confidence"),
        presence=own.get("presence"),
        fps=clip.fps or fps,
    )
    return settle_marks(clip, names.get("frame"), names.get("time"), settings)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
