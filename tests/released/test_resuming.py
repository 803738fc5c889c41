"""Commands resume, replay and rerun released files, and agree with the values stored in them."""

import json
from pathlib import Path

import jax
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from flax.traverse_util import flatten_dict
from typer.testing import CliRunner

import sf3d_jax as sf3d
from sf3d_jax.cli.main import app
from sf3d_jax.execution import provenance

pytestmark = pytest.mark.slow


def run_command(command):
    result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_metrics(path):
    return pyarrow.csv.read_csv(path).to_pylist()


def update_manifest(directory, section, values):
    manifest = read_json(f"{directory}/manifest.json")
    manifest[section] |= values
    Path(directory, "manifest.json").write_text(json.dumps(manifest))


def assign_to_current_simulator(start_run, directory):
    """Check that `start_run` rejects `directory`, then copy a new run's identity into it."""

    def interrupt_run(*progress):
        raise KeyboardInterrupt

    with pytest.raises(sf3d.InputError, match="simulator"):
        start_run(out=directory)
    with pytest.raises(KeyboardInterrupt):
        start_run(out="new", progress=interrupt_run)
    update_manifest(directory, "run", read_json("new/manifest.json")["run"])


@pytest.mark.parametrize(
    ("recipe", "directory", "decision_budget"),
    [
        ("unfinished.yaml", "unfinished-training", 600_000),
        ("unfinished-goal.yaml", "unfinished-goal", 1000),
        ("unfinished-town.yaml", "unfinished-town", 500),
    ],
)
def test_an_unfinished_training_resumes_with_the_same_command(recipe, directory, decision_budget):
    stored_rows = read_metrics(f"{directory}/metrics.csv")
    summary = run_command(f"train {recipe} --out {directory}")
    rows = read_metrics(f"{directory}/metrics.csv")
    assert rows[: len(stored_rows)] == stored_rows
    assert [row["update"] for row in rows] == list(range(1, len(rows) + 1))
    assert rows[-2]["decisions"] < decision_budget <= rows[-1]["decisions"] == summary["decisions"]
    assert read_json(f"{directory}/manifest.json")["complete"]
    # The next update depends on the restored weights, optimizer state, worlds and random keys.
    # The release computed it on a CPU; an accelerator may sample different actions.
    if jax.default_backend() == "cpu":
        [expected] = read_metrics(f"next-update/{directory}.csv")
        next_row = {column: rows[len(stored_rows)][column] for column in expected}
        assert next_row == pytest.approx(expected, rel=0.02, abs=1e-5)


def test_a_goal_training_resumes_if_another_processor_rounded_its_procedural_maps():
    update_manifest("unfinished-goal", "run", {"scenes_digest": "0" * 16})
    stored_rows = read_metrics("unfinished-goal/metrics.csv")
    training = sf3d.train("unfinished-goal.yaml", out="unfinished-goal")
    assert training.metrics[:1] == stored_rows and training.decisions >= 1000


def test_a_goal_training_is_rejected_if_its_map_files_produce_different_scenes():
    maps = read_json("unfinished-goal/manifest.json")["config"]["maps"] | {"files": "scene.npz"}
    update_manifest("unfinished-goal", "config", {"maps": maps})
    with pytest.raises(sf3d.InputError, match=r"\(scenes_digest was \w+, now \w+\)"):
        sf3d.train("unfinished-goal.yaml", out="unfinished-goal", maps=maps)


def test_a_finished_training_is_reused():
    stored_rows = read_metrics("training/metrics.csv")
    training = sf3d.train("recipe.yaml", out="training")
    assert training.reused and training.metrics == stored_rows
    assert training.decisions == stored_rows[-1]["decisions"]


def test_a_stored_world_replays():
    # `replay` raises InputError if a vehicle ends over 0.1 m or 0.1 s from its stored row.
    # This world has no collision, which would amplify another processor's rounding.
    page = sf3d.replay("results", 100_003, "mu0.05").read_text("utf-8")
    assert "100003" in page and "mu0.05" in page


@pytest.mark.parametrize("scenario_id", [1, 17])
def test_a_stored_scenario_reruns_to_its_result_and_keeps_its_id(scenario_id):
    rerun_result = sf3d.rerun(scenario_id, library="library.duckdb")
    expected = {
        name: value for name, value in rerun_result.stored.items() if name in rerun_result.result
    }
    assert len(expected) >= 19 and "sf3d-jax" in rerun_result.changed
    for name, value in expected.items():
        is_float = isinstance(value, float)
        assert rerun_result.result[name] == (
            pytest.approx(value, 0.01, 1e-3) if is_float else value
        ), name
    with sf3d.Library("library.duckdb", write=True) as library:
        stored_scenario = library.scenario(scenario_id)
        table = stored_scenario.sweep.pair(stored_scenario.values, stored_scenario.seeds)
        assert library.add(stored_scenario.sweep, table) == [scenario_id]


def test_a_stored_suite_keeps_its_verdicts():
    difference = sf3d.regress("baseline", save="current", library="library.duckdb").difference
    assert not difference.newly_failing and not difference.changed
    with sf3d.Library("library.duckdb") as library:
        sql = "SELECT id, verdict, failure FROM suites WHERE suite = $name ORDER BY id"
        baseline_rows, current_rows = (
            library.query(sql, name=name) for name in ("baseline", "current")
        )
    assert len(baseline_rows) == 16 and current_rows.equals(baseline_rows)


