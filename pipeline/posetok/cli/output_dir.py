"""Prints a config's output folder, for `make status CONFIG=...` and its like."""

import sys
from pathlib import Path

from posetok.errors import UsageError
from posetok.run.config import load_config

if __name__ == "__main__":
    try:
        print(load_config(Path(sys.argv[1]), {}).output.dir or sys.exit("no output.dir; give OUT="))
    except UsageError as error:
        sys.exit(f"posetok: {error}")
