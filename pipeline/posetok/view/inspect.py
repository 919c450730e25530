"""`posetok inspect`: takes one video through a run's steps, and shows what each does to it."""

import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from posetok.body.body import FPS, some_of
from posetok.body.rotations import Array
from posetok.codec.decoder import Decoded, decode_text
from posetok.decoding.files import trunk_axis, write_gif
from posetok.decoding.timeline import Motion, carried
from posetok.errors import DataError, UsageError, counted, import_extra, named
from posetok.pose.cleaning import bracket, clean_frames
from posetok.pose.geometry import turned
from posetok.pose.screening import REASONS, screen
from posetok.pose.track import Axis, Frames, Tally, Track, Windows
from posetok.pose.windows import stage_windows, window_starts
from posetok.readers.read import require_declarations, track_stem
from posetok.readers.suggest import describe, explain
from posetok.run.config import Config
from posetok.run.launch import complete
from posetok.run.plan import STAGES, Plan
from posetok.run.summary import under
from posetok.run.survey import Survey
from posetok.store.blocks import JSONL_SUFFIXES, Kind, check_file_name, record_stem
from posetok.store.output import writing
from posetok.store.read import read_tokens, record_kind
from posetok.tokenizer import Tokenizer

SOURCE_FRAMES, CLEAN_FRAMES, WINDOWS = "source frames", "30 fps frames", "windows"
LISTED_SPANS, SHOWN_JOINTS, CLOSE_UP_FRAMES = 6, 3, 72
AXIS_COLOURS = ("#d55e00", "#009e73", "#0072b2")
INK, PALE, FAINT = "#444b55", "#c9d6e3", "#eef1f5"
STYLE = {"font.size": 9, "axes.titlesize": 10, "legend.frameon": False, "text.parse_math": False}
_HOLDS = {"frames": "clean frames", "windows": "windows", "tokens": "token records"}
# Settings that only say where in the file things are, and so still call for a suggestion.
_LAYOUT = {
    *("key", "axes", "joints", "time_units"),
    *("video_key", "person_key", "frame_key", "time_key", "confidence_key"),
}


def spans(starts: Array, length: float, slack: float = 0) -> Array:
    """(n, 2) seconds that things of this length cover. `starts` rise, and count 30 fps frames."""
    if not len(starts):
        return np.empty((0, 2))
    breaks = np.flatnonzero(np.diff(starts) > length + slack)
    first, last = np.append(0, breaks + 1), np.append(breaks, len(starts) - 1)
    return np.stack([starts[first], starts[last] + length], axis=1) / FPS


class Kept(NamedTuple):
    """A video's windows, each with its tokens."""

    ids: Array
    texts: list[str]
    decoded: Decoded
    poses: Array  # (N, W, J, 3): the decoded ones, as they compare with `given`
    worst_mm: Array  # (N,), NaN if unknown
    # A token file holds neither what was encoded nor, therefore, the (N, W, J) errors.
    given: Array | None = None
    errors_mm: Array | None = None


@dataclass
class Findings:
    video_id: str
    tally: Tally
    source: str = ""  # how the track was declared
    up: Axis | None = None  # of the windows, if known
    # For each step, the `spans` in which each of its outcomes happened.
    timelines: dict[str, dict[str, Array]] = field(default_factory=dict)
    kept: Kept | None = None


def follow_track(track: Track, config: Config, found: Findings) -> None:
    found.source = f"{track.fps:g} fps, units {track.units}, up {track.up}"
    found.up = config.clean.up or track.up
    if not len(track.positions):
        return
    screened = screen(track, config.clean)
    ticks, reasons = screened.ticks, screened.faults.reasons
    step = FPS / track.fps if config.clean.resample else 1
    source = {name: spans(ticks[reasons == i], step, step / 2) for i, name in enumerate(REASONS)}
    in_file = spans(ticks, step, step / 2)
    source["not in the file"] = in_file.ravel()[1:-1].reshape(-1, 2)
    found.timelines[SOURCE_FRAMES] = source

    whole = follow_frames(list(clean_frames(screened, config.clean, found.tally)), config, found)
    low, high = bracket(ticks, whole)
    is_filled = (reasons[low] > 0) | (reasons[high] > 0) | (ticks[high] - ticks[low] >= 1.5 * step)
    found.timelines.get(CLEAN_FRAMES, {})["filled"] = spans(whole[is_filled], 1)


