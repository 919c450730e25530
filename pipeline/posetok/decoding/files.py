"""What `posetok decode` and `posetok.save_motion` write, draw and say."""

import io
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, BinaryIO, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from posetok.body.body import ADULT_METRES, BODIES, FPS, METRES_PER_UNIT, Body, Units, find_body
from posetok.body.kinematics import leftward
from posetok.body.rotations import Array, about, multiply, normalized, to_matrix
from posetok.codec.decoder import Decoded
from posetok.decoding.rigs import Character, write_bvh, write_figure, write_qpos, write_smpl
from posetok.decoding.timeline import (
    STANDARD_INPUT,
    Decoding,
    FilePath,
    Motion,
    motions,
    token_sources,
)
from posetok.errors import DataError, PosetokError, UsageError, counted, import_extra
from posetok.pose.geometry import turned
from posetok.pose.track import Axis
from posetok.store.blocks import check_file_name, record_stem
from posetok.store.output import Output, writing
from posetok.tokenizer import naming_arguments, warn

Colour = tuple[int, ...]
Gaps = Literal["hold", "split"]
Paths = Collection[Path]

SUFFIXES = (".npy", ".bvh", ".trc", ".glb", ".npz", ".csv", ".mp4", ".gif")
_RIGGED = (".bvh", ".glb", ".npz", ".csv")  # These have no way to mark a missing joint.
_PLAYED = (".bvh", ".glb", ".mp4")  # These are watched, and the others compared row by row.
_LEAD_IN_SECONDS = 1
_SHOWN_LINES = 20
_FAR_METRES = 8000  # beyond which float32 loses millimetres

ZOOM = 2  # Pictures are drawn this many times larger and then reduced, for soft edges.
GREY, ORANGE, BLUE, INK = (176, 184, 196), (213, 94, 0), (0, 114, 178), (50, 56, 66)
FAINT, SKY, TILE, SHADOW = (222, 214, 206), (246, 247, 249), (200, 207, 217), (160, 168, 180)

MAX_FRAMES = 20 * FPS  # of a GIF
VIDEO_PIXELS, GIF_PIXELS = (640, 480), (320, 400)  # of one view
# The metres are an adult's. Other bodies are scaled to that size.
DISTANCE_METRES, FOCAL_PIXELS = 5.5, 850
TURN, TILT = 0.6, 0.25  # radians: from in front of the first pose, and from level
FOLLOW_SECONDS = 0.3
TILE_METRES, FLOOR_METRES = 0.5, 3.5  # the floor fades out at this distance from the body
_TILES = np.array([(x, 0, z) for x, z in product(range(-8, 9), repeat=2) if (x + z) % 2], float)
_CORNERS = np.array([(-1, 0, -1), (1, 0, -1), (1, 0, 1), (-1, 0, 1)]) / 2


