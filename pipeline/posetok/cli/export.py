"""`posetok export`."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posetok.cli.options import debug_option, executor_options, mapper_for

if TYPE_CHECKING:
    from posetok.export.documents import CorpusOptions
    from posetok.export.runs import Runs
    from posetok.run.plan import Mapper
    from posetok.store.output import Figures, Published
    from posetok.tokenizer import Tokenizer

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FRACTION = click.FloatRange(0, 1, max_open=True)

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda wrapped, add: add(wrapped), reversed(options), command)


output_dir_option = click.option("--output-dir", required=True, type=FOLDER, help="where to write")
writing_options = _together(
    click.option("--overwrite", is_flag=True, help="replace another export, or a file of yours"),
    debug_option,
)
tokenizer_options = _together(
    click.argument("runs", nargs=-1, metavar="[RUN]", type=click.Path(exists=True, path_type=Path)),
    click.option("--method", metavar="NAME", help="without RUN, as given to `run`; curvature"),
    click.option("--window-frames", type=click.IntRange(2, 256), help="likewise; 8"),
    click.option("--body", metavar="NAME_OR_FILE", help="likewise; h36m17"),
    click.option("--rotations", is_flag=True, default=None, help="likewise"),
    writing_options,
)
runs_options = _together(
    click.argument("outs", nargs=-1, required=True, metavar="RUN...", type=EXISTING_FOLDER),
    click.option("--skip-failed", is_flag=True, help="leave out what failed, and record it"),
    writing_options,
)

corpus_options = _together(
    click.option(
        "--captions",
        type=click.Path(exists=True, path_type=Path),
        help="a CSV, JSONL or Parquet table, or a folder of HumanML3D texts",
    ),
    click.option("--describe", is_flag=True, help="add captions that rules write from the motion"),
    click.option("--agent-tags/--no-agent-tags", help="wrap each window in <agent> and </agent>"),
    click.option(
        "--template",
        metavar="TEXT",
        help="places the caption and the motion  [default: '{caption} {motion}']",
    ),
    click.option(
        "--splits",
        multiple=True,
        metavar="PATH",
        help="a list of video ids, as FILE or NAME=FILE, or a folder with train.txt and so on",
    ),
    click.option("--val-fraction", type=FRACTION, default=0.0, help="share of the videos for val"),
    click.option("--test-fraction", type=FRACTION, default=0.0, help="and for test"),
    click.option("--seed", default=0, show_default=True, help="of fractions, and of --describe"),
    click.option("--mirror", is_flag=True, help="add each document's mirror image"),
    click.option(
        "--max-tokens", type=click.IntRange(1), metavar="N", help="split longer documents"
    ),
    executor_options,
    runs_options,
)


def _corpus(options: dict[str, Any]) -> tuple["Runs", "CorpusOptions", "Mapper"]:
    from posetok.export.documents import CorpusOptions
    from posetok.export.runs import open_runs

    outs, skip_failed = options.pop("outs"), options.pop("skip_failed")
    mapper = mapper_for(outs[0], *map(options.pop, ("workers", "executor", "assignments")))
    corpus = CorpusOptions(**{name: value for name, value in options.items() if value is not None})
    return open_runs(outs, skip_failed), corpus, mapper


def _tokenizers(runs: tuple[Path, ...], **flags: Any) -> list["Tokenizer"]:
    """Those of runs or saved files, or else the one that the flags describe."""
    from posetok.codec.registry import TokenSettings
    from posetok.pose.settings import CleanSettings, WindowSettings
    from posetok.tokenizer import Tokenizer, validated

    given = {name: value for name, value in flags.items() if value is not None}
    if runs and given:
        flag = min(given).replace("_", "-")
        raise click.UsageError(f"{runs[0]} has its own settings. Leave out --{flag}")
    if runs:
        return list(map(Tokenizer.load, runs))
    window = WindowSettings(frames=given.pop("window_frames", 8))
    return [Tokenizer.of(validated(TokenSettings, given), window, CleanSettings())]


def _tokenizer(options: dict[str, Any]) -> "Tokenizer":
    if len(options["runs"]) > 1:
        raise click.UsageError("this export takes one run")
    return _tokenizers(**options)[0]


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
@tokenizer_options
def vocab(output_dir: Path | None, overwrite: bool, **options: Any) -> None:
    """The pose tokens, one a line, in the order of their ids."""
    from posetok.export.vocabulary import export_vocab, vocab_text

    if output_dir:
        _print(export_vocab(_tokenizer(options), output_dir, overwrite))
    else:
        click.echo(vocab_text(_tokenizer(options).grammar), nl=False)


@export.command()
@click.option("--base", metavar="NAME_OR_DIR", help="a Hugging Face tokenizer")
@click.option("--output-dir", type=FOLDER, help="the new tokenizer's folder")
@click.option(
    "--validate-only",
    is_flag=True,
    help="write nothing; check --base or --output-dir, or with both, the second against the first",
)
@tokenizer_options
def tokenizer(
    base: str | None, output_dir: Path | None, validate_only: bool, overwrite: bool, **options: Any
) -> None:
    """Add the pose tokens of one or more runs to a Hugging Face tokenizer."""
    from posetok.export.huggingface import export_tokenizer, load_tokenizer, validate_tokenizer

    if validate_only and (output_dir or base):
        checked = load_tokenizer(str(output_dir or base))
        original = load_tokenizer(base) if base and output_dir else None
        for each in _tokenizers(**options):
            _print_figures(validate_tokenizer(checked, each, original))
        click.echo("the tokenizer is fit for pose tokens")
    elif base and output_dir:
        _print(export_tokenizer(_tokenizers(**options), base, output_dir, overwrite))
    else:
        raise click.UsageError("give --base and --output-dir, or either with --validate-only")


@export.command()
@click.option("--width", required=True, type=click.IntRange(1), help="of the model's embeddings")
@output_dir_option
@tokenizer_options
def embeddings(width: int, output_dir: Path, overwrite: bool, **options: Any) -> None:
    """A starting row for each pose token, made from its geometry."""
    from posetok.export.vocabulary import export_embeddings

    _print(export_embeddings(_tokenizer(options), output_dir, width, overwrite))


@export.command()
@output_dir_option
@tokenizer_options
def onnx(output_dir: Path, overwrite: bool, **options: Any) -> None:
    """The decoder as an ONNX graph."""
    from posetok.export.vocabulary import export_onnx

    _print(export_onnx(_tokenizer(options), output_dir, overwrite))


@export.command()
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
@corpus_options
def megatron(
    tokenizer: Path, output_prefix: str, eod_token: str | None, overwrite: bool, **options: Any
) -> None:
    """Write finished runs as Megatron-LM's indexed .bin and .idx."""
    from posetok.export.megatron import export_megatron

    if output_prefix.rpartition("/")[2] in ("", ".", ".."):  # Path would drop a final slash
        raise click.UsageError("--output-prefix is the start of a file name, such as data/poses")
    if options["template"] is None and not (options["captions"] or options["describe"]):
        options["template"] = "{motion}"
    (runs, corpus, mapper), prefix = _corpus(options), Path(output_prefix)
    _print(export_megatron(runs, tokenizer, prefix, corpus, eod_token, mapper, overwrite))


@export.command()
@output_dir_option
@click.option(
    "--tokenizer",
    type=EXISTING_FOLDER,
    help="counts a caption's tokens for --max-tokens; without it, a word counts as one",
)
@click.option("--chat", is_flag=True, help="write rows of messages, for a chat template")
@corpus_options
def text(output_dir: Path, tokenizer: Path | None, overwrite: bool, **options: Any) -> None:
    """Write finished runs with their captions, as {split}.jsonl.

    Without --captions, they are taken from the text column of the runs' inputs.
    """
    from posetok.export.text import export_text

    runs, corpus, mapper = _corpus(options)
    _print(export_text(runs, output_dir, corpus, tokenizer, mapper, overwrite))


@export.command()
@output_dir_option
@runs_options
def jsonl(outs: tuple[Path, ...], skip_failed: bool, output_dir: Path, overwrite: bool) -> None:
    """Write finished runs as one {video_id}_tokens.jsonl for each video."""
    from posetok.export.runs import open_runs
    from posetok.export.text import export_jsonl

    _print(export_jsonl(open_runs(outs, skip_failed), output_dir, overwrite))
