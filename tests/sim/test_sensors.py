"""Tests of the road preview sensor: geometry, range, noise and latency."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from sf3d_jax import Actors, Command, LaneClosure, Scene, Sensor, Team, Vehicle, rollout
from sf3d_jax.sim.episode import build_observation, initialize_episode

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

CLOSURE = LaneClosure()
OPEN_LANE, CLOSING_LANE = 0, 1


class PreviewRecorder(struct.PyTreeNode):
    """A controller that coasts and stores its last preview in its memory."""

    sensor: Sensor | None = struct.field(pytree_node=False)
    period = 6

    def init(self, observation, key):
        return observation.preview

    def act(self, observation, memory, key):
        return Command(0.0, 0.0), observation.preview


def build_scene(x, lane, batch_shape=()):
    arc_length = jnp.full((1, *batch_shape), x + 150.0)
    actors = Actors.on_routes(
        CLOSURE.routes, jnp.array(lane), arc_length, jnp.array(10.0), jnp.ones(())
    )
    return Scene(
        CLOSURE.routes, actors, Vehicle(), jax.random.split(jax.random.key(0), batch_shape)
    )


def compute_preview(sensor, condition, scene):
    def read_preview():
        episode = initialize_episode(scene, condition, PreviewRecorder(sensor), CLOSURE.task())
        return build_observation(scene, condition, PreviewRecorder(sensor), episode).preview

    return jax.jit(read_preview)()


def test_readings_follow_the_route_across_the_patch_and_the_merge():
    sensor = Sensor(distances=(0, 15, 25, 55, 65))  # at x = 20, 35, 45, 75 and 85 m
    preview = compute_preview(
        sensor, CLOSURE.condition(mu=0.2, grade=0.05), build_scene(20, CLOSING_LANE)
    )
    np.testing.assert_allclose(preview.mu[:, 0], [1, 1, 0.2, 0.2, 1], atol=1e-6)
    blend = 3 * 0.25**2 - 2 * 0.25**3
    np.testing.assert_allclose(preview.grade[:, 0], [0, 0, 0.05 * blend, 0.05, 0.05], atol=4e-4)


def test_readings_beyond_the_range_are_dry_and_level():
    preview = compute_preview(
        Sensor(range=20), CLOSURE.condition(mu=0.2, grade=0.05), build_scene(62, CLOSING_LANE)
    )
    np.testing.assert_allclose(preview.mu[:, 0], [0.2, 0.2, 0.2, 1, 1, 1], atol=1e-6)
    assert (preview.grade[:3] > 0.04).all() and not preview.grade[3:].any()


def test_noise_has_the_configured_deviation_and_is_equal_across_conditions():
    sensor, scene = Sensor(mu_noise=0.1, grade_noise=0.02), build_scene(62, OPEN_LANE, (2000,))
    flat_preview, hill_preview = (
        compute_preview(sensor, CLOSURE.condition(grade=grade), scene) for grade in (0.0, 0.05)
    )
    np.testing.assert_allclose([flat_preview.mu.mean(), flat_preview.mu.std()], [1, 0.1], rtol=0.03)
    np.testing.assert_allclose(flat_preview.grade.std(), 0.02, rtol=0.03)
    np.testing.assert_allclose(hill_preview.grade - flat_preview.grade, 0.05, atol=1e-4)


@pytest.mark.slow
def test_delay_shifts_readings_and_each_team_member_gets_its_sensor_preview():
    team = Team(
        (*(PreviewRecorder(Sensor(delay=delay)) for delay in (0, 0.5, 0.25)), PreviewRecorder(None))
    )
    scene, condition = build_scene(0, OPEN_LANE), CLOSURE.condition(grade=0.05)

    def get_previews(episode):
        return [memory for _, memory in episode.controller_memory.members]

    run_rollout = jax.jit(
        lambda: rollout(scene, condition, team, CLOSURE.task(), 6, get_previews)[1]
    )
    current_preview, delayed_preview, interpolated_preview, no_preview = run_rollout()
    assert no_preview is None and np.ptp(current_preview.grade[:, 3]) > 0.04
    np.testing.assert_allclose(delayed_preview.grade[5:], current_preview.grade[:-5], atol=1e-6)
    np.testing.assert_allclose(
        interpolated_preview.grade[3:],
        (current_preview.grade[1:-2] + current_preview.grade[:-3]) / 2,
        atol=3e-4,
    )


@pytest.mark.parametrize(
    "invalid_settings", [{"distances": [10, 5]}, {"delay": -1}, {"distances": []}]
)
def test_invalid_sensor_settings_are_rejected(invalid_settings):
    with pytest.raises(ValueError, match=next(iter(invalid_settings))):
        Sensor(**invalid_settings)
