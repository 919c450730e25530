"""`posetok export megatron`."""
