"""Measure parameter recovery from synthetic logs, and compare gradient and cross-entropy fits.

Prints tables of docs/benchmarks/validation.md. Run it from the repository root:
python experiments/identify_planted.py [recovery] [race]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import sf3d_jax as sf3d
from sf3d_jax.workflows.identify import levenberg_marquardt
from sf3d_jax.workflows.identify.cross_entropy import CrossEntropyOptimizer, CrossEntropyStage
from sf3d_jax.workflows.identify.fitting import FitSettings, build_problem
from sf3d_jax.workflows.identify.problem import IdentificationProblem

SEEDS = range(5)
COMMAND_COLUMNS = ["manoeuvre", "surface", "time", "throttle", "brake", "steering"]
CASES = {  # tire model, sensor columns (None for all) and seeds
    "all sensors": ("linear", None, SEEDS),
    "all sensors, pacejka": ("pacejka", None, SEEDS[:2]),
    "speed and yaw rate": ("linear", ["speed", "yaw_rate"], SEEDS[:2]),
    "x and y": ("linear", ["x", "y"], SEEDS[:1]),
}


def write_log(directory: Path, seed: int, tire: str = "linear") -> tuple[Path, dict[str, float]]:
    path = Path(tempfile.mkdtemp(dir=directory)) / "log.parquet"
    return path, sf3d.write_sample_log(path, seed=seed, vehicle={"tire": tire})


def measure_recovery(directory: Path) -> None:
    print(
        "log | seed | fitted | within 2% | median error | max error | max z-score | loss | "
        "CPU s | over 2% | undetermined"
    )
    for case, (tire, sensors, seeds) in CASES.items():
        for seed in seeds:
            path, true_parameters = write_log(directory, seed, tire)
            if sensors:
                pq.write_table(pq.read_table(path, columns=COMMAND_COLUMNS + sensors), path)
            start_time = time.process_time()
            fit_result = sf3d.identify(path, vehicle={"tire": tire})
            fitted_estimates = {
                name: fit_result.parameters[name]
                for name in fit_result.get_names_by_status("fitted")
            }
            # If the true value is 0, use the absolute error.
            relative_errors = {
                name: abs(estimate.value - true_parameters[name])
                / (abs(true_parameters[name]) or 1)
                for name, estimate in fitted_estimates.items()
            }
            max_z_score = max(
                abs(estimate.value - true_parameters[name]) / estimate.error
                for name, estimate in fitted_estimates.items()
            )
            outliers = {
                name: f"{error:.1%}" for name, error in relative_errors.items() if error > 0.02
            }
            print(
                f"{case} | {seed} | {len(fitted_estimates)} | "
                f"{len(fitted_estimates) - len(outliers)} | "
                f"{np.median(list(relative_errors.values())):.2%} | "
                f"{max(relative_errors.values()):.2%} | "
                f"{max_z_score:.1f} | {fit_result.loss:.3f} | "
                f"{time.process_time() - start_time:.0f} | {outliers} | "
                f"{fit_result.undetermined}",
                flush=True,
            )


def time_optimizer(path: Path, minimize_loss: Callable) -> list[tuple[int, float, float]]:
    """Return the steps, CPU seconds and full-log loss at each accepted point."""
    # Hold the unidentifiable parameters fixed for both optimizers.
    problem, free_mask = build_problem(
        sf3d.read_logs(path), FitSettings(hold=("mass", "tire.mu", "bump_rate"))
    )
    initial_point = np.zeros(len(free_mask))
    history = []
    # Run once first, so that compilation is not timed.
    problem.linearize_loss(initial_point, free_mask, problem.window_indices[:1])
    problem.compute_losses(initial_point[None], problem.window_indices[:1])
    problem.simulated_tick_count = 0
    start_time = time.process_time()
    problem.on_progress = lambda point, _: history.append(
        (problem.simulated_tick_count, time.process_time() - start_time, point)
    )
    minimize_loss(problem, initial_point, free_mask)
    history = history if minimize_loss is levenberg_marquardt.minimize_loss else history[-1:]
    losses = problem.compute_losses(
        np.array([point for _, _, point in history]), problem.window_indices
    )
    return [(*row[:2], loss) for row, loss in zip(history, losses, strict=True)]


def build_improved_cem(seed: int) -> Callable:
    """Return a cross-entropy optimizer that converges faster than the original one.

    It uses the gradient optimizer's window subset and short time constant, which allows 20 times as
    many trials, and it samples all parameters jointly within a shrinking range.
    """

    def minimize_loss(
        problem: IdentificationProblem, point: np.ndarray, free_mask: np.ndarray
    ) -> None:
        (subset_size, time_constant_factor) = levenberg_marquardt.COARSE_STAGES[0]
        all_windows = problem.windows
        problem.windows = all_windows.select_windows(
            levenberg_marquardt.select_window_subset(problem, subset_size)
        )
        cem = CrossEntropyOptimizer(6400, seed)
        with problem.shorten_time_constant(time_constant_factor):
            for radius in np.geomspace(0.6, 0.02, 10):
                point = cem.run_stage(
                    problem, point, free_mask, CrossEntropyStage("all", "LSF", 0.1, radius)
                )
        problem.windows = all_windows

    return minimize_loss


def compare_optimizers(directory: Path) -> None:
    print("seed | search | loss | M steps | CPU s | gradient to that loss: M steps | CPU s | ratio")
    for seed in SEEDS[:2]:
        path, _ = write_log(directory, seed)
        history = time_optimizer(path, levenberg_marquardt.minimize_loss)
        step_count, cpu_seconds, loss = history[-1]
        print(f"{seed} | gradient | {loss:.3f} | {step_count / 1e6:.2f} | {cpu_seconds:.1f}")
        baselines = {
            "cem, 320 trials": CrossEntropyOptimizer(320, seed).minimize_loss,
            "cem, 1600 trials": CrossEntropyOptimizer(1600, seed).minimize_loss,
            "cem with shortcuts": build_improved_cem(seed),
        }
        for name, minimize_loss in baselines.items():
            [(step_count, cpu_seconds, loss)] = time_optimizer(path, minimize_loss)
            gradient_step_count, gradient_seconds, _ = next(
                (row for row in history if row[2] <= loss), (np.inf, np.inf, 0)
            )
            print(
                f"{seed} | {name} | {loss:.3f} | {step_count / 1e6:.2f} | {cpu_seconds:.1f} | "
                f"{gradient_step_count / 1e6:.2f} | {gradient_seconds:.1f} | "
                f"{step_count / gradient_step_count:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    sf3d.tune()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for part in sys.argv[1:] or ("recovery", "race"):
            {"recovery": measure_recovery, "race": compare_optimizers}[part](
                Path(temporary_directory)
            )
