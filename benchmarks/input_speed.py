"""Times the scan of a corpus and of one ten times as large, and the default job's input and step.

Usage: python benchmarks/input_speed.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from te_praxis.data import files

COMMAND = [sys.executable, "-m", "te_praxis.cli"]
BATCHES = 500


def scan(folder: Path, copies: int) -> None:
    corpus = folder / "corpus.jsonl"
    with open(corpus, "w") as file:
        for path in files.python_library() * copies:
            print(json.dumps({"text": path.read_text()}), file=file)
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, "data", corpus], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(
        f"Scanning {corpus.stat().st_size / 1e6:,.0f} MB: {time.perf_counter() - start:.1f} s, "
        f"peak {usage.ru_maxrss / 1024:.0f} MiB"
    )


def input_beside_step(folder: Path) -> None:
    from praxis import base_layer
    from te_praxis.experiments import SmallLlama

    train = [*COMMAND, "train", f"--job_log_dir={folder}", "--steps=50"]
    subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    step_rate = statistics.median(line["tokens_per_second"] for line in lines)

    source = base_layer.instantiate(SmallLlama().datasets()[0].set(cache_dir=folder / "data"))
    source.get_next()
    start = time.perf_counter()
    tokens = sum(source.get_next().ids.size for _ in range(BATCHES))
    input_rate = tokens / (time.perf_counter() - start)
    print(f"Tokens a second: input {input_rate:,.0f}, training {step_rate:,.0f}")


with tempfile.TemporaryDirectory() as scratch:
    scan(Path(scratch), 20)
    scan(Path(scratch), 200)
    input_beside_step(Path(scratch, "job"))
