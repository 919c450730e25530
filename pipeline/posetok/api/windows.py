"""`posetok.encode` and `posetok.decode`."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.body.body import BODIES, H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body
from posetok.codec.decoder import FRAMES_PER_BATCH, Decoded, decode_text
from posetok.codec.text import Source
from posetok.errors import DataError, UsageError
from posetok.pose.track import Axis, Tally, Windows

JOINTS = H36M17.joints


def encode(
    poses: ArrayLike, *, method: str = "curvature", up: Axis = "+y", **settings: Any
) -> str | list[str]:
    """Tokenize a window (W, 17, 3) to a string, or windows (N, W, 17, 3) to a list of strings.

    Poses are in metres, at 30 fps, with the pelvis at 0 and the joints in the order of `JOINTS`.
    `settings` are those of the config's [tokens] table, such as `tau_low`, `tau_high`, `max_cps`
    and `tolerance_mm`. Clipped coordinates and missed tolerances give a warning.

    For `motion`, the windows lie end to end, a pelvis that moves is their travel, and `up` is their
    up axis.
    """
    from pydantic import ValidationError

    from posetok.codec.encoder import Encoder
    from posetok.codec.registry import TokenSettings
    from posetok.pose.canonical import made_canonical, with_travel
    from posetok.pose.settings import CleanSettings
    from posetok.pose.windows import made_canonical, with_travel

    try:
        chosen = TokenSettings.model_validate({"method": method, **settings})
    except ValidationError as error:
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        known = ", ".join(TokenSettings.model_fields)
        raise UsageError(f"{'; '.join(faults)}. The settings are {known}") from None
    array = _checked(poses, BODIES[chosen.body])
    windows = array.reshape(-1, *array.shape[-3:])
    frames, bound_mm = windows.shape[1], chosen.bound_mm
    encoder = Encoder(chosen, frames)
    whole = Windows("", np.arange(len(windows)) * frames, windows)
    step = FRAMES_PER_BATCH // frames
    batches: Iterable[Windows]
    batches = (whole.rows(slice(start, start + step)) for start in range(0, len(windows), step))
    tally, body = Tally(), encoder.grammar.body
    if encoder.grammar.continues:
        if up not in get_args(Axis):
            raise UsageError(f"up: expected one of {', '.join(get_args(Axis))}, got {up!r}")
        batches = with_travel(batches, body, up, True, tally)
        batches = made_canonical(batches, body, CleanSettings(), tally)
    texts: list[str] = []
    clipped = missed = 0
    for batch in encoder.prepared(batches):
        encoded = encoder.encode([batch])
        texts += [text.decode() for text in encoded.texts]
        clipped, missed = clipped + int(encoded.clipped.sum()), missed + encoded.misses
    if len(texts) < len(windows):
        raise DataError("a bone has no length, and so no direction. Leave out that window")
    for warning in tally.warnings:
        warnings.warn(warning, stacklevel=2)
    if clipped:
        warnings.warn(
            f"{clipped} coordinates lie beyond ±{encoder.grammar.reach_m:g} m and were clipped. "
            "Poses must be in metres, with the pelvis at 0",
            stacklevel=2,
        )
    if missed:
        warnings.warn(f"{missed} windows miss the tolerance of {bound_mm:g} mm", stacklevel=2)
    return texts if array.ndim == 4 else texts[0]


def decode(
    tokens: Source | Iterable[Source] | os.PathLike[str],
    *,
    strict: bool = True,
    window_frames: int | None = None,
    restore: bool = False,
) -> Decoded:
    """Turn a text, a token record, an open text file, an iterable of them or a Path into poses.

    The result is a float32 array (N, W, J, 3), with a row for each window found. A broken window
    raises DataError, which says what is wrong and where. With `strict=False`, joints that cannot
    be read are NaN instead, and the result's `valid`, `valid_rate` and `problems` tell which and
    why. `window_frames` is the length to expect; by default it is read from the tokens.
    `restore` puts `motion` records back in the source's place, and on its bones.
    """
    if isinstance(tokens, os.PathLike):
        from posetok.decoding.sources import token_sources

        with token_sources(Path(tokens), strict) as sources:
            return decode_text(sources, strict, window_frames, restore)
    return decode_text(tokens, strict, window_frames, restore)


def _checked(poses: ArrayLike, body: Body) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(poses, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise DataError(f"poses must be an array of numbers: {error}") from None
    joints = len(body.joints)
    if array.ndim not in (3, 4) or array.shape[-2:] != (joints, 3):
        raise DataError(
            f"expected poses of shape (W, {joints}, 3) or (N, W, {joints}, 3), got {array.shape}"
        )
    if not MIN_WINDOW_FRAMES <= array.shape[-3] <= MAX_WINDOW_FRAMES:
        raise DataError(
            f"a window has {MIN_WINDOW_FRAMES} to {MAX_WINDOW_FRAMES} frames, got "
            f"{array.shape[-3]}. Cut a long track into windows first: "
            "track[: len(track) // 8 * 8].reshape(-1, 8, 17, 3)"
        )
    if not (finite := np.isfinite(array)).all():
        *window, frame, joint, _ = np.unravel_index(finite.argmin(), array.shape)
        where = "".join(f"window {index}, " for index in window)
        raise DataError(
            f"{where}frame {frame}, {body.joints[joint]} is NaN or infinite. "
            "Leave out the windows that have a missing joint"
        )
    return array
