"""The configuration of this process within a job, read from environment variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sf3d_jax.errors import InputError

COORDINATOR_VARIABLE = "SF3D_COORDINATOR"
PROCESS_COUNT_VARIABLE = "SF3D_PROCESSES"
PROCESS_INDEX_VARIABLE = "SF3D_PROCESS"
STARTUP_TIMEOUT_VARIABLE = "SF3D_WAIT"
CREDENTIALS_VARIABLE = "SF3D_CREDENTIALS"
REQUIRED_VARIABLES = (COORDINATOR_VARIABLE, PROCESS_COUNT_VARIABLE, PROCESS_INDEX_VARIABLE)

LOOPBACK_ADDRESS = "127.0.0.1"
SLURM_PORTS = range(61440, 65536)  # above Linux's ephemeral port range
MAX_PROCESS_COUNT = 4096


@dataclass(frozen=True)
class ProcessConfig:
    """The rank and coordinator of a process. The defaults describe a single-process job."""

    process_index: int = 0
    process_count: int = 1
    coordinator_host: str = LOOPBACK_ADDRESS
    coordinator_port: int = 0
    startup_timeout: float = 300  # s, for all processes to join
    gpu_indices: range = range(0)  # among the visible GPUs; empty selects all
    credentials_directory: Path = Path("~/.config/sf3d-jax/credentials")

    @property
    def is_coordinator(self) -> bool:
        return self.process_index == 0


def detect_process_config(environment: Mapping[str, str] = os.environ) -> ProcessConfig:
    """Read the `SF3D_*` variables, with SLURM's as defaults. No other host is contacted."""
    slurm_step = _read_slurm_step(environment)
    explicit_variables = {
        name: environment[name] for name in REQUIRED_VARIABLES if environment.get(name)
    }
    values = _derive_slurm_defaults(slurm_step) | explicit_variables
    if not values or values.get(PROCESS_COUNT_VARIABLE) == "1":
        return ProcessConfig()
    if missing_names := set(REQUIRED_VARIABLES) - values.keys():
        raise InputError(
            f"{min(missing_names)}: is not set; a job on several processes requires "
            f"{', '.join(REQUIRED_VARIABLES)}"
        )
    address = values[COORDINATOR_VARIABLE]
    host, _, port = address.rpartition(":")
    if not re.fullmatch(r"[\w.-]+|\[[\w:.]+\]", host):
        raise InputError(f"{COORDINATOR_VARIABLE}: expected HOST:PORT, got {address!r}")
    process_count = _parse_integer(
        PROCESS_COUNT_VARIABLE, values[PROCESS_COUNT_VARIABLE], 1, MAX_PROCESS_COUNT
    )
    timeout = environment.get(STARTUP_TIMEOUT_VARIABLE) or str(ProcessConfig.startup_timeout)
    return ProcessConfig(
        process_index=_parse_integer(
            PROCESS_INDEX_VARIABLE, values[PROCESS_INDEX_VARIABLE], 0, process_count - 1
        ),
        process_count=process_count,
        coordinator_host=LOOPBACK_ADDRESS if host == "localhost" else host.strip("[]"),
        coordinator_port=_parse_integer(f"{COORDINATOR_VARIABLE}'s port", port, 1, 65535),
        startup_timeout=_parse_integer(STARTUP_TIMEOUT_VARIABLE, timeout, 1, 10**6),
        gpu_indices=_assign_gpus(slurm_step, environment.get("CUDA_VISIBLE_DEVICES", "")),
        credentials_directory=Path(
            environment.get(CREDENTIALS_VARIABLE) or ProcessConfig.credentials_directory
        ),
    )


def _read_slurm_step(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the `SLURM_*` variables without their prefix, if `srun` started this command.

    A batch script or an interactive shell has some of them too, but runs a command only once.
    """
    variables = {
        name.removeprefix("SLURM_"): value
        for name, value in environment.items()
        if name.startswith("SLURM_")
    }
    # Tasks started from `srun --pty bash` inherit SLURM_PTY_PORT, but not the terminal.
    is_interactive = "PTY_PORT" in variables and _has_controlling_terminal()
    is_step = variables.keys() >= {"STEP_NODELIST", "PROCID"}
    return variables if is_step and not is_interactive else {}


def _has_controlling_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _derive_slurm_defaults(slurm_step: Mapping[str, str]) -> dict[str, str]:
    task_count = slurm_step.get("STEP_NUM_TASKS", slurm_step.get("NTASKS"))
    if not task_count:
        return {}
    first_node = re.sub(r"\[(\w+)[^]]*]", r"\1", slurm_step["STEP_NODELIST"]).split(",")[0]
    host = LOOPBACK_ADDRESS if slurm_step.get("STEP_NUM_NODES") == "1" else first_node
    job_id = _parse_integer("SLURM_JOB_ID", slurm_step.get("JOB_ID", "0"), 0, 2**64)
    step_id = _parse_integer("SLURM_STEP_ID", slurm_step.get("STEP_ID", "0"), 0, 2**64)
    # Concurrent steps on one node need different ports.
    port = SLURM_PORTS[(61 * job_id + step_id) % len(SLURM_PORTS)]
    return {
        COORDINATOR_VARIABLE: f"{host}:{port}",
        PROCESS_COUNT_VARIABLE: task_count,
        PROCESS_INDEX_VARIABLE: slurm_step["PROCID"],
    }


def _assign_gpus(slurm_step: Mapping[str, str], visible_devices: str) -> range:
    """Return this task's GPU indices, or an empty range if GPU binding is applied already."""
    try:
        count_groups = re.findall(
            r"(\d+)(?:\(x(\d+)\))?", slurm_step["STEP_TASKS_PER_NODE"]
        )  # as in 4(x2),1
        tasks_per_node = [
            int(count)
            for count, repeat_count in count_groups
            for _ in range(int(repeat_count or 1))
        ]
        task_count = tasks_per_node[int(slurm_step["NODEID"])]
        local_index = int(slurm_step["LOCALID"])
        requested_count = slurm_step.get("GPUS_PER_TASK", "").rpartition(":")[2]  # as in a100:2
        gpu_count = (
            int(requested_count)
            if requested_count
            else int(slurm_step["GPUS_ON_NODE"]) // task_count
        )
    except LookupError, ValueError:
        return range(0)
    if task_count == 1 or len(visible_devices.split(",")) < task_count * gpu_count:
        return range(0)
    return range(local_index * gpu_count, (local_index + 1) * gpu_count)


def _parse_integer(name: str, text: str, minimum: int, maximum: int) -> int:
    if not (text.isdecimal() and minimum <= int(text) <= maximum):
        raise InputError(f"{name}: expected an integer from {minimum} to {maximum}, got {text!r}")
    return int(text)
