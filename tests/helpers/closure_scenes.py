"""Manually specified three-vehicle scenes on the lane-closure road."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from sf3d_jax import IDM, Actors, Command, LaneClosure, Scene, Team, Vehicle, rollout

CLOSURE = LaneClosure()
OPEN_LANE, CLOSING_LANE = 0, 1
EPISODE_DURATION = 30  # s
DEFAULT_VEHICLE_FIELDS = {
    "lane": OPEN_LANE,
    "x": 0.0,
    "speed": 10.0,
    "uses_idm": False,  # selects IDM instead of `ConstantCommandController`
    "acceleration": 0.13,  # m/s², offsets the driving resistance at 10 m/s
    "steering": 0.0,
    "nan_start_time": np.inf,  # s, the time from which the commanded acceleration is NaN
    "dynamic": True,
    "enters": 0,  # entry tick
    "leaves": 10**6,  # exit tick
    "has_high_center_of_mass": False,
    "headway": 1.5,
}
ABSENT_VEHICLE = {"leaves": 0}


class ConstantCommandController(struct.PyTreeNode):
    """Outputs a constant command, whose acceleration is NaN from `nan_start_time` (s)."""

    acceleration: jax.Array
    steering: jax.Array
    nan_start_time: jax.Array
    period = 6

    def init(self, observation, key):
        return jnp.zeros((), int)

    def act(self, observation, decision_count, key):
        nan_or_zero = jnp.where(observation.time >= self.nan_start_time, jnp.nan, 0.0)
        return Command(self.acceleration + nan_or_zero, self.steering), decision_count + 1


@jax.jit
def _simulate_episode(fields, failure_ends_world):
    routes = CLOSURE.routes
    progress = fields["x"] + 150
    actors = Actors.on_routes(routes, fields["lane"], progress, fields["speed"], fields["headway"])
    overrides = {name: fields[name] for name in ("dynamic", "enters", "leaves")}
    actors = actors.replace(driver=fields["uses_idm"] * 1, **overrides)
    vehicle = Vehicle(
        centre_height=jnp.where(fields["has_high_center_of_mass"], 1.2, 0.55),
        height=jnp.where(fields["has_high_center_of_mass"], 2.6, 1.45),
        roll_inertia=jnp.where(fields["has_high_center_of_mass"], 1100.0, 550.0),
    )
    command_fields = fields["acceleration"], fields["steering"], fields["nan_start_time"]
    team = Team((ConstantCommandController(*command_fields), IDM()))
    task = CLOSURE.task().replace(failure_ends_world=failure_ends_world)
    scene = Scene(routes, actors, vehicle, jax.random.key(0))
    return rollout(
        scene, CLOSURE.condition(), team, task, EPISODE_DURATION, lambda episode: episode.state
    )


def simulate_vehicles(*vehicles, failure_ends_world=False):
    """Return the final episode and the state after each 0.1 s.

    Each of the one to three `vehicles` is a dict that overrides `DEFAULT_VEHICLE_FIELDS`.
    """
    padded_vehicles = (*vehicles, ABSENT_VEHICLE, ABSENT_VEHICLE)[:3]
    rows = [DEFAULT_VEHICLE_FIELDS | overrides for overrides in padded_vehicles]
    fields = {
        name: np.array([row[name] for row in rows], type(default))
        for name, default in DEFAULT_VEHICLE_FIELDS.items()
    }
    return jax.device_get(_simulate_episode(fields, failure_ends_world))
