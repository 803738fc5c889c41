"""An on-disk evaluation cache. A seeded search repeats its queries, so it can resume from it."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from sf3d_jax.core.hashing import compute_tree_digest
from sf3d_jax.core.types import BoolArray, FloatArray, IntArray
from sf3d_jax.workflows.run.shards import load_shards, save_shard
from sf3d_jax.workflows.search.objective import SearchObjective

SAVE_INTERVAL = 10.0  # s


class EvaluationCache:
    """Caches objective evaluations in shards. `question` is the key column; `answer` the value."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.last_save_time = time.monotonic()
        rows = [row for shard in load_shards(directory) for row in shard.to_pylist()]
        self.values_by_key = {row["question"]: row["answer"] for row in rows}
        self.entry_count = len(rows)
        self.pending_rows: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.save_pending_rows()

    def wrap_objective(self, objective: SearchObjective) -> SearchObjective:
        """Return a copy of `objective` that simulates only on a cache miss."""

        def evaluate_risk(
            points: FloatArray, run_indices: IntArray
        ) -> tuple[FloatArray, BoolArray]:
            risk, is_failure = self._get_or_compute(
                "run", objective.risk_fn, points, run_indices
            ).reshape(2, -1)
            return risk, is_failure > 0

        def evaluate_gradients(points: FloatArray, run_indices: IntArray) -> FloatArray:
            assert objective.gradient_fn
            return self._get_or_compute(
                "slopes", objective.gradient_fn, points, run_indices
            ).reshape(points.shape)

        return dataclasses.replace(
            objective,
            risk_fn=evaluate_risk,
            gradient_fn=objective.gradient_fn and evaluate_gradients,
        )

    def save_pending_rows(self) -> None:
        if self.pending_rows:
            save_shard(self.directory, pa.Table.from_pylist(self.pending_rows))
        self.pending_rows = []
        self.last_save_time = time.monotonic()

    def _get_or_compute(
        self, kind: str, compute_value: Callable[..., Any], *arguments: Any
    ) -> FloatArray:
        key = f"{kind} {compute_tree_digest(*arguments)}"
        if key in self.values_by_key:
            return np.array(self.values_by_key[key], float)
        value = np.array(compute_value(*arguments), float).ravel()
        self.pending_rows.append({"job": self.entry_count, "question": key, "answer": value})
        self.entry_count += 1
        if time.monotonic() - self.last_save_time > SAVE_INTERVAL:
            self.save_pending_rows()
        return value
