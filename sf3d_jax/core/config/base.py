"""The settings base class, and shared field types and validators."""

import dataclasses
import difflib
import math
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from sf3d_jax.core.config.synonyms import KEY_SYNONYMS
from sf3d_jax.errors import InputError

Fraction = Annotated[float, Field(ge=0, le=1)]
NameString = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\p{Cc}]*$")]
Station = Annotated[float, Field(ge=-20_000, le=20_000)]
Coordinate = Annotated[float, Field(ge=-1e8, le=1e8)]  # m, in map coordinates
MAX_VEHICLES = 256
MAX_DURATION = 7200  # s, per run
MAX_SEED = 2**31 - 1
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
PathString = Annotated[  # a file, a directory, or a name that resolves to one
    str,
    Field(min_length=1, max_length=4096),
    BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value),
]
CASE_INSENSITIVE = BeforeValidator(
    lambda value: value.strip().lower() if isinstance(value, str) else value
)


class Settings(BaseModel):
    """Immutable, validated settings. Keys are case-insensitive, and None selects the default."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if dataclasses.is_dataclass(data):
            data = vars(data)
        if not isinstance(data, Mapping):
            return data
        fields: dict[str, Any] = {}
        for raw_key, value in data.items():
            key = normalize_key(raw_key)
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(f"unknown key {reprlib.repr(raw_key)}; {cls._suggest_key(key)}")
            if key in fields:
                raise ValueError(f"duplicate key {key!r}")
            fields[key] = value.tolist() if hasattr(value, "tolist") else value
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def _suggest_key(cls, key: str) -> str:
        for name, field in cls.model_fields.items():
            nested_key = key.removeprefix(f"{name}.")
            if nested_key in getattr(field.annotation, "model_fields", ()):
                return f"expected the nested form {name}: {{{nested_key}: ...}}"
            if key in KEY_SYNONYMS.get(name, ()):
                return f"did you mean {name!r}?"
        return suggest_name(key, cls.model_fields)

    @classmethod
    def parse(cls, data: Any, source: str = "") -> Self:
        """Validate `data`, or raise an `InputError` whose message starts with `source`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            detail = error.errors(include_url=False)[0]
        if detail["type"] == "value_error":
            problem = detail["msg"].removeprefix("Value error, ")
        elif detail["type"] == "missing":
            problem = "a value is required"
        else:
            requirement = "must be a mapping" if detail["type"] == "model_type" else detail["msg"]
            problem = f"{requirement.removeprefix('Input ')}, not {reprlib.repr(detail['input'])}"
        location = ".".join(str(part) for part in detail["loc"])
        raise InputError(": ".join(part for part in (source, location, problem) if part))


def normalize_key(name: object) -> str:
    """Return `name` in lowercase, with hyphens and spaces replaced by underscores."""
    return str(name).strip().lower().replace("-", "_").replace(" ", "_")


def suggest_name(name: str, candidates: Iterable[str], fallback: str = "known: {}") -> str:
    """Suggest the candidate closest to `name`, or format `fallback` with all `candidates`."""
    candidates = list(candidates)
    matches = difflib.get_close_matches(name[:100], candidates, n=1)
    return f"did you mean {matches[0]!r}?" if matches else fallback.format(", ".join(candidates))


def expand_path(value: str | Path) -> Path:
    """Expand `~` in `value`. Unlike `Path.expanduser`, leave an unknown `~name` unchanged."""
    return Path(os.path.expanduser(value))


def split_names(value: object) -> object:
    """Split a string `value` at commas and semicolons. Return other types unchanged."""
    if isinstance(value, str):
        return [item.strip() for item in re.split("[,;]", value) if item.strip()]
    return value


def to_string_list(value: object) -> object:
    """Wrap a string or path `value`, which may contain commas, in a list."""
    return [value] if isinstance(value, str | Path) else value


def to_number_list(value: object) -> object:
    """Wrap a scalar `value` in a list. Reject a string such as `1,5`, which is ambiguous."""
    if isinstance(value, str) and "," in value:
        raise ValueError(
            f"{reprlib.repr(value)} is ambiguous (list or decimal comma); "
            "expected a list such as [1, 5] or a number such as 1.5 or 1500"
        )
    return [value] if isinstance(value, str | int | float) else value


def _validate_radians(angle: float) -> float:
    if abs(angle) > 2 * math.pi:
        raise ValueError(f"expected an angle in radians from -6.28 to 6.28, got {angle:g}")
    return angle


Angle = Annotated[float, AfterValidator(_validate_radians)]


def _to_pair(value: object) -> object:
    values = to_number_list(value)
    return values * 2 if isinstance(values, list) and len(values) == 1 else values


def _validate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"expected [low, high] with low <= high, got {list(bounds)}")
    return bounds


# Accept [low, high], or one number for both bounds.
RANGE_VALIDATORS = (BeforeValidator(_to_pair), AfterValidator(_validate_range))
