"""Between a skeleton's rotations and its joints' places.

Rotations are (..., J, 4), in the world, away from the rest pose:
child = parent + rotations[parent] · offsets[child]. A root's parent is -1 or itself.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from posetok.body import rotations as quat
from posetok.body.body import FPS, Body, SourceRig
from posetok.body.rotations import Array, Y, cross, dot, norm, normalized
from posetok.errors import UsageError

MAX_TWIST_PER_SECOND = np.radians(600)
# Bent by less than the first angle, a limb says nothing about its hinge; from the second it is
# obeyed; and under the third it may be bent the wrong way, as a locked knee is.
_STRAIGHT, _BENT, _OVERSTRETCHED = np.sin(np.radians([5, 15, 30]))
_MEMORY_SECONDS = 0.25  # for how long a straight limb keeps the twist that it had when bent


def _roots(parents: Sequence[int]) -> Array:
    return np.array([[not 0 <= parent < joint] for joint, parent in enumerate(parents)])


def joint_places(
    parents: Sequence[int], offsets: Array, rotations: Array, root: ArrayLike = 0.0
) -> Array:
    """Forward kinematics. `offsets` is (J, 3) or (..., J, 3), and `root` is (..., 3)."""
    places = quat.rotate(rotations[..., parents, :], offsets).astype(np.float64, copy=False)
    for joint, parent in enumerate(parents):
        is_root = not 0 <= parent < joint
        places[..., joint, :] = root if is_root else places[..., joint, :] + places[..., parent, :]
    return places


def to_world(parents: Sequence[int], local: Array) -> Array:
    world = local.copy()
    for joint, parent in enumerate(parents):
        if 0 <= parent < joint:
            world[..., joint, :] = quat.multiply(world[..., parent, :], local[..., joint, :])
    return world


def to_local(parents: Sequence[int], world: Array) -> Array:
    """Each joint's rotation against its parent's."""
    local = quat.multiply(quat.inverse(world[..., parents, :]), world)
    return np.where(_roots(parents), world, local)


def local_offsets(parents: Sequence[int], places: Array, rotations: Array) -> Array:
    """Each joint's place in its parent's axes. A root's is its place in the world."""
    places, back = places.astype(np.float64), quat.inverse(rotations[..., parents, :])
    return np.where(_roots(parents), places, quat.rotate(back, places - places[..., parents, :]))


def leftward(body: Body, poses: Array) -> Array:
    """(..., 3), at any length, from the heading pairs that are seen; 0 if none is. +y is up."""
    if not body.heading:
        rear, front = body.ahead
        return np.nan_to_num(cross(Y, poses[..., front, :] - poses[..., rear, :]))
    lines = [poses[..., left, :] - poses[..., right, :] for left, right in body.heading]
    return np.asarray(sum(np.nan_to_num(line) for line in lines))


def hinge_values(body: Body, poses: Array, rotations: Array) -> Array:
    """(..., columns): each hinge's radians, nearest to its limits, and each slide's metres."""
    joints = list(body.columns.values())
    parents, axes = [body.parents[joint] for joint in joints], body.axes[joints]
    back = quat.inverse(rotations[..., parents, :])
    bones = quat.rotate(back, poses[..., joints, :] - poses[..., parents, :])
    angles = quat.twist_angle(quat.multiply(back, rotations[..., joints, :]), axes)
    middles = np.nan_to_num([sum(body.limits[joint]) / 2 for joint in joints])
    angles += 2 * np.pi * np.rint((middles - angles) / (2 * np.pi))
    return np.where(body.is_slide[joints], dot(bones - body.offsets[joints], axes), angles)


def from_qpos(body: Body, rows: Array) -> tuple[Array, Array]:
    """Poses and rotations from a robot's (T, 7 + columns) rows, with the quaternion as xyzw."""
    local = np.tile(quat.UNTURNED, (len(rows), len(body.joints), 1))
    local[:, 0] = quat.multiply(normalized(rows[:, 3:7]), source_of(body).turns[0])
    offsets = np.tile(body.offsets, (len(rows), 1, 1))
    for values, joint in zip(rows[:, 7:].T, body.columns.values(), strict=True):
        if body.is_slide[joint]:
            offsets[:, joint] += values[:, None] * body.axes[joint]
        else:
            local[:, joint] = quat.about(body.axes[joint], values)
    rotations = to_world(body.parents, local)
    return joint_places(body.parents, offsets, rotations, rows[:, :3]), rotations


