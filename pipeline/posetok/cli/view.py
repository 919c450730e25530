"""The commands that read and show: `decode`, `inspect`, `report`, `evaluate` and `demo`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from posetok.cli.options import config_from, debug_option, overrides_from, settings_options
from posetok.errors import named

_OUTPUTS, _WITHOUT_TIMELINE = (".npy", ".bvh", ".trc", ".glb", ".npz", ".csv"), (".npy", ".gif")
_FORMATS = click.Choice([suffix[1:] for suffix in _OUTPUTS])
_EXISTING = click.Path(exists=True, path_type=Path)
_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace a file of your own.")


class _File(click.ParamType):
    name = "file"

    def __init__(self, *suffixes: str) -> None:
        self.suffixes = suffixes

    def convert(self, value: Any, *_: Any, **__: Any) -> Path:
        if Path(value).suffix.lower() not in self.suffixes:
            self.fail(f"the name {value} must end in {' or '.join(self.suffixes)}")
        return Path(value)


@click.command()
@click.argument("file", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option("--output", type=Path, help=f"the {', '.join(_OUTPUTS)} or folder to write")
@click.option("--format", type=_FORMATS, help="of the files in an --output folder  [default: npy]")
@click.option("--animate", type=_File(".gif", ".mp4"), help="a .gif or .mp4 to write")
@_overwrite_option
@click.option("--timeline", is_flag=True, help="put each window at its time in its video")
@click.option("--fps", metavar="RATE", help="resample the timeline to this rate  [default: 30]")
@click.option("--gaps", metavar="hold|split", help="repeat the last pose, or start a new file")
@click.option("--units", metavar="m|cm|mm", help="of a .bvh or .trc")
@click.option("--onto", type=_EXISTING, help="put the motion on the rigged character in this .glb")
@click.option("--restore", is_flag=True, help="give `motion` the source's place, heading and bones")
@click.option("--restore-from", type=_EXISTING, help="or those of the first person in this file")
@click.option("--source", "source_preset", metavar="NAME", help="the tool that wrote that track")
@click.option("--set", "assignments", multiple=True, metavar="source.KEY=VALUE", help="to read it")
@click.option("--tokenizer", type=_EXISTING, help="a run or saved Tokenizer with the tokens' body")
@click.option("--body", metavar="FILE.toml", help="the tokens' body, in place of --tokenizer")
@click.option("--lenient", is_flag=True, help="keep going: joints that cannot be read become NaN")
@click.option("--window-frames", type=int, help="the length to expect  [default: the tokens' own]")
@click.option("--up", metavar="AXIS", help="the tokens' up axis  [default: their run's, or +y]")
@debug_option
def decode(file: Path, output: Path | None, animate: Path | None, **flags: Any) -> None:
    """Turn tokens back into motion: an array, BVH, glTF, SMPL, TRC, joint angles or video.

    FILE holds token records, as JSONL or Parquet, or any text, or is a run's folder. `-` is
    standard input. Without --output or --animate, the tokens are only checked.

    A .npy holds a row for each window, (N, W, J, 3). With --timeline it holds a row for each
    frame of the video, (T, J, 3), and each video or document gets its own file. A folder, and
    every format but .npy and .gif, implies --timeline.
    """
    from posetok.body.body import FPS, find_body
    from posetok.decoding.files import Destination, write_stack, write_timelines
    from posetok.decoding.timeline import Decoding, known_bodies
    from posetok.run.audit import source_files, stated_up

    person, onto, body = flags["restore_from"], flags["onto"], flags["body"]
    settings = overrides_from({key: flags[key] for key in ("source_preset", "assignments")})
    keys, destinations = settings.keys() - {"source.quaternion"}, []
    if keys and not (person and all(key.startswith("source.") for key in keys)):
        raise click.UsageError("--source and --set source.KEY say how to read --restore-from")
    if output:
        options: Any = flags["gaps"], flags["units"], onto, settings.get("source.quaternion")
        destinations.append(Destination(output, *_kind(file, output, flags), *options))
    elif onto or flags["units"]:
        raise click.UsageError("--onto and --units need --output")
    if animate:
        destinations.append(Destination(animate, animate.suffix.lower()))
    is_timed = any(to.is_folder or to.suffix not in _WITHOUT_TIMELINE for to in destinations)
    if not (timeline := flags["timeline"] or is_timed) and (flags["fps"] or flags["gaps"]):
        raise click.UsageError("--fps and --gaps need --timeline")

    bodies = (find_body(body),) if body else known_bodies(file, flags["tokenizer"])
    fps, is_turned = flags["fps"] or FPS, timeline or animate or person
    stated = stated_up(file) if is_turned else None
    strict, frames, up = not flags["lenient"], flags["window_frames"], flags["up"] or stated or "+y"
    how = Decoding(strict, frames, flags["restore"], up, fps, bodies, person, settings)
    sources = {path.resolve() for path in (file, onto, person) if path}
    sources |= source_files(file) if destinations else set()
    if timeline:
        summary = write_timelines(file, how, destinations, flags["overwrite"], sources)
    else:
        summary = write_stack(file, how, output, animate, flags["overwrite"], sources)
    if is_turned and not person and up != stated:
        summary.doubt_up(up)
    for line in summary.warnings():
        click.echo(line, err=True)
    click.echo("\nwrote ".join([str(summary), *summary.written]))


def _kind(file: Path, output: Path, flags: dict[str, Any]) -> tuple[str, bool]:
    """The suffix of the files that --output stands for, and whether it is a folder of them."""
    format_ = flags["format"] or ("glb" if flags["onto"] and not output.suffix else None)
    if (flags["timeline"] or format_ or file.is_dir()) and (output.is_dir() or not output.suffix):
        return f".{format_ or 'npy'}", True
    if output.is_dir():
        raise click.BadParameter("a folder needs --timeline", param_hint="--output")
    return _File(*[f".{format_}"] if format_ else _OUTPUTS).convert(output).suffix.lower(), False


@click.command()
@click.argument("file", type=Path, required=False)
@click.option("--video", metavar="ID", help="Which video of the file; the first by default.")
@click.option("--window", type=int, metavar="N", help="Print the tokens of this window_id.")
@click.option("--plot", type=_File(".png", ".svg", ".pdf", ".jpg"), help="A .png or .svg to draw.")
@click.option("--animate", type=_File(".gif"), help="Draw the input and decoded skeletons: a .gif.")
@click.option("--run", type=Path, metavar="OUT", help="Use the settings of the run in OUT.")
@click.option("--output", type=Path, help="For a folder: write the config here, not print it.")
@_overwrite_option
@settings_options("source", "clean", "window", "tokens")
@debug_option
def inspect(file: Path | None, run: Path | None, output: Path | None, **options: Any) -> None:
    """Show what one file holds, and what each step does to it.

    FILE holds tracks, clean frames, windows or tokens. Nothing is written unless asked for.
    With --run and --video, FILE may be left out. Given a folder, it groups the files by kind and
    gives a config that tokenizes them all.
    """
    from posetok.readers.suggest import folder_config
    from posetok.run.planning import walk
    from posetok.run.state import load_plan
    from posetok.view.inspect import input_with, inspect_file

    video, overwrite = options["video"], options["overwrite"]
    if run and (options.get("config") or "source.preset" in overrides_from(options)):
        raise click.UsageError("--run gives all the settings. Leave out --config and --source")
    plan = load_plan(run) if run else None
    config = plan.config.changed(overrides_from(options)) if plan else config_from(options)
    if file is None:
        if not (run and plan and video):
            raise click.UsageError("name a FILE or a folder, or give --run and --video")
        file = input_with(video, run.absolute(), plan)
    if file.is_dir():
        with named(file):
            text = folder_config(file, list(walk(file)), config.body)
        if output:
            _write(output, text, "inspect", overwrite)
            text = f"wrote {output}. Questions in it to answer: {text.count('# QUESTION')}\n"
        return click.echo(text, nl=False)
    if output:
        raise click.UsageError("--output takes a folder's config. For a file, use --plot")
    window, plot, animate = options["window"], options["plot"], options["animate"]
    for line in inspect_file(file, config, plan, video, window, plot, animate, overwrite):
        click.echo(line)


def _write(path: Path, text: str, command: str, overwrite: bool) -> None:
    from posetok.store.output import writing

    with writing(path, command, overwrite) as temporary:
        temporary.write_text(text, encoding="utf-8")


@click.command()
@click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--output", type=_File(".html", ".htm"), help="[default: OUT/.posetok/report.html]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; a page only with --output.")
@_overwrite_option
@debug_option
def report(out: Path, output: Path | None, as_json: bool, overwrite: bool) -> None:
    """Write a page on the yield and quality of the run in OUT."""
    from posetok.run.state import load_plan, state_path
    from posetok.run.survey import Survey
    from posetok.view.report import notices, report_figures, report_page

    survey = Survey.take(out.absolute(), load_plan(out))
    figures = report_figures(survey)
    for notice in notices(figures):
        click.echo(notice, err=True)
    if output or not as_json:
        page = output or state_path(out, "report.html")
        text = report_page(figures, survey)
        try:
            _write(page, text, "report", overwrite or not output)
        except OSError as error:
            raise click.FileError(str(page), f"{error.strerror}. Give another --output") from error
        click.echo(f"wrote {page}", err=as_json)
    if as_json:
        click.echo(json.dumps(figures, indent=2))


@click.command()
@click.argument("generated", type=_EXISTING)
@click.option("--real", required=True, multiple=True, type=_EXISTING, help="Runs of real motion.")
@click.argument("more", nargs=-1, type=_EXISTING, metavar="[RUN]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@debug_option
def evaluate(
    generated: Path, real: tuple[Path, ...], more: tuple[Path, ...], as_json: bool
) -> None:
    """Score generated tokens, beside the same scores of real motion.

    GENERATED is text with a clip on each line, JSONL with a clip in each row's `text`, or token
    records.
    """
    from posetok.view.evaluate import comparison, table_lines

    result = comparison(generated, real + more)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(table_lines(result)))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Write synthetic sample tracks, with gaps and a person switch, into DIR."""
    from posetok.demo import DEMO_FLAGS, write_demo

    names = ", ".join(path.name for path in write_demo(folder))
    click.echo(f"{folder} holds {names}. To tokenize them:")
    source, output = shlex.quote(str(folder)), shlex.quote(f"{folder.resolve()}_tokens")
    click.echo(f"  posetok run --input-dir {source} --output-dir {output} {DEMO_FLAGS}")
