"""One module for each kind of track file."""
