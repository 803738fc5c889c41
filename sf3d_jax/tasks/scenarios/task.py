"""The scenario task: failure rules, termination and criticality metrics of the ego."""

from functools import reduce

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import (
    abs_zero_subgradient,
    materialize_arrays,
    min_leading_axis,
    tree_where,
)
from sf3d_jax.core.geometry.boxes import (
    NO_COLLISION_TIME,
    OrientedBox,
    compute_separating_axes,
    is_on_same_level,
)
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.metrics.task import compute_road_edge_distance, worst_failure
from sf3d_jax.sim.physics.step import TICK_SECONDS
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.signals import Light, find_upcoming_signal
from sf3d_jax.sim.scene.state import State, TickEvents
from sf3d_jax.sim.surrogate_measures import compute_drac, compute_rss_distance
from sf3d_jax.sim.task import Failure, Verdict

EGO_INDEX = 0
MAX_DISTANCE = 100.0  # m
MAX_RSS_RATIO = 10.0
MAX_MARGIN = 10.0  # s
MARGIN_SECONDS_PER_METER = 3.0  # converts a clearance to a time margin


class CriticalityMetrics(struct.PyTreeNode):
    """The ego's extreme values up to its failure or the stop trigger, each `[*batch]`."""

    min_distance: Array  # m to another body, along the axis of greatest separation
    max_drac: Array  # m/s², deceleration rate to avoid a crash (DRAC)
    rss_ratio: Array  # minimum ratio of the gap to a leader to the RSS safe distance
    margin: Array  # s, minimum of the time to any failure and the clearances converted to time
    impact_speed: Array  # m/s, relative speed in a collision, or the ego's speed in other failures


class ScenarioTaskState(struct.PyTreeNode):
    """The state that `ScenarioTask` carries between ticks."""

    criticality: CriticalityMetrics
    front_arc_length: Array  # [vehicle, *batch] m along the route, of the front bumper
    previous_box: OrientedBox  # [vehicle, *batch], at the end of the previous tick
    is_done: Array  # [*batch] bool


class ScenarioTask(struct.PyTreeNode):
    """A vehicle fails by collision, rollover, leaving the road, or running a red light.

    A red-light violation is a `Failure.INCURSION`. The episode terminates when the ego fails or
    reaches its goal, or when the stop trigger fires.
    """

    def init(self, scene: Scene, state: State) -> ScenarioTaskState:
        zero = jnp.zeros_like(state.cursor.progress[EGO_INDEX])
        criticality = CriticalityMetrics(
            zero + MAX_DISTANCE, zero, zero + MAX_RSS_RATIO, zero + MAX_MARGIN, zero
        )
        front_arc_length = _compute_front_arc_length(scene, state)
        return ScenarioTaskState(
            criticality, front_arc_length, _compute_boxes(scene, state), zero != 0
        )

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: ScenarioTaskState
    ) -> tuple[Verdict, ScenarioTaskState]:
        actors, script_state = scene.actors, state.script_state
        front_arc_length = _compute_front_arc_length(scene, state)
        edge_distance = jnp.full_like(front_arc_length, MAX_DISTANCE)
        if scene.routes.roadway is not None:
            edge_distance = compute_road_edge_distance(scene, state)
        signal = find_upcoming_signal(
            scene.signals, actors.route, memory.front_arc_length, state.tick * TICK_SECONDS
        )
        is_red = signal.light == int(Light.RED)
        step_distance = front_arc_length - memory.front_arc_length
        time_to_line = signal.distance * TICK_SECONDS / jnp.maximum(step_distance, 1e-6)
        time_to_red = jnp.where(is_red, time_to_line, NO_COLLISION_TIME)
        # Actors that the script steers are exempt from the off-road and red-light rules.
        is_subject_to_rules = events.present
        if script_state is not None:
            is_subject_to_rules = ~script_state.setpoint.controls_steering
        is_subject_to_rules = is_subject_to_rules.at[EGO_INDEX].set(True)
        violations = {
            Failure.OFF_ROAD: is_subject_to_rules & (edge_distance < 0),
            Failure.INCURSION: is_subject_to_rules & is_red & (step_distance > signal.distance),
        }
        failure = worst_failure(events, violations)
        has_failed = failure[EGO_INDEX] != int(Failure.NONE)
        margin = jnp.minimum(time_to_red, MARGIN_SECONDS_PER_METER * edge_distance)[EGO_INDEX]
        tick_metrics = _measure_criticality(memory.previous_box, events, has_failed, margin)
        criticality = jax.tree.map(jnp.minimum, memory.criticality, tick_metrics).replace(
            max_drac=jnp.maximum(memory.criticality.max_drac, tick_metrics.max_drac),
            impact_speed=tick_metrics.impact_speed,
        )
        all_false = jnp.zeros_like(events.present)
        has_arrived = all_false if actors.goal is None else state.cursor.progress >= actors.goal
        is_stopped = script_state is not None and script_state.is_stopped
        is_terminal = has_failed | has_arrived[EGO_INDEX] | is_stopped
        verdict = Verdict(
            failure, has_arrived, complied=~all_false, ends_world=all_false | is_terminal
        )
        criticality = tree_where(memory.is_done, memory.criticality, criticality)
        boxes = _compute_boxes(scene, state)
        return verdict, ScenarioTaskState(
            criticality, front_arc_length, boxes, memory.is_done | is_terminal
        )


