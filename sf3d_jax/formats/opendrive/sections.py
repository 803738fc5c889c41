"""OpenDRIVE lanes and lane sections, the intervals of s that have a constant set of lanes."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.attributes import (
    parse_boolean,
    parse_enum,
    parse_integer,
    parse_nonnegative,
    parse_speed_limit,
)
from sf3d_jax.formats.opendrive.profile import (
    PiecewiseCubic,
    build_step_profile,
    read_cubic_profile,
)
from sf3d_jax.formats.source import LaneUse
from sf3d_jax.formats.xml import Element, build_element_error, parse_number

MAX_SECTIONS = 5_000  # per road
MAX_LANES_PER_SIDE = 50
_LANE_TYPES_BY_USE: dict[LaneUse, str] = {
    "driving": "driving bidirectional entry exit onRamp offRamp connectingRamp slipLane mwyEntry "
    "mwyExit bus taxi HOV",
    "paved": "shoulder border stop parking restricted biking shared roadWorks tram",
    "other": "none median sidewalk walking curb rail special1 special2 special3",
}
USE_BY_LANE_TYPE = {
    name.lower(): use for use, names in _LANE_TYPES_BY_USE.items() for name in names.split()
}


@dataclass(frozen=True)
class OpenDriveLane:
    """Parsed <lane>. Its profiles are functions of the road's s."""

    id: int  # positive left of the reference line; the magnitude increases outward
    lane_type: str  # the `type` attribute, in lower case
    directions: tuple[bool, ...]  # per travel direction, True if it is toward increasing s
    width_or_border: PiecewiseCubic  # m, the width, or the outer border's t if `is_border_defined`
    is_border_defined: bool
    is_level: bool  # horizontal regardless of the road's superelevation and camber
    inner_height: PiecewiseCubic  # m above the road surface, at the inner border
    outer_height: PiecewiseCubic  # m above the road surface, at the outer border
    friction: PiecewiseCubic  # friction coefficient
    speed_limit: PiecewiseCubic  # m/s; NaN for no limit, -1 where the road's limit applies
    predecessors: tuple[int, ...]  # ids of the lanes linked at the lower s
    successors: tuple[int, ...]  # ids of the lanes linked at the higher s

    @property
    def side(self) -> int:
        return 1 if self.id > 0 else -1

    @property
    def breakpoints(self) -> FloatArray:
        profiles = self.width_or_border, self.inner_height, self.friction, self.speed_limit
        return np.concatenate([profile.breakpoints for profile in profiles])


@dataclass(frozen=True)
class OpenDriveLaneSection:
    start: float  # m, in s
    end: float  # m, in s
    lane_offset: PiecewiseCubic  # m, t of the border between the left and right lanes
    lanes: dict[int, OpenDriveLane]  # by id, ordered from the center outward on each side

    def compute_lane_spans(self, s: FloatArray) -> FloatArray:
        """Return t (m) of the borders at `s`, [lane, inner/outer, station], with widths >= 0."""
        outer_by_side = dict.fromkeys((1, -1), self.lane_offset(s))
        lane_spans = np.empty((len(self.lanes), 2, len(s)))
        for lane_span, lane in zip(lane_spans, self.lanes.values(), strict=True):
            inner_t = outer_by_side[lane.side]
            extent = lane.width_or_border(s)
            width = lane.side * (extent - inner_t) if lane.is_border_defined else extent
            outer_by_side[lane.side] = inner_t + lane.side * np.maximum(width, 0.0)
            lane_span[0], lane_span[1] = inner_t, outer_by_side[lane.side]
        return lane_spans


