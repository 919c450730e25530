"""How `--method motion` chooses its knots. `search.py` is the way in; the rest is compiled."""
