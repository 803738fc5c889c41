"""Reads stored scenarios as dicts, without loading a template or running code."""

import pyarrow as pa

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library.database import Database, DatabaseRow
from sf3d_jax.workflows.library.schema import get_parameter_columns
from sf3d_jax.workflows.library.table_export import to_json_value


def read_scenario_version(database: Database, id: int, version: int | None = None) -> DatabaseRow:
    """Return the `history` row of scenario `id` at `version`, by default the latest."""
    rows = database.fetch_rows("FROM history WHERE id = $id ORDER BY version", id=int(id))
    if not rows:
        raise InputError(f"{database.path}: unknown scenario id {id}")
    if not (matches := [row for row in rows if version in (None, row["version"])]):
        raise InputError(
            f"version: scenario {id} has versions 1 to {rows[-1]['version']}, not {version}"
        )
    return matches[-1]


def read_setup(database: Database, setup: str) -> DatabaseRow:
    if not (rows := database.fetch_rows("FROM setups WHERE setup = $setup", setup=setup)):
        raise InputError(f"{database.path}: is corrupt: missing setup {setup!r}")
    return rows[0]


def read_parameter_columns(database: Database, rows: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Return the parameter columns of `rows` of one template, in the template's order."""
    parameter_names = read_setup(database, rows["setup"][0].as_py())["parameters"]
    columns_by_name = {
        column.name.lower(): rows[column.view_column]
        for column in get_parameter_columns(database)
        if not rows[column.view_column].null_count
    }
    if missing_names := [name for name in parameter_names if name.lower() not in columns_by_name]:
        raise InputError(
            f"{database.path}: is corrupt: missing scenario parameter {missing_names[0]!r}"
        )
    return {name: columns_by_name[name.lower()] for name in parameter_names}


def read_parameters(database: Database, row: DatabaseRow) -> DatabaseRow:
    values = read_parameter_columns(database, pa.Table.from_pylist([row]))
    return {name: column[0].as_py() for name, column in values.items()}


def read_results(database: Database, row: DatabaseRow) -> list[DatabaseRow]:
    """Return the results of the scenario version `row`, with each controller's latest first."""
    return database.fetch_rows(
        """SELECT * EXCLUDE (id, fingerprint) FROM stored_results
           WHERE id = $id AND fingerprint = $fingerprint
           ORDER BY latest DESC, controller, run_at DESC""",
        id=row["id"],
        fingerprint=row["fingerprint"],
    )


def describe_scenario(database: Database, id: int, version: int | None) -> DatabaseRow:
    row = read_scenario_version(database, id, version)
    parameter_names = {column.view_column for column in get_parameter_columns(database)}
    description = {name: value for name, value in row.items() if name not in parameter_names} | {
        "parameters": read_parameters(database, row),
        "results": read_results(database, row),
        "suites": database.fetch_column(
            "SELECT suite FROM suites WHERE id = $id ORDER BY 1", id=int(id)
        ),
    }
    return to_json_value(description)
