"""The public names, flags and keys of whichever posetok is imported, one a line."""

import inspect
import json

import click
import numpy as np

import posetok
from posetok.cli.main import cli
from posetok.run.config import Config


def surface():
    return sorted({*_python(), *_commands(cli, "posetok"), *_settings()})


def _python():
    for name in posetok.__all__:
        value = getattr(posetok, name)
        yield f"posetok.{name}"
        if inspect.isclass(value):
            yield from (f"posetok.{name} is a {base.__name__}" for base in value.__mro__[1:])
        if inspect.isfunction(value) or value is posetok.Problem:
            for place, each in enumerate(inspect.signature(value).parameters.values()):
                where = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
                default = "" if each.default is each.empty else f"={each.default!r}"
                yield f"posetok.{name}({each.name}{default}){where}"
    yield f"posetok.JOINTS == {posetok.JOINTS!r}"
    decoded = posetok.decode(posetok.encode(np.zeros((8, 17, 3))))
    added = set(dir(decoded)) - set(dir(np.ndarray)) - {"blank", "joined"}  # the decoder's own
    yield from (f"Decoded.{name}" for name in added if not name.startswith("_"))


def _commands(command, words):
    yield words
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            for flag in parameter.opts:
                yield f"{words} {flag}{'' if parameter.is_flag else ' VALUE'}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{words} {name}")


def _settings():
    for table, settings in Config().model_dump(mode="json").items():
        yield from (f"setting {table}.{key}" for key in settings or ())


if __name__ == "__main__":
    print(json.dumps(surface()))
