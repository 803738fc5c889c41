"""Console output of the `sf3d probe` subcommands."""

import math
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from typer import echo

from sf3d_jax.cli.console import format_number, print_json, print_table

if TYPE_CHECKING:  # running one probe must not import the others
    from sf3d_jax.workflows.probes.brake import BrakeProbeResult
    from sf3d_jax.workflows.probes.conditions import ConditionProbeResult
    from sf3d_jax.workflows.probes.critical_friction import CriticalFriction
    from sf3d_jax.workflows.probes.grip_sensitivity import GripSensitivityMap
    from sf3d_jax.workflows.probes.handling import SkidpadProbeResult, StepSteerProbeResult
    from sf3d_jax.workflows.probes.surface import SurfaceProbeResult
    from sf3d_jax.workflows.probes.weather import WeatherProbeResult


def show_braking(probe: BrakeProbeResult) -> None:
    if probe.stop_distance is None:
        echo("The vehicle does not stop: the friction is too low.")
    else:
        suffix = "" if probe.holds else " It then slides backward."
        echo(f"Stops after {probe.stop_distance:.2f} m, in {probe.stop_time:.2f} s.{suffix}")
        if probe.d_stop_distance_d_mu is not None:
            echo(
                f"The stop distance changes by {probe.d_stop_distance_d_mu:+.2f} m per unit of mu."
            )


def show_conditions(probes: list[ConditionProbeResult]) -> None:

    def format_row(probe: ConditionProbeResult) -> list[str]:
        measured_values = (probe.mu_closing, probe.mu_open, round(probe.grade, 1))
        braking_cells = (
            format_number(value, ".1f") for value in (probe.stop_distance, probe.exit_speed)
        )
        applied_label = "yes" if probe.reaches_wheels else "no"
        return [
            probe.condition,
            applied_label,
            *(f"{value:g}" for value in measured_values),
            *braking_cells,
        ]

    titles = ["Condition", "Reaches", "mu closing", "mu open", "Grade %", "Stop m", "Exit m/s"]
    print_table(titles, map(format_row, probes))


def show_step_steer(probe: StepSteerProbeResult) -> None:
    if probe.outcome != "steady":
        outcome_labels = {"spin": "spins", "rollover": "overturns", "unsettled": "does not settle"}
        return echo(f"The vehicle {outcome_labels[probe.outcome]}.")
    echo(
        f"Settles at {probe.yaw_rate:.4f} rad/s and {probe.lateral_acceleration:.2f} m/s², "
        f"at {probe.steady_speed:.1f} m/s with {probe.sideslip:+.4f} rad of sideslip.\n"
        f"Response time: {probe.response_time:.2f} s. Overshoot: {probe.overshoot:.1%}."
    )


def show_skidpad(probe: SkidpadProbeResult) -> None:
    echo(
        f"Maximum lateral acceleration: {probe.lateral_acceleration:.2f} m/s² "
        f"at {probe.speed:.1f} m/s. Limit: {probe.limit}.\n"
        f"Understeer gradient: {format_number(probe.understeer_gradient, '+.5f')} rad per m/s²."
    )


def show_weather(probe: WeatherProbeResult) -> None:
    echo(f"mu is {probe.mu:.4f} under {probe.water_mm:g} mm: {probe.factor:.1%} of the dry road's.")
    if speed := probe.hydroplaning_speed:
        echo(f"The tire hydroplanes above {speed:.1f} m/s ({3.6 * speed:.1f} km/h).")


def show_critical_friction(results: list[CriticalFriction]) -> None:
    for name, group in groupby(results, lambda result: result.controller):
        world_results = sorted(group, key=lambda result: -(result.critical_mu or 0))
        rows = (
            [
                str(result.scene_seed),
                format_number(result.critical_mu),
                format_number(result.safe_mu),
            ]
            for result in world_results
        )
        echo(f"{name}\n")
        print_table(["World", "Critical mu", "Safe mu"], rows)
        median_mu = world_results[(len(world_results) - 1) // 2].critical_mu
        echo(
            f"\nThe median critical mu is {median_mu:g}.\n"
            if median_mu
            else "\nMost worlds have no critical mu.\n"
        )


def show_grip_map(grip_map: GripSensitivityMap, path: Path, as_json: bool) -> None:
    import numpy as np  # `--help` imports this module, and must not load NumPy

    station_index, offset_index = np.unravel_index(
        np.abs(grip_map.sensitivity).argmax(), grip_map.sensitivity.shape
    )
    peak = {
        "station": float(grip_map.stations[station_index]),
        "offset": float(grip_map.offsets[offset_index]),
    }
    if as_json:
        fields = {key: np.asarray(value).tolist() for key, value in vars(grip_map).items()}
        summary = {"file": str(path), "peak": peak if grip_map.sensitivity.any() else None}
        return print_json(summary | fields)
    if grip_map.sensitivity.any():
        echo("Peak sensitivity at station {station:.0f} m, offset {offset:+.1f} m.".format(**peak))
    else:
        echo("No tire saturates, so the gradient with respect to friction is zero.")
    echo(
        f"Of {grip_map.worlds} worlds, {grip_map.scaled_down} were scaled down, "
        f"and {grip_map.left_out} had no finite gradient. Figure: {path}"
    )


def show_surface(probe: SurfaceProbeResult) -> None:
    location = (
        "Off all lanes, on extrapolated terrain" if probe.lane is None else f"Lane {probe.lane}"
    )
    slope_percent = 100 * math.hypot(*probe.slope)
    echo(f"{location}: z {probe.z:.3f} m, mu {probe.mu:g}, slope {slope_percent:.1f}%")
    if len(probe.levels) > 1:
        levels = " and ".join(f"{level:.2f}" for level in probe.levels)
        echo(f"Roads cross here, at {levels} m. Select a level with --z.")
