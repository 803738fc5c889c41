"""Regression suites: named sets of scenario versions with their baseline verdicts."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library.database import Database
from sf3d_jax.workflows.library.queries import ScenarioFilter
from sf3d_jax.workflows.library.schema import UTC_NOW_SQL

MEMBER_COLUMNS = ["id", "version", "controller", "controller_version", "verdict", "failure", "risk"]


@dataclass(frozen=True)
class SuiteDiff:
    """Scenario ids that differ between two suites or runs. `borderline` is not a failure."""

    added: list[int]
    removed: list[int]
    changed: list[int]  # in both, with another version
    newly_failing: list[int]  # this and the next two fields cover only ids that are in both
    fixed: list[int]
    still_failing: list[int]
    shared: int  # number of ids in both


def compute_diff(previous_members: pa.Table, current_members: pa.Table) -> SuiteDiff:
    def index_by_id(members: pa.Table, column: str) -> dict[int, Any]:
        return dict(zip(members["id"].to_pylist(), members[column].to_pylist(), strict=True))

    previous_versions = index_by_id(previous_members, "version")
    current_versions = index_by_id(current_members, "version")
    shared_ids = previous_versions.keys() & current_versions.keys()
    previous_failure_ids, current_failure_ids = (
        {id for id, verdict in index_by_id(members, "verdict").items() if verdict == "fail"}
        & shared_ids
        for members in (previous_members, current_members)
    )
    return SuiteDiff(
        added=sorted(current_versions.keys() - shared_ids),
        removed=sorted(previous_versions.keys() - shared_ids),
        changed=sorted(id for id in shared_ids if previous_versions[id] != current_versions[id]),
        newly_failing=sorted(current_failure_ids - previous_failure_ids),
        fixed=sorted(previous_failure_ids - current_failure_ids),
        still_failing=sorted(previous_failure_ids & current_failure_ids),
        shared=len(shared_ids),
    )


def list_suites(database: Database) -> pa.Table:
    return database.fetch_table(
        """SELECT suite, count(*) AS scenarios, count(*) FILTER (verdict = 'fail') AS failing,
                  min(controller) AS controller, min(saved_at) AS saved_at
           FROM suites GROUP BY suite ORDER BY suite"""
    )


def read_members(database: Database, name: str) -> pa.Table:
    sql = f"SELECT {', '.join(MEMBER_COLUMNS)} FROM suites WHERE suite = $name ORDER BY id"
    if not len(members := database.fetch_table(sql, name=name)):
        suite_names = list_suites(database)["suite"].to_pylist()
        hint = (
            suggest_name(name, suite_names, "available suites: {}")
            if suite_names
            else "`sf3d library suite` creates one"
        )
        raise InputError(f"{database.path}: unknown suite {name!r}; {hint}")
    return members


def check_suite_name(database: Database, name: str, replace: bool) -> None:
    ScenarioFilter.parse({"suite": name})
    if not replace and database.fetch_rows("FROM suites WHERE suite = $name LIMIT 1", name=name):
        raise InputError(
            f"suite {name!r} already exists; choose a different name, or pass --replace"
        )


def read_baseline(
    database: Database, controller: str | None, condition: str, values: dict[str, Any]
) -> pa.Table:
    """Return the scenarios that match `condition`, each with `controller`'s latest result."""
    id_clause = f"id IN (SELECT id FROM scenarios WHERE {condition})"
    [scenario_count] = database.fetch_column(
        f"SELECT count(*) FROM scenarios WHERE {condition}", **values
    )
    if not scenario_count:
        raise InputError("no scenario matches the filters; a suite cannot be empty")
    if controller is None:
        controller_names = database.fetch_column(
            f"SELECT DISTINCT controller FROM results WHERE {id_clause} ORDER BY 1", **values
        )
        if len(controller_names) != 1:
            raise InputError(
                "expected results from one controller, "
                f"got {', '.join(controller_names) or 'none'}; "
                "select the baseline with --controller"
            )
        [controller] = controller_names
    members = database.fetch_table(
        f"SELECT {', '.join(MEMBER_COLUMNS)} FROM results WHERE controller = $name AND {id_clause}",
        **values,
        name=controller,
    )
    if len(members) < scenario_count:
        raise InputError(
            f"{scenario_count - len(members):,} of {scenario_count:,} matching scenarios "
            f"have no result for controller {controller!r}"
        )
    return members


def save_members(database: Database, name: str, rows: pa.Table) -> None:
    with database.register_table("members", rows.select(MEMBER_COLUMNS)), database.transaction():
        database.execute("DELETE FROM suites WHERE suite = $name", name=name)
        database.execute(
            f"""INSERT INTO suites BY NAME
                SELECT $name AS suite, *, {UTC_NOW_SQL} AS saved_at FROM members ORDER BY id""",
            name=name,
        )
