"""Synthetic logs of the standard maneuvers, with known parameters and sensor noise."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from pydantic import Field

from sf3d_jax.core.config.base import Seed, Settings, expand_path
from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.errors import InputError
from sf3d_jax.sim.physics.step import TICK_RATE
from sf3d_jax.sim.physics.vehicle import Vehicle
from sf3d_jax.tasks.config.vehicle import VehicleSettings, resolve_single_vehicle
from sf3d_jax.workflows.identify.maneuvers import build_maneuvers
from sf3d_jax.workflows.identify.parameters import FitParameterSpace
from sf3d_jax.workflows.identify.segments import (
    CHANNELS,
    COMMAND_COLUMNS,
    SENSOR_SPECS,
    LogSegment,
    list_surfaces,
    wrap_angle,
)
from sf3d_jax.workflows.identify.simulation import replay_windows
from sf3d_jax.workflows.identify.windows import split_into_windows

SURFACE_FRICTIONS = {"dry": 0.9, "wet": 0.72, "gravel": 0.58}
NOISE_SCALE = 2.5  # multiplies the noise in `SENSOR_SPECS`
PERTURBATION_RANGE = (0.08, 0.2)  # minimum and maximum magnitude, in optimizer coordinates
# Mass and tire.mu are unidentifiable, so perturbing them would only bias the other estimates.
UNPERTURBED_PARAMETERS = ("mass", "tire.mu", "front_drive_share", "bump_rate", "friction")


class _SampleSettings(Settings):
    vehicle: VehicleSettings = VehicleSettings()
    """The vehicle whose parameters are perturbed."""
    noise: float = Field(1.0, ge=0, le=100)
    """Scale factor of the sensor noise."""
    seed: Seed = 0
    """Random seed of the perturbation and noise."""


def write_sample_log(path: str | Path, **settings: Any) -> dict[str, float]:
    """Write the 139 maneuvers of a randomly perturbed vehicle to a new log.

    Args:
        path: A new .csv or .parquet file.
        **settings: `vehicle` (before perturbation), `seed` and `noise` (sensor noise scale).

    Returns:
        The ground-truth parameter values by name.

    Raises:
        InputError: If `path` exists or has another suffix, or a setting is invalid.
    """
    path = expand_path(path)
    sample_settings = _SampleSettings.parse(settings)
    writers = {".csv": pyarrow.csv.write_csv, ".parquet": pyarrow.parquet.write_table}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path}: the file suffix must be .csv or .parquet")
    if path.exists():
        raise InputError(f"{path}: already exists; choose a different path")
    rng = np.random.default_rng(sample_settings.seed)
    parameters = FitParameterSpace(
        resolve_single_vehicle(sample_settings.vehicle.build_vehicle()), SURFACE_FRICTIONS
    )
    point = _sample_perturbation(parameters, rng)
    segments = simulate_measurements(
        build_maneuvers(), *parameters.build_model(point), sample_settings.noise, rng
    )
    write_file_atomically(
        path, lambda file: writers[path.suffix.lower()](to_arrow_table(segments), file)
    )
    return dict(zip(parameters.names, parameters.to_values(point).tolist(), strict=True))


def _sample_perturbation(parameters: FitParameterSpace, rng: np.random.Generator) -> np.ndarray:
    parameter_count = len(parameters)
    is_perturbed = ~parameters.get_name_mask(UNPERTURBED_PARAMETERS, "sample")
    point = (
        rng.uniform(*PERTURBATION_RANGE, parameter_count)
        * rng.choice([-1, 1], parameter_count)
        * is_perturbed
    )
    # Fractions are perturbed by an absolute amount, not a relative one.
    is_fraction = parameters.is_linear & (parameters.linear_scales == 1)
    point = np.clip(
        point * np.where(is_fraction, 0.4, 1), parameters.lower_bounds, parameters.upper_bounds
    )
    while parameters.get_validation_error(point):
        point /= 2  # terminates because the initial point is valid
    return point


def simulate_measurements(
    segments: list[LogSegment],
    vehicle: Vehicle,
    frictions: Mapping[str, float],
    noise: float,
    rng: np.random.Generator,
) -> list[LogSegment]:
    """Simulate the commands of `segments` from rest and add measurements with `noise` scale.

    Row times must coincide with ticks, and each segment must fit in one window.
    """
    surfaces = list_surfaces(segments)
    true_values = replay_windows(
        vehicle,
        [frictions[name] for name in surfaces],
        split_into_windows(segments, surfaces, np.inf),
    )
    noisy_segments = []
    for index, segment in enumerate(segments):
        rows = true_values[np.round(segment.time * TICK_RATE).astype(int), :, index]
        measurements = {
            name: rng.normal(rows[:, CHANNELS.index(name)], noise * NOISE_SCALE * min_noise)
            for name, (_, min_noise) in SENSOR_SPECS.items()
        }
        noisy_segments.append(
            dataclasses.replace(
                segment, measurements=measurements | {"yaw": wrap_angle(measurements["yaw"])}
            )
        )
    return noisy_segments


def to_arrow_table(segments: list[LogSegment]) -> pa.Table:
    def build_columns(segment: LogSegment) -> dict[str, Any]:
        columns = {
            "time": segment.time,
            **dict(zip(COMMAND_COLUMNS, segment.commands.T, strict=True)),
        }
        rounded_columns = {
            name: values.round(5) for name, values in (columns | segment.measurements).items()
        }
        return {
            "manoeuvre": [segment.name] * len(segment.time),
            "surface": segment.surface,
            **rounded_columns,
        }

    return pa.concat_tables(pa.table(build_columns(segment)) for segment in segments)
