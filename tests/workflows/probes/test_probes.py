import numpy as np
import pytest

import sf3d_jax as sf3d
from helpers.vehicle_dynamics import GRAVITY, compute_locked_stop_distance
from sf3d_jax.tasks.config.condition import resolve_condition


def test_wheel_friction_and_grade_match_each_standard_condition():
    probes = sf3d.probe_conditions()
    assert [probe.reaches_wheels for probe in probes] == [False] + [True] * 20
    for probe in probes:
        config = resolve_condition(probe.condition, {})
        assert (probe.mu_closing, probe.mu_open) == (config.mu, 1)
        assert probe.grade == pytest.approx(config.grade, abs=0.01)
        if config.grade == 0 and 0.12 <= config.mu <= 0.5:
            assert probe.stop_distance == pytest.approx(
                compute_locked_stop_distance(16, config.mu, 0), rel=0.005
            )
        if config.mu < 0.12:
            friction_drag_ratio = 1.05 * config.mu * GRAVITY / (0.36 / 1500)
            expected_speed = np.sqrt(
                (16**2 + friction_drag_ratio) * np.exp(-2 * 0.36 / 1500 * (140 - 2.7))
                - friction_drag_ratio
            )
            assert probe.stop_distance is None
            assert probe.exit_speed == pytest.approx(expected_speed, abs=0.1)


def test_small_patch_is_detected_under_a_wheel_but_not_off_the_road():
    def build_disc_condition(offset):
        patch = {"shape": "disc", "station": 300.7, "offset": offset, "radius": 0.3, "mu": 0.2}
        return {"patches": [patch]}

    probes = sf3d.probe_conditions(
        conditions="on, off",
        custom_conditions={"on": build_disc_condition(1.0), "off": build_disc_condition(18)},
    )
    assert [probe.reaches_wheels for probe in probes] == [False, True, False]


def test_the_benchmark_counts_the_simulated_steps_without_padding():
    result = sf3d.bench(controllers="idm", conditions="mu0.5", worlds=100, duration=1)
    [timing] = result.evaluation
    assert timing.vehicle_steps == 100 * 2 * 12 * 60
    assert timing.times_bullet == pytest.approx(
        timing.vehicle_steps / timing.seconds / result.bullet_vehicle_steps_per_second
    )


@pytest.mark.parametrize("mu", [0.18, 0.5])
def test_stop_distance_gradient_matches_the_closed_form(mu):
    finite_difference = (
        compute_locked_stop_distance(16, mu + 1e-6, -0.04)
        - compute_locked_stop_distance(16, mu, -0.04)
    ) / 1e-6
    probe = sf3d.probe_brake(16, mu, -4, grad=True)
    assert probe.d_stop_distance_d_mu == pytest.approx(finite_difference, rel=0.01)


# rad per m/s², of the linear single-track model
UNDERSTEER_GRADIENT = 1500 * (1.45 - 1.25) / (2.7 * 2 * 55_000)


def test_small_step_steer_matches_the_single_track_model_and_a_large_step_spins():
    # The single-track model has no rolling resistance.
    probe = sf3d.probe_step_steer(20, -0.02, vehicle={"rolling_resistance": 0})
    assert probe.yaw_rate == pytest.approx(
        -20 * 0.02 / (2.7 + UNDERSTEER_GRADIENT * 20**2), rel=0.01
    )
    assert 0.1 < probe.response_time < 0.4 and probe.overshoot < 0.05
    assert sf3d.probe_step_steer(25, 0.2).outcome == "spin"


def test_skidpad_measures_friction_limit_understeer_gradient_and_rollover_threshold():
    icy_probe = sf3d.probe_skidpad(mu=0.3)
    assert icy_probe.lateral_acceleration == pytest.approx(1.05 * 0.3 * GRAVITY, rel=0.03)
    # The outer wheels carry more load, and their rolling resistance turns the car outward.
    rolling_resistance_term = 2 * (0.012 * 1500 * 0.55 / 2.7) / 110_000
    gradient = sf3d.probe_skidpad(radius=100).understeer_gradient
    assert gradient == pytest.approx(UNDERSTEER_GRADIENT + rolling_resistance_term, rel=0.03)
    tall_probe = sf3d.probe_skidpad(
        vehicle={"centre_height": 1.2, "height": 2.6, "roll_inertia": 1100}
    )
    assert tall_probe.limit == "rollover"
    # Body roll lowers the threshold below the static stability factor.
    assert 0.75 < tall_probe.lateral_acceleration / (GRAVITY * 0.8 / 1.2) < 1


def test_evaluation_confirms_the_critical_friction_of_each_world():
    settings = {"worlds": 3, "seed": 100_001, "duration": 30}
    results = sf3d.probe_critical(**settings)
    levels = {mu for result in results for mu in (result.critical_mu, result.safe_mu)}
    rows = sf3d.evaluate(conditions=[f"mu{mu}" for mu in levels], **settings).vehicles.to_pylist()

    def count_passed(seed, condition):
        return sum(
            row["passed"]
            for row in rows
            if (row["scene_seed"], row["condition"]) == (seed, condition)
        )

    for result in results:
        safe_count, critical_count = (
            count_passed(result.scene_seed, f"mu{mu}")
            for mu in (result.safe_mu, result.critical_mu)
        )
        assert safe_count >= count_passed(result.scene_seed, "reference") > critical_count
        assert 1 < result.safe_mu / result.critical_mu < 1.04
