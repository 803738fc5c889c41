"""Traffic signals on fixed cycles."""

import enum
from functools import reduce

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, tree_where

NO_SIGNAL_DISTANCE = 1e4  # m, reported if there is no signal ahead


class Light(enum.IntEnum):
    """The state of a traffic signal."""

    DARK = 0  # the signal is off or absent
    GREEN = 1
    AMBER = 2
    RED = 3


class UpcomingSignal(struct.PyTreeNode):
    """The next signal on each vehicle's route, `[vehicle, *batch]`."""

    distance: Array  # m from the front bumper to the stop line, or NO_SIGNAL_DISTANCE
    light: Array  # int, a `Light`

    def requires_stop(self, speed: Array, deceleration: Number) -> Array:
        """Return whether the light is red, or amber and `deceleration` suffices to stop."""
        can_stop = speed**2 < 2 * deceleration * self.distance
        return (self.light == int(Light.RED)) | ((self.light == int(Light.AMBER)) & can_stop)


class Signal(struct.PyTreeNode):
    """A fixed-cycle traffic signal on one route. Fields are scalars or `[*batch]`."""

    progress: Number  # m along the route, of the stop line
    green: Number = 30.0  # s, duration of the green phase
    amber: Number = 3.0  # s, follows green
    red: Number = 30.0  # s, follows amber
    phase: Number = 0.0  # s, time since the start of green at time 0
    dark: Array | bool = False  # the signal is off
    route: Array | int = 0  # index of the controlled route

    def get_light(self, time: Array) -> Array:
        """Return the `Light` value at `time` (s), as an integer array."""
        cycle_time = (time + self.phase) % (self.green + self.amber + self.red)
        light = int(Light.GREEN) + (cycle_time >= self.green) * 1
        light = light + (cycle_time >= self.green + self.amber)
        return jnp.where(self.dark, int(Light.DARK), light)


def find_upcoming_signal(
    signals: tuple[Signal, ...], route: Array, front_arc_length: Array, time: Array
) -> UpcomingSignal:
    """Return the nearest signal on `route` ahead of the bumper at `front_arc_length`."""

    def select_nearest(nearest_signal: UpcomingSignal, signal: Signal) -> UpcomingSignal:
        distance = signal.progress - front_arc_length
        is_nearer = (route == signal.route) & (distance >= 0) & (distance < nearest_signal.distance)
        return tree_where(
            is_nearer, UpcomingSignal(distance, signal.get_light(time)), nearest_signal
        )

    return reduce(select_nearest, signals, create_empty_signal(front_arc_length))


def create_empty_signal(reference_array: Array) -> UpcomingSignal:
    return UpcomingSignal(
        jnp.full_like(reference_array, NO_SIGNAL_DISTANCE), jnp.zeros(reference_array.shape, int)
    )
