"""Tests of controller loading, interface validation and digests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from sf3d_jax import IDM, Command, InputError, LaneClosure, Sensor, Team, Traffic
from sf3d_jax.control.registry import load_controller
from sf3d_jax.execution.validation import check_controller
from sf3d_jax.sim.episode import count_chunks

CLOSURE = LaneClosure(traffic=Traffic(vehicles=3))
SCENE, TASK = jax.eval_shape(CLOSURE.scene, np.arange(8)), CLOSURE.task()


def create_controller(
    act=lambda self, observation, memory, key: (Command(0.0, 0.0), memory), **attributes
):
    members = {
        "period": 1,
        "init": lambda self, observation, key: jnp.zeros(()),
        "act": act,
    } | attributes
    return type("CustomController", (struct.PyTreeNode,), members)()


class PeriodAsLeaf(IDM):
    period: int = 6


class SensorAsLeaf(IDM):
    sensor: Sensor = Sensor()


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (object(), "must be a pytree"),
        (None, "must be a pytree"),
        (PeriodAsLeaf(), "`period` must be a plain int"),
        (
            create_controller(lambda _, observation, memory, key: (Command(1.0, None), memory)),
            "None",
        ),
        (Team((IDM(), IDM())), "assigns no vehicles to a Team's members"),
        (create_controller(sensor=(0, 10)), "`sensor` must be an sf3d_jax.Sensor"),
        (SensorAsLeaf(), "`sensor` must not be a pytree leaf"),
        (create_controller(period=0), "`period` must be a plain int"),
        (create_controller(lambda *_: Command(0.0, 0.0)), "must return .Command"),
        (
            create_controller(lambda *_: (Command(0.0, 0.0), None)),
            "must return a memory with the structure",
        ),
        (
            create_controller(
                lambda _, observation, memory, key: (Command(jnp.zeros(5), 0.0), memory)
            ),
            "ValueError",
        ),
        (
            create_controller(lambda _, observation, memory, key: observation.friction),
            r"AttributeError: .*friction.*test_registry.py, line \d+",
        ),
    ],
)
def test_invalid_controller_is_rejected_with_a_one_line_error(candidate, message):
    with pytest.raises(InputError, match=f"^controller 'custom': .*{message}.*$"):
        check_controller("custom", candidate, SCENE, TASK)


def test_digest_depends_on_gains_code_and_constants():
    def create_cruise_controller(speed):
        return create_controller(
            lambda _, observation, memory, key: (
                Command(np.full((3, 1), speed) - observation.ego.speed, 0.0),
                memory,
            )
        )

    digests = [
        check_controller("c", candidate, SCENE, TASK)
        for candidate in (
            IDM(),
            IDM(desired_speed=12.0),
            IDM(period=6),
            create_cruise_controller(5.0),
            create_cruise_controller(6.0),
        )
    ]
    assert len(set(digests)) == 5
    assert check_controller("c", create_cruise_controller(5.0), SCENE, TASK) == digests[3]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("idn", "did you mean 'idm'"),
        ("l1-s9", "built-in: l1-s0, l1-s1"),
        ("custom.py:make", "package.module:factory"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        ("sf3d_jax:nothing", "No sf3d_jax attribute nothing"),
    ],
)
def test_unknown_controller_name_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        load_controller(name)


def test_factory_loads_by_import_path():
    assert load_controller("sf3d_jax:IDM") == IDM()


def test_duration_must_be_a_multiple_of_the_chunk_length():
    assert count_chunks(IDM(period=4), 66) == 330
    with pytest.raises(InputError, match=r"multiple of 0.7 s"):
        count_chunks(IDM(period=7), 66)


@pytest.mark.parametrize("wrap", [lambda compute_acceleration: compute_acceleration, jax.jit])
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_digest_depends_on_large_weights_captured_in_a_closure(wrap, array):
    def compute_digest(last_weight):
        weights = array(np.append(np.ones(4095, np.float32), np.float32(last_weight)))
        compute_acceleration = wrap(lambda speed: (speed[..., None] * weights).mean(-1))
        candidate = create_controller(
            lambda _, observation, memory, key: (
                Command(compute_acceleration(observation.ego.speed), 0.0),
                memory,
            )
        )
        return check_controller("c", candidate, SCENE, TASK)

    assert compute_digest(1.0) == compute_digest(1.0) != compute_digest(2.0)
