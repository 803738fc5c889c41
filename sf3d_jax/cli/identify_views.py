"""Console output of `sf3d identify`."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import echo

from sf3d_jax.cli.console import print_diagnostics, print_json, print_table

if TYPE_CHECKING:
    from sf3d_jax.workflows.identify.results import Fit


def format_progress_note(step_count: int, loss: float) -> str:
    return "" if math.isnan(loss) else f"loss {loss:.3f} after {step_count:,} steps"


def _format_significant(value: float | None, digit_count: int = 4) -> str:
    return "-" if value is None else f"{float(f'{value:.{digit_count}g}'):,.10g}"


def show_sample_log(path: Path, true_parameters: dict[str, float], as_json: bool) -> None:
    if as_json:
        return print_json({"file": str(path), "planted": true_parameters})
    print_table(
        ("Parameter", "True value"),
        ((name, _format_significant(value)) for name, value in true_parameters.items()),
    )
    echo(f"\nWrote the log to {path}")


def _format_log_size(log: dict[str, Any]) -> str:
    return f"{log['runs']:,} run(s), {log['seconds']:,.1f} s, on {', '.join(log['surfaces'])}"


def show_log_summary(log: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(log)
    echo(f"{_format_log_size(log)}\n")
    titles = {"least": "Minimum", "mean": "Mean", "most": "Maximum", "noise": "Noise"}
    rows = [
        (
            name,
            column["unit"],
            f"{column['readings']:,}",
            *(_format_significant(column[key]) for key in titles),
        )
        for name, column in log["columns"].items()
    ]
    print_table(("Column", "Unit", "Readings", *titles.values()), rows)
    print_diagnostics("note", log["notes"])


def show_fit(fit_result: Fit, as_json: bool) -> None:
    if as_json:
        print_json(fit_result.to_summary() | {"folder": str(fit_result.folder)})
    else:
        echo(
            f"{_format_log_size(fit_result.log)}. "
            f"Loss: {fit_result.start_loss:.2f} initial, {fit_result.loss:.2f} final."
        )
        _show_changed_parameters(
            fit_result, "fitted", "Identified parameters, accurate to about three standard errors:"
        )
        _show_changed_parameters(
            fit_result, "stand_in", "Unidentifiable parameters that the fit changed:"
        )
        _show_unchanged_parameters(fit_result)
        echo(f"\nvehicle.yaml, fit.json and fit.png: {fit_result.folder}")
        echo(f"Evaluate it with: sf3d eval {shlex.quote(f'{fit_result.folder}/vehicle.yaml')}")
    if fit_result.reused:
        echo(f"sf3d: reused the stored fit of the same logs in {fit_result.folder}", err=True)
    print_diagnostics("note", fit_result.log["notes"])
    print_diagnostics("warning", fit_result.warnings)


def _show_changed_parameters(fit_result: Fit, status: str, title: str) -> None:
    rows = [
        (
            name,
            *map(_format_significant, (estimate.start, estimate.value)),
            _format_significant(estimate.error, 2),
            _abbreviate_names(estimate.tied_to),
        )
        for name, estimate in fit_result.parameters.items()
        if estimate.status == status
    ]
    if rows:
        echo(f"\n{title}")
        print_table(("Parameter", "Start", "Value", "Error", "Assumes"), rows)


def _show_unchanged_parameters(fit_result: Fit) -> None:
    if unchanged_names := fit_result.get_names_by_status("no_effect", "combination"):
        echo("\nUnidentifiable parameters, kept at their initial values:")
    for name in unchanged_names:
        estimate = fit_result.parameters[name]
        coupled_names = _abbreviate_names(estimate.tied_to) or "other parameters"
        reason = (
            "negligible effect"
            if estimate.status == "no_effect"
            else f"confounded with {coupled_names}"
        )
        echo(f"  {name} = {_format_significant(estimate.value)}: {reason}")


def _abbreviate_names(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