def follow_frames(blocks: list[Frames], config: Config, found: Findings) -> Array:
    """Returns the ids of the frames that have every joint."""
    ids = np.concatenate([np.empty(0, np.int64), *(block.ids for block in blocks)])
    if not len(ids):
        return ids
    has = (np.delete(np.isfinite(b.poses[..., 0]), b.facts.get("lacks", []), 1) for b in blocks)
    share, first, last = np.concatenate([each.mean(axis=1) for each in has]), ids[0], ids[-1]
    whole, partial = ids[share == 1], ids[(share > 0) & (share < 1)]
    missing = last - first + 1 - len(whole) - len(partial)
    found.tally.counts.update({"whole": len(whole), "half seen": len(partial), "missing": missing})
    holes = np.r_[first / FPS, spans(ids[share > 0], 1).ravel(), (last + 1) / FPS].reshape(-1, 2)
    found.timelines[CLEAN_FRAMES] = {
        "kept": spans(whole, 1),
        "half seen": spans(partial, 1),
        "missing": holes[holes[:, 0] < holes[:, 1]],
    }
    follow_windows(stage_windows(blocks, config.window, found.tally), config, found)
    kept, length = found.kept.ids if found.kept else ids[:0], config.window.frames
    lost = np.setdiff1d(window_starts(int(first), int(last), config.window), kept, True)
    is_absent = np.searchsorted(whole, lost + length) - np.searchsorted(whole, lost) == length
    found.timelines[WINDOWS] = {
        "kept": spans(kept, length).clip(first / FPS, (last + 1) / FPS),
        "missing": spans(lost[~is_absent], length),
        "absent": spans(lost[is_absent], length),
    }
    return whole


def follow_windows(windows: Iterable[Windows], config: Config, found: Findings) -> None:
    if not (batches := list(STAGES["tokenize"].apply(windows, config, found.tally))):
        return
    encoder, texts, parts = config.tokenizer.encoder(), list[str](), list[Any]()
    for each in (encoder.encode([batch], measure=True) for batch in batches):
        found.tally.counts.update(each.counts, clipped=each.clipped.sum(), misses=each.misses)
        texts += map(bytes.decode, each.texts)
        parts.append(each.errors_mm)
    # From the text, so that what is shown is what any decoder gets.
    decoded = decode_text(({"token_str": text} for text in texts), bodies=[config.body])
    poses, given = decoded.poses, np.concatenate(list(map(seen_poses, batches)))
    if decoded.grammar.continues:  # These tokens have a place and a heading of their own.
        x, y, z = np.moveaxis(poses - carried(decoded)[:, :, :1], 3, 0)
        flat, wanted = x + 1j * z, given[..., 0] + 1j * given[..., 2]
        flat *= np.exp(1j * np.angle(np.nansum(wanted * flat.conj(), axis=(1, 2), keepdims=True)))
        poses, found.up = np.stack([flat.real, y, flat.imag], axis=3), "+y"
    ids, errors = np.concatenate([batch.window_ids for batch in batches]), np.concatenate(parts)
    found.kept = Kept(ids, texts, decoded, poses, np.fmax.reduce(errors, (1, 2)), given, errors)


def seen_poses(batch: Windows) -> Array:
    return np.where(np.asarray(batch.channels.get("seen", 1))[..., None], batch.poses, np.nan)


def _stored(records: list[Any], decoded: Decoded) -> Kept:
    keys = ("window_id", "token_str", "max_error_mm")
    ids, texts, stated = ([record.get(key) for record in records] for key in keys)
    if len(decoded) != len(records) or {*map(type, ids)} != {int}:
        raise DataError("a record needs one window and a `window_id`. Try `posetok decode`")
    worst = np.array([mm if isinstance(mm, int | float) else np.nan for mm in stated])
    return Kept(np.array(ids), texts, decoded, decoded.poses, worst)


