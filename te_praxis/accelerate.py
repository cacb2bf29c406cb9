"""Rewrites a stock Praxis or Paxml config to use the fused layers."""

import copy
from collections.abc import Sequence
from typing import Any

from te_praxis import layers  # first: it explains a missing Pax

# isort: split
import fiddle as fdl
from praxis import layers as stock
from praxis import pax_fiddle
from praxis.layers import grouped_query_attention, multi_query_attention

from te_praxis import kernels
from te_praxis.fp8 import recipes
from te_praxis.layers import annotations, templates
from te_praxis.layers.attention_core import check_context_parallel

# Exact classes only: a subclass may override what the fused layer replaces.
REPLACEMENTS: dict[type, type] = {
    stock.DotProductAttention: layers.DotProductAttention,
    grouped_query_attention.GroupedQueryAttention: layers.GroupedQueryAttention,
    multi_query_attention.MultiQueryDotProductAttention: layers.MultiQueryDotProductAttention,
    stock.Embedding: layers.Embedding,
    stock.FullSoftmax: layers.FullSoftmax,
    stock.SharedEmbeddingSoftmax: layers.SharedEmbeddingSoftmax,
    stock.TrainablePositionalEmbedding: layers.TrainablePositionalEmbedding,
    stock.TransformerFeedForwardMoe: layers.TransformerFeedForwardMoe,
    stock.LayerNorm: layers.LayerNorm,
    stock.RmsNorm: layers.RmsNorm,
    stock.embedding_softmax.RotaryPositionalEmbedding: layers.RotaryPositionalEmbedding,
    stock.StackedTransformer: layers.StackedTransformer,
    stock.Transformer: layers.TransformerLayer,
    stock.TransformerFeedForward: layers.MLP,
    stock.TransformerLm: layers.TransformerLm,
}
_LLAMA_ROPE = "paxml.contrib.gpu.scripts_gpu.saxml_layers.LLaMARotaryEmbedding"


def _replace(node: Any, parent: Any) -> None:
    cls = fdl.get_callable(node)
    if f"{cls.__module__}.{cls.__qualname__}" == _LLAMA_ROPE:
        pax_fiddle.update_callable(node, layers.RotaryPositionalEmbedding)
        node.interleaved = True
    elif cls in REPLACEMENTS:
        # PipelinedTransformer compares its stage's class with the stock one by identity.
        in_pipeline = parent is not None and fdl.get_callable(parent) is stock.PipelinedTransformer
        if not in_pipeline:
            pax_fiddle.update_callable(node, REPLACEMENTS[cls])


def _shard(config: Any, rules: Any, sequence_parallel: bool, context_parallel: bool) -> bool:
    """Rewrites the annotations, and returns whether they are sequence-parallel."""
    if rules is not None:
        rules = annotations.as_rules(rules)
        annotations.apply_rules(config, rules)
        sequence_parallel |= bool(set(rules.axes("heads")) & set(rules.axes("residual_sequence")))
    if context_parallel and not annotations.annotated(config, "sequence"):
        if rules is not None or sequence_parallel:
            raise ValueError(
                "context_parallel needs a mesh axis of its own for the sequence. "
                "Pass rules that set `sequence`, such as rules='cp'."
            )
        if annotations.annotated(config, "heads"):
            own = annotations.implied_rules(config)
            annotations.apply_rules(config, annotations.with_context_over_tensor_axis(own))
    if sequence_parallel:
        annotations.split_residual_by_sequence(config)
    return sequence_parallel


def _keep_out_of_fp8(config: Any, indices: Sequence[int]) -> None:
    """Gives each layer of each stack a template of its own."""
    if templates.of_class(config, stock.StackedTransformerRepeated, stock.PipelinedTransformer):
        raise ValueError(
            "skip_layers needs an unrolled stack, and this one is scanned or pipelined, so its "
            "layers share one template. Use a StackedTransformer, or leave skip_layers empty."
        )
    for stack in templates.of_class(config, stock.StackedTransformer):
        count, shared = stack.num_layers, stack.transformer_layer_params_tpl
        if not all(-count <= index < count for index in indices):
            raise ValueError(f"skip_layers is {list(indices)}, but the stack has {count} layers.")
        shared = shared if isinstance(shared, Sequence) else [shared]
        own = [copy.deepcopy(shared[i * len(shared) // count]) for i in range(count)]
        for _, node, _ in templates.walk([own[index] for index in indices]):
            if hasattr(node.cls, "fp8"):
                node.fp8 = None
        stack.transformer_layer_params_tpl = own


def accelerate[Config](
    config: Config,
    *,
    sequence_parallel: bool = False,
    overlap: bool = False,
    context_parallel: str | None = None,
    fp8: Any = None,
    rules: Any = None,
    backend: str = "auto",
) -> Config:
    """Returns a copy of a task, model or layer config, with fused layers in place of stock ones.

    The variables, their initial values and the results stay the same, so checkpoints move freely
    between the two. A subclass of a stock layer is kept, and its child templates are replaced.
    An option left at its default does not undo what a fused template already has.

    Args:
      sequence_parallel: split norms, dropout and residuals by sequence over the tensor axis.
      overlap: overlap that communication with the products. It implies `sequence_parallel`.
      context_parallel: "ring" or "all_gather": split the sequence through attention too. If
        neither `rules` nor the config gives the sequence an axis, it takes the tensor axis.
      fp8: "delayed", "current", a recipe from `te_praxis.fp8` or a Fiddle config of one. This alone
        changes results, and adds variables, which a checkpoint need not have.
      rules: `te_praxis.parallel.AxisRules`, a Fiddle config of them, or a preset's name. They
        replace the config's sharding annotations.
      backend: that of `te_praxis.ops`, for every layer.
    """
    if not isinstance(config, fdl.Buildable):
        raise TypeError(
            f"config must be a pax_fiddle.Config, but is {config!r}. "
            "For an experiment, pass what its task() returns."
        )
    recipe = None if fp8 is None else recipes.resolve(fp8)
    kernels.check_backend(backend)
    check_context_parallel(context_parallel)

    config = copy.deepcopy(config)
    for _, node, parent in templates.walk(config):
        _replace(node, parent)
    annotations.annotate_expert_tokens(config)
    options = {
        "sequence_parallel": _shard(
            config, rules, sequence_parallel or overlap, bool(context_parallel)
        ),
        "overlap": overlap,
        "fp8": recipe,
        "context_parallel": context_parallel,
        "backend": None if backend == "auto" else backend,
    }
    for node in templates.of_class(config, *REPLACEMENTS.values()):
        for name, value in options.items():
            if value and hasattr(node.cls, name):
                setattr(node, name, value)
    if recipe is not None and recipe.skip_layers:
        _keep_out_of_fp8(config, recipe.skip_layers)
    return config
