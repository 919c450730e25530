"""What a file's arrays or columns hold, and when each of their rows was filmed."""

import re
import shlex
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.names import SKELETONS
from posetok.errors import DataError
from posetok.pose.track import MAX_SOURCE_FPS, MIN_SOURCE_FPS, Tally, TrackId
from posetok.readers import limits
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.containers import Arrays
from posetok.readers.settings import TOOLS, SourceSettings, parse_rate, stated_rate
from posetok.readers.side_files import rate_entry, rate_table
from posetok.readers.text import simple_name

Shapes = Mapping[str, tuple[int, ...]]
# What is said of each row, by role: the column's name and its values. The roles are frame,
# time (in seconds), presence, and "hint NAME" for each of the `hint_columns`.
Marks = dict[str, tuple[str, NDArray]]

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPELLED_UNITS = {"milli": "ms", "micro": "us", "nano": "ns"}
NAMES = tomllib.loads(Path(__file__).with_name("column_names.toml").read_text())
_ROLES = ("video", "row", "person", "frame", "time", "confidence", "presence", "fps")
_KNOWN = {name for role in (*_ROLES, "owner", "counter") for name in NAMES[role]}
# Names that only suggest a role. They come after the listed ones, and their values are tested.
_SOURCE = "(?:video|source|src|orig|original|abs|absolute|rel|relative|current|camera|cam|device)"
_LOOSE = {
    "frame": re.compile(
        rf"{_SOURCE}?(?:frame|frm)(?:n|num|number|no|nr|id|idx|ind|index|counter)?"
        r"|(?:f|img|image)(?:num|number|no|nr|idx|index)|nframe|syncindex"
    ),
    "time": re.compile(
        rf"(?:{_SOURCE}|elapsed|system|sensor|frame|capture|unix|epoch|utc|playback|pts|date)?"
        r"(?:time|timestamp|stamp|ts|elapsed|epoch|timeelapsed|(?<=elapsed))"
        r"(?:in)?(?:(?:[muµn]|milli|micro|nano)?(?:s|secs?|seconds?))?"
        r"|posmsec|millis|(?:milli|micro|nano)seconds"
    ),
}
# Names that may mean anything. Such a column is heeded only where it casts doubt on the rows
# being one video's consecutive frames.
_CLOCK = re.compile(
    r"(?:pkt|frame|video)?[pd]ts(?:[mun]?s)?|secs?|second|[mu]s(?:ecs?)?|timecode"
    r"|(?:time)?(?:step|sample|tick)s?"
)
_MOST_UNKNOWN = 4  # columns that are looked at; a clock is among the first
_SMPL = TOOLS["smpl"]
_ROTATIONS_BESIDE_THEM = ("pose", "orient", "rot", "theta")
# The shapes that the rotations under those names have, and joint positions do not.
_ROTATION_SHAPES = ((21, 3), (23, 3), (3, 3), (63,), (69,))
_HOW_TO_SAVE = (
    "SMPL's parameters are read from .npz, .npy, .pkl and .pt files that have a row for each frame "
    "under poses and trans, or under global_orient, body_pose and transl"
)
OTHER_FORMS = (
    "Choose an array with --key, or stack a list of frames into one. For SMPL's rotations, name "
    "their path with --set source.translation_key=NAME, or leave NAME out if there is none"
)
FEWEST_POINTS = 12  # the limbs' joints; the rest can be derived
FEWEST_NAMED = 6  # points, if their names tell which part of a body they are
NO_RATE = "the frame rate is not declared. Give --fps, or --fps-json with a rate for each video"
_ROUNDING_SECONDS = 0.00101  # timestamps are often cut to milliseconds
_TIMECODE = re.compile(r"(\d\d?):(\d\d):(\d\d(?:\.\d{1,9})?)(?:([:;])(\d{1,3}))?")
_LATEST_EPOCH = 1e11  # in seconds, the year 5138; in milliseconds, 1973
_SAME_RATE = 0.05  # by which timestamps may miss a rate and still be those of that rate
_LATE_START = 3600
_GAP, _JUMP = 1.5, 1.75  # times the usual step: of timestamps, and of what may be a clock
_FASTEST_CAMERA = 250


