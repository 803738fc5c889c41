"""OpenSCENARIO entry point: loads a scenario or variation file and parses its variants."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from lxml import etree

from sf3d_jax.formats.diagnostics import format_counts, prefix_input_errors
from sf3d_jax.formats.opendrive import read_opendrive
from sf3d_jax.formats.opendrive.network import RoadNetwork
from sf3d_jax.formats.openscenario.actions import ParseContext, read_action
from sf3d_jax.formats.openscenario.duration import estimate_duration
from sf3d_jax.formats.openscenario.entities import EntityTable
from sf3d_jax.formats.openscenario.initial_state import (
    DEFAULT_CRUISE_SPEED,
    EGO_INDEX,
    InitialState,
    InitialStateResolver,
)
from sf3d_jax.formats.openscenario.nodes import (
    ROOT_TAG,
    OpenScenarioDocument,
    ScopedElement,
    read_root,
)
from sf3d_jax.formats.openscenario.parameters import ParameterScope
from sf3d_jax.formats.openscenario.storyboard import ActorAction, Storyboard
from sf3d_jax.formats.openscenario.variations import ParameterVariation, read_variation
from sf3d_jax.formats.properties import ActorProperties, SceneProperties
from sf3d_jax.formats.source import Source
from sf3d_jax.formats.validation import check_source
from sf3d_jax.formats.xml import Element, build_element_error
from sf3d_jax.sim.scripting.actions import ChangeOffset, ChangeSpeed, DelegateControl, HandOver
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.triggers import Trigger

START_TIME_TOLERANCE = 0.1  # s; an event up to this time is treated as initial
SPEED_CONTROL_TAGS = ("SpeedAction", "LongitudinalDistanceAction", "FollowTrajectoryAction")
MAX_ROAD_NETWORKS = 64  # over all variants of a file
MAX_FRICTION_SCALE = 10.0

read_actor_properties = lru_cache(1024)(ActorProperties.from_element)


@dataclass(frozen=True, eq=False)
class ParsedRoad:
    source: Source
    network: RoadNetwork | None
    # m, origin of the scene frame in file coordinates; near the ego, to maximize float32 precision
    origin: complex


@dataclass(frozen=True)
class ParsedVariant:
    """Scenario for one parameter assignment. Script coordinates are relative to `road.origin`."""

    road: ParsedRoad
    initial_states: tuple[InitialState, ...]  # the ego is at index 0
    events: tuple[Event, ...]
    stop_trigger: Trigger | None
    friction_scale: float  # multiplies the road's friction coefficient
    cruise_speed: float  # m/s, the ego's initial target speed
    duration: float  # s, the guaranteed stop time or else an estimated timeout
    notes: tuple[str, ...]  # messages on how the file was interpreted


class OpenScenarioFile:
    """Scenario or variation file. `ego_name` overrides the default ego of `EntityTable`."""

    def __init__(self, path: Path, ego_name: str | None = None) -> None:
        self.path = path
        self.variation = ParameterVariation()
        self._ego_name = ego_name
        self.root = self._input_root = _validate_root(read_root(path))
        if self.root.find("ParameterValueDistribution") is not None:
            node = ScopedElement(self.root, {}, OpenScenarioDocument(path.parent))
            node.ignore_children(FileHeader="")
            distribution = node.get_child("ParameterValueDistribution")
            self.variation = read_variation(distribution)
            scenario_file = distribution.get_child("ScenarioFile")
            node.document.check_all_visited()
            path = scenario_file.get_path("filepath")
            self.root = _validate_root(read_root(path, scenario_file.element))
        if self.root.find("Storyboard") is None:
            raise build_element_error(self.root, "is a catalog or a variation; expected a scenario")
        self._document = OpenScenarioDocument(path.parent)
        self._roads: dict[Path | None, ParsedRoad] = {}
        self._road_digests: list[bytes] = []
        header = self.root.find("FileHeader")
        self.properties = (
            SceneProperties() if header is None else SceneProperties.from_element(header)
        )
        self.format = (
            ROOT_TAG if header is None else f"{ROOT_TAG} 1.{header.get('revMinor', '0')[:2]}"
        )
        self._first_ego_point: complex | None = None

    @property
    def ignored(self) -> list[str]:
        """Counts of the elements that were ignored in the variants parsed so far."""
        return list(format_counts(self._document.ignored_counts))

    @property
    def digest(self) -> str:
        """Content hash of the scenario, catalogs and roads read so far, independent of location."""
        entries = sorted(
            etree.tostring(entry)
            for catalogs in self._document.catalogs.values()
            for catalog in catalogs.values()
            for entry in catalog.values()
        )
        roots = map(etree.tostring, (self._input_root, self.root))
        return hashlib.sha256(b"".join([*roots, *entries, *self._road_digests])).hexdigest()[:16]

    def parse_variant(self, assignments: ParameterScope) -> ParsedVariant:
        """Parse the scenario with its default parameter values overridden by `assignments`."""
        document = self._document
        node = ScopedElement(self.root, {}, document).bind_parameters(assignments)
        node.ignore_children(FileHeader="", VariableDeclarations="", MonitorDeclarations="")
        document.reference_count = 0
        document.catalog_directories = [
            directory.get_path("path")
            for locations in node.get_children("CatalogLocations")
            for location in locations.get_children()
            for directory in location.get_children("Directory")
        ]
        road = self._load_road(node)
        entity_table = EntityTable(node.get_child("Entities"), self._ego_name)
        storyboard = Storyboard(node.get_child("Storyboard"), entity_table)
        init_actions = _group_by_actor(storyboard.init_actions)
        story_actions = _group_by_actor(storyboard.story_actions)
        resolver = InitialStateResolver(entity_table, road.network, init_actions, story_actions)
        states = tuple(map(resolver.resolve_initial_state, range(len(entity_table.entities))))
        if math.isnan(road.origin.real):
            road = self._assign_origin(road, states[EGO_INDEX].pose.point)

        context = ParseContext(entity_table, states, resolver.init_resolver, road.origin)
        start_actions = [
            action
            for actor, action_node in storyboard.init_actions
            if actor is not None and resolver.is_runtime_action(action_node)
            for action in read_action(action_node, actor, context)
        ]
        context = replace(context, position_resolver=resolver.story_resolver)
        events, start_times = storyboard.build_events(context)
        stop_trigger = storyboard.read_stop_trigger(context)
        friction_scale = _read_friction_scale(storyboard, start_times)
        document.check_all_visited()

        has_ego_speed_action = any(
            actor == EGO_INDEX and action_node.tag in SPEED_CONTROL_TAGS
            for actor, action_node in (*storyboard.init_actions, *storyboard.story_actions)
        )
        ego_properties = read_actor_properties(entity_table.entities[EGO_INDEX].node.element)
        uses_default_speed = not ego_properties.cruise and not has_ego_speed_action
        cruise_speed = DEFAULT_CRUISE_SPEED if uses_default_speed else ego_properties.cruise
        if ego_properties.route:
            start_actions.append(ChangeOffset(EGO_INDEX, 0.0))
        events = _delegate_ego_control([Event(None, tuple(start_actions)), *events], cruise_speed)
        notes = _build_notes(resolver, events, stop_trigger, uses_default_speed)
        cruise_speed = cruise_speed or states[EGO_INDEX].speed
        duration = estimate_duration(events, stop_trigger, context)
        return ParsedVariant(
            road, states, tuple(events), stop_trigger, friction_scale, cruise_speed, duration, notes
        )

    def _load_road(self, scenario: ScopedElement) -> ParsedRoad:
        """Return the cached road of `scenario`. Its origin is NaN until `_assign_origin` runs."""
        node = scenario.find_child("RoadNetwork")
        if node:
            node.ignore_children(SceneGraphFile="", UsedArea="")
            for signals in node.get_children("TrafficSignals"):
                signals.ignore_children(TrafficSignalController="traffic signal controller(s)")
        logic_file = node and node.find_child("LogicFile")
        path = None
        if logic_file and logic_file.get_string("filepath", ""):
            path = logic_file.get_path("filepath")
        if path not in self._roads:
            source = Source(self.path.stem, "no road", ())
            network = None
            if logic_file and path:
                if len(self._roads) == MAX_ROAD_NETWORKS:
                    raise logic_file.build_error(
                        f"exceeds the limit of {MAX_ROAD_NETWORKS} road networks over all variants"
                    )
                root = read_root(path if path.suffix else Path(f"{path}.xodr"), logic_file.element)
                source = read_opendrive(root, path.stem)
                network = RoadNetwork(root)
                with prefix_input_errors(path):
                    check_source(source)
                self._road_digests.append(hashlib.sha256(etree.tostring(root)).digest())
            self._roads[path] = ParsedRoad(source, network, complex(math.nan))
        return self._roads[path]

    def _assign_origin(self, road: ParsedRoad, ego_point: complex) -> ParsedRoad:
        """Set the origin of `road` to the first variant's ego position, clipped to its bounds."""
        if self._first_ego_point is None:
            self._first_ego_point = ego_point
        xy = [self._first_ego_point.real, self._first_ego_point.imag]
        points = road.source.points[:, :2] if road.network else [[ego_point.real, ego_point.imag]]
        x, y = np.clip(xy, np.min(points, 0), np.max(points, 0))
        updated_road = replace(road, origin=complex(round(x), round(y)))
        self._roads |= {
            path: updated_road for path, cached_road in self._roads.items() if cached_road is road
        }
        return updated_road


