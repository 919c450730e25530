"""`posetok body`: a body table from a file's own skeleton."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from posetok.errors import DataError, UsageError

_FRAMES = 600  # of each clip
_AXES = ["+x", "-x", "+y", "-y", "+z", "-z"]
_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("files", nargs=-1, required=True, type=_INPUT)
@click.option("--output", type=_FILE, help="The table to write, as NAME.toml.")
@click.option("--name", help="The body's name in its tokens.  [default: that of the output]")
@click.option("--units", type=click.Choice(["m", "cm", "mm"]), help="Of a BVH file.")
@click.option("--up", type=click.Choice(_AXES), help="Of a BVH file.  [default: +y]")
@click.option("--draw", "--plot", "picture", type=_FILE, help="Also draw the body, as a .png.")
@click.option("--overwrite", is_flag=True, help="Replace a table that was edited, or another file.")
def body(
    files: Sequence[Path],
    output: Path | None,
    name: str | None,
    units: str | None,
    up: str | None,
    picture: Path | None,
    overwrite: bool,
) -> None:
    """Make a body table from a BVH, glTF, FBX or URDF file, or from several clips of one rig.

    Given a table, it checks, describes and draws that.
    """
    from posetok.body import infer
    from posetok.body.body import BODIES, Body, find_body
    from posetok.store.output import writing

    if output and output.suffix != ".toml":
        raise UsageError(f"--output must end in .toml, but is {output}")
    if picture and picture.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--draw must end in .png, .svg or .pdf, but is {picture}")
    if files[0].suffix == ".toml":
        if output or files[1:]:
            raise UsageError("give a table alone, and without --output, to check or draw it")
        made = find_body(files[0])
    else:
        stem = infer.safe_name((output or files[0]).stem)
        table = _table(files, name or (f"my_{stem}" if stem in BODIES else stem), units, up)
        made = Body.from_table(table)
        if output:
            with writing(output, "body", overwrite, files) as temporary:
                temporary.write_text(infer.table_text(table), "utf-8")
    click.echo("\n".join(infer.described(made)))
    if picture:
        with writing(picture, "body", overwrite, files) as temporary:
            infer.draw(made, temporary)
    if output:
        click.echo(f"Wrote {output}. Correct it if need be, then give it to a run with --body")


def _table(files: Sequence[Path], name: str, units: Any, up: Any) -> dict[str, Any]:
    import numpy as np

    from posetok.body import infer
    from posetok.body.body import METRES_PER_UNIT
    from posetok.body.kinematics import joint_places, local_offsets
    from posetok.readers.read import read_rigs
    from posetok.readers.settings import SourceSettings

    path, first, places, rotations = files[0], None, [], []
    try:
        if any(file.suffix.lower() == ".urdf" for file in files):
            if files[1:]:
                raise UsageError("give a URDF file alone: a robot's limits say how it can move")
            still = np.empty((0, len((rig := infer.read_urdf(path)).names), 4))
            return infer.inferred_table(name, rig, still[..., :3], still, 1.0, up or "+z")
        for path in files:
            for clip in read_rigs(path, SourceSettings(units=units, up=up, fps=30)):
                first, rig, step = first or clip, clip.rig, len(clip.positions) // _FRAMES + 1
                problem = rig.differences(first.rig)
                if problem or list(rig.names) != list(first.rig.names):
                    problem = problem or "its joints are in another order, or it has other ends"
                    raise DataError(f"its skeleton is not that of {files[0]}: {problem}")
                points, turns = clip.positions[::step], clip.rotations[::step].astype(np.float64)
                # Another performer's bones are not to be taken for joints that slide.
                moves, root = local_offsets(rig.parents, points, turns) - rig.offsets, points[:, 0]
                places.append(joint_places(rig.parents, first.rig.offsets + moves, turns, root))
                rotations.append(turns)
        if first is None:
            raise DataError("it holds no skeleton")
        sample, turns = np.concatenate(places), np.concatenate(rotations)
        if not (metres := METRES_PER_UNIT.get(first.units or "relative")):
            metres = infer.guessed_metres(first.rig, sample)
            click.echo(f"The file states no unit, so one is taken as {metres:.3g} m (see --units)")
        return infer.inferred_table(name, first.rig, sample, turns, metres, first.up or "+y")
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
