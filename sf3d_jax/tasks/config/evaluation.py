"""The settings of an evaluation."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sf3d_jax.core.config.base import (
    CASE_INSENSITIVE,
    MAX_DURATION,
    MAX_SEED,
    NameString,
    PathString,
    Settings,
    normalize_key,
    split_names,
)
from sf3d_jax.core.config.yaml import ConfigInput, load_explicit_settings
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.config.condition import (
    REFERENCE_CONDITION,
    STANDARD_CONDITIONS,
    ConditionConfig,
    parse_condition_name,
    resolve_condition,
)
from sf3d_jax.tasks.config.mixed_traffic import MixedTrafficConfig
from sf3d_jax.tasks.config.vehicle import VehicleSettings
from sf3d_jax.tasks.lane_closure.builder import LaneClosure, ScoringProtocol
from sf3d_jax.tasks.lane_closure.road import Road
from sf3d_jax.tasks.lane_closure.traffic import Traffic

LANE_CLOSURE = "lane-closure"
MAX_ROW_COUNT = 30_000_000
# The `traffic` keys that every task accepts. The others, and `road`, configure the lane closure.
MAP_TRAFFIC_KEYS = {"vehicles", "headways"}


def _parse_names(value: object) -> object:
    if isinstance(value, Mapping):
        raise ValueError(
            "must be a list of names; declare conditions in custom_conditions "
            f"(got {reprlib.repr(value)})"
        )
    if not (names := split_names(value)) and names is not None:
        raise ValueError("must contain at least 1 name")
    return names


UniqueNames = Annotated[
    tuple[NameString, ...],
    Field(max_length=1000),
    BeforeValidator(_parse_names),
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]


class SceneFileConfig(Settings):
    """A map, a log, a directory of them, or an OpenSCENARIO file to evaluate on."""

    file: PathString
    """Path of the map, log, directory or OpenSCENARIO file."""
    recorded: Annotated[Literal["replay", "drive"], CASE_INSENSITIVE] = "replay"
    """Whether recorded vehicles other than the ego replay their logs or use the controller."""
    trip: float = Field(300.0, ge=20, le=5000)
    """Maximum route length of randomly spawned vehicles, in m."""
    first: int = Field(0, ge=0)
    """Index of the first scene to read from `file`."""
    count: int | None = Field(None, ge=1)
    """Number of scenes to read. The default is all."""
    ego: NameString | None = None
    """Name of the OpenSCENARIO entity under test."""
    others: Annotated[Literal["kinematic", "on_tires"], CASE_INSENSITIVE] = "kinematic"
    """Whether the other OpenSCENARIO vehicles move kinematically or with tire dynamics."""
    slots: int | None = Field(None, ge=1)
    """Number of actor slots, and so of result rows, per world. A run computes and stores it."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str | Path) else value


