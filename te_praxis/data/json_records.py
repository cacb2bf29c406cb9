"""Streams the records of JSON Lines, or of one JSON array, whatever the file is called."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_praxis.data import decoding
from te_praxis.data.errors import MAX_RECORD_CHARACTERS, TOO_LONG, DataError

# Files that were joined with cat keep their byte order marks.
_GAP = re.compile(r"[ \t\n\ufeff]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_DECODER = json.JSONDecoder()


class _Scanner:
    def __init__(self, path: Path) -> None:
        self.path, self.line = path, 1
        self._chunks, self._text, self._at = decoding.chunks(path), "", 0

    def error(self, cause: object) -> DataError:
        return DataError.at(self.path, self.line, cause)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = [self._text[self._at :]]
        if len(held[0]) > MAX_RECORD_CHARACTERS:
            raise self.error(TOO_LONG)
        wanted = min(len(held[0]), MAX_RECORD_CHARACTERS - len(held[0]))
        for chunk in self._chunks:
            held.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        self._text, self._at = "".join(held), 0
        return len(held) > 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            if gap.end() < len(self._text) or not self._read_more():
                self._advance(self._at + len(gap[0]))
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or (
                    len(self._text) - error.pos <= _LONGEST_TOKEN
                )
                if not (cut_short and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self.error(f"the record is not valid JSON ({cause})") from None
            except (RecursionError, ValueError) as error:
                raise self.error(f"the record is not usable JSON ({error})") from None
            else:
                line = self.line
                self._advance(end)
                return line, value


def records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record, with the line that it starts on."""
    scanner = _Scanner(path)
    if not scanner.take("["):
        while scanner.peek():
            yield scanner.record()
        return
    more = not scanner.take("]")
    while more:
        yield scanner.record()
        if not (more := scanner.take(",")) and not scanner.take("]"):
            raise scanner.error("the JSON array needs a comma or its closing bracket here")
    if scanner.peek():
        raise scanner.error("there is more after the end of the JSON array")
