"""Constant-velocity traffic forecast along each vehicle's heading, for the PDM planner."""

from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, materialize_arrays
from sf3d_jax.core.geometry.boxes import OrientedBox, compute_time_to_collision
from sf3d_jax.sim.observation import Observation

PLANNING_TIME_STEP = 0.1  # s
PLANNING_STEP_COUNT = 40
FORECAST_RADIUS = 50.0  # m


class TrafficForecast(struct.PyTreeNode):
    """Predicted traffic. Fields broadcast to `[other, vehicle, *batch]`."""

    box: OrientedBox  # at the current time
    mask: Array  # bool, within `FORECAST_RADIUS` and not overlapping the ego

    @staticmethod
    def from_observation(observation: Observation) -> TrafficForecast:
        ego_box = observation.ego.box
        traffic_box = observation.traffic.box
        offset = traffic_box.centre - ego_box.centre
        is_relevant = (offset.dot(offset) < FORECAST_RADIUS**2) & (
            compute_time_to_collision(ego_box, traffic_box) > 0
        )
        direction_sign = 1 - 2 * (traffic_box.velocity.dot(traffic_box.heading) < 0)
        velocity = traffic_box.heading * (traffic_box.velocity.length() * direction_sign)
        return materialize_arrays(
            TrafficForecast(
                traffic_box.replace(velocity=velocity), observation.traffic.seen & is_relevant
            )
        )

    def predict_boxes(self, forecast_time: Number) -> OrientedBox:
        return self.box.replace(centre=self.box.centre + self.box.velocity * forecast_time)
