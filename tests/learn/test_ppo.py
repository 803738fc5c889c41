"""Tests of PPO: advantages, the action distribution, masking and recurrent training."""

from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sf3d_jax import PPO, load_recipe
from sf3d_jax.control.policy import concentrations
from sf3d_jax.learn import action_distribution
from sf3d_jax.learn.ppo import PPOBatch
from sf3d_jax.learn.transitions import compute_advantages

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")


def test_advantages_bootstrap_at_a_truncation_and_not_at_a_termination():
    # An episode of two steps, the reset step, and one step of the next episode.
    active_mask = np.array([1, 1, 0, 1], bool)[:, None].repeat(2, 1)
    time_step = SimpleNamespace(
        reward=jnp.array([1.0, 2.0, 0.0, 4.0])[:, None],
        terminated=jnp.zeros((4, 2), bool).at[1, 0].set(True),
    )
    values = jnp.array([10.0, 20.0, 30.0, 40.0, 50.0])[:, None].repeat(2, 1)
    returns = np.array([[1 + 0.5 * 2, 1 + 0.5 * 2 + 0.25 * 30], [2, 2 + 15], [30, 30], [29, 29]])
    np.testing.assert_allclose(
        compute_advantages(time_step, active_mask, values, 0.5, 1.0), returns - values[:-1]
    )
    np.testing.assert_allclose(
        compute_advantages(time_step, active_mask, values, 0.5, 0.0)[0], 1 + 10 - 10
    )


def test_distribution_matches_scipy_beta_even_at_extreme_outputs():
    outputs = jnp.array([[0.0, 1.0, -3.0, 2.0], [50.0, -50.0, 50.0, -50.0]])[:, None].repeat(
        4000, 1
    )
    samples = jax.jit(action_distribution.sample_actions)(
        outputs, jax.random.split(jax.random.key(0), 4000)
    )
    reference = stats.beta(*(np.float64(parameter) for parameter in concentrations(outputs)))
    assert stats.kstest(reference.cdf(samples).ravel(), "uniform").pvalue > 0.001
    log_prob = jax.jit(action_distribution.compute_log_prob)(outputs, samples)
    np.testing.assert_allclose(log_prob, reference.logpdf(samples).sum(-1), atol=5e-3)
    entropy = jax.jit(action_distribution.compute_entropy)(outputs)
    np.testing.assert_allclose(entropy, reference.entropy().sum(-1), atol=5e-3)


@pytest.fixture(scope="module")
def memory_task():
    """Return recurrent PPO, a batch whose target is an earlier input, and a training function."""
    config = {"worlds": 64, "horizon": 8, "unroll": 4, "memory": 8, "minibatches": 4, "epochs": 100}
    config |= {"widths": [8, 8], "critic_widths": [16, 16], "learning_rate": 0.01}
    ppo = load_recipe({"ppo": config, "scenes": {"vehicles": 5}}).algorithm()
    learner = jax.jit(lambda key: ppo.init(key).learner)(jax.random.key(0)).replace(
        budget_fraction=0.1
    )
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, 1, 5, 64))
    sequence_step = np.arange(8)[:, None, None] % 4
    target = signs.repeat(4, 1).reshape(8, 5, 64) * 3
    observation = np.zeros((8, 5, 64, len(ppo.env.inputs.names)))
    observation[..., 0] = target * (sequence_step == 0)
    zero = np.zeros((8, 5, 64))
    memory = np.zeros((8, 5, 64, 8))
    samples = np.full((8, 5, 64, 2), 0.5)
    memories = {"actor": memory, "critic": memory}
    batch = PPOBatch(observation, zero == 0, samples, zero, zero, (target,), memories)
    train_weights = jax.jit(
        lambda batch: ppo.run_epochs(learner, batch, lambda tree: tree)[0].weights
    )
    return ppo, batch, train_weights


def test_gru_learns_a_target_that_depends_on_an_earlier_input(memory_task):
    ppo, batch, train_weights = memory_task
    critic = ppo.networks["critic"]
    values, _ = critic.run(
        train_weights(batch)["critic"], batch.observation[:4], batch.memory["critic"][0]
    )
    np.testing.assert_allclose(values[3, ..., 0], batch.value_targets[0][3] / 3, atol=0.1)


def test_inactive_samples_do_not_affect_the_weights(memory_task):
    _, batch, train_weights = memory_task
    active_mask = batch.active.copy()
    active_mask[:, 2] = False

    def train_with_fill(fill_value):
        fields = {
            name: np.where(active_mask, getattr(batch, name), fill_value)
            for name in ("advantage", "log_prob")
        }
        fields["value_targets"] = (np.where(active_mask, batch.value_targets[0], fill_value),)
        return train_weights(batch.replace(active=active_mask, **fields))

    chex.assert_trees_all_equal(train_with_fill(0.0), train_with_fill(-1e4))


@pytest.mark.slow
def test_recurrent_update_reproduces_rollout_log_probs_across_resets_under_vmap():
    config = {"worlds": 4, "horizon": 8, "unroll": 4, "memory": 4, "widths": [8, 8]}
    ppo = load_recipe("l2", ppo=config, seconds=0.5, scenes={"vehicles": 2}).algorithm()

    def run_updates(ppo, key, learning_rate):
        state = ppo.init(key)
        ppo = ppo.replace(learning_rate=learning_rate)
        # Offset the zero-initialized weights, or the GRU would not affect the output.
        weights = jax.tree.map(lambda layer: layer + 0.3, state.learner.weights)
        state = state.replace(learner=state.learner.replace(weights=weights, budget_fraction=0.5))
        return jax.lax.scan(lambda carry, _: PPO.update(ppo, carry), state, length=2)[1]

    keys = jax.random.split(jax.random.key(0), 2)
    metrics = jax.jit(jax.vmap(run_updates, (None, 0, 0)))(ppo, keys, jnp.array([0.0, 0.01]))
    assert (metrics.episode_count > 4).all()
    assert metrics.losses["kl"][0].max() < 1e-6 < 1e-4 < metrics.losses["kl"][1].min()
