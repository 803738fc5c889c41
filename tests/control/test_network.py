"""Tests of the set encoder, and of goal-task recipes and policy files."""

import json

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.control.features import FeatureConfig
from sf3d_jax.control.network import NeuralNetwork, SetEncoder, max_pool
from sf3d_jax.control.policy import ACTOR_OUTPUT_COUNT, warm_start_policy
from sf3d_jax.core.hashing import compute_tree_digest

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

RNG = np.random.default_rng(0)
SIGHT = {"points": 5, "neighbours": 3}


def create_random_policy(members=(6, 7), **inputs):
    inputs = FeatureConfig.parse({"goal": SIGHT} | inputs)
    network = NeuralNetwork(
        ACTOR_OUTPUT_COUNT, (8, 8), encoder=SetEncoder(inputs.set_shapes, (4,), members)
    )
    shapes = jax.eval_shape(
        lambda: network.initialize_parameters(len(inputs.names), jax.random.key(0))
    )
    weights = jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(np.float32) / 2, shapes)
    return sf3d.Policy(weights, inputs, network)


def compute_outputs(policy, *input_groups):
    inputs = np.concatenate(
        [input_group.reshape(len(input_group), -1) for input_group in input_groups], axis=1
    )
    return jax.jit(policy.network.run)(policy.weights, inputs[None], None)[0][0]


POLICY = create_random_policy()
EGO, POINTS, NEIGHBORS = (RNG.normal(size=(20, *shape)) for shape in [(9,), (5, 9), (3, 11)])
POINTS[..., 0], NEIGHBORS[..., 0] = RNG.random((20, 5)) < 0.7, RNG.random((20, 3)) < 0.4


def test_network_max_pools_the_unmasked_set_members():
    def apply_layer(name, x):
        return x @ POLICY.weights[name]["kernel"] + POLICY.weights[name]["bias"]

    def compute_elu(x):
        return np.where(x > 0, x, np.expm1(x))

    def encode_set(name, members):
        embeddings = apply_layer(
            f"{name}_1", apply_layer(f"{name}_0", members[members[:, 0] == 1]).clip(0)
        ).clip(0)
        return embeddings.max(axis=0) if len(embeddings) else np.zeros(7)

    encoded_inputs = [
        np.r_[
            compute_elu(apply_layer("ego0", ego)),
            encode_set("set0", points),
            encode_set("set1", neighbors),
        ]
        for ego, points, neighbors in zip(EGO, POINTS, NEIGHBORS, strict=True)
    ]
    expected_outputs = apply_layer(
        "output",
        compute_elu(
            apply_layer("layer1", compute_elu(apply_layer("layer0", np.array(encoded_inputs))))
        ),
    )
    assert not NEIGHBORS[..., 0].any(axis=1).all()
    np.testing.assert_allclose(
        compute_outputs(POLICY, EGO, POINTS, NEIGHBORS), expected_outputs, atol=1e-4
    )


def test_output_is_invariant_to_member_order_and_masked_values():
    def perturb_members(members):
        scaled_members = np.where(members[..., :1] == 0, members * 100, members)
        return np.array([RNG.permutation(row) for row in scaled_members])

    actual_outputs = compute_outputs(
        POLICY, EGO, perturb_members(POINTS), perturb_members(NEIGHBORS)
    )
    np.testing.assert_allclose(
        actual_outputs, compute_outputs(POLICY, EGO, POINTS, NEIGHBORS), atol=1e-5
    )


def test_max_pool_gradient_matches_the_builtin_maximum():
    def compute_gradient(apply_pooling):
        return jax.jit(jax.grad(lambda x: (apply_pooling(x) * EGO).sum()))(
            POINTS.swapaxes(0, 1) - 1.5
        )

    np.testing.assert_array_equal(
        compute_gradient(max_pool), compute_gradient(lambda x: jax.nn.relu(x).max(axis=0))
    )


def test_warm_start_with_weather_inputs_preserves_the_parent_outputs():
    child = warm_start_policy(create_random_policy(weather=True), POLICY)
    actual_outputs = compute_outputs(child, EGO, RNG.normal(size=(20, 4)), POINTS, NEIGHBORS)
    np.testing.assert_allclose(
        actual_outputs, compute_outputs(POLICY, EGO, POINTS, NEIGHBORS), atol=1e-5
    )
    with pytest.raises(sf3d.InputError, match=r"the parent has the encoder .*\[6, 7\]"):
        warm_start_policy(create_random_policy(members=(6, 8)), POLICY)


def test_goal_policy_round_trips_and_other_policies_store_no_goal_keys(tmp_path):
    policy = create_random_policy(period=2)
    sf3d.save_policy(tmp_path / "goal.npz", policy)
    loaded_policy = sf3d.load_policy(tmp_path / "goal.npz")
    assert compute_tree_digest(loaded_policy) == compute_tree_digest(policy)
    assert (loaded_policy.network, loaded_policy.period) == (policy.network, 2)

    sf3d.save_policy(tmp_path / "l1.npz", sf3d.load_policy("l1-s0"))
    with np.load(tmp_path / "l1.npz") as archive:
        text = str(archive["description"]) + json.dumps(sf3d.load_recipe("l1").to_resolved_dict())
    assert not [key for key in ("goal", "period", "encoder", "maps") if key in text]


def test_explicit_key_overrides_the_goal_preset_even_if_it_equals_the_default():
    recipe = sf3d.load_recipe({"preset": "goal", "inputs": {"period": 6}})
    assert (recipe.inputs.period, recipe.inputs.goal) == (6, sf3d.Sight())


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("goal", {"surfaces": {"band": 0.5}}, "surfaces.band: does not apply to the goal task"),
        ("goal", {"rewards": {"pace": 1}}, "rewards.pace: does not apply"),
        ("goal", {"scenes": {"merge": 1}}, "scenes.merge: does not apply"),
        ("goal", {"inputs": {"goal": {"points": 0}}}, "points: should be greater"),
        ("goal", {"maps": {"files": "no/such/directory"}}, "no/such/directory"),
        ("l0", {"maps": {"files": "town.xodr"}}, "maps.files: applies only to the goal task"),
        ("l0", {"rewards": {"idle": 1}}, "rewards.idle: applies only to"),
    ],
)
def test_invalid_recipe_raises_an_error_that_names_the_key(preset, settings, message):
    with pytest.raises(sf3d.InputError, match=message):
        sf3d.load_recipe(preset, **settings).environment()
