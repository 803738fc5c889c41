"""The RL environment in which the agent drives the adversary and a fixed controller the ego."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.network import NetworkWeights
from sf3d_jax.core.arrays import (
    Number,
    apply_if_any,
    fold_in,
    gather_flat,
    materialize_arrays,
    sample_uniform,
    to_leading_axis,
)
from sf3d_jax.core.geometry.boxes import compute_time_to_collision
from sf3d_jax.learn.environment import EnvState, TimeStep
from sf3d_jax.metrics.feasibility import FeasibilityFunction
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.episode import Episode, advance_episode, initialize_episode
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.scripting.profile_actions import PLAN_DECISION_TICKS
from sf3d_jax.sim.task import Failure
from sf3d_jax.tasks.scenarios.extensions import ADVERSARY_INDEX, AdversaryExtension
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.tasks.scenarios.task import EGO_INDEX, ScenarioTask
from sf3d_jax.tasks.scenarios.template import ScenarioFamily
from sf3d_jax.workflows.adversary.observation import RISK_INPUT_NAMES, AdversaryObservationEncoder
from sf3d_jax.workflows.adversary.risk_predictor import predict_risk

DISCOUNT = 0.99 ** (PLAN_DECISION_TICKS / 6)  # 0.99 per 0.1 s
REWARD_SCALE = 3 * (1 - DISCOUNT)  # a constant reward of 1 has a discounted return of 3
REFERENCE_ACCELERATION = 4.0  # m/s², the acceleration whose smoothness cost is 1
RISK_OBJECTIVE, FEASIBILITY_OBJECTIVE = 0, 1


class RewardWeights(struct.PyTreeNode):
    """Weights of the risk objective's reward terms, and the feasibility shield's threshold."""

    crash: Number = 0.0  # a weight of 1 equals the return of a constant risk of 1
    proximity: Number = 0.0  # weight of 1 / (1 + TTC / 2.5 s)
    smoothness_penalty: Number = 0.0  # weight of the squared acceleration and action change
    predicted_risk: Number = 0.0
    # A step that starts or ends below this score optimizes only the feasibility objective.
    feasibility_threshold: Number = -2.0


class EpisodeRecord(struct.PyTreeNode):
    """The actions and scores of an episode up to the current step. Fields are `[*batch]`."""

    start_index: Array  # int, an index into the starts
    actions: Array  # [2, decision, *batch]; future decisions repeat the latest action
    feasibility_scores: Array  # [decision + 1, *batch]; future decisions repeat the latest score
    episode_return: Array  # sum of the risk objective's rewards
    crash_tick: Array  # int; -1 without a crash


class AdversaryTimeStep(TimeStep):
    episode_record: Any = None
    risk_inputs: Any = None  # [input, *batch], the risk predictor's inputs


class AdversaryEnvironment(struct.PyTreeNode):
    """A single-agent environment with the interface of `Environment`. A step is one decision."""

    starts: ParameterValues  # [start], scenario values without the adversary's actions
    seeds: Array  # [start]
    start_indices: Array  # int, the starts that a reset samples from
    controller: Controller
    predictor_parameters: NetworkWeights
    reward_weights: RewardWeights
    family: ScenarioFamily = struct.field(pytree_node=False)
    choices: AdversaryExtension = struct.field(pytree_node=False)
    inputs: AdversaryObservationEncoder = struct.field(pytree_node=False)
    feasibility_fn: FeasibilityFunction = struct.field(pytree_node=False)

    def reset(
        self, key: Array, start_indices: Array | None = None
    ) -> tuple[EnvState, AdversaryTimeStep]:
        """Reset to `start_indices`, or to random starts if it is None."""
        state = self._initialize_state(key, start_indices)
        return self._build_time_step(state, state, jnp.zeros_like(state.active))

    def step(self, state: EnvState, action: Array) -> tuple[EnvState, AdversaryTimeStep]:
        action = materialize_arrays(jnp.moveaxis(jnp.clip(action, -1.0, 1.0), -1, 0))
        record = state.world_sample
        decision_indices = self._build_decision_indices(self.choices.decision_count, state)
        is_pending = decision_indices >= state.episode.state.tick // PLAN_DECISION_TICKS
        record = record.replace(actions=jnp.where(is_pending, action, record.actions))
        world = self._build_world(record)[:2]
        episode = advance_episode(
            *world, self.controller, ScenarioTask(), state.episode, PLAN_DECISION_TICKS
        )
        next_state = state.replace(world_sample=record, episode=episode, last_action=action)
        next_state = apply_if_any(
            state.needs_reset,
            lambda stale_state: self._initialize_state(stale_state.key),
            next_state,
        )
        return self._build_time_step(state, next_state, state.active)

    def _build_world(self, record: EpisodeRecord) -> tuple[Scene, Condition, ParameterValues]:
        values, seeds = jax.tree.map(
            lambda leaf: gather_flat(leaf, record.start_index), (self.starts, self.seeds)
        )
        family_values = {name: values[name] for name in self.family.space.parameters}
        scene = self.family.build_scene(family_values, seeds)
        script = self.choices.build_script_from_plan(scene, values, record.actions)
        materialized_scene = materialize_arrays(scene.replace(script=script, routes=None))
        scene = materialized_scene.replace(routes=scene.routes)
        return scene, self.family.build_condition(family_values), values

    def _initialize_state(self, key: Array, start_indices: Array | None = None) -> EnvState:
        if start_indices is None:
            position = sample_uniform(fold_in(key, 0), ()) * len(self.start_indices)
            start_indices = gather_flat(self.start_indices, position.astype(int))
        zero = jnp.zeros(key.shape)
        decision_count = self.choices.decision_count
        plan = jnp.zeros((2, decision_count, *key.shape))
        scores = jnp.zeros((decision_count + 1, *key.shape))
        record = EpisodeRecord(start_indices, plan, scores, zero, jnp.full(key.shape, -1, int))
        return EnvState(
            world_sample=record,
            episode=initialize_episode(
                *self._build_world(record)[:2], self.controller, ScenarioTask()
            ),
            last_action=plan[:, :1],
            active=jnp.ones((1, *key.shape), bool),
            time_limit=jnp.full(key.shape, decision_count * PLAN_DECISION_TICKS, int),
            needs_reset=jnp.zeros(key.shape, bool),
            key=fold_in(key, 1),
        )

    def _build_time_step(
        self, previous_state: EnvState, current_state: EnvState, has_acted: Array
    ) -> tuple[EnvState, AdversaryTimeStep]:
        scene, condition, values = self._build_world(current_state.world_sample)
        episode = current_state.episode
        weights = self.reward_weights
        state, outcome = episode.state, episode.outcome
        score = materialize_arrays(self.feasibility_fn(scene, condition, state))
        decision_index = state.tick // PLAN_DECISION_TICKS
        ttc = _compute_adversary_ttc(episode)
        elapsed_fraction = state.tick / (self.choices.duration * TICK_RATE)
        extra_inputs = [elapsed_fraction, score, 1 / (1 + ttc), *current_state.last_action[:, 0]]
        inputs = materialize_arrays(
            self.inputs.encode_observation(scene, condition, state, values, extra_inputs)
        )
        observation = jnp.moveaxis(inputs, 0, -1)[None]

        has_crashed = outcome.failure[EGO_INDEX] == int(Failure.COLLISION)
        has_ended = outcome.scoring_ended | (decision_index >= self.choices.decision_count)
        is_done = has_ended | (state.tick >= current_state.time_limit)
        terms = {
            "crash": weights.crash * has_crashed / (1 - DISCOUNT),
            "nearness": weights.proximity / (1 + ttc / 2.5),
            "unnatural": -weights.smoothness_penalty
            * _compute_smoothness_cost(previous_state, current_state, values["swerve"]),
            "phi": weights.predicted_risk
            * predict_risk(self.predictor_parameters, observation[0, ..., : len(RISK_INPUT_NAMES)]),
        }
        terms = {
            name: jnp.where(has_acted, REWARD_SCALE * term, 0.0) for name, term in terms.items()
        }
        reward = sum(terms.values(), jnp.zeros(has_acted.shape))
        decision_indices = self._build_decision_indices(
            self.choices.decision_count + 1, current_state
        )
        record = current_state.world_sample.replace(
            feasibility_scores=jnp.where(
                decision_indices >= decision_index,
                score,
                current_state.world_sample.feasibility_scores,
            ),
            episode_return=current_state.world_sample.episode_return + reward[0],
            crash_tick=jnp.where(has_crashed, outcome.failure_tick[EGO_INDEX], -1),
        )
        min_score = jnp.minimum(score, previous_state.world_sample.feasibility_scores[-1])
        is_shielded = min_score < weights.feasibility_threshold
        next_state = current_state.replace(
            world_sample=record, active=~is_done[None], needs_reset=is_done
        )
        return next_state, AdversaryTimeStep(
            observation=observation,
            reward=reward,
            terms=terms,
            terminated=has_acted & has_ended,
            truncated=has_acted & is_done & ~has_ended,
            failure=jnp.where(has_acted & has_ended, outcome.failure[EGO_INDEX], 0),
            active=~is_done[None],
            objective_rewards=(reward, jnp.where(has_acted, REWARD_SCALE * score, 0.0)),
            objective_index=jnp.where(is_shielded, FEASIBILITY_OBJECTIVE, RISK_OBJECTIVE)[
                None
            ].astype(jnp.int32),
            episode_record=record,
            risk_inputs=inputs[: len(RISK_INPUT_NAMES)],
        )

    @staticmethod
    def _build_decision_indices(decision_count: int, state: EnvState) -> Array:
        return to_leading_axis(jnp.arange(decision_count), state.needs_reset)


def _compute_adversary_ttc(episode: Episode) -> Array:
    box = episode.task_memory.previous_box
    ego, adversary = (jax.tree.map(itemgetter(i), box) for i in (EGO_INDEX, ADVERSARY_INDEX))
    return compute_time_to_collision(ego, adversary)


def _compute_smoothness_cost(
    previous_state: EnvState, current_state: EnvState, max_offset: Array
) -> Array:
    velocity_change = (
        current_state.episode.state.motion.velocity.xy
        - previous_state.episode.state.motion.velocity.xy
    )
    reference_change = REFERENCE_ACCELERATION * PLAN_DECISION_TICKS * TICK_SECONDS
    acceleration_cost = velocity_change.dot(velocity_change)[ADVERSARY_INDEX] / reference_change**2
    speed_cost, offset_cost = (current_state.last_action - previous_state.last_action)[:, 0] ** 2
    return acceleration_cost + speed_cost + offset_cost * (max_offset > 0)
