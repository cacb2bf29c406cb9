"""JAX's CUDA plugin complains wherever there is no driver, so it is kept out of .venv.

These tests run in a process of their own, to which `./run test-h100` gives the plugin.
"""

import importlib.util

import pytest


@pytest.fixture(autouse=True)
def plugin():
    assert importlib.util.find_spec("jax_cuda13_plugin"), "run these with: ./run test-h100"
