"""H100s that are not there, to compile for. It needs JAX's CUDA plugin, and no driver."""

import importlib.util
from typing import Any

from jax.experimental import topologies

_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 20 } runtime_version { major: 13 }
"""


def devices(count: int) -> list[Any]:
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        raise ImportError(
            "Compiling for H100s needs JAX's CUDA plugin. Run: pip install 'jax[cuda13]'"
        )
    on_a_host = next(n for n in (8, 4, 2, 1) if count % n == 0)
    topology = f"1x{count // on_a_host}x{on_a_host}"
    return list(
        topologies.get_topology_desc(
            "h100", "cuda", target_config=_TARGET, topology=topology
        ).devices
    )
