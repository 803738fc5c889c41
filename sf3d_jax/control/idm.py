"""The Intelligent Driver Model (Treiber, Hennecke and Helbing, 2000), with zip merging."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.frenet_neighbors import project_neighbors
from sf3d_jax.control.stanley import Stanley
from sf3d_jax.core.arrays import Number, abs_zero_subgradient, materialize_arrays
from sf3d_jax.sim.observation import EgoObservation, Observation
from sf3d_jax.sim.physics.drivetrain import Command

CORRIDOR_MARGIN = 0.2  # m on each side of the vehicle
MAX_MERGE_LATERAL_OFFSET = 1.8  # m; merging ignores vehicles with a larger offset or heading error
MIN_GAP = 0.1  # m
MAX_AMBER_DECELERATION = 4.0  # m/s², the maximum used to stop at an amber signal


class IDM(struct.PyTreeNode):
    """IDM behind the route-relative leader, with Stanley steering. It ignores friction.

    The constants are those of nuPlan's IDM planner. The time headway is set per actor.
    """

    desired_speed: Number = 17.0  # m/s, used if the route has no speed
    standstill_gap: Number = 1.0  # m
    acceleration: Number = 1.0  # m/s²
    deceleration: Number = 3.0  # m/s², comfortable value; car following can exceed it
    merge_slack: Number = 0.25  # m added to the gap per meter of distance to the merge point
    stanley: Stanley = struct.field(default_factory=Stanley)
    period: int = struct.field(pytree_node=False, default=1)

    def init(self, observation: Observation, key: Array) -> None:
        """Return `None`: the controller is stateless."""
        return None

    def act(self, observation: Observation, memory: None, key: Array) -> tuple[Command, None]:
        """Return the command for `observation`, and `None`. `memory` and `key` are unused."""
        desired_speed = observation.route.speed(self.desired_speed)
        free_acceleration = self.acceleration * (1 - (observation.ego.speed / desired_speed) ** 4)
        leader_ratio = observation.compute_pairwise_max(self._compute_leader_gap_ratio)
        following_acceleration = free_acceleration - self.acceleration * leader_ratio**2
        merge_ratio = observation.compute_pairwise_max(self._compute_merge_gap_ratio)
        yielding_acceleration = free_acceleration - self.acceleration * merge_ratio**2
        # Yielding to a vehicle in another lane is limited to the comfortable deceleration.
        acceleration = jnp.minimum(
            following_acceleration, jnp.maximum(yielding_acceleration, -self.deceleration)
        )
        if (signal := observation.signal) is not None:
            must_stop = signal.requires_stop(observation.ego.speed, MAX_AMBER_DECELERATION)
            gap_ratio = jnp.where(
                must_stop, self._compute_gap_ratio(observation.ego, signal.distance, 0.0), 0.0
            )
            acceleration = jnp.minimum(
                acceleration, free_acceleration - self.acceleration * gap_ratio**2
            )
        acceleration = observation.route.add_grade_compensation(acceleration)
        return Command(acceleration, self.stanley.steering(observation)), None

    def _compute_masked_gap_ratio(
        self, observation: Observation, is_leader: Array, gap: Array, speed: Array
    ) -> Array:
        """Return the gap ratio of visible neighbors where `is_leader` is true, else 0."""
        ratio = self._compute_gap_ratio(observation.ego, gap, speed)
        return jnp.where(observation.traffic.seen & is_leader, ratio, 0.0)

    def _compute_gap_ratio(self, ego: EgoObservation, gap: Array, speed: Number) -> Array:
        """Return IDM's desired gap divided by `gap` (m), for an obstacle at `speed` (m/s)."""
        braking_term = (ego.speed - speed) * (0.5 / jnp.sqrt(self.acceleration * self.deceleration))
        desired_gap = self.standstill_gap + jnp.maximum(
            ego.speed * (ego.headway + braking_term), 0.0
        )
        return desired_gap / jnp.maximum(gap, MIN_GAP)

    def _compute_leader_gap_ratio(self, observation: Observation) -> Array:
        """Return the gap ratios of vehicles that overlap the route corridor ahead."""
        neighbors = project_neighbors(observation)
        is_leader = (neighbors.arc_length > 0) & (
            abs_zero_subgradient(neighbors.lateral_offset)
            < neighbors.contact_offset + CORRIDOR_MARGIN
        )
        return self._compute_masked_gap_ratio(
            observation, is_leader, neighbors.gap, neighbors.speed
        )

    def _compute_merge_gap_ratio(self, observation: Observation) -> Array:
        """Return the gap ratios of vehicles on a merging route that are closer to the merge."""
        ego = observation.ego
        route = observation.route
        gather_neighbors = observation.traffic.neighbours.of
        cursor = route.cursor
        is_on_route = (abs_zero_subgradient(cursor.offset) < MAX_MERGE_LATERAL_OFFSET) & (
            ego.box.heading.dot(cursor.nearest.tangent) > 0.7
        )
        merge_index = materialize_arrays(jnp.where(is_on_route & route.merging, route.merge, -1))
        merge_distance = materialize_arrays(route.to_merge)
        lead_distance = merge_distance - gather_neighbors(merge_distance)
        has_priority = (lead_distance > 0) | (
            (lead_distance == 0) & (gather_neighbors(route.index) < route.index)
        )
        is_leader = (
            has_priority
            & (merge_index >= 0)
            & (gather_neighbors(merge_index) == merge_index)
            & (gather_neighbors(route.index) != route.index)
        )
        gap = lead_distance - ego.box.half_length - observation.traffic.box.half_length
        slack = self.merge_slack * jnp.maximum(merge_distance, 0.0)
        return self._compute_masked_gap_ratio(
            observation, is_leader, gap + slack, gather_neighbors(ego.speed)
        )
