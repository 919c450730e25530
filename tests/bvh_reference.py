"""A slow, plain BVH reader that shares no code with posetok."""

import numpy as np


def turn(axis, degrees):
    i, j = [(1, 2), (2, 0), (0, 1)]["XYZ".index(axis)]
    matrices = np.tile(np.eye(3), (len(degrees), 1, 1))
    matrices[:, i, i] = matrices[:, j, j] = np.cos(np.radians(degrees))
    matrices[:, j, i] = np.sin(np.radians(degrees))
    matrices[:, i, j] = -matrices[:, j, i]
    return matrices


class Bvh:
    """By joint name: `places` (T, 3) and `axes` (T, 3, 3) in the world, and local `turns`."""

    def __init__(self, path):
        hierarchy, motion = path.read_text().split("MOTION")
        _, frames, seconds, *rows = motion.splitlines()
        self.values, self.seconds = np.loadtxt(rows, ndmin=2), float(seconds.split()[-1])
        assert len(self.values) == int(frames.split()[-1])
        self.places, self.axes, self.turns, self.hierarchy = {}, {}, {}, []
        columns, stack = iter(self.values.T), [(np.zeros(3), np.eye(3))]
        for word, *rest in map(str.split, hierarchy.splitlines()):
            if word in ("ROOT", "JOINT"):
                (name,) = rest
                self.hierarchy.append(name)
            elif word == "{":
                stack.append(stack[-1])
            elif word == "}":
                stack.pop()
            elif word == "OFFSET":
                self.hierarchy.append((len(stack), *map(float, rest)))
                offset = np.tile(np.array(rest, float), (len(self.values), 1))
            elif word == "CHANNELS":
                local = np.eye(3)
                for channel in rest[1:]:
                    if channel.endswith("position"):
                        offset[:, "XYZ".index(channel[0])] = next(columns)
                    else:
                        local = local @ turn(channel[0], next(columns))
                place, axes = stack[-1]
                stack[-1] = place + (axes @ offset[..., None])[..., 0], axes @ local
                assert name not in self.places
                (self.places[name], self.axes[name]), self.turns[name] = stack[-1], local
        assert next(columns, None) is None
