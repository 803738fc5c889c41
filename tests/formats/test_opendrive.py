"""Tests of the OpenDRIVE reader on generated files, against closed forms and quadrature."""

import time

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import fresnel

from sf3d_jax.errors import InputError
from sf3d_jax.formats.opendrive import read_opendrive, reader
from sf3d_jax.formats.xml import read_xml


def build_element(tag, *children, **attributes):
    pairs = "".join(f' {key}="{value}"' for key, value in attributes.items() if value is not None)
    return f"<{tag}{pairs}>{''.join(children)}</{tag}>\n"


def build_cubic(tag, a, b=0, c=0, d=0, **start_attributes):
    return build_element(tag, a=a, b=b, c=c, d=d, **(start_attributes or {"s": 0}))


def build_lane(
    id, *children, width=3, type="driving", predecessor=None, successor=None, **attributes
):
    links = [
        build_element(tag, id=linked_id)
        for tag, linked_id in (("predecessor", predecessor), ("successor", successor))
        if linked_id is not None
    ]
    extent = "" if width is None else build_cubic("width", *np.atleast_1d(width), sOffset=0)
    body = build_element(
        "lane", build_element("link", *links), extent, *children, id=id, type=type, **attributes
    )
    return "left" if id > 0 else "right", body


def build_section(*lanes, s=0, **attributes):
    sides = {side: [body for lane_side, body in lanes if lane_side == side] for side, _ in lanes}
    groups = [build_element(side, *bodies) for side, bodies in sides.items()]
    center = build_element("center", build_element("lane", id=0))
    return build_element("laneSection", center, *groups, s=s, **attributes)


def build_geometry(curve="<line/>", length=100, s=0, x=0, y=0, hdg=0):
    return build_element("geometry", curve, s=s, x=x, y=y, hdg=hdg, length=length)


def build_road(*children, id=1, length=100, plan_view=None, lanes=None, rule=None):
    plan_view = build_element(
        "planView", build_geometry(length=length) if plan_view is None else plan_view
    )
    lanes = build_element(
        "lanes", build_section(build_lane(1), build_lane(-1)) if lanes is None else lanes
    )
    return build_element("road", *children, plan_view, lanes, id=id, length=length, rule=rule)


def build_link(tag, id, contact=None, element_type="road"):
    return build_element(tag, elementType=element_type, elementId=id, contactPoint=contact)


def build_superelevation(*coefficients):
    return build_element("lateralProfile", build_cubic("superelevation", *coefficients))


@pytest.fixture
def write_map(tmp_path):
    def write_and_parse(*children, header=""):
        path = tmp_path / "map.xodr"
        header_element = build_element("header", header, revMajor=1, revMinor=7)
        path.write_text(build_element("OpenDRIVE", header_element, *children))
        return read_xml(path)

    return write_and_parse


@pytest.fixture
def read_map(write_map):
    return lambda *children, **options: read_opendrive(write_map(*children, **options), "map")


def get_lane(source, name):
    (lane,) = (lane for lane in source.lanes if lane.name == name)
    return lane


def get_successor_pairs(source):
    return {(lane.name, source.lanes[i].name) for lane in source.lanes for i in lane.successors}


def assert_close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def compute_polyline_distances(polyline, points):
    chords, offsets = np.diff(polyline, axis=0), points[:, None] - polyline[:-1]
    fraction = ((offsets * chords).sum(-1) / (chords**2).sum(-1)).clip(0, 1)
    return np.linalg.norm(offsets - fraction[..., None] * chords, axis=-1).min(1)


def integrate_spiral(start_curvature, end_curvature, length, s):
    def compute_tangent(u):
        curvature_change = end_curvature - start_curvature
        return np.exp(1j * (start_curvature * u + curvature_change * u**2 / (2 * length)))

    return quad(compute_tangent, 0, s, complex_func=True, limit=200)[0]


@pytest.fixture
def evaluate_curve(write_map):
    """Return a function that evaluates a curve at (5, -7) with heading 0.6, in its local frame."""

    def evaluate_local_pose(curve, length, s):
        plan_view = build_geometry(curve, length, x=5, y=-7, hdg=0.6)
        road = reader.read_roads(write_map(build_road(length=length, plan_view=plan_view)))["1"]
        point, heading = road.compute_pose(np.array(s, float), np.zeros(len(s)))
        return (point[:, 0] + 1j * point[:, 1] - (5 - 7j)) * np.exp(-0.6j), heading - 0.6

    return evaluate_local_pose


