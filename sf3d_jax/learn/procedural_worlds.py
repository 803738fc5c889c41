"""Procedural training worlds. They share no road or random sample with the benchmark."""

from typing import Annotated, Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from pydantic import Field, model_validator

from sf3d_jax.control.idm import IDM
from sf3d_jax.core.arrays import (
    fold_in,
    gather_flat,
    interpolate_range,
    sample_categorical,
    sample_uniform,
    to_leading_axis,
)
from sf3d_jax.core.config.base import Settings
from sf3d_jax.learn.environment import AGENT_DRIVER, TRAFFIC_DRIVER, World
from sf3d_jax.learn.road_bank import (
    CURVED_ROAD,
    LANE_CHANGE_ROUTE,
    LEAD_IN_LENGTH,
    MERGING_ROAD,
    OTHER_LANE_ROUTE,
    ROUTES_PER_ROAD,
    STRAIGHT_ROAD,
    TARGET_LANE_ROUTE,
    RoadBank,
    sample_road_index,
)
from sf3d_jax.learn.scripted_leader import ScriptedLeader
from sf3d_jax.learn.surfaces import Surfaces
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.road.grid import Grid
from sf3d_jax.sim.scene.scene import Actors, Scene
from sf3d_jax.tasks.lane_closure.task import LaneClosureTask

FAMILY_NAMES = ("straight", "curved", "following", "stop_and_go", "lane_change", "merge")
TRAINING_ROAD_SEED, DEVELOPMENT_ROAD_SEED = 0, 1  # `RoadBank` seeds
LANE_SPEED_RANGE = (0.0, 16.0)  # m/s, initial speed, sampled per lane
QUEUE_HEAD_RANGE = (-25.0, 0.0)  # m, station of each lane's first vehicle
GAP_RANGE = (3.0, 22.0)  # m between bumpers
TIME_GAP = 0.5  # s of travel added to the gap
MAX_LATERAL_OFFSET = 0.4  # m, initial offset from the route
MAX_HEADING_ERROR = 0.03  # rad, initial heading relative to the route
CLOSURE_DISTANCE_RANGE = (15.0, 60.0)  # m from the end of a merge to the end of the lane
FINISH_DISTANCE = 20.0  # m past `RoadBank.lane_change_end`
NO_CLOSURE_STATION = 1e6  # m

FamilyWeight = Annotated[float, Field(ge=0, le=1000)]


class TrainingSceneConfig(Settings):
    """Vehicle and agent counts, and the sampling weight of each scene family."""

    vehicles: int = Field(6, ge=1, le=32)
    """Number of vehicles per world."""
    agents: int | None = Field(None, ge=1)
    """Maximum number of agents; IDM drives the others. By default, all but a scripted leader."""
    straight: FamilyWeight = 0.5
    """Weight of lane keeping on a straight road."""
    curved: FamilyWeight = 1.0
    """Weight of lane keeping on a curved road."""
    following: FamilyWeight = 1.0
    """Weight of following a scripted leader that changes speed."""
    stop_and_go: FamilyWeight = 2.0
    """Weight of following a scripted leader that brakes to a stop."""
    lane_change: FamilyWeight = 1.5
    """Weight of scenes in which half of the vehicles of one lane change to the other."""
    merge: FamilyWeight = 4.0
    """Weight of scenes in which the left or the right lane ends."""

    @model_validator(mode="after")
    def _check_weights_and_counts(self) -> Self:
        if not any(self.family_weights):
            raise ValueError("at least one family weight must be greater than 0")
        if (self.agents or 0) > self.vehicles:
            raise ValueError(f"agents ({self.agents}) must be at most vehicles ({self.vehicles})")
        return self

    @property
    def family_weights(self) -> list[float]:
        return [getattr(self, family) for family in FAMILY_NAMES]


class ProceduralSample(struct.PyTreeNode):
    """The per-world data of `ProceduralWorlds`."""

    family_index: Array  # [*batch] int, index into `FAMILY_NAMES`
    road_index: Array  # [*batch] int
    closure_station: Array  # [*batch] station at which the other lane ends
    actors: Actors
    scripted_leader: ScriptedLeader
    condition: Condition  # without its grids
    key: Array


