"""Evaluation on the goal task. A failure ends an agent's episode."""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from sf3d_jax.core.arrays import tree_where
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import repeat_until
from sf3d_jax.learn.development import DevelopmentScore, compute_development_score
from sf3d_jax.learn.scene_pool import Pool, PoolSample
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, advance_episode, get_chunk_ticks, initialize_episode
from sf3d_jax.sim.outcome import Outcome
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.weather import Water

EPISODE_DURATION = 50.0  # s
WATER_DEPTHS_MM = (0.0, 0.5, 5.0, 12.0)  # on asphalt concrete, as in SceneFactory's corrected tests


@dataclass(frozen=True)
class GoalEvaluation:
    """Per-vehicle results for each scene of a pool, `[vehicle, scene]`."""

    outcome: Outcome
    peak_drac: NDArray[np.floating]  # m/s², maximum deceleration rate to avoid a crash
    agents: NDArray[np.bool_]  # agent mask


def drive_to_goals(controller: Controller, pool: Pool, film: float = 0.0) -> GoalEvaluation:
    """Evaluate `controller` once on every scene of `pool`, for at most 50 s.

    Args:
        controller: Drives every agent.
        pool: The scenes.
        film: Water depth (mm) on asphalt concrete. The friction is independent of speed.

    Returns:
        The outcome, peak DRAC and agent mask of each vehicle, `[vehicle, scene]`.
    """
    return _evaluate_pool(_create_executor(pool), controller, pool, film)


def compute_goal_scores(controller: Controller, pool: Pool) -> list[DevelopmentScore]:
    """Score `controller` on `pool` at each of `WATER_DEPTHS_MM`."""
    family_names = list(dict.fromkeys(pool.map_families))
    map_family_index = np.array([family_names.index(name) for name in pool.map_families])
    family_index = map_family_index[pool.condition.raster_index]
    executor = _create_executor(pool)
    scores = []
    for water_depth_mm in WATER_DEPTHS_MM:
        result = _evaluate_pool(executor, controller, pool, water_depth_mm)
        surface = f"wet{water_depth_mm:g}" if water_depth_mm else "nominal"
        scores.append(
            compute_development_score(
                surface, result.outcome, result.agents, family_index, family_names
            )
        )
    return scores


def _create_executor(pool: Pool) -> BatchExecutor:
    backend = Backend.detect().scale_tile(len(pool.scene.actors.route))
    return BatchExecutor(backend.shrink_to_fit(pool.casts))


def _evaluate_pool(
    executor: BatchExecutor, controller: Controller, pool: Pool, water_depth_mm: float
) -> GoalEvaluation:
    water = Water.on("ac", water_depth_mm / 1000, fixed_speed=True)
    return GoalEvaluation(
        *executor.map_worlds(_simulate_tile, (controller, pool, water), np.arange(pool.casts))
    )


def _simulate_tile(
    shared_inputs: tuple[Controller, Pool, Water], scene_index: Array
) -> tuple[Outcome, Array, Array]:
    """Simulate the scenes `scene_index`.

    A world's results are frozen once all its agents are done, so they do not depend on the batch.
    """
    controller, pool, water = shared_inputs
    world = pool.build(
        PoolSample(scene_index, {"water": water}, jax.vmap(jax.random.key)(scene_index))
    )
    team = world.build_team(controller)
    arguments = world.scene, world.condition, team, world.task

    def is_running(episode: Episode) -> Array:
        return (world.agent_mask & episode.outcome.valid & ~episode.outcome.passed).any(axis=0)

    def advance_chunk(episode: Episode) -> Episode:
        next_episode = advance_episode(*arguments, episode)
        outcome, safety = tree_where(
            is_running(episode),
            (next_episode.outcome, next_episode.safety),
            (episode.outcome, episode.safety),
        )
        return next_episode.replace(outcome=outcome, safety=safety)

    final_episode, _ = repeat_until(
        advance_chunk,
        lambda episode: ~is_running(episode).any(),
        initialize_episode(*arguments, safety=True),
        math.ceil(EPISODE_DURATION * TICK_RATE / get_chunk_ticks(team)),
    )
    assert final_episode.safety is not None
    return final_episode.outcome, final_episode.safety.max_drac, world.agent_mask
