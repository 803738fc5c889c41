"""The software and hardware versions that produced a result."""

import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path

import jax

from sf3d_jax import __version__
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.plugins import PACKAGE_DIRECTORY
from sf3d_jax.execution.backend import get_usable_memory

NUMERICAL_ENVIRONMENT_KEYS = ("source_digest", "jaxlib", "device", "float64")


def get_versions() -> dict[str, str]:
    library_versions = {
        name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy", "pyarrow")
    }
    return {"sf3d-jax": __version__, "python": platform.python_version(), **library_versions}


def get_numerical_environment() -> dict[str, str | bool]:
    """Return the values, other than settings and controller, that affect bitwise results."""
    uses_float64 = jax.config.values["jax_enable_x64"]
    values = (compute_source_digest(), metadata.version("jaxlib"), get_device_name(), uses_float64)
    return dict(zip(NUMERICAL_ENVIRONMENT_KEYS, values, strict=True))


@cache
def compute_source_digest() -> str:
    """Return a digest of the package's code, which can change while its version does not.

    It is read once: a later edit of the files does not change the code that this process runs.
    """
    files = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    return compute_text_digest(file.read_text("utf-8") for file in files)


def get_device_name() -> str:
    """Return the CPU model with its vector extension, or the accelerator with its memory."""
    if jax.default_backend() != "cpu":
        return f"{jax.local_devices()[0].device_kind} ({get_usable_memory() / 1e9:.0f} GB usable)"
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo_text = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model_match = re.search(r"model name\s*: (.*)", cpuinfo_text)
    vector_extension = (
        " (AVX-512)" if " avx512f" in cpuinfo_text else " (AVX2)" if " avx2" in cpuinfo_text else ""
    )
    return (
        model_match[1] if model_match else platform.processor() or platform.machine()
    ) + vector_extension
