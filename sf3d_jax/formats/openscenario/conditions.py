"""Conversion of OpenSCENARIO triggers and conditions to script triggers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sf3d_jax.formats.openscenario.actions import COORDINATE_FRAMES, ParseContext
from sf3d_jax.formats.openscenario.nodes import ScopedElement
from sf3d_jax.formats.openscenario.parameters import (
    COMPARISON_RULES,
    evaluate_comparison,
    get_parameter_name,
    resolve_value,
)
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.scripting.conditions import (
    Acceleration,
    ConstantQuantity,
    DelayedTrigger,
    DistancePastRoadEnd,
    EdgeTrigger,
    EventStateIndicator,
    NegatedTrigger,
    OdometryTrigger,
    OffRoadDistance,
    PresenceIndicator,
    SustainedTrigger,
    TraveledDistance,
    VectorComponent,
    Velocity,
)
from sf3d_jax.sim.scripting.distances import (
    DistanceDirection,
    DistanceQuery,
    MeasuredDistance,
    TimeGap,
)
from sf3d_jax.sim.scripting.triggers import (
    COMPARISON_TOLERANCE,
    Above,
    Below,
    Joined,
    Quantity,
    Time,
    TimeToCollision,
    Trigger,
)

STANDSTILL_SPEED = 0.05  # m/s
CONDITION_EDGES = {  # (rising, falling)
    "none": None,
    "rising": (True, False),
    "falling": (False, True),
    "risingOrFalling": (True, True),
}
DISTANCE_DIRECTIONS: dict[str, DistanceDirection] = {
    "longitudinal": "longitudinal",
    "lateral": "lateral",
    "cartesianDistance": "straight",
    "euclidianDistance": "straight",
}
MOTION_COMPONENTS: dict[str, VectorComponent] = {
    "longitudinal": "longitudinal",
    "lateral": "lateral",
}


@dataclass(frozen=True)
class TriggerReader:
    """Parses the triggers of one storyboard element."""

    context: ParseContext
    # Returns the indicator that a <StoryboardElementStateCondition> references.
    resolve_element_state: Callable[[ScopedElement], EventStateIndicator]
    parent_event_index: int | None = None  # a delay starts only while this event is running

    def read_trigger(self, node: ScopedElement | None) -> Trigger | None:
        """Return the disjunction of the condition groups of `node`, or None without conditions."""
        group_nodes = node.get_children("ConditionGroup") if node else []
        groups = [group.get_children("Condition") for group in group_nodes]
        triggers = [
            combine_triggers([self._read_condition(condition) for condition in group])
            for group in groups
            if group
        ]
        return combine_triggers(triggers, match_any=True) if triggers else None

    def _read_condition(self, node: ScopedElement) -> Trigger:
        condition = node.get_child("ByValueCondition", "ByEntityCondition")
        if condition.tag == "ByValueCondition":
            trigger = self._read_value_condition(condition.get_child())
        else:
            trigger = self._read_entity_condition(condition)
        if edges := node.get_enum("conditionEdge", CONDITION_EDGES, "none"):
            time_or_parameter = condition.find_child(
                "SimulationTimeCondition", "ParameterCondition"
            )
            trigger = EdgeTrigger(trigger, *edges, initially_false=bool(time_or_parameter))
        delay = node.get_number("delay", 0.0, minimum=0)
        # A parameterized delay is applied even if zero, so all variants share a compiled program.
        if delay or "$" in node.element.get("delay", ""):
            if self.parent_event_index is not None:
                is_parent_running = EventStateIndicator(self.parent_event_index, "is_running")
                trigger = combine_triggers([trigger, build_boolean_trigger(is_parent_running)])
            trigger = DelayedTrigger(trigger, delay)
        return trigger

    def _read_value_condition(self, node: ScopedElement) -> Trigger:
        if node.tag == "SimulationTimeCondition":
            return _read_comparison(node, Time(), TICK_SECONDS)
        if node.tag == "StoryboardElementStateCondition":
            return build_boolean_trigger(self.resolve_element_state(node))
        if node.tag != "ParameterCondition":
            raise node.build_unsupported_error()
        name = get_parameter_name(node.element, "parameterRef")
        value = resolve_value(node.element, f"${name}", node.scope)
        is_satisfied = evaluate_comparison(node.element, value, node.scope)
        return build_boolean_trigger(ConstantQuantity(float(is_satisfied)))

    def _read_entity_condition(self, node: ScopedElement) -> Trigger:
        entities = node.get_child("TriggeringEntities")
        condition = node.get_child("EntityCondition").get_child()
        if not (actors := self.context.entity_table.resolve_group(entities)):
            raise entities.build_error("requires an <EntityRef>")
        triggers = [
            _require_presence(self._read_actor_condition(condition, actor), actor)
            for actor in actors
        ]
        rule = entities.get_keyword("triggeringEntitiesRule", "any all", "any")
        return combine_triggers(triggers, match_any=rule == "any")

    def _read_actor_condition(self, node: ScopedElement, actor: int) -> Trigger:
        entity_table = self.context.entity_table
        tag = node.tag.removesuffix("Condition")
        if tag in ("Distance", "RelativeDistance", "TimeHeadway", "TimeToCollision"):
            query = self._read_distance_query(node, actor)
            quantity = (
                MeasuredDistance(query)
                if "Distance" in tag
                else TimeGap(query, tag != "TimeHeadway")
            )
            return _require_presence(_read_comparison(node, quantity), query.other)
        if tag == "ReachPosition":
            target_pose = self.context.parse_relative_pose(node.get_child("Position"))
            query = DistanceQuery(actor, None, target_pose, "straight")
            tolerance = node.get_number("tolerance", minimum=0)
            return Below(MeasuredDistance(query), tolerance + 2 * COMPARISON_TOLERANCE)
        if tag in ("Speed", "RelativeSpeed"):
            reference_actor = entity_table.resolve_entity(node) if tag == "RelativeSpeed" else None
            # The component "whole" is the magnitude of the vector.
            velocity = Velocity(actor, _read_component(node, "whole"), reference_actor)
            return _require_presence(_read_comparison(node, velocity), reference_actor)
        if tag == "Acceleration":
            acceleration = Acceleration(actor, _read_component(node, "longitudinal"))
            return OdometryTrigger(_read_comparison(node, acceleration))
        if tag == "TraveledDistance":
            return OdometryTrigger(Above(TraveledDistance(actor), node.get_number("value")))
        if tag == "Collision":
            triggers = [
                _require_presence(Below(TimeToCollision(actor, target), TICK_SECONDS), target)
                for target in entity_table.resolve_group(node)
                if target != actor
            ]
            false_trigger = build_boolean_trigger(ConstantQuantity(0.0))
            return combine_triggers(triggers or [false_trigger], match_any=True)
        duration_triggers: dict[str, Trigger] = {
            "StandStill": Below(Velocity(actor), STANDSTILL_SPEED),
            "EndOfRoad": Above(DistancePastRoadEnd(actor), 0.0),
            "Offroad": Above(OffRoadDistance(actor), 2 * COMPARISON_TOLERANCE),
        }
        if tag not in duration_triggers:
            raise node.build_unsupported_error()
        return SustainedTrigger(duration_triggers[tag], node.get_number("duration", minimum=0))

    def _read_distance_query(self, node: ScopedElement, actor: int) -> DistanceQuery:
        target = node.find_child("TimeToCollisionConditionTarget") or node
        target_actor = None
        if not (position := target.find_child("Position")):
            reference = target.find_child("EntityRef") or target
            target_actor = self.context.entity_table.resolve_entity(reference)
        uses_route = node.get_boolean("alongRoute") and not node.has_attribute("coordinateSystem")
        default_frame = "road" if uses_route else "entity"
        default_direction = "longitudinal" if uses_route else "euclidianDistance"
        frame = node.get_enum("coordinateSystem", COORDINATE_FRAMES, default_frame)
        direction = node.get_enum("relativeDistanceType", DISTANCE_DIRECTIONS, default_direction)
        if frame != "entity" and not node.has_attribute("relativeDistanceType"):
            direction = "longitudinal"
        target_pose = self.context.parse_relative_pose(position) if position else None
        uses_bounding_boxes = node.get_boolean("freespace")
        return DistanceQuery(
            actor, target_actor, target_pose, direction, frame, uses_bounding_boxes
        )


def combine_triggers(triggers: Sequence[Trigger], match_any: bool = False) -> Trigger:
    """Return the conjunction of `triggers`, or their disjunction if `match_any`."""
    return triggers[0] if len(triggers) == 1 else Joined(tuple(triggers), match_any)


def build_boolean_trigger(indicator: Quantity) -> Trigger:
    """Return a trigger that is true while the 0-or-1 quantity `indicator` is 1."""
    return Above(indicator, 0.5)


def get_guaranteed_trigger_time(trigger: Trigger | None) -> float | None:
    """Return the time (s) by which `trigger` fires regardless of actor motion, or None."""
    match trigger:
        case None:
            return 0.0
        case Above(Time(None), value):
            return max(float(value), 0.0)
        case Joined((Above(Time(None), value), Below(Time(None))), False):
            return max(float(value), 0.0)
        case EdgeTrigger(operand, True):
            return get_guaranteed_trigger_time(operand)
        case DelayedTrigger(operand, delay):
            trigger_time = get_guaranteed_trigger_time(operand)
            return None if trigger_time is None else trigger_time + float(delay)
        case Joined(operands, match_any):
            trigger_times = [
                trigger_time
                for trigger_time in map(get_guaranteed_trigger_time, operands)
                if trigger_time is not None
            ]
            if match_any:
                return min(trigger_times, default=None)
            return max(trigger_times) if len(trigger_times) == len(operands) else None
    return None


def _read_comparison(
    node: ScopedElement, quantity: Quantity, tolerance: float = 2 * COMPARISON_TOLERANCE
) -> Trigger:
    """Compare `quantity` with the `value` of `node`; up to `tolerance` above it counts as equal."""
    rule = node.get_keyword("rule", " ".join(COMPARISON_RULES))
    value = node.get_number("value")
    if rule in ("equalTo", "notEqualTo"):
        is_equal = Joined((Above(quantity, value), Below(quantity, value + tolerance)))
        return is_equal if rule == "equalTo" else NegatedTrigger(is_equal)
    threshold = value + 2 * COMPARISON_TOLERANCE * (rule in ("greaterThan", "lessOrEqual"))
    return Above(quantity, threshold) if rule.startswith("greater") else Below(quantity, threshold)


def _read_component(node: ScopedElement, default: VectorComponent) -> VectorComponent:
    if not node.has_attribute("direction"):
        return default
    return node.get_enum("direction", MOTION_COMPONENTS)


def _require_presence(trigger: Trigger, actor: int | None) -> Trigger:
    """Restrict `trigger` to the ticks in which `actor`, unless None, is present."""
    if actor is None:
        return trigger
    return combine_triggers([trigger, build_boolean_trigger(PresenceIndicator((actor,)))])
