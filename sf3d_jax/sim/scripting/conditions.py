"""Trigger combinators (edge, delay, duration, negation) and quantities of events and actors."""

import operator
from functools import reduce
from typing import Any, Literal

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, abs_zero_subgradient
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS
from sf3d_jax.sim.road.path import sample_path_tables
from sf3d_jax.sim.scripting.state import NO_TICK, Odometry, ScriptContext
from sf3d_jax.sim.scripting.triggers import Trigger

# "whole" selects the magnitude.
VectorComponent = Literal["longitudinal", "lateral", "whole"]
DELAY_QUEUE_LENGTH = 4  # maximum number of pending transitions in a `DelayedTrigger`


class EdgeTrigger(struct.PyTreeNode):
    """True on a rising or falling edge of `trigger`. By default, tick 0 has no edge."""

    trigger: Trigger
    rising: bool = struct.field(pytree_node=False, default=True)
    falling: bool = struct.field(pytree_node=False, default=False)
    # treat `trigger` as false before tick 0, which allows an edge at tick 0
    initially_false: bool = struct.field(pytree_node=False, default=False)

    def init(self, context: ScriptContext) -> Any:
        return jnp.zeros(context.tick.shape, bool), self.trigger.init(context)

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        is_true, inner_memory = self.trigger.check(context, memory[1])
        has_changed = (is_true != memory[0]) & ((context.tick > 0) | self.initially_false)
        current_value = jnp.broadcast_to(is_true, context.tick.shape)
        return has_changed & jnp.where(is_true, self.rising, self.falling), (
            current_value,
            inner_memory,
        )


class DelayedTrigger(struct.PyTreeNode):
    """The value of `trigger` delayed by `seconds`. A full queue defers further transitions."""

    trigger: Trigger
    seconds: Number

    def init(self, context: ScriptContext) -> Any:
        all_false = jnp.zeros(context.tick.shape, bool)
        due_ticks = (context.tick * 0 + NO_TICK,) * DELAY_QUEUE_LENGTH
        return all_false, all_false, due_ticks, self.trigger.init(context)

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        last_input, output, due_ticks, inner_memory = memory
        is_true, inner_memory = self.trigger.check(context, inner_memory)
        is_pending = is_true != last_input
        queue = []
        due_tick = context.tick + jnp.ceil(self.seconds * TICK_RATE - 0.01).astype(int)
        for queued_tick in due_ticks:
            queue.append(jnp.where(is_pending & (queued_tick == NO_TICK), due_tick, queued_tick))
            is_pending &= queued_tick != NO_TICK
        is_due = (queue[0] != NO_TICK) & (queue[0] <= context.tick)
        pairs = zip([*queue[1:], jnp.asarray(NO_TICK)], queue, strict=True)
        due_ticks = tuple(jnp.where(is_due, *pair) for pair in pairs)
        output = output ^ is_due
        return output, (jnp.where(is_pending, last_input, is_true), output, due_ticks, inner_memory)


class SustainedTrigger(struct.PyTreeNode):
    """True if `trigger` has been continuously true for `seconds`."""

    trigger: Trigger
    seconds: Number

    def init(self, context: ScriptContext) -> Any:
        return jnp.zeros_like(context.tick), self.trigger.init(context)

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        is_true, inner_memory = self.trigger.check(context, memory[1])
        tick_count = jnp.where(is_true, memory[0] + 1, 0)
        return is_true & (tick_count > self.seconds * TICK_RATE + 0.99), (tick_count, inner_memory)


class NegatedTrigger(struct.PyTreeNode):
    trigger: Trigger

    def init(self, context: ScriptContext) -> Any:
        return self.trigger.init(context)

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        is_true, memory = self.trigger.check(context, memory)
        return ~is_true, memory


