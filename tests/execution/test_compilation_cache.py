"""Atomic writes and recovery of JAX's persistent compilation cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from jax._src import compilation_cache

from sf3d_jax.core.jax_internals import patch_compilation_cache
from sf3d_jax.execution.disk_cache import write_atomically

PROGRAM = """
import jax, sf3d_jax
sf3d_jax.tune()
jax.monitoring.register_event_listener(lambda event, **_: print(event.rpartition("/")[2]))
assert jax.jit(lambda x: 2 * x)(3.0) == 6
"""


def test_concurrent_writers_never_expose_a_partial_entry(tmp_path):
    patch_compilation_cache(write_atomically)
    values = [bytes([size]) * size * 50_000 for size in range(1, 5)]

    def write_and_read(value):
        cache = compilation_cache.LRUCache(str(tmp_path), max_size=-1)
        return [cache.put(str(key), value) or cache.get(str(key)) for key in range(100)]

    with ThreadPoolExecutor(len(values)) as pool:
        read_values = {
            value for thread_values in pool.map(write_and_read, values) for value in thread_values
        }
    assert read_values <= set(values) and len(list(tmp_path.iterdir())) == 100


def test_a_corrupt_entry_is_replaced_by_the_next_run(tmp_path):
    def run_program():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    assert "cache_misses" in run_program().stdout
    for entry in (tmp_path / "sf3d-jax").iterdir():
        entry.write_bytes(entry.read_bytes() + b"trailing bytes")
    assert "cache_misses" in run_program().stdout
    process = run_program()
    assert "cache_hits" in process.stdout and "cache_misses" not in process.stdout
    assert process.stderr == ""
