"""End-to-end tests of the command line."""

import json
import os
import re
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from sf3d_jax.cli.main import app

SF3D_COMMAND = [sys.executable, "-m", "sf3d_jax"]
LOW_FRICTION_ARGUMENTS = ["eval", "--conditions", "mu0.05,grade-6_mu0.08", "--worlds", "100"]
NAN_CONTROLLER_SOURCE = """
import jax.numpy as jnp
import sf3d_jax as sf3d

class NanController(sf3d.IDM):
    def act(self, observation, memory, key):
        command, memory = super().act(observation, memory, key)
        is_faulty = (observation.ego.index == 0) & (observation.time > 1)
        return command.replace(steering=jnp.where(is_faulty, jnp.nan, command.steering)), memory

def create_controller():
    print("creating the controller")
    return NanController()
"""


@pytest.fixture
def run_sf3d(tmp_path):
    def run_command(*arguments, **environment):
        return subprocess.run(
            [*SF3D_COMMAND, *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            encoding="utf-8",
        )

    return run_command


@pytest.mark.usefixtures("default_xla_flags")
@pytest.mark.slow
def test_a_killed_run_resumes_with_identical_rows_on_any_device_count(run_sf3d, tmp_path):
    uninterrupted_run = run_sf3d(
        *LOW_FRICTION_ARGUMENTS, "--out", "uninterrupted", JAX_NUM_CPU_DEVICES="1"
    )
    assert uninterrupted_run.returncode == 0, uninterrupted_run.stderr

    with subprocess.Popen(
        [*SF3D_COMMAND, *LOW_FRICTION_ARGUMENTS],
        cwd=tmp_path,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
    ) as process:
        while not list(tmp_path.glob("results/*/parts/*.parquet")):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    [output_directory] = (tmp_path / "results").iterdir()
    assert not (output_directory / "summary.json").exists()

    resumed_run = run_sf3d(*LOW_FRICTION_ARGUMENTS, JAX_NUM_CPU_DEVICES="3")
    assert (resumed_run.returncode, resumed_run.stderr) == (0, "")
    assert json.loads((output_directory / "manifest.json").read_text())["device"]["count"] == 3
    assert resumed_run.stdout.splitlines()[:-1] == uninterrupted_run.stdout.splitlines()[:-1]
    assert pq.read_table(output_directory / "vehicles.parquet").equals(
        pq.read_table(tmp_path / "uninterrupted/vehicles.parquet")
    )
    assert (output_directory / "summary.json").read_bytes() == (
        tmp_path / "uninterrupted/summary.json"
    ).read_bytes()


def test_a_nan_command_faults_one_vehicle_and_is_reported(run_sf3d, tmp_path):
    (tmp_path / "custom.py").write_text(NAN_CONTROLLER_SOURCE)
    arguments = (
        "eval --controller custom:create_controller "
        "--conditions reference --worlds 8 --out out --json"
    )
    result = run_sf3d(*arguments.split())
    assert result.returncode == 0, result.stderr
    [cell] = json.loads(result.stdout)["cells"]
    assert (cell["passage"], cell["failures"]["fault"]) == pytest.approx((11 / 12, 1 / 12))
    assert "custom:create_controller: 8 of 96 vehicles faulted" in result.stderr
    assert "8 of 96 vehicles faulted" in (tmp_path / "out/report.html").read_text("utf-8")
    rows = pq.read_table(tmp_path / "out/vehicles.parquet")
    assert rows["failure"].to_pylist() == ["fault", *[None] * 11] * 8


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("eval --conditions ice", "unknown condition 'ice'"),
        ("eval --conditions mu-0.2", "mu: should be greater than or equal to 0"),
        ("eval --conditions munan", "mu: should be a finite number"),
        ("eval --worlds 0", "worlds: should be greater than or equal to 1"),
        ("eval --protocol mine", "protocol: should be 'independent' or 'paper'"),
        ("eval missing.yaml", "missing.yaml: cannot be read"),
        ("eval invalid.yaml", "invalid.yaml: traffic: gap must be positive, got -1 m"),
        ("eval --out invalid.yaml/below", "cannot be used as an output directory"),
        ("eval --out .", "contains files that sf3d did not create"),
        ("eval --controller invalid.yaml", "invalid.yaml: is corrupt or is not a policy file"),
        ("train l3", "'l3' is neither a preset nor a file"),
        ("train l1 --seed 7", "parent: no policy is named 'l0-s7'"),
        ("probe brake --speed 16 --mu nan", "mu: should be a finite number"),
    ],
)
def test_invalid_input_prints_one_line_exits_with_status_2_and_writes_nothing(
    tmp_path, monkeypatch, arguments, expected_message
):
    (tmp_path / "invalid.yaml").write_text("traffic: {gap: -1}")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["invalid.yaml"]


def test_probe_brake_prints_the_stop_distance(run_sf3d):
    result = run_sf3d("probe", "brake", "--speed", "16", "--mu", "0.18", "--json")
    assert json.loads(result.stdout)["stop_distance"] == pytest.approx(67.9, abs=0.1)


def test_table_cells_are_not_truncated_or_parsed_as_markup(run_sf3d, tmp_path):
    name = "[bold]:smile:" + "x" * 100
    (tmp_path / "custom.yaml").write_text(
        json.dumps({"conditions": [name], "custom_conditions": {name: {"mu": 0.5}}})
    )
    row = run_sf3d("probe", "conditions", "custom.yaml").stdout.splitlines()[-1]
    assert row.split() == [name, "yes", "0.5", "1", "0", "24.7", "-"]


def iterate_commands(command, *path):
    yield " ".join(path)
    for name, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:  # hidden commands are aliases
            yield from iterate_commands(subcommand, *path, name)


@pytest.mark.parametrize("command", list(iterate_commands(typer.main.get_command(app))))
def test_help_has_an_example(command):
    help_text = CliRunner().invoke(app, [*command.split(), "--help"]).stdout
    assert re.search(rf"Examples?: sf3d {command}", help_text)


def test_help_loads_no_jax(run_sf3d):
    result = run_sf3d("probe", "brake", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "sf3d_jax.cli.evaluate" in imported_modules  # as is every command's module
    assert not imported_modules & {"jax", "numpy"}
