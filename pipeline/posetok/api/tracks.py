"""`posetok.read` and `posetok.tokenize`: what `posetok run` does to one file, in memory."""

import difflib
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from posetok.codec.encoder import Encoder
from posetok.errors import DataError, UsageError
from posetok.pose.track import Tally, Track
from posetok.readers.read import array_track, read_tracks, require_declarations, track_stem
from posetok.run.config import SETTINGS, Config, load_config
from posetok.run.stages import STAGES
from posetok.run.worker.tokenizing import check_token_settings, token_blocks
from posetok.store.json_text import parse_json
from posetok.store.jsonl_writer import block_lines

_TABLES = STAGES["run"].settings
# A keyword is a key of those tables. Where two have the same, or a flag differs, the flag decides.
_KEYS = {key.partition(".")[2]: key for key in SETTINGS if key.partition(".")[0] in _TABLES}
_KEYS |= {"up": "source.up", "source": "source.preset", "window_frames": "window.frames"}
_KEYS |= {"travel": "clean.travel"}


@dataclass(frozen=True)
class ReadTrack(Track):
    """It remembers its settings, since a preset also says how to clean."""

    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)


def read(path: str | os.PathLike[str], **settings: Any) -> list[Track]:
    """A track for each video and person in a file, with `video_id`, `positions` and `fps`.

    `settings` are the flags and keys of `posetok run`, such as `source="bvh"`, `units="mm"`,
    `up="+z"`, `fps=25` and `body="smpl22"`; or `config`, the path of a TOML file.
    """
    file, tally, given = Path(path), Tally(), _dotted(settings)
    config = _config(given)
    require_declarations(config.source, [file])
    video_id = track_stem(file.name) or file.stem
    try:
        tracks = list(read_tracks(file, video_id, config.source, tally, config.body))
    except DataError as error:
        raise DataError(f"{file}: {error}") from error
    except OSError as error:
        raise DataError(f"{file}: cannot be read ({error.strerror or error})") from error
    _warn(file, tally)
    return [ReadTrack(**vars(track), settings=given) for track in tracks]


def tokenize(
    track: Track | ArrayLike, *, video_id: str = "track", **settings: Any
) -> list[dict[str, Any]]:
    """The token records that `posetok run` would write, one for each window.

    `track` comes from `read`, whose settings still hold. Or it is an array (T, joints, 3), which is
    then called `video_id`, and needs `units`, `up` and `fps`, or a `source`.
    """
    tally, given = Tally(), _dotted(settings)
    if isinstance(track, Track):
        earlier = getattr(track, "settings", {})
        config, as_read = _config({**earlier, **given}), _config(earlier)
        for key in given:
            table, _, name = key.partition(".")
            if table == "source" and getattr(config.source, name) != getattr(as_read.source, name):
                raise UsageError(f"{name} decides how a file is read. Give it to posetok.read")
        if config.body != track.body:
            raise UsageError(f"the track has the body {track.body.name}. Give body to posetok.read")
    elif isinstance(track, list) and track and isinstance(track[0], Track):
        raise UsageError("posetok.read gives a list of tracks. Tokenize each of them")
    else:
        config = _config(given)
        track = array_track(track, video_id, config.source, tally, config.body)
    check_token_settings(config)

    encoder = Encoder(config.tokens, config.window.frames)
    records: list[dict[str, Any]] = []
    misses = clipped = 0
    for batch in STAGES["run"].apply([track], config, tally):
        encoded = encoder.encode([batch])
        misses, clipped = misses + encoded.misses, clipped + int(encoded.clipped.sum())
        for block in token_blocks([batch], encoded, config):
            records += map(parse_json, block_lines(block).splitlines())
    losses = {loss: n for (_, loss), n in tally.losses.items() if loss.startswith("windows")}
    losses |= {"windows.over_tolerance": misses, "clipped.coordinates": clipped}
    tally.warnings += [f"{loss.replace('.', ' ')}: {n:,}" for loss, n in losses.items() if n]
    _warn(track.video_id, tally)
    return records


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    dotted: dict[str, Any] = {}
    for name, value in settings.items():
        if name in _TABLES and isinstance(value, Mapping):
            dotted |= {f"{name}.{key}": each for key, each in value.items()}
        elif name in _KEYS or name in SETTINGS or name == "config":
            dotted[_KEYS.get(name, name)] = value
        else:
            close = difflib.get_close_matches(name, _KEYS, n=1)
            raise UsageError(
                f"{name}: no such setting" + (f". Did you mean {close[0]}?" if close else "")
            )
    return dotted


def _config(settings: Mapping[str, Any]) -> Config:
    overrides = dict(settings)
    file = overrides.pop("config", None)
    return load_config(Path(file) if file else None, overrides)


def _warn(subject: object, tally: Tally) -> None:
    for warning in tally.warnings:
        warnings.warn(f"{subject}: {warning}", stacklevel=3)
