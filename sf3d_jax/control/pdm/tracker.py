"""PDM's LQR tracker, and the kinematic bicycle model (no friction limit) that simulates it."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.pdm.forecast import PLANNING_STEP_COUNT, PLANNING_TIME_STEP
from sf3d_jax.control.pdm.proposals import TrajectoryProposals
from sf3d_jax.core.arrays import Number, materialize_arrays
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.road.path import PathPoint

TRACKING_HORIZON = 10  # steps over which the input is constant
SPEED_GAIN = 10 / 11  # 1/s, from weights of 10 on speed and 1 on acceleration over 1 s
HEADING_WEIGHT = 10.0  # LQR cost weight; lateral error and steering rate have weight 1
STOPPING_SPEED = 0.2  # m/s
STOPPING_GAIN = 0.5  # 1/s
ACCELERATION_LAG, STEERING_LAG = 0.2, 0.05  # s
MAX_STEERING_ANGLE = math.pi / 3  # rad


class PDMBicycleState(struct.PyTreeNode):
    position: Vec2  # m, rear axle, world frame
    heading: Vec2  # unit vector, world frame
    speed: Array  # m/s
    acceleration: Array  # m/s²
    steering_angle: Array  # rad
    heading_change: Array  # rad since the start


class TrackerInput(struct.PyTreeNode):
    acceleration: Array  # m/s²
    steering_rate: Array  # rad/s


def compute_lqr_input(
    state: PDMBicycleState,
    reference: PathPoint,
    target_speed: Array,
    curvatures: Array,
    wheelbase: Number,
) -> TrackerInput:
    """Return the optimal constant input over 1 s for tracking `target_speed` and `reference`.

    `reference` is the current target pose. `curvatures` (1/m) has one row per horizon step.
    """
    acceleration = SPEED_GAIN * (target_speed - state.speed)
    lateral_error = reference.tangent.cross(state.position - reference.position)
    heading = state.heading.seen_from(reference.tangent)
    # 2 tan(angle / 2) equals the angle up to third-order terms and is cheaper than `arctan2`.
    heading_error = 2 * heading.y / jnp.maximum(1 + heading.x, 0.1)
    # Propagate the zero-input errors over 1 s, and their sensitivities to the steering rate.
    lateral_gain = heading_gain = jnp.zeros_like(heading_error)
    for step_index in range(TRACKING_HORIZON):
        distance = (
            state.speed + acceleration * (step_index * PLANNING_TIME_STEP)
        ) * PLANNING_TIME_STEP
        lateral_error = lateral_error + distance * heading_error
        lateral_gain = lateral_gain + distance * heading_gain
        heading_error = heading_error + distance * (
            state.steering_angle / wheelbase - curvatures[step_index]
        )
        heading_gain = heading_gain + distance * (step_index * PLANNING_TIME_STEP / wheelbase)
    steering_rate = -(
        lateral_gain * lateral_error + HEADING_WEIGHT * heading_gain * heading_error
    ) / (lateral_gain**2 + HEADING_WEIGHT * heading_gain**2 + 1)
    is_stopping = (state.speed <= STOPPING_SPEED) & (target_speed <= STOPPING_SPEED)
    return TrackerInput(
        jnp.where(is_stopping, STOPPING_GAIN * (target_speed - state.speed), acceleration),
        jnp.where(is_stopping, 0.0, steering_rate),
    )


def step_steering_angle(angle: Array, tracker_input: TrackerInput) -> Array:
    """Return the steering `angle` (rad) after one planning step with `tracker_input`."""
    angle_change = tracker_input.steering_rate * (
        PLANNING_TIME_STEP / (PLANNING_TIME_STEP + STEERING_LAG) * PLANNING_TIME_STEP
    )
    return jnp.clip(angle + angle_change, -MAX_STEERING_ANGLE, MAX_STEERING_ANGLE)


def step_bicycle_state(
    state: PDMBicycleState, tracker_input: TrackerInput, wheelbase: Number
) -> PDMBicycleState:
    """Advance `state` by one explicit Euler step, with first-order lags on `tracker_input`."""
    acceleration = state.acceleration + (tracker_input.acceleration - state.acceleration) * (
        PLANNING_TIME_STEP / (PLANNING_TIME_STEP + ACCELERATION_LAG)
    )
    wheel_direction = Vec2.from_angle(state.steering_angle)
    yaw_increment = materialize_arrays(
        state.speed * PLANNING_TIME_STEP * wheel_direction.y / (wheel_direction.x * wheelbase)
    )
    return PDMBicycleState(
        position=state.position + state.heading * (state.speed * PLANNING_TIME_STEP),
        heading=materialize_arrays(Vec2.from_angle(yaw_increment)).rotate_by(state.heading),
        speed=state.speed + acceleration * PLANNING_TIME_STEP,
        acceleration=acceleration,
        steering_angle=step_steering_angle(state.steering_angle, tracker_input),
        heading_change=state.heading_change + yaw_increment,
    )


def simulate_proposals(
    initial_state: PDMBicycleState, proposals: TrajectoryProposals, wheelbase: Number
) -> tuple[PDMBicycleState, TrackerInput]:
    """Track each proposal from `initial_state`; return the states and inputs at all 41 times."""
    path = materialize_arrays(proposals.compute_path())
    padding = [(0, TRACKING_HORIZON)] + [(0, 0)] * (proposals.speed.ndim - 1)
    speeds, curvatures = (
        jnp.pad(rows, padding, "edge") for rows in (proposals.speed, path.curvature)
    )

    def track_reference(
        state: PDMBicycleState, inputs: tuple[Array, PathPoint]
    ) -> tuple[PDMBicycleState, tuple[PDMBicycleState, TrackerInput]]:
        index, reference = inputs
        horizon_curvatures = jax.lax.dynamic_slice_in_dim(curvatures, index, TRACKING_HORIZON)
        tracker_input = materialize_arrays(
            compute_lqr_input(
                state, reference, speeds[index + TRACKING_HORIZON], horizon_curvatures, wheelbase
            )
        )
        return step_bicycle_state(state, tracker_input, wheelbase), (state, tracker_input)

    initial_state = jax.tree.map(
        lambda field: jnp.broadcast_to(field, speeds.shape[1:]), initial_state
    )
    return jax.lax.scan(
        track_reference, initial_state, (jnp.arange(PLANNING_STEP_COUNT + 1), path)
    )[1]
