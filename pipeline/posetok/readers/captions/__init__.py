"""Captions: sentences that say what happens in a video, or in a range of it."""
