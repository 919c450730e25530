"""Which files hold tracks, and of what kind. A new kind is a module and a line in READERS."""

import importlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from posetok.body.body import Body
from posetok.errors import DataError, PosetokError
from posetok.readers.clip import Clip, NoMotionError
from posetok.readers.settings import PRESETS, SourceSettings

Declaration = Literal["units", "up", "fps"]
_ALL: tuple[Declaration, ...] = ("units", "up", "fps")
# What may be motion must fail aloud, where a file of any other kind is passed over.
_UNSUPPORTED = (
    *(".amc", ".htr", ".mvnx", ".vmd", ".cdf", ".h5", ".hdf5", ".mat"),
    *(f".{kind}.gz" for kind in ("bvh", "c3d", "trc", "csv", "tsv", "npy", "pkl")),
)
_FREEMOCAP_PART = re.compile(r"mediapipe|_3d_xyz")
_FREEMOCAP_BODY = re.compile(r"body_3d_xyz\.(?:csv|npy)$")
# What Pose2Sim's filtering and Pose2Sim's or OpenCap's marker augmentation add to a trial's path.
_STEPS = re.compile(r"(?:_filt(?:_[a-z_]+?)?)?(?:_LSTM)?$")
_STEP_FOLDERS = re.compile(r"(?:^|(?<=/))(?:Pre|Post)Augmentation(?:_[^/]*)?/")
_PERSON = re.compile(r"_P\d+(?=(?:_\d+-\d+)?$)")  # Pose2Sim saves a file for each
_PROOF = 20  # motion files in a row, after which the rest with their suffix are not opened
SettingsOf = Callable[[str], SourceSettings]  # by a file's path


@dataclass(frozen=True)
class Reader:
    # Imported on first use; a leading dot means this package. It has `read_clips`, `contents` if
    # a file holds more than its clips show, and `video_rows` if it can find videos without reading.
    module: str
    suffixes: tuple[str, ...]
    states: tuple[Declaration, ...] = ()  # what such a file can say itself
    version: int = 1  # raised by the fix of a misread, so that runs compare such inputs again
    # The tools whose presets apply to its files. With none, its files may hold anything at all.
    presets: tuple[str, ...] = ()
    takes_body: bool = False  # `read_clips` is also given the body, or None
    may_state: bool = False  # more than `states`, which only a look into the file shows

    def contents(self, path: Path) -> list[str]:
        return self.load().contents(path) if hasattr(self.load(), "contents") else []

    def load(self) -> Any:
        if not self.module:
            raise DataError(
                "posetok cannot read this format. Unpack it if it is compressed, convert it to "
                "BVH, C3D or .npz, or leave it out with input.exclude"
            )
        return importlib.import_module(self.module, __package__)


READERS = {
    "npy": Reader(".arrays", (".npy",), version=2, may_state=True),
    "npz": Reader(".arrays", (".npz",), version=3, may_state=True),
    "torch": Reader(".arrays", (".pt", ".pth"), version=3, may_state=True),
    "pickle": Reader(".arrays", (".pkl",), version=2, may_state=True),
    "jsonl": Reader(".tables.records", (".jsonl", ".jsonl.gz", ".jsonl.zst"), ("fps",), version=3),
    "parquet": Reader(".tables.records", (".parquet",), ("fps",), version=3),
    "json": Reader(".tables.records", (".json",), ("fps",), version=3),
    "csv": Reader(".tables.csv", (".csv", ".tsv"), ("units", "fps"), version=3),
    "trc": Reader(".tables.trc", (".trc",), ("units", "fps"), 3, ("trc", "pose2sim", "opencap")),
    "gltf": Reader(".scenes", (".glb", ".gltf"), _ALL, presets=("gltf",), takes_body=True),
    "fbx": Reader(".scenes", (".fbx",), _ALL, presets=("fbx",), takes_body=True),
    "qpos": Reader(".qpos", (".csv", ".npy"), presets=("qpos",), takes_body=True),
    "ntu": Reader(".ntu", (".skeleton",), _ALL, presets=("ntu",)),
    "bvh": Reader(".bvh", (".bvh",), _ALL, 2, ("bvh",), takes_body=True),
    "c3d": Reader(".c3d", (".c3d",), ("units", "fps"), 2, ("c3d",)),
    "unsupported": Reader("", _UNSUPPORTED, _ALL, presets=("",)),
}


def track_suffix(file_name: str) -> str:
    """The end of the name that a reader knows, in lower case, or "" if none does."""
    lower = file_name.lower()
    suffixes = (suffix for reader in READERS.values() for suffix in reader.suffixes)
    return next((s for s in suffixes if lower.endswith(s) and lower != s), "")


def kind_of(file_name: str, preset: str | None = None) -> str:
    """The name of the file's reader: the first for its suffix, unless the preset picks another."""
    if not (suffix := track_suffix(file_name)):
        known = dict.fromkeys(s for r in READERS.values() if r.module for s in r.suffixes)
        raise DataError(f"not a track file: expected a name ending in {', '.join(known)}")
    kinds = [kind for kind, reader in READERS.items() if suffix in reader.suffixes]
    return next((kind for kind in kinds if preset in READERS[kind].presets), kinds[0])


def reader_for(file_name: str, preset: str | None = None) -> Reader:
    return READERS[kind_of(file_name, preset)]


