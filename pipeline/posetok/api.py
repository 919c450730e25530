"""`posetok.encode` and `posetok.decode`."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.codec.decoded import Decoded, Problem
from posetok.codec.decoder import FRAMES_PER_BATCH, decode_text
from posetok.codec.parsing.passages import Source
from posetok.codec.xyz.knots import RANGE_M
from posetok.errors import DataError, UsageError
from posetok.pose.body import JOINT_COUNT, JOINTS, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES

__all__ = ["JOINTS", "Decoded", "Problem", "decode", "encode"]


def encode(poses: ArrayLike, *, method: str = "curvature", **settings: Any) -> str | list[str]:
    """Tokenize a window (W, 17, 3) to a string, or windows (N, W, 17, 3) to a list of strings.

    Poses are in metres, at 30 fps, with the pelvis at 0 and the joints in the order of `JOINTS`.
    `settings` are those of the config's [tokens] table, such as `tau_low`, `tau_high`, `max_cps`
    and `tolerance_mm`. Clipped coordinates and missed tolerances give a warning.
    """
    from pydantic import ValidationError

    from posetok.codec.encoder import check_encodable, encode_windows
    from posetok.codec.settings import TokenSettings

    try:
        chosen = TokenSettings.model_validate({"method": method, **settings})
    except ValidationError as error:
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        known = ", ".join(TokenSettings.model_fields)
        raise UsageError(f"{'; '.join(faults)}. The settings are {known}") from None
    array = _checked(poses)
    windows = array.reshape(-1, *array.shape[-3:])
    bound_mm = chosen.bound_mm
    texts: list[str] = []
    clipped = missed = 0
    step = FRAMES_PER_BATCH // windows.shape[1]
    for start in range(0, len(windows), step):
        batch = windows[start : start + step]
        check_encodable(batch, chosen)
        encoded = encode_windows(batch, chosen)
        texts += [text.decode() for text in encoded.texts]
        clipped += int(encoded.clipped.sum())
        if bound_mm is not None and encoded.errors_mm is not None:
            missed += int((encoded.errors_mm > bound_mm).any(axis=(1, 2)).sum())
    if clipped:
        warnings.warn(
            f"{clipped} coordinates lie beyond ±{RANGE_M:g} m and were clipped. "
            "Poses must be in metres, with the pelvis at 0",
            stacklevel=2,
        )
    if missed:
        warnings.warn(f"{missed} windows miss the tolerance of {bound_mm:g} mm", stacklevel=2)
    return texts if array.ndim == 4 else texts[0]


def decode(
    tokens: Source | Iterable[Source], *, strict: bool = True, window_frames: int | None = None
) -> Decoded:
    """Turn a text, a token record, an open text file or an iterable of them into poses.

    The result is a float32 array (N, W, 17, 3), with a row for each window found. A broken window
    raises DataError, which says what is wrong and where. With `strict=False`, joints that cannot
    be read are NaN instead, and the result's `valid`, `valid_rate` and `problems` tell which and
    why. `window_frames` is the length to expect; by default it is read from the tokens.
    """
    return decode_text(tokens, strict, window_frames)


def _checked(poses: ArrayLike) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(poses, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise DataError(f"poses must be an array of numbers: {error}") from None
    if array.ndim not in (3, 4) or array.shape[-2:] != (JOINT_COUNT, 3):
        raise DataError(f"expected poses of shape (W, 17, 3) or (N, W, 17, 3), got {array.shape}")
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
            f"{where}frame {frame}, {JOINTS[joint]} is NaN or infinite. "
            "Leave out the windows that have a missing joint"
        )
    return array
