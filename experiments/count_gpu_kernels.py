"""Compile workloads for an H100 without a GPU, and count the kernel launches per tick.

    pip install ".[cuda]"
    JAX_PLATFORMS=cpu python experiments/count_gpu_kernels.py [WORKLOAD ...]

For an earlier version's counts, put its checkout on PYTHONPATH. A branch counts as its cheaper
path, which is a tick without contact. Bytes are each kernel's operands and results, as if no cache
existed. The counts are a proxy for run time, not a measurement.
"""

import argparse
import math
import re
import time
from pathlib import Path

import jax
import numpy as np
from gpu_workloads import WORKLOADS, Workload
from jax.experimental import topologies

# XLA's GpuTargetConfigProto, with the data sheet's values of an H100 SXM.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  threads_per_warp: 32
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
KERNEL_OPCODES = ("fusion", "copy", "custom-call", "sort", "dynamic-update-slice")
UNKNOWN_TRIP_COUNT = 1  # lower bound for a loop whose length depends on data


def compile_for_h100(workload: Workload) -> str:
    """Return the optimized HLO of `workload`."""
    [device] = topologies.get_topology_desc(
        "", "cuda", target_config=H100, topology="1x1x1"
    ).devices
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.eval_shape(lambda *arguments: arguments, *workload.arguments)
    sharded_shapes = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), shapes)
    return jax.jit(workload.function).lower(*sharded_shapes).compile().as_text()


def parse_computations(hlo: str) -> dict[str, list[tuple[str, ...]]]:
    """Map each computation, and "ENTRY", to (name, type, opcode, suffix) per instruction."""
    computations: dict[str, list[tuple[str, ...]]] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY|%\S+) .*\{$", line):
            instructions = computations[header[1]] = []
        elif parts := re.match(r" +(?:ROOT )?(%\S+) = (.+?) ([\w-]+)\((.*)", line):
            instructions.append(parts.groups())
    return computations


def get_byte_count(hlo_type: str) -> int:
    # `pred` has no width in its name and takes 8 bits.
    arrays = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", hlo_type)
    bit_counts = (
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays
    )
    return sum(bit_counts) // 8


def count_costs(computations: dict[str, list[tuple[str, ...]]], name: str = "ENTRY") -> np.ndarray:
    """Return the kernels, branches and bytes of one call of the computation `name`."""
    byte_counts = {
        result: get_byte_count(hlo_type) for result, hlo_type, _, _ in computations[name]
    }
    total_costs = np.zeros(3)
    for result, _, opcode, suffix in computations[name]:
        references = re.findall(r"%[\w.-]+", suffix)
        callees = [reference for reference in references if reference in computations]
        if opcode in KERNEL_OPCODES:
            operands = re.findall(r"%[\w.-]+", suffix.partition(")")[0])
            total_costs += 1, 0, sum(byte_counts[array] for array in (result, *operands))
        elif opcode == "conditional":
            total_costs += min(tuple(count_costs(computations, callee)) for callee in callees)
            total_costs[1] += 1
        elif opcode == "while":
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', suffix)
            [body] = re.findall(r"body=(%[\w.-]+)", suffix)
            total_costs += count_costs(computations, body) * int(
                trip_count[1] if trip_count else UNKNOWN_TRIP_COUNT
            )
        elif opcode == "call":
            total_costs += count_costs(computations, callees[0])
    return total_costs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", choices=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write each program's HLO here")
    options = parser.parse_args()
    print("| Workload | Kernels/tick | Branches/tick | Bytes/vehicle-step | Compile, CPU s |")
    print("|---|---|---|---|---|")
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]()
        start_time = time.process_time()
        hlo = compile_for_h100(workload)
        compile_seconds = time.process_time() - start_time
        if options.dump:
            (options.dump / f"{name}.hlo").write_text(hlo)
        kernel_count, branch_count, byte_count = (
            count_costs(parse_computations(hlo)) / workload.tick_count
        )
        byte_count /= workload.vehicle_count
        print(
            f"| {name} | {kernel_count:.1f} | {branch_count:.2f} | "
            f"{byte_count:,.0f} | {compile_seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
