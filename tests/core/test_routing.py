"""`RoutingGraph`, compared with an exhaustive search."""

from itertools import pairwise, permutations

import numpy as np
import pytest

from sf3d_jax.core.routing import RoutingGraph


@pytest.mark.parametrize("seed", range(10))
def test_paths_and_ties_match_an_exhaustive_search(seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(0, 3, 6).tolist()
    successors = {node: generator.integers(0, 6, 2).tolist() for node in range(6)}
    sources = [3, 1]
    candidates = [
        (0.5 + sum(lengths[node] for node in path[:-1]), path)
        for node_count in range(1, 7)
        for path in permutations(successors, node_count)
        if path[0] in sources and all(head in successors[tail] for tail, head in pairwise(path))
    ]
    expected = {path[-1]: (distance, path) for distance, path in sorted(candidates, reverse=True)}
    graph = RoutingGraph(successors, lengths.__getitem__)
    assert graph.find_shortest_paths(sources, 0.5) == expected
    assert graph.find_shortest_paths([]) == {}
