"""Tests of collisions between vehicles without drag or rolling resistance.

The queue test uses a dry road. In the others it is frictionless, so only contact changes momentum.
"""

import jax
import numpy as np
import pytest

from helpers.vehicle_dynamics import SEDAN, compute_yaw, get_final_tick, simulate_with_collisions
from sf3d_jax import Condition, Pedals, Vec2, settle
from sf3d_jax.core.geometry.boxes import compute_separating_axes

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
BATCH_SHAPE = (4, 64)  # vehicles, cases
LOSSLESS_SEDAN = SEDAN.replace(drag=0.0, rolling_resistance=0.0)
ICY_ROAD, DRY_ROAD = Condition.plane(0.0), Condition.plane(1.0)


def build_motion(*poses, vehicle=LOSSLESS_SEDAN):
    """Build the motion of vehicles given as (x, y, heading, speed). Pad with distant vehicles."""
    padding = [
        (0.0, 500.0 + 50 * slot_index, 0.0, 0.0) for slot_index in range(len(poses), BATCH_SHAPE[0])
    ]
    fields = np.float32(
        [[np.broadcast_to(value, BATCH_SHAPE[1]) for value in pose] for pose in (*poses, *padding)]
    )
    x, y, heading, speed = fields.swapaxes(0, 1)
    return jax.jit(settle)(Vec2(x, y), heading, speed, vehicle, ICY_ROAD)


def prepend_initial_motion(initial_motion, trace):
    return jax.tree.map(
        lambda initial_field, later_fields: np.concatenate(
            [initial_field[None], later_fields]
        ).astype(float),
        initial_motion,
        trace,
    )


def compute_momentum(motion, vehicle):
    return np.stack(
        [
            (vehicle.mass * component).sum(-2)
            for component in (motion.velocity.x, motion.velocity.y)
        ],
        -1,
    )


def compute_energy(motion, vehicle):
    linear_term = vehicle.mass * motion.velocity.dot(motion.velocity)
    return (linear_term + vehicle.yaw_inertia * motion.angular_velocity.z**2).sum(-2) / 2


def compute_penetration(motion, first_index, second_index):
    box = motion.compute_box(LOSSLESS_SEDAN, motion.attitude.to_frame())
    box_a, box_b = (
        jax.tree.map(lambda field, i=i: field[:, i] if field.ndim else field, box)
        for i in (first_index, second_index)
    )
    return -np.max([axis.gap for axis in compute_separating_axes(box_a, box_b)], axis=0)


def test_central_collision_gives_both_vehicles_the_center_of_mass_velocity():
    vehicle = LOSSLESS_SEDAN.replace(mass=np.array([[1500.0], [3000.0], [1500.0], [1500.0]]))
    initial_motion = build_motion((0, 0, 0, 12), (np.linspace(6, 9, 64), 0, 0, 3), vehicle=vehicle)
    trace, contacts = simulate_with_collisions(initial_motion, 1, vehicle, ICY_ROAD)
    np.testing.assert_allclose(trace.velocity.x[-1, :2], 6, atol=1e-3)
    assert np.abs(trace.angular_velocity.z).max() < 1e-4
    assert contacts.collided[:, :2].any(axis=0).all()
    assert not contacts.collided[:, 2:].any()


def test_eccentric_collision_matches_the_point_contact_impulse():
    # The full front face hits the side of vehicle 1, centered 1.375 m behind its center.
    initial_motion = build_motion((0, 0, 0, 5), (2.3 + 0.925, 1.375, np.pi / 2, 0))
    trace, _ = simulate_with_collisions(initial_motion, 1, LOSSLESS_SEDAN, ICY_ROAD)
    assert trace.angular_velocity.z[-1, 1, 0] > 0.5
    angular_momentum = 2500 * trace.angular_velocity.z[0, :2, 0].sum()
    angular_impulse = 1500 * (trace.velocity.x[0, 1, 0] * 1.375 - trace.velocity.y[0, 1, 0] * 3.225)
    assert angular_momentum == pytest.approx(angular_impulse, rel=0.01)
    # A frictionless impulse at the center of the front face is the minimum that separates them.
    assert trace.velocity.x[-1, 1, 0] >= 0.99 * 5 / (2 + 1500 * 1.375**2 / 2500)


