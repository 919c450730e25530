"""The curvature method, one number at a time."""

import numpy as np

from posetok.body.body import H36M17


def window_text(window, tau_low=0.005, tau_high=0.05, max_cps=8):
    tokens = ["<fps_30>"]
    for joint, path in zip(H36M17.joints, window.swapaxes(0, 1), strict=True):
        tokens.append(f"<{joint}>")
        for time in knot_times(path, tau_low, tau_high, max_cps):
            tokens.append(f"<{joint}_t_{time}>")
            tokens += [f"<{joint}_{a}_{level(v)}>" for a, v in zip("xyz", path[time], strict=True)]
        tokens.append(f"</{joint}>")
    return " ".join(tokens)


def knot_times(path, tau_low, tau_high, max_cps):
    curvatures = {}
    for time in range(1, len(path) - 1):
        x, y, z = (path[time + 1] - path[time]) - (path[time] - path[time - 1])
        curvatures[time] = float(np.sqrt(x * x + y * y + z * z))
    peak = max(curvatures.values(), default=0)
    knots = 2 if peak < tau_low else min(4, max_cps) if peak < tau_high else max_cps
    sharpest = sorted(curvatures, key=lambda time: (curvatures[time], time), reverse=True)
    return sorted([0, *sharpest[: knots - 2], len(path) - 1])


def level(metres):
    return min(max(round((metres + np.float32(2)) / np.float32(4) * np.float32(255)), 0), 255)
