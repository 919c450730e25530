"""The `xyz` grammar, which `curvature` and `fit` write: a knot is a time and three coordinates."""
