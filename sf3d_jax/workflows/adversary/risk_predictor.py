"""ScenePilot's risk predictor Phi, which estimates the discounted probability of an ego crash."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from sf3d_jax.control.network import NetworkWeights, NeuralNetwork
from sf3d_jax.sim.scripting.profile_actions import PLAN_DECISION_TICKS
from sf3d_jax.workflows.adversary.observation import PROXIMITY_INDEX, RISK_INPUT_NAMES

RISK_NETWORK = NeuralNetwork(1, (128, 128))
RISK_DISCOUNT = 0.95 ** (PLAN_DECISION_TICKS / 6)  # 0.95 per 0.1 s
HIGH_RISK_THRESHOLD, HIGH_RISK_WEIGHT = 0.85, 50.0
UPDATES_PER_BATCH = 8  # gradient steps, each on one minibatch
TARGET_UPDATE_RATE = 0.1  # Polyak averaging step of the target network, per gradient step
OPTIMIZER = optax.adam(1e-3)


class RiskTransitions(struct.PyTreeNode):
    """Training transitions. Flags are `[time, world]` and inputs are `[time, input, world]`."""

    inputs: Array
    next_inputs: Array
    crashed: Array  # bool
    done: Array  # bool
    is_valid: Array  # bool


def predict_risk(weights: NetworkWeights, inputs: Array) -> Array:
    """Return the risk for `inputs` `[..., input]`, adding back the proximity shaping potential."""
    shaped_risk = jax.nn.sigmoid(_compute_logit(weights, inputs))
    return jnp.clip(shaped_risk + inputs[..., PROXIMITY_INDEX], 0.0, 1.0)


class RiskPredictor(struct.PyTreeNode):
    parameters: NetworkWeights
    target_parameters: NetworkWeights  # the target network, which the environment's reward uses
    optimizer_state: Any

    @staticmethod
    def init(key: Array) -> RiskPredictor:
        weights = RISK_NETWORK.initialize_parameters(len(RISK_INPUT_NAMES), key)
        weights["output"]["bias"] -= 3.0  # most states have low risk
        return RiskPredictor(weights, weights, OPTIMIZER.init(weights))

    def update_parameters(self, transitions: RiskTransitions) -> RiskPredictor:
        """Return the predictor after one-step temporal-difference updates on `transitions`."""

        def update_minibatch(
            predictor: RiskPredictor, minibatch: RiskTransitions
        ) -> tuple[RiskPredictor, None]:
            inputs, next_inputs = (
                jnp.moveaxis(leaf, 1, -1) for leaf in (minibatch.inputs, minibatch.next_inputs)
            )
            proximity = inputs[..., PROXIMITY_INDEX]
            reward = (
                minibatch.crashed + RISK_DISCOUNT * next_inputs[..., PROXIMITY_INDEX] - proximity
            )
            discount = ~minibatch.done * RISK_DISCOUNT
            next_risk = jax.nn.sigmoid(_compute_logit(predictor.target_parameters, next_inputs))
            target = jnp.clip(reward + discount * next_risk, 0.0, 1.0)
            is_high_risk = target + proximity > HIGH_RISK_THRESHOLD
            weight = minibatch.is_valid * jnp.where(is_high_risk, HIGH_RISK_WEIGHT, 1.0)

            def compute_loss(weights: NetworkWeights) -> Array:
                losses = optax.sigmoid_binary_cross_entropy(_compute_logit(weights, inputs), target)
                return (weight * losses).mean()

            gradients = jax.grad(compute_loss)(predictor.parameters)
            updates, optimizer_state = OPTIMIZER.update(gradients, predictor.optimizer_state)
            weights = optax.apply_updates(predictor.parameters, updates)
            target_weights = optax.incremental_update(
                weights, predictor.target_parameters, TARGET_UPDATE_RATE
            )
            return RiskPredictor(weights, target_weights, optimizer_state), None

        minibatches = jax.tree.map(
            lambda leaf: leaf.reshape(UPDATES_PER_BATCH, -1, *leaf.shape[1:]), transitions
        )
        return jax.lax.scan(update_minibatch, self, minibatches)[0]


def _compute_logit(weights: NetworkWeights, inputs: Array) -> Array:
    return RISK_NETWORK.run(weights, inputs[None], None)[0][0, ..., 0]
