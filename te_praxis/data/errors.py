"""The error for a corpus that cannot be read as it is."""

from pathlib import Path

# Of a line of text or of one record. A long book has a few million.
MAX_RECORD_CHARACTERS = 2**27
TOO_LONG = f"it is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"


class DataError(ValueError):
    @classmethod
    def at(cls, path: Path, number: int, cause: object, unit: str = "line") -> "DataError":
        return cls(f"{path}, {unit} {number}: {str(cause).rstrip('.')}.")
