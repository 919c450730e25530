"""An MP4 of a skeleton on a chequered floor, seen by a camera that travels with it."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from posetok.decoding.animation import drawing
from posetok.decoding.animation.drawing import BLUE, INK, ORANGE, ZOOM, draw_skeleton
from posetok.decoding.animation.motion import Motion
from posetok.errors import PosetokError, import_extra

Array = NDArray[np.float64]

WIDTH, HEIGHT = 640, 480
DISTANCE_METRES, FOCAL_PIXELS = 5.5, 850
TURN, TILT = 0.6, 0.25  # radians: from in front of the person's first pose, and from level
FOLLOW_SECONDS = 0.3
TILE_METRES, FLOOR_METRES = 0.5, 3.5  # the floor fades out at this distance from the person
SKY, TILE, SHADOW = (246, 247, 249), (200, 207, 217), (160, 168, 180)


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
        return (flat * [1, -1] + [WIDTH / 2, HEIGHT / 2]) * ZOOM


def _pictures(motion: Motion) -> Iterator[bytes]:
    from PIL import Image, ImageDraw, ImageFont

    body, font = motion.body, ImageFont.load_default(15 * ZOOM)
    colours = [{"l_": BLUE, "r_": ORANGE}.get(joint[:2], INK) for joint in body.joints]
    heading = drawing.leftward_angle(motion.poses[:1], body)
    axes = Rotation.from_euler("YX", [TURN - heading, -TILT]).as_matrix()
    targets = _targets(motion)
    floor = float(np.percentile(np.nanmin(motion.poses[..., 1], axis=1), 10)) - 0.03
    camera = _Camera(axes, targets[0])
    for ids in motion.blocks():
        for frame, row in zip(ids.tolist(), motion.rows_at(ids).tolist(), strict=True):
            image = Image.new("RGB", (WIDTH * ZOOM, HEIGHT * ZOOM), SKY)
            pen = ImageDraw.Draw(image)
            camera = _Camera(axes, targets[row]) if row >= 0 else camera
            _draw_floor(pen, camera, floor)
            if row >= 0:
                pose = motion.poses[row].astype(float)
                shadow = camera.pixels(pose * [1, 0, 1] + [0, floor, 0])
                draw_skeleton(pen, shadow, body, [SHADOW] * len(pose), 3 * ZOOM)
                draw_skeleton(pen, camera.pixels(pose), body, colours, 4 * ZOOM)
            caption = f"{frame / motion.fps:.2f} s" + (", no pose" if row < 0 else "")
            pen.text((12 * ZOOM, 10 * ZOOM), caption, INK, font)
            yield image.reduce(ZOOM).tobytes()


def _targets(motion: Motion) -> Array:
    """Where the camera looks in each stored frame. It cuts at a gap."""
    centres = np.nanmean(motion.poses, axis=1, dtype=float)
    for rows in motion.stretches():
        centres[rows] = gaussian_filter1d(centres[rows], FOLLOW_SECONDS * motion.fps, axis=0)
    return centres - [0, 0.15, 0]  # Most joints are in the upper body.


_REACH = range(-int(FLOOR_METRES / TILE_METRES) - 1, int(FLOOR_METRES / TILE_METRES) + 2)
_TILES = np.array([(x, 0, z) for x, z in product(_REACH, _REACH) if (x + z) % 2], float)
_CORNERS = np.array([(-1, 0, -1), (1, 0, -1), (1, 0, 1), (-1, 0, 1)]) / 2


def _draw_floor(pen: Any, camera: _Camera, height: float) -> None:
    # The pattern repeats every two tiles, so it stays put as it is laid around the person.
    nearest = np.round(camera.target / (2 * TILE_METRES)) * 2
    centres = (_TILES + nearest) * TILE_METRES
    centres[:, 1] = height
    strengths = 1 - np.linalg.norm((centres - camera.target)[:, ::2], axis=1) / FLOOR_METRES
    colours = np.add(SKY, np.minimum(1.5 * strengths, 1)[:, None] * np.subtract(TILE, SKY))
    corners = camera.pixels(centres[:, None] + _CORNERS * TILE_METRES).reshape(-1, 8)
    shown = (strengths > 0) & np.isfinite(corners).all(axis=1)
    for tile, colour in zip(corners[shown].tolist(), colours[shown].astype(int), strict=True):
        pen.polygon(tile, tuple(colour))
