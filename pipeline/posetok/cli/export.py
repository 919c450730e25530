"""`posetok export`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import debug_option

if TYPE_CHECKING:
    from posetok.export.publish import Figures, Published

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def layout_options(command: Callable[..., None]) -> Callable[..., None]:
    frames = click.option(
        "--window-frames",
        type=click.IntRange(2, 256),
        default=8,
        show_default=True,
        help="frames in a window",
    )
    method = click.option(
        "--method",
        type=click.Choice(["curvature", "fit", "compact"]),
        default="curvature",
        show_default=True,
        help="the method that writes the tokens; curvature and fit share a vocabulary",
    )
    return frames(method(debug_option(command)))


def _print_figures(figures: "Figures") -> None:
    for name, value in figures.items():
        shown = f"{value:.2g}" if isinstance(value, float) else value
        click.echo(f"{name.replace('_', ' ')}: {shown}")


def _print(published: "Published") -> None:
    _print_figures(published.figures)
    click.echo(f"wrote {published.sidecar} and the files that it lists")


@click.group()
def export() -> None:
    """Hand tokens over to training and inference."""


@export.command()
@click.option("--output-dir", type=FOLDER, help="where to write; by default the tokens are printed")
@layout_options
def vocab(output_dir: Path | None, window_frames: int, method: str) -> None:
    """The pose tokens, one a line, in the order of their ids."""
    from posetok.export.layout import Layout
    from posetok.export.vocab import export_vocab, vocab_text

    layout = Layout(method, window_frames)
    if output_dir:
        _print(export_vocab(output_dir, layout))
    else:
        click.echo(vocab_text(layout), nl=False)


@export.command()
@click.option("--base", metavar="NAME_OR_DIR", help="a Hugging Face tokenizer")
@click.option("--output-dir", type=FOLDER, help="the new tokenizer's folder")
@click.option(
    "--validate-only",
    is_flag=True,
    help="write nothing; check --base or --output-dir, or with both, the second against the first",
)
@click.option("--overwrite", is_flag=True, help="replace an earlier export even if ids change")
@layout_options
def tokenizer(
    base: str | None,
    output_dir: Path | None,
    validate_only: bool,
    overwrite: bool,
    window_frames: int,
    method: str,
) -> None:
    """Add the pose tokens to a Hugging Face tokenizer."""
    from posetok.export.layout import Layout
    from posetok.export.tokenizer import export_tokenizer, load_tokenizer, validate_tokenizer

    layout = Layout(method, window_frames)
    if validate_only and (output_dir or base):
        checked = load_tokenizer(str(output_dir or base))
        original = load_tokenizer(base) if base and output_dir else None
        _print_figures(validate_tokenizer(checked, layout, original))
        click.echo("the tokenizer is fit for pose tokens")
    elif base and output_dir:
        _print(export_tokenizer(base, output_dir, layout, overwrite))
    else:
        raise click.UsageError("give --base and --output-dir, or either with --validate-only")


@export.command()
@click.argument("out", type=EXISTING_FOLDER)
@click.option(
    "--tokenizer", required=True, type=EXISTING_FOLDER, help="a folder from `export tokenizer`"
)
@click.option(
    "--output-prefix",
    required=True,
    type=click.Path(dir_okay=False),
    help="P, for P.bin and P.idx; with --val-fraction, for P_train.* and P_val.*",
)
@click.option(
    "--val-fraction",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.0,
    help="share of the videos to hold out",
)
@click.option("--seed", default=0, show_default=True, help="of the split")
@click.option("--eod-token", help="ends each document; by default the tokenizer's eos_token")
@debug_option
def megatron(out: Path, tokenizer: Path, output_prefix: str, **options: Any) -> None:
    """Write the finished run in OUT as Megatron-LM's indexed .bin and .idx."""
    from posetok.export.megatron.documents import export_megatron

    if output_prefix.rpartition("/")[2] in ("", ".", ".."):  # Path would drop a final slash
        raise click.UsageError("--output-prefix is the start of a file name, such as data/poses")
    _print(export_megatron(out, tokenizer, Path(output_prefix), **options))


@export.command()
@click.argument("out", type=EXISTING_FOLDER)
@click.option("--output-dir", required=True, type=FOLDER, help="where to write")
@debug_option
def jsonl(out: Path, output_dir: Path) -> None:
    """Write the finished run in OUT as one {video_id}_tokens.jsonl for each video."""
    from posetok.export.jsonl import export_jsonl

    _print(export_jsonl(out, output_dir))


@export.command()
@click.option("--output-dir", required=True, type=FOLDER, help="where to write")
@layout_options
def onnx(output_dir: Path, window_frames: int, method: str) -> None:
    """The decoder as an ONNX graph."""
    from posetok.export.layout import Layout
    from posetok.export.onnx import export_onnx

    _print(export_onnx(output_dir, Layout(method, window_frames)))
