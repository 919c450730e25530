"""What `inspect` says of a file or a folder: what it holds, and settings that would read it.

Settings are judged by a file's layout and by the body in it. They are only ever shown.
"""

import glob
import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from posetok.body.body import H36M17, Body
from posetok.body.mapping import JointMap, map_joints
from posetok.body.names import SKELETONS, plain_name, skeletons_of
from posetok.errors import DataError, PosetokError, counted
from posetok.pose import physique as physiques
from posetok.readers.clip import Clip
from posetok.readers.read import clip_sample, mapped
from posetok.readers.registry import choose_tracks, kind_of, open_clips, reader_for, track_suffix
from posetok.readers.settings import PRESETS, SourceSettings, preset_keys

_USUAL_RATE = 30
_CLEAR_TRAVEL = 1.0  # metres, for a body of an adult's size
_MOST_LINES = 40
_MOST_FOLDERS = 50  # that are told apart; more are taken for the videos of one source
_MOST_EXAMINED = 30  # files of one folder and suffix
_QUESTIONS = {
    "preset": "Which tool wrote them? The body looks like this one's.",
    "skeleton": "In which order are the joints?",
    "units": "Which unit of length do they use?",
    "up": "Which axis points up?",
    "fps": "What is their frame rate? If it differs by video, give fps_json in its place.",
}
_PLACEHOLDERS = {"skeleton": "NAME", "units": "UNIT", "up": "AXIS", "fps": "RATE"}


@dataclass(frozen=True)
class Guess:
    """The keys of `[source]` that a file needs."""

    tool: str | None  # the preset that its layout shows
    open: tuple[tuple[str, str | None], ...]  # what it does not state, and the likeliest answer

    def covers(self, other: "Guess") -> bool:
        """Whether these answers serve the other file too, as a lifter's do if its root drifts."""
        answers = dict(self.open)
        if preset := answers.get("preset"):
            answers |= preset_keys(preset) | {"units": dict(other.open).get("units")}
            return self.tool == other.tool and set(other.open) <= set(answers.items())
        return self == other


def describe(path: Path, settings: SourceSettings, body: Body = H36M17) -> Iterator[str]:
    """What the file holds; then the flags that would read it, or the error that stops that."""
    contents = reader_for(path.name, settings.preset).contents(path)
    contents = contents or [*dict.fromkeys(_listing(path, settings, body))]
    yield from contents[:_MOST_LINES]
    if len(contents) > _MOST_LINES:
        yield f"and {len(contents) - _MOST_LINES:,} more"
    lines: list[str] = []
    try:
        guess = _guess(path, contents, settings, body, lines)
    finally:
        yield from lines
    answers = ({"preset": guess.tool} if guess.tool else {}) | dict(guess.open)
    flags = {"--source" if key == "preset" else f"--{key}": answers[key] for key in answers}
    shown = " ".join(f"{flag} {value or _PLACEHOLDERS[flag[2:]]}" for flag, value in flags.items())
    if shown:
        yield f"suggested flags (a guess, to check against the tool that wrote it): {shown}"
    if all(value for flag, value in flags.items() if flag != "--fps"):
        words = ["posetok", "run", str(path), "--output-dir", "out"]
        words += shown.replace("RATE", str(_USUAL_RATE)).split()
        name = body.name if body.is_built_in else f"{body.name}.toml"
        words += [] if body == H36M17 else ["--method", "motion", "--body", name]
        words += _as_flags("source", settings.model_dump(exclude_defaults=True))
        remark = "  # the file states no rate: correct --fps" if "RATE" in shown else ""
        yield f"suggested command: {shlex.join(words)}{remark}"


def _listing(path: Path, settings: SourceSettings, body: Body) -> Iterator[str]:
    for clip in open_clips(path, settings, body):
        rate = f" at {clip.fps:g} fps" if clip.fps else ""
        yield f"{path.stem}{clip.suffix}: {clip.shape[0]:,} frames{rate}"
        if names := clip.rig.names if clip.rig else clip.names:
            yield f"{len(names)} points: {', '.join(names)}"


def explain(path: Path, settings: SourceSettings, body: Body = H36M17) -> list[str]:
    """How the file's first track is understood under these settings."""
    clips = open_clips(path, settings, body)  # held, as its clips can be read only while it lives
    clip = next((clip for clip in clips if not clip.error), None)
    return _explanation(*mapped(clip, settings, body)) if clip else []


