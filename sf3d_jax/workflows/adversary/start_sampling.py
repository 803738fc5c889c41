"""Sampling and validation of the initial scenarios (starts) of adversary training."""

import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.tasks.scenarios.common_parameters import ROAD_PARAMETERS
from sf3d_jax.tasks.scenarios.extensions import get_nominal_speed
from sf3d_jax.tasks.scenarios.parameter_space import ParameterSpace, ParameterValues
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

MAX_ROAD_ATTEMPTS = 64  # per road variant, to satisfy the constraints
MIN_ADVERSARY_SPEED = 0.11  # m/s; templates give a stationary actor a nominal speed of 0.1


def sample_starts(
    space: ParameterSpace, start_count: int, road_count: int, seed: int
) -> ParameterValues:
    """Sample `start_count` starts and repeat each `road_count` times, resampling the road."""
    values = (
        sampling.sample_sobol(space, start_count, seed)
        if space.free_names
        else space.from_unit_cube(np.zeros((0, start_count)))
    )
    values = sampling.take_values(values, np.repeat(np.arange(start_count), road_count))
    if road_count > 1 and not set(ROAD_PARAMETERS) & set(space.free_names):
        raise InputError("choose_road: requires a distribution for friction, grade or water")
    rng = np.random.default_rng(seed)
    is_accepted = np.arange(start_count * road_count) % road_count == 0
    for _ in range(MAX_ROAD_ATTEMPTS if road_count > 1 else 0):
        samples = space.from_unit_cube(
            rng.random((len(space.free_names), start_count * road_count))
        )
        candidates = values | {
            name: np.where(is_accepted, values[name], samples[name]) for name in ROAD_PARAMETERS
        }
        is_feasible = space.compute_violation(candidates) <= 0
        values |= {
            name: np.where(is_feasible, candidates[name], values[name]) for name in ROAD_PARAMETERS
        }
        is_accepted |= is_feasible
    return values


def check_starts(sweep: Sweep, starts: ParameterValues, seeds: np.ndarray) -> None:
    """Raise `InputError` if an adversary cannot be trained on `starts`."""
    if not sweep.base_family.is_traceable:
        raise InputError(
            f"{sweep.base_family.name}: an adversary requires a JAX-traceable template"
        )
    if not starts["adversary"].all():
        raise InputError("parameters.adversary: must be on to train an adversary")
    max_speed = 0.0
    for batch in sweep.executor.split_batches(len(seeds)):
        scene, _ = sweep.build_worlds(sampling.take_values(starts, batch), seeds[batch])
        actors = sweep.executor.gather_to_host(scene.actors, len(seeds[batch]))
        max_speed = max(max_speed, float(get_nominal_speed(actors).max()))
    if max_speed < MIN_ADVERSARY_SPEED:
        raise InputError(
            f"{sweep.base_family.name}: the second actor is stationary, so an adversary has no "
            "speed range; choose another template or method"
        )
    sweep.run(starts, seeds)  # raises if actors overlap at a start
