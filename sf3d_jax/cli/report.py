"""The `sf3d report` command."""

from pathlib import Path
from typing import Annotated

import typer

from sf3d_jax.cli.console import enter_command_context, freeze_imports, print_json
from sf3d_jax.cli.options import JsonOption, create_option

commands = typer.Typer()


@commands.command(
    "report", epilog="Example: sf3d report results/mine results/idm --out results/both"
)
def write_report(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Result directories on the same worlds.")
    ],
    contrast: Annotated[
        list[str] | None,
        create_option(
            "A,B",
            "Two controllers or families to compare. Repeat it for several. "
            "The default is each against the first.",
        ),
    ] = None,
    replays: Annotated[
        int, create_option("N", "Simulate and link each controller's N most changed worlds.")
    ] = 0,
    out: Annotated[
        Path | None,
        create_option(
            "DIR",
            "Output directory. The default is DIR if there is only one, else under results/.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Rebuild the report from stored results, with its figures and tables as files.

    Figures are written as SVG and PDF, and tables as CSV, Markdown and LaTeX.
    """
    with enter_command_context("Replaying") as progress:
        with freeze_imports():
            from sf3d_jax.workflows import make_report

        path = make_report.make_report(
            *directories, out=out, contrasts=contrast or (), replays=replays, progress=progress
        )
    if as_json:
        print_json({"file": str(path)})
    else:
        typer.echo(f"Wrote the report to {path}, with figures/ and tables/ in the same directory")
