"""Metrics of a PPO update."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.learn.transitions import Transition
from sf3d_jax.sim.task import Failure


class UpdateMetrics(struct.PyTreeNode):
    """Metrics of one update. Rewards and losses are means over agent decisions."""

    decision_count: Array  # int
    episode_count: Array  # int, completed agent episodes
    failure_counts: dict[str, Array]  # int, completed episodes per failure type
    reward: Array
    reward_terms: dict[str, Array]
    losses: dict[str, Array]  # value_loss, entropy, kl and clipped
    extras: Any = None  # result of `PPO.compute_extras`


def compute_update_metrics(
    transitions: Transition, losses: dict[str, Array], sum_over_devices: Callable[[Any], Any]
) -> UpdateMetrics:
    time_step = transitions.time_step
    failures = {
        failure_kind.name.lower(): time_step.failure == int(failure_kind)
        for failure_kind in Failure
        if failure_kind
    }
    event_masks = transitions.active, time_step.terminated | time_step.truncated, failures
    sums = sum_over_devices(
        jax.tree.map(jnp.sum, (event_masks, (time_step.reward, time_step.terms)))
    )
    (decision_count, episode_count, failures), rewards = sums
    reward, terms = jax.tree.map(
        lambda reward_sum: reward_sum / jnp.maximum(decision_count, 1), rewards
    )
    return UpdateMetrics(decision_count, episode_count, failures, reward, terms, losses)
