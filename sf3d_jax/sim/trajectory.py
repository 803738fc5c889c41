"""`Trajectory`, and the functions that sample one frame of its channels."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, compute_command
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, advance_state, apply_script
from sf3d_jax.sim.scripting.tracking import get_delegated_targets

OptionalArray = Any  # a JAX or NumPy array, or None if it was not sampled


class Trajectory(struct.PyTreeNode):
    """Time series of all vehicles. Channels are `[frame, vehicle, *batch]` unless noted.

    Frames are equally spaced from time 0, at any rate. A single sample has no frame axis.
    """

    is_present: OptionalArray  # bool
    x: OptionalArray  # m, world frame
    y: OptionalArray  # m, world frame
    heading: OptionalArray  # rad, world frame
    time: OptionalArray = None  # s
    speed: OptionalArray = None  # m/s, along the body's forward axis
    arc_length: OptionalArray = None  # m, along the route or the task's reference line
    ground_height: OptionalArray = None  # m, world frame, under the vehicle
    friction: OptionalArray = None  # coefficient under the vehicle, at its speed
    length: OptionalArray = None  # m
    width: OptionalArray = None  # m
    kind: OptionalArray = None  # int, index into ACTOR_KINDS
    requested_acceleration: OptionalArray = None  # m/s², forward, by the controller or the script
    # [frame, wheel, vehicle, *batch], wheel frame: the tire force divided by its friction limit
    longitudinal_utilization: OptionalArray = None
    lateral_utilization: OptionalArray = None  # as above, positive to the left
    is_teleported: OptionalArray = None  # bool, in the preceding tick
    is_script_controlled: OptionalArray = (
        None  # bool: the script overrode the controller in that tick
    )
    target_speed: OptionalArray = None  # m/s, that the script delegates to the controller, or NaN
    target_lateral_offset: OptionalArray = None  # m left of the route, delegated target, or NaN
    is_stopped: OptionalArray = None  # bool: the script has ended the scenario

    def select_world(self, index: int) -> Self:
        """Index the last batch axis."""
        return jax.tree.map(lambda channel: channel[..., index], self)


def sample_pose(state: State) -> Trajectory:
    """Sample the required channels."""
    position, forward = state.motion.position, state.motion.attitude.to_frame().forward
    return Trajectory(state.present, position.x, position.y, forward.xy.angle())


def sample_track(scene: Scene, condition: Condition, state: State) -> Trajectory:
    """Sample the channels of a driving log: pose, time, speed, road surface and dimensions."""
    position, speed = state.motion.position, _compute_speed(state)
    channels = {
        "time": state.tick * TICK_SECONDS,
        "speed": speed,
        "ground_height": _compute_ground_height(condition, state),
        "friction": condition.sample_friction(
            position.xy, speed=abs(speed), level=condition.compute_level(position)
        ),
        "length": scene.vehicle.length,
        "width": scene.vehicle.width,
        "kind": 0 if scene.actors.kind is None else scene.actors.kind,
    }
    return sample_pose(state).replace(
        **{name: jnp.broadcast_to(values, speed.shape) for name, values in channels.items()}
    )


def sample_dynamics(
    scene: Scene, condition: Condition, controller: Controller, episode: Episode
) -> Trajectory:
    """Sample the pose and speed, and the command and tire forces of the next tick."""
    state = episode.state
    command, _ = compute_command(scene, condition, controller, episode)
    road = advance_state(scene, condition, state, command)[1].road
    utilization = road.tire_forces.force * (
        1 / jnp.maximum(road.compute_max_tire_force(scene.vehicle), 1)
    )
    return sample_pose(state).replace(
        speed=_compute_speed(state),
        requested_acceleration=jnp.asarray(apply_script(scene, state, command)[1].acceleration),
        longitudinal_utilization=utilization.x,
        lateral_utilization=utilization.y,
    )


def sample_script(condition: Condition, state: State) -> Trajectory:
    """Sample the pose, the ground height, the route's arc length and the script's overrides."""
    all_false, all_nan = jnp.zeros_like(state.present), jnp.full(state.present.shape, jnp.nan)
    sample = sample_pose(state).replace(
        ground_height=_compute_ground_height(condition, state),
        arc_length=state.cursor.progress,
        is_teleported=all_false,
        is_script_controlled=all_false,
        target_speed=all_nan,
        target_lateral_offset=all_nan,
        is_stopped=all_false,
    )
    if state.script_state is None:
        return sample
    setpoint = state.script_state.setpoint
    controls_speed, controls_steering = setpoint.controls_speed, setpoint.controls_steering
    if (delegation := setpoint.delegation) is not None:
        controls_speed = controls_speed & ~delegation.pedals
        controls_steering = controls_steering & ~delegation.steering
        speed, offset = get_delegated_targets(setpoint, state.tick, all_nan)
        sample = sample.replace(
            target_speed=speed,
            target_lateral_offset=jnp.where(delegation.steering, offset, all_nan),
        )
    return sample.replace(
        is_teleported=setpoint.is_teleported,
        is_script_controlled=controls_speed | controls_steering,
        is_stopped=all_false | state.script_state.is_stopped,
    )


def _compute_speed(state: State) -> Any:
    return state.motion.velocity.dot(state.motion.attitude.to_frame().forward)


def _compute_ground_height(condition: Condition, state: State) -> Any:
    position = state.motion.position
    return condition.sample_smooth_height(position.xy, condition.compute_level(position))[0]
