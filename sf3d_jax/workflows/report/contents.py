"""`ReportContents`: the tables and figures shared by a report's page and its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from sf3d_jax.core.storage import sanitize_filename
from sf3d_jax.metrics.statistics import estimate_statistics
from sf3d_jax.workflows.report import condition_tables, plots, summary_tables
from sf3d_jax.workflows.report.tables import ReportTable
from sf3d_jax.workflows.results.comparison import ChangedWorld, Comparison

DEFAULT_WORLD_COUNT = 3  # changed worlds shown per controller
LOSS_CAPTION = "The passage rate change under each condition, and the vehicles' earliest outcomes."
SPEED_CAPTION = "Mean speed of the valid vehicles at each station. The treated section is shaded."

CaptionedPlots = Mapping[str, tuple[plots.ReportPlot | None, str]]  # by file name; None is omitted


@dataclass(frozen=True)
class RenderedFigure:
    name: str  # file name stem
    caption: str
    files: Mapping[str, bytes]  # by format


@dataclass(frozen=True)
class ReportSection:
    """The figures and changed worlds of a controller or controller family."""

    controller: str
    figures: list[RenderedFigure]
    changed_worlds: list[ChangedWorld]


@dataclass(frozen=True)
class ReportContents:
    comparison: Comparison
    summary_table: ReportTable
    figures: list[RenderedFigure]  # of all controllers together
    overview_tables: list[ReportTable]
    detail_tables: list[ReportTable]  # each row starts with its section's controller
    sections: list[ReportSection]


def build_report_contents(
    comparison: Comparison,
    controller_pairs: summary_tables.ControllerPairs = (),
    formats: Sequence[str] = ("svg",),
    world_count: int = DEFAULT_WORLD_COUNT,
) -> ReportContents:
    """Build the report. `controller_pairs` defaults to each controller against the first."""
    from sf3d_jax.workflows.report.figures import render_plot  # imports Matplotlib, which is slow

    controller_pairs = controller_pairs or summary_tables.select_default_pairs(comparison)
    summary_table = summary_tables.define_summary_table(comparison)
    overview_tables = _define_overview_tables(comparison, controller_pairs)
    detail_tables = _define_detail_tables(comparison, controller_pairs)
    overview_plots = _define_overview_plots(comparison)
    section_plots = {
        name: _define_section_plots(comparison, name, section_number)
        for section_number, name in enumerate(comparison.controller_groups, 1)
    }

    all_plots = (
        plot for group in (overview_plots, *section_plots.values()) for plot, _ in group.values()
    )
    sources = (summary_table, *overview_tables, *detail_tables, *filter(None, all_plots))
    estimates = estimate_statistics(chain(*(source.iter_statistics() for source in sources)))

    def resolve_tables(tables: Sequence[ReportTable]) -> list[ReportTable]:
        return [table.resolve_statistics(estimates) for table in tables if table.rows]

    def render_plots(group: CaptionedPlots) -> list[RenderedFigure]:
        return [
            RenderedFigure(name, caption, render_plot(plot, estimates, formats))
            for name, (plot, caption) in group.items()
            if plot
        ]

    return ReportContents(
        comparison=comparison,
        summary_table=summary_table.resolve_statistics(estimates),
        figures=render_plots(overview_plots),
        overview_tables=resolve_tables(overview_tables),
        detail_tables=resolve_tables(detail_tables),
        sections=[
            ReportSection(
                name, render_plots(group), comparison.find_most_changed_worlds(name, world_count)
            )
            for name, group in section_plots.items()
        ],
    )


def _define_overview_tables(
    comparison: Comparison, pairs: summary_tables.ControllerPairs
) -> list[ReportTable]:
    return [
        summary_tables.define_contrast_table(comparison, pairs),
        summary_tables.define_interaction_table(comparison),
        summary_tables.define_hazard_table(comparison),
        summary_tables.define_seed_table(comparison),
    ]


def _define_detail_tables(
    comparison: Comparison, pairs: summary_tables.ControllerPairs
) -> list[ReportTable]:
    return [
        condition_tables.define_passage_table(comparison),
        condition_tables.define_safety_table(comparison),
        condition_tables.define_loss_table(comparison),
        condition_tables.define_approach_table(comparison),
        condition_tables.define_condition_contrast_table(comparison, pairs),
    ]


def _define_overview_plots(comparison: Comparison) -> CaptionedPlots:
    legend = "Bands are 95% intervals over worlds."
    if comparison.has_families:
        legend += " Dots are a family's training seeds."
    return {
        "passage": (plots.define_passage_plot(comparison), f"Passage. {legend}"),
        "safety": (plots.define_safety_plot(comparison), f"Near misses. {legend}"),
    }


def _define_section_plots(
    comparison: Comparison, controller: str, section_number: int
) -> CaptionedPlots:
    stem = f"{section_number}-{sanitize_filename(controller)}"
    return {
        f"losses-{stem}": (plots.define_loss_plot(comparison, controller), LOSS_CAPTION),
        f"speed-{stem}": (plots.define_speed_plot(comparison, controller), SPEED_CAPTION),
    }
