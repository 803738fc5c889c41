"""Tests for format detection, directory traversal, source validation and scene archives."""

import io
import json
import os
import time
import zipfile
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

from sf3d_jax.errors import InputError
from sf3d_jax.formats import scene_archive, validation
from sf3d_jax.formats.loader import read_sources
from sf3d_jax.formats.scene_archive import save_source
from sf3d_jax.formats.source import Lane, Source, Track

COMMONROAD = """<commonRoad commonRoadVersion="2020a" timeStepSize="0.1" author="Zoë">
<lanelet id="1">
<leftBound><point><x>0</x><y>2</y></point><point><x>9</x><y>2</y></point></leftBound>
<rightBound><point><x>0</x><y>0</y></point><point><x>9</x><y>0</y></point></rightBound>
</lanelet>
</commonRoad>"""
OPENDRIVE = """<OpenDRIVE><header revMajor="1" revMinor="6"/><road id="1" length="9" junction="-1">
<planView><geometry s="0" x="0" y="0" hdg="0" length="9"><line/></geometry></planView>
<lanes><laneSection s="0"><right><lane id="-1" type="driving">
<width sOffset="0" a="3" b="0" c="0" d="0"/></lane></right></laneSection></lanes>
</road></OpenDRIVE>"""
JSON = json.dumps(
    {"objects": [], "roads": [{"type": "lane", "geometry": [{"x": 0, "y": 0}, {"x": 9, "y": 0}]}]}
)
NESTED_ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(12))
ENTITY_DTD = f'<!DOCTYPE any [<!ENTITY e0 "ha">{NESTED_ENTITIES}]>'

POLYLINE = np.array([[1e6 / 3, 0, -5], [1e6 / 3 + 9, 0, -4]])
SAMPLES = np.array([0.1, 0.7])
LANE = Lane("straße", POLYLINE + 2, POLYLINE, SAMPLES, np.array([np.nan, 13.9]), (0, 1), "paved")
TRACK = Track("7", "cyclist", 1.8, 0.6, 1.7, SAMPLES, POLYLINE, SAMPLES / 3, SAMPLES * 7)
EGO_STATE = SAMPLES[:1], POLYLINE[:1] * [1, 1, np.nan], SAMPLES[1:], SAMPLES[:1]
EGO = Track("ego", "vehicle", 4.5, 1.8, np.nan, *EGO_STATE, "planned", POLYLINE[1, :2], ego=True)
SOURCE = Source("town", "CommonRoad 2020a", (LANE, LANE), (EGO, TRACK), (POLYLINE,), ("2 signs",))


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "scene.dat"

    def write_and_read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (source,) = read_sources(path)
        return source

    return write_and_read


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    save_source(SOURCE, path := tmp_path_factory.mktemp("saved") / "town.npz")
    return path.read_bytes()


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, "utf-8")


def test_format_is_detected_from_file_content(read_content):
    formats = [read_content(text).format for text in (COMMONROAD, OPENDRIVE, JSON)]
    assert formats == ["CommonRoad 2020a", "OpenDRIVE 1.6", "Nocturne JSON"]


@pytest.mark.parametrize(
    "content",
    [
        COMMONROAD.encode("utf-8-sig"),
        COMMONROAD.encode("utf-16"),
        f'<?xml version="1.0" encoding="UTF-16"?>{COMMONROAD}'.encode("utf-16-be"),
        f'<?xml version="1.0" encoding="ISO-8859-1"?>{COMMONROAD}'.encode("latin-1"),
        COMMONROAD.replace("\n", "\r\n"),
        COMMONROAD.replace("author", 'xmlns="urn:roads" author').replace(">9<", "> 9<!-- m --><"),
        f"<!-- {'license ' * 2000} --><!DOCTYPE commonRoad>{COMMONROAD}",
    ],
    ids=["bom", "utf-16", "utf-16-be", "latin-1", "crlf", "namespace", "long comment"],
)
def test_xml_result_is_independent_of_encoding_and_formatting(read_content, content):
    assert_equal(asdict(read_content(content)), asdict(read_content(COMMONROAD)))