@pytest.mark.parametrize(("rule", "forward_id"), [(None, -1), ("RHT", -1), ("LHT", 1)])
def test_lane_direction_follows_the_traffic_rule(read_map, rule, forward_id):
    source = read_map(build_road(rule=rule))
    assert (source.name, source.format, source.ignored) == ("map", "OpenDRIVE 1.7", ())
    cases = (forward_id, [0, 100], 1.5), (-forward_id, [100, 0], -1.5)
    for lane_id, end_xs, left_offset in cases:
        lane = get_lane(source, f"1/{lane_id}")
        assert_close(lane.centerline[[0, -1], 0], end_xs)
        assert_close(lane.left[:, 1], 1.5 * lane_id + left_offset)
        assert_close(lane.right[:, 1], 1.5 * lane_id - left_offset)
        assert (lane.friction == 1).all() and np.isnan(lane.speed_limit).all()


def test_lanes_can_be_reversed_or_bidirectional(read_map):
    lanes = (
        build_lane(-1, direction="reversed"),
        build_lane(-2, direction="both"),
        build_lane(1, type="bidirectional"),
    )
    source = read_map(build_road(lanes=build_section(*lanes)))
    start_xs = [(lane.name, lane.left[0, 0]) for lane in source.lanes]
    assert sorted(start_xs) == [("1/-1", 100), ("1/-2", 0), ("1/-2", 100), ("1/1", 0), ("1/1", 100)]


@pytest.mark.parametrize("curvature", [0.02, -0.05])
@pytest.mark.parametrize("tag", ["arc", "spiral"])
def test_constant_curvature_is_a_circle(evaluate_curve, tag, curvature):
    curve = build_element(tag, curvature=curvature, curvStart=curvature, curvEnd=curvature + 1e-16)
    s = np.linspace(0, 300, 7)
    points, headings = evaluate_curve(curve, 300, s)
    assert_close(points, (np.exp(1j * curvature * s) - 1) / (1j * curvature))
    assert_close(headings, curvature * s)


def test_spiral_with_zero_start_curvature_matches_the_fresnel_integrals(evaluate_curve):
    s = np.linspace(0, 200, 9)
    scale = np.sqrt(np.pi * 200 / 0.2)
    y, x = fresnel(s / scale)
    points, _ = evaluate_curve(build_element("spiral", curvStart=0, curvEnd=0.2), 200, s)
    assert_close(points, scale * (x + 1j * y))


def test_spiral_curvature_can_change_sign(evaluate_curve):
    spiral = build_element("spiral", curvStart=0.05, curvEnd=-0.03)
    points, _ = evaluate_curve(spiral, 120, [40, 120])
    assert_close(points, [integrate_spiral(0.05, -0.03, 120, s) for s in (40, 120)])


@pytest.mark.parametrize("c", [0.002, 0.2])
def test_poly3_is_parameterized_by_arc_length(evaluate_curve, c):
    u = np.array([0.0, 3.0, 17.0, 40.0])
    s = u * np.hypot(1, 2 * c * u) / 2 + np.arcsinh(2 * c * u) / (4 * c)
    points, headings = evaluate_curve(build_element("poly3", a=0, b=0, c=c, d=0), s[-1], s)
    assert_close(points, u + 1j * c * u**2, 1e-3)
    assert_close(headings, np.arctan(2 * c * u), 1e-4)


@pytest.mark.parametrize("p_range", [None, "normalized", "arcLength"])
def test_param_poly3_is_parameterized_by_arc_length_for_every_p_range(evaluate_curve, p_range):
    curve = np.polynomial.Polynomial([0, 20, 50 + 30j, -10 - 5j])

    def compute_arc_length(p):
        return quad(lambda q: abs(curve.deriv()(q)), 0, p)[0]

    length = compute_arc_length(1)
    coefficients = curve.coef / (length if p_range == "arcLength" else 1) ** np.arange(4)
    values = {f"{key}U": u for key, u in zip("abcd", coefficients.real, strict=True)}
    values |= {f"{key}V": v for key, v in zip("abcd", coefficients.imag, strict=True)}
    p = np.array([0, 0.3, 0.8, 1])
    element = build_element("paramPoly3", pRange=p_range, **values)
    points, headings = evaluate_curve(element, length, [*map(compute_arc_length, p)])
    assert_close(points, curve(p), 1e-3)
    assert_close(headings, np.angle(curve.deriv()(p)), 1e-4)


