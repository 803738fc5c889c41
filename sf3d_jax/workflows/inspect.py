"""The `inspect` workflow: summary statistics of a map, driving log or scenario file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sf3d_jax.core.config.base import expand_path
from sf3d_jax.core.storage import write_new_file
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import merge_count_notes
from sf3d_jax.formats.loader import is_openscenario, read_source, read_sources
from sf3d_jax.formats.scene_archive import save_source
from sf3d_jax.formats.scenic import is_scenic, sample_scenic
from sf3d_jax.formats.source import Source
from sf3d_jax.sim.road.path import compute_arc_lengths
from sf3d_jax.tasks.maps.preprocessing import PreprocessedMap

ValueRange = tuple[float, float]


@dataclass(frozen=True)
class SourceSummary:
    """Statistics of a scene, in the coordinate frame of its file."""

    name: str
    format: str
    lanes: int
    driving_length: float  # m, total length of the driving lanes
    actors: int
    kinds: dict[str, int]  # actor count by kind
    ego: str | None
    duration: float  # s, length of the recording
    x: ValueRange  # m, (minimum, maximum)
    y: ValueRange
    z: ValueRange
    mu: ValueRange
    ignored: list[str]


@dataclass(frozen=True)
class InspectionResult:
    lanes: int  # `lanes`, `actors` and `ignored` are totals over all scenes
    actors: int
    ignored: list[str]
    scenes: list[SourceSummary]
    lane_names: list[str]  # lane names of scene 0
    variants: int | None = None  # number of valid variants of an OpenSCENARIO file


def inspect_scene(
    file: str | Path,
    *,
    index: int | None = None,
    picture: str | Path | None = None,
    save: str | Path | None = None,
) -> InspectionResult:
    """Summarize the scenes of a file or directory.

    Args:
        file: Map, log or scenario path. A Scenic program is executed as code.
        index: Scene index; all scenes if None. For Scenic it is the sampling seed, and for
            OpenSCENARIO the variant index; both default to 0.
        picture: PNG, SVG or PDF output path for a plot of the scene.
        save: Output path for a scene archive.

    Returns:
        A summary of each scene, and the totals.

    Raises:
        InputError: If `file` or `index` is invalid, `picture` or `save` is set for multiple
            scenes, or `save` is set for an OpenSCENARIO file.
    """
    scenes = []
    first_source = variant_count = None
    sources: Iterable[Source]
    if is_openscenario(file):
        if save:
            raise InputError(f"save: {file} contains a script, which a scene archive cannot store")
        source, variant_count = _load_variant(expand_path(file), index or 0)
        sources = [source]
    elif is_scenic(file):
        sources = sample_scenic(file, [index or 0])
    else:
        sources = read_sources(file) if index is None else [read_source(file, index)]
    for source in sources:
        if first_source and (picture or save):
            raise InputError(f"{file}: contains multiple scenes; select one with --index")
        first_source = first_source or source
        ignored_features = (
            list(source.ignored) if variant_count else PreprocessedMap(source).ignored_features
        )
        scenes.append(_summarize_source(source, ignored_features))
    assert first_source is not None
    if picture:
        from sf3d_jax.workflows.plotting.figure_export import render_image
        from sf3d_jax.workflows.plotting.map_overview import draw_map_figure

        path = expand_path(picture)
        write_new_file(path, render_image(path, lambda: draw_map_figure(first_source)))
    if save:
        save_source(first_source, save)
    return InspectionResult(
        sum(scene.lanes for scene in scenes),
        sum(scene.actors for scene in scenes),
        merge_count_notes(scene.ignored for scene in scenes),
        scenes,
        list(dict.fromkeys(lane.name for lane in first_source.lanes)),
        variant_count,
    )


def _load_variant(path: Path, index: int) -> tuple[Source, int]:
    """Return the road and initial states of variant `index`, and the variant count."""
    from sf3d_jax.tasks.openscenario.compiler import VariantCompiler
    from sf3d_jax.tasks.openscenario.variants import VariantSpace

    variant_space = VariantSpace(path)
    if not 0 <= index < (variant_count := variant_space.valid_count):
        raise InputError(f"index: {path} has variants 0 to {variant_count - 1}, not {index}")
    return VariantCompiler(variant_space).build_source(index), variant_count


def _summarize_source(source: Source, ignored_features: list[str]) -> SourceSummary:
    lanes, tracks = source.lanes, source.tracks
    driving_lanes = [lane for lane in lanes if lane.use == "driving"]
    x, y, z = map(_compute_range, source.points.T)
    return SourceSummary(
        name=source.name,
        format=source.format,
        lanes=len({lane.name for lane in lanes}),
        driving_length=round(
            float(sum(compute_arc_lengths(lane.centerline[:, :2])[-1] for lane in driving_lanes)), 1
        ),
        actors=len(tracks),
        kinds=dict(Counter(track.kind for track in tracks)),
        ego=next((track.name for track in tracks if track.ego), None),
        duration=float(max((track.time[-1] for track in tracks), default=0)),
        x=x,
        y=y,
        z=z,
        mu=_compute_range(np.concatenate([lane.friction for lane in lanes] or [np.ones(1)])),
        ignored=ignored_features,
    )


def _compute_range(values: np.ndarray) -> ValueRange:
    return round(float(values.min()), 3) + 0.0, round(float(values.max()), 3) + 0.0
