"""Made-up clips of a person who walks, runs, squats or waves."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import posetok

ACTIONS = ("walk", "run", "squat", "wave left hand", "wave right hand")
FPS = 30


def write_corpus(folder: Path, clips: int = 400) -> None:
    """Write .npy files, in metres with +y up."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        action = ACTIONS[number % len(ACTIONS)]
        np.save(folder / f"clip_{number:03}.npy", acted(action, 4 * FPS, seed=number))


def acted(action: str, frames: int, seed: int) -> NDArray[np.float32]:
    """(frames, 17, 3). The body moves at the speed at which the standing foot sweeps back."""
    random = np.random.default_rng(seed)
    size, pace, lean = random.uniform((0.85, 0.9, 0), (1.15, 1.1, 0.12))
    gait = size * {"walk": 1, "run": 1.6}.get(action, 0)
    cycles = pace * (0.6 + 0.45 * gait) * np.arange(frames) / FPS
    beat = 2 * np.pi * (random.random() + cycles)
    crouch = size * (action == "squat") * (1 - np.cos(beat)) / 2
    joints = {"pelvis": np.zeros((frames, 3))}

    def grow(
        joint: str, parent: str, length: float, pitch: NDArray, splay: NDArray | float
    ) -> None:
        # Pitch 0 hangs down and π/2 points ahead; splay leans to the left.
        flat, side = np.cos(splay), np.sin(splay) + 0 * pitch
        direction = np.stack([side, -flat * np.cos(pitch), flat * np.sin(pitch)], axis=1)
        joints[joint] = joints[parent] + length * direction

    upright = np.pi - lean - 0.08 * gait - 0.6 * crouch
    grow("spine", "pelvis", 0.24, upright, 0)
    grow("thorax", "spine", 0.25, upright, 0)
    grow("nose", "thorax", 0.13, upright - 0.5, 0)
    grow("head_top", "nose", 0.12, upright + 0.4, 0)
    for side, left, word in ("l", 1, "left"), ("r", -1, "right"):
        step, swing = gait * left * np.sin(beat), gait * np.maximum(left * np.cos(beat), 0) ** 2
        thigh = 0.38 * step + 0.25 * swing + 1.3 * crouch
        grow(f"{side}_hip", "pelvis", 0.13, 0 * beat, left * np.pi / 2)
        grow(f"{side}_knee", f"{side}_hip", 0.44, thigh, left * 0.03)
        grow(f"{side}_ankle", f"{side}_knee", 0.43, thigh - 0.05 - swing - 2 * crouch, 0)
        waves = action == f"wave {word} hand"
        arm = 2 * size * waves - 0.4 * step + 1.2 * crouch
        grow(f"{side}_shoulder", "thorax", 0.17, 0 * beat, left * 1.4)
        grow(f"{side}_elbow", f"{side}_shoulder", 0.29, arm, left * (0.15 + 0.5 * waves))
        flap = waves * 0.5 * np.sin(2.5 * beat)
        grow(f"{side}_wrist", f"{side}_elbow", 0.25, arm + 0.3 + 0.5 * (gait**2 + waves), flap)

    poses = np.stack([joints[name] for name in posetok.JOINTS], axis=1)
    height = 0.93 - 0.04 * (gait * np.sin(beat)) ** 2
    if action == "squat":
        height = 0.07 - joints["l_ankle"][:, 1]
    path = np.stack([0 * height, height, 4 * 0.87 * np.sin(0.38 * gait) * cycles], axis=1)
    return (poses + path[:, None]).astype(np.float32)