def folder_config(root: Path, paths: Sequence[str], body: Body = H36M17) -> str:
    """A config for the files at these paths below `root`, with a `[[sources]]` table for each kind.

    What the files do not state is a comment that begins with QUESTION, above a likely answer.
    """
    nothing = SourceSettings()
    taken, notes = choose_tracks(sorted(filter(track_suffix, paths)), lambda _: nothing, root)
    if not taken:
        raise DataError("it holds no file that could be motion")
    tops = {path.partition("/")[0] for path in taken if "/" in path}
    groups = defaultdict(list)
    for path in taken:
        top = path[: path.find("/") + 1] if len(tops) <= _MOST_FOLDERS else ""
        groups[f"{glob.escape(top)}*{path[-len(track_suffix(path)) :]}"].append(path)
    tables, refused = [], []
    # The first match wins, and a * matches in subfolders too, so those come first.
    for pattern, files in sorted(groups.items(), key=lambda group: ("/" not in group[0], group[0])):
        step = -(-len(files) // _MOST_EXAMINED)
        found = {path: _guess_or_cause(root / path, body) for path in files[::step]}
        guesses = Counter(each for each in found.values() if isinstance(each, Guess))
        usual = max(guesses, key=guesses.__getitem__, default=None)
        if usual and guesses[usual] == 1 < len(found) == len(files):
            usual = None  # no two are alike, so none speaks for files that are added later
        for path, each in found.items():
            if isinstance(each, str):
                refused.append((path, each))
                files.remove(path)
            elif not (usual and usual.covers(each)):
                tables.append(_table(glob.escape(path), [path], each))
                files.remove(path)
        tables += [_table(pattern, files, usual)] if usual else []
    lines = [
        "# To answer a question, check the line below it and take away its #.",
        *(_comment(f"A run has {note}.") for note in notes),
        *("", "[input]", f"dir = {_toml(str(root))}", "recursive = true"),
    ]
    if refused:
        lines.append("exclude = [")
        for path, cause in refused:
            lines.append("    " + _comment(f"QUESTION: Leave out {path}? It will fail: {cause}"))
            lines.append(f"    # {_toml(glob.escape(path))},")
        lines.append("]")
    return "\n\n".join(["\n".join(lines), *tables]) + "\n"


def _table(pattern: str, files: list[str], guess: Guess) -> str:
    kind = counted(len(files), f"{kind_of(files[0])} file")
    lines = [_comment(f"{kind}, such as {files[0]}"), "[[sources]]", f"pattern = {_toml(pattern)}"]
    lines += [f"preset = {_toml(guess.tool)}"] if guess.tool else []
    for key, answer in guess.open:
        value = str(_USUAL_RATE) if key == "fps" else _toml(answer or _PLACEHOLDERS[key])
        lines += [f"# QUESTION: {_QUESTIONS[key]}", f"# {key} = {value}"]
    return "\n".join(lines)


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in text)


def _guess_or_cause(path: Path, body: Body) -> Guess | str:
    try:
        return _guess(path, reader_for(path.name).contents(path), SourceSettings(), body, [])
    except (PosetokError, OSError) as error:
        return str(error)[:300]


def _guess(
    path: Path, contents: list[str], given: SourceSettings, body: Body, lines: list[str]
) -> Guess:
    """It adds to `lines` how the file's first track is understood, as far as it gets."""
    text, own = "\n".join([path.name, *contents]), given.model_dump(exclude_defaults=True)
    tool, likely = None, dict[str, str | None]()
    for name, known in PRESETS.items() if not given.preset else ():
        if "signs" in known and all(re.search(sign, text) for sign in known["signs"]):
            tool = name
    if headerless := re.search(r"CSV with no header, which fits --skeleton (\w+)", text):
        likely["skeleton"] = own.setdefault("skeleton", headerless[1])
    settings = SourceSettings().for_tool(tool).model_copy(update=own)
    clips = open_clips(path, settings, body)
    if (clip := next(clips, Clip.failed("it holds no track"))).error:
        raise clip.error
    frames, points, _ = clip.shape
    lines.append(f"first track: {frames:,} frames of {points} points")

    is_told = clip.names or clip.skeleton or clip.rig or settings.joints or not body.is_built_in
    is_mapped = is_told or not skeletons_of(points)
    clip, joint_map = mapped(clip, settings, body) if is_mapped else (clip, None)
    sample, skeleton = clip_sample(clip, joint_map), None
    if joint_map is None:
        skeleton, _ = physiques.best_skeleton(sample) or (None, None)
        likely |= {} if skeleton and skeleton == settings.skeleton else {"skeleton": skeleton}
        # 2D keypoints have human proportions in no joint order, and any order shows them as flat.
        joint_map = map_joints(SKELETONS[skeleton or skeletons_of(points)[0]], body=body)
    if physique := physiques.Physique.of(sample, joint_map):
        physiques.check_kind(sample, joint_map, physique, has_unit=True)
    lines += _explanation(clip, joint_map) if is_told or skeleton else []
    if not (physique and (is_told or skeleton)):
        return Guess(tool, tuple((likely | dict.fromkeys(clip.lacks(settings))).items()))

    upright = physique.uprightness()
    units, up = clip.units or physique.units() or "relative", max(upright, key=upright.__getitem__)
    skeleton = "mediapipe33" if "lfootindex" in map(plain_name, clip.names or ()) else skeleton
    looks = (name for name, known in PRESETS.items() if known.get("looks") == [skeleton, units, up])
    if not settings.preset and (alike := next(looks, None)):
        root = np.nan_to_num(np.ptp(joint_map.positions(sample)[:, 0], axis=0))
        if preset_keys(alike).get("travel", True) or max(root) < _CLEAR_TRAVEL * physique.size:
            settings, likely = settings.for_tool(alike).model_copy(update=own), {"preset": alike}
    asked = clip.lacks(settings)
    if settings.units and not (clip.units or physique.fits(settings.units)):
        asked.append("units")
    # A tool's axis is doubted only if the trunk hardly ever points along it.
    asked += ["up"] if settings.up and upright[settings.up] < min(0.1, upright[up]) else []
    answers = {"units": units, "up": up, "fps": None}
    return Guess(tool, (*likely.items(), *((k, v) for k, v in answers.items() if k in asked)))


def _explanation(clip: Clip, joint_map: JointMap) -> list[str]:
    """The reader's notes, and which of the source's points became which joint."""
    origins = joint_map.origins()
    width = max(map(len, origins))
    lines = [f"note: {note}" for note in clip.notes]
    if clip.names is None and all(joint == origin for joint, origin in origins.items()):
        return [*lines, f"joints: those of {joint_map.body.name}, in its order"]
    return [*lines, "joints:", *(f"  {j:{width}} <- {origin}" for j, origin in origins.items())]


def _as_flags(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _as_flags(f"{name}.{key}", inner)
    else:
        yield from ("--set", f"{name}={value}")
