"""The `sf3d eval` command."""

from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli import options
from sf3d_jax.cli.console import enter_command_context, freeze_imports
from sf3d_jax.cli.options import (
    JsonOption,
    build_vehicle_overrides,
    create_option,
    join_with_commas,
)
from sf3d_jax.errors import InputError

commands = typer.Typer()


@commands.command(
    "eval", epilog="Example: sf3d eval --conditions mu0.08,grade-8 --worlds 256 --out results/ice"
)
def run_evaluation(
    config: options.ConfigArgument = None,
    task: Annotated[
        str | None,
        create_option(
            "NAME",
            "A task that 'sf3d tasks' lists, 'all' for every benchmark task, or "
            "package.module:name. The default is 'lane-closure'.",
        ),
    ] = None,
    controller: options.ControllersOption = None,
    conditions: options.ConditionsOption = None,
    worlds: options.WorldCountOption = None,
    seed: options.WorldSeedOption = None,
    scene: options.SceneOption = None,
    recorded: Annotated[
        str | None,
        create_option(
            "R",
            "Behavior of a scene's recorded non-ego vehicles: 'replay' (the default), or 'drive' "
            "under the controller. '--controller log' tracks their recorded trajectories.",
        ),
    ] = None,
    trip: Annotated[
        float | None,
        create_option("M", "Goal distance of a spawned vehicle, in meters. The default is 300."),
    ] = None,
    vehicles: Annotated[
        int | None, create_option("N", "Vehicles per world. The default is 12.")
    ] = None,
    protocol: Annotated[
        str | None,
        create_option(
            "P",
            "'independent' (the default), or 'paper': a rollover or leaving the terrain "
            "ends the whole world.",
        ),
    ] = None,
    among: Annotated[
        str | None, create_option("C", "Mixed traffic: the controller of the background vehicles.")
    ] = None,
    share: Annotated[
        float | None,
        create_option(
            "S", "With --among, the fraction under test, such as 0.25. The default is one vehicle."
        ),
    ] = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    model: options.ModelOption = None,
    out: Annotated[
        Path | None,
        create_option("DIR", "The result directory. The default is a subdirectory of results/."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a task, or a custom scene, under each condition.

    Each world is paired with the same world on the reference road. The default controller is 'idm'.
    Repeat the command to resume an interrupted run.
    """
    with enter_command_context("Simulating") as progress:
        with freeze_imports():
            from sf3d_jax.cli import evaluate_views
            from sf3d_jax.workflows.evaluate import run
            from sf3d_jax.workflows.report import figures  # noqa: F401 (the report imports it later)

        if share is not None and among is None and config is None:
            raise InputError("--share: requires --among, the controller of the other vehicles")
        scene_overrides = {"file": scene, "recorded": recorded, "trip": trip}
        has_scene_overrides = any(value is not None for value in scene_overrides.values())
        if has_scene_overrides and scene is None and config is None:
            raise InputError("--recorded and --trip require --scene, a map or a log")
        results = run.evaluate(
            config,
            task=task,
            out=out,
            out_root="results",
            progress=progress,
            controllers=join_with_commas(controller),
            conditions=join_with_commas(conditions),
            worlds=worlds,
            seed=seed,
            protocol=protocol,
            scene=scene_overrides if has_scene_overrides else None,
            traffic={"vehicles": vehicles},
            vehicle=build_vehicle_overrides(
                vehicle, tire, anti_lock, traction_control, drive, model
            ),
            mixed=None if among is None and share is None else {"among": among, "share": share},
        )
    if isinstance(results, dict):
        evaluate_views.show_task_results(results, as_json)
    else:
        evaluate_views.show_results(results, as_json)
