"""End-to-end search tests on a stub simulator whose failure region has a closed form."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import sf3d_jax as sf3d
from sf3d_jax.cli.main import app
from sf3d_jax.cluster.worker_pool import WorkerPool
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.scenarios.metrics import ScenarioMetrics
from sf3d_jax.tasks.scenarios.registry import TEMPLATES
from sf3d_jax.workflows.library import Library
from sf3d_jax.workflows.search import run
from sf3d_jax.workflows.search.boundary import REGION_COLORS
from sf3d_jax.workflows.search.run import find_failures
from sf3d_jax.workflows.search.simulation_objective import SimulationObjective
from sf3d_jax.workflows.sweep.config import load_sweep_config
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

# The stub fails where visible * friction < 30. The reference road has a friction of 1.
BASE_PARAMETERS = {"speed": 10, "offset": 0, "grade": 0, "water": 0, "kind": "car"}
BASE_PARAMETERS |= {"visible": [20, 100], "friction": [0.5, 1]}
FAILURE_PROBABILITY = (30 * np.log(2) - 10) / 40


class StubSweep(Sweep):
    def __init__(self, constraints=(), **parameters):
        config = {"template": "obstacle", "constraints": constraints}
        self.config = load_sweep_config(config, parameters=BASE_PARAMETERS | parameters)
        self.family = TEMPLATES["obstacle"]
        self.controller_digest = ""
        self.evaluation_count = 0
        self.base_family = self.family
        self.workers = WorkerPool()
        self.space = self.family.space.with_overrides(self.config.parameters, constraints)

    def run(self, values, seeds=0):
        risk = 30 - values["visible"] * values["friction"]
        self.evaluation_count += len(risk)
        failure = np.where(risk > 0, int(Failure.COLLISION), int(Failure.NONE))
        return ScenarioMetrics(failure, 0 * failure, risk <= 0, risk, *[np.ones_like(risk)] * 6)

    def slopes(self, values, seeds=0):
        self.evaluation_count += 1
        return None, {"visible": -values["friction"], "friction": -values["visible"]}


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    def build_stub_sweep(template, overrides, constraints, controller):
        return StubSweep(tuple(constraints), **overrides["parameters"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "build_sweep", build_stub_sweep)
    return lambda *arguments: CliRunner().invoke(app, ["search", "obstacle", *arguments])


def test_unit_cube_gradients_match_finite_differences():
    distributions = {"visible": {"mean": 50, "sd": 0.3, "log": True}, "kind": ["car", "cone"]}
    objective = SimulationObjective(StubSweep(**distributions), 0).to_search_objective()
    point = np.array([[0.3, 0.8, 0.4]])
    run_indices = np.arange(3)
    differences = (
        objective.risk_fn(point + 1e-7 * np.eye(3), run_indices)[0]
        - objective.risk_fn(point, run_indices[:1])[0]
    )
    np.testing.assert_allclose(
        objective.gradient_fn(point, run_indices[:1])[0], differences / 1e-7, rtol=1e-4
    )


def test_constrained_estimate_reports_the_road_caused_fraction():
    findings = find_failures(StubSweep(("visible < 60",)), estimate=True, budget=5000)
    assert findings.probability.low < 2 * FAILURE_PROBABILITY < findings.probability.high
    assert findings.road_caused_fraction == pytest.approx(1 - 0.125 / FAILURE_PROBABILITY, abs=0.05)
    runs = findings.runs.to_pydict()
    assert np.dot(runs["weight"], runs["failed"]) == pytest.approx(findings.probability.value)
    assert len(set(runs["seed"])) == 5000


def test_boundary_regions_match_the_closed_form():
    boundary = find_failures(StubSweep(("visible < 90",)), method="random", budget=50).boundary
    assert boundary.axis_names == ("friction", "visible")
    friction, visible = np.meshgrid(*boundary.axis_values)
    names = np.array(list(REGION_COLORS))[boundary.region_indices]
    is_road_caused = (visible * friction < 30) & (visible >= 30)
    np.testing.assert_array_equal(names == "road-caused failure", is_road_caused)
    np.testing.assert_array_equal(names == "also fails on the reference road", visible < 30)
    np.testing.assert_array_equal(names == "violates a constraint", visible >= 90)


def test_selected_failures_are_diverse_and_start_with_max_typicality_and_max_risk():
    findings = find_failures(StubSweep(), method="genetic", budget=1000, keep=10)
    failed_runs = findings.runs.filter(findings.runs["failed"]).to_pydict()
    selected_failures = findings.failures.to_pylist()
    assert selected_failures[0]["typicality"] == max(failed_runs["typicality"])
    assert selected_failures[1]["risk"] == max(failed_runs["risk"])
    assert len({row["run"] for row in selected_failures}) == 10
    assert np.std([row["risk"] for row in selected_failures]) > np.std(failed_runs["risk"])


def test_resumed_search_repeats_no_run_and_matches_uninterrupted_search(tmp_path):
    def raise_interrupt(spent_budget, budget, failure_count):
        if spent_budget > 400:
            raise KeyboardInterrupt

    uninterrupted_sweep = StubSweep()
    interrupted_sweep = StubSweep()
    settings = {"method": "gradient", "budget": 900}
    with pytest.raises(KeyboardInterrupt):
        find_failures(interrupted_sweep, out=tmp_path, progress=raise_interrupt, **settings)
    assert interrupted_sweep.evaluation_count
    resumed_findings = find_failures(interrupted_sweep, out=tmp_path, **settings)
    assert resumed_findings.runs.equals(find_failures(uninterrupted_sweep, **settings).runs)
    assert interrupted_sweep.evaluation_count == uninterrupted_sweep.evaluation_count
    with pytest.raises(sf3d.InputError, match="budget was 900, now 10"):
        find_failures(interrupted_sweep, out=tmp_path, method="gradient", budget=10)


def test_command_stores_adversarial_failures_with_road_attribution(run_command):
    arguments = "--budget", "96", "--keep", "7", "--set", "kind=car,cone", "--tag", "it's"
    summary = json.loads(run_command(*arguments, "--boundary", "Kind", "--json").stdout)
    assert summary["picture"].endswith("boundary-kind-friction.png")
    assert len(pq.read_table(f"{summary['folder']}/runs.parquet")) == 96
    with Library() as library:
        assert library.count(source="adversarial", tags=["it's"], verdict="fail") == 7
        for row in map(library.describe, summary["ids"]):
            assert row["results"][0]["road_caused"] == (row["parameters"]["visible"] >= 30)


def test_command_warns_when_no_failure_occurs(run_command):
    result = run_command(
        "--estimate", "--method", "random", "--budget", "300", "--set", "visible=70"
    )
    assert "under 0.012" in result.stdout
    assert "unreliable estimate: no failure was observed" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method genetik", "did you mean 'genetic'"),
        ("--budget 2000000", "budget: should be less than"),
        ("--estimate --budget 100", "at least 5,000"),
        ("--estimate --method bayesian", "is not an estimator"),
        ("--estimate --rarest 0.01", "cannot be combined with estimate"),
        ("--boundary speed,friction", "speed is fixed"),
        ("--boundary fricton", "did you mean 'friction'"),
        ("--set visible=50 --set friction=1", "1 to 64 free parameters"),
    ],
)
def test_invalid_input_is_rejected_before_writing_output(run_command, tmp_path, arguments, message):
    result = run_command(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
