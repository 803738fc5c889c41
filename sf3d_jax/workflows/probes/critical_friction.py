"""The critical friction probe: the friction at which a world's passage count first drops."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator
from sf3d_jax.workflows.results.metrics import METRICS, CellRows

MIN_FRICTION = 0.02
COARSE_STRIDE = 8  # levels per coarse step; consecutive levels differ by 3%
COARSE_STEP_COUNT = 16
FRICTION_LEVELS = [
    float(f"{mu:.3g}")
    for mu in np.geomspace(1, MIN_FRICTION, COARSE_STRIDE * COARSE_STEP_COUNT + 1)
]


@dataclass(frozen=True)
class CriticalFriction:
    controller: str
    scene_seed: int
    critical_mu: float | None  # fewer vehicles pass than on the reference road; None if never
    safe_mu: float  # the next higher friction level, at which no fewer vehicles pass


def probe_critical(
    config: ConfigInput = None, progress: ProgressCallback | None = None, **settings: Any
) -> list[CriticalFriction]:
    """Lower the closing lane's friction in 22% steps until passage drops, then bisect.

    Passage may not be monotonic in friction, so a loss between two steps can be missed.

    Args:
        config: YAML path or mapping of evaluation settings.
        progress: Progress callback.
        **settings: Overrides of `config`.

    Returns:
        The critical friction for each controller and world.

    Raises:
        InputError: If an argument is invalid.
    """
    if settings.get("conditions"):
        raise InputError(
            "conditions: cannot be set, because this probe selects the conditions; "
            f"got {reprlib.repr(settings['conditions'])}"
        )
    names = [f"mu{mu}" for mu in FRICTION_LEVELS[1:]]
    evaluator = PairedEvaluator.from_settings(config, settings | {"conditions": names})
    return [
        result
        for name in evaluator.controllers
        for result in _search_critical_friction(evaluator, name, progress)
    ]


def _search_critical_friction(
    evaluator: PairedEvaluator, name: str, progress: ProgressCallback | None
) -> list[CriticalFriction]:
    world_count = evaluator.config.worlds
    controller_index = list(evaluator.controllers).index(name)

    def count_passed_vehicles(level_indices: np.ndarray, world_indices: np.ndarray) -> np.ndarray:
        rows = evaluator.run_selected_jobs(name, level_indices * world_count + world_indices)
        cell_rows = CellRows(name, "", len(world_indices), rows, None)
        return METRICS["passage"].compute_totals(cell_rows)[:, 0]

    no_loss_index = len(FRICTION_LEVELS) + COARSE_STRIDE - 1
    safe_indices = np.zeros(world_count, int)
    loss_indices = np.full(world_count, no_loss_index)
    reference_counts = count_passed_vehicles(safe_indices, np.arange(world_count))
    while True:
        is_pending = (loss_indices - safe_indices > 1) & (safe_indices < len(FRICTION_LEVELS) - 1)
        if not len(pending_worlds := np.flatnonzero(is_pending)):
            break
        if progress:
            completed_count = controller_index + 1 - len(pending_worlds) / world_count
            progress(completed_count, len(evaluator.controllers))
        level_indices = np.where(
            loss_indices == no_loss_index,
            safe_indices + COARSE_STRIDE,
            (safe_indices + loss_indices) // 2,
        )[pending_worlds]
        has_loss = (
            count_passed_vehicles(level_indices, pending_worlds) < reference_counts[pending_worlds]
        )
        loss_indices[pending_worlds[has_loss]] = level_indices[has_loss]
        safe_indices[pending_worlds[~has_loss]] = level_indices[~has_loss]
    seeds = range(evaluator.config.seed, evaluator.config.seed + world_count)
    return [
        CriticalFriction(
            name,
            seed,
            None if loss_index == no_loss_index else FRICTION_LEVELS[loss_index],
            FRICTION_LEVELS[safe_index],
        )
        for seed, loss_index, safe_index in zip(seeds, loss_indices, safe_indices, strict=True)
    ]
