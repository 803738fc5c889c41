"""Gymnasium, PettingZoo and NumPy adapters for the training environment."""

from sf3d_jax.errors import require_extra

with require_extra("adapters", __name__):
    import gymnasium  # noqa: F401
