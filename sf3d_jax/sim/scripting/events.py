"""`Event` and `Script`: the state machine that starts and stops scripted actions."""

import operator
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.geometry.neighbors import get_vehicle_indices
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.core.protocols import implements_protocol
from sf3d_jax.sim.scripting.actions import Action, SupportsFreeze, SupportsPrepare, SupportsUpdate
from sf3d_jax.sim.scripting.setpoint import Setpoint
from sf3d_jax.sim.scripting.state import NO_TICK, EventState, ScriptContext, ScriptState
from sf3d_jax.sim.scripting.triggers import Trigger


class Event(struct.PyTreeNode):
    """Starts `actions` when `trigger` is true and the event is in standby, at most `times` times.

    Events can be nested. They reference each other by index, and a child follows its parent.
    """

    trigger: Trigger | None  # None is always true
    actions: Sequence[Action] = ()
    times: Array | int = 1  # [*batch]; 0 or False disables the event
    stop_trigger: Trigger | None = None  # completes the event and freezes its actions
    # The event is enabled while its parent runs, and is reset when the parent restarts.
    parent_index: int | None = struct.field(pytree_node=False, default=None)
    # The event runs until these events are complete.
    child_indices: tuple[int, ...] = struct.field(pytree_node=False, default=())
    # The event does not start while any of these events runs.
    blocking_indices: tuple[int, ...] = struct.field(pytree_node=False, default=())

    def initialize_state(self, context: ScriptContext) -> EventState:
        """Return the event's initial state for the worlds of `context`."""
        zero_count = jnp.zeros_like(context.tick)
        memory = tuple(
            trigger and trigger.init(context) for trigger in (self.trigger, self.stop_trigger)
        )
        no_tick = zero_count + NO_TICK
        is_complete = zero_count >= self.times
        return EventState(zero_count, no_tick, no_tick, memory, is_complete, *[no_tick] * 3)

    def update_completion(
        self, context: ScriptContext, state: EventState, setpoint: Setpoint
    ) -> EventState:
        """Return `state`, marked as ended if all actions and child events have finished."""
        running_flags = [
            action.running(context, setpoint, state.start_tick) for action in self.actions
        ]
        incomplete_child_flags = (
            ~context.event_states[index].is_complete for index in self.child_indices
        )
        is_ending = state.is_running & ~_reduce_or([*running_flags, *incomplete_child_flags])
        return state.replace(
            end_tick=jnp.where(is_ending, context.tick, state.end_tick),
            finish_tick=jnp.where(is_ending, context.tick, state.finish_tick),
            is_complete=state.is_complete | (is_ending & (state.start_count >= self.times)),
        )

    def step(
        self, context: ScriptContext, state: EventState, setpoint: Setpoint
    ) -> tuple[EventState, Setpoint]:
        """Evaluate the triggers, apply the actions, and return the new `state` and `setpoint`."""
        is_triggered, start_memory = (
            self.trigger.check(context, state.trigger_memory[0]) if self.trigger else (True, None)
        )
        is_stopping, stop_memory = (
            self.stop_trigger.check(context, state.trigger_memory[1])
            if self.stop_trigger
            else (False, None)
        )
        state = state.replace(trigger_memory=(start_memory, stop_memory))
        if self.parent_index is not None:
            parent = context.event_states[self.parent_index]
            is_reset = parent.start_tick == context.tick
            is_complete = jnp.where(is_reset, self.times <= 0, state.is_complete)
            state = state.replace(
                start_count=jnp.where(is_reset, 0, state.start_count), is_complete=is_complete
            )
            is_triggered &= parent.is_running
            is_stopping = jnp.where(
                parent.is_running, is_stopping, (parent.start_tick != NO_TICK) | parent.is_complete
            )
        if self.stop_trigger or self.parent_index is not None:
            state, setpoint = self._stop_actions(
                context, state, setpoint, is_stopping & ~state.is_complete
            )
        is_starting = is_triggered & state.is_standby
        if self.blocking_indices:
            is_blocked = is_starting & _reduce_or(
                [context.event_states[index].is_running for index in self.blocking_indices]
            )
            state = state.replace(skip_tick=jnp.where(is_blocked, context.tick, state.skip_tick))
            is_starting = is_starting & ~is_blocked
        state = state.replace(
            start_count=state.start_count + is_starting,
            start_tick=jnp.where(is_starting, context.tick, state.start_tick),
            end_tick=jnp.where(is_starting, NO_TICK, state.end_tick),
        )
        for action in self.actions:
            mask = is_starting & _get_actor_mask(context, action)
            setpoint = select_setpoint(mask, action.begin(context, setpoint), setpoint)
            if implements_protocol(action, SupportsUpdate):
                is_active = state.is_running & (
                    is_starting | action.running(context, setpoint, state.start_tick)
                )
                mask = is_active & _get_actor_mask(context, action)
                updated_setpoint = action.update_setpoint(context, setpoint, state.start_tick)
                setpoint = select_setpoint(mask, updated_setpoint, setpoint)
        return state, setpoint

    def _stop_actions(
        self, context: ScriptContext, state: EventState, setpoint: Setpoint, is_stopping: Array
    ) -> tuple[EventState, Setpoint]:
        for action in self.actions:
            if implements_protocol(action, SupportsFreeze):
                is_active = is_stopping & state.is_running
                is_active = is_active & action.running(context, setpoint, state.start_tick)
                mask = is_active & _get_actor_mask(context, action)
                frozen_setpoint = action.freeze_setpoint(context, setpoint)
                setpoint = select_setpoint(mask, frozen_setpoint, setpoint)
        return state.replace(
            end_tick=jnp.where(is_stopping & state.is_running, context.tick, state.end_tick),
            stop_tick=jnp.where(is_stopping, context.tick, state.stop_tick),
            is_complete=state.is_complete | is_stopping,
        ), setpoint


