"""Adapt a dry-road policy to slippery roads: by gradients through the physics, and by PPO.

Both get the same worlds, rewards and processor time, compiling apart. The analytic method
differentiates the reward of the next 1.6 s, and has no critic. Give the seconds as an argument.
"""

import sys
import time

import jax
import jax.numpy as jnp
import optax

import sf3d_jax as sf3d
from sf3d_jax.control.policy import concentrations
from sf3d_jax.learn.surfaces import Surfaces

SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 30.0
WORLDS, HORIZON = 32, 16
sf3d.tune()
ppo = sf3d.load_recipe("l0c", surfaces={"whole_road": 0.7}).algorithm()
env, parent = ppo.env, sf3d.load_policy("l0-s0")
adam = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-4)), 10**6)


@jax.custom_vjp
def tamed(action):
    """Limits the gradient that each action receives, or one skid would decide the whole step."""
    return action


tamed.defvjp(lambda action: (action, None), lambda _, slope: (jnp.clip(slope, -1.0, 1.0),))


def loss(weights, worlds):
    @jax.checkpoint
    def step(worlds, _):
        state, seen = worlds
        outputs, _ = parent.network.run(weights, seen.observation[None], None, seen.active[None])
        alpha, beta = concentrations(outputs[0])
        state, seen = env.step(state, tamed(2 * alpha / (alpha + beta) - 1))
        return (state, seen), seen.reward.sum()

    worlds, rewards = jax.lax.scan(step, worlds, length=HORIZON)
    return -rewards.sum(), worlds


def analytic_update(carry):
    weights, memory, worlds = carry
    slope, worlds = jax.grad(loss, has_aux=True)(weights, worlds)
    change, memory = adam.update(slope, memory)
    return optax.apply_updates(weights, change), memory, worlds


def train(update, carry):
    program = jax.jit(update, compiler_options=sf3d.compiler_options()).lower(carry).compile()
    started, updates = time.process_time(), 0
    while time.process_time() - started < SECONDS:
        carry, updates = jax.block_until_ready(program(carry)), updates + 1
    return carry, updates


def report(label, policy):
    roads = {"dry": Surfaces(), "mu 0.35": Surfaces(whole_road=1, road_mu=0.35)}
    scores = sf3d.develop(policy, 128, surfaces=roads)
    lines = (f"{s.surface}: {s.success:.3f} succeed, {s.failure:.3f} fail" for s in scores)
    print(f"{label:<24}", "; ".join(lines), flush=True)


report("l0-s0", parent)
key = jax.random.key(0)
worlds = jax.jit(env.reset)(jax.random.split(key, WORLDS))
(weights, *_), updates = train(analytic_update, (parent.weights, adam.init(parent.weights), worlds))
report(f"analytic, {updates} updates", parent.replace(weights=weights))
state, updates = train(lambda state: ppo.update(state)[0], jax.jit(ppo.init)(key, parent))
report(f"PPO, {updates} updates", ppo.policy(state))
