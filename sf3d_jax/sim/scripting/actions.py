"""Script actions, which modify an actor's setpoint. A later action overrides an earlier one."""

from typing import Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, abs_zero_subgradient, tree_where
from sf3d_jax.sim.scripting.setpoint import Delegation, Ramp, Setpoint, Shape
from sf3d_jax.sim.scripting.state import ScriptContext

MIN_RAMP_RATE = 1e-6  # lower bound, so that a rate of 0 holds the value
RAMP_END_TOLERANCE = 0.001  # s; prevents rounding error from extending a ramp by one tick
MIN_SPEED = 1e-3  # m/s, lower bound of a speed used as a divisor
MIN_OFFSET_DURATION = 1e-3  # s, lower bound of the duration of a distance-based offset ramp
# Peak acceleration of a 1 m move in 1 s. LINEAR uses the minimum over all profiles.
PEAK_ACCELERATION_FACTORS = {Shape.LINEAR: 4.0, Shape.CUBIC: 6.0, Shape.SINUSOIDAL: jnp.pi**2 / 2}


class Action(Protocol):
    """An action. It may also implement `SupportsPrepare`, `SupportsUpdate` and `SupportsFreeze`."""

    @property
    def actor(self) -> int: ...

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        """Return the updated `setpoint`. Changes to rows other than `actor` are discarded."""

    def running(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Array | bool:
        """Return whether the action that started at `start_tick` is still in progress."""


class SupportsPrepare(Protocol):
    def prepare_setpoint(self, setpoint: Setpoint) -> Setpoint:
        """Return `setpoint` with the optional fields that the action needs."""


class SupportsUpdate(Protocol):
    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        """Return the updated `setpoint`. Called at each tick in which the action runs."""


class SupportsFreeze(Protocol):
    def freeze_setpoint(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        """Return the updated `setpoint`. Called when the event is stopped while the action runs."""


class ChangeSpeed(struct.PyTreeNode):
    """Action that ramps an actor's speed to a target.

    Attributes:
        actor: The actor's index.
        speed: The target in m/s, or its offset if `relative_to` is set.
        seconds: The ramp duration in s. 0 gives a step.
        rate: The peak acceleration in m/s². Overrides `seconds` and `distance`.
        shape: The ramp's profile.
        relative_to: The index of an actor whose speed, times `factor`, is added to `speed`.
        distance: The ramp length in m. Overrides `seconds`.
        factor: The multiplier of the reference actor's speed. None means 1.
        continuous: Whether to update the target at every tick.
    """

    actor: int = struct.field(pytree_node=False)
    speed: Number
    seconds: Number = 0.0
    rate: Number | None = None
    shape: Shape = struct.field(pytree_node=False, default=Shape.LINEAR)
    relative_to: int | None = struct.field(pytree_node=False, default=None)
    distance: Number | None = None
    factor: Number | None = None
    continuous: bool = struct.field(pytree_node=False, default=False)

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        start_speed, end_speed = (
            setpoint.speed_ramp.evaluate_at(context.tick)[0],
            self._compute_target(context),
        )
        duration = self.seconds
        if self.distance is not None:  # the mean of every shape is (start_speed + end_speed) / 2
            duration = (
                2
                * self.distance
                / jnp.maximum(abs_zero_subgradient(start_speed + end_speed), MIN_SPEED)
            )
        return setpoint.replace(
            speed_ramp=_build_ramp(self, context, start_speed, end_speed, duration),
            controls_speed=True,
        )

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> Array:
        if self.continuous:
            return setpoint.speed_ramp.start_tick[self.actor] == start_tick
        return _is_ramp_active(setpoint.speed_ramp, context, start_tick)[self.actor]

    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        if not self.continuous:
            return setpoint
        return setpoint.replace(
            speed_ramp=setpoint.speed_ramp.replace(end_value=self._compute_target(context))
        )

    def freeze_setpoint(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(
            speed_ramp=Ramp.from_constant(setpoint.speed_ramp.evaluate_at(context.tick)[0])
        )

    def _compute_target(self, context: ScriptContext) -> Number:
        base_speed = 0.0 if self.relative_to is None else context.speed[self.relative_to]
        return (base_speed if self.factor is None else base_speed * self.factor) + self.speed


class ChangeOffset(struct.PyTreeNode):
    """Action that ramps an actor's lateral offset from its route to a target.

    Attributes:
        actor: The actor's index.
        offset: The target in m, positive to the left.
        seconds: The ramp duration in s. 0 gives a step.
        rate: The peak lateral speed in m/s. Overrides all other timing arguments.
        shape: The ramp's profile.
        distance: The distance traveled during the ramp, in m. Overrides `seconds`.
        acceleration: The peak lateral acceleration in m/s². Overrides `seconds` and `distance`.
    """

    actor: int = struct.field(pytree_node=False)
    offset: Number
    seconds: Number = 0.0
    rate: Number | None = None
    shape: Shape = struct.field(pytree_node=False, default=Shape.SINUSOIDAL)
    distance: Number | None = None
    acceleration: Number | None = None

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        start_offset = setpoint.compute_lateral_offset(context.tick)
        seconds = self.seconds
        if self.distance is not None:
            seconds = self._compute_duration(context, setpoint)
        if self.acceleration is not None:
            factor = PEAK_ACCELERATION_FACTORS[self.shape] / jnp.maximum(
                self.acceleration, MIN_RAMP_RATE
            )
            seconds = jnp.sqrt(factor * abs_zero_subgradient(self.offset - start_offset))
        ramp = _build_ramp(self, context, start_offset, self.offset, seconds)
        return setpoint.replace(offset_ramp=ramp, lateral_drift=0.0, controls_steering=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> Array:
        return _is_ramp_active(setpoint.offset_ramp, context, start_tick)[self.actor]

    def update_setpoint(
        self, context: ScriptContext, setpoint: Setpoint, start_tick: Array
    ) -> Setpoint:
        if self.distance is None:
            return setpoint
        seconds = jnp.maximum(self._compute_duration(context, setpoint), MIN_OFFSET_DURATION)
        return setpoint.replace(
            offset_ramp=setpoint.offset_ramp.rescale_duration(seconds, context.tick)
        )

    def freeze_setpoint(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(
            offset_ramp=Ramp.from_constant(setpoint.offset_ramp.evaluate_at(context.tick)[0])
        )

    def _compute_duration(self, context: ScriptContext, setpoint: Setpoint) -> Array:
        """Return the time to travel `distance` at the current speed."""
        assert self.distance is not None
        start_speed, end_speed = (
            setpoint.speed_ramp.evaluate_at(context.tick + tick_offset)[0] for tick_offset in (0, 1)
        )
        speed = jnp.where(context.dynamic, context.speed, (start_speed + end_speed) / 2)
        return self.distance / jnp.maximum(abs_zero_subgradient(speed), MIN_SPEED)


class Turn(struct.PyTreeNode):
    """Action that instantly sets the heading of `actor` to `bearing`, in rad from its route."""

    actor: int = struct.field(pytree_node=False)
    bearing: Number

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(relative_heading=self.bearing, controls_steering=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


class Place(struct.PyTreeNode):
    """Action that teleports an actor and makes it present.

    Attributes:
        actor: The actor's index.
        progress: The arc length along its route, in m.
        offset: The lateral offset in m, positive to the left.
        relative_to: The index of an actor on the same route, whose position is added.
    """

    actor: int = struct.field(pytree_node=False)
    progress: Number
    offset: Number = 0.0
    relative_to: int | None = struct.field(pytree_node=False, default=None)

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        progress, offset = self.progress, self.offset
        if self.relative_to is not None:
            progress += context.cursor.progress[self.relative_to]
            offset += context.cursor.offset[self.relative_to]
        offset_ramp = Ramp.from_constant(jnp.asarray(offset))
        setpoint = setpoint.replace(arc_length=progress, offset_ramp=offset_ramp, lateral_drift=0.0)
        return setpoint.replace(is_hidden=False, is_teleported=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


class Remove(struct.PyTreeNode):
    """Action that removes `actor` from the world until a `Place` action restores it."""

    actor: int = struct.field(pytree_node=False)

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(is_hidden=True)

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


class HandOver(struct.PyTreeNode):
    """Action that transfers control of `actor` from the script to its controller.

    Attributes:
        actor: The actor's index.
        pedals: Whether to transfer longitudinal control.
        steering: Whether to transfer lateral control.
    """

    actor: int = struct.field(pytree_node=False)
    pedals: bool = struct.field(pytree_node=False, default=True)
    steering: bool = struct.field(pytree_node=False, default=True)

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(
            controls_speed=setpoint.controls_speed & (not self.pedals),
            controls_steering=setpoint.controls_steering & (not self.steering),
        )

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


class DelegateControl(struct.PyTreeNode):
    """Enable or disable tracking of the script's speed or offset by the actor's controller.

    Unlike after `HandOver`, later actions change the controller's targets. The actor must be
    dynamic. A field that is None leaves that delegation unchanged.
    """

    actor: int = struct.field(pytree_node=False)
    pedals: bool | None = struct.field(pytree_node=False, default=True)
    steering: bool | None = struct.field(pytree_node=False, default=True)

    def prepare_setpoint(self, setpoint: Setpoint) -> Setpoint:
        return setpoint.replace(
            delegation=Delegation(*[jnp.zeros_like(setpoint.controls_speed)] * 2)
        )

    def begin(self, context: ScriptContext, setpoint: Setpoint) -> Setpoint:
        previous_delegation = setpoint.delegation
        assert previous_delegation is not None
        if self.pedals is False:
            constant_ramp = Ramp.from_constant(context.speed)
            setpoint = setpoint.replace(
                speed_ramp=tree_where(
                    previous_delegation.pedals, constant_ramp, setpoint.speed_ramp
                )
            )
        flags = {"pedals": self.pedals, "steering": self.steering}
        changes = {name: flag for name, flag in flags.items() if flag is not None}
        return setpoint.replace(delegation=previous_delegation.replace(**changes))

    def running(self, context: ScriptContext, setpoint: Setpoint, start_tick: Array) -> bool:
        return False


def _build_ramp(
    action: ChangeSpeed | ChangeOffset,
    context: ScriptContext,
    start_value: Array,
    end_value: Number,
    seconds: Number,
) -> Ramp:
    duration = jnp.asarray(seconds)
    if action.rate is not None:
        peak_rate = jnp.maximum(abs_zero_subgradient(action.rate), MIN_RAMP_RATE)
        duration = (
            action.shape.peak_rate_factor
            * abs_zero_subgradient(end_value - start_value)
            / peak_rate
        )
    # A step takes effect in the current tick.
    start_value = jnp.where(duration > 0, start_value, end_value)
    return Ramp(
        start_value, jnp.asarray(end_value), context.tick, duration, jnp.asarray(int(action.shape))
    )


def _is_ramp_active(ramp: Ramp, context: ScriptContext, start_tick: Array) -> Array:
    return (ramp.start_tick == start_tick) & (
        (1 - ramp.compute_phase(context.tick)) * ramp.duration > RAMP_END_TOLERANCE
    )
