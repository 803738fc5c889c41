"""The `sf3d generate` command."""

import time
from typing import Annotated, Any

import typer

from sf3d_jax.cli import library_options, options
from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.options import JsonOption, build_vehicle_overrides, create_option
from sf3d_jax.errors import InputError

commands = typer.Typer()


@commands.command(
    "generate", epilog="Example: sf3d generate cut-in --count 10000 --set friction=0.1..0.5"
)
def generate_scenarios(
    template: Annotated[
        str | None,
        typer.Argument(
            metavar="TEMPLATE_OR_YAML",
            help="A name from --list, package.module:template, an .xosc file, "
            "or a YAML file. Flags override it.",
            show_default=False,
        ),
    ] = None,
    list_templates: Annotated[
        bool, typer.Option("--list", help="Show the templates, or the parameters of one.")
    ] = False,
    method: Annotated[
        str | None,
        create_option(
            "M", "'sobol' (the default), 'lhs' (Latin hypercube), 'random', 'grid' or 'covering'."
        ),
    ] = None,
    count: Annotated[
        str | None, create_option("N", "Number of samples. The default is 1024.")
    ] = None,
    levels: Annotated[
        list[str] | None,
        create_option(
            "[NAME=]N",
            "For 'grid' and 'covering': the number of values per range, or for parameter NAME. "
            "The default is 3.",
        ),
    ] = None,
    strength: Annotated[
        int | None, create_option("T", "For 'covering': all pairs (2, the default) or triples (3).")
    ] = None,
    mutate: Annotated[
        int | None, create_option("ID", "Sample mutations of this stored scenario.")
    ] = None,
    step: Annotated[
        float | None,
        create_option("S", "Mutation step, as a fraction of a range. The default is 0.1."),
    ] = None,
    seed: options.RunSeedOption = None,
    distributions: library_options.DistributionsOption = None,
    constraints: library_options.ConstraintsOption = None,
    controller: library_options.EgoControllerOption = None,
    vehicle: options.VehicleOption = None,
    tire: options.TireOption = None,
    anti_lock: options.AbsOption = None,
    duration: library_options.DurationOption = None,
    tags: library_options.NewTagsOption = None,
    note: library_options.NoteOption = None,
    library: library_options.LibraryOption = library_options.DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Sample scenarios, simulate each on its road and on a dry, level road, and store them.

    Repeat the command to resume an interrupted run.
    """
    start_time = time.perf_counter()
    with enter_command_context("Simulating") as progress:
        from sf3d_jax.cli import generate_views as views
        from sf3d_jax.workflows.generate import catalog, run

        import_seconds = time.perf_counter() - start_time
        parameters = library_options.parse_distributions(distributions)
        if list_templates:
            templates = catalog.list_templates(template, parameters, constraints or (), duration)
        else:
            result = run.generate(
                template,
                library=library,
                parameters=parameters,
                constraints=constraints or (),
                controller=controller,
                vehicle=build_vehicle_overrides(vehicle, tire, anti_lock),
                duration=duration,
                tags=tags or (),
                note=note,
                progress=progress,
                method=method,
                count=count,
                seed=seed,
                strength=strength,
                mutate=mutate,
                step=step,
                **_parse_levels(levels or []),
            )
            result.seconds["setup"] += import_seconds
    if list_templates:
        views.show_templates(templates, bool(template), as_json)
    else:
        views.show_generation_result(result, as_json)


def _parse_levels(arguments: list[str]) -> dict[str, Any]:
    defaults = [text for text in arguments if "=" not in text]
    if len(defaults) > 1:
        raise InputError(f"--levels: expected at most one value without NAME=, got {defaults}")
    overrides = library_options.parse_assignments(
        "--levels", [text for text in arguments if "=" in text]
    )
    return {"levels": defaults[0] if defaults else None, "levels_of": overrides or None}
