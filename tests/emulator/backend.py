"""The backend "emulated": the CUDA sources, compiled for the host and run on fibers."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import shutil
import subprocess
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import jax

from te_praxis import kernels
from te_praxis.kernels import backends, loader

ROOT = Path(__file__).resolve().parents[2]
PREFIX = "te_praxis_emulated_"
_idle_replayers = {}


@functools.cache
def programs():
    """The folder of built programs. Bazel starts slowly, so it runs only when a source changes."""
    from tools.bazel import driver

    sources = [*ROOT.glob("native/**/*"), *Path(__file__).parent.glob("*")]
    digest = hashlib.sha256(jax.__version__.encode())
    for path in sorted(p for p in sources if p.is_file() and p.suffix != ".py"):
        digest.update(path.read_bytes())
    folder = ROOT / "build" / f"emulator-jax-{jax.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "digest", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != digest.hexdigest():
            built = driver.build(["//tests/emulator:programs"]) / "tests/emulator"
            for path in [*built.glob("*.so"), *built.glob("replay_*")]:
                if path.suffix in ("", ".so"):
                    (folder / path.name).unlink(missing_ok=True)
                    shutil.copy(path, folder)
            stamp.truncate(0)
            stamp.write(digest.hexdigest())
    return folder


@functools.cache
def install():
    library = ctypes.CDLL(str(programs() / "emulator.so"))
    for name in loader.extension().kernel_names():
        jax.ffi.register_ffi_target(PREFIX + name, jax.ffi.pycapsule(library.EmulatedCuda), "cpu")
    refusal = functools.partial(backends.native_refusal, on_cuda=True)
    run = functools.partial(backends.custom_call, on_cuda=True, prefix=PREFIX)
    kernels.register_backend(kernels.Backend("emulated", "cpu", refusal, run))
    return library


def complete_libraries(monkeypatch):
    """Has the emulated kernel serve the tokens that cuDNN or Tokamax leave."""
    install()
    emulated = functools.partial(backends.custom_call, prefix=PREFIX)
    monkeypatch.setattr(backends, "custom_call", emulated)


@contextlib.contextmanager
def contracted():
    """Within this, multiplications and additions are fused, as nvcc does. Nothing is recorded."""
    install().DelegateTo(ctypes.CDLL(str(programs() / "contracted.so")).LaunchCall)
    try:
        yield
    finally:
        install().DelegateTo(None)


@contextlib.contextmanager
def recording(path):
    install().RecordTo(bytes(path))
    try:
        yield
    finally:
        install().RecordTo(None)


def _start_replayer(program, *arguments):
    """A process that replays each file it is given. It ends with its input, or at a fault."""
    # Older sanitizer runtimes cannot map their shadow memory under wide address randomisation.
    fixed = ["setarch", "-R"] if _can_fix_addresses() else []
    command = [*fixed, programs() / f"replay_{program}", *arguments]
    options = {
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0",  # every fiber has ended by then
        "PATH": "/usr/bin:/bin",
    }
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True, env=options)


def assert_replays(program, path, *arguments):
    key = program, *arguments
    process = _idle_replayers.pop(key, None) or _start_replayer(*key)
    print(path, file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line.strip().isdigit():
        process.stdin.close()
        report = line + process.stdout.read()
        raise AssertionError(f"{key} ended with status {process.wait()}:\n{report}")
    _idle_replayers[key] = process
    assert int(line) > 0, "no kernel was launched"


@functools.cache
def _can_fix_addresses():
    return (
        bool(shutil.which("setarch"))
        and not subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode
    )


def assert_clean_under_sanitizers(path):
    for program, *arguments in (["address"], ["address", "misaligned"], ["thread"]):
        assert_replays(program, path, *arguments)
