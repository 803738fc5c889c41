"""Console output of `sf3d mine` and `sf3d clone`."""

from typing import TYPE_CHECKING

import typer

from sf3d_jax.cli.console import format_number, print_json, print_table

if TYPE_CHECKING:
    from sf3d_jax.metrics.statistics import IntervalEstimate
    from sf3d_jax.workflows.clone.run import Clone
    from sf3d_jax.workflows.mine.results import Mined

MAX_LISTED_CLUSTERS = 8
MEDIAN_COLUMN_TITLES = {
    "speed": "Speed m/s",
    "acceleration": "Acceleration",
    "gap": "Gap m",
    "closing_speed": "Closing m/s",
}


def show_mining_result(result: Mined, as_json: bool) -> None:
    summary = result.to_summary()
    if as_json:
        library = result.library and str(result.library)
        return print_json(summary | {"folder": str(result.folder), "library": library})
    typer.echo(
        f"Events: {summary['events']:,}, in {result.tracks:,} tracks of "
        f"{result.hours:.3g} h in total. Scenes: {result.scenes:,}.\n"
    )
    print_table(
        ["Kind", "Threshold", "Events", "Resimulated", "Reproduced", "Median error"],
        (
            [
                *(row["kind"], f"{row['limit']:g} {row['unit']}"),
                *(f"{row[name]:,}" for name in ("events", "rebuilt", "recurring")),
                format_number(row["median_miss"], ".2f"),
            ]
            for row in summary["kinds"]
        ),
    )
    if clusters := summary["clusters"]:
        typer.echo()
        print_table(
            ["Cluster", "Events", "Main kind", *MEDIAN_COLUMN_TITLES.values()],
            (
                [
                    *(str(row["cluster"]), f"{row['events']:,}", row["kind"]),
                    *(format_number(row[name], ".1f") for name in MEDIAN_COLUMN_TITLES),
                ]
                for row in clusters[:MAX_LISTED_CLUSTERS]
            ),
        )
    typer.echo(f"\nClusters: {len(clusters):,}. Outliers: {summary['outliers']:,}.")
    if summary["templates"]:
        typer.echo()
        print_table(
            ["Template", "Scenarios", "Failed", "Road-caused", "Path error m"],
            (
                [
                    row["template"],
                    *(f"{row[name]:,}" for name in ("scenarios", "failed", "road_caused")),
                    format_number(row["median_path_error"], ".2f"),
                ]
                for row in summary["templates"]
            ),
        )
    unmatched_lines = [f"{count:,}: {reason}" for reason, count in summary["unfit"].items()]
    sections = {"Events that no template fits:": unmatched_lines, "Not measured:": result.notes}
    for title, lines in (sections | {"Ignored:": result.ignored}).items():
        if lines:
            typer.echo("\n  ".join([f"\n{title}", *lines]))
    if result.folder:
        typer.echo(f"\nTable and figure: {result.folder}")
    if result.library:
        typer.echo(f"Scenario library: {result.library}")


def show_clone(clone: Clone, as_json: bool) -> None:
    if as_json:
        return print_json(clone.to_summary() | {"folder": str(clone.folder)})
    typer.echo(
        f"Errors on held-out tracks, with 95% intervals: {clone.tracks:,} tracks, "
        f"{clone.samples:,} samples and {clone.trials:,} trials of up to 5 s.\n"
    )
    print_table(
        ["Driver", "Open loop m/s²", "Over clone", "Closed loop m", "Over clone", "Collisions"],
        (
            [
                score.driver,
                _format_interval(score.acceleration_error),
                _format_interval(score.acceleration_over_clone, "+") if index else "",
                _format_interval(score.position_error),
                _format_interval(score.position_over_clone, "+") if index else "",
                str(score.collisions),
            ]
            for index, score in enumerate(clone.scores)
        ),
    )
    if clone.unused:
        typer.echo(f"\nUnused tracks (not a vehicle driving for at least 3 s): {clone.unused:,}")
    if clone.folder:
        typer.echo(f"\nController: {clone.folder}; pass it to --controller or --among.")
        typer.echo("It imitates only the logged behavior and has no collision avoidance.")


def _format_interval(estimate: IntervalEstimate, sign: str = "") -> str:
    return f"{estimate.value:{sign}.2f} ({estimate.low:{sign}.2f} to {estimate.high:{sign}.2f})"
