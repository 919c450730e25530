from posetok.formats.animation.gif import MAX_FRAMES, animate

__all__ = ["MAX_FRAMES", "animate"]
