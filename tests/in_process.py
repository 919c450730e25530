"""Runs a command in this process, which spares loading the kernels and settings for each one."""

import json
import logging
import os
import sys
from contextlib import chdir
from subprocess import CompletedProcess

from click.testing import CliRunner

import support
from posetok.cli.main import cli


class _ToStderr(logging.Handler):
    def emit(self, record):
        print(self.format(record), file=sys.stderr)


def posetok(*args, expect=0, cwd=".", **options):
    """As `support.posetok`, to which it leaves what needs a process of its own."""
    env = options.get("env", {})
    if options.keys() - {"env"} or not all(name.startswith("SLURM_") for name in env):
        return support.posetok(*args, expect=expect, cwd=cwd, **options)
    log, handler = logging.getLogger("posetok"), _ToStderr()
    log.addHandler(handler)
    level, hidden = log.level, dict.fromkeys(os.environ.keys() - support.environment().keys())
    log.setLevel(logging.INFO)
    try:
        with chdir(cwd):
            done = CliRunner().invoke(cli, list(map(str, args)), None, hidden | env, False)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    assert expect is None or done.exit_code == expect, done.output
    return CompletedProcess(args, done.exit_code, done.stdout, done.stderr)


def as_json(*args, expect=None, **options):
    return json.loads(posetok(*args, "--json", expect=expect, **options).stdout)
