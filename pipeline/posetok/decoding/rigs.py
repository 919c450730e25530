"""Motion as a skeleton's rotations: BVH, SMPL's parameters and a robot's joint angles."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posetok.body.kinematics import (
    joint_places,
    on_source_rig,
    source_of,
    to_local,
    to_qpos,
)
from posetok.body.mapping import map_joints
from posetok.body.retarget import calibrated, retargeted, unretargeted
from posetok.body.rig import Rig
from posetok.body.rotations import (
    UNTURNED,
    UP_TO_Y,
    Array,
    continuous,
    inverse,
    multiply,
    norm,
    normalized,
    rotate,
    swing_between,
    to_rotvec,
)
from posetok.body.smpl import BODY_JOINTS, smpl_rig
from posetok.decoding.motion import Motion, completed
from posetok.errors import DataError, UsageError

_END_SITE_SHARE = 0.25  # of the last bone; importers draw a bone only if it has a length
_POSE_JOINTS = {"smpl": 24, "smplh": 52, "smplx": 55}
_BETAS = 16


class Animation(NamedTuple):
    """A row for each of a motion's stored frames, in the world and in the rig's unit."""

    rig: Rig
    places: Array  # (n, K, 3)
    rotations: Array  # (n, K, 4)
    unmatched: tuple[str, ...] = ()  # the body's joints whose motion the rig cannot show


def on_own_rig(motion: Motion, as_source: bool = False) -> Animation:
    """On the body's joints, in metres.

    One rotation cannot aim several bones. So each bone that leaves a fork such as
    the pelvis hangs from a node of its own at the same place, as in the CMU library's files.
    """
    body, (places, world, offsets) = motion.body, completed(motion)
    nodes: list[tuple[str, int, Array, int]] = []  # name, parent, offset, and the joint it lies at
    rotations, node_of = list[Array](), {-1: -1}
    for joint, parent in enumerate((-1, *body.parents[1:])):
        above, siblings = node_of[parent], body.children[parent] if joint else ()
        bone, turn = places[:, joint] - places[:, parent], world[:, parent]
        if body.kinds[joint] == "finger" and len(siblings) > 1:
            offsets[joint] = np.median(rotate(inverse(turn), bone), axis=0)
        elif siblings and body.kinds[joint] != "slide":
            # Aiming from where the parent has come to lie keeps wrong lengths from adding up.
            aim = swing_between(rotate(turn, offsets[joint]), bone)
            aim = multiply(np.where(np.isnan(aim), UNTURNED, aim), turn)
            places[:, joint] = places[:, parent] + rotate(aim, offsets[joint])
            if len(siblings) > 1:
                nodes.append((body.pivot_names[joint], above, np.zeros(3), parent))
                rotations.append(aim)
                above = len(nodes) - 1
            rotations[above][:] = aim
        node_of[joint] = len(nodes)
        nodes.append((body.source_names[joint], above, offsets[joint], joint))
        rotations.append(world[:, joint])
    names, parents, node_offsets, joints = zip(*nodes, strict=True)
    if as_source and motion.rotations is not None and "turns" in motion.facts:
        # These take the T-pose back to the rest pose that the source's own file has.
        turns = normalized(motion.facts["turns"])[list(joints)]
        rotations = list(map(multiply, rotations, inverse(turns)))
        node_offsets = tuple(rotate(turns[list(parents)], np.array(node_offsets)))
    rig, places = Rig.from_offsets(names, parents, node_offsets), places.astype(motion.places.dtype)
    return Animation(rig, places[:, joints], np.stack(rotations, axis=1, dtype=np.float32))


def driven(motion: Motion, rig: Rig, fits_steps: bool = True) -> Animation:
    """On another skeleton, whatever its rest pose. Joints that the body lacks follow their parents.

    If it `fits_steps`, the path is scaled to the rig's legs, and the feet keep to the floor.
    """
    body, motion = motion.body, motion if motion.has_floor else motion.grounded()
    joint_map = calibrated(
        map_joints(rig.names, body=body, rig=rig), np.empty((0, *rig.rest.shape))
    )
    carriers, rest = np.array(joint_map.carriers), motion.facts.get("rest")
    missing = np.flatnonzero(carriers < 0).tolist()
    if needed := [body.joints[joint] for joint in missing if joint in (0, *body.leg_joints)]:
        raise DataError(f"the rig has no joint for {', '.join(needed)}")
    places, rotations = retargeted(body, rest, motion.places, motion.rotations)
    places, world, _ = completed(replace(motion, places=places, rotations=rotations, facts={}))
    places, turned = unretargeted(body, joint_map.rest, places, world)
    assert turned is not None
    turned = turned if joint_map.turns is None else multiply(turned, inverse(joint_map.turns))

    lines = [rig.line(node) for node in carriers if node >= 0]
    top = next(node for node in reversed(lines[0]) if all(node in line for line in lines))
    joint_at = {top: 0} | {node: joint for joint, node in reversed([*enumerate(carriers)])}
    rotations = np.tile(UNTURNED, (len(places), len(rig.names), 1))
    offsets = np.tile(rig.offsets, (len(places), 1, 1))
    ends = [j for j in body.leg_joints or range(1, len(carriers)) if carriers[j] >= 0]
    theirs = norm(rig.rest[carriers[ends]] - rig.rest[carriers[np.take(body.parents, ends)]])
    scale = theirs.sum() / motion.lengths()[ends].sum() if fits_steps else 1.0
    moving = rig.below(top)
    for node in moving:
        joint, parent = joint_at.get(node), rig.parents[node]
        rotations[:, node] = rotations[:, parent] if joint is None else turned[:, joint]
    nodes = joint_places(rig.parents, offsets, rotations, rig.rest[0])
    for joint in (j for j, kind in enumerate(body.kinds) if kind == "slide" and j not in missing):
        parent, node = body.parents[joint], carriers[joint]
        goal = nodes[:, carriers[parent]] + (places[:, joint] - places[:, parent]) * scale
        nodes[:, rig.below(node)] += (goal - nodes[:, node])[:, None]

    # Rigs differ in where they put the pelvis, but agree on the hips.
    anchors = list(body.heading[0]) if body.is_human else [0]
    anchors = anchors if (carriers[anchors] >= 0).all() else [0]
    shift = places[:, anchors].mean(axis=1) * scale - nodes[:, carriers[anchors]].mean(axis=1)
    feet = [joint for foot in body.feet for joint in body.below(foot) if carriers[joint] >= 0]
    if fits_steps and body.is_human and feet:
        sole = 0 if motion.facts else rig.rest[carriers[feet], 1].min() - rig.rest[moving, 1].min()
        lowest = places[:, feet, 1].min(axis=1) * scale + sole
        shift[:, 1] = lowest - nodes[:, carriers[feet], 1].min(axis=1)
    nodes[:, moving] += shift[:, None]
    # A joint that ends a chain has nothing to show, unless the tokens hold its rotation.
    lost = [j for j in missing if body.children[j] or motion.rotations is not None]
    unmatched = tuple(body.joints[joint] for joint in lost if motion.seen[:, joint].any())
    return Animation(rig, nodes, rotations, unmatched)


def _with_up(up: str, places: Array, rotations: Array) -> tuple[Array, Array]:
    turn = inverse(UP_TO_Y[up])
    return rotate(turn, places), multiply(turn, rotations)


def write_smpl(path: Path, motion: Motion) -> None:
    """AMASS's keys. Unless it is restored, the motion is SMPL-X's with +z up, as AMASS has it."""
    facts, body = motion.facts, motion.body
    if not body.is_human:
        raise UsageError(f"SMPL is a human body, and {body.name} is not. Write a .bvh or .glb")
    model = facts.get("model", "smplx")
    model = "smplh" if model == "smpl" and body.hands else model
    rig = smpl_rig(model, bool(body.hands))
    _, places, world, _ = driven(motion, rig, fits_steps=not facts)
    root, world = _with_up(facts.get("up", "+z"), places[:, 0], world)
    angles = to_rotvec(to_local(rig.parents, world))
    poses = np.zeros((len(angles), _POSE_JOINTS[model], 3))
    poses[:, :BODY_JOINTS] = angles[:, :BODY_JOINTS]
    poses[:, poses.shape[1] + BODY_JOINTS - len(rig.names) :] = angles[:, BODY_JOINTS:]
    rows = motion.rows_at(np.arange(motion.first, motion.frames))
    with path.open("wb") as file:
        np.savez(
            file,
            poses=poses[rows].reshape(len(rows), -1),
            trans=root[rows] - rig.rest[0],
            betas=np.array(facts.get("betas", [0] * _BETAS), np.float64),
            gender=facts.get("gender", "neutral"),
            mocap_framerate=float(motion.fps),
            surface_model_type=model,
        )


def write_qpos(path: Path, motion: Motion, quaternion: str | None) -> None:
    """A row a frame: the root's position and quaternion, then the joint angles."""
    body, facts = motion.body, motion.facts
    if not body.columns:
        raise UsageError(f"a .csv holds a robot's joint angles, and {body.name} has no hinges")
    if (quaternion := quaternion or facts.get("quaternion")) is None:
        raise UsageError(
            "tools differ in the order of a quaternion's parts. Give --restore for the source's, "
            "or --set source.quaternion=xyzw or wxyz"
        )
    places, world, _ = completed(motion)
    up = facts["up"] if "source" in facts else source_of(body).up
    rows = to_qpos(body, *_with_up(up, places, world))
    rows[:, :3] /= facts.get("metres", 1)
    turns = continuous(rows[:, 3:7]) * (-1 if rows[0, 6] < 0 else 1)
    rows[:, 3:7] = turns[:, ["xyzw".index(part) for part in quaternion]]
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for ids in motion.blocks():
            np.savetxt(file, rows[motion.rows_at(ids)], "%.8f", ",")


