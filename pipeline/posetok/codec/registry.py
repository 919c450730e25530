"""The methods, by name. A new grammar or search needs a line here and nothing else."""

from posetok.body.body import BODIES
from posetok.codec.compact.grammar import COMPACT
from posetok.codec.grammar import Grammar
from posetok.codec.method import Method
from posetok.codec.motion.grammar import MOTION
from posetok.codec.xyz.grammar import CURVATURE, FIT
from posetok.errors import UsageError

METHODS: dict[str, Method] = {
    "curvature": CURVATURE,
    "fit": FIT,
    "compact": COMPACT,
    "motion": MOTION,
}


def grammars() -> tuple[type[Grammar], ...]:
    return tuple(dict.fromkeys(method.grammar for method in METHODS.values()))


def grammar(method: str, window_frames: int = 8, body: str = "h36m17") -> Grammar:
    """The grammar that a method writes: its `vocabulary`, and `start()` to guide sampling."""
    for what, name, known in ("method", method, METHODS), ("body", body, BODIES):
        if name not in known:
            raise UsageError(f"{name!r} is not a {what}. Give one of {', '.join(known)}")
    return METHODS[method].grammar(window_frames, BODIES[body])
