"""`posetok export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.export_options import (
    EXISTING_FOLDER,
    FOLDER,
    agent_tags_option,
    corpus_and_mapper,
    corpus_options,
    layout_options,
)
from posetok.cli.options import debug_option

if TYPE_CHECKING:
    from posetok.export.publish import Figures, Published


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
def vocab(output_dir: Path | None, window_frames: int, method: str, body: str) -> None:
    """The pose tokens, one a line, in the order of their ids."""
    from posetok.export.layout import Layout
    from posetok.export.vocab import export_vocab, vocab_text

    layout = Layout(method, window_frames, body)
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
    body: str,
) -> None:
    """Add the pose tokens to a Hugging Face tokenizer."""
    from posetok.export.layout import Layout
    from posetok.export.tokenizer import export_tokenizer, load_tokenizer, validate_tokenizer

    layout = Layout(method, window_frames, body)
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
@click.option("--width", required=True, type=click.IntRange(1), help="of the model's embeddings")
@click.option("--output-dir", required=True, type=FOLDER, help="where to write")
@layout_options
def embeddings(width: int, output_dir: Path, window_frames: int, method: str, body: str) -> None:
    """A starting row for each pose token, made from its geometry."""
    from posetok.export.embeddings import export_embeddings
    from posetok.export.layout import Layout

    _print(export_embeddings(output_dir, Layout(method, window_frames, body), width))


@export.command()
@click.argument("out", type=EXISTING_FOLDER)
@click.option(
    "--tokenizer", required=True, type=EXISTING_FOLDER, help="a folder from `export tokenizer`"
)
@click.option(
    "--output-prefix",
    required=True,
    type=click.Path(dir_okay=False),
    help="P, for P.bin and P.idx; with splits, for P_train.*, P_val.* and so on",
)
@click.option("--eod-token", help="ends each document; by default the tokenizer's eos_token")
@agent_tags_option(default=True)
@corpus_options
def megatron(
    out: Path, tokenizer: Path, output_prefix: str, eod_token: str | None, **options: Any
) -> None:
    """Write the finished run in OUT as Megatron-LM's indexed .bin and .idx."""
    from posetok.export.megatron.dataset import export_megatron

    if output_prefix.rpartition("/")[2] in ("", ".", ".."):  # Path would drop a final slash
        raise click.UsageError("--output-prefix is the start of a file name, such as data/poses")
    corpus, mapper = corpus_and_mapper(out, options)
    _print(export_megatron(out, tokenizer, Path(output_prefix), corpus, eod_token, mapper))


@export.command()
@click.argument("out", type=EXISTING_FOLDER)
@click.option("--output-dir", required=True, type=FOLDER, help="where to write")
@click.option(
    "--tokenizer",
    type=EXISTING_FOLDER,
    help="counts a caption's tokens for --max-tokens; without it, a word counts as one",
)
@agent_tags_option(default=False)
@corpus_options
def text(out: Path, output_dir: Path, tokenizer: Path | None, **options: Any) -> None:
    """Write the finished run in OUT with its captions, as {split}.jsonl.

    Without --captions, they are taken from the text column of the run's inputs.
    """
    from posetok.export.corpus.options import CAPTION_THEN_MOTION
    from posetok.export.text import export_text

    if options["template"] is None:
        options["template"] = CAPTION_THEN_MOTION
    corpus, mapper = corpus_and_mapper(out, options)
    _print(export_text(out, output_dir, corpus, tokenizer, mapper))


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
def onnx(output_dir: Path, window_frames: int, method: str, body: str) -> None:
    """The decoder as an ONNX graph."""
    from posetok.export.layout import Layout
    from posetok.export.onnx import export_onnx

    _print(export_onnx(output_dir, Layout(method, window_frames, body)))
