"""The registry of search methods."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sf3d_jax.core.registry import Registry
from sf3d_jax.workflows.search.bayesian import run_bayesian_search
from sf3d_jax.workflows.search.cross_entropy import run_cross_entropy_search
from sf3d_jax.workflows.search.genetic import run_genetic_search
from sf3d_jax.workflows.search.gradient_ascent import run_gradient_ascent
from sf3d_jax.workflows.search.history import SearchHistory


class SearchMethod(NamedTuple):
    """A search method. `run_attempt` evaluates feasible points until the risk stops improving."""

    run_attempt: Callable[[SearchHistory, np.random.Generator], object]
    default_batch_size: int  # runs per round; the CPU tile size is 128
    max_batch_size: int = 65_536

    def run_with_restarts(self, history: SearchHistory, rng: np.random.Generator) -> None:
        while history.remaining_budget:
            self.run_attempt(history, rng)


SEARCH_METHODS = Registry[SearchMethod](
    "method",
    {
        "random": SearchMethod(SearchHistory.evaluate_nominal_batch, 2048),
        "genetic": SearchMethod(run_genetic_search, 128),
        "bayesian": SearchMethod(run_bayesian_search, 32, max_batch_size=1024),
        "cross-entropy": SearchMethod(run_cross_entropy_search, 128),
        "gradient": SearchMethod(run_gradient_ascent, 128),
    },
)
