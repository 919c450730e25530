"""`posetok evaluate`: generated clips beside real ones, and what was wrong in them."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from posetok.body.body import FPS, Body
from posetok.body.rotations import angle_between
from posetok.codec.decoder import decode_text
from posetok.codec.grammar import Grammar
from posetok.decoding.sources import named, token_sources
from posetok.errors import DataError
from posetok.export.runs import open_runs
from posetok.store.json_text import json_lines, line_error, parse_record
from posetok.store.read import record_kind
from posetok.tokenizer import Tokenizer
from posetok.view.scores import SECONDS, Poses, known_poses, nearest_by_second, scores

MOST_CLIPS = 1000  # whose motion is scored
MOST_REAL_CLIPS = 20_000  # of each run, among which real clips are drawn

Tokens = list[Any]  # the texts or the records of one clip


@dataclass
class Clips:
    bodies: Sequence[Body]  # that tokens may name, beside the built-in ones
    poses: list[Poses] = field(default_factory=list)
    grammar: Grammar | None = None
    count: int = 0
    windows: int = 0
    valid_windows: int = 0
    faults: Counter[str] = field(default_factory=Counter)  # windows, by their first fault
    seen: list[float] = field(default_factory=list)  # each clip's share of joints that are seen
    turning: list[float] = field(default_factory=list)  # each clip's degrees a second, if told

    def add(self, tokens: Tokens) -> None:
        decoded = decode_text(tokens, strict=False, bodies=self.bodies)
        firsts = {problem.window: problem.message for problem in reversed(decoded.problems)}
        self.faults.update(map(_kind, firsts.values()))
        self.count, self.windows = self.count + 1, self.windows + len(decoded)
        self.valid_windows += len(decoded) - len(firsts)
        if not decoded.valid.any():
            return
        self.grammar = self.grammar or decoded.grammar
        if decoded.body != self.grammar.body:
            raise DataError(f"it mixes the bodies {self.grammar.body.name} and {decoded.body.name}")
        is_real = np.arange(decoded.shape[1]) < decoded.real_frames[:, None]
        clip = decoded.poses[is_real][: SECONDS * FPS].copy()
        channels = {name: each[is_real][: len(clip)] for name, each in decoded.channels.items()}
        # A source that has no fingers does not hide them.
        counted = np.not_equal(decoded.body.kinds, "finger")
        self.seen.append(float(channels["seen"][:, counted].mean()) if "seen" in channels else 1)
        if "bridged" in channels:  # Every score is measured from the root.
            clip[:, 0] = np.where(np.isnan(clip[:, 0]), channels["bridged"][:, 0], clip[:, 0])
        if (rotations := channels.get("rotations")) is not None:
            turns = np.degrees(angle_between(rotations[1:], rotations[:-1])) * FPS
            self.turning += [float(np.nanmean(turns))] if np.isfinite(turns).any() else []
        _draw(self.poses, clip, self.count)


def _clips(path: Path, bodies: Sequence[Body], strict: bool) -> Iterator[Tokens]:
    """A clip is a line of text, a JSONL row's `text`, or a video's unbroken token records."""
    if path.is_dir() or record_kind(path) or path.suffix == ".parquet":
        with token_sources(path, strict) as records:
            yield from _unbroken(records, bodies)
        return
    with named(path):
        if ".jsonl" in path.suffixes:
            yield from ([_text_of(line, number)] for number, line in json_lines(path))
        else:
            with path.open(encoding="utf-8-sig", errors="replace") as lines:
                yield from ([line] for line in lines if not line.isspace())


def _text_of(line: bytes, number: int) -> str:
    if not isinstance(text := parse_record(line, number, "text")["text"], str):
        raise line_error(number, f"`text` is {text!r:.40}, not text")
    return text


def _decoded(clips: Iterable[Tokens], bodies: Sequence[Body], name: object) -> Clips:
    result = Clips(bodies)
    for tokens in clips:
        with named(name):
            result.add(tokens)
    return result


def _real_clips(paths: Sequence[Path], bodies: Sequence[Body]) -> list[Tokens]:
    """A seeded draw of the runs' clips, so that only those are decoded."""
    drawn: list[Tokens] = []
    each = (islice(_clips(path, bodies, True), MOST_REAL_CLIPS) for path in paths)
    for count, clip in enumerate(chain.from_iterable(each), 1):
        _draw(drawn, clip[: SECONDS * FPS // 2], count)
    return drawn


def _draw(drawn: list[Any], item: Any, count: int) -> None:
    """Keep an even sample of the `count` items so far."""
    if len(drawn) < MOST_CLIPS:
        drawn.append(item)
    elif (slot := random.Random(count).randrange(count)) < MOST_CLIPS:
        drawn[slot] = item


def _unbroken(records: Any, bodies: Sequence[Body]) -> Iterator[Tokens]:
    """Records without a window_id are a clip each. Windows that overlap the last are left out."""
    frames = 0
    for _, video in groupby(records, lambda record: record.get("video_id")):
        clip: Tokens = []
        for record in video:
            if clip and type(record.get("window_id")) is type(clip[-1].get("window_id")) is int:
                frames = frames or decode_text(clip[0], strict=False, bodies=bodies).shape[1]
                step = record["window_id"] - clip[-1]["window_id"]
                if step == frames:
                    clip.append(record)
                if 0 < step <= frames:
                    continue
            if clip:
                yield clip
            clip = [record]
        yield clip


def _kind(message: str) -> str:
    """A fault's message without its tokens, joints and numbers."""
    message = re.sub(r"^\S+ (?=is |has |lacks |continues |stands |goes |does |lies )", "", message)
    message = re.split(r"\. |, got |: it |, other ", message)[0]
    message = re.sub(r"(?<=missing joints):.*|(?<=states) \w+", "", message)
    return re.sub(r"\d+", "N", re.sub(r"<[^<>]*>", "a token", message))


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
        open_runs(real_paths, skip_failed=True)  # It refuses tokenizers that disagree.
    tokenizers = filter(None, map(Tokenizer.near, (generated_path, real_paths[0])))
    bodies, real_path = [each.body for each in tokenizers], " and ".join(map(str, real_paths))
    generated = _decoded(_clips(generated_path, bodies, False), bodies, generated_path)
    real = _decoded(_real_clips(real_paths, bodies), bodies, real_path)
    if not generated.count:
        raise DataError(f"{generated_path} holds no tokens")
    if not real.grammar:
        raise DataError(f"{real_path} holds no valid window. Give the folder of a finished run")
    body = real.grammar.body
    if generated.grammar and generated.grammar.body != body:
        raise DataError(
            f"{generated_path} has the body {generated.grammar.body.name}, but {real_path} has "
            f"{body.name}. Give a run that was made with the same --body"
        )
    # The real clips cannot be looked up among themselves, so both sides are held against half.
    known = known_poses(real.poses[::2], body)
    sides = {"generated": (generated, generated.poses), "real": (real, real.poses[1::2])}
    return {
        name: _validity(clips)
        | scores(clips.poses, body)
        | {"nearest_real_mm": nearest_by_second(unknown, known, body)}
        for name, (clips, unknown) in sides.items()
    }


def _validity(clips: Clips) -> dict[str, Any]:
    return {
        "clips": clips.count,
        "windows": clips.windows,
        "valid_share": clips.valid_windows / clips.windows,
        "seen_share": float(np.mean(clips.seen)) if clips.seen else None,
        "turning_deg_s": float(np.mean(clips.turning)) if clips.turning else None,
        "faults": dict(clips.faults.most_common()),
    }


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
