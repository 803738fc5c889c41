"""Simulates tiled episodes in blocks of chunks, between which the host reports progress."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, advance_episode, initialize_episode
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.task import Task

BLOCK_CHUNK_COUNT = 220  # chunks between two progress reports

WorldBatch = tuple[Scene, Condition]
# Returns `[*batch]` bool: no later tick can change any result that the caller reads of the world.
StopPredicate = Callable[[Scene, Episode], Array]


class EpisodeRunner:
    """Starts and advances episodes of one task. Worlds, controllers and episodes are tiled."""

    def __init__(
        self,
        executor: BatchExecutor,
        task: Task,
        safety: bool = False,
        is_finished: StopPredicate | None = None,
    ) -> None:
        self.executor = executor
        self._task = executor.replicate_inputs(task)
        self._replicate_limits = cache(executor.replicate_inputs)
        self._start_episode = executor.compile_function(partial(initialize_episode, safety=safety))
        self._advance_episode = executor.compile_function(
            partial(_advance_tile, is_finished), donate_argnums=(0,)
        )

    def start_episodes(self, worlds: WorldBatch, controller: Controller) -> Episode:
        return self._start_episode(*worlds, controller, self._task)

    def advance_episodes(
        self,
        worlds: WorldBatch,
        controller: Controller,
        episode: Episode,
        chunk_count: int,
        stop_early: bool = False,
        report_progress: Callable[[float], None] | None = None,
    ) -> Episode:
        """Run `chunk_count` more chunks. `episode` is donated, and invalid afterwards.

        Any split into calls runs the same executable and is bit-identical. With `stop_early`,
        a tile stops once `is_finished` holds for all of its worlds. `report_progress` receives
        the fraction of `chunk_count` that is done.
        """
        for completed_count in range(0, max(chunk_count, 1), BLOCK_CHUNK_COUNT):
            block_size = min(BLOCK_CHUNK_COUNT, chunk_count - completed_count)
            loop_limits = self._replicate_limits((int(block_size), stop_early))
            episode, executed_chunk_counts = self._advance_episode(
                episode, *worlds, controller, self._task, *loop_limits
            )
            # The conversion to NumPy waits for the devices.
            has_stopped = (np.asarray(executed_chunk_counts) < block_size).all()
            if report_progress:
                report_progress(
                    1.0 if has_stopped else (completed_count + block_size) / chunk_count
                )
            if has_stopped:
                break
        return episode


def repeat_until[Carry](
    apply_step: Callable[[Carry], Carry],
    is_done: Callable[[Carry], Any],
    carry: Carry,
    max_count: Any,
) -> tuple[Carry, Array]:
    """Call `apply_step` until `is_done`, at most `max_count` times. Also return the step count."""
    return jax.lax.while_loop(
        lambda state: (state[1] < max_count) & jnp.logical_not(is_done(state[0])),
        lambda state: (apply_step(state[0]), state[1] + 1),
        (carry, jnp.zeros((), int)),
    )


def _advance_tile(
    is_finished: StopPredicate | None,
    episode: Episode,
    scene: Scene,
    condition: Condition,
    controller: Controller,
    task: Task,
    chunk_count: Array,
    stop_early: Array,
) -> tuple[Episode, Array]:
    def is_done(episode: Episode) -> Any:
        return is_finished is not None and stop_early & is_finished(scene, episode).all()

    apply_step = partial(advance_episode, scene, condition, controller, task)
    return repeat_until(apply_step, is_done, episode, chunk_count)
