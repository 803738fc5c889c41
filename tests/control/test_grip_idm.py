"""Tests of `GripIDM` on ice and on grades."""

import jax
import numpy as np
import pytest

from sf3d_jax import IDM, GripIDM, LaneClosure, Traffic, rollout
from sf3d_jax.sim.episode import build_observation, initialize_episode

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

CLOSURE = LaneClosure(traffic=Traffic(vehicles=1, closing=1, first=-100, closing_speed=17))


@jax.jit
def simulate_closure(mu, grade):
    def record_motion(episode):
        motion = episode.state.motion
        slip = motion.wheel_spin[:, 0] * 0.33 - motion.velocity.x[0]
        return motion.position.x[0], motion.velocity.x[0], slip

    condition = CLOSURE.condition(
        grade=grade, patches=CLOSURE.build_strip_patches(40, 180, -3.6, 3.6, mu)
    )
    return rollout(CLOSURE.scene(0), condition, GripIDM(), CLOSURE.task(), 40, record_motion)


def test_command_equals_idm_on_a_dry_level_road():
    closure = LaneClosure()

    @jax.jit
    def compute_commands():
        scene, condition = closure.scene(np.arange(8)), closure.condition()
        episode = initialize_episode(scene, condition, GripIDM(), closure.task())
        observation = build_observation(scene, condition, GripIDM(), episode)
        return [
            controller.act(observation, None, scene.key)[0] for controller in (GripIDM(), IDM())
        ]

    actual_command, expected_command = compute_commands()
    np.testing.assert_allclose(
        actual_command.acceleration, expected_command.acceleration, atol=1e-5
    )


def test_speed_at_the_ice_allows_stopping_within_60_m_at_half_the_friction():
    final_episode, (x, speed, slip) = simulate_closure(0.18, 0.0)
    planned_speed = np.sqrt(2 * 60 * 0.5 * 1.05 * 0.18 * 9.81)
    assert np.interp(-5, x, speed) == np.interp(-5, *simulate_closure(1.0, 0.0)[1][:2])
    assert planned_speed - 1 < np.interp(40, x, speed) < planned_speed + 1
    assert final_episode.outcome.passed.all() and np.abs(slip).max() < 1


def test_speed_is_maintained_uphill():
    level_speed, uphill_speed = (
        np.interp(160, *simulate_closure(1.0, grade)[1][:2]) for grade in (0.0, 0.06)
    )
    np.testing.assert_allclose(uphill_speed, level_speed, atol=0.1)


@pytest.mark.parametrize(("mu", "grade"), [(0.18, 0.08), (0.12, 0.06), (0.08, 0.04)])
def test_momentum_is_sufficient_on_a_grade_above_the_traction_limit(mu, grade):
    assert simulate_closure(mu, grade)[0].outcome.passed.all()


def test_stalled_vehicle_does_not_roll_back():
    final_episode, (_, speed, _) = simulate_closure(0.5, 0.42)
    assert (
        final_episode.outcome.censored.all() and speed[-100:].min() > -0.05
    )  # locked tires creep at 0.04
