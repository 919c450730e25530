"""BVH's forward kinematics, a joint at a time, with scipy's rotations."""

import numpy as np
from scipy.spatial.transform import Rotation


def bvh_positions(text):
    return {name: place for name, (place, _) in bvh_kinematics(text).items()}


def bvh_kinematics(text):
    """Each joint's (frames, 3) positions and its rotations in the world, by name."""
    hierarchy, motion = text.split("MOTION")
    values = np.array([line.split() for line in motion.strip().splitlines()[2:]], float)
    stack, column, positions = [(np.zeros(3), Rotation.identity())], 0, {}
    for word, *rest in filter(None, map(str.split, hierarchy.splitlines())):
        if word in ("ROOT", "JOINT"):
            name = " ".join(rest)
        elif word == "{":
            stack.append(stack[-1])
        elif word == "}":
            stack.pop()
        elif word == "OFFSET":
            shift = np.tile(np.array(rest, float), (len(values), 1))
        elif word == "CHANNELS":
            place, rotation = stack[-1]
            turned = rotation
            for channel in rest[1:]:
                if channel.endswith("position"):
                    shift[:, "XYZ".index(channel[0])] = values[:, column]
                else:
                    turned = turned * Rotation.from_euler(channel[0], values[:, [column]], True)
                column += 1
            stack[-1] = positions[name] = place + rotation.apply(shift), turned
    return positions
