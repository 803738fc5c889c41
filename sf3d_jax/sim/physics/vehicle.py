"""Vehicle parameters (`Vehicle`), rigid-body state (`Motion`) and `Wrench`."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number, abs_zero_subgradient, to_leading_axis
from sf3d_jax.core.geometry.boxes import OrientedBox
from sf3d_jax.core.geometry.rotation import BodyFrame, Quaternion
from sf3d_jax.core.geometry.vectors import Vec2, Vec3
from sf3d_jax.sim.physics.slip_control import SlipControl
from sf3d_jax.sim.physics.tire import LinearTire, Tire

GRAVITY = 9.81  # m/s²


class Vehicle(struct.PyTreeNode):
    """Vehicle parameters. Fields are scalars or `[vehicle, *batch]`. The defaults are a sedan."""

    mass: Number = 1500.0
    """Total mass, in kg."""
    roll_inertia: Number = 550.0
    """Moment of inertia about the longitudinal axis, in kg m²."""
    pitch_inertia: Number = 2300.0
    """Moment of inertia about the lateral axis, in kg m²."""
    yaw_inertia: Number = 2500.0
    """Moment of inertia about the vertical axis, in kg m²."""
    length: Number = 4.6
    """Length of the bounding box, in m. The box is centered horizontally on the center of mass."""
    width: Number = 1.85
    """Width of the bounding box, in m."""
    height: Number = 1.45
    """Height of the roof above the road at rest, in m."""
    clearance: Number = 0.18
    """Height of the floor above the road at rest, in m."""
    centre_height: Number = 0.55
    """Height of the center of mass above the road at rest, in m."""
    front_axle: Number = 1.25
    """Distance from the center of mass to the front axle, in m."""
    rear_axle: Number = 1.45
    """Distance from the center of mass to the rear axle, in m."""
    track: Number = 1.6
    """Track width, in m."""
    wheel_radius: Number = 0.33
    """Wheel radius, in m."""
    wheel_inertia: Number = 1.2
    """Moment of inertia of each wheel about its axle, in kg m²."""
    spring_rate: Number = 35_000.0
    """Suspension stiffness per wheel, in N/m."""
    damper_rate: Number = 3500.0
    """Suspension damping per wheel, in N s/m."""
    bump_travel: Number = 0.1
    """Suspension compression from rest to the bump stop, in m."""
    bump_rate: Number = 350_000.0
    """Additional stiffness per wheel beyond the bump stop, in N/m."""
    max_acceleration: Number = 4.91
    """Maximum drive torque divided by wheel radius and mass, in m/s²."""
    max_braking: Number = 8.0
    """Maximum brake torque divided by wheel radius and mass, in m/s²."""
    front_drive_share: Number = 0.0
    """Fraction of the drive torque on the front axle: 0 is rear-wheel drive, 1 front-wheel."""
    front_brake_share: Number = 0.65
    """Fraction of the brake torque on the front axle."""
    top_speed: Number = 60.0
    """Tread speed at which the drive torque reaches 0, in m/s."""
    steering_lock: Number = 0.55
    """Maximum steering angle, in rad."""
    steering_rate: Number = 1.5
    """Maximum steering rate, in rad/s."""
    drag: Number = 0.36
    """Aerodynamic drag force divided by the squared speed, in N/(m/s)²."""
    rolling_resistance: Number = 0.012
    """Rolling resistance coefficient, in N per N of load."""
    tire: Tire = struct.field(default_factory=LinearTire)
    """The tire model of all wheels."""
    abs: SlipControl | None = None
    """The anti-lock braking controller, or None."""
    traction_control: SlipControl | None = None
    """The traction controller, or None."""
    bicycle: bool = struct.field(pytree_node=False, default=False)
    """Whether to use the kinematic bicycle model instead of the force-based dynamics."""

    @property
    def nominal_wheel_load(self) -> Number:
        """The mean static wheel load, in N."""
        return self.mass * (GRAVITY / 4)

    @property
    def wheelbase(self) -> Number:
        """The distance between the axles, in m."""
        return self.front_axle + self.rear_axle

    @property
    def inertia(self) -> Vec3:
        """The roll, pitch and yaw moments of inertia, in kg m²."""
        return Vec3(*map(jnp.asarray, (self.roll_inertia, self.pitch_inertia, self.yaw_inertia)))

    @property
    def inverse_inertia(self) -> Vec3:
        """The elementwise reciprocal of `inertia`."""
        inertia = self.inertia
        return Vec3(1 / inertia.x, 1 / inertia.y, 1 / inertia.z)

    def select_vehicle(self, index: int) -> Vehicle:
        """Return the parameters of the vehicle at `index`, as Python floats."""
        return jax.tree.map(lambda field: float(field[index] if jnp.ndim(field) else field), self)

    def broadcast_to_batch(self, reference_array: Array) -> Vehicle:
        """Reshape each `[vehicle]` field to broadcast over the batch axes of `reference_array`."""
        return jax.tree.map(
            lambda field: to_leading_axis(field, reference_array) if jnp.ndim(field) else field,
            self,
        )

    def compute_wheel_mounts(self, reference_array: Array) -> Vec2:
        """Return the body-frame suspension mount positions in m, at the center of mass height.

        The result has a leading wheel axis and broadcasts against `reference_array`.
        """
        return Vec2(
            select_by_axle(self.front_axle, -self.rear_axle, reference_array),
            to_leading_axis([0.5, -0.5, 0.5, -0.5], reference_array) * self.track,
        )


def select_by_axle(front: Number, rear: Number, reference_array: Array) -> Array:
    """Return a value per wheel, in the order front left, front right, rear left, rear right."""
    return jnp.where(to_leading_axis([True, True, False, False], reference_array), front, rear)


class Motion(struct.PyTreeNode):
    """The physical state. Fields are `[vehicle, *batch]`, except `wheel_spin`."""

    position: Vec3  # m, world frame, of the center of mass
    attitude: Quaternion  # body to world
    velocity: Vec3  # m/s, world frame
    angular_velocity: Vec3  # rad/s, body frame
    wheel_spin: Array  # [wheel, vehicle, *batch] rad/s, positive rolling forward
    steering_angle: Array  # rad, of a virtual wheel at the center of the front axle

    def compute_box(self, vehicle: Vehicle, frame: BodyFrame) -> OrientedBox:
        """Return the bounding box of `vehicle` and its vertical extent. `frame` is the attitude."""
        center_offset = (vehicle.height + vehicle.clearance) / 2 - vehicle.centre_height
        half_height = (
            abs_zero_subgradient(frame.forward.z) * vehicle.length
            + abs_zero_subgradient(frame.left.z) * vehicle.width
            + abs_zero_subgradient(frame.up.z) * (vehicle.height - vehicle.clearance)
        ) / 2
        center_z = self.position.z + frame.up.z * center_offset
        return OrientedBox(
            centre=self.position.xy,
            heading=frame.forward.xy.normalize(),
            velocity=self.velocity.xy,
            half_length=jnp.asarray(vehicle.length / 2),
            half_width=jnp.asarray(vehicle.width / 2),
            bottom=center_z - half_height,
            top=center_z + half_height,
            slope=frame.up.xy * (-1 / jnp.maximum(frame.up.z, 0.2)),
        )


class Wrench(struct.PyTreeNode):
    """A force and its torque about the center of mass, in the body frame."""

    force: Vec3  # N
    torque: Vec3  # N m

    @staticmethod
    def from_point_force(point: Vec3, force: Vec3) -> Wrench:
        return Wrench(force, point.cross(force))

    def __add__(self, other: Wrench) -> Wrench:
        return Wrench(self.force + other.force, self.torque + other.torque)
