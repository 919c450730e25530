"""Skeletons drawn over each other in a GIF, upright, from two sides."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17, Body
from posetok.decoding.animation.drawing import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    WHITE,
    ZOOM,
    draw_skeleton,
    leftward_angle,
    trunk_axis,
)
from posetok.errors import DataError, UsageError, import_extra
from posetok.pose.geometry import Floats, rotated_planes
from posetok.pose.track import Axis
from posetok.store.atomic import replacing

MAX_FRAMES = 20 * FPS
VIEW_PIXELS = 300
CAPTION_PIXELS = 28
COLOURS = (GREY, ORANGE, BLUE)
SHADES = 6
STAGE_METRES = 2  # a person who goes further is followed, or would be drawn tiny


def animate(
    path: Path,
    skeletons: Mapping[str, Floats],
    up: Axis | None = None,
    captions: Sequence[str] = (),
    body: Body = H36M17,
) -> int:
    """Draw up to three labelled (T, J, 3) motions at 30 fps; return how many frames were drawn.

    That is at most MAX_FRAMES. NaN joints are left out. A caption defaults to the frame's time,
    and `up` to the axis along which the trunk mostly points.
    """
    if Path(path).suffix.lower() != ".gif":
        raise UsageError(f"--animate writes a GIF, so its path must end in .gif, got {path}")
    import_extra("PIL", "plot")
    from PIL import Image, ImageDraw, ImageFont

    up = up or trunk_axis(next(iter(skeletons.values()))[:MAX_FRAMES], body)
    motions = np.stack(
        [rotated_planes(poses[:MAX_FRAMES], up, "+y") for poses in skeletons.values()], axis=1
    )
    if not np.isfinite(motions).any():
        raise DataError("there is no pose to animate")
    pixels = _projected(motions, body) * ZOOM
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
    blends = [(colour, WHITE) for colour in (*COLOURS, INK)] + [COLOURS[:2]]
    palette.putpalette(np.array([np.linspace(*pair, SHADES) for pair in blends], "u1").tobytes())

    images = []
    for index, frame in enumerate(pixels):
        image = blank.copy()
        pen = ImageDraw.Draw(image)
        for views, colour in zip(frame, colours, strict=False):
            for joints in views:
                width = (7 if colour == GREY else 2) * ZOOM
                draw_skeleton(pen, joints, body, [colour] * len(joints), width)
        caption = captions[index] if captions else f"{index / FPS:.1f} s"
        pen.text((image.width - 10 * ZOOM, top), caption, INK, font, anchor="ra")
        images.append(image.reduce(ZOOM).quantize(palette=palette, dither=Image.Dither.NONE))
    # A GIF counts in hundredths of a second, so 30 fps is a pattern of 30 and 40 ms.
    durations = (10 * np.diff(np.rint(np.arange(len(images) + 1) * 100 / FPS))).tolist()
    with replacing(Path(path)) as temporary:
        images[0].save(
            temporary, save_all=True, append_images=images[1:], duration=durations, loop=0
        )
    return len(images)


def _projected(motions: Floats, body: Body) -> NDArray[np.float64]:
    """(3, skeletons, T, J) to pixels (T, skeletons, 2 views, J, 2), at one scale throughout."""
    x, y, z = np.where(np.isfinite(motions), motions, np.nan).astype(np.float64)
    path = np.stack([x[:, 0, 0], z[:, 0, 0]])
    if (np.fmax.reduce(path, axis=1) - np.fmin.reduce(path, axis=1) > STAGE_METRES).any():
        x, z = np.stack([x, z]) - path[..., None, None]
    # Turn the body's usual heading towards the viewer, whatever the capture's axes were.
    angles = leftward_angle(np.stack([x, y, z], axis=-1), body) + 0.3 + np.array([0, np.pi / 2])
    views = [np.stack([x * np.cos(angle) + z * np.sin(angle), -y], axis=-1) for angle in angles]
    bounds = [(np.nanmin(p, axis=(0, 1, 2)), np.nanmax(p, axis=(0, 1, 2))) for p in views]
    scale = 0.9 * VIEW_PIXELS / (max((high - low).max() for low, high in bounds) or 1)
    placed = [
        (points - (low + high) / 2) * scale + VIEW_PIXELS * np.array([view + 0.5, 0.5])
        for view, (points, (low, high)) in enumerate(zip(views, bounds, strict=True))
    ]
    return np.stack(placed).transpose(2, 1, 0, 3, 4)
