"""Friction patches: discs and rotated rectangles. Later patches override earlier ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import (
    Number,
    abs_zero_subgradient,
    attach_surrogate_gradient,
    materialize_arrays,
    tree_where,
)
from sf3d_jax.core.geometry.vectors import Vec2

MIN_EDGE_WIDTH = 1e-3  # m
# m, for gradients only. A wheel that oscillates across a sharper edge overflows the gradient.
MIN_GRADIENT_EDGE_WIDTH = 0.05
MIN_PATCH_SLOTS = 2  # in evaluations: XLA inlines a one-iteration loop, which changes rounding


class FrictionPatch(struct.PyTreeNode):
    """One patch, with fields `[*batch]`, or an ordered stack with fields `[patch, *batch]`."""

    center: Vec2  # m, world frame
    axis: Vec2  # unit, world frame, along the length
    half_size: Vec2  # m, half-length and half-width; a disc's radius is `half_size.x`
    is_disc: Array  # bool
    mu: Array  # multiplies the road's base friction
    edge: Array  # m, the width over which friction blends across the border

    def compute_coverage(self, point: Vec2, displacement: Vec2) -> Array:
        """Return the fraction of the segment `displacement`, centered on `point`, on the patch."""
        local_point = (point - self.center).seen_from(self.axis)
        displacement = displacement.seen_from(self.axis)

        def compute_overlap(offset: Array, half_size: Array, displacement: Array) -> Array:
            def compute_fraction(min_width: float) -> Array:
                width = jnp.maximum(
                    abs_zero_subgradient(displacement), jnp.maximum(self.edge, min_width)
                )
                overlap_length = jnp.minimum(
                    half_size - abs_zero_subgradient(offset) + width / 2, 2 * half_size
                )
                return jnp.clip(overlap_length / width, 0.0, 1.0)

            return attach_surrogate_gradient(
                compute_fraction(MIN_GRADIENT_EDGE_WIDTH), compute_fraction(MIN_EDGE_WIDTH)
            )

        outward_normal = tree_where(self.is_disc, local_point.normalize(), Vec2.from_angle(0.0))
        coverage = compute_overlap(
            local_point.dot(outward_normal), self.half_size.x, displacement.dot(outward_normal)
        )
        coverage_y = compute_overlap(local_point.y, self.half_size.y, displacement.y)
        return jnp.where(self.is_disc, coverage, coverage * coverage_y)


def rectangle(
    centre: Vec2,
    length: Number,
    width: Number,
    mu: Number,
    heading: Number = 0.0,
    edge: Number = 0.0,
) -> FrictionPatch:
    """Create a rectangular friction patch. Arguments are scalars or `[*batch]`.

    Args:
        centre: The world-frame center, in m.
        length: The extent along `heading`, in m.
        width: The extent perpendicular to `heading`, in m.
        mu: The multiplier of the road's friction coefficient.
        heading: The world-frame orientation, in rad.
        edge: The width of the friction transition at the boundary, in m.

    Returns:
        The patch, for use in a `Condition`.
    """
    half_size = Vec2(jnp.asarray(length / 2), jnp.asarray(width / 2))
    axis = Vec2.from_angle(heading)
    is_disc = jnp.array(False)
    return FrictionPatch(centre, axis, half_size, is_disc, jnp.asarray(mu), jnp.asarray(edge))


def disc(centre: Vec2, radius: Number, mu: Number, edge: Number = 0.0) -> FrictionPatch:
    """Create a circular friction patch. Arguments are scalars or `[*batch]`.

    Args:
        centre: The world-frame center, in m.
        radius: The radius, in m.
        mu: The multiplier of the road's friction coefficient.
        edge: The width of the friction transition at the boundary, in m.

    Returns:
        The patch, for use in a `Condition`.
    """
    return rectangle(centre, 2 * radius, 2 * radius, mu, edge=edge).replace(is_disc=jnp.array(True))


def stack_patches(patches: Sequence[FrictionPatch], slot_count: int = 0) -> FrictionPatch:
    """Stack `patches` in order, padded to `slot_count` with zero-area patches."""
    empty_patch = rectangle(Vec2(jnp.zeros(()), jnp.zeros(())), 0.0, 0.0, 1.0)
    padded_patches = [*patches, *[empty_patch] * (max(slot_count, 1) - len(patches))]
    return jax.tree.map(lambda *fields: jnp.stack(jnp.broadcast_arrays(*fields)), *padded_patches)


def blend_patch_values(
    patches: FrictionPatch, values: Array, background: Number, point: Vec2, displacement: Vec2
) -> Array:
    """Average `values` over the segment `displacement` around `point`, clamped at 0."""

    def blend_layer(
        carry: tuple[Array, Array], layer: tuple[FrictionPatch, Array]
    ) -> tuple[tuple[Array, Array], None]:
        # In reverse order, each patch covers the remainder, so adjacent patches have no gap.
        (mean, remainder), (patch, value) = carry, layer
        coverage = patch.compute_coverage(point, displacement)
        fraction = materialize_arrays(jnp.where(coverage < remainder, coverage, remainder))
        return (mean + fraction * (value - background), remainder - fraction), None

    ones = jnp.ones_like(point.x)
    (mean, _), _ = jax.lax.scan(
        blend_layer, (ones * background, ones), (patches, values), reverse=True
    )
    return jnp.where(mean < 0, 0.0, mean)
