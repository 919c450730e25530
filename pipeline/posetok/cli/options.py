"""Flags that stand for settings. The settings' models hold their types, defaults and help."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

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


class _SettingOption(click.Option):
    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from posetok.run.config import SETTINGS, describe_setting

        key = FLAGS[self.opts[0]][0]
        default = SETTINGS[key].default
        self.help = describe_setting(key) + (f" [default: {default}]" if default else "")
        return super().get_help_record(ctx)


def _setting_option(flag: str, name: str, **more: Any) -> Callable[[Command], Command]:
    # With is_flag=False, click would take the -y of `--up -y` for another option.
    kind: Any = {"metavar": takes} if (takes := FLAGS[flag][1]) else {"is_flag": True}
    return click.option(flag, name, cls=_SettingOption, **kind, **more)


def _assignments_option(form: str, about: str) -> Callable[[Command], Command]:
    return click.option("--set", "assignments", multiple=True, metavar=form, help=about)


def settings_options(*tables: str) -> Callable[[Command], Command]:
    """Add the flags of these config tables, with --config and --set."""

    def decorate(command: Command) -> Command:
        _assignments_option("TABLE.KEY=VALUE", "Any setting.")(command)
        about = "Settings in TOML. Flags win over them."
        click.option("--config", type=Path, metavar="FILE", help=about)(command)
        for flag, (key, _) in reversed(FLAGS.items()):
            if key.partition(".")[0] in tables:
                _setting_option(flag, _parameter(key))(command)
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
    """For work on a finished run. The command passes these three to `mapper_for`."""
    about = "Change one of the run's SLURM settings. The command waits for its tasks."
    _assignments_option("slurm.KEY=VALUE", about)(command)
    _setting_option("--executor", "executor", default="local")(command)
    return _setting_option("--workers", "workers")(command)


def mapper_for(out: Path, workers: str | None, executor: str, assignments: list[str]) -> "Mapper":
    from posetok.run.config import load_config, parse_assignment
    from posetok.run.state import load_plan

    overrides = dict(map(parse_assignment, assignments))
    if others := [key for key in overrides if not key.startswith("slurm.")]:
        raise click.UsageError(f"--set takes only slurm settings here, not {others[0]}")
    overrides |= {"run.workers": workers, "run.executor": executor}
    asked = load_config(None, overrides)

    def mapper(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        config = asked if executor == "local" else load_plan(out).config.changed(overrides)
        return executor_for(config).map_items(config, out.resolve(), function, items)

    return mapper


def executor_for(config: "Config") -> "Executor":
    """Imported only now, as SLURM's needs submitit."""
    return cast("Executor", importlib.import_module(f"posetok.executors.{config.run.executor}"))
