"""Detection of the process configuration from `SF3D_*` and SLURM variables."""

from pathlib import Path

import pytest

from sf3d_jax.cluster.environment import ProcessConfig, detect_process_config
from sf3d_jax.errors import InputError

EXPLICIT_VARIABLES = {
    "SF3D_COORDINATOR": "localhost:4000",
    "SF3D_PROCESSES": "3",
    "SF3D_PROCESS": "2",
}
BATCH_VARIABLES = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
STEP_VARIABLES = BATCH_VARIABLES | {"SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"SF3D_WAIT": "5", "SF3D_CREDENTIALS": "keys"},
        BATCH_VARIABLES,  # a batch script, outside srun
        STEP_VARIABLES | {"SLURM_STEP_NUM_TASKS": "1"},  # srun -n1 within a larger allocation
        STEP_VARIABLES | {"SLURM_PTY_PORT": "4000"},  # srun --pty bash
        STEP_VARIABLES | {"SLURM_PROCID": "1", "SF3D_PROCESSES": "1"},
    ],
)
def test_a_command_outside_a_multi_task_step_is_single_process(environment, monkeypatch):
    monkeypatch.setattr("sf3d_jax.cluster.environment._has_controlling_terminal", lambda: True)
    assert detect_process_config(environment) == ProcessConfig()


def test_tasks_started_from_an_interactive_shell_form_one_job(monkeypatch):
    monkeypatch.setattr("os.ctermid", lambda: "")
    assert detect_process_config(STEP_VARIABLES | {"SLURM_PTY_PORT": "4000"}).process_count == 2


@pytest.mark.parametrize(
    ("slurm_overrides", "visible_devices", "expected"),
    [
        ({}, "4,5,6,7", [2, 3]),
        ({"GPUS_PER_TASK": "a100:2"}, "0,1,2,3", [2, 3]),  # with --gpu-bind=none
        ({"NODEID": "2"}, "0,1,2,3", [1]),
        ({"NODEID": "3", "LOCALID": "0"}, "0,1,2,3", []),  # the only task on its node
        ({"GPUS_PER_TASK": "2", "GPUS_ON_NODE": "2"}, "0,1", []),  # bound by SLURM
        ({}, "2,3", []),  # bound by a script
        ({"GPUS_ON_NODE": "1"}, "0", []),
    ],
)
def test_shared_visible_gpus_are_partitioned_among_tasks(
    slurm_overrides, visible_devices, expected
):
    defaults = {
        "STEP_TASKS_PER_NODE": "2(x2),4,1",
        "NODEID": "1",
        "LOCALID": "1",
        "GPUS_ON_NODE": "4",
    }
    variables = {f"SLURM_{name}": value for name, value in (defaults | slurm_overrides).items()}
    config = detect_process_config(
        STEP_VARIABLES | variables | {"CUDA_VISIBLE_DEVICES": visible_devices}
    )
    assert list(config.gpu_indices) == expected


def test_the_coordinator_is_the_first_node_with_a_port_for_each_step():
    first_config, second_config = (
        detect_process_config(STEP_VARIABLES | {"SLURM_PROCID": task}) for task in "01"
    )
    assert second_config == ProcessConfig(1, 2, "127.0.0.1", first_config.coordinator_port)
    assert first_config.process_index == 0
    next_step_config = detect_process_config(STEP_VARIABLES | {"SLURM_STEP_ID": "1"})
    assert next_step_config.coordinator_port != first_config.coordinator_port
    for node_list in ("localhost,localhost", "local[host,host-host],localhost"):
        assert (
            detect_process_config(
                STEP_VARIABLES | {"SLURM_STEP_NODELIST": node_list}
            ).coordinator_host
            == "127.0.0.1"
        )


def test_explicit_variables_override_slurm():
    assert detect_process_config(STEP_VARIABLES | EXPLICIT_VARIABLES) == ProcessConfig(
        2, 3, "127.0.0.1", 4000
    )
    assert detect_process_config(
        STEP_VARIABLES | {"SF3D_COORDINATOR": "[::1]:4000"}
    ) == ProcessConfig(0, 2, "::1", 4000)
    config = detect_process_config(STEP_VARIABLES | {"SF3D_CREDENTIALS": "keys", "SF3D_WAIT": "5"})
    assert (config.credentials_directory, config.startup_timeout) == (Path("keys"), 5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SF3D_PROCESS", "3"),
        ("SF3D_PROCESS", ""),
        ("SF3D_PROCESSES", "two"),
        ("SF3D_COORDINATOR", "localhost"),
        ("SF3D_COORDINATOR", "localhost:70000"),
        ("SF3D_WAIT", "-1"),
    ],
)
def test_invalid_variable_error_includes_its_name(name, value):
    with pytest.raises(InputError, match=f"^{name}"):
        detect_process_config(EXPLICIT_VARIABLES | {name: value})
