"""Scenario parameters, constraints, and the host-side mapping between values and the unit cube.

Uniform points in the unit cube map to samples of the parameters' joint distribution.
"""

import ast
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from sf3d_jax.core.config.base import normalize_key, split_names, suggest_name
from sf3d_jax.core.config.expressions import Expression
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios.distributions import Distribution

ParameterValues = dict[str, Any]  # a `[*batch]` array per parameter; choices are integer indices
TRUNCATION_Z_SCORE = 8  # standard deviations, the default bounds of a normal distribution


@dataclass(frozen=True)
class Parameter:
    """A numeric or categorical scenario parameter. Create one with `number` or `choice`.

    Attributes:
        distribution: Distribution of the value, or of the choice index if categorical.
        unit: Unit of the value, for display.
        description: Short description, shown in template listings.
        limits: Inclusive minimum and maximum of any value, regardless of `distribution`.
        choices: Category names; empty for a numeric parameter.
    """

    distribution: Distribution
    unit: str = ""
    description: str = ""
    limits: tuple[float, float] = (-1e6, 1e6)
    choices: tuple[str, ...] = ()

    @staticmethod
    def number(
        distribution: Any,
        unit: str = "",
        description: str = "",
        limits: tuple[float, float] = (-1e6, 1e6),
    ) -> Parameter:
        """Create a numeric parameter.

        Args:
            distribution: As in YAML: a fixed number, `[low, high]`, or a mapping with the keys
                `low`, `high`, `mean`, `sd` and `log`, or `values` and `weights`.
            unit: Unit of the value, for display.
            description: Short description, shown in template listings.
            limits: Inclusive minimum and maximum of any value, including overrides.

        Returns:
            The parameter.

        Raises:
            InputError: If `distribution` is invalid or exceeds `limits`.
        """
        return Parameter(Distribution(), unit, description, limits).with_distribution(distribution)

    @staticmethod
    def choice(
        choices: Sequence[str], description: str = "", distribution: Any = None
    ) -> Parameter:
        """Create a categorical parameter, whose value is an index into `choices`.

        Args:
            choices: Category names.
            description: Short description, shown in template listings.
            distribution: One name, a list of names, or a mapping from name to weight.
                The default is uniform over `choices`.

        Returns:
            The parameter.

        Raises:
            InputError: If `distribution` is invalid or contains a name that is not in `choices`.
        """
        base_parameter = Parameter(
            Distribution(), "", description, (0, len(choices) - 1), tuple(choices)
        )
        return base_parameter.with_distribution(
            list(choices) if distribution is None else distribution
        )

    def with_distribution(self, distribution: Any) -> Parameter:
        """Return a copy with a different distribution.

        Args:
            distribution: In any form that `number` or `choice` accepts. A normal distribution
                without bounds is truncated at 8 standard deviations, and at `limits`.

        Raises:
            InputError: If `distribution` is invalid or exceeds `limits`.
        """
        if self.choices:
            distribution = self._encode_choices(distribution)
        parsed_distribution = Distribution.parse(distribution)
        if parsed_distribution.mean is not None and parsed_distribution.sd is not None:
            offsets = TRUNCATION_Z_SCORE * parsed_distribution.sd * np.array([-1, 1])
            bounds = (
                parsed_distribution.mean * np.exp(offsets)
                if parsed_distribution.log
                else parsed_distribution.mean + offsets
            )
            default_bounds = dict(zip(("low", "high"), np.clip(bounds, *self.limits), strict=True))
            self.check_limits([parsed_distribution.mean])
            parsed_distribution = Distribution.parse(
                default_bounds | parsed_distribution.model_dump(exclude_none=True)
            )
        if parsed_distribution.values is None and None in (
            parsed_distribution.low,
            parsed_distribution.high,
        ):
            raise InputError(
                "requires low and high, or mean and sd, or values; "
                f"got {reprlib.repr(distribution)}"
            )
        self.check_limits(parsed_distribution.bounds)
        return replace(self, distribution=parsed_distribution)

    def check_limits(self, values: ArrayLike) -> None:
        """Check that all values are within `limits`.

        Args:
            values: Array of any shape, in `unit`.

        Raises:
            InputError: If a value is outside `limits` or is NaN.
        """
        low, high = self.limits
        values = np.asarray(values, float)
        if (invalid_values := values[~((low <= values) & (values <= high))]).size:
            unit_suffix = f" {self.unit}".rstrip()
            raise InputError(
                f"must be from {low:g} to {high:g}{unit_suffix}, not {invalid_values[0]:g}"
            )

    def get_choice_index(self, name: object) -> int:
        """Return the index of a category in `choices`.

        Args:
            name: Category name. Case, hyphens and spaces are ignored unless it matches exactly.

        Raises:
            InputError: If `name` matches no category.
        """
        if name in self.choices:
            return self.choices.index(name)
        normalized_choices = [normalize_key(choice) for choice in self.choices]
        if normalize_key(name) not in normalized_choices:
            raise InputError(f"unknown choice {name!r}; {suggest_name(str(name), self.choices)}")
        return normalized_choices.index(normalize_key(name))

    def _encode_choices(self, spec: Any) -> dict[str, Any]:
        """Convert the categorical distribution `spec` to `Distribution` keys over indices."""
        weights = None
        if isinstance(spec, Mapping) and "values" in spec:
            if unknown_keys := spec.keys() - {"values", "weights"}:
                raise InputError(
                    f"unknown key {unknown_keys.pop()!r}; values can be combined only with weights"
                )
            weights = spec.get("weights")
            spec = spec["values"]
        elif isinstance(spec, Mapping):
            weights = list(spec.values())
            spec = list(spec)
        choice_names = [spec] if spec in self.choices else split_names(spec)
        if not isinstance(choice_names, list | tuple):
            raise InputError(
                f"must be one or more of {', '.join(self.choices)}, got {reprlib.repr(spec)}"
            )
        return {
            "values": [self.get_choice_index(name) for name in choice_names],
            "weights": weights,
        }


