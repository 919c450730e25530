"""The `compact` grammar: a knot is one token, the direction of a bone."""
