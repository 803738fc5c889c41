"""Rollout collection and generalized advantage estimation."""

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.network import TRAINING_PRECISION
from sf3d_jax.control.policy import Policy
from sf3d_jax.core.arrays import Number, fold_in
from sf3d_jax.learn import action_distribution
from sf3d_jax.learn.environment import Environment, EnvState, TimeStep


class RunnerState(struct.PyTreeNode):
    """The environment and policy state that is carried between updates."""

    env_state: EnvState
    observation: Array  # [vehicle, world, input]
    memory: Array | None  # [vehicle, world, unit], the policy's GRU state
    key: Array  # [world], for the next actions


class Transition(struct.PyTreeNode):
    """Fields are `[time, vehicle, world, ...]`."""

    observation: Array
    memory: Array | None  # the GRU state before this observation
    active: Array  # bool; the other fields are invalid where this is false
    action_sample: Array  # the action, rescaled to [0, 1]
    log_prob: Array
    time_step: TimeStep  # without its observation


def collect_transitions(
    env: Environment, policy: Policy, runner: RunnerState, step_count: int
) -> tuple[RunnerState, Transition]:
    """Run `policy` in `env` for `step_count` steps from `runner`, with sampled actions."""

    def collect_transition(runner: RunnerState, _: None) -> tuple[RunnerState, Transition]:
        observation, memory, active_mask = (
            runner.observation,
            runner.memory,
            runner.env_state.active,
        )
        outputs, next_memory = policy.network.run(
            policy.weights, observation[None], memory, active_mask[None], TRAINING_PRECISION
        )
        sample = action_distribution.sample_actions(outputs[0], fold_in(runner.key, 0))
        env_state, time_step = env.step(runner.env_state, 2 * sample - 1)
        log_prob = action_distribution.compute_log_prob(outputs[0], sample)
        runner = RunnerState(env_state, time_step.observation, next_memory, fold_in(runner.key, 1))
        time_step = time_step.replace(observation=None)
        return runner, Transition(observation, memory, active_mask, sample, log_prob, time_step)

    return jax.lax.scan(collect_transition, runner, length=step_count)


def compute_advantages(
    time_step: TimeStep, active_mask: Array, values: Array, discount: Number, trace_decay: Number
) -> Array:
    """Compute generalized advantage estimates. `values` has one more time step than `active_mask`.

    A truncated step returns the final observation, whose value is used for bootstrapping. The agent
    is inactive in the following step, which ends the trace.
    """
    chex.assert_equal_shape([active_mask, values[1:]])
    td_error = (
        time_step.reward + discount * jnp.where(time_step.terminated, 0.0, values[1:]) - values[:-1]
    )

    def accumulate_advantage(
        next_advantage: Array, step_inputs: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        td_error, active_mask = step_inputs
        advantage = jnp.where(active_mask, td_error + discount * trace_decay * next_advantage, 0.0)
        return advantage, advantage

    return jax.lax.scan(
        accumulate_advantage, jnp.zeros_like(values[0]), (td_error, active_mask), reverse=True
    )[1]
