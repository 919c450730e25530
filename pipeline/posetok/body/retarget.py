"""From a human source's rest pose to the body's, and back, so one motion gives one set of tokens.

Rigs agree on where a limb points, but not on where they put the hips, spine, head, collars, toes
and knuckles. So a limb keeps its direction, and its joint's rotation takes up the difference
between the rest poses. Every other bone is turned by that difference, in the axes that carry it.
Those axes are the parent's rotation where it is given. Otherwise they come from lines that the
turning leaves as they are, such as that from hip to hip, so it can be undone from places alone.

A rest pose is a T-pose, +y up, facing +z. A rig states one, though it may hold its arms down, or
be no pose at all, with every bone along one axis. Of a source with places alone, only what does
not change with the pose can be measured.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import compress, pairwise

import numpy as np
from numpy.typing import ArrayLike

from posetok.body import kinematics
from posetok.body import rotations as quat
from posetok.body.body import SMPL22, Body, Rig, some_of
from posetok.body.kinematics import hand_rotation, leftward, local_offsets, trunk_forks
from posetok.body.mapping import JointMap, other_skeleton
from posetok.body.names import plain_name
from posetok.body.rotations import MIRROR, Array, X, Y, Z, cross, dot, median, norm, normalized

# Distances between unit vectors, which are nearly radians.
_SAME, _STRAIGHT_ENOUGH, _ALIKE = 0.03, 0.15, 0.26
_ON_AXIS, _NEAR_AXIS, _STANDING, _BESIDE = 0.02, 0.45, 0.6, 0.6
# The sines by which the line from the neck to the head's top leans ahead in one who looks ahead:
# if it leads through the face, if the face is a joint beside it, and if it is a rig's.
_LEANS = {"through": (0, 0.7071), "beside": (0.0872, 0.4226), "rig": (0, 0.0872)}
_PIVOT_SHARE = 0.4


def retargeted(
    body: Body,
    rest: ArrayLike | None,
    poses: Array,
    rotations: Array | None = None,
    travels: ArrayLike = True,
    is_back: bool = False,
) -> tuple[Array, Array | None]:
    """(..., J, 3) poses and their rotations, as a skeleton with the body's rest pose has them.

    `rest` is the source's, (J, 3) at any size. Bones keep their lengths, and poses their axes.
    Where `travels`, the root moves so that the legs stay where they are.
    The way back must be given rotations exactly if the way there was.
    """
    if rest is None:
        return poses, rotations
    key = np.asarray(rest, np.float64).tobytes()
    start, turns, limb_turns, shift = _change(body, key, rotations is not None, is_back)
    poses = np.asfortranarray(poses)
    bones, moves = poses - poses[..., body.parents, :], np.zeros_like(poses)
    own = [j for j in range(1, len(turns)) if j not in _limb_bones(body) and turns[j, 3] < 1 - 1e-9]
    if rotations is None:
        axes = _carrying_axes(body, poses, start, [0, *own])
    else:
        axes = np.asfortranarray(rotations[..., np.take(body.parents, [0, *own]), :])
        rotations = quat.multiply(rotations, limb_turns).astype(rotations.dtype)
    in_world = np.empty_like(axes[..., 1:, :])
    in_world[..., :3] = quat.rotate(axes[..., 1:, :], turns[own, :3].astype(axes.dtype))
    in_world[..., 3] = turns[own, 3]
    moves[..., own, :] = quat.rotate(in_world, bones[..., own, :]) - bones[..., own, :]
    reach = norm(bones[..., trunk_forks(body)[0][2], :]) * travels
    moves[..., 0, :] = quat.rotate(axes[..., 0, :], shift) * reach[..., None]
    moves[np.isnan(moves)] = 0
    for joint, parent in list(enumerate(body.parents))[1:]:
        moves[..., joint, :] += moves[..., parent, :]
    return poses + moves, rotations


unretargeted = partial(retargeted, is_back=True)


@cache
def _limb_bones(body: Body) -> list[int]:
    """The bones that point the same way in every rig, by the joints at their ends."""
    alike = [(j, up) for j, up in enumerate(body.parents) if body.kinds[j] == body.kinds[up]]
    return [joint for joint, parent in alike if body.bends[[joint, parent]].any()]


@lru_cache(maxsize=64)
def _change(body: Body, rest: bytes, has_rotations: bool, is_back: bool) -> tuple[Array, ...]:
    """The first pose's directions, the turns of bones and of limb joints, and the root's shift."""
    pose = np.frombuffer(rest).reshape(len(body.joints), 3)
    bones, target, limbs = pose - pose[list(body.parents)], body.rest_directions, _limb_bones(body)
    lengths = norm(bones)
    source = np.where(lengths[:, None] > 0, normalized(bones), target)
    # Turns that are the same on both sides leave the lines across the body as they are.
    even = normalized(source + source[list(body.mirror)] * MIRROR)
    even = np.where(norm(even - target)[:, None] > _SAME, even, target)
    hip, _, guide = trunk_forks(body)[0]  # the shift is in lengths of this guide
    shift = (even[hip] - target[hip]) * (0, 1, 1) * lengths[hip] / (lengths[guide] or np.inf)
    start, end = (source if has_rotations else even), target
    if is_back:
        start, end, shift = end, start, -shift
    turns, limb_turns = quat.swing_between(start, end), np.tile(quat.UNTURNED, (len(pose), 1))
    # A finger's last joint has no bone of its own to go by.
    tips = [finger[-1] for hand in body.hands for finger in hand.fingers]
    limb_turns[[*np.take(body.parents, limbs), *tips]] = quat.inverse(turns[limbs + tips])
    return start, turns, limb_turns, shift


def _carrying_axes(body: Body, poses: Array, rest: Array, joints: list[int]) -> Array:
    """(..., joints, 4) from places alone, which give axes only to a pelvis, a chest and a hand."""
    forks, wrists = trunk_forks(body), [hand.wrist for hand in body.hands]
    lefts, rights, guides = map(list, zip(*forks.values(), strict=True))
    bones = poses - poses[..., body.parents, :]
    across = normalized(bones[..., lefts, :]) - normalized(bones[..., rights, :])
    across = np.where(np.isnan(across), across[..., ::-1, :], across)
    trunk = quat.aligning(X, rest[guides], across, bones[..., guides, :])
    hands = (hand_rotation(body, wrist, poses, rest)[..., None, :] for wrist in wrists)
    carriers = [*forks, *wrists]

    def carrier(bone: int) -> int:
        above = (joint for joint in reversed(body.line(bone)[:-1]) if joint in carriers)
        return guides.index(bone) if bone in guides else carriers.index(next(above, 0))

    axes = np.concatenate([trunk, *hands], axis=-2, dtype=poses.dtype)
    return axes[..., list(map(carrier, joints)), :]


@np.errstate(all="ignore")
def calibrated(joint_map: JointMap, points: Array, rotations: Array | None = None) -> JointMap:
    """With the rest pose that a sample of the source's points and their rotations shows."""
    body, rig, points = joint_map.body, joint_map.rig, points.astype(np.float64)
    rotations = rotations if len(points) else np.empty((0, points.shape[1], 4))
    if not body.has_standard_joints:
        if rig and rotations is not None and len(points):
            _require_same_rest(joint_map, points, rotations)
        return joint_map
    if rig and rotations is not None:
        return _t_posed(joint_map, rig, points, rotations.astype(np.float64))
    if joint_map.pelvis and joint_map.pelvis.has_one_arm:
        # An arm whose markers name no side was taken as the right one, and may be on the left.
        poses, shoulder = joint_map.positions(points), body.heading[1][1]
        outward = poses[:, shoulder] - poses[:, body.parents[shoulder]]
        if median(dot(outward, leftward(body, poses))) > 0:
            arms, weights = body.limbs["l_arm"] + body.limbs["r_arm"], joint_map.weights
            swapped = (weights[twin if twin in arms else j] for j, twin in enumerate(body.mirror))
            joint_map = replace(joint_map, weights=tuple(swapped))
    return replace(joint_map, rest=_rest_from_places(joint_map, joint_map.positions(points)))


