"""Synthetic sample tracks, with the faults that real ones have."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17
from posetok.body.synthetic import synthetic_motion
from posetok.errors import UsageError
from posetok.store.atomic import replacing

DEMO_FLAGS = f"--units m --up +y --fps {FPS}"


def write_demo(folder: Path) -> list[Path]:
    """Write the tracks that `folder` lacks, and return the paths of all of them."""
    tracks = {folder / f"{name}.npy": poses for name, poses in demo_tracks().items()}
    contents = {path: _npy_bytes(poses) for path, poses in tracks.items()}
    for path, content in contents.items():
        if path.exists() and not _holds(path, content):
            raise UsageError(f"{path} exists and is not the demo's; move it or pick another folder")
    for path, content in contents.items():
        if not path.exists():
            with replacing(path) as temporary:
                temporary.write_bytes(content)
    return list(tracks)


def demo_tracks() -> dict[str, NDArray[np.float32]]:
    gaps = _filmed(12, seed=2)
    gaps[50:53] = np.nan  # short enough to fill
    gaps[130:160] = 0  # what many tools write when they see nobody
    gaps[230:234, H36M17.joints.index("l_wrist")] = np.nan
    gaps[290:305, H36M17.joints.index("r_ankle")] += (1.2, 0.3, 0)

    switch = _filmed(12, seed=3)
    switch[185:] = 0.9 * _filmed(12, seed=4)[185:]
    switch[185:] += (1.2, 0, 0)
    return {"demo_clean": _filmed(20, seed=1), "demo_gaps": gaps, "demo_switch": switch}


def _filmed(seconds: int, seed: int) -> NDArray[np.float32]:
    poses = synthetic_motion(seconds * FPS, seed)
    return (poses + np.random.default_rng(seed).normal(0, 0.003, poses.shape)).astype(np.float32)


def _npy_bytes(poses: NDArray[np.float32]) -> bytes:
    buffer = io.BytesIO()
    # Sines differ in their last bit between CPUs; rounding makes the files the same on all.
    np.save(buffer, np.rint(poses * 4096) / 4096 + 0)
    return buffer.getvalue()


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
