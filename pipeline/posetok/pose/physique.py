"""Test what the user declared (3D, skeleton, units, axes) against the shape of a human body.

All tests take medians or shares over a sample of frames, so a lifter's bad frames raise no alarm.
"""

from typing import NamedTuple, get_args

import numpy as np

from posetok.body.body import BODY_JOINTS, METRES_PER_UNIT, SMPL22, Axis, Units, smpl_rig
from posetok.body.mapping import JointMap, map_joints
from posetok.body.names import SKELETONS, Skeleton, plain_name, skeletons_of
from posetok.body.rotations import Array, cross, dot, is_finite, median, norm, normalized, to_rotvec
from posetok.errors import DataError
from posetok.pose.geometry import bone_lengths, turned
from posetok.pose.track import Tally, Track

# Segments that every skeleton has, and an adult's lengths in metres. Left and right alternate.
_LIMBS = (("hip", "knee"), ("knee", "ankle"), ("shoulder", "elbow"), ("elbow", "wrist"))
_SEGMENTS = [(f"{side}_{start}", f"{side}_{end}") for start, end in _LIMBS for side in "lr"]
_SEGMENTS += [("pelvis", "neck"), ("r_hip", "l_hip"), ("r_shoulder", "l_shoulder")]
_ADULT = np.array([0.43, 0.43, 0.42, 0.42, 0.29, 0.29, 0.25, 0.25, 0.50, 0.22, 0.35])
_THIGHS, _SHINS, _TRUNK, _HIPS = slice(0, 2), slice(2, 4), 8, 9
_SMPL = {name: joint for joint, name in enumerate(SMPL22.joints)}

_HUMAN_SIZES = (0.15, 4)  # times an adult: room for infants, and for a lifter's loose scale
_HUMAN_MISFIT = 0.2
# Limbs are plainly no human's beyond the first misfit, which a lifter can reach for a moment. In a
# full sample they are beyond the second, or beyond a human's if their lengths also waver this much.
_WILD_MISFIT, _LASTING_MISFIT, _WAVERING, _FULL_SAMPLE = 0.45, 0.33, 0.3, 32
_FEWEST_SEGMENTS, _FEWEST_POSES = 3, 8
_CLEAR_BEND = 0.3  # a knee's sine

_POSTURE_FRAMES = 256
_TRUNKS_IN_A_BODY = 3.2
_STEP_SECONDS = 0.1
_LONGEST_HANDSTAND_SECONDS = 2  # of a clip that shows neither the floor nor the way up
# In body lengths above the plane at 0: where a standing foot is, and the underside of a person
# who lies on the floor or on furniture.
_FLOOR, _BED = (-0.05, 0.1), (-0.05, 0.7)


class Physique(NamedTuple):
    """The segments of some poses. Those that the source never shows are NaN."""

    segments: Array  # (n, 11, 3)
    size: float  # in the data's units, where an adult in metres is 1
    misfit: float  # how far the proportions are from human, as a mean log ratio

    @classmethod
    @np.errstate(invalid="ignore", over="ignore")
    def of(cls, points: Array, joint_map: JointMap) -> "Physique | None":
        """None if it is not mapped to a standard body, or too little of it is seen."""
        if not joint_map.body.has_standard_joints:
            return None
        at = {name.replace("thorax", "neck"): j for j, name in enumerate(joint_map.body.joints)}
        ends = joint_map.positions(points)[:, [[at[name] for name in pair] for pair in _SEGMENTS]]
        segments = ends[:, :, 1].astype(np.float64) - ends[:, :, 0]
        is_seen = is_finite(normalized(segments))
        shown = is_seen.sum(axis=0) > is_seen.sum(axis=0).max(initial=0) / 2
        segments = np.where(shown[:, None], segments, np.nan)[is_seen[:, shown].all(axis=1)]
        if shown.sum() < _FEWEST_SEGMENTS or not len(segments):
            return None
        ratios = np.log(median(norm(segments)) / _ADULT)[shown]
        scale = median(ratios)
        return cls(segments, float(np.exp(scale)), float(np.abs(ratios - scale).mean()))

    def fits(self, units: Units) -> bool:
        """Whether this is the size of a person in that unit."""
        least, most = _HUMAN_SIZES
        return units == "relative" or least < self.size * METRES_PER_UNIT[units] < most

    def units(self) -> Units | None:
        """The unit that fits best."""
        fits = filter(self.fits, METRES_PER_UNIT)
        return min(fits, key=lambda u: abs(np.log(self.size * METRES_PER_UNIT[u])), default=None)

    def uprightness(self) -> dict[Axis, float]:
        return _uprightness(self.segments[:, _TRUNK])

    def wavering(self, coordinates: int = 3) -> float:
        """The mean log ratio of each limb's lengths to its usual one, the same on both sides."""
        logs = np.log(norm(self.segments[:, :8, :coordinates]) + 1e-9)
        logs = np.concatenate([logs[:, ::2], logs[:, 1::2]])
        changes = np.abs(logs - median(logs))
        return float(np.nansum(changes) / max(np.isfinite(changes).sum(), 1))