def _require_same_rest(joint_map: JointMap, points: Array, rotations: Array) -> None:
    """Rotations away from another rest pose would give a wrong pose."""
    body, turned = joint_map.body, joint_map.rotations(points, rotations)
    offsets = median(local_offsets(body.parents, joint_map.positions(points), turned))
    misses = norm(normalized(offsets) - body.rest_directions) * ~body.is_slide
    differs = (misses > _NEAR_AXIS) & (1000 * misses * body.lengths > body.tolerances_mm)
    if names := list(compress(body.source_names, differs)):
        raise other_skeleton(body, f"it has another rest pose at {some_of(names)}")


def _t_posed(joint_map: JointMap, rig: Rig, points: Array, rotations: Array) -> JointMap:
    # Position channels and scales may differ from the stated offsets.
    body, usual = joint_map.body, median(local_offsets(rig.parents, points, rotations))
    differs = (norm(usual - rig.offsets) > 0.02 * norm(rig.offsets)) & (np.array(rig.parents) >= 0)
    offsets = np.where(differs[:, None], usual, rig.offsets)
    rig = Rig.from_offsets(rig.names, rig.parents, offsets, rig.ends)
    zero_pose, aims = joint_map.positions(rig.rest[None])[0], _aims(joint_map, rig)
    upright = _upright(body, zero_pose)
    own = _turns_from_motion(joint_map, rig, aims, points, rotations) if upright is None else {}
    palms = {joint_map.carriers[hand.wrist]: hand.wrist for hand in body.hands}
    turns = np.tile(quat.UNTURNED if upright is None else upright, (len(rig.names), 1))
    for node, parent in enumerate(rig.parents):
        turn = own.get(node, turns[parent if parent >= 0 else node])
        child, bone = aims.get(node, (node, 0))
        if upright is not None and child != node and bone in _limb_bones(body):
            along, target = normalized(offsets[child]), body.rest_directions[bone]
            is_bent = norm(quat.rotate(turn, along) - target) > _STRAIGHT_ENOUGH
            turn = quat.aimed(turn, along, target) if is_bent else turn
        if node in palms:
            flat = quat.inverse(hand_rotation(body, palms[node], zero_pose))
            turn = flat if quat.angle_between(flat, turn) > _NEAR_AXIS else turn
        turns[node] = turn
    places = kinematics.joint_places(rig.parents, offsets, turns, rig.rest[0])
    joint_map = _with_riders(joint_map, joint_map.positions(places[None])[0])
    return replace(joint_map, turns=quat.inverse(turns[joint_map.carriers]))


