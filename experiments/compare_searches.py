"""Compare each search method with random sampling at equal budget, on rare failures.

Prints tables of docs/benchmarks/validation.md. Run it from the repository root:
python experiments/compare_searches.py [cut_in] [pedestrian] [overtaking]
Results are cached in results/search, so the command resumes after an interruption.
Times are CPU seconds without compilation. Set OPENBLAS_NUM_THREADS=1 to exclude idle threads.
"""

import sys
import time

import numpy as np
from rare_events import build_case_sweep, estimate_simulated, load_or_compute

import sf3d_jax as sf3d
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.methods import SEARCH_METHODS
from sf3d_jax.workflows.search.simulation_objective import SimulationObjective
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

CASES = ("cut_in", "pedestrian", "overtaking")
SEEDS = range(10)
BUDGET = 1024
MIN_TYPICALITY = 1e-3  # excludes the distribution tails, where every scenario fails


def measure_costs(sweep: Sweep) -> dict:
    """Return the CPU seconds per scenario of a full tile, without and with gradients."""
    objective = SimulationObjective(sweep, 0).to_search_objective()
    run_indices = np.arange(sweep.executor.tile_size)
    points = objective.sample_nominal(np.random.default_rng(0), len(run_indices))
    seconds_per_scenario = {}
    for name, evaluate_points in {
        "run": objective.risk_fn,
        "slopes": objective.gradient_fn,
    }.items():
        evaluate_points(points, run_indices)
        start_time = time.process_time()
        for _ in range(3):
            evaluate_points(points, run_indices)
        seconds_per_scenario[name] = (time.process_time() - start_time) / (3 * len(run_indices))
    return seconds_per_scenario


def run_search(sweep: Sweep, method: str, seed: int) -> dict:
    objective = (
        SimulationObjective(sweep, seed).to_search_objective().with_min_typicality(MIN_TYPICALITY)
    )
    failure_times = []

    def record_failure_time(history: SearchHistory) -> None:
        if history.failure_count:
            failure_times.append(time.process_time() - start_time)

    # Run once first, so that compilation is not timed.
    warm_up_arguments = objective.sample_nominal(np.random.default_rng(0), 1), np.zeros(1, int)
    (objective.gradient_fn if method == "gradient" else objective.risk_fn)(*warm_up_arguments)
    history = SearchHistory(
        objective,
        BUDGET,
        min(SEARCH_METHODS[method].default_batch_size, sweep.executor.tile_size),
        record_failure_time,
    )
    start_time = time.process_time()
    SEARCH_METHODS[method].run_with_restarts(history, np.random.default_rng(seed))
    return {
        "first": history.first_failure_cost,
        "seconds_to_first": failure_times[0] if failure_times else None,
        "seconds": time.process_time() - start_time,
        "failures": history.failure_count,
        "risk": history.risk.max(),
        "typicality": objective.compute_typicality(history.points[history.failed]).max(initial=0),
    }


def compare_methods(case: str) -> None:
    sweep = build_case_sweep(case)
    costs = load_or_compute(f"{case}-costs", measure_costs, sweep)
    estimate = load_or_compute(f"{case}-probability", estimate_simulated, sweep, 20_000, 0)
    sampling_median = np.log(2) / estimate["value"]
    print(
        f"\n{case}: probability {estimate['value']:.2e} "
        f"({estimate['low']:.2e} to {estimate['high']:.2e}) "
        f"{estimate['doubts'] or ''}\nRandom sampling's median is {sampling_median:,.0f} runs, or "
        f"{sampling_median * costs['run']:.1f} s. "
        f"A gradient costs {costs['slopes'] / costs['run']:.1f} runs.\n"
        "method | seeds with a failure | median runs to first failure | maximum | speedup | "
        "CPU s to first failure | failures | highest risk | highest typicality | total CPU s"
    )
    for method in SEARCH_METHODS:
        rows = [
            load_or_compute(f"{case}-{method}-{seed}", run_search, sweep, method, seed)
            for seed in SEEDS
        ]
        # A seed without a failure counts as infinite cost.
        columns = {
            key: [np.inf if row[key] is None else row[key] for row in rows] for key in rows[0]
        }
        medians = {key: np.median(values) for key, values in columns.items()}
        print(
            f"{method} | {np.count_nonzero(columns['failures'])} | {medians['first']:.0f} | "
            f"{max(columns['first'])} | {sampling_median / medians['first']:.0f} | "
            f"{medians['seconds_to_first']:.2f} | {medians['failures']:.0f} | "
            f"{medians['risk']:.1f} | "
            f"{medians['typicality']:.3f} | {medians['seconds']:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    sf3d.tune()
    for name in sys.argv[1:] or CASES:
        compare_methods(name)
