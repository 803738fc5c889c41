"""A functional multi-agent RL environment that uses the same simulation step as evaluation."""

from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.control.features import (
    ACTION_NAMES,
    FeatureConfig,
    Features,
    convert_action_to_command,
)
from sf3d_jax.core.arrays import Number, apply_if_any, fold_in, materialize_arrays, to_typed_key
from sf3d_jax.core.transforms.batching import batch_on_last_axis
from sf3d_jax.core.transforms.calls import has_tracers
from sf3d_jax.core.transforms.gpu_lowering import rewrite_on_gpu
from sf3d_jax.errors import InputError
from sf3d_jax.learn.rewards import RewardContext, Term, build_default_rewards
from sf3d_jax.sim.controller import Controller, Team
from sf3d_jax.sim.episode import Episode, advance_episode, build_observation, initialize_episode
from sf3d_jax.sim.observation import Observation
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.step import TICK_RATE, TICK_SECONDS
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.sensors import Sensor
from sf3d_jax.sim.task import Task

AGENT_DRIVER, TRAFFIC_DRIVER = 0, 1  # values of `Actors.driver`
INACTIVE_ACTION = (-0.5, 0.0)  # braking, applied to the vehicles of finished agents


class World(struct.PyTreeNode):
    """The fixed inputs of an episode.

    Attributes:
        scene: Routes and actors. Actors with `driver` 0 are agents; all are if `driver` is `None`.
        condition: The road surface.
        task: The success and failure rules.
        traffic: The controller of the actors with `driver` 1.
    """

    scene: Scene
    condition: Condition
    task: Task
    traffic: Controller | None = None

    @property
    def agent_mask(self) -> Array:
        """Boolean mask of the vehicles that are agents, `[vehicle, *batch]`."""
        actors = self.scene.actors
        return jnp.ones(actors.speed.shape, bool) if actors.driver is None else actors.driver == 0

    def build_team(self, agents: Controller) -> Team:
        """Return a `Team` of the controller `agents` and, if it is set, `traffic`."""
        return Team((agents,) if self.traffic is None else (agents, self.traffic))


class WorldGenerator(Protocol):
    """A pytree that generates worlds in two stages, so that a reset never copies shared data."""

    def draw(self, key: Array) -> Any:
        """Sample the per-world data for `key`, `[*batch]`, with the batch on the last axes."""

    def build(self, sample: Any) -> World:
        """Assemble worlds from `sample`, a result of `draw`. This runs at every step."""


class EnvState(struct.PyTreeNode):
    world_sample: Any  # result of `WorldGenerator.draw`
    episode: Episode
    last_action: Array  # [2, vehicle, *batch]
    active: Array  # [vehicle, *batch] bool
    time_limit: Array  # [*batch] int, the tick at which this episode is truncated
    needs_reset: Array  # [*batch] bool, the next step resets this world
    key: Array  # [*batch], of the next episode


class TimeStep(struct.PyTreeNode):
    """The result of `Environment.reset` or `Environment.step`.

    Fields are `[vehicle, *batch]`. Rewards and end flags are zero for vehicles that did not act.
    """

    observation: Array  # [vehicle, *batch, input]; the final observation if the episode ended
    reward: Array
    terms: dict[str, Array]  # the weighted terms, whose sum is `reward`
    terminated: Array  # bool, the agent failed, or arrived and was removed
    truncated: Array  # bool, the world ended before the agent terminated
    failure: Array  # int, the `Failure` that terminated the agent, or 0
    active: Array  # bool, the agent's next action is applied
    # Replaces `reward` in multi-objective PPO. Each objective has a separate value and advantage,
    # and the policy gradient uses the advantage that `objective_index` selects.
    objective_rewards: tuple[Array, ...] = ()
    objective_index: Any = None  # int


