"""Flags that stand for settings. The settings' models hold their types, defaults and help."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from posetok.run.config import Config
    from posetok.run.launch import Executor
    from posetok.run.plan import Mapper

Command = TypeVar("Command", bound=Callable[..., Any])

# flag: (setting, what it takes); a flag that takes nothing is a switch.
FLAGS = {
    "--input-dir": ("input.dir", "DIR"),
    "--file-list": ("input.file_list", "FILE"),
    "--output-dir": ("output.dir", "DIR"),
    "--format": ("output.format", "NAME"),
    "--shard-mb": ("output.shard_mb", "N"),
    "--source": ("source.preset", "NAME"),
    "--skeleton": ("source.skeleton", "NAME"),
    "--units": ("source.units", "UNIT"),
    "--up": ("source.up", "AXIS"),
    "--fps": ("source.fps", "RATE"),
    "--fps-json": ("source.fps_json", "FILE"),
    "--key": ("source.key", "NAME"),
    "--presence-dir": ("source.presence_dir", "DIR"),
    "--window-frames": ("window.frames", "N"),
    "--stride": ("window.stride", "N"),
    "--method": ("tokens.method", "NAME"),
    "--body": ("tokens.body", "NAME|FILE"),
    "--tau-low": ("tokens.tau_low", "X"),
    "--tau-high": ("tokens.tau_high", "X"),
    "--tolerance-mm": ("tokens.tolerance_mm", "X"),
    "--detail": ("tokens.detail", "NAME"),
    "--rotations": ("tokens.rotations", ""),
    "--tolerance-deg": ("tokens.tolerance_deg", "X"),
    "--max-cps": ("tokens.max_cps", "N"),
    "--keyframe-every": ("tokens.keyframe_every", "N"),
    "--workers": ("run.workers", "N"),
    "--executor": ("run.executor", "NAME"),
    "--wait": ("run.wait", ""),
}

# The command group reads this flag, so commands do not receive it.
debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, help="Show the traceback of an error."
)
out_argument = click.argument(
    "out", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)


class _SettingOption(click.Option):
    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from posetok.run.config import SETTINGS, describe_setting

        key = FLAGS[self.opts[0]][0]
        default = SETTINGS[key].default
        self.help = describe_setting(key) + (f" [default: {default}]" if default else "")
        return super().get_help_record(ctx)


def settings_options(*tables: str) -> Callable[[Command], Command]:
    """Add the flags of these config tables, with --config and --set."""
    # With is_flag=False, click would take the -y of `--up -y` for another option.
    options = [
        click.option(
            flag,
            _parameter(key),
            cls=_SettingOption,
            metavar=takes,
            is_flag=None if takes else True,
        )
        for flag, (key, takes) in FLAGS.items()
        if key.partition(".")[0] in tables
    ]
    options += [
        click.option(
            "--config", type=Path, metavar="FILE", help="Settings in TOML. Flags win over them."
        ),
        click.option(
            "--set", "assignments", multiple=True, metavar="TABLE.KEY=VALUE", help="Any setting."
        ),
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def overrides_from(options: dict[str, Any]) -> dict[str, object]:
    """The settings that the command line gives, as `table.key`."""
    from posetok.run.config import parse_assignment

    overrides = dict(map(parse_assignment, options.get("assignments", ())))
    for key, _ in FLAGS.values():
        if (value := options.get(_parameter(key))) not in (None, False):
            if value == "":
                raise click.UsageError(f"{key} is empty. Is a shell variable unset?")
            overrides[key] = value
    if options.get("files"):
        overrides["input.files"] = options["files"]
    return overrides


def config_from(options: dict[str, Any]) -> "Config":
    from posetok.run.config import load_config

    return load_config(options.get("config"), overrides_from(options))


def _parameter(key: str) -> str:
    return key.replace(".", "_")


def executor_options(command: Command) -> Command:
    """For commands that work through a finished run.

    The command gets `workers`, `executor` and `assignments`, to pass to `mapper_for`.
    """
    workers = click.option(
        "--workers",
        type=click.IntRange(1, 4096),
        metavar="N",
        help="worker processes; one per CPU that the process may use",
    )
    executor = click.option(
        "--executor",
        type=click.Choice(["local", "slurm"]),
        default="local",
        show_default=True,
        help="where the work runs; slurm uses the run's [slurm] settings, and waits",
    )
    assignments = click.option(
        "--set", "assignments", multiple=True, metavar="slurm.KEY=VALUE", help="a SLURM setting"
    )
    return workers(executor(assignments(command)))


def mapper_for(
    out: Path, workers: int | None, executor: str, assignments: Sequence[str]
) -> "Mapper":
    from posetok.run.config import load_config, parse_assignment
    from posetok.run.state import load_plan

    overrides = dict(map(parse_assignment, assignments))
    if others := [key for key in overrides if not key.startswith("slurm.")]:
        raise click.UsageError(f"--set takes only slurm settings here, not {others[0]}")
    overrides |= {"run.workers": workers, "run.executor": executor}
    asked = load_config(None, overrides)

    def mapper(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        config = asked if executor == "local" else load_plan(out).config.changed(overrides)
        return executor_for(config).map(config, out.resolve(), function, items)

    return mapper


def executor_for(config: "Config") -> "Executor":
    if config.run.executor == "local":
        from posetok.executors.local import Local

        return Local()
    from posetok.executors.slurm import Slurm  # It imports submitit.

    return Slurm()