def _uprightness(trunks: Array) -> dict[Axis, float]:
    """For each axis, the share of (n, 3) trunks that point within 60 degrees of it."""
    shares = (normalized(trunks)[..., None] * (1, -1) > 0.5).mean(axis=0)
    return dict(zip(get_args(Axis), shares.ravel().tolist(), strict=True))


def _refusal(cause: str) -> DataError:
    return DataError(f"{cause}; --set source.checks=false reads it as declared")


def best_skeleton(points: Array) -> tuple[Skeleton, Physique] | None:
    """The known skeleton under which unnamed points look most like a person, if any does."""
    orders = skeletons_of(points.shape[1])
    found = {name: Physique.of(points, map_joints(SKELETONS[name])) for name in orders}
    humans = [(name, each) for name, each in found.items() if each and each.misfit < _HUMAN_MISFIT]
    return min(humans, key=lambda pair: pair[1].misfit, default=None)


def check_declarations(points: Array, joint_map: JointMap, units: Units, mirrored: bool) -> None:
    """Raise what cannot be right. `points` is (n, points, 3)."""
    if not (physique := Physique.of(points, joint_map)):
        return
    other = best_skeleton(points) if physique.misfit > _HUMAN_MISFIT else None
    other = other if other and other[1].misfit <= physique.misfit / 2 else None
    check_kind(points, joint_map, other[1] if other else physique, has_unit=units != "relative")
    if other:
        order = {"coco17": "COCO", "h36m17": "H36M"}.get(other[0], other[0])
        raise _refusal(
            f"the limbs have no human proportions as declared, but do in {order} joint order. "
            f"Give --skeleton {other[0]}"
        )
    if not physique.fits(units):
        fits, height = physique.units(), 1.75 * physique.size * METRES_PER_UNIT[units]
        spelled = {"m": "metres", "cm": "centimetres", "mm": "millimetres"}
        likely = f", so the data looks like {spelled[fits]}" if fits else ""
        raise _refusal(
            f"with units of {units} the person is about {height:.4g} m tall{likely}. "
            f"Give --units {fits or 'relative'}"
        )
    if (poses := len(physique.segments)) < _FEWEST_POSES:
        return
    most = _HUMAN_MISFIT if physique.wavering() > _WAVERING else _LASTING_MISFIT
    # Rigs of four-legged animals name their joints as people's, but have a trunk longer than a leg.
    usual, unit = median(norm(physique.segments)), normalized(physique.segments)
    is_animal = joint_map.rig and usual[_TRUNK] > (usual[_THIGHS] + usual[_SHINS]).max()
    if is_animal or physique.misfit > (most if poses >= _FULL_SAMPLE else _WILD_MISFIT):
        raise _refusal(
            "the limbs have no human proportions. Check --skeleton, and that the file holds joint "
            "positions and not rotations. If it is no person, make its body's table with "
            "`posetok body`"
        )
    bends = dot(cross(unit[:, _THIGHS], unit[:, _SHINS]), unit[:, _HIPS, None])
    bends *= -1 if mirrored else 1
    if (bends < -_CLEAR_BEND).mean() > 0.15 + 10 * (bends > _CLEAR_BEND).mean():
        raise _refusal(
            "the knees bend backwards, as they do when an axis is mirrored or left and right are "
            f"exchanged. Give --set source.mirrored={str(not mirrored).lower()}"
        )


def check_kind(points: Array, joint_map: JointMap, physique: Physique, has_unit: bool) -> None:
    """Refuse what are no places in space: a picture's landmarks, and 2D keypoints."""
    # MediaPipe's world landmarks have the hips at 0. Its others have only their depth at 0.
    is_mediapipe = "lfootindex" in map(plain_name, joint_map.names)
    may_be_a_part = has_unit and len(joint_map.weights[0]) == 2  # it has no pelvis of its own
    pelvis = joint_map.positions(points)[:, 0]
    x, y, z = pelvis[is_finite(pelvis)].T
    is_in_image = (x > 0.02) & (x < 1) & (y > 0.02) & (y < 3) & (abs(z) < 0.005)
    is_upright = physique.uprightness()["+y"] > 0.5  # a picture's y points down
    if (is_mediapipe or may_be_a_part) and not is_upright and is_in_image.sum() > 0.8 * len(x):
        raise _refusal(
            "these are MediaPipe's image-normalised landmarks: x and y are shares of the picture's "
            "width and height, not metres. Save its world landmarks (pose_world_landmarks) instead"
        )
    third = points[..., 2][np.isfinite(points[..., 2])]
    is_flat = float(median(np.nanmax(abs(physique.segments[..., 2]), 1))) < 0.002 * physique.size
    if not is_flat and third.min() >= 0 and third.max() <= 1.05:
        # True depth makes the limbs' lengths steadier than their projections; scores do not.
        # A high mean is no person on the floor with z up, and a large body is in pixels.
        least, share = (0.05, 0.75) if third.mean() > 0.65 else (0.15, 1.1)
        solid, projected = physique.wavering(), physique.wavering(2)
        is_flat = physique.size > 10 or solid > max(least, share * projected)
    if is_flat:
        raise _refusal(
            f"the third column is {'confidence, not depth' if np.ptp(third) else 'constant'}: "
            "these are 2D keypoints, and posetok needs 3D joint positions. Give it the output of "
            "the 3D step, or choose another array with --key"
        )


