"""The `sf3d probe` subcommands."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli import options, probe_views
from sf3d_jax.cli.console import enter_command_context, print_result
from sf3d_jax.cli.options import (
    ConditionsOption,
    ConfigArgument,
    JsonOption,
    build_vehicle_overrides,
    create_option,
    join_with_commas,
)
from sf3d_jax.errors import InputError

commands = typer.Typer(
    name="probe",
    no_args_is_help=True,
    help="Small experiments on a vehicle, a road or a controller.",
    epilog="Example: sf3d probe brake --speed 16 --mu 0.18",
)
SpeedOption = Annotated[float, create_option("V", "Speed in m/s.")]
FrictionOption = Annotated[float, create_option("M", "The road's friction coefficient.")]


@commands.command(
    "brake", epilog="Example: sf3d probe brake --speed 16 --mu 0.18 --tire pacejka --abs"
)
def probe_brake(
    speed: SpeedOption,
    mu: FrictionOption,
    grade: Annotated[float, create_option("PERCENT", "Road grade. Positive is uphill.")] = 0.0,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    grad: Annotated[
        bool,
        typer.Option("--grad", help="Also differentiate the stop distance with respect to mu."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Brake fully on a uniform road."""
    with enter_command_context("Braking"):
        from sf3d_jax.workflows.probes import brake

        overrides = build_vehicle_overrides(vehicle, tire, anti_lock)
        result = brake.probe_brake(speed, mu, grade, overrides, grad)
    print_result(result, as_json, probe_views.show_braking)


@commands.command("step-steer", epilog="Example: sf3d probe step-steer --speed 20 --angle 0.03")
def probe_step_steer(
    speed: SpeedOption,
    angle: Annotated[
        float, create_option("RAD", "Steering angle of the wheels. Positive is left.")
    ],
    mu: FrictionOption = 1.0,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply a steering step at constant speed, and measure the response."""
    with enter_command_context("Steering"):
        from sf3d_jax.workflows.probes import handling

        overrides = build_vehicle_overrides(vehicle, tire, None, traction_control, drive)
        result = handling.probe_step_steer(speed, angle, mu, overrides)
    print_result(result, as_json, probe_views.show_step_steer)


@commands.command("skidpad", epilog="Example: sf3d probe skidpad --vehicle truck")
def probe_skidpad(
    radius: Annotated[float, create_option("R", "Radius in meters.")] = 40.0,
    mu: FrictionOption = 1.0,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    as_json: JsonOption = False,
) -> None:
    """Drive a circle at increasing speed, and find the cornering limit."""
    with enter_command_context("Circling"):
        from sf3d_jax.workflows.probes import handling

        overrides = build_vehicle_overrides(vehicle, tire, None, traction_control, drive)
        result = handling.probe_skidpad(radius, mu, overrides)
    print_result(result, as_json, probe_views.show_skidpad)


@commands.command(
    "weather", epilog="Example: sf3d probe weather --surface ac --water-mm 2 --speed 25"
)
def probe_weather(
    speed: SpeedOption,
    surface: Annotated[str, create_option("S", "Pavement type: 'ac', 'sma' or 'ogfc'.")] = "ac",
    water_mm: Annotated[float | None, create_option("H", "Water film depth.")] = None,
    rain: Annotated[
        float | None, create_option("MM_PER_H", "Rain rate, instead of a depth.")
    ] = None,
    slip: Annotated[float, create_option("S", "The slip ratio.")] = 0.15,
    as_json: JsonOption = False,
) -> None:
    """Compute the friction coefficient of a wet road."""
    with enter_command_context("Computing"):
        from sf3d_jax.workflows.probes import weather

        result = weather.probe_weather(speed, water_mm, surface, rain, slip)
    print_result(result, as_json, probe_views.show_weather)


@commands.command("surface", epilog="Example: sf3d probe surface town.xodr --x 120 --y -3.5")
def probe_surface(
    file: options.SceneArgument,
    x: Annotated[float, create_option("X", "x in the file's coordinates.", "--x")],
    y: Annotated[float, create_option("Y", "y in the file's coordinates.", "--y")],
    z: Annotated[
        float | None,
        create_option("Z", "Where roads cross, sample the level nearest to Z, not the top.", "--z"),
    ] = None,
    index: options.SceneIndexOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sample the road height and friction at one point of a map."""
    with enter_command_context("Reading"):
        from sf3d_jax.workflows.probes import surface

        result = surface.probe_surface(file, x, y, z, index or 0)
    print_result(result, as_json, probe_views.show_surface)


@commands.command("critical", epilog="Example: sf3d probe critical --controller idm --worlds 128")
def probe_critical(
    config: ConfigArgument = None,
    controller: options.ControllersOption = None,
    worlds: options.WorldCountOption = None,
    seed: options.WorldSeedOption = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the closing lane's friction at which each world's success rate first drops."""
    with enter_command_context("Searching") as progress:
        from sf3d_jax.workflows.probes import critical_friction

        result = critical_friction.probe_critical(
            config,
            progress,
            controllers=join_with_commas(controller),
            worlds=worlds,
            seed=seed,
            vehicle=build_vehicle_overrides(vehicle, tire, anti_lock, traction_control, drive),
        )
    print_result(result, as_json, probe_views.show_critical_friction)


@commands.command("grip", epilog="Example: sf3d probe grip --condition mu0.08 --out grip.png")
def probe_grip(
    config: ConfigArgument = None,
    controller: Annotated[str | None, create_option("C", "Controller, as in 'sf3d eval'.")] = None,
    condition: Annotated[str, create_option("NAME", "Condition, as in 'sf3d eval'.")] = "mu0.08",
    seconds: Annotated[float, create_option("T", "Simulated duration.")] = 16.0,
    worlds: options.WorldCountOption = None,
    seed: options.WorldSeedOption = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    out: Annotated[
        Path | None,
        create_option("FILE", "A new .png, .svg or .pdf file. The default is grip.png, numbered."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Plot the closed-loop gradient of the risk with respect to local road friction."""
    with enter_command_context("Differentiating") as progress:
        from sf3d_jax.core.config.base import expand_path
        from sf3d_jax.core.storage import write_new_file
        from sf3d_jax.workflows.plotting.figure_export import get_image_format, render_image
        from sf3d_jax.workflows.probes import grip_sensitivity, plotting

        numbered_paths = (
            Path(f"grip-{index}.png" if index > 1 else "grip.png") for index in count(1)
        )
        out = (
            expand_path(out) if out else next(path for path in numbered_paths if not path.exists())
        )
        get_image_format(out)  # validate the suffix before simulating
        if out.exists():
            raise InputError(f"{out}: already exists; delete it or pass a different --out")
        result = grip_sensitivity.probe_grip(
            config,
            condition,
            seconds,
            progress,
            controllers=controller,
            worlds=worlds,
            seed=seed,
            vehicle=build_vehicle_overrides(vehicle, tire, anti_lock, traction_control, drive),
        )
        write_new_file(out, render_image(out, lambda: plotting.build_grip_figure(result)))
    probe_views.show_grip_map(result, out, as_json)


@commands.command("conditions", epilog="Example: sf3d probe conditions --conditions mu0.08,grade-8")
def probe_conditions(
    config: ConfigArgument = None, conditions: ConditionsOption = None, as_json: JsonOption = False
) -> None:
    """Check that each condition is applied at the wheels, and brake on it from 16 m/s."""
    with enter_command_context("Probing"):
        from sf3d_jax.workflows.probes import conditions as probes

        results = probes.probe_conditions(config, conditions=join_with_commas(conditions))
    print_result(results, as_json, probe_views.show_conditions)
