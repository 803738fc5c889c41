"""The `Term` record and the default reward terms. The paper does not specify reward terms."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.features import Features
from sf3d_jax.control.frenet_neighbors import MAX_SECTOR_GAP
from sf3d_jax.core.arrays import Number, min_leading_axis, to_leading_axis
from sf3d_jax.sim.physics.vehicle import GRAVITY

SPEED_LIMIT = 17.0  # m/s
STOPPING_DISTANCE = 35.0  # m, the braking distance that defines the safe speed
SAFE_GAP, SAFE_HEADWAY = 3.0, 0.8  # m and s, define the minimum unpenalized following distance
TARGET_GAP, TARGET_HEADWAY = 5.0, 1.5  # m and s, define the target speed behind a leader
FORWARD_SECTOR_COUNT = 3  # sectors 0 to 2 are ahead of the vehicle
MERGE_SLACK = 0.15  # m added to the gap per meter of distance to the merge point


class RewardContext(struct.PyTreeNode):
    """Reward inputs at the end of a step, `[vehicle, *batch]`, including privileged road state."""

    view: Features  # `last_action` holds the action of this step
    previous_action: Array  # [2, vehicle, *batch], the action of the previous step
    advance: Array  # m/s, progress along the route during the step
    mu: Array  # surface friction coefficient under the vehicle's center
    failed: Array  # bool, the agent became invalid in this step
    failure: Array  # int, the `Failure` code of that event
    arrived: Array  # bool, the agent reached its goal in this step and was removed
    seconds: float = struct.field(pytree_node=False)  # s, step duration


class Term(struct.PyTreeNode):
    """A weighted reward term. The step reward is the sum of `weight * function(context)`.

    Attributes:
        weight: Scalar multiplier, negative for a penalty.
        function: Maps a `RewardContext` to the unweighted value, shape `[vehicle, *batch]`.
    """

    weight: Number
    function: Callable[[RewardContext], Array] = struct.field(pytree_node=False)


def compute_safe_speed(context: RewardContext) -> Array:
    return jnp.minimum(
        _get_cruise_speed(context), jnp.sqrt(2 * STOPPING_DISTANCE * GRAVITY * context.mu)
    )


def compute_speed_reward(context: RewardContext) -> Array:
    """Return 1 minus the deficit from the target speed, as a fraction of the cruise speed.

    Friction and the forward gap limit the target speed. A raw progress reward would be highest in
    uncongested worlds. The critic cannot observe congestion, so it would assign high values to
    large gaps and bias the policy toward excessive following distances.
    """
    target_speed = (min_leading_axis(_compute_forward_gaps(context)) - TARGET_GAP) / TARGET_HEADWAY
    target_speed = jnp.clip(target_speed, 0.0, compute_safe_speed(context))
    return 1 - jnp.maximum(target_speed - context.advance, 0.0) / _get_cruise_speed(context)


def compute_speeding_penalty(context: RewardContext) -> Array:
    speed_ratio = context.view.observation.ego.speed / compute_safe_speed(context)
    return _saturate_penalty(jnp.maximum(speed_ratio - 1, 0) * 2)


def compute_lateral_offset_penalty(context: RewardContext) -> Array:
    return _saturate_penalty(jnp.abs(context.view.observation.route.cursor.offset) / 2)


def compute_lateral_speed_penalty(context: RewardContext) -> Array:
    return _saturate_penalty(context.view.observation.ego.lateral_speed**2)


def compute_headway_penalty(context: RewardContext) -> Array:
    """Return the gap deficit as a fraction of the safe following distance."""
    speed = jnp.maximum(context.view.observation.ego.speed, 0.0)
    closing_speed = jnp.maximum(-context.view.nearest.speed[:FORWARD_SECTOR_COUNT], 0.0)
    deceleration = jnp.clip(0.5 * GRAVITY * context.mu, 0.05, 3.0)
    safe_gap = SAFE_GAP + SAFE_HEADWAY * speed + closing_speed**2 / (2 * deceleration)
    return 1 - jnp.clip(min_leading_axis(_compute_forward_gaps(context) / safe_gap), -0.5, 1.0)


def compute_action_penalty(context: RewardContext) -> Array:
    return (context.view.last_action**2).sum(axis=0)


def compute_action_rate_penalty(context: RewardContext) -> Array:
    return ((context.view.last_action - context.previous_action) ** 2).sum(axis=0)


def compute_failure_penalty(context: RewardContext) -> Array:
    return context.failed * 1.0


def _get_cruise_speed(context: RewardContext) -> Number:
    cruise_speed = context.view.observation.route.cruise_speed
    return SPEED_LIMIT if cruise_speed is None else cruise_speed


def _compute_forward_gaps(context: RewardContext) -> Array:
    """Return the gap (m) to the leader and to merging vehicles in the adjacent forward sectors."""
    nearest_neighbors, route = context.view.nearest, context.view.observation.route
    gap = nearest_neighbors.gap[:FORWARD_SECTOR_COUNT]
    is_ego_lane = to_leading_axis([True, False, False], route.to_merge)
    slack = jnp.where(is_ego_lane, 0.0, MERGE_SLACK * jnp.maximum(route.to_merge, 0.0))
    is_relevant = (gap < MAX_SECTOR_GAP) & (
        is_ego_lane | (nearest_neighbors.joins[:FORWARD_SECTOR_COUNT] > 0)
    )
    return jnp.where(is_relevant, gap + slack, 1e6)


def _saturate_penalty(excess: Array) -> Array:
    """Map `excess` to [0, 1), so that the penalty for a skid stays below the failure penalty."""
    return excess / (1 + excess)


def build_default_rewards() -> dict[str, Term]:
    return {
        "pace": Term(0.1, compute_speed_reward),
        "speeding": Term(-0.2, compute_speeding_penalty),
        "off_route": Term(-0.1, compute_lateral_offset_penalty),
        "skidding": Term(-0.05, compute_lateral_speed_penalty),
        "crowding": Term(-0.3, compute_headway_penalty),
        "effort": Term(-0.03, compute_action_penalty),
        "jerk": Term(-0.01, compute_action_rate_penalty),
        "failure": Term(-8.0, compute_failure_penalty),
    }
