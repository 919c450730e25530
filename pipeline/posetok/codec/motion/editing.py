"""Well-formed windows made into other documents: their mirror image, and an excerpt."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from posetok.body.body import Body
from posetok.codec.grammar import Grammar
from posetok.codec.motion.constants import (
    FIRST_BONE,
    GROUND,
    HEIGHT,
    KEY,
    LIFT_MM,
    NO_KNOT,
    PLAIN,
    START,
)
from posetok.codec.motion.curves import Resolved, evaluate
from posetok.codec.motion.playhead import Playhead
from posetok.codec.motion.vocabulary import Meaning, Role, vocabulary
from posetok.errors import DataError

# An excerpt's first window lacks the slopes with which it arrived. Where that moves a joint by more
# than this, it gets new knots.
EXCERPT_TOLERANCE_MM = 18.0


@cache
def mirror_ids(body: Body) -> list[int]:
    """The id of each token's mirror image. Headers, which follow these, are their own."""
    words = vocabulary(body)
    twins = [HEIGHT, *(joint + FIRST_BONE - 1 for joint in body.mirror)]
    ids = []
    for role, curve, value in words.meanings:
        twin = twins[curve] if curve >= 0 else curve
        if role in (Role.TURN, Role.RESUME) or (role == Role.AROUND and twin == curve):
            value = -value
        elif role == Role.KNOT:
            ring, around = int(words.lattice.rings[value]), int(words.lattice.arounds[value])
            value = words.place_at(twin, ring, -around if twin == curve else around) or 0
        ids.append(words.ids[Meaning(role, twin, value)])
    return ids


@cache
def _mirror_images(body: Body) -> dict[str, tuple[str, int]]:
    words = vocabulary(body)
    images = [(words.tokens[id_], words.meanings[id_].curve) for id_ in mirror_ids(body)]
    return dict(zip(words.tokens, images, strict=True))


def mirrored(text: str, body: Body) -> str:
    """Every token is swapped for its image, and each stretch of bones is put back in order."""
    images = _mirror_images(body)
    tokens: list[str] = []
    bones: list[tuple[str, int]] = []
    for token in text.split():
        image = images.get(token, (token, HEIGHT))
        if image[1] >= FIRST_BONE:
            bones.append(image)
        else:  # a keyframe's bones end at its height, and a window's at its turn
            tokens += [*(bone for bone, _ in sorted(bones, key=lambda each: each[1])), image[0]]
            bones = []
    return " ".join(tokens)


def excerpt(texts: Sequence[str], start: int, stop: int, grammar: Grammar) -> list[str]:
    start, stop, _ = slice(start, stop).indices(len(texts))
    if start >= stop:
        return []
    header = grammar.vocabulary[-1]
    key = next((row for row in range(start, -1, -1) if texts[row].startswith(header)), None)
    if key is None:
        raise DataError(Playhead.NO_KEYFRAME)
    if key == start:
        by_token, tokens = vocabulary(grammar.body).by_token, texts[start].split()
        pose = next(at for at in range(1, len(tokens)) if by_token[tokens[at]].curve >= FIRST_BONE)
        return [" ".join([header, "<pelvis_start>", *tokens[pose:]]), *texts[start + 1 : stop]]

    playhead, windows = Playhead(grammar), []
    for text in texts[key:stop]:
        resolved, _, faults = playhead.advance(text.split(), text.startswith(header), None)
        if faults or not resolved:
            raise DataError(f"a window cannot be decoded: {faults[0][1]}")
        windows.append(resolved)
    return _refitted(windows[start - key :], playhead.travels, grammar)


def _refitted(windows: list[Resolved], travels: bool, grammar: Grammar) -> list[str]:
    """The same knots after a new keyframe, wherever they still give the same motion."""
    from posetok.codec.motion.fitting.search import new_work, tables, token_ids
    from posetok.codec.motion.fitting.windows import WINDOW, fit_windows

    frames, first = grammar.window_frames, windows[0]
    poses: Any = evaluate(windows, grammar)[0].astype(np.float64, "C") * 1000
    poses[:, :, 1:] -= poses[:, :, :1]
    places = np.full((len(windows), len(first.curves), frames + 1), NO_KNOT, np.int32)
    for rows, window in zip(places, windows, strict=True):
        for row, curve in zip(rows, window.curves, strict=True):
            row[: len(curve)] = curve
    if not travels:
        places[:, [HEIGHT, GROUND]] = NO_KNOT

    records = np.zeros(len(windows), WINDOW)
    records["travels"], records["turn"] = travels, [window.turn for window in windows]
    records["kind"] = [KEY, *(PLAIN if window.before else KEY for window in windows[1:])]
    records["lift"][1:] = np.rint(np.diff([window.position[1] for window in windows]) / LIFT_MM)
    work = new_work(frames, EXCERPT_TOLERANCE_MM, frames)
    work["facing"], work["position"] = (
        (np.sin(first.heading), np.cos(first.heading)),
        first.position,
    )
    work["last_places"][0, : len(first.curves)] = [curve[0] for curve in first.curves]
    work["height"] = first.curves[HEIGHT][0]
    fit_windows(tables(grammar.body), work, records, poses, places, True)
    records["kind"][0] = START
    ids, offsets = token_ids(vocabulary(grammar.body), records, places)
    return [grammar.text(window.tolist()) for window in np.split(ids, offsets[1:-1])]
