"""Tests of log parsing: equivalent CSV formats, notes on skipped data, and error messages."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sf3d_jax as sf3d
from sf3d_jax.workflows.identify import tables

# A circle of radius 40 m at 16 m/s, on which yaw exceeds pi.
SAMPLE_TIMES = np.arange(0, 10, 0.1).round(1)
YAW = 0.4 * SAMPLE_TIMES
EXPECTED_COLUMNS = {
    "time": SAMPLE_TIMES,
    "throttle": 0.25 + 0 * SAMPLE_TIMES,
    "brake": 0 * SAMPLE_TIMES,
    "steering": 0.125 + 0 * SAMPLE_TIMES,
    "x": 40 * np.sin(YAW),
    "y": 40 * (1 - np.cos(YAW)),
    "yaw": YAW,
    "speed": 16 + 0 * SAMPLE_TIMES,
    "yaw_rate": 0.4 + 0 * SAMPLE_TIMES,
}
WHEEL_SPEEDS = {
    f"wheel_speed_{corner}": (16 + 0.32 * (1 if corner[1] == "r" else -1)) / 0.33 + 0 * SAMPLE_TIMES
    for corner in ("fl", "fr", "rl", "rr")
}


def build_csv(columns=EXPECTED_COLUMNS, delimiter=",", **overrides):
    columns = {name: cells for name, cells in (columns | overrides).items() if cells is not None}
    rows = [
        [cell if isinstance(cell, str) else f"{cell:.10g}" for cell in row]
        for row in zip(*columns.values(), strict=True)
    ]
    return "".join(delimiter.join(row) + "\n" for row in [list(columns), *rows])


def rename_columns(**replacements):
    """Return the columns with `replacements`, which map a name to (header, scale factor)."""
    return {
        replacements.get(name, (name,))[0]: values * replacements.get(name, (name, 1))[1]
        for name, values in EXPECTED_COLUMNS.items()
    }


def replace_cell(name, row, cell):
    return build_csv(
        **{
            name: [
                cell if index == row else value
                for index, value in enumerate(EXPECTED_COLUMNS[name])
            ]
        }
    )


@pytest.fixture
def read_log(tmp_path):
    def read_log(content):
        path = tmp_path / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return sf3d.read_logs(path)

    return read_log


def assert_matches_circle(logs):
    (segment,) = logs.segments
    np.testing.assert_allclose(segment.time - segment.time[0], SAMPLE_TIMES, atol=1e-6)
    np.testing.assert_allclose(segment.commands, [[0.25, 0, 0.125]] * len(SAMPLE_TIMES))
    assert list(segment.measurements) == ["x", "y", "yaw", "speed", "yaw_rate"]
    for name in segment.measurements:
        np.testing.assert_allclose(segment.get_series(name)[1], EXPECTED_COLUMNS[name], atol=1e-6)


EQUIVALENT_LOGS = {
    "default": build_csv(),
    "tabs": build_csv(delimiter="\t"),
    "decimal commas": build_csv(delimiter=";").replace(".", ","),
    "quoted decimal commas": "".join(
        f'"{line}"\n' for line in build_csv(delimiter='","').replace(".", ",").splitlines()
    ),
    "a byte order mark and CRLF": "\ufeff" + build_csv().replace("\n", "\r\n"),
    "uppercase": build_csv().upper(),
    "blank rows": "\n" + build_csv().replace("\n", "\n,,,\n\n"),
    "empty columns": build_csv().replace("\n", ",,\n"),
    "spaces": build_csv(delimiter=", "),
    "wrapped yaw": build_csv(yaw=np.angle(np.exp(1j * YAW))),
    "epoch time": build_csv(time=[f"{1.7e9 + value:.1f}" for value in SAMPLE_TIMES]),
    "percent cells": build_csv(throttle=["25%"] * len(SAMPLE_TIMES)),
    "units in headers": build_csv(
        rename_columns(
            time=("Time [ms]", 1000),
            throttle=("Throttle (%)", 100),
            speed=("speed_kmh", 3.6),
            yaw=("Heading (°)", 180 / np.pi),
            yaw_rate=("yawRate (deg/s)", 180 / np.pi),
        )
    ),
    "a row of units": build_csv(speed=EXPECTED_COLUMNS["speed"] * 3.6).replace(
        "\n", "\ns,-,-,-,m,m,rad,km/h,rad/s\n", 1
    ),
}


@pytest.mark.parametrize("variant", EQUIVALENT_LOGS)
def test_csv_variants_parse_to_equal_values(read_log, variant):
    logs = read_log(EQUIVALENT_LOGS[variant])
    assert_matches_circle(logs)
    assert logs.notes == []


def test_parquet_with_timestamps_parses_to_equal_values(tmp_path):
    timestamps = pa.array(
        (SAMPLE_TIMES * 1e3).round().astype(int) + 1_700_000_000_000, pa.timestamp("ms")
    )
    pq.write_table(pa.table(EXPECTED_COLUMNS | {"time": timestamps}), tmp_path / "log.parquet")
    assert_matches_circle(sf3d.read_logs(tmp_path / "log.parquet"))


def test_skipped_data_is_reported_in_notes(read_log):
    logs = read_log("Speed test, 3 May\n\n" + build_csv(driver=["Ana"] * len(SAMPLE_TIMES)))
    assert_matches_circle(logs)
    assert "1 line(s) above the header" in logs.notes[0]
    assert "ignored the column 'driver'" in logs.notes[1]
    assert (
        "speed is missing in 1 of 100 rows" in read_log(replace_cell("speed", 7, "#N/A")).notes[0]
    )
    assert "'dyr' has only 1 row" in read_log(build_csv(surface=["dyr"] + ["dry"] * 99)).notes[0]
    assert "clipped brake" in read_log(replace_cell("brake", 7, -0.01)).notes[0]


def test_time_gap_splits_a_segment(read_log):
    logs = read_log(
        build_csv(time=SAMPLE_TIMES + 5 * (SAMPLE_TIMES > 6) + 5 * (SAMPLE_TIMES > 9.5))
    )
    assert [len(segment.time) for segment in logs.segments] == [61, 35]
    assert "2 gap(s)" in logs.notes[0]
    assert "dropped 4 row(s)" in logs.notes[1]


def test_time_may_restart_in_each_maneuver(read_log):
    labels = {"manoeuvre": ["b"] * 50 + ["a"] * 50, "surface": ["Wet "] * 30 + ["wet"] * 70}
    logs = read_log(build_csv(time=(SAMPLE_TIMES % 5).round(1), **labels))
    assert [(segment.name, segment.duration) for segment in logs.segments] == [
        ("b", 4.9),
        ("a", 4.9),
    ]
    assert logs.to_summary()["surfaces"] == ["wet"]


def test_noise_is_estimated_from_irregular_samples(read_log):
    rng = np.random.default_rng(0)
    sample_times = np.cumsum(rng.uniform(0.01, 0.1, 4000))
    columns = dict.fromkeys(("throttle", "brake", "steering"), 0 * sample_times)
    logs = read_log(
        build_csv(
            columns, time=sample_times, speed=rng.normal(10 + 5 * np.sin(sample_times / 3), 0.3)
        )
    )
    assert logs.to_summary()["columns"]["speed"]["noise"] == pytest.approx(0.3, rel=0.06)


INVALID_LOGS = {
    "no header": "",
    "from 2 to 1,000,000 rows": build_csv().partition("\n")[0],
    "save it as CSV UTF-8": build_csv().encode("utf-16"),
    "missing required column brake; ignored the column 'break'": build_csv(
        rename_columns(brake=("break", 1))
    ),
    "requires speed, x and y": build_csv(x=None, y=None, speed=None),
    "x and y must occur together": build_csv(y=None),
    "duplicate column speed": build_csv(vx=EXPECTED_COLUMNS["speed"]),
    "not 'knots'": build_csv(rename_columns(speed=("speed (knots)", 1))),
    "line 9: speed is 'fast'": replace_cell("speed", 7, "fast"),
    "line 9: x is 'inf'": replace_cell("x", 7, "inf"),
    "line 9: x is inf; the maximum magnitude": replace_cell("x", 7, "1e999"),
    "line 9: throttle has no value": replace_cell("throttle", 7, ""),
    "line 3: manoeuvre has no value": build_csv(manoeuvre=["a"] + [""] * 99),
    "line 9: time must increase but changes from 0.6 to 0.6 s; remove": replace_cell(
        "time", 7, 0.6
    ),
    "line 52: time must increase but changes from 4.9 to 0 s; sort": build_csv(
        time=(SAMPLE_TIMES % 5).round(1)
    ),
    "line 2: has 12 cells but 9 headers": build_csv().replace(".", ","),
    "'1,234' in line 9 and": build_csv(delimiter=";")
    .replace(";16;", ";1,234;", 8)
    .replace(";1,234;", ";16;", 7),
    "use time (ms)": build_csv(time=SAMPLE_TIMES * 1000),
    "throttle is 25, outside": build_csv(throttle=EXPECTED_COLUMNS["throttle"] * 100),
    "change at 0.277 times the speed": build_csv(speed=EXPECTED_COLUMNS["speed"] * 3.6),
    "use yaw (deg)": build_csv(yaw=np.degrees(YAW)),
    "add (deg/s)": build_csv(yaw_rate=np.degrees(EXPECTED_COLUMNS["yaw_rate"])),
    "yaw changes at -1 times the yaw_rate": build_csv(yaw_rate=-EXPECTED_COLUMNS["yaw_rate"]),
    "from the x axis toward y": build_csv(yaw=np.pi / 2 - YAW, yaw_rate=None),
    "opposite signs": build_csv(steering=-EXPECTED_COLUMNS["steering"]),
    "no reverse gear": build_csv(x=None, y=None, speed=-EXPECTED_COLUMNS["speed"]),
    "wheel radius of 0.0353 m": build_csv(
        wheel_speed_fl=WHEEL_SPEEDS["wheel_speed_fl"] * 30 / np.pi
    ),
    "swap the left and right": build_csv(
        **dict(zip(WHEEL_SPEEDS, [*WHEEL_SPEEDS.values()][::-1], strict=True))
    ),
    "the limit is 16": build_csv(surface=[f"s{index}" for index in range(100)]),
}


@pytest.mark.parametrize("expected_message", INVALID_LOGS)
def test_invalid_log_raises_an_error_with_its_cause(read_log, expected_message):
    with pytest.raises(sf3d.InputError) as error:
        read_log(INVALID_LOGS[expected_message])
    assert expected_message in str(error.value)
    assert "\n" not in str(error.value)


def test_missing_corrupt_repeated_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    valid_path, corrupt_path = tmp_path / "log.csv", tmp_path / "log.parquet"
    valid_path.write_text(build_csv(EXPECTED_COLUMNS | WHEEL_SPEEDS))
    corrupt_path.write_text(build_csv())
    assert len(sf3d.read_logs(valid_path).segments[0].measurements) == 9
    cases = {
        "not a file": [tmp_path],
        "cannot be read": [corrupt_path],
        "duplicate log path": [valid_path, valid_path],
    }
    for expected_message, paths in cases.items():
        with pytest.raises(sf3d.InputError, match=expected_message):
            sf3d.read_logs(*paths)
    monkeypatch.setattr(tables, "MAX_ROWS", 99)
    with pytest.raises(sf3d.InputError, match="from 2 to 99 rows"):
        sf3d.read_logs(valid_path)
