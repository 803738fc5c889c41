"""Scoring of simulated PDM proposals."""

import math
import operator
from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.pdm.comfort import is_comfortable
from sf3d_jax.control.pdm.forecast import PLANNING_STEP_COUNT, PLANNING_TIME_STEP, TrafficForecast
from sf3d_jax.control.pdm.proposals import TrajectoryProposals
from sf3d_jax.control.pdm.tracker import PDMBicycleState
from sf3d_jax.core.arrays import materialize_arrays, min_leading_axis
from sf3d_jax.core.geometry.boxes import (
    NO_COLLISION_TIME,
    OrientedBox,
    SeparatingAxis,
    compute_separating_axes,
)
from sf3d_jax.sim.observation import Observation

MAX_STATIONARY_SPEED = 0.05  # m/s, for fault attribution
MIN_TTC_SPEED = 0.005  # m/s, below which the time-to-collision check is skipped
TTC_LOOKAHEAD_TIMES = (0.0, 0.3, 0.6, 0.9)  # s
CONE_TANGENT = math.tan(math.radians(30))  # half-angle of the front and rear cones
WRONG_WAY_THRESHOLDS = (2.0, 6.0)  # m of wrong-way driving at which the score is 0.5 and 0
MIN_PROGRESS = 0.1  # m
# Status of an ego-neighbor pair. An at-fault collision is stored as `AT_FAULT + step index`.
UNDECIDED, IGNORED, AT_FAULT = 0, 1, 2


class ProposalScores(struct.PyTreeNode):
    """Score terms, `[proposal, vehicle, *batch]`. Unitless terms are in [0, 1]; 1 is best."""

    collision_time: Array  # s until the first at-fault collision, or `NO_COLLISION_TIME`
    drivable: Array  # drivable-area compliance
    direction: Array  # driving-direction compliance
    advance: Array  # m of progress along the route
    ttc: Array  # 0 if the time-to-collision bound is violated
    comfort: Array

    @property
    def multiplier(self) -> Array:
        """The product of the collision, drivable-area and driving-direction terms."""
        return (self.collision_time == NO_COLLISION_TIME) * self.drivable * self.direction

    @property
    def progress(self) -> Array:
        """Progress along the route, normalized by the maximum over proposals."""
        progress = jnp.maximum(self.advance, 0.0) * self.multiplier
        max_progress = progress.max(axis=0)
        fraction = progress / jnp.maximum(max_progress, MIN_PROGRESS)
        return jnp.where(max_progress > MIN_PROGRESS, fraction, self.multiplier > 0)

    @property
    def score(self) -> Array:
        return self.multiplier * (5 * self.progress + 5 * self.ttc + 2 * self.comfort) / 12


class _RoadPositions(struct.PyTreeNode):
    """The simulated vehicle's position relative to the road, at each time step."""

    distance: Array  # m along the route
    off_road: Array  # bool
    out_of_lane: Array  # bool, off the road or across a lane line
    wrong_way: Array  # bool


def score_proposals(
    observation: Observation,
    forecast: TrafficForecast,
    proposals: TrajectoryProposals,
    trajectories: PDMBicycleState,
) -> ProposalScores:
    """Score `trajectories`, the simulated tracking of `proposals`, against `forecast`."""
    positions = materialize_arrays(_compute_road_positions(observation, proposals, trajectories))
    collision_time, ttc_violation = _evaluate_collisions(
        observation, forecast, trajectories, positions.out_of_lane
    )
    wrong_way_distance = _compute_max_consecutive_distance(
        positions.wrong_way, jnp.abs(trajectories.speed) * PLANNING_TIME_STEP
    )
    return ProposalScores(
        collision_time=collision_time,
        drivable=1.0 - positions.off_road.any(axis=0),
        direction=sum(wrong_way_distance < bound for bound in WRONG_WAY_THRESHOLDS)
        * jnp.asarray(0.5),
        advance=positions.distance[-1] - positions.distance[0],
        ttc=1.0 - ttc_violation,
        comfort=1.0 * is_comfortable(trajectories.acceleration, trajectories.heading_change),
    )


def _compute_road_positions(
    observation: Observation, proposals: TrajectoryProposals, trajectories: PDMBicycleState
) -> _RoadPositions:
    ego = observation.ego
    route = proposals.route_point
    center = materialize_arrays(
        route.project_point(trajectories.position + trajectories.heading * ego.vehicle.rear_axle)
    )
    heading = trajectories.heading.seen_from(route.extrapolate(center.x).tangent)
    half_extent = jnp.abs(heading.x) * ego.box.half_width + jnp.abs(heading.y) * ego.box.half_length
    distance = proposals.arc_length + center.x
    roadway = observation.route.roadway(distance)
    off_road = (center.y - half_extent < roadway.right) | (center.y + half_extent > roadway.left)
    return _RoadPositions(
        distance=distance,
        off_road=off_road,
        out_of_lane=off_road | (jnp.abs(center.y - roadway.lane_divider) < half_extent),
        wrong_way=(center.y < roadway.carriageway_right) | (center.y > roadway.carriageway_left),
    )


