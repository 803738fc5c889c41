"""Anti-lock braking and traction control."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.sim.physics.tire import Tire


class SlipControl(struct.PyTreeNode):
    """An ideal slip controller that reduces torque to hold the wheel slip near the tire's peak.

    It uses the true ground speed and friction, and acts at each substep without latency.
    """

    active: Number = 1.0
    """1 enables and 0 disables the controller, so that both can occur in one world."""
    reach: Number = 2.6
    """Target slip ratio, as a multiple of the nominal friction limit divided by slip stiffness."""
    least_slip: Number = 0.002
    """Lower bound of the target slip ratio."""

    def compute_target_slip(self, tire: Tire, nominal_load: Number, mu: Array) -> Array:
        """Return the target slip ratio of `tire` at `nominal_load` (N) and road friction `mu`."""
        max_force = tire.grip(jnp.asarray(nominal_load), nominal_load, mu)
        return jnp.maximum(self.reach * max_force / tire.slip_stiffness, self.least_slip)

    def limit_momentum(self, applied: Array, released: Array, target: Array) -> Array:
        """Clamp the `target` angular momentum between its full-torque and zero-torque values.

        Args:
            applied: The wheel's next angular momentum under the full torque, in N m s.
            released: The same without the torque.
            target: The angular momentum at the target slip.

        Returns:
            The clamped momentum, or `applied` where the controller is inactive.
        """
        min_momentum, max_momentum = jnp.minimum(applied, released), jnp.maximum(applied, released)
        clamped_momentum = jnp.where(
            target < min_momentum,
            min_momentum,
            jnp.where(target > max_momentum, max_momentum, target),
        )
        return jnp.where(self.active > 0, clamped_momentum, applied)
