"""Tells a wrong up axis from a person who lies, swims or stands on their hands."""

from typing import NamedTuple, get_args

import numpy as np

from posetok.body.rotations import Array, dot, norm
from posetok.errors import DataError
from posetok.pose.geometry import turned
from posetok.pose.track import Axis, Tally, Track

_SAMPLE_FRAMES = 256
_TRUNKS_IN_A_BODY = 3.2
_STEP_SECONDS = 0.1
_LONGEST_HANDSTAND_SECONDS = 2  # of a clip that shows neither the floor nor the way up
# In body lengths above the plane at 0: where a standing foot is, and the underside of a person
# who lies on the floor or on furniture.
_FLOOR, _BED = (-0.05, 0.1), (-0.05, 0.7)


class _Tilt(NamedTuple):
    axis: Axis  # along which the trunk points
    proof: str  # that this axis is up; empty if the person may be lying


def check_up(track: Track, tally: Tally) -> None:
    """Refuse a track whose up axis is plainly wrong, and count one whose axis is in doubt."""
    if not (tilt := _tilt(track)):
        return
    if tilt.proof:
        raise DataError(
            f"the up axis is declared as {track.up}, but the trunk points along {tilt.axis}, and "
            f"{tilt.proof}. Give --up {tilt.axis}; --set source.checks=false reads it as declared"
        )
    tally.counts[f"videos.doubtful_up.{tilt.axis}"] += 1


@np.errstate(all="ignore")
def _tilt(track: Track) -> _Tilt | None:
    body = track.body
    if not body.is_human or len(body.heading) < 2:
        return None
    rows = np.arange(0, len(track), len(track) // _SAMPLE_FRAMES + 1)
    hips, shoulders = (
        track.positions[rows[:, None], pair].sum(axis=1) for pair in body.heading[:2]
    )
    lengths = norm(shoulders - hips)
    if not (is_seen := np.isfinite(lengths) & (lengths > 0)).any():
        return None
    rows, trunks = rows[is_seen], ((shoulders - hips) / lengths[:, None])[is_seen]
    # The share of frames in which the trunk is within 60 degrees of each axis.
    shares = np.stack([trunks > 0.5, trunks < -0.5], axis=2).mean(axis=0).ravel()
    upright = dict(zip(get_args(Axis), shares.tolist(), strict=True))
    axis = max(upright, key=upright.__getitem__)
    if upright[track.up] >= 0.1 or upright[axis] <= 0.6:
        return None

    size = _TRUNKS_IN_A_BODY * float(np.median(lengths[is_seen])) / 2
    later = np.minimum(rows + max(round(_STEP_SECONDS * track.fps), 1), len(track) - 1)
    origin = np.array(track.facts.get("origin", (0, 0, 0)), np.float64)
    poses, next_poses = ((track.positions[at] + origin) / size for at in (rows, later))
    x, along, z = np.ptp(turned(poses[:, body.heading[0][0]], axis), axis=0)
    if track.travels and along > max(x, z, 0.5):  # head first, as in water
        return None
    lies = track.travels and _rests_within(poses, track.up, _BED)
    stands = track.travels and _rests_within(poses, axis, _FLOOR)
    walks = max(x, z) > 0.5 and _steps(next_poses - poses, body.heading[0][0], body.feet)
    if walks and (stands or not lies):
        return _Tilt(axis, "the person walks on a floor across it")
    if lies:
        return _Tilt(axis, "") if stands and not _rests_within(poses, track.up, _FLOOR) else None
    if stands:
        return _Tilt(axis, f"the feet stand on the plane {axis[1]} = 0")
    is_long = len(track) > _LONGEST_HANDSTAND_SECONDS * track.fps
    if axis[1] == track.up[1] and upright[axis] > 0.9 and is_long:
        return _Tilt(axis, "the person would be upside down throughout")
    return _Tilt(axis, "")


def _rests_within(poses: Array, up: Axis, heights: tuple[float, float]) -> bool:
    """Whether the lowest joint mostly keeps to one level between these heights."""
    lowest = np.fmin.reduce(turned(poses, up)[..., 1], axis=1)
    low, high = np.quantile(lowest, [0.1, 0.8])
    return bool(heights[0] < low and high < heights[1] and high - low < 0.15)


def _steps(moves: Array, hip: int, feet: tuple[int, ...]) -> bool:
    """Whether a foot stays behind whenever the hip moves."""
    moves = moves[norm(moves[:, hip]) > 0.02]
    ahead = dot(moves, moves[:, [hip]])
    stays = (ahead[:, feet] < ahead[:, [hip]] / 2).any(axis=1)
    return bool(2 * stays.sum() > len(moves))
