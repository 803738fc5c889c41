"""Conversion of OpenSCENARIO stories, acts, maneuvers and events to nested script events."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.formats.openscenario.actions import ParseContext, read_action
from sf3d_jax.formats.openscenario.conditions import (
    TriggerReader,
    build_boolean_trigger,
    combine_triggers,
    get_guaranteed_trigger_time,
)
from sf3d_jax.formats.openscenario.entities import EntityTable
from sf3d_jax.formats.openscenario.initial_state import iter_leaf_actions
from sf3d_jax.formats.openscenario.nodes import ScopedElement
from sf3d_jax.sim.scripting.conditions import EventStateIndicator
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.triggers import Trigger

MAX_ELEMENTS = 2000
MAX_ACTIONS = 300  # each action enlarges the compiled program
CHILD_TAGS = {
    "Storyboard": ("Story",),
    "Story": ("Act",),
    "Act": ("ManeuverGroup",),
    "ManeuverGroup": ("Maneuver", "CatalogReference"),
    "Maneuver": ("Event",),
    "Event": ("Action",),
}
ELEMENT_STATES = {
    "standbyState": "is_standby",
    "runningState": "is_running",
    "completeState": "is_complete",
    "startTransition": "start_tick",
    "endTransition": "finish_tick",
    "stopTransition": "stop_tick",
    "skipTransition": "skip_tick",
}
IGNORED_ACTION_LABELS = {
    "InfrastructureAction": "traffic signal action(s)",
    "VariableAction": "variable action(s)",  # no effect, as variable conditions are rejected
    "SetMonitorAction": "monitor action(s)",
    "CustomCommandAction": "custom command(s)",
}

ActorAction = tuple[int | None, ScopedElement]  # (entity index or None for the environment, action)


@dataclass(eq=False)
class StoryboardElement:
    """Node of the storyboard tree. Only nodes with an `event_index` become script events."""

    node: ScopedElement
    path: tuple[str, ...]  # element names from the story down to this element
    children: list[StoryboardElement] = field(default_factory=list)
    actions: list[ActorAction] = field(default_factory=list)
    event_index: int | None = None

    def iter_subtree(self) -> Iterator[StoryboardElement]:
        yield self
        for child in self.children:
            yield from child.iter_subtree()

    def iter_child_events(self) -> Iterator[StoryboardElement]:
        """Yield the nearest descendants that have an `event_index`."""
        for child in self.children:
            yield from child.iter_child_events() if child.event_index is None else [child]


class Storyboard:
    """Parsed <Storyboard>. Event indices start at 1, because index 0 is reserved for <Init>."""

    def __init__(self, node: ScopedElement, entity_table: EntityTable) -> None:
        self._entity_table = entity_table
        self._element_count = 0
        self.init_actions: list[ActorAction] = []
        for child in node.get_child("Init").get_child("Actions").get_children():
            if child.tag == "Private":
                for action in child.get_children("PrivateAction"):
                    actor = entity_table.resolve_entity(child)
                    self.init_actions += self._collect_actions(action, [actor])
            else:
                self.init_actions += self._collect_actions(child, [])
        self._root = self._read_element(node, (), [])
        self._elements = list(self._root.iter_subtree())[1:]
        self.story_actions = [action for element in self._elements for action in element.actions]
        action_count = len(self.init_actions) + len(self.story_actions)
        if action_count > MAX_ACTIONS + 2 * len(entity_table.entities):
            raise node.build_error(
                f"exceeds the limit of {MAX_ACTIONS} actions plus 2 per entity, with {action_count}"
            )
        referenced_elements = {
            self._resolve_element_reference(element, condition)
            for element in self._root.iter_subtree()
            for condition in _iter_state_conditions(element)
        }
        event_elements = [
            element
            for element in self._elements
            if element in referenced_elements
            or element.node.tag in ("Act", "Event")
            or element.node.element.get("maximumExecutionCount", "1") != "1"
        ]
        for index, element in enumerate(event_elements, 1):
            element.event_index = index

    def build_events(self, context: ParseContext) -> tuple[list[Event], dict[int, float | None]]:
        """Return the script events, and the guaranteed start time (s) of each action.

        The times are keyed by the `id` of the action's node, and are None if not guaranteed.
        """
        events: list[Event] = []
        start_times: dict[int, float | None] = {}

        def visit_element(
            element: StoryboardElement,
            parent: StoryboardElement,
            parent_index: int | None,
            start_time: float | None,
        ) -> None:
            if element.event_index is not None:
                event = self._build_event(element, parent, parent_index, context)
                events.append(event)
                trigger_time = get_guaranteed_trigger_time(event.trigger)
                start_time = (
                    None
                    if start_time is None or trigger_time is None
                    else max(start_time, trigger_time)
                )
                parent_index = element.event_index
            start_times.update((id(node), start_time) for _, node in element.actions)
            for child in element.children:
                visit_element(child, element, parent_index, start_time)

        for story in self._root.children:
            visit_element(story, self._root, None, 0.0)
        return events, start_times

    def read_stop_trigger(self, context: ParseContext) -> Trigger | None:
        resolve_state = partial(self._resolve_state, self._root, len(self._elements) + 1)
        reader = TriggerReader(context, resolve_state)
        return reader.read_trigger(self._root.node.find_child("StopTrigger"))

    def _build_event(
        self,
        element: StoryboardElement,
        parent: StoryboardElement,
        parent_index: int | None,
        context: ParseContext,
    ) -> Event:
        node, index = element.node, element.event_index
        assert index is not None
        reader = TriggerReader(context, partial(self._resolve_state, element, index), parent_index)
        inlined_children = [child for child in element.children if child.event_index is None]
        actions = element.actions + [
            action for child in inlined_children for action in child.actions
        ]
        event = Event(
            reader.read_trigger(node.find_child("StartTrigger")),
            tuple(
                action
                for actor, action_node in actions
                if actor is not None
                for action in read_action(action_node, actor, context)
            ),
            node.get_integer("maximumExecutionCount", 1, minimum=0),
            reader.read_trigger(node.find_child("StopTrigger")) if node.tag == "Act" else None,
            parent_index,
            tuple(child.event_index for child in element.iter_child_events()),  # type: ignore[misc]
        )
        if node.tag != "Event":
            return event
        sibling_priorities = {
            sibling.event_index or 0: _read_priority(sibling)
            for sibling in parent.children
            if sibling is not element
        }
        override_triggers = [
            build_boolean_trigger(
                EventStateIndicator(sibling_index, "start_tick", sibling_index > index)
            )
            for sibling_index, priority in sibling_priorities.items()
            if priority in ("overwrite", "override")
        ]
        if override_triggers:
            is_running = build_boolean_trigger(EventStateIndicator(index, "is_running"))
            is_overridden = combine_triggers(override_triggers, match_any=True)
            event = replace(event, stop_trigger=combine_triggers([is_running, is_overridden]))
        blocking_indices = tuple(sibling_priorities) if _read_priority(element) == "skip" else ()
        return replace(event, blocking_indices=blocking_indices)

    def _read_element(
        self, node: ScopedElement, path: tuple[str, ...], actors: list[int]
    ) -> StoryboardElement:
        self._element_count += 1
        if self._element_count > MAX_ELEMENTS:
            raise node.build_error(f"exceeds the storyboard limit of {MAX_ELEMENTS:,} elements")
        element = StoryboardElement(node, path)
        if node.tag == "Action":
            element.actions = self._collect_actions(node.get_child(), actors)
        for child in node.get_children(*CHILD_TAGS[node.tag]) if node.tag in CHILD_TAGS else ():
            child = child.resolve_reference("Maneuver")
            child_actors = (
                self._read_actors(child, node) if child.tag == "ManeuverGroup" else actors
            )
            child_path = (*path, child.get_string("name", ""))
            element.children.append(self._read_element(child, child_path, child_actors))
        return element

    def _read_actors(self, group: ScopedElement, act: ScopedElement) -> list[int]:
        node = group.get_child("Actors")
        actors = self._entity_table.resolve_group(node)
        trigger = act.find_child("StartTrigger")
        if node.get_boolean("selectTriggeringEntities") and trigger:
            triggering_actors = {
                actor
                for element in trigger.element.iter("TriggeringEntities")
                for actor in self._entity_table.resolve_group(replace(trigger, element=element))
            }
            if len(triggering_actors) > 1:
                raise node.build_unsupported_error("that selects among several triggering entities")
            actors += triggering_actors - set(actors)
        return actors

    def _collect_actions(self, action: ScopedElement, actors: list[int]) -> list[ActorAction]:
        if action.tag == "PrivateAction":
            if not actors:
                action.mark_ignored("action(s) without an actor")
            return [(actor, leaf) for actor in actors for leaf in iter_leaf_actions(action)]
        child = action.get_child()
        if child.tag == "EntityAction":
            actor = self._entity_table.resolve_entity(child)
            return [(actor, child.get_child("AddEntityAction", "DeleteEntityAction"))]
        if child.tag == "EnvironmentAction":
            return [(None, child)]
        if child.tag not in IGNORED_ACTION_LABELS:
            raise child.build_unsupported_error()
        child.mark_ignored(IGNORED_ACTION_LABELS[child.tag])
        return []

    def _resolve_element_reference(
        self, referrer: StoryboardElement, condition: ScopedElement
    ) -> StoryboardElement:
        """Return the element that `condition` references.

        Among elements of the same name, select the longest common path prefix with `referrer`.
        """
        element_type = condition.get_string("storyboardElementType")
        name = condition.get_string("storyboardElementRef")
        candidates = [
            element
            for element in self._elements
            if element.node.tag.lower() == element_type.lower()
        ]
        path = tuple(name.split("::"))
        matches_by_prefix_length = defaultdict(list)
        for candidate in candidates:
            if candidate.path[-len(path) :] == path or candidate.path[-1] == name:
                is_equal = map(str.__eq__, candidate.path, referrer.path, strict=False)
                matches_by_prefix_length[sum(takewhile(bool, is_equal))].append(candidate)
        if not matches_by_prefix_length:
            hint = suggest_name(name, [element.path[-1] for element in candidates], "available: {}")
            raise condition.build_error(
                f"references the unknown {element_type[:20]} {name[:60]!r}; {hint}"
            )
        if len(matches := matches_by_prefix_length[max(matches_by_prefix_length)]) > 1:
            raise condition.build_error(
                f"has the ambiguous reference {name[:60]!r}; qualify it as Parent::Child"
            )
        return matches[0]

    def _resolve_state(
        self, referrer: StoryboardElement, referrer_index: int, condition: ScopedElement
    ) -> EventStateIndicator:
        """Return the indicator for the element state that `condition` references.

        Events update in index order, so a transition at or after `referrer_index` is observed one
        tick later. End transitions have no delay, because each tick processes them first.
        """
        index = self._resolve_element_reference(referrer, condition).event_index
        state = condition.get_enum("state", ELEMENT_STATES)
        assert index is not None
        delay_ticks = int(index >= referrer_index and state != "finish_tick")
        return EventStateIndicator(index, state, delay_ticks)


def _iter_state_conditions(element: StoryboardElement) -> Iterator[ScopedElement]:
    for trigger in element.node.element.iterchildren("StartTrigger", "StopTrigger"):
        for condition in trigger.iter("StoryboardElementStateCondition"):
            yield replace(element.node, element=condition)


def _read_priority(event: StoryboardElement) -> str:
    return event.node.get_keyword("priority", "overwrite override skip parallel", "parallel")
