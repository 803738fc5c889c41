"""The `sf3d inspect` command and its console output."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli.console import enter_command_context, print_json, print_table
from sf3d_jax.cli.options import JsonOption, SceneArgument, SceneIndexOption, create_option

commands = typer.Typer()


@commands.command("inspect", epilog="Example: sf3d inspect town.xodr --picture town.png")
def inspect_file(
    file: SceneArgument,
    index: SceneIndexOption = None,
    picture: Annotated[
        Path | None,
        create_option("FILE", "Plot the scene as .png, .svg or .pdf.", "--picture", "--out"),
    ] = None,
    save: Annotated[
        Path | None, create_option("FILE", "Save the imported scene as an .npz file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Summarize the imported and the ignored content of a map, a log or a scenario."""
    with enter_command_context("Reading"):
        from sf3d_jax.workflows.inspect import inspect_scene

        report = inspect_scene(file, index=index, picture=picture, save=save)
    if as_json:
        return print_json(asdict(report))
    print_table(
        ["Scene", "Format", "Lanes", "Driving km", "Actors", "Log s", "Height m", "mu"],
        (
            [
                *(
                    scene.name,
                    scene.format,
                    f"{scene.lanes:,}",
                    f"{scene.driving_length / 1000:.2f}",
                ),
                *(
                    f"{scene.actors:,}",
                    f"{scene.duration:.1f}",
                    _format_range(scene.z),
                    _format_range(scene.mu),
                ),
            ]
            for scene in report.scenes
        ),
    )
    if report.variants:
        typer.echo(f"\nThe ego is {report.scenes[0].ego}. Variants: {report.variants:,}")
    if report.ignored:
        typer.echo("\n  ".join(["\nIgnored:", *report.ignored]))
    for kind, path in (("picture", picture), ("scene", save)):
        if path:
            typer.echo(f"Wrote the {kind} to {path}")


def _format_range(bounds: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(f"{round(bound, 2):g}" for bound in bounds))
