"""Differences between nested mappings, formatted for error messages."""

from collections.abc import Iterator, Mapping
from typing import Any


def format_differences(
    first_value: Any, second_value: Any, template: str = "was {}, now {}"
) -> str:
    """Describe the first three keys whose values differ. Return "" if all are equal."""
    changes = list(_iterate_differences(first_value, second_value, template))
    return "; ".join(changes[:3] + (["and more"] if len(changes) > 3 else []))


def _iterate_differences(
    first_value: Any, second_value: Any, template: str, path: str = ""
) -> Iterator[str]:
    if isinstance(first_value, Mapping) and isinstance(second_value, Mapping):
        for key in {**first_value, **second_value}:
            key_path = f"{path}.{key}".lstrip(".")
            yield from _iterate_differences(
                first_value.get(key), second_value.get(key), template, key_path
            )
    elif first_value != second_value:
        change = f"{path} {template.format(first_value, second_value)}"
        yield change if len(change) < 100 else f"{path} differ"
