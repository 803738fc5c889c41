"""The two-lane road whose right lane closes, planned on the host in float64.

A position on it is a station (m along the centerline) and an offset (m left of it). On the default
straight road these equal x and y.
"""

import math
from itertools import pairwise
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from pydantic import Field, model_validator

from sf3d_jax.core.config.base import Angle, Settings, Station
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.road.grid import Grid
from sf3d_jax.sim.road.path import PathTable
from sf3d_jax.sim.road.roadway import Roadway
from sf3d_jax.sim.road.routes import RouteMerge, RoutePlan, Routes, compute_lane_change_blend

OPEN_LANE, CLOSING_LANE = 0, 1  # route indices
LANE_NAMES = ("open", "closing")
MIN_CLOSURE_CLEARANCE = 1.2  # m
MAX_CURVATURE = 0.0139  # 1/m
TERRAIN_MARGIN = 30.0  # m of terrain beside the pavement
# Routes are planned this far before the first feature and after the last, then extrapolated.
PLANNING_MARGIN = 150.0  # m
POINT_SPACING = 0.25  # m
GRID_SPACING = 1.0  # m


class Curve(Settings):
    """A circular curve of at most a quarter turn between two stations."""

    radius: Station
    """Radius in m, with a magnitude of at least 72. A positive radius turns left."""
    start: Station = 0.0
    """Station at which the curve starts, in m."""
    end: Station = 200.0
    """Station at which the curve ends, in m."""

    @model_validator(mode="after")
    def _validate_geometry(self) -> Self:
        if abs(self.radius) < 1 / MAX_CURVATURE:
            raise ValueError(
                f"radius must be at least {1 / MAX_CURVATURE:.0f} m, left (+) or right (-)"
            )
        max_end = self.start + abs(self.radius) * math.pi / 2
        if not self.start < self.end <= max_end:
            raise ValueError(
                f"end ({self.end:g}) must be greater than start ({self.start:g}) "
                f"and at most {math.floor(max_end)} (a quarter turn)"
            )
        return self


