"""Lateral actions whose target is a lane, an offset within a lane, or another actor."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.sim.road.lane_table import SIDE_LANE_COUNT
from sf3d_jax.sim.scripting.actions import ChangeOffset
from sf3d_jax.sim.scripting.setpoint import Setpoint
from sf3d_jax.sim.scripting.state import ScriptContext


class ChangeLane(struct.PyTreeNode):
    """Change to lane `target_lane`, or `target_lane` lanes left of the lane of `reference_actor`.

    `offset_action` defines the transition. Its offset is measured from the target lane's center, in
    the direction of increasing road coordinate t.
    """

    offset_action: ChangeOffset
    target_lane: Number
    reference_actor: int | None = struct.field(pytree_node=False, default=None)

    @property
    def actor(self) -> int:
        return self.offset_action.actor

    def prepare_setpoint(self, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(lane_center_offset=jnp.zeros_like(setpoint.arc_length))

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        lanes = context.sample_lanes(self.actor)
        lane_delta = lanes.direction_sign * (self.target_lane - lanes.lane_index)
        if self.reference_actor is not None:
            cursor = context.project_actor(self.actor, self.reference_actor)
            alignment = context.get_box(self.reference_actor).heading.dot(cursor.nearest.tangent)
            lane_delta = find_relative_lane(context, self.actor, cursor.progress, cursor.offset)
            lane_delta += jnp.where(alignment < -0.1, -self.target_lane, self.target_lane)
        center = compute_lane_center(lanes.boundaries, lane_delta)
        action = self.offset_action.replace(
            offset=center + lanes.direction_sign * self.offset_action.offset
        )
        return action.begin(context, setpoint).replace(lane_center_offset=center)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> Array:
        return self.offset_action.running(context, setpoint, start_tick)

    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        return self.offset_action.update_setpoint(context, setpoint, start_tick)

    def freeze_setpoint(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return self.offset_action.freeze_setpoint(context, setpoint)


class ChangeLaneOffset(struct.PyTreeNode):
    """Move to `offset_action.offset` from the lane center or `reference_actor`, along increasing t.

    The lane is the target of the actor's last `ChangeLane`, or else the lane of its route.
    """

    offset_action: ChangeOffset
    reference_actor: int | None = struct.field(pytree_node=False, default=None)
    # track the target until another action overrides it
    continuous: bool = struct.field(pytree_node=False, default=False)

    @property
    def actor(self) -> int:
        return self.offset_action.actor

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return self.offset_action.replace(offset=self._compute_target(context, setpoint)).begin(
            context, setpoint
        )

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> Array:
        if self.continuous:
            return setpoint.offset_ramp.start_tick[self.actor] == start_tick
        return self.offset_action.running(context, setpoint, start_tick)

    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        if not self.continuous:
            return setpoint
        ramp = setpoint.offset_ramp.replace(end_value=self._compute_target(context, setpoint))
        return setpoint.replace(offset_ramp=ramp)

    def freeze_setpoint(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return self.offset_action.freeze_setpoint(context, setpoint)

    def _compute_target(self, context: ScriptContext, setpoint: Setpoint) -> Array:
        base_offset = (
            0.0 if setpoint.lane_center_offset is None else setpoint.lane_center_offset[self.actor]
        )
        if self.reference_actor is not None:
            base_offset = context.project_actor(self.actor, self.reference_actor).offset
        sign = context.sample_lanes(self.actor).direction_sign
        return base_offset + sign * self.offset_action.offset


def find_relative_lane(context: ScriptContext, actor: int, progress: Array, offset: Array) -> Array:
    """Return the lane at (`progress`, `offset`), counted leftward from the route of `actor`."""
    boundaries = context.sample_lanes(actor, progress).boundaries
    return sum((offset > boundary for boundary in boundaries[1:-1]), jnp.asarray(-SIDE_LANE_COUNT))


def compute_lane_center(boundaries: tuple[Array, ...], lane_delta: Array) -> Array:
    clipped_delta = jnp.clip(jnp.round(lane_delta), -SIDE_LANE_COUNT, SIDE_LANE_COUNT)
    index = clipped_delta.astype(int) + SIDE_LANE_COUNT
    return jnp.take_along_axis(jnp.stack(boundaries), jnp.stack([index, index + 1]), axis=0).mean(0)
