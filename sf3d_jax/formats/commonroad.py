"""Reader for CommonRoad XML scenarios, versions 2018b and 2020a.

Published files mix elements of both versions, so the declared version does not affect parsing.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats import commonroad_shapes as shapes
from sf3d_jax.formats.commonroad_tracks import CommonRoadTrackReader
from sf3d_jax.formats.diagnostics import format_counts
from sf3d_jax.formats.source import Lane, LaneUse, Source
from sf3d_jax.formats.validation import check_count
from sf3d_jax.formats.xml import Element, build_element_error, get_required_child, parse_number

SUPPORTED_VERSIONS = ("2018b", "2020a")
OBSTACLE_TAGS = ("obstacle", "dynamicObstacle", "staticObstacle")
# The German limit and zone signs (also used in many other countries' files), then US and Spanish.
SPEED_SIGN_IDS = {"274", "274.1", "R2-1", "r301"}
PAVED_LANELET_TYPES = {"shoulder", "parking", "bicycleLane", "busLane", "busStop", "border"}
PAVED_LANELET_TYPES |= {"restricted", "restricted_area"}
UNPAVED_LANELET_TYPES = {"sidewalk", "crosswalk"}
SCENARIO_CHILD_TAGS = {"lanelet", "trafficSign", "planningProblem", *OBSTACLE_TAGS}
LANELET_CHILD_TAGS = {"leftBound", "rightBound", "successor", "predecessor", "speedLimit"}
LANELET_CHILD_TAGS |= {"laneletType", "userOneWay", "trafficSignRef", "trafficLightRef"}
IGNORED_LABELS = {
    "adjacentLeft": "link(s) to an adjacent lanelet",
    "adjacentRight": "link(s) to an adjacent lanelet",
    "environmentObstacle": "environment obstacle(s)",
    "intersection": "intersection(s)",
    "location": "location(s)",
    "phantomObstacle": "phantom obstacle(s)",
    "scenarioTags": "list(s) of tags",
    "stopLine": "stop line(s)",
    "trafficLight": "traffic light(s)",
    "userBidirectional": "permission(s) to use a lanelet in both directions",
}


@np.errstate(all="ignore")  # `check_source` rejects overflowed values later
def read_commonroad(root: Element, name: str) -> Source:
    """Convert the <commonRoad> element `root` to a `Source` called `name`."""
    if (version := root.get("commonRoadVersion", "").strip()) not in SUPPORTED_VERSIONS:
        raise build_element_error(root, f"has version {version[:20]!r}; expected 2018b or 2020a")
    if (time_step := parse_number(root, "timeStepSize")) <= 0:
        raise build_element_error(root, f"requires a positive `timeStepSize`, got {time_step:g}")
    lanelets = root.findall("lanelet")
    problems = root.findall("planningProblem")
    obstacles = list(root.iterchildren(*OBSTACLE_TAGS))
    try:
        check_count("lanes", len(lanelets))
        check_count("tracks", len(problems) + len(obstacles))
    except InputError as error:
        raise build_element_error(root, str(error)) from None
    ignored_counts = _count_ignored_children(root, SCENARIO_CHILD_TAGS)
    lanes = _parse_lanes(lanelets, _parse_speed_signs(root, ignored_counts), ignored_counts)
    reader = CommonRoadTrackReader(time_step, {lane.name: lane for lane in lanes}, ignored_counts)
    tracks = [reader.read_planning_problem(problem) for problem in problems]
    for obstacle in obstacles:
        if obstacle.findtext("type", "").strip() == "roadBoundary":
            # The bounding box of a road boundary would cover the road.
            ignored_counts["road boundary obstacle(s)"] += 1
        else:
            tracks.append(reader.read_obstacle(obstacle))
    notes = format_counts(ignored_counts)
    return Source(name, f"CommonRoad {version}", lanes, tuple(tracks), ignored=notes)


def _count_ignored_children(element: Element, parsed_tags: set[str]) -> Counter[str]:
    tags = (str(child.tag) for child in element)
    return Counter(
        IGNORED_LABELS.get(tag, f"<{tag}> element(s)") for tag in tags if tag not in parsed_tags
    )


def _get_referenced_ids(element: Element, tag: str) -> list[str]:
    return [child.get("ref", "").strip() for child in element.iterfind(tag)]


def _parse_speed_signs(root: Element, ignored_counts: Counter[str]) -> dict[str, float]:
    """Return the speed limit (m/s) of each speed limit sign in `root`, keyed by sign ID."""
    speed_limits: dict[str, float] = {}
    for sign in root.iterfind("trafficSign"):
        sign_id = sign.get("id", "").strip()
        for child in sign.iterfind("trafficSignElement"):
            value = child.find("additionalValue")
            if child.findtext("trafficSignID", "").strip() in SPEED_SIGN_IDS and value is not None:
                speed_limits[sign_id] = min(parse_number(value), speed_limits.get(sign_id, np.inf))
            else:
                ignored_counts["traffic sign(s) other than speed limits"] += 1
    return speed_limits


def _parse_lanes(
    lanelets: list[Element], limit_by_sign: Mapping[str, float], ignored_counts: Counter[str]
) -> tuple[Lane, ...]:
    index_by_id: dict[str, int] = {}
    for lanelet in lanelets:
        if not (lanelet_id := lanelet.get("id", "").strip()) or lanelet_id in index_by_id:
            raise build_element_error(lanelet, f"requires a unique `id`, got {lanelet_id[:40]!r}")
        index_by_id[lanelet_id] = len(index_by_id)
    lanes = []
    lane_successors = _parse_successors(lanelets, index_by_id, ignored_counts)
    for lanelet_id, lanelet, successors in zip(index_by_id, lanelets, lane_successors, strict=True):
        left_border, right_border = _parse_borders(lanelet)
        speed_limits = [parse_number(speed_limit) for speed_limit in lanelet.iterfind("speedLimit")]
        sign_ids = _get_referenced_ids(lanelet, "trafficSignRef")
        speed_limits += [limit_by_sign[sign_id] for sign_id in sign_ids if sign_id in limit_by_sign]
        speed_limit = np.full(len(left_border), min(speed_limits, default=np.nan))
        lane_use = _classify_lane_use(lanelet)
        lanes.append(
            Lane(
                lanelet_id,
                left_border,
                right_border,
                np.ones(len(left_border)),
                speed_limit,
                successors,
                lane_use,
            )
        )
        ignored_counts.update(_count_ignored_children(lanelet, LANELET_CHILD_TAGS))
        ignored_counts["line marking(s)"] += len(lanelet.findall("*/lineMarking"))
    return tuple(lanes)


def _parse_successors(
    lanelets: list[Element], index_by_id: Mapping[str, int], ignored_counts: Counter[str]
) -> list[tuple[int, ...]]:
    """Return each lanelet's successor indices, from both <successor> and <predecessor> links."""
    successors: list[set[int]] = [set() for _ in lanelets]
    for lanelet_id, lanelet in zip(index_by_id, lanelets, strict=True):
        links = [(lanelet_id, to_id) for to_id in _get_referenced_ids(lanelet, "successor")]
        links += [(from_id, lanelet_id) for from_id in _get_referenced_ids(lanelet, "predecessor")]
        for from_id, to_id in links:
            if from_id in index_by_id and to_id in index_by_id:
                successors[index_by_id[from_id]].add(index_by_id[to_id])
            else:
                ignored_counts["link(s) to a missing lanelet"] += 1
    return [tuple(sorted(indices)) for indices in successors]


