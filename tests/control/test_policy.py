"""Tests of neural policies: input features, warm starts and the recurrent network."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sf3d_jax import Actors, InputError, LaneClosure, Policy, Road, load_policy, load_recipe
from sf3d_jax.control.features import FeatureConfig, Features
from sf3d_jax.control.frenet_neighbors import MAX_SECTOR_GAP, SECTORS, find_sector_neighbors
from sf3d_jax.control.network import NeuralNetwork, elu
from sf3d_jax.control.policy import ACTOR_OUTPUT_COUNT, warm_start_policy
from sf3d_jax.sim.episode import build_observation, initialize_episode
from sf3d_jax.sim.observation import observe_state
from sf3d_jax.sim.scene.state import initialize_state

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

CLOSURE = LaneClosure()
SEEDS = np.arange(16)


@jax.jit
def compute_first_command(policy, mu, grade):
    """Return the command at the reference road's initial state, under `mu` and `grade`."""
    scene = CLOSURE.scene(SEEDS)
    episode = initialize_episode(scene, CLOSURE.condition(), policy, CLOSURE.task())
    condition = CLOSURE.condition(mu, grade).replace(mu=mu)
    observation = build_observation(scene, condition, policy, episode)
    command, _ = policy.act(observation, episode.controller_memory, scene.key)
    return jnp.stack([command.acceleration, command.steering])


def create_untrained_policy(preset):
    recipe = load_recipe(preset)
    network = NeuralNetwork(ACTOR_OUTPUT_COUNT, recipe.ppo.widths, recipe.ppo.memory)
    weights = network.initialize_parameters(len(recipe.inputs.names), jax.random.key(1))
    return Policy(weights, recipe.inputs, network)


@pytest.mark.parametrize("name", ["l0-s0", "l0c-s1", "l0t-s2", "l2-s0"])
def test_policy_without_preview_is_independent_of_the_condition(name):
    policy = load_policy(name)
    rng = np.random.default_rng(0)
    for mu, grade in rng.uniform((0.05, -0.1), (1.0, 0.1), (5, 2)).tolist():
        np.testing.assert_array_equal(
            compute_first_command(policy, mu, grade), compute_first_command(policy, 1.0, 0.0)
        )


def test_preview_policy_accelerates_less_on_ice_unless_the_sensor_range_is_zero():
    policy = load_policy("l1-s0")
    dry_command = compute_first_command(policy, 1.0, 0.0)
    assert compute_first_command(policy, 0.2, 0.0)[0].mean() < dry_command[0].mean() - 0.2
    np.testing.assert_allclose(
        compute_first_command(policy.sensing(range=0), 0.2, 0.0), dry_command, atol=1e-4
    )


@pytest.mark.parametrize("preset", ["l1", "l2"])
def test_warm_start_preserves_the_parent_actions(preset):
    parent = load_policy("l0-s0")
    child = warm_start_policy(create_untrained_policy(preset), parent)
    ice_command = compute_first_command(child, 0.2, 0.05)
    np.testing.assert_array_equal(ice_command, compute_first_command(child, 1.0, 0.0))
    # A matrix product with more inputs can sum its terms in a different order.
    np.testing.assert_allclose(ice_command, compute_first_command(parent, 0.2, 0.05), atol=1e-5)


def test_l1_has_the_published_architecture_and_twelve_preview_inputs():
    l0, l1 = load_policy("l0-s0"), load_policy("l1-s0")
    assert len(l1.inputs.names) - len(l0.inputs.names) == 12
    assert (l1.sensor.distances, l1.network.widths) == ((0, 5, 10, 20, 30, 40), (256, 128, 64))


def test_incompatible_parent_is_rejected():
    with pytest.raises(InputError, match="requires inputs that are missing from this run: mu@0"):
        warm_start_policy(create_untrained_policy("l0t"), load_policy("l1-s0"))
    with pytest.raises(InputError, match=r"has widths \[256, 128, 64\]"):
        warm_start_policy(
            create_untrained_policy({"ppo": {"widths": [8, 8]}}), load_policy("l0-s0")
        )


