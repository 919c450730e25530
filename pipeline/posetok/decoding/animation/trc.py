"""TRC for OpenSim: a marker for each joint, in metres with +y up. A missing one is NaN."""

from pathlib import Path

import numpy as np

from posetok.decoding.animation.motion import Motion


def write_trc(path: Path, motion: Motion) -> None:
    joints, rate = motion.body.joints, f"{motion.fps:.10g}"
    stated = {
        **{"DataRate": rate, "CameraRate": rate, "NumFrames": motion.frames},
        **{"NumMarkers": len(joints), "Units": "m", "OrigDataRate": rate},
        **{"OrigDataStartFrame": 1, "OrigNumFrames": motion.frames},
    }
    header = [
        ["PathFileType", "4", "(X/Y/Z)", "posetok.trc"],
        list(stated),
        list(map(str, stated.values())),
        ["Frame#", "Time", *(cell for joint in joints for cell in (joint, "", ""))],
        ["", "", *(f"{axis}{n}" for n in range(1, len(joints) + 1) for axis in "XYZ")],
        [],
    ]
    line = "%d" + "\t%.6f" * (1 + 3 * len(joints)) + "\n"
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines("\t".join(cells) + "\n" for cells in header)
        for ids in motion.blocks():
            rows = np.column_stack(
                [ids + 1, ids / motion.fps, motion.at(ids).reshape(len(ids), -1)]
            )
            file.writelines((line % tuple(row)).replace("nan", "NaN") for row in rows.tolist())
