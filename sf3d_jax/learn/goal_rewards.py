"""Reward terms of the goal task, based on SceneFactory. Dense terms scale with step duration."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.control.scenery import TTC_HORIZON, Scenery
from sf3d_jax.core.arrays import abs_zero_subgradient, min_leading_axis
from sf3d_jax.learn.rewards import RewardContext, Term, compute_action_rate_penalty
from sf3d_jax.sim.task import Failure

HALF_LANE_WIDTH, OFF_LANE_THRESHOLD = 1.75, 3.25  # m from the lane center
IDLE_SPEED, SPEED_LIMIT = 2.5, 12.0  # m/s
IMMINENT_TTC = 0.5  # s, the time to collision below which a TTC penalty is at its maximum


def compute_goal_reward(context: RewardContext) -> Array:
    return context.arrived * 1.0


def compute_collision_penalty(context: RewardContext) -> Array:
    return (context.failure == int(Failure.COLLISION)) * 1.0


def compute_road_edge_penalty(context: RewardContext) -> Array:
    return (context.failure == int(Failure.OFF_ROAD)) * 1.0


def compute_other_failure_penalty(context: RewardContext) -> Array:
    """Return 1 for a failure other than a collision or a road departure, else 0."""
    return context.failed - compute_collision_penalty(context) - compute_road_edge_penalty(context)


def compute_progress_reward(context: RewardContext) -> Array:
    """Return the distance (m) traveled in this step along the route to the goal."""
    return jnp.clip(context.advance, -60.0, 60.0) * context.seconds


def compute_lane_keeping_reward(context: RewardContext) -> Array:
    centering_score = jnp.exp(
        -((context.view.observation.route.cursor.offset / HALF_LANE_WIDTH) ** 2)
    )
    return (
        centering_score * (0.2 + 0.8 * jnp.maximum(context.view.heading.x, 0.0)) * context.seconds
    )


def compute_off_lane_penalty(context: RewardContext) -> Array:
    offset = context.view.observation.route.cursor.offset
    return (abs_zero_subgradient(offset) > OFF_LANE_THRESHOLD) * context.seconds


def compute_idle_penalty(context: RewardContext) -> Array:
    return (context.view.observation.ego.speed < IDLE_SPEED) * context.seconds


def compute_speeding_penalty(context: RewardContext) -> Array:
    """Return the excess over `SPEED_LIMIT` times the step duration, in m."""
    return jnp.maximum(context.view.observation.ego.speed - SPEED_LIMIT, 0.0) * context.seconds


def compute_vehicle_ttc_penalty(context: RewardContext) -> Array:
    neighbors = _get_scenery(context).others
    ttc = min_leading_axis(jnp.where(neighbors.position.x > 0, neighbors.ttc, TTC_HORIZON))
    return _compute_ttc_penalty(ttc, 0.35 / 0.10) * context.seconds


def compute_edge_ttc_penalty(context: RewardContext) -> Array:
    """Return the penalty for the time to cross a visible road edge at constant velocity."""
    scenery = _get_scenery(context)
    speed = context.view.observation.ego.speed
    position, direction = scenery.points.position, scenery.points.direction
    lateral_extent = abs_zero_subgradient(direction.y) * (scenery.sight.spacing / 2)
    is_intersecting = abs_zero_subgradient(position.y) < lateral_extent
    distance = position.x - direction.x * position.y / jnp.where(is_intersecting, direction.y, 1.0)
    is_relevant = scenery.seen & scenery.points.is_edge & is_intersecting & (distance > 0)
    ttc = jnp.where(is_relevant, distance / jnp.maximum(speed, 1e-3), TTC_HORIZON).min(axis=0)
    return _compute_ttc_penalty(ttc, 0.40 / 0.07) * context.seconds


def _compute_ttc_penalty(ttc: Array, max_penalty: float) -> Array:
    inverse_ttc = jnp.where(ttc < TTC_HORIZON, 1 / jnp.maximum(ttc, IMMINENT_TTC), 0.0)
    return jnp.where(ttc < IMMINENT_TTC, max_penalty, inverse_ttc)


def _get_scenery(context: RewardContext) -> Scenery:
    assert context.view.scenery is not None, "TTC reward terms require inputs.goal"
    return context.view.scenery


def build_goal_rewards() -> dict[str, Term]:
    return {
        "goal": Term(2.0, compute_goal_reward),
        "collision": Term(-3.0, compute_collision_penalty),
        "road_edge": Term(-3.0, compute_road_edge_penalty),
        "crash": Term(-3.0, compute_other_failure_penalty),
        "progress": Term(0.05, compute_progress_reward),
        "lane_keeping": Term(0.25, compute_lane_keeping_reward),
        "off_lane": Term(-0.5, compute_off_lane_penalty),
        "idle": Term(-0.3, compute_idle_penalty),
        "speeding": Term(-0.2, compute_speeding_penalty),
        "vehicle_ttc": Term(-0.4, compute_vehicle_ttc_penalty),
        "edge_ttc": Term(-0.05, compute_edge_ttc_penalty),
        "jerk": Term(-0.02, compute_action_rate_penalty),
    }