@dataclass
class Destination:
    """A file, or a folder of files with this `suffix`, and how motion is written there."""

    path: Path
    suffix: str
    is_folder: bool = False
    gaps: Gaps | None = None
    units: Units | None = None
    onto: Path | None = None
    quaternion: str | None = None

    def __post_init__(self) -> None:
        choices = {"gaps": get_args(Gaps), "units": METRES_PER_UNIT, "quaternion": ("xyzw", "wxyz")}
        for name, known in choices.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise UsageError(f"{name} must be {' or '.join(known)}, got {value!r}")
        if self.units not in (None, "m") and self.suffix not in (".bvh", ".trc"):
            raise UsageError(f"--units is for .bvh and .trc. A {self.suffix} is in metres")
        if self.onto and (self.suffix, self.onto.suffix.lower()) != (".glb", ".glb"):
            raise UsageError("--onto takes a .glb and writes a .glb")
        self.paths, self._counts = dict[Path, None](), Counter[str]()
        self._character = self.onto and Character(self.onto)

    def output(self, overwrite: bool, sources: Paths) -> Output:
        job = " ".join(sorted(map(str, {self.path, *sources})))
        folder = self.path if self.is_folder else self.path.parent
        return Output(folder, "decode", overwrite, job, sources)

    def add(self, output: Output, name: str, motion: Motion) -> Iterator[str]:
        """Write a video's file or files, and give notes on them."""
        self._counts["half seen"] += (motion.seen != motion.seen.any(axis=0)).any(axis=1).sum()
        for path, piece in self._pieces(name, motion):
            if path in self.paths:
                raise DataError(f"two videos would both be written to {path}. Decode them apart")
            self.paths[path], frames = None, piece.frames - piece.first
            self._counts.update(frames=frames, held=(frames - len(piece.seen)) * piece.holds)
            with output.file(path) as temporary:
                if not self._character:
                    self._write(temporary, piece)
                elif unmatched := self._character.write(temporary, piece):
                    yield f"{self.onto} has no joint for {', '.join(unmatched)}"
            if seconds := piece.first / piece.fps:
                yield f"{path} starts at the first pose, {seconds:.2f} s into the video"

    def closing_notes(self) -> Iterator[str]:
        if held := self._counts["held"]:
            yield (
                f"{held:,} of {self._counts['frames']:,} frames in {self.path} are gaps, and hold "
                "the last pose. --gaps split writes a file for each unbroken stretch"
            )
        if (frames := self._counts["half seen"]) and (self.gaps or self.suffix in _RIGGED):
            fate = "leaves out" if self.gaps == "split" else "holds a joint's last pose in"
            yield f"{self.path} {fate} {counted(frames, 'half-seen frame')}"

    def __str__(self) -> str:
        if len(self.paths) == 1 and not self.is_folder:
            return str(*self.paths)
        return f"{counted(len(self.paths), 'file')} {'in' if self.is_folder else 'for'} {self.path}"

    def _pieces(self, name: str, motion: Motion) -> Iterator[tuple[Path, Motion]]:
        """What goes into which file. Split pieces are named by their first frames."""
        path = self.path
        if self.is_folder:
            check_file_name(name, self.suffix)
            path /= name + self.suffix
        if self.gaps == "split":
            for start, piece in motion.split():
                is_all = piece.frames == motion.frames
                yield path if is_all else path.with_stem(f"{path.stem}.{start:06d}"), piece
            return
        if not self.gaps and self.suffix in _PLAYED:
            first = int(motion.frame_ids[0])
            motion = replace(motion, first=first * (first > _LEAD_IN_SECONDS * motion.fps))
        if not self.gaps and self.suffix == ".mp4":
            motion = replace(motion, frames=int(motion.frame_ids[-1]) + 1)
        yield path, replace(motion, holds=bool(self.gaps) or self.suffix in _RIGGED)

    def _write(self, path: Path, motion: Motion) -> None:
        writers: dict[str, Callable[[Path, Motion], None]] = {
            ".npy": _write_npy,
            ".trc": partial(_write_trc, units=self.units or "m"),
            ".bvh": partial(write_bvh, metres=self.units and METRES_PER_UNIT[self.units]),
            ".glb": write_figure,
            ".npz": write_smpl,
            ".csv": partial(write_qpos, quaternion=self.quaternion),
            ".mp4": write_video,
            ".gif": write_gif,
        }
        is_filled = motion.holds and self.suffix not in _RIGGED
        writers[self.suffix](path, motion.filled() if is_filled else motion)


def _write_npy_header(file: BinaryIO, rows: int, like: Array) -> None:
    header = {"descr": like.dtype.str, "fortran_order": False, "shape": (rows, *like.shape[1:])}
    np.lib.format.write_array_header_1_0(file, header)


def _write_npy(path: Path, motion: Motion) -> None:
    with path.open("wb") as file:
        _write_npy_header(file, motion.frames, motion.places)
        file.writelines(motion.at(ids).data for ids in motion.blocks())


