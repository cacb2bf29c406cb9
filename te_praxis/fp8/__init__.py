"""FP8 products: recipes, scaling state and gradients. It needs only JAX."""

from te_praxis.fp8.recipes import CurrentScaling, DelayedScaling, Recipe

__all__ = ["CurrentScaling", "DelayedScaling", "Recipe"]
