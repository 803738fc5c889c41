"""Resolution of each OpenSCENARIO entity's initial pose, initial speed and route."""

import cmath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.formats.opendrive.network import LaneSequence, RoadNetwork
from sf3d_jax.formats.openscenario.entities import EntityTable, ScenarioEntity
from sf3d_jax.formats.openscenario.nodes import ScopedElement
from sf3d_jax.formats.openscenario.positions import PositionResolver, ResolvedPose

EGO_INDEX = 0
ACTION_CONTAINER_TAGS = ("LongitudinalAction", "LateralAction", "RoutingAction", "ControllerAction")
PLACEMENT_TAGS = ("TeleportAction", "AddEntityAction")
ROUTING_TAGS = ("AssignRouteAction", "AcquirePositionAction")
DISPLACEMENT_SIGNS = {"any": 0.0, "leadingReferencedEntity": 1.0, "trailingReferencedEntity": -1.0}
DEFAULT_CRUISE_SPEED = 50 / 3.6  # m/s, the ego's target speed if the file specifies none
MIN_ROAD_AHEAD = 20.0  # m; with less road ahead, the ego's default heading is considered invalid

ActionsByEntity = Mapping[int, Sequence[ScopedElement]]  # keyed by entity index


@dataclass(frozen=True)
class InitialState:
    """Initial state of an entity. Without `lane_sequence` or `path_points`, it drives straight."""

    entity: ScenarioEntity
    pose: ResolvedPose  # of the entity's reference point
    speed: float  # m/s
    is_hidden: bool  # absent from the world at the start
    lane_sequence: LaneSequence | None = None
    arc_length: float = 0.0  # m of s from the start of `lane_sequence`
    path_points: np.ndarray | None = None  # [point] m, x + iy; for an ego that follows no lane


def iter_leaf_actions(action: ScopedElement) -> Iterator[ScopedElement]:
    """Yield the actions under `action`, descending into `ACTION_CONTAINER_TAGS`."""
    if not (children := action.get_children()):
        raise action.build_error("is empty")
    for child in children:
        yield from iter_leaf_actions(child) if child.tag in ACTION_CONTAINER_TAGS else [child]


