"""Urban templates.

Crossing actors reach the conflict point `lead` seconds before an ego that keeps a constant speed.
"""

import math

import jax.numpy as jnp

from sf3d_jax.core.arrays import Number, gather_flat
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.scene.signals import Signal
from sf3d_jax.sim.scripting.actions import ChangeOffset, ChangeSpeed, Place, Turn
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.triggers import Below, Gap, after
from sf3d_jax.tasks.scenarios.common_parameters import WEATHER_PARAMETER
from sf3d_jax.tasks.scenarios.highway_templates import (
    CAR_LENGTH,
    build_distance_parameter,
    build_speed_parameter,
    get_kind_and_length,
)
from sf3d_jax.tasks.scenarios.layout import LANE_WIDTH, Layout
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterValues
from sf3d_jax.tasks.scenarios.template import Actor, Scenario, Template

EGO_ARRIVAL_TIME = 5.0  # s, for a constant-speed ego to reach the junction
STOP_LINE_DISTANCE = 7.0  # m before the center of a junction
PARKED_LATERAL_OFFSET = -3.0  # m, the y of a parked vehicle
SIGNAL_STATES = ("green", "amber", "red", "dark")
OCCLUDER_KINDS = ("none", "car", "van")
PEDESTRIAN_MOTIONS = ("crosses", "stops", "turns_back")
RIGHT_ANGLE = math.pi / 2


def build_signal(stop_line_x: Number, state_index: Number, amber_time: Number) -> Signal:
    """Build a signal in the state `SIGNAL_STATES[state_index]`.

    An amber signal is green until `amber_time` (s). No signal changes to green during a scenario.
    """
    phase = gather_flat(jnp.array([0.0, 1000.0, 1003.0, 0.0]), jnp.asarray(state_index))
    phase -= jnp.where(state_index == SIGNAL_STATES.index("amber"), amber_time, 0.0)
    is_dark = state_index == SIGNAL_STATES.index("dark")
    return Signal(stop_line_x, 1000.0, 3.0, 1000.0, phase, dark=is_dark)


def build_intersection(values: ParameterValues) -> Scenario:
    conflict_x = EGO_ARRIVAL_TIME * values["speed"] + STOP_LINE_DISTANCE
    crossing_time = conflict_x / jnp.maximum(values["speed"], 0.1) - values["lead"]
    direction = Vec2.from_angle(values["angle"] * (1 - 2 * values["side"]))
    start_point = direction * (-values["other_speed"] * crossing_time)
    crossing_car = Actor(
        conflict_x + start_point.x, start_point.y, values["other_speed"], direction.angle()
    )
    # The crossing car drives in the right lane of its road.
    junction_x = conflict_x - LANE_WIDTH / 2 / direction.y
    stop_line_x = conflict_x - STOP_LINE_DISTANCE
    signal = build_signal(stop_line_x, values["signal"], EGO_ARRIVAL_TIME - values["warning"])
    ego = Actor(speed=values["speed"])
    return Scenario([ego, crossing_car], signals=[signal], junction=(junction_x, direction.angle()))


def build_pedestrian_actor(
    actor_index: int,
    x: Number,
    speed: Number,
    arrival_time: Number,
    motion_index: Number,
    is_present: Number = True,
) -> tuple[Actor, list[Event]]:
    """Build a pedestrian who crosses from the right, and the events that script the crossing.

    The pedestrian reaches the center of the ego lane at `arrival_time` (s), and then follows
    `PEDESTRIAN_MOTIONS[motion_index]`.
    """
    curb_y = PARKED_LATERAL_OFFSET - 0.5
    start_time = arrival_time + curb_y / speed
    # With a negative `start_time`, the pedestrian has already walked part of the distance.
    y = curb_y + speed * jnp.maximum(-start_time, 0.0)
    events = [
        Event(after(start_time), [ChangeSpeed(actor_index, speed)]),
        Event(
            after(arrival_time),
            [ChangeSpeed(actor_index, 0.0)],
            motion_index == PEDESTRIAN_MOTIONS.index("stops"),
        ),
        Event(
            after(arrival_time + LANE_WIDTH / 2 / speed),
            [Turn(actor_index, -RIGHT_ANGLE)],
            motion_index == PEDESTRIAN_MOTIONS.index("turns_back"),
        ),
    ]
    presence_mask = jnp.asarray(is_present)
    actor = Actor(x, y, bearing=RIGHT_ANGLE, kind="pedestrian", cruise=speed, present=presence_mask)
    return actor, events


def build_parked_vehicle(x: Number, choice_index: Number) -> Actor:
    """Build a parked `OCCLUDER_KINDS[choice_index]` whose front is 1 m before `x`."""
    kind_index, length = get_kind_and_length(OCCLUDER_KINDS, jnp.asarray(choice_index))
    progress = x - 1.0 - length / 2
    return Actor(
        progress, PARKED_LATERAL_OFFSET, kind=kind_index, present=jnp.asarray(choice_index) > 0
    )


