"""One job on several processes: process 0 coordinates and writes, and the workers simulate."""

from sf3d_jax.cluster.process_group import together

__all__ = ["together"]