class Script(struct.PyTreeNode):
    """The events of a scene. Numeric leaves may differ between worlds; the structure is static."""

    is_scripted: Array  # [vehicle, *batch] bool; holds the initial speed and offset until an action
    events: Sequence[Event] = ()
    stop_trigger: Trigger | None = None  # ends the scoring, in tasks that support it
    is_initially_hidden: Array | bool = False  # [vehicle, *batch]; absent until teleported
    # [vehicle, *batch] m, body frame, from the script's reference point to the center of the
    # bounding box. None means zero.
    center_offsets: Vec2 | None = None
    keeps_lane: Array | None = None  # [vehicle, *batch] bool; see MAX_LANE_KEEPING_HEADING

    def initialize_state(self, context: ScriptContext, heading: Array, speed: Array) -> ScriptState:
        setpoint = Setpoint.from_initial_state(context.cursor, heading, speed, self.is_scripted)
        for action in (action for event in self.events for action in event.actions):
            if implements_protocol(action, SupportsPrepare):
                setpoint = action.prepare_setpoint(setpoint)
        states = tuple(event.initialize_state(context) for event in self.events)
        setpoint = setpoint.replace(is_hidden=setpoint.is_hidden | self.is_initially_hidden)
        return ScriptState(setpoint, states, self._stop_event.initialize_state(context))

    def step(self, context: ScriptContext, script_state: ScriptState) -> ScriptState:
        """End finished events, then start triggered events. Each reads the preceding updates."""
        states = list(script_state.event_states)
        setpoint = script_state.setpoint
        for index, event in reversed(list(enumerate(self.events))):
            context = context.replace(event_states=tuple(states))
            states[index] = event.update_completion(context, states[index], setpoint)
        for index, event in enumerate(self.events):
            context = context.replace(event_states=tuple(states))
            states[index], setpoint = event.step(context, states[index], setpoint)
            if event.parent_index is not None:
                states[index], setpoint = materialize_arrays((states[index], setpoint))
        context = context.replace(event_states=tuple(states))
        stop_state, _ = self._stop_event.step(context, script_state.stop_state, setpoint)
        return ScriptState(setpoint, tuple(states), stop_state)

    @property
    def _stop_event(self) -> Event:
        return Event(self.stop_trigger, times=int(self.stop_trigger is not None))


def _reduce_or(flags: Sequence[Array | bool]) -> Array:
    return reduce(operator.or_, flags, jnp.zeros((), bool))


def _get_actor_mask(context: ScriptContext, action: Action) -> Array:
    return get_vehicle_indices(context.present) == action.actor


def select_setpoint(
    mask: Array, updated_setpoint: Setpoint, previous_setpoint: Setpoint
) -> Setpoint:
    """Select `updated_setpoint` where `mask` is set. Skip identical leaves and keep dtypes."""

    def select_leaf(new_leaf: Array, old_leaf: Array) -> Array:
        return (
            old_leaf
            if new_leaf is old_leaf
            else jnp.where(mask, new_leaf, old_leaf).astype(old_leaf.dtype)
        )

    return jax.tree.map(select_leaf, updated_setpoint, previous_setpoint)
