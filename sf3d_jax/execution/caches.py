"""The jit cache: programs of the package's own code are traced once, and reused by later runs."""

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from sf3d_jax.execution.descriptions import UserCodeError, describe_value, restore_value
from sf3d_jax.execution.disk_cache import DISK_CACHE, FORWARD_COMPATIBILITY_OPTION

MAX_PROGRAM_COUNT = 64  # in memory; the largest take some tens of MB

_programs = OrderedDict[Any, Any]()  # least recently used first
_programs_lock = threading.Lock()
_export_lock = threading.RLock()


class CachedJit:
    """`jax.jit(function, **jit_options)`, shared between runs if it holds only package code.

    JAX does not detect a change of a global that a user's class reads. If `function` or an
    argument's structure contains user code, the trace lives only as long as this object. Other
    programs are shared within the process and, if `persistent`, exported to the disk cache.
    Bind static values with `functools.partial`, since a closure counts as user code.
    """

    def __init__(
        self, function: Callable[..., Any], persistent: bool = True, **jit_options: Any
    ) -> None:
        self._function = function
        self._persistent = persistent
        self._jit_options = jit_options
        # JAX caches traces by function object, whichever `jit` made them, so `partial` makes one.
        self._private_jit = jax.jit(partial(function), **jit_options)
        self._keys: dict[PyTreeDef, str | None] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.get_jit(*arguments)(*arguments)

    def lower(self, *arguments: Any) -> Any:
        return self.get_jit(*arguments).lower(*arguments)

    def get_key(self, structure: PyTreeDef) -> str | None:
        """Return the text that identifies the program for `structure`, or None for user code."""
        if structure not in self._keys:
            try:
                key_parts = self._function, self._jit_options, self._persistent, structure
                self._keys[structure] = json.dumps(describe_value(key_parts))
            except UserCodeError:
                self._keys[structure] = None
        return self._keys[structure]

    def get_jit(self, *arguments: Any) -> Any:
        """Return the jitted function for arguments of this structure and these shapes."""
        leaves, structure = jax.tree.flatten(arguments)
        key = self.get_key(structure)
        # An exported program has no derivative or batching rule.
        if key is None or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._private_jit
        # The shapes are in the key so that MAX_PROGRAM_COUNT bounds the number of executables.
        full_key = key, tuple(map(np.shape, leaves)), os.environ.get("XLA_FLAGS")
        with _programs_lock:
            program = _programs.pop(full_key, None)
            if program is None:
                program = self._create_jit(key)
            _programs[full_key] = program
            if len(_programs) > MAX_PROGRAM_COUNT:
                _programs.popitem(last=False)
        return program

    def _create_jit(self, key: str) -> Any:
        if not self._persistent:
            return jax.jit(partial(self._function), **self._jit_options)
        return jax.jit(partial(_call_exported, self._function, key), **self._jit_options)


def to_abstract_array(leaf: Any) -> jax.ShapeDtypeStruct:
    """Return the type of `leaf` without its sharding."""
    array_type = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(array_type.shape, array_type.dtype, weak_type=array_type.weak_type)


def describe_types(leaves: Sequence[Any]) -> list[Any]:
    """Return the shape, dtype and weak-type flag of each leaf as JSON data."""
    return [
        [array_type.shape, str(array_type.dtype), array_type.weak_type]
        for array_type in map(jax.typeof, leaves)
    ]


def _call_exported(function: Callable[..., Any], key: str, *arguments: Any) -> Any:
    """Call the exported program of `function` from the disk cache, under `jax.jit`.

    The process that exports a program also calls it this way, so all share one executable.
    """
    leaves, structure = jax.tree.flatten(arguments)
    entry = DISK_CACHE.get_or_create(
        ["program", key, describe_types(leaves)],
        partial(_export_program, function, structure, leaves),
    )
    header, _, program = (entry or b"").partition(b"\n")
    try:
        result_structure = restore_value(json.loads(header))
    except ValueError:  # the cache is disabled, or cannot represent the result's static fields
        return function(*arguments)
    return result_structure.unflatten(jax.export.deserialize(bytearray(program)).call(*leaves))


def _export_program(
    function: Callable[..., Any], structure: PyTreeDef, leaves: Sequence[Any]
) -> bytes:
    """Serialize the result's structure and the program. Empty if the structure has no JSON form."""
    result_structures = []

    def call_flat(*leaves: Any) -> list[Any]:
        results, result_structure = jax.tree.flatten(function(*structure.unflatten(leaves)))
        result_structures.append(result_structure)
        return results

    # By default an export avoids recent operations, and so would round differently from `jit`.
    with _export_lock:
        previous_value = jax.config.values[FORWARD_COMPATIBILITY_OPTION]
        jax.config.update(FORWARD_COMPATIBILITY_OPTION, True)
        try:
            exported_program = jax.export.export(jax.jit(call_flat))(
                *map(to_abstract_array, leaves)
            )
        finally:
            jax.config.update(FORWARD_COMPATIBILITY_OPTION, previous_value)
    try:
        description = describe_value(result_structures[0])
    except UserCodeError:
        return b""
    return json.dumps(description).encode() + b"\n" + exported_program.serialize()
