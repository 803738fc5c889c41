"""Counting of the OpenDRIVE elements that the reader does not import into a `Source`."""

from collections import Counter

from sf3d_jax.formats.xml import Element

# Maps each parsed tag to the child tags that are parsed or are only containers.
_SUPPORTED_CHILDREN = {
    "OpenDRIVE": {"header", "road", "junction"},
    "road": {"link", "type", "planView", "elevationProfile", "lateralProfile", "lanes"}
    | {"objects", "signals", "surface", "railroad"},
    "link": {"predecessor", "successor"},
    "type": {"speed"},
    "planView": {"geometry"},
    "geometry": {"line", "arc", "spiral", "poly3", "paramPoly3"},
    "elevationProfile": {"elevation"},
    "lateralProfile": {"superelevation", "crossfall", "shape"},
    "lanes": {"laneOffset", "laneSection"},
    "laneSection": {"left", "center", "right"},
    "left": {"lane"},
    "center": {"lane"},
    "right": {"lane"},
    "lane": {"link", "width", "border", "height", "material", "speed"},
    "junction": {"connection"},
    "connection": {"laneLink"},
}
_TAG_LABELS = {
    "object": "object(s)",
    "objectReference": "object reference(s)",
    "signal": "signal(s)",
    "signalReference": "signal reference(s)",
    "controller": "signal controller record(s)",
    "roadMark": "road mark(s)",
    "bridge": "bridge structure(s)",
    "tunnel": "tunnel(s)",
    "priority": "junction priority rule(s)",
    "access": "lane access rule(s)",
    "CRG": "OpenCRG surface(s)",
    "crossSectionSurface": "cross-section surface(s)",
    "geoReference": "geographic reference(s)",
    "offset": "header offset(s)",
    "userData": "user data record(s)",
}


def count_ignored_elements(element: Element, ignored_counts: Counter[str]) -> None:
    """Count unsupported elements under `element` in `ignored_counts`, once per subtree."""
    supported_tags = _SUPPORTED_CHILDREN.get(str(element.tag), ())
    for child in element:
        if (tag := str(child.tag)) in supported_tags:
            count_ignored_elements(child, ignored_counts)
        else:
            ignored_counts[_TAG_LABELS.get(tag) or f"<{tag}> element(s)"] += 1
