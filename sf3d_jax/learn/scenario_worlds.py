"""Training worlds from scenarios: samples of a template, and failures found by a search."""

from itertools import pairwise
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from flax import struct
from jax import Array
from pydantic import BeforeValidator, Field

from sf3d_jax.control.idm import IDM
from sf3d_jax.core.arrays import fold_in, gather_flat, sample_uniform
from sf3d_jax.core.config.base import Fraction, Settings, expand_path, to_string_list
from sf3d_jax.core.geometry.neighbors import get_vehicle_indices
from sf3d_jax.errors import InputError
from sf3d_jax.learn.environment import AGENT_DRIVER, TRAFFIC_DRIVER, World
from sf3d_jax.learn.scene_pool import PathString
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.tasks.scenarios.extensions import AdversaryExtension, extend_family
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues
from sf3d_jax.tasks.scenarios.registry import resolve_family
from sf3d_jax.tasks.scenarios.task import ScenarioTask
from sf3d_jax.tasks.scenarios.template import ScenarioFamily

FOUND_SCENARIOS_FILENAME = "scenarios.parquet"  # in an adversary's output directory
MAX_FOUND_SCENARIO_COUNT = 1_000_000


class ScenarioTrainingConfig(Settings):
    """The scenarios on which the ego vehicle is trained."""

    template: PathString = "encounter"
    """Name of a scenario template. Loading a custom template executes its code."""
    parameters: dict[str, Any] = Field({}, max_length=1000)
    """Overrides of the template's parameter values or distributions."""
    constraints: Annotated[tuple[str, ...], BeforeValidator(to_string_list)] = ()
    """Expressions that the sampled parameters must satisfy."""
    count: int = Field(20_000, ge=1, le=1_000_000)
    """Number of scenarios sampled from the template."""
    found: Annotated[tuple[PathString, ...], BeforeValidator(to_string_list)] = ()
    """Output directories of adversary or search runs, or their Parquet files."""
    share: Fraction = 0.5
    """Fraction of the episodes sampled from `found`."""

    def build_worlds(self, vehicle: Vehicle, seed: int) -> ScenarioWorlds:
        base_family = resolve_family(self.template, vehicle)
        if not base_family.is_traceable:
            raise InputError(
                f"scenarios.template: training requires a template that JAX can trace, "
                f"got {self.template!r}"
            )
        family = extend_family(base_family, [AdversaryExtension.name])
        space = family.space.with_overrides(
            self.parameters | {"adversary": "off"}, self.constraints
        )
        batches = [
            sampling.sample_random(space, self.count, seed),
            *(
                _read_found_scenarios(path, space, AdversaryExtension(base_family.duration))
                for path in self.found
            ),
        ]
        values = {
            name: jnp.asarray(np.concatenate([batch[name] for batch in batches]))
            for name in batches[0]
        }
        found_fraction = self.share if self.found else 0.0
        return ScenarioWorlds(values, self.count, found_fraction, family, IDM())


class ScenarioWorlds(struct.PyTreeNode):
    """A world generator whose only agent is the ego. Perception noise is resampled per episode."""

    parameter_values: ParameterValues  # [scenario]
    sampled_count: int  # number of leading scenarios that were sampled from the template
    found_fraction: float  # probability of drawing one of the remaining scenarios
    family: ScenarioFamily = struct.field(pytree_node=False)
    traffic: IDM  # drives the unscripted actors

    def draw(self, key: Array) -> tuple[Array, Array]:
        source_sample, index_sample, seed_sample = sample_uniform(fold_in(key, 0), (3,))
        found_count = len(self.parameter_values["friction"]) - self.sampled_count
        index = jnp.where(
            source_sample < self.found_fraction,
            self.sampled_count + index_sample * found_count,
            index_sample * self.sampled_count,
        )
        return index.astype(int), (seed_sample * 2**23).astype(int)

    def build(self, sample: tuple[Array, Array]) -> World:
        index, seed = sample
        values = jax.tree.map(lambda column: gather_flat(column, index), self.parameter_values)
        scene = self.family.build_scene(values, seed)
        route = scene.actors.route
        driver = jnp.broadcast_to(
            jnp.where(get_vehicle_indices(route) == 0, AGENT_DRIVER, TRAFFIC_DRIVER), route.shape
        )
        scene = scene.replace(actors=scene.actors.replace(driver=driver))
        return World(scene, self.family.build_condition(values), ScenarioTask(), self.traffic)


def _read_found_scenarios(
    location: str, space: ParameterSpace, extension: AdversaryExtension
) -> ParameterValues:
    """Read the struct column `parameters` from `location`, a run directory or a Parquet file.

    Adversary parameters are optional in the file.
    """
    path = expand_path(location)
    files = [
        path / name
        for name in (FOUND_SCENARIOS_FILENAME, "failures.parquet")
        if (path / name).is_file()
    ]
    try:
        with pq.ParquetFile(files[0] if files else path) as file:
            if not 1 <= file.metadata.num_rows <= MAX_FOUND_SCENARIO_COUNT:
                raise InputError(
                    f"must contain 1 to {MAX_FOUND_SCENARIO_COUNT:,} scenarios, "
                    f"got {file.metadata.num_rows:,}"
                )
            column = file.read(["parameters"])["parameters"].combine_chunks()
        values = {field.name: column.field(field.name).to_numpy(False) for field in column.type}
        base_names = [name for name in space.parameters if name not in extension.parameters]
        if missing_names := [name for name in base_names if name not in values]:
            raise InputError(
                f"does not match scenarios.template: parameter {missing_names[0]} is missing"
            )
        for names in extension.action_parameter_names:  # pad a short plan with its last action
            for previous_name, name in pairwise(names):
                values = ({name: values[previous_name]} if previous_name in values else {}) | values
        return space.read(values)
    except OSError, KeyError, TypeError, pa.ArrowException:
        message = "is neither a search directory nor a Parquet file with a parameters column"
    except InputError as error:
        message = str(error)
    raise InputError(f"scenarios.found: {location}: {message}")
