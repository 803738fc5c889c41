"""Avoidability analysis: which crashes have an escape, and how many frames are infeasible."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jax import Array

from sf3d_jax.metrics.feasibility import FEASIBILITY_FUNCTIONS
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.sampling import take_values
from sf3d_jax.workflows.adversary.escape_search import (
    DEFAULT_LEAD_TIME,
    EscapeSearch,
    EscapeSearchResult,
)
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

ESCAPE_LABELS = ("found", "none found")


@dataclass(frozen=True)
class AvoidabilityReport:
    """The `Sweep.pair` table with added `escape` and frame count columns, and the escapes."""

    table: pa.Table
    avoidable_rows: np.ndarray  # indices of the rows for which an escape was found
    escape_values: (
        ParameterValues  # scenario values for `EscapeSearch.escape_sweep`, one per avoidable row
    )


def analyze_avoidability(
    sweep: Sweep,
    escape_search: EscapeSearch,
    values: ParameterValues,
    seeds: np.ndarray,
    lead_time: float = DEFAULT_LEAD_TIME,
) -> AvoidabilityReport:
    table = sweep.pair(values, seeds)
    crash_rows = np.flatnonzero(np.array(table["failure"].to_pylist()) == "collision")
    escapes = EscapeSearchResult(np.zeros(0, bool), {}, np.zeros(0, int))
    if len(crash_rows):
        crash_times = table["failure_time"].take(crash_rows).to_numpy()
        crash_values = take_values(values, crash_rows)
        escapes = escape_search.find_escapes(
            crash_values, seeds[crash_rows], crash_times, lead_time
        )
    label_indices = np.full(len(table), -1)
    label_indices[crash_rows] = ~escapes.is_found
    is_running, scores = sweep.film(values, seeds, compute_feasibility_scores)
    columns = {
        "escape": pa.array(ESCAPE_LABELS).take(pa.array(label_indices, mask=label_indices < 0)),
        "frames": is_running.sum(0),
        "infeasible_frames": (is_running & (scores["margin"] < 0)).sum(0),
        "infeasible_frames_published": (is_running & (scores["published"] < 0)).sum(0),
    }
    for name, column in columns.items():
        table = table.append_column(name, pa.array(column))
    escape_values = take_values(escapes.values, escapes.is_found)
    return AvoidabilityReport(table, crash_rows[escapes.is_found], escape_values)


def compute_feasibility_scores(
    scene: Scene, condition: Condition, episode: Episode
) -> tuple[Array, dict[str, Array]]:
    """Return whether the scenario is still running and both feasibility scores, for one frame."""
    scores = jax.tree.map(
        lambda compute_score: compute_score(scene, condition, episode.state), FEASIBILITY_FUNCTIONS
    )
    return ~episode.outcome.scoring_ended, scores


def summarize_avoidability(table: pa.Table) -> dict[str, Any]:
    """Return the rates in `table` as fractions of all scenarios or of all frames."""
    escape_labels = np.array(table["escape"].to_pylist())
    frame_count = int(np.sum(table["frames"]))
    return {
        "scenarios": len(table),
        "collision_rate": float(np.isin(escape_labels, ESCAPE_LABELS).mean()),
        "avoidable": float((escape_labels == ESCAPE_LABELS[0]).mean()),
        "road_caused": float(np.mean(table["road_caused"])),
        **{
            name: int(np.sum(table[name])) / frame_count
            for name in ("infeasible_frames", "infeasible_frames_published")
        },
    }
