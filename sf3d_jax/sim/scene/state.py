"""The dynamic state of a scene, and its transition over one tick."""

import operator
from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays, sum_leading_axis, tree_where
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.drivetrain import Command, convert_command_to_pedals
from sf3d_jax.sim.physics.settle import settle
from sf3d_jax.sim.physics.step import TICK_SECONDS, ContactResult, step
from sf3d_jax.sim.physics.vehicle import Motion
from sf3d_jax.sim.physics.wheels import RoadInteraction
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.path import PathCursor
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.trajectory_log import NO_TRACK
from sf3d_jax.sim.scripting import tracking
from sf3d_jax.sim.scripting.state import ScriptContext, ScriptState


class State(struct.PyTreeNode):
    """The dynamic state of a batch of worlds."""

    tick: Array  # [*batch] int, ticks of 1/60 s since the start
    motion: Motion
    cursor: PathCursor  # the projection of each vehicle onto its route
    present: Array  # [vehicle, *batch] bool
    faulted: Array  # [vehicle, *batch] bool, permanently removed after a non-finite value
    script_state: ScriptState | None = None  # in a scene with a script


class TickEvents(struct.PyTreeNode):
    """The events of one tick, for each vehicle."""

    present: Array  # [vehicle, *batch] bool, present during the tick
    faulted: Array  # [vehicle, *batch] bool, its command or its next state was not finite
    contacts: ContactResult
    road: RoadInteraction


def initialize_state(scene: Scene, condition: Condition) -> State:
    """Return the initial state, with the actors in static equilibrium on the terrain."""
    actors = scene.actors
    _check_shapes(scene, condition)
    level = scene.routes.sample_level(actors.route, actors.progress)
    state = State(
        tick=jnp.zeros(actors.speed.shape[1:], int),
        motion=settle(
            actors.position, actors.heading, actors.speed, scene.vehicle, condition, level
        ),
        cursor=scene.routes.paths.project_point(actors.route, actors.position, actors.progress),
        present=actors.is_scheduled(0),
        faulted=jnp.zeros(actors.speed.shape, bool),
    )
    if scene.script is None:
        return state
    context = _build_script_context(scene, state)
    script_state = scene.script.initialize_state(context, actors.heading, actors.speed)
    present = state.present & ~script_state.setpoint.is_hidden
    return state.replace(script_state=script_state, present=present)


def advance_state(
    scene: Scene,
    condition: Condition,
    state: State,
    command: Command,
    neighbors: NeighborList = NeighborList(),
) -> tuple[State, TickEvents]:
    """Apply `command` for one tick, and return the next state and the tick's events.

    A vehicle with a non-finite command or state retains its last finite state and is removed, so
    that it neither propagates NaN nor obstructs other vehicles.
    """
    actors, vehicle = scene.actors, scene.vehicle
    script_state, command = apply_script(scene, state, command)
    is_finite = jnp.isfinite(command.acceleration) & jnp.isfinite(command.steering)
    if actors.track_index is not None and actors.dynamic is not None:
        # Replayed actors ignore commands.
        is_finite |= (actors.track_index != NO_TRACK) & ~actors.dynamic
    command = tree_where(is_finite, command, Command(0.0, 0.0))
    is_active = materialize_arrays(state.present & is_finite)

    pedals = materialize_arrays(convert_command_to_pedals(command, vehicle))
    motion, contacts, road = step(
        state.motion, pedals, vehicle, condition, is_active, actors.dynamic, neighbors
    )
    arc_length = state.cursor.progress
    if actors.dynamic is not None:
        is_kinematic = is_active & ~actors.dynamic
        if script_state is not None:
            setpoint = script_state.setpoint
            is_kinematic |= setpoint.is_teleported
            arc_length = jnp.where(setpoint.is_teleported, setpoint.arc_length, arc_length)
        kinematic_motion = _step_kinematic(scene, condition, state, command, script_state)
        motion = tree_where(is_kinematic, kinematic_motion, motion)
    is_finite = materialize_arrays(is_finite & _is_finite(motion))
    motion = tree_where(is_finite, motion, state.motion)

    events = TickEvents(state.present, state.present & ~is_finite, contacts, road)
    is_faulted = state.faulted | events.faulted
    tick = state.tick + 1
    cursor = scene.routes.paths.project_point(actors.route, motion.position.xy, arc_length)
    present = actors.is_scheduled(tick) & ~is_faulted
    if script_state is not None:
        present &= ~script_state.setpoint.is_hidden
    return State(tick, motion, cursor, present, is_faulted, script_state), events


def apply_script(
    scene: Scene, state: State, command: Command
) -> tuple[ScriptState | None, Command]:
    """Return the next script state, and `command` with the script's overrides."""
    if scene.script is None or state.script_state is None:
        return None, command
    context = _build_script_context(scene, state)
    setpoint = tracking.synchronize_setpoint(
        state.script_state.setpoint, context, scene.script.keeps_lane
    )
    script_state = state.script_state.replace(setpoint=materialize_arrays(setpoint))
    script_state = materialize_arrays(scene.script.step(context, script_state))
    point = scene.routes.paths.sample_point(scene.actors.route, script_state.setpoint.arc_length)
    command = tracking.track_setpoint(script_state.setpoint, point, context, scene.vehicle, command)
    setpoint = tracking.advance_setpoint(script_state.setpoint, point, state.tick)
    return script_state.replace(setpoint=setpoint), command


