"""Traffic settings of the lane closure, and seeded sampling of the initial vehicle states."""

from typing import Annotated, Self

import jax.numpy as jnp
from jax import Array
from pydantic import BeforeValidator, Field, model_validator

from sf3d_jax.core.arrays import fold_in, interpolate_range, sample_uniform, to_leading_axis
from sf3d_jax.core.config.base import (
    MAX_VEHICLES,
    RANGE_VALIDATORS,
    Settings,
    Station,
    to_number_list,
)
from sf3d_jax.sim.road.routes import Routes
from sf3d_jax.sim.scene.scene import Actors
from sf3d_jax.tasks.lane_closure.road import CLOSING_LANE, OPEN_LANE

LaneSpeed = Annotated[float, Field(ge=0, le=60)]  # m/s


class Traffic(Settings):
    """The vehicle count, and the `[low, high]` ranges of the uniformly sampled initial state."""

    vehicles: int = Field(12, ge=1, le=MAX_VEHICLES)
    """Number of vehicles in each world."""
    closing: int | None = Field(None, ge=0)
    """Number of vehicles that start in the closing lane. The default is 5/12 of `vehicles`."""
    first: Annotated[tuple[Station, Station], *RANGE_VALIDATORS] = (20.0, 35.0)
    """Range of the station of each lane's front vehicle, in m. At most `road.merge_start`."""
    gap: Annotated[tuple[Station, Station], *RANGE_VALIDATORS] = (8.0, 20.0)
    """Range of the bumper-to-bumper gap, in m."""
    open_speed: Annotated[tuple[LaneSpeed, LaneSpeed], *RANGE_VALIDATORS] = (2.0, 8.0)
    """Range of the initial speed that all vehicles of the open lane share, in m/s."""
    closing_speed: Annotated[tuple[LaneSpeed, LaneSpeed], *RANGE_VALIDATORS] = (4.0, 10.0)
    """Range of the initial speed that all vehicles of the closing lane share, in m/s."""
    headways: Annotated[
        tuple[Annotated[float, Field(gt=0, le=10)], ...],
        BeforeValidator(to_number_list),
        Field(min_length=1, max_length=100),
    ] = (1.0, 1.5, 2.0)
    """Desired time headways in s. Each world samples one of them."""

    @model_validator(mode="after")
    def _validate_queues(self) -> Self:
        if self.closing_lane_count > self.vehicles:
            raise ValueError(f"closing ({self.closing}) must be at most vehicles ({self.vehicles})")
        if self.gap[0] <= 0:
            raise ValueError(f"gap must be positive, got {self.gap[0]:g} m")
        return self

    @property
    def closing_lane_count(self) -> int:
        """The number of vehicles that start in the closing lane."""
        return (self.vehicles * 5 + 6) // 12 if self.closing is None else self.closing

    @property
    def lane_indices(self) -> list[int]:
        """The lane of each vehicle: the open lane first, and each lane from front to back."""
        open_lane_count = self.vehicles - self.closing_lane_count
        return [OPEN_LANE] * open_lane_count + [CLOSING_LANE] * self.closing_lane_count

    def compute_rearmost_station(self, length: float) -> float:
        """Compute a lower bound on the initial station of any part of a vehicle.

        Args:
            length: Length of the longest vehicle, in m.

        Returns:
            The station in m.
        """
        queue_size = max(self.lane_indices.count(OPEN_LANE), self.lane_indices.count(CLOSING_LANE))
        return self.first[0] - (queue_size - 1) * (self.gap[1] + length) - length


def sample_actors(
    traffic: Traffic, routes: Routes, progress_offsets: Array, length: Array, key: Array
) -> Actors:
    """Sample each world's vehicles. `progress_offsets` is each route's progress at station 0.

    `length` is `[vehicle, *batch]` in m. Raising `traffic.vehicles` appends vehicles to the back
    of each queue and leaves the samples of the others unchanged.
    """
    # One generator call. Row 0: headway; row 1: lane speeds; then one row per queue position.
    uniform_samples = sample_uniform(fold_in(key, 0), (traffic.vehicles + 2, 2))

    presets = jnp.asarray(traffic.headways)
    headway = presets[
        jnp.minimum((uniform_samples[0, 0] * len(presets)).astype(int), len(presets) - 1)
    ]
    progress, speed = [], []
    speed_ranges = {OPEN_LANE: traffic.open_speed, CLOSING_LANE: traffic.closing_speed}
    for lane, speed_range in speed_ranges.items():
        if vehicle_count := traffic.lane_indices.count(lane):
            lengths = length[traffic.lane_indices.index(lane) :][:vehicle_count]
            gaps = interpolate_range(traffic.gap, uniform_samples[3 : vehicle_count + 2, lane])
            spacing = gaps + (lengths[1:] + lengths[:-1]) / 2
            front_progress = progress_offsets[lane] + interpolate_range(
                traffic.first, uniform_samples[2:3, lane]
            )
            progress.append(
                jnp.concatenate([front_progress, front_progress - jnp.cumsum(spacing, axis=0)])
            )
            lane_speed = interpolate_range(speed_range, uniform_samples[1, lane])
            speed.append(jnp.broadcast_to(lane_speed, lengths.shape))
    route = to_leading_axis(traffic.lane_indices, headway)
    return Actors.on_routes(
        routes, route, jnp.concatenate(progress), jnp.concatenate(speed), headway
    )
