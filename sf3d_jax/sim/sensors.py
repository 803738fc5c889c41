"""The road preview sensor, which is a controller's only access to the road condition."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from pydantic import AfterValidator, BeforeValidator, Field

from sf3d_jax.core.arrays import Number, draw, to_leading_axis, tree_where
from sf3d_jax.core.config.base import Settings, to_number_list
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.path import PathPoint
from sf3d_jax.sim.road.weather import PAVEMENT_TYPES


def _check_increasing(distances: tuple[float, ...]) -> tuple[float, ...]:
    if list(distances) != sorted(set(distances)):
        raise ValueError(f"must be strictly increasing, got {list(distances)}")
    return distances


class RoadPreview(struct.PyTreeNode):
    """The readings of a `Sensor`. Fields are `[distance, vehicle, *batch]`."""

    mu: Array  # friction coefficient at the vehicle's current speed
    grade: Array  # rise per meter along the route
    water: Array  # m, water depth
    surface: Array  # int, index into `road.weather.PAVEMENT_TYPES`

    @property
    def weather(self) -> Array:
        """SceneFactory's features at the first distance: water in mm, one-hot pavement type."""
        one_hot = (self.surface[0] == index for index in range(len(PAVEMENT_TYPES)))
        return jnp.stack([self.water[0] * 1000, *one_hot])


class Sensor(Settings):
    """Settings of a road preview along the route.

    A controller with a `sensor` attribute receives the readings in `observation.preview`. The
    defaults are those of the paper: six noise-free readings.
    """

    distances: Annotated[
        tuple[Annotated[float, Field(ge=0, le=1000)], ...],
        Field(min_length=1, max_length=64),
        BeforeValidator(to_number_list),
        AfterValidator(_check_increasing),
    ] = (0.0, 5.0, 10.0, 20.0, 30.0, 40.0)
    """Distances along the route at which the road is sampled, in m, strictly increasing."""
    mu_noise: float = Field(0.0, ge=0, le=10)
    """Standard deviation of the independent noise on each friction reading."""
    grade_noise: float = Field(0.0, ge=0, le=1)
    """Standard deviation of the independent noise on each grade reading, in m/m."""
    delay: float = Field(0.0, ge=0, le=10)
    """Latency in s. Readings are relative to the vehicle's position at that earlier time."""
    range: float | None = Field(None, ge=0)
    """Distance in m from which a dry, level road is reported. None is unlimited."""

    def get_history_length(self, period: int) -> int:
        """Return the number of decisions, `period` ticks apart, whose arc lengths are needed."""
        return math.ceil(self.delay * TICK_RATE / period) + 1

    def compute_sample_arc_lengths(self, history: Array, period: int) -> Array:
        """Return the arc lengths to sample, `[distance, vehicle, *batch]` in m.

        Args:
            history: The arc length at each decision, latest first, `[decision, vehicle, *batch]`.
            period: The number of ticks between decisions.
        """
        decision_lag = self.delay * TICK_RATE / period
        newer_progress, older_progress = (
            history[math.floor(decision_lag)],
            history[math.ceil(decision_lag)],
        )
        return (
            newer_progress
            + (older_progress - newer_progress) * (decision_lag % 1)
            + to_leading_axis(self.distances, newer_progress)
        )

    def read_preview(
        self, condition: Condition, points: PathPoint, level: Number, speed: Array, key: Array
    ) -> RoadPreview:
        """Sample the road and apply the noise and the range limit.

        Args:
            condition: The road condition.
            points: The route points to sample, `[distance, vehicle, *batch]`.
            level: The road level at `points`, in m.
            speed: The vehicle speeds in m/s, `[vehicle, *batch]`.
            key: One PRNG key per world.

        Returns:
            The readings at `points`.
        """
        mu = condition.sample_friction(points.position, speed=speed, level=level)
        grade = condition.sample_smooth_height(points.position, level)[1].dot(points.tangent)
        water_depth = jnp.zeros_like(mu)
        surface = jnp.zeros(mu.shape, int)
        if water_layer := condition.sample_water(points.position, level):
            water_depth = water_layer.sample_depth(points.position, points.position * 0.0)
            surface = surface + water_layer.surface
        if self.mu_noise or self.grade_noise:
            noise = draw(jax.random.normal, key, (2, *mu.shape[:2]))
            mu = jnp.maximum(mu + self.mu_noise * noise[0], 0.0)
            grade = grade + self.grade_noise * noise[1]
        reading = RoadPreview(mu, grade, water_depth, surface)
        if self.range is None:
            return reading
        nominal_readings: Any = (1.0, 0.0, 0.0, 0)
        is_in_range = to_leading_axis(self.distances, mu[0]) < self.range
        return tree_where(is_in_range, reading, RoadPreview(*nominal_readings))
