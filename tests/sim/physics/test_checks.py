"""Tests of vehicle parameter validation."""

import numpy as np
import pytest

from helpers.vehicle_dynamics import SEDAN, build_initial_motion, compute_speed, simulate_isolated
from sf3d_jax import InputError, LinearTire, Pedals
from sf3d_jax.sim.physics.validation import check_vehicle


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mass": -1.0}, "mass"),
        ({"mass": np.nan}, "mass"),
        ({"mass": np.ones(5)}, "one per vehicle"),
        ({"tire": LinearTire(mu=-0.1)}, "tire.mu"),
        ({"front_brake_share": 65.0}, "front_brake_share"),
        ({"centre_height": 2.0}, "centre_height"),
        ({"length": 2.0}, "front_axle and rear_axle"),
        ({"mass": 200.0}, "tires are too stiff"),
        ({"damper_rate": 2e5}, "suspension is too stiff"),
    ],
)
def test_invalid_vehicle_is_rejected_with_the_field_name(overrides, message):
    with pytest.raises(InputError, match=message):
        check_vehicle(SEDAN.replace(**overrides), 12)


def test_random_valid_vehicles_brake_to_rest_without_oscillation():
    rng = np.random.default_rng(0)
    accepted_overrides = []
    field_names = ("mass", "roll_inertia", "pitch_inertia", "yaw_inertia", "damper_rate")
    while len(accepted_overrides) < 16:
        scale_factors = np.exp(rng.uniform([-1.5] * 4 + [0], [0.3] * 4 + [2.5]))
        overrides = {
            name: getattr(SEDAN, name) * factor
            for name, factor in zip(field_names, scale_factors, strict=True)
        }
        try:
            check_vehicle(SEDAN.replace(**overrides), 1)
        except InputError:
            continue
        accepted_overrides.append(overrides)
    vehicles = SEDAN.replace(
        **{name: np.array([sample[name] for sample in accepted_overrides]) for name in field_names}
    )
    motion, _ = simulate_isolated(
        build_initial_motion(3.0, vehicle=vehicles), 6, Pedals(brake=0.3, steering=0.5), vehicles
    )
    assert compute_speed(motion)[-30:].max() < 1e-3
    assert np.sqrt(motion.angular_velocity.dot(motion.angular_velocity))[-30:].max() < 2e-3
