"""Construction of the scenes, conditions and task of the lane closure."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sf3d_jax.core.arrays import Number, fold_in, seeds_to_keys
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.metrics.task import is_world_terminating
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.patches import FrictionPatch, rectangle, stack_patches
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.lane_closure.road import CLOSING_LANE, OPEN_LANE, Road
from sf3d_jax.tasks.lane_closure.task import LaneClosureTask
from sf3d_jax.tasks.lane_closure.traffic import Traffic, sample_actors

ScoringProtocol = Literal["independent", "paper"]
MAX_SAGITTA = 0.05  # m, maximum distance between a rectangle's side and a curved lane's edge
PATCH_OVERLAP = 1.0  # m, overlap of adjacent rectangles, which closes the gaps on a curve


class LaneClosure:
    """Builder of the scenes, conditions and task of the lane closure.

    The constructor plans the routes on the host. The methods work under `jit`, `vmap` and `grad`.

    Args:
        road: The road geometry.
        traffic: The vehicle count and the ranges of the initial state.
        vehicle: The vehicle parameters. Each field is a scalar or `[vehicle]`.

    Raises:
        InputError: If `vehicle` is invalid, the queues do not fit on the road, or a route is
            not drivable.
    """

    def __init__(
        self, road: Road = Road(), traffic: Traffic = Traffic(), vehicle: Vehicle = Vehicle()
    ) -> None:
        vehicle = jax.tree.map(
            _to_leaf, vehicle, is_leaf=lambda node: isinstance(node, list | tuple)
        )
        check_vehicle(vehicle, traffic.vehicles)
        if traffic.first[1] > road.merge_start:
            raise InputError(
                f"traffic.first: must be before road.merge_start ({road.merge_start:g} m)"
            )
        rearmost_station = traffic.compute_rearmost_station(float(np.max(vehicle.length)))
        if rearmost_station < -20_000:
            raise InputError(
                "traffic: the queues extend behind station -20,000 m, "
                f"to {rearmost_station:,.0f} m; reduce gap"
            )
        self.road, self.traffic, self.vehicle = road, traffic, vehicle
        self.routes = self.road.build_routes(float(np.max(vehicle.width)))
        self._unit_grade_grid = self.road.build_unit_grade_grid()
        self._centerline = self.road.build_centerline()
        # Progress is exact at the front of the queues, which matters only on a curve.
        front_station = max(traffic.first[1], road.station_range[0])
        plans = [self.road.plan_route(lane) for lane in (OPEN_LANE, CLOSING_LANE)]
        self._progress_offsets = np.array(
            [plan.station_to_arc_length(front_station) - front_station for plan in plans]
        )

    def scene(self, seeds: ArrayLike) -> Scene:
        """Sample the scene of each seed.

        Args:
            seeds: Integer seeds, `[*batch]`.

        Returns:
            A scene whose actor fields are `[vehicle, *batch]`.
        """
        seeds = jnp.asarray(seeds)
        key = seeds_to_keys(seeds)
        vehicle = self.vehicle.broadcast_to_batch(seeds)
        length = jnp.broadcast_to(vehicle.length, (self.traffic.vehicles, *seeds.shape))
        progress_offsets = jnp.asarray(self._progress_offsets)
        actors = sample_actors(self.traffic, self.routes, progress_offsets, length, key)
        return Scene(self.routes, actors, vehicle, fold_in(key, 1))

    def condition(
        self, mu: Number = 1.0, grade: Number = 0.0, patches: Sequence[FrictionPatch] = ()
    ) -> Condition:
        """Build a road condition. The defaults give the reference condition.

        Args:
            mu: Friction multiplier of the closing lane in the treatment zone, scalar or `[*batch]`.
            grade: Rise per meter in the treatment zone, scalar or `[*batch]`.
            patches: Additional friction patches, which override `mu` where they overlap.

        Returns:
            The road condition.
        """
        road = self.road
        lane_patches = self.build_strip_patches(
            road.treatment_start, road.treatment_end, -road.lane_width, 0.0, mu
        )
        return Condition.plane().replace(
            heights=self._unit_grade_grid,
            height_scale=grade,
            patches=stack_patches([*lane_patches, *patches]),
        )

    def build_strip_patches(
        self, start: float, end: float, right: float, left: float, mu: Number
    ) -> list[FrictionPatch]:
        """Build friction patches that cover a strip of the road, following any curve.

        Args:
            start: First station of the strip, in m.
            end: Last station of the strip, in m.
            right: Lateral offset of its right edge, in m left of the centerline.
            left: Lateral offset of its left edge, in m left of the centerline.
            mu: Friction multiplier, scalar or `[*batch]`.

        Returns:
            One rectangle on a straight road, or several overlapping ones on a curve.
        """
        boundaries = [start, end]
        curve = self.road.curve
        if curve and max(start, curve.start) < min(end, curve.end):
            overlap_start, overlap_end = max(start, curve.start), min(end, curve.end)
            max_chord_length = math.sqrt(8 * abs(curve.radius) * MAX_SAGITTA)
            segment_count = math.ceil((overlap_end - overlap_start) / max_chord_length)
            boundaries = sorted(
                {start, end, *np.linspace(overlap_start, overlap_end, segment_count + 1).tolist()}
            )
        patches = []
        for segment_start, segment_end in pairwise(boundaries):
            station_range = np.array([max(segment_start - PATCH_OVERLAP, start), segment_end])
            (x0, y0), (x1, y1) = self.road.compute_pose(station_range, (right + left) / 2)[0]
            center = Vec2(jnp.asarray((x0 + x1) / 2), jnp.asarray((y0 + y1) / 2))
            length, heading = math.hypot(x1 - x0, y1 - y0), math.atan2(y1 - y0, x1 - x0)
            patches.append(rectangle(center, length, left - right, mu, heading))
        return patches

    def task(self, protocol: ScoringProtocol = "independent") -> LaneClosureTask:
        """Build the success and failure criteria.

        Args:
            protocol: With `independent`, a failure ends only that vehicle's scoring. With `paper`,
                a rollover or leaving the terrain ends the scoring of the entire world.

        Returns:
            The task to pass to a rollout.
        """
        road = self.road
        stations = (road.merge_end, road.closure, road.finish)
        merge_end, closure, finish = (station - road.station_range[0] for station in stations)
        ends_world = is_world_terminating(protocol)
        task = LaneClosureTask(
            self._centerline, road.lane_width, merge_end, closure, finish, ends_world
        )
        return task.replace(gates=np.array(road.gate_stations) - road.station_range[0])


def _to_leaf(value: ArrayLike) -> float | np.ndarray:
    return np.asarray(value, float) if np.ndim(value) else float(np.asarray(value))
