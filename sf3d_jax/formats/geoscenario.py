"""Reader for OSM files: GeoScenario scenarios with their Lanelet2 map, and standalone maps."""

from collections import Counter, defaultdict
from pathlib import Path

from sf3d_jax.formats.diagnostics import UnsupportedFormatError, format_counts, prefix_input_errors
from sf3d_jax.formats.geoscenario_actors import GeoScenarioActorReader
from sf3d_jax.formats.lanelet import read_lanelets
from sf3d_jax.formats.osm import OsmDocument, parse_numeric_tag, read_tags
from sf3d_jax.formats.source import Source
from sf3d_jax.formats.validation import MAX_TIME, check_count
from sf3d_jax.formats.xml import Element, build_element_error, read_xml

# A role is the value of an element's `gs` tag.
ACTOR_ROLES = ("egostart", "vehicle", "pedestrian", "staticobject")
SUPPORTED_ROLES = {*ACTOR_ROLES, "egogoal", "globalconfig", "origin", "location"}
SUPPORTED_ROLES |= {"path", "route", "trajectory"}
MOTION_ACTION_TAGS = {"aspeed", "aspeedprofile", "alocation", "apath", "astart"}
IGNORED_LABELS = {
    "metric": "metric(s)",
    "trafficlight": "traffic light timing(s)",
    "trigger": "trigger(s) without effect on motion",
}
DEFAULT_TIMEOUT = 60.0  # s


def read_osm(path: Path) -> Source:
    """Read the OSM file `path` as a GeoScenario scenario or a Lanelet2 map, by its content."""
    osm = OsmDocument(read_xml(path))
    elements_by_role = defaultdict[str, list[Element]](list)
    for element in (*osm.iter_elements("node"), *osm.iter_elements("way")):
        if role := read_tags(element).get("gs"):
            elements_by_role[role.lower()].append(element)
    has_relations = osm.root.find("relation") is not None
    if "globalconfig" in elements_by_role or (elements_by_role and not has_relations):
        return _read_scenario(path, osm.root, elements_by_role)
    ignored_counts = Counter[str]()
    if not (lanes := read_lanelets(osm, ignored_counts)):
        raise UnsupportedFormatError(path, "is an OpenStreetMap file with no lanelet or scenario")
    return Source(path.stem, "Lanelet2", lanes, ignored=format_counts(ignored_counts))


def _read_scenario(path: Path, root: Element, elements_by_role: dict[str, list[Element]]) -> Source:
    for role in ("globalconfig", "origin"):
        if (node_count := len(elements_by_role[role])) != 1:
            raise build_element_error(root, f"requires one node with gs={role}, got {node_count}")
    for trigger in elements_by_role["trigger"]:
        if actions := sorted(MOTION_ACTION_TAGS & read_tags(trigger).keys()):
            reason = f"is a trigger with `{actions[0]}`; triggers are not supported"
            raise build_element_error(trigger, reason)
    with prefix_input_errors(path):
        check_count("tracks", sum(len(elements_by_role[role]) for role in ACTOR_ROLES))
    [config] = elements_by_role["globalconfig"]
    [origin] = elements_by_role["origin"]
    if not 0 < (timeout := parse_numeric_tag(config, "timeout", DEFAULT_TIMEOUT)) <= MAX_TIME:
        reason = f"requires a `timeout` in (0, {MAX_TIME:.0f}] s, got {timeout:g}"
        raise build_element_error(config, reason)

    ignored_counts = Counter[str]()
    for role in elements_by_role.keys() - SUPPORTED_ROLES:
        label = IGNORED_LABELS.get(role, f"element(s) with gs={role[:40]}")
        ignored_counts[label] += len(elements_by_role[role])
    lanes = read_lanelets(OsmDocument(read_xml(_find_map(path, config)), origin), ignored_counts)
    if not lanes:
        raise build_element_error(config, "refers to a map that has no lanelet")
    osm = OsmDocument(root, origin)
    reader = GeoScenarioActorReader(osm, elements_by_role, lanes, timeout, ignored_counts)
    tracks = reader.read_tracks()
    format_name = f"GeoScenario {read_tags(config).get('version', '')[:20]}".strip()
    notes = format_counts(ignored_counts)
    if "timeout" in read_tags(config):
        notes += ("the timeout as a termination condition",)
    return Source(path.stem.removesuffix(".gs"), format_name, lanes, tracks, ignored=notes)


def _find_map(path: Path, config: Element) -> Path:
    """Search the ancestors of `path` for the map, whose path is relative to an unspecified root."""
    if not (map_name := read_tags(config).get("lanelet")):
        raise build_element_error(
            config, "requires the tag `lanelet` with the path of the map file"
        )
    for directory in path.resolve().parents:
        if (directory / map_name).is_file():
            return directory / map_name
    reason = f"refers to the map {map_name[:200]!r}, which is not in any ancestor directory"
    raise build_element_error(config, reason)
