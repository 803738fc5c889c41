"""Host-side validation of scenario batches and construction of their result tables."""

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from sf3d_jax.core.config.base import MAX_SEED
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios.common_parameters import REFERENCE_ROAD_VALUES
from sf3d_jax.tasks.scenarios.metrics import ScenarioMetrics
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues

REFERENCE_COLUMNS = ("verdict", "failure", "risk", "min_ttc", "min_distance")


def validate_batch(
    space: ParameterSpace, values: ParameterValues, seeds: ArrayLike
) -> tuple[ParameterValues, np.ndarray]:
    """Validate `values` and `seeds`, and return them broadcast to shape `[scenario]`."""
    if missing_names := space.parameters.keys() - values.keys():
        raise InputError(f"values: {min(missing_names)} is missing; `space.read` supplies defaults")
    parameter_names = list(space.parameters)
    seeds, *columns = np.broadcast_arrays(
        np.atleast_1d(seeds), *(values[name] for name in parameter_names)
    )
    if seeds.ndim != 1 or not len(seeds) or seeds.min() < 0 or seeds.max() > MAX_SEED:
        raise InputError(
            f"values and seeds must be non-empty 1-D arrays, with seeds from 0 to {MAX_SEED}; "
            f"got shape {seeds.shape} and seeds {np.array2string(seeds, threshold=6)}"
        )
    dtypes = (int if parameter.choices else float for parameter in space.parameters.values())
    typed_columns = zip(parameter_names, columns, dtypes, strict=True)
    return {name: column.astype(dtype) for name, column, dtype in typed_columns}, seeds.astype(int)


def to_reference_road(values: ParameterValues) -> ParameterValues:
    """Return `values` with the road parameters set to a dry, level road."""
    return values | {
        name: np.full(np.shape(values[name]), value)
        for name, value in REFERENCE_ROAD_VALUES.items()
    }


def build_parameter_column(space: ParameterSpace, values: ParameterValues) -> pa.StructArray:
    """Return `values` as a struct column, with choice indices decoded to their names."""
    decoded_values = space.decode_choices(values)
    return pa.StructArray.from_arrays(list(decoded_values.values()), list(decoded_values))


def build_paired_table(
    space: ParameterSpace, values: ParameterValues, seeds: np.ndarray, metrics: ScenarioMetrics
) -> pa.Table:
    """Build the result table from `metrics`: all treatment rows, then all reference-road rows."""
    treatment_metrics = jax.tree.map(lambda field: field[: len(seeds)], metrics)
    reference_metrics = jax.tree.map(lambda field: field[len(seeds) :], metrics)
    reference_columns = reference_metrics.to_columns()
    return pa.table(
        {
            "seed": seeds,
            "parameters": build_parameter_column(space, values),
            **treatment_metrics.to_columns(),
            **{f"reference_{name}": reference_columns[name] for name in REFERENCE_COLUMNS},
            "road_caused": treatment_metrics.failed & ~reference_metrics.failed,
        }
    )
