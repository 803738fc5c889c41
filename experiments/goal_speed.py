"""Measure the goal task's agent-steps per second, for docs/benchmarks/performance.md."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import sf3d_jax as sf3d
from sf3d_jax.core.arrays import remove_weak_types
from sf3d_jax.learn.transitions import collect_transitions

WORLD_COUNT, SLOT_COUNT, TILE_SIZE, MEASUREMENT_SECONDS = 256, 16, 64, 6.0
SOURCE_RECIPE = Path(__file__).parents[1] / "configs/training/goal_source.yaml"
PAPER_INPUTS = {"goal": {"points": 350, "spacing": 0.5, "radius": 10, "neighbours": 24}}
BENCHMARK_OVERRIDES = {"ppo": {"horizon": 2}, "maps": {"count": 20, "casts": WORLD_COUNT}}
RECIPES = {
    "`goal`": partial(sf3d.load_recipe, "goal", ppo={"worlds": WORLD_COUNT}),
    "corrected release": partial(sf3d.load_recipe, SOURCE_RECIPE, **BENCHMARK_OVERRIDES),
    "paper": partial(sf3d.load_recipe, SOURCE_RECIPE, inputs=PAPER_INPUTS, **BENCHMARK_OVERRIDES),
}


def measure_rate(run_step: Callable[[Any], Any], state: Any, steps_per_call: int) -> float:
    """Return actor slot steps per second, after one call to compile and one to warm up."""
    state = jax.block_until_ready(run_step(run_step(state)))
    start_time = time.perf_counter()
    call_count = 0
    while (elapsed_seconds := time.perf_counter() - start_time) < MEASUREMENT_SECONDS:
        state = jax.block_until_ready(run_step(state))
        call_count = call_count + 1
    return call_count * steps_per_call * WORLD_COUNT * SLOT_COUNT / elapsed_seconds


def step_environment(ppo: sf3d.PPO, policy: sf3d.Policy, runner: Any) -> Any:
    env, result = ppo.env.step(runner.env_state, jnp.zeros((SLOT_COUNT, TILE_SIZE, 2)))
    return remove_weak_types(
        (runner.replace(env_state=env, observation=result.observation), result)
    )


def step_with_policy(ppo: sf3d.PPO, policy: sf3d.Policy, runner: Any) -> Any:
    return remove_weak_types(collect_transitions(ppo.env, policy, runner, 1))


def measure_tiled_rate(run_step: Callable[..., Any], ppo: sf3d.PPO) -> float:
    jitted_step = jax.jit(run_step, compiler_options=sf3d.compiler_options())
    devices = jax.local_devices()
    constants, runners = [], []
    for tile_index in range(WORLD_COUNT // TILE_SIZE):
        state = remove_weak_types(
            jax.jit(sf3d.PPO.init)(ppo.replace(worlds=TILE_SIZE), jax.random.key(tile_index))
        )
        constants.append(
            jax.device_put((ppo, ppo.policy(state)), devices[tile_index % len(devices)])
        )
        runners.append(jax.device_put(state.runner, devices[tile_index % len(devices)]))
    return measure_rate(
        lambda current_runners: [
            jitted_step(*arguments, runner)[0]
            for arguments, runner in zip(constants, current_runners, strict=True)
        ],
        runners,
        1,
    )


def measure_training_rate(ppo: sf3d.PPO) -> float:
    sharded_ppo = sf3d.Sharded(ppo)
    state = sharded_ppo.place(jax.jit(sf3d.PPO.init)(ppo, jax.random.key(0)))
    return measure_rate(
        lambda current_state: sharded_ppo.update(current_state)[0], state, ppo.horizon
    )


sf3d.tune()
for name, load_recipe in RECIPES.items():
    ppo = load_recipe().algorithm()
    rates = (
        measure_tiled_rate(step_environment, ppo),
        measure_tiled_rate(step_with_policy, ppo),
        measure_training_rate(ppo),
    )
    cells = [name, f"{len(ppo.env.inputs.names):,}", *(f"{rate:,.0f}" for rate in rates)]
    print("|", " | ".join(cells), "|", flush=True)
