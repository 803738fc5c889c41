"""Vehicle settings: a preset or file, the choice of models, and overrides of single parameters."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jax
import numpy as np
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from sf3d_jax.core.config.base import (
    CASE_INSENSITIVE,
    MAX_VEHICLES,
    NameString,
    Settings,
    expand_path,
    normalize_key,
    split_names,
    suggest_name,
    to_number_list,
)
from sf3d_jax.core.config.yaml import read_yaml
from sf3d_jax.core.plugins import wrap_user_errors
from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.presets import FRONT_DRIVE_SHARES, VEHICLES
from sf3d_jax.sim.physics.slip_control import SlipControl
from sf3d_jax.sim.physics.tire import MagicTire, Tire
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.config.vehicle_serialization import (
    NON_NUMERIC_FIELDS,
    SLIP_CONTROL_FIELDS,
    TIRES,
    serialize_parameters,
)


def _make_field_type(item_type: Any, to_list: Callable[[Any], Any] = to_number_list) -> Any:
    """Return a field type with one shared value, one value per vehicle, or None for the preset."""
    length_limits = Field(min_length=1, max_length=MAX_VEHICLES)
    return Annotated[tuple[item_type, ...], length_limits, BeforeValidator(to_list)] | None


def _create_numeric_base(name: str, keys: Iterable[str]) -> Any:
    fields: dict[str, Any] = {key: (_make_field_type(float), None) for key in keys}
    return create_model(name, __base__=Settings, **fields)


def _get_field_names(dataclass_type: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(dataclass_type)]


class TireSettings(_create_numeric_base("TireParameters", _get_field_names(MagicTire))):  # type: ignore[misc]
    """The name and parameters of a tire model. A custom model's parameters are extra fields.

    Only `build_tire` needs the model to be registered, so a stored config can be read without it.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _make_field_type(float)]  # type: ignore[valid-type]
    model: NameString | None = None
    """`linear`, `pacejka` or a registered tire model, for all vehicles. Default: the preset's."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else serialize_parameters(value)

    @field_validator("model")
    @classmethod
    def _normalize_model(cls, name: str | None) -> str | None:
        return name and (TIRES.find_name(name) or name)

    @model_validator(mode="after")
    def _check_extra_keys(self) -> Self:
        """Reject a misspelled key while parsing, so that the error can name the config file."""
        if self.model_extra and (self.model is None or self.model in TIRES.builtins):
            known_keys = dict.fromkeys(
                normalize_key(name) for model in TIRES.values() for name in _get_field_names(model)
            )
            for key in self.model_extra:
                if key not in known_keys:
                    raise ValueError(f"unknown key {key[:100]!r}; {suggest_name(key, known_keys)}")
        return self

    def build_tire(self, base: Tire) -> Tire:
        """Return the configured tire. Unset parameters come from `base`, or else the defaults."""
        # A config may be a stored result, so this must not import through `TIRES.resolve`.
        if self.model and self.model not in TIRES:
            raise InputError(
                f"vehicle.tire.model: unknown tire model {self.model!r}; "
                f"{suggest_name(self.model, TIRES)} (a config cannot import one: call "
                "sf3d_jax.TIRES.register, or pass --tire package.module:name)"
            )
        model = TIRES[self.model] if self.model else type(base)
        names = {normalize_key(name): name for name in _get_field_names(model)}
        parameters = {name: value for name, value in vars(base).items() if name in names.values()}
        for key, values in self.model_dump(exclude={"model"}, exclude_none=True).items():
            if key not in names:
                matching_models = [name for name in TIRES if key in _get_field_names(TIRES[name])]
                hint = suggest_name(key, names)
                if matching_models:
                    hint = f"requires tire: {{model: {matching_models[0]}}}"
                raise InputError(f"vehicle.tire: unknown key {key[:100]!r}; {hint}")
            parameters[names[key]] = _to_leaf(values)
        with wrap_user_errors(model.__name__, "tire model"):
            return model(**parameters)


class SlipControlSettings(Settings):
    """The settings of ABS or traction control. A boolean, or a list of them, sets `active`."""

    reach: _make_field_type(float) = None  # type: ignore[valid-type]
    """Target slip ratio, as a multiple of the nominal grip divided by the slip stiffness."""
    least_slip: _make_field_type(float) = None  # type: ignore[valid-type]
    """Minimum target slip ratio."""
    active: _make_field_type(bool) = (True,)  # type: ignore[valid-type]
    """Whether the system is enabled: one value, or one per vehicle."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        is_shorthand = isinstance(value, str | int | list | tuple)
        return {"active": value} if is_shorthand else serialize_parameters(value)


NUMERIC_VEHICLE_KEYS = [key for key in _get_field_names(Vehicle) if key not in NON_NUMERIC_FIELDS]
DrivetrainLayout = Annotated[Literal["rear", "front", "all"], CASE_INSENSITIVE]


