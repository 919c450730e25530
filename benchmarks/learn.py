"""Which tokens does a model learn? The same small transformer, trained on each method's tokens.

TRACKS is a file of many clips, such as a Parquet corpus, in metres or as --units says, +y up, at
30 fps. Each finished training is kept in --output-dir, so the command resumes, and several
processes can share the work by --seed.
"""

import json
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from numpy.typing import NDArray

import posetok
import small_model
from posetok.body.body import FPS, H36M17
from posetok.export.vocabulary import embeddings
from posetok.pose.track import Tally, Windows
from posetok.view.scores import known_poses, nearest_by_second, scores
from rivals import Fast
from tracks import Poses

FRAMES = 8
METHODS = ("curvature", "FAST", "compact", "motion")
HELD_OUT_SHARE = 0.1
SCORED_CLIPS, NEXT_WINDOWS, ROLLOUTS, ROLLOUT_WINDOWS = 48, 192, 16, 38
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

    def decode(self, ids: Ids) -> Poses:
        if isinstance(self.grammar, Fast):
            return self.grammar.decode(ids)
        return posetok.decode(self.grammar.text(ids)).poses

    def stream(self, clips: list[int]) -> Ids:
        end = len(self.groups)
        return [id_ for clip in clips for window in [[end], *self.clips[clip]] for id_ in window]


def unbroken_clips(path: Path, units: str) -> tuple[list[Any], list[Poses]]:
    """The tracks that cleaning leaves in one piece, and their clean windows."""
    tracks, clips = [], []
    for track in posetok.read(path, units=units, up="+y", fps=FPS):
        if batches := list(posetok.Tokenizer("compact").windows([track], Tally())):
            windows = Windows.joined(batches)
            if (
                len(windows.poses) > PROMPT_WINDOWS
                and (np.diff(windows.window_ids) == FRAMES).all()
            ):
                tracks.append(track)
                clips.append(windows.poses)
    return tracks, clips


def coding(method: str, tracks: list[Any], clips: list[Poses], training: list[int]) -> Coding:
    if method == "FAST":
        fast = Fast(np.concatenate([clips[i] for i in training]), np.concatenate(clips), FAST_SCALE)
        return Coding(list(map(fast.encode, clips)), fast.groups(), None, fast)
    grammar = posetok.grammar(method, FRAMES)
    ids = {token: id_ for id_, token in enumerate(grammar.vocabulary)}
    records = (posetok.tokenize(track, method=method) for track in tracks)
    coded = [[[ids[tag] for tag in r["token_str"].split()] for r in clip] for clip in records]
    joints, roles, _ = grammar.meanings()
    return Coding(coded, joints * 100 + roles, embeddings(grammar, small_model.WIDTH), grammar)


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
    seconds = sum(len(clips[clip]) for clip in held_out[:SCORED_CLIPS]) * FRAMES / FPS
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

    errors, cases = [], corpus["cases"]
    for (clip, window), (past, new) in zip(
        cases, go_on(cases, 1, small_model.likeliest, True), strict=True
    ):
        true = code.decode(past + code.clips[clip][window])[-1] if code.grammar.continues else None
        errors.append(error_mm(code.decode(past + new)[-1], clips[clip][window], true))
    valid = [new is not None for _, new in go_on(cases, 1, small_model.drawn, False)]
    starts = [(clip, PROMPT_WINDOWS) for clip in held_out[:ROLLOUTS]]
    rollouts = [
        code.decode(past + new)[PROMPT_WINDOWS:].reshape(-1, 17, 3)[: 10 * FPS]
        for past, new in go_on(starts, corpus["rollout_windows"], small_model.drawn, True)
    ]
    return {
        "tokens a second": len(scored) / seconds,
        "bits a second": small_model.bits(model, scored) / seconds,
        "next window, mm": np.mean(errors),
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
    tracks, clips = unbroken_clips(path, units)
    random = np.random.default_rng(0)
    order, held = random.permutation(len(clips)).tolist(), max(int(HELD_OUT_SHARE * len(clips)), 2)
    held_out, training = order[:held], order[held:]
    cases = [(clip, w) for clip in held_out for w in range(PROMPT_WINDOWS, len(clips[clip]))]
    corpus: dict[str, Any] = {
        "clips": clips,
        "training": training,
        "held_out": held_out,
        "cases": sorted(cases[i] for i in random.permutation(len(cases))[:NEXT_WINDOWS]),
        "known": known_poses([clips[i].reshape(-1, 17, 3) for i in training], H36M17),
        "codings": {method: coding(method, tracks, clips, training) for method in METHODS},
    }
    stills = (error_mm(clips[c][w - 1][-1:], clips[c][w]) for c, w in corpus["cases"])
    motion = corpus["codings"]["motion"]
    real = [motion.decode(motion.stream([clip])[1:]).reshape(-1, 17, 3) for clip in held_out]
    corpus["baselines"] = {
        "standing still": {"next window, mm": np.mean(list(stills))},
        "held-out clips, as `motion`": motion_scores(real, corpus),
    }
    return corpus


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
@click.option("--rollout-windows", default=ROLLOUT_WINDOWS, show_default=True)
@click.option("--output-dir", type=Path, default="outputs/learn", show_default=True)
def main(
    tracks: Path,
    units: str,
    tokens: int,
    seeds: tuple[int, ...],
    methods: tuple[str, ...],
    rollout_windows: int,
    output_dir: Path,
) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    folder = output_dir / f"{tracks.stem}-{tokens}-{rollout_windows}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (stored := folder / "corpus.pickle").exists():
        stored.write_bytes(pickle.dumps(prepared(tracks, units)))
    corpus = pickle.loads(stored.read_bytes()) | {"rollout_windows": rollout_windows}
    results = {name: [figures] for name, figures in corpus["baselines"].items()}
    for method, code in corpus["codings"].items():
        for seeded in (False, True) if code.rows is not None else (False,):
            name = method + ", embeddings" * seeded
            for seed in seeds if method in methods else ():
                if not (path := folder / f"{name} {seed}.json").exists():
                    began = time.process_time()
                    path.write_text(
                        json.dumps(figures := trial(code, corpus, seeded, seed, tokens))
                    )
                    click.echo(
                        f"{name}, seed {seed}, {time.process_time() - began:.0f} s: {figures}",
                        err=True,
                    )
            if paths := sorted(folder.glob(f"{name} *.json")):
                results[name] = [json.loads(path.read_text()) for path in paths]
    (folder / "learn.md").write_text(table(results), encoding="utf-8")
    click.echo(table(results))


if __name__ == "__main__":
    main()
