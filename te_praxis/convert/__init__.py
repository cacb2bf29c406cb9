"""Converts checkpoints between Transformer Engine's variable tree and stock Pax's."""
