"""Element construction, serialization and polyline simplification for the XML writers."""

from typing import Any

import numpy as np
from lxml import etree

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.xml import Element

DECIMAL_PLACES = 9


def build_element(tag: str, /, *children: Element | None, **attributes: Any) -> Element:
    """Build a `tag` element, omitting `children` and `attributes` that are None."""
    formatted_attributes = {
        name: _format_attribute(value) for name, value in attributes.items() if value is not None
    }
    try:
        element = etree.Element(tag, formatted_attributes)
    except ValueError:
        message = f"<{tag}> has invalid XML characters in {formatted_attributes!r:.200}"
        raise InputError(message) from None
    element.extend(child for child in children if child is not None)
    return element


def build_nested_elements(path: str, /, *children: Element | None, **attributes: Any) -> Element:
    """Nest the tags of `path` ("A/B/C"); the innermost gets `children` and `attributes`."""
    *parent_tags, leaf_tag = path.split("/")
    element = build_element(leaf_tag, *children, **attributes)
    for tag in reversed(parent_tags):
        element = build_element(tag, element)
    return element


def serialize_xml(root: Element) -> bytes:
    return etree.tostring(root, xml_declaration=True, encoding="UTF-8", pretty_print=True)


def select_breakpoints(coordinates: FloatArray, values: FloatArray, tolerance: float) -> list[int]:
    """Return row indices that linearly interpolate `values` to `tolerance` (Douglas-Peucker)."""
    values = values.reshape(len(coordinates), -1)
    breakpoints = {0, len(coordinates) - 1}
    stack = [(0, len(coordinates) - 1)]
    while stack:
        start_index, end_index = stack.pop()
        if end_index - start_index > 1:
            interval_length = coordinates[end_index] - coordinates[start_index]
            fraction = (
                coordinates[start_index:end_index, None] - coordinates[start_index]
            ) / interval_length
            linear_values = values[start_index] + fraction * (
                values[end_index] - values[start_index]
            )
            if (
                error := np.abs(values[start_index:end_index] - linear_values).max(axis=1)
            ).max() > tolerance:
                breakpoints.add(split_index := start_index + int(error.argmax()))
                stack += [(start_index, split_index), (split_index, end_index)]
    return sorted(breakpoints)


def _format_attribute(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return np.format_float_positional(round(float(value), DECIMAL_PLACES) + 0.0, trim="-")
    return str(value)
