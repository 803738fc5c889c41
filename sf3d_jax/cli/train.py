"""The `sf3d train` command."""

from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli import options
from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.options import JsonOption, build_vehicle_overrides, create_option

commands = typer.Typer()


@commands.command("train", epilog="Example: sf3d train l1 --seed 1 --out runs/preview")
def train_policy(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="PRESET_OR_CONFIG",
            help="'l0', 'l0c', 'l0t', 'l1', 'l2', 'robust', 'goal', 'town', or a YAML file.",
        ),
    ],
    seed: options.RunSeedOption = None,
    steps: Annotated[
        str | None,
        create_option(
            "N", "The budget in agent decisions, such as 5e6. The preset sets the default."
        ),
    ] = None,
    parent: Annotated[
        str | None,
        create_option(
            "POLICY",
            "The policy to start from: a built-in policy, a training directory, or 'none'. "
            "Presets other than 'l0' and 'goal' start from a built-in policy of the same seed.",
            "--from",
        ),
    ] = None,
    out: Annotated[
        Path | None, create_option("DIR", "Output directory. The default is under runs/.")
    ] = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    traction_control: options.TractionControlOption = None,
    drive: options.DriveOption = None,
    model: options.ModelOption = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Log for TensorBoard too.")
    ] = False,
    checkpoint_every: Annotated[float, create_option("SECONDS", "Checkpoint interval.")] = 30.0,
    as_json: JsonOption = False,
) -> None:
    """Train a driving policy with PPO.

    Repeat the command to resume an interrupted run from its last checkpoint. The final weights
    equal those of an uninterrupted run.
    """
    with enter_command_context("Training") as progress:
        from sf3d_jax.cli import train_views
        from sf3d_jax.workflows.train import run

        training = run.train(
            recipe,
            out=out,
            progress=lambda rows, budget: progress(*train_views.get_progress_status(rows, budget)),
            tensorboard=tensorboard,
            checkpoint_every=checkpoint_every,
            seed=seed,
            steps=steps,
            parent=parent,
            vehicle=build_vehicle_overrides(
                vehicle, tire, anti_lock, traction_control, drive, model
            ),
        )
    train_views.show_training(training, as_json)