def _turns_from_motion(
    joint_map: JointMap, rig: Rig, aims: dict[int, tuple[int, int]], points: Array, rotations: Array
) -> dict[int, Array]:
    """Each joint's rotation in the T-pose, from its bone and from how the motion bends it."""
    body, nodes = joint_map.body, list(aims)
    children, bones = np.transpose(list(aims.values()))
    is_end = np.equal(children, nodes)
    for at in np.flatnonzero(is_end & np.isin(bones, body.feet)):
        children[at] = max(rig.children(nodes[at]) or [nodes[at]], key=rig.lengths.__getitem__)
    along, guide = normalized(rig.offsets[children]), _guides(body, joint_map.positions(points))
    targets, axes, world = map(np.array, zip(*map(guide, bones, is_end), strict=True))
    back = quat.inverse(rotations[:, nodes])
    hints = np.nansum(quat.rotate(back, world.swapaxes(0, 1)), axis=0)

    # An end's offset may be a mere placeholder. All ends but feet continue their limb.
    leading = normalized(points[:, nodes] - points[:, np.take(rig.parents, nodes)])
    seen = normalized(np.nansum(quat.rotate(back, leading), axis=0))
    continues = [not {*body.line(bone)} & {*body.feet} for bone in bones]
    is_astray = (is_end | np.isin(children, list(rig.ends))) & continues & (dot(seen, along) < 0.5)
    along[is_astray] = _axis(seen[is_astray])
    # Most such rigs give each joint axes of its own, along and across its bone.
    misses = norm(along - _axis(along))
    if (misses[np.isin(bones, body.leg_joints) & ~is_end] < _ON_AXIS).all():
        is_near = misses < _NEAR_AXIS
        along[is_near] = _axis(along[is_near])
        hints[is_near] = _axis(hints - along * dot(hints, along)[:, None])[is_near]
    turns = quat.aligning(along, hints, targets, axes)
    # Without motion to go by, a bone is turned the shortest way.
    turns = np.where(np.isnan(turns), quat.swing_between(along, targets), turns)
    return {node: turn for node, turn in zip(nodes, turns, strict=True) if np.isfinite(turn[0])}


def _axis(vectors: Array) -> Array:
    """The coordinate axis nearest to each."""
    return np.asarray(np.sign(vectors) * np.eye(3)[np.abs(vectors).argmax(axis=-1)])


