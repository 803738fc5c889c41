"""The configuration (recipe) of a training run: validation, presets and construction of PPO."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, model_validator

from sf3d_jax.control.features import FeatureConfig
from sf3d_jax.control.policy import Policy
from sf3d_jax.control.policy_io import POLICY_FILENAME
from sf3d_jax.core.config.base import (
    CASE_INSENSITIVE,
    PathString,
    Seed,
    Settings,
    normalize_key,
    suggest_name,
)
from sf3d_jax.core.config.yaml import ConfigInput, deep_merge, load_explicit_settings
from sf3d_jax.core.plugins import import_object, is_import_path, wrap_user_errors
from sf3d_jax.errors import InputError
from sf3d_jax.learn.environment import Environment
from sf3d_jax.learn.goal_rewards import build_goal_rewards
from sf3d_jax.learn.ppo import PPO, WARMUP_FRACTION, compute_sequence_layout
from sf3d_jax.learn.ppo_config import ENCODER_KEYS, FIELD_DEFAULTS, PPOConfig
from sf3d_jax.learn.presets import GPU_PPO_DEFAULTS, MIN_GPU_STEPS, TRAINING_PRESETS
from sf3d_jax.learn.procedural_worlds import FAMILY_NAMES, ProceduralWorlds, TrainingSceneConfig
from sf3d_jax.learn.rewards import RewardContext, Term, build_default_rewards
from sf3d_jax.learn.scenario_worlds import ScenarioTrainingConfig
from sf3d_jax.learn.scene_pool import GoalMapConfig, Pool
from sf3d_jax.learn.surfaces import Surfaces
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.tasks.config.vehicle import VehicleSettings, resolve_single_vehicle

MAX_BATCH_SIZE = 1 << 24  # vehicles times worlds times horizon
MIN_WARMUP_DECISIONS = 120_000  # with a parent policy, which a shorter warm-up would degrade
MAX_UPDATE_COUNT = 1_000_000  # limit for accumulating the budget fraction in float32
NO_PARENT = "none"
GOAL_QUORUM = 0.75  # high, so that training includes agents that are delayed at junctions
_SUFFIX_EXPONENTS = {"k": "e3", "m": "e6", "g": "e9"}


def _check_preset_name(name: str) -> str:
    if name not in TRAINING_PRESETS:
        raise ValueError(
            f"unknown preset {reprlib.repr(name)}; {suggest_name(name, TRAINING_PRESETS)}"
        )
    return name


def _parse_step_count(value: object) -> object:
    """Parse `20,000,000`, `2e7` or `20M`. Reject `20.000`, whose separator is ambiguous."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d{1,3}(,\d{3}){2,}", value.strip()):
        return value.replace(",", "")
    text = re.sub(
        r"(?<=\d) ?([kmg])$",
        lambda suffix_match: _SUFFIX_EXPONENTS[suffix_match[1]],
        value.strip().lower(),
    )
    if re.fullmatch(r"\d+(\.\d+)?e\+?\d{1,2}", text):
        return Decimal(text)
    if not re.fullmatch(r"[+-]?[\d_]+", text):
        raise ValueError(
            f"expected a number such as 20000000, 2e7 or 20M, got {reprlib.repr(value)}"
        )
    return text


def _reject_policy_object(value: object) -> object:
    if isinstance(value, Policy):
        raise ValueError(
            "expected a name or path, got a Policy; write it with save_policy and pass its path"
        )
    return value


