"""Road layouts of scenario templates. Roads run along x; route 0 is the ego lane, at y = 0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Lane
from sf3d_jax.sim.road.path import compute_arc_lengths
from sf3d_jax.sim.road.roadway import Roadway
from sf3d_jax.sim.road.routes import RoutePlan, Routes

LANE_WIDTH = 3.5  # m
ROAD_X_RANGE = (-100.0, 1000.0)  # m, drawn and exported; the simulated road is infinite
CROSSING_ARM_LENGTH = 150.0  # m of crossing road on each side of the junction
PLANNED_ROUTE_LENGTH = 400.0  # m along x, beyond which routes are extrapolated linearly


@dataclass(frozen=True)
class Layout:
    """A straight road along x with 3.5 m lanes. Route 0 is the center of the ego lane, at y = 0.

    Attributes:
        right: Number of same-direction lanes to the right of the ego lane.
        left: Number of same-direction lanes to the left of the ego lane.
        oncoming: Number of oncoming lanes, to the left of all same-direction lanes.
        offset_routes: Routes 1, 2, ..., each as a function from x (m) to the lateral offset from
            route 0 (m, positive to the left).
        polyline_routes: The routes that follow `offset_routes`, each as a `[point, 2]` polyline
            (m) along the right lane of a two-way road.
    """

    right: int = 0
    left: int = 0
    oncoming: int = 0
    offset_routes: Sequence[Callable[[FloatArray], FloatArray]] = ()
    polyline_routes: Sequence[FloatArray] = ()

    @cached_property
    def routes(self) -> Routes:
        """The route table: route 0, then `offset_routes`, then `polyline_routes`."""
        x = np.arange(0.0, PLANNED_ROUTE_LENGTH, 0.25)
        right_edge = -(self.right + 0.5) * LANE_WIDTH
        carriageway_left_edge = (self.left + 0.5) * LANE_WIDTH
        left_edge = carriageway_left_edge + self.oncoming * LANE_WIDTH
        divider_offset = LANE_WIDTH / 2 if self.left + self.oncoming else -LANE_WIDTH / 2
        roadway = Roadway(right_edge, left_edge, right_edge, carriageway_left_edge, divider_offset)  # type: ignore[arg-type]
        offsets = [0 * x, *(compute_offset(x) for compute_offset in self.offset_routes)]
        plans = [RoutePlan("", x, y, np.stack([x, y], 1), roadway) for y in offsets]
        two_way_roadway = Roadway(*(LANE_WIDTH * np.array([-0.5, 1.5, -0.5, 0.5, 0.5])))
        for points in self.polyline_routes:
            arc_lengths = compute_arc_lengths(points)
            plans.append(RoutePlan("", arc_lengths, np.zeros(len(points)), points, two_way_roadway))
        with jax.ensure_compile_time_eval():
            return Routes.from_plans(plans, (), 0.0)

    def build_lanes(
        self, route_index: int = 0, junction_x: float | None = None, junction_angle: float = 0.0
    ) -> tuple[Lane, ...]:
        """Build the lane geometry for rendering and export.

        Args:
            route_index: The ego's route. A polyline route gets an additional lane along it.
            junction_x: The x (m) at which a two-way road crosses y = 0, or None for no junction.
            junction_angle: Heading of the crossing road (rad from the x axis).

        Returns:
            The lanes of the main road, followed by any additional lanes.
        """
        # (lateral offset in m, is_oncoming)
        main_specs = [(index * LANE_WIDTH, False) for index in range(-self.right, self.left + 1)]
        main_specs += [((self.left + 1 + i) * LANE_WIDTH, True) for i in range(self.oncoming)]
        lanes = [
            _build_straight_lane(f"main{index}", 0.0, 0.0, ROAD_X_RANGE, *spec)
            for index, spec in enumerate(main_specs)
        ]
        if junction_x is not None:
            extent = (-CROSSING_ARM_LENGTH, CROSSING_ARM_LENGTH)
            lanes += [
                _build_straight_lane(f"crossing{index}", junction_x, junction_angle, extent, *spec)
                for index, spec in enumerate(((-LANE_WIDTH / 2, False), (LANE_WIDTH / 2, True)))
            ]
        if route_index > len(self.offset_routes):
            points = self.polyline_routes[route_index - len(self.offset_routes) - 1]
            center_points = points @ np.array([1, 1j])
            left_offset = 1j * np.exp(1j * np.angle(np.gradient(center_points))) * LANE_WIDTH / 2
            lanes.append(
                _build_lane("way", center_points + left_offset, center_points - left_offset)
            )
        return tuple(lanes)


def _build_straight_lane(
    name: str, x: float, angle: float, extent: tuple[float, float], offset: float, is_oncoming: bool
) -> Lane:
    """Build a lane `offset` m to the left of the line through `(x, 0)` with heading `angle`."""
    sign = -1 if is_oncoming else 1

    def compute_border(side: int) -> np.ndarray:
        local_points = np.array(extent[::sign]) + 1j * (offset + side * LANE_WIDTH / 2)
        return x + local_points * np.exp(1j * angle)

    return _build_lane(name, compute_border(sign), compute_border(-sign))


def _build_lane(name: str, left_border: np.ndarray, right_border: np.ndarray) -> Lane:
    """Build a level lane from `left_border` and `right_border`, whose points are `x + iy`."""
    left_border, right_border = (
        np.stack([side.real, side.imag, 0 * side.real], 1) for side in (left_border, right_border)
    )
    return Lane(
        name,
        left_border,
        right_border,
        np.ones(len(left_border)),
        np.full(len(left_border), np.nan),
    )
