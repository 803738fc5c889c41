"""Tests of `Environment` on lane-closure worlds, with `rollout` as the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import sf3d_jax as sf3d
from sf3d_jax.control.features import convert_action_to_command

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

CLOSURE = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=4, closing=2))
KEYS = jax.random.split(jax.random.key(0), 8)
STEP_COUNT, MAX_STEPS = 70, 60
CRUISE_ACTION, SWERVE_ACTION = (0.1, 0.0), (0.3, -0.6)


class LaneClosureWorlds(struct.PyTreeNode):
    def draw(self, key):
        return sf3d.draw(
            lambda world_key, shape: jax.random.randint(world_key, shape, 0, 10**5), key
        )

    def build(self, seeds):
        return sf3d.World(CLOSURE.scene(seeds), CLOSURE.condition(), CLOSURE.task())


ENV = sf3d.Environment(LaneClosureWorlds(), seconds=MAX_STEPS / 10)
ENV = ENV.replace(rewards=ENV.rewards | {"custom": sf3d.Term(2.0, lambda context: context.advance)})


@jax.jit
def scan_steps(actions):
    def step_environment(state, _):
        state, time_step = ENV.step(state, actions)
        return state, (state.world_sample, state.episode.state.motion.position.x, time_step)

    state, initial_step = ENV.reset(KEYS)
    return initial_step, *jax.lax.scan(step_environment, state, length=STEP_COUNT)[1]


def run_steps(*actions):
    """Apply one constant action per vehicle. Result fields are `[step, vehicle, world]`."""
    return jax.device_get(scan_steps(np.broadcast_to(np.array(actions)[:, None], (4, 8, 2))))


def test_step_matches_rollout():
    class ConstantController(struct.PyTreeNode):
        period = 6

        def init(self, observation, key):
            return None

        def act(self, observation, memory, key):
            return convert_action_to_command(jnp.array(CRUISE_ACTION), observation.ego), None

    _, seeds, x, _ = run_steps(*[CRUISE_ACTION] * 4)
    world = LaneClosureWorlds().build(seeds[0])
    run_rollout = jax.jit(
        lambda: sf3d.rollout(world.scene, world.condition, ConstantController(), world.task, 6)[0]
    )
    np.testing.assert_allclose(x[MAX_STEPS - 1], run_rollout().state.motion.position.x, atol=1e-4)


def test_time_limit_truncates_with_the_final_observation_and_then_resets():
    initial_step, seeds, _, time_steps = run_steps(*[CRUISE_ACTION] * 4)
    assert not time_steps.terminated.any()
    assert time_steps.truncated[MAX_STEPS - 1].all() and time_steps.truncated.sum() == 32
    speed = time_steps.observation[..., 0]
    np.testing.assert_allclose(
        speed[MAX_STEPS - 1], 2 * speed[MAX_STEPS - 2] - speed[MAX_STEPS - 3], atol=1e-3
    )
    assert not time_steps.active[MAX_STEPS - 1].any() and time_steps.active[MAX_STEPS].all()
    assert not time_steps.reward[MAX_STEPS].any() and not initial_step.reward.any()
    assert len({*seeds[0], *seeds[MAX_STEPS]}) == 16


def test_failure_terminates_one_agent_once_and_stops_its_vehicle():
    _, _, x, time_steps = run_steps(CRUISE_ACTION, CRUISE_ACTION, CRUISE_ACTION, SWERVE_ACTION)
    time_steps = jax.tree.map(lambda field: field[:MAX_STEPS], time_steps)
    assert (time_steps.terminated[:, 3].sum(axis=0) == 1).all() and not time_steps.truncated[
        :, 3
    ].any()
    assert set(time_steps.failure[time_steps.terminated]) == {sf3d.Failure.OFF_ROAD}
    np.testing.assert_array_equal(time_steps.terms["failure"], -8.0 * time_steps.terminated)
    was_terminated = np.cumsum(time_steps.terminated, axis=0) - time_steps.terminated > 0
    assert (
        not time_steps.reward[was_terminated].any() and not time_steps.active[was_terminated].any()
    )
    assert time_steps.truncated[-1, :3].all()
    np.testing.assert_allclose(x[MAX_STEPS - 1, 3], x[MAX_STEPS - 2, 3], atol=0.01)


def test_nan_actions_cause_faults_and_exceeding_the_quorum_truncates_the_other_agents():
    *_, time_steps = run_steps(CRUISE_ACTION, *[(np.nan, 0.0)] * 3)
    assert (time_steps.failure[0, 1:] == sf3d.Failure.FAULT).all() and time_steps.truncated[
        0, 0
    ].all()
    assert np.isfinite(time_steps.observation).all() and np.isfinite(time_steps.reward).all()
    assert time_steps.active[1].all()


def test_reward_is_the_sum_of_builtin_and_custom_terms():
    _, _, x, time_steps = run_steps(*[CRUISE_ACTION] * 4)
    np.testing.assert_allclose(time_steps.reward, sum(time_steps.terms.values()), atol=1e-5)
    speed = np.diff(x[:MAX_STEPS, :2], axis=0) / 0.1
    np.testing.assert_allclose(time_steps.terms["custom"][1:MAX_STEPS, :2], 2 * speed, atol=0.01)
    np.testing.assert_allclose(time_steps.terms["effort"][0], -0.03 * 0.1**2, rtol=1e-5)


def test_out_of_range_actions_are_clipped():
    np.testing.assert_array_equal(run_steps(*[(5.0, 0.0)] * 4)[2], run_steps(*[(1.0, 0.0)] * 4)[2])


def test_action_with_the_wrong_shape_is_rejected():
    state = jax.eval_shape(ENV.reset, jax.random.split(jax.random.PRNGKey(0), 8))[0]
    with pytest.raises(sf3d.InputError, match=r"shape \(4, 8, 2\), not \(8, 4, 2\)"):
        jax.eval_shape(ENV.step, state, np.zeros((8, 4, 2)))
