"""Parsing of OpenStreetMap XML, the container format of Lanelet2 and GeoScenario files."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.formats.xml import Element, build_element_error, parse_number

EQUATORIAL_RADIUS = 6_378_137.0  # m, WGS 84
ECCENTRICITY_SQUARED = 6.69437999014e-3  # WGS 84


class OsmDocument:
    """An OSM document that projects nodes to meters east and north in a local tangent plane.

    `origin` is the tangent point: a node of any document, by default the first node in `root`.
    """

    def __init__(self, root: Element, origin: Element | None = None) -> None:
        self.root = root
        self._origin = origin
        self._elements_by_id = {
            kind: {element.get("id"): element for element in self.iter_elements(kind)}
            for kind in ("node", "way")
        }

    def iter_elements(self, kind: str) -> Iterator[Element]:
        """Iterate over the `kind` elements, skipping those that JOSM marked as deleted."""
        return (child for child in self.root.iterchildren(kind) if child.get("action") != "delete")

    def resolve_reference(self, reference: Element, kind: str) -> Element:
        if (element := self._elements_by_id[kind].get(name := reference.get("ref", ""))) is None:
            raise build_element_error(
                reference, f"refers to the {kind} {name[:40]!r}, which is not in the file"
            )
        return element

    def get_way_nodes(self, way: Element) -> list[Element]:
        if not (references := way.findall("nd")):
            raise build_element_error(way, "has no nodes")
        return [self.resolve_reference(reference, "node") for reference in references]

    def project_nodes(self, nodes: list[Element]) -> FloatArray:
        """Return the positions `[node, 3]` (m) of `nodes`; z is the `ele` tag, or 0 if absent."""
        if nodes[0].get("lat"):
            origin_ecef, axes = self._tangent_plane
            angles = np.array([_parse_geodetic_coordinates(node) for node in nodes])
            xy = (_convert_to_ecef(angles) - origin_ecef) @ axes.T
        else:  # Autoware maps store local coordinates
            keys = "local_x", "local_y"
            xy = np.array([[parse_numeric_tag(node, key) for key in keys] for node in nodes])
        return np.column_stack([xy, [parse_numeric_tag(node, "ele", 0.0) for node in nodes]])

    @cached_property
    def _tangent_plane(self) -> tuple[FloatArray, FloatArray]:
        """The Earth-centered origin `[3]` (m) and the east and north unit vectors `[2, 3]`."""
        origin_node = next(self.iter_elements("node")) if self._origin is None else self._origin
        origin = _parse_geodetic_coordinates(origin_node)
        sin_latitude, sin_longitude = np.sin(origin)
        cos_latitude, cos_longitude = np.cos(origin)
        east_axis = [-sin_longitude, cos_longitude, 0.0]
        north_axis = [-sin_latitude * cos_longitude, -sin_latitude * sin_longitude, cos_latitude]
        return _convert_to_ecef(origin), np.array([east_axis, north_axis])


def read_tags(element: Element) -> dict[str, str]:
    return {tag.get("k", ""): tag.get("v", "").strip() for tag in element.iterchildren("tag")}


def parse_numeric_tag(element: Element, key: str, default: float | None = None) -> float:
    """Parse the tag `key` of `element` as a finite number, or return `default` if absent."""
    for tag in element.iterchildren("tag"):
        if tag.get("k") == key:
            return parse_number(tag, "v")
    if default is None:
        raise build_element_error(element, f"requires the tag `{key}`")
    return default


def parse_boolean(text: str | None, default: bool = False) -> bool:
    return text.lower() in ("yes", "true", "1") if text else default


def _parse_geodetic_coordinates(node: Element) -> FloatArray:
    latitude, longitude = parse_number(node, "lat"), parse_number(node, "lon")
    if abs(latitude) > 90 or abs(longitude) > 180:
        reason = "requires a `lat` within ±90 and a `lon` within ±180"
        raise build_element_error(node, f"{reason}, got {latitude:g} and {longitude:g}")
    return np.radians([latitude, longitude])


def _convert_to_ecef(angles: FloatArray) -> FloatArray:
    """Convert (latitude, longitude) `angles` (rad) to Earth-centered coordinates (m)."""
    latitude, longitude = angles.T
    radius = EQUATORIAL_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    axis_distance = radius * np.cos(latitude)
    z = radius * (1 - ECCENTRICITY_SQUARED) * np.sin(latitude)
    x, y = axis_distance * np.cos(longitude), axis_distance * np.sin(longitude)
    return np.stack([x, y, z], axis=-1)
