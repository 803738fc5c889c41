"""Console output of `sf3d generate`."""

import shlex
from typing import Any

from typer import echo

from sf3d_jax.cli.console import print_diagnostics, print_json, print_table
from sf3d_jax.workflows.generate.run import GenerationResult
from sf3d_jax.workflows.library import DEFAULT_LIBRARY_PATH


def show_generation_result(result: GenerationResult, as_json: bool) -> None:
    print_diagnostics("warning", result.notes)
    if as_json:
        return print_json(
            vars(result) | {"library": str(result.library), "scenarios": len(result.ids)}
        )
    scenario_count = len(result.ids)
    failure_count = result.verdicts["fail"]
    count_label = f"{scenario_count:,} {'scenarios' if scenario_count > 1 else 'scenario'}"
    echo(f"{count_label} of {result.template} ({result.method}), under {result.controller}\n")
    counts = {
        **result.verdicts,
        **{f"  {kind}": count for kind, count in result.failures.items()},
        **({"  caused by the road": result.road_caused} if failure_count else {}),
    }
    print_table(
        ["Verdict", "Scenarios", "Fraction"],
        ([name, f"{count:,}", f"{count / scenario_count:.3f}"] for name, count in counts.items()),
    )
    echo("\nLevels: " + ", ".join(f"{name} {count:,}" for name, count in result.levels.items()))
    if failure_count:
        echo("The road caused a failure if the same scenario has none on a dry, level road.")
    if result.left_out:
        echo(f"The constraints excluded {result.left_out:,} more points of the grid.")
    if result.reused:
        echo(f"Reused the stored results of {result.reused:,} scenarios.")
    seconds = result.seconds
    echo(
        f"{sum(seconds.values()):.1f} s: {seconds['setup']:.1f} setting up and compiling, "
        f"{seconds['simulation']:.1f} simulating, {seconds['storage']:.1f} storing."
    )
    is_default_library = str(result.library) == str(DEFAULT_LIBRARY_PATH)
    library_flag = "" if is_default_library else f" --library {shlex.quote(str(result.library))}"
    echo(
        f"Library: {result.library}\n"
        f"Highest risk: sf3d library show {result.riskiest[0]}{library_flag}"
    )


def show_templates(templates: list[dict[str, Any]], include_fixed: bool, as_json: bool) -> None:
    if as_json:
        return print_json(templates)
    for template in templates:
        rows = [
            (
                name,
                _format_distribution(parameter["distribution"]),
                parameter["unit"],
                _format_description(parameter),
            )
            for name, parameter in template["parameters"].items()
            if include_fixed or len(parameter["distribution"].get("values", ())) != 1
        ]
        echo(f"{template['name']} ({template['seconds']:g} s)")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            echo("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
        for constraint in template["constraints"]:
            echo(f"  where {constraint}")
        echo()
    hint = "" if include_fixed else " `sf3d generate NAME --list` adds the fixed parameters."
    echo(f"--set NAME=VALUE changes a parameter.{hint}")


def _format_distribution(distribution: dict[str, Any]) -> str:
    if "values" in distribution:
        labels = [
            value if isinstance(value, str) else f"{value:.4g}" for value in distribution["values"]
        ]
        if "weights" in distribution:
            labels = list(map("{}:{:g}".format, labels, distribution["weights"], strict=True))
        return ",".join(labels if len(labels) <= 4 else [*labels[:2], f"... ({len(labels)})"])
    text = f"{distribution['low']:.3g}..{distribution['high']:.3g}"
    if "sd" in distribution:
        text += f", normal {distribution['mean']:.3g} ± {distribution['sd']:.3g}"
    return f"{text}, log" if "log" in distribution else text


def _format_description(parameter: dict[str, Any]) -> str:
    choices = list(parameter.get("choices", ()))
    if not choices or (choices == parameter["distribution"]["values"] and len(choices) <= 4):
        return parameter["about"]
    return f"{parameter['about']} ({', '.join(choices)})".strip()
