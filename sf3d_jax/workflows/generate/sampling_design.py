"""The sampling design of `generate`: the method and its settings."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from sf3d_jax.core.config.base import CASE_INSENSITIVE, MAX_SEED, Settings, normalize_key
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues

SAMPLERS = {
    "sobol": sampling.sample_sobol,
    "lhs": sampling.sample_latin_hypercube,
    "random": sampling.sample_random,
}
METHODS_BY_KEY = {  # the keys that only some methods use
    "count": (*SAMPLERS, "mutation"),
    "levels": ("grid", "covering"),
    "strength": ("covering",),
    "mutate": ("mutation",),
    "step": ("mutation",),
}


def _parse_count(value: Any) -> Any:
    """Convert a numeric string to a float, so that `1e5` is a valid count."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


SamplingMethod = Annotated[
    Literal["sobol", "lhs", "random", "grid", "covering", "mutation"],
    BeforeValidator(lambda name: "lhs" if normalize_key(name).startswith("latin") else name),
    CASE_INSENSITIVE,
]
LevelCount = Annotated[int, Field(ge=1, le=10_000)]


class SamplingDesign(Settings):
    """Settings that select which scenarios `generate` samples."""

    method: SamplingMethod = "sobol"
    """Sampling method."""
    count: Annotated[int, Field(ge=1, le=sampling.MAX_SCENARIOS), BeforeValidator(_parse_count)] = (
        1024
    )
    """Number of scenarios, for `sobol`, `lhs`, `random` and `mutation`."""
    seed: int = Field(0, ge=0, le=MAX_SEED - sampling.MAX_SCENARIOS)
    """Random seed."""
    levels: LevelCount = sampling.DEFAULT_LEVEL_COUNT
    """Number of values per parameter, for `grid` and `covering`."""
    levels_of: dict[str, LevelCount] = Field({})
    """Overrides of `levels`, by parameter name."""
    strength: int = Field(2, ge=1, le=3)
    """Number of parameters whose value combinations a `covering` design covers."""
    mutate: int | None = None
    """Id of the stored scenario to mutate."""
    step: float = Field(0.1, gt=0, le=1)
    """Mutation step size, in the unit cube of the parameter space."""

    @model_validator(mode="after")
    def _check_keys_match_method(self) -> Self:
        for key in self.model_fields_set:
            methods = METHODS_BY_KEY.get(key.removesuffix("_of"), (self.method,))
            if self.method not in methods:
                raise ValueError(
                    f"{key}: requires method {' or '.join(methods)}, got {self.method}"
                )
        if self.method == "mutation" and self.mutate is None:
            raise ValueError("mutate: method mutation requires the id of a stored scenario")
        return self

    def sample_scenarios(self, space: ParameterSpace) -> tuple[ParameterValues, np.ndarray, int]:
        """Return the values, their seeds, and the number of grid points that violate a constraint.

        Each random sample has a different seed. Grid points share one seed, so that they differ
        only in their parameters.
        """
        if self.method in SAMPLERS:
            values = SAMPLERS[self.method](space, self.count, self.seed)
            return values, self.seed + np.arange(self.count), 0
        axes = sampling.compute_grid_levels(space, self.levels, self.levels_of)
        if self.method == "grid":
            values, excluded_count = sampling.build_grid(space, axes)
        else:
            values = sampling.build_covering_design(space, axes, self.strength, self.seed)
            excluded_count = 0
        return values, np.full(len(values["friction"]), self.seed), excluded_count

    def sample_mutations(
        self, space: ParameterSpace, parent: ParameterValues, overridden_names: Collection[str]
    ) -> ParameterValues:
        return sampling.sample_mutations(
            space, parent, self.count, self.seed, self.step, overridden_names
        )
