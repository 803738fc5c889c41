"""Resimulation of an evaluated world and its reference, verified against the stored rows."""

import reprlib
from collections import defaultdict
from collections.abc import Mapping
from itertools import batched
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sf3d_jax.control.registry import is_user_controller
from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance
from sf3d_jax.execution.recording import FrameSampler, resimulate_worlds
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import count_chunks, get_chunk_ticks
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.trajectory import Trajectory
from sf3d_jax.tasks.columns import FinalState
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.config.evaluation import EvaluationConfig
from sf3d_jax.tasks.registry import TaskInput
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator
from sf3d_jax.workflows.replay.frames import (
    PairedTrajectories,
    ReplayTrajectory,
    VehicleSummary,
    compile_replay_sampler,
)
from sf3d_jax.workflows.results.results import Results
from sf3d_jax.workflows.results.vehicle_table import build_vehicle_rows

# Differences (s and m) allowed for floating-point rounding on another processor.
ROUNDING_TOLERANCES = {"passage_time": 0.1, "failure_time": 0.1, "final_x": 0.1, "final_y": 0.1}

VehicleRow = dict[str, Any]  # a row of vehicles.parquet, by column name


def resimulate_world(
    results: Results,
    world: int,
    condition: str,
    controller: str | Mapping[str, Controller] | None = None,
    progress: ProgressCallback | None = None,
    among: str | None = None,
    task: TaskInput | None = None,
) -> PairedTrajectories:
    """Resimulate the world with seed `world` under `condition` and under the reference.

    This runs the evaluator's compiled program one chunk at a time. Raise `InputError` if the final
    state differs from the rows in `results`.
    """
    config = results.config
    controllers = select_controller(config, controller, among)
    if not config.seed <= world < config.seed + config.worlds:
        last_seed = config.seed + config.worlds - 1
        raise InputError(f"world: this run has seeds {config.seed} to {last_seed}, not {world}")
    if condition == REFERENCE_CONDITION:
        raise InputError("condition: the reference is always shown; specify another condition")
    if condition not in config.condition_configs:
        hint = suggest_name(condition, config.condition_configs, "available conditions: {}")
        raise InputError(f"condition: this run has no {condition!r}; {hint}")

    # Keep all conditions of the run: they determine the program's shapes, and so its rounding.
    world_config = config.model_copy(update={"seed": world, "worlds": 1})
    evaluator = PairedEvaluator(world_config, controllers, task=task)
    if evaluator.config.vehicle_count != config.vehicle_count:
        raise InputError(
            "scene: its file has changed since the run; evaluate again to replay it "
            f"(expected {config.vehicle_count} vehicles, got {evaluator.config.vehicle_count})"
        )
    [(name, loaded_controller)] = evaluator.controllers.items()
    names = [REFERENCE_CONDITION, condition]
    definition, executor = evaluator.definition, evaluator.executor
    seeds = np.full(2, world)
    condition_indices = np.array([evaluator.condition_names.index(name) for name in names])
    sample_count = count_chunks(loaded_controller, config.duration) * config.vehicle_count
    sample_frame = compile_replay_sampler(
        executor, loaded_controller, definition.get_arc_length, sample_count
    )
    trajectory, rows = resimulate_stored_worlds(
        results, evaluator, condition_indices, seeds, sample_frame, progress
    )
    replays = [
        ReplayTrajectory(
            names[world_index],
            definition.build_conditions(condition_indices[[world_index]], seeds[:1]),
            trajectory.select_world(world_index),
            [_summarize_vehicle(row) for row in rows[world_index]],
        )
        for world_index in range(2)
    ]
    frame_interval = get_chunk_ticks(loaded_controller) * TICK_SECONDS
    geometry = definition.build_map_geometry(world)
    scene = definition.build_mixed_scene(seeds[:1])
    title = f"world {world}, on {geometry.name}" if geometry.name else f"world {world}"
    return PairedTrajectories(
        name, world, title, geometry, scene, frame_interval, (replays[0], replays[1])
    )


def resimulate_stored_worlds(
    results: Results,
    evaluator: PairedEvaluator,
    condition_indices: np.ndarray,
    seeds: np.ndarray,
    sample_frame: FrameSampler,
    on_progress: ProgressCallback | None = None,
) -> tuple[Trajectory, list[list[VehicleRow]]]:
    """Resimulate at most one batch of `results`, and return its trajectory and each world's rows.

    `condition_indices` has an entry for each of `seeds`, and `evaluator` has a single controller.
    Raise `InputError` if the rows differ from the stored rows.
    """
    [(name, controller)] = evaluator.controllers.items()
    config = results.config
    definition, executor = evaluator.definition, evaluator.executor
    conditions = [evaluator.condition_names[index] for index in condition_indices]
    stored_rows = _select_stored_rows(results, name, conditions, seeds.tolist())
    worlds = evaluator.build_worlds(condition_indices, seeds)
    trajectory, final_episode = resimulate_worlds(
        evaluator.runner,
        worlds,
        executor.replicate_inputs(controller),
        count_chunks(controller, config.duration),
        sample_frame,
        len(seeds),
        on_progress,
    )
    final_state = executor.gather_to_host(
        FinalState.from_episode(worlds[0], final_episode), len(seeds)
    )
    table = build_vehicle_rows(definition, name, condition_indices, seeds, final_state)
    rows = [list(batch) for batch in batched(table.to_pylist(), config.vehicle_count, strict=True)]
    for actual_rows, expected_rows in zip(rows, stored_rows, strict=True):
        check_rows_match(actual_rows, expected_rows, results.manifest["run"], evaluator)
    return trajectory, rows


