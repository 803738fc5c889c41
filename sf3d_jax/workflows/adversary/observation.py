"""The adversary's observation vector, whose first entries are the risk predictor's inputs."""

from dataclasses import dataclass
from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array

from sf3d_jax.control.features import MAX_FEATURE_MAGNITUDE
from sf3d_jax.core.arrays import abs_zero_subgradient, materialize_arrays, to_leading_axis
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State
from sf3d_jax.tasks.scenarios.extensions import ADVERSARY_INDEX, get_nominal_speed
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues
from sf3d_jax.tasks.scenarios.task import EGO_INDEX

RISK_INPUT_NAMES = ("offset", "heading_error", "speed", "hazard", "nearness", "range_rate")
PROXIMITY_INDEX = RISK_INPUT_NAMES.index("nearness")
HAZARD_RANGE, HAZARD_HALF_WIDTH = 15.0, 2.0  # m ahead, and to either side
ROUTE_LOOKAHEAD_DISTANCES = (0.0, 5.0, 10.0, 20.0, 30.0)  # m of the ego's route
SCALAR_INPUT_NAMES = (
    *("time", "score", "ttc", "own_speed", "usual_speed", "own_offset", "mu", "climb"),
    *("go", "veer", "own_arrival", "ego_arrival", "arrival_lead"),
)


@dataclass(frozen=True)
class AdversaryObservationEncoder:
    """Encodes the observation, including a one-hot vector per free categorical parameter."""

    categorical_sizes: tuple[tuple[str, int], ...]  # name and category count of each parameter

    @staticmethod
    def from_space(space: ParameterSpace) -> AdversaryObservationEncoder:
        sizes = ((name, len(space.parameters[name].choices)) for name in space.free_names)
        return AdversaryObservationEncoder(tuple((name, size) for name, size in sizes if size))

    @property
    def names(self) -> list[str]:
        route = [f"route@{distance:g}" for distance in ROUTE_LOOKAHEAD_DISTANCES]
        vectors = ["ego_velocity", "ego_heading", "ego_near", *route]
        return [
            *RISK_INPUT_NAMES,
            *SCALAR_INPUT_NAMES,
            *(f"{name}.{axis}" for axis in "xy" for name in vectors),
            *(
                f"{name}.{index}"
                for name, category_count in self.categorical_sizes
                for index in range(category_count)
            ),
        ]

    def encode_observation(
        self,
        scene: Scene,
        condition: Condition,
        state: State,
        values: ParameterValues,
        extra_inputs: list[Array],
    ) -> Array:
        """Return the observation `[input, *batch]`.

        `extra_inputs` holds the first three `SCALAR_INPUT_NAMES`, followed by the last action.
        """
        motion, cursor = state.motion, state.cursor
        position, velocity = motion.position.xy, motion.velocity.xy
        heading = materialize_arrays(motion.attitude.to_frame().forward.xy.normalize())
        ego, adversary = (  # each is (position, velocity, heading)
            jax.tree.map(itemgetter(index), (position, velocity, heading))
            for index in (EGO_INDEX, ADVERSARY_INDEX)
        )
        progress = cursor.progress[EGO_INDEX]
        route_progress = progress + to_leading_axis(ROUTE_LOOKAHEAD_DISTANCES, state.tick)
        route_index = scene.actors.route[EGO_INDEX]
        route = scene.routes.paths.sample_point(route_index, route_progress).position
        route = materialize_arrays((route - adversary[0]).seen_from(adversary[2]))
        displacement = (ego[0] - adversary[0]).seen_from(adversary[2])
        vectors = [
            ego[1].seen_from(adversary[2]) * 0.1,
            ego[2].seen_from(adversary[2]),
            Vec2(jnp.tanh(displacement.x / 5), jnp.tanh(displacement.y / 3)),
        ]
        speed = adversary[1].length()
        scalars = [
            *extra_inputs[:3],
            speed / 5,
            get_nominal_speed(scene.actors) / 5,
            jnp.tanh(cursor.offset[ADVERSARY_INDEX] / 3),
            condition.sample_friction(adversary[0], speed=speed) * 2 - 1,
            condition.slope.dot(ego[2]) * 10,
            *extra_inputs[3:],
            *_compute_arrival_times(route, ego[1].length(), speed),
        ]
        rows = [
            compute_risk_inputs(state, heading),
            jnp.stack(scalars),
            jnp.stack([vector.x for vector in vectors]),
            route.x / 15,
            jnp.stack([vector.y for vector in vectors]),
            route.y / 15,
            *(
                values[name] == to_leading_axis(jnp.arange(category_count), state.tick)
                for name, category_count in self.categorical_sizes
            ),
        ]
        observation = jnp.concatenate([materialize_arrays(row * 1.0) for row in rows])
        return jnp.clip(observation, -MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)


def compute_risk_inputs(state: State, heading: Vec2) -> Array:
    """Return ScenePilot's six risk inputs `[6, *batch]`, with speed in units of 10 m/s."""
    motion, cursor = state.motion, state.cursor
    position, velocity = motion.position.xy, motion.velocity.xy
    ego = jax.tree.map(itemgetter(EGO_INDEX), (position, velocity, heading, cursor))
    displacement, relative_velocity = position - ego[0], velocity - ego[1]
    is_other = state.present.at[EGO_INDEX].set(False)
    distance = jnp.where(is_other, displacement.length(), 1e4)
    range_rates = relative_velocity.dot(displacement.normalize())
    range_rate = jnp.take_along_axis(range_rates, distance.argmin(0)[None], 0)[0]
    local_position = displacement.seen_from(ego[2])
    is_ahead = is_other & (local_position.x > 0) & (local_position.x < HAZARD_RANGE)
    hazard = is_ahead & (abs_zero_subgradient(local_position.y) < HAZARD_HALF_WIDTH)
    heading_error = ego[2].seen_from(ego[3].nearest.tangent).angle()
    proximity = 1 / (distance.min(0) + 1)
    return jnp.stack(
        [
            ego[3].offset,
            -heading_error,
            ego[1].length() / 10,
            hazard.any(0),
            proximity,
            jnp.tanh(range_rate / 10),
        ]
    )


def _compute_arrival_times(route: Vec2, ego_speed: Array, adversary_speed: Array) -> list[Array]:
    """Encode both arrival times at the ego route's first crossing of the adversary's x axis."""
    is_crossing = route.y[:-1] * route.y[1:] < 0
    fraction = route.y[:-1] / jnp.where(is_crossing, route.y[:-1] - route.y[1:], 1.0)
    lookahead = to_leading_axis(ROUTE_LOOKAHEAD_DISTANCES, ego_speed)
    distances = (
        jnp.take_along_axis(
            coordinates[:-1] + fraction * (coordinates[1:] - coordinates[:-1]),
            is_crossing.argmax(0)[None],
            0,
        )[0]
        for coordinates in (route.x, lookahead)
    )
    adversary_time, ego_time = (
        distance / jnp.maximum(speed, 0.5)
        for distance, speed in zip(distances, (adversary_speed, ego_speed), strict=True)
    )
    return [
        jnp.tanh(relative_time) * is_crossing.any(0)
        for relative_time in (adversary_time / 4, ego_time / 4, adversary_time - ego_time)
    ]
