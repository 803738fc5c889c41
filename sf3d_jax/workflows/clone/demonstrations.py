"""Behavior cloning samples from recorded tracks, and closed-loop evaluation on them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sf3d_jax.control.features import ACTION_NAMES, FeatureConfig, Features
from sf3d_jax.control.idm import IDM
from sf3d_jax.control.policy import Policy
from sf3d_jax.control.stanley import Stanley
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.formats.source import Source, Track
from sf3d_jax.sim.controller import Team
from sf3d_jax.sim.episode import MIN_CHUNK_TICKS, Episode, advance_episode, initialize_episode
from sf3d_jax.sim.observation import EgoObservation, Observation, observe_state
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.physics.vehicle import GRAVITY
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.maps.builder import Maps
from sf3d_jax.tasks.maps.recordings import MIN_TRAVEL_DISTANCE
from sf3d_jax.tasks.maps.spawning import MAX_EXIT_TICK
from sf3d_jax.tasks.maps.task import TripTask

CONTROLLER_NAMES = ("clone", "idm", "constant velocity")
IDM_HEADWAY = 1.5  # s
EDGE_FRAME_COUNT = 5  # frames skipped at each end of a track, where acceleration is unreliable
MAX_TRIAL_FRAMES, MIN_TRIAL_FRAMES = 50, 20  # length limits of a closed-loop trial
RELATIVE_COST = 4  # compute cost of a world, which contains all actors of a log
MAX_SAMPLES = 5_000_000
UNREACHABLE_GOAL_DISTANCE = 1e6  # m


class ConstantVelocity(struct.PyTreeNode):
    """A baseline controller that maintains its speed and follows its route."""

    period = 1

    def init(self, observation: Observation, key: Array) -> None:
        return None

    def act(self, observation: Observation, memory: None, key: Array) -> tuple[Command, None]:
        acceleration = observation.route.add_grade_compensation(
            _compute_resistance(observation.ego)
        )
        return Command(acceleration, Stanley().steering(observation)), None


@dataclass(frozen=True)
class DemonstrationSamples:
    """Samples at 10 Hz. Accelerations are commands for a level road, in m/s²."""

    track_index: IntArray  # [sample]
    inputs: FloatArray  # [sample, input]
    recorded_acceleration: FloatArray  # [sample], command that reproduces the recording
    idm_acceleration: FloatArray  # [sample]
    constant_speed_acceleration: FloatArray  # [sample], command that maintains the speed


class DemonstrationDataset:
    """The recorded vehicles that move for at least 3 s, each with its recorded path as route."""

    def __init__(self, sources: Iterable[Source]) -> None:
        usable_sources = [
            replace(
                source, tracks=tuple(track for track in source.tracks if track.motion != "planned")
            )
            for source in sources
            if any(map(_is_demonstration, source.tracks))
        ]
        if not usable_sources:
            raise InputError("the logs contain no recorded vehicle that drives for 3 s or more")
        self.maps = maps = Maps(
            usable_sources, control_recorded_vehicles=True, headways=(IDM_HEADWAY,)
        )
        self._exit_ticks = np.zeros((maps.slot_count, len(maps)), int)
        track_rows = []
        for scene_index in range(len(maps)):
            for slot_index, actor in enumerate(maps.get_actor_specs(scene_index)):
                if actor.recording is None:
                    continue
                track = actor.recording.track
                exit_tick = round(track.time[-1] * TICK_RATE) + 1
                self._exit_ticks[slot_index, scene_index] = (
                    exit_tick if track.motion == "recorded" else MAX_EXIT_TICK
                )
                if actor.is_dynamic and _is_demonstration(track):
                    first_frame, last_frame = np.round(
                        track.time[[0, -1]] * LOG_SAMPLE_RATE
                    ).astype(int)
                    track_rows.append(
                        (
                            scene_index,
                            slot_index,
                            first_frame + EDGE_FRAME_COUNT,
                            last_frame - EDGE_FRAME_COUNT,
                        )
                    )
        self.scene_indices, self.slot_indices, self.first_frames, self.last_frames = (
            np.array(track_rows, int).reshape(-1, 4).T
        )
        if (sample_count := (self.last_frames - self.first_frames + 1).sum()) > MAX_SAMPLES:
            raise InputError(
                f"the logs contain {sample_count:,} samples; the limit is {MAX_SAMPLES:,}"
            )

    def __len__(self) -> int:
        return len(self.scene_indices)

    def collect_samples(self, input_indices: list[int]) -> DemonstrationSamples:
        """Collect samples of the features at `input_indices` in `FeatureConfig().names`."""
        track_indices, frame_indices = self._list_track_frames(1, 0)
        snapshots, snapshot_indices = np.unique(
            [self.scene_indices[track_indices], frame_indices], axis=1, return_inverse=True
        )
        sorted_indices = np.argsort(snapshot_indices)
        sample_table = np.zeros((len(track_indices), len(input_indices) + 3), np.float32)
        executor = self._create_executor(snapshots.shape[1])
        batches = executor.split_batches(snapshots.shape[1])
        row_index_groups = np.split(
            sorted_indices,
            np.searchsorted(
                snapshot_indices[sorted_indices], [batch.stop for batch in batches[:-1]]
            ),
        )
        outputs = executor.map_batches(
            _compute_samples, None, snapshots, executor.gather_to_host, self._build_snapshots
        )
        for batch, row_indices, output in zip(batches, row_index_groups, outputs, strict=True):
            values = output[
                self.slot_indices[track_indices[row_indices]],
                :,
                snapshot_indices[row_indices] - batch.start,
            ]
            sample_table[row_indices] = values[:, [*input_indices, -3, -2, -1]]
        return DemonstrationSamples(track_indices, sample_table[:, :-3], *sample_table[:, -3:].T)  # type: ignore[arg-type]

    def evaluate_closed_loop(
        self, policies: list[Policy], fold_indices: IntArray, progress: Callable[[int, int], None]
    ) -> FloatArray:
        """Simulate each controller on each track in 5 s trials while other actors replay the log.

        `fold_indices` selects each track's policy. Return `[track, controller, 4]`: the summed
        position error (m), tick count, collision count and trial count.
        """
        track_indices, frame_indices = self._list_track_frames(MAX_TRIAL_FRAMES, MIN_TRIAL_FRAMES)
        controller_indices = np.tile(np.arange(len(CONTROLLER_NAMES)), len(track_indices))
        jobs = np.stack(
            [
                track_indices.repeat(len(CONTROLLER_NAMES)),
                frame_indices.repeat(len(CONTROLLER_NAMES)),
                controller_indices,
            ]
        )
        score_sums = np.zeros((len(self), len(CONTROLLER_NAMES), 4))
        completed_count = 0
        executor = self._create_executor(jobs.shape[1])

        def report_progress(fold_completed_count: float, _: int) -> None:
            progress(completed_count + int(fold_completed_count), jobs.shape[1])

        for fold_index, policy in enumerate(policies):
            fold_jobs = jobs[:, fold_indices[jobs[0]] == fold_index]
            team = Team((policy, IDM(), ConstantVelocity()))
            scores = executor.map_worlds(
                _run_trial, team, fold_jobs, self._build_trials, report_progress
            )
            np.add.at(score_sums, (fold_jobs[0], fold_jobs[2]), scores.T)
            completed_count += fold_jobs.shape[1]
        return score_sums

    def _list_track_frames(
        self, frame_stride: int, min_remaining_frames: int
    ) -> tuple[IntArray, IntArray]:
        """Return track and frame indices, `frame_stride` apart, leaving `min_remaining_frames`."""
        frame_ranges = zip(self.first_frames, self.last_frames, strict=True)
        frame_indices = [
            np.arange(first_frame, last_frame - min_remaining_frames + 1, frame_stride)
            for first_frame, last_frame in frame_ranges
        ]
        return np.repeat(np.arange(len(self)), list(map(len, frame_indices))), np.concatenate(
            frame_indices
        )

    def _create_executor(self, world_count: int) -> BatchExecutor:
        backend = Backend.detect().scale_tile(self.maps.slot_count, RELATIVE_COST)
        return BatchExecutor(backend.shrink_to_fit(world_count))

    def _build_snapshots(self, snapshots: IntArray) -> tuple[Scene, Condition, IntArray]:
        scene_indices, frame_indices = snapshots
        return *self._build_worlds(scene_indices), frame_indices * MIN_CHUNK_TICKS

    def _build_trials(self, jobs: IntArray) -> tuple[Scene, Condition, IntArray]:
        track_indices, frame_indices, controller_indices = jobs
        scene, condition = self._build_worlds(self.scene_indices[track_indices])
        is_controlled = np.arange(self.maps.slot_count)[:, None] == self.slot_indices[track_indices]
        actors = scene.actors.replace(
            dynamic=is_controlled,
            driver=controller_indices + 0 * is_controlled,
            goal=UNREACHABLE_GOAL_DISTANCE + 0.0 * is_controlled,
        )
        return scene.replace(actors=actors), condition, frame_indices * MIN_CHUNK_TICKS

    def _build_worlds(self, scene_indices: IntArray) -> tuple[Scene, Condition]:
        """Build worlds whose actors exit when their logs end, with speeds from positions."""
        scene = self.maps.scene(scene_indices)
        assert scene.log is not None
        actors = scene.actors.replace(leaves=self._exit_ticks[:, scene_indices])
        log = scene.log.replace(speed=scene.log.route_speed)
        return scene.replace(actors=actors, log=log), self.maps.condition(scene_indices)


def _is_demonstration(track: Track) -> bool:
    is_long_enough = (
        np.ptp(np.round(track.time * LOG_SAMPLE_RATE)) >= MIN_TRIAL_FRAMES + 2 * EDGE_FRAME_COUNT
    )
    is_moving = np.ptp(track.position[:, :2], axis=0).max() > MIN_TRAVEL_DISTANCE
    return bool(track.kind == "vehicle" and is_long_enough and is_moving)


def _compute_resistance(ego: EgoObservation) -> Array:
    vehicle = ego.vehicle
    return vehicle.drag * ego.speed**2 / vehicle.mass + vehicle.rolling_resistance * GRAVITY


def _initialize_from_log(
    scene: Scene, condition: Condition, controller: Any, tick: Array
) -> Episode:
    logged_state = scene.sample_log(tick)
    assert logged_state is not None
    actors = scene.actors.replace(
        position=logged_state.position,
        heading=logged_state.heading,
        speed=logged_state.route_speed,
        progress=logged_state.arc_length,
    )
    episode = initialize_episode(scene.replace(actors=actors), condition, controller, TripTask())
    return episode.replace(
        state=episode.state.replace(tick=tick, present=actors.is_scheduled(tick))
    )


def _compute_samples(_: None, tile: tuple[Scene, Condition, Array]) -> Array:
    """Return `[vehicle, column, world]`: all features, then the three acceleration commands."""
    scene, condition, tick = tile
    state = _initialize_from_log(scene, condition, IDM(), tick).state
    observation = observe_state(
        scene, state, NeighborList.from_positions(state.motion.position.xy, state.present)
    )
    ego = observation.ego
    logged_state = observation.route.logged_state
    assert logged_state is not None
    inputs = FeatureConfig().encode(
        Features.from_observation(observation, jnp.zeros((len(ACTION_NAMES), *ego.speed.shape)))
    )
    level_road_observation = observation.replace(
        route=observation.route.replace(elevation_profiles=None)
    )
    idm_acceleration = IDM().act(level_road_observation, None, scene.key)[0].acceleration
    idm_acceleration = jnp.clip(
        idm_acceleration, -ego.vehicle.max_braking, ego.vehicle.max_acceleration
    )
    commands = (
        logged_state.acceleration + _compute_resistance(ego),
        idm_acceleration,
        _compute_resistance(ego),
    )
    return jnp.concatenate([inputs, jnp.stack(commands, axis=-1)], axis=-1).swapaxes(1, 2)


def _run_trial(team: Team, tile: tuple[Scene, Condition, Array]) -> Array:
    """Return the four scores of each world's one dynamic vehicle, `[score, world]`."""
    scene, condition, tick = tile
    initial_episode = _initialize_from_log(scene, condition, team, tick)
    final_episode = advance_episode(
        scene, condition, team, TripTask(), initial_episode, MAX_TRIAL_FRAMES * MIN_CHUNK_TICKS
    )
    task_state = final_episode.task_memory
    has_collision = final_episode.outcome.failure == int(Failure.COLLISION)
    scores = jnp.stack(
        [
            task_state.log_error_sum,
            task_state.logged_tick_count,
            has_collision,
            jnp.ones_like(has_collision),
        ]
    )
    return jnp.where(jnp.asarray(scene.actors.dynamic), scores, 0).sum(axis=1)
