"""Remote calls on the processes of a job. Outside `together`, the pool is this process alone."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import jax

from sf3d_jax.cluster.process_group import (
    MISMATCH_HINT,
    MessageKind,
    ProcessGroup,
    WorkerExit,
    current_group,
)
from sf3d_jax.core.differences import format_differences
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance


class WorkerPool:
    """A pool in which process 0 calls `functions` on each process, `capacity` worlds per call.

    Arguments are JSON data with NumPy arrays. Results are pytrees of arrays or tables.
    """

    def __init__(self, *functions: Callable[..., Any], capacity: int = 1) -> None:
        self._functions = {function.__name__: function for function in functions}
        self._local_capacity = capacity
        self._worker_capacities: list[int] = []
        self._group: ProcessGroup | None = None

    @property
    def capacities(self) -> list[int]:
        """The capacity of each process that accepts calls, by process index."""
        if self._active_group is None:
            return [self._local_capacity]
        return [self._local_capacity, *self._worker_capacities]

    @property
    def _active_group(self) -> ProcessGroup | None:
        """The process group, or None outside its `together` block."""
        return self._group if self._group and not self._group.is_closed else None

    def join_job(self, describe_job: Callable[[], Mapping[str, Any]], **destinations: Any) -> None:
        """Check that `describe_job()`, `destinations` and the numerics agree on all processes.

        Only process 0 returns. The workers serve its calls, and then leave the `together` block.
        """
        if (group := current_group.get()) is None:
            return
        if group.has_job:
            raise InputError("together: expected one job per block; use a separate block per call")
        group.has_job = True
        description = {**describe_job(), **destinations, **_describe_numerical_environment()}
        description = json.loads(json.dumps(description, default=str))
        if not group.config.is_coordinator:
            group.send(0, MessageKind.JOB, [description, self._local_capacity])
            group.receive(0, MessageKind.JOB_ACCEPTED)
            self._serve_requests(group)
        self._worker_capacities = []
        for worker in group.peers:
            _, (worker_description, capacity) = group.receive(worker, MessageKind.JOB)
            if differences := format_differences(description, worker_description, "is {} and {}"):
                raise InputError(
                    f"processes 0 and {worker} differ ({differences}); {MISMATCH_HINT}"
                )
            self._worker_capacities.append(capacity)
        for worker in group.peers:
            group.send(worker, MessageKind.JOB_ACCEPTED)
        self._group = group

    def split_rounds(self, start_index: int, stop_index: int) -> Iterator[list[slice]]:
        """Split `range(start_index, stop_index)` into rounds of at most one slice per process."""
        for round_start in range(start_index, stop_index, sum(self.capacities)):
            bounds = pairwise(accumulate(self.capacities, initial=round_start))
            yield [
                slice(lower_index, min(upper_index, stop_index))
                for lower_index, upper_index in bounds
                if lower_index < stop_index
            ]

    def run_each(
        self, function: Callable[..., Any], arguments: Sequence[Any], **local_keywords: Any
    ) -> list[Any]:
        """Return `function(*arguments[index])` from each process `index`, run concurrently.

        Only the call on this process receives `local_keywords`.
        """
        local_result, responses = self._dispatch_calls(
            function, arguments, local_keywords, return_results=True
        )
        structure = jax.tree.structure(local_result)
        return [local_result, *(jax.tree.unflatten(structure, leaves) for leaves in responses)]

    def run_all(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(*arguments)` on every process. Wait for all, and return this result."""
        replicated_arguments = [arguments] * len(self.capacities)
        return self._dispatch_calls(function, replicated_arguments, {}, return_results=False)[0]

    def _dispatch_calls(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        local_keywords: dict[str, Any],
        return_results: bool,
    ) -> tuple[Any, list[Any]]:
        if (group := self._active_group) is None:
            return function(*arguments[0], **local_keywords), []
        workers = range(1, len(arguments))
        try:
            for worker in workers:
                request = [function.__name__, arguments[worker], return_results]
                group.send(worker, MessageKind.REQUEST, request)
            local_result = function(*arguments[0], **local_keywords)
            responses = [group.receive(worker, MessageKind.RESPONSE)[1] for worker in workers]
        except BaseException:
            self._group = None  # a later call would receive the stale responses
            raise
        return local_result, responses

    def _serve_requests(self, group: ProcessGroup) -> NoReturn:
        while True:
            kind, request = group.receive(0, MessageKind.REQUEST, MessageKind.SHUTDOWN)
            if kind is MessageKind.SHUTDOWN:
                raise WorkerExit
            function_name, arguments, return_results = request
            result = self._functions[function_name](*arguments)
            group.send(0, MessageKind.RESPONSE, jax.tree.leaves(result) if return_results else None)


def _describe_numerical_environment() -> dict[str, Any]:
    """Return the versions and flags that affect rounding. The device count does not."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return {
        **provenance.get_versions(),
        **provenance.get_numerical_environment(),
        "XLA_FLAGS": sorted(flag for flag in flags if "device_count" not in flag),
    }
