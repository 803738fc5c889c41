"""Conversion between a training state and the named arrays of its checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from sf3d_jax.core.stored_keys import flatten_with_stored_paths
from sf3d_jax.core.tree_util import to_host_array
from sf3d_jax.errors import InputError


@dataclass(frozen=True)
class CheckpointCodec:
    """Converts pytrees to and from host arrays, which are independent of the device layout."""

    format_key: Callable[[jax.tree_util.KeyPath], str]  # part of the stored format

    def flatten_state(self, state: Any) -> dict[str, Any]:
        """Return the leaves of `state` in order, under their checkpoint keys."""
        return {self.format_key(path): leaf for path, leaf in flatten_with_stored_paths(state)}

    def encode_state(self, state: Any) -> dict[str, Any]:
        return {key: to_host_array(leaf) for key, leaf in self.flatten_state(state).items()}

    def decode_state[State](self, arrays: Mapping[str, Any], template: State) -> State:
        """Invert `encode_state`. `template` gives the structure and the PRNG key dtypes."""
        leaves = []
        for key, template_leaf in self.flatten_state(template).items():
            leaf, dtype = arrays[key], jax.typeof(template_leaf).dtype
            is_prng_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
            leaves.append(jax.random.wrap_key_data(leaf, dtype=dtype) if is_prng_key else leaf)
        return jax.tree.unflatten(jax.tree.structure(template), leaves)


@contextmanager
def translate_checkpoint_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Replace `error_types` with an `InputError` that names the checkpoint at `path`."""
    try:
        yield
    except error_types as error:
        reason = str(error).strip().partition("\n")[0][:120]
        raise InputError(
            f"{path}: this checkpoint is corrupt or does not match the run ({reason}); "
            "delete it to resume from the previous checkpoint, or from the start"
        ) from None