def test_lane_offset_widths_and_borders_accumulate_laterally(read_map):
    widening_lane = build_lane(
        -1, build_cubic("width", 3, 0.05, sOffset=20), build_cubic("border", -9, sOffset=0)
    )
    border_lane = build_lane(-2, build_cubic("border", -7, -0.01, sOffset=0), width=None)
    sections = build_section(build_lane(1)) + build_section(border_lane, widening_lane, s=40)
    source = read_map(build_road(lanes=build_cubic("laneOffset", 1, 0, 1e-4, s=40) + sections))
    assert_close(get_lane(source, "1/1").left[:, 1], 0)
    x, y, _ = get_lane(source, "1/-1").right.T
    assert_close(y, 1 + 1e-4 * (x - 40) ** 2 - 3 - 0.05 * np.maximum(x - 60, 0))
    assert_close(get_lane(source, "1/-2").left[:, 1], y)
    assert_close(get_lane(source, "1/-2").right[:, 1], -7 - 0.01 * (x - 40))


def test_negative_width_is_clamped_to_zero(read_map):
    source = read_map(build_road(lanes=build_section(build_lane(-1, width=(3, -0.07)))))
    x, y, _ = get_lane(source, "1/-1").right.T
    assert_close(y, np.minimum(0.07 * x - 3, 0))


def test_single_side_section_inherits_the_lanes_of_the_opposite_side(read_map):
    first_section = build_section(build_lane(1, width=(3, 0.01)), build_lane(-1, successor=-2))
    second_section = build_section(build_lane(-1), build_lane(-2), s=30, singleSide="true")
    source = read_map(build_road(lanes=first_section + second_section))
    assert get_successor_pairs(source) == {("1/1", "1/1"), ("1/-1", "1/-2")}
    x, y, _ = np.concatenate([lane.right for lane in source.lanes if lane.name == "1/1"]).T
    assert_close(y, 3 + 0.01 * x)
    assert_close([x.min(), x.max()], [0, 100])


def test_t_lies_in_the_banked_plane(read_map):
    elevation = build_element("elevationProfile", build_cubic("elevation", 2, 0.1, -1e-3, 2e-6))
    source = read_map(build_road(elevation, build_superelevation(-np.pi / 3)))
    x, y, z = get_lane(source, "1/-1").right.T
    assert_close(y, -1.5)
    assert_close(z, 2 + 0.1 * x - 1e-3 * x**2 + 2e-6 * x**3 + 1.5 * np.sqrt(3))


def test_level_lanes_are_horizontal_and_height_applies_only_to_its_lane(read_map):
    curb = build_element("height", sOffset=0, inner=0.12, outer=0.15)
    lanes = build_section(
        build_lane(1), build_lane(2, curb, level="true"), build_lane(3, level="true")
    )
    source = read_map(build_road(build_superelevation(0.3), lanes=lanes))
    outer_border = 3 * np.array([np.cos(0.3), np.sin(0.3)])
    assert_close(get_lane(source, "1/2").left[0, 1:] - outer_border, [0, 0.12])
    assert_close(get_lane(source, "1/2").right[0, 1:] - outer_border, [3, 0.15])
    assert_close(get_lane(source, "1/3").right[0, 1:] - outer_border, [6, 0])


def test_crossfall_applies_only_to_the_specified_side(read_map):
    crossfall = build_cubic("crossfall", 0.05, s=0, side="right")
    source = read_map(build_road(build_element("lateralProfile", crossfall)))
    assert_close(get_lane(source, "1/-1").right[:, 2], -3 * np.tan(0.05))
    assert_close(get_lane(source, "1/1").right[:, 2], 0)
    assert source.ignored == ()


