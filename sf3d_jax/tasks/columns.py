"""The input and the column types of `TaskDefinition.build_columns`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import struct
from numpy.typing import NDArray

from sf3d_jax.core.geometry.vectors import Vec2
from sf3d_jax.sim.episode import Episode
from sf3d_jax.sim.outcome import Outcome
from sf3d_jax.sim.safety import Safety
from sf3d_jax.sim.scene.scene import Actors, Scene

IndexArray = NDArray[np.int_]


@dataclass(frozen=True)
class CategoricalColumn:
    """A string column as indices, which convert to Arrow much faster than NumPy strings."""

    categories: Sequence[str]
    indices: Any  # int, broadcasts to [vehicle, world]
    is_valid: Any = True  # bool, broadcasts like `indices`; False marks a null entry


class FinalState(struct.PyTreeNode):
    """The fields of a scene and its finished episode that the result rows are computed from."""

    actors: Actors
    outcome: Outcome
    safety: Safety
    position: Vec2  # [vehicle, *batch] m, world
    task_memory: Any

    @staticmethod
    def from_episode(scene: Scene, episode: Episode) -> FinalState:
        assert episode.safety is not None
        position = episode.state.motion.position.xy
        return FinalState(
            scene.actors, episode.outcome, episode.safety, position, episode.task_memory
        )
