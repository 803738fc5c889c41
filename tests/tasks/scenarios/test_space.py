"""Tests of parameter distributions, constraints and overrides."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sf3d_jax import InputError
from sf3d_jax.core.config.expressions import Expression
from sf3d_jax.tasks.scenarios.registry import TEMPLATES, resolve_family
from sf3d_jax.workflows.sweep.config import load_sweep_config

SPACE = TEMPLATES["cut-in"].space
UNIFORM_QUANTILES = (np.arange(20_000) + 0.5) / 20_000


def compute_quantiles(name, distribution):
    space = SPACE.with_overrides({name: distribution})
    points = np.tile(UNIFORM_QUANTILES, (len(space.free_names), 1))
    return space.decode_choices(space.from_unit_cube(points))[name]


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (["10", "30"], stats.uniform(10, 20)),
        ({"mean": 30, "sd": 2}, stats.norm(30, 2)),
        ({"low": 1, "high": 100, "log": "true"}, stats.loguniform(1, 100)),
        ({"mean": 20, "sd": 0.3, "log": True}, stats.lognorm(0.3, scale=20)),
        ({"mean": 20, "sd": 5, "low": 20}, stats.halfnorm(20, 5)),
    ],
)
def test_uniform_probabilities_map_to_the_specified_distribution(distribution, expected):
    assert stats.kstest(compute_quantiles("gap", distribution), expected.cdf).statistic < 1e-4


def test_choice_frequencies_are_proportional_to_their_weights():
    choices = compute_quantiles("weather", {"Clear": "3", "FOG ": "1"})
    counts = dict(zip(*np.unique(choices, return_counts=True), strict=True))
    assert counts == {"clear": 15_000, "fog": 5000}


@given(st.sampled_from(sorted(TEMPLATES)), st.integers(0, 1000))
def test_values_round_trip_through_the_unit_cube_and_through_choice_names(name, seed):
    space = TEMPLATES[name].space
    values = space.from_unit_cube(np.random.default_rng(seed).random((len(space.free_names), 5)))
    for restored_values in (
        space.from_unit_cube(space.to_unit_cube(values)),
        space.read(space.decode_choices(values)),
    ):
        for key, column in values.items():
            np.testing.assert_allclose(restored_values[key], column, atol=1e-9)


def test_violation_is_the_distance_to_satisfying_the_constraints():
    space = SPACE.with_overrides({}, ["gap > speed / 2", "weather != fog or speed <= 20"])
    values = {
        "gap": [15, 8, 15, 10],
        "speed": [24, 24, 23, 20],
        "weather": ["rain", "rain", "fog", "fog"],
    }
    np.testing.assert_allclose(space.compute_violation(space.read(values)), [0, 4, 1, 1e-12])


@pytest.mark.parametrize(
    ("overrides", "constraint", "message"),
    [
        ({"gapp": 3}, None, "did you mean 'gap'"),
        ({"speed": [60, 120]}, None, "parameters.speed: must be from 0 to 55 m/s, not 60"),
        ({"gap": [30, 10]}, None, r"low \(30\) must be less than high \(10\)"),
        ({"gap": "1,5"}, None, "decimal comma"),
        ({"gap": [1, 2, 3]}, None, "values"),
        ({"gap": {"mean": 3}}, None, "both mean and sd"),
        ({"gap": 3, "GAP": 4}, None, "duplicate parameter"),
        ({"weather": "fgo"}, None, "did you mean 'fog'"),
        ({}, "weather != 'fgo'", "not a choice of that parameter"),
        ({}, "weather == left", "not a choice of that parameter"),
        ({}, "weather > 2", "mixes strings"),
        ({}, "gap + 1", "must be a comparison"),
        ({}, "gap = 1", "equality operator: =="),
        ({}, "gap > 1,5", "unexpected comma"),
    ],
)
def test_invalid_overrides_and_constraints_raise_specific_errors(overrides, constraint, message):
    with pytest.raises(InputError, match=message):
        SPACE.with_overrides(overrides, filter(None, [constraint]))


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "x.real",
        "x[0]",
        "(lambda: 1)()",
        "[x for x in x]",
        "-" * 500 + "1",
        "x" * 3000,
    ],
)
def test_expression_parser_rejects_arbitrary_code_and_oversized_input(text):
    with pytest.raises(InputError):
        Expression.parse(text, ["x"])


def test_expressions_evaluate_arithmetic_and_nested_powers_overflow_to_infinity():
    assert Expression.parse("-x**2 + max(x, 7) % 4 / 2", ["x"]).evaluate({"x": 3}) == -7.5
    assert Expression.parse("9**9**9**9", []).evaluate({}) == np.inf


def test_config_override_replaces_the_entire_distribution(tmp_path):
    path = tmp_path / "sweep.yaml"
    path.write_text(
        "Template: Cut In\r\nparameters:\r\n  gap: {mean: 20, sd: 3}\r\n  speed: 20\r\n"
    )
    config = load_sweep_config(path, parameters={"gap": {"low": 5, "high": 6}})
    space = resolve_family(config.template).space.with_overrides(config.parameters)
    assert space.parameters["gap"].distribution.compute_quantile(0.25) == 5.25
    assert "speed" not in space.free_names
