"""Compiled search for the knots of one curve, and the cache of compiled code."""
