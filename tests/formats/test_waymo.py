"""Tests for the Waymo readers. Records are encoded without a protobuf or checksum library."""

import json
import struct
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

from sf3d_jax.errors import InputError
from sf3d_jax.formats.loader import read_sources


def encode_varint(value):
    value %= 2**64
    if value < 128:
        return bytes([value])
    return bytes([value % 128 + 128]) + encode_varint(value // 128)


def encode_message(fields, shuffle=None):
    """Encode (field number, value) pairs, where a list value is a nested message.

    `shuffle` permutes the fields, but preserves the order within each repeated field.
    """
    queues = {}
    for field_number, value in fields:
        if isinstance(value, list):
            value = encode_message(value, shuffle)
        if isinstance(value, bytes):
            wire_type, body = 2, encode_varint(len(value)) + value
        elif isinstance(value, np.float32):
            wire_type, body = 5, struct.pack("<f", value)
        elif isinstance(value, float):
            wire_type, body = 1, struct.pack("<d", value)
        else:
            wire_type, body = 0, encode_varint(int(value))
        queues.setdefault(field_number, []).append(
            encode_varint(field_number * 8 + wire_type) + body
        )
    field_order = [field_number for field_number, _ in fields]
    if shuffle:
        shuffle(field_order)
    return b"".join(queues[field_number].pop(0) for field_number in field_order)


@cache
def compute_byte_crc(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


def compute_checksum(content):
    crc = 2**32 - 1
    for byte in content:
        crc = crc >> 8 ^ compute_byte_crc(crc % 256 ^ byte)
    crc ^= 2**32 - 1
    return struct.pack("<I", (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32)


def frame_record(record):
    length = struct.pack("<Q", len(record))
    return length + compute_checksum(length) + record + compute_checksum(record)


@dataclass
class Actor:
    id: int
    type_code: int
    y: float
    valid: tuple = (1, 1, 1, 1)
    heading: float = 0.0
    size: tuple = (4.5, 2.0, 1.5)

    def build_states(self, fill_value=-1):
        """Return (x, y, z, *size, heading, *velocity, valid) per step, moving east at 10 m/s."""
        return [
            (ORIGIN_X + step, self.y, ORIGIN_Z + 0.75, *self.size, self.heading, 10, 0, 1)
            if is_valid
            else (fill_value,) * 9 + (0,)
            for step, is_valid in enumerate(self.valid)
        ]


ORIGIN_X, ORIGIN_Z = 8500.0, -180.0
U_TURN = [(10, 0, 0), (12, 0, 0), (15, 3, 0), (12, 6, 0), (4, 6, 0)]
FEATURES = {  # ID: (tf.Example type code, points relative to (ORIGIN_X, 0, ORIGIN_Z))
    11: (2, [(0, 0, 0), (5, 0, 0), (5, 0, 0), (10, 0, 0)]),
    12: (2, U_TURN),
    13: (1, [(10, 0, 6), (20, 0, 6)]),  # starts 6 m above the end of lane 11
    14: (3, [(10, 0, 0), (10, -9, 0)]),  # perpendicular to lane 11
    20: (15, [(20, -3, 0), (0, -3, 0)]),
    30: (6, [(0, 2, 0), (9, 2, 0)]),
    31: (18, [(0, 0, 0), (1, 0, 0), (1, 1, 0)]),
}
ACTORS = (
    Actor(5, 2, 4, (0, 1, 0, 1), heading=3.0),
    Actor(6, 1, 9, (0, 0, 0, 0)),
    Actor(7, 1, 0),
    Actor(8, 3, -2),
)


def add_origin(points):
    return [(ORIGIN_X + x, float(y), ORIGIN_Z + z) for x, y, z in points]


def build_scenario(actors=ACTORS, ego=2, features=FEATURES, exits=None, name=b"abc"):
    fields = [(1, 50 + step / 10) for step in range(4)] + [(5, name), (6, ego)]
    for actor in actors:
        states = [
            [*enumerate(map(float, row[:3]), 2), *enumerate(np.float32(row[3:9]), 5), (11, row[9])]
            for row in actor.build_states()
        ]
        fields.append((2, [(1, actor.id), (2, actor.type_code), *((3, state) for state in states)]))
    for feature_id, (type_code, points) in features.items():
        polyline = [list(enumerate(point, 1)) for point in add_origin(points)]
        if type_code < 4:
            exit_ids = b"".join(map(encode_varint, (exits or {11: [12]}).get(feature_id, [])))
            body = (
                3,
                [(1, 25.0), (2, type_code), (10, exit_ids), *((8, point) for point in polyline)],
            )
        elif type_code < 17:
            body = 5 if type_code > 13 else 4, [(1, 1), *((2, point) for point in polyline)]
        else:
            body = 8, [(1, point) for point in polyline]
        fields.append((8, [(1, feature_id), body]))
    return fields


def build_example(actors=ACTORS, ego=2, omitted_suffixes=()):
    samples = [
        (feature_id, type_code, point)
        for feature_id, (type_code, polyline) in FEATURES.items()
        for point in add_origin(polyline)
    ]
    feature_ids, type_codes, points = zip(*samples, (-1, -1, (-1, -1, -1)), strict=True)
    states = np.array([*(actor.build_states() for actor in actors), [(-1,) * 9 + (0,)] * 4], float)
    valid_mask = states[..., 9].astype(int)
    values = {
        "roadgraph_samples/id": np.array(feature_ids),
        "roadgraph_samples/type": np.array(type_codes),
        "roadgraph_samples/valid": (np.array(feature_ids) >= 0).astype(int),
        "roadgraph_samples/xyz": np.array(points, float),
        "state/id": np.array([*(actor.id for actor in actors), -1], float),
        "state/type": np.array([*(actor.type_code for actor in actors), -1], float),
        "state/is_sdc": np.append(np.arange(len(actors)) == ego, -1),
    }
    keys = ["x", "y", "z", "length", "width", "height", "bbox_yaw", "velocity_x", "velocity_y"]
    columns = dict(zip(keys, np.moveaxis(states, -1, 0), strict=False))
    columns |= {
        "valid": valid_mask,
        "timestamp_micros": np.where(valid_mask, np.arange(4) * 100_000, -1),
    }
    for period, steps in {"past": [0], "current": [1], "future": [2, 3]}.items():
        values |= {f"state/{period}/{key}": column[:, steps] for key, column in columns.items()}
    entries = [[(1, b"scenario/id"), (2, [(1, [(1, b"abc")])])]]
    for key, array in values.items():
        if array.dtype == float:
            feature = 2, [(1, array.astype("<f4").tobytes())]
        else:
            feature = 3, [(1, b"".join(map(encode_varint, array.ravel().tolist())))]
        if not key.endswith(omitted_suffixes):
            entries.append([(1, key.encode()), (2, [feature])])
    return [(1, [(1, entry) for entry in entries])]


def build_json(actors=ACTORS, ego=2, axes="xyz", heading_scale=1.0):
    def zip_fields(values, keys=axes):
        return dict(zip(keys, values, strict=False))

    objects = []
    for actor in actors:
        states = actor.build_states(fill_value=-1e4)
        objects.append(
            {
                "id": actor.id,
                "type": ["unset", "vehicle", "pedestrian", "cyclist"][actor.type_code],
                "position": [zip_fields(state) for state in states],
                "heading": [state[6] * heading_scale if state[9] else -1e4 for state in states],
                "velocity": [zip_fields(state[7:], "xy") for state in states],
                "valid": [bool(state[9]) for state in states],
                "goalPosition": zip_fields(states[-1]),
                **zip_fields(actor.size, ["length", "width", "height"][: len(axes)]),
            }
        )
    type_names = {15: "road_edge", 6: "road_line", 18: "crosswalk"}
    roads = [
        {"id": feature_id, "map_element_id": type_code, "type": type_names.get(type_code, "lane")}
        | {"geometry": [zip_fields(point) for point in add_origin(polyline)]}
        for feature_id, (type_code, polyline) in FEATURES.items()
    ]
    metadata = {"sdc_track_index": ego}
    return {"scenario_id": "abc", "objects": objects, "roads": roads, "metadata": metadata}


def encode_record(fields):
    return frame_record(encode_message(fields))


WRITERS = {
    "Waymo Scenario": lambda **overrides: encode_record(build_scenario(**overrides)),
    "Waymo tf.Example": lambda **overrides: encode_record(build_example(**overrides)),
    "GPUDrive JSON": lambda **overrides: json.dumps(build_json(**overrides)).encode(),
}


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("waymo") / "training.tfrecord-00000-of-01000"

    def write_and_read(content):
        path.write_bytes(json.dumps(content).encode() if isinstance(content, dict) else content)
        return read_sources(path)

    return write_and_read


def flatten_source(source):
    records = [vars(record) for record in (*source.lanes, *source.tracks)]
    return [source.name, source.format, source.ignored, source.edges, records]


@pytest.mark.parametrize("format_name", WRITERS)
def test_every_encoding_produces_the_same_map(read_content, format_name):
    (source,) = read_content(WRITERS[format_name]())
    straight_lane, u_turn, _, bike_lane = source.lanes
    assert (source.name, source.format) == ("abc", format_name)
    assert [lane.successors for lane in source.lanes] == [(1,), (), (), ()]
    assert_allclose(straight_lane.left, add_origin([(0, 1.8, 0), (5, 1.8, 0), (10, 1.8, 0)]))
    assert_allclose(u_turn.centerline, add_origin(U_TURN), atol=1e-9)
    assert_allclose(u_turn.left[-1], add_origin([(4, 4.2, 0)])[0])
    assert (straight_lane.use, bike_lane.use) == ("driving", "paved")
    assert_allclose(
        straight_lane.speed_limit, 11.176 if format_name == "Waymo Scenario" else np.nan
    )
    assert_allclose(source.edges, [add_origin(FEATURES[20][1])])
    assert source.ignored == ("1 crosswalk", "1 road line", "1 track with no valid step")


@pytest.mark.parametrize("format_name", WRITERS)
def test_ego_is_first_and_positions_are_at_ground_level(read_content, format_name):
    (source,) = read_content(WRITERS[format_name]())
    ego, pedestrian, _ = source.tracks
    actual = [(track.name, track.kind, track.ego) for track in source.tracks]
    assert actual == [("7", "vehicle", True), ("5", "pedestrian", False), ("8", "cyclist", False)]
    assert (ego.length, ego.width, ego.height) == (4.5, 2, 1.5)
    assert_allclose(ego.position, add_origin([(step, 0, 0) for step in range(4)]))
    assert_allclose([pedestrian.time, pedestrian.heading], [[0.1, 0.3], [3, 3]])
    assert_allclose(pedestrian.speed, 10 * np.cos(3))
    assert_equal(ego.goal, [ORIGIN_X + 3, 0] if format_name == "GPUDrive JSON" else None)


@pytest.mark.parametrize("format_name", WRITERS)
def test_invalid_ego_raises_instead_of_being_skipped(read_content, format_name):
    with pytest.raises(InputError, match="the self-driving car, track 6, has no valid step"):
        next(read_content(WRITERS[format_name](ego=1)))
    for index in (-1, 4):
        with pytest.raises(InputError, match="self-driving car"):
            next(read_content(WRITERS[format_name](ego=index)))
    actors = [Actor(1, 1, 0), Actor(2, 1, 5, size=(0, 0, 0))]
    source = next(read_content(WRITERS[format_name](actors=actors, ego=0)))
    assert "1 track of zero size" in source.ignored
    with pytest.raises(InputError, match="track 2 requires dimensions greater than 0"):
        next(read_content(WRITERS[format_name](actors=actors, ego=1)))


@pytest.mark.parametrize("format_name", WRITERS)
def test_nan_position_is_rejected(read_content, format_name):
    with pytest.raises(InputError, match="track 1 has a position that is not finite"):
        next(read_content(WRITERS[format_name](actors=[Actor(1, 1, np.nan)], ego=0)))


def test_nocturne_json_has_headings_in_degrees_and_no_heights_or_ego(read_content):
    actors = [Actor(1, 1, 0, heading=0.02)]  # 1.15 in degrees, also a plausible value in radians
    content = build_json(actors, axes="xy", heading_scale=180 / np.pi)
    del content["metadata"], content["objects"][0]["id"]
    (source,) = read_content(content)
    (track,) = source.tracks
    assert (source.format, track.name, track.ego) == ("Nocturne JSON", "0", False)
    assert_allclose(track.heading, 0.02)
    assert_equal(
        [track.height, track.position[0, 2], source.lanes[0].left[0, 2]], [np.nan, np.nan, 0]
    )


def test_is_av_flag_selects_the_ego_and_unknown_keys_are_counted(read_content):
    content = build_json(ego=None, axes="xy")
    content["objects"][3] |= {"is_av": 1, "color": "red"}
    (source,) = read_content(content)
    assert (source.tracks[0].name, source.tracks[0].ego) == ("8", True)
    assert "1 other key" in source.ignored


def test_point_without_z_in_a_3d_map_is_rejected(read_content):
    content = build_json()
    del content["roads"][1]["geometry"][2]["z"]
    with pytest.raises(InputError, match="lane 12 has a point that is not finite"):
        next(read_content(content))


def test_large_headings_in_3d_json_are_parsed_as_degrees(read_content):
    assert_allclose(next(read_content(build_json(heading_scale=180 / np.pi))).tracks[1].heading, 3)


def test_explicit_links_are_followed_through_zero_length_lanes(read_content):
    features = FEATURES | {15: (2, [(10, 0, 0)])}
    scenario = build_scenario(features=features, exits={11: [15, 99], 15: [14]})
    (source,) = read_content(encode_record(scenario))
    assert [lane.successors for lane in source.lanes] == [(3,), (), (), ()]
    assert {"1 lane of zero length", "1 link to a missing lane"} <= set(source.ignored)


def test_successor_inference_finds_forks_and_never_links_short_lanes_backward(read_content):
    x_ranges = [[0, 10], [10, 10.5], [10.5, 11], [11, 20], [11, 15]]
    features = {index: (2, [(x, 0, 0) for x in x_range]) for index, x_range in enumerate(x_ranges)}
    (source,) = read_content(encode_record(build_scenario(features=features)))
    assert [lane.successors for lane in source.lanes] == [(1,), (2,), (3, 4), (), ()]


def test_signals_and_sensor_data_are_counted(read_content):
    signals = [(7, [(1, [(1, 11), (2, 4)]), (1, [(1, 12)])])] * 4
    (source,) = read_content(encode_record([*build_scenario(), *signals, (12, b"points")]))
    assert {"2 traffic signals", "1 lidar frame"} <= set(source.ignored)


def test_example_heights_and_timestamps_are_optional_but_headings_are_required(read_content):
    example = build_example(omitted_suffixes=("height", "timestamp_micros"))
    (source,) = read_content(encode_record(example))
    assert_allclose(source.tracks[0].time, [0, 0.1, 0.2, 0.3])
    assert np.isnan(source.tracks[0].position[:, 2]).all()
    with pytest.raises(InputError, match="record 1: is missing the feature state/past/bbox_yaw"):
        next(read_content(encode_record(build_example(omitted_suffixes="bbox_yaw"))))


@pytest.mark.parametrize("fields", [build_scenario(), build_example()], ids=["Scenario", "Example"])
@given(seed=st.integers(0, 2**32))
def test_result_is_independent_of_field_order(read_content, fields, seed):
    shuffle = np.random.default_rng(seed).shuffle
    shuffled_record = encode_message([*fields, (90, b"from a later release")], shuffle)
    original_source, permuted_source = read_content(
        encode_record(fields) + frame_record(shuffled_record)
    )
    assert_equal(flatten_source(permuted_source), flatten_source(original_source))


RECORDS = [encode_record(build_scenario(name=name)) for name in (b"a", b"b", b"c")]
END_OFFSETS = list(accumulate(map(len, RECORDS)))
BYTE_OFFSETS = (
    st.integers(0, END_OFFSETS[-1] - 1)
    | st.integers(END_OFFSETS[0] - 5, END_OFFSETS[0] + 13)
    | st.integers(0, 13)
)


def read_names_until_error(scenes):
    names = []
    with pytest.raises(InputError, match=r"truncated|corrupt|empty"):
        names.extend(source.name for source in scenes)
    return "".join(names)


@given(BYTE_OFFSETS.filter(lambda size: size not in END_OFFSETS))
def test_truncated_file_yields_its_complete_records_and_then_raises(read_content, size):
    names = read_names_until_error(read_content(b"".join(RECORDS)[:size]))
    assert names == "abc"[: sum(end_offset < size for end_offset in END_OFFSETS)]


@given(BYTE_OFFSETS, st.integers(0, 7))
def test_bit_flip_is_detected_in_the_affected_record(read_content, offset, bit):
    content = bytearray(b"".join(RECORDS))
    content[offset] ^= 1 << bit
    names = read_names_until_error(read_content(content))
    assert names == "abc"[: sum(end_offset <= offset for end_offset in END_OFFSETS)]


@given(
    st.sampled_from([encode_message(build_scenario()), encode_message(build_example())]),
    st.integers(0),
    st.binary(max_size=3),
)
def test_mutated_record_raises_only_input_error(read_content, record, offset, noise):
    offset = offset * 7919 % len(record)
    try:
        list(read_content(frame_record(record[:offset] + noise + record[offset + len(noise) :])))
    except InputError as error:
        assert "training.tfrecord" in str(error)


def test_oversized_record_is_rejected_before_allocation(read_content):
    length = struct.pack("<Q", 2**60)
    with pytest.raises(InputError, match=r"record 1: has .* over the 100 MB limit"):
        next(read_content(length + compute_checksum(length)))


def test_non_waymo_record_is_unsupported_if_first_and_malformed_otherwise(read_content):
    event = encode_record([(1, 1.7e9), (3, b"brain.Event:2")])
    with pytest.raises(InputError, match="TFRecord file without Waymo Open Motion data"):
        next(read_content(event))
    with pytest.raises(InputError, match="record 2: is neither"):
        list(read_content(RECORDS[0] + event))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"length": "long"}, "objects.0.length: Input should be a valid number"),
        ({"position": [{"x": 1}]}, "objects.0.position.0.y: Field required"),
        ({"heading": [0]}, "objects.0: position, velocity, heading and valid differ in length"),
    ],
)
def test_json_error_includes_the_field_path(read_content, overrides, message):
    content = build_json()
    content["objects"][0] |= overrides
    with pytest.raises(InputError, match=message):
        next(read_content(content))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_result_is_independent_of_text_encoding(read_content, encoding):
    text = json.dumps(build_json(), indent=1, sort_keys=True).replace("\n", "\r\n")
    actual = flatten_source(next(read_content(text.encode(encoding))))
    assert_equal(actual, flatten_source(next(read_content(build_json()))))
