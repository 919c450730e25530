"""Keeps a pose a pose of its body: unseen joints still carry seen ones, and hinges stay hinges.

Each frame is treated by itself, so no result depends on how frames are split into blocks.
"""

from functools import cache

import numpy as np

from posetok.body.body import Body
from posetok.body.kinematics import hand_rotation, hinge_values, leftward, rigid_rotation
from posetok.body.rotations import (
    UNTURNED,
    Array,
    about,
    cross,
    dot,
    multiply,
    norm,
    normalized,
    rotate,
    swing_between,
)
from posetok.pose.geometry import (
    Flags,
    Floats,
    as_planes,
    body_sizes,
    bone_vectors,
    is_rigid,
    norms,
)

MIN_TRUNK_JOINTS = 3
_SWEEPS = 6  # one is exact for a lone elbow; the others are for chains and forks
_ROUNDING_RADIANS = 1e-3


def trunk_joints(body: Body) -> list[int]:
    return sorted({*body.trunk, *(joint for pair in body.heading for joint in pair)})


def has_trunk(is_seen: Flags, body: Body) -> Flags:
    """(n,) whether enough is seen to hang the rest on: a heading pair, or three trunk joints."""
    is_enough = is_seen[:, trunk_joints(body)].sum(axis=1) >= MIN_TRUNK_JOINTS
    for left, right in body.heading:
        is_enough |= is_seen[:, left] & is_seen[:, right]
    return np.asarray(is_enough if body.is_human else is_enough | is_seen[:, 0])


def with_carriers(is_seen: Flags, body: Body) -> Flags:
    """(n, J) the seen joints, and all that they hang from."""
    is_needed = is_seen.copy()
    for joint in range(len(body.joints) - 1, 0, -1):
        is_needed[:, body.parents[joint]] |= is_needed[:, joint]
    return is_needed


@np.errstate(all="ignore")
def bridge(planes: Floats, body: Body, usual: Floats) -> Flags:
    """Place the unseen joints that carry seen ones, and blank the frames that lack a trunk.

    It changes the (3, n, J) planes, which are +y up, and returns which joints it placed. They get
    bones of the `usual` lengths, scaled to each frame's size, wherever those can reach.
    """
    is_seen = np.asarray(np.isfinite(planes).all(axis=0))
    is_bridged = np.zeros_like(is_seen)
    if is_seen.all():
        return is_bridged
    is_seen &= has_trunk(is_seen, body)[:, None]
    np.copyto(planes, np.nan, where=~is_seen)
    is_bridged = with_carriers(is_seen, body) & ~is_seen
    if len(rows := np.flatnonzero(is_bridged.any(axis=1))):
        some = planes[:, rows]
        sizes = body_sizes(norms(bone_vectors(some, body)), usual, body)
        lengths = np.where(sizes > 0, sizes, 1)[:, None] * np.append(0, usual)
        poses = _guessed(some.transpose(1, 2, 0), is_bridged[rows], lengths, body)
        planes[:, rows] = as_planes(_relaxed(poses, is_bridged[rows], lengths, body))
    return is_bridged


def _guessed(seen: Floats, is_bridged: Flags, lengths: Array, body: Body) -> Array:
    """Each bridged joint is where its neighbours would have it, if its bones pointed as usual."""
    poses = seen.astype(np.float64)
    left = normalized(leftward(body, poses) * (1, 0, 1))
    left = np.where(np.isnan(left), (1, 0, 0), left)[:, None]
    x, y, z = normalized(np.array(body.usual, np.float64)).T[..., None]
    bones = (x * left + y * (0, 1, 0) + z * cross(left, (0, 1, 0))) * lengths[..., None]
    joints = np.flatnonzero(is_bridged.any(axis=0))
    for joint in joints[::-1]:
        guess = _mean([poses[:, child] - bones[:, child] for child in body.children[joint]])
        np.copyto(poses[:, joint], guess, where=is_bridged[:, joint, None])
    for joint in joints[joints > 0]:
        guess = (poses[:, joint] + poses[:, body.parents[joint]] + bones[:, joint]) / 2
        np.copyto(poses[:, joint], guess, where=is_bridged[:, joint, None])
    return poses


def _relaxed(poses: Array, is_bridged: Flags, lengths: Array, body: Body) -> Array:
    """Move the bridged joints as little as it takes to give their bones these lengths."""
    for _ in range(_SWEEPS):
        for joint in np.flatnonzero(is_bridged.any(axis=0))[::-1]:
            rows = np.flatnonzero(is_bridged[:, joint])[:, None]
            neighbours, bones = _neighbours(body, joint)
            at, ends = poses[rows[:, 0], joint], poses[rows, neighbours]
            reaches = lengths[rows, bones]
            fits = ends + normalized(at[:, None] - ends) * reaches[..., None]
            moved = _mean(list(fits.swapaxes(0, 1)))
            is_placed = np.isfinite(ends[..., 0])
            if (is_link := is_placed.sum(axis=1) == 2).any():
                two = is_placed & is_link[:, None]
                pairs = ends[two].reshape(-1, 2, 3), reaches[two].reshape(-1, 2)
                moved[is_link] = _between(at[is_link], *pairs)
            poses[rows[:, 0], joint] = np.where(np.isnan(moved), at, moved)
    return poses