def _validate_root(root: Element) -> Element:
    if root.tag != ROOT_TAG:
        raise build_element_error(root, f"is not <{ROOT_TAG}>")
    header = root.find("FileHeader")
    if header is not None and (version := header.get("revMajor", "1")) != "1":
        raise build_element_error(
            header, f"has the unsupported `revMajor` {version[:20]!r}; expected version 1.0 to 1.3"
        )
    return root


def _group_by_actor(actions: Sequence[ActorAction]) -> dict[int, list[ScopedElement]]:
    actions_by_actor = defaultdict(list)
    for actor, node in actions:
        actions_by_actor[-1 if actor is None else actor].append(node)
    return dict(actions_by_actor)


def _read_friction_scale(storyboard: Storyboard, start_times: dict[int, float | None]) -> float:
    """Return the friction scale. It is constant per episode, so a later change raises an error."""
    friction_scale = 1.0
    for actor, node in (*storyboard.init_actions, *storyboard.story_actions):
        if actor is not None:
            continue
        environment = node.resolve_child("Environment")
        environment.ignore_children(TimeOfDay="time(s) of day", Weather="weather description(s)")
        for condition in environment.get_children("RoadCondition"):
            is_dry = condition.get_string("wetness", "dry") == "dry"
            condition.mark_ignored("" if is_dry else "road wetness level(s)")
            scale = condition.get_number("frictionScaleFactor", minimum=0)
            if scale > MAX_FRICTION_SCALE:
                raise condition.build_error(
                    f"requires `frictionScaleFactor` <= {MAX_FRICTION_SCALE:g}, got {scale:g}"
                )
            start_time = start_times.get(id(node), 0.0)
            if scale != friction_scale and (
                start_time is None or start_time > START_TIME_TOLERANCE
            ):
                raise condition.build_unsupported_error(
                    "that changes the friction during the run "
                    f"(from {friction_scale:g} to {scale:g})"
                )
            friction_scale = scale
    return friction_scale


