"""XLA settings, test order and fixtures shared by the whole test suite."""

import gc
import os
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy loads; its idle threads spin

import jax
import pytest
from hypothesis import settings

import sf3d_jax

# Compilation dominates the test time. These flags reduce it by a third at equal run time.
FAST_COMPILE_FLAGS = [
    "--xla_backend_optimization_level=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
# These start first, so that both workers finish at about the same time.
SLOWEST_FILES = [
    "workflows/train/test_run.py",
    "workflows/probes/test_probes.py",
    "workflows/identify/test_fit.py",
    "workflows/export/test_export.py",
    "workflows/report/test_page.py",
    "cluster/test_processes.py",
    "tasks/openscenario/test_storyboard.py",
    "adapters/test_adapters.py",
    "sim/test_transformations.py",
    "cli/test_commands.py",
    "workflows/sweep/test_sweep.py",
    "workflows/evaluate/test_maps.py",
    "workflows/library/test_simulated.py",
    "workflows/replay/test_replay.py",
]


def get_xla_flags_except(excluded_flags):
    return [flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag not in excluded_flags]


os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share a GPU
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command compiles the package again
# Tests and the commands that they start share compiled programs, separately from the user's cache.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache")
os.environ["XLA_FLAGS"] = " ".join(FAST_COMPILE_FLAGS + get_xla_flags_except(FAST_COMPILE_FLAGS))
sf3d_jax.tune()
gc.set_threshold(100_000)  # tracing allocates many long-lived objects

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist starts with the files that have most tests


def pytest_collection_modifyitems(items):
    file_indices = {Path(__file__).parent / name: index for index, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: file_indices.get(item.path, len(file_indices)))


@pytest.fixture(scope="module")
def disable_xla_optimizations():
    """Disable XLA optimizations for short runs: compilation is a third faster, execution slower."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def small_tiles(monkeypatch):
    """Reduce the tile size to limit padding, for small runs whose program no other test shares."""
    monkeypatch.setattr("sf3d_jax.execution.backend.CPU_TILE", 8)


@pytest.fixture
def default_xla_flags(monkeypatch):
    """Give subprocesses the default optimization level, so that they round as a user's run does."""
    monkeypatch.setenv("XLA_FLAGS", " ".join(get_xla_flags_except(FAST_COMPILE_FLAGS)))


@pytest.fixture
def fast_compile_flags():
    return " ".join(FAST_COMPILE_FLAGS)
