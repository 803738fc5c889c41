"""The neural network of actors and critics. Only this module uses Flax Linen."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

NetworkWeights = dict[str, Any]

# TF32 has a 10-bit mantissa on GPU tensor cores. CPUs ignore this setting and use float32.
TRAINING_PRECISION = "tensorfloat32"


@jax.custom_jvp
def elu(x: Array) -> Array:
    """Compute ELU without the slow `expm1` of `jax.nn.elu`. The derivative reuses the result."""
    return jnp.where(x > 0, x, jnp.exp(x) - 1)


elu.defjvps(lambda tangent, result, x: tangent * jnp.minimum(result + 1, 1.0))


@jax.custom_jvp
def max_pool(members: Array) -> Array:
    """Return the maximum of zero and `members` over axis 0. Tangents of ties are summed."""
    return members.max(axis=0, initial=0.0)


max_pool.defjvps(
    lambda tangent, maximum, members: jnp.where(members == maximum, tangent, 0.0).sum(axis=0)
)


@dataclass(frozen=True)
class SetEncoder:
    """Layer sizes of a permutation-invariant encoder for inputs that end with sets.

    The ego inputs pass through ELU layers. The members of each set pass through shared ReLU layers
    and are max-pooled. A member whose first feature is 0 is masked out.
    """

    set_shapes: tuple[tuple[int, int], ...]  # (member count, features per member) of each set
    ego_widths: tuple[int, ...]
    member_widths: tuple[int, ...]

    @property
    def widths(self) -> dict[str, list[int]]:
        return {"ego": list(self.ego_widths), "members": list(self.member_widths)}

    @property
    def set_input_count(self) -> int:
        return sum(member_count * feature_count for member_count, feature_count in self.set_shapes)


class NeuralNetwork(nn.Module):
    """A multilayer perceptron with ELU activations, preceded by an optional `encoder`.

    If `memory_size` is positive, a GRU of that size adds its output to the last hidden layer.
    """

    output_count: int
    widths: tuple[int, ...] = (256, 128, 64)
    memory_size: int = 0
    encoder: SetEncoder | None = None

    @nn.compact
    def __call__(
        self, inputs: Array, memory: Array | None = None, continue_mask: Array | None = None
    ) -> tuple[Array, Array | None]:
        """Map `inputs`, `[time, ..., input]`, to `[time, ..., output]` and the next GRU state.

        `memory`, `[..., memory_size]`, is the GRU state. It is reset to zero after each step at
        which `continue_mask`, `[time, ...]`, is false.
        """
        x = inputs.reshape(-1, inputs.shape[-1])
        if self.encoder is not None:
            x = _encode_sets(self.encoder, x)
        for index, width in enumerate(self.widths[:-1]):
            x = elu(build_dense_layer(width, 1.0, f"layer{index}")(x))
        last_hidden = build_dense_layer(self.widths[-1], 1.0, f"layer{len(self.widths) - 1}")(x)
        if memory is not None:
            continue_mask = (
                jnp.ones(inputs.shape[:-1], bool) if continue_mask is None else continue_mask
            )
            scan_gru = nn.scan(_step_gru, variable_broadcast="params", split_rngs={"params": False})
            step_inputs = x.reshape(*inputs.shape[:-1], -1), continue_mask
            memory, gru_outputs = scan_gru(
                nn.GRUCell(self.memory_size, name="memory"), memory, step_inputs
            )
            # Zero-initialized, so that adding a GRU to a trained network preserves its output.
            project_memory = build_dense_layer(self.widths[-1], 0.0, "recall", use_bias=False)
            last_hidden += project_memory(gru_outputs).reshape(last_hidden.shape)
        outputs = build_dense_layer(self.output_count, 0.01, "output")(elu(last_hidden))
        return outputs.reshape(*inputs.shape[:-1], self.output_count), memory

    @nn.nowrap
    def initialize_memory(self, shape: tuple[int, ...]) -> Array | None:
        return jnp.zeros((*shape, self.memory_size)) if self.memory_size else None

    @nn.nowrap
    def initialize_parameters(self, input_count: int, key: Array) -> NetworkWeights:
        inputs = jnp.zeros((1, 1, input_count))
        return dict(self.init(key, inputs, self.initialize_memory((1,)))["params"])

    @nn.nowrap
    def run(
        self,
        weights: NetworkWeights,
        inputs: Array,
        memory: Array | None,
        continue_mask: Array | None = None,
        precision: str = "highest",
    ) -> Any:
        """Apply the network with `weights`. The default `precision` uses full float32 on GPUs."""
        with jax.default_matmul_precision(precision):
            return self.apply({"params": weights}, inputs, memory, continue_mask)


def build_dense_layer(output_size: int, gain: float, name: str, use_bias: bool = True) -> nn.Dense:
    initializer = nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")
    return nn.Dense(output_size, use_bias, kernel_init=initializer, name=name)


def _encode_sets(encoder: SetEncoder, inputs: Array) -> Array:
    column_offset = inputs.shape[1] - encoder.set_input_count
    embeddings = [inputs[:, :column_offset]]
    for index, width in enumerate(encoder.ego_widths):
        embeddings[0] = elu(build_dense_layer(width, 1.0, f"ego{index}")(embeddings[0]))
    for set_index, (member_count, feature_count) in enumerate(encoder.set_shapes):
        members = (
            inputs[:, column_offset : column_offset + member_count * feature_count]
            .reshape(-1, member_count, feature_count)
            .swapaxes(0, 1)
        )
        x = members.reshape(-1, feature_count)
        column_offset += member_count * feature_count
        for index, width in enumerate(encoder.member_widths):
            x = build_dense_layer(width, 1.0, f"set{set_index}_{index}")(nn.relu(x) if index else x)
        embeddings.append(
            max_pool(
                jnp.where(members[..., :1] != 0, x.reshape(member_count, len(inputs), -1), -1.0)
            )
        )
    return jnp.concatenate(embeddings, axis=1)


def _step_gru(cell: nn.GRUCell, memory: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
    inputs, continue_mask = step
    memory, _ = cell(memory, inputs)
    return jnp.where(continue_mask[..., None], memory, 0.0), memory
