"""Motion to watch: a GIF of skeletons over each other, and an MP4 of one on a chequered floor."""

import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np

from posetok.body.body import ADULT_METRES, FPS, H36M17, Body
from posetok.body.kinematics import leftward
from posetok.body.rotations import Array, about, multiply, to_matrix
from posetok.decoding.motion import Motion, completed
from posetok.errors import DataError, PosetokError, UsageError, import_extra
from posetok.pose.geometry import turned
from posetok.pose.track import Axis

Colour = tuple[int, ...]

ZOOM = 2  # Pictures are drawn this many times larger and then reduced, for soft edges.
GREY, ORANGE, BLUE = (176, 184, 196), (213, 94, 0), (0, 114, 178)
INK, WHITE, FAINT = (50, 56, 66), (255, 255, 255), (222, 214, 206)

MAX_FRAMES = 20 * FPS  # of a GIF
VIEW_PIXELS, CAPTION_PIXELS = 300, 28
COLOURS, SHADES = (GREY, ORANGE, BLUE), 6
STAGE_METRES = 2  # a person who goes further is followed, or would be drawn tiny

# The video's metres are an adult's. Other bodies are scaled to that size.
WIDTH, HEIGHT = 640, 480
DISTANCE_METRES, FOCAL_PIXELS = 5.5, 850
TURN, TILT = 0.6, 0.25  # radians: from in front of the first pose, and from level
FOLLOW_SECONDS = 0.3
TILE_METRES, FLOOR_METRES = 0.5, 3.5  # the floor fades out at this distance from the body
SKY, TILE, SHADOW = (246, 247, 249), (200, 207, 217), (160, 168, 180)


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


def animate(
    path: Path,
    skeletons: Mapping[str, Array],
    up: Axis | None = None,
    captions: Sequence[str] = (),
    body: Body = H36M17,
    seen: Array | None = None,
) -> int:
    """Draw up to three labelled (T, J, 3) motions at 30 fps; return how many frames were drawn.

    That is at most MAX_FRAMES. NaN joints are left out, and those not `seen` are faint. A caption
    defaults to the frame's time, and `up` to the axis along which the trunk mostly points.
    """
    if Path(path).suffix.lower() != ".gif":
        raise UsageError("--animate writes a GIF, so its path must end in .gif")
    import_extra("PIL", "plot")
    from PIL import Image, ImageDraw, ImageFont

    motions = np.stack([poses[:MAX_FRAMES] for poses in skeletons.values()], axis=1)
    if not np.isfinite(motions).any():
        raise DataError("there is no pose to animate")
    pixels = _projected(turned(motions, up or trunk_axis(motions[:, 0], body)), body) * ZOOM
    colours = COLOURS if len(skeletons) > 1 else COLOURS[1:]
    font = ImageFont.load_default(13 * ZOOM)
    blank = Image.new("RGB", (2 * VIEW_PIXELS * ZOOM, (VIEW_PIXELS + CAPTION_PIXELS) * ZOOM), WHITE)
    pen, left, top = ImageDraw.Draw(blank), 10.0 * ZOOM, (VIEW_PIXELS + 6) * ZOOM
    for label, colour in zip(skeletons, colours, strict=False):
        pen.rectangle((left, top + 5 * ZOOM, left + 14 * ZOOM, top + 10 * ZOOM), colour)
        pen.text((left + 19 * ZOOM, top), label, INK, font)
        left += font.getlength(label) + 34 * ZOOM
    # One palette for all frames keeps the colours from flickering.
    palette = Image.new("P", (1, 1))
    blends = [(colour, WHITE) for colour in (*COLOURS, INK, FAINT)] + [COLOURS[:2]]
    palette.putpalette(np.array([np.linspace(*pair, SHADES) for pair in blends], "u1").tobytes())

    images, seen = [], np.ones(motions.shape[:3:2], bool) if seen is None else seen
    for index, frame in enumerate(pixels):
        image = blank.copy()
        pen = ImageDraw.Draw(image)
        for views, colour in zip(frame, colours, strict=False):
            shades = [colour if is_seen else FAINT for is_seen in seen[index]]
            for joints in views:
                _draw(pen, joints, body, shades, (7 if colour == GREY else 2) * ZOOM)
        caption = captions[index] if captions else f"{index / FPS:.1f} s"
        pen.text((image.width - 10 * ZOOM, top), caption, INK, font, anchor="ra")
        images.append(image.reduce(ZOOM).quantize(palette=palette, dither=Image.Dither.NONE))
    # A GIF counts in hundredths of a second, so 30 fps is a pattern of 30 and 40 ms.
    durations = (10 * np.diff(np.rint(np.arange(len(images) + 1) * 100 / FPS))).tolist()
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations, loop=0)
    return len(images)


