"""`make_report`: builds an HTML report, figure files and table files from evaluations."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sf3d_jax.cluster.process_group import exit_if_worker
from sf3d_jax.control.registry import is_user_controller
from sf3d_jax.core.config.base import expand_path, split_names
from sf3d_jax.core.hashing import compute_text_digest
from sf3d_jax.core.storage import sanitize_filename, write_file_atomically, write_managed_files
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.report.contents import (
    DEFAULT_WORLD_COUNT,
    ReportContents,
    build_report_contents,
)
from sf3d_jax.workflows.report.html_pages import ReplayLink, render_report
from sf3d_jax.workflows.report.tables import TABLE_FORMATTERS
from sf3d_jax.workflows.results.comparison import ChangedWorld, Comparison, compare
from sf3d_jax.workflows.results.results import REPORT_FILE, SUMMARY_FILE
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import open_run

REPORT_FORMAT = RunDirectoryFormat("sf3d-report", 1, "report", (REPORT_FILE,), (REPORT_FILE,))


def make_report(
    *directories: str | Path,
    out: str | Path | None = None,
    contrasts: Sequence[str | tuple[str, str]] = (),
    replays: int = 0,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write the report of evaluations on the same worlds.

    Args:
        *directories: Result directories.
        out: Output directory. Defaults to the result directory if there is only one and
            `contrasts` is empty, and otherwise to a subdirectory of `results`.
        contrasts: Pairs of controllers or families to compare.
        replays: Number of most changed worlds per controller to resimulate and link.
        progress: Progress callback for the replays.

    Returns:
        The path of the HTML page.

    Raises:
        InputError: If the results cannot be paired or an argument is invalid.
    """
    if replays < 0:
        raise InputError(f"replays: must be at least 0, not {replays}")
    comparison = compare(*directories)
    pairs = [_parse_contrast(contrast, comparison) for contrast in contrasts]
    digests = {"results": [results.manifest["files"][SUMMARY_FILE] for results in comparison.runs]}
    manifest = REPORT_FORMAT.build_manifest({"contrasts": [list(pair) for pair in pairs]}, digests)
    result_directory = expand_path(directories[0]) if len(directories) == 1 and not pairs else None
    manifest_digest = compute_text_digest([json.dumps(manifest)])
    default_directory = Path("results") / f"report-{manifest_digest[:8]}"
    directory = expand_path(out or result_directory or default_directory)

    exit_if_worker()
    is_standalone = not (result_directory and result_directory.resolve() == directory.resolve())
    with open_run(REPORT_FORMAT, manifest, directory if is_standalone else None):
        contents = build_report_contents(
            comparison, pairs, ("svg", "pdf"), max(replays, DEFAULT_WORLD_COUNT)
        )
        files = dict(_iter_report_files(contents))
        links = {}
        ranked_worlds = [
            entry for section in contents.sections for entry in enumerate(section.changed_worlds)
        ]
        for index, (rank, world) in enumerate(ranked_worlds):
            name = _build_replay_path(world)
            if rank < replays and not (directory / name).exists():
                if progress:
                    progress(index, len(ranked_worlds))
                try:
                    files[name] = _render_world_replay(world)
                except InputError as error:
                    links[world] = ReplayLink(error_message=str(error))
            if name in files or (directory / name).exists():
                links[world] = ReplayLink(name)
        write_managed_files(directory, files)
        write_file_atomically(
            directory / REPORT_FILE, render_report(contents, links, is_standalone)
        )
    return directory / REPORT_FILE


def _parse_contrast(contrast: str | tuple[str, str], comparison: Comparison) -> tuple[str, str]:
    names: Any = split_names(contrast)
    if len(names) != 2:
        raise InputError(f"contrast: expected two controllers (pdm,idm), got {contrast!r}")
    comparison.get_common_conditions(*names)  # raises for an unknown controller
    return names[0], names[1]


def _iter_report_files(contents: ReportContents) -> Iterator[tuple[str, bytes]]:
    for table in (contents.summary_table, *contents.overview_tables, *contents.detail_tables):
        for extension, format_table in TABLE_FORMATTERS.items():
            yield f"tables/{table.name}.{extension}", format_table(table).encode()
    section_figures = (figure for section in contents.sections for figure in section.figures)
    for figure in (*contents.figures, *section_figures):
        for extension, content in figure.files.items():
            yield f"figures/{figure.name}.{extension}", content


def _build_replay_path(world: ChangedWorld) -> str:
    names = world.cell_rows.controller, world.cell_rows.condition
    # The digest distinguishes names that are equal after sanitization.
    label = "-".join(map(sanitize_filename, names))
    return f"replays/{world.seed}-{label}-{compute_text_digest(names)[:4]}.html"


def _render_world_replay(world: ChangedWorld) -> bytes:
    # These import the map readers and SciPy, which a report without replays does not need.
    from sf3d_jax.workflows.replay.page import render_replay
    from sf3d_jax.workflows.replay.payload import build_replay_payload, select_focus_vehicle
    from sf3d_jax.workflows.replay.world_resimulation import resimulate_world

    if is_user_controller(world.cell_rows.controller):
        raise InputError(
            f"a report does not execute user code, got controller {world.cell_rows.controller!r}"
        )
    pair = resimulate_world(
        world.results, world.seed, world.cell_rows.condition, world.cell_rows.controller
    )
    return render_replay(build_replay_payload(pair, select_focus_vehicle(pair))).encode()
