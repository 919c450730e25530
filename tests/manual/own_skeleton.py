import numpy as np

from creatures import bvh, lizard, qpos, urdf


def prepare(folder):
    for name in ("lizards", "steps"):
        (folder / name).mkdir()
    for seed, name in enumerate(("walk", "run")):
        (folder / f"lizards/{name}.bvh").write_text(bvh(lizard(), seed=seed)[0], "utf-8")
    (folder / "walker.urdf").write_text(urdf())
    np.savetxt(folder / "steps/march.csv", qpos(), delimiter=",")
