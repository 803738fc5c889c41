"""`PairedEvaluator`: simulation of every controller under every condition in every world."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa
from flax import struct

from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.control.registry import is_builtin_controller, load_controller
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.hashing import check_matched_pair, compute_text_digest
from sf3d_jax.core.plugins import wrap_user_errors
from sf3d_jax.core.tree_util import concatenate_batches
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import EpisodeRunner, WorldBatch
from sf3d_jax.execution.pipeline import group_into_shards, run_concurrently, run_pipeline
from sf3d_jax.execution.validation import check_batch_independence, check_controller
from sf3d_jax.sim.controller import Controller, Team, get_sights
from sf3d_jax.sim.episode import count_chunks
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.tasks.columns import FinalState, IndexArray
from sf3d_jax.tasks.config.evaluation import EvaluationConfig, load_config
from sf3d_jax.tasks.config.vehicle_serialization import TIRES
from sf3d_jax.tasks.registry import TaskInput, create_task, get_task_name, sample_scene_file
from sf3d_jax.workflows.evaluate.digests import (
    PER_WORLD_DIGESTS,
    WorldDigests,
    digest_definition,
    digest_simulation,
)
from sf3d_jax.workflows.results.cells import CellSummary, summarize_cell
from sf3d_jax.workflows.results.metrics import iter_cell_rows
from sf3d_jax.workflows.results.vehicle_table import build_vehicle_rows

SHARD_ONLY_COLUMNS = ("job", *PER_WORLD_DIGESTS)  # columns dropped from the final table


@dataclass(frozen=True)
class EvaluationSummary:
    vehicles: pa.Table  # sorted by controller, condition, seed and vehicle
    cells: list[CellSummary]
    digests: list[dict[str, Any]]  # a record per cell


class JobBatch(NamedTuple):
    """The jobs of a single controller that a process simulates in one batch."""

    controller_name: str
    jobs: IndexArray


class BatchOutput(struct.PyTreeNode):
    """The host copy of a simulated batch's results, with worlds on the last axis."""

    final_state: FinalState
    key_data: Any  # of the scene's random key
    initial_state: Any  # without height and attitude, which depend on the condition
    tick_count: Any  # [world], number of simulated ticks


