"""Batch execution, tile sizes, the host pipeline and world digests."""

import hashlib
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.core.hashing import compute_world_digests
from sf3d_jax.execution.backend import Backend
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.pipeline import run_pipeline

TIMEOUT = 60  # s, reached only if the stages do not overlap


@pytest.mark.parametrize("device_count", [1, 2])
@pytest.mark.parametrize("builder", [None, lambda tile: tile | {"x": tile["x"].copy()}])
def test_map_returns_each_world_once_and_in_order(device_count, builder):
    backend = replace(Backend.detect(), tile_size=3).limit_devices(3 * device_count)
    x, keys = np.arange(22.0).reshape(2, 11), jax.random.split(jax.random.key(0), 11)
    reports = []
    scaled_values, key_data = BatchExecutor(backend).map_worlds(
        lambda gain, tile: (gain * tile["x"], tile["key"]),
        2.0,
        {"x": x, "key": keys},
        builder,
        lambda completed_count, world_count: reports.append((completed_count, world_count)),
    )
    np.testing.assert_array_equal(scaled_values, 2 * x)
    np.testing.assert_array_equal(key_data.T, jax.random.key_data(keys))
    assert reports == [
        (completed_count, 11) for completed_count in range(0, 11, 3 * len(backend.devices))
    ]


def test_only_shrink_to_fit_reduces_an_accelerator_tile():
    backend = Backend("gpu", ("first", "second"), 7168, {})
    assert backend.limit_devices(300) == Backend("gpu", ("first",), 7168, {})
    assert backend.shrink_to_fit(300) == Backend("gpu", ("first",), 512, {})
    assert backend.shrink_to_fit(8000) == backend
    with pytest.raises(sf3d.InputError, match="tile_size=0"):
        replace(backend, tile_size=0)


def test_host_stages_run_while_the_calling_thread_executes():
    prepare_events, finish_events = ([threading.Event() for _ in range(3)] for _ in range(2))

    def prepare_item(index):
        prepare_events[index].set()
        return jax.numpy.zeros(()).dtype

    def execute_item(index, dtype):
        assert threading.current_thread() is caller and dtype == np.float64
        if index == 1:
            assert prepare_events[2].wait(TIMEOUT) and finish_events[0].wait(TIMEOUT)
        return index

    def finish_item(index):
        assert prepare_events[2].wait(TIMEOUT)  # so item 0 cannot finish before item 1 starts
        finish_events[index].set()
        return -index

    caller = threading.current_thread()
    with jax.enable_x64(True):
        assert list(run_pipeline(range(3), prepare_item, execute_item, finish_item)) == [0, -1, -2]


@pytest.mark.parametrize("failing_stage", ["prepare", "execute", "finish"])
def test_an_interrupted_pipeline_finishes_what_it_executed_and_stops(failing_stage):
    calls = {"prepare": [], "execute": [], "finish": []}

    def create_stage(name):
        def run_stage(index, *_):
            if (name, index) == (failing_stage, 2):
                raise KeyboardInterrupt
            calls[name].append(index)
            return index

        return run_stage

    with pytest.raises(KeyboardInterrupt):
        list(run_pipeline(range(100), *map(create_stage, calls)))
    assert {0, 1} <= set(calls["finish"]) == set(calls["execute"]) - {2}
    assert len(calls["execute"]) < 10
    assert not any(thread.name.startswith("sf3d-host") for thread in threading.enumerate())


def test_worlds_with_one_seed_share_a_digest_only_if_their_bits_are_equal():
    values = np.array([[0.0, 0.0, -0.0, 1.0, 0.0]], np.float32)
    digests = compute_world_digests(values, np.array([7, 7, 7, 7, 8]), "prefix").to_pylist()
    assert digests == [
        hashlib.sha256(b"prefix" + np.float64(value).tobytes()).hexdigest()[:16]
        for value in values[0]
    ]


def test_every_item_is_prepared_under_the_settings_of_the_caller():
    def get_precision(_):
        return jax.config.values["jax_default_matmul_precision"]

    with jax.default_matmul_precision("bfloat16"):
        results = run_pipeline(range(3), get_precision, lambda _, value: value, lambda value: value)
        assert list(results) == ["bfloat16"] * 3
