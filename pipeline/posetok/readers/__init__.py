"""Other tools' files, a module for each kind. `read.py` is the way in."""