def test_shapes_are_interpolated_along_s_and_camber_inside_a_lane_is_reported(read_map):
    shapes = build_cubic("shape", 0, s=0, t=-3) + build_cubic("shape", 0, 0.1, s=50, t=-3)
    shapes += build_cubic("shape", 0.3, 0, -0.02, s=50, t=0)
    source = read_map(build_road(build_element("lateralProfile", shapes)))
    lane = get_lane(source, "1/1")
    blend_weight = np.minimum(lane.left[:, 0] / 50, 1)
    assert_close(lane.left[:, 2], 0.3 * blend_weight)
    assert_close(lane.right[:, 2], 0.12 * blend_weight)
    assert source.ignored == ("1 camber inside a lane",)


def test_height_discontinuity_is_interpolated_over_one_centimeter(read_map):
    curb = build_element("height", sOffset=33.3, inner=0.2, outer=0.2)
    source = read_map(build_road(lanes=build_section(build_lane(-1, curb))))
    x, _, z = get_lane(source, "1/-1").centerline.T
    assert_close(np.interp([33.289, 33.3], x, z), [0, 0.2])
    assert np.diff(x).min() > 0.009


@pytest.mark.parametrize("seed", range(8))
def test_sampled_borders_meet_the_chord_error_and_spacing_tolerances(read_map, seed):
    rng = np.random.default_rng(seed)
    start_curvature, end_curvature = rng.uniform(-0.12, 0.12, 2) * rng.choice([0.02, 1])
    height, roll, width = (rng.uniform(-1, 1, 4) / 30.0 ** np.arange(4) for _ in range(3))
    height, roll, width = 6 * height, roll / 3, width / 2 + [3, 0, 0, 0]
    elevation = build_element("elevationProfile", build_cubic("elevation", *height))
    spiral = build_element("spiral", curvStart=start_curvature, curvEnd=end_curvature)
    profiles = elevation, build_superelevation(*roll)
    lanes = build_section(build_lane(-1, width=width))
    road = build_road(*profiles, length=30, plan_view=build_geometry(spiral, 30), lanes=lanes)
    (lane,) = read_map(road).lanes
    s = np.linspace(0, 30, 200)
    reference_points = np.array(
        [integrate_spiral(start_curvature, end_curvature, 30, station) for station in s]
    )
    normal_vectors = 1j * np.exp(
        1j * (start_curvature * s + (end_curvature - start_curvature) * s**2 / 60)
    )
    height, roll, width = (np.polyval(cubic[::-1], s) for cubic in (height, roll, width))
    for border, t in ((lane.left, 0), (lane.right, -width)):
        xy = reference_points + normal_vectors * t * np.cos(roll)
        expected = np.stack([xy.real, xy.imag, height + t * np.sin(roll)], -1)
        assert compute_polyline_distances(border, expected).max() < 0.005
        assert np.linalg.norm(np.diff(border, axis=0), axis=1).max() <= 2


def sample_along_lane(lane, values, distances):
    lane_distances = np.abs(lane.centerline[:, 0] - lane.centerline[0, 0])
    return values[np.searchsorted(lane_distances, distances, side="right") - 1]


def test_friction_changes_at_its_station_for_both_directions_and_unsorted_records(read_map):
    materials = build_element("material", sOffset=61.7, friction=0.9)
    materials += build_element("material", sOffset=20.3, friction=0.2)
    lanes = build_section(build_lane(1, materials), build_lane(-1, materials))
    source = read_map(build_road(lanes=lanes))
    for name, stations, expected in (
        ("1/-1", [0, 20.29, 20.31, 61.69, 61.71, 100], [1, 1, 0.2, 0.2, 0.9, 0.9]),
        ("1/1", [0, 38.29, 38.31, 79.69, 79.71, 100], [0.9, 0.9, 0.2, 0.2, 1, 1]),
    ):
        lane = get_lane(source, name)
        assert_close(sample_along_lane(lane, lane.friction, stations), expected)


