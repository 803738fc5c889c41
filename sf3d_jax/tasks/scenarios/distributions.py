"""The probability distribution of one scenario parameter, with its quantile function and CDF."""

import reprlib
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from sf3d_jax.core.config.base import Settings, to_number_list
from sf3d_jax.core.types import FloatArray

MAX_VALUES = 10_000
ValueList = Annotated[tuple[float, ...], Field(min_length=1, max_length=MAX_VALUES)]


class Distribution(Settings):
    """A uniform, truncated normal or discrete distribution.

    A single number is shorthand for a fixed value, and a pair for `low` and `high`.
    """

    low: float | None = None
    """Lower bound of the uniform or truncated normal distribution, in the parameter's unit."""
    high: float | None = None
    """Upper bound of the uniform or truncated normal distribution, in the parameter's unit."""
    mean: float | None = None
    """Mean of the normal distribution before truncation, or its median with `log`."""
    sd: float | None = Field(None, gt=0)
    """Standard deviation of the normal distribution, or of the logarithm with `log`."""
    log: bool = False
    """Whether the logarithm of the value is uniform or normal, rather than the value itself."""
    values: ValueList | None = None
    """Support of a discrete distribution. It can be combined only with `weights`."""
    weights: ValueList | None = None
    """Positive relative weight of each of `values`. The default is equal weights."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, Mapping | Distribution):
            return value
        items: Any = to_number_list(value)
        if not isinstance(items, list | tuple) or len(items) not in (1, 2):
            raise ValueError(
                "must be a number, [low, high], {mean: ..., sd: ...} or {values: [...]}, "
                f"got {reprlib.repr(value)}"
            )
        return {"values": items} if len(items) == 1 else {"low": items[0], "high": items[1]}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        explicit_values = [
            number for number in (self.low, self.high, self.mean) if number is not None
        ]
        if self.values is not None and (explicit_values or self.sd or self.log):
            keys = self.model_dump(exclude_defaults=True, exclude={"values", "weights"})
            raise ValueError(f"values can be combined only with weights, got {', '.join(keys)}")
        if self.values is not None and len(set(self.values)) < len(self.values):
            [(duplicate_value, _)] = Counter(self.values).most_common(1)
            raise ValueError(
                f"values contains a duplicate ({duplicate_value:g}); increase its weight instead"
            )
        if self.weights and (len(self.weights) != len(self.values or ()) or min(self.weights) <= 0):
            raise ValueError(
                "weights: must be one positive number for each value, "
                f"got {reprlib.repr(self.weights)} for {len(self.values or ())} values"
            )
        if (self.mean is None) != (self.sd is None):
            raise ValueError(
                "a normal distribution requires both mean and sd, "
                f"got mean={self.mean}, sd={self.sd}"
            )
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be less than high ({self.high:g})")
        if self.log and min(explicit_values, default=1) <= 0:
            raise ValueError(
                "low, high and mean must be positive when log is true, "
                f"got low={self.low}, high={self.high}, mean={self.mean}"
            )
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        if self.values is not None:
            return min(self.values), max(self.values)
        assert self.low is not None and self.high is not None
        return self.low, self.high

    @property
    def is_fixed(self) -> bool:
        return self.values is not None and len(self.values) == 1

    def compute_quantile(self, probability: ArrayLike) -> FloatArray:
        """Return the value at the cumulative `probability`, which is in [0, 1]."""
        if self.values is not None:
            index = np.searchsorted(self._cumulative_weights[1:-1], probability, side="right")
            return np.asarray(self.values, float)[index]
        low, high = map(self._apply_scale, self.bounds)
        if self.sd:
            value = self._truncated_normal.ppf(probability)
        else:
            value = low + (high - low) * np.asarray(probability)
        return np.clip(np.exp(value) if self.log else value, *self.bounds)

    def compute_cdf(self, value: ArrayLike) -> FloatArray:
        """Invert `compute_quantile` at the point of the support that is nearest to `value`.

        A discrete value maps to the midpoint of its probability interval.
        """
        if self.values is not None:
            index = np.abs(np.asarray(value, float)[..., None] - self.values).argmin(-1)
            return (self._cumulative_weights[index] + self._cumulative_weights[index + 1]) / 2
        low, high = map(self._apply_scale, self.bounds)
        scaled_value = self._apply_scale(np.clip(value, *self.bounds))
        return (
            self._truncated_normal.cdf(scaled_value)
            if self.sd
            else (scaled_value - low) / (high - low)
        )

    def _apply_scale(self, value: Any) -> Any:
        return np.log(value) if self.log else value

    @property
    def _truncated_normal(self) -> Any:
        mean = self._apply_scale(self.mean)
        low, high = ((self._apply_scale(bound) - mean) / self.sd for bound in self.bounds)
        from scipy.stats import truncnorm  # imported lazily because it takes 0.5 s

        return truncnorm(low, high, mean, self.sd)

    @property
    def _cumulative_weights(self) -> FloatArray:
        partial_sums = np.cumsum([0.0, *(self.weights or [1.0] * len(self.values or ()))])
        return partial_sums / partial_sums[-1]
