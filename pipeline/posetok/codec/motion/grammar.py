"""The `motion` grammar: what tokens mean, which may come next, and edits of its texts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, zip_longest
from typing import Any

import msgspec
import numpy as np

from posetok.body.body import MAX_WINDOW_FRAMES
from posetok.codec.grammar import LEVELS, Grammar, KnotTokens, Meanings, Method, State
from posetok.codec.motion import constants as c
from posetok.codec.motion.constants import GROUND, HEIGHT, NO_PLACE, NO_TOKEN, PATH_CURVES
from posetok.codec.motion.frames import Resolved, Restore, read_restore, seen_joints
from posetok.codec.motion.layout import FOREIGN, SIGHT, Mask, Role, Vocabulary, vocabulary_of
from posetok.codec.motion.reader import NO_KEYFRAME, MotionReader, Playhead
from posetok.codec.text import TAG_OR_WORD
from posetok.errors import DataError

Record = Mapping[str, Any]
_FRAME_METRES = 0.05  # how far apart the embeddings of two frames' tokens lie
# The parts of a window, in order. Only a keyframe has the first three.
_MARK, _ROTATIONS, _FINGERS, _SIGHT, _KNOTS = range(5)


class MotionGrammar(Grammar):
    name = "motion"
    reader = MotionReader
    needs_canonical_bones = continues = holds_any_body = holds_rotations = holds_unseen = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rotations", self.rotations or bool(self.body.axes.any()))

    @property
    def _words(self) -> Vocabulary:
        return vocabulary_of(self.body)

    @property
    def header(self) -> str:
        return self._words.tokens[self._words.id_of(Role.HEADER, self.window_frames)]

    @property
    def core_size(self) -> int:
        layout = self._words.layout
        if layout.curve_count(self.rotations) > layout.bone_count:
            return len(self.vocabulary)
        return self._words.id_of(Role.HEADER, self.window_frames) + 1

    def _tokens(self) -> Sequence[str]:
        return self._words.tokens[: None if self.rotations else self._words.plain_size]

    def quantisation(self) -> dict[str, Any]:
        curves = self._words.layout.curves[: self._words.layout.curve_count(self.rotations)]
        sizes = {"bone_lengths_m": self.body.lengths, "rings": [len(k.chart.sizes) for k in curves]}
        return {"version": c.VERSION, "body": self.body.name, **sizes}

    def start(self, unseen: bool = False) -> State:
        return MotionState(self, unseen)

    def meanings(self) -> Meanings:
        words, size = self._words, len(self._words.tokens)
        roles, curves, values = words.columns
        # A ring or a position around it stands where the places that it helps to name are.
        is_named = words.spellings != NO_TOKEN
        ids, named = words.spellings[is_named], words.layout.places[np.nonzero(is_named)[0]]
        uses = np.maximum(np.bincount(ids, minlength=size), 1)
        places = np.stack([np.bincount(ids, axis, size) / uses for axis in named.T], axis=1) / 1000
        turns = (roles == Role.TURN) | (roles == Role.RESUME)
        angles = values[turns] * c.TURN_STEP
        places[turns, 0], places[turns, 2] = np.sin(angles), np.cos(angles)
        for role, metres in (Role.LIFT, c.LIFT_MM / 1000), (Role.FRAME, _FRAME_METRES):
            places[roles == role, 1] = values[roles == role] * metres
        jobs, owners = np.array([curve[:2] for curve in words.layout.curves])[curves].T
        joints = np.where(curves >= 0, owners, np.where(np.isin(roles, SIGHT), values, 0))
        joints[(roles == Role.WRAPPER) | (roles == Role.HEADER)] = -1
        # A height is a role of its own, and so is each part of the curves that are not bones.
        others = len(Role) + 3 * (jobs - c.AIM) + roles - Role.KNOT + 1
        roles = np.where((curves >= 0) & (jobs >= c.AIM), others, roles + (roles >= Role.HEADER))
        roles[curves == HEIGHT] = Role.HEADER
        return Meanings._make(each[: len(self.vocabulary)] for each in (joints, roles, places))

    def unseen_ends(self, texts: Sequence[str]) -> tuple[int, int]:
        keys = (row for row in reversed(range(len(texts))) if self._is_keyframe(texts[row]))
        ends, layout = [], self._words.layout
        for run, step in (texts[:1], 1), (texts[next(keys, 0) :], -1):
            last = self._resolved(run)[-1:] if any("unseen>" in text for text in run) else []
            seen = seen_joints(last, layout, self.window_frames)
            ends.append(0 if seen is None else int(seen[0, ::step].any(axis=1).argmax()))
        return ends[0], ends[1]

    def _is_keyframe(self, text: str) -> bool:
        return text.lstrip().startswith(self.header)

    def mirrored(self, texts: Sequence[str]) -> list[str]:
        """Every token is swapped for its image, and each stretch of joints is put back in order."""
        images, by_token = self._words.mirror_images(self.rotations), self._words.by_token

        def order(token: str) -> tuple[int, int]:
            """Which kind of stretch it belongs to, and its place in that."""
            if (meaning := by_token.get(token, FOREIGN)).curve >= PATH_CURVES:
                return 1, meaning.curve
            return (2, meaning.rank) if meaning.role in SIGHT else (0, 0)

        try:
            swapped = [[images[token] for token in TAG_OR_WORD.findall(text)] for text in texts]
        except KeyError as error:
            raise DataError(f"{error} is not a token of this tokenizer") from None
        runs = (groupby(tokens, lambda token: order(token)[0]) for tokens in swapped)
        return [" ".join(t for _, run in own for t in sorted(run, key=order)) for own in runs]

    def mirrored_records(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        """The records of the source's mirror image, in which x is negated."""
        mirrored, twins = super().mirrored_records(records), self.body.mirror
        for record in mirrored:
            if record.get("restore") is not None:
                own = read_restore(record["restore"], self.body)
                (x, y, z), (left, ahead) = own.place, own.facing
                own.place, own.facing = (-x, y, z), (-left, ahead)
                own.bones = [own.bones[j - 1] for j in twins[1:]]
                if own.facts and (rest := own.rest()):
                    own.facts = {**own.facts, "rest": [[-rest[j][0], *rest[j][1:]] for j in twins]}
                record["restore"] = msgspec.to_builtins(own)
        return mirrored

    def cropped(self, records: Sequence[Record], start: int, stop: int) -> list[dict[str, Any]]:
        """`records[start:stop]` of one track, which then begin with a keyframe."""
        start, stop, _ = slice(start, stop).indices(len(records))
        cropped = self._rekeyed(records, start, stop)
        if stop < len(records) and cropped and "window_id" in cropped[-1]:
            end = cropped[-1]["window_id"] + self.window_frames
            for record in cropped:
                if "frames" in (facts := (record.get("restore") or {}).get("facts") or {}):
                    record["restore"] = {**record["restore"], "facts": {**facts, "frames": end}}
        return cropped

    def _rekeyed(self, records: Sequence[Record], start: int, stop: int) -> list[dict[str, Any]]:
        texts, cropped = [r["token_str"] for r in records], [dict(r) for r in records[start:stop]]
        if not cropped:
            return []
        key = next((row for row in range(start, -1, -1) if self._is_keyframe(texts[row])), None)
        if key is None:
            raise DataError(NO_KEYFRAME)
        if key == start:
            cropped[0]["token_str"] = self._started(texts[start])
            return cropped

        from posetok.codec.motion.search import refitted  # it loads the compiler

        # Where the tokens start or resume, they no longer depend on the windows before.
        marks = f"<{self._words.mark}start>", f"<{self._words.mark}resume_"
        end = next((row for row in range(start, stop) if any(m in texts[row] for m in marks)), stop)
        ids = [record["window_id"] for record in records[key:end] if "window_id" in record]
        if (np.diff(ids) != self.window_frames).any():
            raise DataError(f"a record is missing between window_id {ids[0]} and {ids[-1]}")
        windows = self._resolved(texts[key:end])[start - key :]
        grammar = replace(self, rotations=self.rotations or windows[0].mode.rotations)
        for record, text in zip(cropped, refitted(windows, grammar), strict=False):
            if text != record["token_str"]:
                record["token_str"] = text
                for column in ("cp_counts", "max_error_mm"):
                    record.pop(column, None)
        if (stored := records[key].get("restore")) is not None:
            restore = read_restore(stored, self.body)
            window = self._resolved(texts[key : start + 1], restore)[-1]
            x, y, z = (np.array(window.position) * self.body.size / 1000 / restore.scale).tolist()
            restore.place = round(x, 5), round(y, 5), round(z, 5)
            restore.facing = round(math.sin(window.heading), 7), round(math.cos(window.heading), 7)
            cropped[0]["restore"] = msgspec.to_builtins(restore)
        return cropped

    def _started(self, text: str) -> str:
        """A keyframe that starts a text has no leap, and no floor to move."""
        by_token, (header, *tokens) = self._words.by_token, TAG_OR_WORD.findall(text)
        meanings = enumerate(map(by_token.__getitem__, tokens))
        pose = next(i for i, m in meanings if m.curve > GROUND or m.ends_keyframe)
        said = [token for token in tokens[:pose] if by_token[token].role >= Role.FRAME]
        return " ".join([header, f"<{self._words.mark}start>", *said, *tokens[pose:]])

    def _resolved(self, texts: Sequence[str], restore: Restore | None = None) -> list[Resolved]:
        playhead, windows = Playhead(self.body, self.window_frames), []
        for text in texts:
            resolved, _, faults = playhead.advance(TAG_OR_WORD.findall(text), restore)
            if faults or not resolved:
                raise DataError(f"a window cannot be decoded: {faults[0][1]}")
            windows.append(resolved)
            restore = None
        return windows

    def knot_tokens(self, text: str, is_knot: Mask) -> list[KnotTokens]:
        words, groups, held = self._words, [], []
        knots: dict[int, list[list[str]]] = {}
        in_keyframe = self._is_keyframe(text)
        for token in TAG_OR_WORD.findall(text):
            role, curve, _ = meaning = words.by_token.get(token, FOREIGN)
            held.append(token)
            if in_keyframe or curve < 0:
                groups.append(KnotTokens(None, None, held))
                in_keyframe &= not meaning.ends_keyframe
            elif role == Role.RING:
                continue
            else:
                knots.setdefault(curve, []).append(held)
            held = []
        for curve, own in knots.items():
            for number, held in enumerate(own, 1):
                frame = (number * self.window_frames - 1) // len(own)
                groups.append(KnotTokens(words.layout.curves[curve].joint, frame, held))
        return groups


