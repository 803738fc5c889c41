"""SQL builders for scenario searches by tag, range, text, result and similarity."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import BeforeValidator, Field

from sf3d_jax.core.config.base import CASE_INSENSITIVE, NameString, Settings, suggest_name
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library.database import Database, DatabaseRow, quote_identifier
from sf3d_jax.workflows.library.schema import get_parameter_columns

WRAP_SCALAR = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
StoredScenarioId = Annotated[int, Field(ge=0, lt=2**63)]
Tags = Annotated[tuple[NameString, ...], WRAP_SCALAR]
ScenarioSourceKind = Annotated[
    Literal["rule", "mined", "adversarial", "authored"], CASE_INSENSITIVE
]
VerdictName = Annotated[Literal["pass", "borderline", "fail"], CASE_INSENSITIVE]
CriticalityLevel = Annotated[
    int, Field(ge=1, le=5), BeforeValidator(lambda level: str(level).upper().removeprefix("L"))
]
_COMPARISON = re.compile(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==?|<|>)\s*(.+?)\s*", re.DOTALL)


class ScenarioFilter(Settings):
    """Criteria that select scenarios. A scenario must match every field that is set."""

    ids: Annotated[tuple[StoredScenarioId, ...], WRAP_SCALAR] | None = None
    """Scenario ids."""
    template: NameString | None = None
    """Template name."""
    source: ScenarioSourceKind | None = None
    """How the scenario was created."""
    tags: Tags = ()
    """Tags, all of which are required."""
    levels: Annotated[tuple[CriticalityLevel, ...], WRAP_SCALAR] = ()
    """Criticality levels, any of which matches."""
    where: Annotated[tuple[str, ...], WRAP_SCALAR] = ()
    """Comparisons such as `friction<0.3`, `gap=10..20` or `kind=cargo`."""
    text: str = ""
    """Search terms; each must occur in the template, map, source, tags, note or a text value."""
    suite: NameString | None = None
    """Suite name."""
    # A single latest result must match the next three fields and each metric comparison in `where`.
    controller: NameString | None = None
    """Controller of the result."""
    verdict: VerdictName | None = None
    """Verdict of the result."""
    road_caused: bool | None = None
    """Whether the result is a failure that does not occur on the reference road."""


def build_where_clause(database: Database, filters: ScenarioFilter) -> tuple[str, dict[str, Any]]:
    """Return an SQL condition on `scenarios` for `filters`, and its bound values."""
    values: dict[str, Any] = {}

    def bind_value(value: Any) -> str:
        values[f"value{len(values)}"] = value
        return f"$value{len(values) - 1}"

    def build_equalities(*names: str) -> list[str]:
        fields = {name: getattr(filters, name) for name in names}
        return [
            f"{name} = {bind_value(value)}" for name, value in fields.items() if value is not None
        ]

    clauses = build_equalities("template", "source")
    result_clauses = build_equalities("controller", "verdict", "road_caused")
    clauses += [f"list_contains(tags, {bind_value(tag)})" for tag in filters.tags]
    if filters.ids is not None:
        clauses.append(f"id IN (SELECT unnest({bind_value(list(filters.ids))}::BIGINT[]))")
    if filters.levels:
        clauses.append(f"level IN ({', '.join(map(bind_value, filters.levels))})")
    if filters.suite:
        clauses.append(f"id IN (SELECT id FROM suites WHERE suite = {bind_value(filters.suite)})")
    searched_columns = ["template", "map", "source", "note", "array_to_string(tags, ' ')"]
    searched_columns += [
        quote_identifier(column.view_column)
        for column in get_parameter_columns(database)
        if column.kind == "text"
    ]
    for placeholder in map(bind_value, filters.text.lower().split()):
        disjunction = " OR ".join(
            f"contains(lower({column}), {placeholder})" for column in searched_columns
        )
        clauses.append("(" + disjunction + ")")
    if filters.where:
        scenario_schema, result_schema = (
            database.fetch_table(f"FROM {view} LIMIT 0").schema for view in ("scenarios", "results")
        )
        for text in filters.where:
            name, clause = _parse_comparison(text, result_schema, bind_value)
            (clauses if name in scenario_schema.names else result_clauses).append(clause)
    if result_clauses:
        clauses.append(f"id IN (SELECT id FROM results WHERE {' AND '.join(result_clauses)})")
    return " AND ".join(clauses) or "true", values


def _parse_comparison(
    text: str, result_schema: pa.Schema, bind_value: Callable[[Any], str]
) -> tuple[str, str]:
    """Return the column and SQL for `text`. Strings ignore case and match any item of `a,b`."""
    if not (match := _COMPARISON.fullmatch(text)):
        raise InputError(
            f"where: {text!r} must be a comparison such as "
            "friction<0.3, gap=10..20 or kind=cargo; quote it in a shell"
        )
    input_name, operator, value = match.groups()
    names_by_lowercase = {name.lower(): name for name in result_schema.names}
    if not (
        name := names_by_lowercase.get(
            input_name.lower().replace("-", "_"), names_by_lowercase.get(input_name.lower())
        )
    ):
        raise InputError(
            f"where: unknown column {input_name!r}; {suggest_name(input_name, result_schema.names)}"
        )
    data_type = result_schema.field(name).type
    column_sql = quote_identifier(name)
    if pa.types.is_list(data_type):
        raise InputError(f"where: {name} is a list column; filter by tags with --tag")
    if pa.types.is_string(data_type) and operator in ("=", "==", "!="):
        options = (f"lower({bind_value(option.strip())})" for option in (value, *value.split(",")))
        membership = f"lower({column_sql}) IN ({', '.join(options)})"
        return name, f"NOT {membership}" if operator == "!=" else membership
    if not (pa.types.is_floating(data_type) or pa.types.is_integer(data_type)):
        return name, f"{column_sql} {operator} {bind_value(value)}"
    bounds = [(operator, value)]
    if ".." in value and operator in ("=", "=="):
        range_endpoints = value.split("..", 1)
        bounds = [bound for bound in zip((">=", "<="), range_endpoints, strict=True) if bound[1]]
    try:
        numeric_bounds = [float(bound) for _, bound in bounds]
    except ValueError:
        numeric_bounds = []
    if not numeric_bounds or numeric_bounds != sorted(numeric_bounds):
        raise InputError(
            f"where: {name} must be a number such as 0.5 or a range LOW..HIGH, got {value!r}"
        )
    comparisons = zip(bounds, map(bind_value, numeric_bounds), strict=True)
    return name, " AND ".join(
        f"{column_sql} {operator} {placeholder}" for (operator, _), placeholder in comparisons
    )


def find_similar_scenarios(database: Database, target: DatabaseRow, max_count: int) -> pa.Table:
    """Return up to `max_count` scenarios of `target`'s template, by ascending `dissimilarity`.

    The dissimilarity is a Euclidean distance. Numeric differences are divided by the stored range;
    a different category or a missing value contributes 1. A parameter that `target` lacks
    contributes 0.
    """
    all_columns = get_parameter_columns(database)
    target_columns = [column for column in all_columns if target[column.view_column] is not None]
    values = {"template": target["template"]}
    distance_terms = ["0"]
    numeric_columns = [
        quote_identifier(column.view_column) for column in target_columns if column.kind == "number"
    ]
    range_terms = [
        f"max({column_sql}) - min({column_sql}) AS {column_sql}" for column_sql in numeric_columns
    ]
    [ranges] = database.fetch_rows(
        f"SELECT {', '.join([*range_terms, 'count(*)'])} FROM scenarios WHERE template = $template",
        **values,
    )
    for index, column in enumerate(target_columns):
        values[f"value{index}"] = target[column.view_column]
        column_sql = quote_identifier(column.view_column)
        if value_range := ranges.get(column.view_column):
            values[f"range{index}"] = value_range
            difference_sql = f"(({column_sql} - $value{index}) / $range{index})"
            distance_terms.append(f"coalesce({difference_sql} * {difference_sql}, 1)")
        else:
            distance_terms.append(f"({column_sql} IS DISTINCT FROM $value{index})::INTEGER")
    return database.fetch_table(
        f"""SELECT id, neighbors.dissimilarity, s.* EXCLUDE (id) FROM (
                SELECT id, sqrt({" + ".join(distance_terms)}) AS dissimilarity FROM scenarios
                WHERE template = $template AND id <> $id ORDER BY 2, 1 LIMIT $count
            ) neighbors JOIN scenarios s USING (id) ORDER BY 2, 1""",
        **values,
        id=target["id"],
        count=max_count,
    )
