"""Tune IDM's gains for ice by gradient descent, and test them on other worlds.

Give the number of steps as an argument.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sf3d_jax as sf3d

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 25
MU, SECONDS, WORLDS = 0.08, 12, 32
START = {"acceleration": 1.0, "deceleration": 3.0, "merge_slack": 0.25, "steering": 2.5}
sf3d.tune()
closure = sf3d.LaneClosure()


def driver(logs):
    gains = {name: START[name] * jnp.exp(log) for name, log in logs.items()}
    return sf3d.IDM(stanley=sf3d.Stanley(gain=gains.pop("steering")), **gains)


def cost(logs, seeds):
    scene, road = closure.scene(seeds), closure.condition(MU)
    end, risks = sf3d.rollout(
        scene, road, driver(logs), closure.task(), SECONDS, lambda now: sf3d.risk(scene, now.state)
    )
    return (risks.total.mean(axis=(0, 1)) - 1e-4 * end.outcome.distance.mean(axis=0)).sum()


@jax.jit
def direction(logs, seeds):
    """Each world has its own copy of the gains, and so its own gradient, which is normalised.

    A plain mean would follow the one world that is sliding into a crash.
    """
    each = jax.grad(cost)({name: jnp.full(WORLDS, log) for name, log in logs.items()}, seeds)
    size = jnp.sqrt(sum(slope**2 for slope in each.values()))
    return {
        name: (slope / jnp.maximum(size, jnp.quantile(size, 0.75))).mean()
        for name, slope in each.items()
    }


logs, adam = dict.fromkeys(START, jnp.zeros(())), optax.adam(0.02)
memory = adam.init(logs)
for step in range(STEPS):
    change, memory = adam.update(direction(logs, step * WORLDS + np.arange(WORLDS)), memory)
    logs = optax.apply_updates(logs, change)
print({name: round(START[name] * float(jnp.exp(log)), 2) for name, log in logs.items()})

drivers = {"idm": sf3d.IDM(), "tuned": driver(logs)}
results = sf3d.evaluate(controllers=drivers, conditions=[f"mu{MU}"], worlds=128, seed=50_000)
for cell in results.cells:
    print(cell.controller, cell.condition, f"{cell.passage:.3f} in {cell.mean_passage_time:.1f} s")
