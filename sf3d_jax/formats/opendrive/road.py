"""Parametric OpenDRIVE road and the transform from road to world coordinates."""

from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.attributes import (
    get_required_attribute,
    parse_nonnegative,
    parse_speed_limit,
)
from sf3d_jax.formats.opendrive.camber import Camber, read_camber
from sf3d_jax.formats.opendrive.plan_view import MAX_GEOMETRY_GAP, PlanView, read_plan_view
from sf3d_jax.formats.opendrive.profile import (
    PiecewiseCubic,
    build_step_profile,
    read_cubic_profile,
)
from sf3d_jax.formats.opendrive.sections import OpenDriveLaneSection, read_sections
from sf3d_jax.formats.xml import Element, build_element_error, parse_number

MAX_ROAD_LENGTH = 200_000.0  # m


@dataclass(frozen=True)
class OpenDriveRoad:
    id: str
    length: float  # m; less than the declared length if the geometry is shorter
    plan_view: PlanView
    elevation: PiecewiseCubic  # m
    superelevation: PiecewiseCubic  # rad, positive where the left is higher
    camber: Camber | None
    speed_limit: PiecewiseCubic  # m/s; NaN if there is no limit
    sections: tuple[OpenDriveLaneSection, ...]
    element: Element  # provides the links, and the line number for error messages

    def compute_pose(self, s: FloatArray, t: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return surface points at `s` [station] and `t` [..., station], and the heading.

        `compute_lane_borders` applies per-lane heights and leveling.
        """
        reference_points, heading = self.plan_view(s)
        camber_height = 0.0 if self.camber is None else self.camber(s, t)
        # With lateral and vertical offsets as a complex number, banking is a multiplication.
        offset = (t + 1j * camber_height) * np.exp(1j * self.superelevation(s))
        xy = reference_points + offset.real * 1j * np.exp(1j * heading)
        return np.stack([xy.real, xy.imag, self.elevation(s) + offset.imag], -1), heading

    def compute_lane_borders(self, section: OpenDriveLaneSection, s: FloatArray) -> FloatArray:
        """Return the world lane borders of `section` at `s`, [lane, inner/outer, station, 3]."""
        lane_spans = section.compute_lane_spans(s)
        borders, heading = self.compute_pose(s, lane_spans)
        left_normal = np.stack([-np.sin(heading), np.cos(heading), np.zeros_like(s)], -1)
        side_shifts: dict[int, FloatArray] = {}  # per side, caused by inner level lanes
        for border, lane_span, lane in zip(
            borders, lane_spans, section.lanes.values(), strict=True
        ):
            banked_outer_border = border[1].copy()
            border += side_shifts.get(lane.side, 0.0)
            if lane.is_level:
                border[1] = border[0] + (lane_span[1] - lane_span[0])[:, None] * left_normal
                side_shifts[lane.side] = border[1] - banked_outer_border
            border[0, :, 2] += lane.inner_height(s)
            border[1, :, 2] += lane.outer_height(s)
        return borders

    def collect_breakpoints(self, section: OpenDriveLaneSection) -> FloatArray:
        """Return the unsorted stations in `section` at which a geometry or profile piece starts."""
        profiles = (
            self.plan_view,
            self.elevation,
            self.superelevation,
            self.camber,
            self.speed_limit,
            section.lane_offset,
        )
        stations = np.concatenate(
            [profile.breakpoints for profile in (*profiles, *section.lanes.values()) if profile]
        )
        return stations[(stations > section.start) & (stations < section.end)]


def read_road(road: Element) -> OpenDriveRoad:
    if (length := parse_nonnegative(road, "length")) > MAX_ROAD_LENGTH:
        limit_km = MAX_ROAD_LENGTH / 1e3
        raise build_element_error(
            road, f"is {length / 1e3:g} km long, over the limit of {limit_km:g} km"
        )
    plan_view = read_plan_view(road)
    if length > plan_view.end + MAX_GEOMETRY_GAP:
        length = max(plan_view.end, 0.0)
    speed_limits = [
        (parse_number(road_type, "s", 0.0), parse_speed_limit(road_type.find("speed")))
        for road_type in road.iterfind("type")
    ]
    return OpenDriveRoad(
        id=get_required_attribute(road, "id"),
        length=length,
        plan_view=plan_view,
        elevation=read_cubic_profile(road.iterfind("elevationProfile/elevation")),
        superelevation=read_cubic_profile(
            road.iterfind("lateralProfile/superelevation"), initial_value=0.0
        ),
        camber=read_camber(road),
        speed_limit=build_step_profile(speed_limits, np.nan),
        sections=read_sections(road, length),
        element=road,
    )
