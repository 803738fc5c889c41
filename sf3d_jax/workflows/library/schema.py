"""The tables and views of a scenario library.

Each parameter and metric has a typed column, added when it is first stored. The views are
recreated on every open, so SQL stored in a file is never executed.
"""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library.database import Database, quote_identifier

FORMAT_NAME, FORMAT_VERSION = "sf3d-jax scenario library", 1
MAX_COLUMNS = 2000  # per table

TABLE_SCHEMAS = {
    "about": "format VARCHAR, format_version INTEGER",
    "setups": "setup VARCHAR, settings VARCHAR, parameters VARCHAR[], own_code BOOLEAN",
    # One row per version. `fingerprint` hashes all simulation inputs.
    "stored_scenarios": """
        id BIGINT, version INTEGER, template VARCHAR, source VARCHAR, tags VARCHAR[],
        level INTEGER, complexity DOUBLE, seed BIGINT, note VARCHAR, parent BIGINT, map VARCHAR,
        template_version VARCHAR, setup VARCHAR, fingerprint UUID, changed_at TIMESTAMP,
        latest BOOLEAN""",
    # `latest` marks the last result of a controller, whatever its version.
    "stored_results": """
        id BIGINT, fingerprint UUID, controller VARCHAR, verdict VARCHAR, failure VARCHAR,
        road_caused BOOLEAN, risk DOUBLE, level INTEGER, complexity DOUBLE,
        controller_version VARCHAR, simulator VARCHAR, run_at TIMESTAMP, latest BOOLEAN""",
    "suites": """
        suite VARCHAR, id BIGINT, version INTEGER, controller VARCHAR, controller_version VARCHAR,
        verdict VARCHAR, failure VARCHAR, risk DOUBLE, saved_at TIMESTAMP""",
}
UTC_NOW_SQL = "CAST(date_trunc('second', now() AT TIME ZONE 'UTC') AS TIMESTAMP)"
_SQL_TYPES = {"number": "DOUBLE", "text": "VARCHAR", "flag": "BOOLEAN"}


class ParameterColumn(NamedTuple):
    table_column: str  # its column of `stored_scenarios`, such as `number:gap`
    kind: str
    name: str
    view_column: str  # its column of the views


def get_column_kind(name: str, data_type: pa.DataType) -> str:
    if pa.types.is_dictionary(data_type):
        return get_column_kind(name, data_type.value_type)
    if pa.types.is_boolean(data_type):
        return "flag"
    if (
        pa.types.is_string(data_type)
        or pa.types.is_large_string(data_type)
        or pa.types.is_null(data_type)
    ):
        return "text"
    if pa.types.is_floating(data_type) or pa.types.is_integer(data_type):
        return "number"
    raise InputError(f"{name}: expected a numeric, string or boolean column, got {data_type}")


def initialize_schema(database: Database) -> None:
    """Create the tables in an empty database; raise `InputError` if it is not a library."""
    relations = database.fetch_rows(
        """SELECT table_name AS name, true AS is_table FROM system.main.duckdb_tables()
           WHERE schema_name = 'main' AND NOT temporary
           UNION ALL SELECT view_name, false FROM system.main.duckdb_views()
           WHERE NOT internal AND NOT temporary"""
    )
    if not relations and database.is_writable:
        with database.transaction():
            for name, columns in TABLE_SCHEMAS.items():
                database.execute(f"CREATE TABLE {name} ({columns})")
            database.execute(
                "INSERT INTO about VALUES ($name, $version)",
                name=FORMAT_NAME,
                version=FORMAT_VERSION,
            )
        return
    _reject_stored_code(database)
    table_names = {row["name"] for row in relations if row["is_table"]}
    format_rows = database.fetch_rows("FROM about LIMIT 1") if "about" in table_names else []
    is_library = bool(format_rows) and format_rows[0].get("format") == FORMAT_NAME
    if is_library and (version := format_rows[0].get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{database.path}: has format version {version!r}, but the supported version is "
            f"{FORMAT_VERSION}; upgrade sf3d-jax"
        )
    if not is_library or not table_names >= TABLE_SCHEMAS.keys():
        raise InputError(f"{database.path}: is not a scenario library file")


