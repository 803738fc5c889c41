"""Tests of route planning, roadway bounds and actor spawning on maps."""

import dataclasses

import numpy as np
import pytest

import sf3d_jax as sf3d
from helpers.synthetic_maps import build_lane, build_source, build_track, sample_arc, sample_line
from sf3d_jax.formats.diagnostics import merge_count_notes
from sf3d_jax.tasks.maps.centerline import (
    APPROACH_DECELERATION,
    MAX_LATERAL_ACCELERATION,
    ROADWAY_COLUMNS,
)
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap


def build_straight_lane(y, name, backward=False, **options):
    centerline = sample_line((0, y, 0), (300, y, 0))
    return build_lane(name, centerline[::-1] if backward else centerline, **options)


def test_route_follows_successors_and_decelerates_before_a_curve():
    lanes = [
        build_lane("in", sample_line((-200, -20, 0), (0, -20, 0)), speed_limit=25, successors=(1,)),
        build_lane("bend", sample_arc(20, -np.pi / 2, np.pi / 2), speed_limit=25),
    ]
    routes = PreprocessedMap(build_source(lanes)).spawn_routes
    centerline = max(
        (route.centerline for route in routes), key=lambda centerline: centerline.length
    )
    assert centerline.length == pytest.approx(200 + 20 * np.pi, abs=0.5)
    curve_speed, approach_speed = np.interp(
        [230, 100], centerline.arc_lengths, centerline.speed_profile
    )
    assert curve_speed == pytest.approx(np.sqrt(MAX_LATERAL_ACCELERATION * 20), rel=0.02)
    assert approach_speed == pytest.approx(
        np.sqrt(curve_speed**2 + 2 * APPROACH_DECELERATION * 100), rel=0.02
    )


def test_roadway_bounds_come_from_the_edges_or_else_from_the_paved_lanes():
    lanes = [
        build_straight_lane(0, "ego lane"),
        build_straight_lane(3.5, "same direction"),
        build_straight_lane(7, "oncoming", backward=True),
        build_straight_lane(-2.75, "shoulder", width=2, use="paved"),
        build_straight_lane(-4.75, "sidewalk", width=2, use="other"),
        build_lane("bridge", sample_line((0, 10.5, 6), (300, 10.5, 6))),
    ]
    edges = (
        sample_line((0, -2.4, 0.1), (300, -2.4, 0.1)),
        sample_line((0, 11, 0.1), (300, 11, 0.1)),
    )
    for source_edges, expected in (((), [-3.75, 8.75]), (edges, [-2.4, 11])):
        [recording] = PreprocessedMap(
            build_source(lanes, [build_track("a", (50, 0, 0), (10, 0), 5)], edges=source_edges)
        ).recordings
        bounds = recording.centerline.table[50, ROADWAY_COLUMNS]
        np.testing.assert_allclose(bounds, [*expected, -1.75, 5.25, 1.75], atol=0.05)


def test_routes_exclude_narrow_and_steeply_banked_lane_sections():
    taper = build_straight_lane(0, "taper", width=np.interp(np.arange(301), [200, 300], [3.5, 0]))
    road_map = PreprocessedMap(build_source([taper, build_straight_lane(20, "wall", roll=1.0)]))
    tables = [route.centerline.table[:, :2] for route in road_map.spawn_routes]
    points = np.concatenate(tables) + road_map.origin[:2]
    assert 230 < points[:, 0].max() < 238 and abs(points[:, 1]).max() < 1e-6
    assert road_map.ignored_features == ["300 m of lane that are banked too steeply for a route"]
    with pytest.raises(sf3d.InputError, match="no driving lane"):
        sf3d.Maps([build_source([build_straight_lane(20, "wall", roll=1.0)])])


