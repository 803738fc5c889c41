"""The `sf3d export` command and its console output."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli import library_options
from sf3d_jax.cli.console import enter_command_context, print_json
from sf3d_jax.cli.options import JsonOption, create_option

commands = typer.Typer()


@commands.command(
    "export",
    epilog="Examples: sf3d export 12 --out cut.xosc, or "
    "sf3d export cut-in --set gap=12 --set friction=0.3 --out cut.xosc",
)
def export_scenario(
    scenario: Annotated[
        str,
        typer.Argument(
            metavar="ID_OR_TEMPLATE",
            help="A stored scenario, or a template or its YAML file, at its median parameters.",
        ),
    ],
    out: Annotated[
        Path, create_option("FILE", "An .xosc file. The road is written next to it, as .xodr.")
    ],
    assignments: Annotated[
        list[str] | None,
        create_option("NAME=VALUE", "A parameter's value. Repeatable.", "--set"),
    ] = None,
    seed: Annotated[
        int | None,
        create_option("S", "Perception noise seed. The default is the stored seed, or 0."),
    ] = None,
    controller: library_options.EgoControllerOption = None,
    ego_trajectory: Annotated[
        bool,
        typer.Option(
            "--ego-trajectory", help="Write the ego's trajectory instead of a controller."
        ),
    ] = False,
    version: library_options.VersionOption = None,
    template: library_options.UserTemplateOption = None,
    library: library_options.LibraryOption = library_options.DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Write a scenario as OpenSCENARIO, and its road as OpenDRIVE with friction and height.

    Non-ego actors are written as simulated trajectories. The ego is assigned to a controller.
    """
    with enter_command_context("Simulating"):
        from sf3d_jax.workflows.export import run

        result = run.export(
            int(scenario) if scenario.isdecimal() else scenario,
            out,
            parameters=library_options.parse_assignments("--set", assignments),
            seed=seed,
            controller=controller,
            ego_trajectory=ego_trajectory,
            library=library,
            version=version,
            template=template,
        )
    if as_json:
        paths = {"scenario": str(result.scenario), "road": str(result.road)}
        return print_json(asdict(result) | paths)
    if result.left_out:
        typer.echo(f"sf3d: warning: not exported: {', '.join(result.left_out)}.", err=True)
    formatted_parameters = (
        f"{name}={value if isinstance(value, str) else format(value, '.4g')}"
        for name, value in result.parameters.items()
    )
    typer.echo(f"{result.template}: {', '.join(formatted_parameters)}")
    typer.echo(f"{', '.join(result.actors)} for {result.seconds:g} s, with {result.controller}")
    typer.echo(f"Wrote the scenario to {result.scenario} and the road to {result.road}")