def _upright(body: Body, pose: Array) -> Array | None:
    """The rotation that stands this pose up facing +z; None if it is no standing pose."""
    bones, spine, legs = pose - pose[list(body.parents)], list(body.trunk[1:-1]), body.leg_joints
    lines = normalized([np.nansum([*bones[spine], *-bones[legs]], axis=0), leftward(body, pose)])
    up, left = np.where(norm(lines - _axis(lines))[:, None] < _NEAR_AXIS, _axis(lines), lines)
    turn = quat.aligning(up, left, Y, X)
    bones = quat.rotate(turn, normalized(bones))
    limbs = [joint for joint in _limb_bones(body) if not body.is_finger[joint]]
    is_not = (
        (norm(bones[legs] + Y) > _STANDING).any()
        or (norm(bones[spine] - Y) > 1.5 * _STANDING).any()
        or (bones[limbs, 1] > 0.5).any()
        or (norm(bones - bones[list(body.mirror)] * MIRROR)[limbs] > 2 * _STRAIGHT_ENOUGH).any()
    )
    return None if is_not or not np.isfinite(turn).all() else turn


def _aims(joint_map: JointMap, rig: Rig) -> dict[int, tuple[int, int]]:
    """For the rig's joints that aim a bone of the body: the next on the way, and that bone.

    One that ends a chain is its own next, and goes by the bone that leads to it.
    """
    body, aims = joint_map.body, {}
    tiny = 0.01 * max(rig.lengths[node] for node in joint_map.used() if rig.parents[node] >= 0)
    # A fork aims at its middle child, and a hand at its longest.
    bones = range(1, len(body.joints))
    for bone in sorted(bones, key=lambda bone: (not body.sides[bone], body.lengths[bone])):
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
    across, up = normalized([leftward(body, poses), poses[:, body.trunk[-2]] - poses[:, 0]])
    hips = normalized(poses[:, body.heading[0][0]] - poses[:, body.heading[0][1]])
    hinges = [j for j, kind in enumerate(body.kinds) if kind != "finger" and body.bends[j].any()]
    # A limb that stays straight shows no hinge, and is taken to be untwisted.
    trunk, lower = quat.aligning(X, Y, across, up)[:, None], [body.children[j][0] for j in hinges]
    swung = quat.aimed(trunk, body.rest_directions[hinges], bones[:, hinges])
    untwisted = np.nan_to_num(quat.rotate(swung, body.bends[hinges]))
    bends = cross(bones[:, hinges], bones[:, lower]) + untwisted / 4
    hands = {hand.wrist: hand_rotation(body, hand.wrist, poses) for hand in body.hands}

    def guide(bone: int, is_end: bool) -> tuple[Array, Array, Array]:
        if not body.sides[bone]:
            return Y, X, hips if body.parents[bone] == 0 else across
        target, outward, line = body.rest_directions[bone], X * body.sides[bone], body.line(bone)
        if body.is_finger[bone]:
            target, axis = (target, body.bends[bone]) if bone in _limb_bones(body) else (outward, Z)
            return target, axis, quat.rotate(next(hands[j] for j in line if j in hands), axis)
        if (hinge := next((joint for joint in line if joint in hinges), None)) is None:
            return outward, Y, up  # a collar
        if is_end and bone in body.feet:
            target = SMPL22.rest_directions[SMPL22.children[SMPL22.feet[body.sides[bone] < 0]][0]]
        elif is_end:
            target = Z if hinge in body.leg_joints else outward
        return target, body.bends[hinge], bends[:, hinges.index(hinge)]

    return guide


