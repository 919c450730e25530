"""Which tokens does a model learn? The same small transformer, trained on each method's tokens.

TRACKS is a file of many clips, such as a Parquet corpus, in metres or as --units says, +y up, at
30 fps. Each finished training is kept in --output-dir, so the command resumes, and several
processes can share the work by --seed.
"""

import json
import pickle
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from numpy.typing import NDArray

import posetok
import small_model
from codebook import ENTRIES, FRAMES_A_CODE, LEVELS, Codebook
from posetok.body.body import FPS, H36M17
from posetok.export.vocabulary import embeddings
from posetok.view.evaluate import known_poses, nearest_by_second, scores
from rivals import Fast
from tracks import Poses, clean_clips, motion_texts

FRAMES = 8  # that a model must predict
METHODS = ("curvature", "FAST", "compact", "motion", "coarse", "codebook")
LEVELS_OF_MOTION = {"motion": "normal", "coarse": "coarse"}
HELD_OUT_SHARE = 0.1
SCORED_CLIPS, NEXT_WINDOWS, ROLLOUTS, ROLLOUT_SECONDS = 48, 192, 16, 10
PROMPT_WINDOWS, PROMPT_TOKENS = 2, 512
FAST_SCALE = 25  # at which its mean error is about that of the others

Ids = list[int]


@dataclass(frozen=True)
class Coding:
    """A corpus in one method's tokens."""

    clips: list[list[Ids]]  # each window's ids
    groups: NDArray[np.int64]  # of the tokens
    rows: NDArray[np.float32] | None  # the embeddings
    grammar: Any  # has start()
    frames: int = FRAMES  # in a window

    def decode(self, ids: Ids) -> Poses:
        if isinstance(self.grammar, Fast | Codes):
            return self.grammar.decode(ids)
        return posetok.decode(self.grammar.text(ids)).poses

    def stream(self, clips: list[int]) -> Ids:
        end = len(self.groups)
        return [id_ for clip in clips for window in [[end], *self.clips[clip]] for id_ in window]


@dataclass
class Codes:
    """The codebook as a grammar, and as its own state: a code of each level in turn."""

    model: Codebook
    written: int = 0
    continues = True
    window_codes = LEVELS * FRAMES // FRAMES_A_CODE

    @property
    def windows(self) -> int:
        return self.written // self.window_codes

    def start(self) -> "Codes":
        return Codes(self.model)

    def allowed(self) -> NDArray[np.bool_]:
        return np.arange(LEVELS * ENTRIES) // ENTRIES == self.written % LEVELS

    def push(self, id_: int) -> None:
        self.written += 1

    def encode(self, clip: Poses) -> list[Ids]:
        ids = self.model.encode(clip) + ENTRIES * torch.arange(LEVELS)
        return ids.reshape(-1, self.window_codes).tolist()

    def decode(self, ids: Ids) -> Poses:
        codes = torch.tensor(ids).reshape(-1, LEVELS) % ENTRIES
        return self.model.decode(codes).reshape(-1, FRAMES, 17, 3)

    def rows(self) -> NDArray[np.float32]:
        """Its own entries, spread over the model's width, as our embeddings are."""
        entries = self.model.entries - self.model.entries.mean(dim=1, keepdim=True)
        rows = entries @ torch.randn(LEVELS, entries.shape[2], small_model.WIDTH)
        rows = rows / rows.std(dim=(1, 2), keepdim=True) + torch.randn(LEVELS, 1, rows.shape[2]) / 2
        return rows.flatten(0, 1).numpy()


