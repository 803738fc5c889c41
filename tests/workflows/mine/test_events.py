"""Tests of events, clusters and template parameters on analytic tracks, without simulation."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from typer.testing import CliRunner

from helpers.synthetic_logs import (
    LANE_WIDTH,
    VEHICLE_LENGTH,
    VEHICLE_WIDTH,
    add_noise,
    build_lane_change_profile,
    build_linear_profile,
    build_log,
    build_vehicle_track,
)
from helpers.synthetic_maps import UTM_OFFSET, build_lane, sample_arc
from sf3d_jax import InputError
from sf3d_jax.cli.main import app
from sf3d_jax.formats.scene_archive import save_source
from sf3d_jax.workflows.mine import clustering, conflicts, track_table
from sf3d_jax.workflows.mine.run import mine

RIGHT_ANGLE = np.pi / 2


def mine_events(*tracks, kind=None, lanes=None, **settings):
    scene = build_log(*tracks) if lanes is None else build_log(*tracks, lanes=lanes)
    events = mine(scene, scenarios=False, **settings).events.to_pylist()
    return [event for event in events if kind in (None, event["kind"])]


def build_crossing(pet, kind="vehicle", speed=10.0):
    """Return two tracks. The ego arrives at 6 s, `pet` s after the other actor left its lane."""
    size = (VEHICLE_LENGTH, VEHICLE_WIDTH) if kind == "vehicle" else (0.5, 0.5)
    y = (size[0] + VEHICLE_WIDTH) / 2 - speed * (6 - pet)
    ego = build_vehicle_track("ego", -60 - (VEHICLE_LENGTH + size[1]) / 2, 10)
    return ego, build_vehicle_track("other", 0, speed, y, RIGHT_ANGLE, kind=kind)


# (tracks, expected start time, expected peak value) by event kind
EVENT_CASES = {
    # The ego closes at 10 m/s and brakes at 3 m/s² from 5 s. The TTC is minimal at 7.24 s.
    "ttc": (
        [
            build_vehicle_track("ego", 0, build_linear_profile((5, 14), (5 + 10 / 3, 4))),
            build_vehicle_track("other", 68.467 + VEHICLE_LENGTH, 4),
        ],
        *(3.85, (2 * 1.8 / 3) ** 0.5),
    ),
    # A gap of 24 m at 20 m/s shrinks by 2 m/s for 5 s.
    "headway": (
        [
            build_vehicle_track("ego", 0, 20),
            build_vehicle_track(
                "other",
                24 + VEHICLE_LENGTH,
                build_linear_profile((1.5, 20), (2.5, 18), (6.5, 18), (7.5, 20)),
            ),
        ],
        *(4.0, 0.7),
    ),
    "pet": (build_crossing(0.8), 6.0, 0.8),
    "braking": ([build_vehicle_track("ego", 0, build_linear_profile((4, 25), (6, 13)))], 4.1, 6.0),
    "cornering": (
        [build_vehicle_track("ego", 0, 15, -500, build_linear_profile((4, 0), (7, 1)))],
        4.1,
        5.0,
    ),
    "departure": (
        [build_vehicle_track("ego", 0, 15, build_linear_profile((3, 0), (7, -0.42 * LANE_WIDTH)))],
        3 + 4 * 0.3 / 0.42,
        0.42,
    ),
}


@pytest.mark.parametrize("kind", EVENT_CASES)
def test_synthetic_event_is_detected_once_with_expected_time_and_value(kind):
    tracks, start_time, value = EVENT_CASES[kind]
    [event] = mine_events(*tracks, kind=kind)
    assert event["actor"] == "ego"
    assert event["other"] == ("other" if len(tracks) > 1 else None)
    assert event["start"] == pytest.approx(start_time, abs=0.15)
    assert event["value"] == pytest.approx(value, abs=0.1 + 1e-9 if kind == "pet" else 0.02 * value)


@pytest.mark.parametrize("kind", EVENT_CASES)
def test_noisy_event_is_detected_exactly_once(kind):
    tracks, start_time, value = EVENT_CASES[kind]
    for rng in map(np.random.default_rng, range(3)):
        [event] = mine_events(*(add_noise(track, rng) for track in tracks), kind=kind)
        assert event["start"] == pytest.approx(start_time, abs=0.4)
        assert event["value"] == pytest.approx(value, rel=0.25)


@pytest.mark.parametrize("rate", [5, 10, 25])
def test_noise_alone_produces_no_events(rate):
    rng = np.random.default_rng(rate)
    tracks = [
        build_vehicle_track(
            f"{index}-{y}",
            40 * index,
            build_linear_profile((2, 20 + y), (8, 12 + y)),
            y,
            sample_rate=rate,
        )
        for index in range(5)
        for y in (0, LANE_WIDTH)
    ]
    assert mine_events(*tracks) == mine_events(*(add_noise(track, rng) for track in tracks)) == []


def test_glitch_in_a_single_signal_produces_no_event():
    track = build_vehicle_track("ego", 0, 20)
    is_after_glitch = (track.time > 5)[:, None]
    assert (
        mine_events(replace(track, position=track.position + is_after_glitch * [-3, 0.9, 0])) == []
    )
    assert mine_events(replace(track, speed=track.speed - 10 * is_after_glitch[:, 0])) == []


def test_lateral_oscillation_in_adjacent_lane_produces_no_ttc_event():
    lateral_offset = build_linear_profile(
        (4, LANE_WIDTH), (4.6, LANE_WIDTH - 0.6), (5.4, LANE_WIDTH - 0.6), (6, LANE_WIDTH)
    )
    assert (
        mine_events(
            build_vehicle_track("ego", 0, 15),
            build_vehicle_track("other", 1, 15, lateral_offset),
            kind="ttc",
        )
        == []
    )


def test_thresholds_and_pause_control_event_detection():
    track = build_vehicle_track("ego", 0, build_linear_profile((2, 30), (4, 20), (7, 20), (9, 6)))
    assert [round(event["value"]) for event in mine_events(track)] == [5, 7]
    assert [round(event["start"]) for event in mine_events(track, braking=6)] == [7]
    assert [round(event["start"]) for event in mine_events(track, pause=4)] == [2]


def test_track_gap_is_not_interpolated():
    ego, other_track = build_crossing(0.8)
    is_recorded = abs(ego.time - 6.5) > 2
    fields = {
        name: getattr(ego, name)[is_recorded] for name in ("time", "position", "heading", "speed")
    }
    assert mine_events(replace(ego, **fields), other_track, kind="pet") == []


def test_actors_on_different_levels_have_no_conflicts():
    ego, other_track = build_crossing(-0.3)
    assert {event["kind"] for event in mine_events(ego, other_track)} == {"ttc", "pet"}
    assert (
        mine_events(ego, replace(other_track, position=other_track.position + np.array([0, 0, 6])))
        == []
    )


def test_curve_produces_no_departure_or_cut_in():
    heading = build_linear_profile((0, 0), (12, 12 * 10 / 100))
    lanes = [
        build_lane(
            "curve", sample_arc(100, -RIGHT_ANGLE - 0.1, 0.5, (0, 100)), translation=UTM_OFFSET
        )
    ]
    leader = build_vehicle_track(
        "other", 0, 10, heading=build_linear_profile((0, 0), (14, 1.4)), duration=14
    )
    is_retained = leader.time >= 1.2
    shifted_fields = {
        name: getattr(leader, name)[is_retained] for name in ("position", "heading", "speed")
    }
    leader = replace(leader, time=np.arange(is_retained.sum()) / 10, **shifted_fields)
    [event] = mine_events(build_vehicle_track("ego", 0, 10, heading=heading), leader, lanes=lanes)
    assert (event["kind"], event["template"]) == ("headway", "following")
    assert json.loads(event["parameters"])["gap"] == pytest.approx(12 - VEHICLE_LENGTH, abs=0.1)


def test_kd_tree_pairs_match_exhaustive_search(monkeypatch):
    rng = np.random.default_rng(0)
    tracks = [
        build_vehicle_track(
            str(index), *rng.uniform([-60, 2, -60, -3], [60, 25, 60, 3]), duration=4
        )
        for index in range(24)
    ]

    def find_all_pairs(track_table, rows, center, radius, lag):
        frame_lag = track_table.frame[rows] - track_table.frame[rows, None]
        is_ordered = (frame_lag > 0) | (rows > rows[:, None])
        yield rows[np.stack(np.nonzero(is_ordered & (frame_lag >= 0) & (frame_lag <= lag)))]

    monkeypatch.setattr(conflicts, "ROWS_PER_TREE", 100)
    events = mine_events(*tracks)
    monkeypatch.setattr(conflicts, "_find_candidate_pairs", find_all_pairs)
    assert {"ttc", "pet"} <= {event["kind"] for event in events}
    assert events == mine_events(*tracks)


def fit_template(*tracks):
    events = [event for event in mine_events(*tracks) if event["template"]]
    [parameters] = {event["parameters"] for event in events}
    return events[0]["template"], json.loads(parameters), events[0]


def test_braking_leader_fit_recovers_gap_speeds_and_deceleration():
    leader = build_vehicle_track(
        "other", 30 + VEHICLE_LENGTH, build_linear_profile((1.5, 20), (4.5, 5))
    )
    template, parameters, _ = fit_template(
        build_vehicle_track("ego", 0, build_linear_profile((2.5, 20), (5.5, 5))), leader
    )
    expected_parameters = {
        "speed": 20,
        "gap": 30,
        "braking": 5,
        "final_speed": 5,
        "speed_difference": 0,
    }
    assert template == "following"
    assert {name: parameters[name] for name in expected_parameters} == pytest.approx(
        expected_parameters, abs=0.25
    )


def test_cut_in_fit_recovers_gap_side_and_duration():
    other_track = build_vehicle_track(
        "other", 14 + VEHICLE_LENGTH, 19, build_lane_change_profile(3, 3, LANE_WIDTH, 0), duration=7
    )
    template, parameters, _ = fit_template(build_vehicle_track("ego", 0, 20), other_track)
    expected_parameters = {
        "speed": 20,
        "gap": 11,
        "offset": LANE_WIDTH,
        "duration": 3,
        "speed_difference": -1,
    }
    assert (template, parameters["side"]) == ("cut-in", "left")
    assert {name: parameters[name] for name in expected_parameters} == pytest.approx(
        expected_parameters, abs=0.12
    )


@pytest.mark.parametrize(("kind", "speed"), [("vehicle", 8.0), ("pedestrian", 2.0)])
def test_crossing_fit_recovers_speed_and_lead_time(kind, speed):
    template, parameters, _ = fit_template(*build_crossing(0.8, kind, speed))
    length, width = (VEHICLE_LENGTH, VEHICLE_WIDTH) if kind == "vehicle" else (0.5, 0.5)
    assert template == {"vehicle": "intersection"}.get(kind, kind)
    assert parameters.get("pace", parameters.get("other_speed")) == pytest.approx(speed)
    lead_time = 0.8 + (length + VEHICLE_WIDTH) / 2 / speed + width / 2 / 10
    assert parameters["lead"] == pytest.approx(lead_time, abs=0.01)


def test_static_object_fits_obstacle_template_and_unfitted_events_are_counted():
    obstacle = build_vehicle_track("other", 60, 0, -0.4)
    first_sample = {
        name: getattr(obstacle, name)[:1] for name in ("time", "position", "heading", "speed")
    }
    obstacle = replace(
        obstacle, kind="other", length=1.2, width=1.0, motion="standing", **first_sample
    )
    ego = build_vehicle_track("ego", 0, build_linear_profile((3, 12), (6.2, 0)))
    template, parameters, event = fit_template(ego, obstacle)
    assert (template, parameters["kind"], parameters["offset"]) == ("obstacle", "cargo", 0.4)
    assert parameters["visible"] == pytest.approx(60 - 2.9 - 12 * event["start"], abs=0.01)
    single_actor_result = mine(
        *(build_log(*EVENT_CASES[kind][0]) for kind in ("braking", "cornering")), scenarios=False
    )
    assert sorted(single_actor_result.to_summary()["unfit"].values()) == [1, 1]


@pytest.mark.parametrize("seed", range(4))
def test_dbscan_agrees_with_its_definition(seed):
    points = np.random.default_rng(seed).uniform(0, 16, (300, 2))
    labels = clustering.run_dbscan(points, 1.0, 4)
    is_neighbor = cdist(points, points) < 1
    is_core = is_neighbor.sum(axis=1) >= 4
    expected_labels = connected_components(is_neighbor[is_core][:, is_core])[1]
    assert expected_labels.max() > 3
    assert (
        (labels[is_core] == labels[is_core, None]) == (expected_labels == expected_labels[:, None])
    ).all()
    assert ((labels == clustering.NOISE_LABEL) == ~is_neighbor[is_core].any(axis=0)).all()


@pytest.mark.parametrize("method", [{}, {"clusters": 3}])
def test_braking_events_form_two_clusters_and_one_outlier(method):
    speeds = [*(15 + np.arange(6) / 4), *(35 + np.arange(5) / 4), 60]
    tracks = [
        build_vehicle_track(
            str(index),
            0,
            build_linear_profile((2, initial_speed), (4, initial_speed - 12)),
            50 * index,
        )
        for index, initial_speed in enumerate(speeds)
    ]
    events = sorted(mine_events(*tracks, **method), key=lambda event: int(event["actor"]))
    assert [event["cluster"] for event in events] == [0] * 6 + [1] * 5 + [2 if method else None]
    assert [event["outlier"] for event in events] == [False] * 11 + [True]


def test_command_writes_outputs_and_rejects_changed_settings(tmp_path):
    save_source(build_log(*EVENT_CASES["braking"][0]), tmp_path / "log.npz")
    arguments = ["mine", str(tmp_path / "log.npz"), "--out", str(tmp_path / "out"), "--json"]
    arguments += ["--library", str(tmp_path / "library.duckdb")]
    assert json.loads(CliRunner().invoke(app, arguments).stdout)["events"] == 1
    assert pq.read_table(tmp_path / "out/events.parquet")["x"][0].as_py() > UTM_OFFSET[0]
    assert (tmp_path / "out/events.png").read_bytes().startswith(b"\x89PNG")
    result = CliRunner().invoke(app, [*arguments, "--ttc", "2"])
    assert result.exit_code == 2
    assert "ttc was 3.0, now 2.0" in result.stderr


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (build_log(), {}, "no recorded track"),
        ("missing.xml", {}, "missing.xml"),
        (build_log(*build_crossing(1)), {"ttc": 0}, "ttc: should be greater than 0"),
        (build_log(*build_crossing(1)), {"breaking": 5}, "did you mean 'braking'"),
        (build_log(*build_crossing(1)), {"worlds": 2}, "requires a result directory"),
        (
            build_log(*build_crossing(1), build_vehicle_track("third", 0, 1)),
            {},
            "363 steps at 10 Hz; the limit is",
        ),
    ],
)
def test_invalid_input_raises_a_descriptive_error(source, settings, message, monkeypatch):
    monkeypatch.setattr(track_table, "MAX_TRACK_ROWS", 300)
    with pytest.raises(InputError, match=message):
        mine(source, **settings)
