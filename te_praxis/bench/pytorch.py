"""PyTorch as a contender. It has its own process, so it shares no threads or memory with JAX."""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from te_praxis.tuning.timing import Contender


def find(python: str | None) -> str | None:
    """The interpreter that has PyTorch: the one given, or this one if it does."""
    check = [
        python or sys.executable,
        "-c",
        "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))",
    ]
    if subprocess.run(check).returncode == 0:
        return check[0]
    if python:
        raise ValueError(f"{python} has no PyTorch.")
    return None


@contextlib.contextmanager
def contenders(
    python: str | None, name: str = "pytorch", **task: Any
) -> Iterator[dict[str, Contender]]:
    """Starts a PyTorch worker and yields it as the one contender, or none if `python` is None.

    `task` is passed to torch_worker.py.
    """
    if python is None:
        yield {}
        return
    task["device"] = "cpu" if jax.default_backend() == "cpu" else "cuda"
    command = [python, "-P", str(Path(__file__).with_name("torch_worker.py")), json.dumps(task)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:

        def run(times: int) -> float:
            assert worker.stdin and worker.stdout
            print(times, file=worker.stdin, flush=True)
            if not (answer := worker.stdout.readline()):
                raise ChildProcessError("The PyTorch process has ended.")
            return float(answer)

        yield {name: Contender(run)}


@contextlib.contextmanager
def eager_and_compiled(python: str | None, **task: Any) -> Iterator[dict[str, Contender]]:
    with (
        contenders(python, compiled=False, **task) as eager,
        contenders(python, "pytorch_compiled", compiled=True, **task) as compiled,
    ):
        try:
            for contender in compiled.values():
                contender.run(1)
        except ChildProcessError:  # it needs a C++ compiler, or Triton
            print("torch.compile failed, as shown above, so only eager PyTorch is timed.")
            compiled = {}
        yield eager | compiled


@functools.cache
def best_dtype(python: str | None, dtype: str) -> str:
    """The dtype to time PyTorch in: `dtype`, or float32 if that is far faster here.

    Without bfloat16 instructions PyTorch's matmul can be a hundred times slower than in float32.
    Its best form is then float32.
    """
    if python is None or dtype == "float32":
        return dtype

    def seconds(dtype: str) -> float:
        with contenders(python, kind="matmul", dtype=dtype, size=512) as found:
            return min(found["pytorch"].run(1) for _ in range(3))

    return "float32" if seconds(dtype) > 4 * seconds("float32") else dtype
