"""Tests of the Gymnasium and PettingZoo adapters."""

import warnings
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec

from sf3d_jax import Failure, InputError, load_recipe
from sf3d_jax.adapters.gym import DriveEnv
from sf3d_jax.adapters.zoo import DriveParallelEnv

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

ENV_ID = "sf3d_jax.adapters.gym:sf3d/Drive-v0"
WORLD_COUNT = 13
BRAKE_ACTION, SWERVE_ACTION = np.array([-1, 0], np.float32), np.array([0.5, 1], np.float32)


def test_gymnasium_checker_passes_without_warnings():
    env = gymnasium.make(ENV_ID).unwrapped
    with warnings.catch_warnings(action="error", category=UserWarning):
        check_env(env)


def test_episode_terminates_on_failure_and_is_truncated_at_the_time_limit():
    def run_episode(action):
        env = DriveEnv(seconds=8)
        env.reset(seed=0)
        while not any((step := env.step(action))[2:4]):
            pass
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(action)
        return step

    _, reward, terminated, truncated, info = run_episode(SWERVE_ACTION)
    assert (terminated, truncated) == (True, False) and info["failure"] == Failure.OFF_ROAD
    assert reward == pytest.approx(sum(info[name] for name in info if name != "failure"))
    assert run_episode(BRAKE_ACTION)[2:4] == (False, True)


@pytest.fixture
def envs():
    """Return a vector environment with several tiles per device and padding in the last tile."""
    with mock.patch("sf3d_jax.execution.backend.CPU_TILE", 4):
        return gymnasium.make_vec(ENV_ID, num_envs=WORLD_COUNT, seconds=1)


@pytest.mark.slow
def test_vector_environment_resets_on_the_next_step_and_supports_gymnasium_wrappers(envs):
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    initial_observations, _ = envs.reset(seed=1)
    np.testing.assert_array_equal(envs.reset(seed=1)[0], initial_observations)
    steps = [envs.step(np.zeros((WORLD_COUNT, 2))) for _ in range(11)]
    assert all(step[0] in envs.observation_space for step in steps)
    assert [bool(step[3].all()) for step in steps] == [False] * 9 + [True, False]
    np.testing.assert_allclose(steps[9][4]["episode"]["r"], sum(step[1] for step in steps[:10]))
    assert not steps[10][1].any() and (steps[10][0][:, 0] != initial_observations[:, 0]).all()


@pytest.mark.slow
def test_each_vector_world_matches_the_single_environment(envs):
    actions = np.random.default_rng(0).uniform(-1, 1, (WORLD_COUNT, 2))
    single_env = DriveEnv()
    envs.reset(seed=3)
    observations, rewards, *_ = envs.step(actions)
    assert len(np.unique(observations, axis=0)) == WORLD_COUNT
    for world_index, (observation, reward) in enumerate(zip(observations, rewards, strict=True)):
        single_env.reset(seed=None if world_index else 3)
        expected = single_env.step(actions[world_index])
        np.testing.assert_allclose([*observation, reward], [*expected[0], expected[1]], atol=1e-5)


def test_pettingzoo_checkers_pass_without_warnings():
    with warnings.catch_warnings(action="error", category=UserWarning):
        parallel_api_test(DriveParallelEnv())
        parallel_seed_test(DriveParallelEnv)
    with warnings.catch_warnings(action="ignore"):  # `api_test` warns about the missing renderer
        api_test(parallel_to_aec(DriveParallelEnv()), num_cycles=100)


def test_invalid_arguments_are_rejected():
    env = DriveParallelEnv()
    env.reset(seed=0)
    with pytest.raises(InputError, match="missing for vehicle_4"):
        env.step(dict.fromkeys(env.agents[:4], BRAKE_ACTION))
    with pytest.raises(InputError, match=r"expected shape \(2,\), got \(\)"):
        env.step(dict.fromkeys(env.agents, 1.0))
    with pytest.raises(InputError, match="only agent"):
        DriveEnv(load_recipe("l0", scenes={"agents": 5}).environment()).reset()
    with pytest.raises(InputError, match="rendering is not supported"):
        DriveEnv(render_mode="human")


def test_settings_objects_are_accepted_as_overrides():
    env = DriveParallelEnv(scenes=load_recipe(scenes={"vehicles": 3}).scenes)
    assert env.possible_agents == ["vehicle_0", "vehicle_1"]
