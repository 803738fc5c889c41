"""Tests of the ScenePilot score and the friction-aware clearance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax import Actor, Parameter, Scenario, Vec2
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.metrics.feasibility import compute_best_clearance
from sf3d_jax.metrics.scenepilot_score import compute_pair_score
from sf3d_jax.sim.road.roadway import Roadway
from sf3d_jax.sim.scene.state import initialize_state

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
TIRE_MU = sf3d.LinearTire().mu

# dx, dy, heading in degrees, ego velocity, other velocity, and the score of ScenePilot's code
REFERENCE_CASES = [
    (60, 0, 0, 10, 0, 10, 0, 0.0),
    (60, 0.5, 0, 10, 0, 10, 0, 0.2632),
    (60, 2, 0, 10, 0, 10, 0, 1.0),
    (15, 0, 0, 10, 0, 0, 0, -0.0307),
    (6, 0, 0, 10, 0, 0, 0, -0.1430),
    (6, 0, 0, 20, 0, 0, 0, -0.2191),
    (25, 0, 0, 17, 0, 0, 0, -0.0932),
    (0, 3.5, 0, 10, 0, 10, 0, 0.0),
    (7, 2.5, -15, 12, 0, 8, -2, 0.5285),
    (8, -6, 90, 8, 0, 0, 8, 0.3002),
    (20, 0.5, 180, 8, 0, -8, 0, 0.2543),
    (1, 0.2, 0, 0, 0, 0, 0, -0.1855),
    (-6, 0, 0, 0, 0, 15, 0, 0.0),
]


def test_published_score_matches_reference_values():
    x, y, degrees, ego_vx, ego_vy, other_vx, other_vy, expected = jnp.array(REFERENCE_CASES).T
    zero = 0 * x

    def build_box(center, heading, velocity):
        return OrientedBox(
            center, Vec2.from_angle(heading), velocity, 2.25, 0.95, zero, zero, Vec2(zero, zero)
        )

    ego = build_box(Vec2(zero, zero), zero, Vec2(ego_vx, ego_vy))
    other_box = build_box(Vec2(x, y), jnp.radians(degrees), Vec2(other_vx, other_vy))
    np.testing.assert_allclose(jax.jit(compute_pair_score)(ego, other_box), expected, atol=5e-5)


PAIR_TEMPLATE = sf3d.Template(
    "pair",
    {
        name: Parameter.number(0)
        for name in ("speed", "x", "y", "other_speed", "bearing", "half_width", "other_mu")
    },
    lambda parameters: Scenario(
        [
            Actor(speed=parameters["speed"]),
            Actor(
                parameters["x"] + 2.3,
                parameters["y"],
                parameters["other_speed"],
                parameters["bearing"],
            ),
        ]
    ),
)


@jax.jit
def compute_scene_clearance(values):
    scene = PAIR_TEMPLATE.build_scene(values, np.zeros(4, int))
    half_width = jnp.full((1, 1), values["half_width"][0])
    scene = scene.replace(
        routes=scene.routes.replace(
            roadway=Roadway(-half_width, half_width, half_width, half_width, half_width)
        )
    )
    other_patch = sf3d.disc(Vec2(values["x"] + 2.3, values["y"]), 2.0, values["other_mu"])
    road = sf3d.Condition.plane(values["friction"], values["grade"] / 100, patches=[other_patch])
    return compute_best_clearance(scene, road, initialize_state(scene, road))


def compute_clearance(**overrides):
    defaults = {"friction": 1, "grade": np.zeros(4), "other_mu": 1}
    return compute_scene_clearance(PAIR_TEMPLATE.space.read(defaults | overrides))


def test_single_lane_clearance_equals_the_gap_after_both_vehicles_stop():
    mu, grade, other_mu = np.array([[0.3, 0.3, 0.3, 1], [0, -8, 0, 0], [1, 1, 2, 1]])
    normal_gravity = 9.81 / np.hypot(1, grade / 100)
    ego_deceleration, other_deceleration = (
        np.minimum(friction * TIRE_MU * normal_gravity, 8) + grade / 100 * normal_gravity
        for friction in (mu, mu * other_mu)
    )
    cosine = 1 / np.hypot(1, grade / 100)
    expected = (
        70
        + (12 * cosine) ** 2 / (2 * other_deceleration)
        - (18 * cosine) ** 2 / (2 * ego_deceleration)
    )
    clearance = compute_clearance(
        speed=18, x=70, other_speed=12, friction=mu, grade=grade, other_mu=other_mu
    )
    np.testing.assert_allclose(clearance, expected, rtol=2e-3)


def test_clearance_changes_sign_at_the_stopping_distance_unless_swerving_is_possible():
    stop_distance = 20**2 / (2 * 0.2 * TIRE_MU * 9.81)
    gaps = [stop_distance + 1, stop_distance - 1, 60, 20]
    assert (compute_clearance(speed=20, x=gaps, friction=0.2) > 0).tolist() == [
        True,
        False,
        False,
        False,
    ]
    assert (compute_clearance(speed=20, x=gaps, friction=0.2, half_width=4) > 0).tolist() == [
        True,
        True,
        True,
        False,
    ]


def test_ego_does_not_tunnel_between_time_samples():
    assert (compute_clearance(speed=50, x=[30, 55, 80, 130], friction=0.1) < 0).all()


def test_clearance_is_positive_for_non_conflicting_traffic_and_negative_for_oncoming():
    clearance = compute_clearance(
        speed=10, x=[-2.3, 60, -40, 15], y=[3.5, 0, 0, 0], other_speed=10, bearing=[0, 0, 0, np.pi]
    )
    np.testing.assert_allclose(clearance[:2], [3.5 - 1.85, 60], atol=0.3)
    assert clearance[2] > 20
    assert clearance[3] < 0
