"""Proximal policy optimization (Schulman et al., 2017), with parameters shared by all agents."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from sf3d_jax.control.network import TRAINING_PRECISION, NetworkWeights, NeuralNetwork, SetEncoder
from sf3d_jax.control.policy import ACTOR_OUTPUT_COUNT, Policy, warm_start_policy
from sf3d_jax.core.arrays import Number, fold_in, sample_uniform, to_typed_key
from sf3d_jax.errors import InputError
from sf3d_jax.learn import action_distribution
from sf3d_jax.learn.environment import Environment
from sf3d_jax.learn.metrics import UpdateMetrics, compute_update_metrics
from sf3d_jax.learn.transitions import (
    RunnerState,
    Transition,
    collect_transitions,
    compute_advantages,
)

WARMUP_FRACTION = 0.03  # of the step budget, over which the actor's learning rate rises from zero
MAX_GRADIENT_NORM = 0.5
VALUE_SCALE = 3.0  # divides the returns, so that the critic's outputs are of order 1


class LearnerState(struct.PyTreeNode):
    """State that is replicated on every device. Dictionaries have the keys `actor` and `critic`."""

    weights: dict[str, NetworkWeights]
    optimizer_state: dict[str, Any]
    budget_fraction: Array  # fraction of `PPO.steps` completed
    key: Array


class TrainState(struct.PyTreeNode):
    learner: LearnerState
    runner: RunnerState
    critic_memory: Array | None  # [vehicle, world, unit]


class PPOBatch(struct.PyTreeNode):
    """The training samples of one update, `[time, vehicle, world, ...]`.

    In a minibatch, `memory` has no time axis: it is the GRU state at the start of each sequence.
    """

    observation: Array
    active: Array
    action_sample: Array
    log_prob: Array
    advantage: Array
    value_targets: tuple[Array, ...]  # one per objective
    memory: dict[str, Array | None]


def _create_static_field(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


class PPO(struct.PyTreeNode):
    """Proximal policy optimization with a Beta policy.

    `init` and `update` are pure functions. The scalar hyperparameters from `steps` to
    `entropy_weight` and the reward weights are pytree leaves, so `jax.vmap` can sweep them.

    Attributes:
        env: The training environment.
        steps: Budget of agent decisions, over which the learning rate decays linearly to zero.
        learning_rate: Initial Adam learning rate.
        warmup_fraction: Fraction of `steps` over which the actor's learning rate rises from zero.
        discount: Discount factor per step (gamma).
        trace_decay: Lambda of generalized advantage estimation.
        clip: Clipping range of the probability ratio.
        entropy_weight: Coefficient of the entropy bonus.
        worlds: Number of parallel worlds.
        horizon: Steps per world in each update.
        epochs: Passes over the samples of each update.
        minibatches: Maximum number of equally sized minibatches per epoch.
        widths: Hidden layer widths of the actor.
        critic_widths: Hidden layer widths of the critic.
        memory: GRU units in each network; 0 for feedforward networks.
        unroll: Sequence length of truncated backpropagation through time.
        encoder: The actor's set encoder, for inputs that contain sets.
        critic_encoder: The critic's set encoder.
        objective_count: Number of value outputs; see `TimeStep.objective_rewards`.
        compute_extras: Maps an update's transitions to extra metrics, with worlds on the last axis.
    """

    env: Environment
    steps: Number = 20_000_000.0
    learning_rate: Number = 1e-3
    warmup_fraction: Number = WARMUP_FRACTION
    discount: Number = 0.98
    trace_decay: Number = 0.95
    clip: Number = 0.2
    entropy_weight: Number = 0.003
    worlds: int = _create_static_field(128)
    horizon: int = _create_static_field(32)
    epochs: int = _create_static_field(2)
    minibatches: int = _create_static_field(8)
    widths: tuple[int, ...] = _create_static_field((256, 128, 64))
    critic_widths: tuple[int, ...] = _create_static_field((128, 64))
    memory: int = _create_static_field(0)
    unroll: int = _create_static_field(16)
    encoder: SetEncoder | None = _create_static_field(None)
    critic_encoder: SetEncoder | None = _create_static_field(None)
    objective_count: int = _create_static_field(1)
    compute_extras: Callable[[Transition], Any] | None = _create_static_field(None)

    @property
    def networks(self) -> dict[str, NeuralNetwork]:
        """The `actor` and `critic` network architectures."""
        return {
            "actor": NeuralNetwork(ACTOR_OUTPUT_COUNT, self.widths, self.memory, self.encoder),
            "critic": NeuralNetwork(
                self.objective_count, self.critic_widths, self.memory, self.critic_encoder
            ),
        }

    def policy(self, state: TrainState) -> Policy:
        """Return the actor of `state` as a `Policy`."""
        return Policy(state.learner.weights["actor"], self.env.inputs, self.networks["actor"])

    def init(self, key: Array, parent: Policy | None = None) -> TrainState:
        """Initialize the networks, the optimizers and the worlds.

        Args:
            key: A PRNG key.
            parent: A policy to warm-start the actor from. The critic is always newly initialized.

        Returns:
            The initial training state.

        Raises:
            InputError: The inputs or the architecture of `parent` are incompatible.
        """
        actor_key, critic_key, shuffle_key, world_key = jax.random.split(to_typed_key(key), 4)
        networks = self.networks
        input_count = len(self.env.inputs.names)
        actor_weights = networks["actor"].initialize_parameters(input_count, actor_key)
        if parent is not None:
            child = Policy(actor_weights, self.env.inputs, networks["actor"])
            actor_weights = warm_start_policy(child, parent).weights
        weights = {
            "actor": actor_weights,
            "critic": networks["critic"].initialize_parameters(input_count, critic_key),
        }
        optimizer_state = {
            name: _create_optimizer().init(params) for name, params in weights.items()
        }

        keys = jax.random.split(world_key, self.worlds)
        env_state, time_step = self.env.reset(fold_in(keys, 0))
        # Randomize the first time limit, so that the worlds do not all reset simultaneously.
        time_limit = (env_state.time_limit * sample_uniform(fold_in(keys, 1), ())).astype(int)
        memory = networks["actor"].initialize_memory(time_step.active.shape)
        runner = RunnerState(
            env_state.replace(time_limit=time_limit),
            time_step.observation,
            memory,
            fold_in(keys, 2),
        )
        return TrainState(
            LearnerState(weights, optimizer_state, jnp.zeros(()), shuffle_key), runner, memory
        )

    def update(
        self, state: TrainState, axis_name: str | None = None
    ) -> tuple[TrainState, UpdateMetrics]:
        """Collect `horizon` steps in every world and run `epochs` of optimization on them.

        Args:
            state: The state from `init` or the previous `update`.
            axis_name: Under `jax.shard_map`, the mesh axis over which the worlds are sharded.

        Returns:
            The next state and the metrics of this update.
        """

        def sum_over_devices[Tree](tree: Tree) -> Tree:
            if axis_name is None:
                return tree
            # Reduce a single vector, because CPU devices synchronize once per array.
            flat_values, unflatten_tree = ravel_pytree(tree)
            return unflatten_tree(jax.lax.psum(flat_values, axis_name))

        runner, transitions = collect_transitions(
            self.env, self.policy(state), state.runner, self.horizon
        )
        batch, critic_memory = self._build_batch(
            state, transitions, runner.observation, sum_over_devices
        )
        learner, losses = self.run_epochs(state.learner, batch, sum_over_devices)
        metrics = compute_update_metrics(transitions, losses, sum_over_devices)
        if self.compute_extras is not None:
            extras = self.compute_extras(transitions)
            if axis_name is not None:
                all_gather = partial(jax.lax.all_gather, axis_name=axis_name, tiled=True)
                extras = jax.tree.map(lambda leaf: all_gather(leaf, axis=leaf.ndim - 1), extras)
            metrics = metrics.replace(extras=extras)
        learner = learner.replace(
            budget_fraction=learner.budget_fraction + metrics.decision_count / self.steps
        )
        return TrainState(learner, runner, critic_memory), metrics

    def _build_batch(
        self,
        state: TrainState,
        transitions: Transition,
        last_observation: Array,
        sum_over_devices: Callable[[Any], Any],
    ) -> tuple[PPOBatch, Array | None]:
        """Compute the advantages and value targets. Return the batch and the critic's GRU state."""
        critic, weights = self.networks["critic"], state.learner.weights["critic"]
        active_mask = transitions.active

        def compute_value(memory: Any, step: tuple[Array, Array]) -> tuple[Any, Any]:
            outputs, next_memory = critic.run(
                weights, step[0][None], memory, step[1][None], TRAINING_PRECISION
            )
            return next_memory, (VALUE_SCALE * outputs[0], memory)

        step_inputs = transitions.observation, active_mask
        memory, (values, memories) = jax.lax.scan(compute_value, state.critic_memory, step_inputs)
        _, (bootstrap_value, _) = compute_value(memory, (last_observation, active_mask[-1]))
        all_values = jnp.concatenate([values, bootstrap_value[None]])
        time_step = transitions.time_step
        decay_factors = self.discount, self.trace_decay
        advantages = [
            compute_advantages(
                time_step.replace(reward=reward), active_mask, all_values[..., i], *decay_factors
            )
            for i, reward in enumerate(time_step.objective_rewards or [time_step.reward])
        ]

        def standardize_advantage(advantage: Array) -> Array:
            sums = active_mask.sum(), advantage.sum(), (advantage**2).sum()
            sample_count, advantage_sum, square_sum = sum_over_devices(sums)
            mean, mean_square = (
                advantage_sum / jnp.maximum(sample_count, 1),
                square_sum / jnp.maximum(sample_count, 1),
            )
            return (advantage - mean) * jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 1e-8))

        standardized_advantages = list(map(standardize_advantage, advantages))
        if len(advantages) == 1:
            selected_advantage = standardized_advantages[0]
        else:
            selected_advantage = jax.lax.select_n(
                time_step.objective_index, *standardized_advantages
            )
        return PPOBatch(
            observation=transitions.observation,
            active=active_mask,
            action_sample=transitions.action_sample,
            log_prob=transitions.log_prob,
            advantage=selected_advantage,
            value_targets=tuple(values[..., i] + gae for i, gae in enumerate(advantages)),
            memory={"actor": transitions.memory, "critic": memories},
        ), memory

    def run_epochs(
        self, learner: LearnerState, batch: PPOBatch, sum_over_devices: Callable[[Any], Any]
    ) -> tuple[LearnerState, dict[str, Array]]:
        """Run `epochs` passes of minibatch gradient descent over `batch`.

        A minibatch selects the same (sequence, vehicle) pairs in every world. Its samples therefore
        do not depend on the sharding of the worlds, and no device needs the data of another.

        Args:
            learner: The weights and optimizer state.
            batch: The samples of one update.
            sum_over_devices: Sums a pytree over the devices; the identity for a single device.

        Returns:
            The updated `learner` and the mean loss statistics.
        """
        sequence_length, sequence_count = compute_sequence_layout(self, batch.active.shape[1])
        minibatch_size = math.ceil(sequence_count / self.minibatches)
        padded_count = math.ceil(sequence_count / minibatch_size) * minibatch_size
        key, shuffle_key = jax.random.split(learner.key)
        permutations = jax.vmap(lambda epoch_key: jax.random.permutation(epoch_key, padded_count))(
            jax.random.split(shuffle_key, self.epochs)
        )
        decayed_rate = self.learning_rate * jnp.maximum(1 - learner.budget_fraction, 0.0)
        # Only the actor warms up, so that early critic errors do not degrade a parent policy.
        learning_rates = {
            "actor": decayed_rate * jnp.minimum(learner.budget_fraction / self.warmup_fraction, 1),
            "critic": decayed_rate,
        }

        def apply_minibatch(
            learner: LearnerState, indices: Array
        ) -> tuple[LearnerState, dict[str, Array]]:
            sequence_index, vehicle_index = jnp.divmod(
                indices % sequence_count, batch.active.shape[1]
            )
            time_indices = sequence_index * sequence_length + jnp.arange(sequence_length)[:, None]
            minibatch = jax.tree.map(
                lambda field: field[time_indices, vehicle_index], batch.replace(memory=None)
            )
            memory = jax.tree.map(lambda field: field[time_indices[0], vehicle_index], batch.memory)
            minibatch = minibatch.replace(
                memory=memory, active=minibatch.active & (indices < sequence_count)[:, None]
            )
            sums = jax.grad(self._compute_loss, has_aux=True)(learner.weights, minibatch)
            sums, sample_count = sum_over_devices((sums, minibatch.active.sum()))
            gradients, losses = jax.tree.map(lambda x: x / jnp.maximum(sample_count, 1), sums)
            weights, optimizer_state = {}, {}
            for name, learning_rate in learning_rates.items():
                updates, optimizer_state[name] = _create_optimizer().update(
                    gradients[name], learner.optimizer_state[name]
                )
                weights[name] = optax.tree.add_scale(learner.weights[name], -learning_rate, updates)
            return learner.replace(weights=weights, optimizer_state=optimizer_state), losses

        learner, losses = jax.lax.scan(
            apply_minibatch, learner.replace(key=key), permutations.reshape(-1, minibatch_size)
        )
        return learner, jax.tree.map(jnp.mean, losses)

    def _compute_loss(
        self, weights: dict[str, NetworkWeights], batch: PPOBatch
    ) -> tuple[Array, dict[str, Array]]:
        """Return the loss and its statistics, summed over the active samples of `batch`."""
        outputs, values = (
            network.run(
                weights[name],
                batch.observation,
                batch.memory[name],
                batch.active,
                TRAINING_PRECISION,
            )[0]
            for name, network in self.networks.items()
        )
        log_prob = action_distribution.compute_log_prob(outputs, batch.action_sample)
        log_ratio = jnp.where(batch.active, log_prob - batch.log_prob, 0.0)
        ratio = jnp.exp(log_ratio)
        clipped_ratio = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        surrogate = jnp.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage)
        squared_errors = (
            (values[..., head] - target / VALUE_SCALE) ** 2
            for head, target in enumerate(batch.value_targets)
        )
        losses = {
            "value_loss": reduce(jnp.add, squared_errors) / 2,
            "entropy": action_distribution.compute_entropy(outputs),
            "kl": ratio - 1 - log_ratio,
            "clipped": (ratio != clipped_ratio) * 1.0,
        }
        loss = losses["value_loss"] - surrogate - self.entropy_weight * losses["entropy"]
        return jax.tree.map(lambda term: jnp.where(batch.active, term, 0.0).sum(), (loss, losses))


def compute_sequence_layout(config: Any, vehicle_count: int) -> tuple[int, int]:
    """Return the sequence length, and the number of sequences per world in one update."""
    sequence_length = config.unroll if config.memory else 1
    sequence_count, remainder = divmod(config.horizon, sequence_length)
    if remainder:
        raise InputError(
            f"ppo: horizon ({config.horizon}) must be a multiple of unroll ({sequence_length})"
        )
    return sequence_length, sequence_count * vehicle_count


def _create_optimizer() -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), optax.scale_by_adam(eps=1e-6))
