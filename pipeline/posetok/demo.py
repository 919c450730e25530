"""A made-up person who walks, waves, squats and kicks, with the faults that real tracks have."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import FPS, H36M17
from posetok.errors import UsageError
from posetok.store.output import replacing

Floats = NDArray[np.float64]

DEMO_FLAGS = f"--units m --up +y --fps {FPS}"
_BLOCK_FRAMES = 16384
_ACTION_SECONDS, _FADE_SECONDS = 3.0, 0.7


def write_demo(folder: Path) -> list[Path]:
    """Write the tracks that `folder` lacks, and return the paths of all of them."""
    contents = {}
    for name, poses in demo_tracks().items():
        # Sines differ in their last bit between CPUs; rounding makes the files the same on all.
        np.save(buffer := io.BytesIO(), np.rint(poses * 4096) / 4096 + 0)
        content = contents[path := folder / f"{name}.npy"] = buffer.getvalue()
        is_as_long = path.is_file() and path.stat().st_size == len(content)
        if path.exists() and not (is_as_long and path.read_bytes() == content):
            raise UsageError(f"{path} exists and is not the demo's; move it or pick another folder")
    for path, content in contents.items():
        if not path.exists():
            with replacing(path) as temporary:
                temporary.write_bytes(content)
    return list(contents)


def demo_tracks() -> dict[str, NDArray[np.float32]]:
    def filmed(seconds: int, seed: int) -> NDArray[np.float32]:
        poses = synthetic_motion(seconds * FPS, seed)
        return (poses + np.random.default_rng(seed).normal(0, 0.003, poses.shape)).astype("f4")

    gaps = filmed(12, seed=2)
    gaps[50:53] = np.nan  # short enough to fill
    gaps[130:160] = 0  # what many tools write when they see nobody
    gaps[230:234, H36M17.joints.index("l_wrist")] = np.nan
    gaps[290:305, H36M17.joints.index("r_ankle")] += (1.2, 0.3, 0)

    switch = filmed(12, seed=3)
    switch[185:] = 0.9 * filmed(12, seed=4)[185:]
    switch[185:] += (1.2, 0, 0)
    return {"demo_clean": filmed(20, seed=1), "demo_gaps": gaps, "demo_switch": switch}


def synthetic_motion(frames: int, seed: int, fps: float = 30) -> NDArray[np.float32]:
    """(frames, 17, 3) in metres, +y up. A seed is the same motion at any rate and length."""
    poses = np.empty((frames, len(H36M17.joints), 3), np.float32)
    for start in range(0, frames, _BLOCK_FRAMES):
        seconds = np.arange(start, min(start + _BLOCK_FRAMES, frames)) / fps
        poses[start : start + _BLOCK_FRAMES] = _poses_at(seconds, np.random.default_rng(seed))
    return poses


def _poses_at(seconds: Floats, rng: np.random.Generator) -> Floats:
    def drift(size: float, hertz: float = 0.4) -> Floats:
        rates, phases = rng.uniform(0.3, 1, (2, 1)) * hertz, rng.random((2, 1))
        return size / 2 * np.sin(2 * np.pi * (rates * seconds + phases)).sum(axis=0)

    # One action fades into the next.
    script = np.eye(4)[:, np.concatenate([rng.permutation(4) for _ in range(16)])]
    turn, elapsed = np.divmod(seconds, _ACTION_SECONDS)
    fade = (1 - np.cos(np.pi * np.minimum(elapsed / _FADE_SECONDS, 1))) / 2
    old, new = (script.take(turn.astype(int) + ahead, axis=1, mode="wrap") for ahead in (0, 1))
    walk, wave, squat, kick = (1 - fade) * old + fade * new
    beat = 2 * np.pi * rng.uniform(0.8, 1.0) * seconds + drift(1.0, 0.1)
    crouch = squat * (1 - np.cos(beat / 2)) / 2
    lean = 0.05 + 0.6 * crouch + drift(0.06)
    joints = {"pelvis": np.zeros((len(seconds), 3))}

    def grow(joint: str, parent: str, length: float, pitch: Floats, splay: Floats) -> None:
        # Pitch 0 hangs down and π/2 points ahead (+z); splay leans to the left (+x).
        flat = np.cos(splay)
        direction = np.stack([np.sin(splay), -flat * np.cos(pitch), flat * np.sin(pitch)], axis=1)
        joints[joint] = joints[parent] + length * direction

    sway, nod = drift(0.06), drift(0.15)
    grow("spine", "pelvis", 0.24, np.pi - lean, sway)
    grow("thorax", "spine", 0.25, np.pi - 1.2 * lean, 1.5 * sway)
    grow("nose", "thorax", 0.13, np.pi - 0.6 - lean / 2 + nod, drift(0.15))
    grow("head_top", "nose", 0.12, np.pi + 0.4 - lean / 2 + nod, sway)
    for side, left in (("l", 1), ("r", -1)):
        step, lift = left * walk * np.sin(beat), walk * (1 + left * np.cos(beat + 0.5)) / 2
        strike = kick * ((1 + left * np.sin(beat / 2)) / 2) ** 8
        hello = wave * (side == "r")
        thigh = 0.42 * step + 0.2 * lift + 1.4 * crouch + 1.5 * strike + drift(0.04)
        knee = 0.1 + 0.9 * lift**2 + 2.0 * crouch + 4.5 * strike * (1 - strike)
        stance = left * (0.05 + 0.2 * crouch)
        grow(f"{side}_hip", "pelvis", 0.13, 0 * sway, left * np.pi / 2 - sway / 2)
        grow(f"{side}_knee", f"{side}_hip", 0.44, thigh, stance)
        grow(f"{side}_ankle", f"{side}_knee", 0.43, thigh - knee, stance / 4)
        arm = -0.45 * step + 1.3 * crouch + 0.4 * kick + 2.0 * hello + drift(0.15)
        elbow = 0.35 + 1.5 * kick + 0.7 * hello + drift(0.2, 0.7)
        flap = left * hello * (0.1 + 0.5 * np.sin(2 * beat))
        grow(f"{side}_shoulder", "thorax", 0.17, 0.8 * step, left * 1.35 - sway)
        grow(f"{side}_elbow", f"{side}_shoulder", 0.29, arm, left * (0.15 + 0.7 * hello))
        grow(f"{side}_wrist", f"{side}_elbow", 0.25, arm + elbow, flap)

    x, y, z = rng.uniform(0.92, 1.08) * np.stack([joints[name] for name in H36M17.joints]).T
    heading = drift(1.6, 0.08)[:, None]
    x, z = x * np.cos(heading) + z * np.sin(heading), z * np.cos(heading) - x * np.sin(heading)
    floor = y.min(axis=1, keepdims=True) - 0.07
    return np.stack([x + drift(1.5, 0.1)[:, None], y - floor, z + drift(1.5, 0.1)[:, None]], axis=2)
