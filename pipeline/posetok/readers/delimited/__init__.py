"""CSV and its kin: where the header is, what it says, and the rows under it."""
