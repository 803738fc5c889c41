"""Parsing of a <ParameterValueDistribution> into independent variation axes."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from sf3d_jax.formats.openscenario.nodes import ScopedElement
from sf3d_jax.formats.openscenario.parameters import get_parameter_name
from sf3d_jax.formats.xml import Element, parse_number

MAX_AXIS_VALUES = 10_000  # per axis
POISSON_TAIL_PROBABILITY = 1e-12  # probability mass truncated from each tail


@dataclass(frozen=True)
class VariationAxis:
    """Jointly varied parameters, defined by weighted `rows` or by a continuous `distribution`."""

    element: Element
    parameter_names: tuple[str, ...]
    rows: tuple[dict[str, str], ...] = ()  # each maps parameter names to values
    weights: tuple[float, ...] = ()  # per row, not normalized
    distribution: dict[str, Any] | None = None  # `Distribution` fields, or a histogram's `bins`


@dataclass(frozen=True)
class ParameterVariation:
    axes: tuple[VariationAxis, ...] = ()
    run_count: int | None = None  # number of random samples; None enumerates all combinations
    seed: float = 0.0


def read_variation(node: ScopedElement) -> ParameterVariation:
    definition = node.get_child("Deterministic", "Stochastic")
    if definition.tag == "Stochastic":
        axes = tuple(map(_read_stochastic_axis, definition.get_children("StochasticDistribution")))
        run_count = definition.get_integer("numberOfTestRuns", minimum=1)
        seed = parse_number(definition.element, "randomSeed", 0.0)
        variation = ParameterVariation(axes, run_count, seed)
    else:
        tags = (f"Deterministic{arity}ParameterDistribution" for arity in ("Single", "Multi"))
        axes = tuple(map(_read_deterministic_axis, definition.get_children(*tags)))
        variation = ParameterVariation(axes)
    name_counts = Counter(name for axis in variation.axes for name in axis.parameter_names)
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise definition.build_error(
            f"has multiple distributions for the parameter {duplicate_names[0]!r}"
        )
    return variation


def _read_deterministic_axis(node: ScopedElement) -> VariationAxis:
    distribution = node.get_child()
    if distribution.tag == "ValueSetDistribution":
        rows = [
            {
                get_parameter_name(child.element, "parameterRef"): child.get_string("value", "")
                for child in value_set.get_children("ParameterAssignment")
            }
            for value_set in distribution.get_children("ParameterValueSet")
        ]
        return _build_row_axis(distribution, rows)
    if distribution.tag == "DistributionSet":
        elements = distribution.get_children("Element")
        return _build_value_axis(node, [element.get_string("value", "") for element in elements])
    if distribution.tag != "DistributionRange":
        raise distribution.build_unsupported_error()
    lower_limit, upper_limit = _read_range(distribution.get_child("Range"))
    step_width = distribution.get_number("stepWidth", minimum=0)
    if upper_limit > lower_limit and (upper_limit - lower_limit) / MAX_AXIS_VALUES >= step_width:
        raise distribution.build_error(
            f"exceeds the limit of {MAX_AXIS_VALUES:,} steps, with `stepWidth` {step_width:g} "
            f"from {lower_limit:g} to {upper_limit:g}"
        )
    value_count = math.floor((upper_limit - lower_limit) / (step_width or 1) + 1e-9) + 1
    values = [f"{round(lower_limit + index * step_width, 12):.15g}" for index in range(value_count)]
    return _build_value_axis(node, values)


def _read_stochastic_axis(node: ScopedElement) -> VariationAxis:
    distribution = node.get_child()
    tag = distribution.tag
    name = get_parameter_name(node.element, "parameterName")
    if tag == "ProbabilityDistributionSet":
        elements = distribution.get_children("Element")
        weights = [element.get_number("weight", minimum=0) for element in elements]
        values = [element.get_string("value", "") for element in elements]
        return _build_value_axis(node, values, weights)
    if tag == "Histogram":
        bins = [
            (*_read_range(child.get_child("Range")), child.get_number("weight", minimum=0))
            for child in distribution.get_children("Bin")
        ]
        bins = sorted(
            (lower_limit, upper_limit, weight)
            for lower_limit, upper_limit, weight in bins
            if weight
        )
        return VariationAxis(distribution.element, (name,), distribution={"bins": bins})
    if tag not in (f"{kind}Distribution" for kind in ("Uniform", "Normal", "LogNormal", "Poisson")):
        raise distribution.build_unsupported_error()
    is_uniform = tag == "UniformDistribution"
    range_node = distribution.get_child("Range") if is_uniform else distribution.find_child("Range")
    fields: dict[str, Any] = {}
    if range_node:
        fields["low"], fields["high"] = _read_range(range_node)
    if tag == "PoissonDistribution":
        mean = distribution.get_number("expectedValue", minimum=1e-9)
        return _build_poisson_axis(node, mean, **fields)
    if not is_uniform:
        mean = distribution.get_number("expectedValue")
        variance = distribution.get_number("variance", minimum=0)
        if tag == "LogNormalDistribution":
            # The file specifies the mean and variance of the value, not of its logarithm.
            mean = distribution.get_number("expectedValue", minimum=1e-9)
            variance = math.log1p(variance / mean**2)
            mean *= math.exp(-variance / 2)
            fields |= {"log": True, "low": fields.get("low") or None}
        fields |= {"mean": mean, "sd": math.sqrt(variance)}
    if fields.get("sd") == 0 or fields.get("low", 0) == fields.get("high", 1):
        return _build_value_axis(node, [repr(fields.get("mean", fields.get("low")))])
    return VariationAxis(distribution.element, (name,), distribution=fields)


def _build_poisson_axis(
    node: ScopedElement, mean: float, low: float = 0.0, high: float = math.inf
) -> VariationAxis:
    from scipy.stats import poisson

    minimum, maximum = poisson.ppf([POISSON_TAIL_PROBABILITY, 1 - POISSON_TAIL_PROBABILITY], mean)
    values = np.arange(max(math.ceil(low), minimum), min(high, maximum) + 1e-9)
    weights = poisson.pmf(values, mean).tolist()
    return _build_value_axis(node, [f"{value:.0f}" for value in values], weights)


def _read_range(node: ScopedElement) -> tuple[float, float]:
    lower_limit = node.get_number("lowerLimit")
    return lower_limit, node.get_number("upperLimit", minimum=lower_limit)


def _build_value_axis(
    node: ScopedElement, values: list[str], weights: list[float] | None = None
) -> VariationAxis:
    name = get_parameter_name(node.element, "parameterName")
    return _build_row_axis(node, [{name: value} for value in values], weights)


def _build_row_axis(
    node: ScopedElement, rows: list[dict[str, str]], weights: list[float] | None = None
) -> VariationAxis:
    """Build a discrete axis from the `rows` of nonzero weight. `weights` defaults to uniform."""
    pairs = [pair for pair in zip(rows, weights or [1.0] * len(rows), strict=True) if pair[1]]
    if not 0 < len(pairs) <= MAX_AXIS_VALUES:
        raise node.build_error(f"requires 1 to {MAX_AXIS_VALUES:,} values, got {len(pairs):,}")
    nonzero_rows, nonzero_weights = zip(*pairs, strict=True)
    names = tuple(dict.fromkeys(name for row in nonzero_rows for name in row))
    return VariationAxis(node.element, names, nonzero_rows, nonzero_weights)
