"""The baseline benchmark: twelve Bullet ray-cast vehicles on a plane at 240 Hz, physics only."""

import time
from typing import Any

from panda3d import bullet, core

from sf3d_jax.sim.physics.step import SUBSTEP_COUNT, TICK_SECONDS
from sf3d_jax.sim.physics.vehicle import GRAVITY, Vehicle

VEHICLE_COUNT = 12
TICK_COUNT = 3960


def measure_bullet_throughput() -> float:
    """Return the vehicle-steps per second on one core, over one 66 s episode."""
    world = bullet.BulletWorld()
    world.set_gravity(core.Vec3(0, 0, -GRAVITY))
    ground = bullet.BulletRigidBodyNode("ground")
    ground.add_shape(bullet.BulletPlaneShape(core.Vec3(0, 0, 1), 0))
    world.attach(ground)
    cars = [
        _add_car(world, core.Point3(3.6 * (index % 2), 18.0 * (index // 2), 0.6))
        for index in range(VEHICLE_COUNT)
    ]

    start_time = time.perf_counter()
    substep_count = sum(
        world.do_physics(TICK_SECONDS, 2 * SUBSTEP_COUNT, TICK_SECONDS / SUBSTEP_COUNT)
        for _ in range(TICK_COUNT)
    )
    elapsed_seconds = time.perf_counter() - start_time
    if not all(car.current_speed_km_hour > 10 for car in cars):
        speed = min(car.current_speed_km_hour for car in cars)
        raise RuntimeError(f"invalid Bullet baseline: expected over 10 km/h, got {speed:g} km/h")
    return VEHICLE_COUNT * substep_count / SUBSTEP_COUNT / elapsed_seconds


def _add_car(world: Any, position: Any) -> Any:
    """Add the default sedan at `position`, with a light throttle. Bullet's y axis is forward."""
    sedan: Any = Vehicle()
    body = bullet.BulletRigidBodyNode("car")
    body.add_shape(
        bullet.BulletBoxShape(
            core.Vec3(sedan.width / 2, sedan.length / 2, sedan.centre_height - sedan.clearance)
        )
    )
    body.mass = sedan.mass
    body.deactivation_enabled = False
    body.transform = core.TransformState.make_pos(position)
    world.attach(body)
    car = bullet.BulletVehicle(world, body)
    car.set_coordinate_system(bullet.ZUp)
    world.attach(car)
    for y in (sedan.front_axle, -sedan.rear_axle):
        for x in (-sedan.track / 2, sedan.track / 2):
            wheel = car.create_wheel()
            wheel.chassis_connection_point_cs = core.Point3(x, y, 0.1)
            wheel.wheel_direction_cs = core.Vec3(0, 0, -1)
            wheel.wheel_axle_cs = core.Vec3(1, 0, 0)
            wheel.wheel_radius = sedan.wheel_radius
            wheel.max_suspension_force = 50_000
            # Bullet's springs and dampers are per kilogram of chassis.
            wheel.suspension_stiffness = sedan.spring_rate / sedan.mass
            wheel.wheels_damping_compression = wheel.wheels_damping_relaxation = (
                sedan.damper_rate / sedan.mass
            )
            wheel.engine_force = 200.0 if y < 0 else 0.0
    return car