class Road(Settings):
    """The unbounded road of the lane closure. A station is a distance along its centerline."""

    lane_width: float = Field(3.6, gt=0, le=10)
    """Width of each of the two lanes, in m."""
    treatment_start: Station = 40.0
    """Start station of the treatment zone, where a condition's `mu` and `grade` apply, in m."""
    merge_start: Station = 50.0
    """Station at which the closing lane's route starts to merge, in m."""
    merge_end: Station = 110.0
    """Station at which that route has fully merged into the open lane, in m."""
    closure: Station = 150.0
    """Station from which the right lane is closed, in m."""
    finish: Station = 170.0
    """Station of the finish line, in m."""
    treatment_end: Station = 180.0
    """End station of the treatment zone, in m."""
    transition: float = Field(20.0, ge=2)
    """Length over which a grade ramps up at the start of the zone and down at its end, in m."""
    curve: Curve | None = None
    """A circular curve. The default is a straight road."""
    origin: tuple[Station, Station] = (0.0, 0.0)
    """World x and y of station 0, before `curve` is applied, in m."""
    heading: Angle = 0.0
    """World heading of the road before any curve, in rad."""

    @model_validator(mode="after")
    def _validate_station_order(self) -> Self:
        for keys in (("merge_start", "merge_end", "finish"), ("treatment_start", "treatment_end")):
            for key, next_key in pairwise(keys):
                station, next_station = getattr(self, key), getattr(self, next_key)
                if station >= next_station:
                    raise ValueError(
                        f"{key} ({station:g}) must be less than {next_key} ({next_station:g})"
                    )
        if not 2 * self.transition <= self.treatment_end - self.treatment_start <= 2000:
            raise ValueError(
                "treatment_end - treatment_start must be between 2 * transition and 2,000 m, "
                f"got {self.treatment_end - self.treatment_start:g} "
                f"with transition={self.transition:g}"
            )
        return self

    @property
    def station_range(self) -> tuple[float, float]:
        """The stations (m) between which routes are planned. Progress is 0 at the first."""
        curve_range = (self.curve.start, self.curve.end) if self.curve else ()
        treatment_zone = (self.treatment_start, self.treatment_end)
        features = (0, *treatment_zone, self.merge_start, self.closure, self.finish, *curve_range)
        return min(features) - PLANNING_MARGIN, max(features) + PLANNING_MARGIN

    @property
    def gate_stations(self) -> list[float]:
        """The stations at which speed is measured: every 20 m from 0 to 200 by default."""
        start_station, end_station = self.treatment_start, self.treatment_end
        return [
            start_station - 40,
            start_station - 20,
            *np.linspace(start_station, end_station, 8).tolist(),
            end_station + 20,
        ]

    def compute_pose(
        self, station: FloatArray | float, offset: FloatArray | float
    ) -> tuple[FloatArray, FloatArray]:
        """Convert road coordinates to world coordinates.

        Args:
            station: Distance along the centerline in m, `[...]`.
            offset: Distance left of the centerline in m, broadcastable to `station`.

        Returns:
            The world points in m, `[..., 2]`, and the road heading at each in rad, `[...]`.
        """
        point = np.asarray(station + 1j * offset)
        turn_angle = np.zeros_like(station, float)
        if self.curve:
            radius, start_station = self.curve.radius, self.curve.start
            curve_station = np.clip(station, start_station, self.curve.end)
            turn_angle = (curve_station - start_station) / radius
            radial_vector = point - curve_station - 1j * radius
            point = start_station + 1j * radius + radial_vector * np.exp(1j * turn_angle)
        point = complex(*self.origin) + point * np.exp(1j * self.heading)
        return np.stack([point.real, point.imag], axis=-1), turn_angle + self.heading

    def plan_route(self, lane: int) -> RoutePlan:
        """Plan the route of one lane. The closing lane's route merges into the open lane.

        Args:
            lane: 0 for the open lane, or 1 for the closing lane.

        Returns:
            The route's points and roadway bounds over `station_range`.
        """
        station = self._sample_stations()
        blend = (
            compute_lane_change_blend(station, self.merge_start, self.merge_end)
            if lane == CLOSING_LANE
            else 1.0
        )
        offset = (blend - 0.5) * self.lane_width + np.zeros_like(station)
        right_bound: Any = np.where(station < self.closure, -self.lane_width, 0.0)
        left_bound = right_bound * 0 + self.lane_width
        roadway = Roadway(
            right_bound, left_bound, right_bound, left_bound, lane_divider=right_bound * 0
        )
        return RoutePlan(
            LANE_NAMES[lane], station, offset, self.compute_pose(station, offset)[0], roadway
        )

    def build_routes(self, vehicle_width: float) -> Routes:
        """Plan and validate the routes of both lanes.

        Args:
            vehicle_width: Width of the widest vehicle, in m.

        Returns:
            The routes of the open lane and the closing lane, in that order.

        Raises:
            InputError: If a route leaves the pavement, exceeds the maximum curvature, or passes
                too close to the closure.
        """
        plans = [self.plan_route(OPEN_LANE), self.plan_route(CLOSING_LANE)]
        for plan in plans:
            plan.check_geometry(self.lane_width - vehicle_width / 2, MAX_CURVATURE)
            clearance = np.hypot(
                np.maximum(self.closure - plan.station, 0), np.maximum(plan.lateral_offset, 0)
            )
            plan.require_condition(
                clearance >= MIN_CLOSURE_CLEARANCE,
                f"is within {MIN_CLOSURE_CLEARANCE} m of the closure",
            )
        return Routes.from_plans(
            plans, [RouteMerge((OPEN_LANE, CLOSING_LANE), self.merge_end)], vehicle_width
        )

    def build_centerline(self) -> PathTable:
        """Build the centerline of the road.

        Returns:
            A table with one path, whose progress is the station minus `station_range[0]`.
        """
        return PathTable.from_polylines([self.compute_pose(self._sample_stations(), 0.0)[0]])

    def build_unit_grade_grid(self) -> Grid:
        """Build the height grid of a grade of 1 over the treatment zone, which conditions scale.

        Returns:
            A grid of heights in m, aligned with the road at `treatment_start`. For a straight
            road it has one column.
        """
        origin, heading = self.compute_pose(self.treatment_start, 0.0)
        axis = np.exp(1j * heading)
        if self.curve is None:
            corner = 0j
            row_count = math.ceil((self.treatment_end - self.treatment_start) / GRID_SPACING) + 2
            station = self.treatment_start + np.arange(row_count)[:, None] * GRID_SPACING
        else:
            # Heights are constant outside the grid, which is exact wherever the road is level.
            margin = TERRAIN_MARGIN + self.lane_width
            zone_stations = np.arange(
                self.treatment_start - 2 * margin, self.treatment_end + 2 * margin
            )
            centerline = (self.compute_pose(zone_stations, 0.0)[0] - origin) @ [1, 1j] / axis
            x, y = (
                np.arange(np.floor(values.min() - margin), values.max() + margin, GRID_SPACING)
                for values in (centerline.real, centerline.imag)
            )
            corner = complex(x[0], y[0])
            nodes = origin @ [1, 1j] + (x[:, None] + 1j * y) * axis
            station = self._compute_station(nodes, self.curve)
        grid_origin = origin @ [1, 1j] + corner * axis
        return Grid(
            jnp.asarray(self._compute_unit_grade_height(station)),
            Vec2(jnp.asarray(grid_origin.real), jnp.asarray(grid_origin.imag)),
            Vec2(jnp.asarray(axis.real), jnp.asarray(axis.imag)),
            GRID_SPACING,
        )

    def _sample_stations(self) -> FloatArray:
        start_station, end_station = self.station_range
        return np.linspace(
            start_station, end_station, math.ceil((end_station - start_station) / POINT_SPACING) + 1
        )

    def _compute_station(self, world_points: np.ndarray, curve: Curve) -> FloatArray:
        """Invert `compute_pose`: return the station of each of `world_points` (complex x + iy)."""
        point = (world_points - complex(*self.origin)) * np.exp(-1j * self.heading)
        radial_vector = point - curve.start - 1j * curve.radius
        arc_angle = (curve.end - curve.start) / curve.radius
        angle = (
            np.angle(radial_vector * 1j / curve.radius * np.exp(-0.5j * arc_angle)) + arc_angle / 2
        )
        station = np.clip(curve.start + angle * curve.radius, curve.start, curve.end)
        return station + (radial_vector * np.exp(-1j * (station - curve.start) / curve.radius)).real

    def _compute_unit_grade_height(self, station: FloatArray) -> FloatArray:
        """Integrate a slope that ramps from 0 to 1 and back by the smoothstep `3t² - 2t³`."""

        def integrate_ramp(start_station: float) -> FloatArray:
            t = (station - start_station) / self.transition
            clipped_t = np.clip(t, 0.0, 1.0)
            return self.transition * (clipped_t**3 - clipped_t**4 / 2 + np.maximum(t - 1, 0.0))

        ramp_down_start = self.treatment_end - self.transition
        return integrate_ramp(self.treatment_start) - integrate_ramp(ramp_down_start)
