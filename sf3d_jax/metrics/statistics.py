"""Confidence intervals: bootstrap over worlds, t over training seeds, and for probabilities.

SciPy is imported lazily, because it is slow to import and most evaluations do not need it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.metrics.resampling import RESAMPLE_COUNT, resample_sums

CONFIDENCE_LEVEL = 0.95
TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2
MAX_BATCH_SIZE = 2**23  # floats in the input or the output of one matrix product

WorldValueLoader = Callable[[], FloatArray]  # returns `[world, ...]`; must be hashable


@dataclass(frozen=True)
class IntervalEstimate:
    """A value and its 95% interval over worlds. A policy family averages its training seeds."""

    value: float
    low: float
    high: float
    seeds: tuple[float, ...] = ()  # the value of each training seed of a policy family
    seed_low: float | None = None  # the t interval over those seeds
    seed_high: float | None = None

    def add_seed_interval(self, values: Sequence[float]) -> IntervalEstimate:
        seed_count = len(values)
        if seed_count < 2:
            return self
        from scipy.special import stdtrit

        mean = float(np.mean(values))
        standard_error = np.std(values, ddof=1) / math.sqrt(seed_count)
        half_width = float(stdtrit(seed_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * standard_error)
        return dataclasses.replace(
            self,
            seeds=tuple(map(float, values)),
            seed_low=mean - half_width,
            seed_high=mean + half_width,
        )


@dataclass(frozen=True, eq=False)
class Statistic:
    """A function of sums over worlds. Nothing is loaded or resampled until it is estimated.

    Both functions take the sums of each loader, `[sample, ...]`, as positional arguments.
    """

    loaders: Sequence[WorldValueLoader]
    function: Callable[..., FloatArray]  # returns `[sample]`, with NaN where undefined
    seed_function: Callable[..., FloatArray] | None = None  # returns `[training seed, sample]`

    def compute_value(self) -> float:
        """Return the point estimate without resampling, or NaN if it is undefined."""
        sums = (load_values().sum(axis=0, keepdims=True) for load_values in self.loaders)
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(self.function(*sums)[0])

    def compute_estimate(self) -> IntervalEstimate | None:
        """Return the value with its intervals. For many statistics, use `estimate_statistics`."""
        return estimate_statistics([self])[self]


EstimatesByStatistic = Mapping[Statistic, IntervalEstimate | None]


def estimate_statistics(statistics: Iterable[Statistic]) -> EstimatesByStatistic:
    """Estimate statistics of the same worlds. An undefined statistic maps to None.

    All share one matrix product with the resamples, in which equal loaders appear once. Only
    inputs that exceed `MAX_BATCH_SIZE` are split into several products, which bounds the memory.
    """
    estimates: dict[Statistic, IntervalEstimate | None] = {}
    batch: list[Statistic] = []
    inputs: dict[WorldValueLoader, FloatArray] = {}
    batch_size = 0
    for statistic in statistics:
        batch.append(statistic)
        for load_values in statistic.loaders:
            if load_values not in inputs:
                values = inputs[load_values] = load_values()
                batch_size += values[0].size * max(len(values), RESAMPLE_COUNT)
        if batch_size >= MAX_BATCH_SIZE:
            estimates |= _estimate_batch(batch, inputs)
            batch, inputs = [], {}
            batch_size = 0
    if batch:
        estimates |= _estimate_batch(batch, inputs)
    return estimates


def estimate_bootstrap(
    world_values: FloatArray, function: Callable[[FloatArray], FloatArray]
) -> IntervalEstimate | None:
    """Estimate `function` of the sums of `world_values`, `[world, ...]`, over its first axis."""
    return Statistic([lambda: world_values], function).compute_estimate()


def _estimate_batch(
    statistics: Sequence[Statistic], inputs: Mapping[WorldValueLoader, FloatArray]
) -> EstimatesByStatistic:
    columns = [values.reshape(len(values), -1).T for values in inputs.values()]
    offsets = np.cumsum([len(block) for block in columns])
    matrix = np.concatenate(columns, out=np.empty((offsets[-1], columns[0].shape[1])))
    blocks = np.split(resample_sums(matrix), offsets[:-1])
    sums = {
        load_values: block.T.reshape(-1, *values.shape[1:])
        for (load_values, values), block in zip(inputs.items(), blocks, strict=True)
    }
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            statistic: _build_estimate(
                statistic, [sums[load_values] for load_values in statistic.loaders]
            )
            for statistic in statistics
        }


def _build_estimate(statistic: Statistic, sums: Sequence[FloatArray]) -> IntervalEstimate | None:
    """Sample 0 of `sums` is over the original worlds, and the others are over the resamples."""
    samples = statistic.function(*sums)
    interval = _compute_world_interval(samples[1:])
    if interval is None or not math.isfinite(samples[0]):
        return None
    estimate = IntervalEstimate(float(samples[0]), *interval)
    if statistic.seed_function is None:
        return estimate
    seed_values = statistic.seed_function(*(values[:1] for values in sums))
    return estimate.add_seed_interval(seed_values[np.isfinite(seed_values)].tolist())


def _compute_world_interval(samples: FloatArray) -> tuple[float, float] | None:
    """Return the percentile interval of the `samples` that are not NaN, or None if all are.

    This equals `np.quantile(..., method="inverted_cdf")`, whose overhead exceeds the sort.
    """
    sorted_samples = np.sort(samples[~np.isnan(samples)])
    if not len(sorted_samples):
        return None
    lower_bound, upper_bound = (
        sorted_samples[math.ceil(len(sorted_samples) * quantile_level - 1)]
        for quantile_level in (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)
    )
    return float(lower_bound), float(upper_bound)


def compute_binomial_interval(failure_count: int, run_count: int) -> tuple[float, float]:
    """Return the Clopper-Pearson interval for `failure_count` failures in `run_count` trials."""
    from scipy.special import betaincinv

    success_count = run_count - failure_count
    lower_bound = (
        betaincinv(failure_count, success_count + 1, TAIL_PROBABILITY) if failure_count else 0.0
    )
    upper_level = 1 - TAIL_PROBABILITY
    upper_bound = (
        betaincinv(failure_count + 1, success_count, upper_level) if success_count > 0 else 1.0
    )
    return float(lower_bound), float(upper_bound)


def compute_zero_event_bound(exposure: float) -> float:
    """Return the upper Poisson confidence bound of a rate, given no events in `exposure`."""
    return -math.log(TAIL_PROBABILITY) / exposure


def compute_lognormal_interval(value: float, relative_error: float) -> tuple[float, float]:
    """Return the log-normal interval around `value` with standard error `relative_error`."""
    from scipy.special import ndtri

    factor = math.exp(-ndtri(TAIL_PROBABILITY) * relative_error)
    return value / factor, value * factor
