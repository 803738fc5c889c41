"""`Scene` and `Actors`: the inputs that both rollouts of a counterfactual pair share."""

from typing import ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.geometry.boxes import OrientedBox, compute_time_to_collision
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.routes import Routes
from sf3d_jax.sim.scene.perception import Perception
from sf3d_jax.sim.scene.signals import Signal
from sf3d_jax.sim.scene.trajectory_log import TrajectoryLog
from sf3d_jax.sim.scripting.events import Script


class Actors(struct.PyTreeNode):
    """The initial state and attributes of each actor.

    Fields are `[vehicle, *batch]`. An optional field that is None adds no computation.
    """

    route: Array  # int, index into the scene's routes
    progress: Array  # m, arc length along the route, accurate to a few meters
    position: Vec2  # m, world frame
    heading: Array  # rad, world frame
    speed: Array  # m/s
    headway: Array  # s, desired time headway, for controllers that use it
    driver: Array | None = None  # int, index of the controlling `Team` member; None means 0
    dynamic: Array | None = None  # bool; False is kinematic: replays a track or follows the route
    enters: Array | None = None  # int, first tick of presence
    leaves: Array | None = None  # int, first tick of absence; 0 marks a padding slot
    goal: Array | None = None  # m, arc length of the goal
    track_index: Array | None = None  # int, index into the scene's log, or NO_TRACK
    desired_speed: Array | None = None  # m/s, overrides the route's target speed
    kind: Array | None = None  # int, index into `ACTOR_KINDS`; does not affect the motion

    @staticmethod
    def on_routes(
        routes: Routes, route: Array, progress: Array, speed: Array, headway: Array
    ) -> Actors:
        """Create actors that start on their routes, aligned with the route tangent.

        Args:
            routes: The routes of the scene.
            route: The route index of each actor.
            progress: The arc length along the route, in m.
            speed: The initial speed, in m/s.
            headway: The desired time headway, in s.

        Returns:
            Actors with the broadcast shape of the arguments, `[vehicle, *batch]`.
        """
        route, progress, speed, headway = jnp.broadcast_arrays(route, progress, speed, headway)
        start_point = routes.paths.sample_point(route, progress)
        return Actors(
            route, progress, start_point.position, start_point.tangent.angle(), speed, headway
        )

    def is_scheduled(self, tick: Array | int) -> Array:
        """Return which actors are scheduled to be present at `tick`."""
        mask = jnp.ones(self.speed.shape, bool)
        if self.enters is not None:
            mask &= tick >= self.enters
        if self.leaves is not None:
            mask &= tick < self.leaves
        return mask


class Scene(struct.PyTreeNode):
    """Routes, actors and vehicle parameters. Road height and friction are in `Condition`."""

    SHARED: ClassVar = ("routes", "log")

    routes: Routes  # shared
    actors: Actors
    vehicle: Vehicle
    key: Array  # [*batch], one PRNG key per world
    log: TrajectoryLog | None = None  # shared
    script: Script | None = None
    signals: tuple[Signal, ...] = ()
    perception: Perception | None = None  # None gives ground-truth observations

    def sample_log(self, tick: Array) -> TrajectoryLog | None:
        """Return the recorded state of each actor at `tick`, or None without a log."""
        if self.log is None or self.actors.track_index is None:
            return None
        return self.log.interpolate_at(self.actors.track_index, tick * TICK_SECONDS)

    def overlapping(self) -> Array:
        """Return which pairs of actors overlap initially, `[other, vehicle, *batch]`."""
        actors = self.actors
        zero = jnp.zeros(())
        all_pairs = NeighborList()
        box = OrientedBox(
            centre=actors.position,
            heading=Vec2.from_angle(actors.heading),
            velocity=Vec2(zero, zero),
            half_length=zero + self.vehicle.length / 2,
            half_width=zero + self.vehicle.width / 2,
            bottom=zero,
            top=zero,
            slope=Vec2(zero, zero),
        )
        return all_pairs.get_pair_mask(actors.is_scheduled(0)) & (
            compute_time_to_collision(box, all_pairs.of(box)) == 0
        )
