"""`Sweep`: batched simulation of a scenario family under a single controller."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jax import Array
from numpy.typing import ArrayLike

from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.control.registry import is_builtin_controller, load_controller
from sf3d_jax.core.config.base import MAX_SEED
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.plugins import wrap_user_errors
from sf3d_jax.core.protocols import implements_protocol
from sf3d_jax.core.tree_util import concatenate_batches
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend, compiler_options
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import EpisodeRunner, WorldBatch
from sf3d_jax.execution.pipeline import run_pipeline
from sf3d_jax.execution.recording import resimulate_worlds
from sf3d_jax.execution.validation import PROBE_INDEX, check_batch_independence, check_controller
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, count_chunks, get_chunk_ticks, rollout
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.tasks.config.vehicle import resolve_single_vehicle
from sf3d_jax.tasks.scenarios.batches import build_paired_table, to_reference_road, validate_batch
from sf3d_jax.tasks.scenarios.extensions import extend_family
from sf3d_jax.tasks.scenarios.metrics import ScenarioMetrics
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.registry import resolve_family
from sf3d_jax.tasks.scenarios.sampling import take_values
from sf3d_jax.tasks.scenarios.task import EGO_INDEX, ScenarioTask
from sf3d_jax.tasks.scenarios.template import ImportedFamily, ScenarioFamily
from sf3d_jax.workflows.sweep.config import SweepConfig, load_sweep_config

RELATIVE_WORLD_COST = 0.5  # cost of a scenario relative to a lane-closure world
ASSUMED_ACTOR_COUNT = 32  # determines the tile size, which is needed before a scene exists

FrameReader = Callable[[Scene, Condition, Episode], Any]


class Sweep:
    """Simulates batches of scenarios of a family.

    A scenario's result is bit-identical in any batch. Seeds affect only perception errors.

    Args:
        config: Template name, YAML path, mapping or `SweepConfig`.
        controller: Overrides `config.controller`.
        family: Overrides `config.template`.
        max_world_count: Maximum scenarios per call, used to omit devices that would run padding.

    Attributes:
        space: The parameter space. `space.read` builds the `values` that the methods take.
        duration: Episode duration in s.
        frame_interval: Time between recorded frames in s, which is the duration of a chunk.
    """

    def __init__(
        self,
        config: ConfigInput | SweepConfig,
        controller: Controller | None = None,
        family: ScenarioFamily | None = None,
        max_world_count: int = MAX_SEED,
    ) -> None:
        self.config = config = load_sweep_config(config)
        self.base_family = family or resolve_family(
            config.template, resolve_single_vehicle(config.vehicle.build_vehicle())
        )
        self.family = family = extend_family(self.base_family, config.add, config.duration)
        self.space = family.space.with_overrides(config.parameters, config.constraints)
        self.controller = load_controller(config.controller) if controller is None else controller
        self.frame_interval = frame_interval = get_chunk_ticks(self.controller) / TICK_RATE
        base_duration = (
            math.ceil(self.base_family.duration / frame_interval - 1e-6) * frame_interval
        )
        extension_duration = family.duration - self.base_family.duration
        extra_duration = math.ceil(extension_duration / frame_interval - 1e-6) * frame_interval
        self.duration = (config.duration or base_duration) + extra_duration
        self.chunk_count = count_chunks(self.controller, self.duration)
        self.task = ScenarioTask()
        backend = Backend.detect().scale_tile(ASSUMED_ACTOR_COUNT, RELATIVE_WORLD_COST)
        self.executor = executor = BatchExecutor(backend.limit_devices(max_world_count))
        self.runner = EpisodeRunner(executor, self.task, is_finished=_is_finished)
        self.workers = WorkerPool(
            self._run_batch, self._differentiate_batch, capacity=executor.batch_size
        )

        def compile_builder(builder: Callable[..., Any]) -> Callable[..., Any]:
            if not family.is_traceable:
                return builder
            return CachedJit(builder, compiler_options=compiler_options())

        self.build_scene = compile_builder(family.build_scene)
        self.build_condition = compile_builder(family.build_condition)
        with wrap_user_errors(config.template, "template"):
            median_values = self.space.get_median_values(executor.tile_size)
            template_scene = self.build_scene(median_values, np.zeros(executor.tile_size, int))
        self.controller_digest = check_controller(
            config.controller, self.controller, template_scene, self.task
        )
        self.tiled_controller = executor.replicate_inputs(self.controller)
        self._compute_metrics = executor.compile_function(_compute_metrics)
        numeric_names = tuple(
            name for name, parameter in self.space.parameters.items() if not parameter.choices
        )
        self._compute_risk_gradients = partial(
            _compute_risk_gradients, family, numeric_names, self.duration
        )
        self._shared_tables: dict[str, Any] = {}
        if not is_builtin_controller(self.controller):
            with wrap_user_errors(config.controller):
                behavior_digest = check_batch_independence(
                    self.runner, self._build_probe_worlds, self.controller, self.duration
                )
            self.controller_digest = compute_text_digest([self.controller_digest, behavior_digest])

    def get_chunk_counts(self, values: ParameterValues) -> np.ndarray:
        """Return the episode lengths in chunks, which vary only between imported scenarios.

        Args:
            values: `[scenario]` arrays by parameter name.

        Returns:
            The chunk counts, `[scenario]` or `[1]`.
        """
        extra_durations = np.zeros(1)
        if not self.config.duration and implements_protocol(self.base_family, ImportedFamily):
            extra_durations = np.maximum(
                self.base_family.compute_durations(values) - self.base_family.duration, 0
            )
        return self.chunk_count + np.ceil(extra_durations / self.frame_interval - 1e-6).astype(int)

    def run(self, values: ParameterValues, seeds: ArrayLike = 0) -> ScenarioMetrics:
        """Simulate a batch of scenarios.

        Args:
            values: `[scenario]` arrays by parameter name.
            seeds: Perception seeds, a scalar or `[scenario]`.

        Returns:
            The metrics, each `[scenario]`.

        Raises:
            InputError: If an argument is invalid or the ego initially overlaps another actor.
        """
        return self._distribute_batches(self._run_batch, values, seeds, prefetch=True)

    def pair(self, values: ParameterValues, seeds: ArrayLike = 0) -> pa.Table:
        """Simulate each scenario on its road and, as a counterfactual, on the reference road.

        Args:
            values: `[scenario]` arrays by parameter name.
            seeds: Perception seeds, a scalar or `[scenario]`.

        Returns:
            A row per scenario, with its parameter values and its metrics on both roads.

        Raises:
            InputError: If an argument is invalid or the ego initially overlaps another actor.
        """
        values, seeds = validate_batch(self.space, values, seeds)
        paired_metrics = self.run(
            concatenate_batches([values, to_reference_road(values)]), np.tile(seeds, 2)
        )
        return build_paired_table(self.space, values, seeds, paired_metrics)

    def slopes(
        self, values: ParameterValues, seeds: ArrayLike = 0
    ) -> tuple[ScenarioMetrics, ParameterValues]:
        """Compute the gradient of `risk` with respect to each numeric parameter.

        The compiled program differs from that of `run`, so rounding may differ. Trigger times
        are not differentiated.

        Args:
            values: `[scenario]` arrays by parameter name.
            seeds: Perception seeds, a scalar or `[scenario]`.

        Returns:
            The metrics, and the gradients by parameter name, each `[scenario]`.

        Raises:
            InputError: If the template is not differentiable.
        """
        if not self.family.is_traceable:
            raise InputError(f"template {self.family.name!r}: is not differentiable")
        return self._distribute_batches(self._differentiate_batch, values, seeds)

    def film(
        self, values: ParameterValues, seeds: ArrayLike = 0, frame_reader: FrameReader | None = None
    ) -> Any:
        """Record the episodes at intervals of `frame_interval` s, starting at time 0.

        Args:
            values: `[scenario]` arrays by parameter name.
            seeds: Perception seeds, a scalar or `[scenario]`.
            frame_reader: Function of `(scene, condition, episode)` that returns the pytree to
                record. The default records the `Episode` without its controller memory.

        Returns:
            The recorded pytree, with leaves of shape `[frame, ..., scenario]`.
        """
        values, seeds = validate_batch(self.space, values, seeds)
        sample_frame = self.executor.compile_function(frame_reader or _drop_controller_memory)
        chunk_count = self.get_chunk_counts(values).max()

        def record_batch(batch: slice) -> Any:
            worlds = self.build_worlds(take_values(values, batch), seeds[batch])
            controller = self.tiled_controller
            return resimulate_worlds(
                self.runner, worlds, controller, chunk_count, sample_frame, len(seeds[batch])
            )[0]

        return concatenate_batches(map(record_batch, self.executor.split_batches(len(seeds))))

    def resume_episodes(
        self, values: ParameterValues, seeds: ArrayLike, episodes: Episode, chunks: int
    ) -> ScenarioMetrics:
        """Continue episodes from intermediate states. The controller must be stateless.

        Args:
            values: `[scenario]` arrays by parameter name.
            seeds: Perception seeds, a scalar or `[scenario]`.
            episodes: States to continue from, with leaves of shape `[..., scenario]`.
            chunks: Number of chunks to simulate.

        Returns:
            The final metrics, each `[scenario]`.
        """
        values, seeds = validate_batch(self.space, values, seeds)
        executor = self.executor

        def resume_batch(batch: slice) -> ScenarioMetrics:
            worlds = self.build_worlds(take_values(values, batch), seeds[batch])
            episode = executor.shard_inputs(jax.tree.map(lambda field: field[..., batch], episodes))
            episode = episode.replace(progress_history=None)
            final_episode = self.runner.advance_episodes(
                worlds, self.tiled_controller, episode, chunks, stop_early=True
            )
            return executor.gather_to_host(
                self._compute_metrics(worlds[0], final_episode)[0], len(seeds[batch])
            )

        return concatenate_batches(map(resume_batch, executor.split_batches(len(seeds))))

    def build_worlds(self, values: ParameterValues, seeds: ArrayLike) -> WorldBatch:
        """Build the simulation inputs of at most one batch of scenarios.

        Args:
            values: `[scenario]` arrays by parameter name.
            seeds: Perception seeds, `[scenario]`.

        Returns:
            The tiled scenes and conditions.
        """
        build_scene = partial(self._build_with_shared_tables, self.build_scene)
        build_condition = partial(self._build_with_shared_tables, self.build_condition)
        scene = self.executor.build_tiles(build_scene, values, seeds)
        return scene, self.executor.build_tiles(build_condition, values)

    def _distribute_batches(
        self,
        batch_function: Callable[..., Any],
        values: ParameterValues,
        seeds: ArrayLike,
        prefetch: bool = False,
    ) -> Any:
        """Map `batch_function` over all processes. `prefetch` prebuilds the local `worlds`."""
        values, seeds = validate_batch(self.space, values, seeds)
        rounds = [
            [(take_values(values, job_range), seeds[job_range]) for job_range in job_ranges]
            for job_ranges in self.workers.split_rounds(0, len(seeds))
        ]
        results = run_pipeline(
            rounds,
            lambda batches: {"worlds": self.build_worlds(*batches[0])} if prefetch else {},
            lambda batches, keywords: self.workers.run_each(batch_function, batches, **keywords),
            concatenate_batches,
        )
        return concatenate_batches(results)

    def _run_batch(
        self, values: ParameterValues, seeds: np.ndarray, worlds: WorldBatch | None = None
    ) -> ScenarioMetrics:
        worlds = worlds or self.build_worlds(values, seeds)
        controller = self.tiled_controller
        chunk_counts = self.get_chunk_counts(values)
        episode = self.runner.start_episodes(worlds, controller)
        for completed_chunks, target_chunks in pairwise([0, *np.unique(chunk_counts).tolist()]):
            episode = self.runner.advance_episodes(
                worlds, controller, episode, target_chunks - completed_chunks, stop_early=True
            )
            latest_metrics, overlaps = self.executor.gather_to_host(
                self._compute_metrics(worlds[0], episode), len(seeds)
            )
            if not completed_chunks:
                metrics = latest_metrics
            metrics = jax.tree.map(
                partial(np.where, chunk_counts > completed_chunks), latest_metrics, metrics
            )
        if overlaps.any():
            decoded_values = self.space.decode_choices(values)
            description = ", ".join(
                f"{name} {decoded_values[name][overlaps.argmax()]}"
                for name in self.space.free_names
            )
            raise InputError(
                f"the ego starts inside another actor ({description or 'no free parameters'}); "
                "narrow a range or add a constraint"
            )
        return metrics

    def _differentiate_batch(
        self, values: ParameterValues, seeds: np.ndarray
    ) -> tuple[ScenarioMetrics, ParameterValues]:
        return self.executor.map_worlds(
            self._compute_risk_gradients, self.controller, (values, seeds)
        )

    def _build_probe_worlds(self, seeds: np.ndarray) -> WorldBatch:
        """Sample `family.space`, so that the controller digest is independent of overrides."""
        space = self.family.space
        unit_samples = np.random.default_rng(0).random(
            (len(space.free_names), self.executor.tile_size)
        )
        friction = 1 - (seeds != PROBE_INDEX) / 2
        values = space.from_unit_cube(unit_samples[:, seeds]) | {"friction": friction}
        return self.build_worlds(values, seeds)

    def _build_with_shared_tables(self, builder: Callable[..., Any], *arguments: Any) -> Any:
        """Call `builder`, substituting cached shared tables to avoid repeated device transfers."""
        result = builder(*arguments)
        if not self.family.is_traceable:
            return result
        tables = {
            name: self._shared_tables.setdefault(name, getattr(result, name))
            for name in result.SHARED
        }
        return result.replace(**tables)


def _compute_risk_gradients(
    family: ScenarioFamily,
    names: tuple[str, ...],
    duration: float,
    controller: Controller,
    scenarios: tuple[ParameterValues, Array],
) -> tuple[ScenarioMetrics, ParameterValues]:
    values, seeds = scenarios

    def compute_risk(numeric_values: ParameterValues) -> tuple[Array, ScenarioMetrics]:
        scene = family.build_scene(values | numeric_values, seeds)
        condition = family.build_condition(values | numeric_values)
        final_episode = rollout(scene, condition, controller, ScenarioTask(), duration)[0]
        metrics = ScenarioMetrics.from_episode(final_episode)
        return metrics.risk.sum(), metrics

    return jax.grad(compute_risk, has_aux=True)({name: values[name] for name in names})[::-1]


def _is_finished(scene: Scene, episode: Episode) -> Array:
    """Return whether the outcome and criticality, which `ScenarioMetrics` reads, are final."""
    return episode.outcome.scoring_ended & episode.task_memory.is_done


def _drop_controller_memory(scene: Scene, condition: Condition, episode: Episode) -> Episode:
    return episode.replace(controller_memory=None)


def _compute_metrics(scene: Scene, final_episode: Episode) -> tuple[ScenarioMetrics, Array]:
    overlaps = scene.overlapping()[:, EGO_INDEX]
    if scene.script is not None:
        overlaps &= ~jnp.asarray(scene.script.is_initially_hidden)
    return ScenarioMetrics.from_episode(final_episode), overlaps.any(0)
