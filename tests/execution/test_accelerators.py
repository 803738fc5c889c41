"""CUDA lowering, GPU defaults and tile sizes, tested without a GPU."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.control.registry import load_controller
from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.execution import backend
from sf3d_jax.execution.provenance import get_device_name
from sf3d_jax.learn.action_distribution import sample_beta_without_loop
from sf3d_jax.workflows.run.directory_format import MANIFEST_FILE
from sf3d_jax.workflows.train.run import TRAINING_FORMAT, _resolve_batch


def lower_for_cuda(function, *arguments):
    """Return the StableHLO text, after checking that it stays on the device and in float32."""
    exported_program = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)
    text = exported_program.mlir_module()
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)|[<x]b?f(16|64)>", text)
    return text


def get_matmul_precisions(text):
    products = re.findall(r"stablehlo\.dot_general.*", text)
    return {re.search(r"precision = \[(\w+), \1\]", product)[1] for product in products}


@pytest.mark.parametrize(("name", "precisions"), [("idm", set()), ("l1-s0", {"HIGHEST"})])
def test_a_rollout_lowers_for_cuda_with_one_branch_in_a_tick(name, precisions):
    closure, controller = sf3d.LaneClosure(), load_controller(name)

    def run_rollout(seeds):
        world = closure.scene(seeds), closure.condition(0.2, 0.03)
        final_episode, _ = sf3d.rollout(*world, controller, closure.task(), 66, safety=True)
        return jax.tree.leaves((final_episode.outcome, final_episode.safety))

    text = lower_for_cuda(run_rollout, np.arange(backend.ACCELERATOR_TILE))
    assert get_matmul_precisions(text) == precisions
    # The peeled tick and the looped one each have a branch for contact, with one for the ground
    # inside it, and a branch for the safety measures on a constant, which XLA removes.
    assert text.count("stablehlo.case") == 2 * 3


def test_an_update_of_ppo_lowers_for_cuda_with_tensor_cores_and_no_sampling_loop():
    ppo = sf3d.load_recipe("l1").algorithm()

    def update_weights(key):
        return ppo.update(ppo.init(key))[0].learner.weights

    text = lower_for_cuda(update_weights, jax.random.key(0))
    assert get_matmul_precisions(text) == {"HIGH"}
    assert "_gamma" not in text.replace("lgamma", "").replace("digamma", "")


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (1.2, 30.0), (900.0, 200.0)])
def test_the_sampler_without_a_loop_draws_from_the_beta_distribution(alpha, beta):
    concentrations = (np.full(100_000, value, np.float32) for value in (alpha, beta))
    samples = jax.jit(sample_beta_without_loop)(*concentrations, jax.random.key(0))
    assert stats.kstest(samples, stats.beta(alpha, beta).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("preset", "settings", "world_count"),
    [
        ("l0", {}, 2048),
        ("robust", {"ppo": {"clip": 0.1}}, 2048),
        ("l0", {"steps": 100_000}, 128),
        ("l0", {"ppo": {"horizon": 64}}, 128),
        ("l2", {}, 128),
        ("goal", {}, 64),
    ],
)
def test_gpu_batch_defaults_apply_only_without_explicit_settings(preset, settings, world_count):
    recipe = sf3d.load_recipe(preset, **settings)
    assert recipe.resolve_batch_defaults("gpu").ppo.worlds == world_count
    assert (
        recipe.resolve_batch_defaults("cpu").resolve_batch_defaults("gpu").to_resolved_dict()
        == recipe.to_resolved_dict()
    )


@pytest.mark.parametrize(("initial_platform", "resumed_platform"), [("cpu", "gpu"), ("gpu", "cpu")])
def test_a_resumed_training_run_keeps_its_batch_size_on_another_platform(
    monkeypatch, tmp_path, initial_platform, resumed_platform
):
    recipe = sf3d.load_recipe("l0")
    config = recipe.resolve_batch_defaults(initial_platform).to_resolved_dict()
    write_file_atomically(tmp_path / MANIFEST_FILE, TRAINING_FORMAT.build_manifest(config, {}))
    monkeypatch.setattr(jax, "default_backend", lambda: resumed_platform)
    assert _resolve_batch(recipe, tmp_path).to_resolved_dict() == config
    assert _resolve_batch(recipe, tmp_path / "new").to_resolved_dict() != config


@pytest.mark.parametrize(
    ("gigabytes", "vehicle_count", "tile_size"),
    [(60, 12, 7168), (60, 128, 7168), (6, 128, 896), (0, 12, 56)],
)
def test_accelerator_tile_size_depends_on_device_memory(
    monkeypatch, gigabytes, vehicle_count, tile_size
):
    device = SimpleNamespace(
        device_kind="MockGPU", memory_stats=lambda: {"bytes_limit": gigabytes * 10**9}
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert backend.Backend.detect().scale_tile(vehicle_count).tile_size == tile_size
    assert get_device_name() == f"MockGPU ({gigabytes} GB usable)"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the GPU is in use")
def test_a_gpu_without_a_jax_plugin_warns_with_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(backend.importlib.util, "find_spec", lambda name: None)
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    try:
        with pytest.warns(UserWarning, match=r'pip install "sf3d-jax\[cuda\]"'):
            sf3d.tune()
    finally:
        jax.config.update("jax_platforms", platforms)
