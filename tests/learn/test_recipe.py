"""Tests of training recipe parsing, presets and validation."""

from pathlib import Path

import jax
import pytest

from sf3d_jax import InputError, load_recipe
from sf3d_jax.learn.presets import TRAINING_PRESETS


@pytest.mark.parametrize("preset", TRAINING_PRESETS)
def test_resolved_recipe_round_trips(preset):
    resolved_recipe = load_recipe(preset, seed=3).to_resolved_dict()
    assert load_recipe(resolved_recipe).to_resolved_dict() == resolved_recipe


def test_fine_tuning_presets_differ_only_in_the_ablated_keys():
    l0c, l0t, l1 = (load_recipe(name, seed=2).to_resolved_dict() for name in ("l0c", "l0t", "l1"))

    def diff_keys(left, right):
        return {key for key in left if left[key] != right[key]} - {"preset"}

    assert (diff_keys(l0c, l0t), diff_keys(l0t, l1)) == ({"surfaces"}, {"inputs"})
    assert diff_keys(load_recipe("l0", seed=2).to_resolved_dict(), l0c) <= {"parent", "steps"}
    assert (l1["surfaces"]["patch_mu"], l1["surfaces"]["road_mu"]) == ([0.2, 0.7], [0.35, 0.8])
    assert load_recipe("l1", seed=2).parent_name == "l0-s2"


def test_file_overrides_its_preset_and_keywords_override_the_file(tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "Preset: L1\nsteps: 2e6\nsurfaces: {hills: 0}\ninputs: {preview: off}\n"
        "rewards:\n  Off route: -1\n  jerk:\nseed: 4"
    )
    recipe = load_recipe(tmp_path / "custom.yaml", seed=1, steps=None)
    assert (recipe.seed, recipe.steps, recipe.inputs.preview) == (1, 2_000_000, None)
    assert (recipe.surfaces.hills, recipe.surfaces.band) == (0, load_recipe("l1").surfaces.band)
    assert recipe.rewards == {"off_route": -1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": "20.000"}, "expected a number such as 20000000"),
        ({"steps": "1.2345k"}, "steps: should be a valid integer"),
        ({"ppo": {"memory": 8, "horizon": 20}}, "multiple of unroll"),
        ({"preset": "l1", "surfaces": {"lane_patch": 0.4}}, r"preset l1: surfaces: band \(0.45"),
        ({"preset": "l1", "inputs": {"preview": None}}, "expected true or false"),
        ({"preset": "l1", "parent": None}, "expected a policy or none"),
        ({"steps": "1e12"}, "increase ppo.worlds"),
        ({"steps": "0"}, "steps: should be greater"),
        ({"preset": "l4"}, "unknown preset 'l4'"),
        ({"learning_rate": 1}, r"expected the nested form ppo: \{learning_rate"),
        ({"rewards": {"crowdng": 1}}, "did you mean 'crowding'"),
        ({"surfaces": {"band": 0.8, "whole_road": 0.8}}, "sum to at most 1"),
        ({"scenes": {"agents": 7}}, "at most vehicles"),
        ({"ppo": {"worlds": 10**7}}, "over the limit"),
        ({"inputs": {"preview": {"delay": "nan"}}}, "delay: should be a finite number"),
    ],
)
def test_invalid_recipe_raises_an_error_that_names_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe(settings)


def test_custom_reward_is_imported_by_path_and_named_in_its_errors(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_terms.py").write_text(
        "valid = lambda context: context.advance\ninvalid = lambda context: context.missing"
    )

    def get_terms(name):
        env = load_recipe({"rewards": {name: 0.5}}).environment()
        return jax.eval_shape(env.reset, jax.random.key(0))[1].terms

    assert get_terms("my_terms:valid")["my_terms:valid"].shape == (6,)
    with pytest.raises(InputError, match=r"reward 'my_terms:invalid': AttributeError.*line 2"):
        get_terms("my_terms:invalid")


def test_example_recipes_load():
    files = list((Path(__file__).parents[2] / "configs/training").glob("*.yaml"))
    assert files
    for file in files:
        assert (
            load_recipe(file).to_resolved_dict()
            != load_recipe(load_recipe(file).preset).to_resolved_dict()
        )


@pytest.mark.parametrize("value", ["2e7", "20M", "20 m", "20,000,000", "20_000_000", "0.02G", 2e7])
def test_steps_accepts_separators_exponents_and_suffixes(value):
    assert load_recipe(steps=value).steps == 20_000_000


def test_directory_with_a_preset_name_is_ambiguous_as_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "l0").mkdir()
    assert load_recipe("l1", seed=2).parent_name == "l0-s2"
    (tmp_path / "l0/policy.npz").touch()
    with pytest.raises(InputError, match=r"--from \./l0 for the directory, or --from l0-s2"):
        _ = load_recipe("l1", seed=2).parent_name
