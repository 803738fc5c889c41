"""Tests of `generate`, `rerun`, `edit` and `regress` with a closed-form mock simulator."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import duckdb
import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from sf3d_jax.cli.main import app
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.errors import InputError
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.scenarios.metrics import ScenarioMetrics
from sf3d_jax.tasks.scenarios.registry import TEMPLATES, resolve_family
from sf3d_jax.workflows.generate import run
from sf3d_jax.workflows.generate.catalog import list_templates
from sf3d_jax.workflows.generate.run import generate
from sf3d_jax.workflows.library import Library, sweep_factory
from sf3d_jax.workflows.regression import edit, regress, rerun
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

GRID = {
    "method": "grid",
    "parameters": {
        "speed": 20,
        "gap": {"values": [15, 25, 35, 45]},
        "braking": 0,
        "friction": {"values": [0.5, 1]},
        "grade": 0,
        "water": 0,
    },
}
USER_MODULE_SOURCE = """
from dataclasses import replace
from sf3d_jax.tasks.scenarios.registry import TEMPLATES

template = replace(TEMPLATES["following"], name="custom")
"""


class BrakingSweep(Sweep):
    """A mock sweep in which the ego collides if v² / (2 mu a) exceeds the gap."""

    run_count = 0

    def __init__(self, config, controller=None, family=None):
        self.config = config
        self.family = family or resolve_family(config.template)
        self.base_family = self.family
        self.space = self.family.space.with_overrides(config.parameters, config.constraints)
        self.controller_digest = config.controller
        self.build_scene = jax.jit(lambda *_: 0)
        self.executor = BatchExecutor(replace(Backend.detect().limit_devices(1), tile_size=4))
        self.workers = WorkerPool(capacity=4)

    def run(self, values, seeds=0):
        BrakingSweep.run_count += len(seeds) // 2
        deceleration = {"pdm": 7.0}.get(self.config.controller, 10.0)
        risk = values["speed"] ** 2 / (2 * values["friction"] * deceleration) - values["gap"]
        failure = np.where(risk > 0, int(Failure.COLLISION), int(Failure.NONE))
        return ScenarioMetrics(failure, failure, risk <= 0, risk, *[-risk] * 6)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def braking_sweep(monkeypatch):
    monkeypatch.setattr(sweep_factory, "Sweep", BrakingSweep)
    monkeypatch.setattr(BrakingSweep, "run_count", 0)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, arguments)


def query_rows(sql):
    with Library() as library:
        return [tuple(row.values()) for row in library.query(sql).to_pylist()]


def save_suite(name, **filters):
    with Library(write=True) as library:
        library.save_suite(name, **filters)


@pytest.mark.usefixtures("braking_sweep")
class TestWithClosedFormBraking:
    def test_summary_counts_total_and_road_caused_failures(self):
        # The stopping distance is 20 m on the reference road and 40 m at half the friction.
        result = generate("following", **GRID)
        assert result.verdicts == {"pass": 4, "borderline": 0, "fail": 4}
        assert (result.failures, result.road_caused, result.levels["L5"]) == (
            {"collision": 4},
            2,
            4,
        )
        assert query_rows("SELECT gap FROM results WHERE road_caused ORDER BY 1") == [(25,), (35,)]

    def test_an_interrupted_run_resumes_to_the_same_rows(self, monkeypatch):
        def raise_interrupt(completed_count, total_count):
            if completed_count > 8:
                raise KeyboardInterrupt

        monkeypatch.setattr(run, "COMMIT_INTERVAL", 0)
        with pytest.raises(KeyboardInterrupt):
            generate("cut-in", count=14, progress=raise_interrupt)
        BrakingSweep.run_count = 0
        resumed_result = generate("cut-in", count=14, tags="late")
        assert (resumed_result.reused, BrakingSweep.run_count) == (8, 6 + 1)  # 1 warm-up run
        sql = "SELECT id, fingerprint, risk, tags FROM results ORDER BY id"
        stored_rows = query_rows(sql)
        Path("scenarios.duckdb").unlink()
        assert generate("cut-in", count=14, tags="late").verdicts == resumed_result.verdicts
        assert query_rows(sql) == stored_rows

    def test_a_regression_run_exits_with_status_1_only_on_a_new_failure(self):
        generate("following", **GRID)
        generate("cut-in", count=2, parameters={"gap": 900})
        save_suite("all")
        assert invoke_cli("regress", "all").exit_code == 0
        regression_result = invoke_cli(
            "regress", "all", "--controller", "pdm", "--save", "worse", "--json"
        )
        assert regression_result.exit_code == 1
        # At 7 m/s², the stopping distances are 29 m and 57 m.
        failing_rows = query_rows(
            "SELECT id FROM scenarios WHERE (gap, friction) IN ((25, 1), (45, 0.5))"
        )
        assert json.loads(regression_result.stdout)["newly_failing"] == sorted(
            id for (id,) in failing_rows
        )
        assert query_rows("SELECT count(*) FROM results WHERE controller = 'pdm'") == [(10,)]
        original_bytes = Path("scenarios.duckdb").read_bytes()
        recovery_result = invoke_cli("regress", "worse", "--controller", "idm", "--no-store")
        assert recovery_result.exit_code == 0
        assert "0 newly failing, 2 fixed, 4 still failing" in recovery_result.stdout
        assert Path("scenarios.duckdb").read_bytes() == original_bytes

    def test_edit_creates_a_version_and_suites_keep_the_previous_version(self):
        last_id = generate("following", **GRID).ids[-1]
        save_suite("before")
        edited_scenario = edit(last_id, {"Friction": "0.1"})
        assert (edited_scenario["version"], edited_scenario["results"][0]["verdict"]) == (2, "fail")
        assert edit(last_id, {"friction": 0.1})["version"] == 2
        assert rerun(last_id, version=1).result["verdict"] == "pass"
        assert regress("before").difference.newly_failing == []
        assert query_rows(f"SELECT verdict FROM results WHERE id = {last_id}") == [("fail",)]
        with pytest.raises(InputError, match=f"a duplicate of scenario {last_id - 1}"):
            edit(last_id, {"friction": 0.5})

    def test_a_result_that_is_not_reproduced_exits_with_status_1(self):
        generate("following", count=1)
        with duckdb.connect("scenarios.duckdb") as connection:
            connection.execute("UPDATE stored_results SET risk = risk + 1e-9")
            connection.execute("UPDATE stored_results SET simulator = 'old ' || simulator")
        result = invoke_cli("library", "rerun", "1")
        assert result.exit_code == 1
        assert "Changed inputs: sf3d-jax." in result.stdout
        assert generate("following", count=1).reused == 0

    def test_mutations_stay_in_the_parent_parameter_space(self):
        generate("following", count=1, parameters={"gap": [30, 31]}, constraints="speed < 30")
        edit(1, {"headway": 2.5})
        generate(mutate=1, count=20, parameters={"friction": 0.3}, constraints="gap > 30.2")
        summary = "count(*), min(gap) > 30.2 AND max(gap) < 31, max(headway), max(friction)"
        assert query_rows(f"SELECT {summary} FROM scenarios WHERE parent = 1") == [
            (20, True, 2.5, 0.3)
        ]

    def test_stored_code_is_imported_only_when_passed_explicitly(self, working_directory):
        (working_directory / "user_scenes.py").write_text(USER_MODULE_SOURCE)
        generate("user_scenes:template", count=2, controller="user_scenes:driver")
        save_suite("user")
        del sys.modules["user_scenes"]
        template, controller = "--template=user_scenes:template", "--controller=user_scenes:driver"
        for command in ("library rerun 1", "library edit 1 --seed 5", "regress user"):
            assert "pass --template to run" in invoke_cli(*command.split(), controller).stderr
            assert "pass --controller to run" in invoke_cli(*command.split(), template).stderr
        assert "pass --template to run" in invoke_cli("generate", "--mutate", "1").stderr
        assert "user_scenes" not in sys.modules
        assert invoke_cli("library", "rerun", "1", template, controller).exit_code == 0
        assert invoke_cli("regress", "user", template, controller).exit_code == 0

    def test_an_altered_built_in_template_is_treated_as_user_code(self):
        altered_template = replace(TEMPLATES["following"], duration=10.0, tags=("altered",))
        original_result = generate("following", count=1)
        result = generate(altered_template, count=1)
        assert original_result.ids != result.ids
        with pytest.raises(InputError, match="pass --template to run"):
            rerun(result.ids[0])
        assert not rerun(result.ids[0], template=altered_template).differences

    def test_rerun_rejects_a_changed_template_version(self, monkeypatch):
        generate("following", count=2)
        save_suite("old")
        monkeypatch.setitem(
            TEMPLATES.builtins, "following", replace(TEMPLATES["following"], version="9")
        )
        with pytest.raises(InputError, match="current version is 9"):
            rerun(1)
        assert regress("old").difference.changed == [1, 2]
        assert edit(1)["template_version"] == "9"

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("", "pass a template name"),
            ("cut-in --method grid --count 5", "count: requires method sobol"),
            ("cut-in --count 1e9", "count: should be less"),
            ("cut-in --set gap=1,5", "expected a number (1.5)"),
            ("cut-in --set gapp=1", "did you mean 'gap'"),
            ("cut-in --constraint gap>99", "only 0 of"),
            ("--mutate 1", "no such library"),
        ],
    )
    def test_invalid_input_is_rejected_before_a_library_is_created(
        self, arguments, message, working_directory
    ):
        result = invoke_cli("generate", *arguments.split())
        assert (result.exit_code, list(working_directory.iterdir())) == (2, [])
        assert message in result.stderr


def test_list_includes_templates_and_example_files_load():
    assert all(
        name in invoke_cli("generate", "--list").stdout for name in ("corner-case", "friction")
    )
    files = list((Path(__file__).parents[3] / "configs/scenarios").glob("*.yaml"))
    assert files
    assert all(list_templates(file)[0]["constraints"] for file in files)


def test_list_shows_template_extensions_and_flag_overrides(working_directory):
    (working_directory / "custom.yaml").write_text(
        "template: cut-in\nadd: escape\nparameters: {escape_at: 2}"
    )
    result = invoke_cli(
        "generate", "custom.yaml", "--list", "--set", "gap=7..9", "--constraint", "gap > 8"
    )
    assert all(text in result.stdout for text in ("escape_at", "7..9", "where gap > 8"))
