"""Maximum likelihood fitting of a policy's Beta distribution to recorded accelerations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.stats import beta

from sf3d_jax.control.features import FeatureConfig
from sf3d_jax.control.network import NetworkWeights, NeuralNetwork
from sf3d_jax.control.policy import (
    ACTOR_OUTPUT_COUNT,
    MAX_PEDAL_ACCELERATION,
    Policy,
    concentrations,
)
from sf3d_jax.core.arrays import tree_where
from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.workflows.clone.demonstrations import DemonstrationSamples

CLONE_NETWORK = NeuralNetwork(ACTOR_OUTPUT_COUNT, (32, 32))
EPOCH_COUNT = 40
UPDATES_PER_EPOCH = 25
BATCH_SIZE = 256
VALIDATION_SAMPLE_COUNT = 4096
VALIDATION_TRACK_DIVISOR = 5  # one track in five is held out for validation
LEARNING_RATE = 3e-3
BETA_EPSILON = 1e-3  # margin of the targets from 0 and 1, where the density is zero


def fit_policy_parameters(
    samples: DemonstrationSamples, track_indices: IntArray, seed: int
) -> NetworkWeights:
    """Fit the network to the samples of `track_indices`, holding out a fifth of the tracks.

    Return the weights of the epoch with the lowest validation loss on the held-out tracks.
    """
    rng = np.random.default_rng(seed)
    validation_track_indices, training_track_indices = np.split(
        rng.permutation(track_indices), [max(len(track_indices) // VALIDATION_TRACK_DIVISOR, 1)]
    )

    def sample_batch(subset_track_indices: IntArray, *shape: int) -> tuple[FloatArray, FloatArray]:
        sample_indices = rng.choice(
            np.flatnonzero(np.isin(samples.track_index, subset_track_indices)), shape
        )
        targets = (samples.recorded_acceleration[sample_indices] / MAX_PEDAL_ACCELERATION + 1) / 2
        return samples.inputs[sample_indices], np.clip(targets, BETA_EPSILON, 1 - BETA_EPSILON)

    batches = sample_batch(training_track_indices, EPOCH_COUNT, UPDATES_PER_EPOCH, BATCH_SIZE)
    return jax.device_get(
        _train_network(
            jax.random.key(seed),
            batches,
            sample_batch(validation_track_indices, VALIDATION_SAMPLE_COUNT),
        )
    )


def build_policy(weights: NetworkWeights, input_indices: list[int]) -> Policy:
    """Build a policy from `weights`, with zero weights for features not in `input_indices`."""
    kernel = np.zeros((len(FeatureConfig().names), CLONE_NETWORK.widths[0]), np.float32)
    kernel[input_indices] = weights["layer0"]["kernel"]
    weights = weights | {"layer0": weights["layer0"] | {"kernel": kernel}}
    return Policy(weights, FeatureConfig(), CLONE_NETWORK, pedal_only=True)


@jax.jit
def predict_mean_acceleration(weights: NetworkWeights, inputs: Any) -> Array:
    alpha, beta_parameter = _compute_concentrations(weights, inputs)
    return (2 * alpha / (alpha + beta_parameter) - 1) * MAX_PEDAL_ACCELERATION


def _compute_concentrations(weights: NetworkWeights, inputs: Array) -> tuple[Array, Array]:
    alpha, beta_parameter = concentrations(CLONE_NETWORK.run(weights, inputs[None], None)[0][0])
    return alpha[:, 0], beta_parameter[:, 0]


def _compute_nll(weights: NetworkWeights, inputs: Array, targets: Array) -> Array:
    return -beta.logpdf(targets, *_compute_concentrations(weights, inputs)).mean()


@jax.jit
def _train_network(key: Array, batches: Any, validation_batch: Any) -> NetworkWeights:
    optimizer = optax.adam(
        optax.cosine_decay_schedule(LEARNING_RATE, EPOCH_COUNT * UPDATES_PER_EPOCH)
    )

    def apply_update(carry: Any, batch: Any) -> tuple[Any, None]:
        weights, optimizer_state = carry
        updates, optimizer_state = optimizer.update(
            jax.grad(_compute_nll)(weights, *batch), optimizer_state
        )
        return (optax.apply_updates(weights, updates), optimizer_state), None

    def run_epoch(carry: Any, batches: Any) -> tuple[Any, None]:
        train_state, _ = jax.lax.scan(apply_update, carry[0], batches)
        loss_and_weights = _compute_nll(train_state[0], *validation_batch), train_state[0]
        return (
            train_state,
            tree_where(loss_and_weights[0] < carry[1][0], loss_and_weights, carry[1]),
        ), None

    weights = CLONE_NETWORK.initialize_parameters(validation_batch[0].shape[-1], key)
    initial_carry = (weights, optimizer.init(weights)), (jnp.inf, weights)
    return jax.lax.scan(run_epoch, initial_carry, batches)[0][1][1]