def named(names: Iterable[str], *kinds: str) -> list[str]:
    """Those that NAMES lists under these kinds, best first."""
    simple = {simple_name(name): name for name in names}
    return [simple[name] for kind in kinds for name in NAMES[kind] if name in simple]


def column_choices(names: Collection[str], role: str, settings: SourceSettings) -> list[str]:
    """The names that may have this role, best first. One that the user chose must be there."""
    if (chosen := _chosen(settings))[role] is None:
        free = [name for name in names if name not in chosen.values()]
        return named(free, role) + sorted(name for name in free if _loose_role(name) == role)
    if (key := chosen[role]) and key not in names:
        raise DataError(f"source.{role}_key is {key!r}, but there is only {list(names)[:30]}")
    return [key] if key else []


def is_loose(name: str, settings: SourceSettings) -> bool:
    """Whether a column was taken for frames or times on a name that only suggests it."""
    return bool(_loose_role(name)) and name not in (settings.frame_key, settings.time_key)


def marks_frames(name: str) -> bool:
    return bool(named([name], "frame", "time") or _loose_role(name))


def has_role(name: str, settings: SourceSettings) -> bool:
    is_known = simple_name(name) in _KNOWN or _CLOCK.fullmatch(simple_name(name))
    return bool(is_known or _loose_role(name) or name in _chosen(settings).values())


def hint_columns(names: Collection[str], settings: SourceSettings) -> list[str]:
    """Of the columns that hold no pose, those that may say what the user has not settled."""
    hints = named(names, "counter") if settings.frame_key is None else []
    if settings.video_key is None and settings.person_key is None:
        hints += named(names, "owner")
    if settings.frame_key is None and settings.time_key is None:  # a clock may have any name
        hints += [name for name in names if _CLOCK.fullmatch(simple_name(name))]
        hints += [name for name in names if not has_role(name, settings)][:_MOST_UNKNOWN]
    return hints


def ticks_per_second(time_column: str, settings: SourceSettings) -> float:
    name = time_column.lower().replace("µ", "u")
    stated = re.search(r"(?:^t|times?|stamps?|elapsed|epoch|ts|[\W_])(ms|us|ns)(?:ecs?)?\W*$", name)
    spelled = next((unit for word, unit in _SPELLED_UNITS.items() if f"{word}s" in name), "s")
    return _PER_SECOND[settings.time_units or (stated[1] if stated else spelled)]


@lru_cache(maxsize=1 << 14)
def _loose_role(name: str) -> str | None:
    simple = simple_name(name)
    roles = (role for role, pattern in _LOOSE.items() if pattern.fullmatch(simple))
    return None if simple in _KNOWN else next(roles, None)


def _chosen(settings: SourceSettings) -> dict[str, str | None]:
    return {role: vars(settings).get(f"{role}_key") for role in _ROLES}


def pose_like(shape: tuple[int, ...]) -> bool:
    enough_points = any(FEWEST_POINTS <= size <= limits.MAX_POINTS for size in shape)
    return enough_points and (3 in shape or 4 in shape) and shape[-1] != 2


def refuse_rotations(key: str, shape: tuple[int, ...]) -> None:
    """Stop a key that the user chose from passing a body model's rotations off as positions."""
    name = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2].lower()
    is_shaped_so = any(shape[-len(tail) :] == tail for tail in _ROTATION_SHAPES)
    if name in _SMPL["always_rotations"] or (name in _SMPL["parameters"] and is_shaped_so):
        raise DataError(f"{key} {shape} holds rotations, not joint positions. {_HOW_TO_SAVE}")


def flat_width(settings: SourceSettings) -> int:
    """The length of a pose that is saved as one list: x, y, z of each joint in turn."""
    return 3 * len(SKELETONS[settings.skeleton or "h36m17"])


