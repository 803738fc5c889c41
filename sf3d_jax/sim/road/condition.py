"""`Condition`: the road properties in which the rollouts of a counterfactual pair may differ."""

from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.sim.road.grid import Grid
from sf3d_jax.sim.road.patches import FrictionPatch, blend_patch_values, stack_patches
from sf3d_jax.sim.road.raster import TOP_LEVEL, TiledRaster
from sf3d_jax.sim.road.roughness import sample_roughness
from sf3d_jax.sim.road.weather import Water


class Condition(struct.PyTreeNode):
    """Road height and friction. Worlds share the grids and scale them, so terrain is not copied.

    Where roads overlap, a `level` argument selects one of them. A level is a height in m on the
    unscaled `heights`, at or slightly above the selected road. The default selects the highest
    road.
    """

    SHARED: ClassVar = ("heights", "friction", "height_offsets", "water_depths")

    heights: Grid | TiledRaster  # m, shared
    height_scale: Number  # [*batch], multiplies `heights`
    slope: Vec2  # [*batch] m/m, gradient of a plane through the origin, added to the heights
    friction: Grid | TiledRaster  # shared, the base friction coefficient
    mu: Number  # [*batch], multiplies `friction` everywhere
    patches: FrictionPatch  # [patch, *batch], local friction multipliers
    water: Water | None = None  # reduces friction depending on speed
    roughness: Number | None = None  # [*batch], roughness amplitude; 1 is ISO 8608 class A
    raster_index: Array | None = None  # [*batch] int, index into each `TiledRaster`; None means 0
    height_offsets: Grid | TiledRaster | None = None  # m, shared, added on all levels
    water_depths: Grid | TiledRaster | None = None  # m, shared, added to the film of `water`

    @staticmethod
    def plane(
        mu: Number = 1.0,
        grade: Number = 0.0,
        heading: Number = 0.0,
        patches: Sequence[FrictionPatch] = (),
    ) -> Condition:
        """Create an infinite plane. Numeric arguments are scalars or `[*batch]`.

        Args:
            mu: The friction coefficient.
            grade: The slope, in m/m.
            heading: The uphill direction in rad, in the world frame.
            patches: Friction patches. Later patches override earlier ones.
        """
        slope = Vec2.from_angle(heading) * grade
        return Condition(
            Grid.from_constant(0.0), 1.0, slope, Grid.from_constant(1.0), mu, stack_patches(patches)
        )

    def compute_level(self, position: Vec3) -> Array:
        """Return the level of the world-frame `position`, in m."""
        height = position.z - self.slope.dot(position.xy)
        if self.height_offsets is not None:
            height -= self._sample_field(self.height_offsets, position.xy, TOP_LEVEL)[0]
        return height / jnp.where(self.height_scale == 0, 1.0, self.height_scale)

    def sample_height(self, point: Vec2, level: Number = TOP_LEVEL) -> tuple[Array, Vec2]:
        """Return the height in m at `point` on road `level`, and its gradient in m/m."""
        height, gradient = self.sample_smooth_height(point, level)
        if self.roughness is None:
            return height, gradient
        rough_height, rough_gradient = sample_roughness(point)
        return height + rough_height * self.roughness, gradient + rough_gradient * self.roughness

    def sample_smooth_height(self, point: Vec2, level: Number = TOP_LEVEL) -> tuple[Array, Vec2]:
        """Return the result of `sample_height` without the roughness."""
        height, gradient = self._sample_field(self.heights, point, level)
        height = height * self.height_scale + self.slope.dot(point)
        gradient = gradient * self.height_scale + self.slope
        if self.height_offsets is not None:
            offset, offset_gradient = self._sample_field(self.height_offsets, point, level)
            height, gradient = height + offset, gradient + offset_gradient
        return height, Vec2(
            *(jnp.broadcast_to(field, height.shape) for field in (gradient.x, gradient.y))
        )

    def sample_friction(
        self,
        point: Vec2,
        displacement: Vec2 | None = None,
        speed: Number = 0.0,
        level: Number = TOP_LEVEL,
    ) -> Array:
        """Sample the friction coefficient.

        Args:
            point: The world-frame position, in m.
            displacement: A segment centered on `point` over which patches are averaged, in m.
            speed: The ground speed in m/s, which affects only wet friction.
            level: The road level, in m.

        Returns:
            The coefficient, with the shape of `point`.
        """
        displacement = point * 0.0 if displacement is None else displacement
        base_mu, _ = self._sample_field(self.friction, point, level)
        road_mu = base_mu * self.mu
        factor = blend_patch_values(self.patches, self.patches.mu, 1.0, point, displacement)
        dry_mu = road_mu * factor
        water = self.sample_water(point, level)
        if water is None:
            return dry_mu
        return dry_mu * water.compute_friction_factor(point, displacement, speed)

    def sample_water(self, point: Vec2, level: Number = TOP_LEVEL) -> Water | None:
        """Return `water` with the local film depth at `point`, or None if there is no water."""
        if self.water is None or self.water_depths is None:
            return self.water
        depth, _ = self._sample_field(self.water_depths, point, level)
        return self.water.replace(film=self.water.film + depth)

    def _sample_field(
        self, field: Grid | TiledRaster, point: Vec2, level: Number
    ) -> tuple[Array, Vec2]:
        if isinstance(field, Grid):
            return field.sample_value(point)
        return field.sample_value(
            point, 0 if self.raster_index is None else self.raster_index, level
        )
