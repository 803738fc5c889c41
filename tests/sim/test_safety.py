"""Tests of the surrogate safety measures and their accumulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax import Vec2, Vehicle
from sf3d_jax.core.geometry.boxes import NO_COLLISION_TIME, OrientedBox, compute_time_to_collision
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.sim import surrogate_measures
from sf3d_jax.sim.physics.wheels import RoadInteraction, TireForces
from sf3d_jax.sim.safety import NOT_CROSSED, GateCrossings, HazardExposure

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")


@jax.jit
def compute_drac_and_headway(x, y, angle, speed):
    """Return DRAC and time headway of level 4 m by 2 m vehicles that move along their routes."""
    heading = Vec2.from_angle(angle)
    zero = jnp.zeros(())
    present = jnp.ones(3, bool)
    box = OrientedBox(
        Vec2(x, y), heading, heading * speed, zero + 2, zero + 1, zero, zero + 1, Vec2(zero, zero)
    )
    all_pairs = NeighborList()
    ttc = jnp.where(
        all_pairs.get_pair_mask(present),
        compute_time_to_collision(box, all_pairs.of(box)),
        NO_COLLISION_TIME,
    )
    return (
        surrogate_measures.compute_drac(box, ttc, all_pairs),
        surrogate_measures.compute_time_headway(box, heading, present, all_pairs),
    )


def measure_vehicles(*vehicles):
    return [values.tolist() for values in compute_drac_and_headway(*np.array(vehicles, float).T)]


def test_drac_is_closing_speed_squared_over_twice_the_gap():
    drac, headway = measure_vehicles((0, 0, 0, 15), (24, 0.5, 0, 5), (10, 3.6, 0, 0))
    assert drac == pytest.approx([10**2 / (2 * 20), 0, 0])  # 0 for the leader and the adjacent lane
    assert headway == pytest.approx([20 / 15, 10, 10])


def test_drac_is_the_maximum_over_leaders_and_headway_uses_the_nearest():
    drac, headway = measure_vehicles((0, 0, 0, 15), (14, 0, 0, 15), (34, 0, 0, 0))
    assert drac == pytest.approx([15**2 / 60, 15**2 / 32, 0])
    assert headway == pytest.approx([10 / 15, 16 / 15, 10])


def test_drac_excludes_the_speed_of_an_oncoming_vehicle():
    drac, _ = measure_vehicles((0, 0, 0, 0.01), (14, 0, np.pi, 9.99), (0, 50, 0, 0))
    assert drac == pytest.approx([0.005, 4.995, 0], rel=1e-4)


def test_headway_follows_a_curve_and_ignores_oncoming_traffic():
    def build_curve_pose(radius, arc_length):
        angle = arc_length / radius
        return radius * np.sin(angle), 80 - radius * np.cos(angle), angle, 10

    # Vehicle 1 is directly ahead of vehicle 0, but in the outer lane.
    _, headway = measure_vehicles(
        build_curve_pose(80, 0), build_curve_pose(83.6, 24), build_curve_pose(80, 44)
    )
    assert headway[0] == pytest.approx((44 - 4) / 10, rel=0.02)
    assert measure_vehicles((0, 0, 0, 10), (30, 0, np.pi, 10), (0, 50, 0, 0))[1] == [10, 10, 10]


def test_lateral_force_and_downhill_slope_reduce_braking_capacity():
    vehicle = Vehicle(mass=1000.0, tire=sf3d.LinearTire(mu=1.0))
    ones = jnp.ones((4, 3))
    force = Vec2(ones * jnp.array([0, 0, -400]), ones * jnp.array([0, 600, 0]))
    mu, slope_sine = ones * jnp.array([1.0, 0.4, 0.4]), jnp.array([0, 0, -0.1])
    road = RoadInteraction(TireForces(force, ones * 2500), mu, ones[0], slope_sine)
    capacity = surrogate_measures.compute_braking_capacity(road, vehicle).tolist()
    assert capacity == pytest.approx([8, 3.2, 4 - 0.981])  # vehicle 0 is brake-limited
    assert surrogate_measures.compute_friction_use(road, vehicle).tolist() == pytest.approx(
        [0, 0.6, 0.4]
    )


def test_exposure_uses_the_lag_window_of_one_to_two_seconds():
    rng = np.random.default_rng(0)
    flags = rng.random((3, 100, 50)) < np.reshape([0.15, 0.05, 0.05], (3, 1, 1))
    end_indices = rng.integers(1, 100, 50)
    is_active = np.arange(100)[:, None] < end_indices
    initial_exposure = HazardExposure(*[jnp.zeros(50, int)] * 7)
    final_exposure, _ = jax.lax.scan(
        lambda carry, x: (carry.record_sample(*x), None), initial_exposure, (is_active, *flags)
    )

    lagged_flags = [
        flags[:, max(index - 20, 0) : max(index - 9, 0)].any(axis=1) for index in range(100)
    ]
    is_at_risk, has_excess, has_low_ttc = np.stack(lagged_flags, axis=1)
    is_exposed, is_clear = is_at_risk & has_excess, is_at_risk & ~has_low_ttc
    assert (final_exposure.at_risk_sample_count == (is_active & is_at_risk).sum(0)).all()
    assert (final_exposure.exposed_sample_count == (is_active & is_exposed).sum(0)).all()
    assert (final_exposure.clear_sample_count == (is_active & is_clear).sum(0)).all()
    assert (
        final_exposure.clear_exposed_sample_count == (is_active & is_clear & is_exposed).sum(0)
    ).all()
    for actual, expected in (
        (final_exposure.is_at_risk, is_at_risk),
        (final_exposure.is_exposed, is_exposed),
        (final_exposure.is_clear, is_clear),
    ):
        assert (actual == expected[end_indices - 1, range(50)]).all()


def test_gate_records_the_first_crossing_and_ignores_gates_behind_the_start():
    carry = GateCrossings(jnp.full((4, 1), NOT_CROSSED), jnp.full(1, jnp.inf), jnp.zeros(1))
    for station, speed in ((5.0, 2.0), (15.0, 4.0), (8.0, 9.0), (22.0, 16.0)):
        carry = carry.record_sample(
            jnp.array([0, 10, 20, 30]), jnp.full(1, station), jnp.full(1, speed)
        )
    assert carry.gate_speeds[:, 0].tolist() == pytest.approx([NOT_CROSSED, 3, 15, NOT_CROSSED])


class LeaderBrakingController(sf3d.IDM):
    def act(self, observation, memory, key):
        return sf3d.Command(jnp.where(observation.ego.index == 0, -8.0, 0.13), 0.0), None


def test_collision_on_ice_ends_exposed_and_stops_sampling():
    closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=2, closing=0))
    actors = sf3d.Actors.on_routes(
        closure.routes, 0, jnp.array([190.0, 140]), jnp.array([0.0, 10]), 1.0
    )
    scene, ice = closure.scene(0).replace(actors=actors), sf3d.Condition.plane(0.1)
    final_episode, _ = jax.jit(
        lambda: sf3d.rollout(scene, ice, LeaderBrakingController(), closure.task(), 8, safety=True)
    )()
    safety = jax.device_get(final_episode.safety)
    collision_time = (50 - 4.6) / 10
    assert safety.sample_count.tolist() == [46, 46]
    assert safety.exposure.at_risk_sample_count.tolist() == [0, 36]
    # DRAC is 100 / (2 gap), which exceeds the friction limit of 1.03 m/s² from the start.
    assert safety.excess_sample_count.tolist() == [0, 46]
    assert safety.exposure.is_exposed.tolist() == [False, True]
    assert safety.exposure.exposed_sample_count.tolist() == [0, 36]
    assert safety.max_drac.tolist() == pytest.approx([0, 10 / (2 * 0.1)], rel=0.02, abs=1e-6)
    assert safety.min_headway.tolist() == pytest.approx(
        [10, collision_time - 4.5 - 1 / 60], abs=0.02
    )
    assert safety.crossings.gate_speeds[:3, 1].tolist() == pytest.approx(
        [10, 10, NOT_CROSSED], abs=0.05
    )
