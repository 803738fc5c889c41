"""The parameter space and the enumerated variants of an OpenSCENARIO file."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.openscenario import parameters as declarations
from sf3d_jax.formats.openscenario.nodes import MAX_MAGNITUDE
from sf3d_jax.formats.openscenario.reader import OpenScenarioFile
from sf3d_jax.formats.openscenario.variations import VariationAxis
from sf3d_jax.formats.xml import build_element_error
from sf3d_jax.tasks.scenarios.common_parameters import DRIVER_PARAMETERS, ROAD_PARAMETERS
from sf3d_jax.tasks.scenarios.distributions import Distribution
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterSpace, ParameterValues

MAX_VARIANTS = 1_000_000
VARIANT_SAMPLE_SIZE = 2048  # large enough that the sample should contain every choice
MAX_SAMPLED_CHOICES = 64  # per parameter
PARAMETER_LIMITS = (-MAX_MAGNITUDE, MAX_MAGNITUDE)


class HistogramDistribution(Distribution):
    """A piecewise uniform distribution."""

    bins: tuple[tuple[float, float, float], ...]
    """Lower bound, upper bound and relative weight of each bin, in ascending order."""

    def compute_quantile(self, probability: ArrayLike) -> FloatArray:
        return np.interp(np.asarray(probability), *self._knots)

    def compute_cdf(self, value: ArrayLike) -> FloatArray:
        return np.interp(np.asarray(value), *self._knots[::-1])

    @property
    def _knots(self) -> tuple[FloatArray, FloatArray]:
        """The cumulative probability and the value at each bin edge."""
        bins = np.array(self.bins)
        cumulative_weights = np.cumsum([0.0, *bins[:, 2]])
        return cumulative_weights.repeat(2)[1:-1] / cumulative_weights[-1], bins[:, :2].ravel()


@dataclass(frozen=True)
class OpenScenarioConstraints:
    """A file's `ConstraintGroup` elements as one `ParameterConstraint`."""

    names: set[str]
    compute_violation: Callable[[Mapping[str, Any]], Any]


