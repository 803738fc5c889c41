"""Tire models: force as a function of slip and load."""

from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2

MIN_SLIP_SPEED = 2.0  # m/s, lower bound of the slip denominator; a slower tire acts as a damper
MIN_FRICTION_FACTOR = 0.2  # lower bound of the load sensitivity factor
# normalized slip at which the force has rotated halfway toward opposing the sliding velocity
SLIDING_TRANSITION_SLIP = 5.0


class ContactPatch(struct.PyTreeNode):
    """The inputs of a tire model. Fields are `[wheel, vehicle, *batch]`."""

    velocity: Vec2  # m/s relative to the ground, wheel frame (x forward, y left)
    tread_speed: Array  # m/s, spin times radius
    load: Array  # N
    nominal_load: Number  # N, the vehicle's mean wheel load at rest
    mu: Array  # the surface's friction coefficient


class Tire(Protocol):
    """A tire model, as a pytree. The wheel integrates `respond` implicitly, limited by `grip`."""

    @property
    def slip_stiffness(self) -> Number:
        """The longitudinal stiffness in N per unit slip ratio, at zero slip and nominal load."""

    @property
    def cornering_stiffness(self) -> Number:
        """The cornering stiffness in N/rad, at zero slip and nominal load."""

    @property
    def mu(self) -> Number:
        """The peak force divided by the nominal load, on a road with friction coefficient 1."""

    def grip(self, load: Array, nominal_load: Number, mu: Array) -> Array:
        """Return the friction limit: the maximum force magnitude, in N.

        Args:
            load: The normal load in N, `[wheel, vehicle, *batch]`.
            nominal_load: The vehicle's mean static wheel load, in N.
            mu: The road's friction coefficient.
        """

    def respond(self, footprint: ContactPatch) -> tuple[Array, Array]:
        """Compute the tire's force response.

        Args:
            footprint: The state of each contact patch, `[wheel, vehicle, *batch]`.

        Returns:
            The longitudinal force per unit slip speed in N s/m, and the lateral force in N. The
            former is the secant slope at the current slip, so it remains positive beyond the peak.
        """


class LinearTire(struct.PyTreeNode):
    """A tire that is linear in slip up to the friction circle.

    It has no force peak, relaxation length or load sensitivity.
    """

    slip_stiffness: Number = 70_000.0
    """Longitudinal stiffness, in N per unit slip ratio."""
    cornering_stiffness: Number = 55_000.0
    """Cornering stiffness, in N/rad."""
    mu: Number = 1.05
    """Multiplier of the road's friction coefficient."""

    def grip(self, load: Array, nominal_load: Number, mu: Array) -> Array:
        """Return the friction limit in N, proportional to `load`. See `Tire.grip`."""
        return self.mu * mu * load

    def respond(self, footprint: ContactPatch) -> tuple[Array, Array]:
        """Return the linear force response. See `Tire.respond`."""
        inverse_speed = compute_inverse_slip_speed(footprint.velocity)
        angle = jnp.arctan(footprint.velocity.y * inverse_speed)
        return self.slip_stiffness * inverse_speed, -self.cornering_stiffness * angle


class MagicTire(struct.PyTreeNode):
    """Pacejka's Magic Formula on normalized combined slip, with a peak and load sensitivity.

    Both directions use the same curve. Lower friction reduces the peak force but not the initial
    slope. Relaxation, camber and aligning torque are not modeled.
    """

    slip_stiffness: Number = LinearTire.slip_stiffness
    """Longitudinal stiffness at nominal load, in N per unit slip ratio."""
    cornering_stiffness: Number = LinearTire.cornering_stiffness
    """Cornering stiffness at nominal load, in N/rad."""
    mu: Number = LinearTire.mu
    """Multiplier of the road's friction coefficient."""
    shape: Number = 1.5
    """Shape factor C. The sliding force is sin(C pi / 2) times the peak force."""
    curvature: Number = 0.0
    """Curvature factor E. A larger value moves the peak to a larger slip."""
    load_sensitivity: Number = 0.1
    """Fractional loss of friction at twice the nominal load."""
    stiffness_saturation: Number = 0.25
    """Stiffness peaks at a load of `nominal_load / sqrt(stiffness_saturation)`."""

    def grip(self, load: Array, nominal_load: Number, mu: Array) -> Array:
        """Return the load-sensitive friction limit in N. See `Tire.grip`."""
        return self._compute_friction(load / nominal_load, mu) * load

    def respond(self, footprint: ContactPatch) -> tuple[Array, Array]:
        """Return the Magic Formula force response. See `Tire.respond`."""
        velocity = footprint.velocity
        relative_load = footprint.load / footprint.nominal_load
        inverse_speed = compute_inverse_slip_speed(velocity)
        saturation = self.stiffness_saturation
        stiffness_factor = (1 + saturation) / (1 + saturation * relative_load**2)
        # An airborne wheel has zero load, so the load is canceled from the slip normalization.
        friction = jnp.maximum(self._compute_friction(relative_load, footprint.mu), 1e-4)
        scale = materialize_arrays(
            inverse_speed * stiffness_factor / (friction * footprint.nominal_load)
        )
        slip_x = (footprint.tread_speed - velocity.x) * (self.slip_stiffness * scale)
        scaled_vy = velocity.y * scale
        slip_squared = materialize_arrays(
            slip_x**2 + (self.cornering_stiffness * scaled_vy) ** 2 + 1e-8
        )

        x = jnp.sqrt(slip_squared) / self.shape
        curved_slip = x - self.curvature * (x - jnp.arctan(x))
        angle = materialize_arrays(jnp.arctan(materialize_arrays(curved_slip)))
        peak_fraction = materialize_arrays(jnp.sin(self.shape * angle))
        sliding_weight = slip_squared / (slip_squared + SLIDING_TRANSITION_SLIP**2)
        stiffness_difference = self.slip_stiffness - self.cornering_stiffness
        lateral_stiffness = self.cornering_stiffness + stiffness_difference * sliding_weight
        secant = peak_fraction * jax.lax.rsqrt(
            slip_x**2 + (lateral_stiffness * scaled_vy) ** 2 + 1e-8
        )
        force_per_slip = materialize_arrays(
            secant * stiffness_factor * relative_load * inverse_speed
        )
        return (
            force_per_slip * self.slip_stiffness,
            -force_per_slip * lateral_stiffness * velocity.y,
        )

    def _compute_friction(self, relative_load: Array, mu: Array) -> Array:
        load_factor = 1 - self.load_sensitivity * (relative_load - 1)
        return self.mu * mu * jnp.maximum(load_factor, MIN_FRICTION_FACTOR)


def compute_inverse_slip_speed(velocity: Vec2) -> Array:
    return 1 / jnp.maximum(jnp.abs(velocity.x), MIN_SLIP_SPEED)


def clip_to_friction_circle(force: Vec2, max_force: Array) -> Vec2:
    """Scale `force` so that its norm is at most `max_force` (N), preserving its direction."""
    norm_squared = force.dot(force)
    is_saturated = norm_squared > max_force**2 + 1e-12
    # sqrt has no derivative at 0, so unsaturated wheels get a dummy input of 1.
    scale = max_force * jax.lax.rsqrt(jnp.where(is_saturated, norm_squared, 1.0))
    return force * jnp.where(is_saturated, scale, jnp.sign(max_force))