def listing(shapes: Shapes) -> str:
    shown = ", ".join(
        f"{key or 'array'} {shape or ''}".strip() for key, shape in islice(shapes.items(), 30)
    )
    return (shown or "no numbers") + (f" and {len(shapes) - 30} more" if len(shapes) > 30 else "")


def choose_pose_key(shapes: Shapes, key: str | None, dimensions: int) -> str:
    """The chosen key, or else the only one that could hold 3D joint positions."""
    if list(shapes) == [""]:
        return ""
    if key is not None:
        # A path such as `a.b` or `a/b`, with or without a `state_dict` level.
        paths, path = {name.replace("/", "."): name for name in shapes}, key.replace("/", ".")
        spellings = (path, f"state_dict.{path}", path.removeprefix("state_dict."))
        if not (found := [key] if key in shapes else [paths[s] for s in spellings if s in paths]):
            raise DataError(f"there is no {key!r} among {listing(shapes)}. Choose with --key")
        refuse_rotations(found[0], shapes[found[0]])
        return found[0]
    leaves = {name: name.rpartition(".")[2].lower() for name in shapes}
    body_model = any(leaf in _SMPL["parameters"] for leaf in leaves.values())
    candidates = [
        name
        for name, shape in shapes.items()
        if len(shape) >= dimensions
        and not (body_model and any(part in leaves[name] for part in _ROTATIONS_BESIDE_THEM))
    ]
    likely = [name for name in candidates if pose_like(shapes[name]) and "vert" not in leaves[name]]
    in_space = [name for name in likely if "3d" in leaves[name] or "world" in leaves[name]]
    if body_model and not likely:
        raise DataError(f"it holds only body-model parameters: {listing(shapes)}. {_HOW_TO_SAVE}")
    for choices in (likely, in_space, candidates, list(shapes)):
        if len(choices) == 1:
            return choices[0]
    if likely:
        raise DataError(f"several arrays could hold poses: {listing(shapes)}. Choose with --key")
    is_motion = any(len(shape) > 1 and max(shape) >= FEWEST_POINTS for shape in shapes.values())
    problem = f"found nothing shaped like joint positions among {listing(shapes)}. {OTHER_FORMS}"
    raise (DataError if is_motion else NoMotionError)(problem)


def check_pose_shape(shape: Sequence[int], seen: str, settings: SourceSettings) -> None:
    """Refuse a (frames, points, coordinates) that cannot be 3D poses. `seen` describes it."""
    frames, points, width = shape
    if width == 2:
        raise DataError(
            f"{seen}: these are 2D keypoints, and posetok needs 3D joint positions. "
            "Give it the output of the 3D step, or choose another array with --key"
        )
    if width not in (3, 4) or not 0 < points <= limits.MAX_POINTS:
        raise DataError(
            f"{seen}, but expected ({settings.axes or 'time,joint,xyz'}) with up to "
            f"{limits.MAX_POINTS} joints, and x, y, z and perhaps confidence for each. Declare "
            "another order with --set source.axes=…, such as batch,joint,xyz,time (--source mdm)"
        )
    limits.check_frames(frames)


def entry_lengths(near: Arrays, counts: Sequence[int], frames: int) -> NDArray | None:
    """How many frames of each batch entry are real."""
    if not counts or "lengths" not in near:
        return None
    if near["lengths"].shape == (counts[0],):
        lengths = near["lengths"].read()
        if ((lengths >= 0) & (lengths <= frames) & (lengths == np.floor(lengths))).all():
            return lengths
    raise DataError(
        f"expected lengths to hold {counts[0]} numbers from 0 to {frames}, got {near['lengths']}"
    )


