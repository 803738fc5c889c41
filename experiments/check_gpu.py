"""Check and time sf3d on this machine's GPU, within 8 minutes.

    python experiments/check_gpu.py [PART ...] [--out DIR]

invariance  A world's rows are bit-identical in runs of different sizes, and agree with a CPU's.
tuning      The rate of `sf3d eval` under each candidate of compiler options and tile size.
workloads   The rate of each workload of gpu_workloads.py under `jax.jit` alone.
study       The wall time of `sf3d eval` on the paper's 252 cells, with an empty compile cache.

The first three compile in parallel processes, which then use the GPU sequentially. The exit
status is 1 if a check fails or a measurement does not finish.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any

import filelock
import jax
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from gpu_workloads import WORKLOADS

import sf3d_jax as sf3d
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.provenance import get_device_name
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

PARTS = ("invariance", "tuning", "workloads", "study")
TIMEOUT = 470  # s
STUDY_SECONDS = 190  # reserved for the study
MEASUREMENT_SECONDS = 80  # reserved for the measurements after compilation
GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}
OPTION_SETS: dict[str, dict[str, Any]] = {
    "default": {},
    "graphs": GRAPH_OPTIONS,
    "concurrent graphs": GRAPH_OPTIONS | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
}
CANDIDATES = [  # controller, options and tile size
    *(("idm", options, 7168) for options in OPTION_SETS),
    *(("idm", options, 21504) for options in ("default", "graphs")),
    *(("l1-s0", options, 7168) for options in ("default", "graphs")),
]
SAMPLE_SETTINGS = {
    "worlds": 16,
    "conditions": ["mu0.05", "grade-8"],
}  # with crashes, and with a slope
LARGER_WORLD_COUNT = 400  # under all 21 conditions, which is more than one tile
MAX_TIME_ERROR = 0.05  # s, of the dry road's passage times between CPU and GPU
MAX_OUTCOME_FRACTION = 0.05  # of vehicles whose success differs; crashes amplify rounding

ExclusiveContextFactory = Callable[[], Any]  # returns a context in which no other process computes


def time_evaluation(
    controller: str, option_set_name: str, tile_size: int, run_exclusively: ExclusiveContextFactory
) -> Any:
    backend = Backend.detect()
    compiler_options = backend.compiler_options | OPTION_SETS[option_set_name]
    backend = dataclasses.replace(backend, tile_size=tile_size, compiler_options=compiler_options)
    start_time = time.perf_counter()
    evaluator = PairedEvaluator.from_settings(
        None, {"controllers": [controller], "worlds": 1024}, backend
    )
    evaluator.compile_controllers()
    compile_seconds = time.perf_counter() - start_time
    with run_exclusively():
        start_time = time.perf_counter()
        for _ in evaluator.run_jobs(range(evaluator.job_count)):
            pass
        steps_per_second = (
            evaluator.simulated_tick_count
            * evaluator.config.vehicle_count
            / (time.perf_counter() - start_time)
        )
    return {
        "compile_seconds": round(compile_seconds),
        "million_steps_per_second": steps_per_second / 1e6,
    }


def time_workload(name: str, run_exclusively: ExclusiveContextFactory) -> Any:
    workload = WORKLOADS[name]()
    arguments = jax.device_put(workload.arguments)
    start_time = time.perf_counter()
    function = jax.jit(workload.function, compiler_options=sf3d.compiler_options())
    program = function.lower(*arguments).compile()
    report = {"compile_seconds": round(time.perf_counter() - start_time)}
    with run_exclusively():
        jax.block_until_ready(program(*arguments))
        start_time = time.perf_counter()
        result = jax.block_until_ready(program(*arguments))
        run_seconds = time.perf_counter() - start_time
    if name == "ppo":
        return report | {
            "million_decisions_per_second": int(result[1].decisions) / run_seconds / 1e6
        }
    step_count = workload.tick_count * workload.vehicle_count
    return report | {"million_steps_per_second": step_count / run_seconds / 1e6}


def check_invariance(controller: str, _: ExclusiveContextFactory) -> Any:
    """Compare `SAMPLE_SETTINGS` with the same worlds in a larger run, and with a CPU's rows."""
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        flags = [
            "--worlds",
            str(SAMPLE_SETTINGS["worlds"]),
            "--conditions",
            ",".join(SAMPLE_SETTINGS["conditions"]),
        ]
        flags += ["--controller", controller, "--out", directory]
        cpu_future = pool.submit(run_command, flags, JAX_PLATFORMS="cpu")
        rows = sf3d.evaluate(controllers=[controller], **SAMPLE_SETTINGS).vehicles
        larger_run_rows = sf3d.evaluate(
            controllers=[controller], worlds=LARGER_WORLD_COUNT
        ).vehicles
        cpu_future.result()
        cpu_rows = pq.read_table(Path(directory, "vehicles.parquet"))
    is_sampled = pc.field("scene_seed").isin(rows["scene_seed"])
    is_sampled &= pc.field("condition").isin(rows["condition"])
    sort_keys = [(column, "ascending") for column in ("condition", "scene_seed", "vehicle")]
    is_invariant = (
        larger_run_rows.filter(is_sampled).sort_by(sort_keys).equals(rows.sort_by(sort_keys))
    )
    is_dry = rows["condition"].to_numpy() == "reference"
    times, cpu_times = (table["passage_time"].to_numpy()[is_dry] for table in (rows, cpu_rows))
    time_error = float(np.nanmax(np.abs(times - cpu_times)))
    outcome_fraction = float(np.mean(rows["passed"].to_numpy() != cpu_rows["passed"].to_numpy()))
    return {
        "is_batch_invariant": is_invariant,
        # Both should be 1. A lower value identifies the device that simulates incorrectly.
        "dry_passage": float(rows["passed"].to_numpy()[is_dry].mean()),
        "cpu_dry_passage": float(cpu_rows["passed"].to_numpy()[is_dry].mean()),
        "dry_time_error": time_error,
        "changed_outcome_share": outcome_fraction,
        "ok": is_invariant
        and time_error <= MAX_TIME_ERROR
        and outcome_fraction <= MAX_OUTCOME_FRACTION,
    }


