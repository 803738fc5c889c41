"""The grip sensitivity probe: gradients of closed-loop risk with respect to a friction raster."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.ndimage import map_coordinates

from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.metrics.risk import risk
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, get_chunk_ticks, rollout
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.grid import Grid
from sf3d_jax.sim.task import Task
from sf3d_jax.tasks.config.mixed_traffic import TESTED_DRIVER
from sf3d_jax.tasks.lane_closure.conditions import build_closure_condition
from sf3d_jax.tasks.lane_closure.definition import LaneClosureSceneBuilder
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

GRID_SPACING = 1.0  # m between raster nodes
GRID_MARGIN = 6.0  # m of raster around the reported area
RELATIVE_COST = 2  # cost of a world with its gradient, relative to the world alone
BYTES_PER_SAMPLE = 400  # memory that reverse mode stores per vehicle and decision
GRADIENT_CLIP_QUANTILE = 0.75  # of the nonzero per-world gradient magnitudes
MAX_SAMPLES = 100_000  # vehicles times decisions, which reverse mode stores for each world


@dataclass(frozen=True)
class GripSensitivityMap:
    """The gradient of risk with respect to the local friction, averaged over worlds."""

    controller: str
    condition: str
    seconds: float
    worlds: int
    scaled_down: int  # number of worlds whose gradient was clipped
    left_out: int  # number of worlds excluded because their gradient was not finite
    stations: np.ndarray  # [station] m
    offsets: np.ndarray  # [offset] m
    sensitivity: np.ndarray  # [station, offset] s of risk per m² and per relative friction change


def probe_grip(
    config: ConfigInput = None,
    condition: str = "mu0.08",
    seconds: float = 16.0,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> GripSensitivityMap:
    """Differentiate the risk of the valid vehicles under test with respect to a friction raster.

    A world that is sliding into a collision can have a gradient thousands of times the typical
    one, so a first pass measures each world's gradient magnitude and a second pass clips it.

    Args:
        config: YAML path or mapping of lane-closure evaluation settings, with one controller.
        condition: Name of the condition at which the gradient is evaluated.
        seconds: Simulated duration in s.
        progress: Progress callback.
        **settings: Overrides of `config`.

    Returns:
        The mean gradient by station and lateral offset.

    Raises:
        InputError: If an argument is invalid or no world has a finite gradient.
    """
    evaluator = PairedEvaluator.from_settings(
        config, settings | {"conditions": [condition], "duration": seconds}
    )
    if len(evaluator.controllers) != 1:
        raise InputError(f"controllers: expected exactly 1, got {len(evaluator.controllers)}")
    [(name, controller)] = evaluator.controllers.items()
    evaluation_config = evaluator.config
    duration = evaluation_config.duration
    world_count = evaluation_config.worlds
    decision_count = round(duration / TICK_SECONDS / controller.period)
    sample_count = evaluation_config.traffic.vehicles * decision_count
    if sample_count > MAX_SAMPLES:
        raise InputError(
            f"seconds: vehicles times decisions is {sample_count:,}; the limit is {MAX_SAMPLES:,}"
        )
    closure = evaluation_config.build_lane_closure()  # raises `InputError` if `scene` is set
    road = evaluation_config.road
    *_, (condition, condition_config) = evaluation_config.condition_configs.items()
    stations = np.arange(road.treatment_start - 30, road.treatment_end + 10, GRID_SPACING)
    offsets = np.linspace(-1, 1, 41) * (road.lane_width + 1)
    points, _ = road.compute_pose(*np.meshgrid(stations, offsets, indexing="ij"))
    raster_origin = points.min(axis=(0, 1)) - GRID_MARGIN
    raster_size = points.max(axis=(0, 1)) + GRID_MARGIN - raster_origin
    node_counts = np.ceil(raster_size / GRID_SPACING).astype(int) + 1
    raster = Grid.from_constant(1.0).replace(
        values=jnp.ones(node_counts), origin=Vec2(*raster_origin), spacing=GRID_SPACING
    )
    backend = Backend.detect().scale_tile(
        evaluation_config.vehicle_count, RELATIVE_COST, sample_count * BYTES_PER_SAMPLE
    )
    executor = BatchExecutor(backend.shrink_to_fit(world_count))
    surface = build_closure_condition(condition_config, closure).replace(
        friction=raster, mu=jnp.ones(executor.tile_size)
    )
    builder = LaneClosureSceneBuilder.from_config(evaluation_config, closure)
    compute_gradients = partial(_compute_gradients, builder, duration)

    def differentiate_worlds(
        seeds: np.ndarray, weights: np.ndarray, pass_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        padding = 0, -len(seeds) % executor.batch_size  # with weight 0, so the sum omits it
        batches = executor.map_batches(
            compute_gradients,
            (controller, surface, evaluator.definition.task),
            (np.pad(seeds, padding, "edge"), np.pad(weights, padding)),
            finish_batch=lambda gradients, _: jax.device_get(gradients),
            progress=progress
            and (
                lambda completed_count, total_count: progress(
                    pass_index + completed_count / total_count, 2
                )
            ),
        )
        world_gradients, tile_gradients = map(np.concatenate, zip(*batches, strict=True))
        return world_gradients.reshape(-1)[: len(seeds)], tile_gradients.sum(axis=0, dtype=float)

    seeds = evaluation_config.seed + np.arange(world_count)
    magnitudes = np.abs(differentiate_worlds(seeds, np.ones(world_count), 0)[0])
    if not (is_finite := np.isfinite(magnitudes)).any():
        raise InputError(f"controller {name!r}: no world has a finite gradient")
    magnitudes = magnitudes[is_finite]
    clip_magnitude: Any = 1.0
    if magnitudes.any():
        clip_magnitude = np.quantile(magnitudes[magnitudes > 0], GRADIENT_CLIP_QUANTILE)
    weights = clip_magnitude / np.maximum(magnitudes, clip_magnitude)
    gradient_sum = differentiate_worlds(seeds[is_finite], weights, 1)[1]
    gradient_density = gradient_sum / (len(magnitudes) * GRID_SPACING**2)
    raster_coordinates = np.moveaxis((points - raster_origin) / GRID_SPACING, -1, 0)
    sensitivity = map_coordinates(gradient_density, raster_coordinates, order=1)
    world_counts = world_count, int((magnitudes > clip_magnitude).sum()), int((~is_finite).sum())
    return GripSensitivityMap(
        name, condition, duration, *world_counts, stations, offsets, sensitivity
    )


def _compute_gradients(
    builder: LaneClosureSceneBuilder,
    duration: float,
    shared_inputs: tuple[Controller, Condition, Task],
    tile: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Return the weighted risk's gradients by each world's `mu` and by each raster node."""
    controller, surface, task = shared_inputs
    seeds, weights = tile
    assert isinstance(surface.friction, Grid)
    scene = builder.build_scene(seeds)
    is_tested = scene.actors.driver is None or scene.actors.driver == TESTED_DRIVER

    def compute_valid_risk(episode: Episode) -> Array:
        is_counted = is_tested & episode.outcome.valid
        return jnp.where(is_counted, risk(scene, episode.state).total, 0.0).sum(axis=0)

    def compute_weighted_risk(mu: Array, values: Array) -> Array:
        road = surface.replace(mu=mu, friction=surface.friction.replace(values=values))
        _, risks = rollout(scene, road, controller, task, duration, compute_valid_risk)
        return (risks.sum(axis=0) * weights).sum() * (get_chunk_ticks(controller) * TICK_SECONDS)

    return jax.grad(compute_weighted_risk, (0, 1))(surface.mu, surface.friction.values)
