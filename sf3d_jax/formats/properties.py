"""Settings that OpenSCENARIO cannot express, stored as `sf3d:KEY` properties with JSON values."""

import json
import reprlib
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator
from scipy.interpolate import CubicHermiteSpline

from sf3d_jax.core.config.base import MAX_SEED, Coordinate, Fraction, Settings
from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.validation import MAX_EXTENT
from sf3d_jax.formats.xml import Element, build_element_error
from sf3d_jax.formats.xml_writer import build_element
from sf3d_jax.sim.road.path import compute_arc_lengths
from sf3d_jax.sim.scene.actor_kinds import ACTOR_KINDS

PROPERTY_PREFIX = "sf3d:"
PROPERTIES_VERSION = 1
ROUTE_SPACING = 0.1  # m

Seconds = Annotated[float, Field(ge=0, le=1e6)]
Slope = Annotated[float, Field(ge=-1, le=1)]


class ExtensionProperties(Settings):
    """Settings that are serialized as the <Properties> child of an OpenSCENARIO element."""

    @classmethod
    def from_element(cls, owner: Element) -> Self:
        """Parse the <Properties> of `owner`, skipping names without `PROPERTY_PREFIX`."""
        values = {}
        for element in owner.iterfind("Properties/Property"):
            if (name := element.get("name", "")).startswith(PROPERTY_PREFIX):
                key = name.removeprefix(PROPERTY_PREFIX)
                try:
                    values[key] = json.loads(element.get("value", ""))
                except ValueError, RecursionError:
                    reason = f"requires JSON as the value of {name[:40]}"
                    reason += f", got {element.get('value', '')[:40]!r}"
                    raise build_element_error(element, reason) from None
        if (version := values.get("version", PROPERTIES_VERSION)) != PROPERTIES_VERSION:
            version_text = reprlib.repr(version)
            reason = f"has {PROPERTY_PREFIX}version {version_text}, expected {PROPERTIES_VERSION}"
            raise build_element_error(owner, f"{reason}; upgrade sf3d-jax")
        try:
            return cls.parse(values)
        except InputError as error:
            reason = f"has an invalid {PROPERTY_PREFIX} property: {error}"
            raise build_element_error(owner, reason) from None

    def to_element(self) -> Element:
        """Build a <Properties> element from the fields that differ from their defaults."""
        elements = (
            build_element("Property", name=PROPERTY_PREFIX + key, value=json.dumps(value))
            for key, value in self.model_dump(mode="json", exclude_defaults=True).items()
        )
        return build_element("Properties", *elements)


class PerceptionProperty(Settings):
    """The fields of a `Perception`."""

    range: float | None = Field(None, ge=0)
    """Sensor range in m, measured between actor centers and to a signal's stop line."""
    noise: float | None = Field(None, ge=0)
    """Standard deviation of the position noise in m and of the velocity noise in m/s."""
    dropout: Fraction | None = None
    """Probability that an actor is undetected during a 0.1 s interval."""
    occlusion: bool = False
    """Whether actors block the line of sight."""


class SignalProperty(Settings):
    """A `Signal` on the ego's route."""

    ahead: float
    """Distance in m along the route from the ego's initial center to the stop line."""
    green: Seconds
    """Duration of the green phase in s."""
    amber: Seconds
    """Duration of the amber phase in s."""
    red: Annotated[Seconds, Field(gt=0)]
    """Duration of the red phase in s."""
    phase: float = 0.0
    """Time in s since the start of the green phase, at the start of the scenario."""
    dark: bool = False
    """Whether the signal is switched off."""


class SceneProperties(ExtensionProperties):
    """The properties of the <FileHeader> element."""

    version: int | None = None
    """Format version of the properties."""
    origin: dict[str, Any] | None = None
    """Provenance metadata: the template, parameters and controller of the exported scenario."""
    seed: int | None = Field(None, ge=0, le=MAX_SEED)
    """Random seed of the perception noise and dropout."""
    water: float = Field(0.0, ge=0, le=20)
    """Water film depth in mm."""
    grade: tuple[Slope, Slope] = (0.0, 0.0)
    """Slopes (dz/dx, dz/dy) of a plane that is included in the map's elevation.

    Controllers observe the remaining elevation but not this plane, as with a condition's grade.
    """
    perception: PerceptionProperty | None = None
    """Perception model; None selects perfect perception."""
    signals: tuple[SignalProperty, ...] = Field((), max_length=64)
    """Traffic signals on the ego's route."""


class ActorProperties(ExtensionProperties):
    """The properties of a <Vehicle>, <Pedestrian> or <MiscObject> element."""

    kind: Literal[ACTOR_KINDS] | None = None  # type: ignore[valid-type]
    """Actor kind, such as "van" or "cone"."""
    cruise: float | None = Field(None, gt=0, le=1000)
    """Target speed of the actor's controller in m/s."""
    headway: float | None = Field(None, gt=0, le=100)
    """Target time headway of the actor's controller in s."""
    vehicle: dict[str, Any] | None = None
    """Vehicle parameters, with the keys of the config section `vehicle`."""
    route: tuple[tuple[Coordinate, Coordinate, float], ...] | None = Field(None, min_length=2)
    """Poses (x in m, y in m, heading in rad) of the body center's path, independent of lanes."""

    @field_validator("route")
    @classmethod
    def _check_route_length(cls, route: Any) -> Any:
        if route is not None:
            arc_lengths = compute_arc_lengths(np.array(route)[:, :2])
            if (spacing := np.diff(arc_lengths).min()) < 0.01:
                raise ValueError(f"requires points at least 1 cm apart, got {spacing:g} m")
            if not 2 <= (length := arc_lengths[-1]) <= MAX_EXTENT:
                raise ValueError(f"requires a length of 2 to {MAX_EXTENT:,.0f} m, got {length:g} m")
        return route

    def interpolate_route(self) -> FloatArray:
        """Return points `[point, 2]` (m), `ROUTE_SPACING` apart, on the cubic spline of `route`."""
        poses = np.array(self.route)
        knots = compute_arc_lengths(poses[:, :2])
        tangents = np.c_[np.cos(poses[:, 2]), np.sin(poses[:, 2])]
        spline = CubicHermiteSpline(knots, poses[:, :2], tangents)
        parameters = np.linspace(0, knots[-1], int(knots[-1] / ROUTE_SPACING) + 2)
        arc_lengths = compute_arc_lengths(spline(parameters))
        stations = np.arange(0, arc_lengths[-1], ROUTE_SPACING)
        return spline(np.interp(stations, arc_lengths, parameters))
