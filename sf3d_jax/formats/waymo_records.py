"""Reader for Waymo Open Motion TFRecord files, and parser for their Scenario messages."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import UnsupportedFormatError, prefix_input_errors
from sf3d_jax.formats.source import MPH_TO_MPS, Source
from sf3d_jax.formats.tfrecord import read_records
from sf3d_jax.formats.validation import check_count
from sf3d_jax.formats.waymo import (
    BIKE_LANE_TYPE,
    KIND_BY_OBJECT_TYPE,
    WaymoCenterline,
    WaymoLog,
    WaymoTrack,
    build_source,
)
from sf3d_jax.formats.waymo_example import get_motion_features, parse_example
from sf3d_jax.formats.waymo_messages import decode_message

IGNORED_MAP_FEATURES = ("road_line", "stop_sign", "crosswalk", "speed_bump", "driveway")
get_state_fields = attrgetter(
    "x", "y", "z", "length", "width", "height", "heading", "velocity_x", "velocity_y", "valid"
)


def read_waymo_records(path: Path) -> Iterator[tuple[str, Source]]:
    """Yield (location for error messages, scene) for each record in `path`."""
    for index, (location, record) in enumerate(read_records(path), 1):
        with prefix_input_errors(location):
            log = _parse_record(record, f"{path.name}-{index}")
            source = None if log is None else build_source(log)
        if source is None and index == 1:
            raise UnsupportedFormatError(path, "is a TFRecord file without Waymo Open Motion data")
        if source is None:
            raise InputError(f"{location}: is neither a Scenario with tracks nor a Waymo Example")
        yield location, source


def _parse_record(record: bytes, default_name: str) -> WaymoLog | None:
    """Parse `record` as a tf.Example or a Scenario, or return None if it is neither."""
    if features := get_motion_features(decode_message("Example", record)):
        return parse_example(features, default_name)
    scenario = decode_message("Scenario", record)
    if scenario is None or not scenario.tracks:
        return None
    return _parse_scenario(scenario, default_name)


def _parse_scenario(scenario: Any, default_name: str) -> WaymoLog:
    if not scenario.HasField("sdc_track_index"):
        raise InputError("has no `sdc_track_index` to identify the self-driving car")
    check_count("tracks", len(scenario.tracks))
    check_count("track steps", sum(len(track.states) for track in scenario.tracks))
    ignored_counts = _count_ignored_fields(scenario)
    lanes, edges = [], []
    for feature in scenario.map_features:
        if feature.HasField("lane"):
            lanes.append((feature.id, feature.lane))
            check_count("lanes", len(lanes))
        elif feature.HasField("road_edge"):
            edges.append(feature.road_edge)
            check_count("road edges", len(edges))
        else:
            kind = next(filter(feature.HasField, IGNORED_MAP_FEATURES), "unknown map feature")
            ignored_counts[f"{kind.replace('_', ' ')}(s)"] += 1
    line_features = [*edges, *(lane for _, lane in lanes)]
    check_count("lane and edge points", sum(len(feature.polyline) for feature in line_features))
    ignored_counts["link(s) to an adjacent lane"] += sum(
        len(lane.left_neighbors) + len(lane.right_neighbors) for _, lane in lanes
    )
    links = [(lane_id, to_id) for lane_id, lane in lanes for to_id in lane.exit_lanes]
    links += [(from_id, lane_id) for lane_id, lane in lanes for from_id in lane.entry_lanes]
    timestamps = np.array(scenario.timestamps_seconds, float)
    return WaymoLog(
        name=scenario.scenario_id.decode(errors="replace") or default_name,
        format="Waymo Scenario",
        centerlines=[
            WaymoCenterline(
                lane_id,
                _parse_polyline(lane),
                lane.type == BIKE_LANE_TYPE,
                lane.speed_limit_mph * MPH_TO_MPS or np.nan,
            )
            for lane_id, lane in lanes
        ],
        edges=[_parse_polyline(edge) for edge in edges],
        time=timestamps - timestamps[:1],
        tracks=[_parse_track(track) for track in scenario.tracks],
        ego_index=scenario.sdc_track_index,
        ignored_counts=ignored_counts,
        lane_links=links,
    )


def _count_ignored_fields(scenario: Any) -> Counter[str]:
    lane_ids = {state.lane for step in scenario.dynamic_map_states for state in step.lane_states}
    flag_count = len(scenario.tracks_to_predict) + len(scenario.objects_of_interest)
    return Counter(
        {
            "traffic signal(s)": len(lane_ids),
            "prediction flag(s)": flag_count + scenario.HasField("current_time_index"),
            "lidar frame(s)": len(scenario.lidar_frames),
            "camera frame(s)": len(scenario.camera_frames),
        }
    )


def _parse_polyline(feature: Any) -> FloatArray:
    return np.array([(point.x, point.y, point.z) for point in feature.polyline]).reshape(-1, 3)


def _parse_track(track: Any) -> WaymoTrack:
    states = np.array([get_state_fields(state) for state in track.states], float).reshape(-1, 10)
    return WaymoTrack(
        name=str(track.id),
        kind=KIND_BY_OBJECT_TYPE.get(track.object_type, "other"),
        is_valid=states[:, 9] == 1,
        center=states[:, :3],
        size=states[:, 3:6],
        heading=states[:, 6],
        velocity=states[:, 7:9],
    )
