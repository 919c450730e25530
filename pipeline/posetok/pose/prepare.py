"""From tracks, stored frames or stored windows to the windows that a codec takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple

from posetok.body.body import Body
from posetok.pose.canonical import made_canonical, require_canonical, with_travel
from posetok.pose.cleaning.clean import clean_track
from posetok.pose.settings import CleanSettings, WindowSettings
from posetok.pose.track import Axis, Frames, Tally, Track, Windows
from posetok.pose.window import cut_windows


class Holds(NamedTuple):
    """What a codec's tokens can hold."""

    canonical_bones: bool = False  # directions alone, so it needs canonical bones about the root
    travel: bool = False  # a path, so its windows lie end to end, +y up, on the body's rest pose
    unseen: bool = False
    rotations: bool = False


@dataclass(frozen=True)
class Preparation:
    """All that decides which windows a codec gets."""

    body: Body
    clean: CleanSettings
    window: WindowSettings
    holds: Holds
    # What the user says of frames or windows that another program wrote.
    up: Axis = "+y"
    travels: bool = True


def codec_windows(
    items: Iterable[Track | Frames | Windows], preparation: Preparation, tally: Tally
) -> Iterator[Windows]:
    """One input's items, which are all of one kind, as the codec takes them."""
    rest: Iterator[Any] = iter(items)
    if (first := next(rest, None)) is None:
        return
    kind, rest = type(first), chain([first], rest)
    del first
    body, holds, clean = preparation.body, preparation.holds, preparation.clean
    is_stored = not issubclass(kind, Track)
    if not is_stored:
        clean = clean.model_copy(update={"travel": holds.travel and clean.travel is not False})
        rest = stage_frames(rest, clean, tally)
    if kind is not Windows:
        rest = stage_windows(rest, body, preparation.window, tally)
    if is_stored and holds.travel:
        travels = preparation.travels and clean.travel is not False
        rest = with_travel(rest, body, preparation.up, travels, tally)
    if is_stored and holds.canonical_bones:
        rest = made_canonical(rest, body, clean, tally)
    for batch in rest:
        if holds.canonical_bones:
            require_canonical(batch.poses, body, "chosen")
        yield batch


def stage_frames(
    tracks: Iterable[Track], settings: CleanSettings, tally: Tally
) -> Iterator[Frames]:
    """What `posetok clean` stores: all that any codec may need."""
    if settings.travel is None:
        settings = settings.model_copy(update={"travel": True})
    for track in tracks:
        yield from clean_track(track, settings, tally, with_source=True)
        del track  # before the next one is loaded


def stage_windows(
    frames: Iterable[Frames], body: Body, settings: WindowSettings, tally: Tally
) -> Iterator[Windows]:
    """What `posetok window` stores: every window that some codec can take."""
    for _, blocks in groupby(frames, lambda block: block.video_id):
        yield from cut_windows(blocks, settings, tally)