def select_controller(
    config: EvaluationConfig, controller: str | Mapping[str, Controller] | None, among: str | None
) -> Mapping[str, Controller | str]:
    """Validate `controller` and `among` against `config`, and return `controller` by its name.

    `controller` defaults to the run's first. User code is executed only if the caller names it.
    """
    if not controller and is_user_controller(config.controllers[0]):
        raise InputError(
            f"controller: to run the code {config.controllers[0]!r}, name it with --controller"
        )
    controller = controller or config.controllers[0]
    controllers: Mapping[str, Controller | str] = (
        {controller: controller} if isinstance(controller, str) else controller
    )
    if len(controllers) != 1 or not controllers.keys() <= set(config.controllers):
        raise InputError(
            f"controller: must be one of {', '.join(config.controllers)}, "
            f"got {reprlib.repr(list(controllers))}"
        )
    background_name = config.mixed.among if config.mixed else None
    if among not in (None, background_name):
        raise InputError(
            f"among: this run has {background_name or 'no background controller'}, not {among!r}"
        )
    if background_name and not among and is_user_controller(background_name):
        raise InputError(f"among: to run the code {background_name!r}, name it with --among")
    return controllers


def _select_stored_rows(
    results: Results, controller: str, conditions: list[str], seeds: list[int]
) -> list[list[VehicleRow]]:
    """Return the rows of each `(condition, seed)`."""
    table = results.vehicles.filter(
        (pc.field("controller") == controller)
        & pc.field("condition").isin(conditions)
        & pc.field("scene_seed").isin(seeds)
    )
    rows_by_world = defaultdict(list)
    for row in table.to_pylist():
        rows_by_world[row["condition"], row["scene_seed"]].append(row)
    rows = [rows_by_world[key] for key in zip(conditions, seeds, strict=True)]
    if not all(rows):
        index = rows.index([])
        raise InputError(
            f"{results.folder}: its manifest lists a world that has no rows "
            f"(condition {conditions[index]!r}, seed {seeds[index]})"
        )
    return rows


def _summarize_vehicle(row: VehicleRow) -> VehicleSummary:
    return VehicleSummary(
        _describe_outcome(row),
        is_tested=row["tested"],
        is_replayed=bool(row.get("replayed")),
        failure_time=row["failure_time"],
        passage_time=row["passage_time"],
    )


def _describe_outcome(row: VehicleRow) -> str:
    if row.get("replayed"):
        collision = f", collision at {row['failure_time']:.1f} s" if row["failure"] else ""
        return f"{row['kind']} {row['actor']}, replayed{collision}"
    events = [f"passes at {row['passage_time']:.1f} s"] if row["passed"] else []
    if row["failure"]:
        events.append(f"{row['failure'].replace('_', ' ')} at {row['failure_time']:.1f} s")
    outcome = ", then ".join(events) or "neither passes nor fails"
    return outcome if row["tested"] else f"{outcome} (not under test)"


def check_rows_match(
    rows: list[VehicleRow],
    stored_rows: list[VehicleRow],
    stored_run: dict[str, Any],
    evaluator: PairedEvaluator,
) -> None:
    """Raise `InputError`, which lists the changed inputs, if `rows` differ from `stored_rows`."""

    def is_match(actual_row: VehicleRow, expected_row: VehicleRow) -> bool:
        return all(
            actual_row[name] == expected_row[name] for name in ("passed", "failure")
        ) and all(
            abs((actual_row[name] or 0) - (expected_row[name] or 0)) <= tolerance
            for name, tolerance in ROUNDING_TOLERANCES.items()
        )

    if len(rows) == len(stored_rows) and all(map(is_match, rows, stored_rows, strict=True)):
        return
    environment = provenance.get_numerical_environment()
    changed_inputs = [name for name, value in environment.items() if stored_run.get(name) != value]
    if not evaluator.controller_digests.items() <= stored_run.get("controller_digest", {}).items():
        changed_inputs.append("controller")
    terrain_digest = compute_text_digest(evaluator.definition.terrain_digests)
    if stored_run.get("terrain_digest") not in (None, terrain_digest):
        changed_inputs.append("scene or height file")
    if stored_run.get("others_digest") != evaluator.background_digest:
        changed_inputs.append("background controller")
    raise InputError(
        f"on {rows[0]['condition']} the resimulated world differs from the stored rows "
        f"(changed inputs: {', '.join(changed_inputs) or 'none recorded'}); "
        "evaluate again to replay it"
    )
