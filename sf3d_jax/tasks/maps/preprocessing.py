"""`PreprocessedMap`: a source centered on the origin, with its terrain, lane graph and routes."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import format_counts
from sf3d_jax.formats.source import Lane, Source
from sf3d_jax.sim.road.raster import MapRaster
from sf3d_jax.tasks.maps.drivable_area import DrivableArea
from sf3d_jax.tasks.maps.elevation import infer_unmapped_lanes, smooth_elevation
from sf3d_jax.tasks.maps.lane_graph import LaneGraph, SpawnRoute
from sf3d_jax.tasks.maps.recordings import Recording, build_recording
from sf3d_jax.tasks.maps.surface_samples import USE_OTHER, SurfaceSamples
from sf3d_jax.tasks.maps.terrain import Terrain

DEFAULT_TRIP_LENGTH = 300.0  # m


class PreprocessedMap:
    """A source in local coordinates: the file's minus `origin`, so float32 resolves millimeters.

    The derived data is computed lazily and cached.
    """

    def __init__(
        self,
        source: Source,
        trip_length: float = DEFAULT_TRIP_LENGTH,
        origin: FloatArray | None = None,
    ) -> None:
        if not len(points := source.points):
            raise InputError(f"{source.name}: has no lanes, edges or road users")
        center = np.round((points.min(axis=0) + points.max(axis=0)) / 2)
        self.origin: FloatArray = center if origin is None else origin
        source = _translate_source(source, -self.origin)
        if source.edges:
            source = replace(source, lanes=smooth_elevation(source.lanes, source.edges))
        self.source = source
        self.trip_length = trip_length

    def release_intermediates(self) -> None:
        """Compute the properties that a run needs, and free their much larger intermediates."""
        required_names = ["heights", "friction", "ignored_features", "recordings"]
        if not any(recording.is_controllable for recording in self.recordings):
            required_names.append("spawn_routes")
        for name in required_names:
            getattr(self, name)
        for name in ("samples", "terrain", "drivable_area", "lane_graph"):
            vars(self).pop(name, None)

    @cached_property
    def ignored_features(self) -> list[str]:
        """Descriptions of the file's contents that the simulation ignores."""
        features = list(self.source.ignored)
        if steep_length := round(self.lane_graph.steep_lane_length):
            features.append(f"{steep_length} m of lane that are banked too steeply for a route")
        if any(track.motion == "planned" for track in self.source.tracks):
            unreachable_count = sum(recording.is_goal_unreachable for recording in self.recordings)
            features += format_counts(Counter({"unreachable goal(s)": unreachable_count}))
        return features

    @cached_property
    def samples(self) -> SurfaceSamples:
        lanes = self.source.lanes
        samples = SurfaceSamples.from_lanes(lanes)
        if unmapped_lanes := infer_unmapped_lanes(self.source.tracks, samples):
            samples = SurfaceSamples.from_lanes([*lanes, *unmapped_lanes])
            lane_index = np.where(samples.lane_index < len(lanes), samples.lane_index, -1)
            samples = replace(samples, lane_index=lane_index)
        if len(samples):
            return samples
        points = self.source.points  # of stationary road users or road edges
        ones = np.ones(len(points), int)
        zeros = np.zeros((len(points), 2))
        lane_use = USE_OTHER * ones
        return SurfaceSamples(points, zeros, zeros, zeros[:, 0], 1.0 * ones, -ones, lane_use)

    @cached_property
    def terrain(self) -> Terrain:
        return Terrain(self.samples, bool(self.source.edges) or not self.source.lanes)

    @cached_property
    def heights(self) -> MapRaster:
        return self.terrain.heights

    @cached_property
    def friction(self) -> MapRaster:
        return self.terrain.rasterize_values(self.samples.friction)

    @cached_property
    def drivable_area(self) -> DrivableArea:
        return DrivableArea(self.samples, self.source.edges)

    @cached_property
    def lane_graph(self) -> LaneGraph:
        return LaneGraph(self.source.lanes, self.drivable_area)

    @cached_property
    def recordings(self) -> list[Recording]:
        inputs = self.samples, self.drivable_area, self.lane_graph, self.trip_length
        return [build_recording(track, *inputs) for track in self.source.tracks]

    @cached_property
    def spawn_routes(self) -> list[SpawnRoute]:
        return self.lane_graph.build_spawn_routes(self.trip_length)


def _translate_source(source: Source, offset: FloatArray) -> Source:
    def translate_lane(lane: Lane) -> Lane:
        return replace(lane, left=lane.left + offset, right=lane.right + offset)

    tracks = (
        replace(
            track,
            position=track.position + offset,
            goal=None if track.goal is None else track.goal + offset[:2],
            via=None if track.via is None else track.via + offset[:2],
        )
        for track in source.tracks
    )
    return replace(
        source,
        lanes=tuple(map(translate_lane, source.lanes)),
        tracks=tuple(tracks),
        edges=tuple(edge + offset for edge in source.edges),
    )
