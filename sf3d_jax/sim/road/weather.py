"""Friction on a wet road: the modified average lumped LuGre model of Zhao, Zhao and Cai (2024).

The constants are those of SceneFactory's corrected release, and the bristle state is steady.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, gather_flat, materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.patches import FrictionPatch, blend_patch_values, stack_patches

# Asphalt concrete, stone mastic asphalt and open-graded friction course.
PAVEMENT_TYPES = ("ac", "sma", "ogfc")
TEXTURE_GAINS = (1.0, 1.09, 1.21)  # theta, of each surface
TEXTURE_DEPTHS = (0.65e-3, 0.8e-3, 1.08e-3)  # m, epsilon

REFERENCE_SLIP_RATIO = 0.15  # at which a road's friction coefficient is defined
REFERENCE_SPEED = 13.89  # m/s, at which SceneFactory evaluates one coefficient per world
BRISTLE_STIFFNESS = 310.78  # 1/m
SLIDING_MU, STATIC_MU, STRIBECK_EXPONENT = 0.46, 1.51, 0.9
WATER_DENSITY, WATER_VISCOSITY = 1050.0, 1.005e-3  # kg/m³ and Pa s, of water on a road
MIN_FILM_THICKNESS = 8e-6  # m, at which the rubber contacts the road
SQUEEZE_FILM_COEFFICIENT = 4.05  # A in the source model


class WetTireParameters(struct.PyTreeNode):
    """Tire parameters of the wet friction model. The defaults are the source model's car tire."""

    load: Number = 3469.0  # N
    pressure: Number = 200_000.0  # Pa
    width: Number = 0.205  # m
    patch_length: Number = 0.164  # m
    radius: Number = 0.316  # m
    tread_radius: Number = 0.103  # m


def wet_friction(
    depth: Number,
    speed: Number,
    texture_gain: Number = TEXTURE_GAINS[0],
    texture_depth: Number = TEXTURE_DEPTHS[0],
    slip_ratio: Number = REFERENCE_SLIP_RATIO,
    tire: WetTireParameters = WetTireParameters(),
) -> Array:
    """Compute the friction coefficient of a wet road.

    Args:
        depth: The water depth, in m.
        speed: The ground speed, in m/s.
        texture_gain: The pavement's texture coefficient theta. The default is asphalt concrete.
        texture_depth: The pavement's texture depth epsilon, in m.
        slip_ratio: The longitudinal slip ratio.
        tire: The tire's load, pressure and geometry.

    Returns:
        The coefficient, with the broadcast shape of the arguments. It is 0 in full hydroplaning.
    """
    speed = jnp.maximum(speed, 1e-3)  # the Stribeck curve has no derivative at rest
    stribeck_speed = 4.8916 * jnp.exp(3.01 - 7910.0 * depth) + 3.4
    decay = jnp.exp(-jnp.exp(STRIBECK_EXPONENT * jnp.log(slip_ratio * speed / stribeck_speed)))
    stribeck_mu = SLIDING_MU + (STATIC_MU - SLIDING_MU) * decay

    def compute_squeeze_term(film: Number) -> Number:
        return 1 / (film * (film + 2 * texture_depth))

    film = jnp.maximum(0.01 * depth, MIN_FILM_THICKNESS)
    viscous_factor = (
        12 * WATER_VISCOSITY * tire.tread_radius**2 / (math.pi * tire.pressure * tire.patch_length)
    )
    gain = speed * viscous_factor / SQUEEZE_FILM_COEFFICIENT
    contact_ratio = 1 - gain * (
        compute_squeeze_term(MIN_FILM_THICKNESS) - compute_squeeze_term(film)
    )

    half_angle, depth_ratio = tire.patch_length / (2 * tire.radius), depth / tire.radius
    squared_wedge = half_angle**2 - depth_ratio**2 + 2 * depth_ratio * jnp.sqrt(1 - half_angle**2)
    wedge = jnp.sqrt(squared_wedge) - half_angle
    lift_ratio = WATER_DENSITY * tire.width * tire.radius * speed**2 / (3 * tire.load) * wedge

    support_ratio = jnp.maximum(
        texture_gain * jnp.maximum(contact_ratio, 0.0) - jnp.minimum(lift_ratio, 1.0), 0.0
    )
    bristle_term = BRISTLE_STIFFNESS * slip_ratio
    return (
        support_ratio
        * bristle_term
        / (bristle_term / stribeck_mu + 7 / (6 * tire.patch_length) * (1 + slip_ratio))
    )


def compute_rain_film_depth(rain_rate: float, drainage: float = 1.0) -> float:
    """Return SceneFactory's water film depth in m for `rain_rate` in mm/h."""
    return min(0.05 * rain_rate * drainage, 3.0) / 1000


class Water(struct.PyTreeNode):
    """A water film on the entire road, overridden by an ordered stack of water patches, `pools`."""

    surface: Array  # [*batch] int, index into PAVEMENT_TYPES
    film: Number  # [*batch] m
    pools: FrictionPatch  # [patch, *batch]; only the geometry is used
    depths: Array  # [patch, *batch] m
    fixed_speed: Array  # [*batch] bool, evaluate friction at REFERENCE_SPEED for all wheels

    @staticmethod
    def on(
        surface: str = "ac",
        film: Number = 0.0,
        pools: Sequence[tuple[FrictionPatch, Number]] = (),
        fixed_speed: bool = False,
    ) -> Water:
        """Create the water on a pavement. The defaults give a dry road.

        Args:
            surface: The pavement type: "ac", "sma" or "ogfc".
            film: The water depth outside `pools`, in m.
            pools: Pairs of a patch and a depth in m. Later pairs override earlier ones.
            fixed_speed: Whether to evaluate friction at 13.89 m/s regardless of the actual speed.

        Raises:
            InputError: If `surface` is unknown.
        """
        if surface not in PAVEMENT_TYPES:
            raise InputError(
                f"surface: expected one of {', '.join(PAVEMENT_TYPES)}, got {surface!r}"
            )
        # Storing the depth in `mu` pads and broadcasts it together with the geometry.
        water_patches = stack_patches(
            [outline.replace(mu=jnp.asarray(depth)) for outline, depth in pools]
        )
        outlines = water_patches.replace(mu=jnp.ones_like(water_patches.mu))
        index = jnp.asarray(PAVEMENT_TYPES.index(surface))
        return Water(index, film, outlines, water_patches.mu, jnp.asarray(fixed_speed))

    def sample_depth(self, point: Vec2, displacement: Vec2) -> Array:
        """Return the mean water depth in m over the segment `displacement` centered on `point`."""
        return blend_patch_values(self.pools, self.depths, self.film, point, displacement)

    def compute_friction_factor(self, point: Vec2, displacement: Vec2, speed: Number) -> Array:
        """Return the wet-to-dry friction ratio at ground `speed` (m/s). See `sample_depth`."""
        depth = materialize_arrays(self.sample_depth(point, displacement))
        speed = jnp.where(self.fixed_speed, REFERENCE_SPEED, speed)
        texture_gain, texture_depth = [
            gather_flat(jnp.array(table), self.surface) for table in (TEXTURE_GAINS, TEXTURE_DEPTHS)
        ]
        wet_mu, dry_mu = (
            wet_friction(water_depth, speed, texture_gain, texture_depth)
            for water_depth in (depth, 0.0)
        )
        return jnp.where(depth > 0, jnp.minimum(wet_mu / dry_mu, 1.0), 1.0)
