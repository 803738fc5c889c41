"""The script's persistent state, and the context that triggers and actions read."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.road.lane_table import LaneTable
from sf3d_jax.sim.road.path import PathCursor, sample_path_tables
from sf3d_jax.sim.road.routes import Routes
from sf3d_jax.sim.scripting.setpoint import Setpoint

NO_TICK = -1
PROJECTION_ITERATION_COUNT = 5  # converges for points up to about 150 degrees around a curve


class EventState(struct.PyTreeNode):
    """The execution state of one event. Fields are `[*batch]`."""

    start_count: Array  # int, number of starts
    start_tick: Array  # int, tick of the last start, or NO_TICK
    end_tick: Array  # int, tick at which the last execution ended, or NO_TICK
    trigger_memory: Any  # of the start and stop triggers
    is_complete: Array  # bool, the event cannot start again unless its parent restarts
    finish_tick: Array  # int, last tick at which the event finished normally, or NO_TICK
    stop_tick: Array  # int, last tick at which the event was stopped, or NO_TICK
    skip_tick: Array  # int, last tick at which another event blocked the start, or NO_TICK

    @property
    def is_running(self) -> Array:
        return (self.start_tick != NO_TICK) & (self.end_tick == NO_TICK)

    @property
    def is_standby(self) -> Array:
        return ~self.is_running & ~self.is_complete


class ScriptState(struct.PyTreeNode):
    """The script's part of the state."""

    setpoint: Setpoint
    event_states: tuple[EventState, ...]  # of each event
    stop_state: EventState  # of the stop trigger

    @property
    def is_stopped(self) -> Array:
        return self.stop_state.start_count > 0


class Odometry(struct.PyTreeNode):
    distance: Array  # m
    acceleration: Vec2  # m/s², world frame


class ScriptContext(struct.PyTreeNode):
    """The simulated state that a script reads at one tick. Fields are `[vehicle, *batch]`."""

    tick: Array  # [*batch] int
    box: OrientedBox
    speed: Array  # m/s, longitudinal
    cursor: PathCursor  # the projection of `reference_point` onto the route
    present: Array
    event_states: tuple[EventState, ...]
    reference_point: Vec2  # m, world frame
    dynamic: Array  # bool, simulated by the vehicle dynamics; False is kinematic
    route: Array  # int
    routes: Routes  # shared
    odometry: Odometry | None = None

    def get_box(self, actor: int) -> OrientedBox:
        return jax.tree.map(lambda field: field[actor] if field.ndim else field, self.box)

    def get_reference_point(self, actor: int) -> Vec2:
        return Vec2(self.reference_point.x[actor], self.reference_point.y[actor])

    def sample_lanes(self, actor: int, arc_length: Array | None = None) -> LaneTable:
        """Return the lanes along the route of `actor` at `arc_length` (default: its position)."""
        assert self.routes.lane_table is not None, "the scene's routes have no lane_table"
        arc_length = self.cursor.progress[actor] if arc_length is None else arc_length
        return sample_path_tables(self.routes.lane_table, self.route[actor], arc_length)[0]

    def compute_station(self, actor: int, progress: Array) -> Array:
        """Convert the route arc length `progress` to a station on the road reference lines."""
        return progress + self.sample_lanes(actor, progress).station_offset

    def project_point(
        self, actor: int, point: Vec2, initial_arc_length: Number | None = None
    ) -> PathCursor:
        """Project `point` onto the route of `actor`, from `initial_arc_length` or its position."""
        estimate = self.cursor.progress[actor]

        def project_near_progress(progress: Array) -> PathCursor:
            return self.routes.paths.project_point(self.route[actor], point, progress)

        if initial_arc_length is not None:
            estimate = jnp.broadcast_to(initial_arc_length, estimate.shape).astype(estimate.dtype)
        estimate = jax.lax.fori_loop(
            1,
            PROJECTION_ITERATION_COUNT,
            lambda _, arc_length: project_near_progress(arc_length).progress,
            estimate,
        )
        return project_near_progress(estimate)

    def project_actor(self, actor: int, other_actor: int) -> PathCursor:
        """Project the reference point of `other_actor` onto the route of `actor`."""
        if other_actor == actor:
            return jax.tree.map(lambda field: field[actor], self.cursor)
        return self.project_point(actor, self.get_reference_point(other_actor))
