"""Domain randomization of the road surface: friction, hills, water and roughness."""

from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, model_validator

from sf3d_jax.core.arrays import (
    fold_in,
    gather_flat,
    interpolate_range,
    sample_categorical,
    sample_uniform,
    to_leading_axis,
)
from sf3d_jax.core.config.base import RANGE_VALIDATORS, Fraction, Settings
from sf3d_jax.learn.road_bank import LEAD_IN_LENGTH, RoadBank
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.patches import rectangle
from sf3d_jax.sim.road.roughness import ROUGHNESS_CLASS_SCALES
from sf3d_jax.sim.road.weather import PAVEMENT_TYPES, Water
from sf3d_jax.tasks.config.condition import RoughnessClass, WaterDepth

PATCH_START_RANGE = (5.0, 150.0)  # m, station
PATCH_LENGTH_RANGE = (30.0, 160.0)  # m
RECTANGLES_PER_PATCH = 4  # on a curve, their sides deviate from the lane edge by up to 0.8 m
PATCH_WIDTH = 20.0  # m

FrictionCoefficient = Annotated[float, Field(ge=0.01, le=10)]
FrictionRange = Annotated[tuple[FrictionCoefficient, FrictionCoefficient], *RANGE_VALIDATORS]


class Surfaces(Settings):
    """The distribution of road surfaces in training.

    `band`, `lane_patch` and `whole_road` are mutually exclusive, and the remaining worlds have a
    friction coefficient of 1. `hills`, `wet` and `rough` are sampled independently.
    """

    band: Fraction = 0.0
    """Fraction of worlds with a low-friction segment across both lanes."""
    lane_patch: Fraction = 0.0
    """Fraction of worlds with a low-friction segment in one lane."""
    whole_road: Fraction = 0.0
    """Fraction of worlds with uniform low friction."""
    patch_mu: FrictionRange = (0.2, 0.7)
    """Log-uniform range of the friction coefficient of bands and lane patches."""
    road_mu: FrictionRange = (0.35, 0.8)
    """Log-uniform range of the friction coefficient of `whole_road` worlds."""
    hills: Fraction = 0.0
    """Fraction of worlds with hills."""
    steepest: float = Field(8.0, ge=0, le=30)
    """Maximum grade of the hills (percent)."""
    wet: Fraction = 0.0
    """Fraction of worlds with a uniform water film, on a random pavement type."""
    film: Annotated[tuple[WaterDepth, WaterDepth], *RANGE_VALIDATORS] = (0.0, 12.0)
    """Range of the water depth (mm)."""
    fixed_speed: bool = False
    """Evaluate wet friction at a fixed reference speed instead of each wheel's speed."""
    rough: Fraction = 0.0
    """Fraction of worlds with road roughness."""
    roughest: RoughnessClass = "d"
    """Highest ISO 8608 roughness class. Classes are sampled uniformly from A to this one."""

    @model_validator(mode="after")
    def _check_fraction_sum(self) -> Self:
        if self.band + self.lane_patch + self.whole_road > 1 + 1e-9:
            raise ValueError(
                f"band ({self.band:g}), lane_patch ({self.lane_patch:g}) and whole_road "
                f"({self.whole_road:g}) must sum to at most 1"
            )
        return self

    def sample_condition(self, roads: RoadBank, road_index: Array, key: Array) -> Condition:
        """Sample one condition per `key` on road `road_index` of `roads`, without shared grids."""
        # Names that end in `_u` are uniform samples in [0, 1).
        kind_u, mu_u, start_u, length_u, side_u, hills_u, grade_u = sample_uniform(key, (7,))
        fractions = [self.band, self.lane_patch, self.whole_road]
        surface_kind = sample_categorical([*fractions, max(1 - sum(fractions), 0.0)], kind_u)
        is_lane_patch, is_uniform, has_patch = (
            surface_kind == 1,
            surface_kind == 2,
            surface_kind < 2,
        )

        rectangle_length = interpolate_range(PATCH_LENGTH_RANGE, length_u) / RECTANGLES_PER_PATCH
        stations = interpolate_range(PATCH_START_RANGE, start_u) + rectangle_length * (
            to_leading_axis(jnp.arange(RECTANGLES_PER_PATCH), rectangle_length) + 0.5
        )
        midpoint = roads.centerlines.sample_point(road_index, stations + LEAD_IN_LENGTH)
        lateral_offset = jnp.where(
            is_lane_patch, jnp.where(side_u < 0.5, -0.5, 0.5) * PATCH_WIDTH, 0.0
        )
        center = midpoint.position + midpoint.tangent.rotate_left() * (
            lateral_offset + midpoint.curvature * rectangle_length**2 / 16
        )
        mu = jnp.where(has_patch, _interpolate_log(self.patch_mu, mu_u), 1.0)
        # Rectangles overlap to close the gaps between them on the outside of a curve.
        overlap = (
            jnp.abs(midpoint.curvature)
            * rectangle_length
            * gather_flat(roads.lane_width, road_index)
            * 2
        )
        patches = rectangle(center, rectangle_length + overlap, PATCH_WIDTH, mu)
        patches = patches.replace(axis=midpoint.tangent)
        max_grade = jnp.where(hills_u < self.hills, (2 * grade_u - 1) * self.steepest / 100, 0.0)
        return Condition.plane().replace(
            heights=None,
            friction=None,
            height_scale=max_grade,
            mu=jnp.where(is_uniform, _interpolate_log(self.road_mu, mu_u), 1.0),
            patches=jax.tree.map(lambda field: jnp.broadcast_to(field, stations.shape), patches),
            **self._sample_overlays(key),
        )

    def sample_global_fields(self, key: Array) -> dict[str, Any]:
        """Sample the geometry-independent `Condition` fields `mu`, `water` and `roughness`."""
        kind_u, mu_u = sample_uniform(key, (2,))
        mu = jnp.where(kind_u < self.whole_road, _interpolate_log(self.road_mu, mu_u), 1.0)
        return {"mu": mu, **self._sample_overlays(key)}

    def _sample_overlays(self, key: Array) -> dict[str, Any]:
        return {
            "water": self._sample_water(fold_in(key, 1)) if self.wet else None,
            "roughness": self._sample_roughness(fold_in(key, 2)) if self.rough else None,
        }

    def _sample_water(self, key: Array) -> Water:
        wet_u, depth_u, pavement_u = sample_uniform(key, (3,))
        dry_water = Water.on(fixed_speed=self.fixed_speed)
        water = jax.tree.map(
            lambda leaf: jnp.broadcast_to(to_leading_axis(leaf, wet_u), (1, *wet_u.shape)),
            dry_water,
        )
        return water.replace(
            surface=jnp.where(
                wet_u < self.wet, sample_categorical([1.0] * len(PAVEMENT_TYPES), pavement_u), 0
            ),
            film=jnp.where(wet_u < self.wet, interpolate_range(self.film, depth_u) / 1000, 0.0),
            fixed_speed=water.fixed_speed[0],
        )

    def _sample_roughness(self, key: Array) -> Array:
        rough_u, class_u = sample_uniform(key, (2,))
        max_scale = ROUGHNESS_CLASS_SCALES[self.roughest]
        scales = [scale for scale in ROUGHNESS_CLASS_SCALES.values() if scale <= max_scale]
        sampled_scale = gather_flat(
            jnp.array(scales), sample_categorical([1.0] * len(scales), class_u)
        )
        return jnp.where(rough_u < self.rough, sampled_scale, 0.0)


def _interpolate_log(bounds: tuple[float, float], fraction: Array) -> Array:
    return bounds[0] * (bounds[1] / bounds[0]) ** fraction