def _projected(motions: Array, body: Body) -> Array:
    """(T, skeletons, J, 3) to pixels (T, skeletons, 2 views, J, 2), at one scale throughout."""
    motions = np.where(np.isfinite(motions), motions, np.nan).astype(np.float64)
    centres = np.ma.masked_invalid(motions[:, :1, :, :]).mean(axis=2, keepdims=True) * (1, 0, 1)
    if centres.ptp(axis=0).max() > STAGE_METRES * body.size:
        root = motions[:, :1, :1] * (1, 0, 1)
        motions -= np.where(np.isnan(root), centres.filled(0), root)
    # Turn the body's usual heading towards the viewer, whatever the capture's axes were.
    angles = leftward_angle(motions, body) + 0.3 + np.array([0, np.pi / 2])
    x, y, z = np.moveaxis(motions, -1, 0)
    views = [np.stack([x * np.cos(angle) + z * np.sin(angle), -y], axis=-1) for angle in angles]
    bounds = [(np.nanmin(p, axis=(0, 1, 2)), np.nanmax(p, axis=(0, 1, 2))) for p in views]
    scale = 0.9 * VIEW_PIXELS / (max((high - low).max() for low, high in bounds) or 1)
    placed = [
        (points - (low + high) / 2) * scale + VIEW_PIXELS * np.array([view + 0.5, 0.5])
        for view, (points, (low, high)) in enumerate(zip(views, bounds, strict=True))
    ]
    return np.stack(placed, axis=2)


def _drawn(motion: Motion) -> Array:
    return motion.places if motion.seen.all() else completed(motion)[0]


def write_gif(path: Path, motion: Motion) -> None:
    """From the first pose on, since it holds only the opening seconds."""
    ids = motion.frame_ids[0] + np.rint(np.arange(MAX_FRAMES) * motion.fps / FPS).astype(int)
    ids = ids[ids < motion.frames]
    motion = motion.only(motion.frame_ids <= ids[-1])
    rows, captions = motion.rows_at(ids), [f"{seconds:.1f} s" for seconds in ids / motion.fps]
    poses = np.where(rows[:, None, None] < 0, np.nan, _drawn(motion)[rows])
    animate(path, {"decoded": poses}, "+y", captions, motion.body, motion.seen[rows])


def write_video(path: Path, motion: Motion) -> None:
    import_extra("PIL", "plot")
    command = [
        *(import_extra("imageio_ffmpeg", "plot").get_ffmpeg_exe(), "-y", "-loglevel", "error"),
        *("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{WIDTH}x{HEIGHT}"),
        *("-r", str(motion.fps), "-i", "-", "-c:v", "libx264", "-preset", "veryfast"),
        *("-threads", "2", "-pix_fmt", "yuv420p", "-movflags", "+faststart", f"file:{path}"),
    ]
    # imageio_ffmpeg's own writer ignores the exit code, and so would pass a cut-off file.
    with tempfile.TemporaryFile() as log:
        with (
            suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as ffmpeg,
        ):
            assert ffmpeg.stdin
            ffmpeg.stdin.writelines(_pictures(motion))
        if ffmpeg.returncode:
            log.seek(0)
            said = log.read().decode(errors="replace").strip()[-300:]
            raise PosetokError(f"ffmpeg could not write the video: {said or ffmpeg.returncode}")


