"""Parsers for OpenDRIVE string, integer, enum, boolean and speed attributes."""

from collections.abc import Mapping

from sf3d_jax.formats.source import KMH_TO_MPS, MPH_TO_MPS
from sf3d_jax.formats.xml import Element, build_element_error, parse_number


def get_required_attribute(element: Element, attribute: str) -> str:
    if not (value := element.get(attribute, "").strip()):
        raise build_element_error(element, f"requires `{attribute}`")
    return str(value)


def parse_integer(element: Element, attribute: str) -> int:
    if not (value := parse_number(element, attribute)).is_integer():
        raise build_element_error(element, f"requires an integer as `{attribute}`, got {value:g}")
    return int(value)


def parse_nonnegative(element: Element, attribute: str, default: float | None = None) -> float:
    if (value := parse_number(element, attribute, default)) < 0:
        raise build_element_error(
            element, f"requires `{attribute}` to be non-negative, got {value:g}"
        )
    return value


def parse_enum[T](element: Element, attribute: str, choices: Mapping[str, T], default: T) -> T:
    """Return the value in `choices` for `attribute`, ignoring case, or `default` if unset."""
    if not (text := element.get(attribute, "").strip()):
        return default
    for key, value in choices.items():
        if key.lower() == text.lower():
            return value
    raise build_element_error(
        element, f"requires one of {', '.join(choices)} as `{attribute}`, got {text[:40]!r}"
    )


def parse_boolean(element: Element, attribute: str) -> bool:
    choices = {"true": True, "false": False, "1": True, "0": False}
    return parse_enum(element, attribute, choices, False)


def parse_speed_limit(speed: Element | None) -> float:
    """Return the limit of the `speed` element in m/s, or NaN if there is no limit."""
    if speed is None or speed.get("max") in ("no limit", "undefined"):
        return float("nan")
    unit_factor = parse_enum(
        speed, "unit", {"m/s": 1.0, "km/h": KMH_TO_MPS, "mph": MPH_TO_MPS}, 1.0
    )
    # Exporters write 0 or -1 for an unknown limit.
    return (
        speed_limit * unit_factor
        if (speed_limit := parse_number(speed, "max")) > 0
        else float("nan")
    )
