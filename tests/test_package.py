"""Import side effects, `tune`, source digests and the location of user errors."""

import ast
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

import sf3d_jax
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.plugins import wrap_user_errors
from sf3d_jax.execution.fingerprints import HOST_PACKAGES, compute_fingerprints
from sf3d_jax.execution.provenance import compute_source_digest


def run_python(code, **environment):
    base_environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("XLA_", "JAX_NUM"))
    }
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=base_environment | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_importing_all_exports_initializes_no_backend_and_sets_no_flag():
    code = """
import os, sys, sf3d_jax
assert "jax" not in sys.modules
from sf3d_jax import *
import jax
jax.config.update("jax_num_cpu_devices", 5)  # raises once a backend has started
print(os.environ.get("XLA_FLAGS"), jax.config.jax_compilation_cache_dir)
"""
    assert run_python(code) == "None None"


def test_importing_the_evaluation_loads_no_optional_library():
    code = """
import sys, sf3d_jax.workflows.evaluate.run, sf3d_jax.workflows.make_report
print(sorted({"scipy", "matplotlib", "duckdb", "optax", "lxml", "chex"} & sys.modules.keys()))
"""
    assert run_python(code) == "[]"


def test_tune_preserves_explicit_settings(tmp_path):
    flags = "--xla_force_host_platform_device_count=3 --xla_cpu_prefer_vector_width=128"
    code = """
import os, jax, sf3d_jax
sf3d_jax.tune()
print(jax.device_count("cpu"), os.environ["XLA_FLAGS"], jax.config.jax_compilation_cache_dir)
assert "xla_cpu_prefer_vector_width" not in sf3d_jax.compiler_options()
"""
    assert (
        run_python(code, XLA_FLAGS=flags, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        == f"3 {flags} {tmp_path}"
    )


def test_tune_after_backend_initialization_only_warns():
    code = "import jax, pytest, sf3d_jax; jax.devices(); pytest.warns(UserWarning, sf3d_jax.tune)"
    assert run_python(code + "; print(jax.device_count('cpu'))") == "1"


def test_the_source_digest_covers_every_module_of_the_package():
    paths = sorted(Path(sf3d_jax.__file__).parent.rglob("*.py"))
    assert compute_source_digest() == compute_text_digest(path.read_text("utf-8") for path in paths)


def test_fingerprints_accept_package_code_and_exclude_only_existing_packages():
    assert sf3d_jax.Vehicle.__module__ in compute_fingerprints()
    assert all(map(find_spec, HOST_PACKAGES))


def test_a_user_error_raised_inside_the_package_names_the_calling_file():
    with pytest.raises(sf3d_jax.InputError) as error_info, wrap_user_errors("mine"):
        sf3d_jax.Vec2(1.0, 2.0).dot(None)
    assert f"({__file__}, line " in str(error_info.value)


def test_class_names_are_unique_across_the_package():
    class_names = Counter(
        node.name
        for path in Path(sf3d_jax.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in class_names.items() if count > 1] == []