class ParameterConstraint(Protocol):
    """A constraint on parameter values. `Expression` implements this protocol."""

    @property
    def names(self) -> set[str]:
        """The names that the constraint reads."""

    def compute_violation(self, values: Mapping[str, Any]) -> Any:
        """Return an array that is positive where `values` (choices as names) violate it."""


@dataclass(frozen=True)
class ParameterSpace:
    """Independent parameters, restricted to the region that satisfies all constraints."""

    parameters: Mapping[str, Parameter]
    constraints: tuple[ParameterConstraint, ...] = ()

    @property
    def free_names(self) -> tuple[str, ...]:
        """The names of the non-fixed parameters, in the order of the unit cube's axes."""
        items = self.parameters.items()
        return tuple(name for name, parameter in items if not parameter.distribution.is_fixed)

    def resolve_name(self, name: str) -> str:
        """Return the canonical spelling of the parameter `name`."""
        canonical_names = {normalize_key(key): key for key in self.parameters}
        if name not in self.parameters and normalize_key(name) not in canonical_names:
            raise InputError(f"unknown parameter {name!r}; {suggest_name(name, self.parameters)}")
        return name if name in self.parameters else canonical_names[normalize_key(name)]

    def with_overrides(
        self, distributions: Mapping[str, Any] = {}, constraints: Iterable[str] = ()
    ) -> ParameterSpace:
        """Return a copy with `distributions` replaced by name and `constraints` appended."""
        parameters = dict(self.parameters)
        resolved_names = list(map(self.resolve_name, distributions))
        for name, distribution in zip(resolved_names, distributions.values(), strict=True):
            try:
                if resolved_names.count(name) > 1:
                    raise InputError("duplicate parameter")
                if distribution is not None:
                    parameters[name] = parameters[name].with_distribution(distribution)
            except InputError as error:
                raise InputError(f"parameters.{name}: {error}") from None
        try:
            new_constraints = tuple(map(self._parse_constraint, constraints))
            space = ParameterSpace(parameters, self.constraints + new_constraints)
            space.compute_violation(space.get_median_values(1))
        except InputError as error:
            raise InputError(f"constraints: {error}") from None
        return space

    def from_unit_cube(self, points: ArrayLike) -> ParameterValues:
        """Return the parameter values at the unit-cube `points`, shaped `[free, *batch]`."""
        points = np.asarray(points, float)
        probabilities = dict(zip(self.free_names, points, strict=True))
        midpoint = np.full(points.shape[1:], 0.5)
        values = {}
        for name, parameter in self.parameters.items():
            quantile = parameter.distribution.compute_quantile(probabilities.get(name, midpoint))
            values[name] = quantile.astype(int if parameter.choices else float)
        return values

    def to_unit_cube(self, values: ParameterValues) -> FloatArray:
        """Return the unit-cube points `[free, *batch]` that are nearest to `values`."""
        coordinates = [
            self.parameters[name].distribution.compute_cdf(values[name]) for name in self.free_names
        ]
        return np.reshape(coordinates, (len(coordinates), *np.shape(next(iter(values.values())))))

    def compute_violation(self, values: ParameterValues) -> FloatArray:
        """Return the largest constraint violation of `values`, or 0 where there is none."""
        scope = {choice: choice for choice in self._choice_names} | self.decode_choices(values)
        zero = np.zeros(np.shape(next(iter(values.values()))))
        violations = (constraint.compute_violation(scope) for constraint in self.constraints)
        return reduce(np.maximum, violations, zero)

    def get_median_values(self, *batch_shape: int) -> ParameterValues:
        """Return the median of each parameter as an array of `batch_shape`."""
        return self.from_unit_cube(np.full((len(self.free_names), *batch_shape), 0.5))

    def decode_choices(self, values: ParameterValues) -> dict[str, Any]:
        """Return `values` with choice indices replaced by choice names."""
        return {
            name: np.take(parameter.choices, values[name])
            if parameter.choices
            else np.asarray(values[name], float)
            for name, parameter in self.parameters.items()
        }

    def read(self, decoded_values: Mapping[str, Any]) -> ParameterValues:
        """Parse user-supplied parameter values; this is the inverse of `decode_choices`.

        Args:
            decoded_values: A scalar or an array for any subset of the parameters, with choices as
                names. The arrays must broadcast to a common shape `[*batch]`.

        Returns:
            A `[*batch]` array for every parameter. Omitted parameters take their median.

        Raises:
            InputError: If a name or a choice is unknown, or a value is outside its limits.
        """
        columns = {
            self.resolve_name(name): np.atleast_1d(value) for name, value in decoded_values.items()
        }
        shape = np.broadcast_shapes((1,), *(column.shape for column in columns.values()))
        values = self.get_median_values(*shape)
        for name, column in columns.items():
            parameter = self.parameters[name]
            try:
                if parameter.choices:
                    choices, inverse_indices = np.unique(column, return_inverse=True)
                    indices = [parameter.get_choice_index(choice) for choice in choices.tolist()]
                    column = np.array(indices, int)[inverse_indices]
                parameter.check_limits(column := column.astype(values[name].dtype))
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
            values[name] = np.broadcast_to(column, shape)
        return values

    @property
    def _choice_names(self) -> set[str]:
        return {choice for parameter in self.parameters.values() for choice in parameter.choices}

    def _parse_constraint(self, text: str) -> Expression:
        """Parse `text`, checking that each choice name belongs to the compared parameter."""
        expression = Expression.parse(text, [*self.parameters, *sorted(self._choice_names)])
        for node in ast.walk(expression.tree):
            operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            tokens = [getattr(item, "id", getattr(item, "value", None)) for item in operands]
            compared_parameters = [
                parameter for name, parameter in self.parameters.items() if name in tokens
            ]
            choices = {choice for parameter in compared_parameters for choice in parameter.choices}
            for token in tokens:
                if isinstance(token, str) and token not in self.parameters and token not in choices:
                    raise InputError(f"{text!r}: {token!r} is not a choice of that parameter")
        return expression
