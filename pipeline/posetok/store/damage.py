"""What every reader says of a file whose bytes are not what they should be."""

from posetok.errors import DataError

NOT_UTF8 = "it is not UTF-8 text. Save it as UTF-8; in a spreadsheet, as CSV UTF-8"


def damaged(cause: object) -> DataError:
    return DataError(f"the file is damaged or cut short ({cause}). Copy or export it again")
