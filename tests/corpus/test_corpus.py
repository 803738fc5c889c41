"""Every third-party file under SF3D_CORPUS is imported and checked, or listed as unsupported."""

import os
from pathlib import Path

import pytest

import sf3d_jax as sf3d
from corpus.map_checks import check_commonroad, check_geoscenario, check_lanelet2, check_opendrive
from corpus.openscenario_checks import check_catalog, check_scenario, check_variation

CORPUS_DIRECTORY = os.environ.get("SF3D_CORPUS")
pytestmark = [
    pytest.mark.corpus,
    pytest.mark.skipif(not CORPUS_DIRECTORY, reason="SF3D_CORPUS is not set"),
]

DOCUMENTATION_FILES = {"LICENSE", "LICENSE.txt", "NOTICE", "README.txt", "SOURCES.md"}


def expect_rejection(read_file, message):
    def check_rejection(path):
        with pytest.raises(sf3d.InputError, match=message):
            read_file(path)

    return check_rejection


SUPPORTED_FILES = {
    "**/*.xodr": check_opendrive,
    "commonroad/*.xml": check_commonroad,
    "geoscenario/maps/*.osm": check_lanelet2,
    "geoscenario/**/*.gs.osm": check_geoscenario,
    "openscenario/alks/**/*_template.xosc": check_scenario,
    "openscenario/alks/**/*_variation*.xosc": check_variation,
    "openscenario/**/[Cc]atalogs/*/*.xosc": check_catalog,
}
# A new reader makes its entry fail. Move the pattern to SUPPORTED_FILES, with a content check.
UNSUPPORTED_FILES = {
    "argoverse/*.json": expect_rejection(sf3d.inspect_scene, "JSON"),
    "argoverse/*.parquet": expect_rejection(sf3d.inspect_scene, "unrecognized format"),
    "commonroad/protobuf/*.pb": expect_rejection(sf3d.inspect_scene, "unrecognized format"),
    "logs/comma2k19/*/*/*": expect_rejection(sf3d.read_logs, "not UTF-8"),
    "logs/indy/*.csv": expect_rejection(sf3d.read_logs, "column"),
    "logs/revs/*.txt": expect_rejection(sf3d.read_logs, "no header"),
    "opencrg/*.crg": expect_rejection(sf3d.inspect_scene, "unrecognized format"),
    "openscenario/ncap/**/NCAP_AEB_*.xosc": expect_rejection(
        sf3d.inspect_scene,
        "<(ClothoidSpline|SynchronizeAction|VariableCondition)> is not supported",
    ),
}
CHECKS = SUPPORTED_FILES | UNSUPPORTED_FILES


def list_corpus_files():
    paths = Path(CORPUS_DIRECTORY).rglob("*") if CORPUS_DIRECTORY else ()
    files = (path for path in paths if path.is_file() and path.name not in DOCUMENTATION_FILES)
    return sorted(file.relative_to(CORPUS_DIRECTORY) for file in files)


def test_every_pattern_matches_a_file():
    files = list_corpus_files()
    unmatched_patterns = [
        pattern for pattern in CHECKS if not any(file.full_match(pattern) for file in files)
    ]
    assert not unmatched_patterns, f"SF3D_CORPUS={CORPUS_DIRECTORY} has no file for these patterns"


@pytest.mark.parametrize("file", list_corpus_files(), ids=str)
def test_file_is_imported_or_rejected_according_to_its_pattern(file):
    patterns = [pattern for pattern in CHECKS if file.full_match(pattern)]
    assert len(patterns) == 1, f"{file} must match exactly one pattern of CHECKS"
    CHECKS[patterns[0]](Path(CORPUS_DIRECTORY, file))
