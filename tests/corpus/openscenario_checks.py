"""Comparisons of imported OpenSCENARIO files with values that ElementTree reads from them."""

import itertools
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import sf3d_jax as sf3d

ENTITY_KINDS = {"Vehicle": "vehicle", "Pedestrian": "pedestrian", "MiscObject": "other"}


def check_catalog(path):
    """Check that a catalog is rejected as direct input; only referencing scenarios load it."""
    assert ElementTree.parse(path).find("Catalog") is not None
    with pytest.raises(sf3d.InputError, match="is a catalog"):
        sf3d.inspect_scene(path)


def check_scenario(path):
    root = ElementTree.parse(path).getroot()
    defaults = {
        f"${declaration.get('name')}": declaration.get("value")
        for declaration in root.iterfind("ParameterDeclarations/*")
    }

    def get_attribute(element, name):
        return defaults.get(element.get(name), element.get(name))

    entry_tags = {
        entry.get("name"): entry.tag
        for directory in root.iterfind("CatalogLocations/*/Directory")
        for catalog in (path.parent / directory.get("path")).glob("*.xosc")
        for entry in ElementTree.parse(catalog).iterfind("Catalog/*")
    }
    references = root.iterfind("Entities/ScenarioObject/CatalogReference")
    kind_counts = Counter(
        ENTITY_KINDS[entry_tags[get_attribute(ref, "entryName")]] for ref in references
    )
    road = ElementTree.parse(path.parent / get_attribute(root.find(".//LogicFile"), "filepath"))

    inspection = sf3d.inspect_scene(path)
    [scene] = inspection.scenes
    assert (inspection.variants, scene.ego, scene.kinds) == (1, "Ego", kind_counts)
    assert scene.lanes == len(road.findall(".//lane[width]"))
    # The roads are symmetric, so the driving lanes' mean length is that of the reference line.
    driving_lane_count = len(road.findall(".//lane[width][@type='driving']"))
    expected_length = driving_lane_count * float(road.find("road").get("length"))
    assert scene.driving_length == pytest.approx(expected_length, rel=1e-3)


def list_assignments(distribution):
    """Return one {name without its entity prefix: value} for each value of a distribution."""
    if (value_range := distribution.find("DistributionRange")) is None:
        # No constraint in these files excludes an element of a set.
        return [{}] * len(distribution.findall("*/*"))
    lower_limit, upper_limit = (
        float(value_range.find("Range").get(name)) for name in ("lowerLimit", "upperLimit")
    )
    name = distribution.get("parameterName").partition("_")[2]
    return [
        {name: value}
        for value in np.arange(lower_limit, upper_limit + 1e-9, float(value_range.get("stepWidth")))
    ]


def meets_alks_constraints(assignments):
    """Apply the constraints of the UN R157 templates that their variation files can violate."""
    values = {name: value for assignment in assignments for name, value in assignment.items()}
    speed = values.get("InitSpeed_Ve0_kph", 60) + values.get("RelativeInitSpeed_Ve0_Vo0_kph", 0)
    return (
        values.get("LaneChange_MaxLateralVelocity_Vy_mps", 0) < speed / 3.6
        and values.get("Init_LateralOffset_m", 0) > -1.75
        and values.get("Deceleration_Rate_mps2", 0) < 10
    )


def check_variation(path):
    root = ElementTree.parse(path).getroot()
    combinations = itertools.product(*map(list_assignments, root.iterfind(".//Deterministic/*")))
    scenario = ElementTree.parse(path.parent / root.find(".//ScenarioFile").get("filepath"))
    inspection = sf3d.inspect_scene(path)
    assert inspection.variants == sum(map(meets_alks_constraints, combinations))
    assert inspection.actors == len(scenario.findall("Entities/ScenarioObject"))
