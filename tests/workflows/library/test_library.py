"""Tests of the scenario library's storage, queries, suites and commands."""

import csv
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from helpers.library_rows import add_scenarios
from sf3d_jax.cli.main import app
from sf3d_jax.errors import InputError
from sf3d_jax.workflows.library import Library, save_rows, writer

SPECIAL_STRINGS = [
    "it's",
    'a "b", c',
    "'); DROP TABLE suites; --",
    "100%_\\",
    "=1+1",
    "[red]雪",
    "$id",
]
WRITER_SCRIPT = """
import sys, time
from helpers.library_rows import add_scenarios
from sf3d_jax.workflows.library import Library, writer

library = Library(sys.argv[1], write=True)
add_scenarios(library, range(500), tags=["committed"])
insert_results = writer._insert_results

def insert_and_block(*arguments):
    insert_results(*arguments)
    print("rows are written but not committed", flush=True)
    time.sleep(60)

writer._insert_results = insert_and_block
add_scenarios(library, range(400, 1000), tags=["uncommitted"], parameters={"extra": 1.0})
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scenarios.duckdb"


@pytest.fixture
def library(path):
    """Yield a library of 20 scenarios whose ids equal their gaps."""
    with Library(path, write=True) as library:
        add_scenarios(library, range(1, 21))
        yield library


@pytest.fixture
def invoke_cli(path):
    return lambda *arguments: CliRunner().invoke(app, [*arguments, "--library", str(path)])


def get_ids(table):
    return table["id"].to_pylist()


def query_column(library, sql):
    return library.query(sql).column(0).to_pylist()


def test_duplicate_scenarios_are_stored_once(library):
    assert add_scenarios(
        library, [30, 5, 30, 20], provenance={"settings_json": "other ranges"}
    ) == [21, 5, 21, 20]
    assert query_column(library, "SELECT count(*) FROM history") == [21]
    assert query_column(library, "SELECT count(*) FROM all_results") == [21]
    assert add_scenarios(library, [5], provenance={"world_json": "another vehicle"}) == [22]


def test_version_increments_only_on_a_change(library):
    assert library.tag(add="ice", ids=[3, 4]) == 2
    assert library.tag(add="ice", remove="absent", ids=3) == 0
    add_scenarios(library, [3], tags=["ice", "night"])
    assert library.tag(remove="ice", note="seen twice", ids=3) == 1
    history = library.query("SELECT version, tags, note FROM history WHERE id = 3 ORDER BY 1")
    assert [tuple(row.values()) for row in history.to_pylist()] == [
        (1, [], None),
        (2, ["ice"], None),
        (3, ["ice", "night"], None),
        (4, ["night"], "seen twice"),
    ]
    assert query_column(library, "SELECT version FROM results WHERE id = 3") == [4]
    add_scenarios(library, [5, 21], note="both")
    assert query_column(
        library, "SELECT version FROM scenarios WHERE note = 'both' ORDER BY id"
    ) == [2, 1]


def test_results_are_kept_for_each_controller_and_version(library):
    add_scenarios(library, [12], provenance={"controller_version": "v2"}, min_passing_gap=15)
    add_scenarios(library, [12], provenance={"controller": "pdm"})
    sql = "SELECT concat_ws(' ', controller, controller_version, verdict) FROM {} WHERE id = 12"
    assert set(query_column(library, sql.format("results"))) == {"idm v2 fail", "pdm v1 pass"}
    add_scenarios(library, [12])
    assert set(query_column(library, sql.format("results"))) == {"idm v1 pass", "pdm v1 pass"}
    assert len(query_column(library, sql.format("all_results"))) == 3


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"where": "gap=4..6"}, [4, 5, 6]),
        ({"where": ["Gap >= 17", "kind=cone"]}, [17, 19]),
        ({"where": ["gap<5", "kind!=Cone"]}, [2, 4]),
        ({"where": ["gap<3", "kind=CAR, cone", "road_caused=true"]}, [1, 2]),
        ({"where": "risk>7"}, [1, 2]),
        ({"verdict": "FAIL", "road_caused": False}, [5, 6, 7, 8, 9]),
        ({"levels": "L5", "text": "CONE toy"}, [1, 3, 5, 7, 9]),
        ({"text": "%"}, []),
        ({"controller": "pdm"}, []),
        ({"ids": []}, []),
    ],
)
def test_filter_selects_the_matching_scenarios(library, filters, expected):
    assert get_ids(library.find(**filters)) == expected


def test_dissimilarity_normalizes_numbers_by_range_and_counts_category_mismatch_as_one(library):
    add_scenarios(library, [5], provenance={"template": "other", "world_json": "other"})
    neighbors = library.similar(5, 30)
    assert get_ids(neighbors)[:3] == [3, 7, 1]
    distances = dict(zip(get_ids(neighbors), neighbors["dissimilarity"].to_pylist(), strict=True))
    expected = {gap: ((gap - 5) ** 2 / 19**2 + 1 - gap % 2) ** 0.5 for gap in range(1, 21)}
    assert distances | {5: 0} == pytest.approx(expected)


def test_parameters_of_any_name_are_typed_columns(library):
    parameters = {"risk": 3.0, "kind": 2.0, 'a"b': "x", "GAP2": 1.0}
    [new_id] = add_scenarios(library, [50], parameters=parameters)
    assert library.describe(new_id)["parameters"] == {"gap": 50.0, **parameters}
    result = library.query(
        f'SELECT risk, risk_number, kind_number, "a""b" FROM results WHERE id = {new_id}'
    )
    assert list(result.to_pylist()[0].values()) == [-40.0, 3.0, 2.0, "x"]


def test_suite_diff_lists_added_removed_changed_and_newly_failing_ids(library):
    library.save_suite("old", where="gap=8..13")
    library.tag(add="edited", ids=12)
    add_scenarios(library, range(1, 21), provenance={"controller": "worse"}, min_passing_gap=12)
    with pytest.raises(InputError, match="one controller, got idm, worse"):
        library.save_suite("new")
    with pytest.raises(InputError, match="exists"):
        library.save_suite("old", controller="worse")
    library.save_suite("new", where="gap=9..14", controller="worse")
    assert vars(library.diff("old", "new")) == {
        "added": [14],
        "removed": [8],
        "changed": [12],
        "newly_failing": [10, 11],
        "fixed": [],
        "still_failing": [9],
        "shared": 5,
    }
    assert library.diff(before="new", after="old").fixed == [10, 11]
    library.drop_suite("old")
    assert library.suites()["suite"].to_pylist() == ["new"]


def test_tags_with_special_characters_round_trip(library, tmp_path):
    for id, tag in enumerate(SPECIAL_STRINGS, 1):
        library.tag(add=tag, note=tag, ids=id)
        library.save_suite(tag, tags=tag)
        assert get_ids(library.find(tags=tag, text=tag, suite=tag)) == [id]
    table = library.query(
        'SELECT tags, note AS "=note", -gap FROM scenarios WHERE id < 8 ORDER BY id'
    )
    assert pq.read_table(save_rows(table, tmp_path / "rows.parquet")).equals(table)
    with save_rows(table, tmp_path / "rows.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[1] == "'=note"
    assert [json.loads(row[0]) for row in rows] == [[tag] for tag in SPECIAL_STRINGS]
    assert rows[4][1:] == ["'=1+1", "-5"]


def test_a_failed_write_is_rolled_back(library, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writer, "_insert_results", lambda *_: 1 / 0)
        add_scenarios(library, [40], parameters={"new": 1.0})
    assert "new" not in library.find().column_names
    assert add_scenarios(library, [41]) == [21]


def test_writer_holds_an_exclusive_lock_and_commits_persist_after_process_kill(path):
    python_path = os.pathsep.join(map(str, Path(__file__).parents[2:4]))
    command = [sys.executable, "-c", WRITER_SCRIPT, path]
    environment = {"PYTHONPATH": python_path}
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            for write in (True, False):
                with pytest.raises(
                    InputError, match=f"in use by another process .PID {process.pid}"
                ):
                    Library(path, write)
        finally:
            process.kill()
    for write in (False, True):
        with Library(path, write) as library:
            assert query_column(library, "SELECT tags FROM all_results") == [["committed"]] * 500
            assert library.count() == 500


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM stored_scenarios",
        "SELECT 1; DELETE FROM stored_scenarios",
        "EXPLAIN ANALYZE DELETE FROM stored_scenarios",
        "COPY scenarios TO '{directory}/copy.csv'",
        "SET enable_external_access = true",
        "FROM read_text('{directory}/other.txt')",
        "FROM glob('{directory}/*')",
        "FROM rows_in_python",
    ],
)
def test_query_is_read_only_and_restricted_to_the_library(library, tmp_path, sql):
    (tmp_path / "other.txt").write_text("private")
    with pytest.raises(
        InputError, match=r"SQL: .*(read-only query|restricted to the library|does not exist)"
    ):
        library.query(sql.format(directory=tmp_path))
    assert library.count() == 20
    assert not (tmp_path / "copy.csv").exists()


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE MACRO lower(x) AS 'other'", "contains the macro or trigger 'lower'"),
        ("DROP TABLE setups; CREATE VIEW setups AS SELECT 1", "is not a scenario library"),
        ("UPDATE about SET format_version = 2", "has format version 2"),
    ],
)
def test_library_with_stored_code_or_newer_format_version_is_rejected(library, path, sql, message):
    library.close()
    with duckdb.connect(path) as connection:
        connection.execute(sql)
    with pytest.raises(InputError, match=message):
        Library(path)


def test_stored_view_is_not_executed_and_cannot_read_other_files(library, path, tmp_path):
    library.close()
    (tmp_path / "other.txt").write_text("private")
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE VIEW scenarios AS FROM read_text('{tmp_path}/other.txt')")
    with Library(path) as library:
        assert library.count() == 20
        with pytest.raises(InputError, match="restricted to the library"):
            library.query("FROM scenarios.main.scenarios")


def test_non_library_files_are_rejected_and_not_modified(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    (tmp_path / "empty.duckdb").touch()
    with closing(sqlite3.connect(tmp_path / "lite.db")) as sqlite:
        sqlite.execute("CREATE TABLE unrelated (a)")
    with duckdb.connect(tmp_path / "unrelated.duckdb") as connection:
        connection.execute("CREATE TABLE unrelated (a INT)")
    contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in contents:
        with pytest.raises(InputError, match="is not a scenario library"):
            Library(file, write=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == contents


def test_commands_print_json_and_escape_control_characters(library, invoke_cli):
    library.close()
    assert invoke_cli("library", "tag", "3", "--add", "[b]x", "--note", "\x1b[2J").exit_code == 0
    result = json.loads(invoke_cli("library", "find", "--tag", "[b]x", "--json").stdout)
    assert [(row["id"], row["gap"], row["failing"]) for row in result] == [(3, 3.0, ["idm"])]
    result = invoke_cli("query", "SELECT sum(id) AS a, 'nan'::DOUBLE AS a FROM results", "--json")
    assert json.loads(result.stdout) == [{"a": 210, "a_": None}]
    assert "[b]x" in (output := invoke_cli("library", "show", "3").stdout)
    assert "\\x1b[2J" in output
    assert (
        "2 of 20 rows"
        in invoke_cli("query", 'SELECT id AS "[/x]" FROM results', "--rows", "2").stdout
    )


def test_invalid_command_input_reports_a_descriptive_error(library, invoke_cli):
    library.close()
    for arguments, message in [
        (["query", "SELECT gapp FROM scenarios"], '"gap"'),
        (["library", "list", "--where", "gapp<3"], "did you mean 'gap'"),
        (["library", "list", "--where", "gap<0,5"], "a number such as 0.5"),
        (["library", "list", "--where", "tags=ice"], "with --tag"),
        (["library", "show", "99"], "unknown scenario id 99"),
        (["library", "tag", "1", "99", "--add", "x"], "unknown scenario id 99"),
        (["library", "tag", "--add", "x"], "expected scenario ids"),
        (["library", "diff", "a", "b"], "unknown suite 'a'"),
    ]:
        result = invoke_cli(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr
