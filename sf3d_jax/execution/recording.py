"""Resimulates worlds, and samples a frame at the start and after each chunk."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.execution.host_loop import EpisodeRunner, WorldBatch
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene

FrameSampler = Callable[[Scene, Condition, Episode], Any]


def resimulate_worlds(
    runner: EpisodeRunner,
    worlds: WorldBatch,
    controller: Controller,
    chunk_count: int,
    sample_frame: FrameSampler,
    world_count: int,
    progress: ProgressCallback | None = None,
) -> tuple[Any, Episode]:
    """Return the frames of `world_count` worlds, `[frame, ..., world]`, and the final episode.

    `sample_frame` returns any pytree, usually a `Trajectory`. It is a separate program from
    `BatchExecutor.compile_function`, so it cannot change the simulation's rounding.
    """
    episode = runner.start_episodes(worlds, controller)
    frames = []
    for index in range(chunk_count + 1):
        if progress:
            progress(index, chunk_count)
        if index:
            episode = runner.advance_episodes(worlds, controller, episode, 1)
        frame = runner.executor.gather_to_host(sample_frame(*worlds, episode), world_count)
        frames.append(jax.tree.map(np.copy, frame))  # a view would keep the padding in memory
    return jax.tree.map(lambda *fields: np.stack(fields), *frames), episode