def test_planned_route_selects_the_branch_and_lane_of_its_goal():
    lanes = [
        build_lane("in", sample_line((-60, -20, 0), (0, -20, 0)), successors=(1, 2)),
        build_lane("on", sample_line((0, -20, 0), (120, -20, 0))),
        build_lane("turn", sample_arc(20, -np.pi / 2, np.pi / 2)),
        build_lane("beside", sample_line((0, -23.5, 0), (120, -23.5, 0))),
    ]
    for goal in ((20, 0), (100, -20), (100, -23.5)):
        ego = build_track(
            "ego", (-50, -20, 0), (5, 0), 0, motion="planned", goal=np.array(goal), ego=True
        )
        road_map = PreprocessedMap(build_source(lanes, [ego]))
        [recording] = road_map.recordings
        goal_pose = recording.centerline.interpolate_pose(recording.goal_arc_length)
        np.testing.assert_allclose(goal_pose[:2] + road_map.origin[:2], goal, atol=0.4)


def test_spawned_vehicles_do_not_overlap_and_adding_more_preserves_earlier_ones():
    crossing_lane = build_lane("across", sample_line((60, -50, 0), (60, 50, 0)))
    road = build_source(
        [build_straight_lane(0, "a"), build_straight_lane(3.5, "b", backward=True), crossing_lane]
    )
    small_scene, large_scene = (
        sf3d.Maps([road], vehicle_count).scene(np.arange(20)) for vehicle_count in (3, 60)
    )
    np.testing.assert_array_equal(small_scene.actors.position.x, large_scene.actors.position.x[:3])
    assert not large_scene.overlapping().any()
    present_counts = (large_scene.actors.leaves > 0).sum(axis=0)
    assert present_counts.min() > 10 and present_counts.max() < 60
    assert len(np.unique(small_scene.actors.position.x[0])) > 15


def test_controlled_tracks_are_selected_and_every_track_becomes_an_actor():
    background_tracks = [
        build_track("moving", (50, 0, 0), (10, 0), 5),
        build_track("parked", (20, 3, 0), (0, 0), 5),
        build_track("pedestrian", (90, -5, 0), (0, 1), 5, "pedestrian"),
    ]
    ego, slow_ego = (build_track("ego", (5, 0, 0), (speed, 0), 5, ego=True) for speed in (1, 0.5))
    for tracks, control_all, expected_names in (
        ([ego, *background_tracks], False, ["ego"]),
        ([ego, *background_tracks], True, ["ego", "moving"]),
        ([slow_ego, *background_tracks], False, ["moving"]),
        (background_tracks, False, ["moving"]),
    ):
        source = build_source([build_straight_lane(0, "a")], tracks)
        specs = sf3d.Maps([source], control_recorded_vehicles=control_all).get_actor_specs(0)
        assert [spec.name for spec in specs if spec.is_dynamic] == expected_names
        assert len(specs) == len(tracks)


@pytest.mark.parametrize("goal", [(20, 0), (200, 40)])
def test_goal_behind_the_ego_or_on_an_unlinked_road_is_replaced(goal):
    ego = build_track(
        "ego", (100, 0, 0), (5, 0), 0, motion="planned", goal=np.array(goal), ego=True
    )
    road_map = PreprocessedMap(
        build_source([build_straight_lane(0, "a"), build_straight_lane(40, "b")], [ego])
    )
    [recording] = road_map.recordings
    assert recording.goal_arc_length - recording.arc_lengths[0] > 190
    assert road_map.ignored_features == ["1 unreachable goal"]


def test_no_vehicle_spawns_inside_a_long_obstacle():
    bus = dataclasses.replace(
        build_track("bus", (50, 0, 0), (0, 0), 0, motion="standing"), length=18
    )
    maps = sf3d.Maps(
        [build_source([build_lane("a", sample_line((0, 0, 0), (150, 0, 0)))], [bus])], vehicles=4
    )
    for *cars, obstacle in map(maps.get_actor_specs, range(100)):
        assert min(abs(car.pose[0] - obstacle.pose[0]) for car in cars) > 9 + 2.3


def test_ignored_feature_counts_are_summed_across_scenes():
    notes_by_scene = [["1 signal", "2 objects"], ["3 signals", "2 objects", "the file LICENSE"]]
    assert merge_count_notes(notes_by_scene) == ["4 signals", "4 objects", "the file LICENSE"]
