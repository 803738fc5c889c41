"""Rotations, time to collision and neighbor lists, compared with independent solutions."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial.transform import Rotation

from sf3d_jax import Condition, Vec2, Vec3, Vehicle, settle
from sf3d_jax.core.geometry.boxes import (
    NO_COLLISION_TIME,
    OrientedBox,
    compute_time_to_collision,
    is_on_same_level,
)
from sf3d_jax.core.geometry.neighbors import NEAREST_NEIGHBOR_COUNT, NeighborList
from sf3d_jax.core.geometry.rotation import Quaternion


def to_rotation_matrix(attitude):
    return np.reshape(jax.tree.leaves(attitude.to_frame()), (3, 3, -1)).transpose(2, 1, 0)


def test_attitudes_agree_with_scipy():
    angles, rotation_vectors = np.random.default_rng(0).uniform(-3, 3, (2, 3, 50))
    attitude = Quaternion.from_euler_angles(*angles)
    expected = Rotation.from_euler("ZYX", angles.T)
    np.testing.assert_allclose(to_rotation_matrix(attitude), expected.as_matrix(), atol=1e-5)
    expected_rotation = expected * Rotation.from_rotvec(rotation_vectors.T / 100)
    np.testing.assert_allclose(
        to_rotation_matrix(attitude.apply_small_rotation(Vec3(*rotation_vectors / 100))),
        expected_rotation.as_matrix(),
        atol=2e-5,
    )


def solve_first_contact_time(boxes):
    """Return the first time at which both `boxes` contain a point, by a linear program."""
    rows, upper_bounds = [], []
    for x, y, angle, vx, vy, half_length, half_width in boxes:
        for quarter, half_extent in enumerate([half_length, half_width] * 2):
            normal = np.array(
                [np.cos(angle + quarter * np.pi / 2), np.sin(angle + quarter * np.pi / 2)]
            )
            rows.append([*normal, -normal @ [vx, vy]])
            upper_bounds.append(half_extent + normal @ [x, y])
    solution = linprog(
        [0, 0, 1], rows, upper_bounds, bounds=[(None, None), (None, None), (0, None)]
    )
    return solution.fun if solution.success else NO_COLLISION_TIME


def test_time_to_collision_agrees_with_a_linear_program():
    generator = np.random.default_rng(0)
    pairs = generator.uniform([-9, -9, -4, -9, -9, 1, 0.5], [9, 9, 4, 9, 9, 5, 2], (400, 2, 7))
    pairs[:50, :, 2:5:2] = 0  # parallel, with zero lateral speed
    pairs[:10, :, 3] = 0  # and at rest
    first_box, second_box = (
        OrientedBox(
            Vec2(x, y),
            Vec2.from_angle(angle),
            Vec2(vx, vy),
            length,
            width,
            0.0,
            1.0,
            Vec2(0.0, 0.0),
        )
        for x, y, angle, vx, vy, length, width in pairs.transpose(1, 2, 0)
    )
    expected = np.array([solve_first_contact_time(pair) for pair in pairs])
    assert (expected == 0).sum() > 30
    assert (expected == NO_COLLISION_TIME).sum() > 30
    assert ((expected > 0) & (expected < NO_COLLISION_TIME)).sum() > 30
    np.testing.assert_allclose(
        np.minimum(compute_time_to_collision(first_box, second_box), 1e3),
        np.minimum(expected, 1e3),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("present_fraction", [0.9, 0.1])
def test_neighbors_in_a_large_world_are_the_nearest_present_vehicles(present_fraction):
    generator = np.random.default_rng(0)
    x, y = np.float32(generator.uniform(0, 300, (2, 100, 3)))
    present = generator.random((100, 3)) < present_fraction
    neighbors = NeighborList.from_positions(Vec2(x, y), present)
    offset = neighbors.of(Vec2(x, y)) - Vec2(x, y)
    pair_mask = np.array(neighbors.get_pair_mask(present))
    actual = np.where(pair_mask, offset.length(), np.inf)

    distance = np.hypot(x[:, None] - x, y[:, None] - y)
    expected = np.sort(
        np.where(present[:, None] & present & (distance > 0), distance, np.inf), axis=0
    )
    np.testing.assert_allclose(
        np.sort(actual, axis=0), expected[:NEAREST_NEIGHBOR_COUNT], atol=1 / 16
    )


@pytest.mark.parametrize("heading", [0.0, np.pi / 4])
@pytest.mark.parametrize(
    ("grade", "height_offset", "expected"),
    [(0.6, 0.0, True), (-0.25, 0.0, True), (0.0, 5.5, False), (0.05, -7.0, False)],
)
def test_cars_on_one_slope_share_a_level_and_a_car_on_a_bridge_does_not(
    heading, grade, height_offset, expected
):
    road = Condition.plane(1.0, grade, heading)
    distances = np.linspace(0, 200 if expected else 35, 30)

    def build_box(distance, z_offset):
        motion = settle(Vec2.from_angle(heading) * distance, heading, 0.0, Vehicle(), road)
        shifted_motion = motion.replace(position=motion.position + Vec3(0.0, 0.0, z_offset))
        return shifted_motion.compute_box(Vehicle(), motion.attitude.to_frame())

    first_box, second_box = build_box(0 * distances, 0.0), build_box(distances, height_offset)
    assert np.all(is_on_same_level(first_box, second_box) == expected)
    assert np.all(is_on_same_level(second_box, first_box) == expected)


def test_time_to_collision_gradient_of_aligned_boxes_matches_central_differences():
    def compute_ttc(angle):
        first_box, second_box = (
            OrientedBox(
                Vec2(x, 0.0), Vec2.from_angle(yaw), Vec2(speed, 0.0), 2.3, 0.9, 0.0, 1.0, None
            )
            for x, yaw, speed in ((0.0, 0.0, 5.0), (20.0, angle, 0.0))
        )
        return compute_time_to_collision(first_box, second_box)

    np.testing.assert_allclose(
        jax.grad(compute_ttc)(0.0), (compute_ttc(1e-2) - compute_ttc(-1e-2)) / 2e-2, atol=1e-4
    )
