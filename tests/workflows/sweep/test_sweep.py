"""Tests of `Sweep`. They share a general template, so that only one program is compiled."""

import math
from dataclasses import replace
from operator import itemgetter
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from helpers.early_stop import disable_early_stop
from sf3d_jax import Actor, Event, Parameter, Scenario, script

DEFAULTS = {
    "speed": 15, "distance": 500, "offset": 0, "actor_speed": 0, "bearing": 0, "braking": 0,
    "final_speed": 0, "changes": 0, "trigger_gap": -1000, "stop_line": 1000, "phase": 0,
    "drops_cargo": 0,
}  # fmt: skip


def build_scenario(values):
    other_actor = Actor(
        values["distance"], values["offset"], values["actor_speed"], values["bearing"]
    )
    cargo = Actor(kind="cargo", hidden=True)
    events = [
        Event(
            script.after(1.0),
            [script.ChangeSpeed(1, values["final_speed"], rate=values["braking"])],
        ),
        Event(
            script.Below(script.Gap(0, 1), values["trigger_gap"]),
            [script.ChangeOffset(1, 0.0, 2.0)],
        ),
        Event(
            script.Finished(1), [script.Place(2, -4.0, relative_to=1)], values["drops_cargo"] > 0
        ),
    ]
    signal = sf3d.Signal(values["stop_line"], 100.0, 3.0, 100.0, values["phase"])
    return Scenario([Actor(speed=values["speed"]), other_actor, cargo], events, [signal])


TEMPLATE = sf3d.Template(
    "general",
    {name: Parameter.number(default) for name, default in DEFAULTS.items()},
    build_scenario,
)


@pytest.fixture(scope="module")
def sweep():
    dry_road = {"friction": 1, "grade": 0, "water": 0}
    return sf3d.Sweep(
        {"template": "general", "parameters": dry_road}, family=TEMPLATE, max_world_count=1
    )


def record_states(sweep, **parameters):
    return sweep.film(sweep.space.read(parameters)).state


def evaluate_pairs(sweep, **parameters):
    return sweep.pair(sweep.space.read(parameters)).to_pylist()


def test_a_tile_stops_when_all_egos_have_failed_without_changing_metrics(sweep, monkeypatch):
    values = sweep.space.read({"distance": [20, 60, 500], "friction": 0})  # the last never collides
    with disable_early_stop(sweep.runner):
        expected_metrics = sweep.run(values)
    metrics_spy = mock.Mock(wraps=sweep._compute_metrics)
    monkeypatch.setattr(sweep, "_compute_metrics", metrics_spy)
    for scenario_count, last_tick in enumerate([*expected_metrics.failure_tick[:2], 600], 1):
        metrics = sweep.run({name: column[:scenario_count] for name, column in values.items()})
        chex.assert_trees_all_equal(
            metrics, jax.tree.map(itemgetter(slice(scenario_count)), expected_metrics)
        )
        assert 0 <= metrics_spy.call_args.args[1].state.tick.max() - last_tick < 6


def test_each_scenario_keeps_its_duration_in_a_batch_of_mixed_durations(sweep, monkeypatch):
    parameters = {
        "distance": [200, 200],
        "bearing": math.pi,
        "actor_speed": [0.5, 0.5],
        "friction": 0,
    }
    default_rows = evaluate_pairs(sweep, **parameters)
    monkeypatch.setattr(sf3d.Template, "compute_durations", lambda *_: np.array([3, 20] * 2), False)
    monkeypatch.setattr(sf3d.Template, "map", "road", False)
    monkeypatch.setattr(sf3d.Template, "notes", [], False)
    short_row, long_row = evaluate_pairs(sweep, **parameters)
    assert short_row == default_rows[0] and short_row["failure"] is None
    assert long_row["failure_time"] == pytest.approx(197.7 / 15.5, abs=0.5)


def test_friction_limits_scripted_braking_of_dynamic_but_not_kinematic_actors(sweep):
    actor_models = ["kinematic", "kinematic", "on_tires", "on_tires"]
    x = record_states(
        sweep, actor_speed=15, braking=5, friction=[1, 0.2, 1, 0.2], others=actor_models
    ).motion.position.x
    stop_distances = x[-1, 1] - 500 - 15
    np.testing.assert_allclose(stop_distances[:2], 15**2 / (2 * 5), atol=0.02)
    assert stop_distances[2] == pytest.approx(22.5, abs=0.5)
    sliding_deceleration = 0.2 * sf3d.LinearTire().mu * 9.81
    drag = 0.36 / 1500
    assert stop_distances[3] == pytest.approx(
        math.log1p(drag * 15**2 / sliding_deceleration) / (2 * drag), rel=0.01
    )


