"""Tests of closed-loop gradients and the differentiable risk terms."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax import Vec2
from sf3d_jax.sim.scene.state import initialize_state
from sf3d_jax.workflows.plotting.figure_export import render_image
from sf3d_jax.workflows.probes.plotting import build_grip_figure

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
INPUT_NAMES = [
    "friction",
    "patch",
    "grade",
    "heights",
    "water",
    "mass",
    "tire",
    "speed",
    "position",
]
INPUT_NAMES += ["action", "gain", "weights"]


class SteeringOffsetIDM(sf3d.IDM):
    """IDM with a constant steering offset."""

    steering_offset: float = 0.0

    def act(self, observation, memory, key):
        command, _ = super().act(observation, memory, key)
        return command.replace(steering=command.steering + self.steering_offset), None


def compute_cost(closure, perturbations):
    """Return the cost of two IDM vehicles and a policy on a wet, icy slope, with ABS."""
    deltas = dict(zip(INPUT_NAMES, perturbations, strict=True))
    scene, policy = closure.scene(3), sf3d.load_policy("l1-s0")
    actors = scene.actors.replace(
        speed=scene.actors.speed + deltas["speed"],
        position=scene.actors.position + Vec2(deltas["position"], deltas["position"] / 9),
        driver=jnp.array([1, 0, 0]),
        heading=jnp.array([0.01, -0.02, 0.015]),  # not differentiable for parallel boxes
    )
    tire = sf3d.MagicTire(cornering_stiffness=55_000 * (1 + deltas["tire"]))
    vehicle = sf3d.Vehicle(mass=1500 * (1 + deltas["mass"]), tire=tire, abs=sf3d.SlipControl())
    scene = scene.replace(actors=actors, vehicle=vehicle)
    ice = sf3d.disc(Vec2(42 + deltas["patch"], -1.0), 5.0, 0.3, edge=2.0)
    road = closure.condition(0.2 + deltas["friction"], 0.05 + deltas["grade"], [ice])
    height_change = deltas["heights"] * np.sin(np.arange(len(road.heights.values)) / 3)[:, None]
    road = road.replace(
        heights=road.heights.replace(values=road.heights.values + height_change),
        water=sf3d.Water.on("sma", 2e-3 * (1 + deltas["water"])),
    )
    rng = np.random.default_rng(0)
    policy = jax.tree.map(
        lambda weights: weights + deltas["weights"] * rng.normal(0, 0.01, weights.shape), policy
    )
    idm = SteeringOffsetIDM(
        acceleration=1 + deltas["gain"], steering_offset=deltas["action"], period=6
    )
    final_episode, risks = sf3d.rollout(
        scene,
        road,
        sf3d.Team((idm, policy)),
        closure.task(),
        2,
        lambda episode: sf3d.risk(scene, episode.state),
    )
    return (
        risks.total.sum()
        + final_episode.outcome.distance.sum()
        + final_episode.state.motion.position.y.sum()
    )


@pytest.mark.slow
def test_gradient_of_each_input_matches_float64_finite_differences():
    with jax.enable_x64():
        traffic = sf3d.Traffic(vehicles=3, closing=2, first=(34, 38), gap=(5, 7))
        compute_value_and_grad = jax.jit(
            jax.value_and_grad(partial(compute_cost, sf3d.LaneClosure(traffic=traffic)))
        )
        analytic_gradient = np.asarray(compute_value_and_grad(np.zeros(len(INPUT_NAMES)))[1])
        numeric_gradient = [
            float(compute_value_and_grad(step)[0] - compute_value_and_grad(-step)[0]) / 2e-7
            for step in 1e-7 * np.eye(len(INPUT_NAMES))
        ]
    assert np.abs(numeric_gradient).min() > 1e-4
    assert dict(zip(INPUT_NAMES, analytic_gradient, strict=True)) == pytest.approx(
        dict(zip(INPUT_NAMES, numeric_gradient, strict=True)), rel=1e-3
    )


def test_risk_terms_match_overlap_departure_and_sideslip():
    closure = sf3d.LaneClosure(traffic=sf3d.Traffic(vehicles=4))

    @jax.jit
    def compute_risks():
        progress, speed = jnp.array([100.0, 112, 200, 240]), jnp.array([10.0, 0, 10, 10])
        scene = closure.scene(0).replace(
            actors=sf3d.Actors.on_routes(closure.routes, 0, progress, speed, 1.0)
        )
        state = initialize_state(scene, closure.condition())
        velocity = state.motion.velocity.replace(y=jnp.array([0, 0, 0, 10.0]))
        cursor = state.cursor.replace(offset=jnp.array([0, 0, 4.8, 0]))
        return sf3d.risk(
            scene, state.replace(motion=state.motion.replace(velocity=velocity), cursor=cursor)
        )

    risk = jax.device_get(compute_risks())
    # Vehicle 0 overlaps vehicle 1 by its full width after 1 s, and by 1.6 m after 1.5 s.
    assert risk.collision == pytest.approx([(1.85 + 1.6) / 4] * 2 + [0, 0], abs=0.01)
    assert risk.departure == pytest.approx([0, 0, 3, 0], abs=0.01)
    assert risk.skid == pytest.approx([0, 0, 0, 100 / 204], abs=1e-4)


@pytest.mark.slow
def test_friction_sensitivity_is_negative_and_localized_on_the_ice():
    traffic = {"vehicles": 1, "closing": 1, "first": [40, 45], "closing_speed": [12, 14]}
    result = sf3d.probe_grip(seconds=4, worlds=5, traffic=traffic)
    station_index, offset_index = np.unravel_index(
        result.sensitivity.argmin(), result.sensitivity.shape
    )
    assert 40 < result.stations[station_index] < 90 and result.offsets[offset_index] < 0.5
    assert result.sensitivity.sum() < 0 and not result.sensitivity[result.stations < 35].any()
    assert render_image(Path("a.png"), lambda: build_grip_figure(result)).startswith(b"\x89PNG")


def test_sharp_patch_edge_has_a_bounded_gradient_and_an_unchanged_value():
    road = sf3d.Condition.plane(patches=[sf3d.rectangle(sf3d.Vec2(0.0, 0.0), 10, 4, 0.2)])
    compute_friction_and_grad = jax.value_and_grad(
        lambda y: road.sample_friction(sf3d.Vec2(0.0 * y, y))
    )
    assert [float(x) for x in compute_friction_and_grad(2.0)] == pytest.approx(
        [0.6, 0.8 / 0.05], rel=1e-3
    )
    assert float(compute_friction_and_grad(2.002)[0]) == 1
