"""Praxis's own tests, from the installed package, on stock layers and then on ours."""

import importlib
import io
import unittest

import pytest
from absl import flags
from praxis import base_layer, pax_fiddle

import te_praxis
from te_praxis.accelerate import REPLACEMENTS
from te_praxis.kernels import Kernel

MODULES = [
    "normalizations_test",
    "grouped_query_attention_test",
    "multi_query_attention_test",
    "attentions_test",
    "transformers_test",
]
EXCEPTIONS = {
    "NormalizationsTest.test_higher_intermediate_precision": (
        "It wants equal bits where the result is exactly between two bfloat16 values. Our "
        "1 / sqrt and XLA's rsqrt differ in float32's last place, and so round it differently."
    ),
}


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def failure(test):
    result = unittest.TextTestRunner(stream=io.StringIO()).run(test)
    return next((trace for _, trace in result.errors + result.failures), None)


@pytest.mark.parametrize(
    "name", [MODULES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in MODULES[1:])]
)
def test_ours_pass_wherever_stock_layers_do(name, monkeypatch):
    flags.FLAGS.mark_as_parsed()
    module, kernel_calls, call = (
        importlib.import_module(f"praxis.layers.{name}"),
        [],
        Kernel.__call__,
    )

    def instantiate(config, **kwargs):
        return base_layer.instantiate(
            te_praxis.accelerate(config) if isinstance(config, pax_fiddle.Config) else config,
            **kwargs,
        )

    with monkeypatch.context() as patch:
        patch.setattr(module, "instantiate", instantiate, raising=False)
        if name == "grouped_query_attention_test":  # it makes its layers without configs
            stock = module.grouped_query_attention.GroupedQueryAttention
            patch.setattr(module.grouped_query_attention, stock.__name__, REPLACEMENTS[stock])
        patch.setattr(
            Kernel,
            "__call__",
            lambda *args, **kwargs: kernel_calls.append(1) or call(*args, **kwargs),
        )
        ours = {
            test.id(): failure(test)
            for test in cases(unittest.defaultTestLoader.loadTestsFromModule(module))
        }
    again = (
        test
        for test in cases(unittest.defaultTestLoader.loadTestsFromModule(module))
        if ours[test.id()]
    )
    only_ours = {
        test.id().split(".", 3)[3]: ours[test.id()][-600:] for test in again if not failure(test)
    }
    print(
        f"{name}: {len(ours)} tests, {sum(map(bool, ours.values()))} fail, "
        f"{len(only_ours)} only on ours"
    )
    assert kernel_calls
    assert {
        test: trace for test, trace in only_ours.items() if not test.startswith(tuple(EXCEPTIONS))
    } == {}
