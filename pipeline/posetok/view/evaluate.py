"""`posetok evaluate`: generated clips beside real ones, and what was wrong in them."""

import io
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from posetok.body.body import FPS, Body
from posetok.body.kinematics import leftward
from posetok.body.rotations import Array, about, angle_between, norm, rotate
from posetok.codec.decoder import decode_text
from posetok.decoding.timeline import carried, token_sources
from posetok.errors import DataError, named
from posetok.export.runs import Runs
from posetok.tokenizer import Tokenizer

Poses = Array  # a clip is (T, J, 3) in metres at 30 fps, +y up, NaN where unknown
Tokens = list[Any]  # the texts or the records of one clip

MOST_CLIPS = 1000  # whose motion is scored
MOST_REAL_CLIPS = 20_000  # of each run, among which real clips are drawn
PLANTED_M = 0.03  # a foot this near to the lowest that one gets within a second is on the floor
FROZEN_M = 0.005  # the joints of a frozen clip stray less than this from where they are on average
KNOWN_POSES = 20_000
POSES_A_SECOND = 200  # that are looked up among the known ones, from all clips together
SECONDS = 60
PAIRS = 2000
_ROWS = {
    "clips": ("clips", "{:,}"),
    "windows": ("windows", "{:,}"),
    "valid_share": ("valid windows", "{:.1%}"),
    "seen_share": ("joints that are seen", "{:.1%}"),
    "turning_deg_s": ("turning of the joints, degrees/s", "{:.0f}"),
    "foot_skating_m_s": ("foot skating, m/s", "{:.2f}"),
    "jerk_m_s3": ("jerk, m/s^3", "{:.0f}"),
    "diversity_mm": ("diversity, mm", "{:.0f}"),
    "frozen_share": ("frozen clips", "{:.1%}"),
}
_SHOWN_SECONDS = (1, 2, 3, 5, 10, 20, 30, 60)


