"""One physics tick: collision detection and resolution, followed by the vehicle dynamics."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from sf3d_jax.core.arrays import apply_if_any, materialize_arrays, min_leading_axis, tree_where
from sf3d_jax.core.geometry.boxes import (
    NO_COLLISION_TIME,
    OrientedBox,
    compute_time_to_collision,
    is_on_same_level,
)
from sf3d_jax.core.geometry.neighbors import NeighborList
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.core.transforms.gpu_lowering import mark_kernel_boundary, speculate_on_gpu
from sf3d_jax.sim.physics.bicycle import step_kinematic_bicycle
from sf3d_jax.sim.physics.chassis import integrate_chassis
from sf3d_jax.sim.physics.contact import resolve_collisions
from sf3d_jax.sim.physics.drivetrain import Pedals, compute_wheel_input, update_steering_angle
from sf3d_jax.sim.physics.ground_contact import compute_ground_wrench, is_near_ground
from sf3d_jax.sim.physics.suspension import compute_wheel_points, raycast_suspension, sample_surface
from sf3d_jax.sim.physics.vehicle import Motion, Vehicle, Wrench
from sf3d_jax.sim.physics.wheels import RoadInteraction, TireForces, step_wheels
from sf3d_jax.sim.road.condition import Condition

TICK_RATE = 60  # Hz, of commands, collisions and road samples
TICK_SECONDS = 1 / TICK_RATE  # s
SUBSTEP_COUNT = 4  # integration steps per tick
# Reverse mode saves this value per substep, which avoids recomputing the ground contact.
WRENCH_CHECKPOINT_NAME = "total_wrench"
SUBSTEP_CHECKPOINT_POLICY = jax.checkpoint_policies.save_only_these_names(WRENCH_CHECKPOINT_NAME)


class ContactResult(struct.PyTreeNode):
    """Collision detection results at the start of a tick. Fields are `[vehicle, *batch]`."""

    ttc: Array  # s, minimum time to collision at constant velocities
    collided: Array  # bool, a collision occurs within this tick
    pairwise_ttc: Array  # [other, vehicle, *batch] s; `ttc` is its minimum


def step(
    motion: Motion,
    pedals: Pedals,
    vehicle: Vehicle,
    condition: Condition,
    present: Array | None = None,
    dynamic: Array | None = None,
    neighbors: NeighborList = NeighborList(),
) -> tuple[Motion, ContactResult, RoadInteraction]:
    """Advance the physics of all vehicles by one tick (1/60 s).

    Args:
        motion: The current state, `[vehicle, *batch]`.
        pedals: The throttle, brake and steering inputs.
        vehicle: The vehicle parameters.
        condition: The road height and friction.
        present: A mask, by default all True. Absent vehicles neither move nor collide.
        dynamic: A mask, by default all True. Other vehicles are kinematic: the caller moves them,
            and they collide with infinite mass.
        neighbors: The pairs to test for collision, by default all pairs.

    Returns:
        The next state, the collision results and the tire-road interaction.
    """
    present = jnp.ones(motion.steering_angle.shape, bool) if present is None else present
    is_movable = present if dynamic is None else present & dynamic
    box = materialize_arrays(motion.compute_box(vehicle, motion.attitude.to_frame()))
    contacts = detect_collisions(box, present, neighbors)

    def resolve_contacts(motion: Motion) -> Motion:
        is_touching = contacts.pairwise_ttc < TICK_SECONDS
        return resolve_collisions(
            motion, box, vehicle, is_movable, is_touching, neighbors, TICK_SECONDS
        )

    def move_vehicles() -> tuple[Motion, RoadInteraction]:
        resolved_motion = apply_if_any(contacts.collided, resolve_contacts, motion)
        return speculate_on_gpu(
            lambda: step_vehicle_dynamics(resolved_motion, pedals, vehicle, condition, is_movable),
            present.shape,
        )

    # Both speculations assume no contact: vehicle contact is rare, and ground contact is rarer.
    next_motion, interaction = speculate_on_gpu(move_vehicles, present.shape)
    return tree_where(is_movable, next_motion, motion), contacts, interaction


def detect_collisions(box: OrientedBox, present: Array, neighbors: NeighborList) -> ContactResult:
    """Compute the time to collision of each pair of boxes, at constant velocity."""
    other_box = materialize_arrays(neighbors.of(box))
    pair_mask = neighbors.get_pair_mask(present) & is_on_same_level(box, other_box)
    pair_ttc = materialize_arrays(
        jnp.where(pair_mask, compute_time_to_collision(box, other_box), NO_COLLISION_TIME)
    )
    ttc = materialize_arrays(min_leading_axis(pair_ttc))
    return ContactResult(ttc, ttc < TICK_SECONDS, pair_ttc)


def step_vehicle_dynamics(
    motion: Motion,
    pedals: Pedals,
    vehicle: Vehicle,
    condition: Condition,
    is_movable: Array | bool = True,
    dt: float = TICK_SECONDS,
    substep_count: int = SUBSTEP_COUNT,
) -> tuple[Motion, RoadInteraction]:
    """Advance each vehicle by `dt` without collisions. The road is sampled once per call."""
    if vehicle.bicycle:
        return step_kinematic_bicycle(motion, pedals, vehicle, condition, dt)
    angle = update_steering_angle(motion.steering_angle, pedals, vehicle, dt)
    wheel_input = materialize_arrays(compute_wheel_input(pedals, angle, motion.wheel_spin, vehicle))
    frame = materialize_arrays(motion.attitude.to_frame())
    surface = sample_surface(condition, motion, frame, compute_wheel_points(vehicle, angle), dt)
    may_contact_ground = materialize_arrays(
        is_movable & is_near_ground(motion, frame, surface, vehicle, dt)
    )
    origin = motion.position
    surface = mark_kernel_boundary(surface)

    @partial(jax.checkpoint, policy=SUBSTEP_CHECKPOINT_POLICY)
    def run_substep(
        carry: tuple[Motion, TireForces], _: None
    ) -> tuple[tuple[Motion, TireForces], None]:
        motion = mark_kernel_boundary(carry[0])  # two substeps exceed the operands of one kernel
        frame = materialize_arrays(motion.attitude.to_frame())
        suspension = raycast_suspension(
            motion, frame, materialize_arrays(frame.to_body(motion.velocity)), surface, vehicle
        )
        spin, wrench, tire_forces = step_wheels(
            motion.wheel_spin, suspension, surface.mu, wheel_input, vehicle, dt / substep_count
        )

        def add_ground_wrench(wrench: Wrench) -> Wrench:
            world_motion = motion.replace(position=origin + motion.position)
            return wrench + compute_ground_wrench(world_motion, frame, condition, vehicle)

        wrench = checkpoint_name(
            apply_if_any(may_contact_ground, add_ground_wrench, wrench), WRENCH_CHECKPOINT_NAME
        )
        next_motion = integrate_chassis(
            motion.replace(wheel_spin=spin), frame, wrench, vehicle, dt / substep_count
        )
        return (next_motion, tire_forces), None

    # Substep positions are relative to `origin`, so that float32 resolves very low speeds.
    initial_motion = motion.replace(position=Vec3.zeros_like(angle), steering_angle=angle)
    zero = jnp.zeros_like(motion.wheel_spin)
    zero_forces = TireForces(Vec2(zero, zero), zero)
    (motion, tire_forces), _ = jax.lax.scan(
        run_substep, (initial_motion, zero_forces), length=substep_count
    )
    normal = jax.tree.map(lambda field: field[0], surface.normal)
    slope_sine = -frame.forward.xy.normalize().dot(normal.xy)
    interaction = RoadInteraction(tire_forces, surface.mu, frame.up.dot(normal), slope_sine)
    return motion.replace(position=origin + motion.position), interaction
