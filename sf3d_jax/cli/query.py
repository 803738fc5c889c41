"""The `sf3d query` command."""

from typing import Annotated

import typer

from sf3d_jax.cli import library_options
from sf3d_jax.cli import library_views as views
from sf3d_jax.cli.console import enter_command_context
from sf3d_jax.cli.library_options import DEFAULT_LIBRARY_PATH, LibraryOption
from sf3d_jax.cli.options import JsonOption

commands = typer.Typer()


@commands.command(
    "query",
    epilog='Example: sf3d query "SELECT id, friction, min_ttc FROM results WHERE road_caused"',
)
def run_query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One query in DuckDB's SQL.")],
    library: LibraryOption = DEFAULT_LIBRARY_PATH,
    out: library_options.OutputFileOption = None,
    rows: library_options.RowLimitOption = 40,
    as_json: JsonOption = False,
) -> None:
    """Run a read-only SQL query on the scenario library, without access to other files.

    The tables are 'scenarios', 'results', 'all_results', 'history', 'suites' and 'setups'. Each
    parameter and metric is a column; "DESCRIBE results" lists them.
    """
    with enter_command_context("Reading", configure_backend=False):
        from sf3d_jax.workflows.library import Library, save_rows

        with Library(library) as database:
            table = database.query(sql)
        saved_path = save_rows(table, out) if out else None
    views.show_rows(table, rows, saved_path, as_json)