def _delegate_ego_control(events: list[Event], cruise_speed: float | None) -> list[Event]:
    """Activate the ego's controller at the start, unless an action in `events` activates it.

    If `cruise_speed` (m/s) is set, each event that delegates the pedals also targets that speed.
    """

    def find_delegations(event: Event) -> list[DelegateControl]:
        return [action for action in event.actions if isinstance(action, DelegateControl)]

    def add_cruise_action(event: Event) -> Event:
        if cruise_speed and any(action.pedals for action in find_delegations(event)):
            return replace(event, actions=(*event.actions, ChangeSpeed(EGO_INDEX, cruise_speed)))
        return event

    delegations = [action for event in events for action in find_delegations(event)]
    if not any(action.pedals or action.steering for action in delegations):
        events[0] = replace(events[0], actions=(*events[0].actions, DelegateControl(EGO_INDEX)))
    return [add_cruise_action(event) for event in events]


def _build_notes(
    resolver: InitialStateResolver,
    events: Sequence[Event],
    stop_trigger: Trigger | None,
    uses_default_speed: bool,
) -> tuple[str, ...]:
    notes = []
    if resolver.is_aligned_with_s:
        notes.append(
            "The ego's lane leaves the map, so entities without an Orientation face along s, "
            "even against their lane's travel direction."
        )
    if uses_default_speed:
        speed_kph = DEFAULT_CRUISE_SPEED * 3.6
        notes.append(f"The file sets no ego speed, so the target speed is {speed_kph:.0f} km/h.")
    if unplaced_names := ", ".join(resolver.get_unplaced_names()):
        notes.append(f"Not simulated, because no action sets a position: {unplaced_names}.")
    if not stop_trigger:
        notes.append("The file has no stop trigger, so the ego passes by completing the duration.")
    controlled_names = {
        resolver.entity_table.entities[action.actor].name
        for event in events
        for action in event.actions
        if isinstance(action, HandOver)
    }
    if controlled_names:
        notes.append(
            f"The file activates a controller for {', '.join(sorted(controlled_names))}: the "
            "controller under test, or the --among controller, sets their speed."
        )
    return tuple(notes)
