"""Protobuf classes, built at run time, for the parsed fields of Waymo Scenario and tf.Example.

Enums are declared as integers, to preserve unknown values. Messages that are only counted are
declared as bytes.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# Each field is "type name", with [] after the type of a repeated field.
MESSAGE_SCHEMAS = {
    "Point": {1: "double x", 2: "double y", 3: "double z"},
    "State": {
        2: "double x",
        3: "double y",
        4: "double z",
        5: "float length",
        6: "float width",
        7: "float height",
        8: "float heading",
        9: "float velocity_x",
        10: "float velocity_y",
        11: "bool valid",
    },
    "Track": {1: "int32 id", 2: "int32 object_type", 3: "State[] states"},
    "Lane": {
        1: "double speed_limit_mph",
        2: "int32 type",
        8: "Point[] polyline",
        9: "int64[] entry_lanes",
        10: "int64[] exit_lanes",
        11: "bytes[] left_neighbors",
        12: "bytes[] right_neighbors",
    },
    "Edge": {2: "Point[] polyline"},
    "MapFeature": {
        1: "int64 id",
        3: "Lane lane",
        4: "bytes road_line",
        5: "Edge road_edge",
        7: "bytes stop_sign",
        8: "bytes crosswalk",
        9: "bytes speed_bump",
        10: "bytes driveway",
    },
    "Signal": {1: "int64 lane"},
    "Signals": {1: "Signal[] lane_states"},
    "Scenario": {
        1: "double[] timestamps_seconds",
        2: "Track[] tracks",
        4: "int32[] objects_of_interest",
        5: "bytes scenario_id",
        6: "int32 sdc_track_index",
        7: "Signals[] dynamic_map_states",
        8: "MapFeature[] map_features",
        10: "int32 current_time_index",
        11: "bytes[] tracks_to_predict",
        12: "bytes[] lidar_frames",
        13: "bytes[] camera_frames",
    },
    "BytesList": {1: "bytes[] value"},
    "FloatList": {1: "float[] value"},
    "Int64List": {1: "int64[] value"},
    "Feature": {1: "BytesList bytes_list", 2: "FloatList float_list", 3: "Int64List int64_list"},
    "Entry": {1: "bytes key", 2: "Feature value"},
    "Features": {1: "Entry[] feature"},
    "Example": {1: "Features features"},
}


@cache
def _build_pool() -> Any:
    """Build a private descriptor pool, to avoid conflicts with TensorFlow or Waymo descriptors."""
    file = descriptor_pb2.FileDescriptorProto(name="sf3d_waymo.proto", syntax="proto2")
    enums: Any = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in MESSAGE_SCHEMAS.items():
        message = file.message_type.add(name=message_name)
        for field_number, declaration in fields.items():
            type_name, name = declaration.split()
            label = enums.LABEL_REPEATED if type_name.endswith("[]") else enums.LABEL_OPTIONAL
            field = message.field.add(name=name, number=field_number, label=label)
            if (type_name := type_name.removesuffix("[]")) in MESSAGE_SCHEMAS:
                field.type = enums.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = getattr(enums, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def decode_message(name: str, record: bytes) -> Any:
    """Decode `record` as the message type `name`, or return None if decoding fails."""
    message_class = message_factory.GetMessageClass(_build_pool().FindMessageTypeByName(name))
    try:
        return message_class.FromString(record)
    except DecodeError:
        return None
