"""Failure predicates that tasks share."""

import jax.numpy as jnp
from jax import Array

from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.path import sample_path_tables
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.task import Failure

ROLLOVER_TILT_COSINE = 0.5  # cosine of the tilt from the road's normal: 60 degrees


def is_world_terminating(protocol: str) -> bool:
    """Return whether a rollover or terrain exit ends a world's scoring under `protocol`."""
    if protocol not in ("independent", "paper"):
        raise InputError(f"protocol: expected 'independent' or 'paper', got {protocol!r}")
    return protocol == "paper"


def get_dynamic_mask(scene: Scene, events: TickEvents) -> Array:
    """Return which actors are present and dynamic, as opposed to replayed or kinematic."""
    dynamic_mask = scene.actors.dynamic
    return events.present if dynamic_mask is None else events.present & dynamic_mask


def compute_road_edge_distance(scene: Scene, state: State) -> Array:
    """Return the distance in m from each vehicle's center to the road edge, negative off-road."""
    cursor = state.cursor
    roadway = scene.routes.roadway
    assert roadway is not None, "the scene's routes have no edges"
    right_edge, left_edge = sample_path_tables(
        (roadway.right, roadway.left), scene.actors.route, cursor.progress
    )[0]
    return jnp.minimum(left_edge - cursor.offset, cursor.offset - right_edge)


def is_overturned(events: TickEvents) -> Array:
    return events.road.tilt_cosine < ROLLOVER_TILT_COSINE


def worst_failure(events: TickEvents, task_failures: dict[Failure, Array]) -> Array:
    """Return the highest `Failure` among `task_failures`, collision, rollover and fault.

    Args:
        events: The tick's events, which determine collision, rollover and fault.
        task_failures: A `[vehicle, *batch]` mask for each failure that the task defines.
    """
    failures = task_failures | {
        Failure.COLLISION: events.contacts.collided,
        Failure.ROLLOVER: is_overturned(events),
        Failure.FAULT: events.faulted,
    }
    highest_failure = jnp.zeros(events.present.shape, int)
    for failure in sorted(failures):
        highest_failure = jnp.where(failures[failure], int(failure), highest_failure)
    return highest_failure
