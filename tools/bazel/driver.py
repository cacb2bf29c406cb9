"""Runs Bazel against the headers and the CUDA toolkit of the current Python environment.

Usage: python tools/bazel/driver.py TARGET...
"""

import asyncio
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BAZEL_VERSION = "7.7.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "te_praxis"


async def _install_bazel(prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"],
        [f"bazel=={BAZEL_VERSION}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=CACHE / "packages", show_progress=False)


def _bazel_prefix() -> Path:
    """Our own copy of Bazel: other versions go online, whatever their flags say."""
    prefix = CACHE / f"bazel-{BAZEL_VERSION}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            print(f"Fetching Bazel {BAZEL_VERSION} into {prefix}", file=sys.stderr)
            asyncio.run(_install_bazel(prefix))
            (prefix / ".complete").touch()
    return prefix


def _include_folder(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise SystemExit(f"The build needs {package}'s headers. Run: pip install {package}")
    return str(Path(spec.origin).parent / "include")


def cuda_root() -> Path | None:
    """NVIDIA's nvcc wheels, else a system toolkit. TE_PRAXIS_CUDA=0 asks for a CPU-only build."""
    if os.environ.get("TE_PRAXIS_CUDA") == "0":
        return None
    roots = [Path(folder, "nvidia", "cu13") for folder in sys.path]
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    return next((root for root in roots if (root / "bin/nvcc").exists()), None)


def build(targets: Sequence[str], *, keep_server: bool = False) -> Path:
    """Builds `targets`, and returns the folder of outputs."""
    if not any(map(shutil.which, ("c++", "g++", "clang++"))):
        raise SystemExit("The build needs a C++ compiler. On Debian, run: apt-get install g++")
    prefix = _bazel_prefix()
    folders = {
        "XLA_INCLUDE": _include_folder("jaxlib"),
        "PYBIND11_INCLUDE": _include_folder("pybind11"),
        "PYTHON_INCLUDE": sysconfig.get_paths()["include"],
        "CUDA_ROOT": cuda_root() or "",
    }
    command = [
        str(prefix / "bin/bazel"),
        f"--output_base={CACHE / 'builds' / hashlib.sha256(bytes(ROOT)).hexdigest()[:16]}",
        "--max_idle_secs=3600" if keep_server else "--batch",
        "build",
        f"--disk_cache={CACHE / 'objects'}",
        *(f"--repo_env=TE_PRAXIS_{name}={folder}" for name, folder in folders.items()),
        *targets,
    ]
    environment = {**os.environ, "JAVA_HOME": str(prefix / "lib/jvm")}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return ROOT / "bazel-bin"


if __name__ == "__main__":
    build(sys.argv[1:], keep_server=True)
