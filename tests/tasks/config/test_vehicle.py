"""Tests of vehicle settings: presets, files, overrides and validation."""

import chex
import jax
import numpy as np
import pytest
import yaml

import sf3d_jax as sf3d
from sf3d_jax import VEHICLES, InputError, MagicTire, SlipControl
from sf3d_jax.cli.options import build_vehicle_overrides
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.config.vehicle import VehicleSettings, resolve_single_vehicle


def test_explicit_values_override_the_preset_and_flags_override_the_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "Vehicle: {preset: Truck, mass: 9000, front_drive_share: 0.2, tire: {mu: 0.7}, "
        "ABS: {reach: 2}}"
    )
    overrides = build_vehicle_overrides(None, "Pacejka", True, None, "all")
    vehicle = load_config(path, vehicle=overrides).build_lane_closure().vehicle
    tire = MagicTire(260_000.0, 160_000.0, 0.7)
    assert vehicle == VEHICLES["truck"].replace(
        mass=9000, front_drive_share=0.5, tire=tire, abs=SlipControl(reach=2)
    )
    overrides = build_vehicle_overrides(None, None, False)
    assert load_config(path, vehicle=overrides).build_lane_closure().vehicle.abs is None


def test_resolved_settings_reproduce_a_mix_of_presets_and_files(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text("worlds: 3\nvehicle: {preset: suv, mass: 2222, abs: yes}")
    settings = VehicleSettings.parse(
        {"preset": ["sedan", str(path), "van"], "traction_control": [0, 0, 1]}
    )
    vehicles = settings.build_vehicle()
    resolved_yaml = yaml.safe_dump(settings.to_resolved_dict())
    assert vehicles.mass.tolist() == [1500, 2222, 2800] and vehicles.abs.active.tolist() == [
        0,
        1,
        0,
    ]
    path.unlink()
    reloaded_vehicles = VehicleSettings.parse(yaml.safe_load(resolved_yaml)).build_vehicle()
    chex.assert_trees_all_equal(vehicles, reloaded_vehicles)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("truk", "did you mean 'truck'"),
        ("none.yaml", "cannot be read"),
        ({"tire": "brush"}, "known: linear, pacejka"),
        ({"tire": {"muu": 1}}, "did you mean 'mu'"),
        ({"tire": {"shape": 1.3}}, "requires tire: {model: pacejka}"),
        ({"tire": {"model": "pacejka", "shape": 3}}, "between 1 and 1.9"),
        ({"drive": "front", "front_drive_share": 0}, "not both"),
        ({"abs": "perhaps"}, "valid boolean"),
        (["sedan", "van"], "must be one vehicle"),
    ],
)
def test_invalid_vehicle_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        resolve_single_vehicle(settings)


def test_ineffective_preset_and_unknown_home_directory_are_rejected():
    with pytest.raises(sf3d.InputError, match="preset: has no effect"):
        load_config(load_config().to_resolved_dict(), vehicle={"preset": "truck"})
    with pytest.raises(sf3d.InputError, match="cannot be read"):
        load_config(vehicle="~nonexistent-user/car.yaml").build_lane_closure()


@pytest.mark.slow
def test_all_presets_run_in_one_evaluation_and_a_zero_depth_puddle_has_no_effect():
    vehicle = {
        "preset": list(VEHICLES),
        "tire": "pacejka",
        "abs": True,
        "traction_control": [1, 0, 1, 0],
    }
    custom_conditions = {
        "dry": {"patches": [{"shape": "disc", "station": 60, "radius": 9, "water": 0}]}
    }
    results = sf3d.evaluate(
        conditions=["dry", "film20", "roughD"],
        custom_conditions=custom_conditions,
        vehicle=vehicle,
        traffic={"vehicles": 4},
        worlds=8,
        duration=40,
    )
    reference_x, zero_depth_x, _, rough_x = results.vehicles["final_x"].to_numpy().reshape(4, -1)
    assert (zero_depth_x == reference_x).all() and (rough_x != reference_x).all()
    assert results.cell("reference").passage == results.cell("roughD").passage == 1
    assert results.cell("film20").min_mu < 0.3


@pytest.mark.usefixtures("disable_xla_optimizations")
def test_training_worlds_apply_vehicles_and_surfaces_and_the_observation_includes_weather():
    recipe = sf3d.load_recipe(
        vehicle={"preset": ["sedan", "truck"], "tire": "pacejka"},
        scenes={"vehicles": 2},
        surfaces={"wet": 0.5, "rough": 0.5, "roughest": "B"},
        inputs={"weather": True},
    )
    env = recipe.environment()
    state, time_step = jax.jit(env.reset)(jax.random.split(jax.random.key(0), 64))
    road = state.world_sample.condition
    weather = np.asarray(time_step.observation[0, :, -4:]) * [4, 1, 1, 1] + [0, 1, 0, 0]
    assert env.inputs.names[-4:] == ["water", "ac", "sma", "ogfc"]
    assert "mu@0" not in env.inputs.names
    np.testing.assert_allclose(weather[:, 0], road.water.film * 1000, atol=1e-5)
    assert (weather[:, 1:] == np.eye(3)[road.water.surface]).all()
    assert 20 < (weather[:, 0] > 0).sum() < 44 and set(road.roughness.tolist()) == {0, 1, 2}
    assert jax.eval_shape(env.step, state, np.zeros((2, 64, 2)))[1].reward.shape == (2, 64)
