"""From a source's rest pose to the body's, and back, so that one motion gives one set of tokens.

Rigs agree on where a limb points, but not on where they put the hips, spine, head, collars, toes
and knuckles. So a limb keeps its direction, and its joint's rotation takes up the difference
between the rest poses. Every other bone is turned by that difference, in the axes that carry it.

Those axes are the parent's rotation where it is given. Otherwise they come from lines that the
turning leaves as they are, such as that from hip to hip, so it can be undone from places alone.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from posetok.body.body import Body
from posetok.body.kinematics import fork_bones, hand_rotation
from posetok.body.rotations import (
    UNTURNED,
    Array,
    cross,
    inverse,
    multiply,
    norm,
    normalized,
    swing_between,
    to_matrix,
)

_SAME = 0.03  # radians by which a bone may differ between two rest poses and be left alone


def retargeted(
    body: Body,
    rest: ArrayLike | None,
    poses: Array,
    rotations: Array | None = None,
    travels: ArrayLike = True,
) -> tuple[Array, Array | None]:
    """(..., J, 3) poses and their rotations, as a skeleton with the body's rest pose has them.

    `rest` is the source's, (J, 3) at any size. Bones keep their lengths, and poses their axes.
    Where `travels`, the root moves so that the legs stay where they are.
    """
    if rest is None:
        return poses, rotations
    change = _change(body, np.asarray(rest, np.float64).tobytes(), rotations is not None, False)
    return _changed(body, change, poses, rotations, travels), _times(rotations, change.limb_turns)


def unretargeted(
    body: Body,
    rest: ArrayLike | None,
    poses: Array,
    rotations: Array | None = None,
    travels: ArrayLike = True,
) -> tuple[Array, Array | None]:
    """Undo `retargeted`. Give rotations exactly if it was given them."""
    if rest is None:
        return poses, rotations
    change = _change(body, np.asarray(rest, np.float64).tobytes(), rotations is not None, True)
    rotations = _times(rotations, change.limb_turns)
    return _changed(body, change, poses, rotations, travels), rotations


@cache
def limb_bones(body: Body) -> list[int]:
    """The bones that point the same way in every rig, by the joints at their ends."""
    return [
        joint
        for joint, parent in enumerate(body.parents)
        if body.kinds[joint] == body.kinds[parent] and body.bends[[joint, parent]].any()
    ]


class _Change(NamedTuple):
    """From one rest pose to another."""

    start: Array  # (J, 3): the directions of the first one's bones
    matrices: Array  # (3, 3, J, 1): what they make of a bone is added to it
    carried: dict[int, list[int]]  # the bones that are turned, by the joint whose axes carry them
    shift: Array  # of the root, in lengths of the bone with which it leans
    limb_turns: Array  # (J, 4)


@lru_cache(maxsize=64)
def _change(body: Body, rest_bytes: bytes, has_rotations: bool, is_back: bool) -> _Change:
    rest = np.frombuffer(rest_bytes).reshape(len(body.joints), 3)
    bones, target, limbs = rest - rest[list(body.parents)], body.rest_directions, limb_bones(body)
    lengths = norm(bones)
    source = np.where(lengths[:, None] > 0, normalized(bones), target)
    # Turns that are the same on both sides leave the lines across the body as they are.
    even = normalized(source + source[list(body.mirror)] * (-1, 1, 1))
    even = np.where(norm(even - target)[:, None] > _SAME, even, target)
    shift = np.zeros(3)
    if (fork := fork_bones(body, 0)) and lengths[fork[2]] > 0:
        hip, _, guide = fork
        shift = np.nan_to_num((even[hip] - target[hip]) * (0, 1, 1) * lengths[hip] / lengths[guide])
    start, end = (source if has_rotations else even), target
    if is_back:
        start, end, shift = end, start, -shift
    turns = swing_between(start, end)
    matrices = (to_matrix(turns) - np.eye(3)).transpose(1, 2, 0)[..., None]
    carried: dict[int, list[int]] = {}
    for joint in np.flatnonzero(norm(start - end) > 1e-4).tolist():
        if joint not in limbs:
            carrier = body.parents[joint] if has_rotations else _carrier(body, joint)
            carried.setdefault(carrier, []).append(joint)
    limb_turns = np.tile(UNTURNED, (len(rest), 1))
    # A finger's last joint has no bone of its own to go by.
    tips = [finger[-1] for hand in body.hands for finger in hand.fingers]
    limb_turns[[*np.take(body.parents, limbs), *tips]] = inverse(turns[limbs + tips])
    return _Change(start, matrices, carried, shift, limb_turns)


@cache
def trunk_forks(body: Body) -> dict[int, tuple[int, int, int]]:
    """`fork_bones` of the pelvis and the chest."""
    return {joint: fork for joint in body.trunk if (fork := fork_bones(body, joint))}


def _carrier(body: Body, bone: int) -> int:
    """Without rotations, only a hand, a pelvis and a chest have axes."""
    if body.kinds[bone] == "finger":
        return body.parents[bone]
    leaning = [joint for joint, fork in trunk_forks(body).items() if fork[2] == bone]
    return (leaning or [joint for joint in body.line(bone)[:-1] if joint in trunk_forks(body)])[-1]


def _times(rotations: Array | None, turns: Array) -> Array | None:
    return None if rotations is None else multiply(rotations, turns).astype(rotations.dtype)


def _changed(
    body: Body, change: _Change, poses: Array, rotations: Array | None, travels: ArrayLike
) -> Array:
    if not change.carried:
        return poses
    # As planes, (3, J, n), so that numpy's inner loops are long.
    joints = len(body.joints)
    planes = np.ascontiguousarray(poses.reshape(-1, joints, 3).T)
    bones, moves = planes - planes.take(body.parents, axis=1), np.zeros_like(planes)
    across = {
        joint: _unit(_unit(bones[:, left]) - _unit(bones[:, right]))
        for joint, (left, right, _) in trunk_forks(body).items()
    }

    @cache
    def axes_at(joint: int) -> Array:
        """(3, 3, 1, n): where this joint's x, y and z point."""
        if rotations is not None:
            return to_matrix(rotations.reshape(-1, joints, 4)[:, joint]).T[:, :, None]
        if joint not in across:
            return to_matrix(hand_rotation(body, joint, planes.T, change.start)).T[:, :, None]
        x, guide = across[joint], trunk_forks(body)[joint][2]
        for other in across.values():
            x = np.where(np.isnan(x), other, x)
        ahead = _unit(cross(x.T, bones[:, guide].T).T)
        along, (_, cos, sin) = cross(ahead.T, x.T).T, change.start[guide].tolist()
        return np.array([x, cos * along - sin * ahead, sin * along + cos * ahead])[:, :, None]

    for carrier, own in change.carried.items():
        axes, matrices = axes_at(carrier), change.matrices[:, :, own].astype(planes.dtype)
        local = _mixed(axes.swapaxes(0, 1), bones[:, own])
        moves[:, own] = _mixed(axes, _mixed(matrices.swapaxes(0, 1), local))
    if change.shift.any() and np.any(travels):
        reach = (
            norm(bones[:, trunk_forks(body)[0][2]].T)
            * np.broadcast_to(travels, poses.shape[:-2]).ravel()
        )
        moves[:, :1] = _mixed(axes_at(0), change.shift[:, None] * reach)
    moves[np.isnan(moves)] = 0
    for joint, parent in list(enumerate(body.parents))[1:]:
        moves[:, joint] += moves[:, parent]
    return np.asarray(poses + moves.T.reshape(poses.shape))


def _unit(planes: Array) -> Array:
    return normalized(planes.T).T


def _mixed(vectors: Array, parts: Array) -> Array:
    return np.asarray(vectors[0] * parts[0] + vectors[1] * parts[1] + vectors[2] * parts[2])