def write_bvh(path: Path, motion: Motion, metres: float | None) -> None:
    """`metres` is the length of the file's unit: by default 1, or the source's if restored."""
    body, facts = motion.body, motion.facts
    metres = metres or facts.get("metres", 1)
    if body.source:
        metres = body.source.metres if metres == facts.get("metres") else metres
        rig, offsets = body.source.rig, body.source.rig.offsets * body.source.metres
        # Another performer of the same rig has bones of other lengths.
        nodes = body.source.joints
        for joint, (node, length) in enumerate(zip(nodes, motion.lengths(), strict=True)):
            is_bone = (
                body.kinds[joint] != "slide" and rig.parents[node] == nodes[body.parents[joint]]
            )
            if is_bone and (usual := rig.lengths[node] * body.source.metres):
                offsets[node] *= length / usual if abs(length - usual) > 0.02 * usual + 1e-4 else 1
        rig = Rig.from_offsets(rig.names, rig.parents, offsets, rig.ends)
        places, world = on_source_rig(body, *completed(motion)[:2])
    else:
        rig, places, world, _ = on_own_rig(motion, as_source=facts.get("source") == "bvh")
    up = facts["up"] if facts.get("source") == "bvh" else "+y"
    root, *above = rig.line(rig.names.index(body.source_names[0]))
    # Many readers take position channels on the root alone or on every joint, but no mixture.
    all_move, order = "slide" in body.kinds or bool(above), list[int]()
    lines = list(_lines(rig, root, rig.offsets / metres, all_move, order))
    columns = []
    for node in order:
        parent, move = rig.parents[node], places[:, node]
        back = inverse(world[:, parent]) if node != root else inverse(UP_TO_Y[up])
        if all_move or node == root:
            columns.append(rotate(back, move - places[:, parent] * (node != root)) / metres)
        columns.append(euler_degrees(multiply(back, world[:, node])).astype(np.float32))
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in ("HIERARCHY", *lines, "MOTION"))
        file.write(f"Frames: {motion.frames - motion.first}\nFrame Time: {1 / motion.fps:.10f}\n")
        for rows in map(motion.rows_at, motion.blocks()):
            values = np.hstack([column[rows] for column in columns], dtype=float)
            np.savetxt(file, values.round(5) + 0, "%.5f")  # Adding 0 turns -0.0 into 0.0.


