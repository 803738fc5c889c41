"""Builders of OpenSCENARIO test files and of the OpenDRIVE map that they use."""

import math

from sf3d_jax.formats.xml_writer import build_nested_elements, serialize_xml

LANE_WIDTH = 3.5  # m
TURN_RADIUS = 100.0  # m


def _build_lane(lane_id):
    links = (build_nested_elements(tag, id=lane_id) for tag in ("predecessor", "successor"))
    link = build_nested_elements("link", *links)
    width = build_nested_elements("width", sOffset=0, a=LANE_WIDTH)
    return build_nested_elements("lane", link, width, id=lane_id, type="driving")


def _build_road(road_id, length, x, y, curvature=0, predecessor=None, successor=None, heading=0):
    link_specs = ("predecessor", predecessor, "end"), ("successor", successor, "start")
    links = [
        build_nested_elements(tag, elementType="road", elementId=linked_id, contactPoint=contact)
        for tag, linked_id, contact in link_specs
        if linked_id
    ]
    curve = build_nested_elements("line")
    if curvature:
        curve = build_nested_elements("arc", curvature=curvature)
    plan_view = build_nested_elements(
        "planView/geometry", curve, s=0, x=x, y=y, hdg=heading, length=length
    )
    left_lanes = build_nested_elements("left", _build_lane(1))
    right_lanes = build_nested_elements("right", *map(_build_lane, (-1, -2, -3)))
    lanes = build_nested_elements("lanes/laneSection", left_lanes, right_lanes, s=0)
    link = build_nested_elements("link", *links)
    return build_nested_elements("road", link, plan_view, lanes, id=road_id, length=length)


def write_map(path, x=0):
    """Write a map in which road 1 runs 500 m from `x` along the x axis and then forks.

    Road 2 continues straight for 50 m, and road 3 turns left by 90 degrees into road 4.
    """
    turn_length = TURN_RADIUS * math.pi / 2
    roads = [
        _build_road(1, 500, x, 0),
        _build_road(2, 50, x + 500, 0, predecessor=1),
        _build_road(3, turn_length, x + 500, 0, 1 / TURN_RADIUS, predecessor=1, successor=4),
        _build_road(4, 200, x + 500 + TURN_RADIUS, TURN_RADIUS, heading=math.pi / 2),
    ]
    path.write_bytes(serialize_xml(build_nested_elements("OpenDRIVE", *roads)))


def build_vehicle(name, length=5, center_x=1.4, *children):
    center = build_nested_elements("Center", x=center_x, y=0, z=0.9)
    dimensions = build_nested_elements("Dimensions", length=length, width=2, height=1.8)
    box = build_nested_elements("BoundingBox", center, dimensions)
    return build_nested_elements("Vehicle", *children, box, name=name, vehicleCategory="car")


def build_entity(name, entity_object=None):
    entity_object = build_vehicle(name) if entity_object is None else entity_object
    return build_nested_elements("ScenarioObject", entity_object, name=name)


def _build_constraint_group(rules):
    constraints = (
        build_nested_elements("ValueConstraint", rule=rule, value=value)
        for rule, value in rules.items()
    )
    return build_nested_elements("ConstraintGroup", *constraints)


def build_parameter_declarations(**parameters):
    """Declare `parameters`, each a value or a tuple `(value, *constraint_groups)`.

    A constraint group maps rules to values, such as `{"lessThan": 3}`.
    """
    declarations = []
    for name, spec in parameters.items():
        value, *rule_groups = spec if isinstance(spec, tuple) else [spec]
        value_type = "string" if isinstance(value, str) and value[:1] != "$" else "double"
        groups = map(_build_constraint_group, rule_groups)
        attributes = {"name": name, "parameterType": value_type, "value": value}
        declarations.append(build_nested_elements("ParameterDeclaration", *groups, **attributes))
    return build_nested_elements("ParameterDeclarations", *declarations)


def build_position(kind, *children, **attributes):
    return build_nested_elements(f"Position/{kind}Position", *children, **attributes)


def build_lane_position(lane_id, s, road_id=1, *children, **attributes):
    return build_position("Lane", *children, roadId=road_id, laneId=lane_id, s=s, **attributes)


def build_private_action(path, *children, **attributes):
    return build_nested_elements(f"PrivateAction/{path}", *children, **attributes)


def build_teleport_action(position):
    return build_private_action("TeleportAction", position)


