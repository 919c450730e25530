"""Knot choice, PCHIP, grammars and decoding: arrays in, arrays out."""
