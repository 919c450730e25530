"""Motion to watch: a skeleton on a chequered floor, as an MP4 or from two sides as a GIF."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, get_args

import numpy as np

from posetok.body.body import ADULT_METRES, FPS, Body
from posetok.body.kinematics import leftward
from posetok.body.rotations import Array, about, multiply, to_matrix
from posetok.decoding.timeline import Motion
from posetok.errors import DataError, PosetokError, import_extra
from posetok.pose.track import Axis

Colour = tuple[int, ...]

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
    """Those of a camera that follows the body."""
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
