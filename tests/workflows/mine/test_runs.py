"""Tests that run the simulator: mining result directories, and behavior cloning."""

import json
from dataclasses import replace

import numpy as np
import pytest

import sf3d_jax
from helpers.synthetic_logs import build_log, build_vehicle_track
from sf3d_jax import InputError
from sf3d_jax.control.registry import load_controller
from sf3d_jax.workflows.clone import run
from sf3d_jax.workflows.mine.run import mine


def test_mined_headways_match_evaluation_results(tmp_path):
    # More than one tile of worlds reuses the compiled program of the evaluator tests.
    settings = {"worlds": 33, "conditions": ["mu0.3"], "duration": 4}
    rows = sf3d_jax.evaluate(out=tmp_path, **settings).vehicles.to_pylist()
    mining_result = mine(tmp_path, headway=8, hold=0, smoothing=0, scenarios=False)
    mined_headways = {}
    for row in mining_result.events.to_pylist():
        if row["kind"] == "headway":
            key = row["condition"], row["world"], int(row["actor"])
            mined_headways[key] = min(row["value"], mined_headways.get(key, 8))
    stored_headways = {
        (row["condition"], row["scene_seed"], row["vehicle"]): row["min_headway"] for row in rows
    }
    assert mining_result.scenes == 66
    assert len(mined_headways) > 4
    assert mined_headways == pytest.approx(
        {key: value for key, value in stored_headways.items() if value < 8}, abs=0.05
    )
    with pytest.raises(InputError, match="conditions: unknown condition 'ice'"):
        mine(tmp_path, conditions="ice")


def build_converging_tracks(track_count):
    """Return isolated vehicles whose speeds converge to 14 m/s with a time constant of 4 s."""
    initial_speeds = np.linspace(6, 22, track_count)
    speed_profiles = [
        lambda time, value=value: 14 + (value - 14) * np.exp(-time / 4) for value in initial_speeds
    ]
    return [
        build_vehicle_track(str(index), 0, speed_profile, 8 * index, duration=4)
        for index, speed_profile in enumerate(speed_profiles)
    ]


@pytest.mark.usefixtures("disable_xla_optimizations")
@pytest.mark.slow
def test_clone_generalizes_known_dynamics_and_loads_by_path(tmp_path, monkeypatch):
    training_tracks = []
    original_fit_fn = run.fit_policy_parameters
    monkeypatch.setattr(
        run,
        "fit_policy_parameters",
        lambda *arguments: training_tracks.append(arguments[1]) or original_fit_fn(*arguments),
    )
    scene = build_log(*build_converging_tracks(8), lanes=[])
    result = run.clone(scene, replace(scene, name="copy"), out=tmp_path, folds=2)
    clone, idm, constant_velocity = result.scores
    assert (result.tracks, result.trials) == (8, 8)
    assert sorted(np.concatenate(training_tracks[:2])) == list(range(8))
    # Closed-form errors from 0.5 s to 3.5 s.
    sample_times = np.arange(5, 36) / 10
    excess_speed = np.linspace(-8, 8, 8)[:, None] * np.exp(-0.5 / 4)
    deceleration = excess_speed / 4 * np.exp(-(sample_times - 0.5) / 4)
    assert constant_velocity.acceleration_error.value == pytest.approx(
        np.sqrt((deceleration**2).mean()), rel=0.02
    )
    sample_times = np.linspace(0, 3.5, 200)
    position_error = excess_speed * (sample_times - 4 * (1 - np.exp(-sample_times / 4)))
    assert constant_velocity.position_error.value == pytest.approx(
        abs(position_error).mean(), rel=0.05
    )
    for baseline in (idm, constant_velocity):
        assert baseline.acceleration_over_clone.low > 0 and baseline.position_over_clone.low > 0
    assert clone.position_error.value < constant_velocity.position_error.value / 2
    assert load_controller(str(tmp_path)).pedal_only
    assert json.loads((tmp_path / "scores.json").read_text())["tracks"] == 8


@pytest.mark.parametrize(
    ("tracks", "settings", "message"),
    [
        (build_converging_tracks(3), {}, "contain 3 vehicles .* require at least 5"),
        ([build_vehicle_track("parked", 0, 0)], {}, "no recorded vehicle"),
        (build_converging_tracks(8), {"inputs": "speed,yaw_rate"}, "unsupported input 'yaw_rate'"),
    ],
)
def test_clone_rejects_too_few_tracks_and_label_leaking_inputs(tracks, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run.clone(build_log(*tracks, lanes=[]), out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
