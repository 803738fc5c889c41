"""The controller of scripted lead vehicles in the training worlds."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.features import DEFAULT_DECISION_PERIOD
from sf3d_jax.control.idm import IDM
from sf3d_jax.core.arrays import min_leading_axis
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.vehicle import GRAVITY
from sf3d_jax.sim.sensors import Sensor

HIGH_SPEED_FRACTION = 0.65  # of a cycle
DRIVE_FRICTION_FRACTION, BRAKE_FRICTION_FRACTION = 0.3, 0.6  # of the available friction


class ScriptedLeader(struct.PyTreeNode):
    """Friction-limited IDM that alternates between two speeds. Fields are `[vehicle, *batch]`."""

    high_speed: Array  # m/s, desired in the first part of each cycle
    low_speed: Array  # m/s, desired in the remainder of the cycle; 0 brakes to a stop
    cycle_duration: Array  # s
    phase: Array  # fraction of a cycle elapsed at time 0
    max_deceleration: Array  # m/s²
    period = DEFAULT_DECISION_PERIOD
    sensor = Sensor(distances=(0.0, 10.0))

    def init(self, observation: Observation, key: Array) -> None:
        return None

    def act(self, observation: Observation, memory: None, key: Array) -> tuple[Command, None]:
        cycle_fraction = (observation.time / self.cycle_duration + self.phase) % 1
        is_high_speed = cycle_fraction < HIGH_SPEED_FRACTION
        desired_speed = jnp.where(is_high_speed, self.high_speed, self.low_speed)
        idm = IDM(desired_speed=jnp.maximum(desired_speed, 1.0), acceleration=2.0)
        command, _ = idm.act(observation, None, key)
        friction_acceleration = min_leading_axis(observation.preview.mu) * GRAVITY
        braking_limit = jnp.minimum(
            self.max_deceleration, BRAKE_FRICTION_FRACTION * friction_acceleration
        )
        acceleration = jnp.clip(
            command.acceleration, -braking_limit, DRIVE_FRICTION_FRACTION * friction_acceleration
        )
        acceleration = jnp.where(desired_speed > 0, acceleration, -braking_limit)
        return command.replace(acceleration=acceleration), None
