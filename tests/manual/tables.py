import json

import numpy as np

from track_files import MOTION, csv_text


def prepare(folder):
    arrays = {"lifted": MOTION * [1, -1, -1], "detections": np.ones(40)}
    for name, array in (arrays | {"keypoints_2d": np.ones((40, 17))}).items():
        (folder / name / "street").mkdir(parents=True)
        np.save(folder / name / "street/day2.npy", array)
    (folder / "fps.json").write_text(json.dumps({"day2.mp4": 29.97}))
    (folder / "trials").mkdir()
    (folder / "trials/walk.csv").write_text(csv_text())