def test_lane_speed_limit_overrides_the_road_speed_limit(read_map):
    speed_limits = {
        0: build_element("speed", max=50, unit="mph"),
        30: build_element("speed", max="no limit"),
        50: "",
        70: build_element("speed", max=12),
    }
    road_types = [
        build_element("type", speed, s=s, type="town") for s, speed in speed_limits.items()
    ]
    lanes = build_section(
        build_lane(-1), build_lane(-2, build_element("speed", sOffset=11, max=36, unit="km/h"))
    )
    inner_lane, outer_lane = read_map(build_road(*road_types, lanes=lanes)).lanes
    assert_close(
        sample_along_lane(inner_lane, inner_lane.speed_limit, [29, 31, 51, 71]),
        [22.352, np.nan, np.nan, 12],
    )
    assert_close(
        sample_along_lane(outer_lane, outer_lane.speed_limit, [10.9, 11.1, 99]), [22.352, 10, 10]
    )


def test_lane_type_determines_the_lane_use(read_map):
    use_by_type = dict.fromkeys(["onRamp", "offRamp", "entry", "exit", "slipLane"], "driving")
    use_by_type |= dict.fromkeys(["shoulder", "stop", "parking"], "paved")
    use_by_type |= dict.fromkeys(["sidewalk", "median", "none", "canal"], "other")
    lanes = (build_lane(-index, type=lane_type) for index, lane_type in enumerate(use_by_type, 1))
    source = read_map(build_road(lanes=build_section(*lanes)))
    assert [lane.use for lane in source.lanes] == [*use_by_type.values()]
    assert source.ignored == ("1 unknown lane type",)


@pytest.mark.parametrize("rule", ["RHT", "LHT"])
@pytest.mark.parametrize("seed", range(8))
def test_successors_are_contiguous_for_any_road_orientation(read_map, seed, rule):
    """Chain spirals of random s direction, with each link declared by either road or by both."""
    rng = np.random.default_rng(seed)
    road_count = 5
    directions = rng.choice([1, -1], road_count)
    # The road that declares each link: 0 the lower index, 1 the higher index, 2 both.
    link_declarers = rng.integers(3, size=road_count)
    point, heading = 4e5 + 5e6j, rng.uniform(-3, 3)
    roads = []
    for index, direction in enumerate(directions):
        start_curvature, end_curvature = rng.uniform(-0.03, 0.03, 2)
        length = rng.uniform(5, 40)
        start_point, start_heading = point, heading
        displacement = integrate_spiral(start_curvature, end_curvature, length, length)
        point += np.exp(1j * heading) * displacement
        heading += (start_curvature + end_curvature) / 2 * length
        if direction < 0:
            start_point, start_heading = point, heading + np.pi
            start_curvature, end_curvature = -end_curvature, -start_curvature
        curve = build_element("spiral", curvStart=start_curvature, curvEnd=end_curvature)
        plan_view = build_geometry(
            curve, length, x=start_point.real, y=start_point.imag, hdg=start_heading
        )
        links = []
        signs = {}
        for tag, neighbor in (("predecessor", index - direction), ("successor", index + direction)):
            is_lower = index < neighbor
            if 0 <= neighbor < road_count and link_declarers[min(index, neighbor)] != is_lower:
                contact = "start" if is_lower == (directions[neighbor] > 0) else "end"
                links.append(build_link(tag, neighbor, contact if rng.random() < 0.7 else None))
                signs[tag] = direction * directions[neighbor]
        sections = ""
        for s, inner_tag in ((0, "successor"), (length / 3, "predecessor")):
            section_signs = signs | {inner_tag: 1}
            lanes = [
                build_lane(lane_id, **{tag: lane_id * sign for tag, sign in section_signs.items()})
                for lane_id in (2, 1, -1, -2)
            ]
            sections += build_section(*lanes, s=s)
        link = build_element("link", *links)
        roads.append(
            build_road(
                link, id=index, length=length, plan_view=plan_view, lanes=sections, rule=rule
            )
        )
    source = read_map(*roads)
    assert source.ignored == ()
    successor_counts = sorted(len(lane.successors) for lane in source.lanes)
    assert successor_counts == [0] * 4 + [1] * (8 * road_count - 4)
    for lane in source.lanes:
        for successor_index in lane.successors:
            assert_close(source.lanes[successor_index].left[0], lane.left[-1])
            assert_close(source.lanes[successor_index].right[0], lane.right[-1])


