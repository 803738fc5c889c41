"""Resimulation of fitted scenarios and comparison with their source events."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from sf3d_jax.sim.controller import Controller
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.task import EGO_INDEX
from sf3d_jax.workflows.library.library import Library
from sf3d_jax.workflows.mine.events import (
    EVENT_UNITS,
    TIME_BASED_KINDS,
    EventThresholds,
    detect_events,
)
from sf3d_jax.workflows.mine.lane_matching import LaneMatcher
from sf3d_jax.workflows.mine.rollout_conversion import rollout_clips
from sf3d_jax.workflows.mine.template_fitting import TemplateFit
from sf3d_jax.workflows.mine.track_table import Clip, TrackTable, build_track_table
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

PROVENANCE_COLUMNS = ("file", "scene", "controller", "condition", "world")
RESIMULATION_SCHEMA = pa.schema(
    dict.fromkeys(("unfit", "template", "parameters", "verdict"), pa.string())
    | {"scenario": pa.int64(), "road_caused": pa.bool_()}
    | dict.fromkeys(("rebuilt_value", "path_error"), pa.float64())
)


@dataclass(frozen=True)
class ResimulationBatch:
    """The scenarios of one template under one controller."""

    sweep: Sweep
    template_fits: list[TemplateFit]
    table: pa.Table  # the result of `Sweep.pair`
    peak_values: list[dict[str, float]]  # per scenario, the most severe value by event kind
    path_errors: list[float | None]  # m, mean distance of the other actor from its recorded path


def resimulate_template_fits(
    controller_names: Mapping[TemplateFit, str],
    controllers: Mapping[str, Controller],
    thresholds: EventThresholds,
    progress: Callable[[int, int, str], None],
) -> list[ResimulationBatch]:
    """Simulate each fit in `controller_names`; `controllers` supplies objects by name."""
    groups: dict[tuple[str, str], list[TemplateFit]] = defaultdict(list)
    for template_fit, controller in controller_names.items():
        groups[template_fit.template, controller].append(template_fit)
    batches = []
    completed_count = 0
    for (template, controller), template_fits in groups.items():
        progress(completed_count, len(controller_names), template)
        config = {"template": template, "controller": controller}
        sweep = Sweep(config, controllers.get(controller), max_world_count=2 * len(template_fits))
        values = _build_values(sweep, template_fits)
        table = sweep.pair(values)
        peak_values, path_errors = [], []
        for template_fit, clip in zip(template_fits, simulate_clips(sweep, values), strict=True):
            track_table = build_track_table(clip, thresholds.smoothing)
            peak_values.append(_compute_peak_values(track_table, thresholds))
            path_errors.append(_compute_path_error(track_table, template_fit))
            progress(completed_count := completed_count + 1, len(controller_names), template)
        batches.append(ResimulationBatch(sweep, template_fits, table, peak_values, path_errors))
    return batches


def _build_values(sweep: Sweep, template_fits: Sequence[TemplateFit]) -> ParameterValues:
    defaults = sweep.space.decode_choices(sweep.space.read({}))
    return sweep.space.read(
        {
            name: [template_fit.parameters.get(name, default[0]) for template_fit in template_fits]
            for name, default in defaults.items()
        }
    )


def simulate_clips(sweep: Sweep, values: ParameterValues) -> Iterator[Clip]:
    """Simulate each scenario in `values` with seed 0 and yield it as a clip."""
    scenario_count = len(values["friction"])
    batch_size = sweep.executor.tile_size
    for offset in range(0, scenario_count, batch_size):
        # Pad the last batch to the same shape, to avoid recompilation.
        indices = np.minimum(offset + np.arange(batch_size), scenario_count - 1)
        batch: Any = jax.tree.map(lambda column: column[indices], values)  # noqa: B023
        world = sweep.build_scene(batch, np.zeros(batch_size, int)), sweep.build_condition(batch)
        for clip in rollout_clips(*world, sweep.film(batch).state)[: scenario_count - offset]:
            yield replace(clip, world=offset + (clip.world or 0))


def _compute_peak_values(track_table: TrackTable, thresholds: EventThresholds) -> dict[str, float]:
    events = detect_events(track_table, LaneMatcher(()).match_lanes(track_table), thresholds)
    peak_values = {}
    for kind in set(events.kind.tolist()):
        mask = (events.kind == kind) & ~events.is_after_contact
        is_ego = track_table.track_index[events.peak_row] == EGO_INDEX
        values = events.value[mask & (is_ego | (kind in TIME_BASED_KINDS))]
        if values.size:
            peak_values[kind] = float(values.min() if kind in TIME_BASED_KINDS else values.max())
    return peak_values


def _compute_path_error(track_table: TrackTable, template_fit: TemplateFit) -> float | None:
    is_other_actor = track_table.track_index == EGO_INDEX + 1
    positions = track_table.position[is_other_actor][: len(template_fit.other_displacement)]
    if not len(positions):
        return None
    return float(
        abs(positions - positions[0] - template_fit.other_displacement[: len(positions)]).mean()
    )


def store_scenarios(
    path: Path,
    batches: list[ResimulationBatch],
    events: pa.Table,
    template_fits: list[TemplateFit | str],
) -> dict[TemplateFit, int]:
    """Add the scenarios to the library at `path`, noting each first event. Return their IDs."""
    first_event_rows = {
        template_fit: row for row, template_fit in reversed(list(enumerate(template_fits)))
    }
    scenario_ids: dict[TemplateFit, int] = {}
    with Library(path, write=True) as library:
        for batch in batches:
            notes = map(
                _format_note,
                events.take(
                    [first_event_rows[template_fit] for template_fit in batch.template_fits]
                ).to_pylist(),
            )
            table = batch.table.append_column("note", pa.array(list(notes)))
            scenario_ids |= zip(
                batch.template_fits, library.add(batch.sweep, table, "mined"), strict=True
            )
    return scenario_ids


def append_resimulation_columns(
    events: pa.Table,
    template_fits: list[TemplateFit | str],
    batches: list[ResimulationBatch],
    scenario_ids: Mapping[TemplateFit, int],
) -> pa.Table:
    """Append the `RESIMULATION_SCHEMA` columns. Unstored scenarios are numbered from 0."""
    results_by_fit: dict[TemplateFit, tuple[dict[str, Any], dict[str, float]]] = {}
    for batch in batches:
        rows = batch.table.select(["verdict", "road_caused"]).to_pylist()
        for template_fit, row, peak_values, error in zip(
            batch.template_fits, rows, batch.peak_values, batch.path_errors, strict=True
        ):
            results_by_fit[template_fit] = (
                row
                | {
                    "scenario": scenario_ids.get(template_fit, len(results_by_fit)),
                    "path_error": error,
                },
                peak_values,
            )

    def build_row(template_fit: TemplateFit | str, kind: str) -> dict[str, Any]:
        if isinstance(template_fit, str):
            return {"unfit": template_fit}
        row, peak_values = results_by_fit.get(template_fit, ({}, {}))
        fit_columns = {
            "template": template_fit.template,
            "parameters": json.dumps(template_fit.parameters),
        }
        return fit_columns | row | {"rebuilt_value": peak_values.get(kind)}

    new_columns = pa.Table.from_pylist(
        list(map(build_row, template_fits, events["kind"].to_pylist(), strict=True)),
        RESIMULATION_SCHEMA,
    )
    return pa.table(
        [*events.columns, *new_columns.columns], [*events.column_names, *RESIMULATION_SCHEMA.names]
    )


def _format_note(event: dict[str, Any]) -> str:
    measure = f"{event['kind']} {event['value']:.2f} {EVENT_UNITS[event['kind']]}"
    origin = ", ".join(
        f"{name} {event[name]}" for name in PROVENANCE_COLUMNS if event[name] not in (None, "")
    )
    actors = f"{event['actor']} with {event['other']}"
    return f"{measure} of {actors} at {event['time']:g} s in {origin}"
