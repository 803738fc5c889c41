"""Highway templates. The ego's front starts at x = 0, and gaps are bumper to bumper."""

import math

import jax.numpy as jnp
from jax import Array

from sf3d_jax.core.arrays import Number, gather_flat
from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.road.routes import compute_lane_change_blend
from sf3d_jax.sim.scene.actor_kinds import ACTOR_DIMENSIONS
from sf3d_jax.sim.scripting.actions import ChangeOffset, ChangeSpeed
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.setpoint import Shape
from sf3d_jax.sim.scripting.triggers import Below, TimeToCollision, after
from sf3d_jax.tasks.scenarios.common_parameters import WEATHER_PARAMETER
from sf3d_jax.tasks.scenarios.layout import LANE_WIDTH, Layout
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterValues
from sf3d_jax.tasks.scenarios.template import Actor, Scenario, Template, get_kind_index

KPH = 1 / 3.6  # m/s per km/h
CAR_LENGTH, CAR_WIDTH, _ = ACTOR_DIMENSIONS["car"]
OBSTACLE_KINDS = ("car", "truck", "motorcycle", "pedestrian", "cone", "barrier", "cargo")
PULL_OUT_RANGE = (20.0, 70.0)  # m along x, where the overtaking route leaves the ego lane
PULL_IN_RANGE = (160.0, 210.0)  # m along x, where it returns


def build_speed_parameter(
    low: float, high: float, description: str = "initial and desired speed of the ego"
) -> Parameter:
    """Return a speed parameter in m/s that is uniform from `low` to `high`, both in km/h."""
    return Parameter.number([low * KPH, high * KPH], "m/s", description, (0, 55))


def build_distance_parameter(
    distribution: object, description: str, minimum: float = 0.0, maximum: float = 1000.0
) -> Parameter:
    return Parameter.number(distribution, "m", description, (minimum, maximum))


def get_kind_and_length(choices: tuple[str, ...], choice_index: Array) -> tuple[Array, Array]:
    """Return the actor kind index and length (m) of `choices[choice_index]`; `none` is a car."""
    actor_kinds = ["car" if choice == "none" else choice for choice in choices]
    kind_index = gather_flat(
        jnp.array([get_kind_index(kind) for kind in actor_kinds]), choice_index
    )
    length = gather_flat(
        jnp.array([ACTOR_DIMENSIONS[kind][0] for kind in actor_kinds]), choice_index
    )
    return kind_index, length


def build_following(values: ParameterValues) -> Scenario:
    leader_speed = jnp.maximum(values["speed"] + values["speed_difference"], 0.0)
    leader = Actor(values["gap"] + CAR_LENGTH / 2, speed=leader_speed)
    final_speed = jnp.minimum(values["final_speed"], leader_speed)
    braking_action = ChangeSpeed(1, final_speed, rate=values["braking"])
    events = [Event(after(values["delay"]), [braking_action])]
    return Scenario([Actor(speed=values["speed"]), leader], events)


def build_cut_in(values: ParameterValues) -> Scenario:
    cut_in_speed = jnp.maximum(values["speed"] + values["speed_difference"], 0.0)
    duration: Number = values["duration"]
    if "angle" in values:
        max_lateral_speed = jnp.maximum(cut_in_speed * jnp.sin(values["angle"]), 1e-3)
        min_duration = Shape.SINUSOIDAL.peak_rate_factor * values["offset"] / max_lateral_speed
        duration = jnp.maximum(duration, min_duration)
    progress = values["gap"] + CAR_LENGTH / 2
    cut_in_car = Actor(progress, values["offset"] * (1 - 2 * values["side"]), cut_in_speed)
    braking_action = ChangeSpeed(1, 0.0, rate=values["braking"])
    events = [
        Event(None, [ChangeOffset(1, 0.0, duration)]),
        Event(after(duration), [braking_action]),
    ]
    return Scenario([Actor(speed=values["speed"]), cut_in_car], events)


def build_obstacle(values: ParameterValues) -> Scenario:
    kind_index, length = get_kind_and_length(OBSTACLE_KINDS, values["kind"])
    # The obstacle enters the sensor range after about 1 s.
    progress = values["visible"] + values["speed"] + length / 2
    actors = [Actor(speed=values["speed"]), Actor(progress, -values["offset"], kind=kind_index)]
    return Scenario(actors, sensor_range=values["visible"] + length / 2)


def build_overtaking(values: ParameterValues) -> Scenario:
    # At constant speeds, the ego is alongside the slow vehicle halfway through the maneuver.
    passing_x = (PULL_OUT_RANGE[1] + PULL_IN_RANGE[0]) / 2
    speed_ratio = values["slow_speed"] / jnp.maximum(values["speed"], 1.0)
    slow_progress = jnp.maximum(passing_x * (1 - speed_ratio), 8.0)
    slow_offset = 1.5 * LANE_WIDTH - values["width"] - CAR_WIDTH / 2
    slow_car = Actor(slow_progress, slow_offset, values["slow_speed"])
    oncoming_car = Actor(
        passing_x + values["distance"], LANE_WIDTH, values["oncoming_speed"], math.pi
    )
    event = Event(Below(TimeToCollision(2, 0), 4.0), [ChangeSpeed(2, 0.0, rate=values["braking"])])
    return Scenario([Actor(speed=values["speed"], route=1), slow_car, oncoming_car], [event])


