"""Keeps a pose a pose of its body: axes, bones' lengths, unseen joints that carry others, hinges.

Poses are (n, J, 3), and fastest in Fortran order, where numpy's inner loops run along time. Each
frame is treated by itself, so no result depends on how frames are split into blocks. As in
body/rotations.py, every CPU gives the same bits.
"""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from posetok.body import rotations as quat
from posetok.body.body import Axis, Body
from posetok.body.kinematics import hand_rotation, hinge_values, leftward, rigid_rotation
from posetok.body.rotations import Array, X, Y, cross, dot, is_finite, median, norm, normalized

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

# A root that was fixed, and then saved with few digits or averaged from two hips, moves less.
_STILL_METRES = 0.001
_FEWEST_TRUNK_JOINTS = 3
_SWEEPS = 6  # one is exact for a lone elbow; the others are for chains and forks
_ROUNDING_RADIANS = 1e-3


def turned(points: Array, up: Axis, new_up: Axis = "+y", order: Literal["C", "F"] = "C") -> Array:
    """A copy of (..., 3) points with `up` turned to `new_up`. It is exact, and never mirrors."""
    result = np.empty(points.shape, points.dtype, order)
    for at, (axis, sign) in enumerate(_turn(up, new_up)[1]):
        np.multiply(points[..., axis], sign, out=result[..., at])
    return result


def turned_rotations(rotations: Floats, up: Axis, new_up: Axis = "+y") -> Floats:
    """The rotations that go with `turned` points. Their rest pose stays as it is."""
    rotations = rotations if up == new_up else quat.multiply(_turn(up, new_up)[0], rotations)
    return rotations.astype(np.float32, "C")


@cache
def _turn(up: Axis, new_up: Axis) -> tuple[Array, list[tuple[int, int]]]:
    """As a quaternion, and as each new coordinate's old one and sign."""
    turn = quat.multiply(quat.inverse(quat.UP_TO_Y[new_up]), quat.UP_TO_Y[up])
    return turn, [(int(abs(row).argmax()), int(row.sum())) for row in np.rint(quat.to_matrix(turn))]


def bone_lengths(poses: Array, body: Body) -> Floats:
    """(..., J), by the joint at each bone's end. The root's is 0."""
    return norm(poses - poses[..., body.parents, :])


def body_sizes(lengths: Floats, usual: Floats, body: Body) -> Floats:
    """For each row of (n, J) lengths, how many times `usual` they are; NaN if no bone shows it."""
    telling = body.is_rigid & ~body.is_finger
    return median((lengths[:, telling] / usual[telling]).T, lower=True)


@np.errstate(all="ignore")
def with_bones(poses: Floats, body: Body, lengths: Floats | None = None) -> Floats:
    """With the body's own lengths, or these. Joints beyond a NaN become NaN, and slides stay."""
    bones = poses - poses[:, body.parents]
    stretches = (np.array(body.lengths, np.float32) if lengths is None else lengths) / norm(bones)
    stretches[:, ~body.is_rigid] = body.is_slide[~body.is_rigid]
    bones *= stretches[..., None]
    bones[:, 0] = poses[:, 0]
    for joint, parent in list(enumerate(body.parents))[1:]:
        bones[:, joint] += bones[:, parent]
    return bones


@np.errstate(all="ignore")
def travel_scale(poses: Floats, body: Body) -> np.float32:
    """The canonical legs' length over those of poses in metres. Without legs, all bones decide.

    A path that is multiplied by it fits the canonical steps.
    """
    lengths = median(bone_lengths(poses, body), lower=True)
    if (legs := sum(lengths[body.leg_joints])) > 0:
        return np.float32(np.float32(len(body.legs) * body.leg_length) / legs)
    size = body_sizes(lengths[None], np.array(body.lengths, np.float32), body)[0]
    return np.float32(1 / size if size > 0 else 1)


def moves(path: Floats, body: Body) -> bool:
    """Whether a joint's (n, 3) places, in metres, differ. NaN is passed over."""
    path = path[np.isfinite(path[:, 0])]
    return bool(len(path)) and bool(np.ptp(path, axis=0).max() > _STILL_METRES * body.size)


def with_carriers(is_seen: Flags, body: Body) -> Flags:
    """(..., J) the seen joints, and all that they hang from."""
    is_needed = is_seen.copy()
    for joint in range(len(body.joints) - 1, 0, -1):
        is_needed[..., body.parents[joint]] |= is_needed[..., joint]
    return is_needed


@np.errstate(all="ignore")
def bridge(poses: Floats, body: Body, usual: Floats) -> Flags:
    """Place the unseen joints that carry seen ones, and blank the frames that lack a trunk.

    It changes the poses, which are +y up, and returns which joints it placed. They get bones of
    the `usual` lengths, scaled to each frame's size, wherever those can reach.
    """
    is_seen = is_finite(poses)
    if is_seen.all():
        return np.zeros_like(is_seen)
    has_trunk = is_seen[:, body.trunk_joints].sum(axis=1) >= _FEWEST_TRUNK_JOINTS
    for enough in body.heading if body.is_human else (*body.heading, (0,)):
        has_trunk |= is_seen[:, enough].all(axis=1)
    is_seen &= has_trunk[:, None]
    np.copyto(poses, np.nan, where=~is_seen[..., None])
    is_bridged = with_carriers(is_seen, body) & ~is_seen
    if len(rows := np.flatnonzero(is_bridged.any(axis=1))):
        sizes = body_sizes(bone_lengths(poses[rows], body), usual, body)
        lengths = np.where(sizes > 0, sizes, 1)[:, None] * usual.astype(np.float64)
        poses[rows] = _placed(poses[rows].astype(np.float64), is_bridged[rows], lengths, body)
    return np.asarray(is_bridged)


