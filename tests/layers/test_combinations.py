"""Features in combination: a model, a mesh and `accelerate`'s options, all drawn at random.

The oracle is stock on one device. FP8 changes the results, so there it is ours on one device.
Layers that stock lacks run there as plain JAX. The oracle computes in float32.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from praxis import base_layer

import te_praxis
from tests.helpers.combinations import AXES, Combination
from tests.helpers.meshes import mesh_of
from tests.helpers.models import context, step, total_loss
from tests.helpers.numerics import float64, native_calls

QUICK, ALL = 20, 200
# The share of their norms that the loss and the gradients may differ by. The oracle is in float32,
# so in 16 bits under FP8 many values go to another FP8 number: that is E5M2's step.
TOLERANCE = {"float32": 1e-4, "bfloat16": 8e-2, "float16": 2e-2}
TOLERANCE_FOR_FP8_IN_16_BITS = 2**-3


def is_fp8_state(path):
    return "fp8" in str(path)


def run(config, variables, batch, mesh=None):
    """The compiled step, the loss, and each variable's gradient."""

    def narrowed(path, x):  # as Paxml's trainer does
        wanted = x.dtype == np.float32 and not is_fp8_state(path)
        return x.astype(config.fprop_dtype) if wanted else x

    variables, batch = jax.tree.map_with_path(narrowed, (variables, batch))
    compiled, ((loss, _), gradients) = step(config, variables, batch, pick=total_loss, mesh=mesh)
    leaves = jax.tree.leaves_with_path(float64(gradients))
    return compiled, float(loss), [x for path, x in leaves if not is_fp8_state(path)]


@functools.cache
def on_one_device(experts, stack, packed, attention, fp8, weights_dtype):
    """Random variables that `weights_dtype` holds exactly, and their loss and gradients."""
    plain = Combination(experts, stack, None, packed, "float32", attention, (1, 1, 1, 1), {})
    config = te_praxis.accelerate(plain.model(), fp8=fp8) if fp8 else plain.model("reference")
    rng, key = np.random.default_rng(0), jax.random.PRNGKey(0)
    with context():
        shapes = jax.eval_shape(base_layer.instantiate(config).init, key, plain.batch())

    def drawn(path, x):
        scale = 0 if is_fp8_state(path) else 0.2
        values = np.float32(scale * rng.standard_normal(x.shape))
        return values.astype(weights_dtype).astype(np.float32)

    variables = jax.tree.map_with_path(drawn, shapes)
    return variables, *run(config, variables, plain.batch())[1:]


def errors_of(drawn):
    fp8 = drawn.options["fp8"]
    # Both sides must cast the same weights to FP8. One that was first rounded to 16 bits can
    # go to another FP8 number, which alone can move a gradient by as much as the tolerance.
    weights_dtype = jnp.dtype(drawn.dtype if fp8 else "float32")
    variables, expected_loss, expected = on_one_device(
        drawn.experts, drawn.stack, drawn.packed, drawn.attention, fp8, weights_dtype
    )
    fused = te_praxis.accelerate(drawn.model(), **drawn.options)
    mesh = mesh_of(**dict(zip(AXES, drawn.mesh, strict=True)))
    compiled, loss, found = run(fused, variables, drawn.batch(), mesh)
    wanted = {"attention_backward", "cross_entropy_gradient"}
    if drawn.experts:
        in_fp8 = fp8 and drawn.dtype == "bfloat16"
        wanted.add("grouped_fp8_outer" if in_fp8 else "grouped_outer")
    assert wanted <= set(native_calls(compiled))
    gaps = np.array([np.linalg.norm(a - e) for a, e in zip(found, expected, strict=True)])
    norms = np.array([np.linalg.norm(e) for e in expected])
    error = np.linalg.norm(gaps) / np.linalg.norm(norms)
    if drawn.dtype == "float32":  # each on its own too; some, like a key's bias, are zero
        error = max(error, (gaps / np.maximum(norms, np.linalg.norm(norms) / 100)).max())
    return abs(loss / expected_loss - 1), error


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK)) for n in range(ALL)]
)
@pytest.mark.wide_after(0)
def test_a_combination_agrees_with_one_device_or_is_refused(seed):
    """Each runs in float32, and then in its own dtype."""
    drawn = Combination.drawn(seed)
    print(seed, drawn)
    if drawn.is_refused():
        with pytest.raises(ValueError, match="context_parallel needs a mesh axis of its own"):
            te_praxis.accelerate(drawn.model(), **drawn.options)
        return
    for dtype in dict.fromkeys(["float32", drawn.dtype]):
        errors = errors_of(dataclasses.replace(drawn, dtype=dtype))
        print("errors", seed, dtype, drawn.options["fp8"], drawn.experts, *errors)
        narrow_fp8 = drawn.options["fp8"] and dtype != "float32"
        assert max(errors) <= (TOLERANCE_FOR_FP8_IN_16_BITS if narrow_fp8 else TOLERANCE[dtype])