def _normalize_reward_weights(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    builtin_terms = build_default_rewards() | build_goal_rewards()
    weights = {}
    for raw_name, weight in value.items():
        name = str(raw_name).strip()
        if not is_import_path(name):
            name = normalize_key(name)
            if name not in builtin_terms:
                raise ValueError(
                    f"unknown term {reprlib.repr(raw_name)}; {suggest_name(name, builtin_terms)} "
                    "(specify a custom term as package.module:function)"
                )
        if name in weights:
            raise ValueError(f"duplicate term {name!r}")
        weights[name] = weight
    return {name: weight for name, weight in weights.items() if weight is not None}


class TrainingRecipe(Settings):
    """The configuration of a training run."""

    preset: Annotated[str, CASE_INSENSITIVE, AfterValidator(_check_preset_name)] = "l0"
    """The preset that provides every key that is not set explicitly."""
    seed: Seed = 0
    """Random seed of the weights and the worlds."""
    steps: Annotated[int, BeforeValidator(_parse_step_count)] = Field(FIELD_DEFAULTS["steps"], ge=1)
    """Training budget in agent decisions, written as `20000000`, `2e7` or `20M`."""
    parent: Annotated[PathString, BeforeValidator(_reject_policy_object)] = NO_PARENT
    """Policy to warm-start from: a name, a path, a preset (its policy of this seed) or `none`."""
    seconds: float = Field(FIELD_DEFAULTS["seconds"], ge=0.1, le=1000)
    """Episode time limit (s)."""
    scenes: TrainingSceneConfig = TrainingSceneConfig()
    """Vehicle and agent counts, and the sampling weights of the scene families."""
    maps: GoalMapConfig = GoalMapConfig()
    """Maps of the goal task."""
    scenarios: ScenarioTrainingConfig | None = None
    """Train on a scenario template instead of `scenes`, `maps` and `surfaces`."""
    surfaces: Surfaces = Surfaces()
    """Randomization of friction, hills, water and roughness."""
    vehicle: VehicleSettings = VehicleSettings()
    """Vehicle parameters. With one entry per vehicle, the development score uses the first."""
    inputs: FeatureConfig = FeatureConfig()
    """Network inputs and decision period."""
    rewards: Annotated[dict[str, float], BeforeValidator(_normalize_reward_weights)] = Field(
        {}, max_length=100
    )
    """Reward weights by term. A key `package.module:function` imports and adds a custom term."""
    ppo: PPOConfig = PPOConfig()
    """PPO hyperparameters."""
    development_worlds: int = Field(256, ge=0, le=100_000)
    """Number of worlds in the final evaluation; 0 skips it."""

    @model_validator(mode="before")
    @classmethod
    def _reject_ambiguous_nulls(cls, data: Any) -> Any:
        """Reject a null `parent` or `preview`: it would inherit the preset, not disable it."""

        def normalize_keys(mapping: Any) -> dict[str, Any]:
            items = mapping.items() if isinstance(mapping, Mapping) else ()
            return {normalize_key(key): value for key, value in items}

        if normalize_keys(data).get("parent", "") is None:
            raise ValueError("parent: expected a policy or none, got null; set or omit the key")
        if normalize_keys(normalize_keys(data).get("inputs")).get("preview", "") is None:
            raise ValueError(
                "inputs.preview: expected true or false, got null; set or omit the key"
            )
        return data

    @field_serializer("inputs", mode="wrap")
    def _serialize_nulls_as_false(
        self, inputs: FeatureConfig, serialize_inputs: Callable[[FeatureConfig], Any]
    ) -> Any:
        return {
            key: False if value is None else value
            for key, value in serialize_inputs(inputs).items()
        }

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        compute_sequence_layout(self.ppo, self.scenes.vehicles)
        self._check_batch_size(self.scenes.vehicles)
        agent_count = self.scenes.agents or self.scenes.vehicles
        max_steps = MAX_UPDATE_COUNT * agent_count * self.ppo.worlds * self.ppo.horizon
        if self.steps > max_steps:
            raise ValueError(
                f"steps: must be at most {max_steps:,} with this batch size, not {self.steps:,}; "
                "increase ppo.worlds"
            )
        return self

    def _check_batch_size(self, vehicle_count: int) -> None:
        if (batch_size := vehicle_count * self.ppo.worlds * self.ppo.horizon) > MAX_BATCH_SIZE:
            raise InputError(
                f"ppo: vehicles times worlds times horizon is {batch_size:,}, "
                f"over the limit of {MAX_BATCH_SIZE:,}"
            )

    def check_task_keys(self) -> None:
        """Reject keys that do not apply to the selected task. Call it after merging the preset."""

        def list_changed_keys(section: str, keys: Iterable[str]) -> list[str]:
            settings = getattr(self, section)
            defaults = type(settings)()
            changed_keys = (key for key in keys if getattr(settings, key) != getattr(defaults, key))
            return [f"{section}.{key}" for key in changed_keys]

        if self.scenarios is not None:
            invalid_keys = list_changed_keys("scenes", TrainingSceneConfig.model_fields)
            invalid_keys += list_changed_keys("surfaces", Surfaces.model_fields)
            if self.inputs.goal:
                invalid_keys.append("inputs.goal")
            if invalid_keys:
                raise InputError(f"{invalid_keys[0]}: does not apply to training on scenarios")
        if self.inputs.goal is None:
            invalid_keys = list_changed_keys("maps", GoalMapConfig.model_fields)
            invalid_keys += list_changed_keys("ppo", ENCODER_KEYS)
        else:
            invalid_keys = list_changed_keys("scenes", FAMILY_NAMES)
            invalid_keys += list_changed_keys("surfaces", ("band", "lane_patch", "hills"))
        terms = self._build_default_terms()
        invalid_keys += [
            f"rewards.{key}" for key in self.rewards if not (key in terms or is_import_path(key))
        ]
        if invalid_keys:
            reason = "applies only to" if self.inputs.goal is None else "does not apply to"
            raise InputError(f"{invalid_keys[0]}: {reason} the goal task (preset: goal)")

    def _build_default_terms(self) -> dict[str, Term]:
        return build_default_rewards() if self.inputs.goal is None else build_goal_rewards()

    @property
    def parent_name(self) -> str | None:
        """The parent policy, or `None`. A preset name maps to its built-in policy of this seed."""
        name = self.parent.lower()
        if name not in TRAINING_PRESETS:
            return None if name == NO_PARENT else self.parent
        if Path(self.parent, POLICY_FILENAME).exists():
            raise InputError(
                f"parent: {self.parent!r} is both a preset and a local directory; pass --from "
                f"./{self.parent} for the directory, or --from {name}-s{self.seed} for the preset"
            )
        return f"{name}-s{self.seed}"

    def to_resolved_dict(self) -> dict[str, Any]:
        """Return every setting as JSON data that is itself a valid recipe."""
        weights = {
            name: term.weight for name, term in self._build_default_terms().items()
        } | self.rewards
        unused_keys: Any = (
            {"maps": True, "ppo": set(ENCODER_KEYS)} if self.inputs.goal is None else {}
        )
        unused_keys |= {"scenarios": True} if self.scenarios is None else {}
        return self.model_dump(mode="json", exclude=unused_keys) | {
            "vehicle": self.vehicle.to_resolved_dict(),
            "rewards": weights,
        }

    def environment(self) -> Environment:
        """Build the training `Environment`."""
        terms = self._build_default_terms()
        for name, weight in self.rewards.items():
            function = terms[name].function if name in terms else _import_reward_function(name)
            terms[name] = Term(weight, function)
        if self.inputs.goal is not None:
            pool = self.build_pool("training", self.maps.casts)
            self._check_batch_size(len(pool.scene.actors.route))
            return Environment(pool, self.inputs, terms, self.seconds, GOAL_QUORUM)
        vehicle = self.vehicle.build_vehicle()
        if self.scenarios is not None:
            scenarios = self.scenarios.build_worlds(resolve_single_vehicle(vehicle), self.seed)
            return Environment(scenarios, self.inputs, terms, self.seconds)
        check_vehicle(vehicle, self.scenes.vehicles)
        worlds = ProceduralWorlds(self.scenes, self.surfaces, vehicle=vehicle)
        return Environment(worlds, self.inputs, terms, self.seconds)

    def build_pool(self, split: str, scene_count: int) -> Pool:
        """Build `scene_count` goal-task scenes for `split`: `training`, `development` or `test`."""
        if self.inputs.goal is None:
            raise InputError("build_pool requires a recipe with inputs.goal (preset: goal)")
        sources, vehicle = self.maps.load_sources(split), self.vehicle.build_vehicle()
        pool = Pool.of(sources, self.inputs.goal, scene_count, self.scenes, vehicle, self.maps.trip)
        return pool.replace(surfaces=self.surfaces)

    def resolve_batch_defaults(self, platform: str) -> Self:
        """Return a copy that sets the keys of `GPU_PPO_DEFAULTS` to the defaults for `platform`.

        A recipe that sets one of them, `ppo.epochs` or `ppo.memory` explicitly keeps its values.
        """
        keys = GPU_PPO_DEFAULTS.keys()
        explicit_keys = self.ppo.model_fields_set & {*keys, "epochs", "memory"}
        uses_gpu_defaults = platform == "gpu" and not explicit_keys and self.steps >= MIN_GPU_STEPS
        values = GPU_PPO_DEFAULTS if uses_gpu_defaults else self.ppo.model_dump(include=set(keys))
        return self.model_copy(update={"ppo": self.ppo.model_copy(update=values)})

    def algorithm(self) -> PPO:
        """Build the `PPO` algorithm and its environment for the default JAX backend."""
        ppo_config = self.resolve_batch_defaults(jax.default_backend()).ppo
        ppo = ppo_config.build_algorithm(self.environment(), self.steps)
        if self.parent_name is None:
            return ppo
        return ppo.replace(warmup_fraction=max(WARMUP_FRACTION, MIN_WARMUP_DECISIONS / self.steps))


def load_recipe(source: ConfigInput = "l0", /, **overrides: Any) -> TrainingRecipe:
    """Load and validate a training configuration.

    Args:
        source: A preset name, a YAML file or a mapping.
        **overrides: Recipe keys that are merged recursively into `source`.

    Returns:
        The recipe. Its `environment()` builds the `Environment`, and `algorithm()` the `PPO`.

    Raises:
        InputError: `source` is unknown, or a setting is invalid.
    """
    if isinstance(source, str | Path) and not os.path.isfile(os.path.expanduser(source)):
        name = str(source)
        if name.lower() not in TRAINING_PRESETS:
            hint = suggest_name(name, TRAINING_PRESETS, "the presets are {}")
            raise InputError(f"{name!r} is neither a preset nor a file; {hint}")
        source = {"preset": name}
    explicit_settings = load_explicit_settings(TrainingRecipe, source, overrides)
    preset = TrainingRecipe.parse({"preset": explicit_settings.get("preset")}).preset
    error_prefix = "" if preset == "l0" else f"preset {preset}"
    recipe = TrainingRecipe.parse(
        deep_merge(TRAINING_PRESETS[preset], explicit_settings), error_prefix
    )
    recipe.check_task_keys()
    return recipe


def _import_reward_function(name: str) -> Callable[[RewardContext], Array]:
    with wrap_user_errors(name, "reward"):
        function = import_object(name)

    def compute_reward(context: RewardContext) -> Array:
        with wrap_user_errors(name, "reward"):
            return jnp.broadcast_to(function(context), context.failed.shape)

    return compute_reward
