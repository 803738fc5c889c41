"""OpenSCENARIO 1.2 writer for entities whose trajectories are timed polylines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.properties import ActorProperties, SceneProperties
from sf3d_jax.formats.xml import Element
from sf3d_jax.formats.xml_writer import (
    build_element,
    build_nested_elements,
    select_breakpoints,
    serialize_xml,
)
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.physics.vehicle import Vehicle

POSE_TOLERANCE = 1e-4  # m and rad; small, because readers derive speeds from the vertices
HEADER_DATE = "1970-01-01T00:00:00"  # constant, so that the output is reproducible
VEHICLE_CATEGORY_BY_KIND = {"car": "car", "van": "van", "truck": "truck", "motorcycle": "motorbike"}
VEHICLE_CATEGORY_BY_KIND |= {"cyclist": "bicycle"}
MASS_BY_KIND = {"pedestrian": 75.0, "cone": 4.0, "barrier": 50.0, "cargo": 100.0}  # kg, nominal


@dataclass(frozen=True)
class PresenceInterval:
    """A range of consecutive ticks during which an entity is present."""

    start_tick: int
    poses: FloatArray  # [tick, 4], x, y, z (m) of the ground below the center, and heading (rad)

    @property
    def end_tick(self) -> int:
        return self.start_tick + len(self.poses)


@dataclass(frozen=True)
class ExportedEntity:
    name: str
    vehicle: Vehicle
    properties: ActorProperties
    initial_speed: float  # m/s
    presence_intervals: Sequence[PresenceInterval]
    handover_tick: int | None = None  # first tick at which a controller drives the entity


def serialize_openscenario(
    entities: Sequence[ExportedEntity],
    tick_count: int,
    road_filename: str,
    description: str,
    properties: SceneProperties,
) -> bytes:
    """Serialize a scenario of `tick_count` ticks on the OpenDRIVE map `road_filename`.

    An entity's reference point is on the ground below its center.
    """
    deletions, private_actions, groups = [], [], []
    for entity in entities:
        if entity.presence_intervals and entity.presence_intervals[0].start_tick == 0:
            private_actions.append(_build_initial_actions(entity))
        else:
            deletions.append(_build_entity_action(entity, "DeleteEntityAction"))
        if events := list(_iter_events(entity, tick_count)):
            groups.append(_build_maneuver_group(entity, events))
    init = build_nested_elements("Init/Actions", *deletions, *private_actions)
    act = build_element("Act", *groups, _build_time_trigger("StartTrigger", 0), name="Motion")
    story = build_element("Story", act, name="Scenario") if groups else None
    header = {"author": "sf3d-jax", "date": HEADER_DATE, "description": description}
    scenario_objects = (
        build_element("ScenarioObject", _build_entity(entity), name=entity.name)
        for entity in entities
    )
    root = build_element(
        "OpenSCENARIO",
        build_element("FileHeader", properties.to_element(), revMajor=1, revMinor=2, **header),
        build_element("CatalogLocations"),
        build_nested_elements("RoadNetwork/LogicFile", filepath=road_filename),
        build_element("Entities", *scenario_objects),
        build_element("Storyboard", init, story, _build_time_trigger("StopTrigger", tick_count)),
    )
    return serialize_xml(root)


def _build_entity(entity: ExportedEntity) -> Element:
    body = entity.vehicle
    kind = entity.properties.kind or "car"
    properties = entity.properties.to_element()
    box = build_element(
        "BoundingBox",
        build_element("Center", x=0, y=0, z=body.height / 2),
        build_element("Dimensions", width=body.width, length=body.length, height=body.height),
    )
    if kind not in VEHICLE_CATEGORY_BY_KIND:
        build_object = partial(build_element, name=kind, mass=MASS_BY_KIND[kind])
        if kind == "pedestrian":
            return build_object("Pedestrian", box, properties, pedestrianCategory=kind)
        return build_object("MiscObject", box, properties, miscObjectCategory="obstacle")

    wheel_attributes = {
        "wheelDiameter": 2 * body.wheel_radius,
        "trackWidth": min(float(body.track), float(body.width)),
        "positionZ": body.wheel_radius,
    }
    front_distance, rear_distance = np.minimum([body.front_axle, body.rear_axle], body.length / 2)
    axles = build_element(
        "Axles",
        build_element(
            "FrontAxle",
            maxSteering=body.steering_lock,
            positionX=front_distance,
            **wheel_attributes,
        ),
        build_element("RearAxle", maxSteering=0, positionX=-rear_distance, **wheel_attributes),
    )
    acceleration_limits = {
        "maxAcceleration": body.max_acceleration,
        "maxDeceleration": body.max_braking,
    }
    performance = build_element("Performance", maxSpeed=body.top_speed, **acceleration_limits)
    attributes = {"name": kind, "vehicleCategory": VEHICLE_CATEGORY_BY_KIND[kind]}
    return build_element("Vehicle", box, performance, axles, properties, **attributes)


def _build_initial_actions(entity: ExportedEntity) -> Element:
    dynamics = build_element(
        "SpeedActionDynamics", dynamicsShape="step", value=0, dynamicsDimension="time"
    )
    speed = entity.initial_speed
    target = build_nested_elements("SpeedActionTarget/AbsoluteTargetSpeed", value=speed)
    position = _build_position(entity.presence_intervals[0].poses[0])
    return build_element(
        "Private",
        build_nested_elements("PrivateAction/TeleportAction", position),
        build_nested_elements("PrivateAction/LongitudinalAction/SpeedAction", dynamics, target),
        _build_activate_controller() if entity.handover_tick == 0 else None,
        entityRef=entity.name,
    )


def _iter_events(entity: ExportedEntity, tick_count: int) -> Iterator[tuple[int, list[Element]]]:
    """Yield (trigger tick, actions) for each event of `entity`; actions apply one tick later."""
    intervals, handover_tick = entity.presence_intervals, entity.handover_tick
    end_tick = 0  # of the last processed interval
    for interval, next_interval in zip(intervals, [*intervals[1:], None], strict=False):
        start_tick = interval.start_tick
        position = _build_position(interval.poses[0])
        actions = []
        if start_tick > end_tick:
            actions.append(_build_entity_action(entity, "AddEntityAction", position))
        elif start_tick:
            actions.append(build_nested_elements("PrivateAction/TeleportAction", position))
        pose_count = None if handover_tick is None else max(handover_tick + 1 - start_tick, 0)
        poses = interval.poses[:pose_count]
        starts_at_rest = not (start_tick or entity.initial_speed)
        is_stationary = starts_at_rest and np.ptp(poses, axis=0).max() < POSE_TOLERANCE
        if len(poses) > 1 and not is_stationary:
            actions.append(_build_trajectory(f"{entity.name} from {start_tick}", start_tick, poses))
        if actions:
            yield max(start_tick - 1, 0), actions
        end_tick = interval.end_tick
        if end_tick <= tick_count and not (next_interval and next_interval.start_tick == end_tick):
            yield end_tick - 1, [_build_entity_action(entity, "DeleteEntityAction")]
    if handover_tick:
        yield handover_tick, [_build_activate_controller()]


def _build_maneuver_group(
    entity: ExportedEntity, events: list[tuple[int, list[Element]]]
) -> Element:
    maneuver = build_element("Maneuver", name=f"{entity.name} maneuver")
    for tick, actions in events:
        name = f"{entity.name} event {len(maneuver)}"
        elements = (
            build_element("Action", action, name=f"{name}.{index}")
            for index, action in enumerate(actions)
        )
        trigger = _build_time_trigger("StartTrigger", tick)
        maneuver.append(build_element("Event", *elements, trigger, name=name, priority="override"))
    reference = build_element("EntityRef", entityRef=entity.name)
    actors = build_element("Actors", reference, selectTriggeringEntities=False)
    attributes = {"name": entity.name, "maximumExecutionCount": 1}
    return build_element("ManeuverGroup", actors, maneuver, **attributes)


def _build_trajectory(name: str, start_tick: int, poses: FloatArray) -> Element:
    vertex_times = (start_tick + np.arange(len(poses))) / TICK_RATE
    indices = select_breakpoints(vertex_times, poses, POSE_TOLERANCE)
    vertices = (
        build_element("Vertex", _build_position(poses[i]), time=vertex_times[i]) for i in indices
    )
    shape = build_nested_elements("Shape/Polyline", *vertices)
    return build_nested_elements(
        "PrivateAction/RoutingAction/FollowTrajectoryAction",
        build_nested_elements(
            "TimeReference/Timing", domainAbsoluteRelative="absolute", scale=1, offset=0
        ),
        build_element("TrajectoryFollowingMode", followingMode="position"),
        build_nested_elements("TrajectoryRef/Trajectory", shape, name=name, closed=False),
    )


def _build_position(pose: FloatArray) -> Element:
    coordinates = dict(zip("xyzh", pose.round(6), strict=True))
    return build_nested_elements("Position/WorldPosition", **coordinates)


def _build_activate_controller() -> Element:
    path = "PrivateAction/ControllerAction/ActivateControllerAction"
    return build_nested_elements(path, lateral=True, longitudinal=True)


def _build_entity_action(entity: ExportedEntity, tag: str, *children: Element) -> Element:
    action = build_element(tag, *children)
    return build_nested_elements("GlobalAction/EntityAction", action, entityRef=entity.name)


def _build_time_trigger(tag: str, tick: int) -> Element:
    # Round down to 1 ms, so that rounding in a simulator's clock cannot delay the trigger.
    trigger_time = tick * 1000 // TICK_RATE / 1000
    condition = build_nested_elements(
        "ByValueCondition/SimulationTimeCondition", value=trigger_time, rule="greaterOrEqual"
    )
    attributes = {"name": f"at {trigger_time:g} s", "delay": 0, "conditionEdge": "none"}
    return build_nested_elements(f"{tag}/ConditionGroup/Condition", condition, **attributes)
