"""The `find_failures` entry point, which runs a search and writes outputs and library entries."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sf3d_jax.core.storage import write_parquet
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance
from sf3d_jax.workflows.library import Library
from sf3d_jax.workflows.library.sweep_factory import (
    ControllerInput,
    TemplateInput,
    build_sweep,
    get_run_provenance,
)
from sf3d_jax.workflows.library.writer import ScenarioLabels
from sf3d_jax.workflows.plotting.figure_export import render_image
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import ActiveRun, open_run
from sf3d_jax.workflows.search.boundary import FailureBoundary, parse_axis_names, select_axes
from sf3d_jax.workflows.search.estimators import ESTIMATORS
from sf3d_jax.workflows.search.evaluation_cache import EvaluationCache
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.methods import SEARCH_METHODS
from sf3d_jax.workflows.search.objective import SearchObjective
from sf3d_jax.workflows.search.results import (
    FORMAT_VERSION,
    Findings,
    build_runs_table,
    estimate_road_caused_fraction,
    evaluate_paired_runs,
    select_failures,
)
from sf3d_jax.workflows.search.settings import SearchSettings
from sf3d_jax.workflows.search.simulation_objective import SimulationObjective
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

SUMMARY_FILE, RUNS_FILE, FAILURES_FILE = OUTPUT_FILES = (
    "search.json",
    "runs.parquet",
    "failures.parquet",
)
SEARCH_RUN_FORMAT = RunDirectoryFormat(
    "sf3d-search", FORMAT_VERSION, "search", ("*.parquet",), OUTPUT_FILES
)
MAX_FREE_PARAMETERS = 64

SearchProgressCallback = Callable[[int, int, int], None]


def find_failures(
    template: TemplateInput | Sweep,
    *,
    parameters: Mapping[str, Any] | None = None,
    constraints: Iterable[str] = (),
    controller: ControllerInput = None,
    vehicle: Any = None,
    duration: float | None = None,
    library: str | Path | None = None,
    tags: Iterable[str] = (),
    out: str | Path | None = None,
    out_root: str | Path | None = None,
    progress: SearchProgressCallback | None = None,
    **settings: Any,
) -> Findings:
    """Search for a template's highest-risk scenarios, or estimate its failure probability.

    Args:
        template: A template as for `generate`, or a `Sweep`, which accepts no overrides.
        parameters: Overrides of parameter values or distributions.
        constraints: Expressions that every scenario must satisfy.
        controller: The controller under test.
        vehicle: The ego vehicle's settings.
        duration: Scenario duration in seconds.
        library: Library file to which failures are added.
        tags: Tags of the added scenarios.
        out: Output directory. Repeating a search resumes from it.
        out_root: Parent of an automatically named output directory.
        progress: Called with the spent budget, total budget and failure count.
        **settings: `method`, `budget`, `batch`, `rarest`, `seed`, `keep`, `boundary`,
            `estimate`.

    Returns:
        The runs, selected failures and optional probability estimate.

    Raises:
        InputError: If an argument is invalid or `out` contains a different run.
    """
    search_settings = SearchSettings.parse_with_defaults(**settings)
    labels = ScenarioLabels.parse({"tags": tags})
    overrides = {"parameters": parameters, "vehicle": vehicle, "duration": duration}
    if not isinstance(sweep := template, Sweep):
        sweep = build_sweep(sweep, overrides, constraints, controller)
    elif constraints or controller or any(overrides.values()):
        arguments = overrides | {"constraints": constraints, "controller": controller}
        override_names = ", ".join(name for name, value in arguments.items() if value)
        raise InputError(
            f"template: a Sweep accepts no overrides; set them in its config (got {override_names})"
        )
    objective = build_objective(sweep, search_settings)
    sweep.workers.join_job(
        lambda: vars(get_run_provenance(sweep)) | search_settings.model_dump(),
        library=library,
        tags=labels.tags,
        out=out,
    )
    if library is not None:
        Library(library, write=True).close()  # validate the library before searching
    with open_run(
        SEARCH_RUN_FORMAT, _build_manifest(sweep, search_settings), out, out_root, "search"
    ) as active_run:
        if active_run.directory is None:
            findings = _run_search(sweep, objective, search_settings, progress)
        else:
            with EvaluationCache(active_run.directory) as cache:
                findings = _run_search(
                    sweep, cache.wrap_objective(objective), search_settings, progress
                )
            findings = _write_outputs(findings, active_run)
    if library is None:
        return findings
    with Library(library, write=True) as scenario_library:
        table = findings.failures.drop_columns(["run", "typicality"])
        scenario_ids = scenario_library.add(sweep, table, "adversarial", labels.tags)
    return dataclasses.replace(findings, ids=tuple(scenario_ids))


def build_objective(sweep: Sweep, search_settings: SearchSettings) -> SearchObjective:
    """Validate `search_settings` against `sweep` and return the search objective."""
    if not 1 <= len(sweep.space.free_names) <= MAX_FREE_PARAMETERS:
        raise InputError(
            f"parameters: a search requires 1 to {MAX_FREE_PARAMETERS} free parameters, "
            f"not {len(sweep.space.free_names)}"
        )
    if parse_axis_names(sweep.space, search_settings.boundary) and len(sweep.space.free_names) < 2:
        raise InputError(
            f"boundary: the figure requires two free parameters, got {len(sweep.space.free_names)}"
        )
    objective = SimulationObjective(sweep, search_settings.seed).to_search_objective()
    if search_settings.method == "gradient" and objective.gradient_fn is None:
        raise InputError(f"method: {sweep.family.name} is not differentiable; use another method")
    if search_settings.rarest:
        objective = objective.with_min_typicality(search_settings.rarest)
    objective.sample_nominal(np.random.default_rng(0), 1000)  # raises if too few are feasible
    return objective


def _run_search(
    sweep: Sweep,
    objective: SearchObjective,
    search_settings: SearchSettings,
    progress: SearchProgressCallback | None,
) -> Findings:
    def report_progress(history: SearchHistory) -> None:
        if progress:
            progress(history.spent_budget, history.budget, history.failure_count)

    simulation = SimulationObjective(sweep, search_settings.seed)
    rng = np.random.default_rng(search_settings.seed)
    history = SearchHistory(
        objective, search_settings.budget, search_settings.batch, report_progress
    )
    report_progress(history)
    probability = weights = road_caused_fraction = boundary = None
    if search_settings.estimate:
        probability, weights = ESTIMATORS[search_settings.method](history, rng)
        road_caused_fraction = estimate_road_caused_fraction(simulation, history, weights, rng)
    else:
        SEARCH_METHODS[search_settings.method].run_with_restarts(history, rng)
    selected_indices = select_failures(history, search_settings.keep)
    if objective.dimension_count >= 2:
        point = history.points[selected_indices[0]]
        axis_names = parse_axis_names(sweep.space, search_settings.boundary)
        axes = select_axes(sweep.space, axis_names, objective.compute_z_scores(point[None])[0])
        boundary = FailureBoundary.from_sweep(
            sweep,
            simulation.to_parameter_values(point),
            simulation.compute_seeds(selected_indices)[0],
            axes,
        )
    runs_table = build_runs_table(simulation, history, weights)
    paired_runs = evaluate_paired_runs(simulation, history, selected_indices)
    return Findings(
        search_settings,
        sweep,
        runs_table,
        paired_runs,
        history.first_failure_cost,
        probability,
        road_caused_fraction,
        boundary,
    )


def _build_manifest(sweep: Sweep, search_settings: SearchSettings) -> dict[str, Any]:
    """Build the manifest without `boundary`, so that a search can be plotted on other axes."""
    run_provenance = get_run_provenance(sweep)
    config = json.loads(run_provenance.settings_json) | search_settings.model_dump(
        mode="json", exclude={"boundary"}
    )
    identity = run_provenance.run_key | {"template_version": run_provenance.template_version}
    return SEARCH_RUN_FORMAT.build_manifest(config, identity) | {
        "versions": provenance.get_versions()
    }


def _write_outputs(findings: Findings, active_run: ActiveRun) -> Findings:
    directory = active_run.directory
    boundary = findings.boundary
    figure_path = None
    assert directory is not None
    if boundary:
        axes = (re.sub(r"\W", "_", name, flags=re.ASCII)[:60] for name in boundary.axis_names)
        figure_path = directory / f"boundary-{'-'.join(axes)}.png"
        title = "most probable failure" if len(findings.failures) else "highest-risk run"
        active_run.write_output(
            figure_path.name, render_image(figure_path, lambda: boundary.build_figure(title))
        )
    write_parquet(directory / RUNS_FILE, findings.runs)
    write_parquet(directory / FAILURES_FILE, findings.failures)
    active_run.write_output(SUMMARY_FILE, findings.summary())
    return dataclasses.replace(findings, folder=directory, figure_path=figure_path)
