import platform

import jax
import jax.numpy as jnp
import pytest

from tests.emulator import backend as emulator

if jax.default_backend() == "gpu":
    NATIVE = [pytest.param("cuda", marks=pytest.mark.cuda)]
else:
    x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator needs x86-64")
    NATIVE = ["cpu", pytest.param("emulated", marks=[pytest.mark.cuda, x86])]


@pytest.fixture(params=["reference", *NATIVE])
def backend(request, tmp_path):
    """Each backend that this machine has. Every emulated launch is replayed under sanitizers."""
    if request.param != "emulated":
        yield request.param
        return
    with emulator.recording(tmp_path / "calls"):
        yield request.param
    emulator.assert_clean_under_sanitizers(tmp_path / "calls")
    (tmp_path / "calls").unlink()


@pytest.fixture(params=[jnp.float32, jnp.bfloat16, jnp.float16], ids=lambda d: d.dtype.name)
def dtype(request):
    return request.param


@pytest.fixture(params=NATIVE)
def native_backend(request):
    """With no replay, for calls that are meant to fail."""
    if request.param == "emulated":
        emulator.install()
    return request.param
