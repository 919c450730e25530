"""Which `motion` token may come next."""

from functools import cache, lru_cache

import numpy as np

from posetok.body.body import Body
from posetok.codec.grammar import LEVELS, Grammar, State
from posetok.codec.motion.constants import (
    GROUND,
    HEIGHT,
    MAX_LEAP_STEPS,
    NO_PLACE,
    NO_TOKEN,
    PATH_CURVES,
)
from posetok.codec.motion.layout import Mask, Mode
from posetok.codec.motion.vocabulary import SIGHT, Role, vocabulary_of

# The parts of a window, in order. Only a keyframe has the first three.
_MARK, _ROTATIONS, _FINGERS, _SIGHT, _KNOTS = range(5)


class _Masks:
    def __init__(self, body: Body) -> None:
        self.words = words = vocabulary_of(body)
        roles, self._curves, _ = np.array(words.meanings).T
        self.spans = {role: slice(0) for role in Role}
        for role, first in words.first_ids.items():
            self.spans[role] = slice(first, first + int((roles == role).sum()))
        self._begins_knot = (roles == Role.KNOT) | (roles == Role.RING)
        self.after_ring = cache(lambda ring: words.spellings[words.spellings[:, 0] == ring, 1])
        self.knots = lru_cache(64)(self._knots)
        self.in_level = lru_cache(4096)(self._in_level)

    def _in_level(self, thinning: int, ring: int) -> Mask:
        """The tokens that name a level's places, at a knot's start or after this ring."""
        spellings = self.words.spellings[self.words.layout.thinned(thinning)[1]]
        mask = ~self._begins_knot & (ring == NO_TOKEN)
        mask[spellings[:, 0] if ring == NO_TOKEN else spellings[spellings[:, 0] == ring, 1]] = True
        return np.asarray(mask)

    def _knots(self, awake: tuple[bool, ...]) -> Mask:
        is_awake = np.array([*awake, False]).take(self._curves, mode="clip")
        return np.asarray(self._begins_knot & is_awake)


_masks = cache(_Masks)


class MotionState(State):
    """A keyframe that neither starts nor resumes must restate the pose, so the body cannot jump."""

    def __init__(self, grammar: Grammar, unseen: bool) -> None:
        self._grammar, self._masks, self._offers_unseen = grammar, _masks(grammar.body), unseen
        self._words, self._layout = self._masks.words, self._masks.words.layout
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
        mask = self._valid().copy()
        if (thinning := LEVELS[self._grammar.detail].thinning) > 1:
            offered = mask & self._masks.in_level(thinning, self._ring)
            mask = offered if offered.any() else mask  # a finer prompt's pose must be restated
        if not self._offers_unseen:
            spans = self._masks.spans
            if self._previous != Role.FRAME:
                mask[spans[Role.FRAME].start : spans[Role.SEEN].stop] = False
            mask[spans[Role.UNSEEN]] = mask[spans[Role.LIMB_UNSEEN]] = False
            if self._hidden and self.between_windows:  # a prompt may leave joints unseen
                mask[:] = False
                mask[[self._header, self._words.id_of(Role.LIMB_SEEN)]] = True
        return mask[: len(self._grammar.vocabulary)]

    @property
    def _awake(self) -> tuple[bool, ...]:
        fingers = bool(self._layout.hands) and Role.NO_FINGERS not in self._said
        hidden = self._hidden & self._always_hidden
        mode = Mode(self._layout.always_rotates or Role.ROTATIONS in self._said, fingers)
        return self._layout.awake(mode, hidden if fingers else hidden | self._layout.finger_bits)

    def _valid(self) -> Mask:
        if self._mask is None:
            self._mask = mask = np.zeros(len(self._words.tokens), np.bool_)
            mask[self._header] = self.between_windows
            if self._ring != NO_TOKEN:
                self._allow_position(mask)
            elif self._last and self._allow_opening(mask):
                (self._allow_in_keyframe if self._in_keyframe else self._allow_in_window)(mask)
        return self._mask

    def _allow_opening(self, mask: Mask) -> bool:
        """The tokens that stand before knots. Returns whether a knot may come instead."""
        spans, part = self._masks.spans, self._part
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
        spans, awake = self._masks.spans, self._awake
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
        spans, awake = self._masks.spans, self._awake
        may_travel = self._travels or not self._restates
        mask[spans[Role.LIFT]] = may_travel and self._part < _KNOTS
        if self._leaps and self._curve <= GROUND and self._count < MAX_LEAP_STEPS:
            self._allow_knots(mask, GROUND, GROUND)
        for curve in range(max(self._curve + 1, PATH_CURVES), len(awake)):
            last, rest = (
                self._last[curve] if self._restates else NO_PLACE,
                self._layout.rests[curve],
            )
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

    def _allow_position(self, mask: Mask) -> None:
        last = self._last[self._words.meanings[self._ring].curve]
        if self._in_keyframe and self._restates and last != NO_PLACE:
            mask[self._words.spellings[last, 1]] = True
        else:
            mask[self._masks.after_ring(self._ring)] = True

    def _allow_knots(self, mask: Mask, first: int, last: int) -> None:
        if first <= last:
            ids = slice(self._words.curve_ids[first].start, self._words.curve_ids[last].stop)
            mask[ids] |= self._masks.knots(self._awake)[ids]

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
            self._end_window()
        elif self._in_keyframe and (role == Role.NO_TRAVEL or curve == HEIGHT):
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

    def _end_window(self) -> None:
        awake = self._awake + (False,) * len(self._last)
        self._last = tuple(place if awake[at] else NO_PLACE for at, place in enumerate(self._last))
        self.windows, self.between_windows, self._part = self.windows + 1, True, _SIGHT
        self._curve = self._count = self._frame = 0
        self._always_hidden = self._rank = -1
