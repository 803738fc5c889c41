"""A tile stops early only if further simulation would change no result."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import sf3d_jax as sf3d
from helpers.early_stop import disable_early_stop
from helpers.synthetic_maps import build_lane, build_source, build_track, sample_line
from sf3d_jax.execution.backend import Backend
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
DURATION = 8  # s
SHORT_JOB, LATE_ENTRY_JOB, UNFINISHED_JOB = range(3)


@pytest.fixture(scope="module")
def evaluator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    ego = build_track("ego", (10, 0, 0), (10, 0), 2, ego=True)
    late_track = build_track("late", (10, 0, 0), (10, 0), 1, start_time=4.0)
    slow_track = build_track("ego", (10, 0, 0), (2, 0), 20, ego=True)
    for index, tracks in enumerate([[ego], [ego, late_track], [slow_track]]):
        road = build_lane("a", sample_line((0, 0, 0), (120, 0, 0)))
        sf3d.save_source(build_source([road], tracks, str(index)), directory / f"{index}.npz")
    settings = {"scene": directory, "controllers": "log", "conditions": "reference", "seed": 0}
    backend = replace(Backend.detect(), tile_size=2).limit_devices(1)
    return PairedEvaluator.from_settings(None, settings | {"duration": DURATION}, backend)


@pytest.mark.slow
def test_a_map_run_stops_after_all_vehicles_exit_with_the_rows_of_a_full_run(evaluator):
    with disable_early_stop(evaluator.runner):
        expected = [evaluator.run_selected_jobs("log", np.array([job])) for job in range(3)]
    assert evaluator.simulated_tick_count == 3 * DURATION * 60
    for jobs, (min_duration, max_duration) in {
        (SHORT_JOB,): (2, 2.5),
        (SHORT_JOB, LATE_ENTRY_JOB): (5, 5.5),
        (LATE_ENTRY_JOB, UNFINISHED_JOB): (DURATION, DURATION),
    }.items():
        evaluator.simulated_tick_count = 0
        rows = evaluator.run_selected_jobs("log", np.array(jobs))
        assert rows.equals(pa.concat_tables(expected[job] for job in jobs))
        assert min_duration <= evaluator.simulated_tick_count / len(jobs) / 60 <= max_duration
