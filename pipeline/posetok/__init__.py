"""Turn 3D human motion into tokens for language models."""