def settings_for(file_name: str, settings: SourceSettings) -> SourceSettings:
    """A preset speaks of its own tool's files, and not of a BVH file that lies among them."""
    reader = reader_for(file_name, settings.preset)
    is_foreign = reader.states == _ALL and settings.preset not in (None, *reader.presets)
    return settings.for_tool(None) if is_foreign else settings


def open_clips(
    path: Path, settings: SourceSettings, body: Body | None = None, rows: range | None = None
) -> Iterator[Clip]:
    """`rows` is a part of the file, for a reader that can split one."""
    reader = reader_for(path.name, settings.preset)
    more = [body] if reader.takes_body else [] if rows is None else [rows]
    return reader.load().read_clips(path, settings_for(path.name, settings), *more)


def choose_tracks(
    paths: Sequence[str], settings_of: SettingsOf, root: Path = Path()
) -> tuple[list[str], list[str]]:
    """Of these files' paths below `root`, those to read, and notes on what is passed over.

    A file that may hold motion is always read, if only to fail.
    """
    taken, notes = list(paths), []
    for find, what in (
        (_by_products, "what a tool saves beside its tracks"),
        (partial(_without_motion, root), "files that hold no motion"),
        (_earlier_copies, "further copies of takes that are read"),
    ):
        if left := find(taken, settings_of):
            notes.append(f"passed over {what} ({len(left):,}), such as {min(left)}")
            taken = [path for path in taken if path not in left]
    return taken, notes


def take_of(video_id: str, file_name: str) -> str:
    """The id that all copies of one recording share, and all the people in it."""
    return _PERSON.sub("", _trial(video_id)) if track_suffix(file_name) == ".trc" else video_id


def _trial(stem: str) -> str:
    # OpenCap may put a trial into a folder of its own name.
    return re.sub(r"(^|/)([^/]+)/(?=\2$)", r"\1", _STEPS.sub("", _STEP_FOLDERS.sub("", stem)))


def _is_trial(path: str) -> bool:
    """Pose2Sim saves each step as C3D too, with the range of its frames in the name."""
    return track_suffix(path) == ".trc" or bool(re.search(r"_\d+-\d+(_filt.*)?\.c3d$", path))


def _by_products(paths: Sequence[str], settings_of: SettingsOf) -> set[str]:
    """A preset names the tool. Without one, its results beside them do."""
    left: set[str] = set()
    for name, tool in PRESETS.items():
        if "results" in tool and (
            found := [*filter(re.compile(tool["by_products"]).search, paths)]
        ):
            is_there = any(map(re.compile(tool["results"]).search, paths))
            left |= {path for path in found if is_there or settings_of(path).preset == name}
    # HumanML3D's features hold the same motion as its joints.
    left |= {p.replace("new_joints/", "new_joint_vecs/") for p in paths if "new_joints/" in p}
    # The rest of a FreeMoCap recording is its hands, its face, or the body again.
    bodies = sorted(filter(_FREEMOCAP_BODY.search, paths), key=track_suffix)
    if chosen := {PurePosixPath(path).parent: path for path in bodies}:
        near = (p for p in paths if not chosen.keys().isdisjoint(PurePosixPath(p).parents))
        is_own = (
            p for p in near if _FREEMOCAP_PART.search(p) or settings_of(p).preset == "freemocap"
        )
        left |= set(is_own) - set(chosen.values())
    return left.intersection(paths)


def _earlier_copies(paths: Sequence[str], settings_of: SettingsOf) -> set[str]:
    """Of a trial's TRC files, all but the one made last; and that trial in other formats."""
    if len({track_suffix(path) for path in paths}) == 1 and track_suffix(paths[0]) != ".trc":
        return set()
    trials = defaultdict(list)
    for path in paths:
        suffix = track_suffix(path)
        stem = path[: -len(suffix)]
        trials[_trial(stem) if _is_trial(path) else stem].append(path)
    left: set[str] = set()
    for copies in (copies for copies in trials.values() if len(copies) > 1):
        own = [path for path in copies if settings_of(path).preset in reader_for(path).presets]
        markers = [path for path in copies if track_suffix(path) == ".trc"]
        last = max(own or markers or [""], key=lambda p: ("PostAug" in p, "_LSTM" in p, len(p)))
        others = copies if own else filter(_is_trial, copies)
        left |= set(others) - {last} if last else set()
        unreadable = {path for path in copies if not reader_for(path).module}
        left |= unreadable if len(unreadable) < len(copies) else set()  # it was converted
    return left


def _without_motion(root: Path, paths: Sequence[str], settings_of: SettingsOf) -> set[str]:
    """Tables and arrays may hold anything, so they are opened where they lie among other kinds."""
    left, in_a_row = set(), Counter[str]()
    if len({track_suffix(path) for path in paths}) > 1:
        for path in paths:
            suffix = track_suffix(path)
            if in_a_row[suffix] < _PROOF and not reader_for(path, settings_of(path).preset).presets:
                in_a_row[suffix] += 1
                if not _holds_motion(root / path, settings_of(path)):
                    left.add(path)
                    in_a_row[suffix] = 0
    return left if len(left) < len(paths) else set()


def _holds_motion(path: Path, settings: SourceSettings) -> bool:
    """False only for a sound file that plainly holds something else."""
    # A key that the file lacks would hide what it does hold.
    keys = {name: None for name in SourceSettings.model_fields if name.endswith("key")}
    for each in (settings, settings.model_copy(update=keys)):
        try:
            next(open_clips(path, each), None)
            return True
        except (PosetokError, OSError) as error:
            is_other = isinstance(error, NoMotionError)
    return not is_other
