"""The scenario subcommands of `sf3d library`."""

from typing import Annotated

import typer

from sf3d_jax.cli import library_options, suites
from sf3d_jax.cli import library_views as views
from sf3d_jax.cli.console import EXIT_FAILURE, enter_command_context, print_json
from sf3d_jax.cli.library_options import DEFAULT_LIBRARY_PATH, LibraryOption, ScenarioIdArgument
from sf3d_jax.cli.options import JsonOption, create_option
from sf3d_jax.errors import InputError

commands = typer.Typer()
library_commands = typer.Typer(
    no_args_is_help=True,
    help="Find, tag, edit and rerun stored scenarios, and manage suites.",
    epilog="Example: sf3d library list --verdict fail --road-caused",
)
library_commands.add_typer(suites.subcommands)
commands.add_typer(library_commands, name="library")


@library_commands.command("find", hidden=True)
@library_commands.command(
    "list", epilog="Example: sf3d library list --verdict fail --where 'friction<0.3'"
)
def list_scenarios(
    template: library_options.TemplateFilter = None,
    source: library_options.SourceFilter = None,
    tags: library_options.TagFilter = None,
    levels: library_options.LevelFilter = None,
    where: library_options.WhereFilter = None,
    text: library_options.TextFilter = None,
    suite: library_options.SuiteFilter = None,
    controller: library_options.ControllerFilter = None,
    verdict: library_options.VerdictFilter = None,
    road_caused: library_options.RoadCausedFilter = None,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    out: library_options.OutputFileOption = None,
    rows: library_options.RowLimitOption = 20,
    as_json: JsonOption = False,
) -> None:
    """List the scenarios that match all filters. 'find' is an alias."""
    filters = library_options.extract_filters(locals())
    with enter_command_context("Reading", configure_backend=False):
        from sf3d_jax.workflows.library import Library, save_rows

        with Library(library) as database:
            table = database.find(limit=None if out or as_json else rows, **filters)
            match_count = database.count(**filters)
            known_names = {} if match_count else database.names()
        saved_path = save_rows(table, out) if out else None
    views.show_scenarios(table, match_count, saved_path, as_json, known_names)


@library_commands.command("show", epilog="Example: sf3d library show 17")
def show_scenario(
    id: ScenarioIdArgument,
    version: library_options.VersionOption = None,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Show a scenario's parameters, results and suites."""
    with library_options.open_library(library) as database:
        description = database.describe(id, version)
    views.show_scenario(description, as_json)


@library_commands.command("similar", epilog="Example: sf3d library similar 17 --rows 5")
def list_similar_scenarios(
    id: ScenarioIdArgument,
    rows: library_options.RowLimitOption = 10,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """List the scenarios of the same template whose parameters are nearest."""
    with library_options.open_library(library) as database:
        table = database.similar(id, rows)
    views.show_scenarios(table, len(table), None, as_json)


@library_commands.command(
    "tag", epilog="Example: sf3d library tag 17 18 --add 'black ice' --remove draft"
)
def tag_scenarios(
    ids: Annotated[
        list[int] | None,
        typer.Argument(metavar="[ID]...", help="Scenario ids.", show_default=False),
    ] = None,
    add: Annotated[list[str] | None, create_option("TAG", "Tag to add. Repeatable.")] = None,
    remove: Annotated[list[str] | None, create_option("TAG", "Tag to remove. Repeatable.")] = None,
    note: library_options.NoteOption = None,
    template: library_options.TemplateFilter = None,
    tags: library_options.TagFilter = None,
    where: library_options.WhereFilter = None,
    suite: library_options.SuiteFilter = None,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Change the tags or note of scenarios selected by id or filter, and increment versions."""
    filters = library_options.extract_filters(locals())
    with enter_command_context("Writing", configure_backend=False):
        from sf3d_jax.workflows.library import Library

        if not filters:
            raise InputError("expected scenario ids or a filter flag such as --where")
        if not (add or remove or note is not None):
            raise InputError("expected at least one of --add, --remove and --note")
        with Library(library, write=True, create=False) as database:
            changed_count = database.tag(add=add or (), remove=remove or (), note=note, **filters)
    print_json({"changed": changed_count}) if as_json else typer.echo(f"Changed: {changed_count:,}")


@library_commands.command("edit", epilog="Example: sf3d library edit 17 --set friction=0.25")
def edit_scenario(
    id: ScenarioIdArgument,
    assignments: Annotated[
        list[str] | None, create_option("NAME=VALUE", "New parameter value. Repeatable.", "--set")
    ] = None,
    seed: Annotated[int | None, create_option("S", "A new seed.")] = None,
    controller: library_options.EgoControllerOption = None,
    template: library_options.UserTemplateOption = None,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Change a scenario's parameters and simulate it. The id is kept; the version increments."""
    with enter_command_context("Simulating"):
        from sf3d_jax.workflows import regression

        description = regression.edit(
            id,
            library_options.parse_assignments("--set", assignments),
            seed=seed,
            controller=controller,
            template=template,
            library=library,
        )
    views.show_scenario(description, as_json)


@library_commands.command("rerun", epilog="Example: sf3d library rerun 17")
def rerun_scenario(
    id: ScenarioIdArgument,
    version: library_options.VersionOption = None,
    controller: library_options.EgoControllerOption = None,
    template: library_options.UserTemplateOption = None,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Resimulate a scenario and compare with its stored result. Exit with 1 if they differ."""
    with enter_command_context("Simulating"):
        from sf3d_jax.workflows import regression

        result = regression.rerun(
            id, version=version, controller=controller, template=template, library=library
        )
    views.show_rerun(result, as_json)
    raise typer.Exit(EXIT_FAILURE if result.differences else 0)
