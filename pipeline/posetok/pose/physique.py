"""Test what the user declared (3D, skeleton, units, axes) against the shape of a human body.

All tests take medians over a sample of frames, so a lifter's bad frames raise no alarm.
"""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from posetok.body.mapping import JointMap, map_joints
from posetok.body.names import SKELETONS, Skeleton, plain_name, skeletons_of
from posetok.body.rig import METRES_PER_UNIT, Axis, Units
from posetok.body.rotations import Array, cross, dot, norm
from posetok.errors import DataError
from posetok.pose.geometry import turned
from posetok.pose.track import Tally, Track

# Segments that every skeleton has, with an adult's lengths in metres. Left and right alternate.
_LIMBS = (("hip", "knee", 0.43), ("knee", "ankle", 0.42), ("shoulder", "elbow", 0.29))
_SEGMENTS = (
    *(
        (f"{side}_{start}", f"{side}_{end}", length)
        for start, end, length in (*_LIMBS, ("elbow", "wrist", 0.25))
        for side in "lr"
    ),
    ("pelvis", "trunk_top", 0.50),
    ("r_hip", "l_hip", 0.22),
    ("r_shoulder", "l_shoulder", 0.35),
)
_ADULT = np.array([length for *_, length in _SEGMENTS])
_THIGHS, _SHINS, _TRUNK, _HIPS = slice(0, 2), slice(2, 4), 8, 9

_HUMAN_SIZES = (0.15, 4)  # times an adult: room for infants, and for a lifter's loose scale
_HUMAN_MISFIT = 0.2
# Limbs are plainly no human's beyond the first misfit, which a lifter can reach for a moment. In a
# full sample they are beyond the second, or beyond a human's if their lengths also waver this much.
_WILD_MISFIT, _LASTING_MISFIT, _WAVERING, _FULL_SAMPLE = 0.45, 0.33, 0.3, 32
_FEWEST_SEGMENTS, _FEWEST_POSES = 3, 8
_CLEAR_BEND = 0.3  # a knee's sine
_SKIP = "; --set source.checks=false reads it as declared"


@dataclass(frozen=True)
class Physique:
    """The segments of some poses. Those that the source never shows are NaN."""

    segments: NDArray[np.float64]  # (n, 11, 3)
    lengths: NDArray[np.float64]  # (n, 11)
    size: float  # in the data's units, where an adult in metres is 1
    misfit: float  # how far the proportions are from human, as a mean log ratio

    @classmethod
    def of(cls, points: NDArray, joint_map: JointMap) -> "Physique | None":
        """None if it is not mapped to a standard body, or too little of it is seen."""
        if not joint_map.body.has_standard_joints:
            return None
        at = {joint: index for index, joint in enumerate(joint_map.body.joints)}
        at["trunk_top"] = at["neck" if "neck" in at else "thorax"]
        starts, ends = [at[a] for a, _, _ in _SEGMENTS], [at[b] for _, b, _ in _SEGMENTS]
        with np.errstate(invalid="ignore", over="ignore"):
            joints = joint_map.positions(points).astype(np.float64)
            segments = joints[:, ends] - joints[:, starts]
            lengths = norm(segments)
        is_seen = np.isfinite(lengths) & (lengths > 0)
        shown = is_seen.sum(axis=0) > is_seen.sum(axis=0).max(initial=0) / 2
        whole = is_seen[:, shown].all(axis=1)
        if shown.sum() < _FEWEST_SEGMENTS or not whole.any():
            return None
        segments[:, ~shown], lengths[:, ~shown] = np.nan, np.nan
        ratios = np.log(_median(lengths[whole]) / _ADULT)[shown]
        scale = _median(ratios)
        misfit = float(np.abs(ratios - scale).mean())
        return cls(segments[whole], lengths[whole], float(np.exp(scale)), misfit)

    def fits(self, units: Units) -> bool:
        """Whether this is the size of a person in that unit."""
        return (
            units == "relative"
            or _HUMAN_SIZES[0] < self.size * METRES_PER_UNIT[units] < _HUMAN_SIZES[1]
        )

    def units(self) -> Units | None:
        """The unit that fits best."""
        fits = filter(self.fits, METRES_PER_UNIT)
        return min(fits, key=lambda u: abs(np.log(self.size * METRES_PER_UNIT[u])), default=None)

    def uprightness(self) -> dict[Axis, float]:
        """For each axis, the share of poses whose trunk points within 60 degrees of it."""
        trunk = self.segments[:, _TRUNK] / self.lengths[:, _TRUNK, None]
        shares = np.concatenate([(trunk > 0.5).mean(axis=0), (trunk < -0.5).mean(axis=0)])
        return dict(zip(("+x", "+y", "+z", "-x", "-y", "-z"), shares.tolist(), strict=True))

    def knee_bends(self) -> NDArray[np.float64]:
        """The sines of the knees' bends: positive as knees do bend, negative in a mirror."""
        unit = self.segments / self.lengths[..., None]
        return dot(cross(unit[:, _THIGHS], unit[:, _SHINS]), unit[:, _HIPS, None]).ravel()

    def wavering(self) -> float:
        return _unsteadiness(self.lengths[:, :8].reshape(-1, 4, 2))


def best_skeleton(points: NDArray) -> tuple[Skeleton, Physique] | None:
    """The known skeleton under which unnamed points look most like a person, if any does."""
    physiques = [
        (skeleton, physique)
        for skeleton in skeletons_of(points.shape[1])
        if (physique := Physique.of(points, map_joints(SKELETONS[skeleton])))
    ]
    best = min(physiques, key=lambda pair: pair[1].misfit, default=None)
    return best if best and best[1].misfit < _HUMAN_MISFIT else None


