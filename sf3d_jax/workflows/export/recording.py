"""Simulation of a single scenario with a trajectory frame recorded at every tick."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from sf3d_jax.errors import InputError
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import rollout
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Task, Verdict
from sf3d_jax.sim.trajectory import Trajectory, sample_script
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

MAX_SAMPLES = 1_000_000  # actors times ticks


@dataclass(frozen=True)
class ScenarioRecording:
    scene: Scene  # with a batch of one world
    condition: Condition
    trajectory: Trajectory  # a frame for each tick, without batch axes


class TickRecorder(struct.PyTreeNode):
    """A task wrapper that records every tick; `rollout` exposes only the ends of chunks."""

    task: Task
    condition: Condition
    tick_count: int = struct.field(pytree_node=False)

    def init(self, scene: Scene, state: State) -> tuple[Any, Trajectory]:
        buffer = jax.tree.map(
            lambda frame: jnp.repeat(frame[None], self.tick_count, 0), self._sample_frame(state)
        )
        return self.task.init(scene, state), buffer

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: Any
    ) -> tuple[Verdict, Any]:
        verdict, task_memory = self.task.judge(scene, state, events, memory[0])
        buffer = jax.tree.map(
            lambda frames, frame: frames.at[state.tick[0]].set(frame),
            memory[1],
            self._sample_frame(state),
        )
        return verdict, (task_memory, buffer)

    def _sample_frame(self, state: State) -> Trajectory:
        return sample_script(self.condition, state).select_world(0)


def record_scenario(sweep: Sweep, values: ParameterValues, seed: int) -> ScenarioRecording:
    """Record the scenario `values` until its script stops it, continuing past failures."""
    scene = sweep.build_scene(values, np.array([seed]))
    condition = sweep.build_condition(values)
    frame_count = (
        round(sweep.get_chunk_counts(values).item() * sweep.frame_interval * TICK_RATE) + 1
    )
    if (sample_count := frame_count * len(scene.actors.speed)) > MAX_SAMPLES:
        raise InputError(
            f"an export is limited to {MAX_SAMPLES:,} samples (actors times ticks), "
            f"got {sample_count:,}"
        )
    trajectory = jax.device_get(
        _record_trajectory(scene, condition, sweep.controller, sweep.task, frame_count)
    )
    stop_ticks = np.flatnonzero(trajectory.is_stopped[:, 0])
    end_tick = stop_ticks[0] + 1 if len(stop_ticks) else frame_count
    return ScenarioRecording(
        scene, condition, jax.tree.map(lambda field: field[:end_tick], trajectory)
    )


@partial(jax.jit, static_argnames="frame_count")
def _record_trajectory(
    scene: Scene, condition: Condition, controller: Controller, task: Task, frame_count: int
) -> Trajectory:
    recorder = TickRecorder(task, condition, frame_count)
    final_episode, _ = rollout(
        scene, condition, controller, recorder, (frame_count - 1) / TICK_RATE
    )
    return final_episode.task_memory[1]
