"""The closed simulation loop: observation, control, physics and task evaluation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import fold_in
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.core.transforms.batching import batch_on_last_axis
from sf3d_jax.core.transforms.cpu_lowering import checkpoint_with_barriers
from sf3d_jax.core.transforms.gpu_lowering import rewrite_on_gpu
from sf3d_jax.errors import InputError
from sf3d_jax.sim.controller import Controller, get_sensor, run_controller
from sf3d_jax.sim.observation import PAIRWISE_MAX_CHECKPOINT_NAME, Observation, observe_state
from sf3d_jax.sim.outcome import Outcome
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.safety import SAMPLE_PERIOD_TICKS, Safety
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, advance_state, initialize_state
from sf3d_jax.sim.sensors import RoadPreview, Sensor
from sf3d_jax.sim.task import Task, get_gates

MIN_CHUNK_TICKS = 6  # 0.1 s
CHECKPOINT_POLICY = jax.checkpoint_policies.save_only_these_names(PAIRWISE_MAX_CHECKPOINT_NAME)


class Episode(struct.PyTreeNode):
    """The state that a rollout carries from tick to tick."""

    state: State
    outcome: Outcome
    controller_memory: Any
    task_memory: Any
    progress_history: Array | None = None  # [decision, vehicle, *batch] m, for sensor latency
    safety: Safety | None = None  # present if the rollout was called with `safety=True`


@batch_on_last_axis
def rollout(
    scene: Scene,
    condition: Condition,
    controller: Controller,
    task: Task,
    seconds: float,
    record: Callable[[Episode], Any] = lambda episode: None,
    safety: bool = False,
) -> tuple[Episode, Any]:
    """Simulate one episode in a batch of worlds.

    Time advances in chunks. A chunk is 0.1 s if the controller's period divides 6 ticks. Reverse
    mode stores one `Episode` per decision and recomputes the intermediate values.

    Args:
        scene: The routes, actors and vehicles.
        condition: The road height and friction.
        controller: The controller of all vehicles.
        task: The success and failure rules.
        seconds: The duration in s, a multiple of the chunk duration.
        record: A function of the episode, evaluated at the end of each chunk.
        safety: Whether to accumulate the measures of `Safety`.

    Returns:
        The final episode, and the results of `record` stacked on a leading chunk axis.

    Raises:
        InputError: If `seconds` is not a multiple of the chunk duration, or if a field's shape does
            not match the scene.
    """

    def run_chunk(episode: Episode, _: None) -> tuple[Episode, Any]:
        episode = advance_episode(scene, condition, controller, task, episode)
        return episode, checkpoint_with_barriers(record)(episode)

    episode = initialize_episode(scene, condition, controller, task, safety)
    return jax.lax.scan(run_chunk, episode, length=count_chunks(controller, seconds))


def initialize_episode(
    scene: Scene, condition: Condition, controller: Controller, task: Task, safety: bool = False
) -> Episode:
    state = initialize_state(scene, condition)
    sensors = jax.tree.leaves(get_sensor(controller))
    history_length = max(
        (sensor.get_history_length(controller.period) for sensor in sensors), default=1
    )
    history = jnp.stack([state.cursor.progress] * history_length) if history_length > 1 else None
    measures = Safety.from_initial_state(state, get_gates(task)) if safety else None
    episode = Episode(
        state, Outcome.from_initial_state(state), None, task.init(scene, state), history, measures
    )
    observation = build_observation(scene, condition, controller, episode)
    return episode.replace(controller_memory=controller.init(observation, fold_in(scene.key, 0)))


def build_observation(
    scene: Scene,
    condition: Condition,
    controller: Controller,
    episode: Episode,
    neighbors: NeighborList | None = None,
) -> Observation:
    """Return the current observation, including the preview of the controller's sensors."""
    state = episode.state
    observation = observe_state(scene, state, neighbors or _find_neighbors(state))
    history = episode.progress_history
    history = state.cursor.progress[None] if history is None else history

    def read_sensor(sensor: Sensor) -> RoadPreview:
        location = scene.actors.route, sensor.compute_sample_arc_lengths(history, controller.period)
        points = scene.routes.paths.sample_point(*location)
        level = scene.routes.sample_level(*location)
        speed = state.motion.velocity.xy.length()
        # Decisions fold in positive integers and sensors negative integers, so keys are distinct.
        return sensor.read_preview(
            condition, points, level, speed, fold_in(scene.key, -1 - state.tick)
        )

    return observation.replace(preview=jax.tree.map(read_sensor, get_sensor(controller)))


