"""Stanley steering along the route, for controllers."""

from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.scripting.stanley import (
    STANLEY_GAIN,
    STANLEY_SOFTENING_SPEED,
    compute_stanley_steering,
)


class Stanley(struct.PyTreeNode):
    """Stanley steering, which corrects the heading error and the front axle's cross-track error.

    The angle is `heading_error + atan(gain * cross_track_error / (softening + abs(speed)))`.
    """

    gain: Number = STANLEY_GAIN  # 1/s
    softening: Number = STANLEY_SOFTENING_SPEED  # m/s, added to the speed

    def steering(self, observation: Observation) -> Array:
        """Return the steering for `observation` as a fraction of the maximum angle, in [-1, 1]."""
        ego, nearest_point = observation.ego, observation.route.cursor.nearest
        return compute_stanley_steering(
            nearest_point, ego.box, ego.speed, ego.vehicle, self.gain, self.softening
        )
