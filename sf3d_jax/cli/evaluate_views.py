"""Console output of `sf3d eval`."""

from itertools import groupby

from typer import echo

from sf3d_jax.cli.console import format_number, print_json, print_table
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.registry import describe_task
from sf3d_jax.workflows.results.cells import CellSummary
from sf3d_jax.workflows.results.results import Results


def show_task_results(results_by_task: dict[str, Results], as_json: bool) -> None:
    """Print the results of `--task all`. The JSON value maps task names to summaries."""
    if as_json:
        print_json({name: _build_summary(results) for name, results in results_by_task.items()})
    for name, results in results_by_task.items():
        if as_json:
            _print_warnings(results)
        else:
            echo(f"Task {name}\n")
            show_results(results, as_json)


def show_results(results: Results, as_json: bool) -> None:
    if as_json:
        print_json(_build_summary(results))
    else:
        config = results.config
        has_fixed_traffic = bool(describe_task(config).start_lanes)
        worlds_label = f"{config.worlds:,} paired {'worlds' if config.worlds > 1 else 'world'}"
        mixed_traffic = config.mixed
        traffic_label = f" among {mixed_traffic.among}" if mixed_traffic else ""
        if mixed_traffic and has_fixed_traffic:
            vehicle_count = config.vehicle_count
            traffic_label = (
                f" in {mixed_traffic.count_tested(vehicle_count)} of {vehicle_count} "
                f"vehicles{traffic_label}"
            )
        for name, group in groupby(results.cells, lambda cell: cell.controller):
            cells = list(group)
            rows = [_format_cell_row(cell) for cell in cells]
            echo(f"{name}{traffic_label}, on {worlds_label}\n")
            print_table(
                list(rows[0]), (list(row.values()) for row in rows), map(_is_significant, cells)
            )
            echo()
        population = (
            "the vehicles under test" if mixed_traffic or not has_fixed_traffic else "all vehicles"
        )
        echo(
            f"Passage, Failed (before or after passing) and TTC<1.5 are fractions of {population}."
        )
        echo("Time is the mean time to pass. Change is relative to the same worlds' reference.")
        echo(f"Results and report.html: {results.folder}")
    _print_warnings(results)


def _build_summary(results: Results) -> dict[str, object]:
    return results.to_summary() | {"folder": str(results.folder)}


def _print_warnings(results: Results) -> None:
    if results.reused:
        echo(f"sf3d: reused the stored results of the same run in {results.folder}", err=True)
    for warning in results.collect_warnings():
        echo(f"sf3d: warning: {warning}", err=True)


def _format_cell_row(cell: CellSummary) -> dict[str, str]:
    is_paired = cell.condition != REFERENCE_CONDITION
    row = {
        "Condition": cell.condition,
        "Passage": format_number(cell.passage),
        "Change": f"{cell.delta:+.3f}" if is_paired else "",
        "95% interval": f"{cell.delta_low:+.3f} {cell.delta_high:+.3f}" if is_paired else "",
        "Failed": format_number(cell.failed),
        "TTC<1.5": format_number(cell.low_ttc_share),
        "Time s": format_number(cell.mean_passage_time, ".1f"),
    }
    if cell.passage_others is not None:
        row["Others pass"] = format_number(cell.passage_others)
    if cell.log_error is not None:
        row["Off log m"] = format_number(cell.log_error, ".2f")
    return row


def _is_significant(cell: CellSummary) -> bool:
    """Return whether the confidence interval excludes zero. It requires at least two worlds."""
    return cell.worlds > 1 and (cell.delta_high < 0 or cell.delta_low > 0)
