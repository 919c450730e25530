"""The `motion` grammar as a value, and the method that writes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import BODIES, MAX_WINDOW_FRAMES
from posetok.codec.grammar import Grammar, KnotTokens, Meanings, Method, State
from posetok.codec.motion import constants, editing
from posetok.codec.motion.constants import GROUND, HEIGHT, LIFT_MM, TURN_STEP
from posetok.codec.motion.reader import MotionReader
from posetok.codec.motion.state import MotionState
from posetok.codec.motion.vocabulary import NO_TOKEN, Role, vocabulary
from posetok.codec.text import TAG_OR_WORD


class MotionGrammar(Grammar):
    name = "motion"
    reader = MotionReader
    bodies = tuple(BODIES.values())
    needs_canonical_bones = continues = True

    def _tokens(self) -> Sequence[str]:
        return vocabulary(self.body).with_headers(self.window_frames)

    def quantisation(self) -> dict[str, Any]:
        return {
            "version": constants.VERSION,
            "body": self.body.name,
            "bone_lengths_m": self.body.lengths,
            "rings": np.diff(vocabulary(self.body).lattice.curve_rings).tolist(),
        }

    def sample_windows(self, count: int) -> list[list[int]]:
        random, state = np.random.default_rng(0), self.start()
        curves = np.array([meaning.curve for meaning in vocabulary(self.body).meanings] + [0])
        windows: list[list[int]] = [[] for _ in range(count)]
        while (row := state.windows) < count:
            # The next few curves are the likeliest, or else windows would end at once.
            ids = np.flatnonzero(state.allowed())
            own = curves.take(ids, mode="clip")
            near = (own >= 0) & (own <= own[own >= 0].min(initial=len(curves)) + 2)
            ids = ids[near] if near.any() and random.random() < 0.97 else ids
            windows[row].append(int(random.choice(ids)))
            state.push(windows[row][-1])
        return windows

    def start(self) -> State:
        return MotionState(self)

    def meanings(self) -> Meanings:
        words, size = vocabulary(self.body), len(self.vocabulary)
        roles, curves, values = np.array(words.meanings).T
        # A ring or a step around it stands where the places that it helps to name are, on average.
        is_named = words.spellings != NO_TOKEN
        ids, named = words.spellings[is_named], words.lattice.places[np.nonzero(is_named)[0]]
        uses = np.maximum(np.bincount(ids, minlength=size), 1)
        places = np.stack([np.bincount(ids, axis, size) / uses for axis in named.T], axis=1) / 1000
        turns = np.flatnonzero((roles == Role.TURN) | (roles == Role.RESUME))
        places[turns, 0], places[turns, 2] = (
            np.sin(values[turns] * TURN_STEP),
            np.cos(values[turns] * TURN_STEP),
        )
        lifts = np.flatnonzero(roles == Role.LIFT)
        places[lifts, 1] = values[lifts] * LIFT_MM / 1000
        roles = np.where(curves == HEIGHT, len(Role), roles)
        joints = np.where(roles == Role.WRAPPER, -1, np.maximum(curves - GROUND, 0))
        headers = (0, size - len(roles))
        return Meanings(
            np.pad(joints, headers, constant_values=-1),
            np.pad(roles, headers, constant_values=len(Role) + 1),
            places,
        )

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        return [editing.mirrored(text, self.body) for text in texts]

    def excerpt(self, texts: Sequence[str], start: int, stop: int) -> list[str]:
        return editing.excerpt(texts, start, stop, self)

    def knot_tokens(self, text: str, is_knot: NDArray[np.bool_]) -> list[KnotTokens]:
        by_token, tokens = vocabulary(self.body).by_token, TAG_OR_WORD.findall(text)
        groups, held = [], []
        knots: dict[int, list[list[str]]] = {}
        in_keyframe = tokens[0] not in by_token
        for token in tokens:
            role, curve, _ = by_token.get(token, (Role.WRAPPER, -1, 0))
            held.append(token)
            if in_keyframe or curve < 0:
                groups.append(KnotTokens(None, None, held))
                in_keyframe &= role != Role.NO_TRAVEL and curve != HEIGHT
            elif role == Role.RING:
                continue
            else:
                knots.setdefault(curve, []).append(held)
            held = []
        for curve, own in knots.items():
            for number, held in enumerate(own, 1):
                frame = (number * self.window_frames - 1) // len(own)
                groups.append(KnotTokens(max(curve - GROUND, 0), frame, held))
        return groups


MOTION = Method(
    MotionGrammar,
    "posetok.codec.motion.fitting.search:MotionSearch",
    ("tolerance_mm", "max_cps", "keyframe_every"),
    max_cps=MAX_WINDOW_FRAMES,
    tolerance_mm=24.0,
    floor=(18.0, "its lattice of places alone can put a joint nearly 18 mm off"),
)
