"""Finds windows of tokens in any text, whatever their grammar."""
