"""The ego-frame observation of goal policies: the goal, road points and neighbors."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import materialize_arrays
from sf3d_jax.core.geometry.boxes import NO_COLLISION_TIME, compute_time_to_collision
from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.errors import InputError
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.road.path import sample_path_tables
from sf3d_jax.sim.road.road_points import RoadPointSet, Sight

MAX_GOAL_DISTANCE = 60.0  # m; the encoded goal distance is clipped to this value
MAX_NEIGHBOR_DISTANCE = 50.0  # m
TTC_HORIZON = 10.0  # s

GOAL_FEATURES = ("goal_x", "goal_y", "goal_cos", "goal_sin", "goal_distance")
# Policy files store these names. "seen" is the validity mask: an empty slot is all zeros.
# "closeness" is proximity, and "urgency" is a decreasing function of the time to collision.
POINT_FEATURES = ("seen", "edge", "x", "y", "cos", "sin", "offset", "closeness", "to_goal")
NEIGHBOR_FEATURES = (
    "seen",
    "x",
    "y",
    "cos",
    "sin",
    "vx",
    "vy",
    "length",
    "width",
    "closeness",
    "urgency",
)


class EgoFrameNeighbors(struct.PyTreeNode):
    """The nearest vehicles in the ego frame, by distance, `[neighbor, vehicle, *batch]`."""

    position: Vec2  # m
    heading: Vec2  # unit vector
    velocity: Vec2  # m/s, relative to the ego
    size: Vec2  # m, length and width
    ttc: Array  # s, time to collision at constant velocities
    seen: Array  # bool, validity mask


class Scenery(struct.PyTreeNode):
    """The goal, road points and neighbors in each vehicle's frame: x forward, y to the left."""

    goal: Vec2  # [vehicle, *batch] m
    points: RoadPointSet
    seen: Array  # [point, vehicle, *batch] bool, validity mask of `points`
    others: EgoFrameNeighbors
    sight: Sight = struct.field(pytree_node=False)

    @staticmethod
    def of(observation: Observation, sight: Sight) -> Scenery:
        """Compute the ego-frame observation.

        Args:
            observation: An observation of a map scene that was built with `sight`.
            sight: Selects the road points and the number of neighbors.

        Returns:
            The goal, road points and neighbors of every vehicle.

        Raises:
            InputError: The scene has no road points for `sight`, no goals or no elevation.
        """
        route, box = observation.route, observation.ego.box
        point_index = next((index for index in route.road_points if index.sight == sight), None)
        if point_index is None or route.goal_arc_length is None or route.elevation_profiles is None:
            raise InputError(
                "a goal policy requires a map with road points: evaluate it with --scene, "
                "or build the scene with Maps(..., sights=[policy.sight])"
            )
        # The route provides only the goal position and the elevation under the vehicle.
        goal = route.paths.sample_point(route.index, route.goal_arc_length).position
        elevation = sample_path_tables(
            route.elevation_profiles, route.index, route.cursor.progress
        )[0]
        points, is_valid = point_index.query_nearest(
            route.index, box.centre + box.heading * sight.ahead, elevation
        )
        points = points.replace(
            position=(points.position - box.centre).seen_from(box.heading),
            direction=points.direction.seen_from(box.heading),
        )
        goal = (goal - box.centre).seen_from(box.heading)
        return Scenery(
            goal, points, is_valid, _find_nearest_neighbors(observation, sight.neighbours), sight
        )

    def encode_goal(self) -> Array:
        """Return `GOAL_FEATURES` as `[feature, vehicle, *batch]`."""
        bearing = self.goal.normalize()
        distance = jnp.minimum(self.goal.length(), MAX_GOAL_DISTANCE)
        goal = bearing * distance
        return jnp.stack([goal.x / 30, goal.y / 15, bearing.x, bearing.y * 2, distance / 30 - 1])

    def encode_points(self) -> Array:
        """Return `POINT_FEATURES` of each road point as `[point * feature, vehicle, *batch]`."""
        position, direction = self.points.position, self.points.direction
        rows = [
            *(
                self.points.is_edge * 2.0 - 1,
                position.x / 10,
                position.y / 5,
                direction.x,
                direction.y * 2,
            ),
            _squash_distance(position.cross(direction), 2.0),  # ego offset to the left of the line
            _compute_proximity(position),
            (self.goal - position).normalize().dot(direction),
        ]
        return _flatten_set(self.seen, rows)

    def encode_neighbors(self) -> Array:
        """Return `NEIGHBOR_FEATURES` of each neighbor as `[slot * feature, vehicle, *batch]`."""
        neighbors = self.others
        position, heading, velocity = neighbors.position, neighbors.heading, neighbors.velocity
        rows = [
            *(position.x / 15, _squash_distance(position.y, 6.0), heading.x, heading.y),
            *(velocity.x / 8, velocity.y / 5),
            *((neighbors.size.x - 4.6) / 10, (neighbors.size.y - 1.85) / 4),
            _compute_proximity(position),
            jnp.maximum(3 / (1 + neighbors.ttc) - 3 / (1 + TTC_HORIZON), 0.0),
        ]
        return _flatten_set(neighbors.seen, rows)


def build_set_feature_names(set_name: str, fields: tuple[str, ...], slot_count: int) -> list[str]:
    return [f"{set_name}{slot}.{field}" for slot in range(slot_count) for field in fields]


def _find_nearest_neighbors(observation: Observation, slot_count: int) -> EgoFrameNeighbors:
    ego_box = observation.ego.box
    traffic = observation.traffic
    distance = jax.lax.stop_gradient((traffic.box.centre - ego_box.centre).length())
    scores = jnp.where(traffic.seen & (distance < MAX_NEIGHBOR_DISTANCE), -distance, -jnp.inf)
    padding = jnp.full((max(slot_count - len(scores), 0), *scores.shape[1:]), -jnp.inf)
    top_k = jax.lax.top_k(jnp.moveaxis(jnp.concatenate([scores, padding]), 0, -1), slot_count)
    scores, indices = materialize_arrays([jnp.moveaxis(array, -1, 0) for array in top_k])

    def gather_nearest(field: Any) -> Any:
        return jnp.take_along_axis(field, indices, axis=0, mode="clip") if field.ndim else field

    box = materialize_arrays(jax.tree.map(gather_nearest, traffic.box))
    is_valid = jnp.isfinite(scores)
    return EgoFrameNeighbors(
        position=(box.centre - ego_box.centre).seen_from(ego_box.heading),
        heading=box.heading.seen_from(ego_box.heading),
        velocity=(box.velocity - ego_box.velocity).seen_from(ego_box.heading),
        size=Vec2(box.half_length, box.half_width) * 2,
        ttc=materialize_arrays(
            jnp.where(is_valid, compute_time_to_collision(ego_box, box), NO_COLLISION_TIME)
        ),
        seen=is_valid,
    )


def _flatten_set(is_valid: Array, rows: list[Array]) -> Array:
    """Stack the mask `is_valid` and the masked `rows` as `[slot * feature, vehicle, *batch]`."""
    fields = jnp.stack(
        [jnp.where(is_valid, row, 0.0) for row in [jnp.ones(is_valid.shape), *rows]], axis=1
    )
    return fields.reshape(-1, *is_valid.shape[1:])


def _squash_distance(distance: Array, scale: float) -> Array:
    """Map `distance` to (-3, 3) with a softsign function, which is steepest near zero."""
    return 3 * distance / (jnp.abs(distance) + scale)


def _compute_proximity(position: Vec2) -> Array:
    return 3 / (1 + position.dot(position) / 25)
