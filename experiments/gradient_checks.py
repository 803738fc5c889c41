"""Measure the time and memory of a long-horizon gradient, and check that it is finite.

    python experiments/gradient_checks.py [--tiles 16]

Also times a simple gradient: of the distance over 6 s with respect to friction.
"""

import argparse
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sf3d_jax as sf3d

WORLD_COUNT, TILE_COUNT, ROLLOUT_SECONDS = 64, 16, 66
SIMPLE_SECONDS, SIMPLE_REPEAT_COUNT = 6, 5
sf3d.tune()
closure = sf3d.LaneClosure()


def compute_cost(
    inputs: dict[str, jax.Array], seeds: jax.Array, seconds: float = ROLLOUT_SECONDS
) -> tuple[jax.Array, jax.Array]:
    scene = closure.scene(seeds)
    road = closure.condition(inputs["mu"], inputs["grade"])
    actors = scene.actors.replace(speed=scene.actors.speed + inputs["speed"])
    scene = scene.replace(actors=actors, vehicle=sf3d.Vehicle(mass=inputs["mass"][None]))
    controller = sf3d.IDM(acceleration=inputs["acceleration"])
    final_episode, risks = sf3d.rollout(
        scene,
        road,
        controller,
        closure.task(),
        seconds,
        lambda episode: sf3d.risk(scene, episode.state).total.sum(),
    )
    return risks.mean() + final_episode.outcome.distance.mean(), ~final_episode.outcome.valid.all(
        axis=0
    )


def sample_inputs(tile_index: int) -> tuple[dict[str, jax.Array], np.ndarray]:
    sample_uniform = np.random.default_rng(tile_index).uniform
    inputs = {
        "mu": np.exp(sample_uniform(np.log(0.03), 0, WORLD_COUNT)),
        "grade": sample_uniform(-0.08, 0.04, WORLD_COUNT),
        "speed": sample_uniform(0, 5, WORLD_COUNT),
        "mass": sample_uniform(1300, 2000, WORLD_COUNT),
        "acceleration": sample_uniform(1, 3, WORLD_COUNT),
    }
    return jax.tree.map(jnp.asarray, inputs), tile_index * WORLD_COUNT + np.arange(WORLD_COUNT)


def compute_distance(mu: jax.Array, scene: sf3d.Scene) -> tuple[jax.Array, None]:
    final_episode, _ = sf3d.rollout(
        scene, closure.condition(mu), sf3d.IDM(), closure.task(), SIMPLE_SECONDS
    )
    return final_episode.outcome.distance.mean(), None


def time_gradient(label: str, function: Callable[..., Any], batches: Sequence[tuple]) -> list[Any]:
    """Print the mean time of `function` and of its gradient, and return each batch's gradient."""
    programs = [
        jax.jit(variant, compiler_options=sf3d.compiler_options()).lower(*batches[0]).compile()
        for variant in (function, jax.grad(function, has_aux=True))
    ]
    durations = np.zeros(2)
    gradients = []
    for arguments in batches:
        for index, program in enumerate(programs):
            start_time = time.perf_counter()
            result = jax.device_get(program(*arguments))
            durations[index] += time.perf_counter() - start_time
        gradients.append(result)
    forward_seconds, reverse_seconds = durations / len(batches)
    print(
        f"{label}: {forward_seconds:.2f} s forward and {reverse_seconds:.2f} s with the gradient",
        end=": ",
    )
    print(f"{reverse_seconds / forward_seconds:.1f} x", flush=True)
    return gradients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiles", type=int, default=TILE_COUNT, help=f"number of tiles of {WORLD_COUNT} worlds"
    )
    tile_count = parser.parse_args().tiles
    if tile_count < 1:
        parser.error(f"--tiles must be at least 1, got {tile_count}")

    results = time_gradient(
        "Five inputs", compute_cost, [sample_inputs(tile_index) for tile_index in range(tile_count)]
    )
    finite_count = sum(
        np.isfinite(list(gradient.values())).all(axis=0).sum() for gradient, _ in results
    )
    failure_count = sum(failed.sum() for _, failed in results)
    print(f"Finite in {finite_count} of {tile_count * WORLD_COUNT} worlds", end=", ")
    print(f"of which {failure_count} have a failure")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")

    arguments = jnp.full(WORLD_COUNT, 0.3), jax.jit(closure.scene)(np.arange(WORLD_COUNT))
    time_gradient("Friction only", compute_distance, [arguments] * SIMPLE_REPEAT_COUNT)


if __name__ == "__main__":
    main()
