"""HumanML3D's texts: a file for each clip, with `caption#tags#start#end` on each line."""

from collections.abc import Iterator
from pathlib import Path

from posetok.errors import DataError
from posetok.readers.captions.caption import Caption, caption_range
from posetok.readers.text import text_lines


def humanml3d_captions(path: Path, video_id: str) -> Iterator[Caption]:
    for number, line in enumerate(map(str.strip, text_lines(path)), 1):
        if "#" in line:
            try:
                # From the right, since a caption may hold a # of its own.
                text, _, *times = line.rsplit("#", 3)
                start, end = (float(time.strip().replace(",", ".") or "nan") for time in times)
            except ValueError:
                raise DataError(
                    f"line {number} is not caption#tags#start#end: {line[:80]!r}. "
                    "End it with #0#0 if it describes the whole clip"
                ) from None
            yield Caption(video_id, text, *caption_range(start, end))
        elif line:
            yield Caption(video_id, line)
