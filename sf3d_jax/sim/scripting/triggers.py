"""Event triggers: scalar quantities, threshold comparisons and logical combinations.

Actors and events are referenced by index. Numeric fields are scalars or `[*batch]`.
"""

import operator
from functools import reduce
from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, abs_zero_subgradient
from sf3d_jax.core.geometry.boxes import (
    NO_COLLISION_TIME,
    compute_separating_axes,
    compute_time_to_collision,
)
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.scripting.state import NO_TICK, ScriptContext

COMPARISON_TOLERANCE = 0.0001  # subtracted from thresholds to absorb rounding error


class Quantity(Protocol):
    """A value that `Above` and `Below` compare with a threshold."""

    def of(self, context: ScriptContext) -> Array:
        """Return the current value, `[*batch]`."""


class Trigger(Protocol):
    """A predicate that starts an `Event`."""

    def init(self, context: ScriptContext) -> Any:
        """Return the initial memory: any pytree of `[*batch]` arrays, or None."""

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        """Return whether the trigger is true at this tick, and the updated memory."""


class Time(struct.PyTreeNode):
    """Quantity: the elapsed time in s.

    Attributes:
        since: The index of the event from whose last start the time is measured. The value is
            negative until that event starts. None measures from the start of the episode.
    """

    since: int | None = struct.field(pytree_node=False, default=None)

    def of(self, context: ScriptContext) -> Array:
        event = None if self.since is None else context.event_states[self.since]
        start_tick = jnp.zeros((), int) if event is None else event.start_tick
        return jnp.where(
            start_tick == NO_TICK, -NO_COLLISION_TIME, (context.tick - start_tick) / TICK_RATE
        )


class Speed(struct.PyTreeNode):
    """Quantity: the longitudinal speed of `actor`, in m/s."""

    actor: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        return context.speed[self.actor]


class Progress(struct.PyTreeNode):
    """Quantity: the arc length of `actor` along its route, in m."""

    actor: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        return context.cursor.progress[self.actor]


class Gap(struct.PyTreeNode):
    """Quantity: the gap between the boxes of `actor` and `other` along the heading of `actor`.

    The gap is in m, and negative if the boxes overlap in that direction.
    """

    actor: int = struct.field(pytree_node=False)
    other: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        return compute_separating_axes(context.get_box(self.actor), context.get_box(self.other))[
            0
        ].gap


class Headway(struct.PyTreeNode):
    """Quantity: the `Gap` between `actor` and `other` divided by the speed of `actor`, in s."""

    actor: int = struct.field(pytree_node=False)
    other: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        speed = jnp.maximum(abs_zero_subgradient(context.speed[self.actor]), 1e-3)
        return Gap(self.actor, self.other).of(context) / speed


class TimeToCollision(struct.PyTreeNode):
    """Quantity: the time to collision of `actor` and `other` at constant velocities, in s."""

    actor: int = struct.field(pytree_node=False)
    other: int = struct.field(pytree_node=False)

    def of(self, context: ScriptContext) -> Array:
        return compute_time_to_collision(context.get_box(self.actor), context.get_box(self.other))


class Above(struct.PyTreeNode):
    """Trigger that is true while `quantity` is at least `value`."""

    quantity: Quantity
    value: Number

    def init(self, context: ScriptContext) -> None:
        return None

    def check(self, context: ScriptContext, memory: None) -> tuple[Array, None]:
        return self.quantity.of(context) >= self.value - COMPARISON_TOLERANCE, None


class Below(struct.PyTreeNode):
    """Trigger that is true while `quantity` is less than `value`."""

    quantity: Quantity
    value: Number

    def init(self, context: ScriptContext) -> None:
        return None

    def check(self, context: ScriptContext, memory: None) -> tuple[Array, None]:
        return self.quantity.of(context) < self.value - COMPARISON_TOLERANCE, None


class Finished(struct.PyTreeNode):
    """Trigger that is true once the event at index `event` has started and then ended."""

    event: int = struct.field(pytree_node=False)

    def init(self, context: ScriptContext) -> None:
        return None

    def check(self, context: ScriptContext, memory: None) -> tuple[Array, None]:
        return context.event_states[self.event].end_tick != NO_TICK, None


class Joined(struct.PyTreeNode):
    """Trigger that combines `triggers` with logical AND, or with logical OR if `either` is set."""

    triggers: tuple[Trigger, ...]
    either: bool = struct.field(pytree_node=False, default=False)

    def init(self, context: ScriptContext) -> Any:
        return tuple(trigger.init(context) for trigger in self.triggers)

    def check(self, context: ScriptContext, memory: Any) -> tuple[Array, Any]:
        pairs = zip(self.triggers, memory, strict=True)
        results = [trigger.check(context, trigger_memory) for trigger, trigger_memory in pairs]
        values, memory = zip(*results, strict=True)
        return reduce(operator.or_ if self.either else operator.and_, values), memory


def after(seconds: Number, since: int | None = None) -> Above:
    """Create a trigger that is true once a delay has elapsed.

    Args:
        seconds: The delay in s, a scalar or `[*batch]`.
        since: The index of the event whose last start begins the delay. None uses time 0.

    Returns:
        The trigger `Above(Time(since), seconds)`.
    """
    return Above(Time(since), seconds)
