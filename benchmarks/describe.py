"""The captions of `export text --describe` against the labels of the Bandai Namco corpus.

RUN holds its `motion` tokens, and LABELS is a CSV of video_id and text, such as "walk turn left,
elderly". A caption is right if it says what the label says and never the opposite. The rules were
tuned on the clips whose id's SHA-256 begins with a 0 bit, and the others are held out.
"""

import csv
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

import posetok
from posetok.body.body import H36M17
from posetok.export.describe import describe
from tracks import Poses

GAITS = {"walk": "walk", "step": "walk", "run": "run", "dash": "run"}
HANDS = {"left": {"left"}, "right": {"right"}, "both": {"left", "right"}}


def checks(label: str, poses: Poses) -> Iterator[tuple[str, bool]]:
    words, caption = label.partition(",")[0].split(), describe(poses, H36M17)
    if gait := GAITS.get(words[0]):
        fixed = describe(poses - poses[:, :1], H36M17)
        for name, text in ("walk against run", caption), ("the same, with the pelvis fixed", fixed):
            yield name, {GAITS[verb] for verb in re.findall(r"(walk|step|run)s\b", text)} == {gait}
    if "turn" in words:
        sides = re.findall(r"turns (?:to the )?(left|right)", caption)
        yield "the turn's side", set(sides) == {words[-1]}
    if words[-1] in ("hand", "hands"):
        said = re.findall(r"(?:raises|lifts|waves|holds|has) (?:the )?(\w+) hand", caption)
        raised = {side for each in said for side in HANDS[each]}
        yield "the raised hand's side", raised == HANDS[words[-2]]
        yield "wave against raise", ("waves" in caption) == (words[0] == "wave")


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
def main(run: Path, labels: Path) -> None:
    with labels.open(encoding="utf-8", newline="") as file:
        label_of = {row["video_id"]: row["text"] for row in csv.DictReader(file)}
    results: dict[str, tuple[list[bool], ...]] = defaultdict(lambda: ([], []))
    for video, poses in posetok.timelines(run):
        half = hashlib.sha256(str(video).encode()).digest()[0] >> 7
        for name, is_right in checks(label_of[video], poses):
            results[name][half].append(is_right)
    click.echo(f"| check | tuned on | held out |\n{'|---' * 3}|")
    for name, halves in results.items():
        cells = (f"{sum(each)} of {len(each)}, {sum(each) / len(each):.1%}" for each in halves)
        click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
