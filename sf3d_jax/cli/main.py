"""The `sf3d` entry point, which registers the commands of the other modules."""

from typing import Annotated

import typer

from sf3d_jax import __version__
from sf3d_jax.cli import (
    adversary,
    bench,
    evaluate,
    export,
    generate,
    identify,
    inspect,
    library,
    mine,
    policies,
    probe,
    query,
    replay,
    report,
    search,
    suites,
    tasks,
    train,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (
    *(evaluate, tasks, report, replay, train, policies, bench, probe, identify, inspect),
    *(generate, search, adversary, mine, query, suites, library, export),
):
    app.add_typer(module.commands)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"sf3d-jax {__version__}")
        raise typer.Exit


@app.callback(epilog="Example: sf3d eval --conditions mu0.08,grade-8")
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run the same traffic on roads that differ only in physics, and report the paired effect."""
