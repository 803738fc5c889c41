"""Import of user code named as `package.module:function`, and reporting of its errors."""

import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sf3d_jax
from sf3d_jax.errors import InputError

PACKAGE_DIRECTORY = Path(sf3d_jax.__file__).parent


def is_import_path(name: str) -> bool:
    module, _, attribute = name.partition(":")
    return bool(module and attribute) and not module.endswith(".py")


def import_object(name: str) -> Any:
    """Import `name`, searching the working directory and then the installed packages."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    return getattr(importlib.import_module(module), attribute)


@contextmanager
def wrap_user_errors(name: str, kind: str = "controller") -> Iterator[None]:
    """Convert an exception from user code to a one-line `InputError` with its source location."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{kind} {name!r}: {error}") from None
    except Exception as error:
        library_paths = map(sysconfig.get_path, ("stdlib", "purelib"))
        library_prefixes = ("<", str(PACKAGE_DIRECTORY), *library_paths)
        user_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(library_prefixes)
        ]
        location = (
            f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
        )
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{kind} {name!r}: {type(error).__name__}: {reason}{location}") from error