def values_beside(
    near: Arrays, counts: list[int], shape: list[int], settings: SourceSettings
) -> Marks:
    """What the arrays `near` the poses say, for each batch entry."""
    found: Marks = {}
    per_frame = dict.fromkeys(("frame", "time", "presence", "video", "person"), shape[:1])
    for role, own in (per_frame | {"confidence": shape[:2], "fps": shape[:0]}).items():
        is_chosen = getattr(settings, f"{role}_key", None)
        # A key for ids is meant for the tables of a mixed corpus.
        if not near or (is_chosen and role in ("video", "person")):
            continue
        for name in column_choices(near, role, settings):
            fits = (s for s in (own, counts + own) if _squeezed(s) == _squeezed(near[name].shape))
            if (fit := next(fits, None)) is not None and near[name].dtype.kind not in "SU":
                values = near[name].read("f4" if role == "confidence" else "f8").reshape(fit)
                if role == "frame":
                    values = values - settings.first_frame
                elif role == "time":
                    values = values / ticks_per_second(name, settings)
                found[role] = name, np.broadcast_to(values, counts + own)
                break
            if is_chosen:
                raise DataError(f"expected {name} of shape {(*counts, *own)}, got {near[name]}")
    columns = [n for n, a in near.items() if a.shape == (shape[0],) and a.dtype.kind in "fiu"]
    for name in hint_columns(columns, settings):
        found[f"hint {name}"] = name, np.broadcast_to(near[name].read("f8"), counts + shape[:1])
    return found


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def marked(clip: Clip, beside: Marks, index: tuple[int, ...], settings: SourceSettings) -> Clip:
    """The clip of one batch entry, with what is said of it."""
    rate = beside["fps"][1][index] if "fps" in beside else None
    marks = {r: (n, v[index][: clip.shape[0]]) for r, (n, v) in beside.items() if r != "fps"}
    try:
        for role in ("video", "person"):
            if role in marks and len(np.unique(marks[role][1])) > 1:
                raise DataError(
                    f"the {role} id changes from frame to frame. Save an array for each {role}, "
                    f"or ignore the ids with --set source.{role}_key="
                )
        fps = stated_rate(rate, "its own fps", settings)
        scores = marks["confidence"][1] if "confidence" in marks else None
        return with_marks(replace(clip, fps=clip.fps or fps, confidence=scores), marks, settings)
    except DataError as error:
        return replace(clip, error=error)


def with_marks(
    clip: Clip, marks: Marks, settings: SourceSettings, earliest: float | None = None
) -> Clip:
    """The clip with the frame numbers and times that place its rows, and with their presence.

    A column with a loose name, or a wall clock, counts only where it says more than the order of
    the rows does. `earliest` is the first timestamp of the video, if it has other people too.
    """
    (frame_column, frames), (time_column, times), (_, presence) = (
        marks.get(role, ("", None)) for role in ("frame", "time", "presence")
    )
    is_doubtful = is_loose(time_column, settings)
    if frames is not None and is_loose(frame_column, settings) and (times is None or is_doubtful):
        counts_rows = len(frames) and frames[0] in (0, 1) and (np.diff(frames) == 1).all()
        if counts_rows or (frames == frames[:1]).all() or not np.isfinite(frames).any():
            frames = None
    first = earliest
    if first is None:
        first = np.nan if times is None else np.fmin.reduce(times, initial=np.nan)
    if times is not None and limits.MAX_SECONDS < first < np.inf:
        ticks = 1  # the size of a Unix time reveals its unit
        while settings.time_units is None and first / ticks > _LATEST_EPOCH and ticks < 10**9:
            ticks *= 1000
        times, is_doubtful = (times - first) / ticks, is_doubtful or frames is not None
    elif first >= _LATE_START and time_column and not (is_doubtful or settings.time_key):
        raise DataError(
            f"its first timestamp is {first:,.0f} s, which could be a time of day. If so, subtract "
            "the video's start. If it counts from that start, say so with "
            f"{_naming('time', time_column)}"
        )
    clip = replace(clip, frames=frames, times=times, presence=presence)
    if times is not None and is_doubtful:
        clip = _with_doubtful_times(clip, times, time_column, settings)
    hints = dict(mark for role, mark in marks.items() if role.startswith("hint"))
    return _with_hints(clip, hints, settings) if clip.times is None else clip


