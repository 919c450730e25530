"""Which `motion` token may come next."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from posetok.body.body import Body
from posetok.codec.grammar import Grammar, State
from posetok.codec.motion.constants import FIRST_BONE, GROUND, HEIGHT, MAX_LEAP_STEPS
from posetok.codec.motion.vocabulary import NO_TOKEN, Role, vocabulary

Mask = NDArray[np.bool_]


class _Masks:
    def __init__(self, body: Body) -> None:
        self.words = words = vocabulary(body)
        roles, curves, _ = np.array(words.meanings).T
        self.spans = {role: _span(roles == role) for role in Role if role < Role.KNOT}
        self.begins_knot = (roles == Role.KNOT) | (roles == Role.RING)
        # Each curve's tokens lie together, in the order of the curves.
        self.first_ids = [*np.unique(curves, return_index=True)[1][1:].tolist(), len(curves)]

    @cache  # noqa: B019 (there is one instance for each body, and it stays)
    def after_ring(self, ring_id: int) -> NDArray[np.int32]:
        return self.words.spellings[self.words.spellings[:, 0] == ring_id, 1]


_masks = cache(_Masks)


def _span(is_in: Mask) -> slice:
    return slice(int(is_in.argmax()), int(is_in.argmax() + is_in.sum()))


class MotionState(State):
    """A keyframe that neither starts nor resumes must restate the pose, so the body cannot jump."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._masks = grammar, _masks(grammar.body)
        self._header = self._masks.words.header_id(grammar.window_frames)
        self._curves = len(grammar.body.joints) + 1
        self._last: tuple[int, ...] = ()  # each curve's last place, once a keyframe has been read
        self._travels = self._in_keyframe = self._restates = self._leaps = False
        self._previous = Role.TURN  # the role of the last token; WRAPPER stands for a header
        self._curve = self._count = 0  # the curve that has the last knot, and how many it has
        self._ring = NO_TOKEN
        self._mask: Mask | None = None

    def allowed(self) -> Mask:
        if self._mask is None:
            self._mask = mask = np.zeros(self._header + 1, np.bool_)
            if self._in_keyframe:
                self._allow_in_keyframe(mask)
            elif self._ring != NO_TOKEN:
                mask[self._masks.after_ring(self._ring)] = True
            else:
                self._allow_in_window(mask)
        return self._mask.copy()

    def _allow_in_window(self, mask: Mask) -> None:
        mask[self._header] = self.between_windows
        if not self._last:
            return
        mask[self._masks.spans[Role.TURN]] = True
        mask[self._masks.spans[Role.LIFT]] = self._travels and self.between_windows
        curve = self._curve + (self._count == self._grammar.window_frames)
        self._allow_knots(mask, curve if self._travels else max(curve, FIRST_BONE), self._curves)

    def _allow_in_keyframe(self, mask: Mask) -> None:
        masks, spans = self._masks, self._masks.spans
        if self._previous == Role.WRAPPER:
            mask[spans[Role.START]] = mask[spans[Role.RESUME]] = True
        if self._previous in (Role.WRAPPER, Role.START, Role.RESUME):
            mask[spans[Role.LIFT]] = self._travels or not self._restates
        curve = max(self._curve + 1, FIRST_BONE)
        if self._ring != NO_TOKEN and not self._restates:
            mask[masks.after_ring(self._ring)] = True
        elif curve == self._curves:
            self._allow_knots(
                mask, HEIGHT, GROUND if self._travels or not self._restates else HEIGHT
            )
            mask[spans[Role.NO_TRAVEL]] = not (self._travels and self._restates)
        elif self._restates:
            mask[masks.words.spellings[self._last[curve], int(self._ring != NO_TOKEN)]] = True
        else:
            may_step = self._leaps and curve == FIRST_BONE and self._count < MAX_LEAP_STEPS
            self._allow_knots(mask, GROUND if may_step else curve, curve + 1)

    def _allow_knots(self, mask: Mask, first_curve: int, stop_curve: int) -> None:
        ids = slice(self._masks.first_ids[first_curve], self._masks.first_ids[stop_curve])
        mask[ids] = self._masks.begins_knot[ids]

    def push(self, token_id: int) -> None:
        if not (0 <= token_id <= self._header and self.allowed()[token_id]):
            raise self.refusal(self._grammar.vocabulary, token_id)
        words, self._mask, self.between_windows = self._masks.words, None, False
        if token_id == self._header:
            self._in_keyframe, self._restates, self._leaps = True, bool(self._last), False
            self._previous, self._last = Role.WRAPPER, self._last or (0,) * self._curves
            return
        role, curve, value = words.meanings[token_id]
        self._previous = role
        if role in (Role.START, Role.RESUME):
            self._restates, self._leaps = False, role == Role.RESUME
        elif role == Role.RING:
            self._ring = token_id
        elif role == Role.TURN:
            self.windows, self.between_windows = self.windows + 1, True
            self._curve = self._count = 0
        elif self._in_keyframe and (role == Role.NO_TRAVEL or curve == HEIGHT):
            self._in_keyframe, self._travels = False, role != Role.NO_TRAVEL
            self._curve = self._count = 0
        elif role != Role.LIFT:
            if role == Role.AROUND:
                value = words.place_at(curve, words.meanings[self._ring].value, value) or 0
            self._ring, self._last = (
                NO_TOKEN,
                (*self._last[:curve], value, *self._last[curve + 1 :]),
            )
            self._curve, self._count = curve, 1 + (self._count if curve == self._curve else 0)
