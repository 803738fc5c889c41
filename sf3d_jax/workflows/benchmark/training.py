"""Throughput benchmark of PPO, compared with its upper bound: the network passes alone."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from sf3d_jax.control.network import TRAINING_PRECISION
from sf3d_jax.core.config.yaml import ConfigInput
from sf3d_jax.execution.backend import compiler_options

if TYPE_CHECKING:
    from sf3d_jax.learn.ppo import PPO

DEFAULT_PRESET = "l0"
WARMUP_UPDATE_COUNT, TIMED_UPDATE_COUNT = 10, 40


@dataclass(frozen=True)
class TrainingTiming:
    preset: str
    decisions_per_second: float  # scripted and failed vehicles are simulated but not counted
    network_passes_per_second: float  # decisions/s with only the forward and backward passes
    share: float  # ratio of the two rates
    active: float  # fraction of the batch samples that were agent decisions


def benchmark_training(recipe: ConfigInput = DEFAULT_PRESET) -> TrainingTiming:
    # Lazy imports: Distrax and Optax take seconds to load, which would slow other commands.
    from sf3d_jax.learn.recipe import load_recipe
    from sf3d_jax.learn.sharding import WORLD_AXIS_NAME, Sharded

    config = load_recipe(recipe)
    ppo = config.algorithm()
    sharded_ppo = Sharded(ppo)
    state = sharded_ppo.place(jax.jit(type(ppo).init)(ppo, jax.random.key(0)))
    specs = PartitionSpec(), PartitionSpec(None, None, WORLD_AXIS_NAME)
    run_passes = jax.jit(
        jax.shard_map(
            lambda weights, inputs: _run_network_passes(ppo, weights, inputs),
            mesh=sharded_ppo.mesh,
            in_specs=specs,
            out_specs=PartitionSpec(WORLD_AXIS_NAME),
            check_vma=False,
        ),
        compiler_options=compiler_options(),
    )
    inputs = jnp.stack([state.runner.observation] * ppo.horizon)

    decision_count = 0
    update_seconds = network_seconds = 0.0
    # Interleave the two measurements, so that both run under the same machine load.
    for update_index in range(WARMUP_UPDATE_COUNT + TIMED_UPDATE_COUNT):
        start_time = time.perf_counter()
        state, metrics = jax.block_until_ready(sharded_ppo.update(state))
        update_end_time = time.perf_counter()
        jax.block_until_ready(run_passes(state.learner.weights, inputs))
        if update_index >= WARMUP_UPDATE_COUNT:
            network_seconds += time.perf_counter() - update_end_time
            update_seconds += update_end_time - start_time
            decision_count += int(metrics.decision_count)
    active_fraction = decision_count / (TIMED_UPDATE_COUNT * inputs[..., 0].size)
    decision_rates = decision_count / update_seconds, decision_count / network_seconds
    return TrainingTiming(
        config.preset, *decision_rates, network_seconds / update_seconds, active_fraction
    )


def _run_network_passes(ppo: PPO, weights: Any, inputs: Array) -> Array:
    """Run one forward pass per step, then one gradient step per minibatch of each epoch."""

    def compute_loss(weights: Any, batch: Array) -> Array:
        outputs = (
            network.run(weights[name], batch[None], None, None, TRAINING_PRECISION)[0]
            for name, network in ppo.networks.items()
        )
        return sum(((output**2).mean() for output in outputs), jnp.zeros(()))

    def apply_gradient(weights: Any, batch: Array) -> tuple[Any, None]:
        gradients = jax.grad(compute_loss)(weights, batch)
        return jax.tree.map(lambda weight, grad: weight - 1e-9 * grad, weights, gradients), None

    def run_epoch(weights: Any, _: None) -> tuple[Any, None]:
        return jax.lax.scan(
            apply_gradient, weights, inputs.reshape(ppo.minibatches, -1, inputs.shape[-1])
        )

    step_losses = jax.lax.map(lambda step_inputs: compute_loss(weights, step_inputs), inputs)
    final_weights, _ = jax.lax.scan(run_epoch, weights, length=ppo.epochs)
    return (step_losses.sum() + sum(layer.sum() for layer in jax.tree.leaves(final_weights)))[None]
