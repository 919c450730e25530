"""Windows of poses with canonical bones, for the encoders' tests."""

import numpy as np

from posetok.body.body import H36M17
from posetok.codec.registry import Encoder, grammar
from posetok.demo import synthetic_motion
from posetok.pose.track import Windows


def body(directions):
    """(..., 17, 3) bone directions of any length, as float32 poses."""
    poses = np.zeros(directions.shape)
    for joint in range(1, 17):
        x, y, z = np.moveaxis(directions[..., joint, :].astype(np.float64), -1, 0)
        scale = H36M17.lengths[joint] / np.sqrt(x * x + y * y + z * z)
        poses[..., joint, :] = (
            poses[..., H36M17.parents[joint], :] + np.stack([x, y, z], -1) * scale[..., None]
        )
    return poses.astype(np.float32)


def acted(count, frames, seed=0):
    poses = synthetic_motion(count * frames, seed)
    return body(poses - poses[:, H36M17.parents]).reshape(count, frames, 17, 3)


def shaken(count, frames, seed=0, force=20):
    """Bones under random pushes, from barely moving to noise. The same bits on every CPU."""
    raw = np.random.PCG64(seed).random_raw((count, frames + 1, 17, 3))
    numbers = (raw % 2001).astype(np.int64) - 1000
    pushes = force * numbers[:, 1:]
    return body(1000 * numbers[:, :1] + 1 + pushes.cumsum(axis=1).cumsum(axis=1))


def errors_mm(decoded, poses):
    return 1000 * np.linalg.norm(decoded.astype(np.float64) - poses, axis=-1)


def bench_windows(shared, group, frames):
    tracks = map(np.load, sorted((shared / "data" / "bench" / group).glob("*.npy")))
    return np.concatenate(
        [t[: len(t) // frames * frames].reshape(-1, frames, 17, 3) for t in tracks]
    )


def turned(poses, radians):
    """About +y; by one angle, or by one for each frame."""
    x, y, z = np.moveaxis(poses, -1, 0)
    sin, cos = np.sin(radians), np.cos(radians)
    return np.stack([x * cos + z * sin, y, z * cos - x * sin], axis=-1)


def turning(track, radians_a_frame):
    """The same motion along a bend."""
    angles = radians_a_frame * np.arange(len(track))[:, None]
    steps = turned(np.diff(track[:, :1], axis=0, prepend=0), angles)
    return (turned(track - track[:, :1], angles) + steps.cumsum(axis=0)).astype(np.float32)


def aligned(poses, target):
    """Moved to start where `target` does, and turned about +y to fit it best."""
    ours, theirs = (p.reshape(-1, 3).astype(float) - p.reshape(-1, 3)[0] for p in (poses, target))
    a, b = (p[:, 2] + 1j * p[:, 0] for p in (ours, theirs))
    return (turned(ours, np.angle((b * a.conj()).sum())) + target.reshape(-1, 3)[0]).reshape(
        poses.shape
    )


def encode_windows(poses, settings, measure=False):
    """Tokenize (N, W, J, 3) clean windows that lie end to end."""
    count, frames = poses.shape[:2]
    encoder = Encoder(settings, grammar(settings.method, frames))
    windows = Windows("", np.arange(count) * frames, poses)
    return encoder.encode(list(encoder.prepared([windows])), measure)
