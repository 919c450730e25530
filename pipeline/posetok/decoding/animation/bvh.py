"""BVH, in metres with +y up, and with a T-pose as its rest pose."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from posetok.decoding.animation.motion import Motion
from posetok.decoding.animation.rig import Node, Rig
from posetok.pose.geometry import Floats

_END_SITE_SHARE = 0.25  # of the last bone; importers draw a bone only if it has a length


def write_bvh(path: Path, motion: Motion) -> None:
    """The motion is held or split, so that every frame shows a whole pose."""
    rig = Rig(motion)
    columns: list[Floats] = []
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write("HIERARCHY\n")
        file.writelines(f"{line}\n" for line in _lines(rig.root, "ROOT", rig.is_rigid, columns))
        file.write(f"MOTION\nFrames: {motion.frames}\nFrame Time: {1 / motion.fps:.10f}\n")
        for rows in map(motion.rows_at, motion.blocks()):
            values = np.hstack([column[rows] for column in columns], dtype=float)
            np.savetxt(file, values.round(5) + 0, "%.5f")  # Adding 0 turns -0.0 into 0.0.


def _lines(node: Node, kind: str, is_rigid: bool, columns: list[Floats]) -> Iterator[str]:
    """The node's part of the hierarchy. Adds the values of its channels to `columns`."""
    yield from (f"{kind} {node.name}", "{", f"\t{_offset(node.offset)}")
    # Many readers take position channels on the root alone or on every joint, but no mixture.
    if kind == "ROOT" or not is_rigid:
        yield "\tCHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation"
        columns.append(node.places)
    else:
        yield "\tCHANNELS 3 Zrotation Xrotation Yrotation"
    columns.append(node.degrees)
    for child in node.children:
        yield from (f"\t{line}" for line in _lines(child, "JOINT", is_rigid, columns))
    if not node.children:
        yield from ("\tEnd Site", "\t{", f"\t\t{_offset(node.offset * _END_SITE_SHARE)}", "\t}")
    yield "}"


def _offset(metres: np.ndarray) -> str:
    return "OFFSET {:z.6f} {:z.6f} {:z.6f}".format(*metres)
