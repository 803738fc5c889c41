"""Tests for the OpenDRIVE and OpenSCENARIO writers and the `sf3d:` properties."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import scenariogeneration
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree
from scipy.spatial import KDTree

import sf3d_jax as sf3d
from helpers.synthetic_maps import build_lane, sample_arc, sample_line
from sf3d_jax.formats.loader import read_source
from sf3d_jax.formats.opendrive_writer import serialize_opendrive
from sf3d_jax.formats.openscenario_writer import (
    ExportedEntity,
    PresenceInterval,
    serialize_openscenario,
)
from sf3d_jax.formats.properties import ActorProperties, SceneProperties
from sf3d_jax.formats.xml_writer import build_element, select_breakpoints
from sf3d_jax.tasks.maps.surface_samples import resample_polyline

SCHEMAS = Path(scenariogeneration.__file__).parents[1] / "schemas"


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=60), st.floats(0, 1))
def test_interpolation_between_breakpoints_is_within_tolerance(increments, tolerance):
    x = np.arange(len(increments), dtype=float)
    values = np.cumsum(increments)
    indices = select_breakpoints(x, values, tolerance)
    assert abs(np.interp(x, x[indices], values[indices]) - values).max() <= tolerance + 1e-9


def test_opendrive_round_trip_preserves_banking_friction_and_links(tmp_path):
    import xmlschema

    elevation = np.linspace(0, 3, 127)[:, None] * [0, 0, 1]
    ascending_arc = sample_arc(40, -np.pi / 2, 0, (0, 40)) + elevation
    friction = np.where(np.arange(51) < 20, 1.0, 0.2)
    lanes = [
        build_lane("in", sample_line((-50, 0, 0), (0, 0, 0)), speed_limit=12, successors=(1, 2)),
        build_lane("curve", ascending_arc, roll=np.linspace(0, -0.3, 127)),
        build_lane("straight", sample_line((0, 0, 0), (50, 0, 0)), successors=(3,)),
        build_lane("out", sample_line((50, 0, 0), (90, 0, 0))),
        build_lane("east", sample_line((0, -20, 1), (50, -20, 2))),
        build_lane("west", sample_line((50, -16.5, 2), (0, -16.5, 1)), friction=friction),
        build_lane("shoulder", sample_line((0, -22.75, 1), (50, -22.75, 2)), width=2, use="paved"),
    ]
    (path := tmp_path / "road.xodr").write_bytes(serialize_opendrive(lanes, "a & b"))
    xmlschema.XMLSchema11(SCHEMAS / "opendrive_17_core.xsd").validate(path)
    source = read_source(path)
    lanes_by_name = {lane.name: lane for lane in source.lanes}
    names = ["0/-1", "1/-1", "2/-1", "3/-1", "4/-1", "4/1", "4/-2"]
    assert sorted(lanes_by_name) == sorted(names) and source.ignored == ()
    for expected, actual in zip(lanes, map(lanes_by_name.get, names), strict=True):
        for side in ("left", "right"):
            dense_border = resample_polyline(getattr(actual, side), 0.01)
            assert KDTree(dense_border).query(getattr(expected, side))[0].max() < 0.02
        successor_names = [source.lanes[index].name for index in actual.successors]
        assert successor_names == [names[index] for index in expected.successors]
        assert actual.use == expected.use
    west_lane = lanes_by_name["4/1"]
    np.testing.assert_array_equal(
        west_lane.friction, np.where(west_lane.centerline[:, 0] > 30.001, 1.0, 0.2)
    )
    assert set(lanes_by_name["0/-1"].speed_limit) == {12}


def test_add_teleport_delete_and_handover_events_trigger_one_tick_early():
    poses = np.arange(121)[:, None] * [0.1, 0, 0, 0]
    ego = ExportedEntity(
        "Ego", sf3d.Vehicle(), ActorProperties(), 6, [PresenceInterval(0, poses)], handover_tick=60
    )
    intervals = [PresenceInterval(31, poses[:30]), PresenceInterval(61, poses[:30] + 5)]
    cone = dataclasses.replace(
        ego,
        name="Cone",
        properties=ActorProperties(kind="cone"),
        presence_intervals=intervals,
        handover_tick=None,
    )
    root = etree.fromstring(
        serialize_openscenario([ego, cone], 120, "r.xodr", "", SceneProperties())
    )
    etree.XMLSchema(file=str(SCHEMAS / "OpenSCENARIO_1_2.xsd")).assertValid(root)
    action_kinds = "AddEntity", "DeleteEntity", "Teleport", "FollowTrajectory", "ActivateController"
    action_tags = [f"{kind}Action" for kind in action_kinds]
    events = [
        (
            float(event.find(".//SimulationTimeCondition").get("value")),
            [action.tag.removesuffix("Action") for action in event.iter(*action_tags)],
        )
        for event in root.iter("Event")
    ]
    assert events == [
        (0, ["FollowTrajectory"]),
        (1, ["ActivateController"]),
        (0.5, ["AddEntity", "FollowTrajectory"]),
        (1, ["Teleport", "FollowTrajectory"]),
        (1.5, ["DeleteEntity"]),
    ]
    assert [vertex.get("time") for vertex in root.iter("Vertex")][:2] == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("sf3d:version", "2", "upgrade"),
        ("sf3d:water", "invalid", "requires JSON"),
        ("sf3d:water", "NaN", "water"),
        ("sf3d:watr", "1", "did you mean 'water'"),
    ],
)
def test_invalid_property_is_rejected(name, value, message):
    element = build_element("Property", name=name, value=value)
    header = build_element("FileHeader", build_element("Properties", element))
    with pytest.raises(sf3d.InputError, match=message):
        SceneProperties.from_element(header)
