"""Conversion of a `ConditionConfig` to a road condition of the lane-closure task."""

from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.patches import FrictionPatch
from sf3d_jax.tasks.conditions import add_surface, build_centered_patch
from sf3d_jax.tasks.config.condition import (
    BandPatchConfig,
    ConditionConfig,
    DiscPatchConfig,
    PatchConfig,
    RectanglePatchConfig,
)
from sf3d_jax.tasks.lane_closure.builder import LaneClosure


def build_closure_condition(config: ConditionConfig, closure: LaneClosure) -> Condition:
    """Return the road condition that `config` describes on the road of `closure`."""
    road = closure.road
    patch_configs = config.patches
    friction_patches = [
        patch
        for patch_config in patch_configs
        if patch_config.mu is not None
        for patch in _build_patches(patch_config, closure, patch_config.mu)
    ]
    if config.water:
        station_range = {"start": road.treatment_start, "end": road.treatment_end}
        wet_band = BandPatchConfig(
            shape="band", lane="closing", water=config.water, **station_range
        )
        patch_configs = (wet_band, *patch_configs)
    water_patches = [
        (patch, patch_config.water / 1000)
        for patch_config in patch_configs
        if patch_config.water is not None
        for patch in _build_patches(patch_config, closure)
    ]
    condition = closure.condition(config.mu, config.grade / 100, friction_patches)
    return add_surface(condition, config, config.film_depth, water_patches)


def _build_patches(
    config: PatchConfig, closure: LaneClosure, mu: float = 1.0
) -> list[FrictionPatch]:
    if isinstance(config, BandPatchConfig):
        width = closure.road.lane_width
        right_offset = 0.0 if config.lane == "open" else -width
        left_offset = 0.0 if config.lane == "closing" else width
        return closure.build_strip_patches(config.start, config.end, right_offset, left_offset, mu)
    if not isinstance(config, RectanglePatchConfig | DiscPatchConfig):
        raise InputError(
            "patches: lane and route shapes require a scene; use a band on the lane closure"
        )
    world_pose = [config.x, config.y], 0.0
    point, heading = (
        world_pose
        if config.station is None
        else closure.road.compute_pose(config.station, config.offset)
    )
    return [build_centered_patch(config, point, float(heading), mu)]
