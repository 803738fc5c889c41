"""Reading and writing of policy files, and lookup of the built-in policies.

A policy file is a NumPy `.npz` archive of float32 actor weights and JSON metadata, without pickle.
"""

import json
import os
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from pydantic import BeforeValidator, Field

from sf3d_jax.control.features import FeatureConfig
from sf3d_jax.control.network import NeuralNetwork, SetEncoder
from sf3d_jax.control.policy import ACTOR_OUTPUT_COUNT, Policy
from sf3d_jax.core.config.base import Settings, expand_path, suggest_name, to_number_list
from sf3d_jax.core.plugins import PACKAGE_DIRECTORY
from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.errors import InputError

POLICY_FORMAT, POLICY_FORMAT_VERSION = "sf3d-policy", 1
POLICY_FILENAME = "policy.npz"  # in a training directory
BUILTIN_POLICY_DIRECTORY = PACKAGE_DIRECTORY / "control" / "policies"
MAX_UNCOMPRESSED_BYTES = 1 << 30
METADATA_KEY = "description"

LayerWidths = tuple[Annotated[int, Field(ge=1, le=4096)], ...]
NetworkWidths = Annotated[LayerWidths, Field(min_length=2, max_length=8)]
EncoderLayerWidths = Annotated[
    LayerWidths, Field(min_length=1, max_length=8), BeforeValidator(to_number_list)
]
MemorySize = Annotated[int, Field(ge=0, le=1024)]


class SetEncoderConfig(Settings):
    """Layer widths of the set encoder of a goal policy."""

    ego: EncoderLayerWidths = (32,)
    """Widths of the layers for the inputs that belong to no set."""
    members: EncoderLayerWidths = (32, 32)
    """Widths of the layers applied to each road point or neighbor."""

    def build_encoder(self, inputs: FeatureConfig) -> SetEncoder | None:
        return SetEncoder(inputs.set_shapes, self.ego, self.members) if inputs.set_shapes else None


class PolicyMetadata(Settings):
    """The JSON metadata of a policy file."""

    format: Literal["sf3d-policy"]
    """File format identifier."""
    format_version: int
    """File format version."""
    inputs: FeatureConfig
    """Input features and decision period."""
    input_names: list[str]
    """Names of the network inputs, in order."""
    widths: NetworkWidths
    """Widths of the hidden layers."""
    memory: MemorySize
    """Number of GRU units; 0 for a feedforward network."""
    encoder: SetEncoderConfig | None = None
    """Set encoder widths; omitted if the network has no encoder."""
    pedal_only: bool = False
    """Whether only the pedal action is used; omitted if false."""
    made_by: dict[str, Any] = Field({})
    """Provenance: command, decision count, recipe and development scores."""


def list_builtin_policies() -> list[str]:
    return sorted(file.stem for file in BUILTIN_POLICY_DIRECTORY.glob("*.npz"))


def find_policy_file(name: str | Path) -> Path | None:
    """Resolve a built-in policy name, training directory or file path to a file, or `None`."""
    path = expand_path(name)
    policy_path = path / POLICY_FILENAME if os.path.isdir(path) else path
    if isinstance(name, Path) or name.lower() not in list_builtin_policies():
        return policy_path if os.path.exists(path) else None
    if os.path.exists(path / POLICY_FILENAME):
        raise InputError(
            f"{name!r} is both a built-in policy and a local directory; "
            f"pass ./{name} for the directory, or rename it"
        )
    return BUILTIN_POLICY_DIRECTORY / f"{name.lower()}.npz"


def suggest_policy(name: str, extra_names: Iterable[str] = ()) -> str:
    """Return a hint for the unknown `name`: its preset's built-in policies, or a close match."""
    prefix = name.lower().partition("-")[0] + "-"
    if matches := [
        builtin_name for builtin_name in list_builtin_policies() if builtin_name.startswith(prefix)
    ]:
        return f"built-in: {', '.join(matches)}"
    return suggest_name(name, [*extra_names, *list_builtin_policies()], "see `sf3d policies`")


def load_policy(name: str | Path) -> Policy:
    """Load a trained policy.

    Args:
        name: A built-in policy name such as `l1-s0`, a training directory or a policy file.

    Returns:
        The policy, which is a `Controller`.

    Raises:
        InputError: `name` is unknown or ambiguous, or the file is corrupt or incompatible.
    """
    return read_policy_file(name)[0]


