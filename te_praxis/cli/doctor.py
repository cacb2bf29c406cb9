"""Print versions, devices and backends, and check each kernel against its reference."""

import argparse
import platform

import te_praxis
from te_praxis.compat import versions

_PACKAGES = (
    "jax",
    "jaxlib",
    "jax-cuda13-plugin",
    *versions.PAX,
    "flax",
    "orbax-checkpoint",
    "grain",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quick", action="store_true", help="check bfloat16 alone, as train does on a GPU"
    )


def run(arguments: argparse.Namespace) -> int:
    import jax

    from te_praxis.kernels import loader
    from te_praxis.ops import selfcheck

    print(
        f"te_praxis {te_praxis.__version__}, Python {platform.python_version()}, "
        f"{platform.platform()}"
    )
    print(", ".join(f"{name} {versions.installed(name) or 'not installed'}" for name in _PACKAGES))
    print(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    cuda = "cuda" if "cuda" in loader.platforms() else "no cuda (this build is CPU-only)"
    print(f"Backends: cpu ({loader.extension().instruction_sets()[-1]}), {cuda}, reference")
    try:
        versions.check_pax()
    except ImportError as error:
        print(error)

    print(f"\n{'kernel':<30}{'dtype':<10}{'backend':<11}error")
    failures = 0
    for outcome in selfcheck.outcomes(("bfloat16",)) if arguments.quick else selfcheck.outcomes():
        verdict = "ok" if outcome.agrees else "WRONG"
        row = f"{outcome.name:<30}{outcome.dtype:<10}{outcome.backends:<11}"
        row += f"{outcome.error:<9.1e}{verdict}"
        print(f"{row}  {outcome.note}".rstrip(), flush=True)
        failures += not outcome.agrees
    if failures:
        print(
            f"\n{failures} checks failed. To train without the kernels, pass --backend=reference."
        )
    return int(failures > 0)