def _read_lane(
    lane: Element, start_station: float, end_station: float, is_right_hand: bool
) -> OpenDriveLane:
    def parse_station(record: Element) -> float:
        return start_station + parse_number(record, "sOffset", 0.0)

    def read_height(border: str) -> PiecewiseCubic:
        records = lane.iterfind("height")
        values = [(parse_station(record), parse_number(record, border, 0.0)) for record in records]
        return build_step_profile(values, 0.0).restrict_to_interval(start_station, end_station)

    lane_id = parse_integer(lane, "id")
    lane_type = lane.get("type", "none").lower()
    is_forward = (lane_id < 0) == is_right_hand
    directions = {
        "standard": (is_forward,),
        "reversed": (not is_forward,),
        "both": (is_forward, not is_forward),
    }
    default_directions = directions["both" if lane_type == "bidirectional" else "standard"]
    widths = lane.findall("width")
    frictions = [
        (parse_station(material), parse_nonnegative(material, "friction", 1.0))
        for material in lane.iterfind("material")
    ]
    return OpenDriveLane(
        id=lane_id,
        lane_type=lane_type,
        directions=parse_enum(lane, "direction", directions, default_directions),
        width_or_border=read_cubic_profile(
            widths or lane.findall("border"), "sOffset", start_station
        ).restrict_to_interval(start_station, end_station),
        is_border_defined=not widths and lane.find("border") is not None,
        is_level=parse_boolean(lane, "level"),
        inner_height=read_height("inner"),
        outer_height=read_height("outer"),
        friction=build_step_profile(frictions, 1.0),
        speed_limit=build_step_profile(
            [(parse_station(speed), parse_speed_limit(speed)) for speed in lane.iterfind("speed")],
            -1.0,
        ),
        predecessors=tuple(parse_integer(link, "id") for link in lane.iterfind("link/predecessor")),
        successors=tuple(parse_integer(link, "id") for link in lane.iterfind("link/successor")),
    )


def _defines_side(section: Element, side: str) -> bool:
    return not parse_boolean(section, "singleSide") or section.find(side) is not None


def _read_side(
    section: Element, side: str, end_station: float, is_right_hand: bool
) -> list[OpenDriveLane]:
    if len(elements := section.findall(f"{side}/lane")) > MAX_LANES_PER_SIDE:
        raise build_element_error(
            section, f"has {len(elements)} {side} lanes, over the limit of {MAX_LANES_PER_SIDE}"
        )
    lanes: dict[int, OpenDriveLane] = {}
    for element in elements:
        lane = _read_lane(element, parse_number(section, "s"), end_station, is_right_hand)
        if lane.id == 0 or (lane.id > 0) != (side == "left"):
            raise build_element_error(element, f"cannot have the id {lane.id} on the {side}")
        if lanes.setdefault(lane.id, lane) is not lane:
            raise build_element_error(element, f"has the duplicate id {lane.id}")
    return sorted(lanes.values(), key=lambda lane: abs(lane.id))


def read_sections(road: Element, length: float) -> tuple[OpenDriveLaneSection, ...]:
    """Return the lane sections of `road`, sorted by s and clipped to `length` (m).

    A `singleSide` section inherits the lanes of its undefined side from the previous section, and
    each inherited lane is linked to its original.
    """
    elements = road.findall("lanes/laneSection")
    elements.sort(key=lambda element: parse_number(element, "s"))
    if not elements:
        raise build_element_error(road, "requires <lanes> with a <laneSection>")
    if len(elements) > MAX_SECTIONS:
        raise build_element_error(
            road, f"has {len(elements):,} sections, over the limit of {MAX_SECTIONS:,}"
        )
    is_right_hand = parse_enum(road, "rule", {"RHT": True, "LHT": False}, True)
    bounds = [min(max(parse_number(element, "s"), 0.0), length) for element in elements] + [length]
    section_lanes: list[dict[int, OpenDriveLane]] = [{} for _ in elements]
    for side in ("left", "right"):
        indices = [index for index, element in enumerate(elements) if _defines_side(element, side)]
        for start_index, stop_index in pairwise([*indices, len(elements)]):
            for lane in _read_side(elements[start_index], side, bounds[stop_index], is_right_hand):
                for index in range(start_index, stop_index):
                    section_lanes[index][lane.id] = replace(
                        lane,
                        predecessors=lane.predecessors if index == start_index else (lane.id,),
                        successors=lane.successors if index == stop_index - 1 else (lane.id,),
                    )
    offset = read_cubic_profile(road.iterfind("lanes/laneOffset"), initial_value=0.0)
    return tuple(
        OpenDriveLaneSection(
            start_station,
            end_station,
            offset.restrict_to_interval(start_station, end_station),
            lanes,
        )
        for start_station, end_station, lanes in zip(
            bounds[:-1], bounds[1:], section_lanes, strict=True
        )
    )
