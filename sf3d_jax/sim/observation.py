"""The observation that a controller receives, and its construction from the state.

The road condition is observable only through a sensor's preview. Under `jit`, fields that a
controller does not read are never computed.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from sf3d_jax.core.arrays import (
    Number,
    attach_surrogate_gradient,
    gather_flat,
    materialize_arrays,
    min_leading_axis,
    tree_where,
)
from sf3d_jax.core.geometry.boxes import OrientedBox, is_on_same_level
from sf3d_jax.core.geometry.neighbors import NeighborList, get_vehicle_indices
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.physics.vehicle import GRAVITY, Vehicle
from sf3d_jax.sim.road.path import PathCursor, PathPoint, PathTable, sample_path_tables
from sf3d_jax.sim.road.road_points import RoadPointIndex
from sf3d_jax.sim.road.roadway import Roadway
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.signals import UpcomingSignal, create_empty_signal, find_upcoming_signal
from sf3d_jax.sim.scene.state import State
from sf3d_jax.sim.scene.trajectory_log import TrajectoryLog
from sf3d_jax.sim.scripting.tracking import get_delegated_targets

PAIRWISE_MAX_CHECKPOINT_NAME = "pairwise_maximum"  # see `Observation.compute_pairwise_max`


class EgoObservation(struct.PyTreeNode):
    """The state of each vehicle. Fields are `[vehicle, *batch]`."""

    index: Array  # int, vehicle index within the world
    driver: Array  # int, index of the controlling `Team` member
    present: Array  # bool
    box: OrientedBox  # position, heading, velocity and size, in the world frame
    speed: Array  # m/s, longitudinal
    lateral_speed: Array  # m/s, positive to the left
    yaw_rate: Array  # rad/s
    steering_angle: Array  # rad
    wheel_spin: Array  # [wheel, vehicle, *batch] rad/s
    headway: Array  # s, desired time headway
    vehicle: Vehicle


class RouteObservation(struct.PyTreeNode):
    """Each vehicle's route and its position along it. Fields are `[vehicle, *batch]`."""

    paths: PathTable  # shared
    roadways: Roadway | None  # shared
    index: Array  # int, index into `paths`
    cursor: PathCursor
    merge: Array  # int, merge group of the route; negative if the route does not merge
    to_merge: Array  # m to the start of the merge's conflict zone; negative past it
    to_merged: Array  # m to the point where the routes coincide
    speed_profiles: Array | None = None  # shared
    elevation_profiles: Array | None = None  # shared
    goal_arc_length: Array | None = None  # m, arc length of the goal
    logged_state: TrajectoryLog | None = None  # the recorded state at the current time
    road_points: tuple[RoadPointIndex, ...] = ()  # shared
    cruise_speed: Array | None = None  # m/s, desired speed set by the scene
    lateral_shift: Array | None = None  # m, leftward shift of the route by a script

    @property
    def merging(self) -> Array:
        """Whether the route has a merge that is not yet complete."""
        return (self.merge >= 0) & (self.to_merged > 0)

    def ahead(self, distance: Number) -> PathPoint:
        """Return the route point `distance` m ahead. Leading axes of `distance` index samples."""
        point = self.paths.sample_point(self.index, self.cursor.progress + distance)
        return point if self.lateral_shift is None else point.offset_laterally(self.lateral_shift)

    def speed(self, otherwise: Number, distance: Number = 0.0) -> Number:
        """Return the target speed `distance` m ahead, or the default `otherwise` if undefined."""
        if self.cruise_speed is not None:
            return self.cruise_speed
        if self.speed_profiles is None:
            return otherwise
        arc_length = self.cursor.progress + distance
        return sample_path_tables(self.speed_profiles, self.index, arc_length)[0]

    def add_grade_compensation(self, acceleration: Array) -> Array:
        """Add the gravity term of the map's slope, not a condition's, to `acceleration`."""
        if self.elevation_profiles is None:
            return acceleration
        arc_lengths = (self.cursor.progress + offset for offset in (-2, 2))
        rear_elevation, front_elevation = (
            sample_path_tables(self.elevation_profiles, self.index, arc_length)[0]
            for arc_length in arc_lengths
        )
        grade = (front_elevation - rear_elevation) / 4
        return acceleration + GRAVITY * grade * jax.lax.rsqrt(1 + grade**2)

    def roadway(self, distance: Number) -> Roadway:
        """Return the road edges and the nearest lane divider, `distance` m ahead."""
        if self.roadways is None:
            return Roadway.create_unbounded()
        roadway = sample_path_tables(self.roadways, self.index, self.cursor.progress + distance)[0]
        if self.lateral_shift is None:
            return roadway
        return jax.tree.map(lambda line_offset: line_offset - self.lateral_shift, roadway)

    def apply_lateral_shift(self, shift: Array) -> RouteObservation:
        cursor = self.cursor
        cursor = cursor.replace(
            offset=cursor.offset - shift, nearest=cursor.nearest.offset_laterally(shift)
        )
        return self.replace(cursor=cursor, lateral_shift=shift)


class TrafficObservation(struct.PyTreeNode):
    """The other vehicles, with fields that broadcast to `[other, vehicle, *batch]`."""

    box: OrientedBox  # in the world frame
    seen: Array  # bool, visibility; False for the ego, absent vehicles and other road levels
    neighbours: NeighborList  # `neighbours.of(x)` gathers a per-vehicle `x` for the neighbors
    # True if the scene has no `Perception`
    is_ground_truth: bool = struct.field(pytree_node=False, default=True)


