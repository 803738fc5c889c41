"""Tune IDM's gains for ice by gradient descent, and evaluate them on held-out worlds.

The optional argument is the number of optimization steps.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sf3d_jax as sf3d

STEP_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 25
MU = 0.08
ROLLOUT_SECONDS = 12
WORLD_COUNT = 32
INITIAL_GAINS = {"acceleration": 1.0, "deceleration": 3.0, "merge_slack": 0.25, "steering": 2.5}
sf3d.tune()
closure = sf3d.LaneClosure()


def build_controller(log_gains):
    gains = {name: INITIAL_GAINS[name] * jnp.exp(log_gain) for name, log_gain in log_gains.items()}
    return sf3d.IDM(stanley=sf3d.Stanley(gain=gains.pop("steering")), **gains)


def compute_loss(log_gains, seeds):
    scene = closure.scene(seeds)
    condition = closure.condition(MU)
    episode, risks = sf3d.rollout(
        scene,
        condition,
        build_controller(log_gains),
        closure.task(),
        ROLLOUT_SECONDS,
        lambda current_episode: sf3d.risk(scene, current_episode.state),
    )
    return (risks.total.mean(axis=(0, 1)) - 1e-4 * episode.outcome.distance.mean(axis=0)).sum()


@jax.jit
def compute_gradient(log_gains, seeds):
    """Return the mean of the rescaled per-world gradients with respect to `log_gains`.

    Each gradient is divided by the larger of its norm and the 75th percentile of all norms.
    Otherwise a single world that skids into a collision would dominate the mean.
    """
    gradients = jax.grad(compute_loss)(
        {name: jnp.full(WORLD_COUNT, log_gain) for name, log_gain in log_gains.items()}, seeds
    )
    norm = jnp.sqrt(sum(gradient**2 for gradient in gradients.values()))
    return {
        name: (gradient / jnp.maximum(norm, jnp.quantile(norm, 0.75))).mean()
        for name, gradient in gradients.items()
    }


log_gains = dict.fromkeys(INITIAL_GAINS, jnp.zeros(()))
adam = optax.adam(0.02)
optimizer_state = adam.init(log_gains)
for step in range(STEP_COUNT):
    updates, optimizer_state = adam.update(
        compute_gradient(log_gains, step * WORLD_COUNT + np.arange(WORLD_COUNT)), optimizer_state
    )
    log_gains = optax.apply_updates(log_gains, updates)
print(
    {
        name: round(INITIAL_GAINS[name] * float(jnp.exp(log_gain)), 2)
        for name, log_gain in log_gains.items()
    }
)

controllers = {"idm": sf3d.IDM(), "tuned": build_controller(log_gains)}
results = sf3d.evaluate(controllers=controllers, conditions=[f"mu{MU}"], worlds=128, seed=50_000)
for cell in results.cells:
    print(cell.controller, cell.condition, f"{cell.passage:.3f} in {cell.mean_passage_time:.1f} s")
