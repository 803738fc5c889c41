"""Simulation of logged commands with a state observer that predicts each measurement.

Open-loop simulation drifts, and is chaotic during a spin. A low-gain correction toward the
measurements keeps the loss smooth and avoids fitting the initial state. Zero gain gives open-loop
simulation.

Every window is a batch element of one of two fixed-size compiled programs, so on a CPU a new log
or parameter selection causes no recompilation.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays, sum_leading_axis
from sf3d_jax.core.geometry.rotation import Quaternion
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.sim.physics.drivetrain import Pedals
from sf3d_jax.sim.physics.settle import settle
from sf3d_jax.sim.physics.step import step_vehicle_dynamics
from sf3d_jax.sim.physics.vehicle import Motion, Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.workflows.identify.segments import (
    ANGLE_CHANNELS,
    CHANNELS,
    MAX_SURFACES,
    WHEEL_SPEED_COLUMNS,
    wrap_angle,
)
from sf3d_jax.workflows.identify.windows import WINDOW_TICKS, LogWindows

RELATIVE_COST = 2  # cost of one window relative to one lane-closure world
TANGENT_COUNT = 8  # tangents per batch element of the JVP program
# Two float32 copies of a batch element's output tangents.
BYTES_PER_WORLD = 8 * WINDOW_TICKS * len(CHANNELS) * TANGENT_COUNT
MIN_COURSE_SPEED = 1.0  # m/s, below which the course is blended with the heading
IS_ANGLE = np.isin(CHANNELS, ANGLE_CHANNELS)[:, None]


def _compute_ground_speed(motion: Motion) -> Array:
    velocity = motion.velocity.xy
    # The offset keeps the derivative of sqrt finite at zero speed.
    return materialize_arrays(jnp.sqrt(velocity.dot(velocity) + 1e-6))


def compute_measurements(motion: Motion) -> Array:
    """Return the noise-free measurements of `motion`, `[channel, batch]`."""
    heading = materialize_arrays(motion.attitude.to_frame().forward.xy.normalize())
    yaw, velocity = materialize_arrays((heading.angle(), motion.velocity.xy.seen_from(heading)))
    ground_speed = _compute_ground_speed(motion)
    measurements = {
        "x": motion.position.x,
        "y": motion.position.y,
        "yaw": yaw,
        "speed": velocity.x,
        "lateral_speed": velocity.y,
        "yaw_rate": motion.angular_velocity.z,
        "steering_angle": motion.steering_angle,
        **dict(zip(WHEEL_SPEED_COLUMNS, motion.wheel_spin, strict=True)),
        "course": yaw
        + Vec2(velocity.x + jnp.maximum(MIN_COURSE_SPEED - ground_speed, 0.0), velocity.y).angle(),
        "ground_speed": ground_speed,
    }
    return materialize_arrays(jnp.stack([measurements[name] for name in CHANNELS]))


def compute_residuals(measurements: Any, predictions: Any) -> Any:
    """Return `measurements - predictions`, `[..., channel, batch]`, with angles wrapped."""
    difference = measurements - predictions
    return difference + IS_ANGLE * (wrap_angle(difference) - difference)


def apply_state_correction(
    motion: Motion, channel_corrections: Array, odometry_weight: Array, vehicle: Vehicle
) -> Motion:
    """Shift `motion` so its measurements change by `channel_corrections`, `[channel, batch]`.

    `odometry_weight` is the fraction of each wheel speed correction that is applied to the body.
    """
    corrections = dict(zip(CHANNELS, channel_corrections, strict=True))
    yaw_correction = corrections["yaw"] + corrections["course"]
    zero = jnp.zeros_like(corrections["x"])
    measured_wheel_correction = jnp.stack([corrections[name] for name in WHEEL_SPEED_COLUMNS])
    speed_correction = corrections[
        "speed"
    ] + odometry_weight * vehicle.wheel_radius * sum_leading_axis(measured_wheel_correction)
    velocity_correction = Vec2(speed_correction, corrections["lateral_speed"]).rotate_by(
        motion.attitude.to_frame().forward.xy
    )
    speed_scale = corrections["ground_speed"] / jnp.maximum(
        _compute_ground_speed(motion), MIN_COURSE_SPEED
    )
    velocity = motion.velocity.xy * (1 + speed_scale) + velocity_correction
    velocity = velocity.rotate_by(materialize_arrays(Vec2.from_angle(yaw_correction)))
    default_wheel_correction = (
        speed_correction / vehicle.wheel_radius + speed_scale * motion.wheel_spin
    )
    return motion.replace(
        position=motion.position + Vec3(corrections["x"], corrections["y"], zero),
        attitude=materialize_arrays(Quaternion.from_euler_angles(yaw_correction)) @ motion.attitude,
        velocity=Vec3(velocity.x, velocity.y, motion.velocity.z),
        angular_velocity=motion.angular_velocity + Vec3(zero, zero, corrections["yaw_rate"]),
        # The default correction preserves the slip ratio of a wheel without a measurement.
        wheel_spin=motion.wheel_spin
        + jnp.where(
            measured_wheel_correction == 0, default_wheel_correction, measured_wheel_correction
        ),
    )


class VehicleStructure(struct.PyTreeNode):
    """The pytree structure of a vehicle, whose leaves are passed per batch element."""

    treedef: Any = struct.field(pytree_node=False)


def _predict_batch(structure: VehicleStructure, batch: tuple[Array, LogWindows]) -> Array:
    values, windows = batch
    vehicle = jax.tree.unflatten(structure.treedef, list(values[:-MAX_SURFACES]))
    mu = jnp.take_along_axis(values[-MAX_SURFACES:], windows.surface_index, axis=0)
    road = Condition.plane()
    zero = jnp.zeros_like(windows.initial_speed)
    initial_motion = settle(
        Vec2(zero, zero), windows.initial_heading, windows.initial_speed, vehicle, road
    )
    initial_motion = initial_motion.replace(
        steering_angle=windows.commands[0, 2] * vehicle.steering_lock
    )

    def step_observer(tick_index: Array, carry: tuple[Motion, Array]) -> tuple[Motion, Array]:
        motion, predictions = carry
        previous_measurements = compute_measurements(motion)
        motion, _ = step_vehicle_dynamics(
            motion, Pedals(*windows.commands[tick_index]), vehicle, road.replace(mu=mu[tick_index])
        )
        predicted_measurements = materialize_arrays(
            previous_measurements
            + windows.phase[tick_index]
            * compute_residuals(compute_measurements(motion), previous_measurements)
        )
        correction = materialize_arrays(
            windows.observer_gain[tick_index]
            * compute_residuals(windows.measurements[tick_index], predicted_measurements)
        )
        motion = apply_state_correction(motion, correction, windows.odometry_weight, vehicle)
        return motion, predictions.at[tick_index].set(predicted_measurements)

    initial_predictions = jnp.zeros(windows.measurements.shape, values.dtype)
    return jax.lax.fori_loop(
        0, windows.tick_count.max(), step_observer, (initial_motion, initial_predictions)
    )[1]


def _differentiate_batch(
    structure: VehicleStructure, batch: tuple[Array, LogWindows, Array]
) -> tuple[Array, Array]:
    values, windows, tangents = batch

    def compute_jvp(tangent: Array) -> tuple[Array, Array]:
        return jax.jvp(
            lambda values: _predict_batch(structure, (values, windows)), (values,), (tangent,)
        )

    return jax.vmap(compute_jvp, out_axes=(None, 0))(tangents)


def select_backend() -> Backend:
    """Return a backend with one device, since each other device count would compile again."""
    backend = Backend.detect().scale_tile(relative_cost=RELATIVE_COST, extra_bytes=BYTES_PER_WORLD)
    return backend.limit_devices(1)


@cache  # a fit makes thousands of calls, and a custom tire model is traced once per executor
def _get_executor(tile_size: int) -> BatchExecutor:
    return BatchExecutor(replace(select_backend(), tile_size=tile_size))


def _map_batch(function: Callable[..., Any], template: Vehicle, *batch: Any) -> Any:
    executor = _get_executor(select_backend().shrink_to_fit(len(batch[1].tick_count)).tile_size)
    return executor.map_worlds(function, VehicleStructure(jax.tree.structure(template)), batch)


def pack_parameters(vehicle: Vehicle, frictions: Any) -> np.ndarray:
    """Return one vector of the leaves of `vehicle`, then `frictions` padded to `MAX_SURFACES`."""
    padding = [1.0] * (MAX_SURFACES - len(frictions))
    return np.array([*jax.tree.leaves(vehicle), *frictions, *padding], float)


def predict_measurements(template: Vehicle, values: np.ndarray, windows: LogWindows) -> np.ndarray:
    """Return predictions, `[tick, channel, window]`, for packed `values[value, window]`."""
    return _map_batch(_predict_batch, template, values, windows)


def compute_measurement_jvp(
    template: Vehicle, values: np.ndarray, windows: LogWindows, tangents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return predictions and their JVPs along `tangents[tangent, value, window]`."""
    return _map_batch(_differentiate_batch, template, values, windows, tangents)


def replay_windows(vehicle: Vehicle, frictions: Any, windows: LogWindows) -> np.ndarray:
    """Return the predictions of one `vehicle` in all `windows`, `[tick, channel, window]`."""
    values = pack_parameters(vehicle, frictions)[:, None].repeat(len(windows.tick_count), 1)
    return predict_measurements(vehicle, values, windows)