@np.errstate(all="ignore")
def check_up(track: Track, tally: Tally) -> None:
    """Refuse a track whose up axis is plainly wrong, and count one whose axis is in doubt.

    A person may lie, swim or stand on their hands, so the trunk alone proves nothing.
    """
    body, rows = track.body, np.arange(0, len(track), len(track) // _POSTURE_FRAMES + 1)
    if not body.is_human or len(body.heading) < 2:
        return
    hips, shoulders = track.positions[rows][:, body.heading[:2]].mean(axis=2).swapaxes(0, 1)
    is_seen = is_finite(normalized(shoulders - hips))
    rows, trunks = rows[is_seen], (shoulders - hips)[is_seen]
    upright = _uprightness(trunks) if len(rows) else {track.up: 1.0}
    axis = max(upright, key=upright.__getitem__)
    if upright[track.up] >= 0.1 or upright[axis] <= 0.6:
        return

    size, hip = _TRUNKS_IN_A_BODY * median(norm(trunks)), body.heading[0][0]
    later = np.minimum(rows + max(round(_STEP_SECONDS * track.fps), 1), len(track) - 1)
    origin = np.array(track.facts.get("origin", (0, 0, 0)), np.float64)
    poses, next_poses = ((track.positions[at] + origin) / size for at in (rows, later))

    def rests_within(up: Axis, heights: tuple[float, float]) -> bool:
        low, high = np.quantile(np.fmin.reduce(turned(poses, up)[..., 1], axis=1), [0.1, 0.8])
        return bool(track.travels and heights[0] < low and high < min(heights[1], low + 0.15))

    x, along, z = np.ptp(turned(poses[:, hip], axis), axis=0)
    if track.travels and along > max(x, z, 0.5):  # head first, as in water
        return
    # One who walks leaves a foot behind whenever the hip moves.
    moves = (next_poses - poses)[norm((next_poses - poses)[:, hip]) > 0.02]
    ahead = dot(moves, moves[:, [hip]])
    steps = (ahead[:, body.feet] < ahead[:, [hip]] / 2).any(axis=1)
    lies, stands = rests_within(track.up, _BED), rests_within(axis, _FLOOR)
    is_long = len(track) > _LONGEST_HANDSTAND_SECONDS * track.fps
    if max(x, z) > 0.5 and 2 * steps.sum() > len(moves) and (stands or not lies):
        proof = "the person walks on a floor across it"
    elif stands and not lies:
        proof = f"the feet stand on the plane {axis[1]} = 0"
    elif axis[1] == track.up[1] and upright[axis] > 0.9 and is_long and not lies:
        proof = "the person would be upside down throughout"
    else:
        if not lies or (stands and not rests_within(track.up, _FLOOR)):
            tally.counts[f"videos.doubtful_up.{axis}"] += 1
        return
    raise _refusal(
        f"the up axis is declared as {track.up}, but the trunk points along {axis}, and {proof}. "
        f"Give --up {axis}"
    )


@np.errstate(all="ignore")
def are_joint_positions(values: Array) -> bool | None:
    """Whether (n, 22, 3) numbers have a human's limbs; None if they are all empty."""
    values = values[np.isfinite(values).all(axis=(1, 2)) & values.any(axis=(1, 2))]
    if not len(values):
        return None
    limbs = [*SMPL22.limbs["l_leg"], *SMPL22.limbs["r_leg"], *range(_SMPL["l_elbow"], BODY_JOINTS)]
    lengths = bone_lengths(values[:, :BODY_JOINTS], SMPL22)[:, limbs]
    scales = lengths / np.take(smpl_rig("smpl", False).lengths, limbs)
    return bool(np.mean(scales.max(axis=1) < 2 * scales.min(axis=1)) > 0.25)


def flexion(local: Array) -> float:
    """The mean bend of knees and elbows in radians, from (n, joints, 4). Backwards is negative."""
    hinges = (("l_knee", 0, 1), ("r_knee", 0, 1), ("l_elbow", 1, -1), ("r_elbow", 1, 1))
    bends = [sign * to_rotvec(local[:, _SMPL[name]])[:, axis] for name, axis, sign in hinges]
    return float(np.nansum(bends)) / max(1, len(hinges) * len(local))


def stands_on_floor(poses: Array, axis: int) -> bool:
    """Whether most (n, joints, 3) poses have a foot near 0 on this axis, and the trunk along it."""
    heights = poses[..., axis]
    foot = np.minimum(heights[:, _SMPL["l_foot"]], heights[:, _SMPL["r_foot"]])
    trunk = heights[:, _SMPL["neck"]] - heights[:, 0]
    return bool(np.mean((np.abs(foot) < 0.25) & (trunk > 0.35)) > 0.5)
