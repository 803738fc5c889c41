"""Tests of fits to synthetic logs. They are in one file to share two compiled programs."""

import dataclasses
import json
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.csv
import pytest
from typer.testing import CliRunner

import sf3d_jax as sf3d
from sf3d_jax.cli.main import app
from sf3d_jax.sim.physics.step import step_vehicle_dynamics
from sf3d_jax.sim.physics.validation import check_vehicle
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.workflows.identify import levenberg_marquardt
from sf3d_jax.workflows.identify.cross_entropy import CrossEntropyOptimizer
from sf3d_jax.workflows.identify.fitting import FitSettings, build_problem
from sf3d_jax.workflows.identify.logs import VehicleLogs
from sf3d_jax.workflows.identify.maneuvers import build_maneuvers
from sf3d_jax.workflows.identify.parameters import FitParameterSpace
from sf3d_jax.workflows.identify.segments import LogSegment
from sf3d_jax.workflows.identify.synthetic_log import simulate_measurements, to_arrow_table

TRUE_PARAMETERS = {
    "max_acceleration": 4.2,
    "max_braking": 7.0,
    "steering_lock": 0.48,
    "yaw_inertia": 2950.0,
    "front_axle": 1.1,
    "wheel_radius": 0.3,
}
CAR = sf3d.Vehicle(**TRUE_PARAMETERS, tire=sf3d.LinearTire(cornering_stiffness=64_000.0))
TRUE_PARAMETERS |= {"tire.cornering_stiffness": 64_000.0}
FRICTIONS = {"dry": 0.85, "wet": 0.6, "gravel": 0.45}


def write_log(path, segments):
    pyarrow.csv.write_csv(to_arrow_table(segments), path)
    return path


def get_fitted_values(fit, names):
    assert {fit.parameters[name].status for name in names} == {"fitted"}
    return {name: fit.parameters[name].value for name in names}


@pytest.fixture(scope="module")
def segments():
    return simulate_measurements(
        build_maneuvers()[12::18], CAR, FRICTIONS, 1.0, np.random.default_rng(0)
    )


