"""Conversion of the lanelets of a Lanelet2 map to lanes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats import commonroad_shapes as shapes
from sf3d_jax.formats.diagnostics import prefix_input_errors
from sf3d_jax.formats.osm import OsmDocument, parse_boolean, read_tags
from sf3d_jax.formats.source import KMH_TO_MPS, MPH_TO_MPS, Lane, LaneUse
from sf3d_jax.formats.validation import check_count
from sf3d_jax.formats.xml import Element, build_element_error

DRIVING_SUBTYPES = {"", "road", "highway", "play_street", "exit"}
UNPAVED_SUBTYPES = {"walkway", "shared_walkway", "crosswalk", "stairs"}
SPEED_UNIT_FACTORS = {
    "": KMH_TO_MPS,
    "km/h": KMH_TO_MPS,
    "kmh": KMH_TO_MPS,
    "mph": MPH_TO_MPS,
    "m/s": 1,
    "mps": 1,
}
IGNORED_LABELS = {
    "multipolygon": "area(s)",
    "regulatory_element": "traffic rule(s), such as a light, a sign or a right of way",
    "traffic_sign": "traffic sign(s)",
}

BorderNodeIds = tuple[str | None, str | None]  # IDs of the left and right node at one lane end


def read_lanelets(osm: OsmDocument, ignored_counts: Counter[str]) -> tuple[Lane, ...]:
    """Return one `Lane` per lanelet of `osm` and direction of travel; update `ignored_counts`.

    A lane's successors are the lanes that start at both of its end nodes.
    """
    lanelets = []
    for relation in osm.iter_elements("relation"):
        if (relation_type := read_tags(relation).get("type", "")) == "lanelet":
            lanelets.append(relation)
        else:
            ignored_counts[IGNORED_LABELS.get(relation_type, "relation(s) of another type")] += 1
    with prefix_input_errors(osm.root.base):
        check_count("lanes", len(lanelets))
    entries = [entry for lanelet in lanelets for entry in _iter_lanes(osm, lanelet, ignored_counts)]
    indices_by_start = defaultdict[BorderNodeIds, list[int]](list)
    for index, (_, start_ids, _) in enumerate(entries):
        indices_by_start[start_ids].append(index)
    way_ids = {member.get("ref") for lanelet in lanelets for member in lanelet.iterfind("member")}
    ignored_counts["line(s) that bound no lane"] += sum(
        way.get("id") not in way_ids for way in osm.iter_elements("way")
    )
    return tuple(
        replace(lane, successors=tuple(indices_by_start[end_ids])) for lane, _, end_ids in entries
    )


def _iter_lanes(
    osm: OsmDocument, lanelet: Element, ignored_counts: Counter[str]
) -> Iterator[tuple[Lane, BorderNodeIds, BorderNodeIds]]:
    """Yield (lane, start node IDs, end node IDs) for each direction of travel on `lanelet`."""
    tags = read_tags(lanelet)
    left_nodes, right_nodes = (_get_border_nodes(osm, lanelet, side) for side in ("left", "right"))
    left_border, right_border = osm.project_nodes(left_nodes), osm.project_nodes(right_nodes)
    left_stride, right_stride = _find_border_strides(left_border, right_border)
    left_nodes, right_nodes = left_nodes[::left_stride], right_nodes[::right_stride]
    start_ids, end_ids = ((left_nodes[i].get("id"), right_nodes[i].get("id")) for i in (0, -1))
    left_border, right_border = shapes.align_borders(
        left_border[::left_stride], right_border[::right_stride]
    )
    ignored_counts["explicit centerline(s)"] += len(lanelet.findall("member[@role='centerline']"))

    friction = np.ones(len(left_border))
    speed_limit = np.full(len(left_border), _parse_speed_limit(lanelet, tags.get("speed_limit")))
    lane = Lane(
        lanelet.get("id", ""),
        left_border,
        right_border,
        friction,
        speed_limit,
        use=_classify_lane_use(tags),
    )
    yield lane, start_ids, end_ids
    is_one_way = parse_boolean(tags.get("one_way:vehicle", tags.get("one_way")), True)
    if lane.use == "driving" and not is_one_way:
        yield (
            replace(lane, left=right_border[::-1], right=left_border[::-1]),
            end_ids[::-1],
            start_ids[::-1],
        )


def _get_border_nodes(osm: OsmDocument, lanelet: Element, side: str) -> list[Element]:
    if len(members := lanelet.findall(f"member[@role='{side}']")) != 1:
        raise build_element_error(
            lanelet, f"requires one member with the role {side}, got {len(members)}"
        )
    if len(nodes := osm.get_way_nodes(way := osm.resolve_reference(members[0], "way"))) < 2:
        raise build_element_error(
            way, f"is a lane border and requires at least 2 nodes, got {len(nodes)}"
        )
    return nodes


def _find_border_strides(left_border: FloatArray, right_border: FloatArray) -> tuple[int, int]:
    """Return the strides (1 or -1) that order both borders in the direction of travel.

    Adjacent lanelets share borders, so the node order is arbitrary and only the left and right
    roles determine the direction.
    """

    def compute_signed_area(stride: int) -> float:
        x, y = (np.concatenate([right_border[::stride], left_border[::-1]]) - left_border[0])[
            :, :2
        ].T
        return float(x @ np.roll(y, -1) - y @ np.roll(x, -1))

    def sum_endpoint_distances(stride: int) -> float:
        return math.dist(left_border[0], right_border[::stride][0]) + math.dist(
            left_border[-1], right_border[::stride][-1]
        )

    right_stride = min(1, -1, key=sum_endpoint_distances)
    return (1, right_stride) if compute_signed_area(right_stride) >= 0 else (-1, -right_stride)


def _parse_speed_limit(lanelet: Element, text: str | None) -> float:
    """Convert `text`, such as "20 mph", to m/s. The default unit is km/h; no text gives NaN."""
    if not text:
        return np.nan
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?(\D*)", text.lower())
    if not match or match[2] not in SPEED_UNIT_FACTORS:
        reason = f"requires a `speed_limit` in km/h, mph or m/s, got {text[:40]!r}"
        raise build_element_error(lanelet, reason)
    return float(match[1]) * SPEED_UNIT_FACTORS[match[2]]


def _classify_lane_use(tags: Mapping[str, str]) -> LaneUse:
    """Classify a lanelet by its `participant:` tags if it has any, otherwise by its subtype."""
    subtype = tags.get("subtype", "")
    if any(key.startswith("participant:") for key in tags):
        car_access = tags.get("participant:vehicle:car", tags.get("participant:vehicle"))
        is_driving = parse_boolean(car_access)
    else:
        is_driving = subtype in DRIVING_SUBTYPES
    return "driving" if is_driving else "other" if subtype in UNPAVED_SUBTYPES else "paved"
