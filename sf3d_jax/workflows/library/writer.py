"""Write operations on scenarios and results. Scenario versions are never deleted."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from sf3d_jax.core.config.base import Settings
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library import schema
from sf3d_jax.workflows.library.database import Database, quote_identifier
from sf3d_jax.workflows.library.identity import (
    SAME_RUN_SQL,
    RunProvenance,
    compute_scenario_fingerprints,
)
from sf3d_jax.workflows.library.queries import ScenarioSourceKind, StoredScenarioId, Tags
from sf3d_jax.workflows.library.schema import UTC_NOW_SQL

REQUIRED_COLUMNS = ("seed", "parameters", "verdict", "level", "complexity")
_NON_METRIC_COLUMNS = ("seed", "parameters", "note", "parent")
_RESERVED_COLUMNS = {"id", "version", "template", "fingerprint", "latest", "run_at"}
_RESERVED_COLUMNS |= {"controller", "controller_version", "simulator"}


class ScenarioLabels(Settings):
    """Metadata stored with new scenarios."""

    source: ScenarioSourceKind = "rule"
    """How the scenarios were created."""
    tags: Annotated[Tags, Field(max_length=100)] = ()
    """Tags to add."""
    note: Annotated[str, Field(max_length=10_000)] | None = None
    """Free-text note."""
    parent: StoredScenarioId | None = None
    """Id of the scenario from which these were derived."""


def add_scenarios(
    database: Database, provenance: RunProvenance, table: pa.Table, labels: ScenarioLabels
) -> list[int]:
    """Store `table` and return each row's id.

    For new scenarios, the columns `note` and `parent` override `labels`. A scenario that is already
    stored gets only the result, the tags and `labels.note`.
    """
    tags = sorted({*provenance.tags, *labels.tags})
    with _stage_rows(database, provenance, table) as (columns_sql, values):
        incoming_condition = "fingerprint IN (SELECT fingerprint FROM incoming)"
        if tags or labels.note is not None:
            update_tags(database, incoming_condition, {}, tags, (), labels.note)
        database.execute(
            f"""INSERT INTO stored_scenarios BY NAME
                SELECT (SELECT coalesce(max(id), 0) FROM stored_scenarios)
                       + row_number() OVER (ORDER BY row_index) AS id, 1 AS version, {columns_sql},
                       $source AS source, $tags::VARCHAR[] AS tags,
                       coalesce(incoming.parent, $parent) AS parent,
                       coalesce(incoming.note, $note) AS note
                FROM incoming
                ANTI JOIN (SELECT fingerprint FROM scenarios WHERE {incoming_condition})
                USING (fingerprint) ORDER BY row_index""",
            **values | labels.model_dump() | {"tags": tags},
        )
        _insert_results(database, provenance)
        return database.fetch_column(
            """SELECT id FROM staged JOIN scenarios s ON s.fingerprint = staged.fingerprint::UUID
               ORDER BY row_index"""
        )


def add_scenario_version(
    database: Database, provenance: RunProvenance, table: pa.Table, id: int
) -> None:
    """Store the single row of `table` as the next version of scenario `id`, if it differs."""
    with _stage_rows(database, provenance, table) as (columns_sql, values):
        duplicate_ids = database.fetch_column(
            "SELECT id FROM scenarios SEMI JOIN incoming USING (fingerprint)"
        )
        if duplicate_ids and duplicate_ids != [id]:
            raise InputError(
                f"the edit would make scenario {id} a duplicate of scenario {duplicate_ids[0]}"
            )
        if not duplicate_ids:
            database.execute(
                f"""INSERT INTO stored_scenarios BY NAME
                    SELECT id, version + 1 AS version, 'authored' AS source, tags, note, parent,
                           edited_row.*
                    FROM (SELECT {columns_sql} FROM incoming) edited_row, scenarios
                    WHERE id = $id""",
                **values,
                id=id,
            )
            _update_latest_flags(database, "SELECT $id", {"id": id})
        _insert_results(database, provenance)


def record_results(
    database: Database, provenance: RunProvenance, table: pa.Table, members: pa.Table
) -> None:
    """Store each result in `table` under the `id` and `fingerprint` of its row in `members`."""
    with (
        database.register_table("members", members.select(["id", "fingerprint"])),
        _stage_rows(database, provenance, table, members["fingerprint"]),
    ):
        _insert_results(
            database, provenance, "(SELECT id, fingerprint::UUID AS fingerprint FROM members)"
        )


def update_tags(
    database: Database,
    condition: str,
    values: dict[str, Any],
    added_tags: Sequence[str],
    removed_tags: Sequence[str],
    note: str | None,
) -> int:
    """Update the matching scenarios and return how many changed. Requires an open transaction."""
    tags_sql = """list_sort(list_distinct(list_concat(
        list_filter(tags, lambda tag: NOT list_contains($remove::VARCHAR[], tag)), $add::VARCHAR[]
    )))"""
    note_sql = "nullif(coalesce($note::VARCHAR, note), '')"
    database.execute(
        f"""CREATE OR REPLACE TEMP TABLE retagged AS
            SELECT * REPLACE (version + 1 AS version, {tags_sql} AS tags, {note_sql} AS note,
                              {UTC_NOW_SQL} AS changed_at)
            FROM stored_scenarios
            WHERE latest AND id IN (SELECT id FROM scenarios WHERE {condition})
              AND (tags <> {tags_sql} OR note IS DISTINCT FROM {note_sql})""",
        **values,
        add=list(added_tags),
        remove=list(removed_tags),
        note=note,
    )
    [changed_count] = database.fetch_column("SELECT count(*) FROM retagged")
    if changed_count:
        database.execute("INSERT INTO stored_scenarios FROM retagged ORDER BY id")
        _update_latest_flags(database, "SELECT id FROM retagged", {})
    database.execute("DROP TABLE retagged")
    return changed_count


def _update_latest_flags(database: Database, id_query: str, values: dict[str, Any]) -> None:
    """Mark only the highest version as latest, for the scenarios that `id_query` selects."""
    database.execute(
        f"""UPDATE stored_scenarios s SET latest = false FROM (
                SELECT id, max(version) AS max_version FROM stored_scenarios
                WHERE id IN ({id_query}) GROUP BY id
            ) max_versions WHERE s.id = max_versions.id AND version < max_version AND latest""",
        **values,
    )


@contextmanager
def _stage_rows(
    database: Database,
    provenance: RunProvenance,
    table: pa.Table,
    fingerprints: pa.Array | None = None,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Open a transaction with the rows of `table` in `staged` and the distinct rows in `incoming`.

    Yield the SQL column list that builds a scenario from `incoming`, and its bound values.
    """
    if missing_columns := [name for name in REQUIRED_COLUMNS if name not in table.column_names]:
        raise InputError(
            f"table: missing column {missing_columns[0]}; pass the result of `Sweep.pair`"
        )
    parameter_struct = table["parameters"].combine_chunks()
    parameter_names = [field.name for field in parameter_struct.type]
    lowercase_names = [name.lower() for name in parameter_names]
    if len(set(lowercase_names)) < len(parameter_names):
        duplicate_name = max(lowercase_names, key=lowercase_names.count)
        raise InputError(
            f"parameters: duplicate name {duplicate_name!r}; SQL column names are case-insensitive"
        )
    kinds_by_parameter = {
        field.name: schema.get_column_kind(field.name, field.type)
        for field in parameter_struct.type
    }
    parameter_columns = {
        f"{kinds_by_parameter[name]}:{name}": parameter_struct.field(name)
        for name in parameter_names
    }
    metrics = {name: table[name] for name in table.column_names if name not in _NON_METRIC_COLUMNS}
    for name in metrics:
        if name.lower() in _RESERVED_COLUMNS or ":" in name:
            raise InputError(f"table: column name {name!r} is reserved or contains ':'")
    base_columns = {
        "row_index": np.arange(len(table)),
        "fingerprint": compute_scenario_fingerprints(provenance, table)
        if fingerprints is None
        else fingerprints,
        "seed": table["seed"],
        **{
            name: table[name] if name in table.column_names else pa.nulls(len(table), data_type)
            for name, data_type in (("note", pa.string()), ("parent", pa.int64()))
        },
    }
    metric_columns = {f"measure:{name}": column for name, column in metrics.items()}
    staged_table = pa.table(base_columns | parameter_columns | metric_columns)
    setup_json = json.dumps([provenance.settings_json, parameter_names, provenance.is_user_code])
    setup_id = hashlib.sha256(setup_json.encode()).hexdigest()[:16]
    values = {"setup": setup_id, "template": provenance.template, "map": provenance.map_name}
    values["template_version"] = provenance.template_version
    select_expressions = [f"${name} AS {name}" for name in values]
    select_expressions += map(quote_identifier, parameter_columns)
    select_expressions += ['"measure:level" AS level', '"measure:complexity" AS complexity', "seed"]
    select_expressions += ["fingerprint", f"{UTC_NOW_SQL} AS changed_at", "true AS latest"]
    with database.register_table("staged", staged_table), database.transaction():
        parameter_kinds = zip(parameter_columns, kinds_by_parameter.values(), strict=True)
        has_new_columns = schema.add_missing_columns(database, "stored_scenarios", parameter_kinds)
        metric_kinds = (
            (name, schema.get_column_kind(name, column.type)) for name, column in metrics.items()
        )
        if schema.add_missing_columns(database, "stored_results", metric_kinds) or has_new_columns:
            schema.create_views(database)
        database.execute(
            """INSERT INTO setups SELECT $setup, $settings, $names, $own_code
               WHERE $setup NOT IN (SELECT setup FROM setups)""",
            setup=setup_id,
            settings=provenance.settings_json,
            names=parameter_names,
            own_code=provenance.is_user_code,
        )
        database.execute(
            """CREATE OR REPLACE TEMP TABLE incoming AS
               SELECT * REPLACE (fingerprint::UUID AS fingerprint) FROM staged
               WHERE row_index IN (SELECT min(row_index) FROM staged GROUP BY fingerprint)"""
        )
        yield ", ".join(select_expressions), values
        database.execute("DROP TABLE incoming")


def _insert_results(
    database: Database, provenance: RunProvenance, scenario_source: str = "scenarios"
) -> None:
    """Insert the results in `incoming` and mark them as their controller's latest."""
    incoming_condition = f"""(id, fingerprint) IN
        (SELECT id, fingerprint FROM {scenario_source} SEMI JOIN incoming USING (fingerprint))"""
    database.execute(
        f"DELETE FROM stored_results WHERE {SAME_RUN_SQL} AND {incoming_condition}",
        **provenance.run_key,
    )
    database.execute(
        f"""UPDATE stored_results SET latest = false
            WHERE latest AND controller = $controller AND {incoming_condition}""",
        controller=provenance.controller,
    )
    database.execute(
        rf"""INSERT INTO stored_results BY NAME
             SELECT id, fingerprint, COLUMNS('^measure:(.*)$') AS '\1', $controller AS controller,
                    $version AS controller_version, $simulator AS simulator,
                    {UTC_NOW_SQL} AS run_at, true AS latest
             FROM incoming JOIN (SELECT id, fingerprint FROM {scenario_source}) USING (fingerprint)
             ORDER BY id""",
        **provenance.run_key,
    )
