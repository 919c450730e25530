"""From a source's rest pose to the body's, and back, so that one motion gives one set of tokens.

Rigs agree on where a limb points, but not on where they put the hips, spine, head, collars, toes
and knuckles. So a limb keeps its direction, and its joint's rotation takes up the difference
between the rest poses. Every other bone is turned by that difference, in the axes that carry it.

Those axes are the parent's rotation where it is given. Otherwise they come from lines that the
turning leaves as they are, such as that from hip to hip, so it can be undone from places alone.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from posetok.body.body import SMPL22, Body
from posetok.body.kinematics import fork_bones, hand_rotation, joint_places, leftward, local_offsets
from posetok.body.mapping import JointMap, other_skeleton
from posetok.body.names import plain_name
from posetok.body.rig import Rig, some_of
from posetok.body.rotations import (
    UNTURNED,
    Array,
    about,
    aligning,
    angle_between,
    arc_tangent,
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


X, Y, Z = np.eye(3)
# Distances between unit vectors, which are nearly radians.
_STRAIGHT_ENOUGH, _SAME_HIPS, _ON_AXIS, _NEAR_AXIS, _STANDING = 0.15, 0.17, 0.02, 0.45, 0.6
# Degrees by which the line from the neck to the head's top leans ahead in a person who looks ahead:
# if it leads through the face, if the face is a joint beside it, and if it is a rig's.
_LEANS = {"through": (0, 45), "beside": (5, 25), "rig": (0, 5)}
_BESIDE_DEGREES = 35
_PIVOT_SHARE = 0.4


def calibrated(joint_map: JointMap, points: Array, rotations: Array | None = None) -> JointMap:
    """With the rest pose that a sample of the source's points and their rotations shows."""
    body, rig = joint_map.body, joint_map.rig
    points = points.astype(np.float64)
    if not len(points):
        rotations = np.empty((0, points.shape[1], 4))
    with np.errstate(all="ignore"):
        if not body.has_standard_joints:
            if rig and rotations is not None and len(points):
                _require_same_rest(joint_map, points, rotations)
            return joint_map
        if rig and rotations is not None:
            return _t_posed(joint_map, rig, points, rotations.astype(np.float64))
        joint_map = _with_sided_arm(joint_map, points)
        return replace(joint_map, rest=_rest_from_places(joint_map, joint_map.positions(points)))


