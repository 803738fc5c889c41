"""Tests of an evaluation of a directory with four scenes, which are the worlds of seeds 0 to 3."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import sf3d_jax as sf3d
from helpers.synthetic_maps import (
    UTM_OFFSET,
    build_lane,
    build_overpass,
    build_source,
    build_track,
    sample_arc,
    sample_line,
)
from sf3d_jax.cli.main import app
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.registry import create_task
from sf3d_jax.workflows.replay.page import render_replay
from sf3d_jax.workflows.replay.payload import build_replay_payload
from sf3d_jax.workflows.replay.world_resimulation import resimulate_world

BRIDGE, CROSSING, RING, QUEUE = range(4)
X, Y, _ = UTM_OFFSET.tolist()
CUSTOM_CONDITIONS = {
    "lane": {"patches": [{"shape": "lane", "lanes": "und*", "mu": 0.5}]},
    "disc": {"patches": [{"shape": "disc", "x": X - 20, "y": Y, "radius": 4, "mu": 0.3}]},
    "missed": {"patches": [{"shape": "disc", "x": X + 40, "y": Y + 40, "radius": 4, "mu": 0.3}]},
    "route": {"patches": [{"shape": "route", "vehicle": 1, "start": 5, "end": 15, "water": 5}]},
    "ramp": {"heights": {"values": [[0, -4, -8, -12, -16]], "x": X - 100, "y": Y, "spacing": 50}},
}


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    scene_directory = tmp_path_factory.mktemp("scenes")
    overpass_tracks = [
        build_track("ego", (-40, 0, 0), (10, 0), 8, ego=True, translation=UTM_OFFSET),
        build_track("above", (0, -40, 6), (0, 10), 8, translation=UTM_OFFSET),
    ]
    crossing_tracks = [
        build_track("ego", (10, 0, 0), (10, 0), 8, ego=True),
        build_track("walker", (50, -3, np.nan), (0, 1), 6, "pedestrian", start_time=1.0),
    ]
    ego = build_track("ego", (10, 0, 0), (8, 0), 8, ego=True)
    braking_times = np.minimum(np.arange(81) / 10, 6)
    ego.position[:, 0] = 10 + 8 * braking_times - braking_times**2 * 2 / 3
    ego.speed[:] = 8 - braking_times * 4 / 3
    queue_tracks = [ego, build_track("last", (10 + 24 + 4.6 + 1.5, 0, 0), (0, 0), 8)]
    scenes = [
        build_overpass(tracks=overpass_tracks),
        build_source(
            [build_lane("a", sample_line((0, 0, 0), (120, 0, 0)))],
            crossing_tracks,
            "crossing",
            ignored=("2 signs",),
        ),
        build_source(
            [build_lane("ring", sample_arc(30, 0, 2 * np.pi), roll=-0.05, successors=(0,))],
            name="ring",
        ),
        build_source([build_lane("a", sample_line((0, 0, 0), (120, 0, 0)))], queue_tracks, "queue"),
    ]
    for index, scene in enumerate(scenes):
        sf3d.save_source(scene, scene_directory / f"{index}.npz")
    return scene_directory


@pytest.fixture(scope="module")
def results(scene_directory, tmp_path_factory):
    return sf3d.evaluate(
        scene={"file": scene_directory, "recorded": "drive", "trip": 60},
        controllers="log",
        conditions=["mu1", "mu0.05", "grade-8", *CUSTOM_CONDITIONS],
        custom_conditions=CUSTOM_CONDITIONS,
        traffic={"vehicles": 3},
        worlds=4,
        seed=0,
        duration=12,
        out=tmp_path_factory.mktemp("run") / "out",
    )


def select_rows(results, world, condition="reference"):
    all_rows = results.vehicles.to_pylist()
    return [row for row in all_rows if (row["scene_seed"], row["condition"]) == (world, condition)]


def test_cars_on_different_overpass_levels_track_their_logs_without_collision(results):
    lower_car, upper_car, padding_row = select_rows(results, BRIDGE)
    for car, mu in ((lower_car, 1), (upper_car, 0.4)):
        assert car["passed"] and car["failure"] is None and car["min_ttc"] == 10
        assert car["log_error"] < 0.1 and car["min_mu"] == mu
        assert car["passage_time"] == pytest.approx(8, abs=0.05)
    assert (lower_car["final_x"], lower_car["final_y"]) == pytest.approx((X + 40, Y), abs=0.2)
    assert (padding_row["actor"], padding_row["tested"], padding_row["final_x"]) == (
        None,
        False,
        None,
    )


def test_replayed_pedestrian_follows_its_log_and_collides_with_the_ego(results):
    car, pedestrian, _ = select_rows(results, CROSSING)
    assert car["failure"] == pedestrian["failure"] == "collision" and not car["passed"]
    assert car["failure_time"] == pytest.approx((40 - 2.3 - 0.25) / 10, abs=0.05)
    assert (
        pedestrian["replayed"] and not pedestrian["tested"] and pedestrian["kind"] == "pedestrian"
    )
    assert (pedestrian["final_x"], pedestrian["final_y"]) == pytest.approx((50, 3), abs=0.02)


def test_a_vehicle_that_skids_into_the_queue_at_its_goal_has_not_passed(results):
    dry_row, icy_row = (
        select_rows(results, QUEUE, condition)[0] for condition in ("reference", "mu0.05")
    )
    assert (dry_row["passed"], dry_row["failure"], icy_row["passed"]) == (True, None, False)
    assert icy_row["failure"] == "collision"


def test_generated_traffic_completes_a_dry_ring_road_and_leaves_the_road_on_ice(results):
    assert all(row["passed"] and not row["failure"] for row in select_rows(results, RING))
    assert any(row["failure"] == "off_road" for row in select_rows(results, RING, "mu0.05"))


def test_patches_affect_only_the_wheels_on_them(results):
    def get_min_mu(condition):
        return [row["min_mu"] for row in select_rows(results, BRIDGE, condition)[:2]]

    assert (
        get_min_mu("mu0.05") == [0.05, 0.02]
        and get_min_mu("lane") == [0.5, 0.4]
        and get_min_mu("disc") == [0.3, 0.4]
    )
    wet_ratio = sf3d.wet_friction(0.005, 10.0) / sf3d.wet_friction(0.0, 10.0)
    assert get_min_mu("route") == pytest.approx([1, 0.4 * float(wet_ratio)], abs=0.005)


def test_a_grade_along_the_first_heading_is_the_same_as_a_grid_of_that_slope(results):
    flat_row, graded_row, grid_row = (
        select_rows(results, BRIDGE, condition)[0] for condition in ("reference", "grade-8", "ramp")
    )
    assert graded_row["log_error"] == pytest.approx(grid_row["log_error"], abs=0.005)
    assert graded_row["log_error"] > 2 * flat_row["log_error"] and not graded_row["failure"]


def test_null_condition_is_bit_identical_and_an_uncontacted_patch_warns(results):
    for world in range(4):
        null_rows = [row | {"condition": "reference"} for row in select_rows(results, world, "mu1")]
        assert null_rows == select_rows(results, world)
    [contact_warning] = [note for note in results.collect_warnings() if "no wheel" in note]
    assert "missed" in contact_warning and "2 signs" in results.collect_warnings()[0]
    assert contact_warning in (results.folder / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_map_replay_shows_only_present_actors(results):
    payload = build_replay_payload(resimulate_world(results, CROSSING, "mu0.05"), 0)
    is_present = payload.conditions[0].present
    assert len(is_present) == 2 and np.flatnonzero(is_present[1])[[0, -1]].tolist() == [10, 70]
    assert "NaN" not in render_replay(payload)


def test_inspect_and_surface_probe_report_in_file_coordinates(scene_directory, tmp_path):
    def run_cli(*arguments):
        return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"]).stdout)

    summary = run_cli("inspect", scene_directory)
    assert (summary["lanes"], summary["actors"], summary["ignored"]) == (5, 6, ["2 signs"])
    run_cli("inspect", scene_directory, "--index", 0, "--picture", tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    surface = run_cli("probe", "surface", scene_directory, "--x", X, "--y", Y)
    assert (surface["z"], surface["mu"], surface["lane"], surface["levels"]) == (
        316,
        0.4,
        "over",
        [310, 316],
    )
    assert sf3d.probe_surface(scene_directory, X, Y, z=311).lane == "under"


def test_only_the_ego_is_under_test_in_mixed_traffic(scene_directory):
    definition = create_task(
        load_config(scene=scene_directory, mixed={"among": "log"}, traffic={"vehicles": 3})
    )
    np.testing.assert_array_equal(
        definition.build_mixed_scene(np.arange(3)).actors.driver.T, [[0, 1, 1]] * 3
    )
    assert (definition.config.worlds, definition.config.vehicle_count) == (32, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"road": {"lane_width": 3}}, "road: applies only to the lane closure"),
        ({"traffic": {"gap": 9}}, "traffic.gap: applies only"),
        ({"mixed": {"among": "idm", "vehicles": [1]}}, "1 is not a moving vehicle"),
        ({"patches": [{"shape": "lane", "lanes": "ove", "mu": 1}]}, "did you mean 'over'"),
        ({"patches": [{"shape": "band", "start": 0, "end": 9, "mu": 1}]}, "a map has no stations"),
        ({"heights": {"file": "none.npy", "x": 0, "y": 0, "spacing": 1}}, "cannot be read"),
        ({"heights": {"values": [[1]], "x": 9e5, "y": 0, "spacing": 1}}, "is outside the map"),
    ],
)
def test_settings_that_are_invalid_for_a_map_are_rejected(scene_directory, settings, message):
    if settings.keys() & {"patches", "heights"}:
        settings = {"custom_conditions": {"custom": settings}}
    with pytest.raises(sf3d.InputError, match=message):
        sf3d.evaluate(scene=scene_directory, **settings)
