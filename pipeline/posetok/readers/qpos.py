"""A robot's rows of root position, root quaternion and joint angles, from CSV or .npy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from posetok.body.body import METRES_PER_UNIT, Body
from posetok.body.kinematics import from_qpos
from posetok.body.rotations import Array, norm
from posetok.errors import DataError
from posetok.readers import limits
from posetok.readers.clip import WITH_ROTATION, Clip
from posetok.readers.containers import Stored, open_arrays
from posetok.readers.keys import marked, marks_frames, values_beside
from posetok.readers.settings import SourceSettings
from posetok.readers.tables.csv import INDEX, csv_numbers, numeric_header
from posetok.readers.text import simple_name

_ROOT = 7  # columns
_QUATERNION = slice(3, _ROOT)


def read_clips(path: Path, settings: SourceSettings, body: Body | None) -> Iterator[Clip]:
    if body is None or not body.columns:
        raise DataError(
            "joint angles need the robot's body. Make its table with `posetok body ROBOT.urdf "
            "--output robot.toml`, and give --method motion --body robot.toml"
        )
    if settings.quaternion is None:
        raise DataError(
            "the order of the root's quaternion is not declared. Give "
            "--set source.quaternion=wxyz (MuJoCo, Isaac Lab) or xyzw (Pinocchio, PyBullet)"
        )
    columns = _columns(path)
    others = (INDEX, settings.frame_key, settings.time_key)
    near = {n: Stored.of(columns.pop(n)) for n in list(columns) if marks_frames(n) or n in others}
    rows = _rows(columns, body)
    rows[:, _QUATERNION] = rows[:, _QUATERNION][:, [settings.quaternion.index(p) for p in "xyzw"]]
    scale = METRES_PER_UNIT.get(settings.units or "m", 1)
    rows[:, :3] *= scale
    _check(rows, body, settings)
    step = limits.BLOCK_VALUES // (WITH_ROTATION * len(body.joints))
    parts = (from_qpos(body, rows[start : start + step]) for start in range(0, len(rows), step))
    clip = Clip(
        (len(rows), len(body.joints), WITH_ROTATION),
        (np.concatenate([poses / scale, rotations], axis=2) for poses, rotations in parts),
        names=tuple(body.joints),
        facts={"smooth": True, "animation": True, "quaternion": settings.quaternion},
    )
    yield marked(clip, values_beside(near, [], [len(rows)], settings), (), settings)


def _columns(path: Path) -> dict[str, Array]:
    if path.suffix.lower() == ".npy":
        with open_arrays(path) as named:
            if len(arrays := list(named.values())) != 1 or len(arrays[0].shape) != 2:
                raise DataError(f"expected a row for each frame, got {', '.join(map(str, arrays))}")
            limits.check_limit(arrays[0].shape[1], limits.MAX_POINTS, "columns")
            return {str(n): column for n, column in enumerate(arrays[0].read(np.float64).T)}
    header = numeric_header(path, _ROOT)
    names = list(filter(None, header.names))
    return dict(zip(names, csv_numbers(path, header, names, names[-_ROOT:]).T, strict=True))


def _rows(columns: dict[str, Array], body: Body) -> Array:
    """In the body's order, which a header that names its joints need not follow."""
    names, joints = list(columns), list(body.columns)
    if len(names) != _ROOT + len(joints):
        raise DataError(
            f"it has {len(names)} columns, and {body.name} needs {_ROOT + len(joints)}: the root's "
            f"position and quaternion, and {len(joints)} joints from {joints[0]} to {joints[-1]}"
        )
    spelled = {simple_name(name).removesuffix("joint"): name for name in names[_ROOT:]}
    named = [spelled.get(simple_name(joint).removesuffix("joint"), "") for joint in joints]
    if any(named) and not all(named):
        raise DataError(f"its header has no column for {joints[named.index('')]}. Correct it")
    return np.stack([columns[n] for n in (names[:_ROOT] + named if all(named) else names)], axis=1)


def _check(rows: Array, body: Body, settings: SourceSettings) -> None:
    """Refuse what would otherwise be bent into some legal pose."""
    limits.check_frames(len(rows))
    rows[np.isinf(rows)] = np.nan  # a missing angle costs only what hangs from its joint
    rows[np.isnan(rows[:, :_ROOT]).any(axis=1)] = np.nan
    if not len(rows := rows[np.isfinite(rows[:, 0])]):
        return
    if abs((length := np.median(norm(rows[:, _QUATERNION]))) - 1) > 0.05:
        raise DataError(
            f"columns 4 to 7 have a length of {length:.3g}, so they are no quaternion. "
            "Put the root's position first, and then its quaternion"
        )
    lower, upper = np.transpose([body.limits[joint] for joint in body.columns.values()])
    beyond = np.maximum(lower - rows[:, _ROOT:], rows[:, _ROOT:] - upper)
    if settings.checks and (shares := (beyond > 0.35).mean(axis=0)).max() > 0.2:
        raise DataError(
            f"{list(body.columns)[shares.argmax()]} is far outside its limits in "
            f"{shares.max():.0%} of the rows. Save radians, in the order of the URDF's joints, "
            "or give --set source.checks=false"
        )
