"""The `Task` protocol: the success and failure rules that a rollout applies at each tick."""

import enum
from typing import Any, Protocol

from flax import struct
from jax import Array

from sf3d_jax.core.protocols import implements_protocol
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scene.state import State, TickEvents


class Failure(enum.IntEnum):
    """Failure types. If several occur in the same tick, the highest value is recorded."""

    NONE = 0
    OFF_ROAD = 1
    INCURSION = 2
    COLLISION = 3
    ROLLOVER = 4
    FAULT = 5


class Verdict(struct.PyTreeNode):
    """A task's evaluation of one tick. Fields are `[vehicle, *batch]`."""

    failure: Array  # int, a `Failure`
    arrived: Array  # bool, the vehicle is past the finish line
    complied: Array  # bool, all other requirements of strict success, if any, are met
    ends_world: Array  # bool, terminates the scoring of every vehicle in the world
    station: Array | None = None  # m along the road, from a task that has `gates`
    is_removed: Array | None = None  # bool, the vehicle is absent in the next tick


class Task(Protocol):
    """A pytree that defines success and failure, which keeps the rollout task-independent.

    A task may also implement `SupportsGates`.
    """

    def init(self, scene: Scene, state: State) -> Any:
        """Return the task's initial memory for `scene` and its initial `state`."""

    def judge(
        self, scene: Scene, state: State, events: TickEvents, memory: Any
    ) -> tuple[Verdict, Any]:
        """Evaluate one tick.

        Args:
            scene: The simulated scene.
            state: The state at the end of the tick.
            events: The contacts, faults and tire forces of the tick.
            memory: The memory returned by `init` or by the previous call.

        Returns:
            The verdict and the updated memory.
        """


class SupportsGates(Protocol):
    @property
    def gates(self) -> Array:
        """The stations at which speeds are measured, in meters along the road."""


def get_gates(task: Task) -> Array | None:
    return task.gates if implements_protocol(task, SupportsGates) else None