def _measure_criticality(
    boxes: OrientedBox, events: TickEvents, has_failed: Array, margin: Array
) -> CriticalityMetrics:
    """Compute one tick's metrics from `boxes` at its start, before an impact changes any speed."""
    ego_box = jax.tree.map(lambda field: field[EGO_INDEX], boxes)
    pair_mask = NeighborList().get_pair_mask(events.present)
    is_neighbor = pair_mask[:, EGO_INDEX] & is_on_same_level(ego_box, boxes)
    axes = compute_separating_axes(ego_box, boxes)
    separation = jnp.maximum(reduce(jnp.maximum, (axis.gap for axis in axes)), 0.0)
    separation = materialize_arrays(jnp.where(is_neighbor, separation, MAX_DISTANCE))
    has_collided = events.contacts.collided[EGO_INDEX]
    distance = min_leading_axis(separation)

    ego_speed = ego_box.velocity.dot(ego_box.heading)
    longitudinal_speeds = boxes.velocity.dot(ego_box.heading)
    is_leader = is_neighbor & (axes[0].offset > 0) & (axes[1].gap < 0)
    rss_distance = compute_rss_distance(abs_zero_subgradient(ego_speed), longitudinal_speeds)
    rss_distance = jnp.maximum(rss_distance, 1e-3)
    rss_ratios = jnp.where(is_leader, jnp.maximum(axes[0].gap, 0.0) / rss_distance, MAX_RSS_RATIO)

    pairwise_ttc = events.contacts.pairwise_ttc
    is_impact = pairwise_ttc[:, EGO_INDEX] < TICK_SECONDS
    impact_speeds = jnp.where(is_impact, (boxes.velocity - ego_box.velocity).length(), 0.0)
    margin = jnp.minimum(
        margin, jnp.minimum(events.contacts.ttc[EGO_INDEX], MARGIN_SECONDS_PER_METER * distance)
    )
    return CriticalityMetrics(
        min_distance=jnp.where(has_collided, 0.0, distance),
        max_drac=compute_drac(boxes, pairwise_ttc, NeighborList())[EGO_INDEX],
        rss_ratio=min_leading_axis(materialize_arrays(rss_ratios)),
        margin=jnp.where(has_failed, 0.0, margin),
        impact_speed=jnp.where(
            has_collided, -min_leading_axis(-impact_speeds), has_failed * ego_box.velocity.length()
        ),
    )


def _compute_front_arc_length(scene: Scene, state: State) -> Array:
    return state.cursor.progress + scene.vehicle.length / 2


def _compute_boxes(scene: Scene, state: State) -> OrientedBox:
    boxes = state.motion.compute_box(scene.vehicle, state.motion.attitude.to_frame())
    return jax.tree.map(lambda field: jnp.broadcast_to(field, state.present.shape), boxes)