def usual_values(values: Array) -> Array:
    """The median over the first axis of what is not NaN; NaN if all is."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    middle = np.isfinite(values).sum(axis=0, keepdims=True) // 2
    return np.asarray(
        np.take_along_axis(np.sort(values, axis=0), np.minimum(middle, len(values) - 1), 0)[0]
    )


def _require_same_rest(joint_map: JointMap, points: Array, rotations: Array) -> None:
    """Rotations away from another rest pose would give a wrong pose."""
    body, turned = joint_map.body, joint_map.rotations(points, rotations)
    offsets = usual_values(local_offsets(body.parents, joint_map.positions(points), turned))
    misses = norm(normalized(offsets) - body.rest_directions)
    differing = [
        body.source_names[joint]
        for joint, miss in enumerate(misses.tolist())
        if body.kinds[joint] != "slide"
        and miss > _NEAR_AXIS
        and 1000 * miss * body.lengths[joint] > body.tolerances_mm[joint]
    ]
    if differing:
        raise other_skeleton(body, f"it has another rest pose at {some_of(differing)}")


def _t_posed(joint_map: JointMap, rig: Rig, points: Array, rotations: Array) -> JointMap:
    body = joint_map.body
    offsets = rig.offsets.copy()
    # Position channels and scales may differ from the stated offsets.
    usual = usual_values(local_offsets(rig.parents, points, rotations))
    differs = (norm(usual - offsets) > 0.02 * norm(offsets)) & np.greater_equal(rig.parents, 0)
    offsets[differs] = usual[differs]
    rig = Rig.from_offsets(rig.names, rig.parents, offsets, rig.ends)
    zero_pose, aims = joint_map.positions(rig.rest[None])[0], _aims(joint_map, rig)
    upright, own = _upright(body, zero_pose), {}
    if upright is None:
        own = _turns_from_motion(joint_map, rig, aims, points, rotations)
    palms = {joint_map.carriers[hand.wrist]: hand.wrist for hand in body.hands}
    turns = np.tile(UNTURNED if upright is None else upright, (len(rig.names), 1))
    for node, parent in enumerate(rig.parents):
        turn = own.get(node, turns[parent if parent >= 0 else node])
        child, bone = aims.get(node, (node, 0))
        if upright is not None and child != node and bone in limb_bones(body):
            now, target = (
                rotate(turn, offsets[child] / rig.lengths[child]),
                body.rest_directions[bone],
            )
            if norm(now - target) > _STRAIGHT_ENOUGH:
                turn = multiply(swing_between(now, target), turn)
        if node in palms:
            flat = inverse(hand_rotation(body, palms[node], zero_pose))
            turn = flat if angle_between(flat, turn) > _NEAR_AXIS else turn
        turns[node] = turn

    places = joint_places(rig.parents, offsets, turns, rig.rest[0])
    rest, riders = _with_riders(joint_map, joint_map.positions(places[None])[0])
    joint_map = replace(joint_map, rest=rest, riders=riders)
    return replace(joint_map, turns=inverse(turns[joint_map.carriers]))


def _turns_from_motion(
    joint_map: JointMap, rig: Rig, aims: dict[int, tuple[int, int]], points: Array, rotations: Array
) -> dict[int, Array]:
    """Each joint's rotation in the T-pose, from its bone and from how the motion bends it."""
    body, nodes = joint_map.body, list(aims)
    children, bones = np.transpose(list(aims.values()))
    is_end = np.equal(children, nodes)
    for at in np.flatnonzero(is_end & np.isin(bones, body.feet)):
        children[at] = max(rig.children(nodes[at]) or [nodes[at]], key=rig.lengths.__getitem__)
    along = normalized(rig.offsets[children])
    guide = _guides(body, joint_map.positions(points))
    targets, axes, world = map(np.array, zip(*map(guide, bones, is_end), strict=True))
    leading = normalized(points[:, nodes] - points[:, np.take(rig.parents, nodes)])
    back = inverse(rotations[:, nodes])
    hints, seen = (
        np.nansum(rotate(back, each), axis=0) for each in (world.swapaxes(0, 1), leading)
    )

    # An end's offset may be a mere placeholder. All ends but feet continue their limb.
    continues = [not {*body.line(bone)} & {*body.feet} for bone in bones]
    is_astray = (is_end | np.isin(children, list(rig.ends))) & continues
    along = np.where(
        (is_astray & (dot(normalized(seen), along) < 0.5))[:, None], _axis(seen), along
    )
    # Most such rigs give each joint axes of its own, along and across its bone.
    misses = norm(along - _axis(along))
    if (misses[np.isin(bones, body.leg_joints) & ~is_end] < _ON_AXIS).all():
        is_near = (misses < _NEAR_AXIS)[:, None]
        along = np.where(is_near, _axis(along), along)
        hints = np.where(is_near, _axis(hints - along * dot(hints, along)[:, None]), hints)
    turns = aligning(along, hints, targets, axes)
    # Without motion to go by, a bone is turned the shortest way.
    turns = np.where(np.isnan(turns), swing_between(along, targets), turns)
    return {node: turn for node, turn in zip(nodes, turns, strict=True) if np.isfinite(turn[0])}


def _axis(vectors: Array) -> Array:
    """The coordinate axis nearest to each."""
    return np.asarray(np.sign(vectors) * np.eye(3)[np.abs(vectors).argmax(axis=-1)])


def _upright(body: Body, pose: Array) -> Array | None:
    """The rotation that stands this pose up facing +z; None if it is no standing pose."""
    bones = pose - pose[list(body.parents)]
    spine = [joint for joint in body.trunk[1:-1] if np.isfinite(bones[joint]).all()]
    legs = [joint for joint in body.leg_joints if np.isfinite(bones[joint]).all()]
    up, left = (
        normalized(bones[spine].sum(axis=0) - bones[legs].sum(axis=0)),
        normalized(leftward(body, pose)),
    )
    up, left = (
        _axis(line) if norm(line - _axis(line)) < _NEAR_AXIS else line for line in (up, left)
    )
    turn = aligning(up, left, Y, X)
    bones = rotate(turn, normalized(bones))
    limbs = [j for j in range(len(pose)) if j in limb_bones(body) and body.kinds[j] != "finger"]
    arms = [joint for joint in limbs if joint not in body.leg_joints]
    is_not = (
        (norm(bones[legs] + Y) > _STANDING).any()
        or (norm(bones[spine] - Y) > 1.5 * _STANDING).any()
        or (bones[arms, 1] > 0.5).any()
        or (norm(bones - bones[list(body.mirror)] * (-1, 1, 1))[limbs] > 2 * _STRAIGHT_ENOUGH).any()
    )
    return None if is_not or not np.isfinite(turn).all() else turn