# Each case is (file content, expected error pattern).
INVALID_FILES = {
    "empty": ("", "is empty"),
    "xosc": ("<OpenSCENARIO><FileHeader/></OpenSCENARIO>", "is an OpenSCENARIO file"),
    "osm": ('<osm version="0.6"/>', "is an OpenStreetMap"),
    "svg": ('<svg xmlns="urn:svg"/>', "unsupported root element <svg>"),
    "png": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "unrecognized format.*OpenDRIVE, CommonRoad"),
    "zeros": (bytes(100), "unrecognized format"),
    "gzip": (b"\x1f\x8b\x08\x00", "must be decompressed"),
    "unrelated json": ('{"roads": 1}', "without both `objects` and `roads`"),
    "entities in text": (f"{ENTITY_DTD}<OpenDRIVE>&e12;</OpenDRIVE>", "entities"),
    "entities in root": (f'{ENTITY_DTD}<commonRoad author="&e12;"/>', "entities"),
    "entities in unknown format": (f"{ENTITY_DTD}<any>&e12;</any>", "entities"),
    "utf-16 entities": (f'{ENTITY_DTD}<commonRoad author="&e12;"/>'.encode("utf-16"), "entities"),
    "external entity": (
        '<!DOCTYPE a [<!ENTITY b SYSTEM "b.txt">]><OpenDRIVE>&b;</OpenDRIVE>',
        "entities",
    ),
    "external dtd": ('<!DOCTYPE a SYSTEM "a.dtd"><OpenDRIVE>&b;</OpenDRIVE>', "entities"),
    "deep xml": ("<commonRoad>" + "<a>" * 100_000, "nested too deeply"),
    "deep json": ('{"objects": ' + "[" * 200_000, "nested too deeply"),
    "number overflow": (JSON.replace("9", "9" * 400), "roads.0.geometry.1.x"),
    "nan": (JSON.replace("9", "NaN"), "lane 0 has a point that is not finite"),
    "extent": (COMMONROAD.replace(">9<", ">20001<"), "spans 20.001 km along x.*20 km per axis"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_error_includes_the_path_and_reason(read_content, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(InputError, match=f"scene.dat: .*{message}"):
        read_content(content)


@pytest.mark.parametrize("prefix", ["<OpenDRIVE>", '{"objects": ['])
def test_file_over_the_size_limit_is_rejected(tmp_path, prefix):
    (path := tmp_path / "oversized").write_text(prefix)
    os.truncate(path, 201_000_000)
    with pytest.raises(InputError, match=r"has 201.0 MB, over the [12]00 MB limit"):
        next(read_sources(path))


def test_missing_file_or_directory_without_scenes_is_rejected(tmp_path):
    with pytest.raises(InputError, match="absent: no such file or directory"):
        next(read_sources(tmp_path / "absent"))
    write_files(tmp_path, {"LICENSE": "MIT"})
    with pytest.raises(InputError, match="contains no file in a supported format, only LICENSE"):
        next(read_sources(tmp_path))


@given(st.integers(0, 3), st.floats(0, 1, exclude_max=True))
def test_file_truncated_at_any_byte_is_rejected(read_content, archive, format_index, fraction):
    content = [COMMONROAD.encode(), OPENDRIVE.encode(), JSON.encode(), archive][format_index]
    with pytest.raises(InputError):
        read_content(content[: int(fraction * len(content))])


def test_directory_is_read_in_name_order_and_skipped_files_are_reported(tmp_path):
    scenes = {"c.xml": COMMONROAD, "b/deep/b.json": JSON, "a.xml": COMMONROAD}
    skipped_files = {"LICENSE": "MIT", "b/README.md": "<!-- <p>", "log.jsonl": "{}\n{}"}
    skipped_files |= {"z.xosc": "<svg>", ".git/x.xml": COMMONROAD, "d.unfinished": COMMONROAD[:80]}
    write_files(tmp_path, scenes | skipped_files)
    (tmp_path / "b/cycle").symlink_to(tmp_path)
    assert [(source.name, *source.ignored) for source in read_sources(tmp_path)] == [
        ("a", "2 other files in the directory (.git, LICENSE)"),
        ("b", "1 other file in the directory (b/README.md)"),
        ("c", "3 other files in the directory (d.unfinished, log.jsonl, z.xosc)"),
    ]


@pytest.mark.parametrize(
    "malformed_content", [COMMONROAD[:30], COMMONROAD[:-3], JSON[:-3], ENTITY_DTD + OPENDRIVE]
)
def test_malformed_file_raises_after_the_preceding_scenes(tmp_path, malformed_content):
    write_files(tmp_path, {"a": COMMONROAD, "b": malformed_content, "c": COMMONROAD})
    scenes = read_sources(tmp_path)
    assert next(scenes).name == "a"
    with pytest.raises(InputError, match=r"b: (is truncated or malformed|declares XML entities)"):
        next(scenes)


def test_directory_files_are_read_lazily(tmp_path):
    write_files(tmp_path, dict.fromkeys("abc", COMMONROAD))
    scenes = read_sources(tmp_path)
    next(scenes)
    write_files(tmp_path, {"c": JSON})
    assert [source.format for source in scenes] == ["CommonRoad 2020a", "Nocturne JSON"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (replace(LANE, left=POLYLINE[:1]), "at least 2 points"),
        (replace(LANE, friction=-SAMPLES), "friction"),
        (replace(LANE, speed_limit=SAMPLES * np.inf), "speed limit"),
        (replace(LANE, successors=(2,)), "successor index outside 0 to 1"),
        (replace(TRACK, time=SAMPLES[::-1]), "non-increasing times"),
        (replace(TRACK, time=SAMPLES * 1e6), "time outside"),
        (replace(TRACK, speed=SAMPLES * np.nan), "speed"),
        (replace(TRACK, heading=SAMPLES * np.inf), "heading"),
        (replace(TRACK, motion="standing"), "requires exactly 1"),
        (replace(TRACK, goal=np.zeros(2)), "20 km per axis"),
        (EGO, "ego tracks must precede"),
    ],
)
def test_invalid_lane_or_track_is_rejected(record, message):
    fields = {"lanes": (LANE, record)} if isinstance(record, Lane) else {"tracks": (TRACK, record)}
    with pytest.raises(InputError, match=message):
        validation.check_source(replace(SOURCE, **fields))


@pytest.mark.parametrize(
    ("quantity", "count"), list(zip(validation.MAX_COUNTS, [2, 1, 6, 2, 3], strict=True))
)
def test_count_limits_are_inclusive(read_content, archive, monkeypatch, quantity, count):
    monkeypatch.setitem(validation.MAX_COUNTS, quantity, count)
    read_content(archive)
    monkeypatch.setitem(validation.MAX_COUNTS, quantity, count - 1)
    with pytest.raises(InputError, match=f"scene.dat: has {count} {quantity}, over the limit"):
        read_content(archive)


@pytest.mark.parametrize(
    "source", [SOURCE, replace(SOURCE, tracks=(), edges=()), replace(SOURCE, lanes=())]
)
def test_archive_round_trip_is_exact_and_byte_reproducible(tmp_path, monkeypatch, source):
    save_source(source, first_path := tmp_path / "first.npz")
    (loaded_source,) = read_sources(first_path)
    assert_equal(asdict(loaded_source), asdict(source))
    monkeypatch.setattr(time, "localtime", lambda *_: time.gmtime(1e9))
    save_source(loaded_source, second_path := tmp_path / "second.npz")
    assert first_path.read_bytes() == second_path.read_bytes()
    assert sorted(tmp_path.iterdir()) == [first_path, second_path]


def test_invalid_source_is_not_saved(tmp_path):
    with pytest.raises(InputError, match="cannot save town: ego tracks must precede"):
        save_source(replace(SOURCE, tracks=(TRACK, EGO)), tmp_path / "town.npz")
    assert not list(tmp_path.iterdir())


def rewrite_archive(archive, header=None, **arrays):
    """Return the bytes of `archive` with the `header` fields and `arrays` replaced."""
    members = dict(np.load(io.BytesIO(archive), allow_pickle=False))
    fields = json.loads(members["sf3d-scene"].tobytes()) | (header or {})
    members["sf3d-scene"] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    np.savez_compressed(file := io.BytesIO(), **members | arrays)
    return file.getvalue()


def test_newer_archive_version_error_suggests_an_upgrade(read_content, archive):
    assert read_content(rewrite_archive(archive)).name == "town"
    with pytest.raises(InputError, match="has format version 2, newer than 1; upgrade sf3d-jax"):
        read_content(rewrite_archive(archive, {"format_version": 2, "lanes": "incompatible"}))


def test_pickled_array_is_never_loaded(read_content, archive, tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(InputError, match="corrupt"):
        read_content(rewrite_archive(archive, edges=np.array([MkdirOnUnpickle()])))
    assert not (tmp_path / "executed").exists()


def test_declared_archive_sizes_are_validated(read_content, archive, monkeypatch):
    with pytest.raises(InputError, match="corrupt"):
        read_content(rewrite_archive(archive, {"edges": [10**12]}))
    oversized_header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (10000000000000,)}"
    for header in (oversized_header, oversized_header[:-2]):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as zip_file:
            zip_file.writestr("sf3d-scene.npy", b"\x93NUMPY\1\0%c\0%s" % (len(header), header))
        with pytest.raises(InputError, match="corrupt"):
            read_content(file.getvalue())
    monkeypatch.setattr(scene_archive, "MAX_UNCOMPRESSED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="uncompressed size over the 1 MB limit"):
        read_content(rewrite_archive(archive, edges=np.zeros(200_000)))


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_archive_bit_flip_is_rejected_or_has_no_effect(read_content, archive, fraction, bit):
    content = bytearray(archive)
    content[int(fraction * len(content))] ^= 1 << bit
    try:
        source = read_content(content)
    except InputError:
        return
    assert_equal(asdict(source), asdict(SOURCE))
