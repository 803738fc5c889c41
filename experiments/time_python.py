"""Time `jit`, `vmap` and `grad` of a rollout, for docs/benchmarks/performance.md."""

import jax
import numpy as np
from timing import print_vmap_ratios, time_function

import sf3d_jax as sf3d

ROLLOUT_SECONDS, MU = 33, 0.18
closure = sf3d.LaneClosure()


def compute_distance(mu: float, seeds: jax.Array) -> jax.Array:
    scene = closure.scene(seeds)
    road = closure.condition(mu)
    final_episode, _ = sf3d.rollout(scene, road, sf3d.IDM(), closure.task(), ROLLOUT_SECONDS)
    return final_episode.outcome.distance.sum()


def print_rate(label: str, seeds: np.ndarray) -> None:
    compile_seconds, run_seconds = time_function(compute_distance, MU, seeds)
    million_steps_per_second = (
        seeds.size * closure.traffic.vehicles * ROLLOUT_SECONDS * 60 / run_seconds / 1e6
    )
    print(
        f"{label:<28}{million_steps_per_second:10.2f} M vehicle-steps/s, "
        f"compiled in {compile_seconds:.0f} s"
    )


print_rate("1 world", np.array(0))
print_rate("64 worlds", np.arange(64))
print_rate("1,024 worlds", np.arange(1024))

compute_distances = jax.vmap(compute_distance, (None, 0))
mapped_gradients = {
    "grad(vmap(rollout))": jax.grad(lambda mu, seeds: compute_distances(mu, seeds).sum()),
    "vmap(grad(rollout))": jax.vmap(jax.grad(compute_distance), (None, 0)),
}
print_vmap_ratios(compute_distance, {"vmap(rollout)": compute_distances}, MU, np.arange(64))
print_vmap_ratios(jax.grad(compute_distance), mapped_gradients, MU, np.arange(64))