@pytest.fixture(scope="module")
def command(segments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    return [
        "identify",
        str(write_log(directory / "log.csv", segments)),
        "--out",
        str(directory / "out"),
    ]


@pytest.fixture(scope="module")
def fit(command):
    return sf3d.identify(command[1], out=command[3])


def test_maneuvers_match_the_139_of_scene_factory():
    segments = {segment.name: segment for segment in build_maneuvers()}
    assert Counter(name.split()[0] for name in segments) == {
        "throttle": 10,
        "brake": 5,
        "ramp": 2,
        "step": 40,
        "constant": 24,
        "trail": 18,
        "sine": 36,
        "chirp": 3,
        "surfaces": 1,
    }
    rows = segments["step 0.7 -0.25"].commands[[10, 30, 90, 150, 165]]
    assert rows.tolist() == [[0, 0, 0], [0.7, 0, 0], [0.7, 0, -0.25], [0.7, 0, 0], [0, 0.65, 0]]


def test_true_parameters_are_recovered_within_two_percent(fit):
    true_values = TRUE_PARAMETERS | {f"friction.{name}": mu for name, mu in FRICTIONS.items()}
    assert get_fitted_values(fit, true_values) == pytest.approx(true_values, rel=0.02)
    assert fit.loss < 1 < 10 < fit.start_loss
    speed = fit.open_loop_rms["speed"]
    assert speed["fitted"] < 0.1 < 1 < speed["start"]


def test_collinear_parameters_keep_initial_values_and_are_reported(fit):
    mass, tire_mu = fit.parameters["mass"], fit.parameters["tire.mu"]
    assert (mass.status, mass.error, fit.vehicle.mass) == ("combination", None, 1500)
    assert {"yaw_inertia", "tire.cornering_stiffness"} <= set(mass.tied_to)
    assert (tire_mu.status, fit.vehicle.tire.mu) == ("combination", 1.05)
    assert tire_mu.tied_to == ["friction.dry", "friction.gravel", "friction.wet"]
    assert "mass" in fit.parameters["yaw_inertia"].tied_to
    assert "mass" not in fit.parameters["steering_lock"].tied_to
    assert all(
        fit.parameters[name].value == fit.parameters[name].start for name in fit.undetermined
    )


@pytest.mark.parametrize("sensors", ["speed yaw_rate", "x y"])
def test_estimates_from_few_sensors_are_within_three_errors(segments, sensors, tmp_path):
    subset = [
        {name: segment.measurements[name] for name in sensors.split()} for segment in segments
    ]
    subset = [
        dataclasses.replace(segment, measurements=measurements)
        for segment, measurements in zip(segments, subset, strict=True)
    ]
    fit = sf3d.identify(write_log(tmp_path / "log.csv", subset))
    true_parameters = FitParameterSpace(CAR, FRICTIONS)
    true_values = dict(zip(true_parameters.names, true_parameters.initial_values, strict=True))
    assert {"max_acceleration", "max_braking"} <= set(fit.get_names_by_status("fitted"))
    for name in fit.get_names_by_status("fitted"):
        estimate = fit.parameters[name]
        assert estimate.value == pytest.approx(true_values[name], abs=3 * estimate.error), name
    # Without wheel speeds, only wheel_inertia / wheel_radius**2 is observable.
    assert {"wheel_radius", "wheel_inertia", "bump_rate", "mass"} <= set(fit.undetermined)
    assert fit.vehicle.wheel_radius == 0.33


def test_known_road_friction_identifies_tire_friction(command):
    initial_vehicle = CAR.replace(tire=CAR.tire.replace(mu=0.8))
    fit = sf3d.identify(command[1], vehicle=initial_vehicle, friction=FRICTIONS, fit="tire.mu")
    assert get_fitted_values(fit, ["tire.mu"]) == pytest.approx({"tire.mu": 1.05}, rel=0.005)
    assert fit.parameters["friction.wet"].status == "held"


def test_initially_unsaturated_limit_is_identified(tmp_path):
    # This maneuver requests a steering rate of at most 0.9 rad/s.
    maneuvers = [segment for segment in build_maneuvers() if segment.name == "sine 0.35 0.3 1 Hz"]
    segments = simulate_measurements(
        maneuvers, CAR.replace(steering_rate=0.6), FRICTIONS, 1.0, np.random.default_rng(0)
    )
    initial_vehicle = CAR.replace(steering_rate=4.0)
    fit = sf3d.identify(
        write_log(tmp_path / "log.csv", segments), vehicle=initial_vehicle, fit="steering_rate"
    )
    assert get_fitted_values(fit, ["steering_rate"]) == pytest.approx(
        {"steering_rate": 0.6}, rel=0.02
    )


def test_coast_down_identifies_drag_but_not_steering(tmp_path):
    mass = 1500 + 4 * 1.2 / 0.33**2  # effective mass, including wheel inertia
    sample_times = np.arange(0, 60, 0.1)
    rolling_deceleration, drag = 0.015 * 1500 * 9.81 / mass, 0.5 / mass
    speed_scale = np.sqrt(rolling_deceleration / drag)
    speed = speed_scale * np.tan(
        np.arctan(35 / speed_scale) - np.sqrt(rolling_deceleration * drag) * sample_times
    )
    segment = LogSegment(
        "coast", sample_times, np.zeros((600, 3)), np.full(600, "dry"), {"speed": speed}
    )
    names = "drag,rolling_resistance,steering_lock,max_braking,friction"
    fit = sf3d.identify(write_log(tmp_path / "log.csv", [segment]), fit=names)
    true_values = {"drag": 0.5, "rolling_resistance": 0.015}
    assert get_fitted_values(fit, true_values) == pytest.approx(true_values, rel=0.01)
    assert fit.undetermined == ["max_braking", "steering_lock", "friction.dry"]
    assert {fit.parameters[name].status for name in fit.undetermined} == {"no_effect"}


@pytest.fixture(scope="module")
def ice_segment():
    """Return 40 s on ice from a nonzero speed, simulated without the observer.

    Measurements are sampled at irregular times between ticks.
    """
    rng = np.random.default_rng(1)
    road = sf3d.Condition.plane(0.25)
    zero = jnp.zeros(1)
    command_time = np.arange(2400) // 12 / 5
    pedal = np.sin(0.7 * command_time)
    commands = np.stack(
        [0.2 * pedal.clip(0), 0.12 * (-pedal).clip(0), 0.12 * np.sin(1.9 * command_time)], 1
    )

    car = CAR.replace(front_drive_share=1.0)  # understeers at the friction limit and does not spin

    def step_vehicle(motion, pedals):
        heading = motion.attitude.to_frame().forward.xy
        measurements = {"x": motion.position.x, "y": motion.position.y, "yaw": heading.angle()}
        measurements |= {"speed": motion.velocity.xy.dot(heading)}
        measurements |= {
            "yaw_rate": motion.angular_velocity.z,
            "wheel_speed_fl": motion.wheel_spin[0],
        }
        return step_vehicle_dynamics(motion, sf3d.Pedals(*pedals), car, road)[0], measurements

    def simulate_drive():
        initial_motion = sf3d.settle(sf3d.Vec2(zero, zero), zero + 3.0, zero + 12, car, road)
        return jax.lax.scan(step_vehicle, initial_motion, jnp.asarray(commands))[1]

    true_values = {
        name: np.asarray(values[:, 0], float) for name, values in jax.jit(simulate_drive)().items()
    }
    true_values |= {
        "yaw": np.unwrap(true_values["yaw"]),
        "x": true_values["x"] + 5e5,
        "y": true_values["y"] + 5e6,
    }
    ticks = np.union1d(np.arange(0, 2400, 12), rng.uniform(0, 2399, 800).round(1))
    measurements = {
        name: rng.normal(np.interp(ticks, range(2400), values), 0.005 if "yaw" in name else 0.05)
        for name, values in true_values.items()
    }
    measurements["speed"][0] += 1.0  # an initial outlier must not determine the state
    surface = np.full(len(ticks), "ice")
    return LogSegment(
        "drive", 1.7e9 + ticks / 60, commands[ticks.astype(int)], surface, measurements
    )


@pytest.mark.parametrize(
    "sensors", ["x y yaw speed yaw_rate", "speed yaw_rate", "x y", "wheel_speed_fl yaw_rate"]
)
def test_irregularly_sampled_ice_log_is_fitted_with_each_sensor_set(ice_segment, sensors, tmp_path):
    measurements = {name: ice_segment.measurements[name] for name in sensors.split()}
    log = write_log(
        tmp_path / "log.csv", [dataclasses.replace(ice_segment, measurements=measurements)]
    )
    true_values = {"max_acceleration": 4.2, "max_braking": 7.0, "steering_lock": 0.48}
    initial_vehicle = CAR.replace(max_acceleration=4.91, max_braking=8.0, steering_lock=0.55)
    initial_vehicle = initial_vehicle.replace(front_drive_share=1.0)
    fit = sf3d.identify(log, vehicle=initial_vehicle, fit=[*true_values, "friction"])
    true_values |= {"friction.ice": 0.25}
    assert get_fitted_values(fit, true_values) == pytest.approx(true_values, rel=0.02)


def test_loss_gradient_matches_finite_differences(segments):
    problem, free_mask = build_problem(
        VehicleLogs(segments[:1], []), FitSettings(fit=("max_acceleration", "drag"))
    )
    point = np.zeros(len(free_mask))
    step = 1e-2 * np.eye(len(free_mask))[free_mask]
    linearization = problem.linearize_loss(point, free_mask, problem.window_indices)
    # One primal simulation and two tangents.
    assert problem.simulated_tick_count == 3 * problem.windows.tick_count.sum()
    loss_difference = problem.compute_losses(step, problem.window_indices) - problem.compute_losses(
        -step, problem.window_indices
    )
    gradient = (
        -2 * linearization.negative_gradient / np.count_nonzero(problem.windows.measurement_count)
    )
    np.testing.assert_allclose(gradient, loss_difference / 2e-2, rtol=0.02)


def test_gradient_method_reaches_cem_loss_with_a_tenth_of_the_ticks(segments):
    problem, free_mask = build_problem(
        VehicleLogs(segments, []), FitSettings(fit=(*TRUE_PARAMETERS, "friction"))
    )
    initial_point = np.zeros(len(free_mask))
    iterates = []
    cem_point = CrossEntropyOptimizer(640, seed=0).minimize_loss(problem, initial_point, free_mask)
    tick_budget = problem.simulated_tick_count / 10
    problem.simulated_tick_count = 0
    problem.on_progress = lambda point, loss: (
        iterates.append(point) if problem.simulated_tick_count <= tick_budget else None
    )
    levenberg_marquardt.minimize_loss(problem, initial_point, free_mask)
    initial_loss, cem_loss, gradient_loss = problem.compute_losses(
        np.array([initial_point, cem_point, iterates[-1]]), problem.window_indices
    )
    assert gradient_loss < cem_loss < initial_loss / 2


def test_output_vehicle_loads_as_an_evaluation_config(fit):
    path = fit.folder / "vehicle.yaml"
    assert load_config(path).build_lane_closure().vehicle == fit.vehicle
    assert load_config(vehicle=str(path)).build_lane_closure().vehicle == fit.vehicle
    check_vehicle(fit.vehicle, 1)
    assert (fit.folder / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_cli_prints_the_same_fit_and_omits_mass_from_the_fitted_table(fit, command):
    summary = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert summary == fit.to_summary() | {"folder": str(fit.folder)}
    table, unidentifiable_section = (
        CliRunner().invoke(app, command).stdout.split("Unidentifiable parameters", 1)
    )
    assert "\nyaw_inertia" in table
    assert "\nmass" not in table
    assert "mass = 1,500" in unidentifiable_section


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--hold drag", "contains a run with other settings"),
        ("--fit yaw_inertai", "did you mean 'yaw_inertia'"),
        ("--fit tire.shape", "--tire pacejka"),
        ("--fit drag --hold drag", "no parameter to fit"),
        ("--friction snow=0.3", "no surface 'snow'"),
        ("--friction wet=0,7", "decimal point"),
        ("--method newton", "'gradient' or 'cem'"),
        ("--vehicle suv,van", "one vehicle"),
        ("--noise 2", "requires --write-sample"),
    ],
)
def test_invalid_flags_print_one_line_and_exit_with_status_2(fit, command, flags, expected_message):
    result = CliRunner().invoke(app, [*command, *flags.split()])
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_message in result.stderr


def test_existing_files_are_not_overwritten(command, tmp_path):
    (existing_file := tmp_path / "existing.csv").write_text("original")
    with pytest.raises(sf3d.InputError, match="did not create"):
        sf3d.identify(command[1], out=tmp_path)
    with pytest.raises(sf3d.InputError, match="already exists"):
        sf3d.write_sample_log(existing_file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_sample_log_matches_its_true_parameters(tmp_path):
    ground_truth = sf3d.write_sample_log(tmp_path / "log.parquet", noise=0)
    logs = sf3d.read_logs(tmp_path / "log.parquet")
    assert (len(logs.segments), logs.notes) == (139, [])
    assert abs(ground_truth["steering_lock"] / 0.55 - 1) > 0.05
    angle = logs.to_summary()["columns"]["steering_angle"]
    assert angle["most"] == pytest.approx(ground_truth["steering_lock"], abs=1e-4)
