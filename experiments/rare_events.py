"""Validate importance sampling against closed forms, and against Monte Carlo in simulation.

Prints tables of docs/benchmarks/validation.md. Run it from the repository root:
python experiments/rare_events.py [exact] [simulated]
Results are cached in results/search, so the command resumes after an interruption.
"""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.workflows.search.estimators import (
    ProbabilityEstimate,
    estimate_binomial_probability,
    run_importance_sampling,
)
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.objective import SearchObjective, to_standard_normal
from sf3d_jax.workflows.search.simulation_objective import SimulationObjective
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

CACHE_DIRECTORY = Path("results/search")
REPEAT_COUNTS = {10_000: 500, 96_000: 200}  # by budget
SHARD_COUNT, RUNS_PER_SHARD = 8, 50_000  # of the Monte Carlo reference
SEEDS = range(30)
TRUE_PROBABILITY = 1e-5


def load_or_compute(name: str, compute_result: Callable[..., dict], *arguments: Any) -> dict:
    path = CACHE_DIRECTORY / f"{name}.json"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        write_file_atomically(path, compute_result(*arguments))
    return json.loads(path.read_text())


def build_objective(
    dimension_count: int, compute_risk: Callable, **options: Any
) -> SearchObjective:
    return SearchObjective(
        dimension_count, lambda points, _: (risk := compute_risk(points), risk > 0), **options
    )


def build_linear_case() -> SearchObjective:
    """Return an objective that fails in a half-space of ten normal parameters."""
    normal_vector = np.arange(1, 11) / np.linalg.norm(np.arange(1, 11))
    return build_objective(
        10,
        lambda unit_points: (
            to_standard_normal(unit_points) @ normal_vector - stats.norm.isf(TRUE_PROBABILITY)
        ),
    )


def build_curved_case() -> SearchObjective:
    """Return an objective that fails outside an off-center sphere in eight normal parameters."""
    radius_squared = stats.ncx2.isf(TRUE_PROBABILITY, 8, 8)
    return build_objective(
        8,
        lambda unit_points: (
            ((to_standard_normal(unit_points) + 1) ** 2).sum(axis=1) - radius_squared
        ),
    )


def build_two_region_case() -> SearchObjective:
    """Return two opposite half-spaces in 8 dimensions; the risk favors the one with 30% mass."""

    def compute_risk(unit_points: np.ndarray) -> np.ndarray:
        projection = to_standard_normal(unit_points).sum(axis=1) / np.sqrt(8)
        shallow_risk, steep_risk = (
            projection - stats.norm.isf(0.3 * TRUE_PROBABILITY),
            -projection - stats.norm.isf(0.7 * TRUE_PROBABILITY),
        )
        return np.maximum(shallow_risk, 5 * steep_risk)

    return build_objective(8, compute_risk)


def build_constrained_case() -> SearchObjective:
    """Return an objective that fails in a corner of four uniform parameters.

    A categorical parameter sets the corner's size, and two more parameters have no effect. The
    constraints admit a twelfth of the cube and half of the corner.
    """
    probabilities = np.array([0.7, 0.25, 0.05])
    corner_sizes = np.array([0.5, 1.0, 2.0])
    corner_sizes *= (TRUE_PROBABILITY / (6 * probabilities @ corner_sizes**4 / 24)) ** 0.25

    def compute_risk(unit_points: np.ndarray) -> np.ndarray:
        return corner_sizes[np.digitize(unit_points[:, 4], [0.7, 0.95])] - unit_points[:, :4].sum(
            axis=1
        )

    def is_feasible(unit_points: np.ndarray) -> np.ndarray:
        return (unit_points[:, :3].sum(axis=1) < 1) & (unit_points[:, 0] < unit_points[:, 1])

    return build_objective(
        7, compute_risk, is_feasible=is_feasible, category_probabilities={4: probabilities}
    )


def estimate_probability(objective: SearchObjective, budget: int, seed: int) -> ProbabilityEstimate:
    return run_importance_sampling(
        SearchHistory(objective, budget, 4096), np.random.default_rng(seed)
    )[0]


