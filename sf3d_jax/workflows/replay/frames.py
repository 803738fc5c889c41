"""Records and the frame sampler for the paired trajectories that a replay shows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jax import Array

from sf3d_jax.errors import InputError
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.recording import FrameSampler
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.trajectory import Trajectory, sample_dynamics
from sf3d_jax.tasks.description import MapGeometry

MAX_SAMPLE_COUNT = 250_000  # vehicles times frames

ArcLengthFunction = Callable[[Episode], Array]


@dataclass(frozen=True)
class VehicleSummary:
    """The outcome of one vehicle. Times are in s, and None if the event did not occur."""

    description: str
    is_tested: bool
    is_replayed: bool  # it has no controller and no tires
    failure_time: float | None
    passage_time: float | None = None
    closest_approach_time: float | None = None


@dataclass(frozen=True)
class ReplayTrajectory:
    """The trajectory of a world under a single condition."""

    name: str
    condition: Condition  # with a batch of one world
    trajectory: Trajectory  # without batch axes
    vehicles: list[VehicleSummary]


@dataclass(frozen=True)
class PairedTrajectories:
    controller_name: str
    seed: int
    title: str
    geometry: MapGeometry
    scene: Scene  # with a batch of one world
    frame_interval: float  # s between frames, the first of which is at 0
    trajectories: tuple[ReplayTrajectory, ReplayTrajectory]  # the reference, and the condition


def compile_replay_sampler(
    executor: BatchExecutor,
    controller: Controller,
    get_arc_length: ArcLengthFunction,
    sample_count: int,
) -> FrameSampler:
    """Return the sampler of a replay's channels. `sample_count` is vehicles times frames."""
    if sample_count > MAX_SAMPLE_COUNT:
        raise InputError(
            f"a replay is limited to {MAX_SAMPLE_COUNT:,} samples (vehicles times frames), "
            f"got {sample_count:,}"
        )
    sample_frame = executor.compile_function(partial(_sample_frame, get_arc_length))
    return partial(sample_frame, executor.replicate_inputs(controller))


def _sample_frame(
    get_arc_length: ArcLengthFunction,
    controller: Controller,
    scene: Scene,
    condition: Condition,
    episode: Episode,
) -> Trajectory:
    sample = sample_dynamics(scene, condition, controller, episode)
    return sample.replace(arc_length=get_arc_length(episode))