class InitialStateResolver:
    """Resolves the poses and speeds in <Init> lazily, since they may reference each other."""

    def __init__(
        self,
        entity_table: EntityTable,
        network: RoadNetwork | None,
        init_actions: ActionsByEntity,
        story_actions: ActionsByEntity,
    ) -> None:
        self.entity_table = entity_table
        self._init_actions = init_actions
        self._story_actions = story_actions
        self._cache: dict[tuple[str, int], Any] = {}
        self.init_resolver = PositionResolver(
            network, lambda node: self.resolve_pose(entity_table.resolve_entity(node))
        )
        # If the ego would face a dead end, all default headings are +s, as the standard specifies.
        self.is_aligned_with_s = self._ego_faces_dead_end()
        if self.is_aligned_with_s:
            self.init_resolver = replace(self.init_resolver, is_aligned_with_s=True)
            self._cache = {}
        self.story_resolver = replace(self.init_resolver, get_anchor_pose=self._get_stationary_pose)

    def is_runtime_action(self, node: ScopedElement) -> bool:
        """Return whether the <Init> action `node` has effects beyond the initial state."""
        if node.tag == "SpeedAction":
            target = node.get_child("SpeedActionTarget").get_child()
            return not _has_step_dynamics(node) or target.get_boolean("continuous")
        if node.tag == "LongitudinalDistanceAction":
            return bool(node.find_child("DynamicConstraints")) or node.get_boolean("continuous")
        return node.tag not in (*PLACEMENT_TAGS, "DeleteEntityAction")

    def get_unplaced_names(self) -> list[str]:
        """Return the names of the entities whose position no action sets."""
        tags = (*PLACEMENT_TAGS, "FollowTrajectoryAction")
        index_by_name = self.entity_table.index_by_name
        return [
            name for name, index in index_by_name.items() if not self._find_actions(index, *tags)
        ]

    def resolve_pose(self, index: int) -> ResolvedPose:
        return self._resolve_cached("position", index, self._compute_pose)

    def resolve_speed(self, index: int) -> float:
        return self._resolve_cached("speed", index, self._compute_speed)

    def resolve_initial_state(self, index: int) -> InitialState:
        entity = self.entity_table.entities[index]
        pose = self.resolve_pose(index)
        init_tags = {node.tag for node in self._init_actions.get(index, ())}
        is_hidden = "DeleteEntityAction" in init_tags
        is_hidden |= init_tags.isdisjoint((*PLACEMENT_TAGS, "FollowTrajectoryAction"))
        state = InitialState(entity, pose, self.resolve_speed(index), is_hidden)
        if index == EGO_INDEX and is_hidden:
            raise entity.node.build_error("is the ego and requires a <TeleportAction> in <Init>")
        polylines = [
            resolver.resolve_trajectory(node).points
            for node, resolver in self._find_actions(index, "FollowTrajectoryAction")
        ]
        position = self.init_resolver.find_road_position(pose)
        routes = [
            (node, _resolve_goals(node, resolver))
            for node, resolver in self._find_actions(index, *ROUTING_TAGS)
        ]
        if len(routes) > 1:
            raise routes[1][0].build_unsupported_error("as a second route of the same entity")
        if index == EGO_INDEX and (polylines or not position):
            polylines = polylines or [
                np.array([goal.point for goal in goals]) for _, goals in routes
            ]
            return replace(state, path_points=np.concatenate([[pose.point], *polylines]))
        if routes:
            node, goals = routes[0]
            resolver = self.init_resolver
            remaining_goals = (
                resolver.drop_passed_waypoints(node, pose, goals) if goals[1:] else goals
            )
            sequence = resolver.plan_lane_sequence(node, pose, remaining_goals)
            if position and sequence[0].is_high_s == resolver.is_facing_forward(pose, position):
                state = replace(state, pose=resolver.align_with_lane(pose, sequence[0]))
        elif position:
            sequence = self._plan_default_sequence(state, polylines)
        else:
            return state
        network = self.init_resolver.network
        assert network is not None and position is not None
        upstream_lanes = network.find_upstream_lanes(sequence[0])
        upstream_length = sum(map(network.get_lane_length, upstream_lanes))
        arc_length = upstream_length + network.compute_distance_in_lane(sequence[0], position.s)
        return replace(state, lane_sequence=upstream_lanes + sequence, arc_length=arc_length)

    def _plan_default_sequence(
        self, state: InitialState, polylines: list[np.ndarray]
    ) -> LaneSequence:
        """Plan to the end of the last of `polylines` if it is reachable, or else straight ahead."""
        if polylines:
            points = polylines[-1]
            start_pose = replace(state.pose, has_explicit_heading=True)
            goal = ResolvedPose(points[-1], cmath.phase(points[-1] - points[-2]))
            with suppress(InputError):
                return self.init_resolver.plan_lane_sequence(state.entity.node, start_pose, [goal])
        return self.init_resolver.plan_lane_sequence(state.entity.node, state.pose, [])

    def _resolve_cached(
        self, quantity: str, index: int, compute_value: Callable[[int], Any]
    ) -> Any:
        """Memoize `compute_value(index)`. A cached None marks a call in progress, thus a cycle."""
        entity = self.entity_table.entities[index]
        if (quantity, index) not in self._cache:
            self._cache[quantity, index] = None
            try:
                self._cache[quantity, index] = compute_value(index)
            except RecursionError:
                reason = f"has an initial {quantity} whose entity references are nested too deeply"
                raise entity.node.build_error(reason) from None
        if self._cache[quantity, index] is None:
            raise entity.node.build_error(
                f"{entity.name!r} has an initial {quantity} that depends on itself"
            )
        return self._cache[quantity, index]

    def _find_actions(self, index: int, *tags: str) -> list[tuple[ScopedElement, PositionResolver]]:
        """Return the actions of entity `index` that have one of `tags`, each with its resolver."""
        phases = (
            (self._init_actions, self.init_resolver),
            (self._story_actions, self.story_resolver),
        )
        return [
            (node, resolver)
            for actions, resolver in phases
            for node in actions.get(index, ())
            if node.tag in tags
        ]

    def _get_stationary_pose(self, node: ScopedElement) -> ResolvedPose:
        """Return the pose of the entity that `node` references; raise if that entity can move."""
        index = self.entity_table.resolve_entity(node)
        runtime_actions = [
            *self._story_actions.get(index, ()),
            *filter(self.is_runtime_action, self._init_actions.get(index, ())),
        ]
        if index == EGO_INDEX or runtime_actions or self.resolve_speed(index):
            raise node.build_unsupported_error(
                "in a story's route or trajectory, relative to a moving entity,"
            )
        return self.resolve_pose(index)

    def _compute_pose(self, index: int) -> ResolvedPose:
        """Compute the pose from <Init>, or else from the entity's first placement or trajectory."""
        init_actions = self._init_actions.get(index, ())
        placements = [
            self.init_resolver.resolve_pose(node.get_child("Position"))
            for node in init_actions
            if node.tag in PLACEMENT_TAGS
        ]
        if placements:
            pose = placements[-1]
        else:
            for node in (*init_actions, *self._story_actions.get(index, ())):
                if node.tag in PLACEMENT_TAGS:
                    return self.init_resolver.resolve_pose(node.get_child("Position"))
                if node.tag == "FollowTrajectoryAction":
                    polyline = self.init_resolver.resolve_trajectory(node).fill_headings()
                    return ResolvedPose(polyline.points[0], polyline.headings[0])
            pose = ResolvedPose(0j, 0.0) if index == EGO_INDEX else self.resolve_pose(EGO_INDEX)
        for node in init_actions:
            if _is_instantaneous_distance_action(node):
                pose = self._apply_distance_action(node, index, pose)
        return pose

    def _apply_distance_action(
        self, node: ScopedElement, index: int, pose: ResolvedPose
    ) -> ResolvedPose:
        """Move `pose` along its lane to the gap that `node` specifies, like `MaintainGap`."""
        anchor_index = self.entity_table.resolve_entity(node)
        anchor = self.resolve_pose(anchor_index)
        entity = self.entity_table.entities[index]
        anchor_entity = self.entity_table.entities[anchor_index]
        distance, time_gap = node.get_number("distance", 0.0), node.get_number("timeGap", 0.0)
        gap = distance + time_gap * abs(self.resolve_speed(anchor_index))
        side = node.get_enum("displacement", DISPLACEMENT_SIGNS, "any")
        uses_boxes = node.get_boolean("freespace")
        uses_road_frame = node.get_string("coordinateSystem", "entity") != "entity"
        length, width = entity.size[:2]
        for _ in range(4):
            axis = cmath.exp(1j * anchor.heading)
            offset = (pose.point - anchor.point) / axis
            rotation = cmath.exp(1j * pose.heading) / axis
            if (
                uses_road_frame
                and (ds := self.init_resolver.compute_longitudinal_offset(anchor, pose)) is not None
            ):
                offset, rotation = complex(ds), 1
            extent_sum = (
                anchor_entity.size[0] + abs(rotation.real) * length + abs(rotation.imag) * width
            )
            center_offset = entity.center_offset * rotation - anchor_entity.center_offset
            distance_ahead = (offset + uses_boxes * center_offset).real
            side = side or (-1 if distance_ahead < 0 else 1)
            if abs(error := side * (gap + uses_boxes * extent_sum / 2) - distance_ahead) < 1e-3:
                break
            pose = self.init_resolver.advance_pose(node, pose, error)
        return pose

    def _compute_speed(self, index: int) -> float:
        speed = 0.0
        for node in self._init_actions.get(index, ()):
            if node.tag == "SpeedAction" and _has_step_dynamics(node):
                anchor_index, factor, speed = parse_speed_target(node, self.entity_table)
                speed += 0.0 if anchor_index is None else factor * self.resolve_speed(anchor_index)
            elif _is_instantaneous_distance_action(node) and node.get_boolean("continuous"):
                speed = self.resolve_speed(self.entity_table.resolve_entity(node))
            elif node.tag == "FollowTrajectoryAction" and not speed:
                polyline = self.init_resolver.resolve_trajectory(node)
                vertex_times = polyline.times
                if vertex_times is not None and node.get_child("TimeReference").find_child(
                    "Timing"
                ):
                    speed = polyline.arc_length[1] / max(vertex_times[1] - vertex_times[0], 1e-3)
        return speed

    def _ego_faces_dead_end(self) -> bool:
        pose = self.resolve_pose(EGO_INDEX)
        network = self.init_resolver.network
        if (
            pose.has_explicit_heading
            or not network
            or not (position := pose.road_position)
            or self.init_resolver.is_facing_forward(pose, position)
        ):
            return False
        sequence = network.find_lane_sequence(network.get_entry_endpoint(position, False)) or ()
        return network.find_position_ahead(sequence, position.s, MIN_ROAD_AHEAD) is None


