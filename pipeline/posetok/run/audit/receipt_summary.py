"""What is kept of a receipt once it has been examined: little, as there may be a million inputs."""

from dataclasses import dataclass

import msgspec

from posetok.run.state.plan import PlannedInput
from posetok.run.state.receipts import InputResult, Outcome, Output, Receipt

# The first release did not note whose tracks a file held. It gave one video's people the file's
# id and a suffix; a file with more tracks than this is taken for one of many videos instead.
_MOST_PEOPLE = 32


@dataclass(frozen=True)
class ReceiptSummary:
    outcomes: list[Outcome]  # of each input
    failed: list[tuple[PlannedInput, InputResult]]
    warnings: list[tuple[str, str]]  # with the input's path
    videos: int
    empty_videos: int
    people: dict[str, str]
    output_files: int
    output_bytes: int
    counts: dict[str, int]
    quality: msgspec.Raw
    log: str
    # As JSON, which takes a fraction of the memory.
    _video_ids: bytes
    _outputs: bytes

    @classmethod
    def of(cls, receipt: Receipt, members: list[PlannedInput]) -> "ReceiptSummary":
        results, outputs = receipt.inputs, receipt.outputs
        pairs = list(zip(members, results, strict=True))
        several = (result for result in results if result.people or len(result.videos) > 1)
        return cls(
            [result.outcome for result in results],
            [(member, result) for member, result in pairs if result.error],
            [(member.path, warning) for member, result in pairs for warning in result.warnings],
            sum(len(result.videos) for result in results),
            sum(result.empty_videos for result in results),
            {track: video for result in several for track, video in _people(result).items()},
            len(outputs),
            sum(output.size for output in outputs),
            receipt.counts,
            receipt.quality.copy(),
            receipt.log,
            msgspec.json.encode([list(result.videos) for result in results]),
            msgspec.json.encode(outputs),
        )

    def video_ids(self) -> list[list[str]]:
        """Those of each input."""
        return msgspec.json.decode(self._video_ids)

    def outputs(self) -> list[Output]:
        return msgspec.json.decode(self._outputs, type=list[Output])


def _people(result: InputResult) -> dict[str, str]:
    if result.people is not None:
        return result.people
    suffixed = all(track.startswith(f"{result.id}_") for track in result.videos)
    few = len(result.videos) <= _MOST_PEOPLE
    return dict.fromkeys(result.videos, result.id) if suffixed and few else {}
