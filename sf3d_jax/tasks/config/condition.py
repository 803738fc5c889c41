"""Settings of road conditions, and the parser of condition names such as `grade+3_mu0.35`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from sf3d_jax.core.config.base import (
    CASE_INSENSITIVE,
    Angle,
    Coordinate,
    Fraction,
    NameString,
    Settings,
    Station,
    split_names,
    suggest_name,
)
from sf3d_jax.errors import InputError
from sf3d_jax.sim.road.roughness import ROUGHNESS_CLASS_SCALES
from sf3d_jax.sim.road.weather import PAVEMENT_TYPES, compute_rain_film_depth
from sf3d_jax.tasks.config.height_grid import HeightGridConfig

REFERENCE_CONDITION = "reference"
STANDARD_CONDITIONS = (
    REFERENCE_CONDITION,
    *(f"mu{mu}" for mu in (0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.05)),
    *(f"grade{grade:+g}" for grade in (4, 3, 1.5, -1.5, -3, -4.5, -6, -8)),
    *(f"grade{grade:+g}_mu{mu}" for grade in (-4.5, 3) for mu in (0.35, 0.18)),
)
MAX_PATCHES = 256
_NUMBER_PATTERN = r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf)"
_TERM_PATTERNS = (
    re.compile(rf"(mu|water|film|rain) ?({_NUMBER_PATTERN})"),
    re.compile(rf"(grade) ?({_NUMBER_PATTERN})%?"),
    re.compile(r"(rough) ?([a-z])"),
)
_KEYWORD_SETTINGS = {name: ("surface", name) for name in PAVEMENT_TYPES}
_KEYWORD_SETTINGS["fixed"] = ("fixed_speed", "true")

WaterDepth = Annotated[float, Field(ge=0, le=50)]  # mm
SurfaceKind = Annotated[Literal["ac", "sma", "ogfc"], CASE_INSENSITIVE]
RoughnessClass = Annotated[Literal["a", "b", "c", "d", "e", "f", "g", "h"], CASE_INSENSITIVE]
RainRate = Annotated[float, Field(ge=0, le=1000)]  # mm/h
FrictionScale = Annotated[float, Field(ge=0, le=10)]
GradePercent = Annotated[float, Field(ge=-100, le=100)]  # percent
PatchSize = Annotated[float, Field(gt=0, le=10_000)]  # m


class PatchConfig(Settings):
    """A region of the road with a different friction, water depth, or both."""

    mu: FrictionScale | None = None
    """Friction multiplier inside the patch. A patch requires `mu`, `water` or both."""
    water: WaterDepth | None = None
    """Water depth inside the patch, in mm; 0 is dry."""

    @model_validator(mode="after")
    def _validate_effect(self) -> Self:
        if self.mu is None and self.water is None:
            raise ValueError("a patch requires mu or water (mm)")
        return self


class IntervalPatchConfig(PatchConfig):
    """A patch that covers an interval of arc length."""

    start: Station
    """Start of the patch in m: a station for a band, the distance from the spawn for a route."""
    end: Station
    """End of the patch in m, measured like `start`."""

    @model_validator(mode="after")
    def _validate_interval(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"end ({self.end:g}) must be greater than start ({self.start:g})")
        return self


class BandPatchConfig(IntervalPatchConfig):
    """One or both lanes of the lane closure between two stations, following any curve."""

    shape: Annotated[Literal["band"], CASE_INSENSITIVE]
    """Selects a band along the lanes. Valid only on the lane closure."""
    lane: Annotated[Literal["open", "closing", "both"], CASE_INSENSITIVE] = "both"
    """The lanes that the band covers."""


class RoutePatchConfig(IntervalPatchConfig):
    """A section of one vehicle's route on a map, between two distances from its spawn point."""

    shape: Annotated[Literal["route"], CASE_INSENSITIVE]
    """Selects a strip along a vehicle's route. Valid only on a map."""
    vehicle: int = Field(0, ge=0)
    """Index of the vehicle whose route the patch follows."""
    width: PatchSize = 3.5
    """Width of the strip, in m."""


class LanePatchConfig(PatchConfig):
    """Entire lanes of a map, selected by name."""

    shape: Annotated[Literal["lane"], CASE_INSENSITIVE]
    """Selects entire lanes. Valid only on a map."""
    lanes: Annotated[
        tuple[NameString, ...], BeforeValidator(split_names), Field(min_length=1, max_length=10_000)
    ]
    """Lane names as `sf3d inspect --json` lists them. `*` matches any characters."""


class CenteredPatchConfig(PatchConfig):
    """A patch centered at `x` and `y`, or on the lane closure at `station` and `offset`."""

    x: Coordinate | None = None
    """The x coordinate of the center, in m. Requires `y` and excludes `station`."""
    y: Coordinate | None = None
    """The y coordinate of the center, in m. Requires `x` and excludes `station`."""
    station: Station | None = None
    """Station of the center, in m along the centerline. Valid only on the lane closure."""
    offset: Station = 0.0
    """Lateral offset of the center, in m left of the centerline. Requires `station`."""

    @model_validator(mode="after")
    def _validate_position(self) -> Self:
        is_set = [value is not None for value in (self.x, self.y, self.station)]
        if is_set != [False, False, True] and (is_set != [True, True, False] or self.offset):
            raise ValueError(
                "requires either a station (with an optional offset), or x and y; "
                f"got station={self.station}, offset={self.offset}, x={self.x}, y={self.y}"
            )
        return self


