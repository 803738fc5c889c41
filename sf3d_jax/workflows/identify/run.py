"""The `identify` entry point, which fits a vehicle to logs and writes the output directory."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import compute_file_digest
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance
from sf3d_jax.workflows.identify.fitting import FitSettings, build_problem, solve_problem
from sf3d_jax.workflows.identify.logs import read_logs
from sf3d_jax.workflows.identify.results import Fit, OpenLoopPrediction
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import open_run

VEHICLE_FILE, SUMMARY_FILE, FIGURE_FILE = OUTPUT_FILES = "vehicle.yaml", "fit.json", "fit.png"
FIT_RUN_FORMAT = RunDirectoryFormat("sf3d-fit", 1, "fit", OUTPUT_FILES, OUTPUT_FILES)


def identify(
    *logs: str | Path,
    out: str | Path | None = None,
    out_root: str | Path | None = None,
    progress: Callable[[int, float], None] | None = None,
    **settings: Any,
) -> Fit:
    """Fit a vehicle and each surface's friction to CSV or Parquet logs.

    Args:
        *logs: Log files.
        out: Output directory. Nothing is written without `out` or `out_root`.
        out_root: Parent of an automatically named output directory.
        progress: Called with the simulated tick count and the current loss.
        **settings: `vehicle`, `friction`, `fit`, `hold`, `method`, `memory`, `trials`, `seed`.

    Returns:
        The fitted vehicle and parameter estimates.

    Raises:
        InputError: If a log or setting is invalid, or `out` contains a different run.
    """
    fit_settings = FitSettings.parse(settings)
    vehicle_logs = read_logs(*logs)
    problem, free_mask = build_problem(vehicle_logs, fit_settings)
    if progress:
        progress(0, np.nan)
        problem.on_progress = lambda point, loss: progress(problem.simulated_tick_count, loss)
    config = fit_settings.model_dump(mode="json") | {
        "vehicle": fit_settings.vehicle.to_resolved_dict()
    }
    identity = {
        "logs": [compute_file_digest(expand_path(log)) for log in logs],
        **provenance.get_numerical_environment(),
    }
    manifest = FIT_RUN_FORMAT.build_manifest(config, identity) | {
        "versions": provenance.get_versions()
    }
    with open_run(FIT_RUN_FORMAT, manifest, out, out_root, "fit") as active_run:
        if active_run.directory is None:
            return solve_problem(problem, free_mask, vehicle_logs, fit_settings)
        if active_run.was_complete:
            return dataclasses.replace(
                _load_fit(active_run.directory), folder=active_run.directory, reused=True
            )
        # Deferred because Matplotlib is slow to import.
        from sf3d_jax.workflows.identify.plotting import write_fit_figure

        fit = solve_problem(problem, free_mask, vehicle_logs, fit_settings)
        initial_prediction = OpenLoopPrediction.from_vehicle(
            *problem.parameters.build_model(np.zeros(len(free_mask))), problem.windows
        )
        fitted_prediction = OpenLoopPrediction.from_vehicle(
            fit.vehicle, fit.friction, problem.windows
        )
        active_run.write_output(
            FIGURE_FILE,
            lambda file: write_fit_figure(
                file, fit, vehicle_logs.segments, initial_prediction, fitted_prediction
            ),
        )
        active_run.write_output(VEHICLE_FILE, fit.to_config_yaml())
        active_run.write_output(SUMMARY_FILE, fit.to_summary())
    return dataclasses.replace(fit, folder=active_run.directory)


def _load_fit(directory: Path) -> Fit:
    try:
        return Fit.from_summary(json.loads((directory / SUMMARY_FILE).read_bytes()))
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        raise InputError(
            f"{directory / SUMMARY_FILE}: file is corrupt; delete it to repeat the fit"
        ) from None
