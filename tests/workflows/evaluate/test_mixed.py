import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.control.registry import is_user_controller, load_controller
from sf3d_jax.sim.episode import compute_command, initialize_episode
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.config.mixed_traffic import TESTED_DRIVER, MixedTrafficConfig
from sf3d_jax.workflows.replay.world_resimulation import resimulate_world

build_scene = sf3d.LaneClosure().scene


def compute_tested_mask(seeds, **settings):
    assign_controllers = MixedTrafficConfig(among="idm", **settings).assign_controllers
    return (
        np.asarray(jax.jit(lambda: assign_controllers(build_scene(seeds)).actors.driver)())
        == TESTED_DRIVER
    )


def test_tested_vehicles_are_sampled_uniformly_and_nested_as_the_fraction_grows():
    single_mask = compute_tested_mask(np.arange(2400))
    quarter_mask = compute_tested_mask(np.arange(2400), share=0.25)
    assert set(single_mask.sum(0)) == {1} and set(quarter_mask.sum(0)) == {3}
    assert (quarter_mask >= single_mask).all()
    assert quarter_mask.mean(1) == pytest.approx([0.25] * 12, abs=0.03)
    assert (compute_tested_mask(77, share=0.25) == quarter_mask[:, 77]).all()
    assert compute_tested_mask(0, vehicles=[7, 2]).nonzero()[0].tolist() == [2, 7]


@pytest.mark.parametrize(
    ("mixed", "message"),
    [
        ({"share": 0.5}, "mixed.among: a value is required"),
        ({"among": "idm", "share": 25}, "mixed.share: .* less than or equal to 1"),
        ({"among": "idm", "share": 0.04}, "rounds to 0; use at least 0.042"),
        ({"among": "idm", "vehicles": 12}, "from 0 to 11, not 12"),
        ({"among": "idm", "share": 0.5, "vehicles": 1}, "not both"),
    ],
)
def test_invalid_mixed_traffic_settings_are_rejected(mixed, message):
    with pytest.raises(sf3d.InputError, match=message):
        load_config(mixed=mixed)


def test_share_override_removes_the_mutually_exclusive_vehicles_key():
    mixed_config = load_config(
        {"mixed": {"among": "idm", "vehicles": [1]}}, mixed={"share": 0.5}
    ).mixed
    assert mixed_config == MixedTrafficConfig(among="idm", share=0.5)


@pytest.mark.usefixtures("disable_xla_optimizations", "small_tiles")
@pytest.mark.slow
def test_controller_and_metrics_apply_only_to_the_vehicles_under_test():
    controllers = {"slow": sf3d.IDM(desired_speed=3.0)}
    mixed_settings = {
        "among": "idm",
        "vehicles": [6],
    }  # the rearmost in the open lane, with few followers
    results = sf3d.evaluate(
        controllers=controllers, mixed=mixed_settings, conditions="mu1", worlds=3, duration=40
    )
    columns = {
        name: results.vehicles[name].to_numpy().reshape(6, 12)
        for name in ("tested", "mean_speed", "passed")
    }
    assert (columns["tested"] == (np.arange(12) == 6)).all()
    assert columns["mean_speed"][:, 6].max() < 4 < 8 < columns["mean_speed"][:, 0].min()
    cell = results.cell("mu1")
    assert (cell.passage, cell.delta, cell.censored, cell.passage_closing) == (0, 0, 1, None)
    assert cell.passage_others == columns["passed"][3:].sum() / 33 > 0.5

    results.manifest["config"]["mixed"]["among"] = "user_module:Driver"
    with pytest.raises(sf3d.InputError, match="name it with --among"):
        resimulate_world(results, 100_000, "mu1", controllers)


def test_blind_controller_observes_a_dry_level_road():
    closure = sf3d.LaneClosure()
    blind_controller = load_controller("idm-grip+blind")

    @jax.jit
    def compute_initial_commands(mu, grade):
        scene = closure.scene(0)
        road = closure.condition(mu, grade)
        controllers = (blind_controller, blind_controller.wrapped_controller)
        episodes = [
            initialize_episode(scene, road, controller, closure.task())
            for controller in controllers
        ]
        return [
            compute_command(scene, road, controller, episode)[0].acceleration
            for controller, episode in zip(controllers, episodes, strict=True)
        ]

    _, dry_command = compute_initial_commands(1.0, 0.0)
    blind_command, preview_command = compute_initial_commands(0.05, -0.08)
    assert np.allclose(blind_command, dry_command, atol=1e-4)
    assert not np.allclose(preview_command, dry_command, atol=0.1)
    assert is_user_controller("user_module:Driver+blind")
    with pytest.raises(sf3d.InputError, match="no preview sensor to disable"):
        load_controller("l0-s0+blind")
