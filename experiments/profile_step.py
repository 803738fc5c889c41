"""Profile each stage of a vehicle-step on one core, for docs/benchmarks/performance.md.

    python experiments/profile_step.py [idm] [policy] [large] [gradient]

Each kernel is attributed to the stage of its last operation.
"""

import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradient_checks  # which calls tune
import jax
import numpy as np

import sf3d_jax as sf3d
from sf3d_jax.execution.backend import Backend
from sf3d_jax.sim.physics.step import TICK_RATE

# A kernel belongs to the first stage whose pattern matches its operation or call stack.
STAGES = {
    "Matrix products": "dot_general",
    "The rest of the network": "NeuralNetwork",
    "Finding and gathering neighbors": r"NeighborList\.",
    "Observing and deciding": r"\bcompute_command\b",
    "Sweeping boxes, and contact": "detect_collisions|resolve_contacts",
    "Four substeps of forces": "substep",
    "Reading the road": "sample_surface",
    "Task and measures": r"judge|\.record",
    "Commands, routes and copies": "",
}
PASSES = {"Computed again": "rematted", "Backward": r"transpose\(", "Forward": "jvp", "Copies": ""}


def parse_instruction_origins(program: str) -> dict[str, str]:
    """Map each instruction of the optimized HLO `program` to its operation and call stack."""
    names = dict(re.findall(r'^(\d+) "(.*)"$', program.split("FunctionNames")[1], re.M))
    locations = dict(re.findall(r"^(\d+) {file_name_id=\d+ function_name_id=(\d+)", program, re.M))
    stacks = {0: ""}
    frames = re.findall(r"^(\d+) {file_location_id=(\d+) parent_frame_id=(\d+)", program, re.M)
    for frame, location, parent in frames:  # parent ids are offset by 1; 1 means no parent
        stacks[int(frame)] = f"{stacks[int(parent) - 1]} {names[locations[location]]}"
    origins = {}
    for name, definition in re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", program, re.M):
        if not re.search(r" (while|conditional|call)\(", definition):
            metadata = re.search(r'op_name="(.*?)" stack_frame_id=(\d+)', definition)
            origins[name] = metadata[1] + stacks[int(metadata[2])] if metadata else ""
    return origins


def measure_kernel_times(run_program: Callable[[], Any]) -> dict[str, list[float]]:
    kernel_times = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            run_program()
        [file] = Path(directory).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
            for event in (event for line in plane.lines for event in line.events):
                kernel_times[event.name].append(event.duration_ns)
    return kernel_times


def profile_rollout(controller: Any, vehicle_count: int = 12) -> None:
    closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=vehicle_count))
    scene = jax.jit(closure.scene)(np.arange(Backend.detect().tile_size))
    seconds = 6 if vehicle_count < 64 else 2

    def run_rollout(mu: float, scene: sf3d.Scene, controller: Any) -> sf3d.Episode:
        inputs = scene, closure.condition(mu, 0.03), controller, closure.task()
        return sf3d.rollout(*inputs, seconds, safety=True)[0]

    profile_function(run_rollout, (0.18, scene, controller), seconds, vehicle_count, STAGES)


def profile_gradient(seconds: int = 15) -> None:
    """Profile the first `seconds` of the first tile of gradient_checks.py."""
    compute_gradient = jax.grad(
        partial(gradient_checks.compute_cost, seconds=seconds), has_aux=True
    )
    profile_function(compute_gradient, gradient_checks.sample_inputs(0), seconds, 12, PASSES)


def profile_function(
    function: Callable, arguments: tuple, seconds: int, vehicle_count: int, stages: dict[str, str]
) -> None:
    options = sf3d.compiler_options(one_thread=True)
    program = jax.jit(function, compiler_options=options).lower(*arguments).compile()

    def time_program() -> float:
        start_time = time.perf_counter_ns()
        jax.block_until_ready(program(*arguments))
        return time.perf_counter_ns() - start_time

    total_time = min(time_program() for _ in range(7))
    origins = parse_instruction_origins(program.as_text())
    kernels = {
        name: durations
        for name, durations in measure_kernel_times(time_program).items()
        if name in origins
    }
    # The fastest kernel does almost no work, so its time estimates the profiler's overhead.
    overhead = min(
        statistics.median(durations) for durations in kernels.values() if len(durations) > 100
    )
    stage_times = Counter[str]()
    for name, durations in kernels.items():
        stage = next(
            stage for stage, pattern in stages.items() if re.search(pattern, origins[name])
        )
        stage_times[stage] += max(statistics.median(durations) - overhead, 0) * len(durations)
    tick_count = seconds * TICK_RATE
    step_time = total_time / (tick_count * vehicle_count * Backend.detect().tile_size)
    launches_per_tick = sum(map(len, kernels.values())) / tick_count
    print(f"{step_time:.0f} ns per vehicle-step, {launches_per_tick:.0f} kernels per tick")
    for stage in filter(stage_times.get, stages):
        print(
            f"| {stage} | {step_time * stage_times[stage] / stage_times.total():.0f} |", flush=True
        )


CASES = {
    "idm": lambda: profile_rollout(sf3d.IDM()),
    "policy": lambda: profile_rollout(sf3d.load_policy("l1-s0")),
    "large": lambda: profile_rollout(sf3d.IDM(), vehicle_count=128),
    "gradient": profile_gradient,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(f"\n{case}:", end=" ")
        CASES[case]()