def parse_speed_target(
    action: ScopedElement, entity_table: EntityTable
) -> tuple[int | None, float, float]:
    """Return (reference entity index or None, factor, offset in m/s) of a <SpeedAction>.

    The target speed is `factor * reference speed + offset`.
    """
    tags = "AbsoluteTargetSpeed", "RelativeTargetSpeed"
    target = action.get_child("SpeedActionTarget").get_child(*tags)
    value = target.get_number("value")
    if target.tag == "AbsoluteTargetSpeed":
        return None, 0.0, value
    is_factor = target.get_keyword("speedTargetValueType", "delta factor") == "factor"
    return entity_table.resolve_entity(target), *((value, 0.0) if is_factor else (1.0, value))


def _resolve_goals(action: ScopedElement, resolver: PositionResolver) -> list[ResolvedPose]:
    if action.tag == "AssignRouteAction":
        return resolver.resolve_waypoints(action)
    return [resolver.resolve_pose(action.get_child("Position"))]


def _is_instantaneous_distance_action(action: ScopedElement) -> bool:
    return action.tag == "LongitudinalDistanceAction" and not action.find_child(
        "DynamicConstraints"
    )


def _has_step_dynamics(action: ScopedElement) -> bool:
    dynamics = action.get_child("SpeedActionDynamics")
    is_instantaneous = dynamics.element.get("value", "").strip() in ("0", "0.0")
    is_instantaneous &= dynamics.get_string("dynamicsDimension", "time") != "rate"
    return is_instantaneous or dynamics.get_string("dynamicsShape") == "step"
