"""Jobs of operating system processes on loopback, some of which are killed."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import sf3d_jax as sf3d
from helpers.process_groups import LOOPBACK, create_configs, find_free_port, run_block, run_blocks
from sf3d_jax.cli.main import app
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.errors import ClusterError

SF3D_COMMAND = [sys.executable, "-m", "sf3d_jax"]
FAULTY_SF3D_COMMAND = [sys.executable, str(Path(__file__).with_name("fault_injection.py"))]
LOST_PROCESS_LINE = (
    "sf3d: error: process {} was killed or is unreachable; "
    "rerun the command to resume, with any number of processes\n"
)


def get_variables(config):
    return {
        "SF3D_COORDINATOR": f"{LOOPBACK}:{config.coordinator_port}",
        "SF3D_PROCESSES": str(config.process_count),
        "SF3D_PROCESS": str(config.process_index),
        "SF3D_CREDENTIALS": str(config.credentials_directory),
    }


@pytest.fixture
def start_process(tmp_path):
    """Yield a function that starts a process, and check that the workers write no file."""
    processes = []
    worker_directory = tmp_path / "worker"
    worker_directory.mkdir()

    def start_command(config, command, kill_at_call=None):
        process = subprocess.Popen(
            command,
            cwd=tmp_path if config.is_coordinator else worker_directory,
            env=os.environ | get_variables(config) | {"KILL_AT_CALL": str(kill_at_call)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start_command
    for process in processes:
        process.kill()
    assert not list(worker_directory.iterdir())


def wait_for_exit(process):
    stdout, stderr = process.communicate(timeout=600)
    return process.returncode, stdout, stderr


def test_a_command_that_is_not_distributed_runs_once(start_process, tmp_path):
    command = [*SF3D_COMMAND, "query", "SELECT 1"]
    processes = [start_process(config, command) for config in create_configs(2, tmp_path)]
    (exit_code, _, stderr), worker_outcome = map(wait_for_exit, processes)
    assert exit_code == 2 and "scenarios.duckdb" in stderr
    assert worker_outcome == (0, "", "sf3d: process 1 skips this command; process 0 runs it\n")


def test_a_killed_coordinator_raises_cluster_error_in_a_worker(start_process, tmp_path, capfd):
    coordinator, worker = create_configs(2, tmp_path)
    script = "import time, sf3d_jax.cluster as cluster\nwith cluster.together(): time.sleep(600)"
    process = start_process(coordinator, [sys.executable, "-c", script])

    def kill_coordinator_and_join():
        process.kill()
        WorkerPool().join_job(dict)

    with pytest.raises(ClusterError, match=r"^process 0 was killed or is unreachable"):
        run_block(worker, kill_coordinator_and_join)
    assert capfd.readouterr() == ("", "")


def test_after_a_worker_is_killed_a_rerun_matches_the_single_process_rows(
    start_process, tmp_path, monkeypatch
):
    world_count = 150 * jax.local_device_count()  # three rounds, the last on one process
    settings = {"conditions": ["mu0.1"], "worlds": world_count, "duration": 5}
    expected = sf3d.evaluate(settings)
    (tmp_path / "study.yaml").write_text(json.dumps(settings))
    arguments = ["eval", str(tmp_path / "study.yaml"), "--out", "out"]
    configs = create_configs(2, tmp_path)
    start_process(configs[1], [*FAULTY_SF3D_COMMAND, *arguments], kill_at_call=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sf3d", *arguments])
    result = CliRunner().invoke(app, arguments, env=get_variables(configs[0]))
    assert (result.exit_code, result.stdout, result.stderr) == (1, "", LOST_PROCESS_LINE.format(1))
    assert len(list(tmp_path.glob("out/parts/*.parquet"))) == 1

    run_job = partial(sf3d.evaluate, settings, out=tmp_path / "out")
    resumed_results, worker_result = run_blocks(configs, run_job, run_job)
    assert worker_result is None and not resumed_results.reused
    assert pq.read_table(tmp_path / "out/vehicles.parquet").equals(expected.vehicles)
    assert resumed_results.cells == expected.cells


def test_training_sums_over_all_worlds_and_resumes_after_the_coordinator_is_killed(
    start_process, tmp_path, monkeypatch
):
    monkeypatch.setenv("https_proxy", f"http://{LOOPBACK}:{find_free_port()}")  # a closed port
    monkeypatch.setenv("no_proxy", "")
    recipe = {"steps": 5, "development_worlds": 0, "ppo": {"worlds": 4, "widths": [4, 4]}}
    (tmp_path / "toy.yaml").write_text(json.dumps(recipe))
    command = [*FAULTY_SF3D_COMMAND, "train", tmp_path / "toy.yaml", "--out", "out", "--json"]
    configs = create_configs(2, tmp_path)
    start_process(configs[0], [*command, "--checkpoint-every", "0"], kill_at_call=1)
    assert wait_for_exit(start_process(configs[1], command)) == (1, "", LOST_PROCESS_LINE.format(0))
    assert (tmp_path / "out/checkpoints/1/notes.json").exists()

    processes = [start_process(config, command) for config in configs]
    (exit_code, stdout, stderr), worker_outcome = map(wait_for_exit, processes)
    assert (exit_code, stderr, worker_outcome) == (0, "", (0, "", ""))
    assert json.loads(stdout)["decisions"] == 5
    metrics = np.genfromtxt(tmp_path / "out/metrics.csv", delimiter=",", names=True)
    expected_rewards = [(1 + update) * sum(range(4)) for update in range(1, 6)]
    assert metrics["reward"].tolist() == expected_rewards
