"""`Results`, the output of an evaluation, and the loader of its result directory."""

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.hashing import check_matched_pair
from sf3d_jax.core.storage import compute_file_digest
from sf3d_jax.errors import InputError
from sf3d_jax.execution.provenance import NUMERICAL_ENVIRONMENT_KEYS
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.workflows.results.cells import CellSummary
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.shards import SHARD_DIRECTORY

SUMMARY_FILE = "summary.json"
VEHICLES_FILE = "vehicles.parquet"
REPORT_FILE = "report.html"
RESULTS_FORMAT = RunDirectoryFormat(
    "sf3d-results",
    2,
    "result",
    partial_result_patterns=("*.parquet",),
    output_files=(VEHICLES_FILE, SUMMARY_FILE, REPORT_FILE),
    digested_files=(VEHICLES_FILE, SUMMARY_FILE),
    temporary_directories=(SHARD_DIRECTORY,),
)


@dataclass(frozen=True)
class Results:
    """The result of `evaluate`. docs/reference/output-formats.md describes its fields."""

    vehicles: pa.Table  # a row per controller, condition, world and vehicle
    cells: list[CellSummary]  # a summary per controller and condition
    manifest: dict[str, Any]  # the content of manifest.json
    folder: Path | None = None  # result directory; None if nothing was written
    reused: bool = False  # loaded from the result directory without simulation

    @cached_property
    def config(self) -> EvaluationConfig:
        """The resolved configuration of the evaluation."""
        return EvaluationConfig.parse(self.manifest["config"], str(self.folder or "results"))

    def cell(self, condition: str, controller: str | None = None) -> CellSummary:
        """Return the summary of a cell.

        Args:
            condition: Condition name.
            controller: Controller name. Defaults to the first controller.

        Returns:
            The metrics of `controller` under `condition`.

        Raises:
            KeyError: If the results have no such cell.
        """
        for cell in self.cells:
            if cell.condition == condition and controller in (None, cell.controller):
                return cell
        raise KeyError(condition if controller is None else (condition, controller))

    def collect_warnings(self) -> list[str]:
        """Return warnings about ignored inputs, uncontacted conditions and faults."""
        conditions = self.config.condition_configs
        contact_warnings = [
            f"{cell.controller}: no wheel ever touched {cell.condition}, so the results do not "
            "measure its effect."
            for cell in self.cells
            if not cell.touched and conditions[cell.condition] != conditions[REFERENCE_CONDITION]
        ]
        return [*self.manifest.get("notes", ()), *contact_warnings, *self.collect_fault_warnings()]

    def collect_fault_warnings(self) -> list[str]:
        """Return a warning for every controller that produced non-finite commands or states."""
        fault_rows = self.vehicles.select(["controller", "failure"]).filter(
            pc.field("failure") == "fault"
        )
        vehicle_count = len(self.vehicles) // len({cell.controller for cell in self.cells})
        return [
            f"{controller}: {fault_count:,} of {vehicle_count:,} vehicles faulted, since their "
            "command or state was NaN or infinite. They were removed from their worlds, and "
            "their rows have failure = fault."
            for controller, fault_count in Counter(fault_rows["controller"].to_pylist()).items()
        ]

    def to_summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`."""
        return {
            "format_version": RESULTS_FORMAT.version,
            "cells": [dataclasses.asdict(cell) for cell in self.cells],
        }


def load_results(directory: str | Path) -> Results:
    """Load a complete evaluation, and verify its file and pair digests.

    Args:
        directory: Result directory that `evaluate` wrote.

    Returns:
        The stored results.

    Raises:
        InputError: If the directory is not a result directory, or is incomplete or corrupt.
    """
    directory = expand_path(directory)
    manifest = RESULTS_FORMAT.read_manifest(directory)
    if not manifest["complete"]:
        raise InputError(f"{directory}: this run is incomplete; repeat its command to resume it")
    try:
        for name in RESULTS_FORMAT.digested_files:
            if compute_file_digest(directory / name) != manifest["files"][name]:
                raise InputError(f"{name} does not match its digest in the manifest")
        cells = [
            CellSummary(**cell)
            for cell in json.loads((directory / SUMMARY_FILE).read_bytes())["cells"]
        ]
        vehicles = pq.read_table(directory / VEHICLES_FILE)
        digests = {
            (cell["controller"], cell["condition"]): cell["digests"] for cell in manifest["digests"]
        }
        for (controller, condition), cell_digests in digests.items():
            reference_digests = digests[controller, REFERENCE_CONDITION]
            check_matched_pair(reference_digests, cell_digests, f"{controller} on {condition}")
        results = Results(vehicles, cells, manifest, directory)
        _check_layout(results, list(digests))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{directory}: the results are corrupt ({error}); "
            f"delete {SUMMARY_FILE} and repeat the command"
        ) from None
    return results


def _check_layout(results: Results, digested_cells: list[tuple[str, str]]) -> None:
    """Check the manifest, which has no digest, against the rows that its config indexes."""
    config = results.config
    expected_cells = list(product(config.controllers, config.condition_configs))
    summarized_cells = [(cell.controller, cell.condition) for cell in results.cells]
    row_count = len(expected_cells) * config.worlds * config.vehicle_count
    if not expected_cells == digested_cells == summarized_cells:
        reason = "its controllers and conditions differ from the stored cells"
    elif config.worlds != results.cells[0].worlds:
        reason = f"expected {config.worlds} worlds, got {results.cells[0].worlds}"
    elif config.seed != (first_seed := results.vehicles["scene_seed"][0].as_py()):
        reason = f"expected seed {config.seed}, got {first_seed}"
    elif len(results.vehicles) != row_count:
        reason = f"expected {row_count:,} rows, got {len(results.vehicles):,}"
    elif missing_keys := set(NUMERICAL_ENVIRONMENT_KEYS) - results.manifest["run"].keys():
        reason = f"missing key run.{min(missing_keys)}"
    else:
        return
    raise InputError(f"its manifest does not describe its rows: {reason}")
