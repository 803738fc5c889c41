"""A bank of random two-lane roads, generated once on the host.

Each road has three routes: one in the target lane, one in the other lane, and one that changes
from the other lane to the target lane. Roads are straight before station 0, where vehicles start.
"""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.grid import Grid
from sf3d_jax.sim.road.path import PathTable
from sf3d_jax.sim.road.routes import RouteMerge, RoutePlan, Routes, compute_lane_change_blend

TARGET_LANE_ROUTE, OTHER_LANE_ROUTE, LANE_CHANGE_ROUTE = 0, 1, 2  # route indices within a road
ROUTES_PER_ROAD = 3
STRAIGHT_ROAD, CURVED_ROAD, MERGING_ROAD = 0, 1, 2  # a merging road is straight or curved
ROAD_COUNTS_BY_KIND = (16, 32, 96)

LEAD_IN_LENGTH = 20.0  # m before station 0
ROAD_LENGTH = 450.0  # m after station 0
POINT_SPACING = 0.5  # m
LANE_WIDTH_RANGE = (3.2, 4.0)  # m
PEAK_CURVATURE_RANGE = (0.001, 0.008)  # 1/m
CURVE_WAVELENGTH_RANGE = (250.0, 600.0)  # m
LANE_CHANGE_START_RANGE = (5.0, 120.0)  # m, station
LANE_CHANGE_LENGTH_RANGES = ((40.0, 52.0), (68.0, 100.0))  # m; excludes the benchmark's 60 m
HILL_WAVELENGTH_RANGE = (120.0, 500.0)  # m
MAX_ROAD_START_X = 1500.0  # m; roads start at a random x, so that their height profiles differ


class RoadBank(struct.PyTreeNode):
    """Roads shared by all worlds. Route progress is initially station + `LEAD_IN_LENGTH`."""

    routes: Routes  # road r has routes 3 r to 3 r + 2
    centerlines: PathTable
    lane_width: Array  # [road] m
    target_side: Array  # [road] 1 if the target lane is the left one, else -1
    lane_change_start: Array  # [road] station
    lane_change_end: Array  # [road] station
    height_grid: Grid  # normalized to a maximum grade of 1

    @staticmethod
    def from_seed(seed: int) -> RoadBank:
        rng = np.random.default_rng(seed)
        road_kinds = np.repeat([STRAIGHT_ROAD, CURVED_ROAD, MERGING_ROAD], ROAD_COUNTS_BY_KIND)
        station = np.arange(-LEAD_IN_LENGTH, ROAD_LENGTH, POINT_SPACING)
        lane_width = rng.uniform(*LANE_WIDTH_RANGE, len(road_kinds))
        target_side = rng.choice([-1.0, 1.0], len(road_kinds))
        start_station = rng.uniform(*LANE_CHANGE_START_RANGE, len(road_kinds))
        end_station = start_station + rng.uniform(
            *rng.choice(LANE_CHANGE_LENGTH_RANGES, len(road_kinds)).T
        )

        centerlines, plans, merges = [], [], []
        for road_index, road_kind in enumerate(road_kinds):
            is_curved = road_kind == CURVED_ROAD or (
                road_kind == MERGING_ROAD and rng.random() < 0.5
            )
            tangent = np.exp(1j * _sample_headings(station, rng) * is_curved)
            centerline = rng.uniform(0, MAX_ROAD_START_X) + np.cumsum(tangent) * POINT_SPACING
            centerlines.append(_convert_to_xy(centerline))
            for blend in (
                1.0,
                0.0,
                compute_lane_change_blend(
                    station, start_station[road_index], end_station[road_index]
                ),
            ):
                offset = (blend - 0.5) * lane_width[road_index] * target_side[
                    road_index
                ] + np.zeros_like(station)
                points = _convert_to_xy(centerline + 1j * tangent * offset)
                plans.append(RoutePlan(str(road_index), station, offset, points))
            if road_kind == MERGING_ROAD:
                first_route_index = ROUTES_PER_ROAD * road_index
                route_indices = (
                    first_route_index + TARGET_LANE_ROUTE,
                    first_route_index + LANE_CHANGE_ROUTE,
                )
                merges.append(RouteMerge(route_indices, end_station[road_index]))
        routes = Routes.from_plans(plans, merges, float(Vehicle.width))
        return RoadBank(
            routes=routes,
            centerlines=PathTable.from_polylines(centerlines),
            lane_width=jnp.asarray(lane_width),
            target_side=jnp.asarray(target_side),
            lane_change_start=jnp.asarray(start_station),
            lane_change_end=jnp.asarray(end_station),
            height_grid=_sample_height_grid(rng),
        )


def sample_road_index(road_kind: Array, uniform_sample: Array) -> Array:
    """Map `uniform_sample` in [0, 1) to the index of a road of type `road_kind`."""
    road_counts = jnp.asarray(ROAD_COUNTS_BY_KIND)
    return (jnp.cumsum(road_counts) - road_counts)[road_kind] + (
        uniform_sample * road_counts[road_kind]
    ).astype(int)


def _sample_headings(station: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Sample headings (rad) with a sinusoidal curvature that fades in after station 0."""
    phase = 2 * np.pi * (station / rng.uniform(*CURVE_WAVELENGTH_RANGE) + rng.random())
    curvature = (
        rng.uniform(*PEAK_CURVATURE_RANGE)
        * np.sin(phase)
        * compute_lane_change_blend(station, 0.0, 40.0)
    )
    return np.cumsum(curvature) * POINT_SPACING


def _sample_height_grid(rng: np.random.Generator) -> Grid:
    """Sample a height profile along x: a sum of three sinusoids, constant in y."""
    spacing = 2.0
    min_x = -1000.0
    x = np.arange(min_x, MAX_ROAD_START_X + 2000, spacing)[:, None]
    wavelength = rng.uniform(*HILL_WAVELENGTH_RANGE, 3)
    height = (wavelength * np.sin(2 * np.pi * (x / wavelength + rng.random(3)))).sum(axis=1)
    height /= np.abs(np.diff(height)).max() / spacing
    origin = Vec2(jnp.asarray(min_x), jnp.asarray(0.0))
    return Grid(jnp.asarray(height[:, None]), origin, Vec2.from_angle(0.0), spacing)


def _convert_to_xy(complex_points: np.ndarray) -> FloatArray:
    return np.stack([complex_points.real, complex_points.imag], axis=-1)
