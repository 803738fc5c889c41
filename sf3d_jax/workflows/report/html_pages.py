"""Rendering of `report.html`, a static page without scripts or network requests."""

import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml
from markupsafe import Markup

from sf3d_jax.core.plugins import is_import_path
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION
from sf3d_jax.tasks.registry import describe_task
from sf3d_jax.workflows.plotting.style import OUTCOME_COLORS
from sf3d_jax.workflows.plotting.templating import render_template
from sf3d_jax.workflows.report.contents import RenderedFigure, ReportContents
from sf3d_jax.workflows.report.selection import find_worst_condition
from sf3d_jax.workflows.report.tables import ReportTable
from sf3d_jax.workflows.results.comparison import ChangedWorld, Comparison
from sf3d_jax.workflows.results.metrics import OUTCOMES, CellRows
from sf3d_jax.workflows.results.results import Results


@dataclasses.dataclass(frozen=True)
class ReplayLink:
    """The URL of a requested replay, or the error that prevented it."""

    url: str | None = None  # relative to the report
    error_message: str | None = None


def render_report(
    contents: ReportContents,
    replay_links: Mapping[ChangedWorld, ReplayLink] | None = None,
    is_standalone: bool = False,
) -> str:
    """Render `contents` as HTML. Unless `is_standalone`, the result directory is shown as DIR."""
    comparison = contents.comparison
    replay_links = replay_links or {}
    config = comparison.config
    description = describe_task(config)

    def format_directory(results: Results) -> str:
        return str(results.folder) if is_standalone else "DIR"

    def build_card(world: ChangedWorld) -> dict[str, Any]:
        cell_pair = (world.cell_rows.reference, world.cell_rows)
        return {
            "command": _format_replay_command(world, format_directory(world.results)),
            "outcomes": {
                cell_rows.condition: _list_outcomes(cell_rows, world.world_index)
                for cell_rows in cell_pair
            },
            "replay": replay_links.get(world, ReplayLink()),
        }

    return render_template(
        __package__,
        "report.html",
        contents=contents,
        comparison=comparison,
        config=config,
        runs=[
            (format_directory(run_results), run_results.manifest, _format_config(run_results))
            for run_results in comparison.runs
        ],
        notes=[note for run_results in comparison.runs for note in run_results.collect_warnings()]
        + comparison.notes,
        scene=None if description.start_lanes else description.title,
        colors=OUTCOME_COLORS,
        build_card=build_card,
        is_standalone=is_standalone,
        build_headline=lambda controller: _build_headline(comparison, controller),
        inline_svg=_inline_svg,
        select_controller_rows=_select_controller_rows,
    )


def _build_headline(comparison: Comparison, controller: str) -> dict[str, Any]:
    condition = find_worst_condition(comparison, controller, comparison.condition_configs)
    reference_rate, condition_rate = (
        comparison.define_level(controller, name).compute_value()
        for name in (REFERENCE_CONDITION, condition or REFERENCE_CONDITION)
    )
    return {
        "condition": condition,
        "reference_rate": reference_rate,
        "condition_rate": condition_rate,
    }


def _inline_svg(figure: RenderedFigure) -> Markup:
    svg = figure.files["svg"].decode()
    return Markup(svg[svg.index("<svg") :])  # Matplotlib escapes the text within it


def _select_controller_rows(table: ReportTable, controller: str) -> ReportTable:
    rows = [row[1:] for row in table.rows if row[0] == controller]
    return dataclasses.replace(table, columns=table.columns[1:], rows=rows)


def _list_outcomes(cell_rows: CellRows, world_index: int) -> list[tuple[str, bool]]:
    """Return the outcome of each active vehicle in a world, and whether it is under test."""
    outcome_masks = np.array(
        [cell_rows.get_outcome_mask(outcome)[world_index] for outcome in OUTCOMES]
    )
    vehicles = zip(
        outcome_masks.argmax(axis=0),
        cell_rows.tested_mask[world_index],
        outcome_masks.any(axis=0),
        strict=True,
    )
    return [
        (OUTCOMES[outcome], is_tested) for outcome, is_tested, is_active in vehicles if is_active
    ]


def _format_replay_command(world: ChangedWorld, directory: str) -> str:
    flags = {"controller": world.cell_rows.controller, "condition": world.cell_rows.condition}
    if mixed_config := world.results.config.mixed:
        flags["among"] = mixed_config.among
    if is_import_path(task := world.results.config.task or ""):
        flags["task"] = task
    arguments = [argument for flag, name in flags.items() for argument in (f"--{flag}", name)]
    return shlex.join(["sf3d", "replay", directory, "--world", str(world.seed), *arguments])


def _format_config(results: Results) -> str:
    config = results.manifest["config"]
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True)