def build_connection(incoming_id, contact, *pairs, **target):
    lane_links = [
        build_element("laneLink", **{"from": from_id, "to": to_id}) for from_id, to_id in pairs
    ]
    return build_element(
        "connection", *lane_links, incomingRoad=incoming_id, contactPoint=contact, **target
    )


def test_junction_connections_give_a_lane_multiple_successors(read_map):
    incoming_link = build_element("link", build_link("successor", 9, element_type="junction"))
    outgoing_link = build_element("link", build_link("predecessor", 9, element_type="junction"))
    exit_link = build_element("link", build_link("successor", 4, "start"))
    # The s axis of the turn points from the junction's exit to its entry.
    arc_geometry = build_geometry(
        build_element("arc", curvature=0.1), 5 * np.pi, x=110, y=-10, hdg=np.pi / 2
    )
    line_geometry = build_geometry(length=20, x=100)
    through_lanes = build_section(build_lane(-1, successor=-1))
    source = read_map(
        build_road(incoming_link),
        build_road(exit_link, id=2, length=20, plan_view=line_geometry, lanes=through_lanes),
        build_road(
            id=3, length=5 * np.pi, plan_view=arc_geometry, lanes=build_section(build_lane(1))
        ),
        build_road(outgoing_link, id=4, plan_view=build_geometry(x=120)),
        build_element(
            "junction",
            build_connection(1, "start", (-1, -1), connectingRoad=2),
            build_connection(1, "end", (-1, 1), connectingRoad=3),
            id=9,
        ),
    )
    assert get_successor_pairs(source) == {("1/-1", "2/-1"), ("1/-1", "3/1"), ("2/-1", "4/-1")}
    assert source.ignored == ()


def test_direct_junction_links_both_directions_at_the_nearest_road_ends(read_map):
    links = (build_link(tag, 9, element_type="junction") for tag in ("predecessor", "successor"))
    incoming_road = build_road(build_element("link", *links))
    connection = build_connection(1, "start", (-1, -1), (1, 1), linkedRoad=2)
    junction = build_element("junction", connection, id=9, type="direct")
    source = read_map(incoming_road, build_road(id=2, plan_view=build_geometry(x=100)), junction)
    assert get_successor_pairs(source) == {("1/-1", "2/-1"), ("2/1", "1/1")}


def test_lane_of_a_circular_road_has_itself_as_successor(read_map):
    self_link = build_element("link", build_link("successor", 1, "start"))
    plan_view = build_geometry(build_element("arc", curvature=2 * np.pi / 100))
    lanes = build_section(build_lane(-1, successor=-1))
    (lane,) = read_map(build_road(self_link, plan_view=plan_view, lanes=lanes)).lanes
    assert lane.successors == (0,)


def test_links_are_transitive_across_a_zero_length_section(read_map):
    sections = [build_section(build_lane(-1, successor=-1), s=s) for s in (0, 50, 50)]
    source = read_map(build_road(lanes="".join(sections)))
    assert [lane.successors for lane in source.lanes] == [(1,), ()]
    assert source.ignored == ("1 lane without length or width",)


@pytest.mark.parametrize(
    ("target", "successor", "x", "expected"),
    [
        (build_link("successor", 7, "start"), -1, 100, "1 link to a missing road"),
        (build_link("successor", 7, None, "junction"), -1, 100, "1 link to a missing junction"),
        (build_link("successor", 2, "start"), -5, 100, "1 link to a missing lane"),
        (build_link("successor", 2, "start"), 1, 100, "1 link between opposing lanes"),
        (build_link("successor", 2, "start"), -1, 130, "1 link between non-contiguous lanes"),
    ],
)
def test_invalid_link_is_reported_as_ignored(read_map, target, successor, x, expected):
    first_road = build_road(
        build_element("link", target), lanes=build_section(build_lane(-1, successor=successor))
    )
    source = read_map(first_road, build_road(id=2, plan_view=build_geometry(x=x)))
    assert (get_successor_pairs(source), source.ignored) == (set(), (expected,))


