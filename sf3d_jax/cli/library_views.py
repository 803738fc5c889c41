"""Console output of the library commands. Control characters in stored text are escaped."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import echo

from sf3d_jax.cli.console import print_json, print_table

if TYPE_CHECKING:  # `--help` imports this module, and must not load PyArrow
    import pyarrow as pa

    from sf3d_jax.workflows.library.suites import SuiteDiff
    from sf3d_jax.workflows.regression import RegressionResult, RerunResult

MAX_LISTED_ITEMS = 20  # limit on printed ids or failures; --json prints all
HIDDEN_COLUMNS = ["complexity", "seed", "parent", "map", "template_version", "setup", "fingerprint"]
HIDDEN_COLUMNS += ["note", "changed_at"]
METADATA_FIELDS = ["template", "template_version", "map", "source", "parent", "level", "seed"]
METADATA_FIELDS += ["tags", "note", "suites", "changed_at"]
RESULT_COLUMNS = ["controller", "verdict", "failure", "road_caused", "reference_verdict", "risk"]
RESULT_COLUMNS += ["min_ttc", "level", "controller_version"]


def show_rows(table: pa.Table, max_rows: int, saved_path: Path | None, as_json: bool) -> None:
    if saved_path and as_json:
        print_json({"file": str(saved_path), "rows": len(table)})
    elif saved_path:
        echo(f"Wrote {len(table):,} rows to {saved_path}")
    elif as_json:
        print_json(_to_json_value(table))
    else:
        _print_arrow_table(table.slice(0, max_rows), len(table))


def show_scenarios(
    table: pa.Table,
    total_row_count: int,
    saved_path: Path | None,
    as_json: bool,
    known_names: Mapping[str, list[str]] = {},
) -> None:
    if saved_path or as_json:
        return show_rows(table, total_row_count, saved_path, as_json)
    if not total_row_count:
        hints = (
            f" Available {kind}: {_format_cell(names[:MAX_LISTED_ITEMS])}."
            for kind, names in known_names.items()
            if names
        )
        return echo("No scenario matches the filters." + "".join(hints))
    names = [name for name in table.column_names if name not in HIDDEN_COLUMNS]
    cells = {name: list(map(_format_cell, _to_json_value(table[name]))) for name in names}
    cells = {name: column for name, column in cells.items() if any(column) or name == "id"}
    constant_names = [
        name for name, column in cells.items() if len(column) > 1 and len(set(column)) == 1
    ]
    _print_arrow_table(
        table.select([name for name in cells if name not in constant_names]), total_row_count
    )
    if constant_names:
        echo(
            "Constant columns: "
            + ", ".join(f"{_format_cell(name)} {cells[name][0]}" for name in constant_names)
        )


def show_scenario(description: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(description)
    echo(f"Scenario {description['id']}, version {description['version']}\n")
    for section in (
        {name: description[name] for name in METADATA_FIELDS},
        description["parameters"],
    ):
        width = max(map(len, section))
        for name, value in section.items():
            if text := _format_cell(value, ".6g"):
                echo(f"{_format_cell(name):<{width}}  {text}")
        echo()
    print_table(
        RESULT_COLUMNS,
        (
            [_format_cell(row.get(name)) for name in RESULT_COLUMNS]
            for row in description["results"]
        ),
    )


def show_rerun(result: RerunResult, as_json: bool) -> None:
    if as_json:
        is_reproduced = not result.differences if result.stored else None
        return print_json(asdict(result) | {"reproduced": is_reproduced})
    echo(
        f"Scenario {result.id}, version {result.version}, under {_format_cell(result.controller)}\n"
    )
    stored_result = result.stored or {}
    rows = (
        [name, _format_cell(stored_result.get(name), ".7g"), _format_cell(value, ".7g")]
        for name, value in result.result.items()
    )
    print_table(["", "Stored", "Now"], rows, (name in result.differences for name in result.result))
    changed_inputs = ", ".join(result.changed)
    if not stored_result:
        echo("\nThe library has no stored result for this controller.")
    elif result.differences:
        echo(f"\nThe result differs. Changed inputs: {changed_inputs or 'none recorded'}.")
    else:
        echo("\nThe result is bit-identical to the stored result.")


def show_suite(suites: pa.Table, name: str, as_json: bool) -> None:
    [row] = (row for row in _to_json_value(suites) if row["suite"] == name)
    if as_json:
        return print_json(row)
    controller = _format_cell(row["controller"])
    echo(f"{name}: {row['scenarios']:,} scenarios, of which {controller} fails {row['failing']:,}")


def show_suite_diff(difference: SuiteDiff) -> None:
    for name, ids in vars(difference).items():
        if isinstance(ids, list):
            id_list = " ".join(map(str, ids[:MAX_LISTED_ITEMS]))
            if len(ids) > MAX_LISTED_ITEMS:
                id_list += " ..."
            echo(f"{name.replace('_', ' ').capitalize():<14}{len(ids):>8,}  {id_list}".rstrip())


def show_regression(regression: RegressionResult, as_json: bool) -> None:
    difference = regression.difference
    if difference.changed:
        echo(
            f"sf3d: warning: the template of {len(difference.changed):,} scenarios has "
            "changed. They ran with the new version, and their results were not stored.",
            err=True,
        )
    if as_json:
        return print_json(
            {key: value for key, value in vars(regression).items() if key != "difference"}
            | vars(difference)
        )
    suite, controller, baseline = map(
        _format_cell, (regression.suite, regression.controller, regression.baseline)
    )
    echo(
        f"{suite}: {difference.shared:,} scenarios under {controller}, "
        f"against the baseline of {baseline}"
    )
    echo(
        f"{len(difference.newly_failing):,} newly failing, {len(difference.fixed):,} fixed, "
        f"{len(difference.still_failing):,} still failing"
    )
    if regression.new_failures:
        import pyarrow as pa

        echo()
        failures = pa.Table.from_pylist(regression.new_failures[:MAX_LISTED_ITEMS])
        _print_arrow_table(failures, len(regression.new_failures), "--json")


def _print_arrow_table(
    table: pa.Table, total_row_count: int, flag_hint: str = "--rows, --json or --out"
) -> None:
    from rich.markup import escape

    columns = [list(map(_format_cell, _to_json_value(column))) for column in table.columns]
    print_table(
        [escape(_format_cell(name)) for name in table.column_names], zip(*columns, strict=True)
    )
    if len(table) < total_row_count:
        echo(f"\nShowing {len(table):,} of {total_row_count:,} rows; use {flag_hint} for more.")


def _to_json_value(data: pa.Table | pa.ChunkedArray) -> list[Any]:
    from sf3d_jax.workflows.library.table_export import to_json_value

    return to_json_value(data.to_pylist())


def _format_cell(value: Any, format_spec: str = ".4g") -> str:
    if isinstance(value, list):
        return ", ".join(_format_cell(item, format_spec) for item in value)
    if isinstance(value, float):
        return format(value, ".0f" if 1e4 <= abs(value) < 1e15 else format_spec)
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if text.isprintable() else repr(text)[1:-1]
