"""Adversary training: a crash-seeking warm-up, then one stage per feasibility threshold."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from sf3d_jax.control.policy import Policy
from sf3d_jax.core.arrays import fold_in, remove_weak_types
from sf3d_jax.core.tree_util import concatenate_batches
from sf3d_jax.errors import DivergenceError, InputError
from sf3d_jax.execution.backend import compiler_options
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.learn.ppo import PPO, LearnerState, TrainState
from sf3d_jax.learn.sharding import Sharded
from sf3d_jax.learn.transitions import RunnerState, Transition, collect_transitions
from sf3d_jax.metrics.feasibility import FEASIBILITY_FUNCTIONS
from sf3d_jax.sim.scripting.profile_actions import PLAN_DECISION_TICKS
from sf3d_jax.tasks.scenarios.extensions import AdversaryExtension
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.workflows.adversary.curriculum import (
    CRASH_SEEKING_WEIGHTS,
    FEASIBILITY_THRESHOLDS,
    CurriculumConfig,
)
from sf3d_jax.workflows.adversary.environment import DISCOUNT, AdversaryEnvironment, EpisodeRecord
from sf3d_jax.workflows.adversary.observation import RISK_INPUT_NAMES, AdversaryObservationEncoder
from sf3d_jax.workflows.adversary.risk_predictor import RiskPredictor, RiskTransitions
from sf3d_jax.workflows.sweep.sweep_runner import Sweep

WORLD_COUNT, ROLLOUT_LENGTH = 128, 16


class AdversaryTrainState(struct.PyTreeNode):
    """The training state that is carried between stages and stored in checkpoints."""

    completed_stage_count: int
    ppo_state: TrainState
    predictor: RiskPredictor
    level_learners: tuple[LearnerState, ...]  # the latest learner for each threshold
    episode_records: EpisodeRecord  # [episode], on the host


@dataclass(frozen=True)
class Adversary:
    """A trained adversary with one closed-loop policy per feasibility threshold."""

    environment: AdversaryEnvironment
    policies: tuple[Policy, ...]
    episode_records: EpisodeRecord  # every training episode, [episode]

    def play(
        self, sweep: Sweep, starts: ParameterValues, seeds: Any, level: int = 0, seed: int = 0
    ) -> ParameterValues:
        """Run one episode from each start against the controller of `sweep`.

        Args:
            sweep: A sweep with the `adversary` extension.
            starts: Values of `sweep.space`, each `[start]`.
            seeds: Scenario seeds, a scalar or `[start]`.
            level: Index of the feasibility threshold whose policy acts.
            seed: Seed of the policy's action sampling.

        Returns:
            Scenario values `[start]` that replay the adversary's actions.

        Raises:
            InputError: If `level` is out of range or the controller's period is unsupported.
        """
        if level not in range(len(self.policies)):
            raise InputError(f"level: must be from 0 to {len(self.policies) - 1}, got {level}")
        environment = self.environment.replace(**_build_start_fields(sweep, starts, seeds))
        run_episodes = CachedJit(_run_first_episodes, compiler_options=compiler_options())
        records = jax.device_get(
            run_episodes(environment, self.policies[level], jax.random.key(seed))
        )
        return build_scenario_values(records, starts, environment.choices)


def build_scenario_values(
    records: EpisodeRecord, starts: ParameterValues, choices: AdversaryExtension
) -> ParameterValues:
    values = {name: leaf[records.start_index] for name, leaf in starts.items()}
    for names, plan in zip(
        choices.action_parameter_names, records.actions.astype(float), strict=True
    ):
        values |= dict(zip(names, plan, strict=True))
    return values | {
        name: values[name] * (values["swerve"] > 0) + 0.0
        for name in choices.action_parameter_names[1]
    }


class AdversaryTrainer:
    """Trains an adversary on `starts`, values of a `sweep` with the `adversary` extension.

    Each `curriculum.road_variant_count` consecutive starts differ only in their road parameters.
    """

    def __init__(
        self, sweep: Sweep, starts: ParameterValues, seeds: Any, curriculum: CurriculumConfig
    ) -> None:
        self.curriculum = curriculum
        keys = jax.random.split(jax.random.key(curriculum.seed))
        predictor = CachedJit(RiskPredictor.init, persistent=False)(keys[0])
        self._train_predictor = CachedJit(RiskPredictor.update_parameters, persistent=False)
        self.environment = AdversaryEnvironment(
            **_build_start_fields(sweep, starts, seeds),
            predictor_parameters=predictor.target_parameters,
            reward_weights=CRASH_SEEKING_WEIGHTS,
            family=sweep.base_family,
            choices=AdversaryExtension(sweep.config.duration or sweep.base_family.duration),
            inputs=AdversaryObservationEncoder.from_space(sweep.space),
            feasibility_fn=FEASIBILITY_FUNCTIONS[curriculum.score],
        )
        self.ppo = PPO(
            self.environment,  # type: ignore[arg-type]
            steps=math.inf,
            learning_rate=3e-3,
            warmup_fraction=0.01,
            discount=DISCOUNT,
            clip=0.25,
            entropy_weight=0.01,
            worlds=WORLD_COUNT,
            horizon=ROLLOUT_LENGTH,
            epochs=4,
            minibatches=4,
            widths=(128, 128),
            critic_widths=(128, 128),
            objective_count=2,
            compute_extras=_extract_risk_transitions,
        )
        self.sharded_ppo = Sharded(self.ppo)
        state = CachedJit(PPO.init, persistent=False)(self.ppo, keys[1])
        empty_records = jax.tree.map(
            lambda leaf: np.asarray(leaf)[..., :0], state.runner.env_state.world_sample
        )
        learners = (state.learner,) * len(FEASIBILITY_THRESHOLDS)
        self.initial_state = AdversaryTrainState(0, state, predictor, learners, empty_records)

    def run_stages(
        self,
        train_state: AdversaryTrainState,
        progress: Callable[[int, int], None] = lambda *_: None,
    ) -> Iterator[AdversaryTrainState]:
        """Resume from `train_state` and yield the state after each stage.

        `progress` receives the episode count and the crash count.
        """
        curriculum, state, predictor = self.curriculum, train_state.ppo_state, train_state.predictor
        learners = list(train_state.level_learners)
        records = [train_state.episode_records]
        episode_count = len(train_state.episode_records.start_index)
        crash_count = int((train_state.episode_records.crash_tick >= 0).sum())
        stages = list(enumerate(curriculum.stages))
        for stage, (level, end_episode_count) in stages[train_state.completed_stage_count :]:
            if level is not None and stage > len(learners) and curriculum.method == "scenepilot":
                state = state.replace(learner=learners[level])
            start_count = len(self.environment.seeds)
            start_indices = curriculum.select_start_indices(records[0], start_count, stage)
            reward_weights = curriculum.get_reward_weights(level)
            environment = self.environment.replace(
                reward_weights=reward_weights, start_indices=jnp.asarray(start_indices)
            )
            while episode_count < end_episode_count:
                dtype = state.learner.budget_fraction.dtype
                budget_fraction = np.asarray(episode_count / curriculum.budget, dtype)
                state = state.replace(
                    learner=state.learner.replace(budget_fraction=budget_fraction)
                )
                current_environment = environment.replace(
                    predictor_parameters=predictor.target_parameters
                )
                self.sharded_ppo.set_algorithm(self.ppo.replace(env=current_environment))
                state, metrics = self.sharded_ppo.update(self.sharded_ppo.place(state))
                transitions, step_records = jax.device_get(metrics.extras)
                if not math.isfinite(metrics.losses["value_loss"]):
                    raise DivergenceError(
                        f"the adversary diverged after {episode_count:,} episodes"
                    )
                if level is None and curriculum.method == "scenepilot":
                    predictor = self._train_predictor(predictor, transitions)
                time_indices, world_indices = (
                    leaf[: curriculum.budget - episode_count]
                    for leaf in np.nonzero(transitions.done)
                )
                records.append(_take_records(step_records, time_indices, world_indices))
                episode_count += len(time_indices)
                crash_count += int(transitions.crashed[time_indices, world_indices].sum())
                progress(episode_count, crash_count)
            if level is not None:
                learners[level] = state.learner
            records = [concatenate_batches(records)]
            yield AdversaryTrainState(stage + 1, state, predictor, tuple(learners), records[0])

    def build_adversary(self, train_state: AdversaryTrainState) -> Adversary:
        learners = train_state.level_learners
        if self.curriculum.method != "scenepilot":  # no thresholds, so use the final learner
            learners = (learners[-1],) * len(learners)
        states = (train_state.ppo_state.replace(learner=learner) for learner in learners)
        policies = tuple(jax.device_get(self.ppo.policy(state)) for state in states)
        return Adversary(self.environment, policies, train_state.episode_records)


def _build_start_fields(sweep: Sweep, starts: ParameterValues, seeds: Any) -> dict[str, Any]:
    if PLAN_DECISION_TICKS % sweep.controller.period:
        raise InputError(
            f"controller: period must divide {PLAN_DECISION_TICKS} ticks to train an adversary, "
            f"got {sweep.controller.period}"
        )
    names = [*sweep.base_family.space.parameters, "adversary", "swerve"]
    seeds = np.broadcast_to(seeds, starts["swerve"].shape)
    start_values = {name: starts[name] for name in names}
    arrays = remove_weak_types(jax.tree.map(jnp.asarray, (start_values, seeds)))
    return {
        "starts": arrays[0],
        "seeds": arrays[1],
        "start_indices": jnp.arange(len(seeds)),
        "controller": sweep.controller,
    }


def _extract_risk_transitions(rollout: Transition) -> tuple[RiskTransitions, EpisodeRecord]:
    time_step: Any = rollout.time_step
    inputs = jnp.moveaxis(rollout.observation[:, 0, :, : len(RISK_INPUT_NAMES)], -1, 1)
    is_done = (time_step.terminated | time_step.truncated)[:, 0]
    has_crashed = time_step.episode_record.crash_tick >= 0
    is_valid = rollout.active[:, 0]
    return RiskTransitions(
        inputs, time_step.risk_inputs, has_crashed, is_done, is_valid
    ), time_step.episode_record


def _run_first_episodes(
    environment: AdversaryEnvironment, policy: Policy, key: jax.Array
) -> EpisodeRecord:
    keys = jax.random.split(key, len(environment.seeds))
    env_state, time_step = environment.reset(keys, jnp.arange(len(keys)))
    runner = RunnerState(env_state, time_step.observation, None, fold_in(keys, 2))
    step_count = environment.choices.decision_count
    _, rollout = collect_transitions(environment, policy, runner, step_count)  # type: ignore[arg-type]
    transitions, records = _extract_risk_transitions(rollout)
    return _take_records(records, transitions.done.argmax(0), jnp.arange(len(keys)))


def _take_records(records: EpisodeRecord, time_indices: Any, world_indices: Any) -> EpisodeRecord:
    return jax.tree.map(
        lambda leaf: leaf[time_indices, ..., world_indices].transpose(*range(1, leaf.ndim - 1), 0),
        records,
    )
