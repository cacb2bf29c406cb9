"""Trains a model-parallel encoder, made of `te_praxis.te` templates, to spot a repeated token.

Usage: python examples/te_encoder.py [--sequence_parallel] [--steps=N]
It needs four devices, and makes them from the CPU if there are no GPUs.
"""

import argparse

import te_praxis.te as te  # before Praxis

# isort: split
import jax
import numpy as np
import optax
from praxis import base_layer, layers, pax_fiddle

VOCABULARY, LENGTH, WIDTH, BATCH = 32, 16, 32, 16


class Encoder(base_layer.BaseLayer):
    sequence_parallel: bool = False

    def setup(self) -> None:
        self.create_child(
            "embedding",
            pax_fiddle.Config(layers.Embedding, num_classes=VOCABULARY, input_dims=WIDTH),
        )
        layer = pax_fiddle.Config(
            te.TransformerLayer,
            hidden_size=WIDTH,
            mlp_hidden_size=2 * WIDTH,
            num_attention_heads=4,
            num_gqa_groups=2,
            enable_rotary_pos_emb=True,
            enable_relative_embedding=False,
            self_attn_mask_type="no_mask",
            enable_sequence_parallel=self.sequence_parallel,
        )
        self.create_child("layer", layer)
        self.create_child("classifier", pax_fiddle.Config(te.LayerNormLinear, out_features=2))

    def __call__(self, ids: jax.Array) -> jax.Array:
        encoded = self.layer(self.embedding(ids), deterministic=True)
        return self.classifier(encoded.mean(axis=1))[0]


def examples(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """In half of the rows, every other token is 0."""
    ids, labels = rng.integers(VOCABULARY, size=(BATCH, LENGTH)), rng.integers(2, size=BATCH)
    ids[:, ::2] *= labels[:, None]
    return ids, labels


def train(sequence_parallel: bool, steps: int) -> list[float]:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    resource = te.MeshResource(dp_resource="data", tp_resource="model")
    model = Encoder(
        name="encoder",
        sequence_parallel=sequence_parallel,
        ici_mesh_shape=(2, 2),
        mesh_axis_names=mesh.axis_names,
    )
    optimizer, rng = optax.adam(3e-3), np.random.default_rng(0)

    @jax.jit
    def step(variables, state, ids, labels):
        def loss(variables):
            return optax.softmax_cross_entropy_with_integer_labels(
                model.apply(variables, ids), labels
            ).mean()

        value, gradients = jax.value_and_grad(loss)(variables)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state, value

    with (
        jax.set_mesh(mesh),
        te.fp8_autocast(mesh_resource=resource),
        base_layer.JaxContext.new_context(),
    ):
        ids, _ = examples(rng)
        specs = base_layer.var_partition_specs(
            model.abstract_init_with_metadata(ids), (2, 2), mesh.axis_names
        )
        variables = jax.jit(model.init, out_shardings=specs)(jax.random.PRNGKey(0), ids)
        state, losses = optimizer.init(variables), []
        for _ in range(steps):
            variables, state, loss = step(variables, state, *examples(rng))
            losses.append(float(loss))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequence_parallel", action="store_true")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    losses = train(arguments.sequence_parallel, arguments.steps)
    print(f"The loss went from {losses[0]:.5f} to {losses[-1]:.5f}.")
