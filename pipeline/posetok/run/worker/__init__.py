"""Processes a shard and commits its output."""
