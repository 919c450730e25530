"""`posetok export`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from posetok.cli.options import debug_option, executor_options, mapper_for

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FRACTION = click.FloatRange(0, 1, max_open=True)

export = click.Group("export", help="Hand tokens over to training and inference.")

_OVERWRITE = click.Option(["--overwrite"], is_flag=True, help="replace other files too")
_OUTPUT_DIR = click.Option(["--output-dir"], required=True, type=FOLDER, help="where to write")
_OF_TOKENIZER = (
    click.Argument(["runs"], nargs=-1, metavar="[RUN]", type=EXISTING),
    click.Option(["--method"], metavar="NAME", help="without RUN, as given to `run`; curvature"),
    click.Option(["--window-frames"], type=click.IntRange(2, 256), help="likewise; 8"),
    click.Option(["--body"], metavar="NAME_OR_FILE", help="likewise; h36m17"),
    click.Option(["--rotations"], is_flag=True, default=None, help="likewise"),
)
_OF_RUNS = (
    click.Argument(["outs"], nargs=-1, required=True, metavar="RUN...", type=EXISTING_FOLDER),
    click.Option(["--skip-failed"], is_flag=True, help="leave out what failed, and record it"),
)
_OF_CORPUS = (
    *_OF_RUNS,
    click.Option(["--captions"], type=EXISTING, help="a table, or a folder of HumanML3D texts"),
    click.Option(["--describe"], is_flag=True, help="add captions written from the motion"),
    click.Option(["--agent-tags/--no-agent-tags"], help="wrap each window in <agent> and </agent>"),
    click.Option(["--template"], help="lays out a document  [default: '{caption} {motion}']"),
    click.Option(["--splits"], multiple=True, help="[NAME=]FILE of ids, or a folder of them"),
    click.Option(["--val-fraction"], type=FRACTION, help="share of the videos for val"),
    click.Option(["--test-fraction"], type=FRACTION, help="and for test"),
    click.Option(["--seed"], default=0, show_default=True, help="of fractions, and of --describe"),
    click.Option(["--mirror"], is_flag=True, help="add each document's mirror image"),
    click.Option(["--max-tokens"], type=click.IntRange(1), help="split longer documents"),
)


def _print_figures(figures: dict[str, Any]) -> None:
    for name, value in figures.items():
        click.echo(f"{name.replace('_', ' ')}: {value:{'.2g' if type(value) is float else ''}}")


def _print(published: Any) -> None:
    _print_figures(published.figures)
    click.echo(f"wrote {published.sidecar} and the files that it lists")


def _command(*params: click.Parameter) -> Callable[[Any], click.Command]:
    return lambda function: export.command(params=[*params, _OVERWRITE])(debug_option(function))


def _tokenizers(runs: tuple[Path, ...], several: bool = False, **flags: Any) -> list[Any]:
    """Those of runs or saved files, or else the one that the flags describe."""
    from posetok.tokenizer import Tokenizer

    given = {name: value for name, value in flags.items() if value is not None}
    if runs and given:
        flag = min(given).replace("_", "-")
        raise click.UsageError(f"{runs[0]} has its own settings. Leave out --{flag}")
    if runs[1:] and not several:
        raise click.UsageError("this export takes one run")
    return list(map(Tokenizer.load, runs)) or [Tokenizer(**given)]


def _corpus(outs: tuple[Path, ...], skip_failed: bool, tokenizer: Path | None, **flags: Any) -> Any:
    from posetok.export.corpus import Corpus, CorpusOptions, Runs

    mapper = mapper_for(outs[0], *map(flags.pop, ("workers", "executor", "assignments")))
    options = CorpusOptions(**{name: value for name, value in flags.items() if value is not None})
    return Corpus(Runs(outs, skip_failed), options, tokenizer, mapper)


@_command(*_OF_TOKENIZER)
@click.option("--output-dir", type=FOLDER, help="where to write; by default the tokens are printed")
def vocab(output_dir: Path | None, overwrite: bool, **flags: Any) -> None:
    """The pose tokens, one a line, in the order of their ids."""
    from posetok.export.vocabulary import export_vocab

    if output_dir:
        _print(export_vocab(_tokenizers(**flags)[0], output_dir, overwrite))
    else:
        click.echo("\n".join(_tokenizers(**flags)[0].vocabulary))


@_command(*_OF_TOKENIZER)
@click.option("--base", metavar="NAME_OR_DIR", help="a Hugging Face tokenizer")
@click.option("--output-dir", type=FOLDER, help="the new tokenizer's folder")
@click.option("--validate-only", is_flag=True, help="check --output-dir against --base, or either")
def tokenizer(
    base: str | None, output_dir: Path | None, validate_only: bool, overwrite: bool, **flags: Any
) -> None:
    """Add the pose tokens of one or more runs to a Hugging Face tokenizer."""
    from posetok.export.vocabulary import export_tokenizer, load_tokenizer, validate_tokenizer

    tokenizers = _tokenizers(several=True, **flags)
    if base and output_dir and not validate_only:
        return _print(export_tokenizer(tokenizers, base, output_dir, overwrite))
    if not (validate_only and (output_dir or base)):
        raise click.UsageError("give --base and --output-dir, or either with --validate-only")
    checked = load_tokenizer(str(output_dir or base))
    original = load_tokenizer(base) if base and output_dir else None
    for each in tokenizers:
        _print_figures(validate_tokenizer(checked, each, original))
    click.echo("the tokenizer is fit for pose tokens")


@_command(_OUTPUT_DIR, *_OF_TOKENIZER)
@click.option("--width", required=True, type=click.IntRange(1), help="of the model's embeddings")
def embeddings(width: int, output_dir: Path, overwrite: bool, **flags: Any) -> None:
    """A starting row for each pose token, made from its geometry."""
    from posetok.export.vocabulary import export_embeddings

    _print(export_embeddings(_tokenizers(**flags)[0], output_dir, width, overwrite))


@_command(_OUTPUT_DIR, *_OF_TOKENIZER)
def onnx(output_dir: Path, overwrite: bool, **flags: Any) -> None:
    """The decoder as an ONNX graph."""
    from posetok.export.vocabulary import export_onnx

    _print(export_onnx(_tokenizers(**flags)[0], output_dir, overwrite))


@_command(*_OF_CORPUS)
@click.option("--tokenizer", required=True, type=EXISTING_FOLDER, help="from `export tokenizer`")
@click.option("--output-prefix", required=True, metavar="P", help="for P.bin, P_val.bin and so on")
@click.option("--eod-token", help="ends each document; by default the tokenizer's eos_token")
@executor_options
def megatron(output_prefix: str, eod_token: str | None, overwrite: bool, **flags: Any) -> None:
    """Write finished runs as Megatron-LM's indexed .bin and .idx."""
    from posetok.export.corpus import export_megatron

    if output_prefix.rpartition("/")[2] in ("", ".", "..") or Path(output_prefix).is_dir():
        raise click.UsageError("--output-prefix is the start of a file name, such as data/poses")
    if flags["template"] is None and not (flags["captions"] or flags["describe"]):
        flags["template"] = "{motion}"
    _print(export_megatron(_corpus(**flags), Path(output_prefix), eod_token, overwrite))


@_command(_OUTPUT_DIR, *_OF_CORPUS)
@click.option("--tokenizer", type=EXISTING_FOLDER, help="for --max-tokens, or it counts words")
@click.option("--chat", is_flag=True, help="write rows of messages, for a chat template")
@executor_options
def text(output_dir: Path, overwrite: bool, **flags: Any) -> None:
    """Write finished runs with their captions, as {split}.jsonl.

    Without --captions, they are taken from the text column of the runs' inputs.
    """
    from posetok.export.corpus import export_text

    _print(export_text(_corpus(**flags), output_dir, overwrite))


@_command(_OUTPUT_DIR, *_OF_RUNS)
def jsonl(outs: tuple[Path, ...], skip_failed: bool, output_dir: Path, overwrite: bool) -> None:
    """Write finished runs as one {video_id}_tokens.jsonl for each video."""
    from posetok.export.runs import Runs, export_jsonl

    _print(export_jsonl(Runs(outs, skip_failed), output_dir, overwrite))
