"""The `posetok` command."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
from typing import Any

import click

from posetok.cli import body, decode, export, run, view
from posetok.errors import PosetokError


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        debug = "--debug" in ctx.args
        try:
            return super().invoke(ctx)
        except (PosetokError, OSError, MemoryError) as error:
            if debug or isinstance(error, BrokenPipeError):  # at which click ends quietly
                raise
            message = str(error)
            if isinstance(error, MemoryError):
                message = "out of memory. Run it where there is more, as in a job"
            elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                message += ". Free some space for the output, then run the command again"
            click.echo(f"posetok: {message}", err=True)
            ctx.exit(getattr(error, "exit_code", 1))


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="posetok")
def cli() -> None:
    """Turn 3D human motion into tokens for language models."""


for command in (
    *(run.run, run.clean, run.window, run.tokenize),
    *(run.status, run.check, run.retry, run.cancel),
    *(view.inspect, decode.decode, view.report, view.evaluate, export.export),
    *(body.body, view.demo),
):
    cli.add_command(command)


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":
        # Ids are UTF-8 in file names as in records, and Python settles that when it starts.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # Workers are processes; a BLAS pool in each would only cost start-up time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # It scans every installed package.
    logging.getLogger("posetok").addHandler(logging.StreamHandler())
    logging.getLogger("posetok").setLevel(logging.INFO)
    # As an exception, so that workers are stopped and temporary files removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    atexit.register(gc.freeze)  # A last collection would only cost time.
    cli(prog_name="posetok")
