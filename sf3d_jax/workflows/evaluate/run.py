"""The `evaluate` workflow: runs a paired evaluation and writes its result directory."""

import dataclasses
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import jax
import pyarrow as pa

from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.storage import write_parquet
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.execution import provenance
from sf3d_jax.tasks.registry import ALL_TASKS, TaskInput, load_tasks
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator
from sf3d_jax.workflows.report.contents import build_report_contents
from sf3d_jax.workflows.report.html_pages import render_report
from sf3d_jax.workflows.results.comparison import compare
from sf3d_jax.workflows.results.results import (
    REPORT_FILE,
    RESULTS_FORMAT,
    SUMMARY_FILE,
    VEHICLES_FILE,
    Results,
    load_results,
)
from sf3d_jax.workflows.run.lifecycle import open_run
from sf3d_jax.workflows.run.shards import load_shards, save_shard


@overload
def evaluate(
    config: ConfigInput = None, *, task: Literal["all"], **settings: Any
) -> dict[str, Results]: ...
@overload
def evaluate(
    config: ConfigInput = None, *, task: TaskInput | None = None, **settings: Any
) -> Results: ...
def evaluate(
    config: ConfigInput = None,
    *,
    task: TaskInput | None = None,
    out: str | Path | None = None,
    out_root: str | Path | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Results | dict[str, Results]:
    """Simulate each controller on each condition, pairing every world with its reference.

    Args:
        config: YAML path or mapping of settings.
        task: A name that `sf3d tasks` lists, `module:name`, a `TaskDefinition` or a `Template`.
            `"all"` runs each benchmark task in a separate subdirectory of `out`.
        out: Output directory. An interrupted run with the same settings resumes from it.
        out_root: Parent of an automatically named output directory, used if `out` is None.
            If both are None, nothing is written.
        progress: Callback that receives the completed and total world counts.
        **settings: Overrides of `config`. `controllers` may map names to controller objects.

    Returns:
        The results, or results by task name if `task` is `"all"`.

    Raises:
        InputError: If a setting is invalid or the output directory contains a different run.
    """
    if task == ALL_TASKS:
        settings |= {"out_root": out_root, "progress": progress}
        return {
            name: evaluate(config, task=name, out=out and Path(out, name), **settings)
            for name, definition in load_tasks().items()
            if definition.is_benchmark
        }
    evaluator = PairedEvaluator.from_settings(config, settings | {"task": task})
    manifest = _build_manifest(evaluator)
    with open_run(
        RESULTS_FORMAT, manifest, out, out_root, "eval", workers=evaluator.workers, defer_lock=True
    ) as run:
        # The device count is known only after the workers have joined.
        total_capacity = sum(evaluator.workers.capacities)
        manifest["device"]["count"] = total_capacity // evaluator.executor.tile_size
        if (directory := run.directory) is None:
            return _run_remaining_jobs(evaluator, manifest, [], progress)
        run.acquire_lock()
        if run.was_complete:
            return dataclasses.replace(load_results(directory), reused=True)
        on_shard = partial(save_shard, directory)
        results = _run_remaining_jobs(
            evaluator, manifest, load_shards(directory), progress, on_shard
        )
        run.manifest = results.manifest
        with ThreadPoolExecutor(1) as pool:  # Arrow releases the GIL while the report is rendered
            write_future = pool.submit(write_parquet, directory / VEHICLES_FILE, results.vehicles)
            run.write_output(SUMMARY_FILE, results.to_summary())
            run.write_output(REPORT_FILE, render_report(build_report_contents(compare(results))))
            write_future.result()
    stored_manifest = json.loads(json.dumps(run.manifest))  # as `load_results` would read it
    return dataclasses.replace(results, manifest=stored_manifest, folder=directory)


def _run_remaining_jobs(
    evaluator: PairedEvaluator,
    manifest: dict[str, Any],
    shards: list[pa.Table],
    progress: ProgressCallback | None,
    on_shard: Callable[[pa.Table], None] | None = None,
) -> Results:
    """Run the jobs that follow those in `shards`."""
    first_job_index = sum(len(shard) for shard in shards) // evaluator.config.vehicle_count
    summary = evaluator.aggregate_results(
        [
            *shards,
            *evaluator.run_jobs(range(first_job_index, evaluator.job_count), progress, on_shard),
        ]
    )
    return Results(
        summary.vehicles, summary.cells, manifest | {"complete": True, "digests": summary.digests}
    )


def _build_manifest(evaluator: PairedEvaluator) -> dict[str, Any]:
    """Build the manifest. Its `run` entry identifies non-config inputs that affect results."""
    run_inputs = {
        "controller_digest": evaluator.controller_digests,
        "others_digest": evaluator.background_digest,
        # Covers the contents of any terrain files.
        "terrain_digest": compute_text_digest(evaluator.definition.terrain_digests),
        **evaluator.digest_task(),
        **provenance.get_numerical_environment(),
    }
    return RESULTS_FORMAT.build_manifest(evaluator.config.to_resolved_dict(), run_inputs) | {
        "versions": provenance.get_versions(),
        "device": {
            "platform": jax.default_backend(),
            "name": run_inputs["device"],
            "tile": evaluator.executor.tile_size,
        },
        "notes": list(evaluator.definition.notes),
        "digests": [],
    }