@cache
def _neighbours(body: Body, joint: int) -> tuple[list[int], list[int]]:
    """The joints that share a bone with this one, and the joints at which those bones end."""
    children = list(body.children[joint])
    return ([body.parents[joint], *children], [joint, *children]) if joint else (children, children)


def _between(at: Array, ends: Array, reaches: Array) -> Array:
    """The nearest place that is these distances from two ends; on their line if there is none."""
    line, (near, far) = ends[:, 1] - ends[:, 0], reaches.T
    span = norm(line)
    line = line / span[:, None]
    along = np.clip((span * span + near * near - far * far) / (2 * span), -near, near)
    along = np.where(span > near + far, span * near / (near + far), along)
    aside = at - ends[:, 0]
    aside = np.nan_to_num(normalized(aside - line * dot(aside, line)[:, None]))
    radius = np.sqrt(np.maximum(near * near - along * along, 0))
    return np.asarray(ends[:, 0] + line * along[:, None] + aside * radius[:, None])


def _mean(points: list[Array]) -> Array:
    """Of those that are not NaN, summed in a fixed order."""
    known = [np.isfinite(each) for each in points]
    total = sum(np.where(has, each, 0) for has, each in zip(known, points, strict=True))
    return np.asarray(total / sum(known))


def with_rigid_palms(poses: Floats, body: Body) -> Floats:
    """Canonical (n, J, 3) poses, with each finger moved to its knuckle's place on the palm."""
    moved = poses.copy()
    for wrist, fingers in body.hands:
        turn = hand_rotation(body, wrist, poses)
        for finger in fingers:
            shift = poses[:, wrist] + rotate(turn, body.offsets[finger[0]]) - poses[:, finger[0]]
            moved[:, finger] += np.nan_to_num(shift)[:, None]
    return moved


@np.errstate(all="ignore")
def conformed(
    poses: Floats, rotations: Floats, is_seen: Flags, body: Body
) -> tuple[Floats, Floats, int]:
    """Canonical (n, J, 3) poses and their rotations, made to agree, and the angles clipped.

    Interpolation bends a hinge a little off its axis, and a bone a little off its rotation. So a
    hinge is put back, a lone bone aims its joint, and the rotations then place the joints.
    """
    bones = poses.astype(np.float64) - poses[:, body.parents]
    seen_bones = np.where((is_seen & is_seen[:, body.parents])[..., None], bones, np.nan)
    places, world = poses.astype(np.float64), rotations.astype(np.float64)
    found, clipped = np.zeros(poses.shape[:2]), 0
    found[:, list(body.columns.values())] = np.nan_to_num(hinge_values(body, places, world))
    for joint, (parent, kind) in enumerate(zip(body.parents, body.kinds, strict=True)):
        above, axis = world[:, parent] if joint else UNTURNED, body.axes[joint]
        value = np.clip(found[:, joint], *body.limits[joint])
        if kind == "slide" and axis.any():
            bones[:, joint] = rotate(above, body.offsets[joint] + value[:, None] * axis)
        elif kind != "slide" and body.rides[joint]:
            bones[:, joint] = rotate(above, body.offsets[joint])
        places[:, joint] = places[:, parent] + bones[:, joint]
        is_known = np.isfinite(world[:, joint])
        own = np.where(is_known, world[:, joint], above)
        if kind == "hinge":
            is_clipped = is_known[:, 0] & (np.abs(found[:, joint] - value) > _ROUNDING_RADIANS)
            own, clipped = multiply(above, about(axis, value)), clipped + int(is_clipped.sum())
        elif kind == "fixed" or axis.any():
            own = above
        elif children := [child for child in body.children[joint] if is_rigid(body)[child - 1]]:
            if not is_known.all():
                lines = poses[:, children] - places[:, [joint]]
                own = np.where(is_known, own, _aimed(own, lines, children, body))
            if len(children) == 1 and body.rides[children[0]]:
                own = _aimed(own, seen_bones[:, children], children, body)
        world[:, joint] = own
    is_unseen = np.isnan(poses[..., :1])
    places, world = (np.where(is_unseen, np.nan, each) for each in (places, world))
    return places.astype(np.float32), world.astype(np.float32), clipped


def _aimed(own: Array, lines: Array, children: list[int], body: Body) -> Array:
    """A rotation, turned onto the (n, children, 3) lines that its bones should follow."""
    if len(children) > 1:
        aimed = rigid_rotation(body.offsets[children], lines)
    else:
        aimed = multiply(swing_between(rotate(own, body.offsets[children[0]]), lines[:, 0]), own)
    return np.where(np.isnan(aimed), own, aimed)
