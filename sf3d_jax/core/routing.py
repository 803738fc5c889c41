"""Shortest paths on a directed graph of lanes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np


class RoutingGraph[Node: int | tuple[Any, ...]]:
    """A directed graph in which leaving a node costs its length.

    Args:
        successors: The successors of every node.
        get_length: Returns the non-negative length of a node, in meters.
    """

    def __init__(
        self, successors: Mapping[Node, Iterable[Node]], get_length: Callable[[Node], float]
    ) -> None:
        self._nodes: list[Node] = sorted(successors)
        self._indices: dict[Node, int] = {node: index for index, node in enumerate(self._nodes)}
        edges = {
            (self._indices[node], self._indices[successor])
            for node in self._nodes
            for successor in successors[node]
        }
        self._tails, self._heads = np.array(list(edges), int).reshape(-1, 2).T
        self._weights = np.array([get_length(node) for node in self._nodes])[self._tails]

    def find_shortest_paths(
        self, sources: Iterable[Node], initial_distance: float = 0.0
    ) -> dict[Node, tuple[float, tuple[Node, ...]]]:
        """Return the distance to the start of each reachable node, and the path including it.

        Every path starts at one of `sources`, at the non-negative `initial_distance`. Among paths
        of equal length, the lexicographically smallest is returned.
        """
        # Imported here because most maps need no routing.
        from scipy.sparse import csgraph, csr_array

        root_index = len(self._nodes)  # a virtual node that precedes all sources
        source_indices = np.array(list({self._indices[source] for source in sources}), int)
        tails = np.append(self._tails, np.full_like(source_indices, root_index))
        heads = np.append(self._heads, source_indices)
        weights = np.append(self._weights, np.full(len(source_indices), initial_distance))
        shape = root_index + 1, root_index + 1
        distances = csgraph.dijkstra(
            csr_array((weights, (tails, heads)), shape), indices=root_index
        )

        # Dijkstra's predecessors break ties arbitrarily. A depth-first search over the edges of
        # all shortest paths visits successors in index order, and so breaks them lexicographically.
        is_shortest = distances[tails] + weights == distances[heads]
        edges = tails[is_shortest], heads[is_shortest]
        order, predecessors = csgraph.depth_first_order(
            csr_array((np.ones(is_shortest.sum()), edges), shape), root_index
        )
        paths: dict[int, tuple[Node, ...]] = {root_index: ()}
        reached_indices = order[1:].tolist()
        for index, predecessor in zip(
            reached_indices, predecessors[reached_indices].tolist(), strict=True
        ):
            paths[index] = (*paths[predecessor], self._nodes[index])
        return {self._nodes[index]: (distances[index], paths[index]) for index in reached_indices}
