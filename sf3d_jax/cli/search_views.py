"""Console output of `sf3d search`."""

import shlex
from pathlib import Path
from typing import Any

from typer import echo

from sf3d_jax.cli.console import print_json, print_table
from sf3d_jax.cli.library_options import DEFAULT_LIBRARY_PATH
from sf3d_jax.workflows.search.results import Findings


def show_findings(findings: Findings, library: Path, as_json: bool) -> None:
    summary, figure_path = findings.summary(), findings.figure_path
    if as_json:
        files = {"folder": str(findings.folder), "picture": figure_path and str(figure_path)}
        print_json(summary | files | {"library": str(library), "ids": findings.ids})
    else:
        _show_counts(summary)
        _show_scenarios(findings, summary)
        if summary["probability"]:
            _show_probability(summary["probability"])
        echo()
        if findings.ids:
            _show_stored_failures(findings, summary, library)
        echo(f"All runs: {findings.folder}" + (f", with {figure_path.name}" if figure_path else ""))
    if findings.probability and (warnings := findings.probability.doubts):
        hint = "Increase --budget." if summary["failures"] else "A search may still find a failure."
        echo(f"sf3d: warning: unreliable estimate: {'; '.join(warnings)}. {hint}", err=True)


def _show_counts(summary: dict[str, Any]) -> None:
    run_count, failure_count = summary["runs"], summary["failures"]
    gradient_cost = summary["budget"] - run_count
    suffix = f", plus gradients at the cost of {gradient_cost:,} runs" if gradient_cost > 0 else ""
    echo(
        f"{run_count:,} {'runs' if run_count > 1 else 'run'} of {summary['template']} "
        f"({summary['method']}), under {summary['controller']}{suffix}"
    )
    if failure_count:
        echo(f"{failure_count:,} failed, the first at a cost of {summary['first_failure']:,}.\n")
    else:
        echo("No failure was found, but the search is not exhaustive.\n")


def _show_scenarios(findings: Findings, summary: dict[str, Any]) -> None:
    scenarios = {
        key.capitalize(): summary[key] for key in ("likeliest", "riskiest") if summary[key]
    }
    space = findings.sweep.space

    def format_column(scenario: dict[str, Any]) -> list[str]:
        values = (scenario["parameters"][name] for name in space.free_names)
        return [
            *(value if isinstance(value, str) else f"{value:.4g}" for value in values),
            f"{scenario['risk']:.2f}",
            f"{scenario['typicality']:.2g}",
            scenario["failure"] or "-",
            ("yes" if scenario["road_caused"] else "no") if scenario["failure"] else "-",
        ]

    row_labels = [
        ", ".join(filter(None, (name, space.parameters[name].unit))) for name in space.free_names
    ]
    row_labels += ["Risk", "Typicality", "Failure", "Caused by the road"]
    print_table(
        ["", *scenarios], zip(row_labels, *map(format_column, scenarios.values()), strict=True)
    )


def _show_probability(estimate: dict[str, Any]) -> None:
    if not estimate["failures"]:
        return echo(f"\nProbability of failure: under {estimate['high']:.2g}, with 95% confidence")
    echo(
        f"\nProbability of failure: {estimate['value']:.3g}, 95% interval {estimate['low']:.3g} to "
        f"{estimate['high']:.3g} (±{estimate['half_width']:.0%})\n"
        f"The effective sample size is {estimate['effective_sample_size']:,.0f}, from "
        f"{estimate['failures']:,} failures in {estimate['runs']:,} runs. "
        f"The road causes about {estimate['road_share']:.0%} of that probability."
    )


def _show_stored_failures(findings: Findings, summary: dict[str, Any], library: Path) -> None:
    stored_count, failure_count = summary["kept"], summary["failures"]
    subject = (
        f"{stored_count:,} diverse failures (--keep)"
        if stored_count < failure_count
        else "The failures"
    )
    library_flag = (
        "" if library == DEFAULT_LIBRARY_PATH else f" --library {shlex.quote(str(library))}"
    )
    echo(
        f"{subject} are stored in {library}. The road caused {summary['road_caused']:,} of them.\n"
        f"Most typical: sf3d library show {findings.ids[0]}{library_flag}"
    )