def to_qpos(body: Body, poses: Array, rotations: Array) -> Array:
    """The rows that `from_qpos` takes, within the joints' limits."""
    lower, upper = np.reshape([body.limits[joint] for joint in body.columns.values()], (-1, 2)).T
    root = quat.multiply(rotations[:, 0], quat.inverse(source_of(body).turns[0]))
    values = np.clip(hinge_values(body, poses, rotations), lower, upper)
    return np.column_stack([poses[:, 0], root, values])


def source_of(body: Body) -> SourceRig:
    if body.source is None:
        raise UsageError(
            f"the body {body.name} was not made from a file's skeleton. Make a table with "
            "`posetok body`, and give it with --body"
        )
    return body.source


def on_source_rig(body: Body, poses: Array, rotations: Array) -> tuple[Array, Array]:
    """(T, K, 3) metres and (T, K, 4) for every joint of the rig that the table was made from.

    Those that the body leaves out are carried by their parents, or stay at rest above its root.
    """
    rig, metres, _, joints, turns = source_of(body)
    places = np.tile(rig.rest * metres, (len(poses), 1, 1))
    world = np.tile(quat.UNTURNED, (len(poses), len(rig.names), 1))
    places[:, joints], world[:, joints] = poses, quat.multiply(rotations, quat.inverse(turns))
    for joint, parent in enumerate(rig.parents):
        if parent >= 0 and joint not in joints:
            bone = quat.rotate(world[:, parent], rig.offsets[joint] * metres)
            places[:, joint], world[:, joint] = places[:, parent] + bone, world[:, parent]
    return places, world


@cache
def trunk_forks(body: Body) -> dict[int, tuple[int, int, int]]:
    """A person's pelvis and chest, each with its left and right child and the bone it leans by."""
    forks = {}
    for joint in body.trunk if body.is_human else ():
        children = body.children[joint]
        # The longer a bone, the less rounding turns it.
        guide = max((joint, *children), key=lambda j: (not body.sides[j], body.lengths[j]))
        if lefts := [j for j in children if body.sides[j] > 0 and body.mirror[j] in children]:
            forks[joint] = lefts[0], body.mirror[lefts[0]], guide
    return forks


def rigid_rotation(offsets: Array, bones: Array) -> Array:
    """(..., 4) that best turns (n, 3) offsets of one joint's children onto (..., n, 3) bones."""
    one = int(norm(offsets).argmax())
    two = int(norm(cross(offsets[one], offsets)).argmax())
    return quat.aligning(offsets[one], offsets[two], bones[..., one, :], bones[..., two, :])


def hand_rotation(body: Body, wrist: int, poses: Array, rest: Array | None = None) -> Array:
    """(..., 4) from where the knuckles are, but the thumb's. `rest` has the bones at rest."""
    fingers = next(hand.fingers for hand in body.hands if hand.wrist == wrist)
    knuckles = sorted((finger[0] for finger in fingers), key=body.lengths.__getitem__)[-4:]
    knuckles.sort(key=lambda joint: body.offsets[joint, 2])

    def lines(bones: Array) -> tuple[Array, Array]:
        one, other = normalized(bones[..., 0, :]), normalized(bones[..., 1, :])
        return one + other, one - other

    outer = [knuckles[0], knuckles[-1]]
    at_rest = (body.offsets if rest is None else rest)[outer]
    return quat.aligning(*lines(at_rest), *lines(poses[..., outer, :] - poses[..., [wrist], :]))