def _with_doubtful_times(clip: Clip, times: NDArray, name: str, settings: SourceSettings) -> Clip:
    """Such times are used if they give the rate, or show gaps that nothing else does."""
    without, rate = replace(clip, times=None), clip.fps or settings.fps
    known = times[np.isfinite(times)]
    if len(known) < 2 or not (spread := np.ptp(known)):
        return without
    is_shuffled = len(np.unique(known)) == len(known) and spread > len(known) / _FASTEST_CAMERA
    if not is_shuffled and (np.diff(known) >= 0).mean() <= 0.9:  # the time that each frame took
        return without
    if not (rate or settings.fps_json):
        return clip
    steps = np.diff(times)
    if clip.frames is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            steps /= np.diff(clip.frames)
        steps = steps[np.isfinite(steps)]
    usual = float(np.median(steps)) if len(steps) else np.nan
    at_the_rate = rate is None or abs(usual * rate - 1) < 0.1
    on_time = clip.frames is not None or times[0] < _GAP * usual or not at_the_rate
    has_gaps = not (on_time and ((steps > 0) & (steps < _GAP * usual)).all())
    if has_gaps and (at_the_rate or clip.frames is None):
        return clip
    unheeded = (
        f"{name!r} moves by {usual:g} a frame, which does not fit {rate or 0:g} fps, so it is not "
        f"used. If it is the video's time, check --fps and give {_naming('time', name)}"
    )
    return without if at_the_rate else replace(without, warnings=(*clip.warnings, unheeded))


def _with_hints(clip: Clip, hints: dict[str, NDArray], settings: SourceSettings) -> Clip:
    """Keep the gaps that a clock shows, and refuse rows whose order a column puts in doubt."""
    clocks = [name for name in hints if _CLOCK.fullmatch(simple_name(name))]
    for name in clocks:
        frames = _frames_by_clock(name, _readings(hints[name]), clip, clip.fps or settings.fps)
        if frames is not None:
            note = f"{name!r} jumps, so the frames that it passes over are a gap"
            return replace(clip, frames=frames, notes=(*clip.notes, note))
    for name in hints if clip.frames is None else ():
        if simple_name(name) in NAMES["owner"]:
            # A label of its own for each row, such as an image's name, tells no videos apart.
            labels = [label for label in hints[name] if label is not None]
            if labels and 1 < labels.count(labels[0]) < len(labels):
                raise DataError(
                    f"its column {name!r} seems to tell several videos or people apart. If so, "
                    f"give {_naming('video', name)} or source.person_key; "
                    "--set source.video_key= takes all rows as one video"
                )
        elif simple_name(name) in NAMES["counter"]:
            counts = (values := _readings(hints[name]))[values % 1 == 0]
            if (uneven := np.diff(counts, 2) != 0).any():
                raise _out_of_step(name, counts, uneven.argmax() + 1)
        elif name not in clocks:
            steps = np.diff(values := _readings(hints[name]))
            if len(steps) >= 10 and (steps > 0).all():
                # A clock rises more evenly than anything that is measured.
                steps /= np.median(steps)
                is_even, jumps = np.abs(steps - 1) < 0.07, steps > _JUMP
                if is_even.mean() > 0.7 and (is_even | jumps).all() and jumps.any():
                    raise _out_of_step(name, values, jumps.argmax())
    return clip


