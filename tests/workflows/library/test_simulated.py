"""Tests of generated, searched and mined scenarios on the real simulator, compiled once."""

import json
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import sf3d_jax as sf3d
from helpers.synthetic_logs import (
    VEHICLE_LENGTH,
    build_linear_profile,
    build_log,
    build_vehicle_track,
)
from sf3d_jax.cli.main import app
from sf3d_jax.control import registry
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import EpisodeRunner
from sf3d_jax.tasks.scenarios.task import ScenarioTask
from sf3d_jax.workflows.sweep import sweep_runner

HOST_STATE = {"braking": 1.0}


class BatchCoupledIDM(sf3d.IDM):
    """IDM whose acceleration depends on the batch's mean speed if `mixing` is nonzero."""

    mixing: float = 0.0

    def act(self, observation, memory, key):
        command, memory = super().act(observation, memory, key)
        coupling = self.mixing * observation.ego.speed.mean()
        return command.replace(acceleration=command.acceleration + coupling), memory


class CallbackController(sf3d.IDM):
    def act(self, observation, memory, key):
        prototype = jnp.float32(0)
        braking = jax.pure_callback(
            lambda _: np.float32(HOST_STATE["braking"]), prototype, prototype
        )
        return sf3d.Command(0 * observation.ego.speed - braking, 0.0), memory


@pytest.fixture(scope="module")
def runner(disable_xla_optimizations):
    backend = replace(Backend.detect(), tile_size=16).limit_devices(32)
    return EpisodeRunner(
        BatchExecutor(backend), ScenarioTask(), is_finished=sweep_runner._is_finished
    )


@pytest.fixture(autouse=True)
def share_runner(runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep_runner, "BatchExecutor", lambda _: runner.executor)
    monkeypatch.setattr(sweep_runner, "EpisodeRunner", lambda *_, **__: runner)
    monkeypatch.setitem(registry.CONTROLLERS.builtins, "idm", BatchCoupledIDM)


def rerun_scenario(id):
    """Assert that scenario `id` reproduces its stored result, and return that result."""
    report = json.loads(CliRunner().invoke(app, ["library", "rerun", str(id), "--json"]).stdout)
    assert report["reproduced"] and not report["changed"]
    return report["stored"]


def test_generated_scenario_is_reproducible_from_its_id(tmp_path):
    (tmp_path / "van.yaml").write_text("vehicle: {preset: van}")
    command = "generate following --count 40 --duration 2 --vehicle van.yaml --json --set noise=0.5"
    command += " --set speed_difference=-20 --set weather=fog,snow"
    summary = json.loads(CliRunner().invoke(app, command.split()).stdout)
    assert summary["verdicts"]["fail"] > 0
    (tmp_path / "van.yaml").unlink()
    with sf3d.Library() as library:
        [max_risk] = library.query("SELECT max(risk) FROM results").column(0).to_pylist()
    assert rerun_scenario(summary["riskiest"][0])["risk"] == max_risk


def test_search_finds_road_caused_collisions_at_low_friction():
    stationary_leader = {"speed": 10, "speed_difference": -10, "gap": 25, "braking": 0, "grade": 0}
    parameters = stationary_leader | {
        "water": 0,
        "friction": {"mean": 0.8, "sd": 0.15, "low": 0.05},
    }
    result = sf3d.find_failures(
        "following",
        parameters=parameters,
        duration=4,
        budget=96,
        keep=5,
        library="scenarios.duckdb",
    )
    assert len(result.ids) == 5
    for row in result.failures.to_pylist():
        assert (row["failure"], row["road_caused"]) == ("collision", True)
        assert row["risk"] == row["impact_speed"] == result.runs["risk"][row["run"]].as_py()
        assert 10**2 / (2 * 9.81 * row["parameters"]["friction"]) > 0.5 * 25
    assert rerun_scenario(result.ids[-1])["risk"] == row["risk"]


def test_mined_event_is_stored_as_a_scenario_with_matching_parameters():
    leader = build_vehicle_track(
        "other", 20 + VEHICLE_LENGTH, build_linear_profile((1.5, 20), (4.5, 2))
    )
    scene = build_log(
        build_vehicle_track("ego", 0, build_linear_profile((2.3, 20), (5.3, 2))), leader
    )
    events = sf3d.mine(scene, library="scenarios.duckdb").events.to_pylist()
    events = {event["kind"]: event for event in events if event["actor"] == "ego"}
    [id] = {event["scenario"] for event in events.values()}
    assert events.keys() == {"ttc", "headway", "braking"}
    assert events["ttc"]["path_error"] < 0.3
    assert events["braking"]["rebuilt_value"] == pytest.approx(6, abs=1)
    with sf3d.Library() as library:
        stored_scenario = library.describe(id)
    assert (stored_scenario["source"], stored_scenario["template"]) == ("mined", "following")
    assert "of ego with other" in stored_scenario["note"] and "planted" in stored_scenario["note"]
    assert stored_scenario["parameters"]["braking"] == pytest.approx(6, abs=0.3)
    assert rerun_scenario(id)["verdict"] == events["ttc"]["verdict"]


def test_controller_is_rejected_only_if_it_depends_on_other_worlds(tmp_path, monkeypatch):
    def generate_scenarios(mixing):
        controllers = {"mine": BatchCoupledIDM(mixing=mixing)}
        return sf3d.generate("following", count=2, duration=1, controller=controllers)

    monkeypatch.setitem(registry.CONTROLLERS.builtins, "idm", sf3d.IDM)
    with pytest.raises(sf3d.InputError, match=r"controller 'mine': .* depends on the other worlds"):
        generate_scenarios(0.01)
    assert not list(tmp_path.iterdir())
    assert generate_scenarios(0.0).ids == [1, 2]


@pytest.mark.slow
def test_callback_change_invalidates_results_and_a_note_updates_reused_scenarios():
    def generate_scenarios(**options):
        return sf3d.generate(
            "following", count=2, duration=1, controller={"mine": CallbackController()}, **options
        )

    assert [generate_scenarios().reused, generate_scenarios(note="again").reused] == [0, 2]
    with mock.patch.dict(HOST_STATE, braking=2.0):
        assert generate_scenarios().reused == 0
    with sf3d.Library() as library:
        assert library.describe(1)["note"] == "again"