def comparison(generated_path: Path, real_paths: Sequence[Path]) -> dict[str, dict[str, Any]]:
    if len(real_paths) > 1:
        Runs(real_paths, skip_failed=True)  # It refuses tokenizers that disagree.
    tokenizers = filter(None, map(Tokenizer.near, (generated_path, real_paths[0])))
    bodies, real_path = [each.body for each in tokenizers], " and ".join(map(str, real_paths))
    ours, generated, our_bodies = _judged(_clips(generated_path, bodies), bodies, generated_path)
    drawn: list[Tokens] = []  # so that only these are decoded
    each = (islice(_clips(path, bodies), MOST_REAL_CLIPS) for path in real_paths)
    for count, clip in enumerate(chain.from_iterable(each), 1):
        _draw(drawn, clip[: SECONDS * FPS // 2], count)
    theirs, real, their_bodies = _judged(drawn, bodies, real_path)
    if not real:
        raise DataError(f"{real_path} holds no valid window. Give the folder of a finished run")
    body, *others = our_bodies | their_bodies
    if others:
        raise DataError(f"{body.name} is not {others[0].name}. Give tokens of the same --body")
    # The real clips cannot be looked up among themselves, so both sides are held against half.
    known = known_poses(real[::2], body)
    sides = {"generated": (ours, generated, generated), "real": (theirs, real, real[1::2])}
    return {
        name: figures
        | scores(clips, body)
        | {"nearest_real_mm": nearest_by_second(new, known, body)}
        for name, (figures, clips, new) in sides.items()
    }


def _judged(
    clips: Iterable[Tokens], bodies: Sequence[Body], name: object
) -> tuple[dict[str, Any], list[Poses], set[Body]]:
    """What only the tokens tell, a sample of the clips, and their bodies."""
    faults, poses, found = Counter[str](), list[Poses](), set[Body]()
    count, windows, seen, turning = 0, 0, [], []
    for count, tokens in enumerate(clips, 1):
        with named(name):
            decoded = decode_text(tokens, strict=False, bodies=bodies)
        firsts = {problem.window: problem.message for problem in reversed(decoded.problems)}
        faults.update(map(_kind, firsts.values()))
        windows += len(decoded)
        if not decoded.valid.any():
            continue
        found.add(decoded.body)
        is_real = np.arange(decoded.shape[1]) < decoded.real_frames[:, None]
        clip = decoded.poses[is_real][: SECONDS * FPS].copy()
        channels = {key: each[is_real][: len(clip)] for key, each in decoded.channels.items()}
        # A source that has no fingers does not hide them.
        counted = np.not_equal(decoded.body.kinds, "finger")
        seen.append(channels["seen"][:, counted].mean() if "seen" in channels else 1)
        clip[:, 0] = carried(decoded)[is_real][: len(clip), 0]  # Scores are measured from the root.
        if (turns := channels.get("rotations")) is not None:
            turning.append(_mean([np.degrees(angle_between(turns[1:], turns[:-1])) * FPS]))
        _draw(poses, clip, count)
    if not count:
        raise DataError(f"{name} holds no tokens")
    figures = {"clips": count, "windows": windows, "valid_share": 1 - faults.total() / windows}
    means = {"seen_share": _mean([seen]), "turning_deg_s": _mean([turning])}
    return figures | means | {"faults": dict(faults.most_common())}, poses, found


def _clips(path: Path, bodies: Sequence[Body]) -> Iterator[Tokens]:
    """A clip is a line of text, a JSONL row's `text`, or a video's unbroken token records."""
    # Strictly, as a row that was skipped would raise the valid share.
    with token_sources(path) as sources:
        if isinstance(sources, io.TextIOBase):
            yield from ([line] for line in sources if not line.isspace())
            return
        frames = 0
        for _, video in groupby(sources, lambda record: record.get("video_id")):
            clip: Tokens = []
            for record in video:
                if clip and type(record.get("window_id")) is type(clip[-1].get("window_id")) is int:
                    frames = frames or decode_text(clip[0], strict=False, bodies=bodies).shape[1]
                    if 0 < (step := record["window_id"] - clip[-1]["window_id"]) <= frames:
                        clip += [record] if step == frames else []  # One that overlaps is left out.
                        continue
                yield from [clip] if clip else ()
                clip = [record]
            yield clip


def _draw(drawn: list[Any], item: Any, count: int) -> None:
    """Keep an even sample of the `count` items so far."""
    if len(drawn) < MOST_CLIPS:
        drawn.append(item)
    elif (slot := random.Random(count).randrange(count)) < MOST_CLIPS:
        drawn[slot] = item


def _kind(message: str) -> str:
    """A fault's message without its tokens, joints and numbers."""
    message = re.sub(r"^\S+ (?=is |has |lacks |continues |stands |goes |does |lies )", "", message)
    message = re.split(r"\. |, got |: it |, other ", message)[0]
    message = re.sub(r"(?<=missing joints):.*|(?<=states) \w+", "", message)
    return re.sub(r"\d+", "N", re.sub(r"<[^<>]*>", "a token", message))


def table_lines(result: dict[str, dict[str, Any]]) -> Iterator[str]:
    def line(title: str, form: str, values: Any) -> str:
        cells = ("-" if value is None else form.format(value) for value in values)
        return f"{title:<36}" + "".join(f"{cell:>11}" for cell in cells)

    sides = result.values()
    yield line("", "{}", result)
    for key, (title, form) in _ROWS.items():
        yield line(title, form, (side[key] for side in sides))
    seconds = list(zip_longest(*(side["nearest_real_mm"] for side in sides)))
    last = len(result["generated"]["nearest_real_mm"])
    for second in sorted({*_SHOWN_SECONDS, last}):
        if 0 < second <= last:
            yield line(f"nearest real pose in second {second}, mm", "{:.0f}", seconds[second - 1])
    for name, side in result.items():
        for kind, windows in side["faults"].items():
            yield f"fault in {windows:,} {name} window{'s' * (windows > 1)}: {kind}"


def scores(clips: Sequence[Poses], body: Body) -> dict[str, Any]:
    """A score is None if the clips are too few or too short."""
    centred = [clip - clip[:, :1] for clip in clips]
    jerks = (norm(np.diff(clip, 3, axis=0)) * FPS**3 for clip in centred)
    shown = [poses for clip in centred if len(poses := _shown(clip)) > 1]
    sways = [_mean([norm(clip - np.ma.masked_invalid(clip).mean(axis=0).data)]) for clip in shown]
    feet = (clip[:, list(body.feet)] for clip in clips if body.feet)
    slips = (norm(np.diff(f[..., ::2], axis=0))[is_planted(f[..., 1] / body.size)] for f in feet)
    return {
        "foot_skating_m_s": _mean(metres * FPS for metres in slips),
        "jerk_m_s3": _mean(jerks),
        "diversity_mm": _diversity_mm(shown, body),
        "frozen_share": _mean([np.array(sways, float) < FROZEN_M * body.size]),
    }


def known_poses(clips: Sequence[Poses], body: Body) -> Poses:
    step = sum(map(len, clips)) // KNOWN_POSES + 1
    return facing_ahead(_shown(np.concatenate([clip[::step] for clip in clips])), body)


def is_planted(heights: Array) -> Array:
    """From the feet's (T, F) heights to a (T - 1, F) mask of the lowest one's planted steps."""
    lowest = heights.min(axis=1)
    around = np.lib.stride_tricks.sliding_window_view(np.pad(lowest, FPS // 2, "edge"), FPS + 1)
    is_near_floor = lowest < np.fmin.reduce(around, axis=1) + PLANTED_M
    is_low = (heights == lowest[:, None]) & is_near_floor[:, None]
    return is_low[1:] & is_low[:-1]


def facing_ahead(poses: Poses, body: Body) -> Poses:
    """Centred on the root, and turned about the up axis so that the body's left is +x."""
    x, _, z = leftward(body, poses).T
    turns = about((0, 1, 0), np.arctan2(z, x))[:, None]
    return rotate(turns, poses - poses[:, :1]).astype(np.float32)


def _diversity_mm(clips: list[Poses], body: Body) -> float | None:
    """Between two clips at the same time. Copies of one clip score 0, however lively it is."""
    if len(clips) < 2:
        return None
    chance = np.random.default_rng(0)
    pairs = [chance.choice(len(clips), 2, replace=False) for _ in range(PAIRS)]
    frames = [chance.integers(min(len(clips[a]), len(clips[b]))) for a, b in pairs]
    first, second = (
        facing_ahead(np.array([clips[i][t] for i, t in zip(side, frames, strict=True)]), body)
        for side in zip(*pairs, strict=True)
    )
    return _mean([1000 * norm(first - second)])


def nearest_by_second(clips: Sequence[Poses], known: Poses, body: Body) -> list[float | None]:
    """The mean distance in mm from a pose to the nearest of the `known_poses`."""
    distances: list[float | None] = []
    for start in range(0, min(max(map(len, clips), default=0), SECONDS * FPS), FPS):
        poses = _shown(np.concatenate([clip[start : start + FPS] for clip in clips]))
        poses = facing_ahead(poses[:: len(poses) // POSES_A_SECOND + 1], body)
        has_both = len(poses) and len(known)
        distances.append(_mean([1000 * norm(poses - _nearest(poses, known))]) if has_both else None)
    return distances


def _nearest(poses: Poses, known: Poses) -> Poses:
    """Among the known poses that show the most of a pose's joints, and by those joints."""
    ours, theirs = (np.nan_to_num(each).reshape(len(each), -1) for each in (poses, known))
    has, have = (np.isfinite(each).reshape(len(each), -1).astype("f4") for each in (poses, known))
    squares = ours**2 @ have.T - 2 * ours @ theirs.T + has @ (theirs**2).T
    shared = has @ have.T
    squares[shared < shared.max(axis=1, keepdims=True)] = np.inf
    return known[squares.argmin(axis=1)]


def _shown(poses: Poses) -> Poses:
    """The frames that have a root to measure from."""
    return poses[np.isfinite(poses[:, 0, 0])]


def _mean(parts: Iterable[Any]) -> float | None:
    """Of all that is known."""
    values = np.concatenate([np.empty(0), *(np.asarray(part, float).ravel() for part in parts)])
    return float(values[np.isfinite(values)].mean()) if np.isfinite(values).any() else None
