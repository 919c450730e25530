"""What a run keeps in `OUT/.posetok`."""
