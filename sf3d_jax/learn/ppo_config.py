"""The `ppo` section of a recipe."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sf3d_jax.control.policy_io import MemorySize, NetworkWidths, SetEncoderConfig
from sf3d_jax.core.config.base import Fraction, Settings, to_number_list
from sf3d_jax.learn.environment import Environment
from sf3d_jax.learn.ppo import PPO

FIELD_DEFAULTS: dict[str, Any] = {
    field.name: field.default for field in (*fields(Environment), *fields(PPO))
}
ENCODER_KEYS = ("encoder", "critic_encoder")

LayerWidthsInput = Annotated[NetworkWidths, BeforeValidator(to_number_list)]


class PPOConfig(Settings):
    """PPO hyperparameters."""

    learning_rate: float = Field(FIELD_DEFAULTS["learning_rate"], gt=0)
    """Initial Adam learning rate. It decays linearly to 0; the actor's also has a warm-up."""
    discount: Fraction = FIELD_DEFAULTS["discount"]
    """Discount factor per step (gamma)."""
    trace_decay: Fraction = FIELD_DEFAULTS["trace_decay"]
    """Lambda of generalized advantage estimation."""
    clip: float = Field(FIELD_DEFAULTS["clip"], gt=0, le=1)
    """Clipping range of the probability ratio."""
    entropy_weight: float = Field(FIELD_DEFAULTS["entropy_weight"], ge=0)
    """Coefficient of the entropy bonus."""
    worlds: int = Field(FIELD_DEFAULTS["worlds"], ge=1)
    """Number of parallel worlds."""
    horizon: int = Field(FIELD_DEFAULTS["horizon"], ge=1, le=10_000)
    """Steps per world in each update."""
    epochs: int = Field(FIELD_DEFAULTS["epochs"], ge=1, le=100)
    """Passes over the samples of each update."""
    minibatches: int = Field(FIELD_DEFAULTS["minibatches"], ge=1, le=10_000)
    """Maximum number of minibatches per epoch. All have equal size and span every world."""
    widths: LayerWidthsInput = FIELD_DEFAULTS["widths"]
    """Widths of the actor's ELU layers."""
    critic_widths: LayerWidthsInput = FIELD_DEFAULTS["critic_widths"]
    """Widths of the critic's ELU layers."""
    memory: MemorySize = FIELD_DEFAULTS["memory"]
    """GRU units in each network; 0 for feedforward networks."""
    unroll: int = Field(FIELD_DEFAULTS["unroll"], ge=1)
    """Steps of backpropagation through time. Must divide `horizon` if `memory` is positive."""
    encoder: SetEncoderConfig = SetEncoderConfig()
    """Set encoder of the actor (goal task only)."""
    critic_encoder: SetEncoderConfig = SetEncoderConfig()
    """Set encoder of the critic (goal task only)."""

    def build_algorithm(self, env: Environment, steps: int) -> PPO:
        encoders = {name: getattr(self, name).build_encoder(env.inputs) for name in ENCODER_KEYS}
        return PPO(env, float(steps), **self.model_dump() | encoders)
