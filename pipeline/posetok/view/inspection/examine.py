"""Reads any file that posetok takes or writes, and follows one of its videos."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from posetok.codec.decoder import Decoder
from posetok.errors import UsageError
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks, track_stem
from posetok.run.config import Config
from posetok.run.worker.tokenizing import prepared_windows
from posetok.store.blocks import Kind, record_stem
from posetok.store.read import read_frames, read_tokens, read_windows
from posetok.view.inspection.findings import Findings
from posetok.view.inspection.steps import follow_frames, follow_tokens, follow_track, follow_windows

LISTED_VIDEOS = 8

_FOLLOWERS: dict[Kind | None, Callable[[Any, Config, Findings], object]] = {
    None: follow_track,
    "frames": follow_frames,
    "windows": follow_windows,
    "tokens": follow_tokens,
}


def examine(
    path: Path, kind: Kind | None, config: Config, video: str | None, window: int | None
) -> tuple[Findings, list[str]]:
    """Findings on `video`, or on the first, and the ids of all. `kind` is None for tracks.

    The whole file is read, because a fault anywhere in it would fail a run.
    """
    own_id = _id_from_path(path, kind, video)
    tally, video_ids = Tally(), dict[str, None]()
    found, decoder = None, Decoder()
    for video_id, content in _videos(path, kind, own_id, config, tally):
        # The file's own id stands for its first video, unless one really has that id.
        is_first = not video_ids and video in (None, own_id)
        video_ids[video_id] = None
        if found is None or found.video_id != video_id:
            found = (
                Findings(video_id, window, config.body) if is_first or video_id == video else found
            )
        if found and found.video_id == video_id:
            _FOLLOWERS[kind](content, config, found)
        elif kind == "windows":
            deque(prepared_windows(content, config, Tally(), stored=True), maxlen=0)
        elif kind == "tokens":
            for records in content:
                decoder.decode(records)
        del content

    if found is None and video not in (None, own_id):
        raise UsageError(f"{path} has no video {video!r}. It holds: {listed(list(video_ids))}")
    found = found or Findings(own_id, window, config.body)
    found.tally.counts.update(tally.counts)
    found.tally.warnings += tally.warnings
    return found, list(video_ids)


def listed(video_ids: list[str]) -> str:
    more = len(video_ids) - LISTED_VIDEOS
    shown = ", ".join(map(repr, video_ids[:LISTED_VIDEOS])) or "none"
    return f"{shown} and {more:,} more" if more > 0 else shown


def _id_from_path(path: Path, kind: Kind | None, video: str | None) -> str:
    """The file's stem, under the folders of a nested id such as `a/b`."""
    stem = (record_stem(path.name, kind) if kind else track_stem(path.name)) or path.stem
    folders, slash, name = (video or "").rpartition("/")
    return folders + slash + stem if name.startswith(stem) else stem


def _videos(
    path: Path, kind: Kind | None, own_id: str, config: Config, tally: Tally
) -> Iterator[tuple[str, Any]]:
    if kind == "frames":
        yield from groupby(read_frames(path, own_id, config.body), attrgetter("video_id"))
    elif kind == "windows":
        windows = read_windows(path, own_id, config.window, tally, config.body)
        yield from groupby(windows, attrgetter("video_id"))
    elif kind == "tokens":
        for batch in read_tokens(path):
            for video_id, records in groupby(batch, lambda r: str(r.get("video_id", own_id))):
                yield video_id, [list(records)]
    else:
        for track in read_tracks(path, own_id, config.source, tally, config.body):
            yield track.video_id, track