@dataclass(frozen=True)
class _Camera:
    axes: Array  # (3, 3): its right, its up and its back
    target: Array

    def pixels(self, points: Array) -> Array:
        """NaN for points behind it."""
        seen = (points - self.target) @ self.axes
        depth = DISTANCE_METRES - seen[..., 2:]
        flat = seen[..., :2] * FOCAL_PIXELS / np.where(depth > 0.1, depth, np.nan)
        return np.asarray((flat * [1, -1] + [WIDTH / 2, HEIGHT / 2]) * ZOOM)


def _pictures(motion: Motion) -> Iterator[bytes]:
    from PIL import Image, ImageDraw, ImageFont
    from scipy.ndimage import gaussian_filter1d

    body, font, poses = motion.body, ImageFont.load_default(15 * ZOOM), _drawn(motion)
    if not body.is_human:
        poses = poses * (ADULT_METRES / np.median(np.ptp(poses, axis=1).max(axis=1)).clip(1e-9))
    colours = [(INK, BLUE, ORANGE)[side] for side in body.sides]
    heading = about((0, 1, 0), TURN - leftward_angle(poses[:1], body))
    axes = to_matrix(multiply(heading, about((1, 0, 0), -TILT)))
    targets = (poses.min(axis=1) + poses.max(axis=1)).astype(float) / 2
    for rows in motion.stretches():  # The camera cuts at a gap.
        targets[rows] = gaussian_filter1d(targets[rows], FOLLOW_SECONDS * motion.fps, axis=0)
    floor = float(np.percentile(poses[..., 1].min(axis=1), 10)) - 0.03
    camera = _Camera(axes, targets[0])
    for ids in motion.blocks():
        for frame, row in zip(ids.tolist(), motion.rows_at(ids).tolist(), strict=True):
            image = Image.new("RGB", (WIDTH * ZOOM, HEIGHT * ZOOM), SKY)
            pen = ImageDraw.Draw(image)
            camera = _Camera(axes, targets[row]) if row >= 0 else camera
            _draw_floor(pen, camera, floor)
            if row >= 0:
                pose, seen = poses[row].astype(float), motion.seen[row]
                shadow = np.where(seen[:, None], pose * [1, 0, 1] + [0, floor, 0], np.nan)
                _draw(pen, camera.pixels(shadow), body, [SHADOW] * len(pose), 3 * ZOOM)
                shades = [colours[joint] if seen[joint] else FAINT for joint in range(len(pose))]
                _draw(pen, camera.pixels(pose), body, shades, 4 * ZOOM)
            caption = f"{frame / motion.fps:.2f} s" + (", no pose" if row < 0 else "")
            pen.text((12 * ZOOM, 10 * ZOOM), caption, INK, font)
            yield image.reduce(ZOOM).tobytes()


_REACH = range(-int(FLOOR_METRES / TILE_METRES) - 1, int(FLOOR_METRES / TILE_METRES) + 2)
_TILES = np.array([(x, 0, z) for x, z in product(_REACH, _REACH) if (x + z) % 2], float)
_CORNERS = np.array([(-1, 0, -1), (1, 0, -1), (1, 0, 1), (-1, 0, 1)]) / 2


def _draw_floor(pen: Any, camera: _Camera, height: float) -> None:
    # The pattern repeats every two tiles, so it stays put as it is laid around the body.
    nearest = np.round(camera.target / (2 * TILE_METRES)) * 2
    centres = (_TILES + nearest) * TILE_METRES
    centres[:, 1] = height
    strengths = 1 - np.linalg.norm((centres - camera.target)[:, ::2], axis=1) / FLOOR_METRES
    colours = np.add(SKY, np.minimum(1.5 * strengths, 1)[:, None] * np.subtract(TILE, SKY))
    corners = camera.pixels(centres[:, None] + _CORNERS * TILE_METRES).reshape(-1, 8)
    shown = (strengths > 0) & np.isfinite(corners).all(axis=1)
    for tile, colour in zip(corners[shown].tolist(), colours[shown].astype(int), strict=True):
        pen.polygon(tile, tuple(colour))
