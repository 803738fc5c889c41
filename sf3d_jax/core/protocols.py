"""Run-time detection of optional protocol members."""

from collections.abc import Callable
from typing import TypeIs, cast, get_protocol_members


def implements_protocol[T](value: object, protocol: Callable[..., T]) -> TypeIs[T]:
    """Return whether `value` has every member of the class `protocol`, and none of them is None.

    Unlike `isinstance`, this finds the members that a wrapper delegates through `__getattr__`.
    `protocol` is annotated as a callable because mypy rejects a protocol class as a `type[T]`.
    """
    members = get_protocol_members(cast(type, protocol))
    return all(getattr(value, member, None) is not None for member in members)