def examine(
    path: Path, kind: Kind | None, config: Config, video: str | None
) -> tuple[Findings, dict[str, DataError | None]]:
    """Findings on `video`, or on the first, and each video's fault. `kind` is None for tracks.

    The whole file is read, because a fault anywhere in it would show in a run.
    """
    stem = (record_stem(path.name, kind) if kind else track_stem(path.name)) or path.stem
    folders, slash, name = (video or "").rpartition("/")  # of a nested id such as `a/b`
    own_id, tally = folders + slash + stem if name.startswith(stem) else stem, Tally()
    faults, held = dict[str, DataError | None](), dict[str, list[Any]]()
    body = ((Tokenizer.near(path) if kind == "tokens" else None) or config).body
    if kind == "tokens":
        records = chain.from_iterable(read_tokens(path))
        videos: Any = groupby(records, lambda record: str(record.get("video_id", own_id)))
    else:
        stage = STAGES["run" if kind is None else "window" if kind == "frames" else "tokenize"]
        read = partial(stage.read, failed=lambda track, error: faults.update({track.name: error}))
        videos = groupby(read(path, own_id, config, tally), attrgetter("video_id"))
    for video_id, group in videos:
        faults[video_id], items = None, list(group)
        if video_id == video or video_id in held or not held:
            held.setdefault(video_id, []).extend(items)
        if kind == "windows":
            deque(STAGES["tokenize"].apply(items, config, Tally()), maxlen=0)
        elif kind == "tokens":
            decode_text(items, bodies=[body])

    if video and (fault := faults.get(video)):
        raise DataError(f"{video}: {fault}") from fault
    if video not in (None, own_id, *held):
        raise UsageError(f"{path} has no video {video!r}. It has {some_of([*map(repr, faults)])}")
    # The file's own id stands for its first video, unless one really has that id.
    found = Findings(video if video in held else next(iter(held), own_id), tally)
    if (items := held.get(found.video_id, [])) and kind == "tokens":
        found.kept = _stored(items, decode_text(items, bodies=[body]))
    elif kind:
        (follow_frames if kind == "frames" else follow_windows)(items, config, found)
    elif items:
        follow_track(items[0], config, found)
    if WINDOWS not in found.timelines:
        starts = np.sort(kept.ids) if (kept := found.kept) else np.empty(0)
        found.timelines[WINDOWS] = {"kept": spans(starts, kept.poses.shape[1] if kept else 0)}
    return found, faults


def input_with(video: str, out: Path, plan: Plan) -> Path:
    """The run's input that holds a video, or that has this id itself."""
    own = (member for member in plan.members() if member.id == video)
    holders = (each for each, result in Survey.take(out, plan).results() if video in result.videos)
    if (member := next(chain(own, holders), None)) is None:
        raise UsageError(f"the run in {out} has no video {video!r}. Give its input as FILE")
    return Path(member.path)


def inspect_file(
    path: Path,
    config: Config,
    plan: Plan | None,
    video: str | None,
    window: int | None,
    plot: Path | None,
    animate: Path | None,
    overwrite: bool,
) -> Iterator[str]:
    """Lines to print. They come as they are known, so an error follows what led up to it."""
    with named(path):
        kind, planned_id = _kind_and_id(path, plan)
        yield f"{path}: {_HOLDS.get(kind or '', 'pose tracks')}"
        if kind is None:
            relative = str(Path(planned_id or video or "").parent / path.name)
            source = config.source_for(relative, str(path.absolute())).settings
            is_undeclared = source.model_dump(exclude_defaults=True).keys() <= _LAYOUT
            if is_undeclared and not plan:
                yield from describe(path, source, config.body)
                wants_tokens = "method" in config.said.get("tokens", {})
                if (wants_tokens, window, plot, animate) == (False, None, None, None):
                    return
            require_declarations(source, [path])
            yield from () if is_undeclared else explain(path, source, config.body)
        if kind == "windows":
            folders = dict.fromkeys(("input.dir", "output.dir"), path.parent)
            config = complete(STAGES["tokenize"], config.changed(folders), [str(path.absolute())])
        found, faults = examine(path, kind, config, video or planned_id)
        for video_id in (video_ids := list(faults)):
            check_file_name(video_id, JSONL_SUFFIXES["tokens"])

    if len(video_ids) > 1:
        yield f"{len(video_ids):,} videos, for --video: {some_of([*map(repr, video_ids)], 8)}"
    settings = ", ".join(f"{key} {value}" for key, value in config.tokens.in_effect().items())
    yield f"video {found.video_id!r}" + ("" if kind == "tokens" else f", {settings}")
    yield from (f"warning: {warning}" for warning in found.tally.warnings)
    yield ""
    yield from _step_lines(found, config.body.joints)
    kept, ids = found.kept, found.kept.ids.tolist() if found.kept else []
    if window is not None and window not in ids:
        nearest = sorted(sorted(ids, key=lambda start: abs(start - window))[:3])
        hint = f". The nearest are {', '.join(map(str, nearest))}" if ids else ""
        raise UsageError(f"no kept window has the window_id {window}{hint}")
    if kept and window is not None:
        yield from _window_lines(kept, ids.index(window))
    for picture, draw in (plot, _plot), (animate, _animate):
        if picture:
            with writing(picture, "inspect", overwrite, [path]) as temporary:
                draw(temporary, found, window)
            yield f"wrote {picture}"
    if failed := [f"{path}: {name}: {fault}" for name, fault in faults.items() if fault]:
        raise DataError("\n".join(failed))


