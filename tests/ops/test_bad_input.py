import jax
import jax.numpy as jnp
import numpy as np
import pytest

from te_praxis import kernels, ops
from te_praxis.kernels import loader
from te_praxis.ops import Visibility
from tests.emulator.backend import PREFIX

X, HEADS, SIZES = (
    np.ones((3, 8), np.float32),
    np.ones((2, 5, 4, 8), np.float32),
    np.ones(2, np.int32),
)
CASES = {
    r"x must be float32, bfloat16 or float16, but is int32\. Cast": lambda: ops.rms_norm(
        X.astype(np.int32)
    ),
    r"gamma must have shape \[8\].*\[3\]": lambda: ops.layer_norm(X, X[:, 0]),
    r"epsilon must be finite.*-1": lambda: ops.layer_norm(X, epsilon=-1),
    r"epsilon must be a Python number": lambda: ops.layer_norm(X, epsilon=jnp.ones(())),
    r"activation must be one of .*'geglu'": lambda: ops.bias_activation(X, activation="geglu"),
    r"up must have shape \[3, 8\]": lambda: ops.gated_activation(X, X[:2], activation="silu"),
    r"head dimension must be even.*7": lambda: ops.rope(HEADS[..., :7]),
    r"positions must broadcast to \[2, 5\]": lambda: ops.rope(HEADS, np.arange(4)),
    r"mask must be boolean": lambda: ops.softmax(HEADS, HEADS),
    r"key has 3 heads, which must divide query's 4": lambda: ops.attention(
        HEADS, *[HEADS[:, :, :3]] * 2
    ),
    r"key must have query's dtype": lambda: ops.attention(HEADS, HEADS.astype(np.float16), HEADS),
    r"segment_ids must have shape \[2 or 1, 5\]": lambda: ops.attention(
        *[HEADS] * 3, Visibility(segment_ids=SIZES)
    ),
    r"Pass a dense array as mask=": lambda: ops.attention(*[HEADS] * 4),
    r"dropout_rng must be a PRNG key": lambda: ops.attention(*[HEADS] * 3, dropout_rate=0.1),
    r"labels must be integers": lambda: ops.linear_cross_entropy(X, X.T, X[:, 0]),
    r"sizes must have shape \[3\]": lambda: ops.grouped_matmul(
        X, np.ones((3, 8, 2), np.float32), SIZES
    ),
    r"dtype must be float8_e4m3fn or float8_e5m2": lambda: ops.cast_to_fp8(X, dtype=jnp.int8),
    r"backend must be one of .*'gpu'": lambda: ops.rms_norm(X, backend="gpu"),
    r"backend='cudnn' cannot serve norm_forward: it has only attention": lambda: ops.rms_norm(
        X, backend="cudnn"
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_errors_at_trace_time_name_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(CASES[message])


def test_a_backend_for_another_platform_raises():
    other = "cuda" if jax.default_backend() == "cpu" else "cpu"
    with pytest.raises(kernels.BackendError, match=f"backend='{other}' cannot serve"):
        ops.rms_norm(X, backend=other)


def test_empty_arrays_take_the_reference():
    assert ops.layer_norm(X[:0]).shape == (0, 8)
    assert "x is empty" in kernels.choices(ops.layer_norm, X[:0])[0].passed_over.values()


@pytest.fixture
def raw_call(native_backend):
    """A custom call with none of the checks in Python."""
    loader.platforms()
    target = (PREFIX if native_backend == "emulated" else "te_praxis_") + "norm_forward"

    def call(*operands, op="norm_forward", buffers="x gamma y", results=(X,), **options):
        numbers = {
            name: np.float64(x)
            for name, x in ({"depth": 0, "centre": 1, "epsilon": 1e-6} | options).items()
        }
        return jax.block_until_ready(
            jax.ffi.ffi_call(target, results)(*operands, op=op, buffers=buffers, **numbers)
        )

    call(X, X[0])
    return call


def test_handlers_check_their_buffers(raw_call):
    for message, call in {
        r"gamma has shape \[3\]": lambda: raw_call(X, X[:, 0]),
        "gamma must be float32, but is float16": lambda: raw_call(X, X[0].astype(np.float16)),
        r"y has shape \[2, 8\]": lambda: raw_call(X, X[0], results=(X[:2],)),
        "x is missing": lambda: raw_call(X, X[0], buffers="z gamma y"),
        "more buffers than names": lambda: raw_call(X, X[0], buffers="x"),
        "does not fit the layout": lambda: raw_call(X, X[0], depth=5),
        "nothing": lambda: raw_call(X, X[0], op="nothing"),
    }.items():
        with pytest.raises(Exception, match=message):
            call()


def test_a_failed_launch_is_an_exception(raw_call, native_backend):
    if native_backend == "cpu":
        pytest.skip("it launches nothing")
    with pytest.raises(Exception, match="the CUDA launch failed: the scratch buffer is too small"):
        raw_call(X, X, op="norm_backward", buffers="x dy dx")