class ProceduralWorlds(struct.PyTreeNode):
    """An on-device world generator. A world's scene depends on its key, but not on `surfaces`."""

    scenes: TrainingSceneConfig = struct.field(pytree_node=False, default=TrainingSceneConfig())
    surfaces: Surfaces = struct.field(pytree_node=False, default=Surfaces())
    road_bank: RoadBank = struct.field(
        default_factory=lambda: RoadBank.from_seed(TRAINING_ROAD_SEED)
    )
    vehicle: Vehicle = struct.field(default_factory=Vehicle)

    def draw(self, key: Array) -> ProceduralSample:
        """Sample one world per `key`. Names that end in `_u` are uniform samples in [0, 1)."""
        family_u, curve_u, road_u, closure_u, leader_u = sample_uniform(fold_in(key, 0), (5,))
        family_index = sample_categorical(self.scenes.family_weights, family_u)
        is_straight, is_curved, is_following, is_stop_and_go, is_lane_change, is_merge = (
            family_index == index for index in range(len(FAMILY_NAMES))
        )
        road_kind = jnp.where(
            is_curved | (~is_straight & (curve_u < 0.5)), CURVED_ROAD, STRAIGHT_ROAD
        )
        road_index = sample_road_index(
            jnp.where(is_lane_change | is_merge, MERGING_ROAD, road_kind), road_u
        )
        merge_end = gather_flat(self.road_bank.lane_change_end, road_index)
        closure_station = merge_end + interpolate_range(CLOSURE_DISTANCE_RANGE, closure_u)

        # A slow leader at some merges reproduces the queues of dense traffic.
        has_leader = (
            is_following | is_stop_and_go | ((is_lane_change | is_merge) & (leader_u < 0.3))
        )
        actors, is_leader = self._sample_actors(
            road_index,
            target_lane_probability=jnp.where(is_following | is_stop_and_go, 0.8, 0.5),
            lane_change_probability=jnp.where(is_merge, 1.0, jnp.where(is_lane_change, 0.5, 0.0)),
            has_leader=has_leader & (self.scenes.vehicles > 1),
            key=fold_in(key, 1),
        )
        return ProceduralSample(
            family_index=family_index,
            road_index=road_index,
            closure_station=jnp.where(is_merge, closure_station, NO_CLOSURE_STATION),
            actors=actors,
            scripted_leader=_sample_scripted_leader(is_leader, is_stop_and_go, fold_in(key, 2)),
            condition=self.surfaces.sample_condition(self.road_bank, road_index, fold_in(key, 3)),
            key=fold_in(key, 4),
        )

    def build(self, sample: ProceduralSample) -> World:
        roads = self.road_bank
        merge_end = gather_flat(roads.lane_change_end, sample.road_index) + LEAD_IN_LENGTH
        task = LaneClosureTask(
            centerline=roads.centerlines,
            lane_width=gather_flat(roads.lane_width, sample.road_index),
            merge_end=merge_end,
            closure=sample.closure_station + LEAD_IN_LENGTH,
            finish=merge_end + FINISH_DISTANCE,
            failure_ends_world=False,
            road_index=sample.road_index,
            open_side=gather_flat(roads.target_side, sample.road_index),
            closing_route=ROUTES_PER_ROAD * sample.road_index + LANE_CHANGE_ROUTE,
        )
        condition = sample.condition.replace(
            heights=roads.height_grid, friction=Grid.from_constant(1.0)
        )
        scene = Scene(
            roads.routes,
            sample.actors,
            self.vehicle.broadcast_to_batch(sample.road_index),
            sample.key,
        )
        return World(scene, condition, task, sample.scripted_leader)

    def _sample_actors(
        self,
        road_index: Array,
        target_lane_probability: Array,
        lane_change_probability: Array,
        has_leader: Array,
        key: Array,
    ) -> tuple[Actors, Array]:
        """Sample one queue of vehicles per lane. Return the actors and the scripted-leader mask.

        Where `has_leader` is true, the last vehicle index is the leader of the target lane.
        """
        vehicle_count = self.scenes.vehicles
        vehicle_samples = sample_uniform(fold_in(key, 0), (6, vehicle_count))
        lane_u, change_u, gap_u, offset_u, heading_u, headway_u = vehicle_samples
        speed_u, head_u, (rotation_u, _) = sample_uniform(fold_in(key, 1), (3, 2))
        vehicle_index = to_leading_axis(jnp.arange(vehicle_count), road_index)
        is_leader = has_leader & (vehicle_index == vehicle_count - 1)
        follower_count = vehicle_count - has_leader
        rotated_index = (vehicle_index + (rotation_u * follower_count).astype(int)) % follower_count
        queue_rank = jnp.where(is_leader, -1, rotated_index)
        in_target_lane = is_leader | (lane_u < target_lane_probability)

        speed = interpolate_range(
            LANE_SPEED_RANGE, jnp.where(in_target_lane, speed_u[0], speed_u[1])
        )
        gap = interpolate_range(GAP_RANGE, gap_u) + TIME_GAP * speed
        spacing = gap + jnp.max(self.vehicle.length)
        is_ahead = (in_target_lane[:, None] == in_target_lane) & (queue_rank[:, None] < queue_rank)
        head_station = interpolate_range(
            QUEUE_HEAD_RANGE, jnp.where(in_target_lane, head_u[0], head_u[1])
        )
        station = head_station - (is_ahead * spacing[:, None]).sum(axis=0)
        route = jnp.where(change_u < lane_change_probability, LANE_CHANGE_ROUTE, OTHER_LANE_ROUTE)
        route = jnp.where(in_target_lane, TARGET_LANE_ROUTE, route)
        actors = Actors.on_routes(
            self.road_bank.routes,
            ROUTES_PER_ROAD * road_index + route,
            station + LEAD_IN_LENGTH,
            speed,
            1 + headway_u,
        )
        offset = interpolate_range((-MAX_LATERAL_OFFSET, MAX_LATERAL_OFFSET), offset_u)
        position = actors.position.replace(y=actors.position.y + offset)
        is_agent = ~is_leader & (vehicle_index < (self.scenes.agents or vehicle_count))
        heading_error = interpolate_range((-MAX_HEADING_ERROR, MAX_HEADING_ERROR), heading_u)
        return actors.replace(
            position=position,
            heading=actors.heading + heading_error,
            driver=jnp.where(is_agent, AGENT_DRIVER, TRAFFIC_DRIVER),
        ), is_leader


def _sample_scripted_leader(is_leader: Array, is_stop_and_go: Array, key: Array) -> ScriptedLeader:
    high_u, low_u, cycle_u, phase_u, braking_u = sample_uniform(key, (5,))
    high_speed = interpolate_range((6.0, 16.0), high_u)
    low_speed = jnp.where(is_stop_and_go, 0.0, high_speed * interpolate_range((0.5, 1.0), low_u))
    return ScriptedLeader(
        high_speed=jnp.where(is_leader, high_speed, IDM.desired_speed),
        low_speed=jnp.where(is_leader, low_speed, IDM.desired_speed),
        cycle_duration=interpolate_range((10.0, 24.0), cycle_u),
        phase=phase_u / 2,
        max_deceleration=jnp.where(is_leader, interpolate_range((1.5, 6.0), braking_u), 8.0),
    )