def _kind_and_id(path: Path, plan: Plan | None) -> tuple[Kind | None, str | None]:
    """As a run sees the file. Only a plan knows the folders in a nested input's id."""
    names = {str(path.absolute()), str(path.parent.resolve() / path.name)}
    if plan and (member := next((m for m in plan.members() if m.path in names), None)):
        return None if plan.stage.reads == "tracks" else plan.stage.reads, member.id
    is_named_windows = path.name.endswith(JSONL_SUFFIXES["windows"])
    return record_kind(path) or ("windows" if is_named_windows else None), None


def _step_lines(found: Findings, joints: Sequence[str]) -> Iterator[str]:
    counts, timelines = +found.tally.counts, found.timelines

    def outcomes(step: str, title: str, amounts: dict[str, int]) -> Iterator[str]:
        for name, count in amounts.items():
            line = f"  {title + name:<26}{format(count, ',') if count else '':>9}"
            where = timelines.get(step, {}).get(name, ())
            shown = ", ".join(f"{start:.2f}-{end:.2f}" for start, end in where[:LISTED_SPANS])
            more = f" and {len(where) - LISTED_SPANS:,} more" if len(where) > LISTED_SPANS else ""
            yield from [f"{line}  at {shown} s{more}"] if shown else [line] if count else []

    if found.source:
        yield f"{SOURCE_FRAMES}: {counts['frames.read']:,} at {found.source}"
        yield from outcomes(SOURCE_FRAMES, "joints lost: ", under(counts, "frames.dropped"))
        yield from outcomes("", "mended: ", under(counts, "frames.mended"))
        yield from outcomes(SOURCE_FRAMES, "", {"not in the file": 0})
    if CLEAN_FRAMES in timelines:
        others = {name: counts[name] for name in ("half seen", "missing")}
        frames = counts["whole"] + sum(others.values())
        yield f"{CLEAN_FRAMES}: {counts['whole']:,} of {frames:,} have every joint"
        yield from outcomes(CLEAN_FRAMES, "", +Counter(filled=counts["frames.filled"], **others))
        lacks = {joint: counts[f"joint_missing.{joint}"] for joint in joints}
        if most := [f"{joint} ({n:,})" for joint, n in lacks.items() if n > min(lacks.values())]:
            yield f"  missing more often than other joints: {', '.join(most)}"
    windows, frames = found.kept.poses.shape[:2] if found.kept else (0, 0)
    yield f"{WINDOWS}: {windows:,} kept" + (f", of {frames} frames" if windows else "")
    yield from outcomes(WINDOWS, "", {"kept": windows})
    yield from outcomes(WINDOWS, "dropped: ", under(counts, "windows.dropped"))
    if found.kept:
        yield from _token_lines(found.kept, counts)


