"""PCHIP in ONNX operators."""

import numpy as np

from posetok.codec.onnx.graph import FLOAT, INT, Tensor


def interpolate(times: Tensor, values: Tensor, counts: Tensor, frames: int) -> Tensor:
    """Evaluate curves at every frame, giving (batch, curves, W, 3).

    `times` (batch, curves, W) and `values` (batch, curves, W, 3) start with each curve's knots,
    of which there are `counts` (batch, curves, 1): two or more, from frame 0 to frame W - 1.
    """
    steps = np.arange(frames)
    knots_so_far = (counts > steps).to(INT).summed_into(frames, times).op("CumSum", 2)
    last_segment = counts - 2
    segment = (knots_so_far - 1).op("Min", last_segment)

    def knot(index: Tensor) -> tuple[Tensor, Tensor]:
        index = index.op("Clip", 0, frames - 1)
        for_each_axis = index.widened(3).op("Tile", [1, 1, 1, 3])
        return times.take(index, 2).to(FLOAT).widened(3), values.take(for_each_axis, 2)

    def width_and_secant(index: Tensor) -> tuple[Tensor, Tensor]:
        # A curve's first and last segments are their own neighbours.
        index = index.op("Max", 0).op("Min", last_segment)
        (start, low), (end, high) = knot(index), knot(index + 1)
        return end - start, (high - low) / (end - start)

    before, here, after = (width_and_secant(segment + shift) for shift in (-1, 0, 1))
    is_first, is_last = segment.equals(0).widened(3), segment.equals(last_segment).widened(3)
    start = is_first.choose(_end_slope(*here, *after), _inner_slope(*before, *here))
    end = is_last.choose(_end_slope(*here, *before), _inner_slope(*here, *after))

    (width, secant), (time, value) = here, knot(segment)
    elapsed = time.op("Neg") + steps[:, None].astype(float)
    bend = (start + end - secant * 2.0) / width
    square = (secant - start) / width - bend
    return ((bend / width * elapsed + square) * elapsed + start) * elapsed + value


def _inner_slope(width_before: Tensor, before: Tensor, width: Tensor, after: Tensor) -> Tensor:
    weight_before, weight_after = width * 2.0 + width_before, width + width_before * 2.0
    product = before * after
    mean = (
        (weight_before + weight_after) * product / (weight_before * after + weight_after * before)
    )
    return (product > 0.0).choose(mean, 0.0)


def _end_slope(near_width: Tensor, near: Tensor, far_width: Tensor, far: Tensor) -> Tensor:
    slope = ((near_width * 2.0 + far_width) * near - near_width * far) / (near_width + far_width)
    # Only a turn can make the slope three times the secant, so that needs no test of its own.
    overshoots = slope.op("Abs") > near.op("Abs") * 3.0
    return (slope * near > 0.0).choose(overshoots.choose(near * 3.0, slope), 0.0)
