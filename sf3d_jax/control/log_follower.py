"""A controller that tracks a logged trajectory through the vehicle dynamics."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.idm import IDM
from sf3d_jax.core.arrays import Number
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.physics.drivetrain import Command


class LogFollower(struct.PyTreeNode):
    """PD controller for the logged arc length along the route. It ignores other vehicles.

    `idm` provides the steering, and the acceleration where the log has no valid sample.
    """

    position_gain: Number = 3.0  # 1/s²
    speed_gain: Number = 3.0  # 1/s
    idm: IDM = struct.field(default_factory=IDM)
    period: int = struct.field(pytree_node=False, default=1)

    def init(self, observation: Observation, key: Array) -> None:
        """Return `None`: the controller is stateless."""
        return None

    def act(self, observation: Observation, memory: None, key: Array) -> tuple[Command, None]:
        """Return the command for `observation`, and `None`. `memory` and `key` are unused."""
        command, _ = self.idm.act(observation, None, key)
        if (logged_state := observation.route.logged_state) is None:
            return command, None
        position_error = logged_state.arc_length - observation.route.cursor.progress
        speed_error = logged_state.route_speed - observation.ego.speed
        acceleration = (
            logged_state.acceleration
            + self.speed_gain * speed_error
            + self.position_gain * position_error
        )
        acceleration = observation.route.add_grade_compensation(acceleration)
        acceleration = jnp.where(logged_state.is_valid > 0, acceleration, command.acceleration)
        return command.replace(acceleration=acceleration), None
