"""Conversion of rollouts and resimulated result directories to clips."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np

from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import Lane, Source, Track
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, count_chunks
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.actor_kinds import ACTOR_KINDS
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State
from sf3d_jax.sim.trajectory import Trajectory, sample_track
from sf3d_jax.tasks.description import DEFAULT_LANE_WIDTH, build_route_lanes
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator
from sf3d_jax.workflows.mine.track_table import Clip
from sf3d_jax.workflows.replay.world_resimulation import resimulate_stored_worlds
from sf3d_jax.workflows.results.results import Results

# Unlisted actor kinds map to "vehicle".
TRACK_KIND_BY_ACTOR_KIND = {"pedestrian": "pedestrian", "cyclist": "cyclist"}
TRACK_KIND_BY_ACTOR_KIND |= dict.fromkeys(("cone", "barrier", "cargo"), "other")
MAX_SAMPLES = 20_000_000  # limit on vehicles * frames * worlds per batch


def rollout_clips(
    scene: Scene, condition: Condition, states: State, lane_width: float = DEFAULT_LANE_WIDTH
) -> list[Clip]:
    """Convert a recorded rollout to clips, treating each route as a lane.

    Args:
        scene: The simulated scene.
        condition: The simulated road condition.
        states: States from `rollout(..., record=lambda episode: episode.state)`.
        lane_width: Lane width in m.

    Returns:
        One clip per world, in flattened batch order.

    Raises:
        InputError: If `states` is not a recorded sequence of states.
    """
    if not isinstance(states, State) or states.present.ndim != scene.actors.speed.ndim + 1:
        actual_description = (
            f"shape {states.present.shape}" if isinstance(states, State) else type(states).__name__
        )
        raise InputError(
            "states: expected the output of rollout(record=lambda episode: episode.state), "
            f"got {actual_description}"
        )
    trajectory = jax.device_get(_sample_states(scene, condition, states))
    trajectory = jax.tree.map(lambda field: field.reshape(*field.shape[:2], -1), trajectory)
    lanes = build_route_lanes(scene.routes, lane_width)
    return [
        replace(
            _build_clip(trajectory.select_world(world_index), "rollout", lanes), world=world_index
        )
        for world_index in range(trajectory.x.shape[-1])
    ]


def resimulate_result_clips(
    results: Results,
    controllers: Mapping[str, Controller | str],
    conditions: Sequence[str],
    world_count: int,
) -> Iterator[Clip]:
    """Resimulate worlds with the evaluator's program and verify them against `results`."""
    # Keep all conditions of the run: they determine the program's shapes and thus its rounding.
    evaluator = PairedEvaluator(
        results.config.model_copy(update={"worlds": world_count}), controllers
    )
    if evaluator.config.vehicle_count != results.config.vehicle_count:
        raise InputError(
            "scene: the file changed after the evaluation; repeat the evaluation "
            f"(expected {results.config.vehicle_count} vehicles, "
            f"got {evaluator.config.vehicle_count})"
        )
    jobs = list(product(map(evaluator.condition_names.index, conditions), range(world_count)))
    return _simulate_clips(results, evaluator, np.array(jobs))


def _simulate_clips(
    results: Results, evaluator: PairedEvaluator, jobs: np.ndarray
) -> Iterator[Clip]:
    """Yield a clip for each (condition index, world index) row of `jobs`."""
    [(controller_name, controller)] = evaluator.controllers.items()
    config = results.config
    definition = evaluator.definition
    executor = evaluator.executor
    chunk_count = count_chunks(controller, config.duration)
    sample_frame = executor.compile_function(_sample_frame)
    lanes = build_route_lanes(
        definition.build_mixed_scene(np.full(executor.tile_size, config.seed)).routes,
        config.road.lane_width,
    )
    scene_name = Path(config.display_name).stem
    batch_size = int(
        np.clip(MAX_SAMPLES // (chunk_count * config.vehicle_count), 1, executor.batch_size)
    )
    for condition_indices, world_indices in (
        batch.T for batch in np.split(jobs, range(batch_size, len(jobs), batch_size))
    ):
        seeds = config.seed + world_indices
        condition_names = [evaluator.condition_names[index] for index in condition_indices]
        trajectory, _ = resimulate_stored_worlds(
            results, evaluator, condition_indices, seeds, sample_frame
        )
        for index, seed in enumerate(seeds.tolist()):
            if (geometry := definition.build_map_geometry(seed)).actors:
                actor_labels = [(actor.name, actor.kind) for actor in geometry.actors]
                clip = _build_clip(
                    trajectory.select_world(index), geometry.name, geometry.lanes, actor_labels
                )
                clip = replace(clip, origin=complex(*geometry.origin[:2]))
            else:
                clip = _build_clip(trajectory.select_world(index), scene_name, lanes)
            file = str(results.folder or "")
            yield replace(
                clip,
                file=file,
                controller=controller_name,
                condition=condition_names[index],
                world=seed,
            )


def _sample_frame(scene: Scene, condition: Condition, episode: Episode) -> Trajectory:
    return sample_track(scene, condition, episode.state)


@jax.jit
def _sample_states(scene: Scene, condition: Condition, states: State) -> Trajectory:
    return jax.vmap(partial(sample_track, scene, condition))(states)


def _build_clip(
    trajectory: Trajectory,
    name: str,
    lanes: tuple[Lane, ...],
    actor_labels: Sequence[tuple[str, str]] = (),
) -> Clip:
    tracks, friction = [], []
    for actor_index in np.flatnonzero(trajectory.is_present.any(axis=0)).tolist():
        is_present = trajectory.is_present[:, actor_index]
        samples = jax.tree.map(
            lambda field: field[is_present, actor_index].astype(float),  # noqa: B023
            trajectory,
        )
        default_kind = TRACK_KIND_BY_ACTOR_KIND.get(ACTOR_KINDS[int(samples.kind[0])], "vehicle")
        label, kind = (
            actor_labels[actor_index] if actor_labels else (str(actor_index), default_kind)
        )
        size = (samples.length[0], samples.width[0], np.nan)
        position = np.c_[samples.x, samples.y, samples.ground_height]
        motion = samples.time, position, samples.heading, samples.speed
        tracks.append(Track(label, kind, *size, *motion))  # type: ignore[arg-type]
        friction.append(samples.friction)
    return Clip(Source(name, "rollout", lanes, tuple(tracks)), friction=tuple(friction))
