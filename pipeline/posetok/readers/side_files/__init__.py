"""Files that say more about a track, and lie beside it."""