def test_an_export_runs_to_the_result_of_its_library_scenario():
    rows = sf3d.evaluate(scene="export.xosc", conditions=["reference"]).vehicles.to_pylist()
    with sf3d.Library("library.duckdb") as library:
        [expected] = library.describe(1)["results"]
    [ego] = [row for row in rows if row["tested"]]
    assert ego["passed"] and expected["verdict"] == "pass"
    assert ego["mean_speed"] == pytest.approx(expected["mean_speed"], rel=0.01)


def test_a_search_is_rejected_by_another_simulator_and_its_evaluation_cache_still_loads():
    def start_run(**options):
        return sf3d.find_failures("following", method="random", budget=64, keep=3, **options)

    stored_runs = pq.read_table("search/runs.parquet")
    assign_to_current_simulator(start_run, "search")
    findings = start_run(out="search")
    assert findings.runs["risk"].equals(stored_runs["risk"])
    assert findings.failures["run"].to_pylist()[:2] == [52, 57]
    assert len(list(Path("search/parts").iterdir())) == 1  # a cache miss would add a file


def test_an_adversary_is_rejected_by_another_simulator_and_its_checkpoint_still_loads():
    def start_run(**options):
        parameters = {"friction": "0.2", "gap": ["10", "15"]}  # as `--set` parses them
        settings = {"budget": 100, "starts": 4, "keep": 1}
        return sf3d.find_avoidable("following", parameters=parameters, **settings, **options)

    stored_scenarios = pq.read_table("adversary/scenarios.parquet")
    with np.load("adversary/adversary.npz") as checkpoint:
        stored_arrays = dict(checkpoint)
    assign_to_current_simulator(start_run, "adversary")
    crashes = start_run(out="adversary")
    assert len(crashes.adversary.policies) == 8
    for level, policy in enumerate(crashes.adversary.policies):
        for (layer, name), weights in flatten_dict(policy.weights).items():
            key = f".levels[{level}].weights['actor']['{layer}']['{name}']"
            np.testing.assert_array_equal(weights, stored_arrays[key])
    for column in ("start", "parameters", "failure"):
        assert crashes.scenarios[column].to_pylist() == stored_scenarios[column].to_pylist()


def test_a_fit_is_rejected_by_another_simulator_and_its_summary_still_loads():
    options = {"fit": "drag,rolling_resistance,steering_lock", "out": "fit"}
    with pytest.raises(sf3d.InputError, match="source_digest"):
        sf3d.identify("coast-down.csv", **options)
    update_manifest("fit", "run", provenance.get_numerical_environment())
    fit_result = sf3d.identify("coast-down.csv", **options)
    assert fit_result.reused and fit_result.undetermined == ["steering_lock"]
    assert (
        flatten_dict(fit_result.to_summary()).items()
        >= flatten_dict(read_json("fit/fit.json")).items()
    )


PEAK_INDEPENDENT_COLUMNS = (
    *("scene", "kind", "value", "start", "end", "actor", "y", "acceleration", "friction", "other"),
    *("other_kind", "after_contact", "cluster", "outlier", "unfit", "template", "verdict"),
)


def test_mining_accepts_its_directory_and_finds_the_stored_events():
    stored_events = pq.read_table("events/events.parquet").to_pylist()
    mining_result = sf3d.mine(*sf3d.read_sources("traffic.npz"), out="events")
    # In traffic.npz the leader and the follower each brake from 15 m/s to 3 m/s in 2 s.
    assert mining_result.events["value"].to_pylist() == pytest.approx([6, 6])
    for event, expected in zip(mining_result.events.to_pylist(), stored_events, strict=True):
        parameters, expected_parameters = (
            json.loads(row.pop("parameters") or "{}") for row in (event, expected)
        )
        if event["time"] == pytest.approx(expected["time"]):
            assert parameters == pytest.approx(expected_parameters)
        else:
            # The deceleration is constant, so the processor's rounding selects the peak among
            # equal samples. Check the selected sample against the stored one in closed form.
            time_shift = event["time"] - expected["time"]
            speed = expected["speed"] + expected["acceleration"] * time_shift
            x = expected["x"] + (expected["speed"] + speed) / 2 * time_shift
            expected = {column: expected[column] for column in PEAK_INDEPENDENT_COLUMNS}
            expected |= {"speed": speed, "x": x}
        assert {column: event[column] for column in expected} == pytest.approx(expected, abs=1e-3)


def test_cloning_accepts_its_directory_and_reaches_the_stored_baseline_scores():
    expected = read_json("clone/scores.json")
    summary = run_command("clone traffic.npz --folds 2 --out clone")
    assert [summary[name] for name in ("tracks", "samples", "trials")] == [6, 306, 6]
    # The first score is the network's, and fitting it amplifies rounding differences.
    for score, expected_score in zip(summary["scores"][1:], expected["scores"][1:], strict=True):
        for name in ("acceleration_error", "position_error"):
            assert score[name]["value"] == pytest.approx(expected_score[name]["value"], rel=0.01)
