"""Attitude representations: a unit quaternion for integration, and its body axes."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from sf3d_jax.core.arrays import Number
from sf3d_jax.core.geometry.vectors import Vec3, safe_rsqrt


class BodyFrame(struct.PyTreeNode):
    """The body's unit axes in the world frame."""

    forward: Vec3
    left: Vec3
    up: Vec3

    def to_body(self, vector: Vec3) -> Vec3:
        return Vec3(self.forward.dot(vector), self.left.dot(vector), self.up.dot(vector))

    def to_world(self, vector: Vec3) -> Vec3:
        return self.forward * vector.x + self.left * vector.y + self.up * vector.z

    @property
    def world_up(self) -> Vec3:
        """The world's z axis in the body frame."""
        return Vec3(self.forward.z, self.left.z, self.up.z)


class Quaternion(struct.PyTreeNode):
    """The rotation from body to world."""

    w: Array
    v: Vec3

    @staticmethod
    def from_euler_angles(yaw: Array, pitch: Number = 0.0, roll: Number = 0.0) -> Quaternion:
        """Rotate about z, then the new y, then the new x (rad). Positive `pitch` is nose-down."""
        zero = jnp.zeros_like(yaw)
        half_yaw, half_pitch, half_roll = yaw / 2, zero + pitch / 2, zero + roll / 2
        return (
            Quaternion(jnp.cos(half_yaw), Vec3(zero, zero, jnp.sin(half_yaw)))
            @ Quaternion(jnp.cos(half_pitch), Vec3(zero, jnp.sin(half_pitch), zero))
            @ Quaternion(jnp.cos(half_roll), Vec3(jnp.sin(half_roll), zero, zero))
        )

    def __matmul__(self, other: Quaternion) -> Quaternion:
        return Quaternion(
            self.w * other.w - self.v.dot(other.v),
            other.v * self.w + self.v * other.w + self.v.cross(other.v),
        )

    def apply_small_rotation(self, angles: Vec3) -> Quaternion:
        """Rotate by small `angles` (rad) about the body axes. The error is cubic in the angle."""
        half_angles = angles * 0.5
        rotated_attitude = Quaternion(
            self.w - self.v.dot(half_angles),
            self.v + half_angles * self.w + self.v.cross(half_angles),
        )
        # A product's norm is the product of the norms.
        scale = safe_rsqrt((self.w**2 + self.v.dot(self.v)) * (1 + half_angles.dot(half_angles)))
        return Quaternion(rotated_attitude.w * scale, rotated_attitude.v * scale)

    def to_frame(self) -> BodyFrame:
        w, x, y, z = self.w, self.v.x, self.v.y, self.v.z
        return BodyFrame(
            forward=Vec3(1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
            left=Vec3(2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
            up=Vec3(2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
        )