@lru_cache(4096)
def _in_level(words: Vocabulary, thinning: int, ring: int) -> Mask:
    """The tokens that name a level's places, at a knot's start or after this ring."""
    roles, spellings = words.columns[0], words.spellings[words.layout.thinned(thinning)[1]]
    mask = (roles != Role.KNOT) & (roles != Role.RING) & (ring == NO_TOKEN)
    mask[spellings[:, 0] if ring == NO_TOKEN else spellings[spellings[:, 0] == ring, 1]] = True
    return np.asarray(mask)


@lru_cache(64)
def _knot_starts(words: Vocabulary, awake: tuple[bool, ...]) -> Mask:
    roles, curves, _ = words.columns
    is_awake = np.array([*awake, False]).take(curves, mode="clip")
    return np.asarray(is_awake & ((roles == Role.KNOT) | (roles == Role.RING)))


class MotionState(State):
    """A keyframe that neither starts nor resumes must restate the pose, so the body cannot jump."""

    def __init__(self, grammar: Grammar, unseen: bool) -> None:
        self._grammar, self._words = grammar, vocabulary_of(grammar.body)
        self._layout, self._offers_unseen = self._words.layout, unseen
        self._header = self._words.id_of(Role.HEADER, grammar.window_frames)
        self._last: tuple[int, ...] = ()  # each curve's last place, once a keyframe has begun
        self._no_places = (0, 0, *[NO_PLACE] * (len(self._layout.curves) - PATH_CURVES))
        self._travels = self._in_keyframe = self._restates = self._leaps = False
        self._said: tuple[Role, ...] = ()  # the keyframe's modes
        self._to_say: tuple[Role, ...] = ()  # those that a restating one has yet to repeat
        self._part, self._previous = _SIGHT, Role.TURN
        # The joints that are unseen now, and that were in all of the window's earlier frames.
        self._hidden, self._always_hidden = 0, -1
        self._frame, self._rank = 0, -1  # of the last change of sight
        self._curve = self._count = 0  # the curve that has the last knot, and how many it has
        self._ring = NO_TOKEN
        self._mask: Mask | None = None

    def allowed(self) -> Mask:
        mask, spans = self._valid().copy(), self._words.spans
        if (thinning := LEVELS[self._grammar.detail].thinning) > 1:
            offered = mask & _in_level(self._words, thinning, self._ring)
            mask = offered if offered.any() else mask  # a finer prompt's pose must be restated
        if not self._offers_unseen:
            if self._previous != Role.FRAME:
                mask[spans[Role.FRAME].start : spans[Role.SEEN].stop] = False
            mask[spans[Role.UNSEEN]] = mask[spans[Role.LIMB_UNSEEN]] = False
            if self._hidden and self.between_windows:  # a prompt may leave joints unseen
                mask[:] = False
                mask[[self._header, self._words.id_of(Role.LIMB_SEEN)]] = True
        return mask[: len(self._grammar.vocabulary)]

    @property
    def _awake(self) -> tuple[bool, ...]:
        return self._layout.awake(self._words.mode(self._said), self._hidden & self._always_hidden)

    def _valid(self) -> Mask:
        if self._mask is None:
            self._mask = mask = np.zeros(len(self._words.tokens), np.bool_)
            mask[self._header] = self.between_windows
            if self._ring != NO_TOKEN:
                last = self._last[self._words.meanings[self._ring].curve]
                is_bound = self._in_keyframe and self._restates and last != NO_PLACE
                restated = self._words.spellings[last, 1]
                mask[restated if is_bound else self._words.after_ring(self._ring)] = True
            elif self._last and self._allow_opening(mask):
                (self._allow_in_keyframe if self._in_keyframe else self._allow_in_window)(mask)
        return self._mask

    def _allow_opening(self, mask: Mask) -> bool:
        """The tokens that stand before knots. Returns whether a knot may come instead."""
        spans, part = self._words.spans, self._part
        mask[spans[Role.START]] = mask[spans[Role.RESUME]] = part == _MARK
        if self._restates and self._to_say:
            mask[spans[self._to_say[0]]] = True
            return False
        if not self._restates:
            mask[spans[Role.ROTATIONS]] = mask[spans[Role.NO_ROTATIONS]] = part <= _ROTATIONS
            mask[spans[Role.NO_FINGERS]] = part <= _FINGERS
        if part <= _SIGHT:
            for role in SIGHT:
                first = (self._rank + 2 - (role >= Role.UNSEEN)) // 2
                mask[spans[role]][first:] = True
            later = slice(self._frame, self._grammar.window_frames - 1)
            mask[spans[Role.FRAME]][later] = self._previous != Role.FRAME
        return self._previous != Role.FRAME

    def _allow_in_window(self, mask: Mask) -> None:
        spans, awake = self._words.spans, self._awake
        may_lift = self._travels and self._curve == HEIGHT and self._previous != Role.LIFT
        mask[spans[Role.LIFT]] = may_lift
        # A curve that is seen again needs a place to start from, so none after it may come yet.
        unplaced = (at for at, is_on in enumerate(awake) if is_on and self._last[at] == NO_PLACE)
        waiting = next(unplaced, None) if NO_PLACE in self._last else None
        mask[spans[Role.TURN]] = waiting is None
        first = self._curve + (self._count == self._grammar.window_frames)
        last = len(awake) - 1 if waiting is None else waiting
        self._allow_knots(mask, first if self._travels else max(first, PATH_CURVES), last)

    def _allow_in_keyframe(self, mask: Mask) -> None:
        spans, awake = self._words.spans, self._awake
        may_travel = self._travels or not self._restates
        mask[spans[Role.LIFT]] = may_travel and self._part < _KNOTS
        if self._leaps and self._curve <= GROUND and self._count < c.MAX_LEAP_STEPS:
            self._allow_knots(mask, GROUND, GROUND)
        for curve in range(max(self._curve + 1, PATH_CURVES), len(awake)):
            last = self._last[curve] if self._restates else NO_PLACE
            rest = self._layout.rests[curve]
            if awake[curve] and last == NO_PLACE:
                self._allow_knots(mask, curve, curve)
                if rest == NO_PLACE:
                    return
            elif awake[curve] and last != rest:
                mask[self._words.spellings[last, 0]] = True
                return
        if may_travel:
            self._allow_knots(mask, HEIGHT, HEIGHT)
        mask[spans[Role.NO_TRAVEL]] = not (self._travels and self._restates)

    def _allow_knots(self, mask: Mask, first: int, last: int) -> None:
        if first <= last:
            ids = slice(self._words.curve_ids[first].start, self._words.curve_ids[last].stop)
            mask[ids] |= _knot_starts(self._words, self._awake)[ids]

    def push(self, token_id: int) -> None:
        if not (0 <= token_id < len(self._grammar.vocabulary) and self._valid()[token_id]):
            raise self.refusal(self._grammar.vocabulary, token_id)
        role, curve, value = meaning = self._words.meanings[token_id]
        self._mask, self.between_windows, self._previous = None, False, role
        self._part = _SIGHT if role == Role.FRAME or role in SIGHT else _KNOTS
        if role == Role.HEADER:
            self._in_keyframe, self._restates, self._leaps = True, bool(self._last), False
            self._last = self._last or self._no_places
            self._part, self._hidden, self._said, self._to_say = _MARK, 0, (), self._said
        elif role in (Role.START, Role.RESUME):
            self._part, self._restates, self._leaps = _ROTATIONS, False, role == Role.RESUME
            self._last = self._no_places
        elif role >= Role.NO_FINGERS:
            self._part = _SIGHT if role == Role.NO_FINGERS else _FINGERS
            self._said, self._to_say = (*self._said, role), self._to_say[1:]
        elif role == Role.FRAME:
            self._always_hidden &= self._hidden
            self._frame, self._rank = value, -1
        elif role in SIGHT:
            self._hidden, self._rank = self._words.hidden_after(self._hidden, meaning), meaning.rank
        elif role == Role.RING:
            self._ring = token_id
        elif role == Role.TURN:
            places = zip_longest(self._last, self._awake)
            self._last = tuple(place if is_awake else NO_PLACE for place, is_awake in places)
            self.windows, self.between_windows, self._part = self.windows + 1, True, _SIGHT
            self._curve = self._count = self._frame = 0
            self._always_hidden = self._rank = -1
        elif self._in_keyframe and meaning.ends_keyframe:
            self._in_keyframe, self._travels = False, role != Role.NO_TRAVEL
            self._curve = self._count = 0
            pairs = zip(self._last, self._layout.rests, strict=True)
            self._last = tuple(rest if last == NO_PLACE else last for last, rest in pairs)
        elif role != Role.LIFT:
            if role == Role.AROUND:
                ring = self._words.meanings[self._ring].value
                value = self._words.rare_places(curve, ring)[value]
            self._count = self._count if curve == self._curve else 0
            self._count += self._last[curve] != NO_PLACE
            self._last = (*self._last[:curve], value, *self._last[curve + 1 :])
            self._curve, self._ring = curve, NO_TOKEN


MOTION = Method(
    MotionGrammar,
    "posetok.codec.motion.search:MotionSearch",
    (
        "tolerance_mm",
        "max_cps",
        "keyframe_every",
        "rotations",
        "tolerance_deg",
        "grammar_version",
        "detail",
    ),
    max_cps=MAX_WINDOW_FRAMES,
    tolerance_mm=24.0,
    floor=(18.0, "its lattice of places alone can put a joint nearly that far off"),
)
