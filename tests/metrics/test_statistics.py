"""Tests of bootstrap intervals, seed intervals and the hazard ratio."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sf3d_jax.metrics import resampling, statistics
from sf3d_jax.metrics.statistics import (
    IntervalEstimate,
    Statistic,
    estimate_bootstrap,
    estimate_statistics,
)
from sf3d_jax.workflows.results.hazard import define_hazard, estimate_hazard


def estimate_hazard_ratio(failure_counts, time_at_risk):
    return estimate_hazard(define_hazard(failure_counts, time_at_risk))


def estimate_ratio(numerator, denominator=1):
    world_values = np.stack(np.broadcast_arrays(numerator, denominator), -1, dtype=float)
    return estimate_bootstrap(world_values, lambda totals: totals[:, 0] / totals[:, 1])


@pytest.mark.parametrize("world_count", [300, 3000])  # 3000 needs several resampling blocks
def test_intervals_match_scipy_percentile_bootstrap(world_count):
    rng = np.random.default_rng(0)
    numerator, denominator = -rng.geometric(0.4, world_count), rng.uniform(0.1, 5, world_count)
    for divisor in (np.ones(world_count), denominator):
        expected = stats.bootstrap(
            (numerator, divisor),
            lambda numerators, denominators, axis: numerators.sum(axis) / denominators.sum(axis),
            paired=True,
            method="percentile",
            n_resamples=3000,
            rng=1,
        ).confidence_interval
        actual, width = estimate_ratio(numerator, divisor), expected.high - expected.low
        assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=0.06 * width)


@pytest.mark.parametrize(("max_batch_size", "max_cache_bytes"), [(2**23, 2**28), (10_000, 0)])
def test_batched_intervals_equal_quantiles_of_explicitly_resampled_worlds(
    monkeypatch, max_batch_size, max_cache_bytes
):
    monkeypatch.setattr(statistics, "MAX_BATCH_SIZE", max_batch_size)
    monkeypatch.setattr(resampling, "MAX_CACHE_BYTES", max_cache_bytes)
    world_count = 37
    arrays = np.random.default_rng(1).uniform(1, 2, (5, world_count, 2))
    arrays[1, :, 1] = 12  # a constant column
    arrays[2, 2:] = 0  # undefined in the resamples that miss worlds 0 and 1
    loaders = [array.copy for array in arrays]

    def subtract_ratios(first_sums, second_sums):
        return first_sums[:, 0] / first_sums[:, 1] - second_sums[:, 0] / second_sums[:, 1]

    batch = [Statistic([load_values, loaders[0]], subtract_ratios) for load_values in loaders]
    estimates = estimate_statistics(batch)
    indices = np.random.default_rng(0).integers(world_count, size=(2000, world_count))
    for statistic, array in zip(batch, arrays, strict=True):
        with np.errstate(invalid="ignore"):
            samples = subtract_ratios(array[indices].sum(1), arrays[0][indices].sum(1))
        levels = [statistics.TAIL_PROBABILITY, 1 - statistics.TAIL_PROBABILITY]
        expected = np.nanquantile(samples, levels, method="inverted_cdf")
        estimate = estimates[statistic]
        assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-12)
        assert estimate.value == pytest.approx(statistic.compute_value(), abs=1e-12)


def test_bootstrap_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    # Vehicles in a world are correlated, so resampling vehicles would undercover.
    samples = rng.binomial(12, rng.beta(0.5, 2, (1000, 200)))
    is_covered = [estimate.low <= 2.4 <= estimate.high for estimate in map(estimate_ratio, samples)]
    assert 0.93 < np.mean(is_covered) < 0.97


@given(st.lists(st.integers(-12, 12), min_size=1, max_size=80))
def test_interval_contains_the_sample_mean(differences):
    estimate = estimate_ratio(differences)
    assert estimate.value == pytest.approx(np.mean(differences))
    assert min(differences) <= estimate.low <= estimate.value <= estimate.high <= max(differences)


def test_ratio_with_zero_denominator_is_none():
    assert estimate_ratio([0, 0], [0, 0]) is None
    assert estimate_ratio([3, 0], [1, 0]) == IntervalEstimate(3, 3, 3)


def test_seed_interval_matches_scipy_and_has_95_percent_coverage():
    samples = np.random.default_rng(0).normal(0.3, 0.2, (2000, 4))
    estimates = [IntervalEstimate(0, 0, 0).add_seed_interval(seeds) for seeds in samples]
    expected = stats.ttest_1samp(samples[0], 0).confidence_interval()
    assert (estimates[0].seed_low, estimates[0].seed_high) == pytest.approx(tuple(expected))
    assert (
        0.935
        < np.mean([estimate.seed_low <= 0.3 <= estimate.seed_high for estimate in estimates])
        < 0.965
    )


def simulate_failures(rng, true_ratio, base_rate=0.02, exposure_rate=0.05, world_count=200):
    """Simulate 30 s in which the failure rate is multiplied by `true_ratio` at a random onset."""
    onset_time = rng.exponential(1 / exposure_rate, (world_count, 12))
    unexposed_lifetime, exposed_lifetime = (
        rng.exponential(1 / hazard_rate, onset_time.shape)
        for hazard_rate in (base_rate, base_rate * true_ratio)
    )
    failure_time = np.where(
        unexposed_lifetime < onset_time, unexposed_lifetime, onset_time + exposed_lifetime
    )
    end_time = np.minimum(failure_time, 30)
    has_failed, is_exposed = failure_time < 30, end_time > onset_time
    unexposed_time = np.minimum(end_time, onset_time)
    columns = (
        (has_failed & is_exposed, has_failed & ~is_exposed),
        (end_time - unexposed_time, unexposed_time),
    )
    failure_counts, time_at_risk = (
        np.stack([values.sum(1) for values in pair], -1)[:, None] for pair in columns
    )
    return (
        failure_counts,
        time_at_risk,
        has_failed[is_exposed].mean() / has_failed[~is_exposed].mean(),
    )


@pytest.mark.parametrize("true_ratio", [1, 12])
def test_hazard_ratio_is_unbiased_and_its_interval_has_nominal_coverage(true_ratio):
    rng = np.random.default_rng(0)
    ratios = [
        estimate_hazard_ratio(*simulate_failures(rng, true_ratio)[:2]).ratio for _ in range(400)
    ]
    assert np.mean([estimate.value for estimate in ratios]) == pytest.approx(true_ratio, rel=0.02)
    assert (
        0.92 < np.mean([estimate.low <= true_ratio <= estimate.high for estimate in ratios]) < 0.98
    )


def test_time_at_risk_removes_immortal_time_bias():
    failure_counts, time_at_risk, ever_exposed_ratio = simulate_failures(
        np.random.default_rng(0), 1.5, world_count=2000
    )
    assert (
        ever_exposed_ratio < 0.8
        and estimate_hazard_ratio(failure_counts, time_at_risk).ratio.low > 1.3
    )


def test_stratification_removes_confounding_by_road_condition():
    rng = np.random.default_rng(0)
    dry_sample, icy_sample = (
        simulate_failures(rng, 1, 0.002, 0.005, 1000),
        simulate_failures(rng, 1, 0.05, 0.3, 1000),
    )
    failure_counts, time_at_risk = (
        np.concatenate(pair, axis=1) for pair in zip(dry_sample[:2], icy_sample[:2], strict=True)
    )
    assert (
        estimate_hazard_ratio(
            failure_counts.sum(1, keepdims=True), time_at_risk.sum(1, keepdims=True)
        ).ratio.low
        > 3
    )
    assert estimate_hazard_ratio(failure_counts, time_at_risk).ratio.value == pytest.approx(
        1, abs=0.06
    )


def test_too_few_failures_give_counts_without_a_ratio():
    hazard = estimate_hazard_ratio(np.array([[[4.0, 50]]]), np.array([[[10.0, 900]]]))
    assert (hazard.ratio, hazard.exposed_failure_count, hazard.unexposed_time) == (None, 4, 900)