def _token_lines(kept: Kept, counts: Counter[str]) -> Iterator[str]:
    tokens, joints = sum(text.count("<") for text in kept.texts), kept.decoded.body.joints
    yield f"tokens: {tokens:,}, {tokens / len(kept.ids):.1f} a window"
    if counts["clipped"]:
        yield f"  {counts['clipped']:,} coordinates are beyond the grammar's range, and clipped"
    if counts["misses"]:
        yield f"  {counts['misses']:,} windows miss the tolerance"
    if measured := counts["rotations.measured"]:
        mean = counts["rotations.error_millidegrees"] / measured / 1000
        misses = counts["windows.over_tolerance_deg"]
        yield f"  rotations are {mean:.1f}° off on average; {misses:,} windows miss"
    if rows := [r for r in np.argsort(-kept.worst_mm, kind="stable")[:3] if kept.worst_mm[r] >= 0]:
        names = (f"{kept.ids[row]} ({kept.worst_mm[row]:.1f} mm)" for row in rows)
        yield f"  worst windows: {', '.join(names)}"

    width, knots = max(map(len, joints)) + 1, kept.decoded.is_knot.sum(axis=2)
    titles = "" if kept.errors_mm is None else "   mean    p99  worst  (error, mm)"
    yield f"\n{'joint':<{width}} knots{titles}"
    is_unseen = np.isnan(kept.decoded.poses[..., 0])  # counted where anything is seen
    unseen = [*is_unseen[~is_unseen.all(axis=2)].sum(axis=0).tolist(), 0]
    for joint, name in enumerate([*joints, "all"]):
        own, errors = slice(None) if joint == len(joints) else joint, ""
        mm = np.empty(0) if kept.errors_mm is None else kept.errors_mm[..., own]
        if len(mm := mm[~np.isnan(mm)]):
            errors = (" {:6.1f}" * 3).format(mm.mean(dtype=float), *np.percentile(mm, [99, 100]))
        note = f"  unseen in {counted(unseen[joint], 'frame')}" if unseen[joint] else ""
        yield f"{name:<{width}}{knots[:, own].mean():6.2f}{errors}{note}"


def _window_lines(kept: Kept, row: int) -> Iterator[str]:
    """Every token of the window, a knot to a line, with the position that it decodes to."""
    grammar, is_knot = kept.decoded.grammar, kept.decoded.is_knot[row]
    groups = grammar.knot_tokens(kept.texts[row], is_knot)
    yield f"\nwindow {kept.ids[row]}: {kept.texts[row].count('<')} tokens"
    yield " ".join(token for group in groups if group.joint is None for token in group.tokens)
    for joint, name in enumerate(grammar.body.joints):
        if not (own := [group for group in groups if group.joint == joint]):
            continue
        note = counted(int(is_knot[joint].sum()), "knot")
        if kept.errors_mm is not None and np.isfinite(kept.poses[row, :, joint]).any():
            errors = np.nan_to_num(kept.errors_mm[row, :, joint])
            note += f", worst error {errors.max():.1f} mm at frame {errors.argmax()}"
        yield f"{own.pop(0).tokens[0] if own[0].tokens == [f'<{name}>'] else name}  {note}"
        for _, frame, tokens in own:
            if frame is not None:
                place = (f"{value:6.3f}" for value in kept.poses[row, frame, joint])
                tokens = [f"  frame {frame:<3}", *place, "m  ", *tokens]
            yield " ".join(tokens)


def _animate(path: Path, found: Findings, window: int | None) -> None:
    """From the start, or from a second before the window."""
    if not (kept := found.kept):
        raise DataError(f"{found.video_id!r} has no window to animate")
    ids, body = np.add.outer(kept.ids, np.arange(kept.poses.shape[1])), kept.decoded.body
    rows = np.nonzero(np.isfinite(kept.poses).any(axis=(2, 3)) & (ids >= (window or 0) - FPS))
    ids, firsts = np.unique(ids[rows], return_index=True)
    up = found.up or trunk_axis(kept.poses[rows], body)
    poses = turned(kept.poses[rows][firsts], up)
    motion = Motion(body, FPS, ids.max(initial=0) + 1, ids, poses, np.isfinite(poses[..., 0]))
    write_gif(path, motion, None if kept.given is None else turned(kept.given[rows][firsts], up))