class VariantSpace:
    """The `ParameterSpace` of an OpenSCENARIO file, with one parameter per variation axis.

    File parameters that vary jointly form one categorical parameter, and those without a variation
    are fixed. A name that collides with another parameter, such as `friction`, gets the prefix
    `file_`.
    """

    def __init__(self, path: Path, ego_name: str | None = None) -> None:
        self.file = file = OpenScenarioFile(path, ego_name)
        self._axes: dict[str, VariationAxis] = {}
        self._elements = {
            declarations.get_parameter_name(declaration): declaration
            for declaration in declarations.get_declarations(file.root)
        }
        self.varied_names = [name for axis in file.variation.axes for name in axis.parameter_names]
        self._defaults = declarations.get_default_values(file.root, self.varied_names)
        parameters = dict(map(self._register_axis, file.variation.axes))
        for name, declaration in self._elements.items():
            value = declaration.get("value", "")
            if name not in self.varied_names and not value.startswith("$"):
                fixed_axis = VariationAxis(declaration, (name,), ({name: value},), (1.0,))
                parameters |= [self._register_axis(fixed_axis)]
        constrained_keys = {key for key, axis in self._axes.items() if self._is_constrained(axis)}
        constraints = (
            (OpenScenarioConstraints(constrained_keys, self._compute_violation),)
            if constrained_keys
            else ()
        )
        self.space = ParameterSpace(parameters, constraints)

    @property
    def total_count(self) -> int:
        """The number of variants, including those that violate a constraint."""
        variation = self.file.variation
        return variation.run_count or math.prod(len(axis.rows) for axis in variation.axes)

    @property
    def valid_count(self) -> int:
        return len(next(iter(self.enumerated_values.values()), [0]))

    @property
    def exclusion_notes(self) -> list[str]:
        total_count = self.total_count
        if invalid_count := total_count - self.valid_count:
            return [f"{invalid_count} of the {total_count} variants, which violate a constraint"]
        return []

    def get_assignments(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the file parameter values of the enumerated variants at `indices`."""
        values = self.enumerated_values
        return self.to_assignments({key: column[indices] for key, column in values.items()})

    @cached_property
    def enumerated_values(self) -> ParameterValues:
        """The file's variants that satisfy the constraints. The last axis varies fastest."""
        variation = self.file.variation
        space = self.space
        if (variant_count := self.total_count) > MAX_VARIANTS:
            raise InputError(
                f"{self.file.path}: has {variant_count:,} variants, over the limit of "
                f"{MAX_VARIANTS:,}; sample them with sf3d generate"
            )
        if variation.run_count:
            rng = np.random.default_rng(np.float64(variation.seed).view(np.uint64))
            values = space.from_unit_cube(rng.random((variant_count, len(space.free_names))).T)
        else:
            values = space.get_median_values(variant_count)
            row_index_grid = np.indices([len(axis.rows) for axis in variation.axes]).reshape(
                -1, variant_count
            )
            for (key, axis), row_indices in zip(self._axes.items(), row_index_grid, strict=False):
                values[key] = self._encode_rows(axis, space.parameters[key])[row_indices]
        return self._filter_valid(values, variant_count)

    def sample_assignments(self) -> list[dict[str, Any]]:
        """Return a small deterministic sample that includes each choice and each extreme value."""
        unit_points = np.random.default_rng(0).random(
            (len(self.space.free_names), VARIANT_SAMPLE_SIZE)
        )
        values = self.space.from_unit_cube(unit_points)
        if not np.any(self._compute_violation(self.space.decode_choices(values)) == 0):
            values = self.enumerated_values
        values = self._filter_valid(values, VARIANT_SAMPLE_SIZE)
        indices = {0}
        for key in self.space.free_names:
            _, first_indices = np.unique(values[key], return_index=True)
            if len(first_indices) <= MAX_SAMPLED_CHOICES:
                indices |= set(first_indices.tolist())
            indices |= {int(values[key].argmin()), int(values[key].argmax())}
        return self.to_assignments({key: column[sorted(indices)] for key, column in values.items()})

    def to_file_parameters(self, values: ParameterValues) -> dict[str, Any]:
        """Convert `values` to one array per file parameter."""
        return self._expand_axes(self.space.decode_choices(values))

    def to_assignments(self, values: ParameterValues) -> list[dict[str, Any]]:
        """Convert `values` to one dict of file parameter values per variant."""
        columns = {name: array.tolist() for name, array in self.to_file_parameters(values).items()}
        variant_count = len(next(iter(values.values()), [0]))
        return [{name: columns[name][index] for name in columns} for index in range(variant_count)]

    def _filter_valid(self, values: ParameterValues, variant_count: int) -> ParameterValues:
        is_valid = self._compute_violation(self.space.decode_choices(values)) == 0
        if not np.any(is_valid):
            if self.file.variation.axes:
                raise InputError(
                    f"{self.file.path}: none of its {variant_count:,} variants meets the "
                    "constraints"
                )
            declarations.build_scope(self.file.root, {}, {})  # raises for the invalid default
        return {key: array[np.broadcast_to(is_valid, array.shape)] for key, array in values.items()}

    def _expand_axes(self, decoded_values: Mapping[str, Any]) -> dict[str, Any]:
        """Convert `decoded_values`, one array per axis, to one array per file parameter."""
        columns = {}
        for key, axis in self._axes.items():
            if len(axis.parameter_names) == 1:
                columns[axis.parameter_names[0]] = np.asarray(decoded_values[key])
                continue
            labels = self._format_row_labels(axis)
            row_indices = np.argsort(labels)[np.searchsorted(np.sort(labels), decoded_values[key])]
            for name in axis.parameter_names:
                columns[name] = np.array(self._get_column(axis, name))[row_indices]
        return columns

    def _compute_violation(self, decoded_values: Mapping[str, Any]) -> Any:
        columns = self._expand_axes(decoded_values)
        return 1.0 - declarations.satisfies_constraints(self.file.root, columns)

    def _is_constrained(self, axis: VariationAxis) -> bool:
        """Return whether a constraint may depend on `axis`, directly or through a reference."""
        parameter_names = set(axis.parameter_names)
        if any(
            self._elements[name].find("ConstraintGroup") is not None for name in parameter_names
        ):
            return True
        return any(
            parameter_names.intersection(
                declarations.REFERENCE_PATTERN.findall(element.get("value", ""))
            )
            for declaration in self._elements.values()
            for element in declaration.iter()
        )

    def _get_column(self, axis: VariationAxis, name: str) -> list[Any]:
        """Return the value of `name` in each row of `axis`, as a number if its type is numeric."""
        raw_values = [row.get(name, self._defaults[name]) for row in axis.rows]
        value_type = declarations.get_parameter_type(self._elements[name])
        if value_type in (float, int):
            return [
                declarations.coerce_value(axis.element, text, value_type) for text in raw_values
            ]
        return list(map(str, raw_values))

    def _format_row_labels(self, axis: VariationAxis) -> list[str]:
        """Return the choice name of each row of `axis`: its values joined by `|`."""
        columns = [self._get_column(axis, name) for name in axis.parameter_names]
        return [
            "|".join(value if isinstance(value, str) else f"{value:.15g}" for value in row)
            for row in zip(*columns, strict=True)
        ]

    def _encode_rows(self, axis: VariationAxis, parameter: Parameter) -> np.ndarray:
        """Return each row of `axis` as a value of `parameter`: a number or a choice index."""
        if not parameter.choices:
            return np.array(self._get_column(axis, axis.parameter_names[0]))
        choice_indices = {choice: index for index, choice in enumerate(parameter.choices)}
        return np.array([choice_indices[label] for label in self._format_row_labels(axis)])

    def _register_axis(self, axis: VariationAxis) -> tuple[str, Parameter]:
        """Store `axis` under a unique key, and return that key and the axis's parameter."""
        parameter_names = axis.parameter_names
        key = "_and_".join(parameter_names)
        used_keys = {name.lower() for name in (*ROAD_PARAMETERS, *DRIVER_PARAMETERS, *self._axes)}
        while key.lower() in used_keys:
            key = f"file_{key}"
        self._axes[key] = axis
        if not parameter_names:
            raise build_element_error(axis.element, "assigns no parameter")
        value_type = declarations.get_parameter_type(self._elements[parameter_names[0]])
        is_numeric = len(parameter_names) == 1 and value_type in (float, int)
        row_values = (
            self._get_column(axis, parameter_names[0])
            if is_numeric
            else self._format_row_labels(axis)
        )
        weights_by_value = defaultdict[Any, float](float)
        for row_value, weight in zip(row_values, axis.weights, strict=True):
            weights_by_value[row_value] += weight
        distribution = {
            "values": list(weights_by_value),
            "weights": list(weights_by_value.values()),
        }
        try:
            if axis.distribution is not None:
                return key, _build_continuous_parameter(axis.distribution)
            if is_numeric:
                return key, Parameter.number(distribution, limits=PARAMETER_LIMITS)
            return key, Parameter.choice(list(weights_by_value), distribution=distribution)
        except InputError as error:
            raise build_element_error(
                axis.element, f"is an invalid distribution: {error}"
            ) from None


def _build_continuous_parameter(distribution: dict[str, Any]) -> Parameter:
    if "bins" not in distribution:
        return Parameter.number(distribution, limits=PARAMETER_LIMITS)
    edges = [edge for histogram_bin in distribution["bins"] for edge in histogram_bin[:2]]
    if not edges or edges != sorted(edges):
        raise InputError(
            "a histogram requires bins with positive weight that do not overlap, "
            f"got bin edges {reprlib.repr(edges)}"
        )
    histogram = HistogramDistribution.parse(distribution | {"low": edges[0], "high": edges[-1]})
    return replace(Parameter.number(0, limits=PARAMETER_LIMITS), distribution=histogram)