def _frames_by_clock(name: str, values: NDArray, clip: Clip, fps: float | None) -> NDArray | None:
    """Frame numbers, if the values rise evenly and somewhere jump. Their unit does not matter."""
    counted = np.arange(len(values)) if clip.frames is None else clip.frames
    if len(values) < 5 or not np.isfinite(values).all() or not (np.diff(counted) > 0).all():
        return None
    steps = np.diff(values) / np.diff(counted)
    moves = steps[steps != 0]
    usual = np.quantile(moves, 0.5, method="lower") if len(moves) >= 3 else 0
    is_even = np.abs(steps - usual) < usual / 2
    jumps = (steps > _JUMP * usual) | ((steps < 0) & (clip.frames is None))
    if usual <= 0 or is_even.sum() < 0.7 * len(moves) or not jumps.any():
        return None
    if (steps <= 0).any():  # it starts again, or is too coarse to say how long the gap is
        raise _out_of_step(name, values, jumps.argmax())
    step = steps[is_even].mean()
    for exact in (1 / fps, 1000 / fps) if fps else ():  # rounded times would misjudge a long gap
        step = exact if abs(step / exact - 1) < 0.02 else step
    added = np.round(np.diff(values) / step) - np.diff(counted)
    return counted + np.append(0, np.cumsum(added * jumps))


