"""End-to-end tests of `train`. All runs share one small compiled update."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.core.hashing import compute_tree_digest
from sf3d_jax.execution.caches import CachedJit
from sf3d_jax.workflows.benchmark.training import benchmark_training
from sf3d_jax.workflows.train.checkpoints import CheckpointManager

SMALL_RECIPE = {
    "steps": 400_000,
    "development_worlds": 0,
    "ppo": {"worlds": 32, "widths": [64, 32], "critic_widths": [64, 32], "learning_rate": 0.002},
}


@pytest.fixture(scope="module", autouse=True)
def share_update_trace():
    """Trace the update once per mesh. `CachedJit` treats Optax's state as user code."""
    programs = {}

    def get_program(function, **options):
        return programs.setdefault(function.args, CachedJit(function, **options))

    with mock.patch("sf3d_jax.learn.sharding.CachedJit", get_program):
        yield


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "completed"
    return sf3d.train(SMALL_RECIPE, out=output_directory, tensorboard=True, checkpoint_every=1)


@pytest.fixture
def partial_run(full_run, tmp_path):
    """Return a copy of the run directory, as if interrupted after its last checkpoint."""
    directory = shutil.copytree(full_run.folder, tmp_path / "run")
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"complete": False}))
    return directory


def zero_durations(rows):
    return [row | {"seconds": 0} for row in rows]


def test_ppo_improves_the_success_rate_on_held_out_roads(full_run):
    nominal_surfaces = {"nominal": sf3d.load_recipe("l0").surfaces}
    untrained_policy = full_run.policy.replace(
        weights=jax.tree.map(np.zeros_like, full_run.policy.weights)
    )
    [initial_score], [final_score] = (
        sf3d.develop(policy, 64, surfaces=nominal_surfaces)
        for policy in (untrained_policy, full_run.policy)
    )
    assert initial_score.success < 0.3 and final_score.success > 0.8
    assert full_run.metrics[-1]["reward"] > full_run.metrics[2]["reward"] + 0.05


