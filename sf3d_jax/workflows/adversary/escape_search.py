"""A search over simulated ego maneuvers for one that avoids a crash."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import qmc

from sf3d_jax.core.tree_util import concatenate_batches
from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.physics.vehicle import GRAVITY
from sf3d_jax.tasks.scenarios.extensions import POST_CRASH_DURATION, EscapeExtension
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.sampling import take_values
from sf3d_jax.tasks.scenarios.task import EGO_INDEX
from sf3d_jax.workflows.sweep.config import load_sweep_config
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

DEFAULT_LEAD_TIME = 1.5  # s before the crash
CUMULATIVE_MANEUVER_COUNTS = (2, 12, 48, 140)  # maneuvers evaluated by the end of each round
CRASH_BATCH_SIZE = 1024  # crashes whose trajectories are in memory at once
FULL_PEDAL_SENTINEL = 3.0  # friction fraction that denotes full braking
# Longitudinal and lateral friction fractions, leftward offset in m, and pedal delay in s.
BASIC_MANEUVERS = (
    (-0.9, 1, 0, 0),
    (-FULL_PEDAL_SENTINEL, 1, 0, 0),
    (0, 1, 0, 0),
    (0.45, 1, 0, 0),
    *(
        (longitudinal_fraction, lateral_fraction, target_offset, 0)
        for longitudinal_fraction, lateral_fraction in ((0, 0.9), (-0.6, 0.7))
        for target_offset in (3, -1.6, 1.6, -3)
    ),
)


def build_escape_maneuvers() -> FloatArray:
    """Return maneuvers `[4, maneuver]`: `BASIC_MANEUVERS`, followed by Sobol samples."""
    samples = qmc.Sobol(4, rng=0).random(CUMULATIVE_MANEUVER_COUNTS[-1] - len(BASIC_MANEUVERS))
    samples = qmc.scale(samples, [-1.1, 0.3, -4, -1], [0.6, 1.4, 4, 1])
    samples[:, 3] = np.maximum(samples[:, 3], 0)
    return np.r_[BASIC_MANEUVERS, samples].T


@dataclass(frozen=True)
class EscapeSearchResult:
    """The search result for each crash. A false `is_found` does not prove that no escape exists."""

    is_found: NDArray[np.bool_]
    values: ParameterValues  # the scenario with the escape, or with the last maneuver evaluated
    attempt_count: NDArray[np.int_]  # number of maneuvers evaluated


class EscapeSearch:
    """Searches for escapes while other actors follow their scripts or recorded adversary actions.

    An escape is valid if the scenario, simulated again from the start with it, has no failure until
    3 s after the crash time. That scenario belongs to `escape_sweep` and can be stored.
    """

    def __init__(self, sweep: Sweep) -> None:
        config = load_sweep_config(sweep.config, add=(*sweep.config.add, EscapeExtension.name))
        self.base_sweep = sweep
        self.escape_sweep = Sweep(config, sweep.controller, sweep.base_family)

    @cached_property
    def _idm_sweep(self) -> Sweep:
        """The escape sweep with IDM, which is cheaper; an escape overrides the controller."""
        if self.escape_sweep.config.controller == "idm":
            return self.escape_sweep
        config = load_sweep_config(self.escape_sweep.config, controller="idm")
        return Sweep(config, family=self.escape_sweep.base_family)

    def find_escapes(
        self,
        values: ParameterValues,
        seeds: ArrayLike,
        crash_times: ArrayLike,
        lead_time: ArrayLike = DEFAULT_LEAD_TIME,
    ) -> EscapeSearchResult:
        """Search for an escape from each crash, starting `lead_time` s before `crash_times` (s).

        The maneuver takes over the ego at the first frame within `lead_time` of the crash.
        """
        seeds, crash_times, lead_time = np.broadcast_arrays(seeds, crash_times, lead_time)
        results = [
            self._search_batch(
                take_values(values, batch), seeds[batch], crash_times[batch], lead_time[batch]
            )
            for batch in (
                slice(start_index, start_index + CRASH_BATCH_SIZE)
                for start_index in range(0, len(seeds), CRASH_BATCH_SIZE)
            )
        ]
        return EscapeSearchResult(*concatenate_batches(results))

    def _search_batch(
        self,
        values: ParameterValues,
        seeds: np.ndarray,
        crash_times: FloatArray,
        lead_time: FloatArray,
    ) -> tuple:
        sweep = self.escape_sweep
        crash_count = len(seeds)
        baseline_values = sweep.space.get_median_values(crash_count) | values
        takeover_frames = np.ceil((crash_times - lead_time) / sweep.frame_interval - 1e-6)
        frame_indices = np.maximum(takeover_frames, 0).astype(int)
        frames = sweep.film(baseline_values, seeds)
        takeover_episodes = jax.tree.map(
            lambda array: np.moveaxis(array[frame_indices, ..., np.arange(crash_count)], 0, -1),
            frames,
        )
        escape_times = {
            "escape_at": (frame_indices * sweep.frame_interval).round(6),
            "escape_until": (crash_times + POST_CRASH_DURATION).round(6),
        }
        values = {name: np.array(array) for name, array in (baseline_values | escape_times).items()}
        max_duration = (escape_times["escape_until"] - escape_times["escape_at"]).max()
        chunk_count = int(np.ceil(max_duration / self._idm_sweep.frame_interval)) + 1
        # `min_mu` is not finite before the first tick, so use the scenario's friction there.
        mu = takeover_episodes.outcome.min_mu[EGO_INDEX]
        friction_acceleration = GRAVITY * np.clip(
            np.where(np.isfinite(mu), mu, values["friction"]), 0.02, 1.0
        )

        is_found = np.zeros(crash_count, bool)
        attempt_counts = np.zeros(crash_count, int)
        maneuvers = build_escape_maneuvers()
        for start_index, end_index in zip(
            (0, *CUMULATIVE_MANEUVER_COUNTS), CUMULATIVE_MANEUVER_COUNTS, strict=False
        ):
            if not len(unresolved_indices := np.flatnonzero(~is_found)):
                break
            crash_indices = np.repeat(unresolved_indices, end_index - start_index)
            maneuver_indices = np.tile(np.arange(start_index, end_index), len(unresolved_indices))
            candidates = take_values(values, crash_indices) | _build_maneuver_values(
                maneuvers[:, maneuver_indices],
                friction_acceleration[crash_indices],
                takeover_episodes.state.cursor.offset[EGO_INDEX, crash_indices],
            )
            initial_episodes = jax.tree.map(
                lambda array: array[..., crash_indices],  # noqa: B023
                takeover_episodes,
            )
            metrics = self._idm_sweep.resume_episodes(
                candidates, seeds[crash_indices], initial_episodes, chunk_count
            )
            costs = np.where(metrics.failed, np.inf, metrics.risk).reshape(
                len(unresolved_indices), -1
            )
            best_indices = np.arange(len(unresolved_indices)) * (
                end_index - start_index
            ) + costs.argmin(1)
            for name, array in take_values(candidates, best_indices).items():
                values[name][unresolved_indices] = array
            attempt_counts[unresolved_indices] = end_index
            if len(promising_indices := unresolved_indices[np.isfinite(costs.min(1))]):
                promising_values = take_values(values, promising_indices)
                is_found[promising_indices] = ~sweep.run(
                    promising_values, seeds[promising_indices]
                ).failed
        return is_found, values, attempt_counts


def _build_maneuver_values(
    maneuvers: FloatArray, friction_acceleration: FloatArray, offset: FloatArray
) -> ParameterValues:
    longitudinal_fraction, lateral_fraction, target_offset, delay = maneuvers
    # A half cosine over d meters in t seconds has a peak acceleration of pi² d / (2 t²).
    distance = np.maximum(np.abs(target_offset - offset), 1.0)
    duration = np.pi * np.sqrt(distance / (2 * lateral_fraction * friction_acceleration))
    acceleration = np.where(
        longitudinal_fraction == -FULL_PEDAL_SENTINEL,
        -20.0,
        longitudinal_fraction * friction_acceleration,
    )
    return {
        "escape_acceleration": acceleration.round(3),
        "escape_delay": delay.round(3),
        "escape_offset": target_offset.round(3),
        "escape_seconds": np.clip(duration, 0.1, 60).round(3),
    }
