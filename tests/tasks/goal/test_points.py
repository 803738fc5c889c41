"""Tests of procedural maps, and of the road points that a vehicle observes."""

import jax
import numpy as np
import pytest
from scipy.spatial import KDTree

import sf3d_jax as sf3d
from helpers.synthetic_maps import build_lane, build_overpass, build_source, sample_line
from sf3d_jax.sim.road.road_points import RoadPointIndex
from sf3d_jax.tasks.goal.map_generation import LAYOUT_NAMES, generate_map
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap
from sf3d_jax.tasks.maps.road_points import build_road_points, sample_road_points

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")


def test_splits_are_disjoint_and_generation_is_deterministic():
    splits = ("training", "development", "test")
    maps = [source for split in splits for source in sf3d.procedural_maps(split, 10)]
    assert len({source.lanes[0].left.tobytes() for source in maps}) == 30
    assert {source.name.rpartition("-")[0] for source in maps[20:]} == set(LAYOUT_NAMES)
    np.testing.assert_array_equal(maps[4].lanes[-1].left, generate_map(4).lanes[-1].left)
    with pytest.raises(sf3d.InputError, match="must be one of training"):
        sf3d.procedural_maps("train", 1)


def test_junction_lanes_are_connected_with_continuous_heading_and_bounded_curvature():
    for seed in [seed for seed in range(100) if seed % 5 > 2]:
        lanes = generate_map(seed).lanes
        chords = [np.diff(lane.centerline[:, 0] + 1j * lane.centerline[:, 1]) for lane in lanes]
        for lane, chord in zip(lanes, chords, strict=True):
            assert (abs(np.angle(chord[1:] / chord[:-1]) / chord[1:]) < 1 / 5).all()
            for successor in lane.successors:
                np.testing.assert_allclose(lane.left[-1], lanes[successor].left[0], atol=1e-9)
                assert abs(np.angle(chords[successor][0] / chord[-1])) < 0.1
        successors = {successor for lane in lanes for successor in lane.successors}
        assert all(lane.successors or index in successors for index, lane in enumerate(lanes))


def test_edge_points_are_on_the_pavement_boundary_with_the_road_on_their_left():
    def build_strip(y, width, direction=1, use="driving"):
        centerline = sample_line((-20 * direction, y, 0), (20 * direction, y, 0))
        return build_lane(use, centerline, width, use=use)

    lanes = [build_strip(-2, 4), build_strip(2, 4, -1)]
    lanes += [build_strip(-5, 2, use="paved"), build_strip(5, 2, use="other")]
    rows = sample_road_points(PreprocessedMap(build_source(lanes)), 5.0).round(6)
    expected = {(-6, 1, 1), (-2, 1, 0), (2, -1, 0), (4, -1, 1)}
    assert {(y, cos, is_edge) for _, y, _, cos, _, is_edge in rows} == expected
    assert len(rows) == 32 and set(rows[:, 0]) == set(np.arange(-17.5, 20, 5))

    edge = sample_line((-20, -7, 0), (20, -7, 0))
    map_with_edge = PreprocessedMap(build_source(lanes[:2], edges=(edge,)))
    assert {y for _, y, *_, is_edge in sample_road_points(map_with_edge, 5.0) if is_edge} == {-7}


@pytest.mark.parametrize(
    "sight", [sf3d.Sight(), sf3d.Sight(points=250, spacing=1, radius=15, ahead=0)]
)
def test_query_returns_the_nearest_points_on_the_same_map_and_level(sight):
    sources = [generate_map(9), build_overpass(), generate_map(2)]
    maps = [PreprocessedMap(source) for source in sources]
    point_index = build_road_points(maps, [2, 0, 1], sight)
    query_nearest = jax.jit(RoadPointIndex.query_nearest)
    rng = np.random.default_rng(0)
    for route, road_map in enumerate([maps[2], maps[0], maps[1]]):
        all_points = sample_road_points(road_map, sight.spacing)
        central_points = all_points[np.hypot(*all_points[:, :2].T) < 40]
        query = rng.choice(central_points[:, :3], 200) + rng.uniform(-5, 5, (200, 3)) * [1, 1, 0]
        points, is_valid = jax.device_get(
            query_nearest(point_index, np.full(200, route), sf3d.Vec2(*query.T[:2]), query[:, 2])
        )
        distance = np.linalg.norm(all_points[:, None, :2] - query[:, :2], axis=-1)
        is_visible = (distance < sight.radius) & (abs(all_points[:, None, 2] - query[:, 2]) < 1)
        expected = np.sort(np.where(is_visible, distance, np.inf), axis=0)[: sight.points]
        actual = np.hypot(points.position.x - query[:, 0], points.position.y - query[:, 1])
        np.testing.assert_allclose(np.where(is_valid, actual, np.inf), expected, atol=1e-4)
        rows = np.stack(jax.tree.leaves(points), axis=-1)[is_valid][:, [0, 1, 4, 2, 3, 5]]
        assert KDTree(all_points).query(rows)[0].max() < 1e-4

    distant_query = sf3d.Vec2(np.linspace(-1e4, 1e4, 200), np.full(200, 300.0))
    assert not query_nearest(point_index, np.full(200, 1), distant_query, np.zeros(200))[1].any()


def test_candidate_count_per_cell_is_independent_of_road_length():
    def count_candidates(length):
        road = build_source([build_lane("a", sample_line((0, 0, 0), (length, 0, 0)))])
        point_index = build_road_points([PreprocessedMap(road)], [0], sf3d.Sight())
        return point_index.candidate_indices.shape[1]

    assert count_candidates(100) == count_candidates(3000)
