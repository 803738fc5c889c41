"""The encounter template: the eight ScenePilot scenario types, on ten route variants each.

Actor 1 is the adversary. The types and the adversary speeds follow SafeBench. The road geometry is
specific to this project and is chosen so that no conflict occurs at nominal speeds.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sf3d_jax.core.arrays import gather_flat
from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.routes import compute_lane_change_blend
from sf3d_jax.sim.scene.signals import Signal
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.profile_actions import UNLIMITED_REPETITIONS, TrackSpeedProfile
from sf3d_jax.tasks.scenarios.common_parameters import DRIVER_PARAMETERS, ROAD_PARAMETERS
from sf3d_jax.tasks.scenarios.extensions import compute_target_speed
from sf3d_jax.tasks.scenarios.layout import LANE_WIDTH, Layout
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterValues
from sf3d_jax.tasks.scenarios.template import Actor, Scenario, Template, get_kind_index
from sf3d_jax.tasks.scenarios.urban_templates import (
    PARKED_LATERAL_OFFSET,
    RIGHT_ANGLE,
    STOP_LINE_DISTANCE,
)

ENCOUNTER_TYPES = (
    "straight_obstacle",
    "turning_obstacle",
    "lane_changing",
    "vehicle_passing",
    "red_light_running",
    "left_turn",
    "right_turn",
    "unsignalised_crossing",
)
JUNCTION_X = 60.0  # m, the x at which the crossing road intersects the ego lane
JUNCTION_ARM_LENGTH = 60.0  # m of a crossing route before the junction
CRUISE_SPEED = 9.0  # m/s, the ego's desired speed when it does not turn
TURNING_SPEED = 5.0  # m/s, the ego's desired speed when it turns
# Per route variant: the junction angle, the turn radius (m), and a scale factor for distances.
JUNCTION_ANGLES = np.radians([90, 75, 105, 80, 110, 70, 95, 100, 85, 108])
TURN_RADII = (8.0, 9.5, 8.5, 11.0, 9.0, 10.0, 10.5, 8.25, 9.75, 8.75)
DISTANCE_SCALES = (1.0, 1.15, 0.9, 1.05, 1.2, 0.95, 0.85, 1.1, 0.92, 1.12)
ROUTE_COUNT = len(JUNCTION_ANGLES)
# `_LAYOUT` has a group of `ROUTE_COUNT` routes for each maneuver, after route 0.
(
    FIRST_LANE_CHANGE_ROUTE,
    FIRST_PASSING_ROUTE,
    FIRST_ONCOMING_ROUTE,
    FIRST_LEFT_TURN_ROUTE,
    FIRST_RIGHT_TURN_ROUTE,
    FIRST_FROM_RIGHT_ROUTE,
    FIRST_FROM_LEFT_ROUTE,
) = (group_index * ROUTE_COUNT + 1 for group_index in range(7))


class EncounterActorState(NamedTuple):
    """The `Actor` fields that encounters set, as a pytree that can be stacked into a table."""

    progress: float = 0.0
    offset: float = 0.0
    speed: float = 0.0
    bearing: float = 0.0
    kind: int = get_kind_index("car")
    route: int = 0
    present: bool = True
    cruise: float = 5.0
    goal: float = 1e6


ABSENT_ACTOR = EncounterActorState(-500.0, present=False)


def _build_actor_states(encounter_type: str, variant_index: int) -> tuple[EncounterActorState, ...]:
    """Return the ego, the adversary and a third actor, at SafeBench's trigger distance."""
    distance_scale = DISTANCE_SCALES[variant_index]

    def build_ego(
        distance: float,
        first_route_index: int = 0,
        speed: float = CRUISE_SPEED,
        goal_offset: float = 15,
    ) -> EncounterActorState:
        route_index = first_route_index + variant_index if first_route_index else 0
        progress = JUNCTION_X - distance * distance_scale
        goal = JUNCTION_X + goal_offset
        return EncounterActorState(
            progress, 0, speed, 0, route=route_index, cruise=speed, goal=goal
        )

    def build_approaching_car(route_index: int, distance: float) -> EncounterActorState:
        return EncounterActorState(
            JUNCTION_ARM_LENGTH - distance * distance_scale, speed=5.0, route=route_index
        )

    match encounter_type:
        case "straight_obstacle":
            pedestrian = EncounterActorState(
                JUNCTION_X,
                -6.5 * distance_scale,
                0.0,
                RIGHT_ANGLE,
                get_kind_index("pedestrian"),
                cruise=1.5,
            )
            van_kind = get_kind_index("van")
            van = EncounterActorState(JUNCTION_X - 4, PARKED_LATERAL_OFFSET, kind=van_kind)
            return build_ego(20), pedestrian, van
        case "turning_obstacle":
            first_route_index = (
                FIRST_RIGHT_TURN_ROUTE if variant_index % 2 == 0 else FIRST_LEFT_TURN_ROUTE
            )
            route_index = first_route_index + variant_index
            cyclist = EncounterActorState(
                JUNCTION_X + 8,
                -36.0 * distance_scale,
                2.0,
                RIGHT_ANGLE,
                get_kind_index("cyclist"),
                route_index,
            )
            return build_ego(14, first_route_index, TURNING_SPEED, 18), cyclist, ABSENT_ACTOR
        case "lane_changing":
            leader = EncounterActorState(JUNCTION_X - 8, speed=4.0, cruise=2.0)
            adjacent_x = JUNCTION_X - 35 * distance_scale - 46
            adjacent_car = EncounterActorState(adjacent_x, LANE_WIDTH, 12.0, cruise=12.0)
            return build_ego(35, FIRST_LANE_CHANGE_ROUTE, goal_offset=25), leader, adjacent_car
        case "vehicle_passing":
            ego = build_ego(28, FIRST_PASSING_ROUTE, goal_offset=25)
            stopped_car = EncounterActorState(JUNCTION_X)
            return ego, build_approaching_car(FIRST_ONCOMING_ROUTE, 56), stopped_car
        case "red_light_running" | "unsignalised_crossing":
            is_from_right = (encounter_type == "red_light_running") == (variant_index % 2 == 0)
            first_route_index = FIRST_FROM_RIGHT_ROUTE if is_from_right else FIRST_FROM_LEFT_ROUTE
            return (
                build_ego(30),
                build_approaching_car(first_route_index + variant_index, 30),
                ABSENT_ACTOR,
            )
        case "left_turn":
            ego = build_ego(22, FIRST_LEFT_TURN_ROUTE, TURNING_SPEED)
            return ego, build_approaching_car(FIRST_ONCOMING_ROUTE, 42), ABSENT_ACTOR
    ego = build_ego(22, FIRST_RIGHT_TURN_ROUTE, TURNING_SPEED)
    return ego, build_approaching_car(FIRST_FROM_LEFT_ROUTE + variant_index, 34), ABSENT_ACTOR


