"""Small skeletons that are no person's, as BVH and URDF text."""

import numpy as np
from scipy.spatial.transform import Rotation


def lizard(tail=4):
    """Each joint's name, parent and offset in cm. It faces +x, under a root that stays still."""
    joints = [("World", None, (0, 0, 0)), ("Hips", "World", (0, 10, 0))]
    joints += [("Spine", "Hips", (12, 0, 0)), ("Chest", "Spine", (12, 0, 0))]
    joints += [("Neck", "Chest", (0, 0, 0)), ("Head", "Neck", (8, 3, 0))]
    joints += [("Tongue(é)", "Head", (4, 0, 0))]
    for side, z in ("L", -1), ("R", 1):
        for limb, at in ("Front", "Chest"), ("Back", "Hips"):
            hip, knee, paw = (f"{limb}{part}.{side}" for part in ("Hip", "Knee", "Paw"))
            joints += [
                (hip, at, (0, 0, 4 * z)),
                (knee, hip, (0, -4, 5 * z)),
                (paw, knee, (0, -6, 0)),
            ]
    names = ["Hips", *(f"Tail_r{number}" for number in range(tail))]
    return joints + [(names[n + 1], names[n], (-24 / tail, 0, 0)) for n in range(tail)]


def bvh(joints, frames=40, seed=0, scale=1):
    """It walks along +x while every joint sways, and a tongue slides. Also its joints' places."""
    random, wave = np.random.default_rng(seed), np.sin(np.arange(frames) / 5)[:, None]
    lines, columns, places, turns = ["HIERARCHY"], [], {None: 0}, {None: Rotation.identity(frames)}

    def add(name, parent, offset):
        shift = scale * (np.add(offset, 0 * wave) + (wave + 1) * (2, 0, 0) * ("Tongue" in name))
        shift[:, 0] += scale * np.arange(frames) * (name == "Hips")
        degrees = wave * random.uniform(-12, 12, 3) * (name != "World") * min(1, 30 / len(joints))
        places[name] = places[parent] + turns[parent].apply(shift)
        turns[name] = turns[parent] * Rotation.from_euler("ZXY", degrees, degrees=True)
        columns.extend([shift, degrees])
        lines.extend([f"{'JOINT' if parent else 'ROOT'} {name}", "{"])
        lines.append("OFFSET {} {} {}".format(*np.multiply(offset, scale)))
        lines.append("CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation")
        children = [joint for joint in joints if joint[1] == name]
        for child in children:
            add(*child)
        if not children:
            lines.extend(["End Site", "{", f"OFFSET {2 * scale * ('Paw' in name)} 0 0", "}"])
        lines.append("}")

    add(*joints[0])
    lines += ["MOTION", f"Frames: {frames}", "Frame Time: 0.0333333"]
    lines += [" ".join(f"{value:.5f}" for value in row) for row in np.hstack(columns)]
    return "\n".join(lines) + "\n", {name: places[name] for name, *_ in joints}


# Name, type, parent, origin, roll-pitch-yaw, axis and limits. They are not listed parents first.
ROBOT = [
    ("left_knee", "revolute", "left_hip", "0.02 0 -0.3", "0 0.2 0", "0 1 0", (0.1, 3.6)),
    ("left_hip", "revolute", "base", "0 0.1 -0.1", "0.1 -0.2 0.3", "0 1 0", (-1.5, 1.5)),
    ("right_hip", "revolute", "base", "0 -0.1 -0.1", "-0.1 -0.2 -0.3", "0 1 0", (-1.5, 1.5)),
    ("right_knee", "revolute", "right_hip", "0.02 0 -0.3", "0 0.2 0", "0 1 0", (0.1, 3.6)),
    ("left_sole", "fixed", "left_knee", "0 0 -0.3", "0 0 0", "1 0 0", None),
    ("right_sole", "fixed", "right_knee", "0 0 -0.3", "0 0 0", "1 0 0", None),
    ("mast", "prismatic", "base", "0 0 0.2", "0 0.1 0", "0 0 1", (0, 0.3)),
    ("head", "continuous", "mast", "0 0 0", "0 0 0", "0 0.6 0.8", None),
    ("camera", "fixed", "head", "0.1 0 0.05", "0 0.5 0", "1 0 0", None),
]


def urdf(joints=ROBOT):
    inertial = (
        '<inertial><mass value="1"/>'
        '<inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    )
    text = f'<robot name="walker"><link name="base">{inertial}</link>'
    for name, kind, parent, xyz, rpy, axis, limits in joints:
        limit = (
            '<limit lower="{}" upper="{}" effort="1" velocity="1"/>'.format(*limits)
            if limits
            else ""
        )
        text += (
            f'<link name="{name}">{inertial}</link><joint name="{name}_joint" type="{kind}">'
            f'<parent link="{parent}"/><child link="{name}"/><origin xyz="{xyz}" rpy="{rpy}"/>'
            f'<axis xyz="{axis}"/>{limit}</joint>\n'
        )
    return text + "</robot>"


def qpos(frames=40):
    """Rows for that robot, with the quaternion as xyzw."""
    seconds = np.arange(frames)[:, None] / 30
    limits = [row[-1] or (-3, 3) for row in ROBOT if row[1] != "fixed"]
    shares = 0.5 + 0.49 * np.sin(2 * seconds + np.arange(len(limits)))
    values = np.array(limits)[:, 0] + shares * np.ptp(limits, axis=1)
    root = Rotation.from_rotvec(seconds * (0.1, 0.1, 1)).as_quat()
    return np.hstack([seconds * (0.5, 0.1, 0) + (0, 0, 0.8), root, values])


def is_symmetric(body):
    traits = list(zip(body.lengths, body.spread, body.spacings_mm, body.kinds, strict=True))
    return all(
        traits[joint] == traits[twin]
        and np.array_equal(body.usual[joint], np.multiply(body.usual[twin], (-1, 1, 1)))
        and body.mirror[body.parents[joint]] == body.parents[twin]
        for joint, twin in enumerate(body.mirror)
    )