class Observation(struct.PyTreeNode):
    """The input of a controller, for all vehicles of a batch of worlds."""

    time: Array  # [*batch] s
    ego: EgoObservation
    route: RouteObservation
    traffic: TrafficObservation
    preview: Any = None  # a `RoadPreview`, for a controller that has a `sensor`
    signal: UpcomingSignal | None = None  # in a scene that has signals

    def compute_pairwise_max(self, pair_function: Callable[[Observation], Array]) -> Array:
        """Compute the maximum of a pairwise function over the neighbors of each vehicle.

        Only the maximizing pair contributes to the gradient, so only that pair is differentiated.

        Args:
            pair_function: Maps an observation to `[other, vehicle, *batch]` values.

        Returns:
            The maximum, `[vehicle, *batch]`.
        """
        if not self.traffic.is_ground_truth:
            return -min_leading_axis(materialize_arrays(-pair_function(self)))
        negated_values = jax.lax.stop_gradient(materialize_arrays(-pair_function(self)))
        neighbor_indices = self.traffic.neighbours.of(get_vehicle_indices(self.ego.present))
        # Use a running argmin: two kernels can round `negated_values` differently, so a test for
        # equality with the minimum is unreliable.
        pairs = zip(negated_values, neighbor_indices, strict=True)
        _, argmax = reduce(
            lambda best_pair, candidate: tree_where(
                candidate[0] < best_pair[0], candidate, best_pair
            ),
            pairs,
        )
        argmax = materialize_arrays(jnp.broadcast_to(argmax, negated_values.shape[1:]))
        argmax, maximum = checkpoint_name(
            (argmax, -min_leading_axis(negated_values)), PAIRWISE_MAX_CHECKPOINT_NAME
        )
        selected_neighbors = NeighborList(argmax[None])
        box = materialize_arrays(selected_neighbors.of(self.ego.box))
        is_visible = selected_neighbors.get_pair_mask(self.ego.present) & is_on_same_level(
            self.ego.box, box
        )
        observation = self.replace(traffic=TrafficObservation(box, is_visible, selected_neighbors))
        return attach_surrogate_gradient(pair_function(observation)[0], maximum)


def observe_state(
    scene: Scene, state: State, neighbors: NeighborList = NeighborList()
) -> Observation:
    actors, routes, motion = scene.actors, scene.routes, state.motion
    frame = motion.attitude.to_frame()
    box, velocity = materialize_arrays(
        (motion.compute_box(scene.vehicle, frame), frame.to_body(motion.velocity))
    )
    ego = EgoObservation(
        index=jnp.broadcast_to(get_vehicle_indices(state.present), state.present.shape),
        driver=jnp.zeros_like(actors.route) if actors.driver is None else actors.driver,
        present=state.present,
        box=box,
        speed=velocity.x,
        lateral_speed=velocity.y,
        yaw_rate=motion.angular_velocity.z,
        steering_angle=motion.steering_angle,
        wheel_spin=motion.wheel_spin,
        headway=actors.headway,
        vehicle=scene.vehicle,
    )
    route = RouteObservation(
        paths=routes.paths,
        roadways=routes.roadway,
        index=actors.route,
        cursor=state.cursor,
        merge=gather_flat(routes.merge_group, actors.route),
        to_merge=gather_flat(routes.merge_start, actors.route) - state.cursor.progress,
        to_merged=gather_flat(routes.merge_end, actors.route) - state.cursor.progress,
        speed_profiles=routes.target_speed,
        elevation_profiles=routes.level,
        goal_arc_length=actors.goal,
        logged_state=scene.sample_log(state.tick),
        road_points=routes.point_indexes,
        cruise_speed=actors.desired_speed,
    )
    if state.script_state is not None and state.script_state.setpoint.delegation is not None:
        default_speed = jnp.asarray(route.speed(velocity.x))
        cruise_speed, shift = materialize_arrays(
            get_delegated_targets(state.script_state.setpoint, state.tick, default_speed)
        )
        route = route.apply_lateral_shift(shift).replace(cruise_speed=cruise_speed)
    traffic = _observe_traffic(scene, state, box, neighbors)
    return Observation(
        state.tick * TICK_SECONDS, ego, route, traffic, signal=_observe_signal(scene, state)
    )


def _observe_traffic(
    scene: Scene, state: State, box: OrientedBox, neighbors: NeighborList
) -> TrafficObservation:
    measured_box, is_detected = box, neighbors.get_pair_mask(state.present)
    if scene.perception is not None:
        measured_box, is_detected = scene.perception.measure_actors(
            box, state.present, neighbors, scene.key, state.tick
        )
    other_box = materialize_arrays(neighbors.of(measured_box))
    return TrafficObservation(
        other_box,
        is_detected & is_on_same_level(box, other_box),
        neighbors,
        scene.perception is None,
    )


def _observe_signal(scene: Scene, state: State) -> UpcomingSignal | None:
    if not scene.signals:
        return None
    front_arc_length = state.cursor.progress + scene.vehicle.length / 2
    signal = find_upcoming_signal(
        scene.signals, scene.actors.route, front_arc_length, state.tick * TICK_SECONDS
    )
    if scene.perception is None or scene.perception.range is None:
        return signal
    return tree_where(
        signal.distance <= scene.perception.range, signal, create_empty_signal(front_arc_length)
    )
