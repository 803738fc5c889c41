"""Uses of private JAX names, except those in `cluster`. Each is imported only when it is called."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from jax.extend import core


@cache
def register_checkify_rule(call_primitive: core.Primitive) -> None:
    """Make `checkify` check the body of `call_primitive`."""
    from jax._src import checkify

    def check_errors(*arguments: Any, call_jaxpr: core.Jaxpr, **_: Any) -> Any:
        return checkify.eval_jaxpr_error_check(*arguments, call_jaxpr=call_jaxpr)

    checkify.error_checks[call_primitive] = check_errors


def patch_compilation_cache(write_file: Callable[[Path, bytes], object]) -> None:
    """Make JAX's persistent compilation cache write its entries with the atomic `write_file`.

    JAX writes an entry in place and never overwrites it, so concurrent writers or a killed process
    would corrupt it permanently.
    """
    from jax._src import compilation_cache, lru_cache

    class AtomicCache(lru_cache.LRUCache):
        def put(self, key: str, value: bytes) -> None:
            if self.eviction_enabled or not self._is_local:  # under a lock, or in an object store
                return super().put(key, value)
            write_file(Path(self.path) / f"{key}-cache", value)

    compilation_cache.LRUCache = AtomicCache  # type: ignore[misc]
