"""An IDM variant that plans speed and gaps from the friction preview."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.idm import IDM
from sf3d_jax.core.arrays import Number, abs_zero_subgradient, min_leading_axis, to_leading_axis
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.vehicle import GRAVITY, Vehicle
from sf3d_jax.sim.sensors import Sensor

MIN_ACCELERATION_LIMIT = 0.05  # m/s², lower bound of the friction-limited accelerations
DRIVE_FRICTION_FRACTION = 0.75  # of the axle friction limit, for accelerating
MAX_FRICTION_FRACTION = 0.95  # of the axle friction limit, for braking and climbing
STALL_SPEED = 0.2  # m/s
SPEED_GAIN = 3.0  # 1/s, feedback gain on the excess over the planned speed


class GripIDM(struct.PyTreeNode):
    """IDM with a speed plan, longer headway and acceleration limits for low friction ahead.

    With the defaults, on a dry, level road with low curvature, it matches `IDM` below about 25 m/s
    while the acceleration of `IDM` is within the axle friction limits.

    Attributes:
        idm: The underlying car-following controller.
        grip_fraction: Fraction of the friction limit used for braking and cornering.
        max_stopping_distance: Stopping distance (m) at `grip_fraction` that bounds the speed.
        sensor: The friction and grade preview.
        period: Ticks of 1/60 s between decisions.
    """

    idm: IDM = struct.field(default_factory=IDM)
    grip_fraction: Number = 0.5  # fraction of the friction limit used for braking and cornering
    max_stopping_distance: Number = 60.0  # m, when braking at `grip_fraction`
    sensor: Sensor = struct.field(pytree_node=False, default=Sensor())
    period: int = struct.field(pytree_node=False, default=1)

    def init(self, observation: Observation, key: Array) -> None:
        """Return `None`: the controller is stateless."""
        return None

    def act(self, observation: Observation, memory: None, key: Array) -> tuple[Command, None]:
        """Return the command for `observation`, and `None`. `memory` and `key` are unused."""
        ego, preview, idm = observation.ego, observation.preview, self.idm
        friction_acceleration = jnp.maximum(
            preview.mu * ego.vehicle.tire.mu * GRAVITY, MIN_ACCELERATION_LIMIT
        )
        grade_acceleration = preview.grade * GRAVITY
        available_deceleration = jnp.maximum(
            self.grip_fraction * friction_acceleration + grade_acceleration, MIN_ACCELERATION_LIMIT
        )
        min_deceleration = jnp.minimum(min_leading_axis(available_deceleration), idm.deceleration)

        # Increase the headway when the available deceleration is below `idm.deceleration`.
        headway = ego.headway * jnp.sqrt(jnp.minimum(idm.deceleration / min_deceleration, 4.0))
        # `preview.grade` already includes the map's grade.
        flat_route = observation.route.replace(elevation_profiles=None)
        adjusted_observation = observation.replace(
            ego=ego.replace(headway=headway), route=flat_route
        )
        command, _ = idm.replace(deceleration=min_deceleration).act(adjusted_observation, None, key)

        vehicle = ego.vehicle
        traction_acceleration = MAX_FRICTION_FRACTION * _compute_axle_limit(
            friction_acceleration, vehicle.front_drive_share, vehicle
        )
        resistance_deceleration = grade_acceleration + vehicle.rolling_resistance * GRAVITY
        speed_excess = ego.speed - self._compute_planned_speed(
            observation,
            friction_acceleration,
            available_deceleration,
            resistance_deceleration > traction_acceleration,
        )
        acceleration = jnp.minimum(
            command.acceleration,
            jnp.maximum(-SPEED_GAIN * speed_excess, -available_deceleration[0]),
        )

        drive_limit = jnp.clip(
            resistance_deceleration[0],
            DRIVE_FRICTION_FRACTION / MAX_FRICTION_FRACTION * traction_acceleration[0],
            traction_acceleration[0],
        )
        braking_limit = MAX_FRICTION_FRACTION * _compute_axle_limit(
            friction_acceleration[0], vehicle.front_brake_share, vehicle
        )
        is_stalled = (ego.speed < STALL_SPEED) & (
            resistance_deceleration[0] > traction_acceleration[0]
        )
        acceleration = jnp.where(
            is_stalled,
            -vehicle.max_braking,
            jnp.clip(acceleration + grade_acceleration[0], -braking_limit, drive_limit),
        )
        return command.replace(acceleration=acceleration), None

    def _compute_planned_speed(
        self,
        observation: Observation,
        friction_acceleration: Array,
        available_deceleration: Array,
        exceeds_traction: Array,
    ) -> Array:
        """Return the maximum speed (m/s) that allows braking to the limit of each preview point."""
        distances = self.sensor.distances
        curvature = observation.route.ahead(
            to_leading_axis(distances, friction_acceleration[0])
        ).curvature
        cornering_speed_squared = (
            self.grip_fraction
            * friction_acceleration
            / jnp.maximum(abs_zero_subgradient(curvature), 1e-4)
        )
        # A grade beyond the traction limit requires momentum, so skip the stopping-distance limit.
        limit_squared = jnp.where(
            exceeds_traction.any(axis=0),
            cornering_speed_squared,
            jnp.minimum(
                cornering_speed_squared, 2 * self.max_stopping_distance * available_deceleration
            ),
        )
        planned_deceleration = jnp.minimum(available_deceleration, self.idm.deceleration)
        speed_squared = limit_squared[-1]
        for index in reversed(range(len(distances) - 1)):
            segment_length = distances[index + 1] - distances[index]
            deceleration = jnp.minimum(planned_deceleration[index], planned_deceleration[index + 1])
            # A sample's limit may apply from just after the previous sample.
            segment_limit = jnp.minimum(limit_squared[index], limit_squared[index + 1])
            speed_squared = jnp.minimum(
                segment_limit, speed_squared + 2 * segment_length * deceleration
            )
        return jnp.sqrt(speed_squared)


def _compute_axle_limit(
    friction_acceleration: Array, front_force_fraction: Number, vehicle: Vehicle
) -> Array:
    """Return the acceleration (m/s²) at which an axle saturates, given `front_force_fraction`."""
    front_load_fraction = vehicle.rear_axle / vehicle.wheelbase
    return friction_acceleration / jnp.maximum(
        front_force_fraction / front_load_fraction,
        (1 - front_force_fraction) / (1 - front_load_fraction),
    )
