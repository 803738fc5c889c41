"""Event detection by thresholding per-step measures with hysteresis, and event features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from sf3d_jax.core.config.base import Settings
from sf3d_jax.core.types import FloatArray, IntArray
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE
from sf3d_jax.workflows.mine.conflicts import (
    ConflictMeasure,
    compute_post_encroachment_time,
    compute_ttc_and_headway,
)
from sf3d_jax.workflows.mine.lane_matching import LaneMatch
from sf3d_jax.workflows.mine.track_table import MIN_MOVING_SPEED, NO_ROW, TrackTable

# An event continues while its severity (1 at the threshold) exceeds this value.
HYSTERESIS_RATIO = 0.8
MIN_LOOKAHEAD_TIME = 4.0  # s, minimum horizon for finding the lead vehicle
CONTACT_TTC_THRESHOLD = 0.05  # s; after smoothing, a lower TTC is indistinguishable from contact
TIME_BASED_KINDS = ("ttc", "headway", "pet")  # kinds for which lower values are more severe
EVENT_UNITS = dict.fromkeys(TIME_BASED_KINDS, "s") | {
    "braking": "m/s²",
    "cornering": "m/s²",
    "departure": "lanes",
}


class EventThresholds(Settings):
    """Thresholds and noise filters for event detection."""

    ttc: float = Field(3.0, gt=0, le=8)
    """Time to collision below which an event occurs, in s."""
    headway: float = Field(1.0, gt=0, le=8)
    """Time headway below which an event occurs, in s."""
    pet: float = Field(1.5, gt=0, le=8)
    """Post-encroachment time below which an event occurs, in s."""
    braking: float = Field(4.0, gt=0, le=100)
    """Deceleration threshold, in m/s²."""
    cornering: float = Field(3.0, gt=0, le=100)
    """Lateral acceleration threshold, in m/s²."""
    departure: float = Field(0.3, gt=0, lt=1.5)
    """Lane offset threshold, in lane widths."""
    smoothing: float = Field(1.2, ge=0, le=5)
    """Smoothing window, in s."""
    hold: float = Field(0.3, ge=0, le=60)
    """Minimum event duration, in s; does not apply to `pet`."""
    pause: float = Field(1.0, ge=0, le=60)
    """Gap that separates two events, in s."""


@dataclass(frozen=True)
class DetectedEvents:
    """The events of one scene. Fields have shape `[event]`; rows index the track table."""

    kind: Any  # a key of `EVENT_UNITS`
    value: FloatArray  # at peak severity
    start_row: IntArray
    peak_row: IntArray
    end_row: IntArray
    other_row: IntArray  # the other actor at the peak, or `NO_ROW`
    contact_frame: FloatArray  # first frame affected by a collision of the actor, or infinite
    is_after_contact: Any  # bool, whether a collision precedes the event


def detect_events(
    track_table: TrackTable, lane_match: LaneMatch, thresholds: EventThresholds
) -> DetectedEvents:
    horizon = max(thresholds.ttc / HYSTERESIS_RATIO, thresholds.headway / HYSTERESIS_RATIO)
    ttc, headway = compute_ttc_and_headway(track_table, max(horizon, MIN_LOOKAHEAD_TIME))
    pet = compute_post_encroachment_time(track_table, thresholds.pet)
    leader_row = np.where(ttc.other_row != NO_ROW, ttc.other_row, headway.other_row)

    def build_ego_measure(value: FloatArray) -> ConflictMeasure:
        is_moving_vehicle = track_table.is_vehicle & (track_table.speed > MIN_MOVING_SPEED)
        return ConflictMeasure(np.where(is_moving_vehicle, value, 0.0), leader_row)

    measures = {
        "ttc": ttc,
        "headway": headway,
        "pet": pet,
        "braking": build_ego_measure(-track_table.acceleration),
        "cornering": build_ego_measure(abs(track_table.lateral_acceleration)),
        "departure": build_ego_measure(abs(lane_match.lane_offset)),
    }
    contact_rows = np.flatnonzero(ttc.value < CONTACT_TTC_THRESHOLD)
    contact_frames = np.full(len(track_table.tracks), np.inf)
    for rows in (contact_rows, ttc.other_row[contact_rows]):
        np.minimum.at(contact_frames, track_table.track_index[rows], track_table.frame[rows])

    fields_by_kind = []
    for kind, measure in measures.items():
        start_rows, peak_rows, end_rows = _find_event_rows(track_table, kind, measure, thresholds)
        other_row = measure.other_row[peak_rows]
        other_row = np.where(
            other_row == NO_ROW,
            NO_ROW,
            track_table.find_row(track_table.track_index[other_row], track_table.frame[peak_rows]),
        )
        if kind == "pet":  # the first actor's track may have ended by the peak frame
            other_row = np.where(other_row == NO_ROW, measure.other_row[peak_rows], other_row)
        # Smoothing makes a collision visible half a window early.
        half_window = thresholds.smoothing * LOG_SAMPLE_RATE / 2
        contact_frame = contact_frames[track_table.track_index[start_rows]] - half_window
        is_after_contact = (
            contact_frame + half_window * (kind in TIME_BASED_KINDS)
            <= track_table.frame[start_rows]
        )
        event_kinds = np.full(len(start_rows), kind)
        event_rows = start_rows, peak_rows, end_rows, other_row
        fields_by_kind.append(
            (event_kinds, measure.value[peak_rows], *event_rows, contact_frame, is_after_contact)
        )
    fields = [np.concatenate(field) for field in zip(*fields_by_kind, strict=True)]
    sorted_indices = np.argsort(track_table.frame[fields[2]], kind="stable")
    return DetectedEvents(*(field[sorted_indices] for field in fields))


def _find_event_rows(
    track_table: TrackTable, kind: str, measure: ConflictMeasure, thresholds: EventThresholds
) -> IntArray:
    """Return `[3, event]`: the first, peak and last row that exceeds the threshold of `kind`."""
    threshold = getattr(thresholds, kind)
    with np.errstate(divide="ignore"):
        severity = (
            threshold / measure.value if kind in TIME_BASED_KINDS else measure.value / threshold
        )
    rows = np.flatnonzero(severity > HYSTERESIS_RATIO)
    track_pairs = np.stack([track_table.track_index[rows]] * 2)
    if kind in TIME_BASED_KINDS:
        # Group by unordered pair, since a conflict can be assigned to either actor over time.
        track_pairs = np.sort(
            [track_table.track_index[rows], track_table.track_index[measure.other_row[rows]]],
            axis=0,
        )
    sorted_indices = np.lexsort([track_table.frame[rows], *track_pairs])
    rows, track_pairs = rows[sorted_indices], track_pairs[:, sorted_indices]
    is_gap = np.diff(track_table.frame[rows]) - 1 > thresholds.pause * LOG_SAMPLE_RATE
    event_index = np.r_[0, np.cumsum(is_gap | np.diff(track_pairs).any(axis=0))][: len(rows)]

    is_exceeded = severity[rows] > 1
    rows, event_index = rows[is_exceeded], event_index[is_exceeded]
    _, first_indices, row_counts = np.unique(event_index, return_index=True, return_counts=True)
    peak_indices = np.lexsort([-severity[rows], event_index])[first_indices]
    is_long_enough = (row_counts >= round(thresholds.hold * LOG_SAMPLE_RATE)) | (kind == "pet")
    return rows[
        np.stack([first_indices, peak_indices, first_indices + row_counts - 1])[:, is_long_enough]
    ]


def build_event_columns(
    track_table: TrackTable, lane_match: LaneMatch, events: DetectedEvents
) -> dict[str, Any]:
    """Return the event table's columns, sampled at each event's peak. Unknown values are masked."""
    row, other_row = events.peak_row, events.other_row
    has_no_other_actor = other_row == NO_ROW
    direction = track_table.travel_direction
    actor_names = np.array([track.name for track in track_table.tracks], str)
    actor_kinds = np.array([track.kind for track in track_table.tracks], str)
    offset = (track_table.position[other_row] - track_table.position[row]) / direction[row]
    relative_heading = track_table.heading[other_row] / direction[row]
    extent = (
        abs(relative_heading.real) * track_table.length[other_row]
        + abs(relative_heading.imag) * track_table.width[other_row]
    )
    closing_speed = (
        (track_table.velocity[row] - track_table.velocity[other_row]) / direction[row]
    ).real
    other_actor_columns = {
        "other": actor_names[track_table.track_index[other_row]],
        "other_kind": actor_kinds[track_table.track_index[other_row]],
        "gap": offset.real - (track_table.length[row] + extent) / 2,
        "side": offset.imag,
        "angle": abs(np.angle(direction[other_row] / direction[row])),
        "closing_speed": closing_speed,
        "other_speed": track_table.speed[other_row],
        "other_acceleration": track_table.acceleration[other_row],
    }

    def fill_from_lane(logged_values: FloatArray, lane_values: FloatArray) -> Any:
        return np.ma.masked_invalid(
            np.where(np.isnan(logged_values[row]), lane_values[row], logged_values[row])
        )

    return {
        "kind": events.kind,
        "value": events.value,
        "time": track_table.frame[row] / LOG_SAMPLE_RATE,
        "start": track_table.frame[events.start_row] / LOG_SAMPLE_RATE,
        "end": track_table.frame[events.end_row] / LOG_SAMPLE_RATE,
        "actor": actor_names[track_table.track_index[row]],
        "x": track_table.position[row].real,
        "y": track_table.position[row].imag,
        "speed": track_table.speed[row],
        "acceleration": track_table.acceleration[row],
        "lateral_acceleration": track_table.lateral_acceleration[row],
        "lane_offset": np.ma.masked_invalid(lane_match.lane_offset[row]),
        "friction": fill_from_lane(track_table.friction, lane_match.friction),
        "grade": fill_from_lane(track_table.grade, lane_match.grade) * 100,
        **{
            name: np.ma.array(values, mask=has_no_other_actor)
            for name, values in other_actor_columns.items()
        },
        "after_contact": events.is_after_contact,
    }
