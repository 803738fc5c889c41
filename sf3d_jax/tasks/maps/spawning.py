"""The actors of one world on a map: the recorded road users, or randomly spawned vehicles."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.tasks.maps.centerline import Centerline
from sf3d_jax.tasks.maps.lane_graph import ROUTE_END_MARGIN, SpawnRoute
from sf3d_jax.tasks.maps.recordings import Recording

MAX_EXIT_TICK = 2**30  # ticks
MAX_SPAWN_ATTEMPTS = 30  # rejection-sampling attempts per vehicle
MAX_SPAWN_SPEED = 10.0  # m/s
MIN_SPAWN_GAP = 4.0  # m to the vehicle ahead
MIN_SPAWN_HEADWAY = 1.2  # s to the vehicle ahead
MIN_LATERAL_GAP = 0.7  # m to an adjacent vehicle
MIN_LAYER_SEPARATION = 3.0  # m of height difference above which two vehicles cannot conflict


@dataclass(frozen=True)
class ActorSpec:
    """One actor, in the map's coordinates."""

    name: str
    kind: str
    centerline: Centerline
    pose: FloatArray  # [4] x, y, z in m and heading in rad
    arc_length: float  # m along `centerline`
    goal_arc_length: float  # m along `centerline`
    speed: float  # m/s
    size: tuple[float, float]  # m, length and width
    recording: Recording | None = None
    is_dynamic: bool = True
    entry_tick: int = 0  # ticks
    exit_tick: int = MAX_EXIT_TICK


def build_recorded_actors(recordings: Sequence[Recording], control_all: bool) -> list[ActorSpec]:
    """Return an actor for each of `recordings`.

    All moving vehicles are controlled if `control_all` is true or there is no ego; otherwise only
    the ego is. A stationary ego is replayed, and the first moving vehicle is controlled instead.
    """
    control_all = control_all or not any(recording.track.ego for recording in recordings)
    candidates = [recording for recording in recordings if recording.is_controllable]
    egos = [
        recording
        for recording in candidates
        if recording.track.ego or recording.track.motion == "planned"
    ] or candidates[:1]

    def build_spec(recording: Recording) -> ActorSpec:
        track = recording.track
        is_dynamic = recording.is_controllable if control_all else recording in egos
        is_replayed = track.motion == "recorded" and not is_dynamic
        z = recording.centerline.interpolate_pose(recording.arc_lengths[0])[2]
        return ActorSpec(
            track.name,
            track.kind,
            recording.centerline,
            np.r_[track.position[0, :2], z, track.heading[0]],
            recording.arc_lengths[0],
            recording.goal_arc_length,
            track.speed[0],
            (track.length, track.width),
            recording,
            is_dynamic,
            entry_tick=round(track.time[0] * TICK_RATE),
            exit_tick=round(track.time[-1] * TICK_RATE) + 1 if is_replayed else MAX_EXIT_TICK,
        )

    return [build_spec(recording) for recording in recordings]


def spawn_random_actors(
    routes: Sequence[SpawnRoute],
    trip_length: float,
    vehicle_count: int,
    size: tuple[float, float],
    rng: np.random.Generator,
    existing_actors: Sequence[ActorSpec] = (),
) -> list[ActorSpec]:
    """Sample `vehicle_count` vehicles of at most `size` (length, width in m) along `routes`.

    Positions are uniform. Fewer vehicles are returned if the map is full. Raising `vehicle_count`
    leaves the earlier vehicles unchanged.
    """
    window_ends = np.cumsum([route.max_arc_length - route.min_arc_length for route in routes])
    specs: list[ActorSpec] = []
    for actor_index in range(vehicle_count):
        for position_fraction, speed_fraction in rng.random((MAX_SPAWN_ATTEMPTS, 2)):
            distance = position_fraction * window_ends[-1]
            route_index = int(np.searchsorted(window_ends, distance))
            centerline = routes[route_index].centerline
            progress = routes[route_index].max_arc_length - window_ends[route_index] + distance
            route_speed = np.interp(progress, centerline.arc_lengths, centerline.speed_profile)
            speed = min(float(route_speed), MAX_SPAWN_SPEED) * (1 + speed_fraction) / 2
            goal = min(progress + trip_length, centerline.length - ROUTE_END_MARGIN)
            pose = centerline.interpolate_pose(progress)
            candidate = ActorSpec(
                str(actor_index), "vehicle", centerline, pose, progress, goal, speed, size
            )
            if not any(
                _is_too_close(candidate, spec) or _is_too_close(spec, candidate)
                for spec in (*existing_actors, *specs)
            ):
                specs.append(candidate)
                break
        else:
            break
    return specs


def _is_too_close(actor: ActorSpec, neighbor: ActorSpec) -> bool:
    """Return whether `neighbor` violates the minimum gap ahead of `actor` or beside it."""
    dx, dy, dz, angle = (neighbor.pose - actor.pose).tolist()
    length, width = actor.size
    neighbor_length, neighbor_width = neighbor.size
    standstill_distance = (length + neighbor_length) / 2 + MIN_SPAWN_GAP
    approach_speed = actor.speed + neighbor.speed * max(-math.cos(angle), 0)
    safe_distance = standstill_distance + MIN_SPAWN_HEADWAY * approach_speed
    if abs(dz) > MIN_LAYER_SEPARATION or (distance := math.hypot(dx, dy)) > safe_distance:
        return False
    projected_length = abs(math.sin(angle)) * neighbor_length
    if actor.recording and distance < standstill_distance:
        # A recorded actor's centerline may not match its body, so test in its body frame.
        offset = abs((complex(dx, dy) * cmath.exp(-1j * actor.pose[3])).imag)
        return offset < (width + max(neighbor_width, projected_length)) / 2 + MIN_LATERAL_GAP
    arc_lengths = np.linspace(actor.arc_length - 2, actor.arc_length + max(distance, 2), 16)
    path = actor.centerline.interpolate_pose(arc_lengths)
    projected_width = abs(math.cos(angle)) * neighbor_width
    min_distance = width / 2 + MIN_LATERAL_GAP + (projected_length + projected_width) / 2
    return bool(np.hypot(*(path[:, :2] - neighbor.pose[:2]).T).min() < min_distance)