def _reject_stored_code(database: Database) -> None:
    """Reject macros, which can shadow built-in functions, and triggers, which run on writes."""
    if stored_code_names := database.fetch_column(
        """SELECT function_name FROM system.main.duckdb_functions() WHERE NOT internal
           UNION ALL SELECT trigger_name FROM system.main.duckdb_triggers()"""
    ):
        raise InputError(
            f"{database.path}: contains the macro or trigger {stored_code_names[0]!r}; stored code "
            "is not allowed, so drop it with DuckDB if you trust the file"
        )


def get_column_names(database: Database, table: str) -> list[str]:
    return database.fetch_table(f"FROM {table} LIMIT 0").column_names


def add_missing_columns(database: Database, table: str, columns: Iterable[tuple[str, str]]) -> bool:
    """Add the `(name, kind)` `columns` that `table` lacks, and return whether any was added."""
    # SQL column names are case-insensitive.
    existing_names = {name.lower() for name in get_column_names(database, table)}
    initial_count = len(existing_names)
    for name, kind in columns:
        if name.lower() not in existing_names:
            existing_names.add(name.lower())
            if len(existing_names) > MAX_COLUMNS:
                raise InputError(
                    f"{database.path}: exceeds the limit of {MAX_COLUMNS:,} parameter or metric "
                    "columns; use a new library"
                )
            identifier = quote_identifier(name)
            database.execute(f"ALTER TABLE {table} ADD COLUMN {identifier} {_SQL_TYPES[kind]}")
    return len(existing_names) > initial_count


def get_parameter_columns(database: Database) -> list[ParameterColumn]:
    """Return the parameter columns. A conflicting view name gets a suffix such as `_number`."""
    scenario_names, result_names = (
        get_column_names(database, f"stored_{suffix}") for suffix in ("scenarios", "results")
    )
    used_names = {name.lower() for name in (*scenario_names, *result_names)}
    parameter_columns = []
    for table_column in (name for name in scenario_names if ":" in name):
        kind, _, name = table_column.partition(":")
        view_column = name
        while view_column.lower() in used_names:
            view_column += f"_{kind}"
        used_names.add(view_column.lower())
        parameter_columns.append(ParameterColumn(table_column, kind, name, view_column))
    return parameter_columns


def create_views(database: Database) -> None:
    """Create the temporary views `history`, `scenarios`, `all_results` and `results`."""
    stored_names = get_column_names(database, "stored_scenarios")
    base_names = [name for name in stored_names if ":" not in name]
    result_names = get_column_names(database, "stored_results")
    parameter_columns = get_parameter_columns(database)

    def qualify_columns(table: str, names: Iterable[str]) -> list[str]:
        return [f"{table}.{quote_identifier(name)}" for name in names]

    parameter_expressions = [
        f"s.{quote_identifier(column.table_column)} AS {quote_identifier(column.view_column)}"
        for column in parameter_columns
    ]
    scenario_columns = (
        qualify_columns("s", base_names[:6])
        + parameter_expressions
        + qualify_columns("s", base_names[6:])
    )
    metric_names = [name for name in result_names if name not in ("id", "fingerprint")]
    context_names = [name for name in base_names[3:] if name not in metric_names]
    result_columns = (
        qualify_columns("s", base_names[:3])
        + qualify_columns("r", metric_names[:6])
        + parameter_expressions
    )
    result_columns += qualify_columns("r", metric_names[6:]) + qualify_columns("s", context_names)
    views = {
        "history": f"SELECT {', '.join(scenario_columns)} FROM stored_scenarios s",
        "scenarios": "SELECT * EXCLUDE (latest) FROM history WHERE latest",
        "all_results": f"""
            SELECT {", ".join(result_columns)} FROM stored_results r JOIN stored_scenarios s
            ON r.id = s.id AND r.fingerprint = s.fingerprint WHERE s.latest""",
        "results": "SELECT * EXCLUDE (latest) FROM all_results WHERE latest",
    }
    for name, query in views.items():
        database.execute(f"CREATE OR REPLACE TEMP VIEW {name} AS {query}")