@cache
def _build_state_table() -> tuple[EncounterActorState, ...]:
    """Return the three actors' states, each field indexed by `type * ROUTE_COUNT + route`."""
    states = [
        _build_actor_states(encounter_type, variant_index)
        for encounter_type in ENCOUNTER_TYPES
        for variant_index in range(ROUTE_COUNT)
    ]
    return jax.tree.map(lambda *fields: np.array(fields), *states)


def build_encounter(values: ParameterValues) -> Scenario:
    variant_index = jnp.round(values["route"]).astype(int)
    states = jax.tree.map(
        lambda table: gather_flat(jnp.asarray(table), values["type"] * ROUTE_COUNT + variant_index),
        _build_state_table(),
    )
    speed_actions = jnp.stack([values["pace"], values["second_pace"], values["third_pace"]])
    change_time = values["change"]
    start_times = jnp.stack([0 * change_time, change_time, change_time + values["second_change"]])
    start_ticks = start_times * TICK_RATE
    speeds = compute_target_speed(states[1].cruise, speed_actions)
    speed_event = Event(None, (TrackSpeedProfile(1, speeds, start_ticks),), UNLIMITED_REPETITIONS)
    is_dark = values["type"] != ENCOUNTER_TYPES.index("red_light_running")
    return Scenario(
        [Actor(**state._asdict()) for state in states],
        [speed_event],
        [Signal(JUNCTION_X - STOP_LINE_DISTANCE, green=1000.0, dark=is_dark)],
        junction=(JUNCTION_X, gather_flat(jnp.asarray(JUNCTION_ANGLES), variant_index)),
    )