def test_sector_neighbors_match_a_brute_force_search():
    rng = np.random.default_rng(0)
    x, speed = rng.uniform(-140, -40, (12, 40)), rng.uniform(0, 3, (12, 40))
    lane = rng.integers(2, size=(12, 40))

    @jax.jit
    def compute_neighbors():
        actors = Actors.on_routes(CLOSURE.routes, lane, x + 150, speed, 1.0)
        scene = CLOSURE.scene(np.arange(40)).replace(actors=actors)
        return find_sector_neighbors(
            observe_state(scene, initialize_state(scene, CLOSURE.condition()))
        )

    gap, relative_speed = np.full((6, 12, 40), MAX_SECTOR_GAP), np.zeros((6, 12, 40))
    for ego, neighbor, world in np.ndindex(12, 12, 40):
        offset = x[neighbor, world] - x[ego, world]
        side = ["", "_right", "_left"][lane[neighbor, world] - lane[ego, world]]
        index = SECTORS.index(("ahead" if offset >= 0 else "behind") + side), ego, world
        if neighbor != ego and abs(offset) - 4.6 < gap[index]:
            gap[index], relative_speed[index] = (
                abs(offset) - 4.6,
                speed[neighbor, world] - speed[ego, world],
            )
    actual = compute_neighbors()
    np.testing.assert_allclose(actual.gap, gap, atol=1e-3)
    np.testing.assert_allclose(actual.speed, relative_speed, atol=1e-3)
    np.testing.assert_array_equal(
        actual.joins, (gap < MAX_SECTOR_GAP) & (np.arange(6) % 3 > 0)[:, None, None]
    )


def test_inputs_are_invariant_to_road_rotation_and_translation():
    policy = create_untrained_policy("robust")

    def encode_inputs(closure):
        scene, condition = closure.scene(SEEDS), closure.condition(0.3, 0.04)
        episode = initialize_episode(scene, condition, policy, closure.task())
        features = Features.from_observation(
            build_observation(scene, condition, policy, episode), jnp.zeros((2, 12, 16))
        )
        return policy.inputs.encode(features)

    roads = CLOSURE, LaneClosure(Road(heading=2.0, origin=(300, -200)))
    original_inputs, transformed_inputs = jax.jit(
        lambda: [encode_inputs(closure) for closure in roads]
    )()
    assert original_inputs.shape == (12, 16, len(policy.inputs.names))
    np.testing.assert_allclose(transformed_inputs, original_inputs, atol=5e-3)


def test_input_names_are_unique():
    names = FeatureConfig(preview=True, wheel_slip=True, last_action=True).names
    assert len(set(names)) == len(names)


def test_elu_and_its_derivative_match_jax():
    x = jnp.array([-200.0, -3.0, -1e-3, 0.0, 1e-3, 2.0, 200.0])
    for actual, expected in zip(
        *(jax.jvp(function, (x,), (x,)) for function in (elu, jax.nn.elu)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_gru_state_carries_across_calls_and_resets_between_episodes():
    network = NeuralNetwork(3, (8, 8), memory_size=4)
    key = jax.random.key(0)
    weights = jax.tree.map(lambda weight: weight + 0.1, network.initialize_parameters(5, key))
    inputs = jax.random.normal(key, (6, 2, 5))
    zero_memory = network.initialize_memory((2,))
    continue_mask = jnp.ones((6, 2), bool).at[2, 0].set(False)
    run_network = jax.jit(network.run)
    expected, _ = run_network(weights, inputs, zero_memory, continue_mask)
    memory = run_network(weights, inputs[:3], zero_memory, continue_mask[:3])[1]
    resumed_outputs, restarted_outputs = (
        run_network(weights, inputs[3:], state, continue_mask[3:])[0]
        for state in (memory, zero_memory)
    )
    np.testing.assert_allclose(resumed_outputs, expected[3:], atol=1e-6)
    np.testing.assert_allclose(restarted_outputs[:, 0], expected[3:, 0], atol=1e-6)
    assert np.abs(restarted_outputs[0, 1] - expected[3, 1]).max() > 1e-4
