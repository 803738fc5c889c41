"""`sf3d avoid`, and the flags and output of `sf3d search` for learned adversaries."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sf3d_jax.cli import library_options
from sf3d_jax.cli.console import enter_command_context, format_number, print_json, print_table
from sf3d_jax.cli.options import JsonOption, create_option

if TYPE_CHECKING:
    from sf3d_jax.workflows.adversary.run import Crashes

commands = typer.Typer()
ADVERSARY_METHODS = ("scenepilot", "adversary")

StartsOption = Annotated[
    int | None, create_option("N", "Number of initial states for an adversary. The default is 160.")
]
ScoreOption = Annotated[
    str | None,
    create_option("S", "ScenePilot's feasibility score: 'margin' (the default) or 'published'."),
]
ChooseRoadOption = Annotated[
    bool | None,
    typer.Option("--choose-road", help="The adversary also selects friction, grade and water."),
]
LeadOption = Annotated[
    float | None,
    create_option("S", "Seconds between the start of an escape and the crash. The default is 1.5."),
]


@commands.command("avoid", epilog="Example: sf3d avoid 12 13 --lead 2")
def run_escape_search(
    ids: Annotated[list[int], typer.Argument(metavar="ID...", help="Stored scenarios.")],
    lead: LeadOption = None,
    controller: library_options.EgoControllerOption = None,
    template: library_options.UserTemplateOption = None,
    library: library_options.LibraryOption = library_options.DEFAULT_LIBRARY_PATH,
    as_json: JsonOption = False,
) -> None:
    """Search braking and steering maneuvers for an escape from a stored crash.

    Each escape is stored as a scenario, which 'sf3d replay' can display.
    """
    with enter_command_context("Searching"):
        from sf3d_jax.workflows.adversary.escape_search import DEFAULT_LEAD_TIME
        from sf3d_jax.workflows.adversary.escape_storage import check_avoidable

        lead = DEFAULT_LEAD_TIME if lead is None else lead
        reports = check_avoidable(ids, library, lead=lead, template=template, controller=controller)
    if as_json:
        return print_json(reports)
    for report in reports:
        description = "has no collision"
        if escape := report["escape"]:
            description = (
                "is avoidable: at {escape_at:.1f} s steer to {escape_offset:+.1f} m from the "
                "route, and after {escape_delay:.1f} s command {escape_acceleration:+.1f} m/s². "
                "The escape is stored as scenario {escape_id}"
            ).format_map(report | escape)
        elif report["crash_time"] is not None:
            description = (
                f"has no escape among {report['tried']} maneuvers; the search is not exhaustive"
            )
        typer.echo(f"Scenario {report['id']} {description}.")


def show_crashes(crashes: Crashes, library: Path, as_json: bool) -> None:
    summary = crashes.summary
    if as_json:
        library_fields = {
            "library": str(library),
            "ids": crashes.ids,
            "escape_ids": crashes.escape_ids,
        }
        return print_json(summary | {"folder": str(crashes.folder)} | library_fields)
    typer.echo(
        f"{summary['episodes']:,} episodes of {crashes.sweep.base_family.name} against "
        f"{crashes.sweep.config.controller}, where {summary['crashed_in_training']:.0%} crashed.\n"
    )
    labels = {
        "collision_rate": "End in a collision",
        "avoidable": "... for which an escape was found",
        "road_caused": "Fail, but not on a dry, level road",
        "infeasible_frames": "Frames with a negative margin",
        "infeasible_frames_published": "... or by the published score",
    }
    rows = [(label, format_number(summary[name])) for name, label in labels.items()]
    print_table([f"The best {summary['scenarios']:,}", "Fraction"], rows)
    if unused_count := summary["starts"] - summary["starts_played"]:
        typer.echo(f"\n{unused_count:,} initial states have no episode; increase --budget.")
    typer.echo(
        f"\n{len(crashes.ids):,} crashes and {len(crashes.escape_ids):,} escapes "
        f"are stored in {library}.\nAdversary: {crashes.folder}"
    )
    for kind, ids in (("a crash", crashes.ids), ("an escape", crashes.escape_ids)):
        if ids:
            typer.echo(
                f"Replay {kind} with: sf3d replay {shlex.quote(str(library))} --scenario {ids[0]}"
            )