class EvaluationConfig(Settings):
    """The task, controllers, conditions and seeds of an evaluation."""

    task: NameString | None = None
    """Name of a registered task or template. The default is `scene`, or else the lane closure."""
    scene: SceneFileConfig | None = None
    """A map, log or OpenSCENARIO file: a path or a section. Mutually exclusive with `task`."""
    controllers: UniqueNames = ("idm",)
    """Built-in controller names, policies or `package.module:factory` paths to evaluate."""
    mixed: MixedTrafficConfig | None = None
    """Mixed-traffic settings. By default, the controller under test drives all vehicles."""
    conditions: UniqueNames | None = None
    """Condition names; `reference` always runs. The default is the 21 standard and all custom."""
    custom_conditions: dict[NameString, ConditionConfig] = Field({}, max_length=1000)
    """User-defined conditions, by name."""
    worlds: int = Field(32, ge=1)
    """Number of worlds (seeds) per controller and condition."""
    seed: int = Field(100_000, ge=0)
    """Seed of the first world. The other worlds use consecutive seeds."""
    protocol: Annotated[ScoringProtocol, CASE_INSENSITIVE] = "independent"
    """With `paper`, a rollover or leaving the terrain ends the scoring of the entire world."""
    duration: float = Field(66.0, gt=0, le=MAX_DURATION)
    """Episode length in s: a multiple of 0.1 s and of the controller's period."""
    road: Road = Road()
    """Road geometry of the lane closure."""
    traffic: Traffic = Traffic()
    """Initial traffic. Tasks other than the lane closure accept only `vehicles` and `headways`."""
    vehicle: VehicleSettings = VehicleSettings()
    """Vehicle parameters: a preset name, a YAML file or a section."""

    @model_validator(mode="before")
    @classmethod
    def _reject_task_with_scene(cls, data: Any) -> Any:
        """Runs before `_normalize_default_task`, so an explicit default task is rejected too."""
        if isinstance(data, Mapping):
            values = {normalize_key(key): value for key, value in data.items()}
            if (task := values.get("task")) and values.get("scene"):
                raise ValueError(
                    f"task: {task!r} is mutually exclusive with scene; omit task or scene"
                )
        return data

    @field_validator("task")
    @classmethod
    def _normalize_default_task(cls, name: str | None) -> str | None:
        return None if name == LANE_CLOSURE else name

    @model_validator(mode="after")
    def _validate_run(self) -> Self:
        for name in self.custom_conditions:
            if parse_condition_name(name) is not None or split_names(name) != [name]:
                raise ValueError(
                    f"custom_conditions: rename {name!r}: "
                    "it is a built-in name, or has a comma, semicolon or surrounding whitespace"
                )
        if not self._is_lane_closure:
            self._reject_lane_closure_keys()
        has_vehicle_count = (
            self.scene.slots
            if self.scene
            else (not self.task or "vehicles" in self.traffic.model_fields_set)
        )
        if self.mixed and has_vehicle_count:
            self.mixed.check_vehicle_count(self.vehicle_count)
        if self.seed + self.worlds - 1 > MAX_SEED:
            raise ValueError(f"seed plus worlds must not exceed {MAX_SEED}")
        job_count = len(self.controllers) * len(self.condition_configs)
        row_count = job_count * self.worlds * self.vehicle_count
        if row_count > MAX_ROW_COUNT:
            raise ValueError(
                f"worlds: the run would produce {row_count:,} rows, "
                f"over the limit of {MAX_ROW_COUNT:,}; split it by seed"
            )
        return self

    def _reject_lane_closure_keys(self) -> None:
        default_traffic = Traffic(**self.traffic.model_dump(include=MAP_TRAFFIC_KEYS))
        keys = [
            f"traffic.{key}"
            for key, value in self.traffic
            if value != getattr(default_traffic, key)
        ]
        if self.road != Road():
            keys.insert(0, "road")
        if keys:
            source = "a scene" if self.scene else f"task {self.task!r}"
            raise ValueError(f"{keys[0]}: applies only to the lane closure; omit it with {source}")

    @property
    def _is_lane_closure(self) -> bool:
        return self.task is None and self.scene is None

    @property
    def display_name(self) -> str:
        """The name of the scene file or of the task."""
        return Path(self.scene.file).name if self.scene else self.task or "lane closure"

    def resolve_fields(self, defaults: Mapping[str, Any], **values: Any) -> EvaluationConfig:
        """Return a validated copy with `values`, and with `defaults` for the unset fields."""
        explicit_values = {name: getattr(self, name) for name in self.model_fields_set}
        return EvaluationConfig.parse({**defaults, **explicit_values, **values})

    @property
    def vehicle_count(self) -> int:
        """The number of vehicle slots, and so of result rows, in one world."""
        return (self.scene and self.scene.slots) or self.traffic.vehicles

    @property
    def condition_configs(self) -> dict[str, ConditionConfig]:
        """The conditions to run, by name, with the reference first."""
        names = self.conditions or (*STANDARD_CONDITIONS, *self.custom_conditions)
        other_names = [name for name in names if name.lower() != REFERENCE_CONDITION]
        names = (REFERENCE_CONDITION, *other_names)
        return {name: resolve_condition(name, self.custom_conditions) for name in names}

    def to_resolved_dict(self) -> dict[str, Any]:
        """Return all settings as a JSON-compatible dict, which is itself a valid config."""
        lane_closure_keys = {
            "road": True,
            "traffic": Traffic.model_fields.keys() - MAP_TRAFFIC_KEYS,
        }
        excluded_keys: Any = {} if self._is_lane_closure else lane_closure_keys
        excluded_keys |= {name: True for name in ("task", "scene") if getattr(self, name) is None}
        return self.model_dump(mode="json", exclude=excluded_keys) | {
            "conditions": list(self.condition_configs),
            "vehicle": self.vehicle.to_resolved_dict(),
        }

    def build_lane_closure(self) -> LaneClosure:
        if not self._is_lane_closure:
            key = "scene" if self.scene else "task"
            raise InputError(f"{key}: this command supports only the lane closure; omit {key}")
        return LaneClosure(self.road, self.traffic, self.vehicle.build_vehicle())


def load_config(source: ConfigInput = None, /, **overrides: Any) -> EvaluationConfig:
    """Load the settings of `source`, a YAML file or a mapping, deep-merged with `overrides`."""
    if isinstance(overrides.get("scene"), str | Path):  # preserve the other `scene` keys
        overrides["scene"] = {"file": overrides["scene"]}
    return EvaluationConfig.parse(load_explicit_settings(EvaluationConfig, source, overrides))
