"""Construction of seed-independent road conditions, and their selection for each world."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.hashing import compute_tree_digest
from sf3d_jax.errors import InputError
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.patches import MIN_PATCH_SLOTS, FrictionPatch, disc, rectangle
from sf3d_jax.sim.road.raster import MapRaster, pack_rasters
from sf3d_jax.sim.road.weather import Water
from sf3d_jax.tasks.columns import IndexArray
from sf3d_jax.tasks.config.condition import (
    ConditionConfig,
    DiscPatchConfig,
    PatchConfig,
    RectanglePatchConfig,
)


class ConditionTable:
    """The result of `build_condition` for each of `configs`, with the config's `heights` added."""

    def __init__(
        self,
        configs: Mapping[str, ConditionConfig],
        build_condition: Callable[[ConditionConfig], Condition],
    ) -> None:
        conditions = list(map(build_condition, configs.values()))
        self.digests = list(map(compute_tree_digest, conditions))
        self._shared_fields = {name: getattr(conditions[0], name) for name in Condition.SHARED}
        grids = [config.heights for config in configs.values()]
        if any(grids) and any(
            condition.height_offsets is not None and not grid
            for condition, grid in zip(conditions, grids, strict=True)
        ):
            raise InputError(
                "heights: would replace the `height_offsets` of build_condition; omit `heights`"
            )
        for name, shared_value in self._shared_fields.items():
            values = (getattr(condition, name) for condition in conditions)
            if not (name == "height_offsets" and any(grids)) and any(
                compute_tree_digest(value) != compute_tree_digest(shared_value)
                for value in values
                if value is not shared_value
            ):
                raise InputError(
                    f"build_condition: `{name}` must be the same in all conditions; "
                    "vary `mu`, `height_scale`, `slope` or `patches`"
                )
        table = _stack_conditions(conditions)
        if any(grids):
            rasters = [grid.raster if grid else MapRaster.from_constant(0.0) for grid in grids]
            self._shared_fields["height_offsets"] = pack_rasters(rasters)
            table = table.replace(raster_index=np.arange(len(rasters)))
        self._table = jax.device_put(table)
        self._select_worlds = CachedJit(_select_worlds)

    def select_worlds(self, indices: IndexArray) -> Condition:
        """Return a batch that has the condition `indices[i]` in world `i`."""
        return self._select_worlds(self._table, indices).replace(**self._shared_fields)


def find_ignored_keys(
    config: ConditionConfig, build_condition: Callable[[ConditionConfig], Condition]
) -> list[str]:
    """Return the non-default keys of `config` that do not change `build_condition(config)`.

    Only `mu`, `grade`, `water`, `film`, `rain`, `rough` and `patches` are checked.
    """
    default = ConditionConfig()
    digest = compute_tree_digest(build_condition(config))
    baselines = {
        key: config.model_copy(update={key: getattr(default, key)})
        for key in ("mu", "grade", "water", "film", "rain", "rough", "patches")
        if getattr(config, key) != getattr(default, key)
    }
    return [
        key
        for key, baseline in baselines.items()
        if compute_tree_digest(build_condition(baseline)) == digest
    ]


def build_plane_condition(config: ConditionConfig) -> Condition:
    """Return a plane that rises along x, with the friction, water and patches of `config`."""
    patches = [_build_patch(patch, patch.mu) for patch in config.patches if patch.mu is not None]
    water_patches = [
        (_build_patch(patch), patch.water / 1000)
        for patch in config.patches
        if patch.water is not None
    ]
    film_depth = config.water / 1000 or config.film_depth
    plane = Condition.plane(config.mu, config.grade / 100, patches=patches)
    return add_surface(plane, config, film_depth, water_patches)


def add_surface(
    condition: Condition,
    config: ConditionConfig,
    film_depth: float,
    water_patches: list[tuple[FrictionPatch, float]],
) -> Condition:
    """Return `condition` with the roughness and height grid of `config`, and with water.

    `film_depth` and the depths of `water_patches` are in m, and apply only if `config.is_wet`.
    """
    water = Water.on(config.surface, film_depth, water_patches, config.fixed_speed)
    return condition.replace(
        water=water if config.is_wet else None,
        roughness=config.roughness,
        height_offsets=config.heights and pack_rasters([config.heights.raster]),
    )


def build_centered_patch(
    patch_config: RectanglePatchConfig | DiscPatchConfig, center: Any, heading: float, mu: float
) -> FrictionPatch:
    """Return the patch of `patch_config` at `center`, on a road with `heading` (rad)."""
    center = Vec2(*jnp.asarray(center))
    if isinstance(patch_config, DiscPatchConfig):
        return disc(center, patch_config.radius, mu)
    return rectangle(
        center, patch_config.length, patch_config.width, mu, heading + patch_config.angle
    )


def _build_patch(patch_config: PatchConfig, mu: float = 1.0) -> FrictionPatch:
    if (
        not isinstance(patch_config, RectanglePatchConfig | DiscPatchConfig)
        or patch_config.station is not None
    ):
        raise InputError(
            "patches: this task accepts only a rectangle or disc with x and y, "
            f"got {patch_config.model_dump(include={'shape', 'station'})}"
        )
    return build_centered_patch(patch_config, [patch_config.x, patch_config.y], 0.0, mu)


def _select_worlds(table: Condition, indices: Array) -> Condition:
    return jax.tree.map(lambda leaf: leaf[..., indices], table)


def _stack_conditions(conditions: Sequence[Condition]) -> Condition:
    """Stack the per-world fields of `conditions` along a new last axis.

    If only some conditions have `water` or `roughness`, the others get a neutral value. Patch
    arrays are padded with zeros, which describe patches of zero area.
    """
    rows = [condition.replace(**dict.fromkeys(Condition.SHARED)) for condition in conditions]
    if any(row.water for row in rows):
        rows = [row.replace(water=row.water or Water.on()) for row in rows]
    if any(row.roughness is not None for row in rows):
        rows = [row.replace(roughness=row.roughness or 0.0) for row in rows]

    def stack_leaves(*leaves: Any) -> np.ndarray:
        if np.ndim(leaves[0]):
            slot_count = max(MIN_PATCH_SLOTS, *map(len, leaves))
            leaves = tuple(np.pad(leaf, (0, slot_count - len(leaf))) for leaf in leaves)
        return np.stack(leaves, axis=-1)

    return jax.tree.map(stack_leaves, *rows)
