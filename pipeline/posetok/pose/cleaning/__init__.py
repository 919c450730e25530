"""From a track as it was saved to clean frames. `clean.py` is the way in."""
