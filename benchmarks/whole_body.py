"""Tokens and errors of `motion` with rotations, fingers, hinges and hidden joints, file by file.

Errors are between what `decode` gives and the clean windows that were tokenized.
"""

import time
import warnings
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import posetok
from posetok.body.kinematics import hand_rotation, hinge_values
from posetok.body.rotations import about, angle_between, inverse, multiply, norm, rotate
from posetok.pose.track import Tally, Track, Windows


def spread(errors: np.ndarray, unit: str) -> str:
    return f"{np.nanmean(errors):.1f}/{np.nanmax(errors):.1f}{unit}"


def figures(track: Track, tokenizer: posetok.Tokenizer) -> tuple[float, str]:
    """Tokens a window, and the mean and worst of each error."""
    body, encoder = tokenizer.body, tokenizer.encoder()
    batches = list(encoder.prepared(tokenizer.windows([track], Tally())))
    encoder.encode(batches[:1])
    start = time.process_time()
    encoded = encoder.encode(batches)
    microseconds = 1e6 * (time.process_time() - start) / len(encoded.texts)
    decoded, given = (
        tokenizer.decode([text.decode() for text in encoded.texts]),
        Windows.joined(batches),
    )

    # Decoding starts facing +z. The first keyframe says where the source did.
    facing = np.arctan2(*encoded.side_columns["restore"][0]["facing"])
    turn = about((0, 1, 0), facing)
    placed = np.where(
        np.isnan(decoded.poses), decoded.channels.get("bridged", np.nan), decoded.poses
    )
    poses = rotate(turn, decoded.poses - placed[:, :, :1])
    fingers = [joint for hand in body.hands for finger in hand.fingers for joint in finger]
    others = np.setdiff1d(np.arange(1, len(body.joints)), fingers)
    parts = ["joints " + spread(1000 * norm(poses - given.poses)[..., others], " mm")]
    if (turns := decoded.channels.get("rotations")) is not None:
        turns, true = multiply(turn, turns), given.channels["rotations"]
        degrees = np.degrees(angle_between(turns, true))[..., [0, *others]]
        parts.append("rotations " + spread(degrees, "°"))
        if body.columns:
            angles = hinge_values(body, poses, turns) - hinge_values(body, given.poses, true)
            parts.append("hinges " + spread(np.degrees(np.abs(angles)), "°"))
    errors = []
    for wrist, own in body.hands:
        outer = [joint for finger in own for joint in finger[1:]]
        ours, theirs = (
            rotate(
                inverse(hand_rotation(body, wrist, p))[..., None, :],
                p[..., outer, :] - p[..., [wrist], :],
            )
            for p in (poses, given.poses)
        )
        errors.append(1000 * norm(ours - theirs))
    if np.isfinite(errors).any():
        parts.append("fingers " + spread(np.array(errors), " mm"))
    parts.append(f"{encoded.misses} of {len(decoded)} windows miss; {microseconds:.0f} µs each")
    return float(encoded.token_counts.mean()), "; ".join(parts)


def without_legs(track: Track) -> Track:
    positions = track.positions.copy()
    for leg in track.body.legs:
        positions[:, list(track.body.below(leg[0]))] = np.nan
    return replace(track, positions=positions)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--body", "tables", multiple=True, help="a body's table, in place of the human ones")
@click.option("--set", "pairs", multiple=True, help="how to read the files, such as up=+y")
def main(files: tuple[Path, ...], tables: tuple[str, ...], pairs: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore")
    source = dict(pair.split("=") for pair in pairs)
    humans = [("smpl22", False), ("smpl22", True), ("smplh52", True)]
    cases = [(table, rotations) for table in tables for rotations in (False, True)] or humans
    for file in files:
        click.echo(file.name)
        plain = 0.0
        for body, rotations in cases:
            track = posetok.read(file, body=body, **source)[0]
            tokenizer = posetok.Tokenizer("motion", body=body, rotations=rotations)
            if tokenizer.grammar.rotations != rotations:
                continue
            tracks = {"rotations" if rotations else "places": track}
            if not rotations and track.body.is_built_in:
                tracks["no legs"] = without_legs(track)
            for name, each in tracks.items():
                tokens, errors = figures(each, tokenizer)
                plain = plain or tokens
                case = f"{tokenizer.body.name}, {name}"
                click.echo(f"  {case:20}{tokens:5.1f} tokens ({tokens / plain:.2f}); {errors}")


if __name__ == "__main__":
    main()