def _write_trc(path: Path, motion: Motion, units: Units) -> None:
    """For OpenSim: a marker for each joint, with +y up. A missing one is NaN."""
    joints, rate = motion.body.joints, f"{motion.fps:.10g}"
    stated = {
        **{"DataRate": rate, "CameraRate": rate, "NumFrames": motion.frames},
        **{"NumMarkers": len(joints), "Units": units, "OrigDataRate": rate},
        **{"OrigDataStartFrame": 1, "OrigNumFrames": motion.frames},
    }
    header = [
        ["PathFileType", "4", "(X/Y/Z)", "posetok.trc"],
        list(stated),
        list(map(str, stated.values())),
        ["Frame#", "Time", *(cell for joint in joints for cell in (joint, "", ""))],
        ["", "", *(f"{axis}{n}" for n in range(1, len(joints) + 1) for axis in "XYZ")],
        [],
    ]
    line = "%d" + "\t%.6f" * (1 + 3 * len(joints)) + "\n"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines("\t".join(cells) + "\n" for cells in header)
        for ids in motion.blocks():
            markers = motion.at(ids).reshape(len(ids), -1) / METRES_PER_UNIT[units]
            rows = np.column_stack([ids + 1, ids / motion.fps, markers])
            file.writelines((line % tuple(row)).replace("nan", "NaN") for row in rows.tolist())


@dataclass
class Summary:
    """What `posetok decode` has to say once it has finished."""

    frames: int = 0  # of a window
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)  # the first ones
    windows_by_fps: Counter[int] = field(default_factory=Counter)
    trunks: Counter[Axis] = field(default_factory=Counter)  # windows, by the axis of their trunk
    notes: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)

    def add(self, batch: Decoded, video_id: str | None = None) -> None:
        self.frames, whole = batch.shape[1], int(batch.valid.all(axis=1).sum())
        self.counts.update(windows=len(batch), whole=whole, problems=len(batch.problems))
        self.counts.update(joints=batch.valid.size, valid=int(batch.valid.sum()))
        self.windows_by_fps.update(batch.fps.tolist())
        for problem in batch.problems[: _SHOWN_LINES - len(self.problems)]:
            self.problems.append(f"video {video_id!r}: " * (video_id is not None) + str(problem))
        # Tokens that travel are upright by their grammar, and others may not be.
        if whole and not batch.grammar.continues:
            self.trunks[trunk_axis(batch.poses[:, 0], batch.body)] += len(batch)

    def require_a_pose(self) -> None:
        if not self.counts["valid"]:
            raise DataError(f"no pose could be decoded: {[*self.problems, 'it has no records'][0]}")

    def doubt_up(self, up: Axis) -> None:
        if self.trunks and (likely := self.trunks.most_common(1)[0][0]) != up:
            posture = "hangs downward" if likely[1] == up[1] else "lies on its side or back"
            advice = f"If the person was upright, give --up {likely}"
            self.notes.insert(0, f"with {up} up, the body {posture}. {advice}")

    def warnings(self) -> Iterator[str]:
        notes, windows = list(dict.fromkeys(self.notes)), self.counts["windows"]
        for lines, total in (self.problems, self.counts["problems"]), (notes, len(notes)):
            yield from lines[:_SHOWN_LINES]
            yield from [f"and {total - _SHOWN_LINES:,} more"] * (total > _SHOWN_LINES)
        # A stack of windows cannot say that some of its rows run at another rate.
        for fps, count in sorted(self.windows_by_fps.items()):
            if fps not in (0, FPS):
                yield f"{count:,} of {windows:,} windows are at {fps} fps, and not resampled"

    def __str__(self) -> str:
        counts = self.counts
        return (
            f"{counted(counts['windows'], 'window')} of {self.frames} frames; "
            f"valid: {counts['whole']:,} ({counts['whole'] / counts['windows']:.1%}), and "
            f"{counts['valid']:,} of {counts['joints']:,} joints; problems: {counts['problems']:,}"
        )


