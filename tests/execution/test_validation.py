"""The batch independence check, and controller digests that depend on behavior."""

import jax
import numpy as np
import pytest
from flax import struct

import sf3d_jax as sf3d

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
SETTINGS = {"conditions": "mu1", "worlds": 8, "duration": 1, "traffic": {"vehicles": 2}}
EXTERNAL_STATE = {"speed": 10.0}


class StochasticController(struct.PyTreeNode):
    """A stochastic controller with a key leaf and a target speed read through a callback."""

    initial_key: jax.Array
    batch_coupling: float
    period = 6

    def init(self, observation, key):
        return jax.random.uniform(self.initial_key)

    def act(self, observation, memory, key):
        speed = observation.ego.speed
        target = jax.pure_callback(lambda _: np.float32(EXTERNAL_STATE["speed"]), memory, memory)
        noise = sf3d.draw(jax.random.normal, key, speed.shape[:1])
        return sf3d.Command(
            0.1 * (target - speed) + noise + self.batch_coupling * speed.mean(), 0.0
        ), memory


def run_evaluation(output_root, batch_coupling=0.0):
    return sf3d.evaluate(
        out_root=output_root,
        controllers={"custom": StochasticController(jax.random.key(0), batch_coupling)},
        **SETTINGS,
    )


def test_a_batch_dependent_controller_is_rejected_before_any_file_is_written(tmp_path):
    with pytest.raises(
        sf3d.InputError, match=r"controller 'custom': .* depends on the other worlds in its batch"
    ):
        run_evaluation(tmp_path, batch_coupling=0.01)
    assert not list(tmp_path.iterdir())


def test_stochastic_pairs_match_and_a_changed_callback_value_creates_a_new_run(
    tmp_path, monkeypatch
):
    first_results = run_evaluation(tmp_path)
    reference, null_condition = (
        first_results.vehicles.slice(offset, 16).drop_columns("condition") for offset in (0, 16)
    )
    assert reference.equals(null_condition)
    monkeypatch.setitem(EXTERNAL_STATE, "speed", 12.0)
    second_results = run_evaluation(tmp_path)
    assert second_results.folder != first_results.folder
    assert second_results.cells[0].mean_speed > first_results.cells[0].mean_speed
