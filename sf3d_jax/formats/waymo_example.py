"""Parser for Waymo Open Motion tf.Example records: flat, padded arrays of release-specific size."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.validation import check_count
from sf3d_jax.formats.waymo import (
    BIKE_LANE_TYPE,
    DEFAULT_TIME_STEP,
    KIND_BY_OBJECT_TYPE,
    WaymoCenterline,
    WaymoLog,
    WaymoTrack,
)

FeatureMap = Mapping[str, Any]
TIME_PERIODS = ("past", "current", "future")
LANE_TYPES = range(4)
EDGE_TYPES = range(14, 17)
IGNORED_LABELS = dict.fromkeys(range(5, 14), "road line(s)")
IGNORED_LABELS |= {17: "stop sign(s)", 18: "crosswalk(s)", 19: "speed bump(s)", 20: "driveway(s)"}
KNOWN_FEATURE_PREFIXES = ("roadgraph_samples/", "state/", "traffic_light_state/", "scenario/id")


def get_motion_features(example: Any) -> FeatureMap:
    """Return the features of `example` by key; empty unless it is a Waymo Open Motion example."""
    entries = () if example is None else example.features.feature
    features = {entry.key.decode(errors="replace"): entry.value for entry in entries}
    return features if features.keys() & {"state/is_sdc", "roadgraph_samples/xyz"} else {}


def parse_example(features: FeatureMap, name: str) -> WaymoLog:
    """Convert `features` to a log; `name` is the fallback if there is no scenario ID."""
    ignored_counts = _count_ignored_features(features)
    centerlines, edges = _parse_road_graph(features, ignored_counts)
    track_ids = _read_values(features, "state/id")
    check_count("tracks", len(track_ids))
    is_sdc = _read_values(features, "state/is_sdc", len(track_ids)) == 1
    if is_sdc.sum() != 1:
        raise InputError(f"marks {is_sdc.sum()} tracks as the self-driving car; expected 1")
    type_codes = _read_values(features, "state/type", len(track_ids))
    is_valid = _read_time_series(features, "valid", len(track_ids)) == 1
    check_count("track steps", is_valid.size)

    def stack_series(*keys: str) -> FloatArray:
        return np.stack([_read_time_series(features, key, len(track_ids)) for key in keys], axis=-1)

    center = stack_series("x", "y", "z")
    size = stack_series("length", "width", "height")
    heading = stack_series("bbox_yaw")[..., 0]
    velocity = stack_series("velocity_x", "velocity_y")
    row_indices = np.flatnonzero(
        (track_ids >= 0) | is_valid.any(axis=1) | is_sdc
    )  # excludes padding rows
    tracks = [
        WaymoTrack(
            f"{track_ids[row]:.0f}",
            KIND_BY_OBJECT_TYPE.get(type_codes[row], "other"),
            *(array[row] for array in (is_valid, center, size, heading, velocity)),
        )
        for row in row_indices
    ]
    if "scenario/id" in features:
        name = b"".join(features["scenario/id"].bytes_list.value).decode(errors="replace") or name
    step_times = _compute_times(
        _read_time_series(features, "timestamp_micros", len(track_ids)), is_valid
    )
    ego_index = int(is_sdc[row_indices].argmax())
    format_name = "Waymo tf.Example"
    return WaymoLog(
        name, format_name, centerlines, edges, step_times, tracks, ego_index, ignored_counts
    )


def _read_values(features: FeatureMap, key: str, expected_size: int | None = None) -> FloatArray:
    if key not in features:
        raise InputError(f"is missing the feature {key}")
    values = np.array(features[key].float_list.value or features[key].int64_list.value, float)
    if expected_size is not None and len(values) != expected_size:
        raise InputError(f"has {len(values)} values of {key}; expected {expected_size}")
    return values


def _read_time_series(features: FeatureMap, key: str, track_count: int) -> FloatArray:
    """Concatenate the past, current and future values of `key` to `[track, step]`.

    Missing heights and timestamps are NaN. The test split of the dataset may omit the future.
    """
    blocks = []
    for period in TIME_PERIODS:
        if period != "current" and f"state/{period}/valid" not in features:
            continue
        step_count = len(_read_values(features, f"state/{period}/valid")) // track_count
        if key in ("height", "timestamp_micros") and f"state/{period}/{key}" not in features:
            blocks.append(np.full((track_count, step_count), np.nan))
        else:
            values = _read_values(features, f"state/{period}/{key}", track_count * step_count)
            blocks.append(values.reshape(track_count, step_count))
    return np.concatenate(blocks, axis=1)


def _compute_times(timestamp_micros: FloatArray, is_valid: Any) -> FloatArray:
    """Return the times `[step]` (s). `timestamp_micros` is defined only where `is_valid`."""
    nominal_times = np.arange(is_valid.shape[1]) * DEFAULT_TIME_STEP
    if not is_valid.any() or np.isnan(timestamp_micros[is_valid]).any():
        return nominal_times
    timestamps = np.where(is_valid, timestamp_micros, -np.inf).max(axis=0) / 1e6
    first_step = is_valid.any(axis=0).argmax()
    return timestamps - timestamps[first_step] + nominal_times[first_step]


def _parse_road_graph(
    features: FeatureMap, ignored_counts: Counter[str]
) -> tuple[list[WaymoCenterline], list[FloatArray]]:
    """Group the road graph samples by ID and type into lane centerlines and road edges."""
    prefix = "roadgraph_samples"
    is_valid = _read_values(features, f"{prefix}/valid") == 1
    check_count("lane and edge points", int(is_valid.sum()))
    points = _read_values(features, f"{prefix}/xyz", 3 * len(is_valid)).reshape(-1, 3)[is_valid]
    columns = [_read_values(features, f"{prefix}/{key}", len(is_valid)) for key in ("id", "type")]
    labels = np.stack(columns, -1)[is_valid]
    if not np.isfinite(labels).all():
        raise InputError(
            "has a road graph sample whose `id` or `type` is not finite, "
            f"got {labels[~np.isfinite(labels)][0]}"
        )
    # The sort is stable, so each feature's samples remain ordered in the direction of travel.
    sort_order = np.lexsort((labels[:, 1], labels[:, 0]))
    labels, points = labels[sort_order], points[sort_order]
    start_indices = np.flatnonzero(np.diff(labels, axis=0, prepend=np.inf).any(axis=1))
    check_count("lanes", int(np.isin(labels[start_indices, 1], LANE_TYPES).sum()))
    check_count("road edges", int(np.isin(labels[start_indices, 1], EDGE_TYPES).sum()))
    centerlines, edges = [], []
    polylines = np.split(points, start_indices)[1:]
    for (feature_id, type_code), polyline in zip(labels[start_indices], polylines, strict=True):
        if int(type_code) in LANE_TYPES:
            is_bike_lane = bool(type_code == BIKE_LANE_TYPE)
            centerlines.append(WaymoCenterline(int(feature_id), polyline, is_bike_lane))
        elif int(type_code) in EDGE_TYPES:
            edges.append(polyline)
        else:
            ignored_counts[IGNORED_LABELS.get(int(type_code), "unknown map feature(s)")] += 1
    return centerlines, edges


def _count_ignored_features(features: FeatureMap) -> Counter[str]:
    signal_ids: set[float] = set()
    for prefix in (f"traffic_light_state/{period}" for period in TIME_PERIODS):
        if {f"{prefix}/id", f"{prefix}/valid"} <= features.keys():
            is_valid = _read_values(features, f"{prefix}/valid") == 1
            signal_ids.update(_read_values(features, f"{prefix}/id", len(is_valid))[is_valid])
    flag_keys = features.keys() & {"state/tracks_to_predict", "state/objects_of_interest"}
    flag_count = sum(int((_read_values(features, key) == 1).sum()) for key in flag_keys)
    return Counter(
        {
            "traffic signal(s)": len(signal_ids),
            "prediction flag(s)": flag_count,
            "other feature(s)": sum(not key.startswith(KNOWN_FEATURE_PREFIXES) for key in features),
        }
    )
