"""Success and failure criteria on imported maps: reach the goal without a failure."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.metrics.task import (
    compute_road_edge_distance,
    get_dynamic_mask,
    is_overturned,
    worst_failure,
)
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Failure, Verdict

GOAL_OVERRUN_DISTANCE = 8.0  # m past the goal required for arrival while the log is still valid


class TripTaskState(struct.PyTreeNode):
    """The task's memory, `[vehicle, *batch]`."""

    is_done: Array  # bool, removed after arriving or exceeding `max_off_road_distance`
    log_error_sum: Array  # m, distance from the logged position, summed over valid log ticks
    logged_tick_count: Array  # int


class TripTask(struct.PyTreeNode):
    """Route-following task. The off-road check uses vehicle centers and skips replayed actors."""

    goal_radius: Number = 3.0  # m before the goal along the route that counts as arrival
    max_off_road_distance: Number = 5.0  # m from the road edge, beyond which it is removed
    # The paper's protocol: exceeding `max_off_road_distance` or a rollover ends the episode.
    ends_whole_world: Array | bool = False

    def init(self, scene: Scene, state: State) -> TripTaskState:
        zero = jnp.zeros_like(state.cursor.progress)
        return TripTaskState(jnp.zeros_like(state.present), zero, zero.astype(int))

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: TripTaskState
    ) -> tuple[Verdict, TripTaskState]:
        actors = scene.actors
        is_dynamic = get_dynamic_mask(scene, events)
        assert actors.goal is not None, "scene.actors.goal is None; TripTask requires a map scene"
        off_road_distance = jnp.where(is_dynamic, -compute_road_edge_distance(scene, state), 0.0)
        is_out_of_bounds = off_road_distance > self.max_off_road_distance
        arrival_progress = actors.goal - self.goal_radius
        if log_sample := scene.sample_log(state.tick):
            has_log = is_dynamic & (log_sample.is_valid > 0)
            # A vehicle ahead of its log may be skidding into the queue where the log ends.
            arrival_progress = jnp.where(
                has_log, actors.goal + GOAL_OVERRUN_DISTANCE, arrival_progress
            )
            error = (state.motion.position.xy - log_sample.position).length()
            memory = memory.replace(
                log_error_sum=memory.log_error_sum + jnp.where(has_log, error, 0.0),
                logged_tick_count=memory.logged_tick_count + has_log,
            )
        has_arrived = state.cursor.progress >= arrival_progress
        memory = memory.replace(
            is_done=memory.is_done | is_out_of_bounds | (is_dynamic & has_arrived)
        )
        return Verdict(
            failure=worst_failure(events, {Failure.OFF_ROAD: off_road_distance > 0}),
            arrived=has_arrived,
            complied=jnp.ones_like(is_dynamic),
            ends_world=self.ends_whole_world & (is_overturned(events) | is_out_of_bounds),
            is_removed=memory.is_done,
        ), memory
