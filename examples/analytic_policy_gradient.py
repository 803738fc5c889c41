"""Fine-tune a dry-road policy for low friction with analytic policy gradients and with PPO.

Both methods use the same worlds, rewards and CPU time, excluding compilation. The analytic method
differentiates the reward over 1.6 s without a critic. The optional argument is the CPU time (s).
"""

import sys
import time

import jax
import jax.numpy as jnp
import optax

import sf3d_jax as sf3d
from sf3d_jax.control.policy import concentrations
from sf3d_jax.learn.surfaces import Surfaces

TRAINING_SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
WORLD_COUNT, HORIZON = 32, 16
sf3d.tune()
ppo = sf3d.load_recipe("l0c", surfaces={"whole_road": 0.7}).algorithm()
env = ppo.env
parent = sf3d.load_policy("l0-s0")
adam = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-4)), 10**6)


@jax.custom_vjp
def clip_gradient(action):
    """Return `action` and clip its gradient, so that a single skid cannot dominate an update."""
    return action


clip_gradient.defvjp(
    lambda action: (action, None), lambda _, gradient: (jnp.clip(gradient, -1.0, 1.0),)
)


def compute_loss(weights, worlds):
    @jax.checkpoint
    def step_environment(worlds, _):
        state, time_step = worlds
        outputs, _ = parent.network.run(
            weights, time_step.observation[None], None, time_step.active[None]
        )
        alpha, beta = concentrations(outputs[0])
        state, time_step = env.step(state, clip_gradient(2 * alpha / (alpha + beta) - 1))
        return (state, time_step), time_step.reward.sum()

    worlds, rewards = jax.lax.scan(step_environment, worlds, length=HORIZON)
    return -rewards.sum(), worlds


def apply_analytic_update(carry):
    weights, optimizer_state, worlds = carry
    gradient, worlds = jax.grad(compute_loss, has_aux=True)(weights, worlds)
    weight_updates, optimizer_state = adam.update(gradient, optimizer_state)
    return optax.apply_updates(weights, weight_updates), optimizer_state, worlds


def train_policy(apply_update, carry):
    compiled_update = (
        jax.jit(apply_update, compiler_options=sf3d.compiler_options()).lower(carry).compile()
    )
    start_time = time.process_time()
    update_count = 0
    while time.process_time() - start_time < TRAINING_SECONDS:
        carry = jax.block_until_ready(compiled_update(carry))
        update_count += 1
    return carry, update_count


def print_scores(label, policy):
    surfaces = {"dry": Surfaces(), "mu 0.35": Surfaces(whole_road=1, road_mu=0.35)}
    scores = sf3d.develop(policy, 128, surfaces=surfaces)
    lines = (f"{row.surface}: {row.success:.3f} succeed, {row.failure:.3f} fail" for row in scores)
    print(f"{label:<24}", "; ".join(lines), flush=True)


print_scores("l0-s0", parent)
key = jax.random.key(0)
worlds = jax.jit(env.reset)(jax.random.split(key, WORLD_COUNT))
(weights, *_), update_count = train_policy(
    apply_analytic_update, (parent.weights, adam.init(parent.weights), worlds)
)
print_scores(f"analytic, {update_count} updates", parent.replace(weights=weights))
state, update_count = train_policy(
    lambda state: ppo.update(state)[0], jax.jit(ppo.init)(key, parent)
)
print_scores(f"PPO, {update_count} updates", ppo.policy(state))
