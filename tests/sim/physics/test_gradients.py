"""Tests of reverse-mode physics gradients against central differences, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sf3d_jax import Condition, LaneClosure, Pedals, Vec2, Vec3, Vehicle, rectangle, settle, step
from sf3d_jax.core.geometry.rotation import Quaternion
from sf3d_jax.sim.physics.step import step_vehicle_dynamics

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

DEFAULT_INPUTS = {
    "speed": 12.0,
    "lateral_speed": 0.0,
    "z_offset": 0.0,
    "roll": 0.0,
    "heading": 0.0,
    "throttle": 0.0,
    "brake": 0.0,
    "steering": 0.0,
    "mu": 1.0,
    "grade": 0.0,
    "mass": 1500.0,
    "rolling": 0.012,
    "patch_x": -500.0,
    "other_x": 200.0,
    "other_y": 0.5,
}
CASES = {
    "at rest": {"speed": 0.0},
    "at rest with the brake on": {"speed": 0.0, "brake": 0.5},
    "at zero slip": {"rolling": 0.0},
    "cornering under power": {"steering": 0.1, "throttle": 0.4, "grade": 0.05},
    "locked": {"brake": 1.0, "mu": 0.3},
    "locked across a patch edge": {"brake": 1.0, "mu": 0.5, "patch_x": 8.0},
    "airborne": {"z_offset": 10.0, "throttle": 0.1},
    "inverted": {"z_offset": 0.36, "roll": 3.13},
    "in a collision": {"other_x": 6.05, "heading": 0.1},
}
INPUT_NAMES = list(DEFAULT_INPUTS)


def compute_objective(values):
    """Return a scalar per case that depends on the full final state. Vehicle 2 is absent."""
    inputs = dict(zip(INPUT_NAMES, values, strict=True))
    zero = jnp.zeros_like(inputs["speed"])

    def stack_slots(first_value, second_value=zero):
        return jnp.stack([first_value, second_value, zero])

    vehicle = Vehicle(
        mass=stack_slots(inputs["mass"] - 1500) + 1500,
        rolling_resistance=stack_slots(inputs["rolling"]),
    )
    road = Condition.plane(
        inputs["mu"],
        inputs["grade"],
        patches=[rectangle(Vec2(inputs["patch_x"], zero), 8.0, 9.0, 0.3, edge=1.0)],
    )
    position = Vec2(stack_slots(zero, inputs["other_x"]), stack_slots(zero, inputs["other_y"]))
    initial_motion = settle(
        position, stack_slots(inputs["heading"]), stack_slots(inputs["speed"]), vehicle, road
    )
    initial_motion = initial_motion.replace(
        position=initial_motion.position
        + Vec3(stack_slots(zero), stack_slots(zero), stack_slots(inputs["z_offset"])),
        velocity=initial_motion.velocity
        + Vec3(stack_slots(zero), stack_slots(inputs["lateral_speed"]), stack_slots(zero)),
        attitude=initial_motion.attitude
        @ Quaternion.from_euler_angles(stack_slots(zero), 0.0, stack_slots(inputs["roll"])),
    )
    pedals = Pedals(
        stack_slots(inputs["throttle"]),
        stack_slots(inputs["brake"]),
        stack_slots(inputs["steering"]),
    )
    presence_mask = stack_slots(zero + 1, zero + 1) > 0
    final_motion, _ = jax.lax.scan(
        lambda motion, _: (step(motion, pedals, vehicle, road, presence_mask)[0], None),
        initial_motion,
        length=30,
    )
    fields = jax.tree.leaves(
        (final_motion.position, final_motion.velocity, final_motion.angular_velocity)
    )
    return sum((1 + index / 10) * field.sum(0) for index, field in enumerate(fields))


@pytest.fixture(scope="module")
def derivatives():
    values = np.array(
        [[(DEFAULT_INPUTS | case)[name] for case in CASES.values()] for name in INPUT_NAMES]
    )
    with jax.enable_x64():
        analytic_gradient = np.array(
            jax.jit(jax.grad(lambda values: compute_objective(values).sum()))(values)
        )
        evaluate_objective = jax.jit(compute_objective)
        perturbations = 1e-7 * np.eye(len(INPUT_NAMES))[:, :, None]
        numeric_gradient = np.array(
            [
                (evaluate_objective(values + delta) - evaluate_objective(values - delta)) / 2e-7
                for delta in perturbations
            ]
        )
    return {
        case: (analytic_gradient[:, index], numeric_gradient[:, index])
        for index, case in enumerate(CASES)
    }


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_finite_and_match_finite_differences(derivatives, case):
    analytic_gradient, numeric_gradient = derivatives[case]
    assert np.isfinite(analytic_gradient).all()
    assert np.abs(numeric_gradient).max() > 0.1
    assert dict(zip(INPUT_NAMES, analytic_gradient, strict=True)) == pytest.approx(
        dict(zip(INPUT_NAMES, numeric_gradient, strict=True)), rel=1e-3, abs=1e-4
    )


def test_straight_driving_has_a_nonzero_steering_gradient(derivatives):
    assert abs(derivatives["at zero slip"][0][INPUT_NAMES.index("steering")]) > 1


def test_smooth_patch_edge_has_a_nonzero_position_gradient(derivatives):
    assert abs(derivatives["locked across a patch edge"][0][INPUT_NAMES.index("patch_x")]) > 0.01


@pytest.mark.slow
def test_position_gradient_includes_the_change_of_grade():
    """Use a difference step of several cells: a small step would also match a stepwise slope."""
    hill_road = LaneClosure().condition(grade=0.08)

    def simulate_coasting(x):
        initial_motion = settle(Vec2(x, 0 * x), 0.0, 10.0, Vehicle(), hill_road)

        def run_tick(motion, _):
            return step_vehicle_dynamics(motion, Pedals(), Vehicle(), hill_road)[0], None

        return jax.lax.scan(run_tick, initial_motion, length=360)[0].velocity.x

    x = jnp.array([29.0, 30.0, 31.0])
    speed, derivative = jax.jit(lambda x: jax.jvp(simulate_coasting, (x,), (jnp.ones(3),)))(x)
    np.testing.assert_allclose(derivative[1], (speed[2] - speed[0]) / 2, rtol=0.02)
    assert derivative[1] < -0.05
