import numpy as np

from mocap_files import bvh_text, c3d_bytes, markers


def prepare(folder):
    for name in ("captures", "trials"):
        (folder / name).mkdir()
    (folder / "captures/walk.bvh").write_text(bvh_text(frames=40)[0])
    named = markers(frames=100)
    points = np.stack(list(named.values()), axis=1)
    (folder / "trials/gait.c3d").write_bytes(c3d_bytes(list(named), points))