def test_lane_change_starts_at_its_trigger_gap_follows_its_profile_and_triggers_cargo(sweep):
    parameters = {
        "distance": 42.3,
        "offset": 3.5,
        "actor_speed": 10,
        "trigger_gap": 30,
        "drops_cargo": 1,
        "sight": 0,
    }
    state = record_states(sweep, **parameters, others=["kinematic", "on_tires"])
    x, y = state.motion.position.x, state.motion.position.y
    start_tick = state.script_state.event_states[1].start_tick[-1, 0]
    gap = x[:, 1, 0] - x[:, 0, 0] - 4.6
    frame_times = np.arange(len(x)) / 10
    assert start_tick / 60 == pytest.approx(np.interp(-30, -gap[:30], frame_times[:30]), abs=1 / 60)
    expected_y = 3.5 * (1 + np.cos(np.pi * np.clip((frame_times - start_tick / 60) / 2, 0, 1))) / 2
    np.testing.assert_allclose(y[:, 1, 0], expected_y, atol=1e-3)
    np.testing.assert_allclose(y[:, 1, 1], expected_y, atol=0.35)
    step_lengths = np.hypot(np.diff(x[:50, 1, 0]), np.diff(y[:50, 1, 0]))
    np.testing.assert_allclose(step_lengths, 1.0, atol=0.01)
    is_cargo_present = state.present[:, 2, 0]
    assert frame_times[is_cargo_present.argmax()] == pytest.approx(start_tick / 60 + 2, abs=0.11)
    assert x[-1, 2, 0] == pytest.approx(
        np.interp(start_tick / 60 + 2, frame_times, x[:, 1, 0]) - 4, abs=0.2
    )


def test_an_actor_with_a_bearing_moves_straight_across_the_route(sweep):
    state = record_states(
        sweep, offset=-20, actor_speed=5, bearing=2.0, others=["kinematic", "on_tires"]
    )
    final_position = jax.tree.map(lambda coordinate: coordinate[-1, 1], state.motion.position)
    np.testing.assert_allclose(final_position.x, 500 + 50 * math.cos(2), atol=0.1)
    np.testing.assert_allclose(final_position.y, -20 + 50 * math.sin(2), atol=0.1)


def test_a_crash_is_attributed_to_the_road_only_if_the_reference_has_none(sweep):
    # The stopping distance from 15 m/s is 14 m at mu 1 and 57 m at mu 0.2.
    icy_row, dry_row, short_gap_row = evaluate_pairs(
        sweep, distance=[42.3, 42.3, 10], friction=[0.2, 1, 0.2]
    )
    assert (icy_row["failure"], icy_row["road_caused"], icy_row["level"]) == ("collision", True, 5)
    assert icy_row["impact_speed"] == pytest.approx(math.sqrt(15**2 - 2 * 0.2 * 9.81 * 40), abs=1.0)
    assert icy_row["risk"] == icy_row["impact_speed"]
    assert (dry_row["failure"], dry_row["road_caused"]) == (None, False)
    assert dry_row["risk"] == dry_row["reference_risk"] == icy_row["reference_risk"] < 0
    assert (short_gap_row["reference_failure"], short_gap_row["road_caused"]) == (
        "collision",
        False,
    )


def test_metrics_with_zero_sensor_range_match_the_closed_forms(sweep):
    # Drag slows the ego from 15 m/s to about 14.6 m/s.
    [passing_row, closing_row] = evaluate_pairs(
        sweep, sight=0, distance=[50, 102.3], offset=[3, 0], actor_speed=[0, 10]
    )
    assert passing_row["min_distance"] == pytest.approx(3 - 1.85, abs=0.01)
    assert (passing_row["verdict"], passing_row["max_drac"], passing_row["min_ttc"]) == (
        "pass",
        0,
        10,
    )
    gap, speed = closing_row["min_distance"], closing_row["mean_speed"]
    assert gap == pytest.approx(100 - 10 * (speed - 10), abs=0.2)
    rss_distance = speed + 1.75 + (speed + 3.5) ** 2 / 8 - 10**2 / 16
    assert closing_row["rss_ratio"] == pytest.approx(gap / rss_distance, rel=0.03)


def test_idm_stops_at_red_and_feasible_amber_signals_but_violates_red_on_ice(sweep):
    parameters = {
        "stop_line": [45, 45, 45, 20, 45],
        "phase": [0, 103, 100, 100, 103],
        "friction": [1] * 4 + [0.2],
    }
    front_x = record_states(sweep, **parameters).motion.position.x[-1, 0] + 2.3
    assert (front_x[[0, 3]] > 100).all()
    np.testing.assert_allclose(front_x[1:3], 44, atol=0.7)
    assert [row["failure"] for row in evaluate_pairs(sweep, **parameters)] == [None] * 4 + [
        "red_light"
    ]


def test_result_is_bit_identical_in_any_batch_and_noise_depends_on_the_seed(sweep):
    values = sweep.space.read(
        {"distance": np.linspace(30, 60, 200), "weather": "snow", "friction": 0.4}
    )
    batch_table = sweep.pair(values, np.arange(200))
    single_values = {name: column[170:171] for name, column in values.items()}
    assert sweep.pair(single_values, 170).equals(batch_table.slice(170, 1))
    assert sweep.run(single_values, 171).risk != batch_table["risk"][170].as_py()


def test_an_overlap_at_the_start_is_rejected(sweep):
    with pytest.raises(sf3d.InputError, match="starts inside another actor"):
        evaluate_pairs(sweep, distance=1)


def test_action_with_an_out_of_range_actor_index_is_rejected():
    invalid_template = replace(
        TEMPLATE, build=lambda values: Scenario([Actor()], [Event(None, [script.Remove(1)])])
    )
    with pytest.raises(sf3d.InputError, match=r"Remove\.actor: must be from 0 to 0, not 1"):
        sf3d.Sweep("invalid", family=invalid_template)
