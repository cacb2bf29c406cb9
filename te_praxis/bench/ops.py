"""Each op, forward and backward, beside XLA's fusion of its reference."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from te_praxis import kernels, ops
from te_praxis.bench import pytorch, timing
from te_praxis.bench.timing import Row

partial = functools.partial


def _inputs(dtype: str, *shapes: tuple[int, ...]) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(i), shape, dtype) for i, shape in enumerate(shapes)]


def _with_backward(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(dy: jax.Array, *xs: jax.Array) -> Any:
        y, pull_back = jax.vjp(function, *xs)
        return y, pull_back(dy)

    return both


def _copy(x: jax.Array) -> jax.Array:
    return x + 1


def _memory_bound(
    rows: int, width: int
) -> dict[str, tuple[Callable[..., Any], list[tuple[int, ...]], float]]:
    """With the least traffic of forward and backward, in arrays of the first operand's size."""
    matrix, vector = (rows, width), (width,)
    slots = jax.random.permutation(jax.random.key(0), rows).reshape(-1, 2)
    return {
        "layer_norm": (ops.layer_norm, [matrix, vector, vector], 5),
        "rms_norm": (ops.rms_norm, [matrix, vector], 5),
        "bias_activation": (partial(ops.bias_activation, activation="gelu"), [matrix, vector], 5),
        "gated_activation": (partial(ops.gated_activation, activation="silu"), [matrix, matrix], 8),
        "rope": (ops.rope, [(1, rows, width // 64, 64)], 4),
        "softmax": (
            partial(ops.softmax, causal=True),
            [(1, max(rows // width, 1), width, width)],
            5,
        ),
        "combine": (
            lambda x, gates, backend: ops.combine(x, slots, gates, backend=backend),
            [matrix, slots.shape],
            4.5,
        ),
    }


def _bandwidth_row(
    name: str,
    function: Callable[[str], Callable[..., Any]],
    xs: list[jax.Array],
    x: jax.Array,
    traffic: float,
    rounds: int,
) -> Row:
    contenders = {
        label: timing.compiled(function(backend), *xs)
        for label, backend in (("ours", "auto"), ("xla", "reference"))
    }
    results = timing.race({**contenders, "copy": timing.compiled(_copy, x)}, rounds)
    floor = results.pop("copy")["seconds"] * traffic / 2
    return {
        "name": f"{name} {list(x.shape)}",
        "floor": floor,
        "bytes": traffic * x.nbytes,
        "results": results,
    }


def memory_bound(dtype: str, rounds: int) -> Iterator[Row]:
    """The floor is the time of the least traffic, at the rate of a copy."""
    for rows, width in (
        [(512, 256), (4096, 1024)] if jax.default_backend() == "cpu" else [(16384, 4096)]
    ):
        for name, (op, shapes, traffic) in _memory_bound(rows, width).items():
            xs = _inputs(dtype, *shapes)
            (dy,) = _inputs(dtype, jax.eval_shape(partial(op, backend="auto"), *xs).shape)
            yield _bandwidth_row(
                name,
                lambda b, op=op: _with_backward(partial(op, backend=b)),  # type: ignore[misc]
                [dy, *xs],
                xs[0],
                traffic,
                rounds,
            )
        xs = _inputs(dtype, (rows, width))
        traffic = 1 + 1 / xs[0].itemsize
        yield _bandwidth_row(
            "cast_to_fp8", lambda b: partial(ops.cast_to_fp8, backend=b), xs, xs[0], traffic, rounds
        )


def attention(dtype: str, rounds: int, torch_python: str | None) -> Iterator[Row]:
    on_cpu = jax.default_backend() == "cpu"
    batch, heads, length, dim = (1, 8, 4096, 64) if on_cpu else (1, 16, 8192, 128)
    qkv = _inputs(dtype, *[(batch, length, heads, dim)] * 3)
    causal = partial(ops.attention, visibility=ops.Visibility(causal=True))
    backends = {"ours": "cpu" if on_cpu else "cuda", "xla": "reference"}
    if kernels.choices(causal, *qkv)[0].backend == "cudnn":
        backends["cudnn"] = "cudnn"
    for backward in (False, True):
        contenders = {
            name: timing.compiled(_with_backward(f), qkv[0], *qkv)
            if backward
            else timing.compiled(f, *qkv)
            for name, f in (
                (name, partial(causal, backend=backend)) for name, backend in backends.items()
            )
        }
        flops = (7 if backward else 2) * batch * heads * length**2 * dim
        task = {"batch": batch, "heads": heads, "length": length, "dim": dim, "backward": backward}
        with pytorch.contenders(torch_python, kind="attention", dtype=dtype, **task) as torch:
            name = f"causal attention{'' if backward else ', forward only'} {[heads, length, dim]}"
            yield {"name": name, **timing.with_floor(contenders | torch, flops, dtype, rounds)}


def products(dtype: str, rounds: int) -> Iterator[Row]:
    tokens, width, classes, experts = (
        (2048, 512, 8192, 8) if jax.default_backend() == "cpu" else (16384, 4096, 32768, 8)
    )
    labels, sizes = jnp.arange(tokens) % classes, jnp.full(experts, tokens // experts)

    def loss(x: jax.Array, w: jax.Array, backend: str) -> jax.Array:
        chunk = tokens if backend == "reference" else None
        return ops.linear_cross_entropy(x, w, labels, chunk=chunk, backend=backend).loss

    cases: dict[str, Any] = {
        "linear_cross_entropy": (loss, (width, classes)),
        "grouped_matmul": (partial(ops.grouped_matmul, sizes=sizes), (experts, width, 2 * width)),
    }
    for name, (op, shape) in cases.items():
        xs = _inputs(dtype, (tokens, width), shape)
        dy = jnp.ones_like(jax.eval_shape(partial(op, backend="auto"), *xs))
        contenders = {
            label: timing.compiled(_with_backward(partial(op, backend=b)), dy, *xs)
            for label, b in (("ours", "auto"), ("xla", "reference"))
        }
        yield {
            "name": f"{name} {[tokens, *shape]}",
            **timing.with_floor(contenders, 6 * tokens * width * shape[-1], dtype, rounds),
        }


def rows(dtype: str, rounds: int, torch_python: str | None) -> Iterator[Row]:
    yield from memory_bound(dtype, rounds)
    yield from attention(dtype, rounds, torch_python)
    yield from products(dtype, rounds)
