"""PDM trajectory proposals: IDM rollouts at three lateral offsets and five desired speeds."""

from operator import itemgetter

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.frenet_neighbors import project_boxes, project_neighbors
from sf3d_jax.control.pdm.forecast import PLANNING_STEP_COUNT, PLANNING_TIME_STEP, TrafficForecast
from sf3d_jax.core.arrays import (
    Number,
    abs_zero_subgradient,
    materialize_arrays,
    to_leading_axis,
    tree_where,
)
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.road.path import PathPoint

LATERAL_OFFSETS = (0.0, -1.0, 1.0)  # m to the left
SPEED_FRACTIONS = (0.2, 0.4, 0.6, 0.8, 1.0)  # proposal 5 i + j has offset i and fraction j
FREE_ROAD_GAP = 1e4  # m, the gap on a free road


class TrajectoryProposals(struct.PyTreeNode):
    """Rear-axle trajectories over the next 4 s, `[time, proposal, vehicle, *batch]`."""

    arc_length: Array  # m along the route, from the vehicle's current center
    speed: Array  # m/s
    route_point: PathPoint  # the route at `arc_length`
    lateral_offset: Array  # [proposal, 1, ...] m to the left of the route

    def compute_path(self) -> PathPoint:
        """Return `route_point` shifted by `lateral_offset`, with the adjusted curvature."""
        route = self.route_point
        position = route.position + route.tangent.rotate_left() * self.lateral_offset
        return PathPoint(
            position, route.tangent, route.curvature / (1 - route.curvature * self.lateral_offset)
        )


class ProposalGenerator(struct.PyTreeNode):
    """The IDM that generates proposals. Its braking never exceeds `deceleration`."""

    speed_limit: Number = 17.0  # m/s, used if the route has no speed
    standstill_gap: Number = 1.0  # m
    headway: Number = 1.5  # s
    acceleration: Number = 1.5  # m/s²
    deceleration: Number = 3.0  # m/s²

    def generate_proposals(
        self, observation: Observation, forecast: TrafficForecast
    ) -> TrajectoryProposals:
        """Roll out IDM behind the leader in `forecast`, for each offset and desired speed."""
        ego, route = observation.ego, observation.route
        offset = to_leading_axis(
            jnp.repeat(jnp.array(LATERAL_OFFSETS), len(SPEED_FRACTIONS)), ego.speed
        )
        speed_fraction = to_leading_axis(SPEED_FRACTIONS * len(LATERAL_OFFSETS), ego.speed)
        desired_speed = speed_fraction * route.speed(self.speed_limit)

        def step_idm(state: tuple, gap: Array, leader_speed: Array) -> tuple[Array, Array]:
            distance, speed = state
            acceleration = self._compute_acceleration(speed, desired_speed, gap, leader_speed)
            return distance + speed * PLANNING_TIME_STEP, speed + acceleration * PLANNING_TIME_STEP

        def apply_two_steps(carry: tuple, forecast_time: Array) -> tuple[tuple, tuple]:
            """Select the leader at `forecast_time` and apply two IDM steps behind it."""
            state, arc_lengths = carry
            distance = state[0]
            boxes = forecast.predict_boxes(forecast_time)
            neighbors = project_boxes(ego.box, boxes, arc_lengths, route.ahead(arc_lengths))
            contact_offset = jnp.where(forecast.mask, neighbors.contact_offset, 0.0)
            neighbors = materialize_arrays(neighbors.replace(contact_offset=contact_offset))
            leader = jnp.full_like(distance, FREE_ROAD_GAP), jnp.zeros_like(distance)  # gap, speed
            if (signal := observation.signal) is not None:
                must_stop = signal.requires_stop(ego.speed, self.deceleration)
                leader = jnp.where(must_stop, signal.distance - distance, FREE_ROAD_GAP), leader[1]
            for index in range(len(arc_lengths)):
                neighbor = jax.tree.map(itemgetter(index), neighbors)
                arc_length = neighbor.arc_length
                gap = neighbor.gap - abs_zero_subgradient(arc_length) + (arc_length - distance)
                is_ahead = arc_length > distance - ego.vehicle.rear_axle
                lateral_distance = abs_zero_subgradient(neighbor.lateral_offset - offset)
                is_leader = (lateral_distance < neighbor.contact_offset) & is_ahead
                leader = tree_where(is_leader & (gap < leader[0]), (gap, neighbor.speed), leader)
            leader = materialize_arrays(leader)
            even_state = step_idm(state, *leader)
            odd_state = step_idm(even_state, *leader)
            next_arc_lengths = neighbors.arc_length + neighbors.speed * (2 * PLANNING_TIME_STEP)
            return (odd_state, next_arc_lengths), (even_state, odd_state)

        zero = jnp.zeros((len(desired_speed), *ego.speed.shape))
        initial_state = zero, zero + ego.speed
        # As in the published planner, the first step has an all-zero leader, which causes braking.
        second_state = step_idm(initial_state, zero, zero)
        arc_lengths = project_neighbors(observation).arc_length
        forecast_times = jnp.arange(2, PLANNING_STEP_COUNT + 1, 2) * PLANNING_TIME_STEP
        _, state_pairs = jax.lax.scan(apply_two_steps, (second_state, arc_lengths), forecast_times)

        def interleave_steps(
            initial_value: Array, second_value: Array, even_values: Array, odd_values: Array
        ) -> Array:
            remaining_values = jnp.stack([even_values, odd_values], axis=1).reshape(
                PLANNING_STEP_COUNT, *initial_value.shape
            )
            return jnp.concatenate([initial_value[None], second_value[None], remaining_values[:-1]])

        distance, speed = materialize_arrays(
            jax.tree.map(interleave_steps, initial_state, second_state, *state_pairs)
        )
        heading_cosine = ego.box.heading.dot(route.cursor.nearest.tangent)
        arc_length = distance - ego.vehicle.rear_axle * heading_cosine
        return TrajectoryProposals(arc_length, speed, route.ahead(arc_length), offset)

    def _compute_acceleration(
        self, speed: Array, desired_speed: Array, gap: Array, leader_speed: Array
    ) -> Array:
        braking_term = (speed - leader_speed) * (
            0.5 / jnp.sqrt(self.acceleration * self.deceleration)
        )
        desired_gap = self.standstill_gap + speed * (self.headway + braking_term)
        gap_ratio = desired_gap / jnp.maximum(gap, self.standstill_gap)
        free_road_term = 1 - (speed / desired_speed) ** 10
        return jnp.clip(
            self.acceleration * (free_road_term - gap_ratio**2),
            -self.deceleration,
            self.acceleration,
        )