def _parse_borders(lanelet: Element) -> tuple[FloatArray, FloatArray]:
    left_border = _parse_border(get_required_child(lanelet, "leftBound"))
    right_border = _parse_border(get_required_child(lanelet, "rightBound"))
    return (
        (left_border, right_border)
        if len(left_border) == len(right_border)
        else shapes.align_borders(left_border, right_border)
    )


def _parse_border(bound_element: Element) -> FloatArray:
    """Return the points `[point, 3]` of `bound_element`; a missing z is interpolated, or else 0."""
    points = np.array([shapes.parse_point(point) for point in bound_element.iterfind("point")])
    if len(points) < 2:
        raise build_element_error(bound_element, f"requires at least 2 points, got {len(points)}")
    if not (has_z := np.isfinite(points[:, 2])).any():
        points[:, 2] = 0.0
    elif not has_z.all():
        fractions = shapes.compute_arc_fractions(points)
        points[~has_z, 2] = np.interp(fractions[~has_z], fractions[has_z], points[has_z, 2])
    return points


def _classify_lane_use(lanelet: Element) -> LaneUse:
    lanelet_types = set(map(shapes.get_text, lanelet.iterfind("laneletType")))
    user_types = set(map(shapes.get_text, lanelet.iterchildren("userOneWay", "userBidirectional")))
    if lanelet_types & UNPAVED_LANELET_TYPES or user_types == {"pedestrian"}:
        return "other"
    if lanelet_types & PAVED_LANELET_TYPES or (
        user_types and user_types <= {"pedestrian", "bicycle", "train"}
    ):
        return "paved"
    return "driving"
