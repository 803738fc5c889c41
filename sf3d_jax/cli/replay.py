"""The `sf3d replay` command."""

from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli import library_options
from sf3d_jax.cli.console import enter_command_context, print_json
from sf3d_jax.cli.options import JsonOption, create_option
from sf3d_jax.errors import InputError

commands = typer.Typer()


@commands.command(
    "replay",
    epilog="Examples: sf3d replay results/ice --world 100003 --condition mu0.08, or "
    "sf3d replay scenarios.duckdb --scenario 12",
)
def write_replay(
    source: Annotated[
        Path,
        typer.Argument(metavar="DIR_OR_LIBRARY", help="A result directory or a library's file."),
    ],
    world: Annotated[
        int | None, create_option("SEED", "In a directory, the world's 'scene_seed'.")
    ] = None,
    condition: Annotated[
        str | None, create_option("NAME", "In a directory, one of the run's conditions.")
    ] = None,
    scenario: Annotated[int | None, create_option("ID", "In a library, the scenario.")] = None,
    controller: Annotated[
        str | None,
        create_option(
            "C", "A controller of the run (the default is the first); any for a scenario."
        ),
    ] = None,
    among: Annotated[
        str | None, create_option("C", "The background controller, if it is user code.")
    ] = None,
    task: Annotated[
        str | None, create_option("NAME", "The run's task, if it is user code.")
    ] = None,
    version: library_options.VersionOption = None,
    template: library_options.UserTemplateOption = None,
    vehicle: Annotated[
        int | None,
        create_option("N", "Vehicle to follow. The default is the most affected, or the ego."),
    ] = None,
    out: Annotated[
        Path | None,
        create_option(
            "FILE",
            "An .html, .gif or .png file. The default is a page under replays/, in the "
            "directory or next to the library.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Resimulate one world or one stored scenario, and display it next to its reference."""
    with enter_command_context("Simulating") as progress:
        from sf3d_jax.workflows.replay import run

        if scenario is not None and (world, condition, among, task) == (None,) * 4:
            path = run.replay_scenario(
                scenario,
                source,
                version=version,
                template=template,
                controller=controller,
                vehicle=vehicle,
                out=out,
                progress=progress,
            )
        elif world is None or condition is None or (scenario, version, template) != (None,) * 3:
            selectors = {
                "world": world,
                "condition": condition,
                "among": among,
                "task": task,
                "scenario": scenario,
                "version": version,
                "template": template,
            }
            flags = [f"--{name}" for name, value in selectors.items() if value is not None]
            raise InputError(
                "expected a result directory with --world and --condition (optionally --among), "
                "or a library with --scenario (optionally --version or --template), "
                f"got {', '.join(flags) or 'none of these flags'}"
            )
        else:
            path = run.replay(
                source,
                world,
                condition,
                controller=controller,
                among=among,
                task=task,
                vehicle=vehicle,
                out=out,
                progress=progress,
            )
    if as_json:
        print_json({"file": str(path)})
    else:
        typer.echo(f"Wrote the replay to {path}")
