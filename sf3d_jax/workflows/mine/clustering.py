"""DBSCAN and k-means clustering of events, with outlier detection."""

import warnings

import numpy as np
import pyarrow as pa
from scipy.cluster.vq import kmeans2
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from sf3d_jax.core.types import FloatArray, IntArray

NOISE_LABEL = -1
# (scale, default value without another actor or lane) by feature. The scales are constant, so
# that a DBSCAN radius is comparable between logs.
CLUSTER_FEATURES = {
    "speed": (5.0, 0.0),
    "acceleration": (2.0, 0.0),
    "lateral_acceleration": (2.0, 0.0),
    "lane_offset": (0.25, 0.0),
    "gap": (15.0, 60.0),
    "closing_speed": (3.0, 0.0),
    "angle": (0.5, 0.0),
}
UNSIGNED_FEATURES = ("lateral_acceleration", "lane_offset")  # symmetric in left and right
K_MEANS_RESTART_COUNT = 5


def build_feature_matrix(events: pa.Table) -> FloatArray:
    """Return `[event, feature]`, divided by the scales in `CLUSTER_FEATURES`."""
    columns = []
    for name, (scale, default) in CLUSTER_FEATURES.items():
        values = events[name].fill_null(default).to_numpy()
        values = np.minimum(values, default) if name == "gap" else values
        columns.append((abs(values) if name in UNSIGNED_FEATURES else values) / scale)
    return np.stack(columns, axis=1)


def run_dbscan(points: FloatArray, radius: float, min_samples: int) -> IntArray:
    """Return cluster labels in order of descending size, or `NOISE_LABEL`.

    `min_samples` includes the point itself. Neighbor lists are avoided: their size is quadratic.
    """
    labels = np.full(len(points), NOISE_LABEL)
    is_core = np.isfinite(
        KDTree(points).query(points, [min_samples], distance_upper_bound=radius)[0]
    )
    if is_core.any():
        core_points = points[is_core[:, 0]]
        distance, nearest_indices = KDTree(core_points).query(points, distance_upper_bound=radius)
        is_reachable = np.isfinite(distance)
        labels[is_reachable] = _relabel_by_size(
            _find_components(core_points, radius)[nearest_indices[is_reachable]]
        )
    return labels


def run_k_means(points: FloatArray, cluster_count: int) -> IntArray:
    """Return labels from the best seeded restart, with at most one cluster per distinct point."""
    if (cluster_count := min(cluster_count, len(np.unique(points, axis=0)))) < 2:
        return np.zeros(len(points), int)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns about empty clusters
        results = [
            kmeans2(points, cluster_count, 30, minit="++", rng=seed)
            for seed in range(K_MEANS_RESTART_COUNT)
        ]
    _, labels = min(results, key=lambda result: ((points - result[0][result[1]]) ** 2).sum())
    return _relabel_by_size(labels)


def _find_components(points: FloatArray, radius: float) -> IntArray:
    """Label the connected components of the graph that links `points` closer than `radius`.

    Any two labels differ in some bit, so partitioning by each bit finds all adjacent components.
    """
    labels = np.arange(len(points))
    while True:
        links = [np.zeros((2, 0), int)]
        for bit in range(int(labels.max()).bit_length()):
            has_bit = (labels >> bit) & 1 == 1
            distance, nearest_indices = KDTree(points[has_bit]).query(
                points[~has_bit], distance_upper_bound=radius
            )
            is_near = np.isfinite(distance)
            links.append(
                np.stack([labels[~has_bit][is_near], labels[has_bit][nearest_indices[is_near]]])
            )
            if is_near.any():
                break
        edges = np.concatenate(links, axis=1)
        if not edges.size:
            return labels
        graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(labels.max() + 1,) * 2)
        labels = connected_components(graph, directed=False)[1][labels]


def _relabel_by_size(labels: IntArray) -> IntArray:
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
