"""Actions that track piecewise-constant speed and offset profiles, such as an adversary's."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, tree_where
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.scripting.setpoint import Ramp, Setpoint
from sf3d_jax.sim.scripting.state import ScriptContext

UNLIMITED_REPETITIONS = 2**30  # `Event.times` of an event that starts at every tick
PLAN_DECISION_TICKS = 24  # ticks per profile segment
MAX_KINEMATIC_ACCELERATION = 3.0  # m/s², limit for kinematic actors
OFFSET_RAMP_DURATION = 1.0  # s, duration of the transition to a new offset


class TrackSpeedProfile(struct.PyTreeNode):
    """Track the current entry of `speeds` for one tick, rate-limited for a kinematic actor."""

    actor: int = struct.field(pytree_node=False)
    speeds: Array  # [segment, *batch] m/s
    start_ticks: Array  # [segment, *batch], increasing

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        target_speed = _get_segment_value(self.speeds, self.start_ticks, context.tick)
        max_change = MAX_KINEMATIC_ACCELERATION * TICK_SECONDS
        kinematic_speed = context.speed + jnp.clip(
            target_speed - context.speed, -max_change, max_change
        )
        ramp = Ramp.from_constant(jnp.where(context.dynamic, target_speed, kinematic_speed))
        return setpoint.replace(speed_ramp=ramp, controls_speed=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


class TrackOffsetProfile(struct.PyTreeNode):
    """At each of `start_ticks`, start a ramp to the corresponding offset from the route."""

    actor: int = struct.field(pytree_node=False)
    offsets: Array  # [segment, *batch] m
    start_ticks: Array  # [segment, *batch]
    max_lateral_speed_ratio: Number = 0.3  # lateral speed divided by speed

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        start_offset = setpoint.offset_ramp.evaluate_at(context.tick)[0]
        max_change = self.max_lateral_speed_ratio * OFFSET_RAMP_DURATION * context.speed
        change = _get_segment_value(self.offsets, self.start_ticks, context.tick) - start_offset
        ramp = Ramp.from_constant(start_offset).replace(
            end_value=start_offset + jnp.clip(change, -jnp.abs(max_change), jnp.abs(max_change)),
            start_tick=context.tick,
            duration=OFFSET_RAMP_DURATION,
        )
        offset_ramp = tree_where(
            (self.start_ticks == context.tick).any(0), ramp, setpoint.offset_ramp
        )
        return setpoint.replace(offset_ramp=offset_ramp, controls_steering=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


def _get_segment_value(values: Array, start_ticks: Array, tick: Array) -> Array:
    index = jnp.maximum((start_ticks <= tick).sum(0) - 1, 0)
    return jnp.take_along_axis(values, index[None], 0, mode="clip")[0]
