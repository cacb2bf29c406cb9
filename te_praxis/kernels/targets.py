"""The devices that a program is compiled for, and cards that are not there, to compile for."""

import dataclasses
from typing import Any

import jax
from jax._src.mesh import thread_resources
from jax.experimental import topologies

from te_praxis.compat import cuda_plugin


@dataclasses.dataclass(frozen=True)
class Target:
    """The kind of device that a call is compiled for, which need not be one of this machine's.

    Attributes:
      platform: "cpu", "cuda" or another of JAX's.
      name: for messages.
      capability: a CUDA device's compute capability. None while a function is only being traced.
      compile_only: the device is a description, with no card or driver behind it.
      device: JAX's own, if there is one.
    """

    platform: str
    name: str = "the device"
    capability: float | None = None
    compile_only: bool = False
    device: Any = None

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        # AMD's cards are "gpu" too. The client's version does not always name CUDA.
        on_cuda = device.platform == "gpu" and not device.compute_capability.startswith("gfx")
        return cls(
            "cuda" if on_cuda else device.platform,
            device.device_kind,
            float(device.compute_capability) if on_cuda else None,
            device.client.runtime_type == "compile_only_runtime",
            device,
        )

    @classmethod
    def local(cls) -> "Target":
        return cls.of(jax.local_devices()[0])

    @classmethod
    def of_trace(cls) -> "Target":
        """The target of the function being traced: its mesh's devices, or else this machine's."""
        mesh = thread_resources.env.physical_mesh
        return cls.local() if mesh.empty else cls.of(mesh.devices.flat[0])

    @classmethod
    def named(cls, card: str) -> "Target":
        """The target for one of `CARDS`. It serves to choose backends, and needs no CUDA plugin."""
        return cls("cuda", CARDS[card].name, CARDS[card].capability)

    def nearest_card(self) -> "Card | None":
        """The newest of `CARDS` that is no newer than this device."""
        older = [card for card in CARDS.values() if self.at_least(card.capability)]
        return max(older, key=lambda card: card.capability, default=None)

    def at_least(self, capability: float) -> bool:
        return self.capability is not None and self.capability >= capability

    def below(self, capability: float) -> str | None:
        """A reason to refuse a call, if the device is known to be older than that."""
        if self.capability is None or self.capability >= capability:
            return None
        return f"{self.name} has compute capability {self.capability}, below {capability}"


def host_of(device: jax.Device) -> int:
    """A number that the GPUs which NVLink joins have in common."""
    if Target.of(device).compile_only:
        return device.coords[0]
    return getattr(device, "slice_index", device.process_index)


def tracing_for_one_cpu() -> bool:
    """Whether the function being traced will run on a single CPU device, as far as JAX can tell."""
    mesh, abstract = thread_resources.env.physical_mesh, jax.sharding.get_abstract_mesh()
    if not mesh.empty:
        return mesh.size == 1 and mesh.devices.item().platform == "cpu"
    if not abstract.empty:
        device = abstract.abstract_device
        return abstract.size == 1 and device is not None and device.device_kind == "cpu"
    return jax.default_backend() == "cpu" and jax.device_count() == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """What XLA's compiler asks about a card. Sizes are in bytes, and a core is a multiprocessor."""

    name: str
    capability: float
    cores: int
    float32_units_per_core: int
    shared_memory_per_core: int
    clock_ghz: float
    memory: int
    bytes_per_second: int
    l2_cache: int
    dense_flops: float  # a second, in bfloat16
    link_bytes_per_second: float  # NVLink, in one direction

    def target_config(self) -> str:
        return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {self.shared_memory_per_core - 1024}
          shared_memory_per_core: {self.shared_memory_per_core}
          core_count: {self.cores} fpus_per_core: {self.float32_units_per_core}
          clock_rate_ghz: {self.clock_ghz} l2_cache_size: {self.l2_cache}
          device_memory_size: {self.memory} memory_bandwidth: {self.bytes_per_second}
          cuda_compute_capability {{ major: {int(self.capability)} }}
        }}
        platform_name: "CUDA" device_description_str: "{self.name}"
        dnn_version_info {{ major: 9 minor: 20 }} runtime_version {{ major: 13 }}
        """


CARDS = {
    "a100": Card(
        name="NVIDIA A100-SXM4-80GB",
        capability=8.0,
        cores=108,
        float32_units_per_core=64,
        shared_memory_per_core=164 << 10,
        clock_ghz=1.41,
        memory=79 << 30,
        bytes_per_second=2_039_000_000_000,
        l2_cache=40 << 20,
        dense_flops=312e12,
        link_bytes_per_second=300e9,
    ),
    "h100": Card(
        name="NVIDIA H100 80GB HBM3",
        capability=9.0,
        cores=132,
        float32_units_per_core=128,
        shared_memory_per_core=228 << 10,
        clock_ghz=1.98,
        memory=84_942_979_072,
        bytes_per_second=3_352_320_000_000,
        l2_cache=50 << 20,
        dense_flops=989e12,
        link_bytes_per_second=450e9,
    ),
    "b200": Card(
        name="NVIDIA B200",
        capability=10.0,
        cores=148,
        float32_units_per_core=128,
        shared_memory_per_core=228 << 10,
        clock_ghz=1.965,
        memory=178 << 30,
        bytes_per_second=7_672_000_000_000,
        l2_cache=126 << 20,
        dense_flops=2250e12,
        link_bytes_per_second=900e9,
    ),
}


def peak_flops(device_kind: str) -> float | None:
    """A card's peak FLOP/s, in bfloat16 without sparsity, or None if it is unknown.

    The figures are from NVIDIA's data sheets.
    """
    by_name = {
        "H100 PCIe": 756e12,
        "H100 NVL": 835e12,
        "H200 NVL": 835e12,
        "H200": CARDS["h100"].dense_flops,
        "GB200": 2500e12,
        **{name.upper(): card.dense_flops for name, card in CARDS.items()},
    }
    return next((flops for name, flops in by_name.items() if name in device_kind), None)


def devices(card: str, count: int) -> list[jax.Device]:
    """Cards to compile for, eight to a host, with NVLink within a host and a network between hosts.

    It needs JAX's CUDA plugin, and no driver.
    """
    if card not in CARDS:
        raise ValueError(f"card must be one of {list(CARDS)}, but is {card!r}.")
    cuda_plugin.require(card)
    on_a_host = max(n for n in range(1, 9) if count % n == 0)
    topology = f"{count // on_a_host}x1x{on_a_host}"  # NVLink domains, hosts in each, cards in each
    description = topologies.get_topology_desc(
        card, "cuda", target_config=CARDS[card].target_config(), topology=topology
    )
    return list(description.devices)