def _compute_overtaking_offset(x: FloatArray) -> FloatArray:
    return LANE_WIDTH * (
        compute_lane_change_blend(x, *PULL_OUT_RANGE) - compute_lane_change_blend(x, *PULL_IN_RANGE)
    )


def _build_braking_parameter(distribution: object, description: str) -> Parameter:
    return Parameter.number(distribution, "m/s²", description, (0, 20))


def _build_speed_difference_parameter(distribution: object) -> Parameter:
    return Parameter.number(distribution, "m/s", "speed of actor 1 relative to the ego", (-55, 55))


def _build_duration_parameter(low: float) -> Parameter:
    return Parameter.number([low, 5], "s", "lane change duration", (0.2, 60))


_CUT_IN_PARAMETERS = {
    "speed": build_speed_parameter(60, 120),
    "gap": build_distance_parameter([10, 40], "initial gap to the cut-in car", -CAR_LENGTH),
    "offset": build_distance_parameter(
        {"mean": 3.75, "sd": 0.375, "low": 3, "high": 4.5}, "initial lateral offset", 2, 5
    ),
    "duration": _build_duration_parameter(1.5),
    "speed_difference": _build_speed_difference_parameter(
        {"mean": -5 * KPH, "sd": 7.5 * KPH, "low": -20 * KPH, "high": 10 * KPH}
    ),
    "weather": WEATHER_PARAMETER,
    "side": Parameter.choice(("left", "right"), "initial side of the cut-in car", "left"),
    "braking": _build_braking_parameter(0, "deceleration after the lane change"),
}
_SHARP_CUT_IN_PARAMETERS = _CUT_IN_PARAMETERS | {
    "gap": _CUT_IN_PARAMETERS["gap"].with_distribution([5, 30]),
    "duration": _build_duration_parameter(1.0),
    "angle": Parameter.number(
        [math.radians(5), math.radians(30)], "rad", "maximum cut-in angle", (0.01, 1.5)
    ),
}
_HIGHWAY_LAYOUT = Layout(right=1, left=1)
_CUT_IN_TAGS = ("motorway", "lane change")

HIGHWAY_TEMPLATES = (
    Template(
        "following",
        {
            "speed": build_speed_parameter(30, 120),
            "gap": build_distance_parameter([10, 50], "initial gap to the leader", 0.1),
            "braking": _build_braking_parameter([0, 8], "deceleration of the leader"),
            "speed_difference": _build_speed_difference_parameter(0),
            "delay": Parameter.number(1, "s", "time until the leader brakes", (0, 600)),
            "final_speed": Parameter.number(0, "m/s", "leader speed after braking", (0, 55)),
        },
        build_following,
        _HIGHWAY_LAYOUT,
        duration=15.0,
        tags=("motorway", "braking"),
    ),
    Template("cut-in", _CUT_IN_PARAMETERS, build_cut_in, _HIGHWAY_LAYOUT, tags=_CUT_IN_TAGS),
    Template(
        "sharp-cut-in", _SHARP_CUT_IN_PARAMETERS, build_cut_in, _HIGHWAY_LAYOUT, tags=_CUT_IN_TAGS
    ),
    Template(
        "obstacle",
        {
            "speed": build_speed_parameter(30, 100),
            "kind": Parameter.choice(OBSTACLE_KINDS, "obstacle type"),
            "offset": build_distance_parameter([0, 3], "offset right of the lane center", -10, 10),
            "visible": build_distance_parameter([20, 100], "gap at first detection", 1),
        },
        build_obstacle,
        _HIGHWAY_LAYOUT,
        duration=15.0,
        tags=("motorway", "obstacle"),
    ),
    Template(
        "overtaking",
        {
            "speed": build_speed_parameter(80, 100),
            "slow_speed": build_speed_parameter(30, 60, "speed of the overtaken car"),
            "distance": build_distance_parameter(
                [50, 300], "distance of the oncoming car beyond the passing point"
            ),
            "oncoming_speed": build_speed_parameter(40, 80, "speed of the oncoming car"),
            "width": build_distance_parameter([3.0, 4.3], "usable width beside the slow car", 1, 6),
            "braking": _build_braking_parameter(4, "oncoming car's deceleration below 4 s TTC"),
        },
        build_overtaking,
        Layout(oncoming=1, offset_routes=(_compute_overtaking_offset,)),
        duration=12.0,
        tags=("rural", "oncoming"),
    ),
)
