"""A slow decoder for one well-formed `compact` window, written from docs/compact.md."""

import math
import re
from itertools import groupby, pairwise

import numpy as np
from scipy.interpolate import PchipInterpolator

from posetok.body.body import H36M17

POINTS = {"hip": 1900, "knee": 5000, "ankle": 5000, "spine": 3200, "thorax": 3200, "nose": 1800}
POINTS |= {"head_top": 1200, "shoulder": 1900, "elbow": 3700, "wrist": 2800}


def grid_point(size, index):
    z = 1 - (6 * index + 2) / (3 * size - 1)
    ring, angle = math.sqrt(1 - z * z), index * math.pi * (3 - math.sqrt(5))
    return [round(16384 * value) for value in (ring * math.cos(angle), ring * math.sin(angle), z)]


def decode_window(text):
    header, *tokens = text.split()
    frames = int(re.fullmatch(r"<compact1_w(\d+)>", header)[1])
    parts = [re.fullmatch(r"<(\w+)_(d|at|end)_(\d+)>", token).groups() for token in tokens]
    paths = {"pelvis": np.zeros((frames, 3))}
    for joint, run in groupby(parts, lambda part: part[0]):
        knots, pinned = [], {0: 0}
        for _, kind, number in run:
            if kind == "at":
                pinned[len(knots)] = int(number)
            else:
                knots.append(grid_point(POINTS[re.sub("^[lr]_", "", joint)], int(number)))
        if len(knots) == 1:
            knots *= 2
        pinned[len(knots) - 1] = frames - 1
        times = [
            math.floor(pinned[a] + (knot - a) * (pinned[b] - pinned[a]) / (b - a) + 0.5)
            for a, b in pairwise(pinned)
            for knot in range(a, b)
        ]
        curve = PchipInterpolator([*times, frames - 1], knots)(range(frames))
        units = [v / math.hypot(*v) if math.hypot(*v) >= 1 else (0, 0, 1) for v in curve]
        at = H36M17.joints.index(joint)
        parent, length = H36M17.joints[H36M17.parents[at]], H36M17.lengths[at]
        paths[joint] = paths[parent] + length * np.array(units)
    return np.stack([paths[joint] for joint in H36M17.joints], axis=1)
