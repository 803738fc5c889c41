"""Estimation of the time that a storyboard requires to reach its stop trigger."""

from collections.abc import Sequence
from typing import Any

import jax

from sf3d_jax.formats.openscenario.actions import ParseContext
from sf3d_jax.formats.openscenario.conditions import STANDSTILL_SPEED, get_guaranteed_trigger_time
from sf3d_jax.formats.openscenario.initial_state import DEFAULT_CRUISE_SPEED
from sf3d_jax.sim.scripting.conditions import DelayedTrigger, TraveledDistance
from sf3d_jax.sim.scripting.distances import DistanceQuery, MeasuredDistance, RelativePose
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.trajectories import FollowTrajectory
from sf3d_jax.sim.scripting.triggers import Above, Below, Time, Trigger

TIMEOUT_MARGIN = 60.0  # s added to all times and delays if the stop trigger depends on actors


def estimate_duration(
    events: Sequence[Event], stop_trigger: Trigger | None, context: ParseContext
) -> float:
    """Return the time (s) at which `stop_trigger` is guaranteed to fire, or else a timeout."""
    if (
        stop_trigger is not None
        and (stop_time := get_guaranteed_trigger_time(stop_trigger)) is not None
    ):
        return stop_time

    def find_nodes(*node_types: type) -> list[Any]:
        leaves = jax.tree.leaves((events, stop_trigger), lambda node: isinstance(node, node_types))
        return [node for node in leaves if isinstance(node, node_types)]

    trigger_times = [_estimate_trigger_time(node, context) for node in find_nodes(Above, Below)]
    trigger_times += [
        node.knots[-1]
        for node in find_nodes(FollowTrajectory)
        if node.start_time_weight is not None
    ]
    total_delay = sum(node.seconds for node in find_nodes(DelayedTrigger))
    return max(trigger_times, default=0.0) + total_delay + TIMEOUT_MARGIN


def _estimate_trigger_time(condition: Above | Below, context: ParseContext) -> float:
    """Return the time threshold or travel time (s) at initial speed; 0 for other conditions."""
    match condition:
        case Above(Time(), value):
            return float(value)
        case Above(TraveledDistance(actor), value):
            distance = float(value)
        case Below(
            MeasuredDistance(
                DistanceQuery(actor, target_pose=RelativePose(offset, reference_actor=None))
            )
        ):
            target_point = context.origin + complex(offset.x, offset.y)
            distance = abs(target_point - context.initial_states[actor].pose.point)
        case _:
            return 0.0
    speed = abs(context.initial_states[actor].speed)
    return distance / (speed if speed > STANDSTILL_SPEED else DEFAULT_CRUISE_SPEED)
