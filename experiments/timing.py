"""Timing of jitted functions, shared by time_python.py and time_environment.py."""

import time
import timeit
from collections.abc import Callable
from typing import Any

import jax

import sf3d_jax as sf3d

REPEAT_COUNT = 5


def compile_function(function: Callable, *args: Any, is_tuned: bool = True) -> Callable[[], Any]:
    """Return a blocking call of `function`, compiled with `compiler_options()` if `is_tuned`."""
    options = sf3d.compiler_options() if is_tuned else None
    program = jax.jit(function, compiler_options=options).lower(*args).compile()
    return lambda: jax.block_until_ready(program(*args))


def time_function(function: Callable, *args: Any) -> tuple[float, float]:
    """Return the compile time and the minimum run time of `function`, in seconds."""
    start_time = time.perf_counter()
    run_program = compile_function(function, *args)
    compile_seconds = time.perf_counter() - start_time
    return compile_seconds, min(timeit.repeat(run_program, number=1, repeat=REPEAT_COUNT))


def print_vmap_ratios(
    batched_function: Callable, mapped_functions: dict[str, Callable], *args: Any
) -> None:
    """Print the rate of each of `mapped_functions` relative to that of `batched_function`.

    The runs are interleaved, so that drift in the machine's speed affects all functions equally.
    """
    for is_tuned, options_label in (True, "compiler_options()"), (False, "default options"):
        programs = [
            compile_function(function, *args, is_tuned=is_tuned)
            for function in (batched_function, *mapped_functions.values())
        ]
        samples = [
            [timeit.timeit(run_program, number=1) for run_program in programs]
            for _ in range(REPEAT_COUNT)
        ]
        batched_seconds, *mapped_seconds = map(min, zip(*samples, strict=True))
        for label, seconds in zip(mapped_functions, mapped_seconds, strict=True):
            ratio = batched_seconds / seconds
            print(f"{label:<28}{ratio:10.2f} of the batched rate, with {options_label}")
