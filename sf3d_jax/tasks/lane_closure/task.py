"""Success and failure criteria of the lane-closure task."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, materialize_arrays
from sf3d_jax.metrics.task import is_overturned, worst_failure
from sf3d_jax.sim.road.path import PathTable
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Failure, Verdict
from sf3d_jax.tasks.lane_closure.road import CLOSING_LANE, TERRAIN_MARGIN


class LaneClosureTask(struct.PyTreeNode):
    """Evaluates vehicles in centerline coordinates. The task memory is their progress (m)."""

    centerline: PathTable
    lane_width: Number  # m
    merge_end: Number  # m of progress along `centerline`
    closure: Number  # m of progress
    finish: Number  # m of progress
    # The paper's protocol: a rollover or leaving the terrain ends the episode for all vehicles.
    failure_ends_world: Array | bool
    road_index: Array | int = 0  # index of the path in `centerline`
    open_side: Number = 1.0  # 1 if the left lane stays open, -1 if the right
    closing_route: Array | int = CLOSING_LANE
    gates: Array | None = None  # [gate] m of progress

    def init(self, scene: Scene, state: State) -> Array:
        progress = state.cursor.progress
        for _ in range(2):
            cursor = self.centerline.project_point(
                self.road_index, state.motion.position.xy, progress
            )
            progress = cursor.progress
        return progress

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: Array
    ) -> tuple[Verdict, Array]:
        cursor = self.centerline.project_point(self.road_index, state.motion.position.xy, memory)
        progress = cursor.progress
        offset = cursor.offset * self.open_side
        heading = materialize_arrays(
            state.motion.attitude.to_frame().forward.xy.seen_from(cursor.nearest.tangent)
        )
        half_length, half_width = scene.vehicle.length / 2, scene.vehicle.width / 2

        off_road_distance = jnp.abs(offset) - self.lane_width
        is_incursion = (progress >= self.closure) & (offset < 0) & (off_road_distance <= 0)
        lateral_extent = jnp.abs(heading.x) * half_width + jnp.abs(heading.y) * half_length
        has_merged = (progress >= self.merge_end) & (offset >= lateral_extent)
        return Verdict(
            failure=worst_failure(
                events, {Failure.OFF_ROAD: off_road_distance > 0, Failure.INCURSION: is_incursion}
            ),
            arrived=progress + heading.x * half_length >= self.finish,
            complied=has_merged | (scene.actors.route != self.closing_route),
            ends_world=self.failure_ends_world
            & (is_overturned(events) | (off_road_distance > TERRAIN_MARGIN)),
            station=progress,
        ), progress
