"""The rows of `vehicles.parquet`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.safety import NOT_CROSSED, SAMPLE_PERIOD_TICKS
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.columns import CategoricalColumn, FinalState, IndexArray
from sf3d_jax.tasks.config.mixed_traffic import TESTED_DRIVER
from sf3d_jax.tasks.definition import TaskDefinition

REPLACEABLE_COLUMNS = {"start_lane", "final_x", "final_y"}  # by `build_columns`
FAILURE_NAMES = tuple(failure.name.lower() for failure in Failure if failure != Failure.NONE)


def build_vehicle_rows(
    definition: TaskDefinition,
    controller: str,
    condition_indices: IndexArray,
    seeds: IndexArray,
    final_state: FinalState,
    reserved_columns: Sequence[str] = (),
) -> pa.Table:
    """Return a row for each vehicle of each world in `final_state`, which is on the host.

    Raise `InputError` if a task column has the name of a common one or of `reserved_columns`.
    """
    actors, outcome, safety = final_state.actors, final_state.outcome, final_state.safety
    vehicle_count, world_count = actors.route.shape
    exposure = safety.exposure
    has_samples = safety.sample_count > 0
    min_mu = np.asarray(outcome.min_mu, float)

    def flatten_rows(values: Any) -> np.ndarray:
        return np.broadcast_to(values, (vehicle_count, world_count)).T.reshape(-1)

    def build_column(values: Any, is_valid: Any = True) -> pa.Array:
        return pa.array(
            flatten_rows(values), mask=None if is_valid is True else ~flatten_rows(is_valid)
        )

    def build_string_column(
        categories: Sequence[str], index: Any, is_valid: Any = True
    ) -> pa.Array:
        return pa.array(categories, pa.string()).take(build_column(index, is_valid))

    def convert_task_column(values: Any) -> pa.Array:
        if isinstance(values, CategoricalColumn):
            return build_string_column(values.categories, values.indices, values.is_valid)
        return build_column(np.ma.getdata(values), ~np.ma.getmaskarray(values))

    def build_duration_column(sample_counts: Any) -> pa.Array:
        return build_column(sample_counts * SAMPLE_PERIOD_TICKS / TICK_RATE)

    def build_gate_speed_column() -> pa.Array:
        if safety.crossings is None:
            return pa.nulls(
                vehicle_count * world_count, pa.list_(pa.field("element", pa.float32()))
            )
        speeds = np.ascontiguousarray(safety.crossings.gate_speeds.T)
        return pa.ListArray.from_arrays(
            np.arange(0, speeds.size + 1, speeds.shape[-1], dtype=np.int32),
            pa.array(speeds.reshape(-1), mask=speeds.reshape(-1) == NOT_CROSSED),
            pa.list_(pa.field("element", pa.from_numpy_dtype(speeds.dtype))),
        )

    task_columns = {
        name: convert_task_column(values)
        for name, values in definition.build_columns(seeds, final_state).items()
    }
    common_columns = {
        "controller": build_string_column([controller], 0),
        "condition": build_string_column(
            list(definition.config.condition_configs), condition_indices
        ),
        "scene_seed": build_column(seeds),
        "vehicle": build_column(np.arange(vehicle_count)[:, None]),
        "start_lane": pa.nulls(vehicle_count * world_count, pa.string()),
        "tested": build_column(actors.driver is None or actors.driver == TESTED_DRIVER),
        "passed": build_column(outcome.passed),
        "censored": build_column(outcome.censored),
        "strict_success": build_column(outcome.strict_success),
        "failure": build_string_column(FAILURE_NAMES, outcome.failure - 1, ~outcome.valid),
        "failure_time": build_column(outcome.failure_tick / TICK_RATE, ~outcome.valid),
        "passage_time": build_column(outcome.passage_tick / TICK_RATE, outcome.passed),
        "valid_time": build_column(outcome.valid_ticks / TICK_RATE),
        "world_ended": build_column(outcome.scoring_ended),
        "min_ttc": build_column(outcome.min_ttc),
        "low_ttc_time": build_column(outcome.low_ttc_ticks / TICK_RATE),
        "max_drac": build_column(safety.max_drac),
        "min_headway": build_column(safety.min_headway),
        "peak_friction_use": build_column(safety.peak_friction_use, has_samples),
        "mean_friction_use": build_column(safety.mean_friction_use, has_samples),
        "excess_time": build_duration_column(safety.excess_sample_count),
        "risk_time": build_duration_column(exposure.at_risk_sample_count),
        "exposed_time": build_duration_column(exposure.exposed_sample_count),
        "clear_time": build_duration_column(exposure.clear_sample_count),
        "clear_exposed_time": build_duration_column(exposure.clear_exposed_sample_count),
        "ended_at_risk": build_column(exposure.is_at_risk),
        "ended_exposed": build_column(exposure.is_exposed),
        "ended_clear": build_column(exposure.is_clear),
        "mean_speed": build_column(outcome.mean_speed),
        "gate_speeds": build_gate_speed_column(),
        "min_mu": build_column(min_mu.round(6), np.isfinite(min_mu)),
        "final_x": build_column(final_state.position.x),
        "final_y": build_column(final_state.position.y),
    }
    reserved_names = {*common_columns, *reserved_columns} - REPLACEABLE_COLUMNS
    if names := sorted(reserved_names & task_columns.keys()):
        raise InputError(f"build_columns: the column name {names[0]!r} is reserved; rename it")
    return pa.table(common_columns | task_columns)
