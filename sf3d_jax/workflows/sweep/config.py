"""The configuration of a parameter sweep: a scenario family and a controller."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sf3d_jax.core.config.base import (
    CASE_INSENSITIVE,
    NameString,
    Settings,
    split_names,
    to_string_list,
)
from sf3d_jax.core.config.yaml import ConfigInput, load_explicit_settings
from sf3d_jax.tasks.config.vehicle import VehicleSettings

ExtensionName = Annotated[Literal["adversary", "escape"], CASE_INSENSITIVE]


class SweepConfig(Settings):
    """The scenario template, parameter distributions and controller of a sweep."""

    template: Annotated[str, Field(min_length=1, max_length=4096)]
    """Name or path of the scenario template."""
    parameters: dict[str, Any] = Field({}, max_length=1000)
    """Distributions by parameter name, which override the template's defaults."""
    constraints: Annotated[
        tuple[str, ...], Field(max_length=1000), BeforeValidator(to_string_list)
    ] = ()
    """Expressions that the parameter values must satisfy."""
    add: Annotated[tuple[ExtensionName, ...], BeforeValidator(split_names)] = ()
    """Extensions to add to the template."""
    controller: NameString = "idm"
    """Name of the ego vehicle's controller."""
    vehicle: VehicleSettings = VehicleSettings()
    """Settings of the ego vehicle."""
    duration: float | None = Field(None, gt=0, le=1000)
    """Episode duration in s. Defaults to the template's duration."""


def load_sweep_config(source: ConfigInput | SweepConfig, /, **overrides: Any) -> SweepConfig:
    """Load `source`: a template name, YAML file, mapping or `SweepConfig`.

    An entry of `overrides["parameters"]` replaces that parameter's entire distribution.
    """
    if isinstance(source, SweepConfig):
        source = source.model_dump(exclude_unset=True)
    elif not (isinstance(source, Mapping) or str(source).lower().endswith((".yaml", ".yml"))):
        source = {"template": str(source)}
    distributions = overrides.pop("parameters", None) or {}
    explicit_settings = load_explicit_settings(SweepConfig, source, overrides)
    return SweepConfig.parse(
        explicit_settings
        | {"parameters": {**explicit_settings.get("parameters", {}), **distributions}}
    )