class Environment(struct.PyTreeNode):
    """A multi-agent environment with auto-reset. Batch axes follow the vehicle axis.

    An agent terminates when it fails, or when the task removes it after it has passed. A world ends
    after `seconds`, or once the fraction of terminated agents exceeds `quorum`, which truncates the
    remaining agents. The next step ignores that world's actions and returns the first observation
    of a new world.

    Attributes:
        worlds: The world generator: a pytree with `draw(key)` and `build(sample)` methods.
        inputs: The observation features. One step lasts `inputs.period` ticks of 1/60 s.
        rewards: Reward terms by name.
        seconds: Episode time limit (s).
        quorum: Fraction of terminated agents above which a world ends.
    """

    worlds: WorldGenerator
    inputs: FeatureConfig = struct.field(pytree_node=False, default=FeatureConfig())
    rewards: dict[str, Term] = struct.field(default_factory=build_default_rewards)
    seconds: Number = 20.0
    quorum: Number = 0.5

    @batch_on_last_axis
    def reset(self, key: Array) -> tuple[EnvState, TimeStep]:
        """Start one episode per key.

        Args:
            key: PRNG keys, whose shape is the batch shape.

        Returns:
            The initial state and time step.
        """
        state = self._create_state(to_typed_key(key))
        return self._build_time_step(state, state, jnp.zeros_like(state.active))

    @batch_on_last_axis
    def step(self, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        """Advance every world by one decision period, or reset it if it ended in the last step.

        Args:
            state: The state from `reset` or the previous `step`.
            action: Pedal and steering, `[vehicle, *batch, 2]`, clipped to [-1, 1].

        Returns:
            The next state and time step.

        Raises:
            InputError: `action` does not have the shape `[vehicle, *batch, 2]`.
        """
        if jnp.shape(action) != (*state.active.shape, len(ACTION_NAMES)):
            raise InputError(
                f"action: must have shape {(*state.active.shape, len(ACTION_NAMES))}, "
                f"not {jnp.shape(action)}"
            )
        if not has_tracers((self, state, action)):
            return self._step(state, action)
        return rewrite_on_gpu(lambda: self._step(state, action), state.active.shape)

    def _step(self, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        action = jnp.where(state.active[..., None], action, jnp.asarray(INACTIVE_ACTION))
        action = materialize_arrays(jnp.moveaxis(jnp.clip(action, -1.0, 1.0), -1, 0))
        world = self.worlds.build(state.world_sample)
        team = self._build_team(world, action)
        arguments = world.scene, world.condition, team, world.task
        episode = advance_episode(*arguments, state.episode, self.inputs.period)
        # A NaN action causes a fault, but must not propagate to the observation or the reward.
        next_state = state.replace(episode=episode, last_action=jnp.nan_to_num(action))
        next_state = apply_if_any(
            state.needs_reset, lambda ended_state: self._create_state(ended_state.key), next_state
        )
        return self._build_time_step(state, next_state, state.active)

    def _create_state(self, key: Array) -> EnvState:
        world_sample = self.worlds.draw(fold_in(key, 0))
        world = self.worlds.build(world_sample)
        zero_action = jnp.zeros((len(ACTION_NAMES), *world.agent_mask.shape))
        episode = initialize_episode(
            world.scene, world.condition, self._build_team(world, zero_action), world.task
        )
        return EnvState(
            world_sample=world_sample,
            episode=episode,
            last_action=zero_action,
            active=world.agent_mask & episode.state.present,
            time_limit=jnp.full(key.shape, jnp.round(self.seconds * TICK_RATE), int),
            needs_reset=jnp.zeros(key.shape, bool),
            key=fold_in(key, 1),
        )

    def _build_time_step(
        self, previous_state: EnvState, current_state: EnvState, was_active: Array
    ) -> tuple[EnvState, TimeStep]:
        world = self.worlds.build(current_state.world_sample)
        state, outcome = current_state.episode.state, current_state.episode.outcome
        team = self._build_team(world, current_state.last_action)
        observation = build_observation(world.scene, world.condition, team, current_state.episode)
        observation = observation.replace(preview=observation.preview[AGENT_DRIVER])
        features = Features.from_observation(
            observation, current_state.last_action, self.inputs.goal
        )

        is_done = ~outcome.valid | (outcome.passed & ~state.present)
        is_terminated = was_active & is_done
        step_duration = self.inputs.period * TICK_SECONDS
        done_count = (world.agent_mask & is_done).sum(axis=0)
        has_ended = done_count > self.quorum * world.agent_mask.sum(axis=0)
        has_ended |= (state.tick >= current_state.time_limit) | outcome.scoring_ended
        is_active = world.agent_mask & state.present & outcome.valid & ~has_ended
        context = RewardContext(
            view=features,
            previous_action=previous_state.last_action,
            advance=(state.cursor.progress - previous_state.episode.state.cursor.progress)
            / step_duration,
            mu=world.condition.sample_friction(
                state.motion.position.xy, speed=state.motion.velocity.xy.length()
            ),
            failed=is_terminated & ~outcome.valid,
            failure=jnp.where(is_terminated, outcome.failure, 0),
            arrived=is_terminated & outcome.valid,
            seconds=step_duration,
        )
        terms = {
            name: jnp.where(was_active, term.weight * term.function(context), 0.0)
            for name, term in self.rewards.items()
        }
        return current_state.replace(active=is_active, needs_reset=has_ended), TimeStep(
            observation=self.inputs.encode(features),
            reward=sum(terms.values(), jnp.zeros(was_active.shape)),
            terms=terms,
            terminated=is_terminated,
            truncated=was_active & ~is_terminated & ~is_active,
            failure=context.failure,
            active=is_active,
        )

    def _build_team(self, world: World, action: Array) -> Team:
        period = self.inputs.period
        team = world.build_team(_ActionController(action, self.inputs.sensor, period))
        for member in team.members:
            if period % member.period:
                raise InputError(
                    f"traffic.period: must divide inputs.period ({period}), got {member.period}"
                )
        return team


class _ActionController(struct.PyTreeNode):
    """A controller that applies the action passed to `Environment.step`."""

    action: Array
    sensor: Sensor | None = struct.field(pytree_node=False)
    period: int = struct.field(pytree_node=False)

    def init(self, observation: Observation, key: Array) -> None:
        return None

    def act(self, observation: Observation, memory: None, key: Array) -> tuple[Command, None]:
        return convert_action_to_command(self.action, observation.ego), None