def _placed(poses: Array, is_bridged: Flags, lengths: Array, body: Body) -> Array:
    # First where its neighbours would have each joint, if its bones pointed as usual.
    left = normalized(leftward(body, poses) * (1, 0, 1))
    left = np.where(np.isnan(left), X, left)[:, None]
    x, y, z = normalized(np.array(body.usual, np.float64)).T[..., None]
    bones = (x * left + y * Y + z * cross(left, Y)) * lengths[..., None]
    joints = np.flatnonzero(is_bridged.any(axis=0)).tolist()
    for joint in reversed(joints):
        guess = _mean(poses[:, body.children[joint]] - bones[:, body.children[joint]])
        np.copyto(poses[:, joint], guess, where=is_bridged[:, joint, None])
    for joint in filter(None, joints):
        guess = (poses[:, joint] + poses[:, body.parents[joint]] + bones[:, joint]) / 2
        np.copyto(poses[:, joint], guess, where=is_bridged[:, joint, None])
    # Then each is moved as little as it takes to give its bones their lengths.
    for joint in joints[::-1] * _SWEEPS:
        rows, children = np.flatnonzero(is_bridged[:, joint])[:, None], body.children[joint]
        at, ends = poses[rows, joint], poses[rows, (body.parents[joint], *children)[not joint :]]
        reaches = lengths[rows, (joint, *children)[not joint :]]
        moved = _mean(ends + normalized(at - ends) * reaches[..., None])
        is_placed = np.isfinite(ends[..., 0])
        is_link = is_placed.sum(axis=1) == 2
        two = is_placed & is_link[:, None]
        moved[is_link] = _between(at[is_link, 0], ends[two], reaches[two])
        poses[rows[:, 0], joint] = np.where(np.isnan(moved), at[:, 0], moved)
    return poses


def _between(at: Array, ends: Array, reaches: Array) -> Array:
    """The nearest place that is these distances from each two ends; on their line if none is."""
    start, near, far = ends[::2], reaches[::2], reaches[1::2]
    span, line = norm(ends[1::2] - start), normalized(ends[1::2] - start)
    along = np.clip((span * span + near * near - far * far) / (2 * span), -near, near)
    along = np.where(span > near + far, span * near / (near + far), along)
    aside = np.nan_to_num(normalized(at - start - line * dot(at - start, line)[:, None]))
    radius = np.sqrt(np.maximum(near * near - along * along, 0))
    return np.asarray(start + line * along[:, None] + aside * radius[:, None])


def _mean(points: Array) -> Array:
    """Of those among (n, k, 3) that are not NaN, summed in a fixed order."""
    total = sum(np.nan_to_num(points).swapaxes(0, 1))
    return np.asarray(total / np.isfinite(points).sum(axis=1))


def with_rigid_palms(poses: Floats, body: Body) -> Floats:
    """Canonical poses, with each finger moved to its knuckle's place on the palm."""
    moved = poses.copy()
    for wrist, fingers in body.hands:
        turn = hand_rotation(body, wrist, poses)
        for finger in fingers:
            knuckle = poses[:, wrist] + quat.rotate(turn, body.offsets[finger[0]])
            moved[:, finger] += np.nan_to_num(knuckle - poses[:, finger[0]])[:, None]
    return moved


@np.errstate(all="ignore")
def conformed(
    poses: Floats, rotations: Floats, is_seen: Flags, body: Body
) -> tuple[Floats, Floats, int]:
    """Canonical poses and their rotations, made to agree, and how many angles were clipped.

    Interpolation bends a hinge a little off its axis, and a bone a little off its rotation. So a
    hinge is put back, a lone bone aims its joint, and the rotations then place the joints.
    """
    places, world = poses.astype(np.float64, "F"), rotations.astype(np.float64, "F")
    bones = places - places[:, body.parents]
    seen_bones = np.where((is_seen & is_seen[:, body.parents])[..., None], bones, np.nan)
    found, clipped = np.zeros(poses.shape[:2]), 0
    found[:, list(body.columns.values())] = np.nan_to_num(hinge_values(body, places, world))
    for joint, (parent, kind) in enumerate(zip(body.parents, body.kinds, strict=True)):
        above, axis = world[:, parent] if joint else quat.UNTURNED, body.axes[joint]
        value = np.clip(found[:, joint], *body.limits[joint])
        if kind == "slide" and axis.any():
            bones[:, joint] = quat.rotate(above, body.offsets[joint] + value[:, None] * axis)
        elif kind != "slide" and body.rides[joint]:
            bones[:, joint] = quat.rotate(above, body.offsets[joint])
        places[:, joint] = places[:, parent] + bones[:, joint]
        is_known = np.isfinite(world[:, joint])
        own = np.where(is_known, world[:, joint], above)
        children = [child for child in body.children[joint] if body.is_rigid[child]]
        if kind == "hinge":
            own = quat.multiply(above, quat.about(axis, value))
            clipped += int((abs(found[:, joint] - value)[is_known[:, 0]] > _ROUNDING_RADIANS).sum())
        elif kind == "fixed" or axis.any():
            own = above
        elif children:
            offsets = body.offsets[children]
            if not is_known.all():
                lines = poses[:, children] - places[:, [joint]]
                lone = quat.aimed(own, offsets[0], lines[:, 0])
                guess = rigid_rotation(offsets, lines) if children[1:] else lone
                own = np.where(is_known | np.isnan(guess), own, guess)
            if len(children) == 1 and body.rides[children[0]]:
                own = quat.aimed(own, offsets[0], seen_bones[:, children[0]])
        world[:, joint] = own
    places[np.isnan(poses[..., 0])] = world[np.isnan(poses[..., 0])] = np.nan
    return places.astype(np.float32, "C"), world.astype(np.float32, "C"), clipped
