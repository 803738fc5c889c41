"""The `Controller` protocol, and the `Blind` and `Team` wrappers."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import fold_in, tree_where
from sf3d_jax.core.protocols import implements_protocol
from sf3d_jax.core.transforms.gpu_lowering import replace_on_gpu
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.road.road_points import Sight


class Controller(Protocol):
    """A pytree that computes commands for all vehicles. Its leaves are its gains or weights.

    Worlds are batched on the trailing axes, so reduce only over leading axes. A controller may also
    implement `SupportsSensor` and `SupportsSight`.
    """

    @property
    def period(self) -> int:
        """The number of ticks (1/60 s) between decisions, during which the command is held."""

    def init(self, observation: Observation, key: Array) -> Any:
        """Return the initial memory: any pytree of arrays, or None.

        Args:
            observation: The first observation of the episode.
            key: One PRNG key per world, `[*batch]`, for use with `sf3d_jax.draw`.
        """

    def act(self, observation: Observation, memory: Any, key: Array) -> tuple[Command, Any]:
        """Compute the command for one decision.

        Args:
            observation: The current observation.
            memory: The memory returned by `init` or by the previous call.
            key: One PRNG key per world, `[*batch]`, different at each call.

        Returns:
            The command and the updated memory.
        """


class SupportsSensor(Protocol):
    @property
    def sensor(self) -> Any:
        """The `Sensor` that specifies the controller's road preview."""


class SupportsSight(Protocol):
    @property
    def sight(self) -> Any:
        """A pytree of the `Sight`s that specify which road points the controller observes."""


def get_sensor(controller: Controller) -> Any:
    """Return the `Sensor` of `controller` or None, or for a `Team` a tuple of these."""
    return controller.sensor if implements_protocol(controller, SupportsSensor) else None


def get_sights(controller: Controller) -> list[Sight]:
    """Return the `Sight`s of `controller`, for which the scene must provide road points."""
    if not implements_protocol(controller, SupportsSight):
        return []
    # A user controller may have an unrelated `sight` attribute, such as a range in m.
    return [leaf for leaf in jax.tree.leaves(controller.sight) if isinstance(leaf, Sight)]


def run_controller(
    controller: Controller, observation: Observation, memory: Any, key: Array
) -> tuple[Command, Any]:
    """Call `controller.act` and broadcast the command to `[vehicle, *batch]`."""
    command, memory = controller.act(observation, memory, key)
    speed = observation.ego.speed
    fields = command.acceleration, command.steering
    return Command(
        *(jnp.broadcast_to(field, speed.shape).astype(speed.dtype) for field in fields)
    ), memory


class Blind(struct.PyTreeNode):
    """A wrapper that replaces a controller's road preview with that of a dry, level road."""

    wrapped_controller: Controller  # receives the replaced preview

    @property
    def period(self) -> int:
        """The decision period of the wrapped controller, in ticks."""
        return self.wrapped_controller.period

    @property
    def sensor(self) -> Any:
        """The sensor of the wrapped controller, with a range of 0."""
        return jax.tree.map(
            lambda sensor: sensor.model_copy(update={"range": 0.0}),
            get_sensor(self.wrapped_controller),
        )

    @property
    def sight(self) -> list[Sight]:
        """The `Sight`s of the wrapped controller."""
        return get_sights(self.wrapped_controller)

    def init(self, observation: Observation, key: Array) -> Any:
        """Return the wrapped controller's initial memory. See `Controller.init`."""
        return self.wrapped_controller.init(observation, key)

    def act(self, observation: Observation, memory: Any, key: Array) -> tuple[Command, Any]:
        """Return the wrapped controller's command and memory. See `Controller.act`."""
        return self.wrapped_controller.act(observation, memory, key)


class TeamMemory(struct.PyTreeNode):
    tick: Array  # int, ticks since `init`; a scalar, so that `lax.cond` can skip members
    members: tuple[tuple[Command, Any], ...]  # the last command and the memory of each member


class Team(struct.PyTreeNode):
    """A composite of controllers, each with a separate decision period.

    `Actors.driver` is the index of the member that controls each vehicle. A vehicle with an invalid
    index receives a NaN command and fails with `Failure.FAULT`.
    """

    members: tuple[Controller, ...]

    @property
    def period(self) -> int:
        """The greatest common divisor of the members' periods, in ticks."""
        return math.gcd(*(member.period for member in self.members))

    @property
    def sensor(self) -> tuple[Any, ...]:
        """The sensor of each member, or None for a member without a sensor."""
        return tuple(get_sensor(member) for member in self.members)

    @property
    def sight(self) -> list[Sight]:
        """The `Sight`s of all members."""
        return [sight for member in self.members for sight in get_sights(member)]

    def init(self, observation: Observation, key: Array) -> TeamMemory:
        """Return the initial memory of all members. See `Controller.init`."""
        zero_command = Command(*[jnp.zeros_like(observation.ego.speed)] * 2)
        memories = [
            member.init(_select_preview(observation, index), fold_in(key, index))
            for index, member in enumerate(self.members)
        ]
        return TeamMemory(jnp.zeros((), int), tuple((zero_command, memory) for memory in memories))

    def act(
        self, observation: Observation, memory: TeamMemory, key: Array
    ) -> tuple[Command, TeamMemory]:
        """Run the members that are due and select each vehicle's command. See `Controller.act`."""

        def run_member(index: int) -> tuple[Command, Any]:
            member, previous_output = self.members[index], memory.members[index]
            is_due = memory.tick % member.period == 0
            return jax.lax.cond(
                replace_on_gpu(is_due, True) if member.period == self.period else is_due,
                lambda: run_controller(
                    member,
                    _select_preview(observation, index),
                    previous_output[1],
                    fold_in(key, index),
                ),
                lambda: previous_output,
            )

        outputs = tuple(run_member(index) for index in range(len(self.members)))
        command = Command(jnp.nan, jnp.nan)
        for index, (member_command, _) in enumerate(outputs):
            command = tree_where(observation.ego.driver == index, member_command, command)
        return command, TeamMemory(memory.tick + self.period, outputs)


def _select_preview(observation: Observation, member_index: int) -> Observation:
    """Return `observation` with only the preview of the member at `member_index`."""
    return observation.replace(preview=observation.preview and observation.preview[member_index])