def write_timelines(
    path: Path, how: Decoding, destinations: Sequence[Destination], overwrite: bool, kept: Paths
) -> Summary:
    """One video is in memory at a time. No file appears unless all of `path` can be decoded."""
    summary = Summary()
    stem = "decoded" if path == STANDARD_INPUT else record_stem(path.name, "tokens") or path.stem
    with token_sources(path, how.strict) as sources, ExitStack() as stack:
        videos = motions(sources, how, summary.add)
        first_two = list(islice(videos, 2))
        for to in destinations if first_two[1:] else ():
            if not to.is_folder:  # Several cannot share one file, so its name becomes a folder's.
                to.path, to.is_folder = to.path.with_suffix(""), True
        outputs = [stack.enter_context(to.output(overwrite, kept)) for to in destinations]
        for name, motion in chain(first_two, videos):
            if not len(motion.seen):
                summary.notes.append(f"{name or stem} has no pose, and so no file")
                continue
            for to, output in zip(destinations, outputs, strict=True):
                summary.notes += to.add(output, name or stem, motion)
        summary.require_a_pose()
        for to in destinations:
            if not to.paths:
                raise DataError("no frame has a pose")
            summary.notes += to.closing_notes()
            summary.written.append(str(to))
    return summary


def write_stack(
    path: Path, how: Decoding, array: Path | None, gif: Path | None, overwrite: bool, kept: Paths
) -> Summary:
    """Every window in one `.npy`, a batch at a time. Nothing appears unless all can be decoded."""
    summary, opening, npy, kinds = Summary(), [], None, set[object]()
    with token_sources(path, how.strict) as sources, ExitStack() as stack:
        if array:
            temporary = stack.enter_context(writing(array, "decode", overwrite, kept))
            npy = stack.enter_context(temporary.open("wb"))
            summary.written.append(str(array))
        for batch in how.batches(sources):
            if gif and summary.counts["windows"] * summary.frames < MAX_FRAMES:
                opening.append(batch.poses[np.arange(batch.shape[1]) < batch.real_frames[:, None]])
            summary.add(batch)
            if npy:
                if len(kinds := kinds | {batch.dtype}) > 1:
                    raise DataError("only some of it is too far away for float32. Give --timeline")
                npy.seek(0)  # numpy pads the header so that the first axis can grow in place.
                _write_npy_header(npy, summary.counts["windows"], batch)
                npy.seek(0, io.SEEK_END)
                npy.write(batch.poses.data)
        summary.require_a_pose()
        if gif:
            poses = turned(np.concatenate(opening)[:MAX_FRAMES], how.decoded_up)
            with writing(gif, "decode", overwrite, kept) as temporary:
                write_gif(temporary, Motion.of(batch.body, FPS, poses))
            summary.written.append(f"{gif}, with the first {len(poses)} frames")
    return summary


