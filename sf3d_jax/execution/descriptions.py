"""JSON descriptions of a program's static parts: cache keys, and pytree structures on disk."""

import sys
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial, reduce
from types import FunctionType, MethodType, NoneType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import PyTreeDef, default_registry
from pydantic import BaseModel

from sf3d_jax.core.hashing import compute_tree_digest

PACKAGE = "sf3d_jax"
SCALAR_TYPES = (NoneType, bool, int, float, str)
CONTAINER_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (NoneType, tuple, list, dict)}


class UserCodeError(Exception):
    """A value contains code from outside the package, which no description identifies."""


def describe_value(value: Any) -> Any:
    """Return JSON data that identifies `value`, given the package's source.

    Raise `UserCodeError` unless `value` consists of plain data and the package's own module-level
    classes and functions.
    """
    if type(value) in SCALAR_TYPES:
        return value
    if type(value) in (tuple, list):
        return [type(value).__name__, *map(describe_value, value)]
    match value:
        case PyTreeDef():
            return ["tree", *map(describe_value, (value.node_data(), *value.children()))]
        case type() | FunctionType():
            return ["name", *_get_import_path(value)]
        case dict() if type(value) is dict:
            return ["dict", *map(describe_value, value.items())]
        case partial():
            return ["partial", *map(describe_value, (value.func, value.args, value.keywords))]
        case MethodType():
            return ["method", describe_value(value.__func__), describe_value(value.__self__)]
        case np.ndarray() | np.generic() | jax.Array():
            return ["array", type(value).__name__, compute_tree_digest(value)]
        case Mesh():
            return ["mesh", str(value.shape), value.device_ids.tolist()]
        case NamedSharding():
            return ["sharding", describe_value(value.mesh), str(value.spec)]
        case Enum():
            return ["enum", describe_value(type(value)), value.name]
        case BaseModel():
            return ["model", describe_value(type(value)), describe_value(dict(value))]
        case _ if is_dataclass(value):
            field_values = (getattr(value, field.name) for field in fields(value))
            return ["dataclass", *map(describe_value, (type(value), *field_values))]
    raise UserCodeError(type(value).__qualname__)


def restore_value(description: Any) -> Any:
    """Invert `describe_value` for pytree structures, and raise `ValueError` for other values.

    Names resolve only to classes in modules of the package that are already imported.
    """
    match description:
        case ["tuple" | "list" | "dict" as value_type, *items]:
            return CONTAINER_TYPES[value_type](map(restore_value, items))
        case ["tree", node_data, *children]:
            return PyTreeDef.from_node_data_and_children(
                default_registry, restore_value(node_data), map(restore_value, children)
            )
        case ["name", "builtins", name]:
            return CONTAINER_TYPES[name]
        case ["name", module, name] if module.startswith(f"{PACKAGE}.") and module in sys.modules:
            return reduce(getattr, name.split("."), sys.modules[module])
        case ["enum", value_type, name]:
            return restore_value(value_type)[name]
        case ["model", value_type, members]:
            return restore_value(value_type).model_construct(**restore_value(members))
        case list():
            raise ValueError(f"cannot restore a value of kind {description[0]!r}")
    return description


def _get_import_path(value: Any) -> tuple[str, str]:
    module, name = value.__module__, value.__qualname__
    is_package_code = module.startswith(f"{PACKAGE}.") and "<" not in name  # not a closure
    if isinstance(value, FunctionType):  # `functools.wraps` copies the two names
        is_package_code &= value.__code__.co_qualname == name
    if not (is_package_code or value in CONTAINER_TYPES.values()):
        raise UserCodeError(f"{module}.{name}")
    return module, name