def _compute_max_consecutive_distance(mask: Array, step_distance: Array) -> Array:
    """Return the longest distance (m) covered in consecutive steps in which `mask` is true."""

    def accumulate_distance(distance: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        distance = jnp.where(inputs[0], distance + inputs[1], 0.0)
        return distance, distance

    # The distance to each state uses the speed of the previous state.
    step_inputs = jnp.broadcast_to(mask, step_distance.shape)[1:], step_distance[:-1]
    return jax.lax.scan(accumulate_distance, jnp.zeros_like(step_distance[0]), step_inputs)[1].max(
        axis=0
    )


def _evaluate_collisions(
    observation: Observation,
    forecast: TrafficForecast,
    trajectories: PDMBicycleState,
    out_of_lane: Array,
) -> tuple[Array, Array]:
    """Return the time of the first at-fault collision, and whether the TTC bound is violated."""
    ego = observation.ego
    forecast = jax.tree.map(lambda field: field[:, None] if jnp.ndim(field) else field, forecast)
    is_stationary = forecast.box.velocity.length() <= MAX_STATIONARY_SPEED

    def update_statuses(status: Array, inputs: tuple) -> tuple[Array, None]:
        index, state, out_of_lane = inputs
        center = state.position + state.heading * ego.vehicle.rear_axle
        velocity = state.heading * state.speed
        ego_box = ego.box.replace(centre=center, heading=state.heading, velocity=velocity)
        ego_box, other_box = materialize_arrays(
            (ego_box, forecast.predict_boxes(index * PLANNING_TIME_STEP))
        )
        axes = compute_separating_axes(ego_box, other_box)
        longitudinal_axis, lateral_axis = axes[:2]  # the ego's axes

        def compute_cone_masks(lookahead_time: float) -> tuple[Array, Array]:
            x = (
                longitudinal_axis.offset
                + ego.vehicle.rear_axle
                + (longitudinal_axis.speed + state.speed) * lookahead_time
            )
            y = jnp.abs(lateral_axis.offset + lateral_axis.speed * lookahead_time)
            return y < CONE_TANGENT * x, y < -CONE_TANGENT * x

        collision_status, ttc_status = status >> 2, status & 3
        front_contact = _is_overlapping(
            compute_separating_axes(_get_front_edge(ego_box), other_box), 0.0
        )
        is_fault_contact = ~compute_cone_masks(0.0)[1] & (out_of_lane | front_contact)
        at_fault = (jnp.abs(state.speed) > MAX_STATIONARY_SPEED) & (
            is_stationary | is_fault_contact
        )
        collision_status = _update_status(
            collision_status, _is_overlapping(axes, 0.0), at_fault, AT_FAULT + index
        )
        for lookahead_time in TTC_LOOKAHEAD_TIMES:
            is_ahead, is_behind = compute_cone_masks(lookahead_time)
            overlap = _is_overlapping(axes, lookahead_time) & (
                jnp.abs(state.speed) >= MIN_TTC_SPEED
            )
            ttc_status = _update_status(
                ttc_status, overlap, is_ahead | (out_of_lane & ~is_behind), AT_FAULT
            )
        # Pack both statuses into one array, or XLA would compute the geometry twice.
        return (collision_status << 2) | ttc_status, None

    pair_shape = (len(forecast.mask), *trajectories.speed.shape[1:])
    initial_status = jnp.broadcast_to(
        jnp.where(forecast.mask, UNDECIDED, (IGNORED << 2) | IGNORED), pair_shape
    )
    step_inputs = (
        jnp.arange(PLANNING_STEP_COUNT + 1),
        trajectories,
        jnp.broadcast_to(out_of_lane, trajectories.speed.shape),
    )
    status, _ = jax.lax.scan(update_statuses, initial_status, step_inputs)
    collision_times = ((status >> 2) - AT_FAULT) * PLANNING_TIME_STEP
    collision_time = min_leading_axis(
        jnp.where(collision_times >= 0, collision_times, NO_COLLISION_TIME)
    )
    return collision_time, ((status & 3) == AT_FAULT).any(axis=0)


def _update_status(
    status: Array, overlap: Array, at_fault: Array, fault_status: Array | int
) -> Array:
    """Set an undecided `status` at the first `overlap`. It then stays fixed for the proposal."""
    return jnp.where(
        (status == UNDECIDED) & overlap, jnp.where(at_fault, fault_status, IGNORED), status
    )


def _is_overlapping(axes: list[SeparatingAxis], lookahead_time: float) -> Array:
    return reduce(
        operator.and_,
        (
            jnp.abs(axis.offset + axis.speed * lookahead_time) <= axis.contact_distance
            for axis in axes
        ),
    )


def _get_front_edge(box: OrientedBox) -> OrientedBox:
    return box.replace(centre=box.centre + box.heading * box.half_length, half_length=jnp.zeros(()))
