"""Tests of random and quasi-random sampling, grids, covering arrays and mutations."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.tasks.scenarios.covering_arrays import build_covering_array
from sf3d_jax.tasks.scenarios.parameter_space import Parameter, ParameterSpace

SPACE = ParameterSpace(
    {
        "x": Parameter.number([0, 1]),
        "y": Parameter.number([10, 20]),
        "z": Parameter.number({"mean": 5, "sd": 2}),
        "kind": Parameter.choice(("car", "cone", "truck")),
        "fixed": Parameter.number(7),
    }
)
TRIANGLE_SPACE = SPACE.with_overrides(constraints=["y < 10 + 10 * x"])
SAMPLERS = [sampling.sample_random, sampling.sample_sobol, sampling.sample_latin_hypercube]


def get_combinations(rows, strength):
    groups = list(combinations(range(len(rows[0])), strength))
    return {(group, tuple(row[factor] for factor in group)) for row in rows for group in groups}


@pytest.mark.parametrize("sample_values", SAMPLERS)
def test_constrained_samples_follow_the_conditional_distribution(sample_values):
    values = sample_values(TRIANGLE_SPACE, 3000, 1)
    assert len(values["x"]) == 3000
    assert (values["y"] < 10 + 10 * values["x"]).all()
    assert stats.kstest(values["x"], lambda x: x**2).pvalue > 0.01
    assert stats.kstest(values["z"], stats.norm(5, 2).cdf).pvalue > 0.01
    assert (values["fixed"] == 7).all()


@pytest.mark.parametrize("sample_values", SAMPLERS)
def test_seed_determines_the_samples_and_all_parameters_may_be_fixed(sample_values):
    original_x, same_seed_x, different_seed_x = (
        sample_values(SPACE, 5, seed)["x"] for seed in (1, 1, 2)
    )
    assert original_x.tolist() == same_seed_x.tolist() != different_seed_x.tolist()
    assert sample_values(ParameterSpace({"x": Parameter.number(3)}), 2, 0)["x"].tolist() == [3, 3]


@pytest.mark.parametrize("sample_values", [sampling.sample_random, sampling.sample_sobol])
def test_smaller_sample_is_a_prefix_of_a_larger_sample(sample_values):
    prefix = sample_values(TRIANGLE_SPACE, 20_000, 3)["y"][:100]
    assert (prefix == sample_values(TRIANGLE_SPACE, 100, 3)["y"]).all()


@pytest.mark.parametrize("sample_values", [sampling.sample_latin_hypercube, sampling.sample_sobol])
def test_each_stratum_of_each_parameter_has_one_point(sample_values):
    values = sample_values(SPACE, 64, 0)
    for probability in (values["x"], (values["y"] - 10) / 10, stats.norm(5, 2).cdf(values["z"])):
        assert sorted((probability * 64).astype(int)) == list(range(64))


@pytest.mark.parametrize("sample_values", SAMPLERS)
def test_unsatisfiable_constraints_raise_an_input_error(sample_values):
    with pytest.raises(InputError, match="constraints: only 0 of"):
        sample_values(SPACE.with_overrides(constraints=["x > 2"]), 10, 0)


def test_grid_spans_the_bounds_and_counts_the_points_that_constraints_exclude():
    axes = sampling.compute_grid_levels(TRIANGLE_SPACE, 3, {"x": 6})
    values, excluded_count = sampling.build_grid(TRIANGLE_SPACE, axes)
    full_grid = product([0, 0.2, 0.4, 0.6, 0.8, 1], [10, 15, 20], [-1, 5, 11], [0, 1, 2], [7])
    expected = [row for row in full_grid if row[1] < 10 + 10 * row[0]]
    assert list(zip(*values.values(), strict=True)) == expected
    assert excluded_count == 6 * 27 - len(expected)


def test_grid_above_the_size_limit_raises_an_input_error():
    with pytest.raises(InputError, match="3,000,000,000 points"):
        sampling.build_grid(SPACE, sampling.compute_grid_levels(SPACE, 1000))


@given(st.lists(st.integers(1, 4), min_size=3, max_size=5), st.integers(2, 3), st.integers(0, 99))
def test_covering_array_covers_every_feasible_combination(sizes, strength, seed):
    rng = np.random.default_rng(seed)
    allowed_mask = rng.random([size if rng.random() < 0.6 else 1 for size in sizes]) < 0.6
    allowed_mask.flat[0] = True
    allowed_rows = list(map(tuple, np.argwhere(np.broadcast_to(allowed_mask, sizes))))
    rows = list(map(tuple, build_covering_array(sizes, strength, rng, allowed_mask)))
    assert set(rows) <= set(allowed_rows)
    assert get_combinations(rows, strength) == get_combinations(allowed_rows, strength)


def test_covering_design_omits_only_combinations_that_the_constraints_exclude():
    # No constraint names both x and kind, but together they forbid a cone at x = 0.
    space = SPACE.with_overrides(constraints=["x > 0 or y > 15", "kind != cone or y < 20"])
    axes = sampling.compute_grid_levels(space)
    rows = list(zip(*sampling.build_covering_design(space, axes, 2, 0).values(), strict=True))
    allowed_rows = list(zip(*sampling.build_grid(space, axes)[0].values(), strict=True))
    assert get_combinations(rows, 2) == get_combinations(allowed_rows, 2)
    assert ((0, 3), (0, 1)) not in get_combinations(rows, 2)
    assert len(rows) < len(allowed_rows) / 3


def test_covering_array_is_at_most_50_percent_larger_than_the_smallest_known():
    assert len(build_covering_array([3] * 13, 2, np.random.default_rng(0))) <= 1.5 * 15


def test_mutations_have_the_step_as_standard_deviation_and_respect_the_bounds():
    parent = SPACE.read({"x": 0.5, "y": 20, "kind": "cone", "fixed": 9})
    values = sampling.sample_mutations(SPACE, parent, 5000, 0, 0.1)
    assert (values["x"].mean(), values["x"].std()) == pytest.approx((0.5, 0.1), abs=0.005)
    assert values["y"].max() < 20
    assert 20 - values["y"].mean() == pytest.approx(np.sqrt(2 / np.pi), rel=0.05)  # a half-normal
    assert (values["kind"] != 1).mean() == pytest.approx(0.1 * 2 / 3, abs=0.015)
    assert (values["fixed"] == 9).all()


def test_mutations_center_on_an_out_of_range_parent_unless_the_range_is_overridden():
    space = SPACE.with_overrides({"kind": ["car", "cone"]})
    parent = space.read({"x": -3, "y": 50, "kind": "truck", "fixed": 9})
    values = sampling.sample_mutations(space, parent, 1000, 0, 0.1, overridden_names=["Y", "fixed"])
    assert values["x"].mean() == pytest.approx(-3 + 0.1 * np.sqrt(2 / np.pi), abs=0.01)
    assert (values["kind"] == 2).mean() > 0.9
    assert values["y"].max() < 20
    assert set(values["fixed"]) == {7}
