"""A slow, strict decoder for one `xyz` window, written from the grammar, with scipy's PCHIP."""

import re

import numpy as np
from scipy.interpolate import PchipInterpolator

from posetok.body.body import H36M17


def decode_window(tokens):
    """(W, 17, 3), or ValueError if the list of tokens is not exactly one well-formed window."""
    left = list(tokens)

    def take(pattern):
        match = re.fullmatch(pattern, left.pop(0) if left else "")
        if not match:
            raise ValueError(f"expected {pattern}")
        return match

    def number(name, lowest, highest):
        value = int(take(rf"<{name}_(0|[1-9]\d*)>")[1])
        if not lowest <= value <= highest:
            raise ValueError(f"{name} is out of range")
        return value

    number("fps", 1, 60)
    paths = []
    for joint in H36M17.joints:
        take(f"<{joint}>")
        times, points = [], []
        while left[:1] != [f"</{joint}>"]:
            times.append(number(f"{joint}_t", *((times[-1] + 1, 255) if times else (0, 0))))
            points.append([number(f"{joint}_{axis}", 0, 255) / 255 * 4 - 2 for axis in "xyz"])
        take(f"</{joint}>")
        paths.append(PchipInterpolator(times, points)(np.arange(times[-1] + 1)))
    if left:
        raise ValueError("tokens after the window")
    return np.stack(paths, axis=1)
