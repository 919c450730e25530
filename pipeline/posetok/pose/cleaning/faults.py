"""Faults that show within one frame: no value, low confidence, impossible bones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from posetok.pose.geometry import (
    Floats,
    bone_vectors,
    canonical_metres,
    norms,
    rotated_planes,
    row_medians,
)
from posetok.pose.settings import CleanSettings
from posetok.pose.track import Track

# Why a source frame lost joints. A frame counts under the first that applies.
REASONS = (
    *("kept", "nan", "zero", "confidence", "proportions", "zero_bone"),
    *("frozen", "swapped", "jump"),
)

SAMPLE_FRAMES = 512
# In body lengths. A shorter bone has no direction but that of rounding noise.
MIN_BONE = 1e-5


@dataclass(frozen=True)
class Faults:
    is_present: NDArray[np.bool_]  # (T, J)
    reasons: NDArray[np.uint8]  # (T,) index into REASONS
    sizes: Floats  # (T,) body length in the track's units; NaN if no bone shows it

    def mark(self, reason: str, is_faulty: NDArray[np.bool_]) -> None:
        """Take these joints away, and blame `reason` in frames that had lost none before."""
        if is_faulty.any():
            self.reasons[is_faulty.any(axis=1) & (self.reasons == 0)] = REASONS.index(reason)
            self.is_present[...] &= ~is_faulty

    def rows(self, rows: slice | NDArray[np.intp]) -> "Faults":
        return Faults(self.is_present[rows], self.reasons[rows], self.sizes[rows])


def find_faults(track: Track, settings: CleanSettings, block_frames: int) -> Faults:
    count = len(track.positions)
    faults = _no_faults(track)
    shares = _usual_bone_shares(track, settings)
    for start in range(0, count, block_frames):
        rows = slice(start, start + block_frames)
        block = faults.rows(rows)
        lengths = _mark_values(track, rows, settings, block)
        # Each frame has its own size, because a lifter's scale follows the camera's zoom.
        block.sizes[:] = row_medians(lengths / shares)
        measured = lengths / block.sizes[:, None]
        if settings.max_bone_error:
            is_wrong = ~(np.abs(measured - shares) <= settings.max_bone_error) & ~np.isnan(lengths)
            block.mark("proportions", _both_ends(is_wrong, track.body.parents))
        if settings.canonical_bones:
            is_zero = (measured < MIN_BONE) | (lengths == 0)
            block.mark("zero_bone", np.insert(is_zero, 0, False, axis=1))
    return faults


def _no_faults(track: Track, rows: slice = slice(None)) -> Faults:
    shape = track.positions[rows].shape[:2]
    return Faults(np.ones(shape, bool), np.zeros(shape[0], np.uint8), np.empty(shape[0], "f4"))


def _mark_values(track: Track, rows: slice, settings: CleanSettings, faults: Faults) -> Floats:
    """Mark the joints without a usable value, and return the lengths of the remaining bones."""
    planes = rotated_planes(track.positions[rows], track.up, "+y")
    faults.mark("nan", np.logical_not(np.isfinite(planes).all(axis=0)))
    if settings.drop_zero_frames:
        is_zero = (planes == 0).all(axis=0)
        # Many tools centre on the pelvis, so a zero there means nothing by itself.
        is_zero[:, 0] = is_zero.all(axis=1)
        faults.mark("zero", is_zero)
    if track.confidence is not None and settings.min_confidence:
        faults.mark("confidence", ~(track.confidence[rows] >= np.float32(settings.min_confidence)))
    np.copyto(planes, np.nan, where=~faults.is_present)
    return norms(bone_vectors(planes, track.body))


def _usual_bone_shares(track: Track, settings: CleanSettings) -> Floats:
    """This skeleton's bones in body lengths: tools differ in where they put a joint."""
    canonical = canonical_metres(track.body) / track.body.length
    rows = slice(None, None, len(track.positions) // SAMPLE_FRAMES + 1)
    lengths = _mark_values(track, rows, settings, _no_faults(track, rows))
    shares = row_medians((lengths / row_medians(lengths / canonical)[:, None]).T)
    shares = np.where(shares > 0, shares, canonical)
    # A track that is wrong throughout must not set its own standard.
    leeway = settings.max_bone_error or np.inf
    return shares.clip(canonical - leeway, canonical + leeway)


def _both_ends(is_wrong: NDArray[np.bool_], parents: tuple[int, ...]) -> NDArray[np.bool_]:
    joints = np.zeros((len(is_wrong), len(parents)), bool)
    rows, bones = np.nonzero(is_wrong)
    joints[rows, bones + 1] = joints[rows, np.take(parents, bones + 1)] = True
    return joints
