"""The settings of a failure search."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sf3d_jax.core.config.base import MAX_SEED, Settings, split_names, suggest_name
from sf3d_jax.workflows.search.estimators import ESTIMATORS, MIN_ESTIMATE_BUDGET
from sf3d_jax.workflows.search.methods import SEARCH_METHODS

MAX_BUDGET = 1_000_000
SEARCH_DEFAULTS = {"method": "bayesian", "budget": 1024}
ESTIMATE_DEFAULTS = {"method": "cross-entropy", "budget": 20_000, "batch": 2048}


class SearchSettings(Settings):
    """The settings of a search. The defaults depend on `estimate` and `method`."""

    estimate: bool = False
    """Whether to estimate the failure probability instead of maximizing risk."""
    method: str
    """Name of the search method or estimator."""
    budget: int = Field(ge=1, le=MAX_BUDGET)
    """Total cost limit, in simulation runs."""
    batch: int = Field(ge=2)
    """Number of runs per round."""
    rarest: float | None = Field(None, gt=0, le=0.5)
    """Minimum typicality (p-value) of a searched scenario."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Random seed of the search and its simulations."""
    keep: int = Field(100, ge=1, le=10_000)
    """Maximum number of failures to store."""
    boundary: Annotated[tuple[str, ...], BeforeValidator(split_names)] = ()
    """Up to two parameters to use as axes of the boundary figure."""

    @classmethod
    def parse_with_defaults(cls, **settings: object) -> Self:
        explicit_settings = {key: value for key, value in settings.items() if value is not None}
        explicit_settings = (
            ESTIMATE_DEFAULTS if explicit_settings.get("estimate") else SEARCH_DEFAULTS
        ) | explicit_settings
        method = SEARCH_METHODS[
            SEARCH_METHODS.find_name(str(explicit_settings["method"])) or "random"
        ]
        return cls.parse({"batch": method.default_batch_size} | explicit_settings)

    @field_validator("method")
    @classmethod
    def _validate_method(cls, value: str) -> str:
        if (name := SEARCH_METHODS.find_name(value)) is None:
            raise ValueError(
                f"unknown method {value[:100]!r}; {suggest_name(value.lower(), SEARCH_METHODS)}"
            )
        return name

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        method = SEARCH_METHODS[self.method]
        if len(self.boundary) > 2:
            raise ValueError(f"boundary: expected at most 2 parameters, not {len(self.boundary)}")
        if self.estimate and self.method not in ESTIMATORS:
            raise ValueError(
                f"method: {self.method} is not an estimator; use {' or '.join(ESTIMATORS)}"
            )
        if self.estimate and self.rarest:
            raise ValueError("rarest: cannot be combined with estimate, which covers all scenarios")
        if self.estimate and self.method != "random" and self.budget < MIN_ESTIMATE_BUDGET:
            raise ValueError(
                f"budget: an estimate requires at least {MIN_ESTIMATE_BUDGET:,} runs, "
                f"got {self.budget:,}"
            )
        if self.batch > method.max_batch_size:
            raise ValueError(
                f"batch: {self.method} allows at most {method.max_batch_size:,} runs, "
                f"got {self.batch:,}"
            )
        return self
