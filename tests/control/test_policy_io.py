"""Tests of policy files and the built-in policies."""

import json
import pickle

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.control.policy_io import (
    BUILTIN_POLICY_DIRECTORY,
    list_builtin_policies,
    read_policy_file,
)
from sf3d_jax.core.hashing import compute_tree_digest

SEED_COUNTS = {"l0": 4, "l0c": 4, "l0t": 4, "l1": 4, "l2": 1, "robust": 1}


def write_modified_policy(tmp_path, arrays={}, **metadata):  # noqa: B006
    with np.load(BUILTIN_POLICY_DIRECTORY / "l1-s0.npz") as archive:
        stored_arrays = dict(archive) | arrays
    stored_arrays["description"] = json.dumps(
        json.loads(str(stored_arrays["description"])) | metadata
    )
    np.savez(
        tmp_path / "policy.npz",
        **{key: value for key, value in stored_arrays.items() if value is not None},
    )
    return tmp_path


def test_builtin_policies_match_the_current_preset_and_their_seed():
    names = [
        f"{preset}-s{seed}"
        for preset, seed_count in SEED_COUNTS.items()
        for seed in range(seed_count)
    ]
    assert set(names) <= set(list_builtin_policies())
    for name in list_builtin_policies():
        preset, seed = name.split("-s")
        provenance = read_policy_file(name)[1].made_by
        recipe = sf3d.load_recipe(preset, seed=seed)
        assert (
            sf3d.load_recipe(provenance["recipe"]).to_resolved_dict() == recipe.to_resolved_dict()
        )
        assert provenance["command"].startswith(f"sf3d train {preset} --seed {seed} --steps ")
        assert 0 <= provenance["decisions"] - recipe.steps < 128 * 32 * 6
    assert len({compute_tree_digest(sf3d.load_policy(name)) for name in names}) == len(names)


@pytest.mark.parametrize("prefixes", ["l1-s0", pytest.param(("l1", "l2"), marks=pytest.mark.slow)])
def test_builtin_policies_pass_the_benchmark_and_a_null_intervention_is_bit_identical(prefixes):
    names = [name for name in list_builtin_policies() if name.startswith(prefixes)]
    results = sf3d.evaluate(controllers=names, conditions=["mu1"], worlds=40, duration=35)
    assert min(cell.passage for cell in results.cells) >= 0.95
    final_x = results.vehicles["final_x"].to_numpy().reshape(len(names), 2, -1)
    np.testing.assert_array_equal(final_x[:, 0], final_x[:, 1])


def test_saved_policy_round_trips(tmp_path):
    policy = sf3d.load_policy("L1-S0").sensing(mu_noise=0.1, delay=0.3)
    sf3d.save_policy(tmp_path / "custom.npz", policy)
    loaded_policy = sf3d.load_policy(str(tmp_path / "custom.npz"))
    assert compute_tree_digest(loaded_policy) == compute_tree_digest(policy)
    assert jax.tree.structure(loaded_policy) == jax.tree.structure(policy)


def test_truncated_or_corrupted_file_is_rejected_or_loads_unchanged(tmp_path):
    data = (BUILTIN_POLICY_DIRECTORY / "l0-s0.npz").read_bytes()
    expected_digest = compute_tree_digest(sf3d.load_policy("l0-s0"))
    rng = np.random.default_rng(0)
    for byte_offset in [0, *rng.integers(len(data), size=20), len(data) - 30]:
        corrupt_data = (
            data[:byte_offset] + bytes([data[byte_offset] ^ 16]) + data[byte_offset + 1 :]
        )
        for content in (data[:byte_offset], corrupt_data):
            (tmp_path / "policy.npz").write_bytes(content)
            try:
                assert compute_tree_digest(sf3d.load_policy(tmp_path)) == expected_digest
            except sf3d.InputError as error:
                assert "policy.npz: is corrupt" in str(error)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inputs": {}}, "do not match the inputs that this version .* differ in grade@0"),
        ({"format_version": 2}, "format version 2; upgrade"),
        ({"widths": [256, 128, 32]}, r"layer2/bias must have shape \(32,\), got \(64,\)"),
        ({"arrays": {"output/bias": None}}, "output/bias is missing"),
        ({"arrays": {"output/bias": np.full(4, np.nan, np.float32)}}, "finite float32"),
    ],
)
def test_incompatible_file_is_rejected(tmp_path, overrides, message):
    with pytest.raises(sf3d.InputError, match=message):
        sf3d.load_policy(write_modified_policy(tmp_path, **overrides))


def test_loading_never_unpickles(tmp_path):
    class PickleSentinel:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "pickled.npz").write_bytes(pickle.dumps(PickleSentinel()))
    write_modified_policy(tmp_path, {"output/bias": np.array([PickleSentinel()])})
    for name in ("pickled.npz", "policy.npz"):
        with pytest.raises(sf3d.InputError, match="is not a policy file"):
            sf3d.load_policy(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_directory_with_a_builtin_policy_name_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "l0-s0").mkdir()
    write_modified_policy(tmp_path / "l0-s0")
    with pytest.raises(sf3d.InputError, match=r"pass \./l0-s0"):
        sf3d.load_policy("l0-s0")
    assert sf3d.load_policy("./l0-s0").sensor is not None


def test_saving_batched_weights_is_rejected(tmp_path):
    batch = jax.tree.map(lambda layer: layer[None], sf3d.load_policy("l0-s0"))
    with pytest.raises(
        sf3d.InputError, match=r"layer0/bias must have shape \(256,\), got \(1, 256\)"
    ):
        sf3d.save_policy(tmp_path / "batch.npz", batch)
    assert not list(tmp_path.iterdir())
