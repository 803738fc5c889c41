"""The PDM-Closed controller: forecast, propose, simulate, score and select."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.pdm.comfort import ACCELERATION_BOUNDS
from sf3d_jax.control.pdm.forecast import PLANNING_TIME_STEP, TrafficForecast
from sf3d_jax.control.pdm.proposals import ProposalGenerator
from sf3d_jax.control.pdm.scorer import ProposalScores, score_proposals
from sf3d_jax.control.pdm.tracker import (
    STOPPING_SPEED,
    TRACKING_HORIZON,
    PDMBicycleState,
    TrackerInput,
    compute_lqr_input,
    simulate_proposals,
    step_steering_angle,
)
from sf3d_jax.core.arrays import tree_where
from sf3d_jax.sim.observation import EgoObservation, Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.road.path import PathPoint

EMERGENCY_BRAKE_HORIZON = 2.0  # s, maximum time to collision that triggers emergency braking
MAX_EMERGENCY_BRAKE_SPEED = 5.0  # m/s


class PDMPlan(struct.PyTreeNode):
    """The result of one planning cycle."""

    terms: ProposalScores  # score terms of each proposal
    best: Array  # [vehicle, *batch] int, selected proposal; the lowest index on ties
    emergency: Array  # [vehicle, *batch] bool, emergency braking is active
    command: Command


class PDM(struct.PyTreeNode):
    """The PDM-Closed planner along the route, at 10 Hz. It ignores friction.

    Its memory is the speed at the previous decision, from which it estimates the acceleration.

    Attributes:
        proposal_generator: IDM parameters of the trajectory proposals.
    """

    proposal_generator: ProposalGenerator = struct.field(default_factory=ProposalGenerator)
    period = 6

    def init(self, observation: Observation, key: Array) -> Array:
        """Return the initial memory: the speed (m/s) in `observation`, `[vehicle, *batch]`."""
        return observation.ego.speed

    def act(self, observation: Observation, memory: Array, key: Array) -> tuple[Command, Array]:
        """Return the planned command and the next `memory`, the current speed. `key` is unused."""
        speed = observation.ego.speed
        return self.plan(observation, (speed - memory) / PLANNING_TIME_STEP).command, speed

    def plan(self, observation: Observation, acceleration: Array) -> PDMPlan:
        """Run one planning cycle.

        Args:
            observation: The current observation.
            acceleration: Current longitudinal acceleration (m/s²), `[vehicle, *batch]`.

        Returns:
            The score terms of every proposal, the selected index and the command.
        """
        ego = observation.ego
        wheelbase = ego.vehicle.wheelbase
        state = _create_bicycle_state(ego, acceleration)
        forecast = TrafficForecast.from_observation(observation)
        proposals = self.proposal_generator.generate_proposals(observation, forecast)
        trajectories, inputs = simulate_proposals(state, proposals, wheelbase)
        scores = score_proposals(observation, forecast, proposals, trajectories)
        best_index = scores.score.argmax(axis=0)

        # The first simulated tracker input is also the input for the actual vehicle.
        candidates = jax.tree.map(lambda sequence: sequence[0], inputs), scores.collision_time
        tracker_input, collision_time = jax.tree.map(
            lambda rows: jnp.take_along_axis(rows, best_index[None], 0)[0], candidates
        )
        is_emergency = (collision_time <= EMERGENCY_BRAKE_HORIZON) & (
            ego.speed <= MAX_EMERGENCY_BRAKE_SPEED
        )
        tracker_input = tree_where(
            is_emergency, _compute_emergency_input(state, wheelbase), tracker_input
        )
        steering = (
            step_steering_angle(ego.steering_angle, tracker_input) / ego.vehicle.steering_lock
        )
        return PDMPlan(
            scores, best_index, is_emergency, Command(tracker_input.acceleration, steering)
        )


def _create_bicycle_state(ego: EgoObservation, acceleration: Array) -> PDMBicycleState:
    rear_axle_position = ego.box.centre - ego.box.heading * ego.vehicle.rear_axle
    heading_change = jnp.zeros_like(ego.speed)
    return PDMBicycleState(
        rear_axle_position,
        ego.box.heading,
        ego.speed,
        acceleration,
        ego.steering_angle,
        heading_change,
    )


def _compute_emergency_input(state: PDMBicycleState, wheelbase: Array | float) -> TrackerInput:
    """Return the tracker input for a straight line and a target speed that brakes at ~4 m/s²."""
    moving_target = 1.1 * (state.speed + jnp.clip(-10 * state.speed, *ACCELERATION_BOUNDS))
    stopped_target = jnp.clip(-4 * state.speed - state.acceleration, *ACCELERATION_BOUNDS)
    straight_path = PathPoint(state.position, state.heading, jnp.zeros(()))
    target_speed = jnp.where(state.speed > STOPPING_SPEED, moving_target, stopped_target)
    return compute_lqr_input(
        state, straight_path, target_speed, jnp.zeros(TRACKING_HORIZON), wheelbase
    )
