"""docs/motion.md, followed one token and one frame at a time, with scipy's splines."""

import math
import re

import numpy as np
from scipy.interpolate import CubicHermiteSpline, PchipInterpolator

from posetok.body.body import BODIES


def place(body, joint, ring, around):
    """In mm."""
    if joint == "pelvis":
        angle = angle_on_ring(around, max(round(2 * math.pi * ring), 1))
        return 20 * ring * np.array([math.sin(angle), 0, math.cos(angle)])
    bone = body.bones[joint]
    has_children = any(other.parent == joint for other in body.bones.values())
    spacing = (20 if bone.length > 0.33 else 16) if has_children else 23
    last = max(round(math.pi * 1000 * bone.length / spacing), 24)
    polar = math.pi * ring / last
    angle = angle_on_ring(around, max(round(2 * last * math.sin(polar)), 1))
    pole = np.array(bone.usual) / np.linalg.norm(bone.usual)
    first = np.array([0.0, 1, 0] if abs(pole[2]) > 0.7 else [0.0, 0, 1])
    first -= pole * (first @ pole)
    first /= np.linalg.norm(first)
    second = np.cross(pole, first) * (-1 if joint.startswith("r_") else 1)
    aside = math.cos(angle) * first + math.sin(angle) * second
    return 1000 * bone.length * (math.cos(polar) * pole + math.sin(polar) * aside)


def angle_on_ring(around, size):
    return 2 * math.pi * (around if size % 2 else around - math.copysign(0.5, around)) / size


def turned(vector, degrees):
    sin, cos = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    x, y, z = vector
    return np.array([x * cos + z * sin, y, z * cos - x * sin])


def curve(knots, slope, frames):
    """Values at each frame, and the final slope. `slope` is None after a keyframe."""
    knots = np.array(knots, float)
    if len(knots) == 1:
        return [knots[0]] * frames, 0 * knots[0]
    times = np.linspace(-1, frames - 1, len(knots))
    slopes = PchipInterpolator(times, knots)(times, 1)
    if slope is not None:
        secant = (knots[1] - knots[0]) / (times[1] - times[0])
        limited = np.sign(secant) * np.minimum(np.abs(slope), 3 * np.abs(secant))
        slopes[0] = np.where(slope * secant > 0, limited, 0)
    return CubicHermiteSpline(times, knots, slopes)(np.arange(frames)), slopes[-1]


def decode(text):
    """(N, W, J, 3) in metres, from well-formed windows."""
    windows, knots, ends, slopes = [], {}, {}, {}
    heading, position, in_keyframe = 0, np.zeros(3), False
    for token in re.findall(r"<([^<>]*)>", text):
        if header := re.fullmatch(r"motion1_(\w+)_w(\d+)", token):
            body, frames, in_keyframe, slopes = BODIES[header[1]], int(header[2]), True, {}
        elif token == "pelvis_start":
            heading, position = 0, np.zeros(3)
        elif token.startswith("pelvis_resume_"):
            heading += 5 * int(token.split("_")[-1]) if windows else 0
        elif token.startswith("pelvis_floor_"):
            lift = 300 * int(token.split("_")[-1])
            position[1] += lift
            ends["height"] = ends.get("height", 0) - lift
        elif token == "pelvis_no_travel":
            ends["height"], in_keyframe = 0, False
        elif token.startswith("pelvis_h"):
            height = 15 * (int(token[8:]) - 40)
            if in_keyframe:
                ends["height"], in_keyframe = height, False
            else:
                knots.setdefault("height", []).append(height)
        elif not token.startswith("pelvis_turn_"):
            joint, rings, around = re.fullmatch(r"(\w+?)(?:_r(\d+))?(?:_a(-?\d+))?", token).groups()
            ring = int(rings) if rings else ring  # noqa: F821 (a rare knot's first token set it)
            if around is None:
                continue
            value = place(body, joint, ring, int(around))
            if not in_keyframe:
                knots.setdefault(joint, []).append(value)
            elif joint != "pelvis":
                ends[joint] = value
            elif windows:
                position += turned(value, heading)
        else:
            turn = 5 * int(token.split("_")[-1])
            ends["pelvis"], ends["heading"], knots["heading"] = (
                np.zeros(3),
                heading,
                [heading + turn],
            )
            knots["pelvis"] = list(np.cumsum(knots.get("pelvis", []), axis=0))
            paths = {}
            for name in ("heading", "height", *body.joints):
                own = [ends[name], *knots.get(name, [])]
                paths[name], slopes[name] = curve(own, slopes.get(name), frames)
                ends[name] = own[-1]
            windows.append([pose(body, paths, frame, position, heading) for frame in range(frames)])
            position = position + turned(ends["pelvis"], heading)
            slopes["pelvis"], heading, knots = turned(slopes["pelvis"], -turn), heading + turn, {}
    return np.array(windows) / 1000


def pose(body, paths, frame, position, heading):
    ground = turned(paths["pelvis"][frame], heading)
    joints = {"pelvis": position + ground + (0, paths["height"][frame], 0)}
    for joint, bone in body.bones.items():
        vector = paths[joint][frame]
        direction = vector / norm if (norm := np.linalg.norm(vector)) >= 1 else (0, 0, 1)
        offset = 1000 * bone.length * turned(direction, paths["heading"][frame])
        joints[joint] = joints[bone.parent] + offset
    return list(joints.values())
