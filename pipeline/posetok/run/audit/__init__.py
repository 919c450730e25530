"""Tells what is whole, for `status`, `check` and the closing summary."""
