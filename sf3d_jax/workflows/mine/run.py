"""The `mine` entry point, which extracts events, clusters and scenarios from logs and rollouts."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator, Field

from sf3d_jax.control.registry import load_controller
from sf3d_jax.core.config.base import NameString, expand_path, split_names
from sf3d_jax.core.storage import write_parquet
from sf3d_jax.errors import InputError
from sf3d_jax.execution import provenance
from sf3d_jax.formats.diagnostics import format_counts, merge_count_notes, prefix_input_errors
from sf3d_jax.sim.controller import Controller
from sf3d_jax.sim.scene.trajectory_log import LOG_SAMPLE_RATE
from sf3d_jax.workflows.library.library import Library
from sf3d_jax.workflows.mine import clustering
from sf3d_jax.workflows.mine.events import EventThresholds, build_event_columns, detect_events
from sf3d_jax.workflows.mine.lane_matching import LaneMatcher
from sf3d_jax.workflows.mine.plotting import build_events_figure
from sf3d_jax.workflows.mine.resimulation import (
    append_resimulation_columns,
    resimulate_template_fits,
    store_scenarios,
)
from sf3d_jax.workflows.mine.results import (
    EVENTS_FILE,
    FIGURE_FILE,
    MINING_RUN_FORMAT,
    SUMMARY_FILE,
    Mined,
)
from sf3d_jax.workflows.mine.sources import MiningInput, MiningSource, WorldSelection
from sf3d_jax.workflows.mine.template_fitting import TemplateFit, fit_templates
from sf3d_jax.workflows.mine.track_table import MIN_MOVING_SPEED, Clip, build_track_table
from sf3d_jax.workflows.plotting.figure_export import render_image
from sf3d_jax.workflows.results.results import Results
from sf3d_jax.workflows.run.lifecycle import open_run

MiningProgressCallback = Callable[[int, int, str], None]


class MineSettings(EventThresholds):
    """The settings of `mine`."""

    clusters: int | None = Field(None, ge=1, le=100)
    """Number of k-means clusters; DBSCAN is used if omitted."""
    radius: float = Field(1.5, gt=0, le=100)
    """DBSCAN radius, in scaled feature units."""
    neighbours: int = Field(4, ge=1, le=100)
    """Minimum event count within `radius` of a DBSCAN core point."""
    conditions: Annotated[tuple[NameString, ...] | None, BeforeValidator(split_names)] = None
    """Conditions of a result directory to resimulate."""
    worlds: int | None = Field(None, ge=1)
    """Maximum number of worlds to resimulate per condition."""
    among: NameString | None = None
    """Background controller to select from a result directory."""
    scenarios: bool = True
    """Whether to simulate the fitted scenarios."""


class EventExtractor:
    """Accumulates the events of clips without retaining their tracks."""

    def __init__(self, thresholds: EventThresholds) -> None:
        self.thresholds = thresholds
        self.lane_matcher = LaneMatcher(())
        self.event_tables: list[pa.Table] = []
        self.template_fits: list[TemplateFit | str] = []
        self.clip_with_most_events: tuple[Clip, slice] | None = None
        self.track_count = self.row_count = 0
        self.unmeasured_counts = Counter[str]()
        self.ignored_notes: list[str] = []

    def add_clip(self, clip: Clip) -> None:
        with prefix_input_errors(clip.display_name):
            track_table = build_track_table(clip, self.thresholds.smoothing)
            if self.lane_matcher.lanes is not clip.source.lanes:
                self.lane_matcher = LaneMatcher(clip.source.lanes if len(track_table) else ())
            lane_match = self.lane_matcher.match_lanes(track_table)
            events = detect_events(track_table, lane_match, self.thresholds)
        columns = build_event_columns(track_table, lane_match, events)
        event_count = len(events.kind)
        columns["x"] += clip.origin.real
        columns["y"] += clip.origin.imag
        labels = {"file": clip.file, "scene": clip.source.name}
        labels |= {"controller": clip.controller, "condition": clip.condition}  # type: ignore[dict-item]
        provenance_columns = {
            name: pa.array([label] * event_count, pa.string()) for name, label in labels.items()
        }
        provenance_columns["world"] = pa.array([clip.world] * event_count, pa.int64())
        self.event_tables.append(pa.table(provenance_columns | columns))
        previous_maximum = self.clip_with_most_events
        if (
            previous_maximum is None
            or event_count > previous_maximum[1].stop - previous_maximum[1].start
        ):
            offset = len(self.template_fits)
            self.clip_with_most_events = clip, slice(offset, offset + event_count)
        self.template_fits += fit_templates(track_table, events, columns)

        self.track_count += len(set(track_table.track_index))
        self.row_count += len(track_table)
        self.ignored_notes = merge_count_notes([self.ignored_notes, clip.source.ignored])
        is_unmatched = (
            track_table.is_vehicle
            & (track_table.speed > MIN_MOVING_SPEED)
            & np.isnan(lane_match.lane_offset)
        )
        counts = {
            "scene(s) without a recorded track": not len(track_table),
            "track segment(s) too short to estimate accelerations": track_table.short_segment_count,
            "vehicle step(s) outside mapped lanes, without a lane offset": int(is_unmatched.sum()),
        }
        self.unmeasured_counts += Counter(counts)


def mine(
    *sources: MiningInput,
    controller: str | Mapping[str, Controller] | None = None,
    library: str | Path | None = None,
    out: str | Path | None = None,
    out_root: str | Path | None = None,
    progress: MiningProgressCallback | None = None,
    **settings: Any,
) -> Mined:
    """Detect and cluster events, then fit and simulate scenarios for them.

    Args:
        *sources: Logs, result directories or clips from `rollout_clips`.
        controller: A controller name, or a mapping of one name to its object.
        library: Library file in which to store the scenarios.
        out: Output directory.
        out_root: Parent of an automatically named output directory.
        progress: Called with the completed count, total count and stage name.
        **settings: See docs/reference/configuration.md.

    Returns:
        The event table and input statistics.

    Raises:
        InputError: If a source or setting is invalid.
    """
    mine_settings = MineSettings.parse(settings)
    report_progress = progress or (lambda completed_count, total_count, stage: None)
    if not sources:
        raise InputError("at least one log or result directory is required")
    if isinstance(controller, Mapping) and len(controller) != 1:
        raise InputError(
            "controller: expected a name or a mapping with exactly one entry, "
            f"got {len(controller)} entries"
        )
    if isinstance(controller, str):
        load_controller(controller)
    selection = WorldSelection(
        controller, mine_settings.among, mine_settings.conditions, mine_settings.worlds
    )
    all_sources = [MiningSource(source, selection) for source in sources]
    mining_sources = list({source.fingerprint: source for source in all_sources}.values())
    has_results = any(isinstance(source.source, Results) for source in mining_sources)
    for name in ("among", "conditions", "worlds"):
        if getattr(mine_settings, name) and not has_results:
            raise InputError(f"{name}: requires a result directory among the sources")
    controllers = dict(controller) if isinstance(controller, Mapping) else {}
    ego_controller: Any = next(iter(controllers), controller)
    config = mine_settings.model_dump(mode="json") | {"controller": ego_controller}
    identity = {"sources": [source.fingerprint for source in mining_sources]}
    manifest = MINING_RUN_FORMAT.build_manifest(config, identity) | {
        "versions": provenance.get_versions()
    }
    library_path = expand_path(library) if library is not None and mine_settings.scenarios else None

    with open_run(
        MINING_RUN_FORMAT, manifest, out, out_root, "mine", defer_lock=True
    ) as active_run:
        if library_path and library_path.exists():
            Library(library_path, write=True).close()  # fail early if it is not writable
        # Validate an existing directory early, but create a new one only for valid input.
        if (directory := active_run.directory) and directory.exists():
            active_run.acquire_lock()
        extractor = EventExtractor(mine_settings)
        scene_count = sum(source.scene_count for source in mining_sources)
        for clip in (clip for source in mining_sources for clip in source.iterate_clips()):
            report_progress(
                len(extractor.event_tables),
                max(scene_count, len(extractor.event_tables) + 1),
                "scenes",
            )
            extractor.add_clip(clip)
        if not extractor.row_count:
            raise InputError(
                "the sources contain no recorded track; events require tracks, not only a map"
            )
        events = _append_clusters(pa.concat_tables(extractor.event_tables), mine_settings)
        template_fits = extractor.template_fits
        fit_controller_pairs = zip(template_fits, events["controller"].to_pylist(), strict=True)
        controller_names = {
            template_fit: ego_controller or recorded_controller or "idm"
            for template_fit, recorded_controller in fit_controller_pairs
            if isinstance(template_fit, TemplateFit)
        }
        batches = (
            resimulate_template_fits(controller_names, controllers, mine_settings, report_progress)
            if mine_settings.scenarios
            else []
        )
        active_run.acquire_lock()
        scenario_ids = (
            store_scenarios(library_path, batches, events, template_fits)
            if library_path and batches
            else {}
        )
        events = append_resimulation_columns(events, template_fits, batches, scenario_ids)

        mining_result = Mined(
            events,
            mine_settings,
            scenes=len(extractor.event_tables),
            tracks=extractor.track_count,
            hours=extractor.row_count / LOG_SAMPLE_RATE / 3600,
            notes=list(format_counts(extractor.unmeasured_counts)),
            ignored=extractor.ignored_notes,
        )
        if directory:
            plotted_clip = extractor.clip_with_most_events
            assert plotted_clip is not None
            image = render_image(
                directory / FIGURE_FILE, lambda: build_events_figure(events, *plotted_clip)
            )
            write_parquet(directory / EVENTS_FILE, events)
            active_run.write_output(FIGURE_FILE, image)
            active_run.write_output(SUMMARY_FILE, mining_result.to_summary())
    return replace(mining_result, folder=directory, library=library_path if scenario_ids else None)


def _append_clusters(events: pa.Table, mine_settings: MineSettings) -> pa.Table:
    """Append `cluster` and `outlier` columns. Outliers always come from DBSCAN, not k-means."""
    points = clustering.build_feature_matrix(events)
    dbscan_labels = clustering.run_dbscan(points, mine_settings.radius, mine_settings.neighbours)
    labels = (
        clustering.run_k_means(points, mine_settings.clusters)
        if mine_settings.clusters
        else dbscan_labels
    )
    events = events.append_column(
        "cluster", pa.array(labels, mask=labels == clustering.NOISE_LABEL)
    )
    return events.append_column("outlier", pa.array(dbscan_labels == clustering.NOISE_LABEL))
