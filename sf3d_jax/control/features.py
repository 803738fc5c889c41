"""Encoding of observations as network inputs, and conversion of actions to commands.

Scale factors are fixed, so there are no running statistics. Every input of a route-following
policy is zero for a vehicle at 8 m/s on a dry, level, straight and empty road.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_serializer

from sf3d_jax.control.frenet_neighbors import (
    MAX_SECTOR_GAP,
    SECTORS,
    SectorNeighbors,
    find_sector_neighbors,
)
from sf3d_jax.control.scenery import (
    GOAL_FEATURES,
    NEIGHBOR_FEATURES,
    POINT_FEATURES,
    Scenery,
    build_set_feature_names,
)
from sf3d_jax.core.arrays import abs_zero_subgradient, materialize_arrays, to_leading_axis
from sf3d_jax.core.config.base import Settings
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.observation import EgoObservation, Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.road.weather import PAVEMENT_TYPES
from sf3d_jax.sim.scene.signals import Light, create_empty_signal
from sf3d_jax.sim.sensors import Sensor

ACTION_NAMES = ("pedal", "steering")  # each in [-1, 1]
DEFAULT_DECISION_PERIOD = 6  # ticks between decisions (10 Hz)
MAX_FEATURE_MAGNITUDE = 5.0  # inputs are clipped to this magnitude
LOOKAHEAD_DISTANCES = (0.0, 5.0, 10.0, 20.0, 30.0, 40.0)  # m
MAX_MERGE_DISTANCE = 100.0  # m
DEFAULT_DESIRED_SPEED = 17.0  # m/s, used if the route has no speed
HALF_LOCK_SPEED = 8.0  # m/s at which a steering action of 1 gives half the maximum angle


class Features(struct.PyTreeNode):
    """An observation and the derived quantities that network inputs and rewards share."""

    observation: Observation
    nearest: SectorNeighbors
    heading: Vec2  # unit vector, vehicle heading in the route frame
    last_action: Array  # [2, vehicle, *batch]
    scenery: Scenery | None = None  # ego-frame observation; set if `FeatureConfig.goal` is set

    @staticmethod
    def from_observation(
        observation: Observation, last_action: Array, sight: Sight | None = None
    ) -> Features:
        """Derive the features of `observation`. `scenery` is computed only if `sight` is set."""
        heading = observation.ego.box.heading.seen_from(observation.route.cursor.nearest.tangent)
        scenery = None if sight is None else Scenery.of(observation, sight)
        return Features(
            observation, find_sector_neighbors(observation), heading, last_action, scenery
        )


# Feature names, and a function that returns their values as `[feature, vehicle, *batch]`.
FeatureBlock = tuple[list[str], Callable[[Features], Array]]


def _parse_toggle(value: object) -> object:
    """Map a true `value` to default settings (`{}`), and a false one or "none" to `None`."""
    if isinstance(value, str) and value.lower() == "none":
        return None
    if isinstance(value, str | bool):
        with suppress(ValidationError):
            return {} if TypeAdapter(bool).validate_python(value) else None
    return value


class FeatureConfig(Settings):
    """The network's optional inputs and its decision period."""

    preview: Annotated[Sensor | None, BeforeValidator(_parse_toggle)] = None
    """Sensor for friction and grade ahead: `true` (default sensor), `false` or sensor keys."""
    wheel_slip: bool = False
    """Include the slip ratio of each axle, computed from the wheel speeds."""
    last_action: bool = False
    """Include the previous action."""
    weather: bool = False
    """Include the water depth and pavement type at the sensor's first distance."""
    rules: bool = False
    """Include the route's desired speed and the proximity of an amber or red signal."""
    goal: Annotated[Sight | None, BeforeValidator(_parse_toggle)] = None
    """Select the goal task: goal, road-point and neighbor inputs replace the route-based inputs."""
    period: int = Field(DEFAULT_DECISION_PERIOD, ge=1, le=60)
    """Ticks of 1/60 s between decisions."""

    @model_serializer(mode="wrap")
    def _omit_unused_keys(self, serialize_model: Callable[[FeatureConfig], dict[str, Any]]) -> Any:
        """Omit unset optional keys, so that they do not affect other policies' stored files."""
        unused_keys = {"goal", "period"} - self.model_fields_set if self.goal is None else set()
        unused_keys |= set() if self.rules else {"rules"} - self.model_fields_set
        return {
            key: value for key, value in serialize_model(self).items() if key not in unused_keys
        }

    @property
    def set_shapes(self) -> tuple[tuple[int, int], ...]:
        """`(member count, features per member)` of each input set. Sets are the last inputs."""
        if self.goal is None:
            return ()
        point_shape = self.goal.points, len(POINT_FEATURES)
        neighbor_shape = self.goal.neighbours, len(NEIGHBOR_FEATURES)
        return point_shape, neighbor_shape

    @property
    def sensor(self) -> Sensor | None:
        return self.preview or (Sensor(distances=(0.0,)) if self.weather else None)

    @property
    def names(self) -> list[str]:
        return [name for names, _ in self._build_blocks() for name in names]

    def encode(self, features: Features) -> Array:
        """Encode `features` as `[vehicle, *batch, input]`, in the order of `names`."""
        blocks = [
            materialize_arrays(encode_block(features)) for _, encode_block in self._build_blocks()
        ]
        rows = jnp.clip(jnp.concatenate(blocks), -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
        return jnp.moveaxis(materialize_arrays(rows), 0, -1)

    def _build_blocks(self) -> list[FeatureBlock]:
        blocks: list[FeatureBlock] = [
            (["speed", "lateral_speed", "yaw_rate", "steering_angle"], _encode_ego)
        ]
        if self.goal is None:
            return [*blocks, *self._build_route_blocks(), *self._build_optional_blocks()]
        point_names = build_set_feature_names("point", POINT_FEATURES, self.goal.points)
        neighbor_names = build_set_feature_names(
            "neighbour", NEIGHBOR_FEATURES, self.goal.neighbours
        )
        return [
            *blocks,
            (list(GOAL_FEATURES), _bind_scenery(Scenery.encode_goal)),
            *self._build_optional_blocks(),
            (point_names, _bind_scenery(Scenery.encode_points)),
            (neighbor_names, _bind_scenery(Scenery.encode_neighbors)),
        ]

    def _build_route_blocks(self) -> list[FeatureBlock]:
        def prefix_sectors(field: str) -> list[str]:
            return [f"{sector}.{field}" for sector in SECTORS]

        def compute_proximity(features: Features) -> Array:
            return 1 - features.nearest.gap / MAX_SECTOR_GAP

        # Policy files store these names. "nearness" and "closeness" are linear and eighth-power
        # proximity, "side" is lateral offset, and "drift" is lateral speed.
        return [
            (["offset", "heading_sin", "heading_cos", "merge_near", "merge_left"], _encode_route),
            ([f"curvature@{distance:g}" for distance in LOOKAHEAD_DISTANCES], _encode_curvature),
            (prefix_sectors("nearness"), compute_proximity),
            (prefix_sectors("closeness"), lambda features: compute_proximity(features) ** 8),
            (prefix_sectors("side"), lambda features: features.nearest.side / 4),
            (prefix_sectors("speed"), lambda features: features.nearest.speed / 5),
            (prefix_sectors("drift"), lambda features: features.nearest.drift / 2),
            (prefix_sectors("joins"), lambda features: features.nearest.joins),
        ]

    def _build_optional_blocks(self) -> list[FeatureBlock]:
        blocks: list[FeatureBlock] = []
        if self.preview:
            suffixes = [f"@{distance:g}" for distance in self.preview.distances]
            blocks.append((["mu" + suffix for suffix in suffixes], _encode_friction))
            blocks.append((["grade" + suffix for suffix in suffixes], _encode_grade))
        if self.wheel_slip:
            blocks.append((["front_slip", "rear_slip"], _encode_wheel_slip))
        if self.last_action:
            blocks.append(
                ([f"last_{name}" for name in ACTION_NAMES], lambda features: features.last_action)
            )
        if self.weather:
            blocks.append((["water", *PAVEMENT_TYPES], _encode_weather))
        if self.rules:
            blocks.append((["wanted_speed", "amber", "red"], _encode_rules))
        return blocks


def convert_action_to_command(action: Array, ego: EgoObservation) -> Command:
    """Convert `action`, `[2, vehicle, *batch]` in [-1, 1], to a command for `ego`.

    The pedal ranges from full braking to full throttle. Steering is scaled down with speed, so
    that an action produces a similar lateral force at any speed.
    """
    pedal, steering = action
    acceleration_limit = jnp.where(pedal > 0, ego.vehicle.max_acceleration, ego.vehicle.max_braking)
    return Command(pedal * acceleration_limit, steering * _compute_steering_scale(ego))


def _compute_steering_scale(ego: EgoObservation) -> Array:
    return 1 / (1 + (ego.speed / HALF_LOCK_SPEED) ** 2)


def _bind_scenery(encode_block: Callable[[Any], Array]) -> Callable[[Features], Array]:
    return lambda features: encode_block(features.scenery)


def _encode_ego(features: Features) -> Array:
    ego = features.observation.ego
    steering = ego.steering_angle / (ego.vehicle.steering_lock * _compute_steering_scale(ego))
    return jnp.stack([ego.speed / 8 - 1, ego.lateral_speed, ego.yaw_rate * 4, steering])


def _encode_route(features: Features) -> Array:
    route = features.observation.route
    proximity = jnp.clip(1 - route.to_merge / MAX_MERGE_DISTANCE, 0.0, 1.0) * route.merging
    remaining_distance = jnp.clip(route.to_merged / MAX_MERGE_DISTANCE, 0.0, 1.0) * proximity
    return jnp.stack(
        [
            route.cursor.offset,
            features.heading.y * 10,
            features.heading.x - 1,
            proximity,
            remaining_distance,
        ]
    )


def _encode_curvature(features: Features) -> Array:
    distances = to_leading_axis(LOOKAHEAD_DISTANCES, features.observation.ego.speed)
    return features.observation.route.ahead(distances).curvature * 100


def _encode_friction(features: Features) -> Array:
    # Logarithmic scale: the step from mu 0.1 to 0.2 matters as much as that from 0.5 to 1.
    return -jnp.log(jnp.maximum(features.observation.preview.mu, 0.01)) / 2


def _encode_grade(features: Features) -> Array:
    return features.observation.preview.grade * 10


def _encode_weather(features: Features) -> Array:
    water_depth_mm, default_pavement, *other_pavements = features.observation.preview.weather
    return jnp.stack([water_depth_mm / 4, default_pavement - 1, *other_pavements])


def _encode_rules(features: Features) -> Array:
    observation = features.observation
    signal = observation.signal or create_empty_signal(observation.ego.speed)
    proximity = jnp.maximum(1 - signal.distance / MAX_MERGE_DISTANCE, 0.0)
    speed_deviation = (
        0 * proximity + observation.route.speed(DEFAULT_DESIRED_SPEED) / DEFAULT_DESIRED_SPEED - 1
    )
    light_rows = (proximity * (signal.light == int(light)) for light in (Light.AMBER, Light.RED))
    return jnp.stack([4 * speed_deviation, *light_rows])


def _encode_wheel_slip(features: Features) -> Array:
    ego = features.observation.ego
    tread_speed = (ego.wheel_spin[::2] + ego.wheel_spin[1::2]) * (ego.vehicle.wheel_radius / 2)
    slip = (tread_speed - ego.speed) / jnp.maximum(abs_zero_subgradient(ego.speed), 2.0)
    return 2 * slip / (abs_zero_subgradient(slip) + 0.2)