def save_motion(
    path: FilePath,
    poses: ArrayLike,
    *,
    fps: float = FPS,
    gaps: Gaps | None = None,
    rotations: ArrayLike | None = None,
    body: Body | str | Path | None = None,
    units: Units | None = None,
    onto: FilePath | None = None,
    quaternion: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a `timeline` in the format of the path's suffix, and return the files' paths.

    `rotations` is (T, J, 4), as in the channel of that name. `body` is needed unless it is a
    built-in one. The other arguments work as the flags of `posetok decode` do.
    """
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise UsageError(f"the name must end in {', '.join(SUFFIXES)}, got {path}")
    try:
        places = np.asarray(poses, np.float64)
        turns = None if rotations is None else np.asarray(rotations, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"poses and rotations must be arrays of numbers: {error}") from None
    with naming_arguments():
        known = [find_body(body)] if body else BODIES.values()
    bodies = {(len(each.joints), 3): each for each in known}
    if (body := bodies.get(places.shape[1:])) is None:
        shapes = " or ".join(f"(T, {joints}, 3)" for joints, _ in bodies)
        raise DataError(f"expected poses of shape {shapes}, or their body=, got {places.shape}")
    if turns is not None and turns.shape != (shape := (*places.shape[:2], 4)):
        raise DataError(f"expected rotations of shape {shape}, got {turns.shape}")
    if not np.isfinite(places).all(axis=2).any():
        raise DataError("no frame has a pose")
    if not np.nanmax(np.abs(places)) > _FAR_METRES:
        places = places.astype(np.float32)
    with naming_arguments():
        rig = None if onto is None else Path(onto)
        to = Destination(Path(path), suffix, False, gaps, units, rig, quaternion)
        turns = None if turns is None else normalized(turns)
        motion = Motion.of(body, Decoding(fps=fps).fps, places, turns)
        with to.output(overwrite, {rig.resolve()} if rig else ()) as output:
            notes = list(to.add(output, "", motion))
    warn(path, notes)
    return list(to.paths)


def trunk_axis(poses: Array, body: Body) -> Axis:
    """The axis along which a human's trunk mostly points in (T, J, 3) poses. Others get +y."""
    trunk = np.nansum(poses[:, body.trunk[-1]] - poses[:, 0], axis=0)
    if not (body.is_human and trunk.any()):
        return "+y"
    axis = np.abs(trunk).argmax()
    return get_args(Axis)[2 * axis + (trunk[axis] < 0)]


def leftward_angle(poses: Array, body: Body) -> float:
    """From +x towards +z, to where the body's left usually lies. +y is up."""
    x, _, z = leftward(body, poses).reshape(-1, 3).sum(axis=0)
    return float(np.arctan2(z, x))


def write_gif(path: Path, motion: Motion, given: Array | None = None) -> None:
    """The seconds from the first pose on. `given` has a pose for each stored row, drawn in grey."""
    if not len(motion.seen):
        raise DataError("there is no pose to animate")
    ids = motion.frame_ids[0] + np.rint(np.arange(MAX_FRAMES) * motion.fps / FPS).astype(int)
    ids, motion = ids[ids < motion.frames], motion.only(motion.frame_ids <= ids[-1])
    sides = (_pictures(motion, ids, GIF_PIXELS, turn, given) for turn in (TURN / 2, np.pi / 2))
    image = import_extra("PIL.Image", "plot")
    first, *others = (
        image.fromarray(np.hstack(views)).quantize(64, image.Quantize.FASTOCTREE)
        for views in zip(*sides, strict=True)
    )
    # A GIF counts in hundredths of a second, so 30 fps is a pattern of 30 and 40 ms.
    durations = (10 * np.diff(np.rint(np.arange(len(ids) + 1) * 100 / FPS))).tolist()
    first.save(
        path, save_all=True, append_images=others, duration=durations if others else 30, loop=0
    )


def write_video(path: Path, motion: Motion) -> None:
    pictures = _pictures(motion, range(motion.first, motion.frames), VIDEO_PIXELS, TURN)
    command = [
        *(import_extra("imageio_ffmpeg", "plot").get_ffmpeg_exe(), "-y", "-loglevel", "error"),
        *("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*VIDEO_PIXELS)),
        *("-r", str(motion.fps), "-i", "-", "-c:v", "libx264", "-preset", "veryfast"),
        *("-threads", "2", "-pix_fmt", "yuv420p", "-movflags", "+faststart", f"file:{path}"),
    ]
    # imageio_ffmpeg's own writer ignores the exit code, and so would pass a cut-off file.
    with Popen(command, stdin=PIPE, stderr=PIPE) as ffmpeg:
        assert ffmpeg.stdin
        with suppress(BrokenPipeError):
            ffmpeg.stdin.writelines(picture.tobytes() for picture in pictures)
        said = ffmpeg.communicate()[1].decode(errors="replace").strip()[-300:]
    if ffmpeg.returncode:
        raise PosetokError(f"ffmpeg could not write the video: {said or ffmpeg.returncode}")


def _pictures(
    motion: Motion, frames: Iterable[Any], size: tuple[int, int], turn: float, given: Any = None
) -> Iterator[Any]:
    """A skeleton on a chequered floor, seen by a camera that follows it."""
    import_extra("PIL", "plot")
    from PIL import Image, ImageDraw, ImageFont
    from scipy.ndimage import gaussian_filter1d

    body, font, poses = motion.body, ImageFont.load_default(15 * ZOOM), motion.drawn().astype(float)
    scale = 1 if body.is_human else ADULT_METRES / np.median(np.ptp(poses, 1).max(1)).clip(1e-9)
    poses, colours = poses * scale, [(INK, BLUE, ORANGE)[side] for side in body.sides]
    heading = about((0, 1, 0), turn - leftward_angle(poses[:1], body))
    axes = to_matrix(multiply(heading, about((1, 0, 0), -TILT)))  # the camera's right, up and back
    targets = (poses.min(axis=1) + poses.max(axis=1)) / 2
    for rows in motion.stretches():  # The camera cuts at a gap.
        targets[rows] = gaussian_filter1d(targets[rows], FOLLOW_SECONDS * motion.fps, axis=0)
    floor, target = float(np.percentile(poses[..., 1].min(axis=1), 10)) - 0.03, targets[0]

    def pixels(points: Array) -> Array:
        """NaN for points behind the camera."""
        seen = (points - target) @ axes
        depth = DISTANCE_METRES - seen[..., 2:]
        flat = seen[..., :2] * FOCAL_PIXELS / np.where(depth > 0.1, depth, np.nan)
        return np.asarray((flat * [1, -1] + np.divide(size, 2)) * ZOOM)

    for frame in frames:
        image, row = Image.new("RGB", (size[0] * ZOOM, size[1] * ZOOM), SKY), motion.rows_at(frame)
        pen, target = ImageDraw.Draw(image), targets[row] if row >= 0 else target
        _draw_floor(pen, pixels, target * (1, 0, 1) + (0, floor, 0))
        if row >= 0:
            pose, seen = poses[row], motion.seen[row]
            shadow = np.where(seen[:, None], pose * (1, 0, 1) + (0, floor, 0), np.nan)
            _draw(pen, pixels(shadow), body, [SHADOW] * len(pose), 3 * ZOOM)
            if given is not None:
                _draw(pen, pixels(given[row] * scale), body, [GREY] * len(pose), 9 * ZOOM)
            shades = [colours[joint] if seen[joint] else FAINT for joint in range(len(pose))]
            _draw(pen, pixels(pose), body, shades, 4 * ZOOM)
        note = ", no pose" if row < 0 else "" if given is None else ", input in grey"
        pen.text((12 * ZOOM, 10 * ZOOM), f"{frame / motion.fps:.2f} s{note}", INK, font)
        yield image.reduce(ZOOM)


def _draw(pen: Any, pixels: Array, body: Body, colours: Sequence[Colour], width: int) -> None:
    """`pixels` and `colours` have an entry for each joint. NaN joints are left out."""
    is_there = np.isfinite(pixels.sum(axis=1)).tolist()
    points = [tuple(point) for point in pixels.tolist()]
    for joint, (parent, (x, y)) in enumerate(zip(body.parents, points, strict=True)):
        is_finger = body.kinds[joint] == "finger"
        stroke = max(width // 3, ZOOM) if is_finger else width
        if is_there[joint] and is_there[parent]:
            colour = FAINT if colours[parent] == FAINT else colours[joint]
            pen.line([points[parent], (x, y)], colour, stroke)
        if is_there[joint] and not is_finger:
            radius = stroke / 2 + 1.5 * ZOOM
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colours[joint])


def _draw_floor(pen: Any, pixels: Callable[[Array], Array], middle: Array) -> None:
    # The pattern repeats every two tiles, so it stays put as it is laid around the body.
    centres = (_TILES + np.round(middle / (2 * TILE_METRES)) * 2) * TILE_METRES
    centres[:, 1] = middle[1]
    strengths = 1 - np.linalg.norm(centres - middle, axis=1) / FLOOR_METRES
    colours = np.add(SKY, np.minimum(1.5 * strengths, 1)[:, None] * np.subtract(TILE, SKY))
    corners = pixels(centres[:, None] + _CORNERS * TILE_METRES).reshape(-1, 8)
    shown = (strengths > 0) & np.isfinite(corners).all(axis=1)
    for tile, colour in zip(corners[shown].tolist(), colours[shown].astype(int), strict=True):
        pen.polygon(tile, tuple(colour))