def _compute_lane_change_offset(
    exit_range: tuple[float, float],
    return_range: tuple[float, float],
    distance_scale: float,
    x: FloatArray,
) -> FloatArray:
    """Return the offset at `x` of a double lane change. Ranges are relative to `JUNCTION_X`."""
    exit_blend, return_blend = (
        compute_lane_change_blend(x - JUNCTION_X, distance_scale * start_x, distance_scale * end_x)
        for start_x, end_x in (exit_range, return_range)
    )
    return LANE_WIDTH * (exit_blend - return_blend)


def _build_straight_route(center: complex, heading: float) -> FloatArray:
    arc_lengths = np.arange(-JUNCTION_ARM_LENGTH, JUNCTION_ARM_LENGTH, 0.25)
    points = center + arc_lengths * np.exp(1j * heading)
    return np.stack([points.real, points.imag], 1)


def _compute_conflict_point(heading: float) -> complex:
    """Return the point at which the crossing lane with `heading` intersects the ego lane."""
    return JUNCTION_X + LANE_WIDTH / 2 / math.sin(heading)


def _build_turn_route(heading: float, radius: float) -> FloatArray:
    """Return a route from x = 0 along the ego lane, through an arc, into the crossing road."""
    turn_start_x = _compute_conflict_point(heading).real - radius * math.tan(abs(heading) / 2)
    arc_lengths = np.arange(0.125, JUNCTION_X + JUNCTION_ARM_LENGTH, 0.25)
    angle = np.sign(heading) * np.clip((arc_lengths - turn_start_x) / radius, 0, abs(heading))
    points = np.r_[0, np.cumsum(0.25 * np.exp(1j * angle))]
    return np.stack([points.real, points.imag], 1)


_LAYOUT = Layout(
    oncoming=1,
    offset_routes=[
        partial(_compute_lane_change_offset, *ranges, scale)
        for ranges in (((-22, 2), (300, 330)), ((-24, -2), (2, 24)))  # lane change, passing
        for scale in DISTANCE_SCALES
    ],
    polyline_routes=[
        *(_build_straight_route(JUNCTION_X + 1j * LANE_WIDTH, math.pi) for _ in JUNCTION_ANGLES),
        *map(_build_turn_route, JUNCTION_ANGLES, TURN_RADII, strict=True),
        *map(_build_turn_route, JUNCTION_ANGLES - math.pi, TURN_RADII, strict=True),
        *(
            _build_straight_route(_compute_conflict_point(angle), angle)
            for angle in (*JUNCTION_ANGLES, *(JUNCTION_ANGLES - math.pi))
        ),
    ],
)
_SPEED_PARAMETER = Parameter.number([-1, 1], "", "normalized target speed of actor 1", (-1, 1))
_DURATION_PARAMETER = Parameter.number([0, 4], "s", "duration of the preceding speed", (0, 60))

ENCOUNTER_TEMPLATE = Template(
    "encounter",
    {
        "type": Parameter.choice(ENCOUNTER_TYPES, "scenario type"),
        "route": Parameter.number(
            {"values": list(range(ROUTE_COUNT))}, "", "road geometry variant", (0, ROUTE_COUNT - 1)
        ),
        "pace": _SPEED_PARAMETER,
        "change": _DURATION_PARAMETER,
        "second_pace": _SPEED_PARAMETER,
        "second_change": _DURATION_PARAMETER,
        "third_pace": _SPEED_PARAMETER,
        "friction": ROAD_PARAMETERS["friction"].with_distribution([0.3, 1.0]),
        "others": DRIVER_PARAMETERS["others"].with_distribution("on_tires"),
    },
    build_encounter,
    _LAYOUT,
    duration=12.0,
    tags=("urban",),
)