def _build_script_context(scene: Scene, state: State) -> ScriptContext:
    motion = state.motion
    event_states = state.script_state.event_states if state.script_state else ()
    frame = motion.attitude.to_frame()
    box, speed = materialize_arrays(
        (motion.compute_box(scene.vehicle, frame), motion.velocity.dot(frame.forward))
    )
    actors = scene.actors
    point, cursor = box.centre, state.cursor
    if actors.dynamic is None:
        raise InputError("a scene with a script requires the `Actors.dynamic` mask")
    if scene.script is not None and (offsets := scene.script.center_offsets) is not None:
        point = materialize_arrays(point - offsets.rotate_by(box.heading))
        arc_length = cursor.progress + (point - box.centre).dot(cursor.nearest.tangent)
        cursor = scene.routes.paths.project_point(actors.route, point, arc_length)
        cursor = materialize_arrays(cursor)
    actor_fields = point, actors.dynamic, actors.route, scene.routes
    return ScriptContext(state.tick, box, speed, cursor, state.present, event_states, *actor_fields)


def _check_shapes(scene: Scene, condition: Condition) -> None:
    """Raise `InputError` if a field would broadcast along the wrong axis, such as worlds."""
    shape = scene.actors.speed.shape
    world_fields = condition.replace(**dict.fromkeys(Condition.SHARED), patches=None, water=None)
    water = condition.water
    for record, expected_shape, skipped_axes in (
        (scene.vehicle, shape, 0),
        (world_fields, shape[1:], 0),
        (condition.patches, shape[1:], 1),
        (water and water.replace(pools=None, depths=None), shape[1:], 0),
        (water and water.pools.replace(mu=water.depths), shape[1:], 1),
    ):
        for path, field in jax.tree.leaves_with_path(record):
            actual_shape = jnp.shape(field)[skipped_axes:]
            is_compatible = len(actual_shape) == len(expected_shape) and all(
                size in (1, expected_size)
                for size, expected_size in zip(actual_shape, expected_shape, strict=True)
            )
            if actual_shape and not is_compatible:
                raise InputError(
                    f"{type(record).__name__}{jax.tree_util.keystr(path)} has shape {actual_shape},"
                    f" but in this scene it must be a scalar or have shape {expected_shape}"
                )


def _step_kinematic(
    scene: Scene,
    condition: Condition,
    state: State,
    command: Command,
    script_state: ScriptState | None,
) -> Motion:
    """Return the next motion of kinematic actors, from the log or else the script's setpoint.

    An actor with neither applies the commanded acceleration along its route, without reversing.
    """
    actors = scene.actors
    previous_speed = state.motion.velocity.dot(state.motion.attitude.to_frame().forward)
    speed = jnp.maximum(previous_speed + command.acceleration * TICK_SECONDS, 0.0)
    progress = state.cursor.progress + (previous_speed + speed) * (TICK_SECONDS / 2)
    if script_state is None:
        point = scene.routes.paths.sample_point(actors.route, progress)
    else:
        setpoint = script_state.setpoint
        tick = state.tick + 1
        is_scripted = setpoint.controls_speed | setpoint.controls_steering | setpoint.is_teleported
        progress = jnp.where(is_scripted, setpoint.arc_length, progress)
        point = scene.routes.paths.sample_point(actors.route, progress)
        target = setpoint.compute_path_point(point, tick)
        point = materialize_arrays(tree_where(is_scripted, target, point))
        if scene.script is not None and (offsets := scene.script.center_offsets) is not None:
            point = point.replace(position=point.position + offsets.rotate_by(point.tangent))
        speed = jnp.where(setpoint.controls_speed, setpoint.speed_ramp.evaluate_at(tick)[0], speed)
    pose = point.position, point.tangent.angle(), speed
    if log_sample := scene.sample_log(state.tick + 1):
        recorded_pose = log_sample.position, log_sample.heading, log_sample.speed
        has_track = jnp.asarray(actors.track_index) != NO_TRACK
        pose = materialize_arrays(tree_where(has_track, recorded_pose, pose))
    level = scene.routes.sample_level(actors.route, progress)
    motion = settle(*pose, scene.vehicle, condition, level)
    angular_velocity = motion.angular_velocity.replace(z=pose[2] * point.curvature)
    return motion.replace(angular_velocity=angular_velocity)


def _is_finite(motion: Motion) -> Array:
    # The sum is finite only if every term is finite.
    fields = jax.tree.leaves(motion.replace(wheel_spin=sum_leading_axis(motion.wheel_spin)))
    return jnp.isfinite(reduce(operator.add, fields))
