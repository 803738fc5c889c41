"""Settings and loading of a user-supplied height grid."""

import os
import reprlib
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from sf3d_jax.core.config.base import Coordinate, PathString, Settings
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.raster import MapRaster

MAX_NODES = 2**24
MAX_HEIGHT = 10_000.0  # m


def _to_absolute_path(file: str) -> str:
    return os.path.abspath(os.path.expanduser(file))


class HeightGridConfig(Settings):
    """A height grid whose row `j` and column `i` are at `(x + i * spacing, y + j * spacing)`."""

    file: Annotated[PathString, AfterValidator(_to_absolute_path)] | None = None
    """Path of a 2-D `.npy` array of heights in m. Mutually exclusive with `values`."""
    values: tuple[tuple[float, ...], ...] | None = None
    """Inline rows of heights in m. Mutually exclusive with `file`."""
    x: Coordinate
    """The x coordinate of column 0, in m."""
    y: Coordinate
    """The y coordinate of row 0, in m."""
    spacing: float = Field(ge=0.05, le=10_000)
    """Distance between adjacent grid nodes, in m."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.file is None) == (self.values is None):
            raise ValueError("set exactly one of file and values")
        if self.values and len(row_lengths := {len(row) for row in self.values}) > 1:
            raise ValueError(
                "values: all rows must have the same length, "
                f"got lengths {reprlib.repr(sorted(row_lengths))}"
            )
        return self

    @cached_property
    def raster(self) -> MapRaster:
        """Return the grid in config coordinates, cached so digests match the simulated data."""
        name = f"heights: {self.file or 'values'}"
        rows = np.array(self.values) if self.file is None else _load_array(self.file, name)
        if rows.ndim != 2 or not 0 < rows.size <= MAX_NODES or rows.dtype.kind not in "fiu":
            raise InputError(
                f"{name}: must be a 2-D array of 1 to {MAX_NODES:,} real numbers, "
                f"not {rows.dtype} with shape {rows.shape}"
            )
        if not (is_in_range := abs(rows.astype(float)) <= MAX_HEIGHT).all():
            row, column = np.argwhere(~is_in_range)[0]
            raise InputError(
                f"{name}: row {row}, column {column} is {rows[row, column]}; "
                f"each must be a height within {MAX_HEIGHT:,.0f} m of zero"
            )
        corner = self.x - 2 * self.spacing, self.y - 2 * self.spacing
        return MapRaster(np.pad(rows.T.astype(float), 2, "edge"), corner, self.spacing)


def _load_array(file: str, name: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, "r")
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{name}: is not a complete numeric .npy array; use numpy.save") from None
