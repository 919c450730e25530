"""`posetok.read`, `tokenize`, `encode` and `decode`: what the commands do, in memory."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posetok.body.body import H36M17, MAX_WINDOW_FRAMES, MIN_WINDOW_FRAMES, Body, find_body
from posetok.codec.decoder import FRAMES_PER_BATCH, Decoded, decode_text
from posetok.codec.registry import TokenSettings
from posetok.codec.text import Sources
from posetok.decoding.timeline import token_sources
from posetok.errors import DataError, UsageError, reading
from posetok.pose.track import Axis, CleanSettings, Tally, Track, Windows, WindowSettings
from posetok.readers.read import read_tracks, require_declarations, track_stem
from posetok.run.config import SETTINGS, Config, load_config
from posetok.store.blocks import as_floats
from posetok.tokenizer import Tokenizer, dotted, naming_arguments, validated, warn

_TABLES = ("source", "clean", "window", "tokens")
# A keyword is a key of those tables. Where two have the same, or a flag differs, the flag decides.
_KEYS = {key.partition(".")[2]: key for key in SETTINGS if key.partition(".")[0] in _TABLES}
_KEYS |= {"up": "source.up", "source": "source.preset", "window_frames": "window.frames"}
_KEYS |= {"travel": "clean.travel"} | {key: key for key in (*SETTINGS, "config")}

JOINTS = H36M17.joints


@dataclass(frozen=True)
class ReadTrack(Track):
    """It remembers the settings that it was read with."""

    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)


def read(
    path: str | os.PathLike[str], *, videos: Collection[str] | None = None, **settings: Any
) -> list[Track]:
    """A track for each video and person in a file, with `video_id`, `positions` and `fps`.

    `settings` are the flags and keys of `posetok run`, such as `source="bvh"`, `units="mm"`,
    `up="+z"`, `fps=25` and `body="smpl22"`; or `config`, the path of a TOML file. `videos`
    picks some by their ids.
    """
    file, tally, given = Path(path), Tally(), dotted(settings, _KEYS)
    video_id = track_stem(file.name) or file.stem
    videos = [videos] if isinstance(videos, str) else videos
    with naming_arguments():
        config, body = _config(given)
        inside = os.path.relpath(file, config.input.dir or ".")
        source = config.source_for(inside, file.name, str(file.absolute())).settings
        require_declarations(source, [file])
        with reading(file):
            tracks = list(read_tracks(file, video_id, source, tally, body, videos=videos))
    warn(file, tally.warnings)
    return [ReadTrack(**vars(track), settings=given) for track in tracks]


def tokenize(
    track: Track | ArrayLike, *, video_id: str = "track", **settings: Any
) -> list[dict[str, Any]]:
    """The token records that `posetok run` would write, one for each window.

    `track` comes from `read`, whose settings still hold. Or it is an array (T, joints, 3), which is
    then called `video_id`, and needs `units`, `up` and `fps`, or a `source`.
    """
    given, earlier = dotted(settings, _KEYS), getattr(track, "settings", {})
    if isinstance(track, Track):
        earlier = {**earlier, "tokens.body": track.body}
    with naming_arguments():
        config, body = _config({**earlier, **given})
        tokenizer = Tokenizer.of(config.tokens, config.window, config.clean, body)
    source = config.source.model_dump(exclude_unset=True)
    if isinstance(track, Track):
        as_read = _config(earlier)[0].source.model_dump()
        source = {key: value for key, value in source.items() if value != as_read[key]}
    return tokenizer.encode(track, video_id=video_id, **source)


def _config(settings: Mapping[str, Any]) -> tuple[Config, Body]:
    overrides = dict(settings)
    file, body = overrides.pop("config", None), overrides.pop("tokens.body", None)
    config = load_config(Path(file) if file else None, overrides)
    return config, find_body(body or config.tokens.body)


def encode(
    poses: ArrayLike, *, method: str = "curvature", up: Axis = "+y", **settings: Any
) -> str | list[str]:
    """Tokenize a window (W, 17, 3) to a string, or windows (N, W, 17, 3) to a list of strings.

    Poses are in metres, at 30 fps, with the pelvis at 0 and the joints in the order of `JOINTS`.
    `settings` are those of the config's [tokens] table, such as `tau_low`, `tau_high`, `max_cps`
    and `tolerance_mm`. Clipped coordinates and missed tolerances give a warning.

    For `motion`, the windows lie end to end, a pelvis that moves is their travel, `up` is their up
    axis, and a joint may be NaN.
    """
    tally, body = Tally(), settings.pop("body", H36M17)
    with naming_arguments():
        chosen = validated(TokenSettings, {"method": method, **settings})
        if up not in get_args(Axis):
            raise UsageError(f"up: expected one of {', '.join(get_args(Axis))}, got {up!r}")
        body, kind = find_body(body), chosen.chosen.grammar
        array = _checked(poses, body, kind.holds_unseen)
        windows, frames = array.reshape(-1, *array.shape[-3:]), array.shape[-3]
        # Only a method with travel reshapes its input. The others refuse what they cannot hold.
        clean = CleanSettings(center=kind.continues, canonical_bones=kind.continues)
        tokenizer = Tokenizer.of(chosen, WindowSettings(frames=frames), clean, body)
        if kind.continues:
            _require_end_to_end(windows)
        whole = Windows("", np.arange(len(windows)) * frames, windows)
        step = FRAMES_PER_BATCH // frames
        batches = (whole.rows(slice(start, start + step)) for start in range(0, len(windows), step))
        blocks = tokenizer.tokens_of(batches, tally, up)
    if len(texts := [text.decode() for block in blocks for text in block.texts]) < len(windows):
        raise DataError(
            "a window shows too little of the body, or has a bone without length. Leave it out"
        )
    warn("posetok.encode", tally.warnings)
    return texts if array.ndim == 4 else texts[0]


def _require_end_to_end(windows: NDArray[np.float32]) -> None:
    """Windows overlap if most of those that move begin with the end of the one before."""
    frames = windows.shape[1]
    sample = slice(None, None, 1 + len(windows) // 200)
    pairs = np.stack([windows[:-1][sample], windows[1:][sample]])
    for first, second in (pairs, pairs - pairs[..., :1, :]):  # Each may have its own origin.
        steps = np.abs(np.diff(first, axis=1)).max(axis=(2, 3))
        for stride in range(1, frames):
            # Repeated frames explain one that is shared, and a held pose explains any number.
            moves = steps[:, stride:].max(axis=1) if stride < frames - 1 else steps.min(axis=1)
            offsets = np.abs(first[:, stride:] - second[:, :-stride]).max(axis=(1, 2, 3))
            if (moving := moves > 1e-4).any() and (offsets < moves / 20)[moving].mean() > 0.5:
                raise DataError(
                    f"the windows overlap: they start {stride} frames apart and have {frames}. "
                    "This method's windows continue each other, so cut them end to end, or give "
                    "the whole track to posetok.tokenize"
                )


def decode(
    tokens: Sources | os.PathLike[str],
    *,
    strict: bool = True,
    window_frames: int | None = None,
    restore: bool = False,
    body: str | Path | Body | None = None,
) -> Decoded:
    """Turn a text, a token record, an open text file, an iterable of them or a Path into poses.

    The result is a float32 array (N, W, J, 3), with a row for each window found. A broken window
    raises DataError, which says what is wrong and where. With `strict=False`, joints that cannot
    be read are NaN instead, and the result's `valid`, `valid_rate` and `problems` tell which and
    why. `window_frames` is the length to expect; by default it is read from the tokens.
    `restore` puts `motion` records back in the source's place, and on its bones. `body` is needed
    for the tokens of a body of your own, unless they are given as a path in their run.
    """
    with naming_arguments():
        bodies = [find_body(body)] if body else []
        if not isinstance(tokens, os.PathLike):
            return decode_text(tokens, strict, window_frames, restore, bodies)
        bodies += [stored.body] if (stored := Tokenizer.near(Path(tokens))) else []
        with token_sources(Path(tokens), strict) as sources:
            return decode_text(sources, strict, window_frames, restore, bodies)


def _checked(poses: ArrayLike, body: Body, holds_unseen: bool) -> NDArray[np.float32]:
    array, joints = np.asarray(as_floats(poses), order="C"), len(body.joints)
    is_windows = array.ndim in (3, 4) and array.shape[-2:] == (joints, 3)
    if not (is_windows and MIN_WINDOW_FRAMES <= array.shape[-3] <= MAX_WINDOW_FRAMES):
        raise DataError(
            f"expected an array of numbers (W, {joints}, 3) or (N, W, {joints}, 3) with W from "
            f"{MIN_WINDOW_FRAMES} to {MAX_WINDOW_FRAMES}, got {array.shape or 'none'}. "
            "Give a long track to posetok.tokenize, which cuts it into windows"
        )
    if not (finite := np.isfinite(array) | (holds_unseen & np.isnan(array))).all():
        *window, frame, joint, _ = np.unravel_index(finite.argmin(), array.shape)
        where = "".join(f"window {index}, " for index in window)
        raise DataError(
            f"{where}frame {frame}, {body.joints[joint]} is NaN or infinite. "
            "Leave out the windows that have a missing joint"
        )
    return array