def _plot(path: Path, found: Findings, window: int | None) -> None:
    """The timeline, the error over time, and joint curves around this window or the worst."""
    matplotlib, kept = import_extra("matplotlib", "plot"), found.kept
    from matplotlib.figure import Figure

    heights = {"timeline": 0.4 + 0.3 * len(found.timelines)}
    if kept:
        heights |= {"errors": 1.0} if np.isfinite(kept.worst_mm).any() else {}
        heights |= {f"curve {row}": 1.3 for row in range(SHOWN_JOINTS)}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # an id in a script that the font lacks
        figure = Figure((11, sum(h + 0.45 for h in heights.values()) + 0.5), layout="constrained")
        panels = figure.subplot_mosaic([[n] for n in heights], height_ratios=[*heights.values()])
        _draw_timeline(panels["timeline"], found)
        if kept:
            scores = np.nan_to_num(kept.worst_mm) if window is None else kept.ids == window
            _draw_windows(panels, kept, int(scores.argmax()))
        figure.savefig(path, dpi=110)


def _draw_timeline(axes: Any, found: Findings) -> None:
    colours = {"kept": PALE, "missing": INK}
    for row, outcomes in enumerate(found.timelines.values()):
        for name, spans in outcomes.items():
            if len(spans):  # The edge keeps a single frame visible in an hour of them.
                colour = colours.setdefault(name, f"C{len(colours) - 2}")
                bars = np.diff(spans, prepend=0)
                axes.broken_barh(bars, (row - 0.36, 0.72), color=colour, lw=0.7, label=name)
    axes.set_yticks(range(len(found.timelines)), list(found.timelines))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g} s")
    _title(axes, found.video_id)


def _draw_windows(panels: dict[str, Any], kept: Kept, focus: int) -> None:
    """Each one's worst error, and the curves of the joints that matter most around the focus."""
    frames, offsets = kept.poses.shape[1], kept.ids - kept.ids[focus]
    seconds = np.add.outer(kept.ids, np.arange(frames)) / FPS
    near = (np.abs(offsets) <= max(CLOSE_UP_FRAMES / 2, frames)) & (offsets % frames == 0)
    times = seconds[near]
    if axes := panels.get("errors"):
        axes.sharex(panels["timeline"])
        axes.hlines(kept.worst_mm, *seconds.T[[0, -1]], AXIS_COLOURS[0], lw=2, capstyle="round")
        axes.set(ylabel="worst error, mm", ylim=(0, None))
    if kept.errors_mm is None:
        interest = np.ma.masked_invalid(kept.poses[near]).std(axis=(0, 1)).max(axis=1).filled(0)
    else:
        interest = np.nan_to_num(kept.errors_mm[focus]).max(axis=0)
    for row, joint in enumerate(np.argsort(-interest, kind="stable")[:SHOWN_JOINTS]):
        axes, is_knot = panels[f"curve {row}"], kept.decoded.is_knot[near, joint]
        for axis, colour in enumerate(AXIS_COLOURS):
            curves = kept.poses[near, :, joint, axis]
            axes.plot(times.T, curves.T, color=colour, lw=1.3, label=f"decoded {'xyz'[axis]}")
            axes.plot(times[is_knot], curves[is_knot], "o", ms=4, mfc="w", mec=colour, label="knot")
        if kept.given is not None:
            given = kept.given[near, :, joint].reshape(-1, 3)
            axes.plot(times.ravel(), given, ".", ms=2.5, color="k", label="input")
        axes.set_ylabel(f"{kept.decoded.body.joints[joint]} (m)")
    for name in panels.keys() - {"timeline"}:
        panels[name].axvspan(*seconds[focus, [0, -1]], color=FAINT, zorder=0)
        panels[name].xaxis.set_major_formatter("{x:g} s")
    _title(panels["curve 0"], f"Around window {kept.ids[focus]}")


def _title(axes: Any, title: str) -> None:
    """With a legend beside it that has each label once."""
    axes.set_title(title, loc="left")
    if labels := dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True)):
        place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": len(labels)}
        axes.legend(labels.values(), labels, handlelength=1, columnspacing=1, borderpad=0, **place)
