"""Mixed-traffic settings: the vehicles under test, and the controller of the other vehicles."""

import math
import reprlib
from typing import Annotated, Any, Self

import jax.numpy as jnp
from pydantic import BeforeValidator, Field, model_validator

from sf3d_jax.core.arrays import fold_in, sample_uniform
from sf3d_jax.core.config.base import MAX_SEED, Fraction, NameString, Settings, to_number_list
from sf3d_jax.core.geometry.neighbors import get_vehicle_indices
from sf3d_jax.sim.scene.scene import Scene

TESTED_DRIVER, BACKGROUND_DRIVER = 0, 1  # values of `Actors.driver`: controller indices in a `Team`

VehicleIndices = Annotated[
    tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(to_number_list), Field(min_length=1)
]


class MixedTrafficConfig(Settings):
    """The vehicles under test. With neither `share` nor `vehicles`, there is one per world."""

    among: NameString
    """The background controller, which drives the vehicles that are not under test."""
    share: Fraction | None = None
    """Fraction of the vehicles under test, sampled from each world's seed. Default: one vehicle."""
    vehicles: VehicleIndices | None = None
    """Indices of the vehicles under test, in all worlds. Mutually exclusive with `share`."""

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if self.share is not None and self.vehicles is not None:
            raise ValueError(
                "set share or vehicles, not both; "
                f"got share={self.share:g}, vehicles={reprlib.repr(self.vehicles)}"
            )
        return self

    def count_tested(self, vehicle_count: int) -> int:
        """Return the number of vehicles under test, out of `vehicle_count`."""
        if self.vehicles:
            return len(set(self.vehicles))
        return 1 if self.share is None else math.floor(self.share * vehicle_count + 0.5)

    def check_vehicle_count(self, vehicle_count: int) -> None:
        if self.vehicles and max(self.vehicles) >= vehicle_count:
            raise ValueError(
                f"mixed.vehicles: must be from 0 to {vehicle_count - 1}, not {max(self.vehicles)}"
            )
        if not self.count_tested(vehicle_count):
            raise ValueError(
                f"mixed.share: {self.share:g} of {vehicle_count} vehicles rounds to 0; "
                f"use at least {math.ceil(500 / vehicle_count) / 1000:g}"
            )

    def assign_controllers(self, scene: Scene) -> Scene:
        """Return `scene` with `actors.driver` set. A larger `share` selects a superset.

        If `scene` already has drivers, only its vehicles under test are candidates, and without
        `share` the first of them is selected.
        """
        route = scene.actors.route
        previous_driver = scene.actors.driver
        # No control or sensor step index reaches MAX_SEED, so no controller uses this key.
        random_ranks: Any = sample_uniform(fold_in(scene.key, MAX_SEED), [len(route)])
        tested_count: Any = self.count_tested(len(route))
        if previous_driver is not None:
            tested_counts = [max(self.count_tested(count), 1) for count in range(len(route) + 1)]
            tested_count = jnp.array(tested_counts)[(previous_driver == TESTED_DRIVER).sum(axis=0)]
            candidate_ranks = 0.0 if self.share is None else random_ranks
            random_ranks = jnp.where(previous_driver == TESTED_DRIVER, candidate_ranks, 2.0)
        is_tested = random_ranks.argsort(axis=0).argsort(axis=0) < tested_count
        if self.vehicles:
            is_tested = jnp.isin(get_vehicle_indices(route), jnp.array(self.vehicles))
        driver = jnp.broadcast_to(
            jnp.where(is_tested, TESTED_DRIVER, BACKGROUND_DRIVER), route.shape
        )
        return scene.replace(actors=scene.actors.replace(driver=driver.astype(route.dtype)))
