"""Reads the documents of one file. A text file is one document; any other record is one too."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from te_praxis.data import decoding, json_records
from te_praxis.data.errors import MAX_RECORD_CHARACTERS, TOO_LONG, DataError

PIECE_CHARACTERS = 2**18
_END_OF_WORD = re.compile(r"(?<=\S)\s")
_BLANK_LINES = re.compile(r"\s*\n")
_SHARD = re.compile(r"-\d+-of-\d+$")
_RIEGELI = bytes.fromhex("83af70d10d884a3f")  # how every ArrayRecord file starts


class Piece(NamedTuple):
    """Long documents are tokenized in pieces, which are cut between words."""

    text: str
    ends_document: bool


def _cut(chunks: Iterable[str]) -> Iterator[str]:
    """Where the cuts fall does not depend on how the text came in chunks."""
    held = ""
    for chunk in chunks:
        start, searched, held = 0, len(held), held + chunk
        while cut := _END_OF_WORD.search(held, max(start + PIECE_CHARACTERS, searched)):
            yield held[start : cut.start()]
            start = cut.start()
        held = held[start:]
    yield held


def _document(pieces: Iterable[str]) -> Iterator[Piece]:
    for text, following in itertools.pairwise(itertools.chain(pieces, [None])):
        yield Piece(text or "", following is None)


def _trimmed(path: Path) -> Iterator[str]:
    """A text file, without blank lines at its start or white space at its end."""
    line, in_line, gap, started = 1, 0, "", False
    for chunk in decoding.chunks(path):
        if max(in_line + len(chunk.partition("\n")[0]), len(gap)) > MAX_RECORD_CHARACTERS:
            raise DataError.at(path, line, TOO_LONG)
        line += chunk.count("\n")
        in_line = len(chunk.rpartition("\n")[2]) + (0 if "\n" in chunk else in_line)
        if not (body := chunk.rstrip()):
            gap += chunk
            continue
        text, gap = gap + body, chunk[len(body) :]
        blank = None if started else _BLANK_LINES.match(text)
        yield text[blank.end() :] if blank else text
        started = True


def _text_file(path: Path, field: str) -> Iterator[Piece]:
    chunks = _trimmed(path)
    if (first := next(chunks, None)) is None:
        return
    if re.match(rf'\s*\[?\s*\{{\s*(".*)?"{re.escape(field)}"\s*:', first[:4096]):
        cause = "it looks like JSON records, but is named as text. Give it the suffix .jsonl"
        raise DataError.at(path, 1, cause)
    yield from _document(_cut(itertools.chain([first], chunks)))


def _text_of(record: Any, field: str) -> str:
    if isinstance(record, dict):
        if field not in record:
            raise ValueError(
                f"there is no field {field!r}, only {list(record)[:20]}. "
                "Choose one with --text_field"
            )
        record = record[field]
    if not isinstance(record, str):
        raise ValueError(f"the field {field!r} must be text, but there is {record!r:.60}")
    if len(record) > MAX_RECORD_CHARACTERS:
        raise ValueError(TOO_LONG)
    record.encode()  # JSON can spell half of a surrogate pair
    return record


def _parquet(path: Path, field: str) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=decoding.CHUNK, pre_buffer=False) as file:
        if field not in file.schema_arrow.names:
            yield dict.fromkeys(file.schema_arrow.names)
        for batch in file.iter_batches(256, columns=[field], use_threads=False):
            yield from batch.to_pylist()


def _array_record(path: Path, field: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(str(path))) as reader:
        for _ in range(reader.num_records()):
            yield _unpacked(reader.read(), field)


def _unpacked(record: bytes, field: str) -> Any:
    """A record of bytes is a tf.train.Example, a JSON object or text."""
    if record.startswith(b"\n"):  # the tag of an Example's only field
        from google.protobuf.message import DecodeError
        from tensorflow.core.example.example_pb2 import Example

        with contextlib.suppress(DecodeError):
            if features := Example.FromString(record).features.feature:
                values = {name: list(f.bytes_list.value) for name, f in features.items()}
                only = values.get(field, [])
                return {field: only[0].decode()} if len(only) == 1 else values
    text = record.decode("utf-8-sig")
    return json.loads(text) if re.match(r'\s*\{\s*"', text) else text


def _numbered(path: Path, records: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    number = 0
    try:
        for number, record in enumerate(records, 1):
            yield number, record
    except (OSError, RuntimeError, ValueError) as error:
        cause = f"it is truncated, damaged or not UTF-8 ({error})"
        raise DataError.at(path, number + 1, cause, "record") from None


def _suffix(path: Path) -> str:
    name = path.name.lower()
    if path.suffix.lower() in decoding.COMPRESSED_SUFFIXES:
        name = name.rpartition(".")[0]
    return Path(_SHARD.sub("", name)).suffix


def pieces(path: Path, field: str = "text") -> Iterator[Piece]:
    """Raises DataError, with the line or record, for whatever it cannot read for certain."""
    suffix, start, unit = _suffix(path), decoding.first_bytes(path), "record"
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        records = _numbered(path, _parquet(path, field))
    elif suffix in (".array_record", ".arrayrecord") or start.startswith(_RIEGELI):
        records = _numbered(path, _array_record(path, field))
    elif suffix in (".json", ".jsonl", ".ndjson", ".jsonlines"):
        records, unit = json_records.records(path), "line"
    elif suffix in (".csv", ".tsv"):
        cause = "it is a table. Convert it to JSON Lines, or name it .txt to read it all as text"
        raise DataError.at(path, 1, cause)
    else:
        yield from _text_file(path, field)
        return
    for number, record in records:
        try:
            text = _text_of(record, field)
        except ValueError as error:
            raise DataError.at(path, number, error, unit) from None
        yield from _document(_cut([text]))