def _aims(joint_map: JointMap, rig: Rig) -> dict[int, tuple[int, int]]:
    """For the rig's joints that aim a bone of the body: the next on the way, and that bone.

    One that ends a chain is its own next, and goes by the bone that leads to it.
    """
    body, aims = joint_map.body, {}
    tiny = 0.01 * max(rig.lengths[node] for node in joint_map.used() if rig.parents[node] >= 0)
    # A fork aims at its middle child, and a hand at its longest.
    for bone in sorted(
        range(1, len(body.joints)), key=lambda j: (not body.sides[j], body.lengths[j])
    ):
        start = joint_map.carriers[body.parents[bone]]
        if start >= 0 and joint_map.weights[bone]:
            end = max(joint_map.weights[bone])
            for node, child in pairwise(rig.line(end)[len(rig.shared_line([start, end])) - 1 :]):
                if rig.lengths[child] > tiny:
                    aims[node] = child, bone
    ends = {node: (node, j) for j, node in enumerate(joint_map.carriers) if node >= 0 and j}
    return ends | aims


def _guides(body: Body, poses: Array) -> Callable[[int, bool], tuple[Array, Array, Array]]:
    """For a bone: where it points in the T-pose, an axis across it, and that axis in `poses`."""
    bones = normalized(poses - poses[:, body.parents])
    across, up = (
        normalized(leftward(body, poses)),
        normalized(poses[:, body.trunk[-2]] - poses[:, 0]),
    )
    hips = normalized(poses[:, body.heading[0][0]] - poses[:, body.heading[0][1]])
    hinges = [j for j, kind in enumerate(body.kinds) if kind != "finger" and body.bends[j].any()]
    # A limb that stays straight shows no hinge, and is taken to be untwisted.
    trunk, lower = aligning(X, Y, across, up)[:, None], [body.children[j][0] for j in hinges]
    swung = swing_between(rotate(trunk, body.rest_directions[hinges]), bones[:, hinges])
    untwisted = np.nan_to_num(rotate(multiply(swung, trunk), body.bends[hinges]))
    bends = cross(bones[:, hinges], bones[:, lower]) + untwisted / 4
    hands = {hand.wrist: hand_rotation(body, hand.wrist, poses) for hand in body.hands}

    def guide(bone: int, is_end: bool) -> tuple[Array, Array, Array]:
        if not body.sides[bone]:
            return Y, X, hips if body.parents[bone] == 0 else across
        target, outward, line = body.rest_directions[bone], X * body.sides[bone], body.line(bone)
        if body.kinds[bone] == "finger":
            target, axis = (target, body.bends[bone]) if bone in limb_bones(body) else (outward, Z)
            return target, axis, rotate(next(hands[j] for j in line if j in hands), axis)
        if (hinge := next((joint for joint in line if joint in hinges), None)) is None:
            return outward, Y, up  # a collar
        if is_end and bone in body.feet:
            target = SMPL22.rest_directions[SMPL22.children[SMPL22.feet[body.sides[bone] < 0]][0]]
        elif is_end:
            target = Z if hinge in body.leg_joints else outward
        return target, body.bends[hinge], bends[:, hinges.index(hinge)]

    return guide


def _with_riders(joint_map: JointMap, rest: Array) -> tuple[Array, dict[int, Array]]:
    """The joints that their parent's rotation must place, and `rest` with no joint missing.

    They are ends that the rig lacks, and a fork's children, which some rigs move apart from it.
    The hips are left where they are, as the legs hang from them.
    """
    body, riders = joint_map.body, {}
    bones = rest - rest[list(body.parents)]
    limbs = [joint for joint in range(len(rest)) if joint in limb_bones(body)]
    size = usual_values(norm(bones[limbs]) / np.take(body.lengths, limbs))
    rest = rest.copy()
    if np.isnan(rest[0, 0]):  # a rig without legs
        lowest = np.isfinite(rest[:, 0]).argmax()
        rest[0] = rest[lowest] - size * body.rest_pose[lowest]
    for joint, parent in list(enumerate(body.parents))[1:]:
        weights, is_carried = joint_map.weights[joint], joint_map.carriers[parent] >= 0
        # A head's top may be a guess from the neck's line, or an End Site that points anywhere.
        is_guess = min(weights.values(), default=0) < 0 or not normalized(bones[joint])[1] > 0.5
        if joint_map.is_added(joint):
            bones[joint] = riders[joint] = size * body.offsets[joint]
        elif joint == body.trunk[-1] and is_carried and is_guess:
            bones[joint] = riders[joint] = Y * norm(bones[joint])
        elif not np.isfinite(bones[joint]).all():
            bones[joint] = size * body.offsets[joint]
        elif (
            is_carried
            and len(body.children[parent]) > 1
            and body.rides[joint]
            and joint not in body.heading[0]
        ):
            # Halfway along a bone that starts at the fork, it would double that bone's swing.
            is_pivot = len(weights) == 2 and joint_map.carriers[joint] != joint_map.carriers[parent]
            riders[joint] = bones[joint] * (_PIVOT_SHARE if is_pivot else 1)
        if joint in riders or np.isnan(rest[joint, 0]):
            rest[joint] = rest[parent] + riders.get(joint, bones[joint])
    return rest, riders