def test_unsupported_elements_are_counted_and_the_header_offset_is_not_applied(read_map):
    unsupported_elements = (
        build_element("objects", build_element("object", build_element("outline")) * 2),
        build_element("signals", build_element("signal")),
    )
    lanes = build_section(build_lane(-1, build_element("roadMark")), build_lane(-2, width=0))
    header = build_element("offset", x=500, y=600, z=7, hdg=1)
    source = read_map(
        build_road(*unsupported_elements, lanes=lanes), build_element("station"), header=header
    )
    assert_close(source.lanes[0].left[[0, -1]], [[0, 0, 0], [100, 0, 0]])
    assert set(source.ignored) == {
        "2 objects",
        "1 signal",
        "1 road mark",
        "1 header offset",
        "1 <station> element",
        "1 lane without length or width",
    }


def test_road_length_is_clipped_to_its_geometry(read_map):
    source = read_map(build_road(length=2000, plan_view=build_geometry(length=500)))
    assert_close(get_lane(source, "1/-1").left[-1], [500, 0, 0])
    assert source.ignored == ("1 road end past the last geometry",)


THIRTY_LANE_SECTION = build_section(*(build_lane(-index) for index in range(1, 31)))
INVALID_MAPS = {
    "has no road with a lane": "",
    "requires a number as `hdg`, got 'nan'": build_road(plan_view=build_geometry(hdg="nan")),
    "requires `id`": build_road(id=None),
    "requires `length` to be non-negative": build_road(length=-1),
    "requires one of RHT, LHT": build_road(rule="middle"),
    "requires a <planView>": build_road(plan_view=""),
    "requires a <line>": build_road(plan_view=build_geometry("<unknown/>")),
    "no <geometry> from s = 40 to 60": build_road(
        plan_view=build_geometry(length=40) + build_geometry(s=60)
    ),
    "requires <lanes>": build_road(lanes=""),
    "duplicate id '1'": build_road() + build_road(),
    "duplicate id -1": build_road(lanes=build_section(build_lane(-1), build_lane(-1))),
    "requires an integer": build_road(lanes=build_section(build_lane(-1.5))),
    "cannot have the id -1 on the left": build_road(
        lanes=build_section(("left", build_lane(-1)[1]))
    ),
    "`friction` to be non-negative": build_road(
        lanes=build_section(build_lane(1, build_element("material", friction=-1)))
    ),
    "requires one of m/s, km/h, mph": build_road(
        build_element("type", build_element("speed", max=9, unit="knots"), s=0)
    ),
    "over the limit of 200 km": build_road(length=1e12),
    "exceeds the map limit of 5,000 km of lanes": build_road(
        length=190_000, lanes=THIRTY_LANE_SECTION
    ),
    "over the limit of 50$": build_road(
        lanes=build_section(*(build_lane(index) for index in range(1, 52)))
    ),
    "over the limit of 50,000": "<road/>" * 50_001,
    "over the limit of 5,000$": build_road(lanes=build_section() * 5_001),
    "over the limit of 100,000$": build_road(lanes=build_section(("left", "<lane/>" * 100_001))),
    "over the limit of 100$": build_road(
        plan_view=build_geometry(build_element("spiral", curvStart=0, curvEnd=1e9))
    ),
    "from the origin": build_road(
        build_element("elevationProfile", build_cubic("elevation", 0, 0, 0, 1e308))
    ),
}


@pytest.mark.parametrize("message", INVALID_MAPS)
def test_invalid_map_is_rejected_within_a_second_with_its_line_number(write_map, message):
    root = write_map(INVALID_MAPS[message])
    start_time = time.process_time()
    with pytest.raises(InputError, match=rf"map\.xodr, line \d+: .*{message}"):
        read_opendrive(root, "map")
    assert time.process_time() - start_time < 1


def test_lanes_inherited_by_single_side_sections_count_toward_the_lane_limit(read_map, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LANES", 80)
    single_side_sections = [build_section(build_lane(1), s=s, singleSide="true") for s in (10, 20)]
    with pytest.raises(InputError, match="exceeds the map limit of 80 lanes"):
        read_map(build_road(lanes=THIRTY_LANE_SECTION + "".join(single_side_sections)))


def test_road_that_exceeds_the_cross_section_limit_is_rejected(read_map):
    tight_arc = build_geometry(build_element("arc", curvature=77), 50_000)
    with pytest.raises(InputError, match="5,000,000 cross-sections"):
        read_map(build_road(length=50_000, plan_view=tight_arc))
