"""Joins a job's processes. It never asks a cloud's metadata service."""

import dataclasses
import os
import socket
import time
from collections.abc import Mapping

# Each launcher's variables for the count, the rank, and the number of processes on this host.
_LAUNCHERS = {
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"),
}
_LOCAL_RANKS = {"ompi": "OMPI_COMM_WORLD_LOCAL_RANK", "slurm": "SLURM_LOCALID"}


@dataclasses.dataclass(frozen=True)
class Cluster:
    """
    Attributes:
      coordinator: rank 0's HOST:PORT.
      gpu: the one local GPU to use, where several processes share a host.
    """

    count: int = 1
    rank: int = 0
    coordinator: str | None = None
    gpu: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.count:
            raise ValueError(f"--host_idx is {self.rank}, but --num_hosts is {self.count}.")
        host, _, port = (self.coordinator or "").rpartition(":")
        if self.count > 1 and not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(
                f"{self.count} hosts need --server_addr=HOST:PORT, the address of rank 0, "
                f"but it is {self.coordinator!r}."
            )

    def join(self, timeout: int) -> None:
        import jax

        if self.count == 1:
            return
        if self.rank:
            self._await_coordinator(timeout)
        jax.distributed.initialize(
            self.coordinator,
            self.count,
            self.rank,
            local_device_ids=self.gpu,
            cluster_detection_method="deactivate",
            initialization_timeout=timeout,
            coordinator_bind_address=self.coordinator if self._on_loopback else None,
        )

    @property
    def _on_loopback(self) -> bool:
        return (self.coordinator or "").startswith(("127.", "localhost:"))

    def _await_coordinator(self, timeout: int) -> None:
        """JAX's own wait ends by aborting the process, with no address in its message."""
        host, _, port = (self.coordinator or "").rpartition(":")
        deadline = time.monotonic() + timeout
        while True:
            try:
                return socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"Timed out after {timeout} s: no coordinator answered at "
                        f"{self.coordinator} ({error}). Is rank 0 running there?"
                    ) from None
            time.sleep(0.2)


def _slurm_coordinator(environment: Mapping[str, str]) -> str:
    """The first of a list such as `node[03-05,07],other`, and a port that follows the job's id."""
    first = environment["SLURM_STEP_NODELIST"].split(",")[0]
    prefix, _, numbers = first.partition("[")
    number = numbers.split("-")[0].split("]")[0]
    suffix = environment["SLURM_STEP_NODELIST"].partition("]")[2].split(",")[0] if numbers else ""
    return f"{prefix}{number}{suffix}:{20000 + int(environment['SLURM_JOB_ID']) % 10000}"


def detect(
    coordinator: str | None,
    count: int | None,
    rank: int | None,
    environment: Mapping[str, str] = os.environ,
) -> Cluster:
    """From the flags, or else from the environment of `srun` or `mpirun`."""
    if count is not None or rank is not None:
        if count is None or (rank is None and count > 1):
            raise ValueError("--num_hosts and --host_idx must be given together.")
        return Cluster(count, rank or 0, coordinator)
    for name, (counted, ranked, sharing) in _LAUNCHERS.items():
        if int(environment.get(counted, 1)) > 1:
            if coordinator is None and name == "slurm":
                coordinator = _slurm_coordinator(environment)
            alone = environment.get(sharing, "1").split("(")[0] == "1"
            gpu = None if alone else int(environment[_LOCAL_RANKS[name]])
            return Cluster(int(environment[counted]), int(environment[ranked]), coordinator, gpu)
    if coordinator:
        raise ValueError("--server_addr needs --num_hosts and --host_idx, or srun or mpirun.")
    return Cluster()