def read_policy_file(name: str | Path) -> tuple[Policy, PolicyMetadata]:
    """Load and validate the policy `name` (see `load_policy`), and return it with its metadata."""
    path = find_policy_file(name)
    if path is None:
        hint = suggest_policy(str(name))
        raise InputError(f"no policy is named {str(name)!r}, and there is no such path; {hint}")
    raw_metadata, weights = _read_archive(path)
    metadata = PolicyMetadata.parse(raw_metadata, str(path))
    if metadata.input_names != metadata.inputs.names:
        mismatches = sorted({*metadata.input_names} ^ {*metadata.inputs.names})
        raise InputError(
            f"{path}: the stored input names do not match the inputs that this version computes; "
            f"they differ in {', '.join(mismatches[:3]) or 'their order'}"
        )
    encoder = metadata.encoder.build_encoder(metadata.inputs) if metadata.encoder else None
    network = NeuralNetwork(ACTOR_OUTPUT_COUNT, metadata.widths, metadata.memory, encoder)
    layers = unflatten_dict(weights, sep="/")
    policy = Policy(layers, metadata.inputs, network, metadata.pedal_only)
    if error_message := _get_validation_error(policy, weights):
        raise InputError(f"{path}: is corrupt: {error_message}")
    return policy, metadata


def save_policy(path: str | Path, policy: Policy, made_by: dict[str, Any] | None = None) -> None:
    """Write `policy` to a policy file atomically.

    Args:
        path: Output file, conventionally with the suffix `.npz`.
        policy: A single policy, without batch axes on its weights.
        made_by: JSON-serializable provenance to store in the metadata.

    Raises:
        InputError: The weights are not finite or do not match the network's shapes.
    """
    encoder = policy.network.encoder
    metadata = PolicyMetadata(
        format=POLICY_FORMAT,
        format_version=POLICY_FORMAT_VERSION,
        inputs=policy.inputs,
        input_names=policy.inputs.names,
        widths=policy.network.widths,
        memory=policy.network.memory_size,
        encoder=None if encoder is None else SetEncoderConfig.parse(encoder.widths),
        pedal_only=policy.pedal_only,
        made_by=made_by or {},
    )
    layers = sorted(flatten_dict(policy.weights, sep="/").items())
    arrays: dict[str, Any] = {layer: np.asarray(value, np.float32) for layer, value in layers}
    if error_message := _get_validation_error(policy, arrays):
        raise InputError(f"policy: {error_message}")
    unused_keys = {name for name in ("encoder", "pedal_only") if not getattr(metadata, name)}
    arrays[METADATA_KEY] = metadata.model_dump_json(exclude=unused_keys)
    write_file_atomically(expand_path(path), partial(np.savez_compressed, **arrays))


def _get_validation_error(policy: Policy, layers: dict[str, np.ndarray]) -> str | None:
    initialize_weights = partial(policy.network.initialize_parameters, len(policy.inputs.names))
    expected_layers = flatten_dict(
        jax.eval_shape(lambda: initialize_weights(jax.random.key(0))), sep="/"
    )
    for name in sorted({*expected_layers, *layers}):
        if name not in expected_layers:
            return f"{name} is not a parameter of the network"
        if name not in layers:
            return f"{name} is missing"
        layer, expected_shape = layers[name], expected_layers[name].shape
        if layer.shape != expected_shape:
            return f"{name} must have shape {expected_shape}, got {layer.shape}"
        if layer.dtype != np.float32:
            return f"{name} must have dtype float32, got {layer.dtype}"
        if (invalid_values := layer[~np.isfinite(layer)]).size:
            return f"{name} must contain finite float32 values, got {invalid_values[0]}"
    return None


def _read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
            if byte_count > MAX_UNCOMPRESSED_BYTES:
                raise ValueError(f"uncompressed size of {byte_count:,} bytes exceeds 1 GiB")
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        metadata = json.loads(str(arrays.pop(METADATA_KEY)))
        is_newer_format = metadata["format_version"] > POLICY_FORMAT_VERSION
    except FileNotFoundError:
        raise InputError(
            f"{path.parent}: contains no {POLICY_FILENAME}, so it is not a training directory"
        ) from None
    except Exception as error:  # zipfile, zlib and NumPy errors have no common base class
        hint = "; delete it and rerun its training command" if path.name == POLICY_FILENAME else ""
        raise InputError(f"{path}: is corrupt or is not a policy file ({error}){hint}") from None
    if is_newer_format:
        raise InputError(
            f"{path}: has format version {metadata['format_version']}; upgrade sf3d-jax"
        )
    return metadata, arrays
