"""Temporary memory per device for each way to split a model. It compiles, and runs nothing."""

import jax

from te_praxis.bench.models import LossStep, workload

jax.config.update("jax_num_cpu_devices", 4)
# Without remat every layer's activations are kept, as they are in most large jobs.
SIZES = {"NUM_KV_HEADS": 4, "NUM_LAYERS": 4, "USE_REPEATED_LAYER": False}
CASES = [
    *(
        (f"context parallel over {n}", n, {"rules": "cp", "context_parallel": "ring"})
        for n in (1, 2, 4)
    ),
    ("tensor parallel over 4", 4, {"rules": "tp"}),
    ("tensor and sequence parallel over 4", 4, {"rules": "tp_sp"}),
]

for label, devices, options in CASES:
    memory = LossStep(workload("Long", ICI_MESH_SHAPE=[1, 1, devices], **SIZES), options).memory()
    print(f"{label:<40}{memory / 2**20:>8,.0f} MiB")
