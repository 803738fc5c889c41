"""Selection of a built-in template for each event, and estimation of its parameters."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sf3d_jax.core.types import ComplexArray, FloatArray, IntArray
from sf3d_jax.formats.source import Track
from sf3d_jax.sim.scene.actor_kinds import ACTOR_DIMENSIONS
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE
from sf3d_jax.tasks.scenarios.highway_templates import OBSTACLE_KINDS
from sf3d_jax.tasks.scenarios.registry import TEMPLATES
from sf3d_jax.workflows.mine.conflicts import MIN_CROSSING_SINE
from sf3d_jax.workflows.mine.events import DetectedEvents
from sf3d_jax.workflows.mine.track_table import MIN_MOVING_SPEED, NO_ROW, TrackTable

LEAD_IN_FRAMES = 30  # a scenario starts this many frames before the peak, if they are recorded
HISTORY_FRAMES = 80  # maximum frames analyzed before the peak
POST_EVENT_FRAMES = 40  # maximum frames analyzed after the peak
MAX_IN_LANE_OFFSET, MIN_ADJACENT_LANE_OFFSET = 1.5, 2.0  # m from the ego's path
MIN_BRAKING_SPEED_DROP = 0.5  # m/s; a smaller speed decrease of the leader is not braking
# The 10% to 90% rise time of a sinusoidal lane change, as a fraction of its duration.
LANE_CHANGE_RISE_FRACTION = 1 - 2 * np.arccos(0.8) / np.pi
DEFAULT_HEADWAY = 1.5  # s


class TemplateFitError(Exception):
    """No template fits an event. Messages omit event details, so they can be counted."""


@dataclass(frozen=True, eq=False)
class TemplateFit:
    template: str
    parameters: dict[str, Any]
    # [frame] m, the other actor's displacement at 10 Hz: real along the ego's path, imaginary left.
    other_displacement: ComplexArray = field(default_factory=lambda: np.zeros(0, complex))


def fit_templates(
    track_table: TrackTable, events: DetectedEvents, columns: dict[str, Any]
) -> list[TemplateFit | str]:
    """Return a fit or an error message per event. Nearby events of an actor pair share a fit."""
    template_fits: list[TemplateFit | str] = []
    latest_fits: dict[frozenset[int], tuple[int, TemplateFit]] = {}
    frictions = columns["friction"].filled(1.0)
    grades = columns["grade"].filled(0.0)
    for event_index, (row, other_row) in enumerate(
        zip(events.peak_row, events.other_row, strict=True)
    ):
        try:
            if events.is_after_contact[event_index]:
                raise TemplateFitError("the event follows a collision")
            if events.kind[event_index] in ("cornering", "departure"):
                raise TemplateFitError("no template models curves or lane departures")
            if other_row == NO_ROW:
                # No lead actor. Stored event tables fix this value of the `unfit` column.
                raise TemplateFitError("nobody is ahead")
            track_pair = frozenset(track_table.track_index[[row, other_row]].tolist())
            if (
                track_pair not in latest_fits
                or abs(latest_fits[track_pair][0] - track_table.frame[row]) > LEAD_IN_FRAMES
            ):
                road_parameters = {
                    "friction": frictions[event_index],
                    "grade": grades[event_index],
                    "water": 0.0,
                }
                template_fit = _fit_event(
                    track_table,
                    row,
                    other_row,
                    track_table.frame[events.start_row[event_index]],
                    events.contact_frame[event_index],
                )
                latest_fits[track_pair] = (
                    track_table.frame[row],
                    _validate_fit(template_fit, road_parameters),
                )
            template_fits.append(latest_fits[track_pair][1])
        except TemplateFitError as error:
            template_fits.append(str(error))
    return template_fits


def _fit_event(
    track_table: TrackTable, row: int, other_row: int, start_frame: int, contact_frame: float
) -> TemplateFit:
    peak_frame = track_table.frame[row]
    track_indices = track_table.track_index[
        [row, other_row] if track_table.is_vehicle[row] else [other_row, row]
    ]
    frames = np.arange(max(peak_frame - HISTORY_FRAMES, 0), peak_frame + POST_EVENT_FRAMES)
    rows = track_table.find_row(track_indices[:, None], frames)
    missing_frames = frames[(rows == NO_ROW).any(axis=0)]
    first_frame = missing_frames[missing_frames < peak_frame].max(initial=frames[0] - 1) + 1
    end_frame = missing_frames[missing_frames > peak_frame].min(initial=frames[-1] + 1)
    if peak_frame in missing_frames or end_frame - first_frame < LOG_SAMPLE_RATE:
        raise TemplateFitError("the two tracks overlap for less than 1 s")
    rows = rows[:, first_frame - frames[0] : end_frame - frames[0]]
    onset_index = max(min(start_frame, peak_frame - LEAD_IN_FRAMES) - first_frame, 0)
    ego_row, aligned_other_row = rows[
        :, int(np.clip(contact_frame, first_frame, peak_frame)) - first_frame
    ]
    other_track = track_table.tracks[track_indices[1]]
    relative_direction = (
        track_table.travel_direction[aligned_other_row] / track_table.travel_direction[ego_row]
    )

    if track_table.speed[rows[1, onset_index:]].max() < MIN_MOVING_SPEED / 2:
        ego_row, aligned_other_row = rows[:, max(start_frame - first_frame, 0)]
        return _fit_obstacle(track_table, ego_row, aligned_other_row, other_track)
    if abs(relative_direction.imag) > MIN_CROSSING_SINE and other_track.kind in (
        "vehicle",
        "pedestrian",
    ):
        pre_contact_rows = rows[
            1, : int(np.clip(contact_frame - first_frame, 1, end_frame - first_frame))
        ]
        return _fit_crossing(track_table, rows[0, onset_index], pre_contact_rows, other_track)
    if other_track.kind != "vehicle":
        raise TemplateFitError("no template supports this actor kind")
    if relative_direction.real < 0:
        raise TemplateFitError("the other actor is oncoming")
    return _fit_longitudinal(track_table, rows, onset_index, peak_frame - first_frame)


def _fit_obstacle(
    track_table: TrackTable, ego_row: int, other_row: int, other_track: Track
) -> TemplateFit:
    relative_position = (
        track_table.position[other_row] - track_table.position[ego_row]
    ) / track_table.travel_direction[ego_row]
    log_size = np.log([other_track.length, other_track.width])
    kind = min(
        OBSTACLE_KINDS, key=lambda name: abs(np.log(ACTOR_DIMENSIONS[name][:2]) - log_size).sum()
    )
    return TemplateFit(
        "obstacle",
        {
            "speed": track_table.speed[ego_row],
            "kind": "pedestrian" if other_track.kind == "pedestrian" else kind,
            "offset": -relative_position.imag,
            "visible": relative_position.real
            - (track_table.length[ego_row] + other_track.length) / 2,
        },
    )


def _fit_crossing(
    track_table: TrackTable, ego_row: int, other_rows: IntArray, other_track: Track
) -> TemplateFit:
    """Fit a crossing, assuming that the ego keeps its speed at `ego_row`.

    The other actor's crossing time is extrapolated from its closest approach to the ego's path.
    """
    relative_positions = (
        track_table.position[other_rows] - track_table.position[ego_row]
    ) / track_table.travel_direction[ego_row]
    is_moving = track_table.speed[other_rows] > MIN_MOVING_SPEED / 2
    row = other_rows[np.where(is_moving, abs(relative_positions.imag), np.inf).argmin()]
    position = relative_positions[row - other_rows[0]]
    velocity = track_table.velocity[row] / track_table.travel_direction[ego_row]
    if track_table.speed[ego_row] < MIN_MOVING_SPEED or abs(velocity.imag) < MIN_MOVING_SPEED / 4:
        raise TemplateFitError("an actor starts from rest")
    time_to_cross = -position.imag / velocity.imag
    ego_distance = position.real + velocity.real * time_to_cross - track_table.length[ego_row] / 2
    lead_time = (
        ego_distance / track_table.speed[ego_row]
        - time_to_cross
        - (track_table.frame[row] - track_table.frame[ego_row]) / LOG_SAMPLE_RATE
    )
    common_parameters = {"speed": track_table.speed[ego_row], "lead": lead_time}
    if other_track.kind == "pedestrian":
        parameters = {"pace": abs(velocity.imag), "start": 0.0, "occluder": "none"}
        return TemplateFit("pedestrian", common_parameters | parameters)
    parameters = {"angle": abs(np.angle(velocity)), "other_speed": abs(velocity), "signal": "green"}
    return TemplateFit(
        "intersection",
        common_parameters | parameters | {"side": "right" if velocity.imag > 0 else "left"},
    )


def _fit_longitudinal(
    track_table: TrackTable, rows: IntArray, onset_index: int, peak_index: int
) -> TemplateFit:
    """Fit `cut-in` or `following`.

    Positions are relative to the ego's path, so a curve or an ego lane change is not a cut-in.
    """
    ego_rows, other_rows = rows
    arc_length, position = _project_onto_path(track_table, ego_rows, other_rows)
    lateral_distance = abs(position.imag)
    speed = track_table.speed[other_rows]
    if not (lateral_distance[peak_index:] < MAX_IN_LANE_OFFSET).any():
        raise TemplateFitError("the other actor never enters the ego's path")
    entry_index = peak_index + (lateral_distance[peak_index:] < MAX_IN_LANE_OFFSET).argmax()
    parameters: dict[str, Any]
    if (
        outside_indices := np.flatnonzero(lateral_distance[:entry_index] > MIN_ADJACENT_LANE_OFFSET)
    ).size:
        max_offset_index = lateral_distance[: outside_indices[-1] + 1].argmax()
        offset, final_offset = (
            lateral_distance[max_offset_index],
            lateral_distance[entry_index:].min(),
        )
        duration, start_time = _measure_transition(
            lateral_distance,
            max_offset_index,
            entry_index + lateral_distance[entry_index:].argmin(),
            LANE_CHANGE_RISE_FRACTION,
        )
        template = "cut-in"
        onset_index = int(np.clip(round(start_time * LOG_SAMPLE_RATE), 0, entry_index))
        parameters = {
            "offset": min(max(offset - final_offset, MIN_ADJACENT_LANE_OFFSET), 5.0),
            "duration": duration,
        }
        parameters |= {
            "side": "left" if position.imag[max_offset_index] > 0 else "right",
            "weather": "clear",
        }
        # In the template, the other actor changes lanes at constant speed and may then stop.
        end_index = min(onset_index + round(duration * LOG_SAMPLE_RATE), len(speed) - 1)
        other_speed = speed[onset_index : end_index + 1].mean()
        remaining_frames = len(speed) - 1 - end_index
        if remaining_frames >= LOG_SAMPLE_RATE and speed[-1] < other_speed / 2:
            parameters["braking"] = (other_speed - speed[-1]) * LOG_SAMPLE_RATE / remaining_frames
    else:
        min_speed_index = onset_index + speed[onset_index:].argmin()
        template = "following"
        other_speed = speed[onset_index]
        speed_drop = speed[onset_index] - speed[min_speed_index]
        parameters = {"braking": 0.0, "final_speed": speed[onset_index]}
        if speed_drop > MIN_BRAKING_SPEED_DROP:
            duration, start_time = _measure_transition(speed, onset_index, min_speed_index, 0.8)
            delay = max(start_time - onset_index / LOG_SAMPLE_RATE, 0.0)
            parameters = {
                "braking": speed_drop / duration,
                "delay": delay,
                "final_speed": speed[min_speed_index],
            }
    gap = (
        position.real[onset_index]
        - arc_length[onset_index]
        - track_table.length[rows[:, 0]].sum() / 2
    )
    if (ego_speed := track_table.speed[ego_rows[onset_index]]) < MIN_MOVING_SPEED:
        raise TemplateFitError("an actor starts from rest")
    if template == "following":  # keeps the controller from widening the gap to its default
        parameters["headway"] = np.clip(gap / ego_speed, 0.1, DEFAULT_HEADWAY)
    parameters |= {"speed": ego_speed, "gap": gap, "speed_difference": other_speed - ego_speed}
    return TemplateFit(template, parameters, position[onset_index:] - position[onset_index])


def _project_onto_path(
    track_table: TrackTable, ego_rows: IntArray, other_rows: IntArray
) -> tuple[FloatArray, ComplexArray]:
    """Return the ego's arc length and the other actor's Frenet position (arc length + i * left)."""
    path_rows = track_table.find_row(
        track_table.track_index[ego_rows[0]],
        track_table.frame[ego_rows[0]] + np.arange(len(ego_rows) + HISTORY_FRAMES),
    )
    path_rows = path_rows[path_rows != NO_ROW]
    arc_length = np.r_[0, np.cumsum(abs(np.diff(track_table.position[path_rows])))]
    nearest_indices = abs(
        track_table.position[other_rows, None] - track_table.position[path_rows]
    ).argmin(axis=1)
    # Beyond the path's end, the chord of a circular arc is parallel to its mean end heading.
    chord = np.exp(
        1j
        * np.angle(
            track_table.heading[path_rows[nearest_indices]] + track_table.heading[other_rows]
        )
    )
    offset = track_table.position[other_rows] - track_table.position[path_rows[nearest_indices]]
    return arc_length, arc_length[nearest_indices] + offset / chord


def _measure_transition(
    values: FloatArray, start_index: Any, end_index: Any, rise_fraction: float
) -> tuple[float, float]:
    """Return the duration and start time (s) of the decrease of `values` between two indices.

    `rise_fraction` is the ratio of the 10% to 90% transition time to the full duration.
    """
    running_minimum = np.minimum.accumulate(values[start_index : end_index + 1])
    levels = running_minimum[0] + (running_minimum[-1] - running_minimum[0]) * np.array([0.1, 0.9])
    time_10, time_90 = (
        start_index + np.interp(-levels, -running_minimum, np.arange(len(running_minimum)))
    ) / LOG_SAMPLE_RATE
    duration = max(time_90 - time_10, 0.1) / rise_fraction
    return duration, time_10 - duration * (1 - rise_fraction) / 2


def _validate_fit(template_fit: TemplateFit, road_parameters: dict[str, float]) -> TemplateFit:
    parameters = template_fit.parameters | road_parameters
    space = TEMPLATES[template_fit.template].space
    for name, value in parameters.items():
        if not isinstance(value, str):
            parameters[name] = round(float(value), 3)
            low, high = space.parameters[name].limits
            if not low <= parameters[name] <= high:
                raise TemplateFitError(
                    f"parameter {name} is outside the limits of {template_fit.template}"
                )
    return TemplateFit(template_fit.template, parameters, template_fit.other_displacement)
