"""Resimulation of a scenario and its reference road, recording the channels of a replay."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from sf3d_jax.core.tree_util import concatenate_batches
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.execution.recording import resimulate_worlds
from sf3d_jax.sim.outcome import TTC_HORIZON, Outcome
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.scene.actor_kinds import ACTOR_KINDS
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.trajectory import Trajectory
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.description import MapGeometry
from sf3d_jax.tasks.scenarios.batches import to_reference_road
from sf3d_jax.tasks.scenarios.metrics import FAILURE_NAMES, ScenarioMetrics
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.task import EGO_INDEX
from sf3d_jax.workflows.replay.frames import (
    PairedTrajectories,
    ReplayTrajectory,
    VehicleSummary,
    compile_replay_sampler,
)
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

VERDICT_LABELS = {"pass": "passes", "borderline": "is borderline"}


def resimulate_scenario(
    sweep: Sweep,
    values: ParameterValues,
    seed: int,
    title: str,
    stored_verdict: str | None = None,
    progress: ProgressCallback | None = None,
) -> PairedTrajectories:
    """Simulate `values` with the compiled program of `sweep`, on the reference and actual roads.

    The ego's description mentions `stored_verdict` if the new verdict differs from it.
    """
    paired_values = to_reference_road(values), values
    executor = sweep.executor
    worlds = sweep.build_worlds(concatenate_batches(paired_values), np.full(2, seed))
    chunk_count = sweep.get_chunk_counts(values).item()
    vehicle_count = worlds[0].actors.speed.shape[1]
    sample_frame = compile_replay_sampler(
        executor,
        sweep.controller,
        lambda episode: episode.state.cursor.progress,
        chunk_count * vehicle_count,
    )
    trajectories, final_episode = resimulate_worlds(
        sweep.runner, worlds, sweep.tiled_controller, chunk_count, sample_frame, 2, progress
    )
    metrics = executor.compile_function(ScenarioMetrics.from_episode)(final_episode)
    metrics, outcome = executor.gather_to_host((metrics, final_episode.outcome), 2)
    scene = sweep.build_scene(values, np.array([seed]))
    friction, grade, water = (values[name][0] for name in ("friction", "grade", "water"))
    names = REFERENCE_CONDITION, f"mu {friction:.2f}, grade {grade:+.1f}%, {water:.1f} mm"
    replays = []
    for world_index, name in enumerate(names):
        trajectory = trajectories.select_world(world_index)
        vehicles = _summarize_vehicles(scene, outcome, trajectory, world_index)
        result = {key: column[world_index].as_py() for key, column in metrics.to_columns().items()}
        vehicles[EGO_INDEX] = replace(
            vehicles[EGO_INDEX],
            description=_describe_ego_outcome(result, stored_verdict if world_index else None),
            closest_approach_time=_find_closest_approach_frame(trajectory) * sweep.frame_interval,
        )
        condition = sweep.build_condition(paired_values[world_index])
        replays.append(ReplayTrajectory(name, condition, trajectory, vehicles))
    geometry = MapGeometry(sweep.family.build_lanes(values))
    pair = replays[0], replays[1]
    return PairedTrajectories(
        sweep.config.controller, seed, title, geometry, scene, sweep.frame_interval, pair
    )


def _summarize_vehicles(
    scene: Scene, outcome: Outcome, trajectory: Trajectory, world_index: int
) -> list[VehicleSummary]:
    actors = jax.device_get(scene.actors.replace(position=None))
    failure_ticks = outcome.failure_tick[:, world_index].tolist()
    vehicles = []
    for index, (failure, tick) in enumerate(
        zip(outcome.failure[:, world_index], failure_ticks, strict=True)
    ):
        is_kinematic = actors.dynamic is not None and not actors.dynamic[index, 0]
        labels = ["car" if actors.kind is None else ACTOR_KINDS[actors.kind[index, 0]]]
        labels.append("kinematic" if is_kinematic else "on tires")
        if not trajectory.is_present[:, index].any():
            labels[1] = "absent"
        if failure:
            labels.append(f"{FAILURE_NAMES[failure].replace('_', ' ')} at {tick / TICK_RATE:.1f} s")
        failure_time = tick / TICK_RATE if failure else None
        vehicles.append(
            VehicleSummary(", ".join(labels), index == EGO_INDEX, is_kinematic, failure_time)
        )
    return vehicles


def _describe_ego_outcome(result: dict[str, Any], stored_verdict: str | None) -> str:
    if failure := result["failure"]:
        impact = f"at {result['failure_time']:.1f} s and {result['impact_speed']:.1f} m/s"
        description = f"{failure.replace('_', ' ')} {impact}"
    else:
        description = VERDICT_LABELS[result["verdict"]]
        if result["min_ttc"] < TTC_HORIZON:
            description += f", minimum TTC {result['min_ttc']:.1f} s"
    if stored_verdict not in (None, result["verdict"]):
        description += f" (stored: {stored_verdict})"
    return f"the ego, {description}"


def _find_closest_approach_frame(trajectory: Trajectory) -> int:
    """Return the frame at which another actor is nearest to the ego, or the last if none exists."""
    x, y = trajectory.x, trajectory.y
    distances = np.hypot(x - x[:, [EGO_INDEX]], y - y[:, [EGO_INDEX]])
    distances = np.where(trajectory.is_present, distances, np.inf)[:, EGO_INDEX + 1 :]
    min_distances = distances.min(axis=1, initial=np.inf)
    return int(min_distances.argmin()) if np.isfinite(min_distances).any() else len(x) - 1
