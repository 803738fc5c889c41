"""The `find_avoidable` workflow: train an adversary, select its crashes and search for escapes."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from sf3d_jax.cluster.process_group import exit_if_worker
from sf3d_jax.core.config.base import normalize_key
from sf3d_jax.learn.scenario_worlds import FOUND_SCENARIOS_FILENAME
from sf3d_jax.tasks.scenarios.template import Template
from sf3d_jax.workflows.adversary.avoidability import analyze_avoidability, summarize_avoidability
from sf3d_jax.workflows.adversary.checkpointing import CHECKPOINT_FILE, train_with_checkpoints
from sf3d_jax.workflows.adversary.curriculum import CurriculumConfig
from sf3d_jax.workflows.adversary.escape_search import EscapeSearch
from sf3d_jax.workflows.adversary.escape_storage import store_escapes
from sf3d_jax.workflows.adversary.start_sampling import check_starts, sample_starts
from sf3d_jax.workflows.adversary.training import Adversary, AdversaryTrainer, build_scenario_values
from sf3d_jax.workflows.library.library import Library
from sf3d_jax.workflows.library.sweep_factory import (
    ControllerInput,
    TemplateInput,
    build_sweep,
    get_run_provenance,
)
from sf3d_jax.workflows.library.writer import ScenarioLabels
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import open_run
from sf3d_jax.workflows.sweep.config import load_sweep_config
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

SUMMARY_FILE = "summary.json"
ADVERSARY_RUN_FORMAT = RunDirectoryFormat(
    "sf3d-adversary",
    1,
    "adversary",
    (CHECKPOINT_FILE,),
    (CHECKPOINT_FILE, FOUND_SCENARIOS_FILENAME, SUMMARY_FILE),
)


class AdversarySettings(CurriculumConfig):
    """Settings of `find_avoidable`."""

    starts: int = Field(160, ge=1, le=10_000)
    """Number of initial scenarios sampled from the template."""
    keep: int = Field(4, ge=1, le=100)
    """Number of top-ranked episodes to keep per start."""


@dataclass(frozen=True)
class Crashes:
    """The result of `find_avoidable`.

    `scenarios` has the columns of `Sweep.pair`, plus `start`, `escape` and the frame counts.
    """

    adversary: Adversary
    escape_search: EscapeSearch
    scenarios: pa.Table
    summary: dict[str, Any]
    folder: Path | None  # the output directory, if any
    ids: tuple[int, ...] = ()  # library ids of the scenarios that end in a crash
    escape_ids: tuple[int, ...] = ()

    @property
    def sweep(self) -> Sweep:
        """The sweep that simulates `scenarios`."""
        return self.escape_search.base_sweep


def find_avoidable(
    template: TemplateInput = "encounter",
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
    progress: Callable[[int, int, int], None] | None = None,
    **settings: Any,
) -> Crashes:
    """Train an adversary that drives the template's second actor, and search for escapes.

    Args:
        template: A template name, YAML file, mapping or `Template`.
        parameters: Distributions or values that replace the template's.
        constraints: Constraints added to the template's.
        controller: The ego's controller: a name, or a mapping of one name to a controller.
        vehicle: Vehicle settings.
        duration: Scenario duration in s; by default the template's.
        library: Path of a library in which to store the crashes and escapes.
        tags: Tags for the stored crashes.
        out: Output directory. An interrupted run resumes from it.
        out_root: Parent of an automatically named output directory.
        progress: Called with the episode count, the budget and the crash count.
        **settings: `method`, `budget`, `seed`, `starts`, `keep`, `score`, `crash_reward`,
            `choose_road`, `lead` and `cycles`.

    Returns:
        The adversary, the selected scenarios and their summary.

    Raises:
        InputError: If a setting is invalid or the template does not support an adversary.
        DivergenceError: If training diverges.
    """
    exit_if_worker()
    options = AdversarySettings.parse(settings)
    labels = ScenarioLabels.parse({"tags": tags})
    parameters = _default_others_to_tires(template, parameters or {})
    overrides = {"parameters": parameters, "vehicle": vehicle, "duration": duration}
    sweep = build_sweep(template, overrides | {"add": ["adversary"]}, constraints, controller)
    starts = sample_starts(sweep.space, options.starts, options.road_variant_count, options.seed)
    seeds = np.repeat(np.arange(options.starts), options.road_variant_count)
    check_starts(sweep, starts, seeds)
    if library is not None:
        Library(library, write=True).close()  # fail before training if the library is unusable
    trainer = AdversaryTrainer(sweep, starts, seeds, options)

    provenance = get_run_provenance(sweep)
    config = json.loads(provenance.settings_json) | options.model_dump()
    versions = {"controller": provenance.controller_version, "simulator": provenance.simulator}
    manifest = ADVERSARY_RUN_FORMAT.build_manifest(config, versions)
    with open_run(ADVERSARY_RUN_FORMAT, manifest, out, out_root, options.method) as active_run:
        report_progress = progress or (lambda *_: None)
        report_progress(0, options.budget, 0)
        adversary = train_with_checkpoints(
            trainer,
            active_run.directory,
            lambda episode_count, crash_count: report_progress(
                episode_count, options.budget, crash_count
            ),
        )
        records = adversary.episode_records
        groups = np.asarray(records.start_index) // options.road_variant_count
        selected_indices = select_top_k_per_group(
            groups, options.rank_episodes(records), options.keep
        )
        records = jax.tree.map(lambda leaf: leaf[..., selected_indices], records)
        escape_search = EscapeSearch(sweep)
        seeds = seeds[records.start_index]
        values = build_scenario_values(records, starts, adversary.environment.choices)
        analysis = analyze_avoidability(sweep, escape_search, values, seeds, options.lead)
        start_column = pa.array(records.start_index // options.road_variant_count)
        table = analysis.table.append_column("start", start_column)
        summary = {
            "episodes": options.budget,
            "crashed_in_training": float((adversary.episode_records.crash_tick >= 0).mean()),
            "starts": options.starts,
            "starts_played": len(table["start"].unique()),
        } | summarize_avoidability(table)
        active_run.write_output(FOUND_SCENARIOS_FILENAME, partial(pq.write_table, table))
        active_run.write_output(SUMMARY_FILE, summary)
    if library is None:
        return Crashes(adversary, escape_search, table, summary, active_run.directory)

    crash_rows = np.flatnonzero(table["escape"].is_valid())
    with Library(library, write=True) as scenario_library:
        crash_tags = (*labels.tags, options.method)
        crash_ids = scenario_library.add(sweep, table.take(crash_rows), "adversarial", crash_tags)
        parent_ids = np.array(crash_ids, int)[np.searchsorted(crash_rows, analysis.avoidable_rows)]
        escape_seeds = seeds[analysis.avoidable_rows]
        escape_ids = store_escapes(
            scenario_library,
            escape_search,
            analysis.escape_values,
            escape_seeds,
            parent_ids.tolist(),
        )
    return Crashes(
        adversary,
        escape_search,
        table,
        summary,
        active_run.directory,
        tuple(crash_ids),
        tuple(escape_ids),
    )


def _default_others_to_tires(
    template: TemplateInput, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `parameters` with `others: on_tires`, unless they or `template` set `others`."""
    explicit_parameters = (
        {} if isinstance(template, Template) else load_sweep_config(template).parameters
    )
    is_explicit = "others" in map(normalize_key, {**explicit_parameters, **parameters})
    return ({} if is_explicit else {"others": "on_tires"}) | dict(parameters)


def select_top_k_per_group(groups: np.ndarray, scores: np.ndarray, top_count: int) -> np.ndarray:
    """Return the indices of each group's top `top_count` scores, by group and descending score."""
    sorted_indices = np.lexsort((-scores, groups))
    ranks_in_group = np.arange(len(sorted_indices)) - np.searchsorted(
        groups[sorted_indices], groups[sorted_indices]
    )
    return sorted_indices[ranks_in_group < top_count]