def repeat_estimates(objective: SearchObjective, budget: int, repeat_count: int) -> dict:
    results = [
        dataclasses.asdict(estimate_probability(objective, budget, seed))
        for seed in range(repeat_count)
    ]
    return {"estimates": results}


def format_estimates(estimates: list[dict], probability: float) -> str:
    results = [ProbabilityEstimate(**estimate) for estimate in estimates]
    half_widths = np.array([estimate.half_width or np.inf for estimate in results])
    return (
        f"{len(results)} | "
        f"{np.mean([estimate.low <= probability <= estimate.high for estimate in results]):.3f} | "
        f"{np.mean([estimate.value for estimate in results]) / probability:.3f} | "
        f"{np.median(half_widths):.1%} | "
        f"{np.mean(half_widths <= 0.2):.3f} | "
        f"{np.median([estimate.effective_sample_size for estimate in results]):,.0f} | "
        f"{sum(bool(estimate.doubts) for estimate in results)}"
    )


COLUMN_TITLES = "repeats | covered | mean / truth | median half-width | within 20% | ESS | warnings"


def validate_closed_forms() -> None:
    print(f"case | budget | {COLUMN_TITLES}")
    cases = {
        "linear": build_linear_case,
        "curved": build_curved_case,
        "two_regions": build_two_region_case,
        "constrained": build_constrained_case,
    }
    for name, build_case in cases.items():
        for budget, repeat_count in REPEAT_COUNTS.items():
            results = load_or_compute(
                f"{name}-{budget}", repeat_estimates, build_case(), budget, repeat_count
            )
            cells = format_estimates(results["estimates"], TRUE_PROBABILITY)
            print(f"{name} | {budget:,} | {cells}", flush=True)


def build_case_sweep(name: str) -> Sweep:
    """Return a single-core sweep, so that no CPU time is spent on padding for other cores."""
    return Sweep(f"configs/search/{name}.yaml", max_world_count=1)


def estimate_simulated(sweep: Sweep, budget: int, seed: int) -> dict:
    return dataclasses.asdict(
        estimate_probability(SimulationObjective(sweep, seed).to_search_objective(), budget, seed)
    )


def run_monte_carlo(sweep: Sweep, shard_index: int) -> dict:
    """Count failures by Monte Carlo, sharing only the space and simulator with the estimator."""
    rng = np.random.default_rng([1, shard_index])
    run_count = RUNS_PER_SHARD
    values = sweep.space.from_unit_cube(rng.random((len(sweep.space.free_names), 2 * run_count)))
    feasible_indices = np.flatnonzero(sweep.space.compute_violation(values) <= 0)[:run_count]
    values = {name: column[feasible_indices] for name, column in values.items()}
    failed = sweep.run(values, rng.integers(2**31, size=run_count)).failed
    return {"failures": int(failed.sum()), "runs": run_count}


def validate_simulated() -> None:
    sweep = build_case_sweep("cut_in_wet")
    shard_results = [
        load_or_compute(f"brute-{shard_index}", run_monte_carlo, sweep, shard_index)
        for shard_index in range(SHARD_COUNT)
    ]
    reference = estimate_binomial_probability(
        *(sum(shard_index[key] for shard_index in shard_results) for key in ("failures", "runs"))
    )
    print(f"Monte Carlo: {reference}")
    results = [
        load_or_compute(f"wet-{seed}", estimate_simulated, sweep, 10_000, seed) for seed in SEEDS
    ]
    print(f"Against that reference: {COLUMN_TITLES}\n{format_estimates(results, reference.value)}")
    values = [estimate["value"] for estimate in results]
    print(f"mean {np.mean(values):.3e}, with a standard error of {stats.sem(values):.1e}")
    print(
        f"1.96 standard deviations per run: {1.96 * np.std(values, ddof=1) / np.mean(values):.1%}"
    )


if __name__ == "__main__":
    sf3d.tune()
    for part in sys.argv[1:] or ("exact", "simulated"):
        {"exact": validate_closed_forms, "simulated": validate_simulated}[part]()
