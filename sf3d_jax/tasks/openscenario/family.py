"""The `ScenarioFamily` that an OpenSCENARIO file defines."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sf3d_jax.core.config.base import MAX_DURATION
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Lane
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.weather import Water
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.config.vehicle import resolve_single_vehicle
from sf3d_jax.tasks.maps.builder import build_reference_condition
from sf3d_jax.tasks.openscenario.compiler import (
    DEFAULT_HEADWAY,
    CompiledVariant,
    VariantCompiler,
    compute_run_duration,
)
from sf3d_jax.tasks.openscenario.variants import VariantSpace
from sf3d_jax.tasks.scenarios.common_parameters import DRIVER_PARAMETERS, ROAD_PARAMETERS
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues

# Variants are cached because the scene, the condition and the reference run each require them.
VARIANT_CACHE_SIZE = 2**16


class OpenScenarioFamily:
    """A family with the file's parameters, the road parameters, `headway` and `others`.

    A positive `grade` is uphill along the ego's initial heading.
    """

    is_traceable = False
    tags = ("openscenario",)

    def __init__(self, path: Path, vehicle: Vehicle = Vehicle()) -> None:
        self._compiler = compiler = VariantCompiler(VariantSpace(path))
        self.name = path.stem
        self.version = compiler.digest
        self.map = ", ".join(sorted(road_map.source.name for road_map in compiler.maps))
        self.notes = list(compiler.notes)
        if ignored_features := compiler.ignored_features:
            self.notes.insert(0, f"Ignored in the file: {', '.join(ignored_features)}.")
        ego_properties = compiler.ego_properties
        self.vehicle = (
            resolve_single_vehicle(ego_properties.vehicle) if vehicle == Vehicle() else vehicle
        )
        self.duration = compute_run_duration(compiler.sampled_variants)
        file_space = compiler.variants.space
        headway = DRIVER_PARAMETERS["headway"].with_distribution(
            ego_properties.headway or DEFAULT_HEADWAY
        )
        driver_parameters = {"headway": headway, "others": DRIVER_PARAMETERS["others"]}
        parameters = {**file_space.parameters, **ROAD_PARAMETERS, **driver_parameters}
        self.space = ParameterSpace(parameters, file_space.constraints)
        self._compile_cached = lru_cache(VARIANT_CACHE_SIZE)(
            lambda items: compiler.compile_variant(dict(items))
        )
        # Keyed by the map count, because compiling a variant can append a map.
        self._get_reference_condition = lru_cache(1)(
            lambda map_count: build_reference_condition(compiler.maps)
        )

    def compute_durations(self, values: ParameterValues) -> np.ndarray:
        """Return each scenario's required duration (s); `duration` covers only sampled variants."""
        variants = self._compile_variants(values)
        stop_times = [variant.duration for variant in variants if variant.has_fixed_stop_time]
        if (max_stop_time := max(stop_times, default=0)) > MAX_DURATION:
            raise InputError(
                f"{self.name}: a scenario stops at {max_stop_time:,.0f} s, and {MAX_DURATION:,} s "
                "is the limit; narrow a parameter range or set duration"
            )
        return np.array([compute_run_duration([variant]) for variant in variants])

    def build_scene(self, values: ParameterValues, seeds: Any) -> Scene:
        headway = np.asarray(values["headway"])
        on_tires = np.asarray(values["others"]) == 1
        variants = self._compile_variants(values)
        return self._compiler.build_scene(variants, seeds, self.vehicle, headway, on_tires)

    def build_condition(self, values: ParameterValues) -> Condition:
        variants = self._compile_variants(values)
        heading = np.array([variant.ego_heading for variant in variants])
        grade = values["grade"] / 100
        condition = self._get_reference_condition(len(self._compiler.maps)).replace(
            mu=values["friction"],
            slope=Vec2(grade * np.cos(heading), grade * np.sin(heading)),
            raster_index=np.array([variant.map_index for variant in variants]),
            water=Water.on(film=values["water"] / 1000),
        )
        return self._compiler.apply_file_surface(condition, variants)

    def build_lanes(self, values: ParameterValues) -> tuple[Lane, ...]:
        return self._compiler.maps[self._compile_variants(values)[0].map_index].source.lanes

    def _compile_variants(self, values: ParameterValues) -> list[CompiledVariant]:
        flat_values = {name: np.ravel(column) for name, column in values.items()}
        assignments = self._compiler.variants.to_assignments(flat_values)
        return [self._compile_cached(tuple(assignment.items())) for assignment in assignments]