def _with_sided_arm(joint_map: JointMap, points: Array) -> JointMap:
    """An arm whose markers name no side goes to the side that it is on."""
    body = joint_map.body
    if not (joint_map.pelvis and joint_map.pelvis.has_one_arm):
        return joint_map
    poses, shoulder = joint_map.positions(points), body.heading[1][1]
    side = dot(poses[:, shoulder] - poses[:, body.parents[shoulder]], leftward(body, poses))
    if not usual_values(side) > 0:
        return joint_map
    arms = body.limbs["l_arm"] + body.limbs["r_arm"]
    order = [twin if joint in arms else joint for joint, twin in enumerate(body.mirror)]
    return replace(joint_map, weights=tuple(joint_map.weights[joint] for joint in order))


def _rest_from_places(joint_map: JointMap, poses: Array) -> Array | None:
    """SMPL's if these are its joints, the body's own if they are those, and else as measured."""
    body = joint_map.body
    measured, lengths = _measured(body, poses)
    hip = body.heading[0][0]

    names = [plain_name(name) for name in joint_map.names]
    if set(map(plain_name, SMPL22.joints)) <= set(names):
        smpl = dict(zip(map(plain_name, SMPL22.joints), SMPL22.rest_pose, strict=True))
        rest = joint_map.positions(np.array([[smpl.get(name, X * np.nan) for name in names]]))[0]
        if not norm(measured[hip] - normalized(rest[hip] - rest[0])) > 3 * _SAME_HIPS:
            return None if set(SMPL22.joints) <= set(body.joints) else rest
    elif set(map(plain_name, body.joints)) <= set(names) or joint_map.names[0] == "0":
        is_canonical = not (np.abs(lengths - body.lengths) > 0.002).any()
        if is_canonical or not norm(measured[hip] - body.rest_directions[hip]) > _SAME_HIPS:
            return None

    directions = np.where(np.isfinite(measured), measured, body.rest_directions)
    chest = max(trunk_forks(body))
    head = [joint for joint in body.trunk if joint > chest and body.lengths[joint]]
    head = head if body.top == "head_top" else head[1:]
    directions[[joint for joint in body.trunk[1:] if joint not in head]] = Y
    directions[head] = _looking_ahead(directions[head], lengths[head], bool(joint_map.pelvis))
    sizes = np.where(
        lengths > 0, lengths, np.multiply(body.lengths, usual_values(lengths / body.lengths))
    )
    rest = joint_places(
        body.parents, directions * sizes[:, None], np.tile(UNTURNED, (len(sizes), 1))
    )
    return rest if np.isfinite(rest).all() else None


def _measured(body: Body, poses: Array) -> tuple[Array, Array]:
    """The usual direction of the bones that a pelvis or chest carries, in its axes; all lengths."""
    lengths = norm(bones := poses - poses[:, body.parents])
    bones /= lengths[..., None]
    measured = np.full((len(body.joints), 3), np.nan)
    for fork, (left, right, guide) in trunk_forks(body).items():
        x = normalized(bones[:, left] - bones[:, right])
        z = normalized(cross(x, bones[:, guide]))
        y, carried = cross(z, x), [left, right]
        if fork:
            carried = [j for j in body.below(fork)[1:] if j not in limb_bones(body)]
            carried = [joint for joint in carried if body.kinds[joint] != "finger"]
        else:  # SMPL's spine leans back from its pelvis
            _, cos, sin = body.rest_directions[guide]
            y, z = cos * y - sin * z, sin * y + cos * z
        axes = np.stack([x, y, z], axis=1)[:, None]
        measured[carried] = usual_values(dot(axes, bones[:, carried, None]))
    even = normalized(measured + measured[list(body.mirror)] * (-1, 1, 1))
    return even, usual_values(lengths)


def _looking_ahead(bones: Array, lengths: Array, has_markers: bool) -> Array:
    """The head's usual bones, less what must be the person's own nod."""
    leans = np.degrees(arc_tangent(bones[:, 2], bones[:, 1]))
    bend = abs(leans[0] - leans[-1])
    kind = "through" if bend < 0.5 else "beside" if has_markers or bend > _BESIDE_DEGREES else "rig"
    _, y, z = (bones * np.nan_to_num(lengths, nan=1)[:, None]).sum(axis=0)
    lean = np.degrees(arc_tangent(z, y))
    kept = np.clip(lean, *_LEANS[kind])
    if kind == "rig":
        return rotate(about(X, np.radians(kept)), np.tile(Y, (len(bones), 1)))
    return rotate(about(X, np.radians(kept - lean)), bones)