def test_budget_counts_decisions_and_the_directory_contains_the_documented_files(full_run):
    assert full_run.metrics[-2]["decisions"] < SMALL_RECIPE["steps"] <= full_run.decisions
    assert full_run.metrics[-1]["decisions"] == full_run.decisions
    assert (full_run.folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    [event_file] = (full_run.folder / "tensorboard").iterdir()
    assert event_file.read_bytes().count(b"reward_pace") == len(full_run.metrics)


def test_resuming_after_sigkill_reproduces_the_weights_and_metrics(full_run, tmp_path):
    (tmp_path / "small.yaml").write_text(json.dumps(SMALL_RECIPE))
    command = [sys.executable, "-m", "sf3d_jax", "train", "small.yaml"]
    directory = tmp_path / "runs/small-s0"
    with subprocess.Popen([*command, "--checkpoint-every", "0.2"], cwd=tmp_path) as process:
        while len(list(directory.glob("checkpoints/*/notes.json"))) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(0.1)
        process.kill()
    assert not json.loads((directory / "manifest.json").read_text())["complete"]

    completed_process = subprocess.run(
        [*command, "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (completed_process.returncode, completed_process.stderr) == (0, "")
    assert json.loads(completed_process.stdout)["decisions"] == full_run.decisions
    assert (directory / "policy.npz").read_bytes() == (full_run.folder / "policy.npz").read_bytes()
    reloaded_run = sf3d.train(SMALL_RECIPE, out=directory)
    assert reloaded_run.reused and zero_durations(reloaded_run.metrics) == zero_durations(
        full_run.metrics
    )


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="has one CPU device")
@pytest.mark.slow
def test_one_and_two_devices_give_the_same_update():
    ppo = sf3d.load_recipe(SMALL_RECIPE).algorithm()
    initial_state = jax.jit(sf3d.PPO.init)(ppo, jax.random.key(0))
    results = []
    for device_count in (1, 2):
        sharded_ppo = sf3d.Sharded(ppo, jax.devices("cpu")[:device_count])
        state = sharded_ppo.place(initial_state)
        for _ in range(3):
            state, metrics = sharded_ppo.update(state)
        weight_deltas = jax.tree.map(
            np.subtract, *jax.device_get((state.learner.weights, initial_state.learner.weights))
        )
        results.append((np.concatenate([*map(np.ravel, jax.tree.leaves(weight_deltas))]), metrics))
    (single_delta, single_metrics), (sharded_delta, sharded_metrics) = results
    assert np.linalg.norm(single_delta - sharded_delta) < 0.01 * np.linalg.norm(single_delta)
    assert int(single_metrics.decision_count) == int(sharded_metrics.decision_count)
    np.testing.assert_allclose(single_metrics.reward, sharded_metrics.reward, rtol=1e-3)


@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
def test_corrupt_checkpoint_is_reported_and_the_previous_one_resumes_the_run(
    full_run, partial_run, corruption
):
    latest_checkpoint = partial_run / "checkpoints" / str(len(full_run.metrics))
    largest_file = max(
        (file for file in latest_checkpoint.rglob("*") if file.is_file()),
        key=lambda file: file.stat().st_size,
    )
    content = largest_file.read_bytes()
    largest_file.unlink()
    if corruption != "delete":
        tail = bytes(byte ^ 1 for byte in content[5000:]) if corruption == "flip" else b""
        largest_file.write_bytes(content[:5000] + tail)
    with pytest.raises(sf3d.InputError, match=f"{latest_checkpoint}: this checkpoint is corrupt"):
        sf3d.train(SMALL_RECIPE, out=partial_run)
    if corruption == "truncate":
        shutil.rmtree(latest_checkpoint)
        resumed_run = sf3d.train(SMALL_RECIPE, out=partial_run)
        assert compute_tree_digest(resumed_run.policy) == compute_tree_digest(full_run.policy)


def test_directory_of_a_different_run_is_rejected_and_unmodified(partial_run):
    shutil.rmtree(partial_run / "checkpoints")  # the policy file must still be protected
    initial_mtimes = {file: file.stat().st_mtime_ns for file in partial_run.rglob("*")}
    with pytest.raises(sf3d.InputError, match=r"other settings \(seed was 0, now 1\)"):
        sf3d.train(SMALL_RECIPE, out=partial_run, seed=1)
    assert initial_mtimes == {file: file.stat().st_mtime_ns for file in partial_run.rglob("*")}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"ppo": {"learning_rate": 1e3}}, "KL|not finite"), ({"rewards": {"pace": 1e38}}, "finite")],
)
def test_divergence_stops_the_run_and_retains_the_last_valid_checkpoint(
    tmp_path, settings, message
):
    with pytest.raises(sf3d.DivergenceError, match=message) as error_info:
        sf3d.train(SMALL_RECIPE, out=tmp_path, **settings)
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    assert f"diverged in update {int(checkpoint.name) + 1}:" in str(error_info.value)
    assert all(np.isfinite(layer).all() for layer in jax.tree.leaves(sf3d.load_policy(tmp_path)))


def test_warm_started_run_begins_with_the_parent_policy(full_run, tmp_path):
    child = sf3d.train(SMALL_RECIPE, out=tmp_path, parent=full_run.folder, steps=1)
    # The actor's learning rate is zero in the first update.
    assert compute_tree_digest(child.policy) == compute_tree_digest(full_run.policy)
    assert child.metrics[0]["reward"] > full_run.metrics[0]["reward"]
    assert sf3d.train(
        SMALL_RECIPE, out=tmp_path, parent=full_run.folder / "policy.npz", steps=1
    ).reused


def test_training_benchmark_rates_use_the_same_decision_count():
    timing = benchmark_training(SMALL_RECIPE)
    assert timing.share == pytest.approx(
        timing.decisions_per_second / timing.network_passes_per_second
    )
    assert 0.5 < timing.active < 1


def test_sigint_during_a_save_is_deferred_and_the_run_resumes_exactly(
    full_run, tmp_path, monkeypatch
):
    save_checkpoint = CheckpointManager.save_state

    def save_with_sigint(self, state, progress):
        signal.raise_signal(signal.SIGINT)
        save_checkpoint(self, state, progress)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManager, "save_state", save_with_sigint)
        sf3d.train(SMALL_RECIPE, out=tmp_path, checkpoint_every=0)
    assert (tmp_path / "checkpoints/1/notes.json").exists()
    metrics_path = tmp_path / "metrics.csv"
    metrics_path.write_text(metrics_path.read_text() + "2,11", "utf-8-sig", newline="\r\n")
    resumed_run = sf3d.train(SMALL_RECIPE, out=tmp_path)
    assert compute_tree_digest(resumed_run.policy) == compute_tree_digest(full_run.policy)
    assert zero_durations(resumed_run.metrics) == zero_durations(full_run.metrics)
