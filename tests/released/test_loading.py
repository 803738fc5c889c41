"""Released files load with the values that an independent reader finds in them."""

import csv
import dataclasses
import json
from pathlib import Path
from xml.etree import ElementTree

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from flax.traverse_util import flatten_dict

import sf3d_jax as sf3d
from sf3d_jax.tasks.config.evaluation import load_config


def read_csv_cells(path):
    with path.open(encoding="utf-8") as file:
        rows = csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)
        return {(index, key): row[key] for index, row in enumerate(rows) for key in row}


def query_library(sql):
    with duckdb.connect("library.duckdb", read_only=True) as connection:
        return connection.sql(sql).to_arrow_table().to_pylist()


def test_results_load_with_every_row_cell_and_setting():
    results = sf3d.load_results("results")
    stored_rows = pq.read_table("results/vehicles.parquet")
    assert len(stored_rows) == 2 * 4 * 12
    assert results.vehicles.select(stored_rows.column_names).equals(stored_rows)
    stored_cells = json.loads(Path("results/summary.json").read_bytes())["cells"]
    for cell, stored_cell in zip(results.cells, stored_cells, strict=True):
        assert dataclasses.asdict(cell).items() >= stored_cell.items()
    assert results.cell("mu0.05").passage == np.mean(stored_rows["passed"][48:]) == 0.4375
    stored_config = json.loads(Path("results/manifest.json").read_bytes())["config"]
    assert (
        flatten_dict(results.config.to_resolved_dict()).items()
        >= flatten_dict(stored_config).items()
    )


def test_a_report_is_rewritten_in_its_directory_with_the_same_table_values():
    expected = {path: read_csv_cells(path) for path in Path("report/tables").glob("*.csv")}
    assert len(expected) == 6
    for path in expected:
        path.unlink()
    sf3d.make_report("results", out="report")
    for path, expected_cells in expected.items():
        cells = read_csv_cells(path)
        assert {key: cells[key] for key in expected_cells} == pytest.approx(expected_cells), path


def test_a_saved_scene_loads_every_cross_section():
    [source] = sf3d.read_sources("scene.npz")
    assert (source.name, source.format) == ("hill", "OpenDRIVE 1.6")
    assert [lane.name for lane in source.lanes] == ["1/1", "1/-1"]
    rows = [np.c_[lane.left, lane.right, lane.friction, lane.speed_limit] for lane in source.lanes]
    with np.load("scene.npz") as archive:
        np.testing.assert_array_equal(np.concatenate(rows), archive["lanes"])


def test_a_saved_scene_loads_every_track_step():
    [source] = sf3d.read_sources("traffic.npz")
    assert [track.name for track in source.tracks[:3]] == ["leader", "follower", "free-0"]
    assert {(track.kind, track.length, track.width) for track in source.tracks} == {
        ("vehicle", 4.6, 1.85)
    }
    rows = [
        np.c_[track.time, track.position, track.heading, track.speed] for track in source.tracks
    ]
    with np.load("traffic.npz") as archive:
        np.testing.assert_array_equal(np.concatenate(rows), archive["tracks"])


@pytest.mark.parametrize(
    "directory", ["training", "clone", "unfinished-training", "unfinished-goal", "unfinished-town"]
)
def test_a_policy_loads_every_layer_and_input(directory):
    policy = sf3d.load_policy(directory)
    with np.load(f"{directory}/policy.npz") as archive:
        layers = dict(archive)
    description = json.loads(str(layers.pop("description")))
    np.testing.assert_equal(flatten_dict(policy.weights, sep="/"), layers)
    assert policy.inputs.names == description["input_names"]
    assert policy.pedal_only == (directory == "clone")


def test_a_library_loads_every_scenario_result_and_suite():
    scenarios = query_library("FROM stored_scenarios ORDER BY id")
    results = query_library("FROM stored_results ORDER BY id")
    assert len(scenarios) == 19
    with sf3d.Library("library.duckdb") as library:
        for scenario, result in zip(scenarios, results, strict=True):
            description = library.describe(scenario["id"])
            assert description["parameters"] == {
                column.partition(":")[2]: value
                for column, value in scenario.items()
                if ":" in column and value is not None
            }
            for column in ("template", "source", "tags", "level", "seed", "version"):
                assert description[column] == scenario[column]
            [loaded_result] = description["results"]
            for column in result.keys() - {"id", "fingerprint", "run_at", "latest"}:
                assert loaded_result[column] == result[column]
        assert library.find(suite="baseline")["id"].to_pylist() == list(range(1, 17))
        failed_ids = [result["id"] for result in results if result["verdict"] == "fail"]
        assert library.find(verdict="fail")["id"].to_pylist() == failed_ids


def test_a_fitted_vehicle_loads_as_a_config():
    vehicle = load_config("fit/vehicle.yaml").vehicle
    stored_vehicle = yaml.safe_load(Path("fit/vehicle.yaml").read_bytes())["vehicle"]
    assert flatten_dict(vehicle.to_resolved_dict()).items() >= flatten_dict(stored_vehicle).items()
    # coast-down.csv is the closed-form solution for these two values.
    assert vehicle.build_vehicle().drag == pytest.approx(0.5, rel=0.01)
    assert vehicle.build_vehicle().rolling_resistance == pytest.approx(0.015, rel=0.01)


@pytest.mark.parametrize("table", ["search/failures.parquet", "adversary/scenarios.parquet"])
def test_found_scenarios_load_as_training_worlds(table):
    scenarios = {"template": "following", "found": Path(table).parent, "count": 1}
    values = sf3d.load_recipe("town", scenarios=scenarios).environment().worlds.parameter_values
    stored_rows = pq.read_table(table)["parameters"].to_pylist()
    numeric_names = [name for name, value in stored_rows[0].items() if isinstance(value, float)]
    assert len(stored_rows) >= 3 and len(numeric_names) >= 13
    for name in numeric_names:
        np.testing.assert_allclose(values[name][1:], [row[name] for row in stored_rows], rtol=1e-6)


def test_an_export_loads_its_actors_and_its_road():
    [scene] = sf3d.inspect_scene("export.xosc").scenes
    assert (scene.ego, scene.kinds, scene.lanes) == ("Ego", {"vehicle": 2}, 3)
    road = ElementTree.parse("export.xodr")
    height, slope = (float(road.find(".//elevation").get(key)) for key in "ab")
    assert scene.z == pytest.approx((height, height + 1100 * slope), abs=1e-3)
    assert scene.mu == pytest.approx([float(road.find(".//material").get("friction"))] * 2, 1e-3)
