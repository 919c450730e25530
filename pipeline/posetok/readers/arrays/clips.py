"""From a file's named arrays to clips: of joint positions, SMPL's parameters, or features."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from posetok.body.mapping.skeletons import SKELETONS
from posetok.errors import DataError
from posetok.readers.arrays.keys import choose_pose_key, find_key, is_parameter_setting
from posetok.readers.arrays.positions import position_clips
from posetok.readers.arrays.smpl.features import are_features, feature_clip
from posetok.readers.arrays.smpl.layouts import SMPL_PRESETS, Parameters, find_parameters
from posetok.readers.arrays.smpl.parameters import named_by, parameter_clips
from posetok.readers.arrays.stored import Stored
from posetok.readers.clip import Clip
from posetok.readers.settings import SourceSettings

OpenArrays = Callable[[Path], AbstractContextManager[Mapping[str, Stored]]]


def describe_arrays(arrays: Mapping[str, Stored]) -> list[str]:
    lines = [f"{key or 'array'}: {array}" for key, array in arrays.items()]
    settings = SourceSettings()
    for best in _parameters(arrays, settings)[:1]:
        tool = best.layout.tool and f", as {best.layout.tool} saves them"
        lines.insert(0, f"SMPL parameters{tool}")
    if _features(arrays, settings):
        lines.insert(0, "HumanML3D features")
    return lines


def archive_clips(open_arrays: OpenArrays, path: Path, settings: SourceSettings) -> Iterator[Clip]:
    """For a container that must stay open while its arrays are read."""
    with open_arrays(path) as arrays:
        yield from array_clips(arrays, settings)


def archive_contents(open_arrays: OpenArrays, path: Path) -> list[str]:
    with open_arrays(path) as arrays:
        return describe_arrays(arrays)


def array_clips(arrays: Mapping[str, Stored], settings: SourceSettings) -> Iterator[Clip]:
    if parameters := _parameters(arrays, settings):
        yield from parameter_clips(parameters, arrays, settings)
    elif features := _features(arrays, settings):
        yield feature_clip(features, settings)
    elif not arrays and settings.preset == "wham":  # it saves an empty dict if it saw nobody
        yield Clip((0, len(SKELETONS["smpl22"]), 3), [], skeleton="smpl22", up="+y")
    else:
        yield from position_clips(_without_parameter_settings(arrays), settings)


def _parameters(arrays: Mapping[str, Stored], settings: SourceSettings) -> list[Parameters]:
    """Those to read: none where the user or the file has joint positions to offer."""
    found = find_parameters(arrays, settings)
    if settings.key is not None and list(arrays) != [""]:
        return named_by(settings.key, found)
    if not found or settings.preset in SMPL_PRESETS:
        return found
    shapes = {key: array.shape for key, array in _without_parameter_settings(arrays).items()}
    try:
        key = choose_pose_key(shapes, None, dimensions=3)
    except DataError:
        return found
    is_mapped = settings.joints or settings.axes or _has_skeleton(key, shapes[key])
    return [] if is_mapped and not named_by(key, found) else found


def _has_skeleton(key: str, shape: tuple[int, ...]) -> bool:
    counts = map(len, SKELETONS.values())
    return "marker" not in key and shape[-2:] in [(n, width) for n in counts for width in (3, 4)]


def _features(arrays: Mapping[str, Stored], settings: SourceSettings) -> Stored | None:
    shapes = {key: array.shape for key, array in arrays.items()}
    if settings.key is not None and list(arrays) != [""]:
        keys = [find_key(shapes, settings.key)]
    else:
        keys = [key for key, shape in shapes.items() if len(shape) > 1]
    is_features = len(keys) == 1 and not settings.axes and are_features(arrays[keys[0]])
    return arrays[keys[0]] if is_features else None


def _without_parameter_settings(arrays: Mapping[str, Stored]) -> Mapping[str, Stored]:
    return {key: array for key, array in arrays.items() if not is_parameter_setting(key)}
