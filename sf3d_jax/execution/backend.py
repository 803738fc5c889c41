"""Devices, tile sizes, compiler options and process-wide JAX settings. Nothing runs on import."""

import importlib.util
import math
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from sf3d_jax.core.arrays import round_up_to_power_of_two
from sf3d_jax.core.jax_internals import patch_compilation_cache
from sf3d_jax.errors import InputError, format_install_command

Options = dict[str, str | int]

CPU_TILE = 64  # worlds; a tile's arrays stay in a core's cache
ACCELERATOR_TILE = 7168  # worlds; three tiles fit 1,024 worlds x 21 conditions without padding
# Upper bounds of XLA's buffer allocation for IDM, from 12 to 128 vehicles.
VEHICLE_BYTES = 6000
PAIR_BYTES = 8
MEMORY_FRACTION = 0.25  # for a tile; the rest is for maps and larger controllers
NVIDIA_DRIVER = Path("/dev/nvidiactl")

_VECTOR_WIDTH_OPTION = "xla_cpu_prefer_vector_width"
_VECTOR_WIDTH_BITS = 512

_GPU_OPTIONS: Options = {
    # Autotuned kernels can round differently from one process to the next.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS needs no tuning
}


@dataclass(frozen=True)
class Backend:
    """The devices and options of a `BatchExecutor`. Override fields with `dataclasses.replace`."""

    platform: str  # as `jax.default_backend()` names it
    devices: tuple[Any, ...]
    tile_size: int  # worlds that one device runs at a time
    compiler_options: Options

    def __post_init__(self) -> None:
        if self.tile_size < 1 or not self.devices:
            raise InputError(
                "Backend: requires a tile_size of at least 1 and at least one device, "
                f"got tile_size={self.tile_size} and {len(self.devices)} devices"
            )

    @staticmethod
    def detect() -> Backend:
        """Return all local devices of JAX's default platform, with that platform's tuning."""
        platform = jax.default_backend()
        tile_size = CPU_TILE if platform == "cpu" else ACCELERATOR_TILE
        options = compiler_options(one_thread=True)
        return Backend(platform, tuple(jax.local_devices()), tile_size, options)

    def scale_tile(
        self, vehicle_count: int = 1, relative_cost: float = 1.0, extra_bytes: int = 0
    ) -> Backend:
        """Size the tile for worlds that cost `relative_cost` times a lane-closure world.

        On an accelerator the tile is halved until `vehicle_count` vehicles, and `extra_bytes` for
        each world, fit in `MEMORY_FRACTION` of its memory.
        """
        tile_size = self.tile_size
        if self.platform != "cpu":
            state_bytes = vehicle_count * (VEHICLE_BYTES + PAIR_BYTES * vehicle_count)
            world_bytes = state_bytes + extra_bytes / relative_cost
            while (
                tile_size > CPU_TILE
                and tile_size * world_bytes > MEMORY_FRACTION * get_usable_memory()
            ):
                tile_size //= 2
        return replace(self, tile_size=max(int(tile_size / relative_cost), 1))

    def limit_devices(self, world_count: int) -> Backend:
        """Drop the devices that would run only padding for `world_count` worlds."""
        return replace(self, devices=self.devices[: math.ceil(world_count / self.tile_size)])

    def shrink_to_fit(self, world_count: int) -> Backend:
        """Like `limit_devices`, and reduce an accelerator's tile to the next power of two.

        The tile size can change the rounding, so do not use this for results that must be
        bit-identical for any `world_count`.
        """
        tile_size = min(self.tile_size, max(round_up_to_power_of_two(world_count), CPU_TILE))
        backend = self if self.platform == "cpu" else replace(self, tile_size=tile_size)
        return backend.limit_devices(world_count)


def count_cpu_cores() -> int:
    """Return the number of CPU cores available to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tune() -> None:
    """Configure JAX for simulation speed.

    Creates one CPU device per core, selects the fastest vector width, and enables the persistent
    compilation cache. Call it before any other use of JAX. Settings that are already set explicitly
    are not changed.
    """
    # Imported here because `disk_cache` imports this module through `provenance`.
    from sf3d_jax.execution.disk_cache import write_atomically

    _warn_if_gpu_unused()
    flags, settings = os.environ.get("XLA_FLAGS", ""), jax.config.values
    if settings["jax_num_cpu_devices"] < 0 and "xla_force_host_platform_device_count" not in flags:
        try:
            jax.config.update("jax_num_cpu_devices", count_cpu_cores())
        except RuntimeError:
            warnings.warn(
                "JAX has already started; call tune() first to use all cores", stacklevel=2
            )
    if _VECTOR_WIDTH_OPTION not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{_VECTOR_WIDTH_OPTION}={_VECTOR_WIDTH_BITS}".strip()
    patch_compilation_cache(write_atomically)
    if settings["jax_compilation_cache_dir"] is None:
        cache_directory = (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sf3d-jax"
        )
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def compiler_options(one_thread: bool = False) -> Options:
    """Return the XLA options under which a rollout runs fastest.

    Args:
        one_thread: Run each CPU kernel on one thread, for a program with one device per core.

    Returns:
        Options for `jax.jit(..., compiler_options=...)`, without those set in `XLA_FLAGS`.
    """
    options_by_platform = {"cpu": _get_cpu_options(one_thread), "gpu": _GPU_OPTIONS}
    return {
        name: value
        for name, value in options_by_platform.get(jax.default_backend(), {}).items()
        if name not in os.environ.get("XLA_FLAGS", "")
    }


def _get_cpu_options(one_thread: bool) -> Options:
    # Disabling this pass preserves the barriers of `materialize_arrays` through compilation.
    disabled_passes = "cse_barrier_expander"
    if one_thread:
        disabled_passes += ",cpu-parallel-task-assigner"
    return {_VECTOR_WIDTH_OPTION: _VECTOR_WIDTH_BITS, "xla_disable_hlo_passes": disabled_passes}


def get_usable_memory() -> float:
    """Return the accelerator's memory limit (bytes), rounded to GB so that equal GPUs agree."""
    return round((jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf), -9)


def _warn_if_gpu_unused() -> None:
    """Warn if an NVIDIA GPU has no JAX plugin. JAX itself reports a plugin that fails to start.

    The backend is not queried, because that would initialize it before its settings are final.
    """
    lacks_plugin = NVIDIA_DRIVER.exists() and importlib.util.find_spec("jax_plugins") is None
    if lacks_plugin and not jax.config.values["jax_platforms"]:
        warnings.warn(
            "this machine has an NVIDIA GPU, but JAX will use the CPU; "
            f"{format_install_command('cuda')}, or set JAX_PLATFORMS=cpu",
            stacklevel=3,
        )
