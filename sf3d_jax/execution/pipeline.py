"""Host work in background threads, so that it overlaps the simulation of the next batch.

On a GPU, a program with loops or conditionals blocks the thread that calls it. The calling thread
keeps that work, so that it receives progress callbacks and KeyboardInterrupt.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

import jax

MAX_PENDING_COUNT = 3  # batches in postprocessing; bounds host memory and the thread count
MIN_SHARD_STEP_COUNT = 150_000  # vehicle-steps whose results are saved together
MAX_SHARD_ROUND_COUNT = 16


def run_pipeline[Item, Input, Output, Result](
    items: Iterable[Item],
    prepare_item: Callable[[Item], Input],
    execute_item: Callable[[Item, Input], Output],
    finish_item: Callable[[Output], Result],
) -> Iterator[Result]:
    """Yield `finish_item(execute_item(item, prepare_item(item)))` for each item, in order.

    While `execute_item` runs in the calling thread, other threads run `prepare_item` for the next
    item and `finish_item` for earlier ones. If a stage raises, every executed item is still
    finished.
    """
    items = list(items)
    pending_futures = deque[Future[Result]]()
    call_function = partial(_call_with_precision, jax.config.values["jax_enable_x64"])
    with ThreadPoolExecutor(MAX_PENDING_COUNT + 1, "sf3d-host") as pool:
        # Any other `with jax.SETTING():` is thread-local too, and could change what is prepared.
        can_prefetch = len(items) > 1 and (
            pool.submit(call_function, lambda _: jax.config.values, None).result()
            == jax.config.values
        )
        prefetch_future = None
        for index, item in enumerate(items):
            inputs = prepare_item(item) if prefetch_future is None else prefetch_future.result()
            if can_prefetch and index + 1 < len(items):
                prefetch_future = pool.submit(call_function, prepare_item, items[index + 1])
            pending_futures.append(
                pool.submit(call_function, finish_item, execute_item(item, inputs))
            )
            while pending_futures and (
                pending_futures[0].done() or len(pending_futures) > MAX_PENDING_COUNT
            ):
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()


def group_into_shards[Round](rounds: Iterable[Round], step_count: float) -> list[list[Round]]:
    """Group rounds of `step_count` vehicle-steps, so that saving results does not dominate."""
    round_count = min(math.ceil(MIN_SHARD_STEP_COUNT / step_count), MAX_SHARD_ROUND_COUNT)
    return [list(shard) for shard in batched(rounds, round_count, strict=False)]


def run_concurrently[Item](function: Callable[[Item], Any], items: Iterable[Item]) -> None:
    """Call `function` on each item in a thread pool, and raise the first item's error."""
    call_function = partial(_call_with_precision, jax.config.values["jax_enable_x64"], function)
    with ThreadPoolExecutor(thread_name_prefix="sf3d-host") as pool:
        list(pool.map(call_function, items))


def _call_with_precision(enable_x64: bool, function: Callable[[Any], Any], argument: Any) -> Any:
    with jax.enable_x64(enable_x64):  # a caller's `with jax.enable_x64()` is thread-local
        return function(argument)
