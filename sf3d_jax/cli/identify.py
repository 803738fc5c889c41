"""The `sf3d identify` command."""

from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli import identify_views as views
from sf3d_jax.cli import options
from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.identify_views import format_progress_note
from sf3d_jax.cli.options import (
    JsonOption,
    build_vehicle_overrides,
    create_option,
    join_with_commas,
)
from sf3d_jax.errors import InputError

commands = typer.Typer()


@commands.command(
    "identify",
    epilog="Example: sf3d identify --write-sample log.csv && "
    "sf3d identify log.csv --out results/car",
)
def identify_vehicle(
    logs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="LOG...", help="CSV or Parquet files.", show_default=False),
    ] = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    friction: Annotated[
        str | None,
        create_option("S=MU", "Initial frictions, such as 'dry=1,wet=0.7'. The default is 1."),
    ] = None,
    fit: Annotated[
        list[str] | None,
        create_option("A,B", "Parameters to fit, such as 'drag,tire,friction.wet'."),
    ] = None,
    hold: Annotated[
        list[str] | None, create_option("A,B", "Parameters to keep at their initial values.")
    ] = None,
    method: Annotated[
        str | None,
        create_option("M", "'gradient' (the default), or 'cem': the staged cross-entropy search."),
    ] = None,
    memory: Annotated[
        float | None,
        create_option(
            "SECONDS", "Time constant of the correction toward the log. The default is 2."
        ),
    ] = None,
    trials: Annotated[
        int | None, create_option("N", "Number of trials of 'cem'. The default is 320.")
    ] = None,
    seed: Annotated[
        int | None, create_option("S", "Seed of 'cem' or of the sample log. The default is 0.")
    ] = None,
    out: Annotated[
        Path | None, create_option("DIR", "Output directory. The default is under results/.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Only summarize the logs.")] = False,
    write_sample: Annotated[
        Path | None,
        create_option(
            "FILE", "Only write a synthetic log of 139 maneuvers, and print the true parameters."
        ),
    ] = None,
    noise: Annotated[
        float | None, create_option("X", "Noise scale of the sample log. The default is 1.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a vehicle and each surface's friction to driving logs.

    A log has the columns 'time', 'throttle', 'brake' and 'steering', and any of 'x', 'y', 'yaw',
    'speed', 'yaw_rate', 'lateral_speed', 'steering_angle' and 'wheel_speed_fl' (fr, rl, rr). It may
    name each row's manoeuvre and surface. Units are SI, or set in the header, as in 'speed (km/h)'.
    The fit starts from --vehicle, and reports which parameters the log cannot determine.
    """
    initial_vehicle = build_vehicle_overrides(vehicle, tire, anti_lock, traction_control, drive)
    settings = {
        "friction": friction,
        "fit": join_with_commas(fit),
        "hold": join_with_commas(hold),
        "method": method,
    }
    with enter_command_context("Fitting") as progress:
        if write_sample:
            from sf3d_jax.workflows.identify.synthetic_log import write_sample_log

            fit_options = settings | {
                "out": out,
                "check": check,
                "memory": memory,
                "trials": trials,
            }
            flags = [f"--{name}" for name, value in fit_options.items() if value]
            if logs or flags:
                raise InputError(
                    "--write-sample accepts only the vehicle flags, --noise and --seed, "
                    f"got {', '.join([*map(str, logs or ()), *flags])}"
                )
            true_parameters = write_sample_log(
                write_sample, vehicle=initial_vehicle, noise=noise, seed=seed
            )
        elif noise is not None:
            raise InputError("--noise requires --write-sample; a log's noise is estimated")
        elif check:
            from sf3d_jax.workflows.identify.logs import read_logs

            summary = read_logs(*logs or ()).to_summary()
        else:
            from sf3d_jax.workflows.identify import run

            result = run.identify(
                *logs or (),
                out=out,
                out_root="results",
                progress=lambda step_count, loss: progress(
                    step_count, None, format_progress_note(step_count, loss)
                ),
                vehicle=initial_vehicle,
                memory=memory,
                trials=trials,
                seed=seed,
                **settings,
            )
    if write_sample:
        views.show_sample_log(write_sample, true_parameters, as_json)
    elif check:
        views.show_log_summary(summary, as_json)
    else:
        views.show_fit(result, as_json)