def coding(method: str, corpus: dict[str, Any], codebook: Path) -> Coding:
    clips = corpus["clips"]
    if method == "FAST":
        training = np.concatenate([clips[i] for i in corpus["training"]])
        fast = Fast(training, np.concatenate(clips), FAST_SCALE)
        return Coding(list(map(fast.encode, clips)), fast.groups(), None, fast)
    if method == "codebook":
        (codes := Codes(Codebook().eval())).model.load_state_dict(torch.load(codebook))
        groups = np.arange(LEVELS * ENTRIES) // ENTRIES
        return Coding(list(map(codes.encode, corpus["travelling"])), groups, codes.rows(), codes)
    if method in LEVELS_OF_MOTION:
        tokenizer = posetok.Tokenizer("motion", detail=(detail := LEVELS_OF_MOTION[method]))
        frames = tokenizer.window.frames
        texts = (motion_texts(c, detail)[: len(c) // frames] for c in corpus["travelling"])
    else:
        tokenizer, frames = posetok.Tokenizer(method), FRAMES
        texts = (list(posetok.encode(clip, method=method)) for clip in clips)
    grammar = tokenizer.grammar
    ids = {token: id_ for id_, token in enumerate(grammar.vocabulary)}
    coded = [[[ids[tag] for tag in window.split()] for window in clip] for clip in texts]
    joints, roles, _ = grammar.meanings()
    rows = embeddings(grammar, small_model.WIDTH)
    return Coding(coded, joints * 100 + roles, rows, grammar, frames)


def error_mm(decoded: Poses, truth: Poses, true_decoded: Poses | None = None) -> float:
    """Relative to the pelvis. A pose with its own heading is turned as the true tokens' is."""
    if true_decoded is not None:
        ours, theirs = (
            p[..., 0] + 1j * p[..., 2] for p in (true_decoded - true_decoded[:, :1], truth)
        )
        turn = np.exp(1j * np.angle((theirs * ours.conj()).sum()))
        flat = (decoded[..., 0] + 1j * decoded[..., 2]) * turn
        decoded = np.stack([flat.real, decoded[..., 1], flat.imag], axis=-1)
    return 1000 * float(np.linalg.norm(decoded - decoded[:, :1] - truth, axis=-1).mean())


def trial(
    code: Coding, corpus: dict[str, Any], seeded: bool, seed: int, tokens: int
) -> dict[str, Any]:
    torch.manual_seed(seed)
    clips, held_out = corpus["clips"], corpus["held_out"]
    model = small_model.Model(
        np.append(code.groups, code.groups.max() + 1), code.rows if seeded else None
    )
    small_model.train(model, torch.tensor(code.stream(corpus["training"])), tokens)
    scored = torch.tensor(code.stream(held_out[:SCORED_CLIPS]))
    seconds = sum(len(code.clips[clip]) for clip in held_out[:SCORED_CLIPS]) * code.frames / FPS
    filler = code.stream(corpus["training"][: PROMPT_TOKENS // 8])[-PROMPT_TOKENS:]

    def go_on(
        cases: list[tuple[int, int]], windows: int, choose: Callable[..., Any], forced: bool
    ) -> Iterator[tuple[Ids, Any]]:
        for first in range(0, len(cases), 32):
            pasts = [
                [i for ids in code.clips[c][:w] for i in ids] for c, w in cases[first : first + 32]
            ]
            prompts = [[*filler, len(code.groups), *past][-PROMPT_TOKENS:] for past in pasts]
            states = [code.grammar.start() for _ in pasts]
            for state, past in zip(states, pasts, strict=True):
                for id_ in past:
                    state.push(id_)
            new = small_model.continued(
                model, torch.tensor(prompts), states, windows, choose, forced
            )
            yield from zip(pasts, new, strict=True)

    # Longer windows are asked about the first frames of the window in which a case lies.
    errors, stills, each = [], [], code.frames // FRAMES
    cases = [(c, w // each) for c, w in corpus["cases"] if 0 < w // each < len(code.clips[c])]
    for (clip, window), (past, new) in zip(
        cases, go_on(cases, 1, small_model.likeliest, True), strict=True
    ):
        last, truth = clips[clip][window * each - 1 : window * each + 1]
        true = code.decode(past + code.clips[clip][window])[-1, :FRAMES]
        predicted = code.decode(past + new)[-1, :FRAMES]
        errors.append(error_mm(predicted, truth, true if code.grammar.continues else None))
        stills.append(error_mm(last[-1:], truth))
    valid = [new is not None for _, new in go_on(cases, 1, small_model.drawn, False)]
    given, frames = max(PROMPT_WINDOWS // each, 1), corpus["rollout_seconds"] * FPS
    starts = [(clip, given) for clip in held_out if len(code.clips[clip]) >= given][:ROLLOUTS]
    rollouts = [
        code.decode(past + new)[given:].reshape(-1, 17, 3)[:frames]
        for past, new in go_on(starts, -(-frames // code.frames), small_model.drawn, True)
    ]
    return {
        "tokens a second": len(scored) / seconds,
        "bits a second": small_model.bits(model, scored) / seconds,
        "next 8 frames, mm": np.mean(errors),
        "standing still, mm": np.mean(stills),
        "valid, %": 100 * np.mean(valid),
    } | motion_scores(rollouts, corpus)


def motion_scores(clips: list[Poses], corpus: dict[str, Any]) -> dict[str, Any]:
    figures, nearest = scores(clips, H36M17), nearest_by_second(clips, corpus["known"], H36M17)
    return {
        "skating, m/s": figures["foot_skating_m_s"],
        "jerk, m/s³": figures["jerk_m_s3"],
        "diversity, mm": figures["diversity_mm"],
        "frozen, %": 100 * figures["frozen_share"],
        **{f"nearest at {s} s, mm": nearest[s - 1] for s in (1, 5, 10) if s <= len(nearest)},
    }


def prepared(path: Path, units: str) -> dict[str, Any]:
    travelling = [clip for _, clip in clean_clips(path, units=units, up="+y", fps=FPS)]
    clips = [(clip - clip[:, :1]).reshape(-1, FRAMES, 17, 3) for clip in travelling]
    random = np.random.default_rng(0)
    order, held = random.permutation(len(clips)).tolist(), max(int(HELD_OUT_SHARE * len(clips)), 2)
    held_out, training = order[:held], order[held:]
    cases = [(clip, w) for clip in held_out for w in range(PROMPT_WINDOWS, len(clips[clip]))]
    corpus: dict[str, Any] = {
        "travelling": travelling,
        "clips": clips,
        "training": training,
        "held_out": held_out,
        "cases": sorted(cases[i] for i in random.permutation(len(cases))[:NEXT_WINDOWS]),
        "known": known_poses([clips[i].reshape(-1, 17, 3) for i in training], H36M17),
    }
    corpus["real"] = motion_scores([travelling[clip] for clip in held_out], corpus)
    return corpus


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    """Means over the seeds, with half of their range."""
    columns = max((list(trials[0]) for trials in results.values()), key=len)
    lines = [f"| | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
    for name, trials in results.items():
        cells = []
        for column in columns:
            values = [each[column] for each in trials if each.get(column) is not None]
            digits = 2 if "skating" in column else 0
            spread = f" ± {np.ptp(values) / 2:,.{digits}f}" if len(set(values)) > 1 else ""
            cells.append(f"{np.mean(values):,.{digits}f}{spread}" if values else "")
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


@click.command(help=__doc__)
@click.argument("tracks", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--units", default="m", show_default=True)
@click.option("--tokens", default=1_500_000, show_default=True, help="that each model trains on")
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), show_default=True)
@click.option("--method", "methods", multiple=True, default=METHODS, type=click.Choice(METHODS))
@click.option("--plain/--no-plain", default=False, help="also train without the embeddings")
@click.option("--codebook", type=Path, default="outputs/peer/codebook.pt", help="from peer.py")
@click.option("--rollout-seconds", default=ROLLOUT_SECONDS, show_default=True)
@click.option("--output-dir", type=Path, default="outputs/learn", show_default=True)
def main(
    tracks: Path,
    units: str,
    tokens: int,
    seeds: tuple[int, ...],
    methods: tuple[str, ...],
    plain: bool,
    codebook: Path,
    rollout_seconds: int,
    output_dir: Path,
) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    folder = output_dir / f"{tracks.stem}-{tokens}-{rollout_seconds}"
    folder.mkdir(parents=True, exist_ok=True)
    corpus = kept(folder / "corpus.pickle", partial(prepared, tracks, units))
    corpus["rollout_seconds"] = rollout_seconds
    for method in methods:
        code = kept(folder / f"{method}.pickle", partial(coding, method, corpus, codebook))
        for seeded in [False] if code.rows is None else [False] * plain + [True]:
            for seed in seeds:
                path = folder / f"{method}{', embeddings' * seeded} {seed}.json"
                if not path.exists():
                    path.write_text(json.dumps(trial(code, corpus, seeded, seed, tokens)))
                    click.echo(f"{path.stem}: {path.read_text()}", err=True)
    results = {"held-out clips": [corpus["real"]]}
    for path in sorted(folder.glob("*.json")):
        results.setdefault(path.stem.rpartition(" ")[0], []).append(json.loads(path.read_text()))
    (folder / "learn.md").write_text(table(results), encoding="utf-8")
    click.echo(table(results))


if __name__ == "__main__":
    main()
