"""Loading and validation of vehicle logs, and their division into segments."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.identify.columns import LABEL_COLUMNS
from sf3d_jax.workflows.identify.consistency import check_sensor_consistency
from sf3d_jax.workflows.identify.segments import (
    COMMAND_COLUMNS,
    DEFAULT_SURFACE,
    MAX_SURFACES,
    SENSOR_SPECS,
    WHEEL_SPEED_COLUMNS,
    LogSegment,
    estimate_sensor_noise,
    list_surfaces,
)
from sf3d_jax.workflows.identify.tables import LogTable, read_log_table

MAX_TIME_GAP = 1.0  # s; a longer gap splits a segment
MIN_SEGMENT_DURATION = 1.0  # s
MIN_SURFACE_ROWS = 5
COMMAND_RANGE_TOLERANCE = 0.02  # tolerated overshoot of a command's range
_MAX_COMMAND = 1 + COMMAND_RANGE_TOLERANCE
_PERCENT_HINT = "for percent, add (%) to the header"
# (minimum, maximum, error hint) by column, in SI units
COLUMN_RANGES = {
    "speed": (-150, 150, "use m/s, or add (km/h) to the header"),
    "yaw_rate": (-10, 10, "for degrees, add (deg/s) to the header"),
    "steering_angle": (-1.3, 1.3, "use the road wheel angle; for degrees, add (deg) to the header"),
    "throttle": (-COMMAND_RANGE_TOLERANCE, _MAX_COMMAND, _PERCENT_HINT),
    "brake": (-COMMAND_RANGE_TOLERANCE, _MAX_COMMAND, _PERCENT_HINT),
    "steering": (-_MAX_COMMAND, _MAX_COMMAND, f"use a fraction of full lock; {_PERCENT_HINT}"),
}


@dataclass(frozen=True)
class VehicleLogs:
    """The validated segments of one or more log files."""

    segments: list[LogSegment]
    notes: list[str]  # messages about skipped, ignored, split or clipped data

    def to_summary(self) -> dict[str, Any]:
        """Return the segment count, duration, surfaces, notes and column statistics in SI units."""
        noise_stds = estimate_sensor_noise(self.segments)
        columns = {}
        arrays_by_column = {
            name: [segment.commands[:, index] for segment in self.segments]
            for index, name in enumerate(COMMAND_COLUMNS)
        } | {
            name: [segment.get_series(name)[1] for segment in self.segments] for name in noise_stds
        }
        for name, arrays in arrays_by_column.items():
            values = np.concatenate(arrays)
            statistics = {"least": values.min(), "mean": values.mean(), "most": values.max()}
            columns[name] = {
                "unit": SENSOR_SPECS[name][0] if name in SENSOR_SPECS else "share",
                "readings": len(values),
                **{key: float(value) for key, value in statistics.items()},
                "noise": noise_stds.get(name),
            }
        return {
            "runs": len(self.segments),
            "seconds": sum(segment.duration for segment in self.segments),
            "surfaces": list_surfaces(self.segments),
            "columns": columns,
            "notes": self.notes,
        }


def read_logs(*paths: str | Path) -> VehicleLogs:
    """Read and validate CSV or Parquet logs; see docs/reference/input-formats.md.

    Args:
        *paths: Log files.

    Returns:
        Segments in SI units, with notes on skipped or clipped data.

    Raises:
        InputError: If a file is unreadable, repeated or inconsistent.
    """
    files = [expand_path(path) for path in paths]
    if not files:
        raise InputError("at least one log is required; --write-sample FILE writes an example")
    resolved_paths = [file.resolve() for file in files]
    if len(set(resolved_paths)) < len(files):
        duplicate_path = max(resolved_paths, key=resolved_paths.count)
        raise InputError(
            f"duplicate log path {duplicate_path}, "
            "which would cause underestimated parameter errors"
        )
    segments, notes = [], []
    for file in files:
        table = read_log_table(file)
        _check_columns(table)
        file_segments = list(_split_segments(table, file.name, has_multiple_files=len(files) > 1))
        check_sensor_consistency(file_segments, table.source)
        segments += file_segments
        notes += [f"{table.source}: {note}" for note in table.notes]
    if len(surfaces := list_surfaces(segments)) > MAX_SURFACES:
        raise InputError(f"the logs have {len(surfaces)} surfaces; the limit is {MAX_SURFACES}")
    names, row_counts = np.unique(
        np.concatenate([segment.surface for segment in segments]), return_counts=True
    )
    notes += [
        f"surface {name!r} has only {row_count} row(s); check its spelling"
        for name, row_count in zip(names.tolist(), row_counts, strict=True)
        if row_count < MIN_SURFACE_ROWS
    ]
    return VehicleLogs(segments, notes)


def _check_columns(table: LogTable) -> None:
    columns = table.columns
    notes_suffix = "".join(f"; {note}" for note in table.notes[:6])
    for name in ("time", *COMMAND_COLUMNS):
        if name not in columns:
            raise InputError(f"{table.source}: missing required column {name}{notes_suffix}")
    for name, values in list(columns.items()):
        is_missing = values == "" if name in LABEL_COLUMNS else np.isnan(values)
        if is_missing.any() and name not in SENSOR_SPECS:
            table.raise_row_error(
                is_missing.argmax(), f"{name} has no value; it is required in every row"
            )
        if (~is_missing).sum() < 3 and name in SENSOR_SPECS:
            table.notes.append(f"ignored {name}, which has fewer than 3 values")
            del columns[name]
        elif is_missing.any():
            table.notes.append(
                f"{name} is missing in {is_missing.sum():,} of {len(is_missing):,} rows"
            )
    if ("x" in columns) != ("y" in columns):
        raise InputError(f"{table.source}: columns x and y must occur together{notes_suffix}")
    if not columns.keys() & {"speed", "x", *WHEEL_SPEED_COLUMNS}:
        raise InputError(f"{table.source}: requires speed, x and y, or a wheel speed{notes_suffix}")
    for name, (low, high, hint) in COLUMN_RANGES.items():
        values = columns.get(name, np.empty(0))
        if (is_out_of_range := (values < low) | (values > high)).any():
            message = f"{name} is {values[is_out_of_range][0]:g}, outside {low:g} to {high:g}"
            table.raise_row_error(is_out_of_range.argmax(), f"{message}; {hint}")
    for name in COMMAND_COLUMNS:
        clipped_values = np.clip(columns[name], -1 if name == "steering" else 0, 1)
        if row_count := np.count_nonzero(clipped_values != columns[name]):
            table.notes.append(f"clipped {name} to its range in {row_count:,} row(s)")
        columns[name] = clipped_values


def _split_segments(
    table: LogTable, file_name: str, has_multiple_files: bool
) -> Iterator[LogSegment]:
    columns = table.columns
    row_times = columns["time"]
    labels = columns.get("manoeuvre", np.full(len(row_times), file_name))
    prefix = f"{file_name}: " if has_multiple_files and "manoeuvre" in columns else ""
    surface = np.strings.lower(columns.get("surface", np.full(len(row_times), DEFAULT_SURFACE)))
    commands = np.stack([columns[name] for name in COMMAND_COLUMNS], axis=1)
    _, first_indices, row_counts = np.unique(labels, return_index=True, return_counts=True)
    groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(row_counts)[:-1])
    dropped_row_count = gap_count = 0
    for row_indices in (groups[index] for index in np.argsort(first_indices)):
        time_steps = _compute_time_steps(table, row_indices)
        parts = np.split(row_indices, np.flatnonzero(time_steps > MAX_TIME_GAP + 1e-6) + 1)
        gap_count += len(parts) - 1
        for part_number, part_rows in enumerate(parts, 1):
            if row_times[part_rows[-1]] - row_times[part_rows[0]] < MIN_SEGMENT_DURATION:
                dropped_row_count += len(part_rows)
                continue
            name = f"{prefix}{labels[row_indices[0]]}" + (
                f", part {part_number}" if len(parts) > 1 else ""
            )
            measurements = {
                name: columns[name][part_rows] for name in SENSOR_SPECS if name in columns
            }
            yield LogSegment(
                name, row_times[part_rows], commands[part_rows], surface[part_rows], measurements
            )
    if dropped_row_count == len(row_times):
        message = f"{table.source}: no continuous segment of at least {MIN_SEGMENT_DURATION:g} s"
        if gap_count:
            message += f"; time steps exceed {MAX_TIME_GAP:g} s: for milliseconds, use time (ms)"
        raise InputError(message)
    if gap_count:
        table.notes.append(f"split the log at {gap_count:,} gap(s) longer than {MAX_TIME_GAP:g} s")
    if dropped_row_count:
        table.notes.append(
            f"dropped {dropped_row_count:,} row(s) in segments under {MIN_SEGMENT_DURATION:g} s"
        )


def _compute_time_steps(table: LogTable, row_indices: np.ndarray) -> np.ndarray:
    row_times = table.columns["time"][row_indices]
    time_steps = np.diff(row_times)
    if (time_steps <= 0).any():
        index = (time_steps <= 0).argmax()
        hint = (
            "remove the repeated row, or save time with more digits"
            if time_steps[index] == 0
            else "sort the rows by time, or label each segment uniquely in a manoeuvre column"
        )
        change = f"from {row_times[index]:.13g} to {row_times[index + 1]:.13g} s"
        table.raise_row_error(
            row_indices[index + 1], f"time must increase but changes {change}; {hint}"
        )
    return time_steps
