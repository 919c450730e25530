"""Readers of pose tracks, one module per container. `read.py` is the way in."""
