"""Parsing of log column headers into quantities and SI conversion factors."""

import math
import re
import reprlib
from typing import NamedTuple

from sf3d_jax.errors import InputError
from sf3d_jax.formats.source import KMH_TO_MPS, MPH_TO_MPS
from sf3d_jax.workflows.identify.segments import COMMAND_COLUMNS, SENSOR_SPECS, WHEEL_SPEED_COLUMNS

LABEL_COLUMNS = ("manoeuvre", "surface")
_ANGLE_FACTORS = {
    "rad": 1.0,
    "radians": 1.0,
    **dict.fromkeys(("deg", "degrees", "°"), math.pi / 180),
}
# Conversion factors by target unit, then by source unit. "share" is a dimensionless fraction.
_SI_FACTORS = {
    "s": {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0},
    "share": {"-": 1.0, "0-1": 1.0, "%": 0.01, "pct": 0.01, "percent": 0.01},
    "m": {"m": 1.0, "km": 1e3, "cm": 0.01, "mm": 1e-3, "ft": 0.3048},
    "m/s": {
        "m/s": 1.0,
        "mps": 1.0,
        "km/h": KMH_TO_MPS,
        "kmh": KMH_TO_MPS,
        "kph": KMH_TO_MPS,
        "mph": MPH_TO_MPS,
    },
    "rad": _ANGLE_FACTORS,
    "rad/s": {f"{unit}/s": factor for unit, factor in _ANGLE_FACTORS.items()}
    | {"rpm": math.pi / 30},
}
COLUMN_UNITS = {
    "time": "s",
    **dict.fromkeys(COMMAND_COLUMNS, "share"),
    **{name: unit for name, (unit, _) in SENSOR_SPECS.items()},
}
_COLUMN_ALIASES = {
    "t": "time",
    "timestamp": "time",
    "steer": "steering",
    "heading": "yaw",
    "vx": "speed",
    "vy": "lateral_speed",
    "maneuver": "manoeuvre",
}
_UNIT_HINTS = {
    "steering": "; divide an angle by its value at full lock",
    **dict.fromkeys(
        WHEEL_SPEED_COLUMNS, "; divide a linear wheel speed by the radius that the logger assumed"
    ),
}


class LogColumn(NamedTuple):
    name: str
    header: str  # as written in the file
    unit: str  # from the header; empty means SI

    def get_si_factor(self, source: str) -> float:
        factors_by_unit = _SI_FACTORS[COLUMN_UNITS[self.name]]
        if self.unit and self.unit not in factors_by_unit:
            raise InputError(
                f"{source}: column {reprlib.repr(self.header)}: the unit must be one of "
                f"{', '.join(factors_by_unit)}, not {reprlib.repr(self.unit)}"
                f"{_UNIT_HINTS.get(self.name, '')}"
            )
        return factors_by_unit.get(self.unit, 1.0)


def _normalize_header(text: str) -> str:
    return re.sub(r"[\s_./-]", "", text.lower())


def _build_header_table() -> dict[str, tuple[str, str]]:
    """Map normalized headers, with and without a unit suffix, to (name, unit)."""
    names = {name: name for name in (*COLUMN_UNITS, *LABEL_COLUMNS)} | _COLUMN_ALIASES
    suffixed_headers = {
        _normalize_header(spelling + unit): (name, unit)
        for spelling, name in names.items()
        for unit in _SI_FACTORS.get(COLUMN_UNITS.get(name, ""), ())
        if len(spelling) > 1 or len(unit) == 1
    }
    return suffixed_headers | {
        _normalize_header(spelling): (name, "") for spelling, name in names.items()
    }


_HEADERS = _build_header_table()


def parse_column_header(header: str) -> LogColumn | None:
    """Return the column that `header` names, or None if it is unknown.

    `Yaw Rate (deg/s)`, `yawRate [deg/s]` and `yaw_rate_deg_s` are equivalent.
    """
    label, bracket, unit = header.replace("[", "(").partition("(")
    if (match := _HEADERS.get(_normalize_header(label))) is None:
        return None
    return LogColumn(match[0], header.strip(), normalize_unit(unit) if bracket else match[1])


def normalize_unit(text: str) -> str:
    return "".join(text.lower().split()).strip("()[]")


def is_unit(text: str) -> bool:
    return any(normalize_unit(text) in factors_by_unit for factors_by_unit in _SI_FACTORS.values())
