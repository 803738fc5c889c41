"""The in-memory jit cache, the disk cache, and controller digests."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import sf3d_jax as sf3d
from sf3d_jax.control.registry import load_controller
from sf3d_jax.core.arrays import remove_weak_types
from sf3d_jax.execution import caches, disk_cache
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.execution.fingerprints import compute_fingerprints
from sf3d_jax.execution.validation import check_controller
from sf3d_jax.sim.road import routes

BRAKING_ACCELERATION = -1.0


class CustomIDM(sf3d.IDM):
    pass


class DelayedBraking(sf3d.IDM):
    def act(self, observation, memory, key):
        return sf3d.Command(
            BRAKING_ACCELERATION * (observation.time > 30) + 0 * observation.ego.speed, 0.0
        ), None


class CustomTire(struct.PyTreeNode):
    mu: float = 1.0


def is_program_shared(function, argument):
    first_jit, second_jit = (
        CachedJit(function, persistent=False).get_jit(argument) for _ in range(2)
    )
    return first_jit.trace(argument).jaxpr is second_jit.trace(argument).jaxpr


@pytest.mark.parametrize("name", ["idm", "idm-grip", "pdm", "l2-s0", "goal-s0", "l1-s0+blind"])
def test_runs_share_the_program_of_a_builtin_controller(name):
    assert is_program_shared(remove_weak_types, load_controller(name))


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda value: value, 1.0),
        (remove_weak_types, CustomIDM()),
        (remove_weak_types, sf3d.Team((sf3d.IDM(), CustomIDM()))),
        (remove_weak_types, {"car": sf3d.Vehicle(tire=CustomTire())}),
        (remove_weak_types, sf3d.IDM(period=lambda: 1)),
        (remove_weak_types, sf3d.IDM(period=(1, print))),
    ],
)
def test_nested_user_code_is_retraced_in_each_run(function, argument):
    assert not is_program_shared(function, argument)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty disk cache, which no earlier `jax.clear_caches()` has disabled."""
    cache = disk_cache.DiskCache()
    monkeypatch.setattr(cache, "_get_directory", lambda: None if cache._is_cleared else tmp_path)
    monkeypatch.setattr(caches, "DISK_CACHE", cache)
    return tmp_path


def run_in_new_process(function, *arguments):
    """Call `function` without the in-memory cache, as a later process would."""
    caches._programs.clear()
    return CachedJit(function)(*arguments)


def spy_on_exports(monkeypatch):
    export_mock = mock.Mock(wraps=jax.export.export)
    monkeypatch.setattr(jax.export, "export", export_mock)
    return export_mock


def test_an_entry_is_reused_until_it_is_corrupt_or_the_source_changes(cache_directory, monkeypatch):
    export_mock = spy_on_exports(monkeypatch)
    argument = {"car": sf3d.Vehicle(bicycle=True), "gains": (sf3d.IDM(period=6), None)}
    expected = jax.jit(remove_weak_types)(argument)

    def check_run(export_count):
        result = run_in_new_process(remove_weak_types, argument)
        assert jax.tree.structure(result) == jax.tree.structure(expected)
        assert jax.tree.leaves(result) == jax.tree.leaves(expected)
        assert export_mock.call_count == export_count

    check_run(1)
    check_run(1)
    [entry] = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    check_run(2)
    check_run(2)
    monkeypatch.setattr(disk_cache, "compute_source_digest", lambda: "edited")
    check_run(3)


def test_an_exported_program_rounds_as_jit_does(cache_directory):
    """By default, `jax.export` would lower `arcsin` and `log2` to other operations."""

    def compute_functions(x):
        return jnp.arcsin(x), jnp.log2(x), jnp.exp2(x), jax.scipy.special.erfinv(x)

    x = np.linspace(0.001, 0.999, 999, dtype=np.float32)
    exported_results = jax.jit(partial(caches._call_exported, compute_functions, "key"))(x)
    assert list(cache_directory.iterdir())
    np.testing.assert_array_equal(exported_results, jax.jit(compute_functions)(x))


def test_a_monkeypatch_applies_only_while_it_is_active(cache_directory, monkeypatch):
    def compute_level():
        """Return the level of routes without levels, which is the constant `TOP_LEVEL`."""
        return run_in_new_process(sf3d.Routes.sample_level, sf3d.Routes(None, 0, 0, 0), 0, 0.0)

    def compute_slope():
        return run_in_new_process(sf3d.Condition.plane, 1.0, 2.0).slope.x

    assert (compute_level(), compute_slope()) == (np.float32(routes.TOP_LEVEL), 2)
    with monkeypatch.context() as patch:
        patch.setattr(routes, "TOP_LEVEL", 7.0)
        assert compute_level() == 7
    for length in (3.0, 4.0):  # the same code, which reads another value
        with monkeypatch.context() as patch:
            patch.setattr(sf3d.Vec2, "from_angle", lambda _: sf3d.Vec2(length, 0.0))  # noqa: B023
            assert compute_slope() == 2 * length
    assert (compute_level(), compute_slope()) == (np.float32(routes.TOP_LEVEL), 2)


@pytest.mark.parametrize("values", [(range(2), range(3)), ({1}, {2}), (slice(1), slice(2))])
def test_a_fingerprint_covers_constants_that_have_no_json_form(monkeypatch, values):
    fingerprints = []
    for value in values:
        monkeypatch.setattr(routes, "TOP_LEVEL", value)
        fingerprints.append(compute_fingerprints()[routes.__name__])
    assert fingerprints[0] != fingerprints[1]


CACHED_RUN_SCRIPT = """
import jax, jax.numpy as jnp, sf3d_jax as sf3d
from sf3d_jax.execution.caches import CachedJit
sf3d.tune()
jax.monitoring.register_event_duration_secs_listener(lambda *_, fun_name="", **__: print(fun_name))
program = CachedJit(sf3d.Vec2.from_angle)
assert program(0.0).x == 1
print("patched")
jnp.cos = lambda angle: angle + 5  # outside the package, so that no fingerprint changes
jax.clear_caches()
assert program(0.0).x == 5
"""


def test_a_second_process_does_not_trace_and_clear_caches_applies_a_patch(tmp_path):
    def has_traced():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-c", CACHED_RUN_SCRIPT], env=environment)
        return b"call_flat" in output.partition(b"patched")[0]

    assert [has_traced(), has_traced()] == [True, False]


def compute_digest(controller):
    closure = sf3d.LaneClosure()
    return check_controller("custom", controller, jax.eval_shape(closure.scene, 0), closure.task())


def test_a_global_read_by_a_user_controller_changes_its_digest(monkeypatch):
    original_digest = compute_digest(DelayedBraking())
    assert compute_digest(DelayedBraking()) == original_digest
    monkeypatch.setitem(globals(), "BRAKING_ACCELERATION", -2.0)
    assert compute_digest(DelayedBraking()) != original_digest


def test_a_float_period_is_rejected_despite_a_cached_program():
    compute_digest(sf3d.IDM(period=6))
    with pytest.raises(sf3d.InputError, match="plain int"):
        compute_digest(sf3d.IDM(period=6.0))
