"""Lane connectivity between lane sections, between roads and through junctions.

OpenDRIVE links are undirected pairs of lane endpoints. The travel directions of the two lanes
determine which is the successor.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from sf3d_jax.formats.opendrive.attributes import get_required_attribute, parse_enum, parse_integer
from sf3d_jax.formats.opendrive.road import OpenDriveRoad
from sf3d_jax.formats.source import Lane
from sf3d_jax.formats.xml import Element

MAX_LINK_GAP = 1.0  # m between the centers of linked lanes, in addition to their half widths
_LINK_TAGS = {False: "link/predecessor", True: "link/successor"}  # keyed by `is_high_s`
_BOTH_ENDS = (False, True)


class LaneEndpoint(NamedTuple):
    """Endpoint of a lane within a lane section."""

    road_id: str
    section_index: int
    lane_id: int
    is_high_s: bool  # True for the endpoint at the higher s

    @property
    def opposite(self) -> LaneEndpoint:
        return self._replace(is_high_s=not self.is_high_s)


EndpointPair = tuple[LaneEndpoint, LaneEndpoint]


def _get_road_endpoint(road: OpenDriveRoad, is_high_s: bool, lane_id: int) -> LaneEndpoint:
    return LaneEndpoint(road.id, len(road.sections) - 1 if is_high_s else 0, lane_id, is_high_s)


def _parse_contact_point(link: Element) -> tuple[bool, ...]:
    """Return the values of `is_high_s` that the `contactPoint` of `link` allows."""
    return parse_enum(link, "contactPoint", {"start": (False,), "end": (True,)}, _BOTH_ENDS)


def _select_nearest_ends(
    road: OpenDriveRoad,
    road_ends: Sequence[bool],
    target: OpenDriveRoad,
    target_ends: Sequence[bool],
) -> tuple[bool, bool]:
    """Return the closest pair from `road_ends` and `target_ends`, which hold `is_high_s` values."""

    def compute_gap(pair: tuple[bool, bool]) -> float:
        points, _ = road.plan_view(np.array([road.length * pair[0]]))
        target_points, _ = target.plan_view(np.array([target.length * pair[1]]))
        return float(abs(points[0] - target_points[0]))

    pairs = list(product(road_ends, target_ends))
    return pairs[0] if len(pairs) == 1 else min(pairs, key=compute_gap)


def _iter_section_links(road: OpenDriveRoad) -> Iterator[EndpointPair]:
    for index, section in enumerate(road.sections):
        for lane in section.lanes.values():
            for is_high_s, linked_ids in ((False, lane.predecessors), (True, lane.successors)):
                if 0 <= (adjacent_index := index + (1 if is_high_s else -1)) < len(road.sections):
                    endpoint = LaneEndpoint(road.id, index, lane.id, is_high_s)
                    for lane_id in linked_ids:
                        yield (
                            endpoint,
                            LaneEndpoint(road.id, adjacent_index, lane_id, not is_high_s),
                        )


def _iter_road_links(
    road: OpenDriveRoad,
    roads: Mapping[str, OpenDriveRoad],
    junction_ids: set[str],
    ignored_counts: Counter[str],
) -> Iterator[EndpointPair]:
    for is_high_s, tag in _LINK_TAGS.items():
        if (link := road.element.find(tag)) is None:
            continue
        target_id = get_required_attribute(link, "elementId")
        if parse_enum(link, "elementType", {"road": False, "junction": True}, False):
            ignored_counts["link(s) to a missing junction"] += target_id not in junction_ids
        elif target_id not in roads:
            ignored_counts["link(s) to a missing road"] += 1
        elif link.get("elementS") is not None:
            ignored_counts["link(s) to the middle of a road"] += 1
        else:
            target = roads[target_id]
            target_ends = _parse_contact_point(link)
            _, is_target_high_s = _select_nearest_ends(road, [is_high_s], target, target_ends)
            for lane in road.sections[-1 if is_high_s else 0].lanes.values():
                endpoint = _get_road_endpoint(road, is_high_s, lane.id)
                for lane_id in lane.successors if is_high_s else lane.predecessors:
                    yield endpoint, _get_road_endpoint(target, is_target_high_s, lane_id)


def _iter_junction_links(
    junction: Element, roads: Mapping[str, OpenDriveRoad], ignored_counts: Counter[str]
) -> Iterator[EndpointPair]:
    link_attributes = {"elementType": "junction", "elementId": junction.get("id")}.items()
    for connection in junction.iterfind("connection"):
        if "virtual" in (junction.get("type"), connection.get("type")):
            ignored_counts["connection(s) of a virtual junction"] += 1
            continue
        target_attribute = "linkedRoad" if "linkedRoad" in connection.attrib else "connectingRoad"
        road = roads.get(connection.get("incomingRoad", "").strip())
        target = roads.get(get_required_attribute(connection, target_attribute))
        if road is None or target is None:
            ignored_counts["link(s) to a missing road"] += 1
            continue
        road_ends = [
            is_high_s
            for is_high_s, tag in _LINK_TAGS.items()
            if any(
                link_attributes <= dict(link.attrib).items() for link in road.element.findall(tag)
            )
        ]
        is_high_s, is_target_high_s = _select_nearest_ends(
            road, road_ends or _BOTH_ENDS, target, _parse_contact_point(connection)
        )
        for link in connection.iterfind("laneLink"):
            yield (
                _get_road_endpoint(road, is_high_s, parse_integer(link, "from")),
                _get_road_endpoint(target, is_target_high_s, parse_integer(link, "to")),
            )


def find_endpoint_pairs(
    root: Element, roads: Mapping[str, OpenDriveRoad], ignored_counts: Counter[str]
) -> list[EndpointPair]:
    """Return the unique pairs of linked lane endpoints; add invalid links to `ignored_counts`."""
    junctions = root.findall("junction")
    junction_ids = {get_required_attribute(junction, "id") for junction in junctions}
    declared_pairs: list[EndpointPair] = []
    for road in roads.values():
        declared_pairs += _iter_section_links(road)
        declared_pairs += _iter_road_links(road, roads, junction_ids, ignored_counts)
    for junction in junctions:
        declared_pairs += _iter_junction_links(junction, roads, ignored_counts)
    valid_pairs = []
    for pair in sorted({(min(pair), max(pair)) for pair in declared_pairs}):
        if all(
            endpoint.lane_id in roads[endpoint.road_id].sections[endpoint.section_index].lanes
            for endpoint in pair
        ):
            valid_pairs.append(pair)
        elif all(endpoint.lane_id != 0 for endpoint in pair):
            ignored_counts["link(s) to a missing lane"] += 1
    return valid_pairs


def _is_contiguous(lane: Lane, successor: Lane) -> bool:
    left_point, right_point = lane.left[-1], lane.right[-1]
    next_left, next_right = successor.left[0], successor.right[0]
    width_sum = np.linalg.norm(left_point - right_point) + np.linalg.norm(next_left - next_right)
    center_distance = np.linalg.norm(left_point + right_point - next_left - next_right) / 2
    return bool(center_distance < width_sum / 2 + MAX_LINK_GAP)


def link_lanes(
    lanes: Mapping[LaneEndpoint, Lane],
    endpoint_pairs: list[EndpointPair],
    skipped_endpoints: set[LaneEndpoint],
    ignored_counts: Counter[str],
) -> tuple[Lane, ...]:
    """Return the values of `lanes`, which is keyed by entry endpoint, with their successors set.

    Links are followed transitively through `skipped_endpoints`, which belong to lanes of zero
    length or width.
    """
    neighbors = defaultdict(list)
    for first_endpoint, second_endpoint in endpoint_pairs:
        neighbors[first_endpoint].append(second_endpoint)
        neighbors[second_endpoint].append(first_endpoint)
        if first_endpoint in lanes and second_endpoint in lanes:
            is_opposing = (
                first_endpoint.opposite not in lanes and second_endpoint.opposite not in lanes
            )
        else:
            is_opposing = all(
                endpoint not in lanes and endpoint.opposite in lanes
                for endpoint in (first_endpoint, second_endpoint)
            )
        if is_opposing and all(
            (lanes.get(endpoint) or lanes[endpoint.opposite]).use == "driving"
            for endpoint in (first_endpoint, second_endpoint)
        ):
            ignored_counts["link(s) between opposing lanes"] += 1
    index_by_entry = {entry: index for index, entry in enumerate(lanes)}
    linked_lanes = []
    for entry, lane in lanes.items():
        visited_endpoints = set()
        pending_endpoints = list(neighbors[entry.opposite])
        while pending_endpoints:
            if (endpoint := pending_endpoints.pop()) not in visited_endpoints:
                visited_endpoints.add(endpoint)
                pending_endpoints += (
                    neighbors[endpoint.opposite] if endpoint in skipped_endpoints else []
                )
        candidates = [endpoint for endpoint in visited_endpoints if endpoint in lanes]
        successors = sorted(
            index_by_entry[endpoint]
            for endpoint in candidates
            if _is_contiguous(lane, lanes[endpoint])
        )
        ignored_counts["link(s) between non-contiguous lanes"] += len(candidates) - len(successors)
        linked_lanes.append(replace(lane, successors=tuple(successors)))
    return tuple(linked_lanes)
