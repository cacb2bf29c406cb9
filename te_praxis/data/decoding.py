"""From a file's bytes to text, whatever its compression, byte order mark and line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_praxis.data.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 2**20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd,  # the second is a skippable frame
    rb"BZh\d1AY&SY": bz2,
    rb"\xfd7zXZ\x00": lzma,
}
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def first_bytes(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(16)


def _open(path: Path) -> Any:
    start = first_bytes(path)
    for magic, module in _COMPRESSIONS.items():
        if re.match(magic, start):
            return module.open(path, "rb")
    if not start and path.suffix.lower() in COMPRESSED_SUFFIXES:
        raise EOFError("it is empty")
    return open(path, "rb")


def chunks(path: Path) -> Iterator[str]:
    """The file's text in order, with "\\n" for every line ending."""
    line, encoding = 1, "utf-8-sig"
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with _open(path) as file:
            data = file.read(CHUNK)
            encoding = next((e for mark, e in _MARKS.items() if data.startswith(mark)), encoding)
            decoder = codecs.getincrementaldecoder(encoding)()
            while True:
                text = newlines.decode(decoder.decode(data, final=not data), final=not data)
                if (nul := text.find("\0")) >= 0:
                    cause = (
                        "it holds a NUL, so it is binary, an archive, or UTF-16 with no byte order "
                        "mark. Unpack it, or convert its encoding to UTF-8"
                    )
                    raise DataError.at(path, line + text.count("\n", 0, nul), cause)
                line += text.count("\n")
                if text:
                    yield text
                if not data:
                    return
                data = file.read(CHUNK)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        cause = (
            f"the byte {error.object[error.start]:#04x} is not valid {error.encoding.upper()}, so "
            "the encoding is unknown. Convert the file to UTF-8, with iconv say"
        )
        raise DataError.at(path, line, cause) from None
    except (EOFError, OSError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        if getattr(error, "errno", None):
            raise
        cause = f"the archive is truncated or damaged, here or further on ({error})"
        raise DataError.at(path, line, cause) from None