def _with_riders(joint_map: JointMap, rest: Array) -> JointMap:
    """With this rest pose, completed, and the joints that their parent's rotation must place.

    They are ends that the rig lacks, and a fork's children, which some rigs move apart from it.
    The hips are left where they are, as the legs hang from them.
    """
    body, riders = joint_map.body, {}
    bones = rest - rest[list(body.parents)]
    size = median((norm(bones) / body.lengths)[_limb_bones(body)])
    if np.isnan(rest[0, 0]):  # a rig without legs
        lowest = np.isfinite(rest[:, 0]).argmax()
        rest[0] = rest[lowest] - size * body.rest_pose[lowest]
    for joint, parent in list(enumerate(body.parents))[1:]:
        weights, carrier = joint_map.weights[joint], joint_map.carriers[parent]
        # A head's top may be a guess from the neck's line, or an End Site that points anywhere.
        is_guess = min(weights.values(), default=0) < 0 or not normalized(bones[joint])[1] > 0.5
        is_forked = len(body.children[parent]) > 1 and joint not in body.heading[0]
        if joint_map.is_added(joint):
            riders[joint] = size * body.offsets[joint]
        elif joint == body.trunk[-1] and carrier >= 0 and is_guess:
            riders[joint] = Y * norm(bones[joint])
        elif not np.isfinite(bones[joint]).all():
            bones[joint] = size * body.offsets[joint]
        elif carrier >= 0 and is_forked and body.rides[joint]:
            # Halfway along a bone that starts at the fork, it would double that bone's swing.
            is_pivot = len(weights) == 2 and joint_map.carriers[joint] != carrier
            riders[joint] = bones[joint] * (_PIVOT_SHARE if is_pivot else 1)
        if joint in riders or np.isnan(rest[joint, 0]):
            rest[joint] = rest[parent] + riders.get(joint, bones[joint])
    return replace(joint_map, rest=rest, riders=riders)


def _rest_from_places(joint_map: JointMap, poses: Array) -> Array | None:
    """SMPL's if these are its joints, the body's own if they are like those, or as measured."""
    body, names = joint_map.body, [plain_name(name) for name in joint_map.names]
    directions, bones = body.rest_directions.copy(), poses - poses[:, body.parents]
    lengths, chest = median(norm(bones)), max(trunk_forks(body))
    is_own = set(map(plain_name, body.joints)) <= set(names) or names[0] == "0"
    if is_own and not (np.abs(lengths - body.lengths) > 0.002).any():
        return None  # it is ours already
    # The bones that a pelvis or a chest carries, in its axes.
    upper = [j for j in body.below(chest)[1:] if not body.is_finger[j]]
    own = [*body.heading[0], *(joint for joint in upper if joint not in _limb_bones(body))]
    directions[list(body.trunk[1:])[body.trunk.index(chest) - 1 :]] = Y
    axes = _carrying_axes(body, poses, directions, own)
    measured = np.full_like(directions, np.nan)
    measured[own] = median(quat.rotate(quat.inverse(axes), normalized(bones[:, own])))
    measured = normalized(measured + measured[list(body.mirror)] * MIRROR)

    smpl, hip = dict(zip(map(plain_name, SMPL22.joints), SMPL22.rest_pose, strict=True)), own[0]
    is_smpl = set(SMPL22.joints) <= set(body.joints)
    if is_own and is_smpl:
        if not norm(measured[hip] - body.rest_directions[hip]) > 2 * _ALIKE:
            return None
    elif smpl.keys() <= set(names):
        rest = joint_map.positions(np.array([[smpl.get(name, X * np.nan) for name in names]]))[0]
        if not norm(measured[hip] - normalized(rest[hip] - rest[0])) > 2 * _ALIKE:
            return None if is_smpl else rest

    directions = np.where(np.isfinite(measured), measured, body.rest_directions)
    head = [joint for joint in body.trunk if joint > chest][body.top != "head_top" :]
    directions[[joint for joint in body.trunk[1:] if joint not in head]] = Y
    directions[head] = _looking_ahead(directions[head], lengths[head], bool(joint_map.pelvis))
    if is_own and norm(directions - body.rest_directions).max() < _ALIKE:
        return None
    sizes = np.where(lengths > 0, lengths, median(lengths / body.lengths) * np.array(body.lengths))
    rest = Rig.from_offsets(body.joints, body.rig.parents, directions * sizes[:, None]).rest
    return rest if np.isfinite(rest).all() else None


def _looking_ahead(bones: Array, lengths: Array, has_markers: bool) -> Array:
    """The head's usual bones, less what must be the person's own nod."""
    bend = norm(bones[0] - bones[-1])
    kind = "through" if bend < 0.01 else "beside" if has_markers or bend > _BESIDE else "rig"
    line = normalized((bones * np.nan_to_num(lengths, nan=1)[:, None]).sum(axis=0))
    ahead = np.clip(line[2] if line[1] > 0 else np.sign(line[2]), *_LEANS[kind])
    kept = np.array([0, np.sqrt(1 - ahead * ahead), ahead])
    return kept if kind == "rig" else quat.rotate(quat.swing_between(line, kept), bones)
