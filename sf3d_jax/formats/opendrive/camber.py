"""Height of the road surface above the banked plane, from <shape> and <crossfall>."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.opendrive.attributes import parse_enum
from sf3d_jax.formats.opendrive.profile import STATION_TOLERANCE, PiecewiseCubic, read_cubic_profile
from sf3d_jax.formats.xml import Element, parse_number

_SIDES = {"left": (1,), "right": (-1,), "both": (1, -1)}


@dataclass(frozen=True)
class Camber:
    stations: FloatArray  # [shape] m, ascending
    shapes: tuple[PiecewiseCubic, ...]  # m over t, linearly interpolated between stations
    left_crossfall: PiecewiseCubic  # rad over s, positive where height decreases with |t|
    right_crossfall: PiecewiseCubic  # rad over s, with the same sign convention

    def __call__(self, s: FloatArray, t: FloatArray) -> FloatArray:
        """Return the height (m) along the plane normal at `s` [station], `t` [..., station]."""
        height = -np.abs(t) * np.tan(
            np.where(t > 0, self.left_crossfall(s), self.right_crossfall(s))
        )
        if not self.shapes:
            return height
        fractional_index = np.interp(s, self.stations, np.arange(len(self.shapes)))
        has_shape = s >= self.stations[0] - STATION_TOLERANCE
        for index in np.union1d(np.floor(fractional_index), np.ceil(fractional_index)).astype(int):
            weight = 1 - np.abs(fractional_index - index)
            mask = has_shape & (weight > 0)
            height[..., mask] += weight[mask] * self.shapes[index](t[..., mask])
        return height

    @property
    def breakpoints(self) -> FloatArray:
        return np.concatenate(
            [self.stations, self.left_crossfall.breakpoints, self.right_crossfall.breakpoints]
        )


def read_camber(road: Element) -> Camber | None:
    """Read the camber of `road`, or return None if it has no <shape> or <crossfall>."""
    shapes = defaultdict(list)
    for shape in road.iterfind("lateralProfile/shape"):
        shapes[parse_number(shape, "s")].append(shape)
    crossfalls = defaultdict(list)
    for crossfall in road.iterfind("lateralProfile/crossfall"):
        for side in parse_enum(crossfall, "side", _SIDES, _SIDES["both"]):
            crossfalls[side].append(crossfall)
    if not shapes and not crossfalls:
        return None
    stations = sorted(shapes)
    return Camber(
        stations=np.array(stations),
        shapes=tuple(read_cubic_profile(shapes[s], "t") for s in stations),
        left_crossfall=read_cubic_profile(crossfalls[1], initial_value=0.0),
        right_crossfall=read_cubic_profile(crossfalls[-1], initial_value=0.0),
    )