def _build_dynamics(kind, shape, dimensions):
    """Build transition dynamics. `dimensions` has at most one key: time, distance or rate."""
    [(dimension, value)] = (dimensions or {"time": 0}).items()
    return build_nested_elements(
        f"{kind}ActionDynamics", dynamicsShape=shape, dynamicsDimension=dimension, value=value
    )


def build_speed_action(
    value, shape="step", relative_to=None, kind="delta", continuous=False, **dimensions
):
    target = build_nested_elements("AbsoluteTargetSpeed", value=value)
    if relative_to:
        attributes = {"value": value, "speedTargetValueType": kind, "continuous": continuous}
        target = build_nested_elements("RelativeTargetSpeed", entityRef=relative_to, **attributes)
    dynamics = _build_dynamics("Speed", shape, dimensions)
    target = build_nested_elements("SpeedActionTarget", target)
    return build_private_action("LongitudinalAction/SpeedAction", dynamics, target)


def build_lane_change_action(value, shape, relative_to=None, **dimensions):
    path = f"LaneChangeTarget/{'Relative' if relative_to else 'Absolute'}TargetLane"
    target = build_nested_elements(path, entityRef=relative_to, value=value)
    dynamics = _build_dynamics("LaneChange", shape, dimensions)
    return build_private_action("LateralAction/LaneChangeAction", dynamics, target)


def build_lane_offset_action(value, acceleration):
    dynamics = build_nested_elements(
        "LaneOffsetActionDynamics", dynamicsShape="sinusoidal", maxLateralAcc=acceleration
    )
    target = build_nested_elements("LaneOffsetTarget/AbsoluteTargetLaneOffset", value=value)
    return build_private_action(
        "LateralAction/LaneOffsetAction", dynamics, target, continuous=False
    )


def build_distance_action(entity_name, *constraints, **attributes):
    attributes = {"entityRef": entity_name, "freespace": True, "continuous": False} | attributes
    path = "LongitudinalAction/LongitudinalDistanceAction"
    return build_private_action(path, *constraints, **attributes)


def build_trajectory(*vertices, name="line"):
    """Build a polyline trajectory from `vertices`, which are `(time, position)` pairs."""
    elements = (build_nested_elements("Vertex", position, time=time) for time, position in vertices)
    shape = build_nested_elements("Shape/Polyline", *elements)
    return build_nested_elements("Trajectory", shape, name=name, closed=False)


def build_follow_action(trajectory, is_timed=True):
    timing = build_nested_elements("Timing", domainAbsoluteRelative="relative", scale=1, offset=0)
    reference = build_nested_elements(
        "TimeReference", timing if is_timed else build_nested_elements("None")
    )
    return build_private_action("RoutingAction/FollowTrajectoryAction", trajectory, reference)


def build_route_action(*positions):
    waypoints = (
        build_nested_elements("Waypoint", position, routeStrategy="shortest")
        for position in positions
    )
    path = "RoutingAction/AssignRouteAction/Route"
    return build_private_action(path, *waypoints, name="way", closed=False)


def build_friction_action(scale):
    weather = build_nested_elements("Weather")
    road_condition = build_nested_elements("RoadCondition", frictionScaleFactor=scale)
    path = "GlobalAction/EnvironmentAction/Environment"
    return build_nested_elements(path, weather, road_condition, name="day")


def _build_condition(child, edge, delay):
    return build_nested_elements("Condition", child, name="if", conditionEdge=edge, delay=delay)


def build_time_condition(time, edge="none", delay=0):
    path = "ByValueCondition/SimulationTimeCondition"
    child = build_nested_elements(path, value=time, rule="greaterOrEqual")
    return _build_condition(child, edge, delay)


def build_state_condition(kind, name, state, delay=0):
    attributes = {"storyboardElementType": kind, "storyboardElementRef": name, "state": state}
    child = build_nested_elements("ByValueCondition/StoryboardElementStateCondition", **attributes)
    return _build_condition(child, "rising", delay)


def build_entity_condition(entity_name, kind, *children, edge="none", **attributes):
    reference = build_nested_elements("EntityRef", entityRef=entity_name)
    entities = build_nested_elements("TriggeringEntities", reference, triggeringEntitiesRule="any")
    condition = build_nested_elements(f"EntityCondition/{kind}Condition", *children, **attributes)
    child = build_nested_elements("ByEntityCondition", entities, condition)
    return _build_condition(child, edge, 0)


