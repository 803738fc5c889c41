"""The registry of readable file formats, and format detection."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sf3d_jax.core.registry import Registry
from sf3d_jax.formats.commonroad import read_commonroad
from sf3d_jax.formats.geoscenario import read_osm
from sf3d_jax.formats.opendrive import read_opendrive
from sf3d_jax.formats.scene_archive import is_scene_archive, read_scene_archive
from sf3d_jax.formats.source import Source
from sf3d_jax.formats.tfrecord import is_tfrecord
from sf3d_jax.formats.waymo_json import is_json, read_waymo_json
from sf3d_jax.formats.waymo_records import read_waymo_records
from sf3d_jax.formats.xml import peek_xml, read_xml

FORMAT_DETECTION_BYTES = 4096


class InputFile:
    """An input to format detection. `head` contains the first `FORMAT_DETECTION_BYTES` bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            self.head = stream.read(FORMAT_DETECTION_BYTES)

    @cached_property
    def xml_root(self) -> str:
        """The name of the root element, or an empty string if the file is not XML."""
        return peek_xml(self.path)[0]


@dataclass(frozen=True)
class FileFormat:
    """A format that `read_sources` detects and reads.

    Attributes:
        matches: Returns whether a file is in this format.
        read: Returns the file's scene, or yields `(location, scene)` for each of several, where
            `location` prefixes validation errors. Raises `InputError` for a malformed file.
    """

    matches: Callable[[InputFile], bool]
    read: Callable[[InputFile], Source | Iterable[tuple[str, Source]]]


FILE_FORMATS = Registry[FileFormat](
    "file format",
    {
        "waymo-tfrecord": FileFormat(
            lambda file: is_tfrecord(file.head), lambda file: read_waymo_records(file.path)
        ),
        "sf3d": FileFormat(
            lambda file: is_scene_archive(file.head), lambda file: read_scene_archive(file.path)
        ),
        "waymo-json": FileFormat(
            lambda file: is_json(file.head), lambda file: read_waymo_json(file.path, file.head)
        ),
        "opendrive": FileFormat(
            lambda file: file.xml_root == "OpenDRIVE",
            lambda file: read_opendrive(read_xml(file.path), file.path.stem),
        ),
        "commonroad": FileFormat(
            lambda file: file.xml_root == "commonRoad",
            lambda file: read_commonroad(read_xml(file.path), file.path.stem),
        ),
        "osm": FileFormat(lambda file: file.xml_root == "osm", lambda file: read_osm(file.path)),
    },
)
"""The registry of map and log readers: a mapping from name to `FileFormat`."""


def detect_format(file: InputFile) -> FileFormat | None:
    """Return the first format that matches `file`.

    User-registered formats take precedence, because a built-in format matches every JSON file.
    """
    names = sorted(FILE_FORMATS, key=lambda name: name in FILE_FORMATS.builtins)
    return next((FILE_FORMATS[name] for name in names if FILE_FORMATS[name].matches(file)), None)
