"""Reader for Waymo Open Motion in GPUDrive JSON and Nocturne JSON (2D, headings in degrees)."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sf3d_jax.core.types import FloatArray
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import (
    UnsupportedFormatError,
    get_file_size_error,
    prefix_input_errors,
)
from sf3d_jax.formats.source import Source, TrackKind
from sf3d_jax.formats.validation import MAX_COUNTS
from sf3d_jax.formats.waymo import (
    BIKE_LANE_TYPE,
    DEFAULT_TIME_STEP,
    KIND_BY_OBJECT_TYPE,
    WaymoCenterline,
    WaymoLog,
    WaymoTrack,
    build_source,
)

MAX_FILE_BYTES = 100_000_000
INVALID_COORDINATE = -10_000.0
KIND_BY_NAME: dict[str, TrackKind] = {kind: kind for kind in KIND_BY_OBJECT_TYPE.values()}
MAX_HEADING_RADIANS = 4 * np.pi  # a larger heading implies that the unit is degrees


class WaymoJsonPoint(TypedDict):
    x: float
    y: float
    z: NotRequired[float]


WaymoJsonPoints = Annotated[list[WaymoJsonPoint], Field(fail_fast=True)]


class WaymoJsonModel(BaseModel):
    model_config = ConfigDict(extra="allow")  # unknown keys are counted in `Source.ignored`


class WaymoJsonObject(WaymoJsonModel):
    position: WaymoJsonPoints
    velocity: WaymoJsonPoints
    heading: list[float] = Field(fail_fast=True)
    valid: list[bool] = Field(fail_fast=True)
    length: float
    width: float
    height: float = np.nan
    goal: WaymoJsonPoint | None = Field(None, alias="goalPosition")
    type: str
    id: int | str | None = None
    mark_as_expert: bool = False
    is_av: bool = False  # marks the self-driving car in later Nocturne versions


class WaymoJsonRoad(WaymoJsonModel):
    geometry: WaymoJsonPoints
    type: str | None
    id: int | None = None
    map_element_id: int | None = None


class WaymoJsonMetadata(WaymoJsonModel):
    sdc_track_index: int | None = None
    objects_of_interest: list[Any] = []
    tracks_to_predict: list[Any] = []


class WaymoJsonDocument(WaymoJsonModel):
    objects: list[WaymoJsonObject] = Field(fail_fast=True, max_length=MAX_COUNTS["tracks"])
    roads: list[WaymoJsonRoad] = Field(
        fail_fast=True, max_length=MAX_COUNTS["lanes"] + MAX_COUNTS["road edges"]
    )
    name: Any = None
    scenario_id: str | int | None = None
    tl_states: dict[str, Any] | list[Any] | None = None
    metadata: WaymoJsonMetadata = WaymoJsonMetadata()


def _strip_encoding_bytes(content: bytes) -> bytes:
    """Remove NUL and BOM bytes, so that ASCII can be matched in UTF-8, UTF-16 or UTF-32 text."""
    return content.translate(None, b"\0\xef\xbb\xbf\xfe\xff")


def is_json(head: bytes) -> bool:
    """Return whether the file prefix `head` starts a JSON object or array."""
    return _strip_encoding_bytes(head).lstrip().startswith((b"{", b"["))


def read_waymo_json(path: Path, head: bytes) -> Source:
    """Read the GPUDrive or Nocturne file `path`, whose first bytes are `head`."""
    fields = _load_json(path, head)
    if not (isinstance(fields, dict) and "roads" in fields and "objects" in fields):
        raise UnsupportedFormatError(path, "is JSON without both `objects` and `roads`")
    with prefix_input_errors(path):
        try:
            document = WaymoJsonDocument.model_validate(fields)
        except ValidationError as error:
            details = error.errors(include_input=False)[0]
            raise InputError(f"{'.'.join(map(str, details['loc']))}: {details['msg']}") from None
        return build_source(_build_log(document, path.stem))


def _load_json(path: Path, head: bytes) -> Any:
    content = head
    if not (reason := get_file_size_error(path, MAX_FILE_BYTES)):
        try:
            return json.loads(content := path.read_bytes())
        except RecursionError:
            reason = "has JSON nested too deeply"
        except ValueError as error:
            reason = f"is truncated or malformed JSON: {error}"
    # Unrelated JSON Lines or commented JSON files must not abort the reading of a directory.
    ascii_content = _strip_encoding_bytes(content)
    if any(key in ascii_content for key in (b'"objects"', b'"roads"', b'"scenario_id"')):
        raise InputError(f"{path}: {reason}")
    raise UnsupportedFormatError(path, reason)


def _build_log(document: WaymoJsonDocument, default_name: str) -> WaymoLog:
    actors, roads, metadata = document.objects, document.roads, document.metadata
    models = [document, metadata, *actors, *roads]
    ignored_counts = Counter(
        {
            "traffic signal(s)": len(document.tl_states or ()),
            "prediction flag(s)": len(metadata.objects_of_interest + metadata.tracks_to_predict),
            "expert flag(s)": sum(actor.mark_as_expert for actor in actors),
            "other key(s)": sum(len(model.model_extra or ()) for model in models),
        }
    )
    # If any map point has z, a missing z becomes NaN, which validation rejects, rather than 0.
    default_z = np.nan if any("z" in point for road in roads for point in road.geometry) else 0.0
    centerlines, edges = [], []
    for index, road in enumerate(roads):
        if road.type == "lane":
            lane_id = index if road.id is None else road.id
            points = _convert_points(road.geometry, default_z)
            is_bike_lane = road.map_element_id == BIKE_LANE_TYPE
            centerlines.append(WaymoCenterline(lane_id, points, is_bike_lane))
        elif road.type == "road_edge":
            edges.append(_convert_points(road.geometry, default_z))
        else:
            label = (road.type or "unknown map feature")[:40].replace("_", " ")
            ignored_counts[f"{label}(s)"] += 1
    polylines = [actor.position for actor in actors] or [road.geometry for road in roads]
    is_2d = not any("z" in point for polyline in polylines for point in polyline)
    tracks = [_build_track(actor, index) for index, actor in enumerate(actors)]
    valid_headings = (track.heading[track.is_valid] for track in tracks)
    if is_2d or any((np.abs(heading) > MAX_HEADING_RADIANS).any() for heading in valid_headings):
        for track in tracks:
            np.radians(track.heading, out=track.heading)
    av_index = next((index for index, actor in enumerate(actors) if actor.is_av), None)
    return WaymoLog(
        name=str(document.scenario_id or default_name),
        format="Nocturne JSON" if is_2d else "GPUDrive JSON",
        centerlines=centerlines,
        edges=edges,
        time=np.arange(len(actors[0].valid) if actors else 0) * DEFAULT_TIME_STEP,
        tracks=tracks,
        ego_index=av_index if metadata.sdc_track_index is None else metadata.sdc_track_index,
        ignored_counts=ignored_counts,
    )


def _convert_points(points: list[WaymoJsonPoint], default_z: float = np.nan) -> FloatArray:
    rows = [(point["x"], point["y"], point.get("z", default_z)) for point in points]
    return np.array(rows).reshape(-1, 3)


def _build_track(actor: WaymoJsonObject, index: int) -> WaymoTrack:
    step_count = len(actor.valid)
    if not len(actor.position) == len(actor.velocity) == len(actor.heading) == step_count:
        lengths = len(actor.position), len(actor.velocity), len(actor.heading), step_count
        raise InputError(
            f"objects.{index}: position, velocity, heading and valid differ in length, {lengths}"
        )
    center = _convert_points(actor.position)
    goal = None if actor.goal is None else _convert_points([actor.goal])[0, :2]
    return WaymoTrack(
        name=str(index if actor.id is None else actor.id),
        kind=KIND_BY_NAME.get(actor.type, "other"),
        is_valid=np.array(actor.valid, bool) & (center[:, :2] != INVALID_COORDINATE).any(axis=1),
        center=center,
        size=np.tile([actor.length, actor.width, actor.height], (step_count, 1)),
        heading=np.array(actor.heading, float),
        velocity=_convert_points(actor.velocity)[:, :2],
        goal=None if goal is None or (goal == INVALID_COORDINATE).all() else goal,
    )
