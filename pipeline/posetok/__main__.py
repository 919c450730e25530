"""`python -m posetok`."""

from posetok.cli.main import main

main()
