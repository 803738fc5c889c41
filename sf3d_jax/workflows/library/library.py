"""The `Library` class, the public interface to a scenario library file."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library import queries, records, schema, suites, writer
from sf3d_jax.workflows.library.database import Database, DatabaseRow
from sf3d_jax.workflows.library.suites import SuiteDiff
from sf3d_jax.workflows.library.writer import ScenarioLabels

if TYPE_CHECKING:  # reading a library does not import JAX
    from sf3d_jax.workflows.library.sweep_factory import (
        ControllerInput,
        StoredScenario,
        TemplateOverride,
    )
    from sf3d_jax.workflows.sweep.sweep_runner import Sweep

DEFAULT_LIBRARY_PATH = "scenarios.duckdb"


class Library:
    """A DuckDB file of scenarios, results and suites, with one writer or any number of readers.

    Each change is committed when its method returns. Methods that take `**filters` accept the keys
    `ids`, `template`, `source`, `tags`, `levels`, `where`, `text`, `suite`, `controller`,
    `verdict` and `road_caused`.

    Args:
        path: Path of the library file.
        write: Whether to open the file for writing.
        create: Whether `write` creates a missing file.

    Raises:
        InputError: If the file is missing, locked, or not a scenario library.
    """

    def __init__(
        self, path: str | Path = DEFAULT_LIBRARY_PATH, write: bool = False, create: bool = True
    ) -> None:
        self.database = Database(expand_path(path), write, create)
        try:
            schema.initialize_schema(self.database)
            schema.create_views(self.database)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database connection."""
        self.database.close()

    def add(
        self,
        sweep: Sweep,
        table: pa.Table,
        source: str = "rule",
        tags: Iterable[str] = (),
        note: str | None = None,
    ) -> list[int]:
        """Store scenarios with their results.

        A scenario that is already stored keeps its id; the result, tags and note are added.

        Args:
            sweep: The sweep that produced `table`.
            table: The table of `sweep.pair`. A `note` column sets each new scenario's note, and
                other extra columns are stored with the result.
            source: `rule`, `mined`, `adversarial` or `authored`.
            tags: Tags to add.
            note: A note for the scenarios.

        Returns:
            The scenario id of each row.
        """
        from sf3d_jax.workflows.library.sweep_factory import get_run_provenance

        labels = ScenarioLabels.parse({"source": source, "tags": tags, "note": note})
        if not len(table):
            return []
        return writer.add_scenarios(self.database, get_run_provenance(sweep), table, labels)

    def scenario(
        self,
        id: int,
        version: int | None = None,
        *,
        template: TemplateOverride = None,
        controller: ControllerInput = None,
    ) -> StoredScenario:
        """Restore a stored scenario for simulation.

        Args:
            id: Scenario id.
            version: Scenario version; by default the latest.
            template: The template, if it is user code or a file that has moved.
            controller: The ego's controller; by default the one first stored.

        Returns:
            The scenario's sweep, values and seed.

        Raises:
            InputError: If the stored template or controller is user code that was not passed.
        """
        from sf3d_jax.workflows.library.sweep_factory import restore_scenario

        return restore_scenario(self.database, id, version, template, controller)

    def describe(self, id: int, version: int | None = None) -> DatabaseRow:
        """Return scenario `id` at `version` as a dict with `parameters`, `results` and `suites`."""
        return records.describe_scenario(self.database, id, version)

    def query(self, sql: str, **values: Any) -> pa.Table:
        """Run the read-only query `sql`, binding each `$name` to its entry in `values`."""
        return self.database.run_user_query(sql, values, "SQL")

    def find(self, limit: int | None = None, **filters: Any) -> pa.Table:
        """Return up to `limit` matching `scenarios` rows by id, with the `failing` controllers."""
        condition, values = self._build_condition(filters)
        return self.database.fetch_table(
            f"""WITH matches AS (FROM scenarios WHERE {condition} ORDER BY id LIMIT $limit)
                SELECT matches.*, coalesce(failures.controllers, []) AS failing
                FROM matches LEFT JOIN (
                    SELECT id, list_sort(list(controller)) AS controllers FROM results
                    WHERE verdict = 'fail' AND id IN (SELECT id FROM matches) GROUP BY id
                ) failures USING (id) ORDER BY id""",
            **values,
            limit=limit,
        )

    def count(self, **filters: Any) -> int:
        """Return the number of scenarios that match `filters`."""
        condition, values = self._build_condition(filters)
        sql = f"SELECT count(*) FROM scenarios WHERE {condition}"
        return self.database.fetch_column(sql, **values)[0]

    def names(self) -> dict[str, list[str]]:
        """Return the names of the stored `templates` and `controllers`."""
        sql = "SELECT DISTINCT {} FROM {} ORDER BY 1"
        return {
            "templates": self.database.fetch_column(sql.format("template", "scenarios")),
            "controllers": self.database.fetch_column(sql.format("controller", "stored_results")),
        }

    def similar(self, id: int, count: int = 10) -> pa.Table:
        """Return the `count` scenarios of the same template that are nearest to scenario `id`."""
        target = records.read_scenario_version(self.database, id)
        return queries.find_similar_scenarios(self.database, target, count)

    def tag(
        self,
        add: Iterable[str] = (),
        remove: Iterable[str] = (),
        note: str | None = None,
        **filters: Any,
    ) -> int:
        """Change the tags or the note of the matching scenarios.

        Args:
            add: Tags to add.
            remove: Tags to remove.
            note: The new note; None leaves it unchanged.
            **filters: Selects the scenarios.

        Returns:
            The number of scenarios that changed. Each gets a new version.
        """
        additions = ScenarioLabels.parse({"tags": add, "note": note})
        removals = ScenarioLabels.parse({"tags": remove})
        condition, values = self._build_condition(filters)
        with self.database.transaction():
            return writer.update_tags(
                self.database, condition, values, additions.tags, removals.tags, additions.note
            )

    def save_suite(self, name: str, replace: bool = False, **filters: Any) -> None:
        """Save the matching scenario versions with one controller's latest verdicts.

        Args:
            name: Suite name.
            replace: Whether to overwrite an existing suite.
            **filters: Selects the scenarios, and with `controller` the baseline.
        """
        suites.check_suite_name(self.database, name, replace)
        members = suites.read_baseline(
            self.database, filters.get("controller"), *self._build_condition(filters)
        )
        suites.save_members(self.database, name, members)

    def drop_suite(self, name: str) -> None:
        """Delete the suite `name`. Its scenarios remain stored."""
        members = suites.read_members(self.database, name)
        suites.save_members(self.database, name, members.slice(0, 0))

    def suites(self) -> pa.Table:
        """Return one row per suite, with its scenario count, failure count and controller."""
        return suites.list_suites(self.database)

    def diff(self, before: str, after: str) -> SuiteDiff:
        """Return the differences from the suite named `before` to the suite named `after`."""
        return suites.compute_diff(
            *(suites.read_members(self.database, name) for name in (before, after))
        )

    def _build_condition(self, filters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        scenario_filter = queries.ScenarioFilter.parse(filters)
        if scenario_filter.suite:
            suites.read_members(self.database, scenario_filter.suite)
        if scenario_filter.ids and (
            unknown_ids := self.database.fetch_column(
                "SELECT unnest($ids::BIGINT[]) EXCEPT SELECT id FROM scenarios",
                ids=list(scenario_filter.ids),
            )
        ):
            raise InputError(f"{self.database.path}: unknown scenario id {min(unknown_ids)}")
        return queries.build_where_clause(self.database, scenario_filter)
