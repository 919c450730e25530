"""Finds a command's inputs, and groups them into shards."""