def build_pedestrian_crossing(values: ParameterValues) -> Scenario:
    junction_x = EGO_ARRIVAL_TIME * values["speed"]
    x = junction_x + values["start"]
    arrival_time = x / jnp.maximum(values["speed"], 0.1) - values["lead"]
    pedestrian, events = build_pedestrian_actor(
        1, x, values["pace"], arrival_time, values["motion"]
    )
    actors = [Actor(speed=values["speed"]), pedestrian, build_parked_vehicle(x, values["occluder"])]
    return Scenario(actors, events, junction=(junction_x - LANE_WIDTH, RIGHT_ANGLE))


def build_corner_case(values: ParameterValues) -> Scenario:
    """Build a street on which the ego encounters a hazard every few seconds."""
    speed = values["speed"]
    pedestrian, events = build_pedestrian_actor(
        1, 4 * speed, 2.0, 3.7, values["pedestrian"] - 1, values["pedestrian"] > 0
    )
    gap = 2 * speed
    van = Actor(gap + 3.0, speed=speed, kind="van", present=values["cargo"] > 0)
    cargo = Actor(speed=speed, kind="cargo", present=values["cargo"] > 0, hidden=True)
    deceleration_action = ChangeSpeed(4, 0.0, rate=values["sliding"])
    events.append(Event(after(1.5), [Place(4, -3.7, relative_to=3), deceleration_action]))
    oncoming_car = Actor(16 * speed, LANE_WIDTH, speed, math.pi, present=values["oncoming"] > 0)
    swerve_trigger = Below(Gap(0, 5), 7 * speed)
    return_trigger = Below(Gap(0, 5), 3 * speed)
    events.append(Event(swerve_trigger, [ChangeOffset(5, 0.8, 1.5)], values["oncoming"] == 2))
    return_action = ChangeOffset(5, LANE_WIDTH, 1.5)
    events.append(Event(return_trigger, [return_action], values["oncoming"] == 2))
    barrier_left_y = jnp.where(values["works"] == 2, -0.5, -1.5)
    barrier = Actor(9 * speed, barrier_left_y - 1.2, kind="barrier", present=values["works"] > 0)
    occluder = build_parked_vehicle(4 * speed, values["occluder"])
    stop_line_x = 7 * speed + CAR_LENGTH
    return Scenario(
        [Actor(speed=speed), pedestrian, occluder, van, cargo, oncoming_car, barrier],
        events,
        [build_signal(stop_line_x, values["signal"], 4.5)],
        junction=(stop_line_x + STOP_LINE_DISTANCE, RIGHT_ANGLE),
    )


_LEAD_PARAMETER = Parameter.number([-1.5, 1.5], "s", "arrival time ahead of the ego", (-10, 10))
_OCCLUDER_PARAMETER = Parameter.choice(OCCLUDER_KINDS, "parked vehicle occluding the pedestrian")
_SIGNAL_PARAMETER = Parameter.choice(SIGNAL_STATES, "ego's signal state; dark is inoperative")
_STREET_LAYOUT = Layout(oncoming=1)

URBAN_TEMPLATES = (
    Template(
        "intersection",
        {
            "speed": build_speed_parameter(30, 60),
            "angle": Parameter.number(
                [math.radians(60), math.radians(120)], "rad", "heading difference", (0.3, 2.8)
            ),
            "other_speed": build_speed_parameter(
                20, 60, "speed of the crossing car, which ignores the signal"
            ),
            "signal": _SIGNAL_PARAMETER,
            "lead": _LEAD_PARAMETER,
            "warning": Parameter.number(3.5, "s", "time from amber to the ego's arrival", (0, 5)),
            "side": Parameter.choice(("right", "left"), "crossing car's approach side", "right"),
        },
        build_intersection,
        _STREET_LAYOUT,
        duration=12.0,
        tags=("urban", "crossing"),
    ),
    Template(
        "pedestrian",
        {
            "speed": build_speed_parameter(20, 60),
            "pace": Parameter.number([1, 6], "m/s", "pedestrian speed", (0.1, 15)),
            "start": build_distance_parameter([0, 20], "crossing position beyond the junction"),
            "occluder": _OCCLUDER_PARAMETER,
            "lead": _LEAD_PARAMETER,
            "motion": Parameter.choice(PEDESTRIAN_MOTIONS, "pedestrian behavior", "crosses"),
        },
        build_pedestrian_crossing,
        _STREET_LAYOUT,
        duration=12.0,
        tags=("urban", "pedestrian"),
    ),
    Template(
        "corner-case",
        {
            "speed": Parameter.number([30 / 3.6, 50 / 3.6], "m/s", "ego speed", (3, 55)),
            "pedestrian": Parameter.choice(
                ("none", *PEDESTRIAN_MOTIONS), "pedestrian who enters the road after 2 s"
            ),
            "occluder": _OCCLUDER_PARAMETER,
            "cargo": Parameter.choice(("none", "dropped"), "cargo dropped by a leading van"),
            "oncoming": Parameter.choice(("none", "own_lane", "wrong_way"), "oncoming car"),
            "works": Parameter.choice(("none", "beside", "in_lane"), "roadwork barrier"),
            "signal": _SIGNAL_PARAMETER,
            "weather": WEATHER_PARAMETER,
            "sliding": Parameter.number(5, "m/s²", "deceleration of the cargo", (0.1, 20)),
        },
        build_corner_case,
        _STREET_LAYOUT,
        duration=15.0,
        tags=("urban", "corner case"),
    ),
)
