"""`--method curvature`: put knots where a joint accelerates most."""

import numpy as np
from numpy.typing import NDArray

from posetok.codec.method import Fitted, Search, measure_windows, poses_of
from posetok.codec.settings import TokenSettings
from posetok.codec.xyz.kernel_curvature import choose_knots
from posetok.codec.xyz.knots import Knots, quantize
from posetok.pose.track import Windows


class CurvatureSearch(Search):
    def fit(self, batches: list[Windows]) -> Fitted:
        knots = curvature_knots(poses_of(batches), self.settings)
        return Fitted(
            *knots.token_ids(), knots.is_knot, lambda: measure_windows(knots.poses(), batches)
        )


def curvature_knots(poses: NDArray[np.float32], settings: TokenSettings) -> Knots:
    count, frames, joints, _ = poses.shape
    is_knot = np.zeros((count, joints, frames), np.bool_)
    samples, scratch = np.empty((is_knot.size, 3), np.float32), np.empty(frames, np.float32)
    limits = float(settings.tau_low), float(settings.tau_high), settings.most_knots - 2
    choose_knots(np.ascontiguousarray(poses), *limits, scratch, is_knot, samples)
    return Knots(is_knot, quantize(samples[: np.count_nonzero(is_knot)]))
