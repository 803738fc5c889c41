"""Evaluation on the development set: the training scene families on held-out roads.

Select hyperparameters on this set, never on the benchmark.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.learn.procedural_worlds import (
    DEVELOPMENT_ROAD_SEED,
    FAMILY_NAMES,
    ProceduralSample,
    ProceduralWorlds,
)
from sf3d_jax.learn.road_bank import RoadBank
from sf3d_jax.learn.surfaces import Surfaces
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import rollout
from sf3d_jax.sim.outcome import Outcome
from sf3d_jax.sim.physics.vehicle import Vehicle

EPISODE_DURATION = 60.0  # s
DEVELOPMENT_SEED = 2**31  # larger than any training seed
DEVELOPMENT_SURFACES = {
    "nominal": Surfaces(),
    "hills": Surfaces(hills=1),
    "road0.35": Surfaces(whole_road=1, road_mu=(0.35, 0.35)),
    "band0.25": Surfaces(band=1, patch_mu=(0.25, 0.25)),
    "lane0.1": Surfaces(lane_patch=1, patch_mu=(0.1, 0.1)),
}


@dataclass(frozen=True)
class DevelopmentScore:
    """Results on one surface. Agents that time out count as neither success nor failure."""

    surface: str
    agents: int  # agent count
    success: float  # fraction that reached the finish or goal without a failure
    failure: float  # fraction that failed
    mean_speed: float  # m/s, while valid
    failure_by_family: dict[str, float]


def develop(
    controller: Controller,
    worlds: int = 256,
    surfaces: Mapping[str, Surfaces] = DEVELOPMENT_SURFACES,
    vehicle: Vehicle = Vehicle(),
) -> list[DevelopmentScore]:
    """Evaluate `controller` on the development set, with the same 60 s worlds on each surface.

    Args:
        controller: Drives every agent. Scripted vehicles keep their controller.
        worlds: Number of worlds per surface.
        surfaces: Surface distributions by name.
        vehicle: Parameters of all vehicles.

    Returns:
        One score per entry of `surfaces`, in order.

    Raises:
        InputError: `worlds` is less than 1.
    """
    if worlds < 1:
        raise InputError(f"worlds: must be at least 1, not {worlds}")
    generator = ProceduralWorlds(road_bank=_get_road_bank(), vehicle=vehicle)
    executor = BatchExecutor(
        Backend.detect().scale_tile(generator.scenes.vehicles).shrink_to_fit(worlds)
    )
    keys = jax.random.split(jax.random.key(DEVELOPMENT_SEED), worlds)
    sample_worlds = CachedJit(ProceduralWorlds.draw)
    scores = []
    for name, surface in surfaces.items():
        sample_tile = partial(sample_worlds, generator.replace(surfaces=surface))
        results = executor.map_worlds(_simulate_tile, (generator, controller), keys, sample_tile)
        scores.append(compute_development_score(name, *results))
    return scores


@cache
def _get_road_bank() -> RoadBank:
    return RoadBank.from_seed(DEVELOPMENT_ROAD_SEED)


def _simulate_tile(
    shared_inputs: tuple[ProceduralWorlds, Controller], sample: ProceduralSample
) -> tuple[Outcome, Array, Array]:
    generator, controller = shared_inputs
    world = generator.build(sample)
    team = world.build_team(controller)
    episode, _ = rollout(world.scene, world.condition, team, world.task, EPISODE_DURATION)
    mask = world.agent_mask
    return episode.outcome, mask, jnp.broadcast_to(sample.family_index, mask.shape)


def compute_development_score(
    surface: str,
    outcome: Outcome,
    agent_mask: Any,
    family_index: Any,
    family_names: Sequence[str] = FAMILY_NAMES,
) -> DevelopmentScore:
    """Average `outcome` over `agent_mask`, overall and per scene family."""

    def compute_mean(values: Array, mask: Array = agent_mask) -> float:
        return float(values[mask].mean())

    masks = {name: agent_mask & (family_index == index) for index, name in enumerate(family_names)}
    return DevelopmentScore(
        surface=surface,
        agents=int(agent_mask.sum()),
        success=compute_mean(outcome.passed & outcome.valid),
        failure=compute_mean(~outcome.valid),
        mean_speed=compute_mean(outcome.mean_speed),
        failure_by_family={
            name: compute_mean(~outcome.valid, mask) for name, mask in masks.items() if mask.any()
        },
    )
