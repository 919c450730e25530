"""Skeletons, cleaning and windowing: arrays in, arrays out."""
