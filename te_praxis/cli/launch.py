"""Run several processes of one job on this machine.

  te-praxis launch --processes=2 --devices_per_process=2 -- train --sequence_parallel ...

If one process fails, the others are stopped. SIGTERM and Ctrl-C make them all save and exit.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO

from te_praxis.cli._arguments import positive

_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
# How long the others get to report the same error, or to finish the same save.
_GRACE_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--processes", type=positive, required=True, metavar="N")
    parser.add_argument(
        "--devices_per_process", type=positive, default=1, metavar="K", help="GPUs, or CPU devices"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="-- train ARGUMENTS")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _relay(stream: IO[bytes], rank: int, to: IO[bytes]) -> None:
    for line in stream:
        to.write(b"[rank %d] %s" % (rank, line))
        to.flush()


def _die_with_parent() -> None:
    """Orphans would keep the job's folder locked."""
    if sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _start(
    command: list[str], rank: int, count: int, devices: int, port: int
) -> subprocess.Popen[bytes]:
    gpus = ",".join(str(rank * devices + i) for i in range(devices))
    environment = {
        **os.environ,
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_CUDA_VISIBLE_DEVICES": gpus,
    }
    hosts = [f"--server_addr=127.0.0.1:{port}", f"--num_hosts={count}", f"--host_idx={rank}"]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "te_praxis.cli", *command, *hosts],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=_die_with_parent,
    )


def _wait(processes: list[subprocess.Popen[bytes]]) -> tuple[int, int] | None:
    """The rank and status of the first to fail, if any does."""
    while True:
        statuses = [process.poll() for process in processes]
        failed = [(rank, s) for rank, s in enumerate(statuses) if s and s not in _STOPPED]
        if failed:
            # One that was killed is the cause, and the others' errors are its effects.
            return min(failed, key=lambda pair: pair[1] != -signal.SIGKILL)
        if None not in statuses:
            return None
        time.sleep(0.05)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if command[:1] != ["train"]:
        raise ValueError("launch runs train. End the command with: -- train ARGUMENTS")
    count, port = arguments.processes, _free_port()
    processes = [
        _start(command, rank, count, arguments.devices_per_process, port) for rank in range(count)
    ]
    relays = [
        threading.Thread(target=_relay, args=(stream, rank, to.buffer), daemon=True)
        for rank, process in enumerate(processes)
        for stream, to in ((process.stdout, sys.stdout), (process.stderr, sys.stderr))
    ]
    for relay in relays:
        relay.start()

    def forward(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    failure = _wait(processes)
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    for relay in relays:
        relay.join(_GRACE_SECONDS)
    if failure is None:
        return max(process.returncode for process in processes)
    rank, status = failure
    how = (
        f"was ended by {signal.Signals(-status).name}"
        if status < 0
        else f"exited with status {status}"
    )
    raise ChildProcessError(f"rank {rank} {how}, so the job has been stopped.")
