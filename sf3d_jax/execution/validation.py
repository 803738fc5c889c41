"""Checks of controllers and scenes that need tracing or the devices, and precede any result."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal

from sf3d_jax.core.hashing import compute_text_digest, compute_tree_digest
from sf3d_jax.core.plugins import wrap_user_errors
from sf3d_jax.core.stored_keys import format_program
from sf3d_jax.errors import InputError
from sf3d_jax.execution.caches import CachedJit, describe_types, to_abstract_array
from sf3d_jax.execution.disk_cache import DISK_CACHE
from sf3d_jax.execution.executor import BatchExecutor
from sf3d_jax.execution.host_loop import EpisodeRunner, WorldBatch
from sf3d_jax.sim.controller import Controller, Team, get_sensor, run_controller
from sf3d_jax.sim.episode import build_observation, get_chunk_ticks, initialize_episode
from sf3d_jax.sim.physics.drivetrain import Command
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.road.condition import Condition
from sf3d_jax.sim.scene.scene import Scene
from sf3d_jax.sim.sensors import Sensor
from sf3d_jax.sim.task import Task

CONTROLLER_MODULE_NAME = "jit__first_decision"  # part of every stored controller digest
MAX_PERIOD = 600  # ticks
PROBE_DURATION = 20  # s
PROBE_INDEX = 5  # a world in the tile that an accidental `[0]` or `[-1]` does not select
BATCH_DEPENDENCE_MESSAGE = (
    "a world's result depends on the other worlds in its batch, which breaks pairing. Reduce over "
    "leading axes (mean(axis=0), not mean()), and get randomness from sf3d_jax.draw(..., key)"
)


def check_controller(name: str, controller: Controller, scene: Scene, task: Task) -> str:
    """Trace one decision, and return a digest of the controller's program and its leaves.

    Only the shapes of `scene` are used. An edit of the controller's code changes the digest.
    """
    with wrap_user_errors(name):
        _check_attributes(controller)
        arguments = controller, jax.tree.map(to_abstract_array, scene), task
        program = CachedJit(_trace_first_decision, persistent=False)

        def compute_digest() -> bytes:
            traced_program = program.get_jit(*arguments).trace(*arguments)
            value_digest = compute_tree_digest(
                controller.period, controller, list(_find_constants(traced_program.jaxpr))
            )
            program_text = format_program(traced_program.lower(), CONTROLLER_MODULE_NAME)
            return compute_text_digest([program_text, value_digest]).encode()

        leaves, structure = jax.tree.flatten(arguments)
        cached_digest = None
        if (key := program.get_key(structure)) is not None:
            key_parts = ["controller", key, describe_types(leaves), compute_tree_digest(controller)]
            cached_digest = DISK_CACHE.get_or_create(key_parts, compute_digest)
        return (cached_digest or compute_digest()).decode()


def digest_program(function: Callable[..., Any], *arguments: Any) -> str:
    """Return a digest of the program of `function`, its constants and `arguments`."""
    # JAX caches traces by function object, and would miss a changed global in user code.
    traced_program = jax.jit(partial(function)).trace(*arguments)
    value_digest = compute_tree_digest(arguments, list(_find_constants(traced_program.jaxpr)))
    return compute_text_digest([format_program(traced_program.lower(), "program"), value_digest])


def check_batch_independence(
    runner: EpisodeRunner,
    build_worlds: Callable[[np.ndarray], WorldBatch],
    controller: Controller,
    duration: float,
) -> str:
    """Simulate the world at `PROBE_INDEX` in two different batches, and digest its final state.

    Raise `InputError` if the two states differ. The digest distinguishes controllers by their
    behavior, even if a callback hides their program.
    """
    executor = runner.executor
    chunk_count = max(
        round(min(duration, PROBE_DURATION) * TICK_RATE / get_chunk_ticks(controller)), 1
    )
    controller = executor.replicate_inputs(controller)
    digests = set()
    for seeds in (np.arange(executor.tile_size), np.full(executor.tile_size, PROBE_INDEX)):
        worlds = build_worlds(seeds)
        final_episode = runner.advance_episodes(
            worlds, controller, runner.start_episodes(worlds, controller), chunk_count
        )
        motion = executor.gather_to_host(final_episode.state.motion, executor.tile_size)
        digests.add(
            compute_tree_digest(jax.tree.map(lambda field: field[..., PROBE_INDEX], motion))
        )
    if len(digests) > 1:
        raise InputError(BATCH_DEPENDENCE_MESSAGE)
    return digests.pop()


def check_no_overlaps(
    executor: BatchExecutor, build_scene: Callable[[Any], Scene], seeds: np.ndarray
) -> None:
    """Raise `InputError` if two vehicles overlap at the start of a world."""
    has_overlap = executor.map_worlds(_has_overlap, None, seeds, build_scene)
    if has_overlap.any():
        seed = seeds[has_overlap.argmax()]
        scene = executor.build_tiles(build_scene, np.array([seed]))
        overlap_mask = executor.gather_to_host(
            executor.compile_function(Scene.overlapping)(scene), 1
        )
        _, first_index, second_index = np.argwhere(overlap_mask.T)[0]
        raise InputError(
            f"traffic: vehicles {first_index} and {second_index} overlap at the start of world "
            f"{seed}; widen traffic.gap or road.lane_width"
        )


def _has_overlap(_: None, scene: Scene) -> Array:
    return scene.overlapping().any(axis=(0, 1))


def _check_attributes(controller: Controller) -> None:
    if jax.tree.leaves(controller) == [controller] or not hasattr(controller, "act"):
        raise InputError(
            "a controller must be a pytree with `period`, `init` and `act`: "
            f"derive it from flax.struct.PyTreeNode; got {type(controller).__name__}"
        )
    if any(isinstance(leaf, Sensor) for leaf in jax.tree.leaves(controller)):
        raise InputError("`sensor` must not be a pytree leaf: write it without an annotation")
    if isinstance(controller, Team):
        raise InputError(
            "this scene assigns no vehicles to a Team's members; set `mixed`, or use `rollout`"
        )
    period = jax.eval_shape(lambda value: value, controller).period  # not an int if it is a leaf
    if not isinstance(period, int) or not 1 <= period <= MAX_PERIOD:
        raise InputError(
            f"`period` must be a plain int from 1 to {MAX_PERIOD} ticks, not a pytree leaf: "
            f"write `period = 6`, without an annotation; got {period!r:.60}"
        )


def _trace_first_decision(controller: Controller, scene: Scene, task: Task) -> Any:
    if not all(isinstance(sensor, Sensor) for sensor in jax.tree.leaves(get_sensor(controller))):
        raise InputError(f"`sensor` must be an sf3d_jax.Sensor, got {get_sensor(controller)!r:.60}")
    condition = Condition.plane()
    episode = initialize_episode(scene, condition, controller, task)
    observation = build_observation(scene, condition, controller, episode)
    memory = episode.controller_memory
    result = jax.eval_shape(controller.act, observation, memory, scene.key)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Command)):
        raise InputError(
            f"`act` must return (Command(acceleration, steering), memory), got {result!r:.100}"
        )
    initial_layout = _format_layout(jax.eval_shape(lambda: memory))
    updated_layout = _format_layout(result[1])
    if initial_layout != updated_layout:
        raise InputError(
            "`act` must return a memory with the structure, shapes and types of `init`'s: "
            f"{initial_layout} became {updated_layout}"
        )
    return run_controller(controller, observation, memory, scene.key)


def _find_constants(program: Any) -> Iterator[Any]:
    """Yield the arrays that `program` closes over, since its text may omit large ones."""
    yield from getattr(program, "consts", ())
    program = getattr(program, "jaxpr", program)
    atoms = [*program.outvars, *(atom for equation in program.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for equation in program.eqns:
        for parameter in equation.params.values():
            for subprogram in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(subprogram, "eqns"):
                    yield from _find_constants(subprogram)


def _format_layout(tree: Any) -> str:
    return " ".join(str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)).split())
