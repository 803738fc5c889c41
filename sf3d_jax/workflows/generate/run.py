"""The `generate` workflow: sample a template's scenarios, simulate them and store the results."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sf3d_jax.core.protocols import implements_protocol
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios.batches import build_parameter_column
from sf3d_jax.tasks.scenarios.metrics import CRITICALITY_LEVEL_COUNT, VERDICT_NAMES
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.sampling import take_values
from sf3d_jax.tasks.scenarios.template import ImportedFamily, Template
from sf3d_jax.workflows.generate.sampling_design import SamplingDesign
from sf3d_jax.workflows.library import DEFAULT_LIBRARY_PATH, Library, identity, records, writer
from sf3d_jax.workflows.library.sweep_factory import (
    ControllerInput,
    TemplateInput,
    build_sweep,
    build_sweep_from_config,
    check_template_matches,
    get_run_provenance,
    parse_stored_config,
    resolve_sweep_config,
)
from sf3d_jax.workflows.sweep.config import load_sweep_config
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

COMMIT_INTERVAL = 10.0  # s of simulation; a killed process loses at most this plus one batch


@dataclass(frozen=True)
class GenerationResult:
    """The result of `generate`. Counts include both simulated and reused scenarios."""

    library: Path
    template: str
    controller: str
    method: str
    ids: list[int]
    reused: int  # number of scenarios whose result was already stored
    left_out: int  # number of grid points that violate a constraint
    verdicts: dict[str, int]
    failures: dict[str, int]  # by kind
    road_caused: int  # failures that do not happen on the reference road
    levels: dict[str, int]
    riskiest: list[int]  # ids of the three scenarios with the highest risk
    seconds: dict[str, float]  # in setup (with sampling and compiling), simulation and storage
    notes: list[str]  # warnings about file content that the importer ignored


def generate(
    template: TemplateInput = None,
    *,
    library: str | Path = DEFAULT_LIBRARY_PATH,
    parameters: Mapping[str, Any] | None = None,
    constraints: Iterable[str] = (),
    controller: ControllerInput = None,
    vehicle: Any = None,
    duration: float | None = None,
    tags: Iterable[str] = (),
    note: str | None = None,
    progress: ProgressCallback | None = None,
    **design: Any,
) -> GenerationResult:
    """Sample scenarios, simulate each on its road and on the reference road, and store them.

    Scenarios whose result is already stored are not simulated again.

    Args:
        template: A template name, YAML file, mapping or `Template`. Optional with `mutate`.
        library: Path of the library file, which is created if it is missing.
        parameters: Distributions or values that replace the template's.
        constraints: Constraints added to the template's.
        controller: The ego's controller: a name, or a mapping of one name to a controller.
        vehicle: Vehicle settings.
        duration: Scenario duration in s; by default the template's.
        tags: Tags for the stored scenarios.
        note: A note for the stored scenarios.
        progress: Called with the completed and total scenario counts.
        **design: Keys of `SamplingDesign`, such as `method`, `count` and `seed`.

    Returns:
        The scenario ids and the counts of their verdicts.

    Raises:
        InputError: If a setting is invalid or the library cannot be opened.
    """
    timer = _PhaseTimer()
    if design.get("mutate") is not None:
        design["method"] = design.get("method") or "mutation"
    sampling = SamplingDesign.parse(design)
    labels = writer.ScenarioLabels.parse({"tags": tags, "note": note, "parent": sampling.mutate})
    if template is None and sampling.mutate is None:
        raise InputError(
            "template: pass a template name or a YAML file; `sf3d generate --list` lists the names"
        )
    overrides = {"parameters": parameters, "vehicle": vehicle, "duration": duration}

    with timer("setup"):
        if sampling.mutate is None:
            sweep = build_sweep(template, overrides, constraints, controller)
            values, seeds, excluded_count = sampling.sample_scenarios(sweep.space)
        else:
            with Library(library) as scenario_library:
                sweep, values, seeds = _sample_mutations(
                    scenario_library, sampling, template, overrides, constraints, controller
                )
            excluded_count = 0
        provenance = get_run_provenance(sweep)
        sweep.workers.join_job(
            lambda: vars(provenance) | sampling.model_dump(), library=library, tags=labels.tags
        )
        parameter_column = build_parameter_column(sweep.space, values)
        scenarios = pa.table({"seed": seeds, "parameters": parameter_column})
        fingerprints = identity.compute_scenario_fingerprints(provenance, scenarios)
        fingerprint_codes = np.asarray(fingerprints.dictionary_encode().indices)
        distinct_indices = np.unique(fingerprint_codes, return_index=True)[1]
        values = take_values(values, distinct_indices)
        seeds = seeds[distinct_indices]
        fingerprints = fingerprints.take(distinct_indices)

    with timer("storage"), Library(library, write=True) as scenario_library:
        ids = identity.find_completed_ids(scenario_library.database, provenance, fingerprints)
        pending_indices = np.flatnonzero(ids == 0)
        reused_ids = ids[ids > 0].tolist()
        if reused_ids and (labels.tags or labels.note is not None):
            scenario_library.tag(labels.tags, note=labels.note, ids=reused_ids)
        completed_count = 0
        for table in _simulate_batches(
            sweep, take_values(values, pending_indices), seeds[pending_indices], timer, progress
        ):
            ids[pending_indices[completed_count : completed_count + len(table)]] = (
                writer.add_scenarios(scenario_library.database, provenance, table, labels)
            )
            completed_count += len(table)
        result_counts = _count_results(scenario_library, provenance.controller, ids)
    return GenerationResult(
        library=scenario_library.database.path,
        template=provenance.template,
        controller=provenance.controller,
        method=sampling.method,
        ids=ids.tolist(),
        reused=len(reused_ids),
        left_out=excluded_count,
        **result_counts,
        seconds=timer.seconds_by_phase,
        notes=list(sweep.family.notes) if implements_protocol(sweep.family, ImportedFamily) else [],
    )


def _sample_mutations(
    library: Library,
    sampling: SamplingDesign,
    template: TemplateInput,
    overrides: dict[str, Any],
    constraints: Iterable[str],
    controller: ControllerInput,
) -> tuple[Sweep, ParameterValues, np.ndarray]:
    """Mutate a scenario within its stored parameter space, after `template` and `overrides`."""
    assert sampling.mutate is not None
    row = records.read_scenario_version(library.database, sampling.mutate)
    record = records.read_setup(library.database, row["setup"])
    explicit_settings = {}
    template_object = template if isinstance(template, Template) else None
    if template is not None and not isinstance(template, Template):
        explicit_settings = load_sweep_config(template).model_dump(exclude_unset=True)
    selection = (
        template_object or explicit_settings.get("template"),
        controller or explicit_settings.get("controller"),
    )
    config = load_sweep_config(parse_stored_config(record, *selection), **explicit_settings)
    resolved_config = resolve_sweep_config(config, overrides, constraints)
    sweep = build_sweep_from_config(resolved_config, template_object, controller)
    check_template_matches(sweep, row)
    parent = sweep.space.read(records.read_parameters(library.database, row))
    overridden_names = [*explicit_settings.get("parameters", ()), *(overrides["parameters"] or ())]
    values = sampling.sample_mutations(sweep.space, parent, overridden_names)
    return sweep, values, np.full(sampling.count, row["seed"])


def _simulate_batches(
    sweep: Sweep,
    values: ParameterValues,
    seeds: np.ndarray,
    timer: _PhaseTimer,
    progress: ProgressCallback | None,
) -> Iterator[pa.Table]:
    """Yield the result tables in order, about one per `COMMIT_INTERVAL`."""
    report_progress = progress or (lambda completed_count, total_count: None)
    batch_size = sum(sweep.workers.capacities)
    report_progress(0, len(seeds))
    if len(seeds):
        with timer("setup"):  # one scenario, so that compilation is not counted as simulation
            sweep.pair(take_values(values, slice(1)), seeds[:1])
    tables = []
    commit_time = time.perf_counter()
    for start_index in range(0, len(seeds), batch_size):
        batch = slice(start_index, start_index + batch_size)
        is_last = start_index + batch_size >= len(seeds)
        with timer("simulation"):
            tables.append(sweep.pair(take_values(values, batch), seeds[batch]))
        report_progress(min(batch.stop, len(seeds)), len(seeds))
        if is_last or time.perf_counter() - commit_time >= COMMIT_INTERVAL:
            yield pa.concat_tables(tables).combine_chunks()
            tables = []
            commit_time = time.perf_counter()


def _count_results(library: Library, controller: str, ids: np.ndarray) -> dict[str, Any]:
    with library.database.register_table("requested", pa.table({"id": ids})):
        [row] = library.database.fetch_rows(
            """SELECT histogram(verdict) AS verdicts, histogram(failure) AS failures,
                      count(*) FILTER (road_caused) AS road_caused, histogram(level) AS levels,
                      arg_max(id, (risk, -id), 3) AS riskiest
               FROM results SEMI JOIN requested USING (id) WHERE controller = $controller""",
            controller=controller,
        )
    verdicts = dict(row["verdicts"])
    levels = dict(row["levels"])
    return row | {
        "verdicts": {verdict: verdicts.get(verdict, 0) for verdict in VERDICT_NAMES},
        "failures": dict(row["failures"] or ()),
        "levels": {
            f"L{level}": levels.get(level, 0) for level in range(1, CRITICALITY_LEVEL_COUNT + 1)
        },
    }


class _PhaseTimer:
    """Accumulates wall time per phase. Nested time counts only toward the innermost phase."""

    def __init__(self) -> None:
        self.seconds_by_phase = dict.fromkeys(("setup", "simulation", "storage"), 0.0)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter() - sum(self.seconds_by_phase.values())
        yield
        self.seconds_by_phase[phase] += (
            time.perf_counter() - sum(self.seconds_by_phase.values()) - start_time
        )
