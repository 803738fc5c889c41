"""Piecewise cubic profiles along a road: widths, heights, angles and friction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.xml import Element, parse_number

STATION_TOLERANCE = 1e-3  # m; records may round the same station differently


@dataclass(frozen=True)
class PiecewiseCubic:
    """Piecewise cubic polynomial; piece i is a function of `s - starts[i]`."""

    starts: FloatArray  # [piece] m, sorted; the first piece extends to lower s as a constant
    coefficients: FloatArray  # [piece, 4], in ascending order of degree

    def __call__(self, s: FloatArray) -> FloatArray:
        piece_index = np.searchsorted(self.starts[1:], s, side="right")
        a, b, c, d = (column[piece_index] for column in self.coefficients.T)
        ds = np.maximum(s - self.starts[piece_index], 0.0)
        return a + ds * (b + ds * (c + ds * d))

    def restrict_to_interval(self, start_station: float, end_station: float) -> PiecewiseCubic:
        """Return the pieces that overlap the station interval by more than `STATION_TOLERANCE`."""
        first_index = int(np.searchsorted(self.starts[1:], start_station + STATION_TOLERANCE))
        last_index = max(
            first_index, int(np.searchsorted(self.starts[1:], end_station - STATION_TOLERANCE))
        )
        piece_slice = slice(first_index, last_index + 1)
        return PiecewiseCubic(self.starts[piece_slice], self.coefficients[piece_slice])

    @property
    def breakpoints(self) -> FloatArray:
        return self.starts[1:]


def _build_profile(rows: list[Sequence[float]], initial_value: float | None) -> PiecewiseCubic:
    # The sort is stable, so the last record at a station takes precedence.
    rows.sort(key=lambda row: row[0])
    if not rows:
        rows = [(0.0, initial_value or 0.0, 0.0, 0.0, 0.0)]
    elif initial_value is not None and rows[0][0] > 0:
        rows.insert(0, (0.0, initial_value, 0.0, 0.0, 0.0))
    table = np.array(rows)
    return PiecewiseCubic(table[:, 0], table[:, 1:])


def read_cubic_profile(
    records: Iterable[Element],
    start_attribute: str = "s",
    start_offset: float = 0.0,
    initial_value: float | None = None,
) -> PiecewiseCubic:
    """Read unordered `records`, which start at `start_offset` plus their `start_attribute`.

    Up to the first record, the value is `initial_value` or, if None, that record's start value.
    Without records, the profile is constant at `initial_value`, or 0 if None.
    """
    return _build_profile(
        [
            (
                start_offset + parse_number(record, start_attribute),
                parse_number(record, "a"),
                *(parse_number(record, name, 0.0) for name in "bcd"),
            )
            for record in records
        ],
        initial_value,
    )


def build_step_profile(
    values: Iterable[tuple[float, float]], initial_value: float
) -> PiecewiseCubic:
    """Build a piecewise constant profile from unordered (start station, value) pairs."""
    return _build_profile([(s, value, 0.0, 0.0, 0.0) for s, value in values], initial_value)
