"""OpenDRIVE entry point: checks size limits, reads roads, and samples and links lanes."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from sf3d_jax.formats.diagnostics import format_counts
from sf3d_jax.formats.opendrive.ignored_elements import count_ignored_elements
from sf3d_jax.formats.opendrive.links import LaneEndpoint, find_endpoint_pairs, link_lanes
from sf3d_jax.formats.opendrive.profile import STATION_TOLERANCE
from sf3d_jax.formats.opendrive.road import OpenDriveRoad, read_road
from sf3d_jax.formats.opendrive.sampling import count_cambered_lanes, sample_lanes, select_stations
from sf3d_jax.formats.opendrive.sections import USE_BY_LANE_TYPE
from sf3d_jax.formats.source import Lane, Source
from sf3d_jax.formats.validation import MAX_COUNTS
from sf3d_jax.formats.xml import Element, build_element_error, parse_number

MAX_ROADS = 50_000
MAX_LANES = MAX_COUNTS["lanes"]  # counted once per lane section
MAX_TOTAL_LANE_LENGTH = 5_000_000.0  # m, summed over all lanes
MAX_CROSS_SECTIONS = MAX_COUNTS["lane and edge points"]  # summed over all lanes


def read_roads(root: Element) -> dict[str, OpenDriveRoad]:
    """Return the parametric roads under `root`, keyed by road id."""
    if root.tag != "OpenDRIVE":
        raise build_element_error(root, "is not <OpenDRIVE>")
    if (road_count := len(root.findall("road"))) > MAX_ROADS:
        raise build_element_error(
            root, f"has {road_count:,} roads, over the limit of {MAX_ROADS:,}"
        )
    declared_lane_count = root.xpath("count(road/lanes/laneSection/*[not(self::center)]/lane)")
    if declared_lane_count > MAX_LANES:
        raise build_element_error(
            root, f"has {declared_lane_count:,.0f} lanes, over the limit of {MAX_LANES:,}"
        )
    roads: dict[str, OpenDriveRoad] = {}
    lane_count = 0
    lane_length = 0.0
    for element in root.iterfind("road"):
        road = read_road(element)
        if roads.setdefault(road.id, road) is not road:
            raise build_element_error(element, f"has the duplicate id {road.id[:40]!r}")
        # `singleSide` sections inherit lanes that the file does not declare.
        lane_count += sum(len(section.lanes) for section in road.sections)
        if lane_count > MAX_LANES:
            raise build_element_error(
                element, f"exceeds the map limit of {MAX_LANES:,} lanes, with {lane_count:,}"
            )
        lane_length += sum(
            (section.end - section.start) * len(section.lanes) for section in road.sections
        )
        if lane_length > MAX_TOTAL_LANE_LENGTH:
            limit_km = MAX_TOTAL_LANE_LENGTH / 1e3
            reason = f"exceeds the map limit of {limit_km:,.0f} km of lanes"
            raise build_element_error(element, f"{reason}, with {lane_length / 1e3:,.1f} km")
    return roads


def _sample_roads(
    roads: Iterable[OpenDriveRoad], ignored_counts: Counter[str]
) -> tuple[dict[LaneEndpoint, Lane], set[LaneEndpoint]]:
    """Return the sampled lanes keyed by entry endpoint, and the endpoints of zero-area lanes."""
    lanes = {}
    skipped_endpoints = set()
    remaining_count = MAX_CROSS_SECTIONS
    for road in roads:
        exceeds_geometry = parse_number(road.element, "length") > road.length
        ignored_counts["road end(s) past the last geometry"] += exceeds_geometry
        for index, section in enumerate(road.sections):
            empty_ids = set(section.lanes)
            if empty_ids and section.end - section.start > STATION_TOLERANCE:
                s = select_stations(road, section, remaining_count // len(section.lanes))
                if s is None:
                    limit_text = f"{MAX_CROSS_SECTIONS:,} cross-sections"
                    raise build_element_error(
                        road.element, f"exceeds the map limit of {limit_text}"
                    )
                remaining_count -= len(s) * len(section.lanes)
                ignored_counts["camber(s) inside a lane"] += count_cambered_lanes(road, section, s)
                for lane_id, is_forward, lane in sample_lanes(road, section, s):
                    if np.abs(lane.left - lane.right)[:, :2].max() > STATION_TOLERANCE:
                        lanes[LaneEndpoint(road.id, index, lane_id, not is_forward)] = lane
                        empty_ids.discard(lane_id)
            skipped_endpoints |= {
                LaneEndpoint(road.id, index, lane_id, is_high_s)
                for lane_id in empty_ids
                for is_high_s in (False, True)
            }
            ignored_counts["lane(s) without length or width"] += len(empty_ids)
            ignored_counts["unknown lane type(s)"] += sum(
                lane_record.lane_type not in USE_BY_LANE_TYPE
                for lane_record in section.lanes.values()
            )
    return lanes, skipped_endpoints


def _get_format_name(header: Element | None) -> str:
    if header is None or header.get("revMinor") is None:
        return "OpenDRIVE"
    return f"OpenDRIVE {header.get('revMajor', '1')}.{header.get('revMinor')}"


def read_opendrive(root: Element, name: str) -> Source:
    """Read `root` into one `Lane`, named "ROAD/LANE", per section, lane and travel direction."""
    ignored_counts: Counter[str] = Counter()
    # Overflow is reported, with the road's line number, after the borders are computed.
    with np.errstate(all="ignore"):
        roads = read_roads(root)
        lanes, skipped_endpoints = _sample_roads(roads.values(), ignored_counts)
    if not lanes:
        raise build_element_error(root, "has no road with a lane")
    endpoint_pairs = find_endpoint_pairs(root, roads, ignored_counts)
    linked_lanes = link_lanes(lanes, endpoint_pairs, skipped_endpoints, ignored_counts)
    count_ignored_elements(root, ignored_counts)
    format_name = _get_format_name(root.find("header"))
    return Source(name, format_name, linked_lanes, ignored=format_counts(ignored_counts))