def time_study(timeout: float) -> Any:
    names = [f"{preset}-s{seed}" for preset in ("l0", "l0t", "l1") for seed in range(4)]
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--worlds", "1024", "--out", f"{directory}/results"]
        flags += [argument for name in names for argument in ("--controller", name)]
        start_time = time.perf_counter()
        try:
            run_command(flags, timeout, XDG_CACHE_HOME=directory)
        except subprocess.SubprocessError as error:
            tile_count = len(list(Path(directory).glob("results/parts/*.parquet")))
            return {"ok": False, "error": type(error).__name__, "finished_tiles": tile_count}
        return {"seconds": time.perf_counter() - start_time}


def run_command(flags: list[str], timeout: float | None = None, **variables: str) -> None:
    command = [sys.executable, "-m", "sf3d_jax", "eval", *flags]
    environment = os.environ | variables
    subprocess.run(command, env=environment, timeout=timeout, stdout=subprocess.DEVNULL, check=True)


def run_job(name: str, job: Callable[..., Any], barrier: Any, lock_path: str, reports: Any) -> None:
    @cache
    def wait_for_compilations() -> None:
        with suppress(BrokenBarrierError):
            barrier.wait()

    @contextmanager
    def run_exclusively() -> Iterator[None]:
        wait_for_compilations()
        with filelock.FileLock(lock_path):  # released if the process crashes
            yield

    sf3d.tune()
    try:
        reports[name] = job(run_exclusively) | {"device": get_device_name()}
    except Exception as error:
        reports[name] = {"ok": False, "error": repr(error)[:500]}
    wait_for_compilations()


def run_in_parallel(jobs: dict[str, Callable[..., Any]], timeout: float) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    start_time = time.monotonic()
    with context.Manager() as manager, tempfile.TemporaryDirectory() as directory:
        barrier = manager.Barrier(len(jobs) + 1)
        reports = manager.dict()
        shared_arguments = barrier, f"{directory}/gpu.lock", reports
        processes = [
            context.Process(target=run_job, args=(*job, *shared_arguments)) for job in jobs.items()
        ]
        for process in processes:
            process.start()
        with suppress(BrokenBarrierError):
            barrier.wait(timeout - MEASUREMENT_SECONDS)
        for process in processes:
            process.join(max(start_time + timeout - time.monotonic(), 0))
            process.kill()
        return {name: reports.get(name, {"ok": False, "error": "did not finish"}) for name in jobs}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write DIR/gpu.json")
    options = parser.parse_args()
    start_time = time.monotonic()
    parts = options.parts or PARTS
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the GPU
    jobs: dict[str, Callable[..., Any]] = {}
    if "invariance" in parts:
        jobs |= {f"invariance {name}": partial(check_invariance, name) for name in ("idm", "l1-s0")}
    if "tuning" in parts:
        jobs |= {
            f"eval {candidate}": partial(time_evaluation, *candidate) for candidate in CANDIDATES
        }
    if "workloads" in parts:
        jobs |= {f"jit {name}": partial(time_workload, name) for name in WORKLOADS}
    reports = run_in_parallel(jobs, TIMEOUT - STUDY_SECONDS if "study" in parts else TIMEOUT)
    for name, report in reports.items():
        print(name, json.dumps(report), flush=True)
    if "study" in parts:
        reports["study"] = time_study(start_time + TIMEOUT - time.monotonic())
        print("study", json.dumps(reports["study"]))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "gpu.json").write_text(json.dumps(reports, indent=2))
    sys.exit(not all(report.get("ok", True) for report in reports.values()))


if __name__ == "__main__":
    main()
