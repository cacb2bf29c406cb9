"""Read a corpus as training would, and print its summary as JSON.

`tokens` includes an end token for each document. `sha256` is that of the tokens in order, as
little-endian uint32. Nothing is written to disk.
"""

import argparse
import dataclasses
import json
import sys

from te_praxis.cli import _arguments
from te_praxis.job.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders or globs")
    _arguments.add_text(parser)


def run(arguments: argparse.Namespace) -> None:
    from te_praxis.data import corpus, files, tokenizers

    console = Console(sys.stderr)
    found = files.find(arguments.paths, console.say)
    tokenizer = tokenizers.load(arguments.tokenizer or tokenizers.BYTES)
    source = corpus.Source(
        found, tokenizer, arguments.text_field or "text", console.say, console.status
    )
    try:
        summary = source.scan()
    finally:
        console.clear()
    print(json.dumps(dataclasses.asdict(summary)))