def compute_command(
    scene: Scene,
    condition: Condition,
    controller: Controller,
    episode: Episode,
    neighbors: NeighborList | None = None,
) -> tuple[Command, Any]:
    """Return the controller's current command and its updated memory."""
    observation = build_observation(scene, condition, controller, episode, neighbors)
    key = fold_in(scene.key, episode.state.tick + 1)
    return run_controller(controller, observation, episode.controller_memory, key)


def advance_episode(
    scene: Scene,
    condition: Condition,
    controller: Controller,
    task: Task,
    episode: Episode,
    ticks: int | None = None,
) -> Episode:
    """Advance `episode` by one chunk, or by `ticks`, a multiple of the controller's period.

    A chunk is the least common multiple of the period and 0.1 s. With safety measures, the tick
    must be a multiple of `SAMPLE_PERIOD_TICKS` before each call.
    """
    neighbors = _find_neighbors(episode.state)
    tick_count = ticks or get_chunk_ticks(controller)

    def run_tick(command: Command, episode: Episode, may_be_sampled: Array | None) -> Episode:
        state, events = advance_state(scene, condition, episode.state, command, neighbors)
        verdict, task_memory = task.judge(scene, state, events, episode.task_memory)
        outcome = episode.outcome.record_tick(state, events, verdict)
        safety = episode.safety
        if safety is not None and may_be_sampled is not None:
            context = scene.vehicle, neighbors, get_gates(task), verdict.station
            safety = safety.record_tick(state, events, outcome, *context, may_be_sampled)
        if verdict.is_removed is not None:
            state = state.replace(present=state.present & ~verdict.is_removed)
        return episode.replace(state=state, task_memory=task_memory, outcome=outcome, safety=safety)

    @partial(checkpoint_with_barriers, policy=CHECKPOINT_POLICY)
    def run_decision(episode: Episode, may_be_sampled: Array | None) -> Episode:
        command, memory = compute_command(scene, condition, controller, episode, neighbors)
        episode = episode.replace(controller_memory=memory)
        episode = run_loop(partial(run_tick, command), controller.period, episode, may_be_sampled)
        if episode.progress_history is None:
            return episode
        latest_progress = episode.state.cursor.progress[None]
        return episode.replace(
            progress_history=jnp.concatenate([latest_progress, episode.progress_history[:-1]])
        )

    def run_loop(
        body: Callable[..., Episode], iteration_count: int, episode: Episode, sample_flag: Any
    ) -> Episode:
        """Call `body` `iteration_count` times. A one-sample chunk samples only its first tick."""
        next_flag = None if sample_flag is None else tick_count != SAMPLE_PERIOD_TICKS
        (episode, _), _ = jax.lax.scan(
            lambda carry, _: ((body(*carry), next_flag), None),
            (episode, sample_flag),
            length=iteration_count,
        )
        return episode

    first_flag = None if episode.safety is None else True
    run_chunk = partial(
        run_loop, run_decision, tick_count // controller.period, episode, first_flag
    )
    return rewrite_on_gpu(run_chunk, episode.state.present.shape)


def get_chunk_ticks(controller: Controller) -> int:
    return math.lcm(controller.period, MIN_CHUNK_TICKS)


def count_chunks(controller: Controller, seconds: float) -> int:
    """Return the number of chunks in `seconds`. Raise `InputError` unless it is an integer."""
    chunk_count = seconds * TICK_RATE / get_chunk_ticks(controller)
    if round(chunk_count) < 1 or abs(chunk_count - round(chunk_count)) > 1e-6:
        raise InputError(
            f"duration: for a controller period of {controller.period} ticks, expected a "
            f"multiple of {get_chunk_ticks(controller) / TICK_RATE:g} s, got {seconds:g} s"
        )
    return round(chunk_count)


def _find_neighbors(state: State) -> NeighborList:
    return NeighborList.from_positions(state.motion.position.xy, state.present)