class PairedEvaluator:
    """Runs a paired evaluation. The constructor validates all input, before any job runs.

    A job is a world under a single condition and controller. Jobs are numbered in the order of the
    rows, and any range can be run at any time with the same results. `backend` defaults to
    `Backend.detect()`, and `task` to the built-in task of `config`.
    """

    def __init__(
        self,
        config: EvaluationConfig,
        controllers: Mapping[str, Controller | str] | None = None,
        backend: Backend | None = None,
        task: TaskInput | None = None,
    ) -> None:
        specifications = controllers or {name: name for name in config.controllers}
        tested_controllers = {
            name: load_controller(controller) if isinstance(controller, str) else controller
            for name, controller in specifications.items()
        }
        mixed_config = config.mixed
        background_controller: Any = load_controller(mixed_config.among) if mixed_config else None
        self.controllers: dict[str, Controller] = {
            name: controller
            if background_controller is None
            else Team((controller, background_controller))
            for name, controller in tested_controllers.items()
        }
        sights = get_sights(Team(tuple(self.controllers.values())))
        self.definition = definition = create_task(config, sights, task)
        self.config = config = definition.config
        self.condition_names = list(config.condition_configs)
        self.jobs_per_controller = len(self.condition_names) * config.worlds
        self.job_count = len(self.controllers) * self.jobs_per_controller
        backend = (backend or Backend.detect()).scale_tile(config.vehicle_count)
        self.executor = BatchExecutor(backend.limit_devices(self.jobs_per_controller))
        self.runner = EpisodeRunner(
            self.executor, definition.task, safety=True, is_finished=definition.is_finished
        )
        self.workers = WorkerPool(self._run_batch, capacity=self.executor.batch_size)
        self.build_worlds = definition.create_world_builder(self.executor)
        self.simulated_tick_count = 0  # summed over all jobs run so far, without padding

        template_scene = definition.build_mixed_scene(np.full(self.executor.tile_size, config.seed))
        self._world_digests = WorldDigests(definition, template_scene)
        self.background_digest = (
            check_controller(
                mixed_config.among, background_controller, template_scene, definition.task
            )
            if mixed_config
            else ""
        )
        self.controller_digests = {}
        self._chunk_counts = {}
        for name, controller in self.controllers.items():
            digests = [
                check_controller(name, tested_controllers[name], template_scene, definition.task)
            ]
            self._chunk_counts[name] = count_chunks(controller, config.duration)
            if not is_builtin_controller(controller):
                with wrap_user_errors(
                    f"{name} among {mixed_config.among}" if mixed_config else name
                ):
                    behavior_digest = check_batch_independence(
                        self.runner, self._build_probe_worlds, controller, config.duration
                    )
                digests.append(behavior_digest)
            self.controller_digests[name] = compute_text_digest(digests)
        self._tiled_controllers = self.executor.replicate_inputs(self.controllers)

    @staticmethod
    def from_settings(
        source: ConfigInput, settings: Mapping[str, Any], backend: Backend | None = None
    ) -> PairedEvaluator:
        """Load `source` with the overrides `settings`; `controllers` and `task` may be objects.

        The input is trusted: this imports the task and executes a Scenic program.
        """
        controllers, task = settings.get("controllers"), settings.get("task")
        overrides = {**settings, "task": get_task_name(task)}
        if isinstance(controllers, Mapping):
            overrides["controllers"] = list(controllers)
        elif any(
            hasattr(item, "act")
            for item in (controllers if isinstance(controllers, list) else [controllers])
        ):
            raise InputError(
                "controllers: pass objects in a mapping by name, such as {'custom': controller}"
            )
        else:
            controllers = None
        config = sample_scene_file(load_config(source, **overrides))
        return PairedEvaluator(config, controllers, backend, task or config.task)

    def digest_task(self) -> dict[str, str]:
        """Return the manifest entry for a non-default task or a custom tire model, if any."""
        if self.config.task is None:
            tire_type = type(self.config.vehicle.build_vehicle().tire)
            if tire_type in TIRES.builtins.values():
                return {}
            with wrap_user_errors(tire_type.__name__, "tire model"):
                return {"tire_digest": digest_simulation(self.definition)}
        with wrap_user_errors(self.config.task, "task"):
            batch = JobBatch(self.config.controllers[0], np.zeros(1, int))
            rows = self._build_rows(batch, self._run_batch(*batch))  # covers the task's columns
            digests = [digest_definition(self.definition), str(rows.to_pylist())]
        return {"task_digest": compute_text_digest(digests)}

    def run_jobs(
        self,
        jobs: range,
        progress: ProgressCallback | None = None,
        on_shard: Callable[[pa.Table], None] | None = None,
    ) -> Iterator[pa.Table]:
        """Simulate `jobs`, and yield their rows as shards, in order.

        A background thread builds each shard and passes it to `on_shard` while later jobs run.
        """
        if progress:
            progress(jobs.start, self.job_count)
        rounds = []
        for index, name in enumerate(self.controllers):
            start_index = max(jobs.start, index * self.jobs_per_controller)
            stop_index = min(jobs.stop, (index + 1) * self.jobs_per_controller)
            rounds += [
                [
                    JobBatch(name, np.arange(job_range.start, job_range.stop))
                    for job_range in job_ranges
                ]
                for job_ranges in self.workers.split_rounds(start_index, stop_index)
            ]
        names = {batches[0].controller_name for batches in rounds}
        if len(names) > 1 and self.executor.backend.platform != "cpu":
            # On an accelerator, single-threaded compilation takes longer than simulation.
            self.compile_controllers(names)
        yield from self._run_rounds(rounds, progress, on_shard)

    def run_selected_jobs(self, name: str, jobs: IndexArray) -> pa.Table:
        """Return the rows of `jobs`, indexed from the first job of the controller `name`."""
        rounds = [[JobBatch(name, jobs[batch])] for batch in self.executor.split_batches(len(jobs))]
        return pa.concat_tables(self._run_rounds(rounds))

    def compile_controllers(self, names: Iterable[str] | None = None) -> None:
        """Compile the programs of the controllers `names`, or of all, in parallel."""
        worlds = self.build_worlds(*self._split_jobs(np.zeros(1, int)))

        def compile_programs(controller: Controller) -> None:
            self.runner.advance_episodes(
                worlds, controller, self.runner.start_episodes(worlds, controller), 0
            )

        controllers = (self._tiled_controllers[name] for name in names or self.controllers)
        distinct_controllers = {
            jax.tree.structure(controller): controller for controller in controllers
        }
        run_concurrently(compile_programs, distinct_controllers.values())

    def aggregate_results(self, shards: list[pa.Table]) -> EvaluationSummary:
        """Verify and summarize each cell. `shards` holds the rows of all jobs, in order."""
        rows = pa.concat_tables(shards)
        cells, digests = [], {}
        for cell_rows in iter_cell_rows(rows, self.config):
            controller, condition = cell_rows.controller, cell_rows.condition
            cell_digests = self._world_digests.digest_cell(cell_rows) | {
                "others": self.background_digest,
                "controller": self.controller_digests[controller],
                "terrain": self.definition.terrain_digests[self.condition_names.index(condition)],
            }
            digests[controller, condition] = cell_digests
            reference_digests = digests[controller, cell_rows.reference.condition]
            check_matched_pair(reference_digests, cell_digests, f"{controller} on {condition}")
            cells.append(summarize_cell(cell_rows))
        digest_records = [
            {"controller": controller, "condition": condition, "digests": cell_digests}
            for (controller, condition), cell_digests in digests.items()
        ]
        return EvaluationSummary(rows.drop_columns(list(SHARD_ONLY_COLUMNS)), cells, digest_records)

    def _run_rounds(
        self,
        rounds: list[list[JobBatch]],
        progress: ProgressCallback | None = None,
        on_shard: Callable[[pa.Table], None] | None = None,
    ) -> Iterator[pa.Table]:
        """Run `rounds`. Each has a batch per process, with the local batch first."""

        def build_shard_worlds(shard: list[list[JobBatch]]) -> list[WorldBatch]:
            return [self.build_worlds(*self._split_jobs(batches[0].jobs)) for batches in shard]

        def run_round(batches: list[JobBatch], worlds: WorldBatch) -> list[BatchOutput]:
            start_index, stop_index = int(batches[0].jobs[0]), int(batches[-1].jobs[-1]) + 1

            def report_fraction(fraction: float) -> None:
                if progress:
                    progress(start_index + (stop_index - start_index) * fraction, self.job_count)

            arguments = list(map(tuple, batches))
            outputs = self.workers.run_each(
                self._run_batch, arguments, worlds=worlds, on_progress=report_fraction
            )
            self.simulated_tick_count += sum(int(output.tick_count.sum()) for output in outputs)
            return outputs

        def run_shard(
            shard: list[list[JobBatch]], worlds: list[WorldBatch]
        ) -> tuple[JobBatch, list[Any]]:
            jobs = np.concatenate([batch.jobs for batch in chain(*shard)])
            outputs = list(chain(*map(run_round, shard, worlds, strict=True)))
            return JobBatch(shard[0][0].controller_name, jobs), outputs

        def build_shard_rows(result: tuple[JobBatch, list[BatchOutput]]) -> pa.Table:
            shard_rows = self._build_rows(result[0], concatenate_batches(result[1]))
            if on_shard:
                on_shard(shard_rows)
            return shard_rows

        tick_count = self.config.duration * TICK_RATE
        step_count = self.executor.batch_size * self.config.vehicle_count * tick_count
        groups = groupby(rounds, lambda batches: batches[0].controller_name)
        shards = [shard for _, group in groups for shard in group_into_shards(group, step_count)]
        return run_pipeline(shards, build_shard_worlds, run_shard, build_shard_rows)

    def _split_jobs(self, jobs: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return each job's condition index and seed."""
        condition_indices, seed_offsets = np.divmod(
            jobs % self.jobs_per_controller, self.config.worlds
        )
        return condition_indices, self.config.seed + seed_offsets

    def _build_probe_worlds(self, seeds: IndexArray) -> WorldBatch:
        return self.build_worlds(seeds % len(self.condition_names), seeds)

    def _run_batch(
        self,
        name: str,
        jobs: IndexArray,
        worlds: WorldBatch | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> BatchOutput:
        gather_worlds = partial(self.executor.gather_to_host, world_count=len(jobs))
        worlds = worlds or self.build_worlds(*self._split_jobs(jobs))
        scene = worlds[0]
        controller = self._tiled_controllers[name]
        episode = self.runner.start_episodes(worlds, controller)
        motion, is_present = episode.state.motion, episode.state.present
        initial_state = gather_worlds(  # before `advance` reuses the buffers
            (motion.position.xy, motion.wheel_spin, motion.steering_angle, is_present)
        )
        final_episode = self.runner.advance_episodes(
            worlds,
            controller,
            episode,
            self._chunk_counts[name],
            stop_early=True,
            report_progress=on_progress,
        )
        results = FinalState.from_episode(scene, final_episode), final_episode.state.tick
        final_state, tick_count = self.executor.gather_packed_tree(results, len(jobs))
        return BatchOutput(final_state, gather_worlds(scene.key), initial_state, tick_count)

    def _build_rows(self, batch: JobBatch, output: BatchOutput) -> pa.Table:
        """Return the vehicles' rows, with the columns of `SHARD_ONLY_COLUMNS` appended."""
        condition_indices, seeds = self._split_jobs(batch.jobs)
        rows = build_vehicle_rows(
            self.definition,
            batch.controller_name,
            condition_indices,
            seeds,
            output.final_state,
            SHARD_ONLY_COLUMNS,
        )
        scene = output.final_state.actors, output.key_data
        digests = self._world_digests.compute_columns(scene, output.initial_state, seeds)
        columns = pa.array(batch.jobs), *digests
        world_indices = np.arange(len(seeds)).repeat(self.config.vehicle_count)
        for name, values in zip(SHARD_ONLY_COLUMNS, columns, strict=True):
            rows = rows.append_column(name, values.take(world_indices))
        return rows
