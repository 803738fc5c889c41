"""Throughput benchmark of paired evaluation, with the Bullet baseline measured in the same run."""

import importlib.util
import sys
import time
from dataclasses import dataclass
from typing import Any

import jax

from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.execution.backend import Backend, count_cpu_cores
from sf3d_jax.execution.provenance import get_device_name
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.workflows.benchmark.training import TrainingTiming, benchmark_training
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

DEFAULT_CONTROLLERS = ("idm", "l1-s0")  # l1 has a preview, which makes it slower than l0
MAX_WORLDS_PER_DEVICE = 1024  # with 21 conditions, this fills the tiles of an accelerator
BULLET_RUN_COUNT = 3  # both before and after the evaluation; the fastest run is reported


@dataclass(frozen=True)
class EvaluationTiming:
    controller: str
    vehicle_steps: int  # excludes tile padding, which `seconds` includes
    seconds: float  # simulation, rows and digests
    vehicle_steps_per_second: float
    times_bullet: float | None  # throughput relative to the Bullet baseline


@dataclass(frozen=True)
class BenchmarkResult:
    device: str
    devices: int
    cores: int
    jax: str
    worlds: int
    conditions: int
    compile_seconds: float  # validation, and compilation or loading from the cache
    peak_memory_mb: float | None  # of the process, before the training benchmark
    bullet_vehicle_steps_per_second: float | None  # one core times `cores`; None without panda3d
    evaluation: list[EvaluationTiming]
    training: TrainingTiming | None


def bench(
    config: ConfigInput = None, progress: ProgressCallback | None = None, **settings: Any
) -> BenchmarkResult:
    """Measure the throughput of `evaluate`.

    Without `config`, `controllers` or `scene`, measure IDM, a neural policy and PPO training.

    Args:
        config: An evaluation config, as for `evaluate`.
        progress: A progress callback, as for `evaluate`.
        **settings: Overrides of config keys. `worlds` defaults to a number that fills every tile.

    Returns:
        Timings per controller, the Bullet baseline if `panda3d` is installed, and hardware details.

    Raises:
        InputError: The settings are invalid.
    """
    is_default = config is None and not (settings.get("controllers") or settings.get("scene"))
    if is_default:
        settings["controllers"] = DEFAULT_CONTROLLERS
    if settings.get("worlds") is None and "worlds" not in load_config(config).model_fields_set:
        settings["worlds"] = (
            min(Backend.detect().tile_size, MAX_WORLDS_PER_DEVICE) * jax.local_device_count()
        )
    start_time = time.perf_counter()
    evaluator = PairedEvaluator.from_settings(config, settings)
    evaluator.compile_controllers()
    compile_seconds = time.perf_counter() - start_time

    bullet_rates = _measure_bullet_rates()
    measurements = {}
    for index, name in enumerate(evaluator.controllers):
        previous_tick_count = evaluator.simulated_tick_count
        start_time = time.perf_counter()
        first_job_index = index * evaluator.jobs_per_controller
        for _ in evaluator.run_jobs(
            range(first_job_index, first_job_index + evaluator.jobs_per_controller), progress
        ):
            pass
        tick_count = evaluator.simulated_tick_count - previous_tick_count
        measurements[name] = (
            tick_count * evaluator.config.vehicle_count,
            time.perf_counter() - start_time,
        )
    bullet_rates += _measure_bullet_rates()

    peak_memory_mb = _get_peak_memory_mb()
    training = benchmark_training() if is_default else None

    baseline_throughput = max(bullet_rates) * count_cpu_cores() if bullet_rates else None
    return BenchmarkResult(
        device=get_device_name(),
        devices=evaluator.executor.device_count,
        cores=count_cpu_cores(),
        jax=jax.__version__,
        worlds=evaluator.config.worlds,
        conditions=len(evaluator.condition_names),
        compile_seconds=compile_seconds,
        peak_memory_mb=peak_memory_mb,
        bullet_vehicle_steps_per_second=baseline_throughput,
        evaluation=[
            EvaluationTiming(
                name,
                step_count,
                elapsed_seconds,
                step_count / elapsed_seconds,
                baseline_throughput and step_count / elapsed_seconds / baseline_throughput,
            )
            for name, (step_count, elapsed_seconds) in measurements.items()
        ],
        training=training,
    )


def _measure_bullet_rates() -> list[float]:
    if importlib.util.find_spec("panda3d") is None:
        return []
    from sf3d_jax.workflows.benchmark.bullet import measure_bullet_throughput

    return [measure_bullet_throughput() for _ in range(BULLET_RUN_COUNT)]


def _get_peak_memory_mb() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak_rss * (1 if sys.platform == "darwin" else 1024) / 1e6
