"""The neural-network controller, and warm-starting of its weights from a parent policy."""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.features import (
    ACTION_NAMES,
    FeatureConfig,
    Features,
    convert_action_to_command,
)
from sf3d_jax.control.network import NetworkWeights, NeuralNetwork
from sf3d_jax.control.stanley import Stanley
from sf3d_jax.errors import InputError
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.road.road_points import Sight
from sf3d_jax.sim.sensors import Sensor

ACTOR_OUTPUT_COUNT = 2 * len(ACTION_NAMES)  # a mode and a concentration per action
MAX_PEDAL_ACCELERATION = 8.0  # m/s² at a pedal action of ±1, for a `pedal_only` policy


class PolicyMemory(struct.PyTreeNode):
    last_action: Array  # [2, vehicle, *batch]
    hidden: Array | None  # [unit, vehicle, *batch] GRU state


class Policy(struct.PyTreeNode):
    """A controller that applies one network to every vehicle and acts on the mean of its output.

    The network outputs a Beta distribution per action. Create a policy with `load_policy` or
    `PPO.policy`.

    Attributes:
        weights: Network parameters, the only pytree leaves.
        inputs: Input features and decision period.
        network: Network architecture.
        pedal_only: Use only the pedal action, with the Stanley steering and the map grade
            compensation of `IDM`.
    """

    weights: NetworkWeights
    inputs: FeatureConfig = struct.field(pytree_node=False)
    network: NeuralNetwork = struct.field(pytree_node=False)
    pedal_only: bool = struct.field(pytree_node=False, default=False)

    @property
    def period(self) -> int:
        """Ticks of 1/60 s between decisions."""
        return self.inputs.period

    @property
    def sight(self) -> Sight | None:
        """The road-point observation settings of a goal policy, else `None`."""
        return self.inputs.goal

    @property
    def sensor(self) -> Sensor | None:
        """The friction preview sensor, or `None` if the inputs use no preview."""
        return self.inputs.sensor

    def sensing(self, **changes: Any) -> Policy:
        """Return a copy with the same weights and modified preview sensor settings.

        Args:
            **changes: `Sensor` fields to override, such as `mu_noise`, `delay` or `range`.

        Returns:
            The modified policy.

        Raises:
            InputError: The policy has no preview, or `changes` is invalid or has `distances`.
        """
        if self.inputs.preview is None:
            raise InputError("sensing() requires a policy with a preview; inputs.preview is None")
        if "distances" in changes:
            raise InputError(
                f"sensing() cannot change distances, got {reprlib.repr(changes['distances'])}"
            )
        sensor = Sensor.parse(self.inputs.preview.model_dump() | changes, "sensor")
        return self.replace(inputs=self.inputs.model_copy(update={"preview": sensor}))

    def init(self, observation: Observation, key: Array) -> PolicyMemory:
        """Return a zero previous action and GRU state for each vehicle of `observation`."""

        def create_zeros(row_count: int) -> Array:
            return jnp.zeros((row_count, *observation.ego.speed.shape))

        memory_size = self.network.memory_size
        last_action = create_zeros(len(ACTION_NAMES))
        return PolicyMemory(last_action, create_zeros(memory_size) if memory_size else None)

    def act(
        self, observation: Observation, memory: PolicyMemory, key: Array
    ) -> tuple[Command, PolicyMemory]:
        """Return the command for `observation` and the updated `memory`. `key` is unused."""
        features = self.inputs.encode(
            Features.from_observation(observation, memory.last_action, self.sight)
        )
        hidden_state = jax.tree.map(lambda field: jnp.moveaxis(field, 0, -1), memory.hidden)
        is_present = observation.ego.present
        outputs, hidden_state = self.network.run(
            self.weights, features[None], hidden_state, is_present[None]
        )
        alpha, beta = concentrations(outputs[0])
        memory = PolicyMemory(2 * alpha / (alpha + beta) - 1, hidden_state)
        memory = jax.tree.map(lambda field: jnp.moveaxis(field, -1, 0), memory)
        if self.pedal_only:
            acceleration = observation.route.add_grade_compensation(
                memory.last_action[0] * MAX_PEDAL_ACCELERATION
            )
            return Command(acceleration, Stanley().steering(observation)), memory
        return convert_action_to_command(memory.last_action, observation.ego), memory


def concentrations(outputs: Array) -> tuple[Array, Array]:
    """Compute the parameters of the Beta distribution of each action, on [0, 1].

    Args:
        outputs: Actor network outputs, `[..., 4]`.

    Returns:
        `alpha` and `beta`, each `[..., 2]`. Both exceed 1, so the distribution is unimodal.
    """
    mode = jax.nn.sigmoid(outputs[..., : len(ACTION_NAMES)])
    concentration = jnp.exp(3 + 4 * jnp.tanh(outputs[..., len(ACTION_NAMES) :] / 4))
    return 1 + concentration * mode, 1 + concentration * (1 - mode)


def warm_start_policy(child: Policy, parent: Policy) -> Policy:
    """Copy the weights of `parent` into `child`. New inputs get zero weights and have no effect."""
    child_names, parent_names = child.inputs.names, parent.inputs.names
    if missing_names := [name for name in parent_names if name not in child_names]:
        suffix = " and more" if len(missing_names) > 3 else ""
        raise InputError(
            f"the parent requires inputs that are missing from this run: "
            f"{', '.join(missing_names[:3])}{suffix}"
        )
    child_network, parent_network = child.network, parent.network
    is_memory_compatible = parent_network.memory_size in (0, child_network.memory_size)
    if parent_network.widths != child_network.widths or not is_memory_compatible:
        raise InputError(
            f"the parent has widths {list(parent_network.widths)} and memory "
            f"{parent_network.memory_size}, but this run has widths {list(child_network.widths)} "
            f"and memory {child_network.memory_size}"
        )
    expected_widths = child_network.encoder and child_network.encoder.widths
    actual_widths = parent_network.encoder and parent_network.encoder.widths
    if actual_widths != expected_widths:
        raise InputError(
            f"the parent has the encoder {actual_widths}, but this run has {expected_widths}"
        )
    if parent_network.encoder:
        parent_names = parent_names[: -parent_network.encoder.set_input_count]
    layer_name = "layer0" if child_network.encoder is None else "ego0"
    row_indices = jnp.array([child_names.index(name) for name in parent_names])
    input_layer = parent.weights[layer_name]
    kernel = (
        jnp.zeros_like(child.weights[layer_name]["kernel"])
        .at[row_indices]
        .set(input_layer["kernel"])
    )
    weights = child.weights | parent.weights | {layer_name: input_layer | {"kernel": kernel}}
    return child.replace(weights=weights)