def build_trigger(condition, kind="Start"):
    if condition is None:
        return None
    return build_nested_elements(f"{kind}Trigger/ConditionGroup", condition)


def build_event(name, condition, *actions, priority="parallel", max_execution_count=None):
    """Build an event whose `actions` are named `name` followed by their index."""
    elements = (
        build_nested_elements("Action", action, name=f"{name}{index}")
        for index, action in enumerate(actions)
    )
    attributes = {"name": name, "priority": priority, "maximumExecutionCount": max_execution_count}
    return build_nested_elements("Event", *elements, build_trigger(condition), **attributes)


def build_act(entity_name, *events, start=None, stop=None):
    reference = build_nested_elements("EntityRef", entityRef=entity_name)
    actors = build_nested_elements("Actors", reference, selectTriggeringEntities=False)
    maneuver = build_nested_elements("Maneuver", *events, name=entity_name)
    group = build_nested_elements("ManeuverGroup", actors, maneuver, name=entity_name)
    triggers = build_trigger(start), build_trigger(stop, "Stop")
    return build_nested_elements("Act", group, *triggers, name=entity_name)


def write_document(path, *children):
    header = build_nested_elements("FileHeader", revMajor=1, revMinor=2)
    path.write_bytes(serialize_xml(build_nested_elements("OpenSCENARIO", header, *children)))
    return path


def write_scenario(
    directory,
    init_actions,
    *acts,
    stop=None,
    declarations=None,
    entity_objects=None,
    global_actions=(),
    road_path="map.xodr",
):
    """Write a scenario and its map. `init_actions` maps each entity name to its Init actions."""
    write_map(directory / "map.xodr")
    private_actions = [
        build_nested_elements("Private", *actions, entityRef=name)
        for name, actions in init_actions.items()
        if actions
    ]
    init = build_nested_elements("Init/Actions", *global_actions, *private_actions)
    story = build_nested_elements("Story", *acts, name="story") if acts else None
    logic_file = road_path and build_nested_elements("LogicFile", filepath=road_path)
    entities = (build_entity(name, (entity_objects or {}).get(name)) for name in init_actions)
    return write_document(
        directory / "scenario.xosc",
        declarations,
        build_nested_elements("CatalogLocations/VehicleCatalog/Directory", path="catalogs"),
        build_nested_elements("RoadNetwork", logic_file),
        build_nested_elements("Entities", *entities),
        build_nested_elements("Storyboard", init, story, build_trigger(stop, "Stop")),
    )


def write_catalog(directory, *entries):
    (directory / "catalogs").mkdir(exist_ok=True)
    catalog = build_nested_elements("Catalog", *entries, name="all")
    return write_document(directory / "catalogs/all.xosc", catalog)


def _build_assignments(tag, values):
    assignments = (
        build_nested_elements("ParameterAssignment", parameterRef=name, value=value)
        for name, value in values.items()
    )
    return build_nested_elements(tag, *assignments)


def build_catalog_reference(entry_name, **values):
    child = _build_assignments("ParameterAssignments", values)
    return build_nested_elements("CatalogReference", child, catalogName="all", entryName=entry_name)


def write_variation(directory, *axes, run_count=None):
    tag = "Stochastic" if run_count else "Deterministic"
    distribution = build_nested_elements(tag, *axes, numberOfTestRuns=run_count)
    scenario_file = build_nested_elements("ScenarioFile", filepath="scenario.xosc")
    variation = build_nested_elements("ParameterValueDistribution", scenario_file, distribution)
    return write_document(directory / "variation.xosc", variation)


def build_range(low, high):
    return build_nested_elements("Range", lowerLimit=low, upperLimit=high)


def _build_single_distribution(name, child):
    tag = "DeterministicSingleParameterDistribution"
    return build_nested_elements(tag, child, parameterName=name)


def build_range_distribution(name, low, high, step):
    child = build_nested_elements("DistributionRange", build_range(low, high), stepWidth=step)
    return _build_single_distribution(name, child)


def build_set_distribution(name, *values):
    elements = (build_nested_elements("Element", value=value) for value in values)
    return _build_single_distribution(name, build_nested_elements("DistributionSet", *elements))


def build_joint_distribution(*rows):
    value_sets = (_build_assignments("ParameterValueSet", row) for row in rows)
    path = "DeterministicMultiParameterDistribution/ValueSetDistribution"
    return build_nested_elements(path, *value_sets)