class VehicleSettings(_create_numeric_base("VehicleParameters", NUMERIC_VEHICLE_KEYS)):  # type: ignore[misc]
    """A preset and its overrides. A numeric key takes one value, or a list with one per vehicle."""

    preset: _make_field_type(str, split_names) = ("sedan",)  # type: ignore[valid-type]
    """`sedan`, `suv`, `van`, `truck` or a YAML file with a `vehicle` section, or a list of them."""
    model: Annotated[Literal["wheels", "bicycle"], CASE_INSENSITIVE] | None = None
    """The dynamics of all vehicles: four wheels with tires, or a kinematic bicycle."""
    drive: _make_field_type(DrivetrainLayout, split_names) = None  # type: ignore[valid-type]
    """The driven wheels. Sets `front_drive_share` to 0 (`rear`), 1 (`front`) or 0.5 (`all`)."""
    tire: TireSettings = TireSettings()
    """The tire model: a name, or a section with parameters."""
    abs: SlipControlSettings | None = None
    """Anti-lock braking: true, false or a section. The default is the preset's setting."""
    traction_control: SlipControlSettings | None = None
    """Traction control: true, false or a section. The default is the preset's setting."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        value = str(value) if isinstance(value, Path) else value
        is_shorthand = isinstance(value, str | list | tuple)
        return {"preset": value} if is_shorthand else serialize_parameters(value)

    @model_validator(mode="after")
    def _validate_overrides(self) -> Self:
        if self.drive and self.front_drive_share:
            raise ValueError(
                "set drive or front_drive_share, not both; "
                f"got drive={self.drive!r}, front_drive_share={self.front_drive_share}"
            )
        is_fully_specified = all(getattr(self, key) is not None for key in NUMERIC_VEHICLE_KEYS)
        if self.preset != ("sedan",) and is_fully_specified:
            raise ValueError(
                "preset: has no effect, because the config sets every numeric vehicle parameter; "
                "remove its vehicle section"
            )
        return self

    def build_vehicle(self) -> Vehicle:
        """Return the configured vehicle. Each numeric field is a scalar or a `[vehicle]` array."""
        presets = {name: _load_preset(name) for name in set(self.preset)}
        base_vehicle = _stack_vehicles([presets[name] for name in self.preset])
        overrides = _get_explicit_values(self, NUMERIC_VEHICLE_KEYS)
        if self.drive:
            drive_shares = [FRONT_DRIVE_SHARES[layout] for layout in self.drive]
            overrides["front_drive_share"] = _to_leaf(drive_shares)
        for name in SLIP_CONTROL_FIELDS:
            if (settings := getattr(self, name)) is not None:
                values = _get_explicit_values(settings, _get_field_names(SlipControl))
                slip_control = (getattr(base_vehicle, name) or SlipControl()).replace(**values)
                overrides[name] = slip_control if any(settings.active) else None
        is_bicycle = base_vehicle.bicycle if self.model is None else self.model == "bicycle"
        return base_vehicle.replace(
            **overrides, tire=self.tire.build_tire(base_vehicle.tire), bicycle=is_bicycle
        )

    def to_resolved_dict(self) -> dict[str, Any]:
        """Return all settings as a JSON-compatible dict that refers to no preset or file."""
        return serialize_parameters(self.build_vehicle())


VehicleInput = Vehicle | str | Path | Mapping[str, Any] | None


def resolve_single_vehicle(vehicle: VehicleInput = None) -> Vehicle:
    """Return a validated `Vehicle` from an instance, a preset name, a file or `vehicle` keys."""
    if not isinstance(vehicle, Vehicle):
        vehicle = VehicleSettings.parse(vehicle or {}, "vehicle").build_vehicle()
    if array_shapes := [np.shape(leaf) for leaf in jax.tree.leaves(vehicle) if np.ndim(leaf)]:
        raise InputError(
            f"vehicle: must be one vehicle, with a scalar for each key, got shape {array_shapes[0]}"
        )
    check_vehicle(vehicle, 1)
    return vehicle


def _load_preset(name: str) -> Vehicle:
    """Return the built-in preset `name`, or the vehicle of the config file at that path."""
    if name.lower() in VEHICLES:
        return VEHICLES[name.lower()]
    path = expand_path(name)
    if path.suffix.lower() not in (".yaml", ".yml"):
        hint = suggest_name(name, VEHICLES, "the presets are {}")
        raise InputError(f"vehicle: {name!r} is neither a preset nor a .yaml file; {hint}")
    content = read_yaml(path)
    config = content if isinstance(content, Mapping) else {}
    sections = [value for key, value in config.items() if normalize_key(key) == "vehicle" and value]
    if len(sections) != 1:
        raise InputError(f"{path}: must have one section named vehicle")
    settings = VehicleSettings.parse(sections[0], f"{path}: vehicle")
    if any(preset.lower() not in VEHICLES for preset in settings.preset):
        raise InputError(f"{path}: vehicle.preset must be one of {', '.join(VEHICLES)}")
    return settings.build_vehicle()


def _stack_vehicles(vehicles: list[Vehicle]) -> Vehicle:
    if len(vehicles) == 1:
        return vehicles[0]
    for name in SLIP_CONTROL_FIELDS:
        if any(getattr(vehicle, name) for vehicle in vehicles):
            disabled_control = SlipControl(active=0.0)
            vehicles = [
                vehicle.replace(**{name: getattr(vehicle, name) or disabled_control})
                for vehicle in vehicles
            ]
    if len({jax.tree.structure(vehicle) for vehicle in vehicles}) > 1:
        raise InputError("vehicle.preset: all presets must have the same model and tire model")
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(vehicles)):
        raise InputError("vehicle.preset: in a list, each file must define exactly one vehicle")
    return jax.tree.map(lambda *values: _to_leaf(values, collapse_equal=True), *vehicles)


def _get_explicit_values(settings: Settings, keys: Iterable[str]) -> dict[str, Any]:
    return {key: _to_leaf(values) for key in keys if (values := getattr(settings, key)) is not None}


def _to_leaf(values: Any, collapse_equal: bool = False) -> Any:
    """Convert `values` to an array, or to a float if there is one (distinct) value."""
    is_scalar = len(set(values)) == 1 if collapse_equal else len(values) == 1
    return float(values[0]) if is_scalar else np.array(values, float)