class RectanglePatchConfig(CenteredPatchConfig):
    """A rectangular patch."""

    shape: Annotated[Literal["rectangle"], CASE_INSENSITIVE]
    """Selects a rectangle."""
    length: PatchSize
    """Extent along `angle`, in m."""
    width: PatchSize
    """Extent perpendicular to `angle`, in m."""
    angle: Angle = 0.0
    """Orientation in rad, relative to the road heading at `station`, or else to the x axis."""


class DiscPatchConfig(CenteredPatchConfig):
    """A circular patch."""

    shape: Annotated[Literal["disc"], CASE_INSENSITIVE]
    """Selects a disc."""
    radius: PatchSize
    """Radius, in m."""


def _get_shape_tag(patch: Any) -> str:
    fields = patch if isinstance(patch, Mapping) else getattr(patch, "__dict__", {})
    return next(
        (str(value).lower() for key, value in fields.items() if str(key).lower() == "shape"), ""
    )


AnyPatchConfig = Annotated[
    Annotated[BandPatchConfig, Tag("band")]
    | Annotated[RectanglePatchConfig, Tag("rectangle")]
    | Annotated[DiscPatchConfig, Tag("disc")]
    | Annotated[LanePatchConfig, Tag("lane")]
    | Annotated[RoutePatchConfig, Tag("route")],
    Discriminator(
        _get_shape_tag,
        custom_error_type="shape",
        custom_error_message="requires a shape of band, rectangle, disc, lane or route",
    ),
]


class ConditionConfig(Settings):
    """The differences between a road condition and the reference condition."""

    mu: FrictionScale = 1.0
    """Friction multiplier, in the closing lane of the treatment zone or over an entire map."""
    grade: GradePercent = 0.0
    """Grade in percent: along the treatment zone, or on a map along the first actor's heading."""
    water: WaterDepth = 0.0
    """Water depth in mm, over the same region as `mu`."""
    film: WaterDepth = 0.0
    """Depth of a water film over the entire road, in mm. Mutually exclusive with `rain`."""
    rain: RainRate = 0.0
    """Rain rate in mm/h. It produces a film of `0.05 * rain * drainage` mm, at most 3 mm."""
    drainage: Fraction = 1.0
    """Fraction of the rain that remains on the road."""
    surface: SurfaceKind = "ac"
    """Pavement type for wet friction: asphalt concrete, stone mastic asphalt or open-graded."""
    fixed_speed: bool = False
    """Whether wet friction is evaluated at 13.89 m/s instead of at each wheel's speed."""
    rough: RoughnessClass | None = None
    """ISO 8608 roughness class of the entire road. The default is a smooth road."""
    heights: HeightGridConfig | None = None
    """A height grid that is added to the road's elevation."""
    patches: tuple[AnyPatchConfig, ...] = Field((), max_length=MAX_PATCHES)
    """Regions with a different friction or water depth. A later patch overrides earlier ones."""

    @model_validator(mode="after")
    def _validate_film_source(self) -> Self:
        if self.film and self.rain:
            raise ValueError(f"set film or rain, not both; got film={self.film}, rain={self.rain}")
        return self

    @property
    def film_depth(self) -> float:
        """The depth of the water film from `film` or `rain`, in m."""
        return self.film / 1000 or compute_rain_film_depth(self.rain, self.drainage)

    @property
    def roughness(self) -> float | None:
        return ROUGHNESS_CLASS_SCALES[self.rough] if self.rough else None

    @property
    def is_wet(self) -> bool:
        """Whether the condition requires the wet-friction model."""
        has_puddles = any(patch.water is not None for patch in self.patches)
        return bool(self.film_depth or self.water or has_puddles or self.surface != "ac")


def parse_condition_name(name: str) -> dict[str, str] | None:
    """Return the settings encoded in a `name` such as `grade+3_mu0.35`, or None if invalid."""
    if name.lower() == REFERENCE_CONDITION:
        return {}
    tokens = name.lower().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").split("_")
    matches = [pattern.fullmatch(token) for token in tokens for pattern in _TERM_PATTERNS]
    terms = {match[1]: match[2] for match in matches if match}
    if terms.keys() & {"water", "film", "rain"}:
        terms |= dict(_KEYWORD_SETTINGS[token] for token in tokens if token in _KEYWORD_SETTINGS)
    return terms if len(terms) == len(tokens) else None


def resolve_condition(name: str, custom_configs: Mapping[str, ConditionConfig]) -> ConditionConfig:
    """Return `custom_configs[name]` if it exists, and otherwise the config that `name` encodes."""
    if name in custom_configs:
        return custom_configs[name]
    terms = parse_condition_name(name)
    if terms is None:
        hint = suggest_name(name, [*custom_configs, REFERENCE_CONDITION], fallback="")
        raise InputError(
            f"unknown condition {name!r}{hint and f' ({hint})'}. Use reference or a name such as "
            "mu0.18, grade-4.5, water5, rain40, roughC or grade+3_mu0.35, "
            "or declare it in custom_conditions"
        )
    return ConditionConfig.parse(terms, f"condition {name!r}")
