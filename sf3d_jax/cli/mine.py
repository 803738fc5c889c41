"""The `sf3d mine` and `sf3d clone` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sf3d_jax.cli import mine_views as views
from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.library_options import DEFAULT_LIBRARY_PATH, LibraryOption
from sf3d_jax.cli.options import JsonOption, create_option, join_with_commas

commands = typer.Typer()


OutputDirectoryOption = Annotated[
    Path | None, create_option("DIR", "Output directory. The default is under results/.")
]


def _create_numeric_option(metavar: str, help_text: str, default: float) -> Any:
    return create_option(metavar, f"{help_text}. The default is {default:g}.")


@commands.command(
    "mine", epilog="Example: sf3d mine logs/ results/ice --ttc 2 --out results/events"
)
def mine_events(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE...", help="Logs, log directories, or result directories."),
    ],
    ttc: Annotated[
        float | None, _create_numeric_option("S", "Time-to-collision threshold", 3)
    ] = None,
    headway: Annotated[
        float | None, _create_numeric_option("S", "Time headway threshold", 1)
    ] = None,
    pet: Annotated[
        float | None, _create_numeric_option("S", "Post-encroachment time threshold", 1.5)
    ] = None,
    braking: Annotated[
        float | None, _create_numeric_option("A", "Deceleration threshold in m/s²", 4)
    ] = None,
    cornering: Annotated[
        float | None, _create_numeric_option("A", "Lateral acceleration threshold in m/s²", 3)
    ] = None,
    departure: Annotated[
        float | None, _create_numeric_option("X", "Lateral offset threshold in lanes", 0.3)
    ] = None,
    smoothing: Annotated[
        float | None, _create_numeric_option("S", "Track smoothing window", 1.2)
    ] = None,
    hold: Annotated[
        float | None, _create_numeric_option("S", "Minimum event duration", 0.3)
    ] = None,
    pause: Annotated[
        float | None, _create_numeric_option("S", "Minimum time between two events", 1)
    ] = None,
    clusters: Annotated[
        int | None, create_option("K", "Use k-means with K clusters instead of DBSCAN.")
    ] = None,
    radius: Annotated[
        float | None, _create_numeric_option("R", "DBSCAN radius, which also marks outliers", 1.5)
    ] = None,
    neighbours: Annotated[
        int | None, _create_numeric_option("N", "DBSCAN minimum sample count", 4)
    ] = None,
    controller: Annotated[
        str | None,
        create_option(
            "C",
            "Ego controller of the scenarios; also filters a result directory. The default is the "
            "event's controller, or 'idm' for a log. User code runs only if it is named here.",
        ),
    ] = None,
    among: Annotated[
        str | None, create_option("C", "Background controller of the results, if it is user code.")
    ] = None,
    conditions: Annotated[
        list[str] | None, create_option("A,B", "Conditions to mine in a result directory.")
    ] = None,
    worlds: Annotated[
        int | None, create_option("N", "Mine only the first N worlds of a result directory.")
    ] = None,
    scenarios: Annotated[
        bool, typer.Option(help="Run the events as scenarios, and store them in the library.")
    ] = True,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    out: OutputDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find near misses and harsh driving, cluster them, and convert them to scenarios."""
    arguments = locals() | {"conditions": join_with_commas(conditions)}
    with enter_command_context("Mining") as progress:
        from sf3d_jax.workflows.mine import run

        result = run.mine(
            *sources,
            controller=controller,
            library=library,
            out=out,
            out_root="results",
            progress=progress,
            **{name: arguments[name] for name in run.MineSettings.model_fields},
        )
    views.show_mining_result(result, as_json)


@commands.command(
    "clone", epilog="Example: sf3d clone logs/ --out human && sf3d eval --among human"
)
def clone_behavior(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Logs, or log directories.")],
    out: OutputDirectoryOption = None,
    folds: Annotated[
        int | None, create_option("K", "Number of cross-validation folds. The default is 5.")
    ] = None,
    seed: Annotated[
        int | None, create_option("S", "Seed of the folds and the fit. The default is 0.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        create_option(
            "A,B",
            "Input features. The default is 'speed', 'ahead.nearness', 'ahead.closeness' and "
            "'ahead.speed', which suits a small log.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a traffic controller to recorded vehicles, and test it on held-out tracks against IDM."""
    with enter_command_context("Driving") as progress:
        from sf3d_jax.workflows.clone import run as cloning

        settings = {"folds": folds, "seed": seed, "inputs": join_with_commas(inputs)}
        result = cloning.clone(*logs, out=out, out_root="results", progress=progress, **settings)
    views.show_clone(result, as_json)
