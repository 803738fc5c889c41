"""The `TaskDefinition` that evaluates controllers on a scenario template."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sf3d_jax.execution.backend import compiler_options
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.scene.actor_kinds import ACTOR_KINDS
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Verdict
from sf3d_jax.tasks.columns import CategoricalColumn, FinalState, IndexArray
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.config.mixed_traffic import BACKGROUND_DRIVER, TESTED_DRIVER
from sf3d_jax.tasks.config.vehicle import resolve_single_vehicle
from sf3d_jax.tasks.definition import TaskDefinition
from sf3d_jax.tasks.description import MapGeometry
from sf3d_jax.tasks.scenarios.common_parameters import REFERENCE_ROAD_VALUES
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.task import EGO_INDEX, ScenarioTask, ScenarioTaskState
from sf3d_jax.tasks.scenarios.template import Template


class TemplateTask(struct.PyTreeNode):
    """A `ScenarioTask` that ends at the ego's goal, at the stop trigger or at `last_tick`.

    Every vehicle that has not failed by that time passes.
    """

    last_tick: Array | int

    def init(self, scene: Scene, state: State) -> ScenarioTaskState:
        return ScenarioTask().init(scene, state)

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: ScenarioTaskState
    ) -> tuple[Verdict, ScenarioTaskState]:
        assert state.script_state is not None
        verdict, memory = ScenarioTask().judge(scene, state, events, memory)
        all_false = jnp.zeros_like(events.present)
        is_finished = all_false | verdict.arrived[EGO_INDEX] | state.script_state.is_stopped
        is_finished |= state.tick >= self.last_tick
        return verdict.replace(
            arrived=is_finished, ends_world=all_false, is_removed=is_finished
        ), memory


class TemplateDefinition(TaskDefinition):
    """Evaluates the ego. The seed samples the parameters; the condition sets the road surface."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.duration = template.duration

    def prepare_run(self, config: EvaluationConfig, sights: Iterable[Sight] = ()) -> None:
        if (vehicle := resolve_single_vehicle(config.vehicle.build_vehicle())) != Vehicle():
            self.template = replace(self.template, vehicle=vehicle)
        self._space = self.template.space.with_overrides(REFERENCE_ROAD_VALUES)
        self._build_scene = CachedJit(
            self.template.build_scene, compiler_options=compiler_options()
        )
        super().prepare_run(config, sights)
        self.task = TemplateTask(round(self.config.duration * TICK_RATE))

    def sample_parameters(self, seeds: IndexArray) -> ParameterValues:
        """Return an independent sample of the template's parameters for each of `seeds`."""
        unit_points = [
            np.random.default_rng(seed).random(len(self._space.free_names)) for seed in seeds
        ]
        return self._space.from_unit_cube(np.transpose(unit_points))

    def build_scene(self, seeds: IndexArray) -> Scene:
        scene = self._build_scene(self.sample_parameters(seeds), seeds)
        driver_indices = np.full(scene.actors.route.shape, BACKGROUND_DRIVER)
        driver_indices[EGO_INDEX] = TESTED_DRIVER
        actors = scene.actors.replace(driver=driver_indices)
        return scene.replace(actors=actors, routes=self.template.layout.routes)

    def build_columns(self, seeds: IndexArray, final_state: FinalState) -> dict[str, Any]:
        values = self._space.decode_choices(self.sample_parameters(seeds))
        actor_indices = np.arange(self.config.vehicle_count)
        return {
            "actor": CategoricalColumn(list(map(str, actor_indices)), actor_indices[:, None]),
            "kind": CategoricalColumn(ACTOR_KINDS, final_state.actors.kind),
            "replayed": ~np.asarray(final_state.actors.dynamic),
            **{f"parameter_{name}": values[name] for name in self._space.free_names},
        }

    def build_map_geometry(self, seed: int) -> MapGeometry:
        return MapGeometry(self.template.build_lanes(self.sample_parameters(np.array([seed]))))
