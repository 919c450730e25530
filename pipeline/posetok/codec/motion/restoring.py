"""The `restore` side column of keyframe records: where the source was, and its bones."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.errors import DataError
from posetok.pose.track import Windows

Floats = NDArray[np.float64]
_Number = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class Restore(msgspec.Struct):
    place: tuple[_Number, _Number, _Number]  # on the floor below the pelvis, as the window starts
    facing: tuple[_Number, _Number]  # the heading's x and z
    scale: Annotated[float, msgspec.Meta(gt=0, le=1e12)]  # the tokens' path over the source's
    bones: list[_Number]  # in metres, on average until the next keyframe


def read_restore(column: object, body: Body) -> Restore:
    if column is None:
        raise DataError(
            "it has no `restore` side column, which says where the source was. Give the records "
            "that the run wrote, or put generated tokens on a body with --restore-from FILE"
        )
    try:
        restore = msgspec.convert(column, Restore)
    except msgspec.ValidationError as error:
        raise DataError(f"its `restore` column is damaged: {error}") from error
    if len(restore.bones) != len(body.bones):
        raise DataError(
            f"its `restore` column has {len(restore.bones)} bones, not {len(body.bones)}"
        )
    return restore


def restore_column(windows: NDArray[np.void], batch: Windows, body: Body) -> list[Any]:
    """For each of the kernel's window records, which begin with a keyframe's."""
    keys = np.flatnonzero(windows["kind"])
    source = batch.channels.get("source", batch.poses).astype(np.float64)
    source = np.where(np.isfinite(source), source, batch.poses)
    frames = np.diff(keys, append=len(windows))[:, None] * source.shape[1]

    def means(values: Floats) -> Floats:
        return np.add.reduceat(np.add.reduce(values, axis=1), keys) / frames

    bones = means(_norms(source[:, :, 1:] - source[:, :, body.parents[1:]]))
    scales = np.ones(len(keys))
    if "scale" in batch.channels:
        scales = np.nan_to_num(batch.channels["scale"][keys, 0].astype(np.float64), nan=1)
    places = windows["position"][keys] / 1000 / scales[:, None]
    places = np.where(windows["travels"][keys, None], places, means(source[:, :, 0]))
    rounded = [(places, 5), (windows["facing"][keys], 7), (scales, 7), (bones, 4)]
    column: list[Any] = [None] * len(windows)
    values = ((np.round(each, digits) + 0).tolist() for each, digits in rounded)
    for key, *fields in zip(keys.tolist(), *values, strict=True):
        column[key] = dict(zip(Restore.__struct_fields__, fields, strict=True))
    return column


def restored(
    decoded_mm: Floats,
    source: NDArray[Any],
    windows: NDArray[np.void],
    column: list[Any],
    body: Body,
) -> tuple[Floats, NDArray[Any]]:
    """What restoring will give, and the source to hold it against: centred if it has no travel."""
    keys = [column[key] for key in np.flatnonzero(windows["kind"])]
    owners = np.cumsum(windows["kind"] != 0) - 1
    scales = np.array([key["scale"] for key in keys])[owners]
    stretches = (np.array([key["bones"] for key in keys]) / body.lengths[1:])[owners]
    joints = decoded_mm / 1000
    path = joints[:, :, :1] / scales[:, None, None, None]
    joints[:, :, 0] = 0
    bones = (joints[:, :, 1:] - joints[:, :, body.parents[1:]]) * stretches[:, None, :, None]
    pinned = ~windows["travels"][:, None, None, None]
    return path + chained(bones, body), source - source[:, :, :1] * pinned


def chained(bones: Floats, body: Body) -> Floats:
    """From (N, W, bones, 3) vectors to joints, with the pelvis at 0."""
    joints = np.zeros((*bones.shape[:2], len(body.joints), 3))
    for joint, parent in enumerate(body.parents[1:], 1):
        np.add(joints[:, :, parent], bones[:, :, joint - 1], out=joints[:, :, joint])
    return joints


def _norms(vectors: Floats) -> Floats:
    squares = vectors * vectors
    return np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
