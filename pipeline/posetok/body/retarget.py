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
from posetok.body.kinematics import fork_bones, hand_rotation, joint_places
from posetok.body.rotations import (
    UNTURNED,
    Array,
    cross,
    dot,
    inverse,
    multiply,
    norm,
    normalized,
    rotate,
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
    there, _, limb_turns = _changes(body, np.asarray(rest, np.float64).tobytes())
    return _changed(body, there, poses, rotations, travels), _times(rotations, limb_turns)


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
    _, back, limb_turns = _changes(body, np.asarray(rest, np.float64).tobytes())
    rotations = _times(rotations, inverse(limb_turns))
    return _changed(body, back, poses, rotations, travels), rotations


def is_limb_bone(body: Body, joint: int) -> bool:
    """Whether the bone that ends here points the same way in every rig."""
    parent = body.parents[joint]
    if body.kinds[joint] == "finger":
        return body.kinds[parent] == "finger"
    return bool(body.bends[[joint, parent]].any())


class _Change(NamedTuple):
    """From one rest pose to another. Matrices are by bone, and give what is added to it."""

    start: Array  # (J, 3): the first pose, with bones of length 1
    exact: dict[int, Array]
    even: dict[int, Array]  # the same on both sides, which leaves the lines across them alone
    shift: Array  # of the root, in lengths of the bone with which it leans


@lru_cache(maxsize=64)
def _changes(body: Body, rest_bytes: bytes) -> tuple[_Change, _Change, Array]:
    rest = np.frombuffer(rest_bytes).reshape(len(body.joints), 3)
    bones, target = rest - rest[list(body.parents)], body.rest_directions
    source = np.where(norm(bones)[:, None] > 0, normalized(bones), target)
    limbs = [joint for joint in range(1, len(rest)) if is_limb_bone(body, joint)]
    others = [joint for joint in range(1, len(rest)) if joint not in limbs]
    limb_turns = np.tile(UNTURNED, (len(rest), 1))
    for joint in limbs:
        limb_turns[body.parents[joint]] = swing_between(target[joint], source[joint])
        if body.kinds[joint] == "finger":  # its last joint has no bone of its own to go by
            limb_turns[joint] = limb_turns[body.parents[joint]]
    even = normalized(source + source[list(body.mirror)] * (-1, 1, 1))
    even = np.where(norm(even - target)[:, None] > _SAME, even, target)
    shift = np.zeros(3)
    if fork := fork_bones(body, 0):
        hip, _, guide = fork
        shift = (even[hip] - target[hip]) * (0, 1, 1) * norm(bones[hip]) / norm(bones[guide])

    def matrices(start: Array, end: Array) -> dict[int, Array]:
        differing = [joint for joint in others if norm(start[joint] - end[joint]) > 1e-4]
        added = to_matrix(swing_between(start[differing], end[differing])) - np.eye(3)
        return dict(zip(differing, added, strict=True))

    def change(start: Array, end: Array, evens: tuple[Array, Array], sign: int) -> _Change:
        pose = joint_places(body.parents, evens[0], np.tile(UNTURNED, (len(rest), 1)))
        return _Change(pose, matrices(start, end), matrices(*evens), sign * np.nan_to_num(shift))

    there, back = (
        change(source, target, (even, target), 1),
        change(target, source, (target, even), -1),
    )
    return there, back, limb_turns


def _times(rotations: Array | None, turns: Array) -> Array | None:
    return None if rotations is None else multiply(rotations, turns).astype(rotations.dtype)


def _changed(
    body: Body, change: _Change, poses: Array, rotations: Array | None, travels: ArrayLike
) -> Array:
    matrices = change.even if rotations is None else change.exact
    if not matrices:
        return poses

    @cache
    def bone(joint: int) -> Array:
        return np.asarray(poses[..., joint, :] - poses[..., body.parents[joint], :])

    @cache
    def axes_at(joint: int) -> list[Array]:
        """Where this joint's x, y and z point."""
        if rotations is not None:
            return [rotate(rotations[..., joint, :], axis) for axis in np.eye(3)]
        if not (fork := fork_bones(body, joint)):
            turn = hand_rotation(body, joint, poses, change.start)
            return [rotate(turn, axis) for axis in np.eye(3)]
        x = across(joint)
        for other in forks if np.isnan(x).any() else ():
            x = np.where(np.isnan(x), across(other), x)
        ahead = normalized(cross(x, bone(fork[2])))
        along = cross(ahead, x)
        guide = change.start[fork[2]] - change.start[body.parents[fork[2]]]
        _, cos, sin = guide.tolist()
        return [x, cos * along - sin * ahead, sin * along + cos * ahead]

    def across(joint: int) -> Array:
        left, right, _ = forks[joint]
        return normalized(normalized(bone(left)) - normalized(bone(right)))

    forks = {joint: fork for joint in range(len(body.joints)) if (fork := fork_bones(body, joint))}
    moves: list[Array | None] = [None]
    if change.shift.any() and np.any(travels):
        reach = norm(bone(forks[0][2])) * travels
        moves[0] = np.nan_to_num(
            _along(axes_at(0), [part * reach for part in change.shift.tolist()])
        )
    for joint, parent in list(enumerate(body.parents))[1:]:
        move = moves[parent]
        if joint in matrices:
            carrier = parent
            if rotations is None and body.kinds[joint] != "finger":
                leaning = [at for at, fork in forks.items() if fork[2] == joint]
                carrier = (leaning or [at for at in body.line(parent) if at in forks])[-1]
            axes = axes_at(carrier)
            x, y, z = (dot(axis, bone(joint)) for axis in axes)
            own = _along(axes, [a * x + b * y + c * z for a, b, c in matrices[joint].tolist()])
            move = np.nan_to_num(own) if move is None else move + np.nan_to_num(own)
        moves.append(move)
    moved = poses.copy()
    for joint, move in enumerate(moves):
        if move is not None:
            moved[..., joint, :] += move
    return moved


def _along(axes: list[Array], parts: list[Array]) -> Array:
    x, y, z = (axis * part[..., None] for axis, part in zip(axes, parts, strict=True))
    return np.asarray(x + y + z)
