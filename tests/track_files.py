"""The same motion, written the way each tool or library would, and read back."""

import json

import numpy as np

from posetok.body.body import H36M17
from posetok.demo import synthetic_motion
from posetok.pose.track import Tally
from posetok.readers.read import read_tracks
from posetok.readers.settings import SourceSettings

JOINTS = H36M17.joints
MOTION = synthetic_motion(40, seed=1)
OTHER = synthetic_motion(40, seed=2)
MOTION.flags.writeable = OTHER.flags.writeable = False


def read_all(path, tally=None, **declared):
    settings = SourceSettings(**{"units": "m", "up": "+y", "fps": 30, **declared})
    return {t.video_id: t for t in read_tracks(path, "clip", settings, tally or Tally())}


def read_one(path, tally=None, **declared):
    (track,) = read_all(path, tally, **declared).values()
    return track


def npy(folder, array):
    np.save(folder / "clip.npy", array)
    return folder / "clip.npy"


def text(path, content):
    path.write_bytes(content.encode())
    return path


def jsonl(path, records):
    return text(path, "".join(json.dumps(record) + "\n" for record in records))


def frame_rows(motion=MOTION, frames=None, **more):
    numbers = range(len(motion)) if frames is None else frames
    return [{**more, "frame": n, "joints": motion[n].tolist()} for n in numbers]


def csv_text(motion=MOTION, spelling="{joint}_{axis}", delimiter=","):
    names = [
        spelling.format(joint=joint, index=index, axis=axis)
        for index, joint in enumerate(JOINTS)
        for axis in "xyz"
    ]
    rows = [["frame", *names], *([n, *pose.ravel().tolist()] for n, pose in enumerate(motion))]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def trc_text(motion=MOTION, names=JOINTS, units="m", fps=30, first=1, start=0.0, original=1):
    count = len(motion)
    rows = [
        ["PathFileType", 4, "(X/Y/Z)", "clip.trc"],
        ["DataRate", "CameraRate", "NumFrames", "NumMarkers", "Units", "OrigDataRate"],
        [fps, fps, count, len(names), units, fps, original, count],
        ["Frame#", "Time", *(cell for name in names for cell in (name, "", ""))],
        ["", "", *(f"{axis}{n + 1}" for n in range(len(names)) for axis in "XYZ")],
        [],
    ]
    rows[1] += ["OrigDataStartFrame", "OrigNumFrames"]
    for n, pose in enumerate(motion):
        values = ["" if np.isnan(value) else value for value in pose.ravel().tolist()]
        rows.append([first + n, f"{start + n / fps:.3f}", *values])
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def as_coco(motion=MOTION):
    joint = dict(zip(JOINTS, motion.transpose(1, 0, 2), strict=True))
    left = (joint["l_shoulder"] - joint["r_shoulder"]) / 10
    head = (joint["nose"] + joint["head_top"]) / 2
    face = [joint["nose"], head + left, head - left, head + 2 * left, head - 2 * left]
    parts = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    return np.stack(face + [joint[f"{side}_{part}"] for part in parts for side in "lr"], axis=1)
