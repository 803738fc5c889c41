"""Tests of the built-in templates' initial states near the parameter bounds, with a van as ego."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sf3d_jax as sf3d
from sf3d_jax.tasks.scenarios.registry import TEMPLATES

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
SCENARIO_COUNT = 2000


@cache
def sample_initial_states(name):
    template = replace(TEMPLATES[name], vehicle=sf3d.VEHICLES["van"])
    space = template.space.with_overrides({"others": ["kinematic", "on_tires"]})
    # Beta(0.1, 0.1) concentrates the points near the corners of the unit cube.
    points = np.random.default_rng(0).beta(0.1, 0.1, (len(space.free_names), SCENARIO_COUNT))
    values = space.from_unit_cube(points)

    @jax.jit
    def build_initial_states(values):
        scene = template.build_scene(values, np.zeros(SCENARIO_COUNT, int))
        actors, vehicle = scene.actors, scene.vehicle
        return {
            "overlaps_ego": scene.overlapping()[:, 0] & ~scene.script.is_initially_hidden,
            "position": actors.position.x + 1j * actors.position.y,
            "heading": actors.heading,
            "speed": actors.speed,
            "range": scene.perception.range,
            "length": vehicle.length,
            "width": vehicle.width,
            "stop_lines": [signal.progress for signal in scene.signals],
        }

    return values, jax.device_get(build_initial_states(values))


@pytest.mark.parametrize("name", TEMPLATES)
def test_ego_initially_overlaps_no_actor_at_extreme_parameter_values(name):
    _, scene = sample_initial_states(name)
    assert not scene["overlaps_ego"].any()
    assert np.isfinite(scene["position"]).all()


@pytest.mark.parametrize("name", ["following", "cut-in", "sharp-cut-in"])
def test_gap_is_bumper_to_bumper_for_any_vehicle_size(name):
    values, scene = sample_initial_states(name)
    displacement = scene["position"][1] - scene["position"][0]
    assert_allclose(displacement.real - scene["length"].sum(0) / 2, values["gap"], atol=1e-3)
    assert_allclose(displacement.imag, values.get("offset", 0), atol=1e-3)
    assert_allclose(np.diff(scene["speed"], axis=0)[0], values["speed_difference"], atol=1e-3)


def test_obstacle_enters_the_sensor_range_at_the_visible_gap():
    values, scene = sample_initial_states("obstacle")
    assert_allclose(scene["range"] - scene["length"].sum(0) / 2, values["visible"], atol=1e-3)
    assert_allclose(scene["position"][1].imag, -values["offset"], atol=1e-3)


def test_crossing_car_approaches_from_the_right_and_arrives_lead_seconds_early():
    values, scene = sample_initial_states("intersection")
    position = scene["position"][1]
    velocity = scene["speed"][1] * np.exp(1j * scene["heading"][1])
    crossing_time = -position.imag / velocity.imag
    conflict_x = (position + crossing_time * velocity).real
    assert (position.imag < 0).all()
    assert_allclose(scene["heading"][1], values["angle"], atol=1e-4)
    assert_allclose(conflict_x / values["speed"] - crossing_time, values["lead"], atol=1e-3)
    assert_allclose(conflict_x - scene["stop_lines"][0], 7, atol=1e-3)


def test_usable_width_is_the_distance_from_the_slow_car_to_the_left_road_edge():
    values, scene = sample_initial_states("overtaking")
    is_kinematic = values["others"] == 0
    usable_width = 1.5 * 3.5 - (scene["position"][1].imag + scene["width"][1] / 2)
    assert_allclose(usable_width[is_kinematic], values["width"][is_kinematic], atol=1e-3)
