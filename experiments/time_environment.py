"""Time the environment through each interface, for docs/benchmarks/performance.md."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from timing import print_vmap_ratios

import sf3d_jax as sf3d
from sf3d_jax.adapters.zoo import DriveParallelEnv

ENV_ID, STEP_COUNT = "sf3d_jax.adapters.gym:sf3d/Drive-v0", 200
CRUISE_ACTION = np.array([0.02, 0.0], np.float32)


def print_rate(label: str, world_count: int, run_steps: Callable[[], object]) -> None:
    start_time = time.perf_counter()
    run_steps()
    warm_start_time = time.perf_counter()
    run_steps()
    run_seconds = time.perf_counter() - warm_start_time
    startup_seconds = warm_start_time - start_time - run_seconds
    steps_per_second = world_count * STEP_COUNT / run_seconds
    print(f"{label:<28}{steps_per_second:10,.0f} world-steps/s, ready in {startup_seconds:.0f} s")


def run_single_env() -> None:
    single_env.reset(seed=0)
    for _ in range(STEP_COUNT):
        if any(single_env.step(CRUISE_ACTION)[2:4]):
            single_env.reset()


def run_parallel_env() -> None:
    parallel_env.reset(seed=0)
    for _ in range(STEP_COUNT):
        parallel_env.step(dict.fromkeys(parallel_env.agents, CRUISE_ACTION))
        if not parallel_env.agents:
            parallel_env.reset()


def make_vector_run(world_count: int) -> Callable[[], object]:
    envs = gymnasium.make_vec(ENV_ID, world_count)
    actions = np.tile(CRUISE_ACTION, (world_count, 1))
    return lambda: (envs.reset(seed=0), [envs.step(actions)[1] for _ in range(STEP_COUNT)])


def reset_worlds(env: sf3d.Environment, keys: jax.Array, use_vmap: bool = False) -> Any:
    return jax.vmap(env.reset)(keys) if use_vmap else env.reset(keys)


def scan_steps(
    env: sf3d.Environment, keys: jax.Array, action: Any = CRUISE_ACTION, use_vmap: bool = False
) -> jax.Array:
    """Run `STEP_COUNT` steps of a batch, or of single worlds under `vmap` if `use_vmap`."""
    state, time_step = reset_worlds(env, keys, use_vmap)
    actions = jnp.broadcast_to(action, (*time_step.active.shape, 2))

    def step_worlds(state: Any, _: None) -> tuple[Any, jax.Array]:
        state, result = (jax.vmap(env.step) if use_vmap else env.step)(state, actions)
        return state, result.reward.sum() + result.observation.sum()

    return jax.lax.scan(step_worlds, state, length=STEP_COUNT)[1]


def compute_gradient(env: sf3d.Environment, keys: jax.Array, use_vmap: bool = False) -> jax.Array:
    return jax.grad(lambda action: scan_steps(env, keys, action, use_vmap).sum())(CRUISE_ACTION)


def make_keys(world_count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), world_count)


def make_scan_run(world_count: int) -> Callable[[], object]:
    program = jax.jit(scan_steps, compiler_options=sf3d.compiler_options())
    keys = make_keys(world_count)
    return lambda: jax.block_until_ready(program(environment, keys))


environment = sf3d.load_recipe("l0").environment()
single_env = gymnasium.make(ENV_ID)
parallel_env = DriveParallelEnv()
print_rate("Gymnasium, single", 1, run_single_env)
print_rate("PettingZoo", 1, run_parallel_env)
for world_count in (64, 1024):
    print_rate(f"Gymnasium, {world_count:,} worlds", world_count, make_vector_run(world_count))
    print_rate(f"scan, {world_count:,} worlds", world_count, make_scan_run(world_count))
for label, function in ("vmap(env.reset)", reset_worlds), ("scan of vmap(env.step)", scan_steps):
    print_vmap_ratios(
        function, {label: partial(function, use_vmap=True)}, environment, make_keys(64)
    )
mapped_gradients = {
    "grad(scan of vmap(env.step))": partial(compute_gradient, use_vmap=True),
    "vmap(grad(scan of env.step))": jax.vmap(compute_gradient, (None, 0)),
}
print_vmap_ratios(compute_gradient, mapped_gradients, environment, make_keys(64))