def estimate_rotations(
    body: Body,
    poses: Array,
    frame_ids: Array | None = None,
    fps: float = FPS,
    known: Array | None = None,
) -> Array:
    """(T, J, 4) from (T, J, 3) places. A joint whose bones are NaN turns as its parent does.

    A bone's ends fix its direction (the swing), but not how it is turned about itself (the twist).
    A thigh or upper arm takes the twist at which the knee or elbow is a hinge. Others take none.
    `known` rotations are kept where they are not NaN.
    """
    seconds = (np.arange(len(poses)) if frame_ids is None else frame_ids) / fps
    poses, rest = poses.astype(np.float64), body.rest_directions
    bones = poses - poses[:, body.parents]
    world = np.tile(quat.UNTURNED, (len(poses), len(body.joints), 1))
    for joint, parent in enumerate(body.parents):
        above = world[:, parent].copy()

        def aims(bone: int, above: Array = above) -> Array:
            seen = normalized(quat.rotate(quat.inverse(above), bones[:, bone]))
            return np.where(np.isfinite(seen), seen, rest[bone])

        children = [child for child in body.children[joint] if body.is_rigid[child]]
        if any(hand.wrist == joint for hand in body.hands):
            turn = hand_rotation(body, joint, poses)
        elif fork := trunk_forks(body).get(joint):
            left, right, guide = fork
            across = rest[left] - rest[right], bones[:, left] - bones[:, right]
            turn = quat.aligning(across[0], rest[guide], across[1], quat.rotate(above, aims(guide)))
        elif len(children) > 1 and norm(cross(rest[children[0]], rest[children])).max() > 0.1:
            turn = rigid_rotation(body.offsets[children], bones[:, children])
        elif not children:
            turn = above
        elif body.bends[joint].any():
            # A turn about the hinge, and then the little that a nearly straight limb leaves over.
            axis, start, aim = body.bends[joint], rest[children[0]], aims(children[0])
            bent = quat.about(axis, _angles(axis, start, aim))
            turn = quat.multiply(above, quat.aimed(bent, start, aim))
        else:
            child = max(children, key=body.lengths.__getitem__)
            swung, twists = quat.swing_between(rest[child], aims(child)), np.zeros(len(poses))
            if body.bends[child].any() and body.children[child]:
                end = body.children[child][0]
                lower = quat.rotate(quat.inverse(swung), aims(end))
                twists = _hinge_twists(rest[child], rest[end], lower, body.bends[child], fps)
                twists[np.isnan(bones[:, end, 0])] = 0
            turn = quat.multiply(above, _steadied(swung, rest[child], twists, seconds))
        world[:, joint] = np.where(np.isfinite(turn), turn, above)
        if known is not None:
            world[:, joint] = np.where(np.isnan(known[:, joint]), world[:, joint], known[:, joint])
    return world


def _hinge_twists(rest: Array, lower_rest: Array, lower: Array, axis: Array, fps: float) -> Array:
    """Those at which the lower bone reaches `lower` by turning about `axis` alone."""
    from scipy.ndimage import gaussian_filter1d

    along, bend = lower @ rest, norm(cross(rest, lower))
    # A hinge keeps the lower bone's angle to the axis. Two twists give that angle.
    lean = (lower_rest @ axis - along * (rest @ axis)) / norm(cross(rest, axis))
    middle = _angles(rest, axis, lower)
    half = np.arccos(np.clip(lean / np.maximum(bend, 1e-9), -1, 1))
    flexed, overstretched = np.exp(1j * (middle + half)), np.exp(1j * (middle - half))

    is_sure = bend > _OVERSTRETCHED
    usual = gaussian_filter1d(flexed * is_sure, _MEMORY_SECONDS * fps, mode="nearest") + 0.05
    usual = np.exp(1j * np.angle(usual))
    is_over = ~is_sure & (along > 0) & (np.abs(overstretched - usual) < np.abs(flexed - usual))
    trust = np.clip((bend - _STRAIGHT) / (_BENT - _STRAIGHT), 0, 1)
    return np.angle(trust * np.where(is_over, overstretched, flexed) + (1 - trust) * usual)


def _steadied(swung: Array, rest: Array, twists: Array, seconds: Array) -> Array:
    """Add the twists, spreading a sudden one over the frames around it."""
    # Swings twist a bone too as it circles, and fast where it points away from `rest`.
    steps = quat.multiply(quat.inverse(swung[:-1]), swung[1:])
    drift = np.append(0, np.cumsum(quat.twist_angle(steps, rest)))
    wanted, reach = np.unwrap(twists + drift), seconds * MAX_TWIST_PER_SECOND
    # The mean of the highest curve below and the lowest above that change no faster than `reach`.
    below = np.minimum.accumulate(np.array([wanted, -wanted]) - reach, axis=1) + 2 * reach
    below = np.minimum.accumulate(below[:, ::-1], axis=1)[:, ::-1]
    return quat.multiply(swung, quat.about(rest, (below[0] - below[1]) / 2 - drift))


def _angles(axis: Array, start: Array, ends: Array) -> Array:
    """The turns about `axis` that bring `start` nearest to `ends`."""
    return np.asarray(np.arctan2(ends @ cross(axis, start), ends @ (start - axis * (start @ axis))))
