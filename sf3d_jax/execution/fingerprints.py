"""Fingerprints of the package as it is in memory, which can differ from its source files.

A monkeypatch, or an edit of a file after its import, changes a module's fingerprint.
"""

import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import pydantic

from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.plugins import PACKAGE_DIRECTORY
from sf3d_jax.execution.descriptions import PACKAGE, SCALAR_TYPES, UserCodeError, describe_value

# Their values reach a traced program only through its arguments and options.
HOST_PACKAGES = tuple(
    f"{PACKAGE}.{name}"
    for name in ("cli", "cluster", "execution", "workflows.report", "workflows.plotting")
)


def compute_fingerprints() -> dict[str, str]:
    """Return a digest of each imported module's constants, functions and classes.

    Raise `UserCodeError` if a module holds a user's code, which can read any global.
    """
    return {
        name: compute_text_digest(_describe_module(module))
        for name, module in sys.modules.copy().items()
        if name.startswith(f"{PACKAGE}.") and not name.startswith(HOST_PACKAGES)
    }


def _describe_module(module: ModuleType) -> Iterator[str]:
    for name, value in vars(module).copy().items():
        if name.startswith("__") or isinstance(value, ModuleType):
            continue
        yield f"{name}={_describe_member(value)}"
        if isinstance(value, type) and value.__module__ == module.__name__:
            for attribute, member in vars(value).copy().items():
                # Python and pydantic fill some dunder attributes lazily.
                if not attribute.startswith("__") or isinstance(member, FunctionType):
                    yield f"{attribute}={_describe_member(member)}"


def _describe_member(value: Any) -> str:
    if type(value) in SCALAR_TYPES:
        return repr(value)
    match value:
        case range() | slice() | bytes() | complex() | re.Pattern() | np.dtype():
            return repr(value)
        case set() | frozenset():
            return str(sorted(map(_describe_member, value)))
        case FunctionType():
            defaults = value.__defaults__, value.__kwdefaults__
            _check_library_module(value.__globals__.get("__name__"))
            code_digest = _digest_code(value.__code__)
            return code_digest + _describe_member(defaults) if any(defaults) else code_digest
        case type():
            _check_library_module(value.__module__)
            return f"{value.__module__}.{value.__qualname__}"
        case tuple() | list():
            return str([_describe_member(item) for item in value])
        case dict():
            return _describe_member(list(value.items()))
        case staticmethod() | classmethod():
            return _describe_member(value.__func__)
        case property():
            return _describe_member(value.fget)
        case cached_property():
            return _describe_member(value.func)
        case partial():
            return _describe_member([value.func, value.args, value.keywords])
    if hasattr(value, "__wrapped__"):  # by `jax.jit` or `functools.cache`, for example
        return _describe_member(value.__wrapped__)
    with suppress(UserCodeError):
        return str(describe_value(value))
    return _describe_member(type(value))


@cache
def _digest_code(code: CodeType) -> str:
    constants = (
        _digest_code(constant) if isinstance(constant, CodeType) else _describe_member(constant)
        for constant in code.co_consts
    )
    return compute_text_digest([code.co_code.hex(), *code.co_names, *constants])


def _check_library_module(name: str | None) -> None:
    """Raise `UserCodeError` unless module `name` is this package's, a library's or built in."""
    path = getattr(sys.modules.get(name or ""), "__file__", None)
    if name == "__main__" or (path and not path.startswith(_get_library_paths())):
        raise UserCodeError(name)


@cache
def _get_library_paths() -> tuple[str, ...]:
    library_paths = (Path(module.__path__[0]).parent for module in (jax, pydantic))
    standard_paths = map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib"))
    return str(PACKAGE_DIRECTORY), *map(str, library_paths), *standard_paths
