"""Tests of external tasks, templates as tasks, and the task registry."""

import json
import sys
from collections import ChainMap

import numpy as np
import pytest
from typer.testing import CliRunner

import sf3d_jax as sf3d
from sf3d_jax.cli.main import app
from sf3d_jax.core.arrays import seeds_to_keys
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.registry import create_task, load_tasks
from sf3d_jax.workflows.evaluate.digests import digest_definition

MODULE_SOURCE = """
import numpy as np

import sf3d_jax as sf3d
from sf3d_jax.core.arrays import seeds_to_keys


class Launch(sf3d.TaskDefinition):
    task = sf3d.GoalTask()
    duration = 5.0
    routes = sf3d.Layout().routes
    goal = 10.0

    def build_scene(self, seeds):
        start = (seeds % 3).astype(float)[None]
        actors = sf3d.Actors.on_routes(self.routes, 0, start, 0.0, 1.5)
        actors = actors.replace(goal=start + self.goal)
        vehicle = self.vehicle.broadcast_to_batch(seeds)
        return sf3d.Scene(self.routes, actors, vehicle, seeds_to_keys(seeds))

    def build_columns(self, seeds, final_state):
        return {"start": seeds % 3}
"""


def test_external_task_is_evaluated_replayed_and_checked_by_digest(tmp_path, monkeypatch):
    (tmp_path / "launch_task.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    name = "launch_task:Launch"
    directory = tmp_path / "run"
    settings = {"conditions": "mu0.02", "worlds": 3, "seed": 0, "out": directory}
    results = sf3d.evaluate(task=name, **settings)
    # At mu 0.02 no vehicle covers more than 0.5 * 0.2 m/s² * (5 s)² = 2.5 m.
    assert (results.cell("reference").passage, results.cell("mu0.02").passage) == (1, 0)
    assert results.vehicles["start"].to_pylist() == [0, 1, 2] * 2
    assert name in (directory / "report.html").read_text()

    definition = sys.modules.pop("launch_task").Launch()
    sf3d.compare(sf3d.load_results(directory))
    with pytest.raises(sf3d.InputError, match="--task"):
        sf3d.replay(directory, 1, "mu0.02")
    assert "launch_task" not in sys.modules
    assert sf3d.replay(directory, 1, "mu0.02", task=definition).is_file()

    assert sf3d.evaluate(task=definition, **settings).reused
    definition.goal = 11.0
    with pytest.raises(sf3d.InputError, match="task_digest"):
        sf3d.evaluate(task=definition, **settings)


def test_template_parameters_depend_only_on_the_seed():
    definition = create_task(load_config(task="cut-in", conditions="mu0.5"))
    first_scene, second_scene = (definition.build_scene(np.array(seeds)) for seeds in ([7], [8]))
    parameters = definition.sample_parameters(np.array([8, 7]))
    for name, values in definition.sample_parameters(np.array([7])).items():
        assert values[0] == parameters[name][1]
    assert first_scene.actors.speed[0] != second_scene.actors.speed[0]
    assert first_scene.actors.driver[:, 0].tolist() == [0] + [1] * (
        definition.config.vehicle_count - 1
    )


def test_all_runs_the_listed_benchmark_tasks(tmp_path):
    listed_tasks = json.loads(CliRunner().invoke(app, ["tasks", "--json"]).stdout)
    assert [task["name"] for task in listed_tasks] == list(load_tasks())
    assert {"name": "cut-in", "benchmark": False} in listed_tasks
    results = sf3d.evaluate(task="all", conditions="mu0.5", worlds=2, duration=0.1, out=tmp_path)
    assert list(results) == [task["name"] for task in listed_tasks if task["benchmark"]]
    assert "task" not in sf3d.load_results(tmp_path / "lane-closure").manifest["config"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "cutin"}, "did you mean 'cut-in'"),
        ({"task": "math:pi"}, "expected an sf3d_jax.TaskDefinition"),
        ({"task": "cut-in", "scene": "town.xodr"}, "omit task or scene"),
        ({"task": "lane-closure", "scene": "town.xodr"}, "omit task or scene"),
        ({"task": "all", "scene": "town.xodr"}, "omit task or scene"),
        ({"task": "cut-in", "road": {"finish": 300}}, "applies only to the lane closure"),
    ],
)
def test_invalid_task_settings_are_rejected(settings, message):
    with pytest.raises(sf3d.InputError, match=message):
        sf3d.evaluate(**settings)


