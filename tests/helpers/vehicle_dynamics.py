"""Vehicle simulation helpers with fixed shapes, so that physics tests share compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np

from sf3d_jax import Condition, Pedals, Vec2, Vehicle, settle, step
from sf3d_jax.sim.physics.step import step_vehicle_dynamics

GRAVITY = 9.81
SEDAN = Vehicle()
CASE_COUNT = 16  # the batch size of every simulation


def tile_leaves(tree, shape=(CASE_COUNT,)):
    """Repeat the values of each leaf of `tree` to fill `shape`."""
    return jax.tree.map(lambda field: np.resize(np.float32(field), shape), tree)


def build_plane(mu=1.0, grade=0.0, heading=0.0, patches=()):
    return Condition.plane(*tile_leaves(list(map(np.array, (mu, grade, heading)))), patches)


def build_initial_motion(speed=0.0, x=0.0, y=0.0, heading=0.0, vehicle=SEDAN, condition=None):
    x, y, heading, speed = tile_leaves([np.array(value) for value in (x, y, heading, speed)])
    return jax.jit(settle)(
        Vec2(x, y), heading, speed, tile_leaves(vehicle), condition or build_plane()
    )


@jax.jit
def _simulate_isolated_second(motion, pedals, vehicle, condition):
    def advance_tick(motion, _):
        motion, interaction = step_vehicle_dynamics(motion, pedals, vehicle, condition)
        return motion, (motion, interaction)

    return jax.lax.scan(advance_tick, motion, length=60)


@jax.jit
def _simulate_collision_second(motion, pedals, vehicle, condition, present, dynamic):
    def advance_tick(motion, _):
        motion, contacts, _ = step(motion, pedals, vehicle, condition, present, dynamic)
        return motion, (motion, contacts)

    return jax.lax.scan(advance_tick, motion, length=60)


def _simulate_seconds(simulate_second, motion, duration, *arguments):
    trajectories = []
    for _ in range(duration):
        motion, trajectory = simulate_second(motion, *arguments)
        trajectories.append(trajectory)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trajectories)


def simulate_isolated(motion, duration, pedals=Pedals(), vehicle=SEDAN, condition=None):
    """Return the motion and `RoadInteraction`, `[tick, ..., case]`, for `duration` s."""
    arguments = tile_leaves(pedals), tile_leaves(vehicle), condition or build_plane()
    return _simulate_seconds(_simulate_isolated_second, motion, duration, *arguments)


def simulate_with_collisions(
    motion, duration, vehicle, condition, pedals=Pedals(), present=True, dynamic=True
):
    """Return the motion and contact results, `[tick, vehicle, case]`, for `duration` s."""
    shape = motion.steering_angle.shape
    inputs = jax.tree.map(lambda leaf: jnp.full(shape, leaf, jnp.float32), (pedals, vehicle))
    masks = np.broadcast_to(present, shape), np.broadcast_to(dynamic, shape)
    return _simulate_seconds(
        _simulate_collision_second, motion, duration, *inputs, condition, *masks
    )


def get_final_tick(trajectory):
    return jax.tree.map(lambda field: field[-1], trajectory)


def compute_speed(motion):
    return np.sqrt(motion.velocity.dot(motion.velocity))


def compute_yaw(motion):
    forward = motion.attitude.to_frame().forward
    return np.arctan2(forward.y, forward.x)


def compute_locked_stop_distance(speed, mu, grade):
    """Return the closed-form stopping distance (m) with locked wheels and drag on `grade`."""
    angle = np.arctan(grade)
    drag_per_mass = 0.36 / 1500  # 1/m
    deceleration = GRAVITY * (1.05 * mu * np.cos(angle) + np.sin(angle))
    return np.log1p(drag_per_mass * speed**2 / deceleration) / (2 * drag_per_mass)
