"""Format-independent scene representation: lanes, road edges and tracks in file coordinates.

Arrays are NumPy float64, in meters, seconds and radians, with z up and headings counterclockwise
from x. `sf3d_jax.tasks.maps` converts a `Source` to a `Scene` and a `Condition`.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sf3d_jax.core.types import FloatArray

KMH_TO_MPS = 1 / 3.6
MPH_TO_MPS = 0.44704

LaneUse = Literal["driving", "paved", "other"]
TrackMotion = Literal["recorded", "standing", "planned"]
TrackKind = Literal["vehicle", "pedestrian", "cyclist", "other"]


@dataclass(frozen=True)
class Lane:
    """A lane as two or more linearly interpolated cross-sections, in the direction of travel.

    Attributes:
        name: Identifier in the input file. Segments of the same lane may share a name.
        left: `[section, 3]` m, the left border when facing in the direction of travel.
        right: `[section, 3]` m, the right border.
        friction: `[section]` friction coefficient up to the next section; 1 if unspecified.
        speed_limit: `[section]` m/s; NaN if unspecified.
        successors: Indices in `Source.lanes` of the lanes that start at the end of this lane.
        use: Routes follow `"driving"` lanes. `"paved"` lanes, such as shoulders and parking
            strips, also belong to the drivable area. `"other"` lanes, such as sidewalks and
            medians, provide only elevation.
    """

    name: str
    left: FloatArray
    right: FloatArray
    friction: FloatArray
    speed_limit: FloatArray
    successors: tuple[int, ...] = ()
    use: LaneUse = "driving"

    @property
    def centerline(self) -> FloatArray:
        """The midpoints `[section, 3]` (m) of the left and right borders."""
        return (self.left + self.right) / 2


@dataclass(frozen=True)
class Track:
    """The states of a road user or obstacle at one or more time steps.

    Attributes:
        name: Identifier in the input file.
        kind: `"vehicle"`, `"pedestrian"`, `"cyclist"` or `"other"`.
        length: Bounding box length in m.
        width: Bounding box width in m.
        height: Bounding box height in m; NaN if unspecified.
        time: `[step]` s since the scene start, strictly increasing. Unobserved steps are omitted.
        position: `[step, 3]` m, the footprint center at ground level; z is NaN if unknown.
        heading: `[step]` rad, counterclockwise from x.
        speed: `[step]` m/s along the heading.
        motion: With `"recorded"`, the steps define the trajectory, and the actor is absent outside
            the range of `time`. With `"standing"`, the actor is stationary at the pose of the only
            step. With `"planned"`, the only step is the initial state for a controller.
        goal: `[2]` m, the goal position, if any.
        ego: Whether this is an ego vehicle.
        via: `[point, 2]` m, the intermediate waypoints of a planned track, if any.
    """

    name: str
    kind: TrackKind
    length: float
    width: float
    height: float
    time: FloatArray
    position: FloatArray
    heading: FloatArray
    speed: FloatArray
    motion: TrackMotion = "recorded"
    goal: FloatArray | None = None
    ego: bool = False
    via: FloatArray | None = None


@dataclass(frozen=True)
class Source:
    """One imported scene: a map and its tracks, in the coordinates of the input file.

    Arrays are NumPy float64 in SI units, with z up. A map without elevation data has z = 0.

    Attributes:
        name: Scene name, usually the file stem or the scenario ID.
        format: Input format and version, such as `"OpenDRIVE 1.6"`.
        lanes: The lanes of the map.
        tracks: The road users and obstacles. Ego tracks must come first.
        edges: Road edge polylines, each `[point, 3]` m. If present, they bound the drivable area
            instead of the lanes, whose widths are then estimates.
        ignored: Descriptions of file content that was not imported, such as `"12 signals"`.
    """

    name: str
    format: str
    lanes: tuple[Lane, ...]
    tracks: tuple[Track, ...] = ()
    edges: tuple[FloatArray, ...] = ()
    ignored: tuple[str, ...] = ()

    @property
    def points(self) -> FloatArray:
        """The lane border points `[point, 3]` (m), or edge and track points if `lanes` is empty."""
        polylines = [border for lane in self.lanes for border in (lane.left, lane.right)]
        polylines = polylines or [*self.edges, *(track.position for track in self.tracks)]
        return np.nan_to_num(np.concatenate([np.zeros((0, 3)), *polylines]))
