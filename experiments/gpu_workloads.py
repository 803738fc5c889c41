"""Jittable benchmark workloads for `count_gpu_kernels.py` and `check_gpu.py`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import sf3d_jax as sf3d

WORLD_COUNT = 7168
ROLLOUT_SECONDS = 30  # long enough for the traffic to reach the low-friction patch
FRICTIONS = (0.05, 0.08, 0.12, 0.18, 0.25, 0.35, 1.0)


class Workload(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    tick_count: int
    vehicle_count: int  # in all worlds together


def run_rollout(seconds: float, *inputs: Any) -> Any:
    final_episode, _ = sf3d.rollout(*inputs, seconds, safety=True)
    return final_episode.outcome, final_episode.safety


def compute_gradient(seconds: float, scene: Any, condition: Any, *other_inputs: Any) -> jax.Array:
    def compute_distance(mu: jax.Array) -> jax.Array:
        final_episode, _ = sf3d.rollout(scene, condition.replace(mu=mu), *other_inputs, seconds)
        return final_episode.outcome.distance.sum()

    return jax.grad(compute_distance)(np.ones(scene.key.shape, np.float32))


def build_rollout_workload(function: Callable[..., Any], seconds: float, *inputs: Any) -> Workload:
    vehicle_count = inputs[0].actors.speed.size
    return Workload(partial(function, seconds), inputs, round(60 * seconds), vehicle_count)


def build_closure(
    controller: Any,
    world_count: int = WORLD_COUNT,
    seconds: float = ROLLOUT_SECONDS,
    function: Callable[..., Any] = run_rollout,
) -> Workload:
    closure = sf3d.LaneClosure()
    mu = np.resize(np.float32(FRICTIONS), world_count)
    scene, condition = jax.jit(
        lambda seeds, mu: (closure.scene(seeds), closure.condition(mu, 0 * mu))
    )(np.arange(world_count), mu)
    return build_rollout_workload(function, seconds, scene, condition, controller, closure.task())


def build_map() -> Workload:
    maps = sf3d.Maps(Path(__file__).parents[1] / "examples/hill.xodr", vehicles=12)
    seeds = np.arange(WORLD_COUNT) % 64
    inputs = maps.scene(seeds), maps.condition(seeds), sf3d.IDM(), maps.task()
    return build_rollout_workload(run_rollout, ROLLOUT_SECONDS, *inputs)


def build_scenario() -> Workload:
    sweep = sf3d.Sweep("cut-in")
    world_count = 2 * WORLD_COUNT
    values = sweep.space.from_unit_cube(
        np.random.default_rng(0).random((len(sweep.space.free_names), world_count))
    )
    worlds = sweep.build_scene(values, np.arange(world_count)), sweep.build_condition(values)

    def run_scenarios(seconds: float, *inputs: Any) -> Any:
        final_episode, _ = sf3d.rollout(*inputs, seconds)
        return final_episode.outcome, final_episode.task_memory

    return build_rollout_workload(run_scenarios, sweep.duration, *worlds, sf3d.IDM(), sweep.task)


def build_ppo() -> Workload:
    ppo = sf3d.load_recipe("l0", ppo={"worlds": 2048, "horizon": 16, "minibatches": 16}).algorithm()
    state = jax.jit(sf3d.PPO.init)(ppo, jax.random.key(0))
    tick_count = ppo.horizon * ppo.env.inputs.period
    return Workload(sf3d.PPO.update, (ppo, state), tick_count, state.runner.env_state.active.size)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "idm": lambda: build_closure(sf3d.IDM()),
    "policy": lambda: build_closure(sf3d.load_policy("l1-s0")),
    "pdm": lambda: build_closure(sf3d.PDM(), seconds=6),
    "map": build_map,
    "scenario": build_scenario,
    "gradient": lambda: build_closure(sf3d.IDM(), seconds=6, function=compute_gradient),
    "ppo": build_ppo,
}