class OdometryTrigger(struct.PyTreeNode):
    """Evaluates `trigger` with the odometry that `TraveledDistance` and `Acceleration` require."""

    trigger: Trigger

    def init(self, context: ScriptContext) -> Any:
        return jnp.zeros_like(context.speed), context.box.velocity, self.trigger.init(context)

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        distance, previous_velocity, inner_memory = memory
        velocity = context.box.velocity
        doubled_mean_speed = (previous_velocity + velocity).length()
        distance += doubled_mean_speed * (context.present & (context.tick > 0)) * (TICK_SECONDS / 2)
        odometry = Odometry(distance, (velocity - previous_velocity) * TICK_RATE)
        is_true, inner_memory = self.trigger.check(context.replace(odometry=odometry), inner_memory)
        return is_true, (distance, velocity, inner_memory)


class ConstantQuantity(struct.PyTreeNode):
    value: Number

    def of(self, context: ScriptContext) -> Array:
        return jnp.asarray(self.value)


class EventStateIndicator(struct.PyTreeNode):
    """An indicator, 0 or 1, of the `EventState` attribute `attribute_name`.

    For a flag, it is 1 while the flag is set. For a tick, it is 1 at `delay_ticks` after that tick.
    """

    event: int = struct.field(pytree_node=False)
    attribute_name: str = struct.field(pytree_node=False)
    delay_ticks: int = struct.field(pytree_node=False, default=0)

    def of(self, context: ScriptContext) -> Array:
        event_state = context.event_states[self.event]
        if self.attribute_name in ("is_running", "is_complete", "is_standby"):
            return getattr(event_state, self.attribute_name) * 1.0
        tick = getattr(event_state, self.attribute_name)
        return ((tick != NO_TICK) & (tick + self.delay_ticks == context.tick)) * 1.0


class PresenceIndicator(struct.PyTreeNode):
    """1 while all of `actors` are present."""

    actors: tuple[int, ...] = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        return reduce(operator.and_, (context.present[actor] for actor in self.actors)) * 1.0


class TraveledDistance(struct.PyTreeNode):
    actor: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        assert context.odometry is not None, "the trigger must be wrapped in `OdometryTrigger`"
        return context.odometry.distance[self.actor]


class Acceleration(struct.PyTreeNode):
    actor: int = struct.field(pytree_node=False)
    component: VectorComponent = struct.field(pytree_node=False, default="longitudinal")

    def of(self, context: ScriptContext) -> Array:
        assert context.odometry is not None, "the trigger must be wrapped in `OdometryTrigger`"
        return _get_component(context.odometry.acceleration, context, self.component)[self.actor]


class Velocity(struct.PyTreeNode):
    """A velocity component of `actor` in m/s, relative to the actor `other` if set.

    The relative magnitude (`"whole"`) is the difference of the two speeds.
    """

    actor: int = struct.field(pytree_node=False)
    component: VectorComponent = struct.field(pytree_node=False, default="whole")
    other: int | None = struct.field(pytree_node=False, default=None)

    def of(self, context: ScriptContext) -> Array:
        velocity = context.box.velocity
        if self.component == "whole":
            speed = abs_zero_subgradient(context.speed)
            return speed[self.actor] - (0.0 if self.other is None else speed[self.other])
        if self.other is not None:
            velocity -= context.get_box(self.other).velocity
        return _get_component(velocity, context, self.component)[self.actor]


class DistancePastRoadEnd(struct.PyTreeNode):
    """The distance of `actor` beyond the end of its road, in m."""

    actor: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        return context.cursor.progress[self.actor] - context.sample_lanes(self.actor).end_arc_length


class OffRoadDistance(struct.PyTreeNode):
    """The lateral distance of `actor` outside the drivable area, in m."""

    actor: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        roadway, cursor = context.routes.roadway, context.cursor
        assert roadway is not None
        right_edge, left_edge = sample_path_tables(
            (roadway.right, roadway.left), context.route, cursor.progress
        )[0]
        return jnp.maximum(cursor.offset - left_edge, right_edge - cursor.offset)[self.actor]


def _get_component(vector: Vec2, context: ScriptContext, component: VectorComponent) -> Array:
    local_vector = vector.seen_from(context.box.heading)
    return {
        "longitudinal": local_vector.x,
        "lateral": local_vector.y,
        "whole": local_vector.length(),
    }[component]
