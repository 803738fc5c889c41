"""Success and failure criteria of the goal-reaching task."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.metrics.task import compute_road_edge_distance, get_dynamic_mask, worst_failure
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Failure, Verdict


class GoalTask(struct.PyTreeNode):
    """The goal-reaching task: a vehicle is removed when it reaches its goal or fails.

    A vehicle is off-road once its side crosses a road edge. Replayed actors are not evaluated.

    Attributes:
        goal_radius: Distance from the goal within which a vehicle has arrived, in m.
    """

    goal_radius: Number = 3.0  # m, Euclidean distance

    def init(self, scene: Scene, state: State) -> Array:
        """Create the initial task memory.

        Args:
            scene: The scene.
            state: The initial simulation state.

        Returns:
            An all-false removal mask, `[vehicle, *batch]`.
        """
        return jnp.zeros_like(state.present)

    def judge(
        self, scene: Scene, state: State, events: TickEvents, is_removed: Array
    ) -> tuple[Verdict, Array]:
        """Evaluate arrival and failure at one tick.

        Args:
            scene: A scene with `actors.goal` set, such as a map scene.
            state: The simulation state after the tick.
            events: The physics events of the tick.
            is_removed: The task memory: the removal mask, `[vehicle, *batch]`.

        Returns:
            The verdict and the updated removal mask.
        """
        actors = scene.actors
        is_dynamic = get_dynamic_mask(scene, events)
        assert actors.goal is not None, "scene.actors.goal is None; GoalTask requires a map scene"
        edge_clearance = compute_road_edge_distance(scene, state) - scene.vehicle.width / 2
        failure = worst_failure(events, {Failure.OFF_ROAD: is_dynamic & (edge_clearance < 0)})
        goal_offset = scene.routes.paths.sample_point(actors.route, actors.goal).position
        goal_offset -= state.motion.position.xy
        has_arrived = is_dynamic & (goal_offset.dot(goal_offset) < self.goal_radius**2)
        is_removed |= has_arrived | (is_dynamic & (failure != int(Failure.NONE)))
        return Verdict(
            failure=failure,
            arrived=has_arrived,
            complied=jnp.ones_like(is_dynamic),
            ends_world=jnp.zeros_like(is_dynamic),
            is_removed=is_removed,
        ), is_removed