def _lines(rig: Rig, top: int, offsets: Array, all_move: bool, order: list[int]) -> Iterator[str]:
    """The hierarchy from a joint down. Adds those that have channels to `order`."""
    waiting = [(top, 0, False)]
    while waiting:
        node, depth, is_done = waiting.pop()
        children, name = rig.children(node), re.sub(r"[\s{}]", "_", rig.names[node])
        lines = ["}"]
        if node in rig.ends:
            lines = ["End Site", "{", f"\t{_offset(offsets[node])}", "}"]
        elif not is_done:
            moves = "6 Xposition Yposition Zposition" if all_move or node == top else "3"
            lines = [f"{'JOINT' if depth else 'ROOT'} {name}", "{", f"\t{_offset(offsets[node])}"]
            lines.append(f"\tCHANNELS {moves} Zrotation Xrotation Yrotation")
            if not children:
                tip = _offset(offsets[node] * _END_SITE_SHARE)
                lines += ["\tEnd Site", "\t{", f"\t\t{tip}", "\t}"]
            order.append(node)
            waiting += [(node, depth, True), *((c, depth + 1, False) for c in reversed(children))]
        yield from ("\t" * depth + line for line in lines)


def _offset(offset: Array) -> str:
    return "OFFSET {:z.6f} {:z.6f} {:z.6f}".format(*offset)


def euler_degrees(rotations: Array) -> Array:
    """Angles about z, x and y, as near to the frame before as the rotation allows."""
    from scipy.spatial.transform import Rotation

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # The angles are right all the same.
        first = Rotation.from_quat(rotations).as_euler("ZXY")
    second = first * [1, -1, 1] + np.pi  # the same rotation
    same, other = (np.abs(_wrapped(each[1:] - first[:-1])).sum(axis=1) for each in (first, second))
    starts_second = np.abs(_wrapped(second[0])).sum() < np.abs(first[0]).sum()
    is_second = np.logical_xor.accumulate(np.append(starts_second, other < same))
    return np.degrees(np.unwrap(_wrapped(np.where(is_second[:, None], second, first)), axis=0))


def _wrapped(angles: Array) -> Array:
    return (angles + np.pi) % (2 * np.pi) - np.pi
