"""Time queries on a library of a million scenarios, and optionally `sf3d generate`.

    python experiments/library_speed.py [--rows N] [--generate N]

Parameters are sampled from the cut-in template. The results of 8,192 simulated scenarios are
repeated, so their distribution is realistic but they do not correspond to their rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

import sf3d_jax
from sf3d_jax.tasks.scenarios import sampling
from sf3d_jax.workflows.library import Library
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

SF3D_COMMAND = [sys.executable, "-m", "sf3d_jax"]
SIMULATED_COUNT, BATCH_SIZE, REPEAT_COUNT = 8192, 100_000, 3
QUERIES = {
    "SQL: ranges of parameters": (
        "SELECT * FROM scenarios WHERE friction < 0.25 AND gap < 12 AND weather = 'fog'"
    ),
    "SQL: parameters and results": (
        "SELECT * FROM results WHERE road_caused AND friction < 0.4 ORDER BY risk DESC LIMIT 100"
    ),
    "SQL: failure rate by friction": (
        "SELECT round(friction, 1), avg((verdict = 'fail')::INT) FROM results GROUP BY 1 ORDER BY 1"
    ),
}


def fill_library(path: Path, row_count: int) -> None:
    sweep = Sweep("cut-in")
    results = sweep.pair(sampling.sample_sobol(sweep.space, SIMULATED_COUNT, 0))
    results = results.drop_columns(["seed", "parameters"])
    with Library(path, write=True) as library:
        for batch_index, first_row_index in enumerate(range(0, row_count, BATCH_SIZE)):
            seeds = np.arange(first_row_index, min(first_row_index + BATCH_SIZE, row_count))
            decoded_values = sweep.space.decode_choices(
                sampling.sample_random(sweep.space, len(seeds), batch_index)
            )
            table = results.take(seeds % SIMULATED_COUNT).append_column("seed", pa.array(seeds))
            table = table.append_column("parameters", pa.table(decoded_values).to_struct_array())
            library.add(sweep, table, tags=[f"batch {batch_index}"])


def print_timing(
    name: str, run_job: Callable[[], object], repeat_count: int = REPEAT_COUNT
) -> None:
    durations = []
    for _ in range(repeat_count):
        start_times = time.perf_counter(), time.process_time()
        run_job()
        durations.append(
            (time.perf_counter() - start_times[0], time.process_time() - start_times[1])
        )
    wall_time, cpu_time = np.median(durations, 0)
    print(f"{name:<45} {wall_time:7.2f} s  ({cpu_time:.2f} s of this process's CPU)", flush=True)


def time_queries(path: Path) -> None:
    """Time each query including opening the file, so that DuckDB's cache is empty."""

    def time_query(name: str, run_job: Callable[[Library], object]) -> None:
        def open_and_query() -> None:
            with Library(path) as library:
                run_job(library)

        print_timing(name, open_and_query)

    for name, sql in QUERIES.items():
        time_query(name, lambda library, sql=sql: library.query(sql))
    time_query("Tag and verdict", lambda library: library.find(tags="batch 0", verdict="fail"))
    time_query("Text", lambda library: library.count(text="motorway fog"))
    time_query("Ten most similar", lambda library: library.similar(1))
    time_query("One scenario by its id", lambda library: library.describe(1))
    command = [
        *SF3D_COMMAND,
        "query",
        QUERIES["SQL: parameters and results"],
        "--library",
        str(path),
    ]
    print_timing("Second SQL query as an sf3d command", lambda: subprocess.check_output(command))


def time_generate(directory: Path, scenario_count: int) -> None:
    """Time `sf3d generate` with an empty compilation cache."""
    command = [*SF3D_COMMAND, "generate", "cut-in", "--count", str(scenario_count), "--json"]
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache")}
    start_time = time.perf_counter()
    summary = json.loads(subprocess.check_output(command, cwd=directory, env=environment))
    wall_time = time.perf_counter() - start_time
    library_bytes = (directory / summary["library"]).stat().st_size
    phase_times = ", ".join(
        f"{name} {seconds:.1f} s" for name, seconds in summary["seconds"].items()
    )
    print(
        f"{scenario_count:,} scenarios in {wall_time:.1f} s ({phase_times}), "
        f"{library_bytes / 1e6:.0f} MB"
    )
    print(
        f"Excluding simulation: {1 - summary['seconds']['simulation'] / wall_time:.0%} of the time"
    )
    print(summary["verdicts"], "road caused:", summary["road_caused"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--generate", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.generate:
            time_generate(Path(temporary_directory), arguments.generate)
        if arguments.rows:
            sf3d_jax.tune()
            library_path = Path(temporary_directory) / "large.duckdb"
            print_timing(
                f"Sampling and storing {arguments.rows:,} rows",
                lambda: fill_library(library_path, arguments.rows),
                1,
            )
            print(f"The file has {library_path.stat().st_size / 1e6:.0f} MB")
            time_queries(library_path)