@pytest.mark.parametrize("seed", range(3))
def test_multi_vehicle_collisions_conserve_momentum_and_never_gain_energy(seed):
    rng = np.random.default_rng(seed)
    mass_scale = rng.uniform(0.8, 3, BATCH_SHAPE)
    vehicle = LOSSLESS_SEDAN.replace(mass=1500 * mass_scale, yaw_inertia=2500 * mass_scale)
    bearing = np.arange(4)[:, None] * np.pi / 2 + rng.uniform(-0.4, 0.4, BATCH_SHAPE)
    speed = rng.uniform(15, 40, BATCH_SHAPE)
    radius = speed * 0.5
    heading = bearing + np.pi + rng.normal(0, 0.1, BATCH_SHAPE)
    initial_motion = build_motion(
        *zip(radius * np.cos(bearing), radius * np.sin(bearing), heading, speed, strict=True),
        vehicle=vehicle,
    )
    trace, contacts = simulate_with_collisions(initial_motion, 2, vehicle, ICY_ROAD)
    trace = prepend_initial_motion(initial_motion, trace)

    assert contacts.collided.any(axis=0).mean() > 0.9
    momentum = compute_momentum(trace, vehicle)
    assert np.abs(momentum - momentum[0]).max() < 1e-5 * (vehicle.mass * speed).sum(0).min()
    kinetic_energy = compute_energy(trace, vehicle)
    assert (np.diff(kinetic_energy, axis=0) / kinetic_energy[0]).max() < 1e-6
    assert np.median(kinetic_energy[-1] / kinetic_energy[0]) < 0.5
    total_angular_momentum = (
        vehicle.mass * trace.position.xy.cross(trace.velocity.xy)
        + vehicle.yaw_inertia * trace.angular_velocity.z
    ).sum(-2)
    penetration_depth = np.max(
        [
            compute_penetration(trace, first_index, second_index)
            for first_index in range(4)
            for second_index in range(first_index)
        ],
        axis=0,
    )
    # Moving overlapping bodies apart changes angular momentum. The impulses must not.
    angular_momentum_change = np.abs(np.diff(total_angular_momentum, axis=0))[
        penetration_depth[:-1] < 0.01
    ]
    assert angular_momentum_change.max() < 1e-4 * (vehicle.mass * speed).sum(0).min()
    assert penetration_depth[-1].max() < 0.03


def test_mirror_symmetric_collision_conserves_momentum():
    distance = np.linspace(6, 7, 64)
    initial_motion = build_motion((-distance, 0, 0, 10), (0, -distance, np.pi / 2, 10))
    trace, contacts = simulate_with_collisions(initial_motion, 1, LOSSLESS_SEDAN, ICY_ROAD)
    assert contacts.collided[:, 0].any(axis=0).all()
    np.testing.assert_allclose(
        compute_momentum(get_final_tick(trace), LOSSLESS_SEDAN), 15_000, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("heading", "speed"), [(0.0, 0.0), (np.pi / 2, 0.0), (np.pi, 40.0), (0.7, 0.0)]
)
def test_no_tunneling_at_40_meters_per_second(heading, speed):
    # The distances cover every phase of a tick's travel.
    initial_motion = build_motion((0, 0, 0, 40), (np.linspace(10, 11.4, 64), 0, heading, speed))
    trace, contacts = simulate_with_collisions(initial_motion, 1, LOSSLESS_SEDAN, ICY_ROAD)
    assert contacts.collided[:, :2].any(axis=0).all()
    assert (
        compute_penetration(trace, 0, 1).max() < 1.85 / 4
    )  # rotation after the impact is not swept
    assert trace.velocity.x[-1, 0].max() < 35


def test_high_speed_near_miss_is_not_a_collision():
    initial_motion = build_motion((0, 0, 0, 40), (np.linspace(10, 11.4, 64), 1.87, np.pi, 40))
    trace, contacts = simulate_with_collisions(initial_motion, 1, LOSSLESS_SEDAN, ICY_ROAD)
    assert not contacts.collided.any()
    np.testing.assert_array_equal(trace.velocity.x[-1, 0], 40)


def test_vehicle_pushes_a_queue_without_penetration():
    initial_motion = build_motion(*[(4.62 * index, 0, 0, 0) for index in range(4)])
    throttle = np.array([[0.8], [0], [0], [0]])
    trace, _ = simulate_with_collisions(
        initial_motion, 4, LOSSLESS_SEDAN, DRY_ROAD, Pedals(throttle=throttle)
    )
    expected_speed = 4 * 0.8 * 4.91 * 1500 / (4 * (1500 + 4 * 1.2 / 0.33**2))
    np.testing.assert_allclose(trace.velocity.x[-1], expected_speed, rtol=0.03)
    assert max(compute_penetration(trace, index, index + 1).max() for index in range(3)) < 0.03


def test_vehicles_on_different_levels_do_not_collide():
    initial_motion = build_motion((0, 0, 0, 20), (6, 0, 0, 0))
    initial_motion = initial_motion.replace(
        position=initial_motion.position.replace(z=initial_motion.position.z.at[0].add(8.0))
    )
    _, contacts = simulate_with_collisions(initial_motion, 1, LOSSLESS_SEDAN, ICY_ROAD)
    assert not contacts.collided.any()


def test_absent_vehicle_does_not_collide_and_kinematic_vehicle_does_not_move():
    initial_motion = build_motion((0, 0, 0, 20), (6, 0, 0, 0), (14, 0, 0, 0))
    slot_index = np.arange(4)[:, None]
    trace, contacts = simulate_with_collisions(
        initial_motion,
        1,
        LOSSLESS_SEDAN,
        ICY_ROAD,
        present=slot_index != 1,
        dynamic=slot_index != 2,
    )
    np.testing.assert_array_equal(contacts.collided.any(axis=0)[:3, 0], [True, False, True])
    np.testing.assert_allclose(trace.position.x[-1, :3, 0], [14 - 4.6, 6, 14], atol=0.02)
    assert np.abs(compute_yaw(trace)).max() < 1e-4
