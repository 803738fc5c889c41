"""Time complete commands, cold and warm, for docs/benchmarks/performance.md.

    python experiments/time_commands.py [commands] [sizes] [host] [--baseline CHECKOUT]

A cold run starts with an empty compile cache. The warm one repeats it in another directory.
`host` times warm runs of 0.1 simulated seconds, and their reports. With `--baseline`, it
alternates between this checkout and another one, and prints the ratio of the medians.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
HILL_MAP = CHECKOUT / "examples/hill.xodr"
# The commands of one group share their working directories and their cache.
COMMANDS = [
    ["--help"],
    ["eval --out run", "report run --out pages", "replay run --world 100001 --condition mu0.08"],
    [f"inspect {HILL_MAP}", f"eval --scene {HILL_MAP} --conditions mu0.2"],
    ["probe brake --speed 16 --mu 0.18"],
    ["generate cut-in", "query 'SELECT count(*) FROM results'", "export 1 --out a.xosc"],
    ["search following"],
]
SIZES = {2: (1, 32, 1024, 10_240), 12: (1, 32, 1024, 10_240), 128: (1, 32, 1024, 10_240)}
HOST_WORLD_COUNTS = (1, 1024)  # each under the 21 standard conditions


@dataclass(frozen=True)
class Measurement:
    wall_time: float  # s
    cpu_time: float  # s, user and system
    peak_memory: float  # GB
    compile_count: int  # programs added to the cache

    def __str__(self) -> str:
        return f"{self.wall_time:.2f} s, {self.peak_memory:.2f} GB, {self.compile_count} compiled"


def measure_command(
    command: str, directory: Path, cache_directory: Path, checkout: Path = CHECKOUT
) -> Measurement:
    """Run `sf3d COMMAND` of `checkout` in `directory`, caching programs in `cache_directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory), "PYTHONPATH": str(checkout)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
    initial_count = len(list(cache_directory.rglob("*-cache")))
    with tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "sf3d_jax", *shlex.split(command)],
            cwd=directory,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_time = time.perf_counter() - start_time
        if status:
            stderr_file.seek(0)
            raise SystemExit(f"sf3d {command} of {checkout} failed:\n{stderr_file.read()}")
    compile_count = len(list(cache_directory.rglob("*-cache"))) - initial_count
    cpu_time = usage.ru_utime + usage.ru_stime
    return Measurement(wall_time, cpu_time, usage.ru_maxrss / 1e6, compile_count)


def time_commands(root_directory: Path) -> None:
    for group in COMMANDS:
        workspace = Path(tempfile.mkdtemp(dir=root_directory))
        for command in group:
            cold_measurement, warm_measurement = (
                measure_command(command, workspace / run_name, workspace / "cache")
                for run_name in ("cold", "warm")
            )
            print(f"| {command} | {cold_measurement} | {warm_measurement} |", flush=True)


def time_sizes(root_directory: Path) -> None:
    """Time 6 s of the lane closure on two roads. The first run per vehicle count is cold."""
    (root_directory / "short.yaml").write_text("{duration: 6, conditions: [mu0.08]}")
    for vehicle_count, world_counts in SIZES.items():
        workspace = Path(tempfile.mkdtemp(dir=root_directory))
        for run_index, world_count in enumerate((1, *world_counts)):
            command = f"eval ../../short.yaml --vehicles {vehicle_count} --worlds {world_count}"
            print(
                command,
                measure_command(command, workspace / str(run_index), workspace / "cache"),
                flush=True,
            )


def time_host(root_directory: Path, checkouts: list[Path], repeat_count: int) -> None:
    """Print the median wall and CPU times of each checkout. Repeat 0 fills the caches."""
    (root_directory / "host.yaml").write_text("duration: 0.1")
    workspaces = [Path(tempfile.mkdtemp(dir=root_directory)) for _ in checkouts]
    for checkout, workspace in zip(checkouts, workspaces, strict=True):
        # A copy can store its bytecode even if the checkout is read-only.
        shutil.copytree(
            checkout / "sf3d_jax", workspace / "sf3d_jax", copy_function=shutil.copyfile
        )
        for path in (workspace / "sf3d_jax", *workspace.rglob("*/")):
            path.chmod(0o700)
    for world_count in HOST_WORLD_COUNTS:
        for command in (f"eval ../../host.yaml --worlds {world_count} --out run", "report run"):
            samples: list[list[Measurement]] = [[] for _ in checkouts]
            for repeat_index in range(1 + repeat_count):
                for workspace, results in zip(workspaces, samples, strict=True):
                    directory = workspace / f"{world_count}-{repeat_index}"
                    results.append(
                        measure_command(command, directory, workspace / "cache", workspace)
                    )
            print(f"{command.split()[0]}, {world_count} x 21 worlds")
            print_medians(checkouts, [results[1:] for results in samples])


def print_medians(checkouts: list[Path], samples: list[list[Measurement]]) -> None:
    """Print each checkout's median times, with ratios relative to the last checkout."""
    medians = [
        statistics.median(measurement.wall_time for measurement in measurements)
        for measurements in samples
    ]
    for checkout, measurements, median in zip(checkouts, samples, medians, strict=True):
        wall_times = [measurement.wall_time for measurement in measurements]
        print(
            f"  {checkout}: {median:.2f} s ({min(wall_times):.2f} to {max(wall_times):.2f}), "
            f"ratio {median / medians[-1]:.2f}, "
            f"{statistics.median(measurement.cpu_time for measurement in measurements):.2f} CPU s, "
            f"{max(measurement.peak_memory for measurement in measurements):.2f} GB, "
            f"{sum(measurement.compile_count for measurement in measurements)} compiled",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=("commands", "sizes", "host"))
    parser.add_argument("--baseline", type=Path, help="another checkout to compare in `host`")
    parser.add_argument("--repeats", type=int, default=5, help="warm runs for a median in `host`")
    arguments = parser.parse_args()
    checkouts = [CHECKOUT]
    if arguments.baseline:
        # Otherwise Python would import the installed package, and compare it with itself.
        if not (arguments.baseline / "sf3d_jax/__main__.py").is_file():
            parser.error(f"--baseline: {arguments.baseline} does not contain the sf3d_jax package")
        checkouts.append(arguments.baseline.resolve())
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}")
    parts = arguments.parts or ("commands", "sizes", "host")
    with tempfile.TemporaryDirectory() as directory:
        root_directory = Path(directory)
        if "commands" in parts:
            time_commands(root_directory)
        if "sizes" in parts:
            time_sizes(root_directory)
        if "host" in parts:
            time_host(root_directory, checkouts, arguments.repeats)


if __name__ == "__main__":
    main()
