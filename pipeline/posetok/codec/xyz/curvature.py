"""`--method curvature`: put knots where a joint accelerates most."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.method import Fitted, Search, measure_windows, poses_of
from posetok.codec.settings import TokenSettings
from posetok.codec.xyz.knots import Knots, quantize
from posetok.pose.track import Windows


class CurvatureSearch(Search):
    def fit(self, batches: list[Windows]) -> Fitted:
        knots = curvature_knots(poses_of(batches), self.settings)
        return Fitted(
            *knots.token_ids(), knots.is_knot, lambda: measure_windows(knots.poses(), batches)
        )


def curvature_knots(poses: NDArray[np.float32], settings: TokenSettings) -> Knots:
    paths = poses.swapaxes(1, 2)  # (N, 17, W, 3)
    is_knot = np.ones(paths.shape[:3], np.bool_)
    inner_frames = poses.shape[1] - 2
    if inner_frames:
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.square(np.diff(poses, n=2, axis=1))
            curvature = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
        peak = curvature.max(axis=1).astype(np.float64)
        most = settings.most_knots - 2
        wanted = np.where(peak < settings.tau_high, min(2, most), most)
        wanted[peak < settings.tau_low] = 0
        # A stable sort ranks the later of two equal frames higher, on every CPU.
        order = np.argsort(curvature.swapaxes(1, 2), axis=2, kind="stable")
        chosen = np.arange(inner_frames) >= inner_frames - wanted[..., None]
        np.put_along_axis(is_knot[..., 1:-1], order, chosen, axis=2)
    return Knots(is_knot, quantize(paths[is_knot]))
