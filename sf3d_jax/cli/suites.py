"""The `sf3d regress` command and the suite subcommands of `sf3d library`."""

from typing import Annotated

import typer

from sf3d_jax.cli import library_options
from sf3d_jax.cli import library_views as views
from sf3d_jax.cli.console import EXIT_FAILURE, enter_command_context, print_result
from sf3d_jax.cli.library_options import DEFAULT_LIBRARY_PATH, LibraryOption
from sf3d_jax.cli.options import JsonOption, create_option

commands = typer.Typer()
subcommands = typer.Typer()  # of `sf3d library`
SuiteArgument = Annotated[str, typer.Argument(metavar="SUITE", help="A suite's name.")]


@subcommands.command("suite", epilog="Example: sf3d library suite winter --level L4 --verdict pass")
def save_suite(
    name: SuiteArgument,
    ids: library_options.IdFilter = None,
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
    replace: library_options.ReplaceOption = False,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Save the scenarios that match all filters, with one controller's verdicts as baseline."""
    filters = library_options.extract_filters(locals())
    with library_options.open_library(library, write=True, activity="Writing") as database:
        database.save_suite(name, replace=replace, **filters)
        table = database.suites()
    views.show_suite(table, name, as_json)


@subcommands.command("suites", epilog="Example: sf3d library suites")
def list_suites(
    drop: Annotated[
        str | None, create_option("SUITE", "Suite to delete. Its scenarios are kept.")
    ] = None,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """List the suites."""
    with library_options.open_library(library, write=drop is not None) as database:
        if drop is not None:
            database.drop_suite(drop)
        table = database.suites()
    views.show_rows(table, len(table), None, as_json)


@subcommands.command("diff", epilog="Example: sf3d library diff winter winter-2")
def diff_suites(
    old_suite: Annotated[str, typer.Argument(metavar="BEFORE", help="The old suite.")],
    new_suite: Annotated[str, typer.Argument(metavar="AFTER", help="The new suite.")],
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """List the added, removed, changed and newly failing scenarios between two suites."""
    with library_options.open_library(library) as database:
        difference = database.diff(old_suite, new_suite)
    print_result(difference, as_json, views.show_suite_diff)


@commands.command("regress", epilog="Example: sf3d regress winter --controller mine:Cruise")
def run_regression(
    suite: SuiteArgument,
    controller: library_options.EgoControllerOption = None,
    templates: Annotated[
        list[str] | None,
        create_option("T", "A template of the suite that is user code. Repeatable.", "--template"),
    ] = None,
    save: Annotated[
        str | None, create_option("SUITE", "Save this run's verdicts as a suite.")
    ] = None,
    replace: library_options.ReplaceOption = False,
    store: Annotated[
        bool,
        typer.Option("--store/--no-store", help="Store the results, or only read the library."),
    ] = True,
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Run a suite, and exit with 1 if a scenario fails that did not in its baseline.

    The default controller is the baseline's.
    """
    with enter_command_context("Simulating") as progress:
        from sf3d_jax.workflows import regression

        result = regression.regress(
            suite,
            controller,
            templates=templates or (),
            save=save,
            replace=replace,
            store=store,
            library=library,
            progress=progress,
        )
    views.show_regression(result, as_json)
    raise typer.Exit(EXIT_FAILURE if result.difference.newly_failing else 0)
