"""Tokenizes a corpus once, into one stream on disk.

The stream is little-endian uint32: each document's tokens, then the end token with its top bit set.
"""

import dataclasses
import fcntl
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from te_praxis import storage
from te_praxis.data import readers
from te_praxis.data.errors import DataError
from te_praxis.data.files import Notify
from te_praxis.data.tokenizers import Tokenizer

FORMAT = 1
END_FLAG = np.uint32(1 << 31)
TOKEN = np.dtype("<u4")
_BATCH_CHARACTERS, _BATCH_PIECES = 2**20, 4096


@dataclasses.dataclass(frozen=True)
class Summary:
    """`tokens` counts an end token for each document. `sha256` is of the stream without flags."""

    documents: int
    tokens: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Source:
    """Files to tokenize, and whom to tell: `notify` of what lasts, `progress` of what passes."""

    files: Sequence[Path]
    tokenizer: Tokenizer
    field: str = "text"
    notify: Notify = lambda _: None
    progress: Notify = lambda _: None

    def _batches(self) -> Iterator[list[readers.Piece]]:
        batch, held, read = [], 0, 0
        for number, path in enumerate(self.files, 1):
            piece = None
            for piece in readers.pieces(path, self.field):
                batch.append(piece)
                held += len(piece.text)
                if held >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
                    yield batch
                    batch, held, read = [], 0, read + held
                    self.progress(
                        f"Reading file {number} of {len(self.files)}: {read:,} characters"
                    )
            if piece is None:
                self.notify(f"{path} holds no documents.")
        if batch:
            yield batch

    def scan(self, write: Callable[[bytes], object] = len) -> Summary:
        """Passes the stream to `write`, a little at a time."""
        documents, tokens, digest = 0, 0, hashlib.sha256()
        end = np.array([self.tokenizer.end], TOKEN) | END_FLAG
        for batch in self._batches():
            parts = []
            for piece, ids in zip(
                batch, self.tokenizer.encode([p.text for p in batch]), strict=True
            ):
                parts += [np.asarray(ids, TOKEN), end[: piece.ends_document]]
                documents += piece.ends_document
            stream = np.concatenate(parts)
            tokens += len(stream)
            digest.update((stream & ~END_FLAG).tobytes())
            write(stream.tobytes())
        if tokens == documents:
            names = ", ".join(map(str, self.files[:3])) or "the folders given"
            raise DataError(f"The corpus is empty: there is no text in {names}.")
        return Summary(documents, tokens, digest.hexdigest())

    def prepare(self, cache: Path) -> tuple[Path, Summary]:
        """The stream's file under `cache`. It is made again only if the input has changed."""
        stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in self.files]
        inputs = json.dumps([FORMAT, self.tokenizer.fingerprint, self.field, stamps])
        stream = cache / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.tokens"
        record = stream.with_suffix(".json")
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of hosts that share the folder, one does the work
            if record.exists() and stream.exists():
                summary = Summary(**json.loads(record.read_text())["summary"])
                if stream.stat().st_size == summary.tokens * TOKEN.itemsize:
                    return stream, summary
            with storage.replacing(stream) as file:
                summary = self.scan(file.write)
            storage.write_json(record, {"format": FORMAT, "summary": dataclasses.asdict(summary)})
        return stream, summary
