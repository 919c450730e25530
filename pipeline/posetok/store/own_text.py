"""The note for an input that has captions of its own, which tokens do not carry."""

from collections.abc import Iterable

TEXT_COLUMNS = ("text", "caption")


def unused_text_notes(columns: Iterable[str]) -> list[str]:
    """One note if any of an input's columns holds captions, else none."""
    return [
        f"its `{name}` column is not kept with the tokens. To pair the two, give this "
        "file to `posetok export text --captions`"
        for name in columns
        if name.strip().lower() in TEXT_COLUMNS
    ][:1]
