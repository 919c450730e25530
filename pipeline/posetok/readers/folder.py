"""Which of a folder's files are its tracks, where tools leave several kinds side by side."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from posetok.readers.registry import reader_for, track_suffix
from posetok.readers.settings import LEFT_BESIDE, SourceSettings

_FREEMOCAP_BODY = re.compile(r"body_3d_xyz\.(?:csv|npy)$")
# What Pose2Sim's filtering and Pose2Sim's or OpenCap's marker augmentation add to a trial's path.
_STEPS = re.compile(r"(?:_filt(?:_[a-z_]+?)?)?(?:_LSTM)?(?=\.trc$)")
_STEP_FOLDERS = re.compile(r"(?:^|(?<=/))(?:Pre|Post)Augmentation(?:_[^/]*)?/")


def choose_tracks(
    paths: Sequence[str], settings: SourceSettings, root: Path = Path()
) -> tuple[list[str], list[str]]:
    """Of these track files' relative paths, those to read, and warnings about the choice."""

    def rank(path: str) -> int:
        presets = reader_for(path.rpartition("/")[2]).presets
        return 0 if settings.preset in presets else 2 if presets else 1

    paths, warnings = _without_by_products(paths, settings.preset or "")
    ranks = [rank(path) for path in paths]
    best = min(ranks, default=0)
    taken = [path for path, own in zip(paths, ranks, strict=True) if own == best]
    left = Counter(track_suffix(p) for p, own in zip(paths, ranks, strict=True) if own != best)
    warnings += [
        f"passed over the folder's {suffix} files ({count:,}), as it holds tracks of another "
        f"kind. To read them, run them apart with --set 'input.pattern=*{suffix}'"
        for suffix, count in left.items()
    ]
    return taken, warnings + _repeated_trials(taken)


def _without_by_products(paths: Sequence[str], preset: str) -> tuple[list[str], list[str]]:
    left = set(filter(re.compile(LEFT_BESIDE.get(preset, "(?!)")).search, paths))
    if preset == "humanml3d":  # the features hold the same motion as the joints
        joints = (path for path in paths if "new_joints/" in path)
        left |= {path.replace("new_joints/", "new_joint_vecs/") for path in joints}
    if preset == "freemocap":  # the rest of a recording is its hands, face, or the body again
        bodies = sorted(filter(_FREEMOCAP_BODY.search, paths), key=track_suffix)
        chosen = {PurePosixPath(path).parent: path for path in bodies}
        beside = (
            path for path in paths if not chosen.keys().isdisjoint(PurePosixPath(path).parents)
        )
        left |= set(beside) - set(chosen.values())
    passed = [path for path in paths if path in left]
    warning = f"passed over what {preset} saves beside its tracks ({len(passed):,}), such as "
    return [path for path in paths if path not in left], [warning + path for path in passed[:1]]


def _repeated_trials(paths: Sequence[str]) -> list[str]:
    trials = defaultdict(list)
    for path in paths:
        if path.endswith(".trc"):
            # OpenCap may put a trial into a folder of its own name.
            trial = _STEPS.sub("", _STEP_FOLDERS.sub("", path))
            trials[re.sub(r"(^|/)([^/]+)/(?=\2\.trc$)", r"\1", trial)].append(path)
    repeated = [copies for copies in trials.values() if len(copies) > 1]
    if not repeated:
        return []
    patterns = Counter(_pattern(copies) for copies in repeated)
    return [
        f"the folder holds {len(repeated):,} of its trials several times, and every copy is "
        f"tokenized: {', '.join(repeated[0])}. "
        f"To take one of each, give --set 'input.pattern={patterns.most_common(1)[0][0]}'"
    ]


def _pattern(copies: list[str]) -> str:
    """Matches only the copy that the tool made last."""
    last = max(copies, key=lambda path: ("PostAugmentation" in path, "_LSTM" in path, len(path)))
    folder, steps = _STEP_FOLDERS.search(last), _STEPS.search(last)
    return f"*{folder[0] + '*' if folder else ''}{steps[0] if steps else ''}.trc"


def take_of(video_id: str, file_name: str) -> str:
    """The id that all copies of one recording share, and all the people in it."""
    if track_suffix(file_name) != ".trc":
        return video_id
    trial = _STEPS.sub("", _STEP_FOLDERS.sub("", f"{video_id}.trc"))
    return re.sub(r"(^|/)([^/]+)/(?=\2\.trc$)", r"\1", trial).removesuffix(".trc")