class SingleVehicle(sf3d.TaskDefinition):
    task = sf3d.GoalTask()
    duration = 0.1
    routes = sf3d.Layout().routes

    def build_scene(self, seeds):
        start = np.zeros((1, len(seeds)))
        actors = sf3d.Actors.on_routes(self.routes, 0, start, 0.0, 1.5).replace(goal=start + 10)
        vehicle = self.vehicle.broadcast_to_batch(seeds)
        return sf3d.Scene(self.routes, actors, vehicle, seeds_to_keys(seeds))


def prepare_task(task, **settings):
    return create_task(load_config({"task": "custom", "conditions": "mu0.5"} | settings), task=task)


def test_registered_task_takes_precedence_over_a_template(monkeypatch):
    monkeypatch.setattr(sf3d.TASKS, "_entries", ChainMap({}, sf3d.TASKS.builtins))
    sf3d.TASKS.register("cut-in", SingleVehicle)
    assert isinstance(load_tasks()["cut-in"], SingleVehicle)
    assert isinstance(prepare_task("cut-in"), SingleVehicle)


class FixedVehicle(SingleVehicle):
    def build_scene(self, seeds):
        return super().build_scene(seeds).replace(vehicle=sf3d.VEHICLES["van"])


class UninstantiatedRules(SingleVehicle):
    task = sf3d.GoalTask


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (SingleVehicle, {"vehicle": {"mass": -5}}, "mass must lie between"),
        (FixedVehicle, {"vehicle": "truck"}, "vehicle: has no effect"),
        (SingleVehicle, {"protocol": "paper"}, "protocol: has no effect"),
        (SingleVehicle, {"traffic": {"headways": [3]}}, "traffic.headways: has no effect"),
        (UninstantiatedRules, {}, "`task` must be an instance"),
    ],
)
def test_invalid_or_ignored_inputs_of_a_custom_task_are_rejected(task, settings, message):
    with pytest.raises(sf3d.InputError, match=message):
        prepare_task(task, **settings)


@pytest.mark.parametrize("task", [SingleVehicle, "following"])
def test_task_that_reads_the_vehicle_accepts_it(task):
    scene = prepare_task(task, vehicle="truck").build_scene(np.arange(1))
    assert np.ravel(scene.vehicle.mass)[0] == sf3d.VEHICLES["truck"].mass


class FrictionOnly(SingleVehicle):
    def build_condition(self, condition_config):
        return sf3d.Condition.plane(condition_config.mu)


class VaryingOffsets(SingleVehicle):
    def build_condition(self, condition_config):
        offsets = sf3d.Grid.from_constant(condition_config.mu)
        return sf3d.Condition.plane().replace(height_offsets=offsets)


def test_ignored_condition_keys_are_reported():
    conditions = "grade-4_mu0.5,water3,rain40,roughC"
    assert not prepare_task(SingleVehicle, conditions=conditions).notes
    assert prepare_task(FrictionOnly, conditions="grade-4_mu0.5").notes == [
        "Condition grade-4_mu0.5: `grade` has no effect on this task."
    ]


def test_height_offsets_that_differ_between_conditions_are_rejected():
    with pytest.raises(sf3d.InputError, match="`height_offsets` must be the same"):
        prepare_task(VaryingOffsets)


@pytest.mark.parametrize("name", ["passed", "scene"])
def test_reserved_column_names_are_rejected(name):
    definition = SingleVehicle()
    definition.build_columns = lambda seeds, final_state: {name: seeds}
    with pytest.raises(sf3d.InputError, match=f"'{name}' is reserved"):
        sf3d.evaluate(task=definition, conditions="mu0.5", worlds=1)


class ThresholdColumn(SingleVehicle):
    def build_columns(self, seeds, final_state):
        return {"is_late": seeds > 100_001}


class EditedThresholdColumn(SingleVehicle):
    def build_columns(self, seeds, final_state):
        return {"is_late": seeds > 100_002}


def test_digest_covers_the_source_of_build_columns():
    tasks = ThresholdColumn, EditedThresholdColumn
    assert len({digest_definition(prepare_task(task, worlds=1)) for task in tasks}) == 2
