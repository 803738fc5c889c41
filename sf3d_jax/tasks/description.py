"""Task metadata and road geometry for reports and replays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.source import Lane
from sf3d_jax.sim.road.routes import Routes
from sf3d_jax.tasks.lane_closure.road import Road

if TYPE_CHECKING:
    from sf3d_jax.tasks.maps.spawning import ActorSpec

DEFAULT_LANE_WIDTH = 3.6  # m, width of the lane drawn along a route
ROUTE_EXTENSION_LENGTH = 2000.0  # m, straight extension of that lane past the end of the route


@dataclass(frozen=True)
class TaskDescription:
    """The task-specific parts of a report."""

    title: str
    start_lanes: Sequence[str] = ()  # the values of the `start_lane` column
    measure_names: Sequence[str] = ()  # the measures that only this task reports
    gates: Sequence[float] = ()  # m along the road, for each entry of `gate_speeds`
    treatment_range: tuple[float, float] = (0.0, 0.0)  # m along the road, where conditions apply


@dataclass(frozen=True)
class MapGeometry:
    """The road of one world, in the coordinates of its scene."""

    lanes: tuple[Lane, ...] = ()
    name: str = ""  # map name, empty without a map
    origin: Any = (0.0, 0.0, 0.0)  # m, scene origin in the map file's coordinates
    edges: Sequence[FloatArray] = ()  # road edge polylines, in m
    actors: Sequence[ActorSpec] = ()  # actors of an imported map, with their routes and goals
    closure_road: Road | None = None  # drawn instead of `lanes`


def build_route_lanes(routes: Routes, width: float = DEFAULT_LANE_WIDTH) -> tuple[Lane, ...]:
    """Return one flat lane of `width` (m) along each of `routes`."""
    samples = jax.device_get(routes.paths.samples)
    lanes = []
    position, tangent = (vector.x + 1j * vector.y for vector in (samples.position, samples.tangent))
    for index, (centerline, direction) in enumerate(zip(position, tangent, strict=True)):
        centerline = np.append(centerline, centerline[-1] + ROUTE_EXTENSION_LENGTH * direction[-1])
        direction = np.append(direction, direction[-1])
        ones = np.ones(len(centerline))
        borders = (centerline + side * width / 2 * direction for side in (1j, -1j))
        left_border, right_border = (
            np.stack([border.real, border.imag, 0 * ones], axis=1) for border in borders
        )
        lanes.append(Lane(f"route {index}", left_border, right_border, ones, ones * np.nan))
    return tuple(lanes)