def _readings(labels: NDArray) -> NDArray:
    """Labels as numbers, and timecodes as counts of frames. Anything else is NaN."""
    values = np.full((len(labels), 3), np.nan)  # the number; a timecode's frames; those it drops
    for row, label in enumerate(map(str, labels)):
        if code := _TIMECODE.fullmatch(label):
            minutes = 60 * int(code[1]) + int(code[2])
            dropped = (minutes - minutes // 10) * (code[4] == ";")
            values[row] = 60 * minutes + float(code[3]), int(code[5] or 0), dropped
        else:
            with suppress(ValueError):
                values[row] = float(label.replace(",", ".")), 0, 0
    rate = np.fmax.reduce(values[:, 1], initial=0) + 1
    readings = values[:, 0] * rate + values[:, 1] - values[:, 2] * (4 if rate > 30 else 2)
    return np.where(np.isfinite(readings), readings, np.nan)


def _out_of_step(name: str, values: NDArray, row: np.integer) -> DataError:
    return DataError(
        f"its column {name!r} goes from {values[row]:g} to {values[row + 1]:g}, so rows may be "
        f"left out or be of several videos. Give {_naming('frame', name)} if it holds frame "
        f"numbers, or {_naming('time', name)} if times; --set source.frame_key= takes the rows as "
        "consecutive frames"
    )


def _naming(role: str, column: str) -> str:
    return f"--set source.{role}_key={shlex.quote(column)}"


@dataclass(frozen=True)
class Timing:
    fps: float
    times: NDArray[np.float64] | None = None  # rising
    places: NDArray[np.intp] | None = None  # where each row belongs, if they are out of order

    def frame_numbers(self, rows: int) -> NDArray:
        """The video's frame for each row of the track, in order of time."""
        return np.arange(rows) if self.times is None else np.round(self.times * self.fps)


def clip_timing(clip: Clip, video_id: str, settings: SourceSettings, tally: Tally) -> Timing:
    """Timestamps come before frame numbers, and those before the order of the rows."""
    fps = _stated_rate(clip, video_id, settings, tally)
    stamped = clip.times is not None and len(clip.times) > 1
    marks = clip.frames if clip.times is None else clip.times
    if marks is None or not len(marks):
        return Timing(fps or MIN_SOURCE_FPS)
    marks, places = _in_order(marks, "frame" if clip.times is None else "time")
    if stamped:
        if fps and fps != clip.fps and (clip.fps or settings.overrules("fps")):
            # Its writer may have worked the times out from the wrong rate.
            own = _rate_of_timestamps(marks, None)
            own = clip.fps if clip.fps and abs(own / clip.fps - 1) < 0.1 else own
            if own == clip.fps or (settings.overrules("fps") and abs(own / fps - 1) > _SAME_RATE):
                marks = _without_rounding(marks, own) * own / fps
        fps = _rate_of_timestamps(marks, fps)
    fps = fps or MIN_SOURCE_FPS  # a lone timestamp has no rate, and needs none
    times = marks / fps if clip.times is None else _without_rounding(marks, fps)
    if not 0 <= times[0] <= times[-1] <= limits.MAX_SECONDS:
        raise DataError(
            f"its frames lie at {times[0]:g} to {times[-1]:g} s, outside 0 to "
            f"{limits.MAX_SECONDS:,} s. Count frames and time from the video's start, "
            "or see source.first_frame, source.time_units and source.time_key"
        )
    every_frame = np.array_equal(times, np.arange(len(times)) / fps)
    return Timing(fps, None if every_frame else times, places)


def _stated_rate(clip: Clip, video_id: str, settings: SourceSettings, tally: Tally) -> float | None:
    """An entry in the table of rates is about this very video, so it corrects the file's own."""
    declared, path = settings.fps, settings.fps_json
    own = None if declared and settings.overrules("fps") else clip.fps
    needed = clip.times is None and clip.shape[0] > 0 and not own
    if path and (listed := rate_entry(path, TrackId(video_id, clip.suffix))):
        try:
            return parse_rate(listed[1])
        except ValueError as error:
            raise DataError(f"--fps-json, entry {listed[0]!r}: {error}") from error
    if path and needed:
        absent = f"{video_id!r} is missing from the fps table {path}"
        if declared is None:
            raise DataError(
                f"{absent}, whose ids look like {next(iter(rate_table(path)[0]))!r}. "
                "Add it to the --fps-json file, or give --fps for unlisted videos"
            )
        tally.warnings.append(f"{absent}; using --fps {declared:g}")
    if own and declared and abs(own / declared - 1) > 1e-4:
        tally.warnings.append(
            f"using the file's own {own:g} fps, not the declared {declared:g}. "
            "If the file is wrong, give its rate in --fps-json or a [[sources]] table"
        )
    if needed and not declared:
        raise DataError(NO_RATE)
    return own or declared


def _in_order(marks: NDArray, what: str) -> tuple[NDArray[np.float64], NDArray[np.intp] | None]:
    marks = marks.astype(np.float64)
    if not np.isfinite(marks).all():
        row = np.argmin(np.isfinite(marks)) + 1
        raise DataError(f"row {row} of the video has no {what}. Fill it in or remove the row")
    if what == "frame" and (marks % 1).any():
        raise DataError(
            f"frame {marks[marks % 1 != 0][0]:g} is not a whole number. "
            "If the column holds timestamps, name it with --set source.time_key=…"
        )
    if (np.diff(marks) > 0).all():
        return marks, None
    ordered, places, counts = np.unique(marks, return_inverse=True, return_counts=True)
    if len(ordered) < len(marks):
        raise DataError(
            f"{what} {ordered[counts > 1][0]:g} occurs more than once. If the rows are of several "
            "people or videos, name that column with --set source.person_key=… or source.video_key"
        )
    return ordered, places


def _rate_of_timestamps(times: NDArray[np.float64], stated: float | None) -> float:
    steps = np.diff(times)
    usual = float(np.quantile(steps, 0.5, method="lower"))
    is_rate = MIN_SOURCE_FPS * 0.99 <= 1 / usual <= MAX_SOURCE_FPS * 1.01
    if not is_rate or (stated and (steps.min() > 1.5 / stated or usual < 0.5 / stated)):
        problem = f"contradicts {stated:g} fps" if is_rate else "is no frame rate"
        raise DataError(
            f"its timestamps are {usual:g} s apart, which {problem}. Check --fps, declare their "
            "unit with --set source.time_units=ms (or s, us, ns), or ignore them with "
            "--set source.time_key="
        )
    if stated:
        return stated
    measured = 1 / float(steps[np.abs(steps / usual - 1) < 0.5].mean())
    whole = max(1, round(measured))
    for rate in (whole, whole / 1.001):
        if _without_rounding(times, rate) is not times:
            return rate
    return measured


def _without_rounding(times: NDArray[np.float64], fps: float) -> NDArray[np.float64]:
    """The exact times of frames, if that is what these are; otherwise the same array."""
    exact = np.round(times * fps) / fps
    fits = np.abs(exact - times).max() <= _ROUNDING_SECONDS and (np.diff(exact) > 0).all()
    return exact if fits else times
