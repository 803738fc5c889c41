"""The result of a failure search and the tables that it contains."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.tasks.scenarios.batches import build_parameter_column, to_reference_road
from sf3d_jax.workflows.search.boundary import FailureBoundary
from sf3d_jax.workflows.search.estimators import ProbabilityEstimate
from sf3d_jax.workflows.search.gaussian_mixture import farthest_point_sample
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.settings import SearchSettings
from sf3d_jax.workflows.search.simulation_objective import SimulationObjective
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

FORMAT_VERSION = 1
ATTRIBUTION_SAMPLE_COUNT = 1024


@dataclass(frozen=True)
class Findings:
    """The runs, selected failures and probability estimate returned by `find_failures`."""

    settings: SearchSettings
    sweep: Sweep
    runs: pa.Table  # every run: `seed`, `parameters`, `risk`, `failed`, `typicality`, `weight`
    # Selected failures, paired as by `Sweep.pair`: the most probable, the highest-risk, then
    # farthest-point samples. Contains the highest-risk run if none failed.
    paired_runs: pa.Table
    first_failure: int | None  # spent budget after the first failing batch
    probability: ProbabilityEstimate | None = None
    road_caused_fraction: float | None = None  # fraction of `probability` caused by the road
    boundary: FailureBoundary | None = None
    ids: tuple[int, ...] = ()  # library IDs of `failures`
    folder: Path | None = None  # output directory
    figure_path: Path | None = None  # boundary figure in the output directory

    @property
    def failures(self) -> pa.Table:
        """Return the rows of `paired_runs` that failed."""
        return self.paired_runs.filter(pc.field("verdict") == "fail")

    def summary(self) -> dict[str, Any]:
        """Return the JSON-serializable summary that is written to search.json."""
        rows = self.paired_runs.to_pylist()
        probability = self.probability
        return {
            "format_version": FORMAT_VERSION,
            "template": self.sweep.family.name,
            "controller": self.sweep.config.controller,
            "method": self.settings.method,
            "budget": self.settings.budget,
            "runs": len(self.runs),
            "failures": pc.sum(self.runs["failed"]).as_py(),
            "first_failure": self.first_failure,
            "kept": len(self.failures),
            "road_caused": pc.sum(self.paired_runs["road_caused"]).as_py(),
            "likeliest": _summarize_run(rows[0]) if len(self.failures) else None,
            "riskiest": _summarize_run(max(rows, key=lambda row: row["risk"])),
            "probability": probability
            and dataclasses.asdict(probability)
            | {"half_width": probability.half_width, "road_share": self.road_caused_fraction},
        }


def _summarize_run(row: dict[str, Any]) -> dict[str, Any]:
    keys = ("run", "seed", "parameters", "risk", "typicality", "failure", "road_caused")
    return {key: row[key] for key in keys}


def build_runs_table(
    simulation: SimulationObjective, history: SearchHistory, weights: FloatArray | None
) -> pa.Table:
    columns = {
        "seed": simulation.compute_seeds(np.arange(history.run_count)),
        "parameters": build_parameter_column(
            simulation.sweep.space, simulation.to_parameter_values(history.points)
        ),
        "risk": history.risk,
        "failed": history.failed,
        "typicality": history.objective.compute_typicality(history.points),
    }
    return pa.table(columns if weights is None else columns | {"weight": weights})


def select_failures(history: SearchHistory, max_count: int) -> IntArray:
    """Select up to `max_count` diverse failures, in the order of `Findings.paired_runs`."""
    failure_indices = np.flatnonzero(history.failed)
    if not len(failure_indices):
        return history.risk.argmax(keepdims=True)
    squared_z_scores = (
        history.objective.compute_z_scores(history.points[failure_indices]) ** 2
    ).sum(axis=1)
    initial_indices = dict.fromkeys(
        [int(squared_z_scores.argmin()), int(history.risk[failure_indices].argmax())]
    )
    return failure_indices[
        farthest_point_sample(
            history.objective.encode_features(history.points[failure_indices]),
            list(initial_indices),
            max_count,
        )
    ]


def evaluate_paired_runs(
    simulation: SimulationObjective, history: SearchHistory, run_indices: IntArray
) -> pa.Table:
    points = history.points[run_indices]
    table = simulation.sweep.pair(
        simulation.to_parameter_values(points), simulation.compute_seeds(run_indices)
    )
    # Use the search's risks, in which non-finite values from numerical faults are replaced by 0.
    table = table.set_column(
        table.column_names.index("risk"), "risk", pa.array(history.risk[run_indices])
    )
    table = table.append_column(
        "typicality", pa.array(history.objective.compute_typicality(points))
    )
    return table.append_column("run", pa.array(run_indices))


def estimate_road_caused_fraction(
    simulation: SimulationObjective,
    history: SearchHistory,
    weights: FloatArray,
    rng: np.random.Generator,
) -> float | None:
    """Estimate the weighted fraction of failures that do not fail on the reference road."""
    if not (probabilities := weights * history.failed).any():
        return None
    sample_counts = rng.multinomial(ATTRIBUTION_SAMPLE_COUNT, probabilities / probabilities.sum())
    run_indices = np.flatnonzero(sample_counts)
    reference_values = to_reference_road(
        simulation.to_parameter_values(history.points[run_indices])
    )
    passes_on_reference = ~simulation.sweep.run(
        reference_values, simulation.compute_seeds(run_indices)
    ).failed
    return float(np.average(passes_on_reference, weights=sample_counts[run_indices]))