def check_declarations(points: NDArray, joint_map: JointMap, units: Units, mirrored: bool) -> None:
    """Raise what cannot be right. `points` is (n, points, 3)."""
    physique = Physique.of(points, joint_map)
    if physique is None:
        return
    check_not_in_image(points, joint_map, physique, has_unit=units != "relative")
    other = best_skeleton(points) if physique.misfit > _HUMAN_MISFIT else None
    if other and other[1].misfit > physique.misfit / 2:
        other = None
    check_three_dimensional(points, other[1] if other else physique)
    if other:
        order = {"coco17": "COCO", "h36m17": "H36M"}.get(other[0], other[0])
        raise DataError(
            f"the limbs have no human proportions as declared, but do in {order} joint order. "
            f"Give --skeleton {other[0]}{_SKIP}"
        )
    if not physique.fits(units):
        fits, height = physique.units(), 1.75 * physique.size * METRES_PER_UNIT[units]
        spelled = {"m": "metres", "cm": "centimetres", "mm": "millimetres"}
        raise DataError(
            f"with units of {units} the person is about {height:.4g} m "
            + (f"tall, so the data looks like {spelled[fits]}. " if fits else "tall. ")
            + f"Give --units {fits or 'relative'}{_SKIP}"
        )
    most = _HUMAN_MISFIT if physique.wavering() > _WAVERING else _LASTING_MISFIT
    poses, usual = len(physique.lengths), _median(physique.lengths)
    if poses < _FEWEST_POSES:
        return
    is_unlike = physique.misfit > (most if poses >= _FULL_SAMPLE else _WILD_MISFIT)
    # Rigs of four-legged animals name their joints as people's, but have a trunk longer than a leg.
    is_unlike |= bool(joint_map.rig) and usual[_TRUNK] > (usual[_THIGHS] + usual[_SHINS]).max()
    if is_unlike:
        raise DataError(
            "the limbs have no human proportions. Check --skeleton, and that the file holds joint "
            "positions and not rotations. For a creature that is no person, give --body a table "
            f"from `posetok body`{_SKIP}"
        )
    bends = physique.knee_bends() * (-1 if mirrored else 1)
    if (bends < -_CLEAR_BEND).mean() > 0.15 + 10 * (bends > _CLEAR_BEND).mean():
        raise DataError(
            "the knees bend backwards, as they do when an axis is mirrored or left and right are "
            f"exchanged. Give --set source.mirrored={str(not mirrored).lower()}{_SKIP}"
        )


def check_not_in_image(
    points: NDArray, joint_map: JointMap, physique: Physique, has_unit: bool
) -> None:
    """MediaPipe's world landmarks have the hips at 0. Its others have only their depth at 0."""
    is_mediapipe = "lfootindex" in map(plain_name, joint_map.names)
    may_be_a_part = has_unit and len(joint_map.weights[0]) == 2  # it has no pelvis of its own
    if not (is_mediapipe or may_be_a_part) or physique.uprightness()["+y"] > 0.5:
        return  # a picture's y points down
    pelvis = joint_map.positions(points)[:, 0]
    x, y, z = pelvis[np.isfinite(pelvis).all(axis=1)].T
    if ((x > 0.02) & (x < 1) & (y > 0.02) & (y < 3) & (abs(z) < 0.005)).mean() > 0.8:
        raise DataError(
            "these are MediaPipe's image-normalised landmarks: x and y are shares of the "
            "picture's width and height, not metres. Save its world landmarks "
            f"(pose_world_landmarks) instead{_SKIP}"
        )


def check_three_dimensional(points: NDArray, physique: Physique) -> None:
    third = points[..., 2][np.isfinite(points[..., 2])]
    flat = _median(np.nanmax(np.abs(physique.segments[..., 2]), axis=1)) < 0.002 * physique.size
    if flat or (third.min() >= 0 and third.max() <= 1.05 and _like_scores(third, physique)):
        constant = third.min() == third.max()
        raise DataError(
            f"the third column is {'constant' if constant else 'confidence, not depth'}: these "
            "are 2D keypoints, and posetok needs 3D joint positions. Give it the output of the "
            f"3D step, or choose another array with --key{_SKIP}"
        )


def _like_scores(third: NDArray, physique: Physique) -> bool:
    """True depth makes the limbs' lengths steadier than their projections; scores do not."""
    if physique.size > 10:  # pixels
        return True
    limbs = physique.segments[:, :8].reshape(len(physique.segments), 4, 2, 3)
    solid, projected = (_unsteadiness(np.linalg.norm(limbs[..., :n], axis=3)) for n in (3, 2))
    if third.mean() > 0.65:  # too high for someone on the floor, with z up
        return solid > max(0.05, 0.75 * projected)
    return solid > max(0.15, 1.1 * projected)


def _unsteadiness(lengths: NDArray) -> float:
    """The mean log ratio of (n, limb, side) lengths to each limb's usual one."""
    logs = np.log(lengths.transpose(0, 2, 1).reshape(-1, lengths.shape[1]) + 1e-9)
    changes = np.abs(logs - _median(logs))
    return float(np.nansum(changes) / max(np.isfinite(changes).sum(), 1))


def _median(values: NDArray) -> NDArray:
    # np.median's fixed cost would be most of the time spent on a small file.
    return np.sort(values, axis=0)[len(values) // 2]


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
